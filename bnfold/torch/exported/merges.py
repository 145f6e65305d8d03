"""Write a merge into an exported program: its new layers, the steps that moved, and their sum."""

from operator import getitem
from typing import Any

import torch
from torch import fx

from bnfold.core.graph import Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Reshape, Sum
from bnfold.core.plan import Merge, MovedStep, NotMerged
from bnfold.torch.apply import numbers
from bnfold.torch.apply.merging import calls_of, check_own_writes, check_padding, layer_spec
from bnfold.torch.exported.draft import Draft
from bnfold.torch.exported.nodes import holder, name_of, nodes_read
from bnfold.torch.lift import weighted
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Call, Trace

aten = torch.ops.aten

_WITH_SIZES = ("view", "reshape", "_unsafe_view")
_WITHOUT_SIZES = ("flatten", "unsqueeze")
_METADATA_CHECK = "_assert_tensor_metadata"


def check_merge(merge: Merge, trace: Trace) -> None:
    """Raise `NotMerged` unless the merge can be written into the graph."""
    for node in merge.layers:
        assert isinstance(node.op, Layer)
        check_padding(node.op)
    for node in merge.added:
        if isinstance(node.op, Reshape):
            name = node.source.original.source[0].name
            if name not in _WITH_SIZES + _WITHOUT_SIZES:
                raise NotMerged(f"they would have to pass a {name}")
    check_own_writes(merge, trace)
    _check_inputs_last(merge, trace)
    _check_wiring(merge)


def _check_inputs_last(merge: Merge, trace: Trace) -> None:
    """The new nodes run where the last old one did, so their inputs must last until then."""
    end = max(call.time for call in calls_of(merge.replaced))
    for value in merge.inputs:
        if value not in trace.facts:
            raise NotMerged("a constant is added with them")
        facts = trace.facts[value]
        if any(facts.time < time <= end for time in facts.memory.writes):
            raise NotMerged("one of their inputs is overwritten before they end")


def _check_wiring(merge: Merge) -> None:
    """Compare the trace with the graph. Two views of a dynamic axis may be equal by chance."""
    calls = calls_of(merge.replaced + merge.bypassed)
    readings: dict[Value, set[fx.Node]] = {}
    for call in calls:
        readings.setdefault(call.outputs[0], set()).add(_behind_copies(call.source))
        for value in call.inputs:
            readings.setdefault(value, set()).update(map(_behind_copies, nodes_read([call], value)))
    if any(len(nodes) > 1 for nodes in readings.values()):
        raise NotMerged("they read views that may differ at another size")
    if any(reader.source[0].name != _METADATA_CHECK for reader in merge.shape_sources):
        raise NotMerged("other operators read the size of a tensor between them")
    for call in calls_of(merge.replaced[:-1]):
        if any(name_of(user).startswith("sym_") for user in call.source.users):
            raise NotMerged("other operators read the size of a tensor between them")


def _behind_copies(node: fx.Node) -> fx.Node:
    while name_of(node) in COPIES | DROPOUTS:
        node = node.all_input_nodes[0]
    if node.target is getitem and name_of(node.all_input_nodes[0]) in weighted.NORMS:
        return node.all_input_nodes[0]  # a decomposed norm returns several tensors
    return node


def write_merge(draft: Draft, trace: Trace, merge: Merge) -> None:
    """Put the merge's new operators where the last of the old ones was."""
    calls = sorted(calls_of(merge.replaced), key=lambda call: call.time)
    last = draft.originals[calls[-1].source.name]
    written: dict[Value, fx.Node] = {}
    for value in merge.inputs:
        read = next(nodes_read(calls + calls_of(merge.bypassed), value))
        written[value] = draft.current(read.name)
        memory = trace.facts[value].memory
        memory.last_read = max(memory.last_read, calls[-1].time)
    for node in merge.added:
        operands = [written[value] for value in node.inputs]
        if isinstance(node.op, Layer):
            result = _layer(draft, last, node, node.op, operands[0])
        elif isinstance(node.op, Sum):
            result = _sum(draft, last, node.op, operands)
        else:
            result = _moved_step(draft, last, node.source, operands[0])
        written[node.outputs[0]] = result
    for call in calls[:-1]:
        draft.discard(draft.originals[call.source.name])
    draft.substitute(last, draft.in_layout_of(last, result))


def _layer(draft: Draft, before: fx.Node, node: Node, layer: Layer, source: fx.Node) -> fx.Node:
    call: Call = node.source[0]
    operands = weighted.layer_operands(call)
    assert operands is not None and layer.window is not None
    owner = holder(operands.weight)
    dtype = source.meta["val"].dtype
    template = numbers.stored_tensor(call)
    weight = draft.store(join(owner, "weight"), numbers.layer_weight(layer, dtype, template))
    new_bias = numbers.layer_bias(layer, dtype, template)
    bias = None if new_bias is None else draft.store(join(owner, "bias"), new_bias)
    if layer.window.strides:
        return convolve(draft, before, layer_spec(layer), source, weight, bias)
    if call.name in ("linear", "matmul"):
        return draft.add(before, aten.linear.default, source, weight, bias)
    transposed = draft.add(before, aten.permute.default, weight, [1, 0])
    if bias is None:
        return draft.add(before, aten.mm.default, source, transposed)
    return draft.add(before, aten.addmm.default, bias, source, transposed)


def convolve(draft: Draft, before: fx.Node, spec: dict[str, Any], *operands: Any) -> fx.Node:
    """Add a convolution of an input, a weight and a bias, spelled as the rest of the graph is."""
    rank = len(spec["kernel"])
    is_transposed = "output_padding" in spec
    extra = spec.get("output_padding", [0] * rank)
    start = [*operands, spec["stride"], spec["padding"]]
    if draft.source.dialect != "TRAINING":
        rest = [spec["dilation"], is_transposed, extra, spec["groups"]]
        return draft.add(before, aten.convolution.default, *start, *rest)
    if is_transposed:
        overloads = getattr(aten, f"conv_transpose{rank}d")
        operator = overloads.default if rank == 1 else overloads.input
        return draft.add(before, operator, *start, extra, spec["groups"], spec["dilation"])
    operator = getattr(aten, f"conv{rank}d").default
    return draft.add(before, operator, *start, spec["dilation"], spec["groups"])


def _sum(draft: Draft, before: fx.Node, op: Sum, operands: list[fx.Node]) -> fx.Node:
    total = operands[0]
    for operand, sign in zip(operands[1:], op.weights[1:], strict=True):
        operator = aten.add.Tensor if sign > 0 else aten.sub.Tensor
        total = draft.add(before, operator, total, operand)
    return total


def _moved_step(draft: Draft, before: fx.Node, step: MovedStep, source: fx.Node) -> fx.Node:
    call: Call = step.original.source[0]
    old = draft.originals[call.source.name]
    if call.name not in _WITH_SIZES:
        return draft.add(before, old.target, source, *old.args[1:], **old.kwargs)
    sizes = list(old.args[1])  # type: ignore[arg-type]
    sizes[step.axis] = step.channels
    return draft.add(before, aten.reshape.default, source, sizes)
