"""Find the removed BatchNorms that an identity BatchNorm can stand for, in the unfolded class."""

from typing import Any

import numpy as np

from bnfold.core.arrays import varying_axes
from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine, Role, ShapeOnly
from bnfold.core.plan import Fold, Plan
from bnfold.torch.eager.recipe import Recipe
from bnfold.torch.lift import weighted
from bnfold.torch.lift.norm_affine import read_chain
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Call, Trace, rank, slot_of, slots_of


def add_identities(recipe: Recipe, trace: Trace, plan: Plan, unsaved: set[str]) -> None:
    """Fills in the recipe's `identities`, `outgrows_class` and `saved`. No state dict holds the `unsaved` buffers."""
    folds = {_path(fold.calls[0]): fold for fold in plan.folds if fold.role is Role.BATCH_NORM}
    variances = {
        path: _identity_variance(path, fold, trace, recipe) for path, fold in folds.items()
    }
    carried = {
        path: _carried_layer(folds[path], plan) for path, variance in variances.items() if variance
    }
    carriers = {layer.owner for layer in carried.values() if layer}
    changed = {
        node: {slot.name for slot in slots_of(node.source)}
        for node in (*plan.edited, *plan.removed)
    }
    misfits = {node for node in plan.edited if _gets_bias(node) and node.owner not in carriers}
    misfits |= {node for node, names in changed.items() if names & trace.tied or names & unsaved}
    recipe.saved = sorted({name for node in plan.edited for name in changed[node] & unsaved})
    recipe.outgrows_class = bool(misfits)
    for path, layer in carried.items():
        into = [layer] if layer else [node for node in folds[path].into if node in plan.edited]
        fits = bool(into) and misfits.isdisjoint([*into, *folds[path].into, *folds[path].calls])
        holder = _holder(into[0]) if fits else None
        recipe.identities[path] = {
            "variance": variances[path],
            "layer": holder,
            "carries_bias": fits and bool(layer),
        }


def _path(node: Node) -> str:
    return node.source[0].frame.path or ""


def _holder(node: Node) -> str | None:
    """The module that holds the node's new bias, or else any of its tensors."""
    slots = sorted(slots_of(node.source), key=lambda slot: (not slot.is_placeholder, slot.name))
    return slots[0].name.rpartition(".")[0] if slots else None


def _gets_bias(node: Node) -> bool:
    operands = weighted.layer_operands(node.source[0])
    if operands is None or not isinstance(node.op, Layer) or not node.op.has_bias:
        return False
    bias = slot_of(operands.bias)
    return bias is None or bias.is_placeholder


def _carried_layer(fold: Fold, plan: Plan) -> Node | None:
    """The layer that got a bias, and whose output only this norm read, in every call of both."""
    layers = [node.inputs[0].producer for node in fold.calls]
    first = layers[0]
    if first is None or first not in plan.edited or not _gets_bias(first):
        return None
    operands: Any = weighted.layer_operands(first.source[0])
    if operands.bias is None or set(layers) != {
        node for node in plan.edited if node.owner is first.owner
    }:
        return None
    for node in fold.calls:
        value, layer = node.inputs[0], node.inputs[0].producer
        assert layer is not None and isinstance(layer.op, Layer)
        others = [
            reader
            for reader in value.readers
            if reader is not node and not isinstance(reader.op, ShapeOnly)
        ]
        if others or value.pinned or layer.op.out_axis != 1 - rank(value.shape):
            return None
    return first


def _identity_variance(path: str, fold: Fold, trace: Trace, recipe: Recipe) -> float | None:
    """The variance at which the module at `path` only subtracts its mean. None unless it is such a norm, and gone."""
    calls: list[Call] = fold.calls[0].source
    own = {name: trace.slots.get(join(path, name)) for name in weighted.NORM_PARTS}
    parts = {name: slot for name, slot in own.items() if slot}
    if (
        not path
        or path not in recipe.programs
        or path in recipe.baked
        or isinstance(fold.calls[0].op, Affine)
    ):
        return None
    if not {"running_mean", "running_var"} <= parts.keys() or slots_of(calls) != set(
        parts.values()
    ):
        return None
    if not all(slot.name in recipe.dropped and slot.tensor.dim() == 1 for slot in parts.values()):
        return None
    if calls[0].name in weighted.NORMS:
        is_plain = len(calls) == 1 and all(
            slot_of(calls[0].named[name]) is slot for name, slot in own.items()
        )
        return 1 - weighted.epsilon_of(calls[0]) if is_plain else None

    def gives(mean: float, variance: float) -> Any:
        numbers = {"weight": 1.0, "bias": 0.0, "running_mean": mean, "running_var": variance}
        return read_chain(calls, {slot: numbers[name] for name, slot in parts.items()})

    variance = float(
        2 - gives(0, 1)[0].flat[0] ** -2
    )  # a written-out norm shows its epsilon only in its scale
    scale, shift = gives(3, variance)
    axes = {axis for part in read_chain(calls, {}) for axis in varying_axes(part)}
    fits = axes == {1 - rank(calls[0].inputs[0].shape)}
    return (
        variance
        if fits and np.allclose(scale, 1, 1e-6, 0) and np.allclose(shift, -3, 1e-6, 0)
        else None
    )
