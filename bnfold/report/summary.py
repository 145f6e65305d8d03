"""Turn the core's `Plan` into the public `Report`, and word the notes that both frameworks share.

A plan lists the `folds` that were made, the norms that were `kept` with what blocked them in each
direction, and the `merges` of layers. Each entry names the graph nodes that it is about: `calls`,
since one PyTorch module may be called several times. The report holds only names and sentences.
"""

from collections import defaultdict
from collections.abc import Container
from typing import Literal

from bnfold.core.layer import Layer
from bnfold.core.ops import Role
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.report.types import (
    Category,
    Count,
    FoldedLayer,
    KeptLayer,
    MergedLayer,
    Report,
    counted,
    some,
)

_LEFTOVER_HINT = 'If the target cannot run a BatchNorm, use --leftover conv (leftover="conv").'


def summarise(
    framework: Literal["onnx", "torch"],
    plan: Plan,
    layers: int,
    operators: Count,
    rewritten: Container[Kept] = (),
    can_rewrite: bool = True,
) -> Report:
    """Build the report of a plan, without verification or timings.

    Args:
        framework: The model's framework.
        plan: The plan that was applied.
        layers: How many convolutions and linear layers the source has.
        operators: How many operators there are before and after.
        rewritten: Those of `plan.kept` that `leftover` wrote as other operators.
        can_rewrite: Whether `leftover` works on this model at all.
    """
    folded = tuple(map(_folded, plan.folds))
    kept = []
    respelled = []
    for norm in plan.kept:
        if norm in rewritten:
            respelled.append(_kept(norm, rewritable=True, is_rewritten=True))
        else:
            kept.append(_kept(norm, can_rewrite and norm.affine is not None, is_rewritten=False))
    left = sum(norm.category == "batch-norm" for norm in kept)
    gone = sum(norm.category == "batch-norm" for norm in folded) + len(respelled)

    merged = []
    layers_left = layers
    for merge in plan.merges:
        replaced = tuple(node.name for node in merge.replaced)
        merged.append(MergedLayer(name=merge.layer.name, replaced=replaced))
        layers_left -= sum(isinstance(node.op, Layer) for node in merge.replaced)
        layers_left += len(merge.layers)

    multiplications = None
    if plan.multiplications:
        multiplications = Count(before=plan.multiplications[0], after=plan.multiplications[1])
    return Report(
        framework=framework,
        batch_norms=Count(before=left + gone, after=left),
        layers=Count(before=layers, after=layers_left),
        operators=operators,
        multiplications=multiplications,
        folded=folded,
        kept=tuple(kept),
        rewritten=tuple(respelled),
        merged=tuple(merged),
        notes=_unmerged_notes(plan),
    )


def mode_and_norm_notes(forced: int, other_norms: int, norm_affine: bool) -> tuple[str, ...]:
    """The notes on the layers that were `forced` out of training mode, and on the other norms."""
    notes = []
    if forced:
        notes.append(f"{counted(forced, 'layer')} in training mode took the inference form.")
    if other_norms:
        norms = counted(other_norms, "other norm stays", "other norms stay")
        note = f"{norms}: in a Layer, Instance, Group or RMS norm, statistics depend on the input."
        if not norm_affine:
            note += " --norm-affine folds their scale and shift."
        notes.append(note)
    return tuple(notes)


def forced_eval_note(movement: float | None) -> str:
    """The note on how far `force_eval` moved the outputs, as a share of their largest value."""
    amount = "an amount that could not be measured"
    if movement is not None:
        amount = f"{movement:.1%} of their largest value"
    return (
        f"Checked against the inference form. Leaving training mode moved the outputs by {amount}."
    )


def _unmerged_notes(plan: Plan) -> tuple[str, ...]:
    """A note for each cause that stopped a merge which would have paid."""
    names_by_cause = defaultdict(list)
    for node, cause in reversed(plan.unmerged.items()):
        names_by_cause[cause].append(f"'{node.name}'")
    return tuple(
        f"The layers that end at {some(names)} were not merged, since {cause}."
        for cause, names in names_by_cause.items()
    )


def _category(role: Role) -> Category:
    if role is Role.BATCH_NORM:
        return "batch-norm"
    if role is Role.NORM_AFFINE:
        return "norm-affine"
    return "constant"


def _folded(fold: Fold) -> FoldedLayer:
    node = fold.calls[0]
    return FoldedLayer(
        name=node.name,
        kind=node.kind,
        category=_category(fold.role),
        method=fold.method,
        into=tuple(dict.fromkeys(layer.name for layer in fold.into)),
    )


def _kept(kept: Kept, rewritable: bool, is_rewritten: bool) -> KeptLayer:
    node = kept.calls[0]
    sides = []
    for side, blocked in kept.blockers.items():  # "backward" and "forward", or "itself"
        words = str(blocked)  # as in "Relu 'relu1' is not linear"
        if (blocked.kind, blocked.name) == (node.kind, node.name):
            words = f"it {blocked.reason.predicate}"
        sides.append(words if side == "itself" else f"{side}: {words}")
    hint = kept.blocker.reason.hint
    if rewritable and not is_rewritten:
        hint += f" {_LEFTOVER_HINT}"
    return KeptLayer(
        name=node.name,
        kind=node.kind,
        category=_category(kept.role),
        reason=kept.blocker.reason.code,
        blocker=kept.blocker.name,
        detail="; ".join(sides),
        hint=hint,
        rewritable=rewritable,
    )
