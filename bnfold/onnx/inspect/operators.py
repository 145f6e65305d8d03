"""Describe ONNX nodes as a `Norm`, the framework-neutral record that `bnfold inspect` judges.

A norm is either one operator, such as BatchNormalization, or a frozen BatchNorm that an exporter
has reduced to a Mul and an Add. It is `frozen` if it normalises with stored numbers. `trainable`
counts the numbers in its γ and β, and `stored` those that training by gradient does not change.

A `Context` gives the shapes and constants of the node's graph: `optional(name)` is a constant's
value, or None for any other tensor.
"""

import math
from dataclasses import replace

import numpy as np

from bnfold.core.arrays import varying_axes
from bnfold.core.steps import Step
from bnfold.inspection.norms import Norm, RunningStatistics, averaged_axes
from bnfold.onnx.lift.affines import DEFAULT_EPSILON
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.modes import in_training_mode, is_flattened_layer_norm, uses_own_statistics
from bnfold.onnx.lift.steps import NORMS
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode


def read_operator(context: Context, from_pytorch: bool, step: Step) -> Norm | None:
    """None unless the step is a norm operator. `from_pytorch` says what exported the model."""
    node = step.source  # a step is a framework-neutral view of this node
    if not node or node.kind not in NORMS:
        return None
    with context.reading(node):  # an error in here is reported with the node's name
        return _norm(context, node, from_pytorch)


def _norm(context: Context, node: OnnxNode, from_pytorch: bool) -> Norm:
    kind, parameter_positions = NORMS[node.kind]  # which of its inputs are γ and β
    if not node.inputs or (kind == "BatchNorm" and (len(node.inputs) != 5 or not all(node.inputs))):
        raise Malformed("it has the wrong number of inputs")
    operator = node.kind.rpartition(":")[2]  # without a domain such as "com.microsoft::"
    norm = Norm(name=node.name, kind=kind, spelling=operator, input=node.inputs[0])
    # tf2onnx writes a LayerNorm as a BatchNormalization on [1, positions, features, 1]. Its scale
    # and shift are ones and zeros, and the real γ and β follow later.
    if is_flattened_layer_norm(context, node):
        return replace(norm, kind="LayerNorm", axes=(2,), is_flattened=True)

    for name in map(node.input, parameter_positions):
        norm.trainable += _size(context, name)
        array = context.optional(name)
        if array is not None:
            norm.parameters.append(array.astype(np.float64))

    # An EmbedLayerNormalization's input holds token numbers, so take the rank of its output.
    rank = len(context.shape(node.outputs[0] if "Embed" in node.kind else node.inputs[0]) or ())
    if kind != "BatchNorm":
        norm.axes = averaged_axes(kind, rank, node.get("axis", -1))
        norm.groups = node.get("num_groups") or node.get("groups")
        return norm
    # Before opset 9, spatial=0 means statistics for each position, over the batch alone.
    norm.axes = averaged_axes(kind, rank) if node.get("spatial", 1) else (0,)
    norm.is_training = in_training_mode(context, node)
    norm.statistics = _stored(context, node, from_pytorch)
    if not uses_own_statistics(context, node):  # else the graph computes the mean from the input
        norm.frozen = not norm.is_training
        norm.stored = 2 * _size(context, node.inputs[3])  # the mean, and a variance of its size
    return norm


def _size(context: Context, name: str) -> int:
    """A tensor's number of elements, or 0 if that is not known."""
    array = context.optional(name)
    if array is not None:
        return array.size
    shape = context.shape(name) if name else None
    return math.prod(size if isinstance(size, int) else 0 for size in shape or [0])


def _stored(context: Context, node: OnnxNode, from_pytorch: bool) -> RunningStatistics | None:
    mean, variance = (context.optional(name) for name in node.inputs[3:])
    if mean is None or variance is None:
        return None
    if mean.shape != variance.shape or not mean.size:
        raise Malformed("its mean and variance differ in shape")
    # ONNX's momentum weighs the old value, and PyTorch's the new one. `set_in_pytorch` allows a
    # warning that the user mixed the two up. A stored 0.1 gets none: it is most likely PyTorch's
    # default, which the exporter did not convert.
    kept_share = float(node.get("momentum", 0.9))
    return RunningStatistics(
        mean=mean.astype(np.float64).ravel(),
        variance=variance.astype(np.float64).ravel(),
        epsilon=float(node.get("epsilon", DEFAULT_EPSILON)),
        momentum=1 - kept_share,
        set_in_pytorch=from_pytorch and not math.isclose(kept_share, 0.1, rel_tol=1e-6),
    )


def read_arithmetic(context: Context, nodes: list[OnnxNode]) -> Norm:
    """Describe a frozen BatchNorm that is written as a run of Mul, Div, Add and Sub."""
    vectors = [array for node in nodes for array in context.constant_inputs(node) if array.size > 1]
    norm = Norm(nodes[0].name, "BatchNorm", frozen=True, parameters=vectors, is_arithmetic=True)
    norm.stored = sum(array.size for array in vectors)
    if vectors:
        source = next(name for name in nodes[0].inputs if not context.is_constant(name))
        rank = len(context.shape(source) or ())
        norm.axes = averaged_axes(norm.kind, rank, varying_axes(vectors[0])[0])
    return norm


def scales_by_nan(context: Context, node: OnnxNode) -> bool:
    """Whether a Mul or Div has a NaN for some channel, as a negative variance leaves behind.

    A fold does not take such a node for a BatchNorm, but `inspect` lists it as a broken one.
    """
    if node.kind not in ("Mul", "Div") or not node.outputs:
        return False
    operands = [name for name in node.inputs if context.is_constant(name)]
    if len(operands) != 1 or len(node.inputs) != 2 or context.is_constant(node.outputs[0]):
        return False
    scale = context.constant(operands[0])
    return scale.dtype.kind == "f" and len(varying_axes(scale)) == 1 and bool(np.isnan(scale).any())
