"""Recognise fake quantization in a trace, so that the report names it as the obstacle.

In PyTorch, bnfold does not fold a BatchNorm into a fake-quantized layer, and advises the user to
export the model to ONNX and fold that. Without this module, a quantizer's scaling could pass for a
frozen BatchNorm, and the report would blame the library's hooks and computed weights.

A `Call` is a recorded aten operator, and the `maker` of the activations that it returns. Each
`Node` of the graph on which folds are planned has its calls as `source`. If no fold may cross it,
its op is `Opaque` and holds the reason to report. A tensor that must not change holds its reason in
`pinned`.
"""

from bnfold.core.graph import Graph, Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Opaque
from bnfold.core.reasons import Reason
from bnfold.torch.lift import affines, layers
from bnfold.torch.trace.calls import Activation, Call, Constant, Trace

_SYMPTOMS = (Reason.HOOK, Reason.INLINE, Reason.OWN_CODE, Reason.OTHER_PATH, Reason.DYNAMIC_WEIGHTS)
"""The reasons that a quantization library's hooks and wrappers would otherwise give a BatchNorm."""


def quantized_calls(trace: Trace) -> set[Call]:
    """The calls of the quantizers, and the layers that have quantized weights."""
    quantizers = {call for call in trace.calls if _is_quantizer(call)}
    for call in trace.calls:
        if call.name == "round":
            quantizers.update(_quantizer_around(call))
    operands = {call: layers.layer_operands(call) for call in trace.calls}
    weights = {call: each.weight for call, each in operands.items() if each}
    return quantizers | {call for call in weights if _is_rounded(weights[call], quantizers)}


def _is_quantizer(call: Call) -> bool:
    return "quant" in call.name and "quantile" not in call.name


def _quantizer_around(rounding: Call) -> list[Call]:
    """The calls of the smallest module that scales back after this rounding.

    That is taken for a hand-written quantizer, unless it is the model or holds a layer or a norm.
    """
    for frame in rounding.frame.lineage():  # the module calls around it, innermost first
        calls = list(frame.calls())
        if any(call.name in ("mul", "div") and call.time > rounding.time for call in calls):
            has_weights = any(call.name in layers.LAYERS | affines.NORMS for call in calls)
            return calls if frame.path and not has_weights else []  # the model itself has no path
    return []


def _is_rounded(weight: Constant | Activation, quantizers: set[Call]) -> bool:
    """Whether the model rounds these weights, or computes them from integers."""
    if isinstance(weight, Constant):  # computed from parameters and buffers, its `slots`, alone
        rounds = any(
            _is_quantizer(call) or call.name in ("round", "sign") for call in weight.computed_by
        )
        return rounds or not all(slot.tensor.is_floating_point() for slot in weight.slots)
    maker = weight.maker  # it is computed on each call, so look back for a quantizer
    while maker is not None and maker not in quantizers and len(maker.inputs) == 1:
        maker = maker.inputs[0].maker
    return maker in quantizers


def blame_quantization(graph: Graph) -> None:
    """Make quantization the reported reason around each quantizer, as far as the next layers."""
    pending = list(filter(_is_quantized, graph.nodes))
    seen = set(pending)
    for node in pending:
        neighbours = [value.producer for value in node.inputs if value.producer]
        neighbours += [reader for value in node.outputs for reader in value.readers]
        for other in neighbours:
            if other not in seen and not isinstance(other.op, Layer):
                seen.add(other)
                pending.append(other)

        if _undoes_fused_scale(node):
            node.op = Opaque(Reason.QUANTIZED)
        elif isinstance(node.op, Opaque) and node.op.is_batch_norm and node.op.reason in _SYMPTOMS:
            node.op = Opaque(Reason.QUANTIZED, is_batch_norm=True)
        for value in node.outputs:
            if value.pinned is Reason.HOOK:
                value.pinned = Reason.QUANTIZED


def _is_quantized(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Opaque) and node.op.reason is Reason.QUANTIZED


def _undoes_fused_scale(node: Node) -> bool:
    """Whether the node is a division between a quantized layer and its BatchNorm.

    PyTorch's fused training modules scale a weight by γ/σ to round it, and then divide that out.
    """
    if node.source[0].name != "div" or not node.inputs:
        return False
    if not _is_quantized(node.inputs[0].producer):
        return False
    readers = node.outputs[0].readers
    if len(readers) == 1 and readers[0].source[0].name == "add":  # the layer's bias
        readers = readers[0].outputs[0].readers
    return any(reader.source[0].name in affines.NORMS for reader in readers)
