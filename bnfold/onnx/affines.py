"""Lift BatchNormalization, and runs of Mul, Add, Sub and Div by constants."""

import math
from dataclasses import replace

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, varying_axes
from bnfold.core.ops import Affine, Holds, Role, batch_norm
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS
from bnfold.errors import InputError
from bnfold.onnx.context import Context, Lifted, Unliftable
from bnfold.onnx.modes import has_training_flag
from bnfold.onnx.norms import ends_a_norm
from bnfold.onnx.scope import OnnxNode
from bnfold.onnx.tensors import PRECISIONS

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
DEFAULT_EPSILON = float(np.float32(1e-5))


def lift_batch_norm(context: Context, node: OnnxNode) -> Lifted:
    if len(node.inputs) != 5 or not all(node.inputs):
        raise ValueError("it needs five inputs")
    if has_training_flag(context, node):
        raise Unliftable(Reason.BATCH_STATISTICS)
    parameters = [context.constant(name) for name in node.inputs[1:]]
    shape = parameters[0].shape
    if any(array.shape != shape for array in parameters) or not parameters[0].size:
        raise ValueError("its scale, bias, mean and variance differ in shape")
    gamma, beta, mean, variance = (array.ravel() for array in parameters)
    rank = len(context.shape(node.inputs[0]) or ())
    try:
        op = batch_norm(gamma, beta, mean, variance, node.get("epsilon", DEFAULT_EPSILON), min(1 - rank, -1))
    except ValueError as error:
        raise InputError(
            f"BatchNormalization '{node.name}' {error}. Export the model from a sound checkpoint"
        ) from None
    if not rank:
        raise Unliftable(Reason.UNKNOWN_SHAPE)
    if len(shape) > 1 and node.get("spatial", 1) == 0:  # statistics for each position, up to opset 8
        op = Affine(op.scale.reshape(shape), op.shift.reshape(shape), Role.BATCH_NORM, Holds.NOTHING)
    return Lifted(op, node.inputs[:1], node.outputs[:1], [node])


def lift_chain(context: Context, node: OnnxNode) -> Lifted:
    """`node` has one constant operand. Those after it join while all stay along one axis."""
    source = node.inputs[context.is_constant(node.inputs[0])]
    scale, shift = _step(context, node, source)
    nodes, axes = [node], _axes(scale, shift)
    is_activation = not axes and _belongs_to_activation(context, node, source)
    while not is_activation and (reader := context.scope.only_reader(value := nodes[-1].outputs[0])):
        if reader.kind not in ARITHMETIC or len(reader.inputs) != 2 or context.is_kept(reader):
            break
        try:
            factor, term = _step(context, reader, value)
        except Unliftable:
            break
        own = _axes(factor, term)
        if len(axes | own) > 1 or (not own and _belongs_to_activation(context, reader, value)):
            break
        scale, shift, axes = scale * factor, shift * factor + term, axes | own
        nodes.append(reader)
    scales = any(member.kind in ("Mul", "Div") for member in nodes)
    shifts = any(member.kind in ("Add", "Sub") for member in nodes)
    holds = Holds.BOTH if scales and shifts else Holds.SHIFT if shifts and (scale == 1).all() else Holds.NOTHING
    op = Affine(scale, shift, Role.PASSIVE, holds, operators=len(nodes))
    if _is_norm_parameter(context, source):
        # Runtimes fuse a decomposed norm only while its γ and β are in place.
        op = replace(op, role=Role.NORM_AFFINE, operators=None) if context.norm_affine and len(axes) == 1 else op
    elif not is_activation:
        # Caffe writes one BatchNorm as the operator and then a Mul and an Add.
        before = context.scope.producers.get(source)
        is_norm = holds is Holds.BOTH and (before is None or before.kind != "BatchNormalization")
        role = Role.SCALAR if not axes else Role.BATCH_NORM if is_norm else Role.CONSTANT
        op = replace(op, role=role)
    return Lifted(op, [source], nodes[-1].outputs, nodes)


def _axes(scale: Array, shift: Array) -> set[int]:
    return {*varying_axes(scale), *varying_axes(shift)}


def _step(context: Context, node: OnnxNode, source: str) -> tuple[Array, Array]:
    """The scale and shift that one node applies to `source`."""
    constant_first = node.inputs[1] == source
    name = node.inputs[not constant_first]
    if (node.kind == "Div" and constant_first) or not context.is_constant(name):
        raise Unliftable(Reason.NONLINEAR)
    dtype, shape = context.scope.type_of(name)
    if dtype not in PRECISIONS or math.prod(size for size in shape or () if isinstance(size, int)) > MAX_ELEMENTS:
        raise Unliftable
    number = context.constant(name).astype(np.float64)
    if not number.size or not np.isfinite(number).all() or (node.kind == "Div" and not number.all()):
        raise Unliftable
    _check_no_broadcast(context, source, number)
    number = number.reshape(()) if number.size == 1 else number.reshape(number.shape[varying_axes(number)[0] :])
    if node.kind in ("Mul", "Div"):
        return (number if node.kind == "Mul" else 1 / number), ZERO
    return (-ONE, number) if node.kind == "Sub" and constant_first else (ONE, -number if node.kind == "Sub" else number)


def _check_no_broadcast(context: Context, source: str, number: Array) -> None:
    """Removing a constant that enlarges its operand would change the result's shape."""
    shape = context.shape(source)
    if number.ndim == 0:
        return
    if shape is not None and number.ndim > len(shape):
        raise Unliftable
    sizes = [shape[axis] if shape else None for axis in varying_axes(number)]
    if shape is None or not all(isinstance(size, int) for size in sizes):
        context.lacked_shapes |= len(sizes) == 1 and (context.norm_affine or not _is_norm_parameter(context, source))
        raise Unliftable(Reason.UNKNOWN_SHAPE)
    if sizes != [size for size in number.shape if size > 1]:
        raise Unliftable


def _is_norm_parameter(context: Context, source: str) -> bool:
    """Whether the constant applied to `source` is a norm's γ, or its β after that."""
    before = context.scope.producers.get(source)
    scaled = before.inputs if before is not None and before.kind == "Mul" else []
    return any(ends_a_norm(context, name) for name in (source, *scaled))


def _belongs_to_activation(context: Context, node: OnnxNode, source: str) -> bool:
    """A single number next to a gate or a clip is part of a GELU or a hard-swish, which runtimes fuse."""
    before = context.scope.producers.get(source)
    if before is not None and before.kind == "Mul" and not any(map(context.is_constant, before.inputs)):
        return True
    after = context.scope.readers.get(node.outputs[0], ())
    return (before is not None and before.kind in ("Clip", "Erf", "Tanh")) or any(
        n.kind in ("Clip", "Erf") for n in after
    )
