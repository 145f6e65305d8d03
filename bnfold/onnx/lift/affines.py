"""Lift BatchNormalization, and Mul, Add, Sub and Div by constants, to the core's `Affine`.

To *lift* is to translate to the graph on which folds are planned. An `Affine` is
`scale * x + shift`, the op that folds remove. One Mul, Add, Sub or Div is a *step*. For now no fold
may remove it (`Role.PASSIVE`) or edit it (`Rewritable.NOTHING`): `core/arithmetic.py` later joins
the steps into runs, and decides which runs are a BatchNorm that an exporter wrote out.

`Unliftable` means that the node stays and no fold crosses it. Its reason, by default `NO_RULE`,
goes into the report. `Malformed` means that the node breaks the ONNX specification.
"""

from dataclasses import replace

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, compact, varying_axes
from bnfold.core.ops import Affine, BadStatistics, Rewritable, Role, batch_norm
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS, known_product
from bnfold.errors import InputError
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.modes import has_training_flag, is_flattened_layer_norm, uses_own_statistics
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
DEFAULT_EPSILON = float(np.float32(1e-5))
_LOOK_BACK = 4


def lift_batch_norm(context: Context, node: OnnxNode) -> Affine:
    if len(node.inputs) != 5 or not all(node.inputs):
        raise Malformed("it needs five inputs")
    if is_flattened_layer_norm(context, node):
        raise Unliftable(Reason.LAYER_NORM)
    if has_training_flag(context, node) or uses_own_statistics(context, node):
        raise Unliftable(Reason.BATCH_STATISTICS)
    # A parameter that comes from a DequantizeLinear never changes, but is not `is_constant`.
    stored = filter(context.is_constant_or_quantized, node.inputs[1:])
    if not all(map(context.is_constant, stored)):
        raise Unliftable(Reason.QUANTIZED_NORM)
    parameters = [context.constant(name) for name in node.inputs[1:]]
    shape = parameters[0].shape
    if any(array.shape != shape for array in parameters) or not parameters[0].size:
        raise Malformed("its scale, bias, mean and variance differ in shape")
    gamma, beta, mean, variance = (array.ravel() for array in parameters)
    rank = len(context.shape(node.inputs[0]) or ())
    epsilon = node.get("epsilon", DEFAULT_EPSILON)
    try:
        op = batch_norm(gamma, beta, mean, variance, epsilon, axis=min(1 - rank, -1))
    except BadStatistics as error:
        raise InputError(
            f"BatchNormalization '{node.name}' {error}. Export the model from a sound checkpoint"
        ) from None
    if not rank:  # checked only now, so that bad statistics are an error in any case
        raise Unliftable(Reason.UNKNOWN_SHAPE)
    if len(shape) > 1 and node.get("spatial", 1) == 0:  # statistics for each position
        scale = op.scale.reshape(shape)
        shift = op.shift.reshape(shape)
        return Affine(scale, shift, Role.BATCH_NORM, rewritable=Rewritable.NOTHING)
    return op


def lift_step(context: Context, node: OnnxNode) -> Lifted | None:
    """Lift a Mul, Add, Sub or Div, if one of its operands is a constant."""
    operands = _source_and_constant(context, node)
    if operands is None:
        return None
    source, constant = operands
    scale, shift = _scale_and_shift(context, node, source, constant)
    op = Affine(scale, shift, Role.PASSIVE, rewritable=Rewritable.NOTHING, operators=1)
    # A square root in the constant's making is the sign of a BatchNorm's γ / sqrt(variance + ε).
    if context.constants.has_square_root(context.scope, constant):
        op = replace(op, from_statistics=True)
    return Lifted(op, inputs=[source], outputs=node.outputs, nodes=[node])


def _source_and_constant(context: Context, node: OnnxNode) -> tuple[str, str] | None:
    """The activation x and the constant. `Expand(c, Shape(x))` counts as the constant c."""
    producers = context.scope.producers
    for source, other in (node.inputs, node.inputs[::-1]):
        if context.is_constant(other):
            return source, other
        expand = producers.get(other)
        if not expand or expand.kind != "Expand" or not context.is_constant(expand.input(0)):
            continue
        shape = producers.get(expand.input(1))
        is_whole_shape = shape and shape.kind == "Shape" and not shape.attributes  # no start or end
        if shape and is_whole_shape and _broadcasts_to(context, shape.input(0), source):
            return source, expand.input(0)
    return None


def _broadcasts_to(context: Context, earlier: str, later: str) -> bool:
    """Whether `later` is `earlier`, or comes from it by a few steps of arithmetic."""
    names = {later}
    for _ in range(_LOOK_BACK):
        if earlier in names:
            return True
        makers = filter(None, map(context.scope.producers.get, names))
        names = {name for node in makers if node.kind in ARITHMETIC for name in node.inputs}
    return False


def _scale_and_shift(
    context: Context, node: OnnxNode, source: str, constant: str
) -> tuple[Array, Array]:
    constant_first = node.inputs[1] == source
    if node.kind == "Div" and constant_first:
        raise Unliftable(Reason.NONLINEAR)
    number = _operand(context, constant)
    if node.kind == "Div" and not number.all():
        raise Unliftable
    _check_no_broadcast(context, source, number)
    if len(varying_axes(number)) > 1:  # it may be a vector that an Expand has spread
        number = compact(number)
    if number.size == 1:
        number = number.reshape(())
    else:  # drop the leading axes of size 1
        number = number.reshape(number.shape[varying_axes(number)[0] :])
    match node.kind:
        case "Mul":
            return number, ZERO
        case "Div":
            return 1 / number, ZERO
        case "Sub" if constant_first:
            return -ONE, number
        case "Sub":
            return ONE, -number
    return ONE, number


def _operand(context: Context, name: str) -> Array:
    """A constant of finite floats, and of a size that is worth reading."""
    dtype, shape = context.scope.type_of(name)
    if dtype not in PRECISIONS or known_product(shape or ()) > MAX_ELEMENTS:
        raise Unliftable
    number = context.constant(name).astype(np.float64)
    if not number.size or not np.isfinite(number).all():
        raise Unliftable
    return number


def _check_no_broadcast(context: Context, source: str, number: Array) -> None:
    """Removing a constant that enlarges its operand would change the result's shape."""
    shape = context.shape(source)
    if number.ndim == 0:
        return
    if shape is not None and number.ndim > len(shape):
        raise Unliftable
    sizes = [context.size(source, axis) for axis in varying_axes(number)]
    if shape is None or None in sizes:
        raise Unliftable(Reason.UNKNOWN_SHAPE)
    if sizes != [size for size in number.shape if size > 1]:
        raise Unliftable
