"""Read an ONNX norm operator's kind, axes, parameters and statistics."""

import math
from dataclasses import replace

import numpy as np

from bnfold.core.steps import Step
from bnfold.inspection.norms import Norm, Stored, axes_from, batch_axes
from bnfold.onnx.lift.affines import DEFAULT_EPSILON
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.modes import in_training_mode, is_flattened_layer_norm, uses_own_statistics
from bnfold.onnx.lift.steps import NORMS
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode


def read_operator(context: Context, from_pytorch: bool, step: Step) -> Norm | None:
    """None unless the step is a norm operator. `from_pytorch` says what exported the model."""
    node = step.source
    if not node or node.kind not in NORMS:
        return None
    with context.reading(node):
        return _norm(context, node, from_pytorch)


def _size(context: Context, name: str) -> int:
    """A tensor's number of elements, or 0 if that is not known."""
    shape = context.shape(name) if name else None
    if shape is None:
        return 0
    return math.prod(size if isinstance(size, int) else 0 for size in shape)


def _norm(context: Context, node: OnnxNode, from_pytorch: bool) -> Norm:
    kind, positions = NORMS[node.kind]
    if not node.inputs or (kind == "BatchNorm" and (len(node.inputs) != 5 or not all(node.inputs))):
        raise Malformed("it has the wrong number of inputs")
    operator = node.kind.rpartition(":")[2]
    norm = Norm(node.name, kind, operator, None, frozen=False, source=node.inputs[0])
    if is_flattened_layer_norm(context, node):  # its own γ and β are ones and zeros
        return replace(norm, kind="LayerNorm", axes=(2,), is_flattened=True)

    parameters = []
    for name in map(node.input, positions):
        array = context.optional(name)
        if array is None:
            norm.trainable += _size(context, name)
        else:
            norm.trainable += array.size
            parameters.append(array.astype(np.float64))
    norm.parameters = parameters

    # An EmbedLayerNormalization's input holds token numbers.
    shape = context.shape(node.outputs[0] if "Embed" in node.kind else node.inputs[0])
    rank = None if shape is None else len(shape)
    if kind != "BatchNorm":
        first_axis = {"InstanceNorm": 2, "GroupNorm": 1}.get(kind) or node.get("axis", -1)
        norm.axes = axes_from(first_axis, rank)
        norm.groups = node.get("num_groups") or node.get("groups")
        return norm
    norm.axes = batch_axes(rank) if node.get("spatial", 1) else (0,)
    norm.is_training = in_training_mode(context, node)
    norm.stored = _stored(context, node, from_pytorch)
    if not uses_own_statistics(context, node):
        norm.frozen = not norm.is_training
        channels = norm.stored.mean.size if norm.stored else _size(context, node.inputs[3])
        norm.stored_numbers = 2 * channels
    return norm


def _stored(context: Context, node: OnnxNode, from_pytorch: bool) -> Stored | None:
    mean, variance = (context.optional(name) for name in node.inputs[3:])
    if mean is None or variance is None:
        return None
    if mean.shape != variance.shape or not mean.size:
        raise Malformed("its mean and variance differ in shape")
    # ONNX's momentum weighs the old value, and PyTorch's the new one. A stored 0.1 is most likely
    # PyTorch's default, which the exporter did not convert.
    kept_share = float(node.get("momentum", 0.9))
    return Stored(
        mean.astype(np.float64).ravel(),
        variance.astype(np.float64).ravel(),
        float(node.get("epsilon", DEFAULT_EPSILON)),
        momentum=1 - kept_share,
        set_in_pytorch=from_pytorch and not math.isclose(kept_share, 0.1, rel_tol=1e-6),
    )
