"""Turn a plan into a report."""

from collections import defaultdict
from collections.abc import Container
from typing import Literal

from bnfold.core.layer import Layer
from bnfold.core.numerics import check_range
from bnfold.core.ops import Affine, Role
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.core.reasons import Blocked
from bnfold.report.types import Count, FoldedLayer, KeptLayer, MergedLayer, Report, some


def summarise(
    framework: Literal["onnx", "torch"],
    plan: Plan,
    layers: int,
    operators: Count,
    rewritten: Container[Kept] = (),
) -> Report:
    """`layers` counts the source's convolutions and linear layers; `rewritten` is a part of `plan.kept`."""
    folded = tuple(map(_folded, plan.folds))
    kept = tuple(_kept(norm) for norm in plan.kept if norm not in rewritten)
    respelled = tuple(_kept(norm) for norm in plan.kept if norm in rewritten)
    left = sum(norm.category == "batch-norm" for norm in kept)
    gone = sum(norm.category == "batch-norm" for norm in folded) + len(respelled)
    absorbed = sum(
        sum(isinstance(node.op, Layer) for node in merge.replaced) - len(merge.layers)
        for merge in plan.merges
    )
    multiplications = None
    if plan.multiplications:
        multiplications = Count(before=plan.multiplications[0], after=plan.multiplications[1])
    return Report(
        framework=framework,
        batch_norms=Count(before=left + gone, after=left),
        layers=Count(before=layers, after=layers - absorbed),
        operators=operators,
        multiplications=multiplications,
        folded=folded,
        kept=kept,
        rewritten=respelled,
        merged=tuple(
            MergedLayer(name=m.layer.name, replaced=tuple(n.name for n in m.replaced))
            for m in plan.merges
        ),
        notes=_unmerged_notes(plan),
    )


def _unmerged_notes(plan: Plan) -> tuple[str, ...]:
    sums: dict[str, list[str]] = defaultdict(list)
    for node, cause in reversed(plan.unmerged.items()):
        sums[cause].append(f"'{node.name}'")
    return tuple(
        f"The layers that end at {some(names)} were not merged, since {cause}."
        for cause, names in sums.items()
    )


def mode_and_norm_notes(forced: int, other_norms: int, norm_affine: bool) -> tuple[str, ...]:
    """`forced` counts the layers taken out of training mode; `other_norms`, those with no frozen statistics."""
    notes = []
    if forced:
        notes.append(f"{forced} layer(s) in training mode were turned into their inference form.")
    if other_norms:
        offer = "" if norm_affine else " --norm-affine folds their scale and shift."
        notes.append(
            f"{other_norms} Layer, Instance, Group or RMS norm(s) stay: their statistics depend on the input.{offer}"
        )
    return tuple(notes)


def forced_eval_note(movement: float | None) -> str:
    amount = (
        "an amount that could not be measured"
        if movement is None
        else f"{movement:.1%} of their largest value"
    )
    return (
        f"Checked against the inference form. Leaving training mode moved the outputs by {amount}."
    )


def _category(role: Role) -> Literal["batch-norm", "norm-affine", "constant"]:
    if role is Role.BATCH_NORM:
        return "batch-norm"
    return "norm-affine" if role is Role.NORM_AFFINE else "constant"


def _folded(fold: Fold) -> FoldedLayer:
    node = fold.calls[0]
    return FoldedLayer(
        name=node.name,
        kind=node.kind,
        category=_category(fold.role),
        method=fold.method,
        into=tuple(dict.fromkeys(layer.name for layer in fold.into)),
    )


def _is_rewritable(kept: Kept) -> bool:
    """Only a BatchNorm whose scale and shift are known, and fit its number type."""
    if kept.role is not Role.BATCH_NORM:
        return False
    for node in kept.calls:
        if not isinstance(node.op, Affine):
            return False
        try:
            check_range(node, node.op)
        except Blocked:
            return False
    return True


def _kept(kept: Kept) -> KeptLayer:
    node, blocker = kept.calls[0], kept.blocker
    sides = (
        str(blocked) if side == "itself" else f"{side}: {blocked}"
        for side, blocked in kept.blockers.items()
    )
    return KeptLayer(
        name=node.name,
        kind=node.kind,
        category=_category(kept.role),
        reason=blocker.reason.code,
        blocker=blocker.name,
        detail="; ".join(sides),
        hint=blocker.reason.hint,
        rewritable=_is_rewritable(kept),
    )
