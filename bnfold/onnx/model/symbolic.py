"""Follow sizes through Shape, Gather and arithmetic, with the package onnx-shape-inference.

That package guesses where it cannot know, and a fold that relied on a guess would be wrong:

    Add([M, 4], [N, 4])    it says [M, 4], though M may be 1
    x[:16] of [N]          it says [16], though N may be less
    If, Loop               it takes the shape of one branch, or of the first iteration

So the operators with such rules are moved to a domain of our own. There they get the package's rule
with each guess replaced by a new symbol, or no rule at all.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, infer_symbolic_shapes, registry

_DOMAIN = "bnfold"
# fmt: off
_BROADCASTING = {
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Expand",
    "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "MatMul", "Max", "Mean", "Min", "Mod",
    "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
}
_WITHOUT_RULE = {
    "DynamicQuantizeMatMul", "FusedMatMul", "If", "Loop", "MatMulInteger",
    "MatMulIntegerToFloat", "QLinearAdd", "QLinearMatMul", "QLinearMul", "QLinearWhere",
}
# fmt: on

for _package in ("onnx_ir", "onnx_shape_inference"):
    logging.getLogger(_package).addHandler(logging.NullHandler())


def infer_symbolically(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with more of its inner shapes declared. Its nodes are no longer fit to run."""
    try:
        inferred = ir.serde.deserialize_model(model)
        inferred.opset_imports[_DOMAIN] = 1
        for node in inferred.graph.all_nodes():
            has_our_rule = not node.domain and node.op_type in (*_BROADCASTING, "Slice")
            if has_our_rule or node.op_type in _WITHOUT_RULE:
                node.domain = _DOMAIN
        # It works in running order, so what it found before a failure holds.
        with suppress(ValueError):
            infer_symbolic_shapes(inferred, warn_on_missing=False, adopt_declared_symbols=False)
        return ir.serde.serialize_model(inferred)
    except Exception:  # this pass only adds reach: without it, BatchNorms stay as unknown-shape
        return model


def _infer_broadcast(context: ShapeInferenceContext, node: ir.Node) -> None:
    """An axis on which two different symbols meet may have the size of either."""
    shapes = [value.shape for value in node.inputs if value is not None]
    if node.op_type == "Expand":
        _, target = node.inputs
        sizes = None if target is None else context.get_symbolic_value(target)
        shapes[1] = None if sizes is None else ir.Shape(sizes)
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return
    _apply_package_rule(context, node)
    rank = len(node.outputs[0].shape or ())
    last_broadcast_axis = -3 if node.op_type == "MatMul" else -1
    if node.op_type == "MatMul" and min(map(len, known)) < 3:
        return  # only one side has batch axes
    guessed = []
    for axis in range(-rank, last_broadcast_axis + 1):
        sizes_met = {str(shape[axis]) for shape in known if -axis <= len(shape)}
        if len(sizes_met - {"1"}) > 1 and not any(map(str.isdecimal, sizes_met - {"1"})):
            guessed.append(axis)
    _forget(context, node.outputs[0], guessed)


def _infer_slice(context: ShapeInferenceContext, node: ir.Node) -> None:
    """A slice's length is known only where its bounds and the length of its axis are numbers."""
    _apply_package_rule(context, node)
    source = node.inputs[0]
    if source is None or source.shape is None or node.outputs[0].shape is None:
        return
    guessed = [
        axis
        for axis, (old, new) in enumerate(zip(source.shape, node.outputs[0].shape, strict=True))
        if old != new and not (isinstance(old, int) and isinstance(new, int))
    ]
    _forget(context, node.outputs[0], guessed)


def _apply_package_rule(context: ShapeInferenceContext, node: ir.Node) -> None:
    rule = registry.get("", node.op_type, version=context.opset)
    if rule is not None:
        rule(context, node)


def _forget(context: ShapeInferenceContext, value: ir.Value, axes: Iterable[int]) -> None:
    """Give each of these axes a symbol that equals no other."""
    if value.shape is not None:
        sizes = list(value.shape)
        for axis in axes:
            sizes[axis] = context.new_symbolic_dim()
        value.shape = ir.Shape(sizes)


registry.register(_DOMAIN, "Slice")(_infer_slice)
for _operator in _BROADCASTING:
    registry.register(_DOMAIN, _operator)(_infer_broadcast)
