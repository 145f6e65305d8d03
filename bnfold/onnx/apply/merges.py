"""Write a merge, which replaces linear operators by cheaper ones, as ONNX nodes.

    Resize → Conv 1×1    becomes    Conv 1×1 → Resize

A `Merge` is planned on a framework-neutral graph of `Node`s. It lists those that it `replaced`, and
those that it `added`: new layers, moved steps and a sum of the parts. A *moved step* is a resize,
pool, transpose or reshape that now runs on another number of channels, as the Resize above does.

An old node's `source` lists the ONNX nodes behind it. A new layer has the `source` of the old layer
that it is named after, and a moved step has a `MovedStep` there, which names the `original` node.
A Shape node whose input is gone takes the same sizes from the value that `shape_sources` gives.
"""

from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from bnfold.core.graph import Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Reshape, Sum
from bnfold.core.plan import Merge, MovedStep, NotMerged
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.apply.emit import bias_constant
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import onnx_type

_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9


def can_write(merge: Merge, opset: int) -> bool:
    """Return True if ONNX can express this merge, or raise `NotMerged` with the cause to report."""
    reshapes = [node for node in merge.added if isinstance(node.op, Reshape)]
    if any(reader.source[0].kind != "Shape" for reader in merge.shape_sources):
        raise NotMerged("other operators read the size or type of a tensor between them")
    if (reshapes or merge.shape_sources) and opset < _FIRST_OPSET_WITH_INTEGER_CONSTANTS:
        raise NotMerged(f"new shapes need opset {_FIRST_OPSET_WITH_INTEGER_CONSTANTS}")
    # A Reshape infers only one size. More must come from the old node's target, if it had one.
    for node in reshapes:
        if _target_shape(node).count(-1) > 1 and node.source.original.kind != "Reshape":
            raise NotMerged("a reshape between them has several dynamic sizes")
    return True


def write_merge(editor: GraphEditor, merge: Merge) -> None:
    """Put the merge's new nodes in the place of the old ones."""
    old = [member for node in merge.replaced for member in node.source]
    for node in merge.added[:-1]:  # the last one gives the old result, under its old name
        node.outputs[0].name = editor.unique_name(f"{node.outputs[0].name}_merged")
    editor.replace(old)  # with no new nodes given, this only removes them
    writer = _Writer(editor, old)
    for node, following in zip_longest(merge.added, merge.added[1:]):
        writer.place = _place(merge, node, following).source[-1]
        if isinstance(node.op, Layer):
            writer.layer(node, node.op)
        elif isinstance(node.op, Sum):
            writer.sum(node, node.op)
        else:
            writer.moved_step(node, node.source)
    for reader, value in merge.shape_sources.items():
        writer.place = reader.source[0]
        writer.shape(reader.source[0], value)


def _place(merge: Merge, node: Node, following: Node | None) -> Node:
    """The old node after which a new one goes.

    Most go after the last old node. But a moved step, and the node that makes its input, take the
    places of the old ones, since nodes in between may compute sizes from their shapes.
    """
    if isinstance(node.source, MovedStep):
        return node.source.original
    if following and isinstance(following.source, MovedStep) and node.outputs == following.inputs:
        step = following.source.original
        return next((old for old in merge.replaced if old.outputs == step.inputs), step)
    return merge.replaced[-1]


class _Writer:
    """Adds the new nodes of one merge, after the old node `place`."""

    def __init__(self, editor: GraphEditor, old: list[OnnxNode]) -> None:
        self.place = old[-1]
        self._editor = editor
        self._unique_name = editor.unique_name
        self._unused_names = set(old)

    def _add(
        self, kind: str, inputs: list[str], output: str, name: str = "", **attributes: Any
    ) -> NodeProto:
        node = self._editor.new_node(kind, inputs, output, name, **attributes)
        self._editor.insert_after(self.place, node)
        return node

    def _integers(self, name: str, numbers: Any) -> str:
        return self._editor.array(name, TensorProto.INT64, np.asarray(numbers))

    def _name_after(self, old: OnnxNode) -> str:
        """The name of an old node, if it goes and no new node has taken that name yet."""
        if old in self._unused_names:
            self._unused_names.remove(old)
            return str(old.proto.name)
        return self._unique_name(f"{old.name}_merged")

    def layer(self, node: Node, layer: Layer) -> None:
        """Write a new layer as a MatMul or Gemm if its old layer was one, or as a convolution."""
        editor = self._editor
        old: OnnxNode = node.source[0]
        name = self._name_after(old)
        source = node.inputs[0].name
        result = node.outputs[0].name
        dtype = onnx_type(layer.precision)
        stem = f"{old.inputs[1]}_merged"
        bias = bias_constant(editor, f"{stem}_bias", layer, flat=True)
        if old.kind == "MatMul":
            shape = layer.weight_shape[::-1]
            weight = editor.constant(stem, dtype, shape, lambda dtype: layer.new_weight(dtype).T)
            product = editor.unique_name(f"{result}_product") if bias else result
            self._add("MatMul", [source, weight], product, name)
            if bias:
                self._add("Add", [product, bias], result, editor.unique_name(f"{node.name}_bias"))
            return
        if old.kind == "Gemm" and not bias and editor.model_editor.model.opset < 11:  # it needs one
            bias = editor.array(f"{stem}_bias", dtype, np.zeros(layer.out_channels))
        inputs = [source, editor.constant(stem, dtype, layer.weight_shape, layer.new_weight)]
        inputs += [bias] if bias else []
        if old.kind == "Gemm":
            self._add("Gemm", inputs, result, name, transB=1)
        else:
            kind = "ConvTranspose" if layer.inputs_first else "Conv"
            self._add(kind, inputs, result, name, **_convolution_attributes(layer))

    def sum(self, node: Node, op: Sum) -> None:
        total = node.inputs[0].name
        result = node.outputs[0].name
        for position in range(1, len(node.inputs)):
            is_last = position == len(node.inputs) - 1
            output = result if is_last else self._unique_name(f"{result}_partial")
            kind = "Add" if op.weights[position] > 0 else "Sub"
            operands = [total, node.inputs[position].name]
            self._add(kind, operands, output, self._unique_name(f"{node.name}_rest"))
            total = output

    def moved_step(self, node: Node, step: MovedStep) -> None:
        """Copy the old node, with the new number of channels wherever its arguments state sizes."""
        old: OnnxNode = step.original.source[0]
        name = self._name_after(old)
        source = node.inputs[0].name
        result = node.outputs[0].name
        if isinstance(node.op, Reshape):
            sizes = _target_shape(node)
            if sizes.count(-1) > 1:
                target = self._overwritten(old.inputs[1], sizes)
            else:
                target = self._integers(f"{old.outputs[0]}_shape", sizes)
            self._add("Reshape", [source, target], result, name)
            return
        inputs = [source, *old.inputs[1:]]
        # A Resize reads scales (input 2) or sizes (input 3). It may list the other one as empty.
        scales = self._editor.model_editor.constants.optional(self._editor.scope, old.input(2))
        if old.kind == "Resize" and old.input(3) and (scales is None or not scales.size):
            rank = len(node.outputs[0].shape or ())
            axes = old.get("axes") or range(rank)
            channel_axis = step.axis, step.axis + rank
            sizes = [step.channels if axis in channel_axis else -1 for axis in axes]
            inputs[3] = self._overwritten(old.inputs[3], sizes)
        self._add(old.kind, inputs, result, name).attribute.extend(old.proto.attribute)

    def _overwritten(self, old: str, sizes: list[int]) -> str:
        """A tensor of these sizes, in which each -1 stands for the entry of the tensor `old`."""
        stays = np.equal(sizes, -1)
        if stays.all():
            return old
        stored = self._editor.model_editor.constants.optional(self._editor.scope, old)
        if stored is not None:
            return self._integers(f"{old}_merged", np.where(stays, stored, sizes))
        # `old` is computed at run time, so compute `old * mask + fixed` there.
        mask = self._integers(f"{old}_mask", stays)
        fixed = self._integers(f"{old}_fixed", np.where(stays, 0, sizes))
        masked = self._add("Mul", [old, mask], self._unique_name(f"{old}_masked"))
        return self._add("Add", [*masked.output, fixed], self._unique_name(f"{old}_merged")).output[
            0
        ]

    def shape(self, node: OnnxNode, value: Value) -> None:
        """Make a Shape of a tensor that is gone give the same sizes, taken from `value`."""
        self._editor.replace([node])
        whole = self._editor.scope.type_of(node.inputs[0]).shape or ()
        wanted = whole[node.get("start") : node.get("end")]
        result = node.outputs[0]
        numbers = [size if isinstance(size, int) else 0 for size in wanted]
        fixed = self._integers(f"{result}_fixed", numbers)
        if all(isinstance(size, int) for size in wanted):
            self._add("Identity", [fixed], result, node.proto.name)
            return
        # List the fixed sizes and then the value's, and pick each size from one or the other.
        places = [
            axis if isinstance(size, int) else len(wanted) + (value.shape or ()).index(size)
            for axis, size in enumerate(wanted)
        ]
        sizes = self._add("Shape", [value.name], self._unique_name(f"{result}_source"))
        both = self._add(
            "Concat", [fixed, *sizes.output], self._unique_name(f"{result}_sizes"), axis=0
        )
        picks = self._integers(f"{result}_places", places)
        self._add("Gather", [*both.output, picks], result, node.proto.name)


def _convolution_attributes(layer: Layer) -> dict[str, Any]:
    assert layer.window is not None
    strides, dilations, begins, ends = layer.window
    attributes = {
        "group": layer.groups,
        "kernel_shape": layer.weight_shape[2:],
        "strides": strides,
        "dilations": dilations,
        "pads": [*begins, *(max(end, 0) for end in ends)],
    }
    if min(ends) < 0:  # that is how a `Window` holds a transposed convolution's output padding
        attributes["output_padding"] = [max(-end, 0) for end in ends]
    return attributes


def _target_shape(reshape: Node) -> list[int]:
    """The sizes of its result, with -1 for each that is dynamic."""
    return [size if isinstance(size, int) else -1 for size in reshape.outputs[0].shape or ()]
