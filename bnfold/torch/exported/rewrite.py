"""Rewrite a copy of a `torch.export` program, with the folds and merges that the planner chose.

The `Plan` speaks of `Node`s in the planner's own graph. A node's `op` holds its new numbers: it is
a `Layer`, which has weights, or an `Affine`, which is `scale * x + shift`. Its `source` lists the
recorded aten operators (`Call`s) that it stands for. Each call leads to its `fx_node` in the
program, which the `ProgramEditor` changes. The plan asks for four kinds of edit:

    merges      new layers, and perhaps their sum, take the place of several linear operators
    removed     the readers of a folded norm read its input, or a copy of that
    kept        on request, a BatchNorm that stays is "respelled": written as a Conv, or Mul and Add
    edited      a layer or norm that absorbed a fold gets new tensors

Each fx node gets tensors of its own, so the calls of one module may end up with different weights.
`numbers` makes those tensors, on the device and in the memory format of a `template` tensor.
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
from bnfold.torch.exported.nodes import RESHAPES_WITH_SIZES, arguments, holder_path, nodes_read
from bnfold.torch.lift import layers
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Activation, Call, Trace

aten = torch.ops.aten


def apply_plan(
    editor: ProgramEditor, trace: Trace, plan: Plan, leftover: Leftover, fills: Mapping[Node, Fills]
) -> list[Kept]:
    """Make the plan's edits, and return the BatchNorms that were respelled.

    Args:
        editor: The copy of the program.
        trace: The run of that copy, from which the plan was made.
        plan: The changes to make.
        leftover: How to write the BatchNorms that stay.
        fills: For the γ and β of a LayerNorm or the like, the numbers at which they do nothing,
            such as 1 and 0. Once they are folded they get these, and their operator stays.
    """
    for merge in plan.merges:
        _write_merge(editor, merge)

    _remove_norms(editor, trace, [node.source for node in plan.removed if node not in fills])
    for node in plan.removed:
        if node in fills:
            _overwrite(editor, numbers.filled(fills[node]))

    respelled = {}
    for kept in plan.kept:
        spec = leftover_spec(kept, leftover)  # None if the norm is to stay as it is
        if spec is not None:
            node = kept.calls[0]  # in a program, each call of a BatchNorm is listed on its own
            _respell(editor, node, spec)
            respelled[node] = kept

    for node in plan.edited:
        if isinstance(node.op, Layer):
            _edit_layer(editor, node.source[0], node.op)
        elif isinstance(node.op, Affine) and node not in respelled:
            _edit_affine(editor, node, node.op)
    return list(respelled.values())


def _input_of(calls: list[Call]) -> fx.Node:
    """The fx node from which the first of these calls reads its input, after the edits so far."""
    return next(nodes_read(calls, calls[0].inputs[0]))


def _replace(editor: ProgramEditor, calls: list[Call], result: fx.Node) -> None:
    """Remove these calls, and let the readers of the last one read `result`."""
    for call in calls[:-1]:
        editor.discard(call.fx_node)
    editor.replace(calls[-1].fx_node, result)


def _overwrite(editor: ProgramEditor, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        editor.overwrite(name, tensor)


def _remove_norms(editor: ProgramEditor, trace: Trace, norms: list[list[Call]]) -> None:
    """Remove each norm, given as its calls. A `clone` stays if a later view or write needs one."""
    clone_formats = needed_copies(trace, norms)
    for calls in norms:
        result = _input_of(calls)
        if calls[0] in clone_formats:
            last = calls[-1].fx_node
            layout = clone_formats[calls[0]]
            result = editor.add(last, aten.clone.default, result, memory_format=layout)
        _replace(editor, calls, result)


def _edit_layer(editor: ProgramEditor, call: Call, layer: Layer) -> None:
    """Give a layer that absorbed a fold its new weight and bias."""
    fx_node = call.fx_node
    if layer.form is not Form.CONV_OR_LINEAR:
        # An embedding or a recurrent layer is edited only if nothing else reads its tensors.
        _overwrite(editor, numbers.one_sided_slots(layer, call))
        return
    if call.name in layers.MATMULS:  # `x @ w` may need a bias now, so it is written anew
        new = _add_layer(editor, before=fx_node, old=call, layer=layer, x=_input_of([call]))
        editor.replace(fx_node, new)
        return

    dtype = call.inputs[0].dtype
    template = numbers.stored_tensor(call)
    tensors = {}
    if layer.weight_changes:
        tensors["weight"] = numbers.layer_weight(layer, dtype, template)
    bias = numbers.layer_bias(layer, dtype, template)
    if bias is not None:
        tensors["bias"] = bias
    elif call.named["bias"] is not None:  # the plan drops it, as an InstanceNorm cancels it
        editor.set_argument(fx_node, "bias", None)
    for part, tensor in tensors.items():
        # A new or computed tensor has no name yet, and goes to the module of the old weight.
        old_name = editor.stored_name(arguments(fx_node)[part])
        name = old_name or join(holder_path(call.named["weight"]), part)
        editor.set_argument(fx_node, part, editor.store(name, tensor))
    # Dilation has no effect on a 1×1 kernel, but can make PyTorch add a bias very slowly.
    if numbers.has_idle_dilation(call):
        editor.set_argument(fx_node, "dilation", [1] * (len(layer.weight_shape) - 2))


def _edit_affine(editor: ProgramEditor, node: Node, op: Affine) -> None:
    """Give a norm, or arithmetic with constants, the numbers that it has after absorbing a fold."""
    is_arithmetic = op.operators is not None  # this counts its Muls and Adds, and is None in a norm
    if not is_arithmetic:
        call = node.source[0]
        for part, tensor in numbers.norm_parts(op, call).items():
            old_name = call.named[part].slot.name
            editor.set_argument(call.fx_node, part, editor.store(old_name, tensor))
    elif op.rewritable is Rewritable.SCALE_AND_SHIFT:
        _write_arithmetic(editor, node, op.scale, op.shift)
    else:  # it is a lone addition, and must not become two operators
        _write_arithmetic(editor, node, scale=None, shift=op.shift)


def _respell(editor: ProgramEditor, node: Node, spec: dict[str, Any]) -> None:
    """Write a BatchNorm as `spec` says: as a Mul and an Add, or as a depthwise 1×1 convolution."""
    op = node.op
    assert isinstance(op, Affine) and op.channels is not None
    axis, channels = op.channels
    scale = to_vector(op.scale, channels)
    shift = to_vector(op.shift, channels)
    if spec["type"] == "affine":
        _write_arithmetic(editor, node, along(scale, axis), along(shift, axis))
        return
    calls = node.source
    weight = _store(editor, node, "scale", scale.reshape(channels, 1, *spec["kernel"]))
    bias = _store(editor, node, "shift", shift)
    convolution = _add_convolution(editor, calls[-1].fx_node, spec, _input_of(calls), weight, bias)
    _replace(editor, calls, convolution)


def _write_arithmetic(editor: ProgramEditor, node: Node, scale: Array | None, shift: Array) -> None:
    """Replace a node's calls with `x * scale + shift`, or with `x + shift` if there is no scale."""
    calls = node.source
    result = _input_of(calls)
    last = calls[-1].fx_node
    if scale is not None:
        result = editor.add(last, aten.mul.Tensor, result, _store(editor, node, "scale", scale))
    result = editor.add(last, aten.add.Tensor, result, _store(editor, node, "shift", shift))
    _replace(editor, calls, result)


def _store(editor: ProgramEditor, node: Node, name: str, array: Array) -> fx.Node | float:
    """Store a new scale or shift, in the module that holds the node's old tensors."""
    calls = node.source
    with_tensors = [call for call in calls if call.constants]
    if with_tensors:
        module_path = holder_path(with_tensors[0].constants[0])
        template = numbers.stored_tensor(with_tensors[0])
    elif array.ndim:  # the old operands were Python numbers, which cannot hold a vector
        module_path = node.name
        template = calls[0].fx_node.meta["val"]
    else:
        return float(array)
    tensor = numbers.as_tensor(array, calls[0].inputs[0].dtype, template)
    return editor.store(join(module_path, name), tensor)


def _write_merge(editor: ProgramEditor, merge: Merge) -> None:
    """Put the operators in `merge.added` where the last of those in `merge.replaced` was."""
    calls = sorted(calls_of(merge.replaced), key=lambda call: call.time)
    last = calls[-1].fx_node
    # The new layers may also take in a step, such as a pad, that stays in the graph.
    old_readers = calls + calls_of(merge.kept_for_other_readers)
    fx_node_of: dict[Value, fx.Node] = {}
    for value in merge.inputs:
        assert isinstance(value, Activation)
        fx_node_of[value] = next(nodes_read(old_readers, value))
        # The new layers may read the input later than the old ones did. `needed_copies` uses that
        # time to tell whether an in-place write comes before the read.
        value.memory.last_read = max(value.memory.last_read, calls[-1].time)

    for node in merge.added:
        result, *others = (fx_node_of[value] for value in node.inputs)
        if isinstance(node.op, Layer):  # its `source` is that of one of the old layers
            result = _add_layer(editor, before=last, old=node.source[0], layer=node.op, x=result)
        elif isinstance(node.op, Sum):
            signs = node.op.weights[1:]  # the first operand is a new layer's, with the factor 1
            for other, sign in zip(others, signs, strict=True):
                operator = aten.add.Tensor if sign > 0 else aten.sub.Tensor
                result = editor.add(last, operator, result, other)
        else:  # only here is `source` a `MovedStep`, and not a list of calls
            result = _add_moved_step(editor, before=last, step=node.source, x=result)
        fx_node_of[node.outputs[0]] = result
    _replace(editor, calls, editor.in_layout_of(last, result))


def _add_layer(
    editor: ProgramEditor, before: fx.Node, old: Call, layer: Layer, x: fx.Node
) -> fx.Node:
    """Add a convolution or a Linear of `x`, whose tensors go to the module of the `old` layer."""
    operands = layers.layer_operands(old)
    assert operands is not None
    module_path = holder_path(operands.weight)
    dtype = x.meta["val"].dtype
    template = numbers.stored_tensor(old)
    is_convolution = len(layer.weight_shape) > 2
    new_weight = numbers.layer_weight(layer, dtype, template)
    if layer.inputs_first and not is_convolution:  # it is (in, out), and a Linear's is (out, in)
        new_weight = new_weight.T.contiguous()
    weight = editor.store(join(module_path, "weight"), new_weight)
    new_bias = numbers.layer_bias(layer, dtype, template)
    bias = None if new_bias is None else editor.store(join(module_path, "bias"), new_bias)
    if is_convolution:
        return _add_convolution(editor, before, layer_spec(layer), x, weight, bias)
    if old.name in ("linear", "matmul"):
        return editor.add(before, aten.linear.default, x, weight, bias)
    # The graph may be decomposed, and back ends then know a Linear as a permute and an mm or addmm.
    transposed = editor.add(before, aten.permute.default, weight, [1, 0])
    if bias is None:
        return editor.add(before, aten.mm.default, x, transposed)
    return editor.add(before, aten.addmm.default, bias, x, transposed)


def _add_convolution(
    editor: ProgramEditor, before: fx.Node, spec: dict[str, Any], *operands: Any
) -> fx.Node:
    """Add a convolution of an input, a weight and a bias, with the settings in `spec`."""
    rank = len(spec["kernel"])
    is_transposed = "output_padding" in spec
    extra = spec.get("output_padding", [0] * rank)
    start = [*operands, spec["stride"], spec["padding"]]
    # After run_decompositions(), back ends expect the general operator, and not conv2d or the like.
    if editor.original.dialect != "TRAINING":
        rest = [spec["dilation"], is_transposed, extra, spec["groups"]]
        return editor.add(before, aten.convolution.default, *start, *rest)
    if is_transposed:
        overloads = getattr(aten, f"conv_transpose{rank}d")
        operator = overloads.default if rank == 1 else overloads.input  # as aten has named them
        return editor.add(before, operator, *start, extra, spec["groups"], spec["dilation"])
    operator = getattr(aten, f"conv{rank}d").default
    return editor.add(before, operator, *start, spec["dilation"], spec["groups"])


def _add_moved_step(editor: ProgramEditor, before: fx.Node, step: MovedStep, x: fx.Node) -> fx.Node:
    """Repeat a resize, pool, transpose or reshape that a merge has moved past a layer.

    It now runs on `x`, whose number of channels may differ from that of its old input.
    """
    call = step.original.source[0]
    old = call.fx_node
    if call.name not in RESHAPES_WITH_SIZES:
        return editor.add(before, old.target, x, *old.args[1:], **old.kwargs)
    sizes = list(old.args[1])
    sizes[step.axis] = step.channels
    return editor.add(before, aten.reshape.default, x, sizes)
