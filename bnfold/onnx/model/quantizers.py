"""Find the float layers that a fold or merge could leave directly between two quantizers.

    DequantizeLinear → BatchNormalization → Gemm → QuantizeLinear

Once the BatchNorm is folded into the Gemm, ONNX Runtime's optimiser takes the Gemm for a quantized
layer, and rounds its float weight with one scale for all channels. The fold may have made some
weights far larger than the rest, which then lose most of their precision. So the fold is exact in
floats, yet the served output is wrong. For that reason bnfold leaves alone the layers (Conv, Gemm
and the like) in a *linear run*, a chain of linear operators, between two quantizers.

A `Scope` is the index of one graph, and an `OnnxNode` wraps a `NodeProto`. `Constants` says which
tensors have the same value on every run.
"""

from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope

# fmt: off
KEEPS_LEVELS = {
    "Cast", "Dropout", "Expand", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Slice",
    "Squeeze", "Transpose", "Unsqueeze",
}
"""Operators that keep a quantized tensor's integer values, its *levels*.

A runtime moves a quantizer past them, or drops them.
"""
_LINEAR = KEEPS_LEVELS | {
    *LAYERS, "Add", "AveragePool", "BatchNormalization", "Concat", "DepthToSpace", "Div", "Gather",
    "Mean", "Mul", "Neg", "Resize", "SpaceToDepth", "Split", "Sub", "Sum", "Upsample",
}
# fmt: on
_JOINS_QUANTIZER = KEEPS_LEVELS | {"Clip", "Relu"}
"""The operators that a runtime can clear from between a layer and the QuantizeLinear after it."""


def between_quantizers(scope: Scope, constants: Constants) -> set[OnnxNode]:
    """The nodes on the linear runs of one graph from a DequantizeLinear to a QuantizeLinear."""
    if not any(_is(node, "QuantizeLinear") for node in scope.nodes):
        return set()
    linear = _linear_in_one_dequantized_tensor(scope, constants)
    found = set()
    leads_to_quantizer: set[str] = set()
    for node in reversed(scope.nodes):
        feeds_quantizer = not leads_to_quantizer.isdisjoint(node.outputs)
        if feeds_quantizer and node in linear:
            found.add(node)
            leads_to_quantizer.update(node.inputs)
        elif _is(node, "QuantizeLinear") or (feeds_quantizer and node.kind in _JOINS_QUANTIZER):
            leads_to_quantizer.add(node.input(0))
    return found


def _linear_in_one_dequantized_tensor(scope: Scope, constants: Constants) -> set[OnnxNode]:
    """The nodes that are linear in the result of one DequantizeLinear, and in nothing else.

    Only such nodes can become one layer. A sum with another tensor stays a sum.
    """
    found = set()
    origins: dict[str, str] = {}  # for each such tensor, the quantized one that it comes from
    for node in scope.nodes:
        if not node.outputs or constants.is_constant_or_dequantized(scope, node.outputs[0]):
            continue
        if _is(node, "DequantizeLinear"):
            origins[node.outputs[0]] = node.input(0)
        elif _is_linear(node):
            operands = node.inputs[:1] if node.kind in KEEPS_LEVELS else node.inputs
            # A layer with a dequantized weight is quantized already, and ends the run: that weight
            # counts as a variable here, and has no origin.
            variables = [
                name for name in operands if name and not constants.is_constant(scope, name)
            ]
            their_origins = {origins.get(name) for name in variables}
            origin = their_origins.pop() if len(their_origins) == 1 else None
            if origin is not None:
                origins.update(dict.fromkeys(node.outputs, origin))
                found.add(node)
    return found


def _is_linear(node: OnnxNode) -> bool:
    if node.kind == "LeakyRelu":  # with a slope of 1 it changes nothing
        return "alpha" in node.attributes and node.attributes["alpha"].f == 1
    return node.kind in _LINEAR


def _is(node: OnnxNode, operator: str) -> bool:
    """ONNX Runtime has quantizers of the same names in a domain of its own."""
    return node.kind in (operator, f"com.microsoft::{operator}")
