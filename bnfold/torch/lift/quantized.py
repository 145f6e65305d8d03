"""Recognise fake quantization, so that it is not taken for a BatchNorm or for another obstacle."""

from collections import defaultdict

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Opaque
from bnfold.core.reasons import Reason
from bnfold.torch.lift import weighted
from bnfold.torch.trace.calls import Call, Constant, Frame, Trace

_SCALINGS = ("mul", "div")
# How a quantization library's own wiring shows in a trace.
_SYMPTOMS = (Reason.HOOK, Reason.INLINE, Reason.OWN_CODE, Reason.OTHER_PATH, Reason.DYNAMIC_WEIGHTS)


def quantizer_calls(trace: Trace) -> set[Call]:
    """The quantizers, and all operators of a module that only rounds and then scales back."""
    found = {call for call in trace.calls if "quant" in call.name and "quantile" not in call.name}
    for call in (call for call in trace.calls if call.name == "round"):
        frame = next((frame for frame in call.frame.lineage() if _scales_after(frame, call)), None)
        if frame and frame.path and not any(map(_is_layer_or_norm, frame.calls())):
            found.update(frame.calls())
    return found


def _scales_after(frame: Frame, rounding: Call) -> bool:
    return any(call.name in _SCALINGS and call.time > rounding.time for call in frame.calls())


def _is_layer_or_norm(call: Call) -> bool:
    return call.name in weighted.NORMS or call.name.startswith(
        ("conv", "linear", "addmm", "matmul", "mm")
    )


def has_quantized_weight(call: Call, trace: Trace, quantizers: set[Call]) -> bool:
    operands = weighted.layer_operands(call)
    if not operands and not _is_layer_or_norm(call):
        return False
    weight = operands.weight if operands else call.named.get("weight")
    return isinstance(weight, Constant | Value) and _is_quantized(weight, trace, quantizers)


def _is_quantized(weight: Constant | Value, trace: Trace, quantizers: set[Call]) -> bool:
    """Whether the model rounds these weights, or computes them from integers."""
    if isinstance(weight, Value):
        maker = trace.facts[weight].maker
        while maker is not None and maker not in quantizers and len(maker.inputs) == 1:
            maker = trace.facts[maker.inputs[0]].maker
        return maker in quantizers
    maker = weight.call
    if maker is None:
        return not next(iter(weight.slots)).tensor.is_floating_point()
    rounds = maker in quantizers or "quant" in maker.name or maker.name in ("round", "sign")
    return rounds or any(_is_quantized(constant, trace, quantizers) for constant in maker.constants)


def blame_quantization(graph: Graph) -> None:
    """Between quantized layers, give quantization as the reason for hooks and computed weights."""
    for node in _around_quantizers(graph):
        if _undoes_fused_scale(node):
            node.op = Opaque(Reason.QUANTIZED)
        elif isinstance(node.op, Opaque) and node.op.is_batch_norm and node.op.reason in _SYMPTOMS:
            node.op = Opaque(Reason.QUANTIZED, is_batch_norm=True)
        for value in (value for value in node.outputs if value.pinned is Reason.HOOK):
            value.pinned = Reason.QUANTIZED


def _is_marked(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Opaque) and node.op.reason is Reason.QUANTIZED


def _around_quantizers(graph: Graph) -> list[Node]:
    """The quantized nodes, and those that no float layer parts from one."""
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for producer in (value.producer for value in node.inputs if value.producer):
            neighbours[node].append(producer)
            neighbours[producer].append(node)
    found = list(filter(_is_marked, graph.nodes))
    seen = set(found)
    for node in found:
        new = [
            other
            for other in neighbours[node]
            if other not in seen and not isinstance(other.op, Layer)
        ]
        seen.update(new)
        found += new
    return found


def _undoes_fused_scale(node: Node) -> bool:
    """PyTorch's fused modules scale a weight by γ/σ to round it, and then divide that out."""
    if node.source[0].name != "div" or not node.inputs or not _is_marked(node.inputs[0].producer):
        return False
    readers = node.outputs[0].readers
    if len(readers) == 1 and readers[0].source[0].name == "add":
        readers = readers[0].outputs[0].readers
    return any(reader.source[0].name in weighted.NORMS for reader in readers)
