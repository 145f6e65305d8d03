"""Apply a plan to a copy of an exported program.

The `Plan` speaks of `Node`s in the planner's graph. Each has the recorded `Call`s that it stands
for as its `source`, and each call has its fx node as `source`. This file makes four kinds of edit:

    merged       new layers, moved steps and their sum take the place of several operators
    removed      the readers of a folded norm read its input, or a copy of that
    respelled    a BatchNorm that stays becomes a convolution, or a Mul and an Add
    edited       a layer or norm that absorbed a fold gets new tensors

Each fx node gets tensors of its own, so the calls of one module may end up with different weights.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.graph import Node, Value
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Rewritable, Sum
from bnfold.core.plan import Kept, Merge, MovedStep, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import numbers
from bnfold.torch.apply.aliasing import needed_copies
from bnfold.torch.apply.new_layers import calls_of, layer_spec, leftover_spec
from bnfold.torch.exported.editor import ProgramEditor
from bnfold.torch.exported.nodes import RESHAPES_WITH_SIZES, arguments, holder, nodes_read
from bnfold.torch.lift import layers
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Activation, Call, Trace

aten = torch.ops.aten


def apply_plan(
    editor: ProgramEditor, trace: Trace, plan: Plan, form: Leftover, fills: Mapping[Node, Fills]
) -> list[Kept]:
    """Make the plan's edits, and return the BatchNorms that were respelled.

    Args:
        editor: The copy of the program.
        trace: The run of that copy, from which the plan was made.
        plan: The changes to make.
        form: How to write the BatchNorms that stay.
        fills: For the γ and β of a LayerNorm or the like, what to store once they are folded.
    """
    for merge in plan.merges:
        _write_merge(editor, merge)
    _remove(editor, trace, [node.source for node in plan.removed if node not in fills])
    for node in plan.removed:
        _overwrite(editor, numbers.filled(fills.get(node, {})))

    respelled = {}
    for kept in plan.kept:
        spec = leftover_spec(kept, form)
        if spec is not None:
            _respell(editor, kept.calls[0], spec)
            respelled[kept.calls[0]] = kept

    for node in plan.edited:
        if isinstance(node.op, Layer):
            _edit_layer(editor, node.source[0], node.op)
        elif isinstance(node.op, Affine) and node not in respelled:
            _edit_affine(editor, node, node.op)
    return list(respelled.values())


def _input(calls: list[Call]) -> fx.Node:
    """The node from which the first of these calls now reads its input."""
    return next(nodes_read(calls, calls[0].inputs[0]))


def _replace(editor: ProgramEditor, calls: list[Call], result: fx.Node) -> None:
    for call in calls[:-1]:
        editor.discard(call.fx_node)
    editor.replace(calls[-1].fx_node, result)


def _overwrite(editor: ProgramEditor, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        editor.overwrite(name, tensor)


def _remove(editor: ProgramEditor, trace: Trace, norms: list[list[Call]]) -> None:
    copies = needed_copies(trace, norms)
    for calls in norms:
        result = _input(calls)
        if calls[0] in copies:  # a later view or in-place write needs a tensor of its own
            layout = copies[calls[0]]
            result = editor.add(calls[-1].fx_node, aten.clone.default, result, memory_format=layout)
        _replace(editor, calls, result)


def _edit_layer(editor: ProgramEditor, call: Call, layer: Layer) -> None:
    node = call.fx_node
    if layer.form is not Form.CONV_OR_LINEAR:  # an embedding or a recurrent layer
        _overwrite(editor, numbers.one_sided_slots(layer, call))
        return
    if call.name in layers.MATMULS:  # `x @ w` has no place for a bias
        editor.replace(node, _add_layer(editor, node, call, layer, _input([call])))
        return
    like = call.inputs[0].dtype, numbers.stored_tensor(call)
    tensors = {"weight": numbers.layer_weight(layer, *like)} if layer.weight_changes else {}
    bias = numbers.layer_bias(layer, *like)
    if bias is not None:
        tensors["bias"] = bias
    elif call.named["bias"] is not None:  # an InstanceNorm has cancelled it
        editor.set_argument(node, "bias", None)
    for part, tensor in tensors.items():
        name = editor.stored_name(arguments(node)[part]) or join(holder(call.named["weight"]), part)
        editor.set_argument(node, part, editor.store(name, tensor))
    if numbers.has_idle_dilation(call):
        editor.set_argument(node, "dilation", [1] * (len(layer.weight_shape) - 2))


def _edit_affine(editor: ProgramEditor, node: Node, op: Affine) -> None:
    if op.operators is not None:  # it is plain arithmetic
        _write_arithmetic(
            editor,
            node,
            op.scale if op.rewritable is Rewritable.SCALE_AND_SHIFT else None,
            op.shift,
        )
        return
    call = node.source[0]
    for part, tensor in numbers.norm_parts(op, call).items():
        editor.set_argument(call.fx_node, part, editor.store(call.named[part].slot.name, tensor))


def _respell(editor: ProgramEditor, node: Node, spec: dict[str, Any]) -> None:
    op = node.op
    assert isinstance(op, Affine) and op.channels is not None
    axis, channels = op.channels
    scale = to_vector(op.scale, channels)
    shift = to_vector(op.shift, channels)
    if spec["type"] == "affine":
        _write_arithmetic(editor, node, along(scale, axis), along(shift, axis))
        return
    weight = _store(editor, node, "scale", scale.reshape(channels, 1, *spec["kernel"]))
    operands = _input(node.source), weight, _store(editor, node, "shift", shift)
    _replace(
        editor, node.source, _add_convolution(editor, node.source[-1].fx_node, spec, *operands)
    )


def _write_arithmetic(editor: ProgramEditor, node: Node, scale: Array | None, shift: Array) -> None:
    """Replace a node's calls with `x * scale + shift`."""
    result = _input(node.source)
    last = node.source[-1].fx_node
    if scale is not None:
        result = editor.add(last, aten.mul.Tensor, result, _store(editor, node, "scale", scale))
    result = editor.add(last, aten.add.Tensor, result, _store(editor, node, "shift", shift))
    _replace(editor, node.source, result)


def _store(editor: ProgramEditor, node: Node, name: str, array: Array) -> fx.Node | float:
    """Store a new scale or shift, in the module that holds the node's old constants."""
    first = node.source[0]
    call = next((call for call in node.source if call.constants), None)
    if call is None and not array.ndim:
        return float(array)
    owner = holder(call.constants[0]) if call else node.name
    template = numbers.stored_tensor(call) if call else first.fx_node.meta["val"]
    return editor.store(
        join(owner, name), numbers.as_tensor(array, first.inputs[0].dtype, template)
    )


def _write_merge(editor: ProgramEditor, merge: Merge) -> None:
    """Put the merge's new operators where the last of the old ones was."""
    calls = sorted(calls_of(merge.replaced), key=lambda call: call.time)
    last = calls[-1].fx_node
    written: dict[Value, fx.Node] = {}
    for value in merge.inputs:
        assert isinstance(value, Activation)
        written[value] = next(nodes_read(calls + calls_of(merge.kept_for_other_readers), value))
        value.memory.last_read = max(value.memory.last_read, calls[-1].time)
    for node in merge.added:
        result, *others = (written[value] for value in node.inputs)
        if isinstance(node.op, Layer):
            result = _add_layer(editor, last, node.source[0], node.op, result)
        elif isinstance(node.op, Sum):
            for other, sign in zip(others, node.op.weights[1:], strict=True):
                operator = aten.add.Tensor if sign > 0 else aten.sub.Tensor
                result = editor.add(last, operator, result, other)
        else:
            result = _add_moved_step(editor, last, node.source, result)
        written[node.outputs[0]] = result
    _replace(editor, calls, editor.in_layout_of(last, result))


def _add_layer(
    editor: ProgramEditor, before: fx.Node, old: Call, layer: Layer, source: fx.Node
) -> fx.Node:
    """Add a convolution or a Linear, whose tensors go to the module of the `old` layer."""
    operands = layers.layer_operands(old)
    assert operands is not None
    owner = holder(operands.weight)
    like = source.meta["val"].dtype, numbers.stored_tensor(old)
    is_convolution = len(layer.weight_shape) > 2
    tensor = numbers.layer_weight(layer, *like)
    if layer.inputs_first and not is_convolution:
        tensor = tensor.T.contiguous()
    weight = editor.store(join(owner, "weight"), tensor)
    new_bias = numbers.layer_bias(layer, *like)
    bias = None if new_bias is None else editor.store(join(owner, "bias"), new_bias)
    if is_convolution:
        return _add_convolution(editor, before, layer_spec(layer), source, weight, bias)
    if old.name in ("linear", "matmul"):
        return editor.add(before, aten.linear.default, source, weight, bias)
    # In a decomposed graph, back ends look for a Linear's own weight, permuted.
    transposed = editor.add(before, aten.permute.default, weight, [1, 0])
    if bias is None:
        return editor.add(before, aten.mm.default, source, transposed)
    return editor.add(before, aten.addmm.default, bias, source, transposed)


def _add_convolution(
    editor: ProgramEditor, before: fx.Node, spec: dict[str, Any], *operands: Any
) -> fx.Node:
    """Add a convolution of an input, a weight and a bias, spelled as the rest of the graph is."""
    rank = len(spec["kernel"])
    is_transposed = "output_padding" in spec
    extra = spec.get("output_padding", [0] * rank)
    start = [*operands, spec["stride"], spec["padding"]]
    if editor.source.dialect != "TRAINING":  # it is decomposed
        rest = [spec["dilation"], is_transposed, extra, spec["groups"]]
        return editor.add(before, aten.convolution.default, *start, *rest)
    if is_transposed:
        overloads = getattr(aten, f"conv_transpose{rank}d")
        operator = overloads.default if rank == 1 else overloads.input
        return editor.add(before, operator, *start, extra, spec["groups"], spec["dilation"])
    operator = getattr(aten, f"conv{rank}d").default
    return editor.add(before, operator, *start, spec["dilation"], spec["groups"])


def _add_moved_step(
    editor: ProgramEditor, before: fx.Node, step: MovedStep, source: fx.Node
) -> fx.Node:
    """Repeat a resize, pool, transpose or reshape on a tensor with another number of channels."""
    call = step.original.source[0]
    old = call.fx_node
    if call.name not in RESHAPES_WITH_SIZES:
        return editor.add(before, old.target, source, *old.args[1:], **old.kwargs)
    sizes = list(old.args[1])
    sizes[step.axis] = step.channels
    return editor.add(before, aten.reshape.default, source, sizes)
