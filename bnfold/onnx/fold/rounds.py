"""Make every change to an ONNX model, in this order:

1. Convert it to a newer opset, if asked.
2. Fold in rounds. A round writes hard-swishes, lifts each graph, plans its folds and merges, and
   applies them. Rounds go on while an edit may allow another, so folding twice equals folding once.
3. Merge the Convs between a Split and a Concat, which needs their folded weights.
4. Set negligible weights to zero.
"""

from dataclasses import dataclass, field

from bnfold.core.graph import Graph
from bnfold.core.ops import Affine
from bnfold.core.plan import Kept, Plan
from bnfold.onnx.apply.editor import ModelEditor
from bnfold.onnx.apply.leftover import rewrite_leftovers
from bnfold.onnx.apply.rewrite import apply
from bnfold.onnx.fold import hard_swish
from bnfold.onnx.fold.grouped import find_groups, write_grouped
from bnfold.onnx.fold.negligible import zero_negligible
from bnfold.onnx.fold.opset import convert, needs_conversion
from bnfold.onnx.fold.workspace import Workspace
from bnfold.report.types import MergedLayer, counted


@dataclass
class Outcome:
    """What was done to a model."""

    plan: Plan = field(default_factory=Plan)
    """The folds and merges of all rounds and graphs, and the norms that stay."""
    rewritten: set[Kept] = field(default_factory=set)
    """Those of `plan.kept` that `leftover` spelled with other operators."""
    grouped: list[MergedLayer] = field(default_factory=list)
    """Each Split, Convs and Concat that became one grouped Conv."""
    hard_swishes: list[hard_swish.HardSwish] = field(default_factory=list)
    """The written-out ones. They became HardSwish if the opset has that."""
    bias_roundings: dict[str, float] = field(default_factory=dict)
    """For each layer with a new int32 bias, the most that rounding it moves the output."""
    added_operators: int = 0
    was_converted: bool = False
    changed_anything: bool = False
    other_changes: list[str] = field(default_factory=list)
    """A phrase for each kind of change that is no fold or merge, for the report's first line."""
    notes: list[str] = field(default_factory=list)


def fold_all(work: Workspace) -> Outcome:
    """Edit the workspace's model in place."""
    outcome = Outcome()
    _raise_opset(work, outcome)
    source_names = {name for scope in work.root.walk() for name in (*scope.given, *scope.producers)}
    if work.model.opset < hard_swish.FIRST_OPSET:  # they stay, and a note says what would help
        for context in work.contexts:
            outcome.hard_swishes += hard_swish.find_hard_swishes(context)

    _fold_in_rounds(work, outcome)
    if work.options.merge and outcome.plan.folds:
        _merge_groups(work, outcome, source_names)
    zeroed = zero_negligible(work)
    outcome.changed_anything |= bool(zeroed.weights)

    if outcome.hard_swishes and work.model.opset >= hard_swish.FIRST_OPSET:
        hard_swishes = counted(len(outcome.hard_swishes), "hard-swish", "hard-swishes")
        outcome.other_changes.append(f"rewrote {hard_swishes}")
    if zeroed.weights:
        outcome.other_changes.append(f"zeroed {counted(zeroed.weights, 'negligible weight')}")
    outcome.notes += hard_swish.hard_swish_notes(outcome.hard_swishes, work.model.opset)
    outcome.notes += zeroed.notes
    outcome.notes += _rounding_notes(outcome.bias_roundings)
    return outcome


def _raise_opset(work: Workspace, outcome: Outcome) -> None:
    own = work.model.opset
    wanted = work.options.opset
    if not wanted or not needs_conversion(own, wanted):
        return
    before = work.count_operators().total()
    convert(work, wanted)
    outcome.added_operators += work.count_operators().total() - before
    outcome.was_converted = True
    outcome.changed_anything = True
    outcome.other_changes.append(f"converted to opset {wanted}")
    outcome.notes.append(f"Converted from opset {own} to {wanted}.")


def _fold_in_rounds(work: Workspace, outcome: Outcome) -> None:
    multiplications = []
    while True:
        _write_hard_swishes(work, outcome)  # first, so that the scalars around them fold
        plans = work.plan()
        multiplications.append(plans[work.root][1].multiplications)
        is_last = not any(_may_allow_more(graph, plan) for graph, plan in plans.values())
        editor = work.editor()
        for scope, (graph, plan) in plans.items():
            _record(plan, is_last, outcome)
            if is_last:
                rewritten = rewrite_leftovers(editor.graphs[scope], plan, work.options.leftover)
                outcome.rewritten.update(rewritten)
                outcome.changed_anything |= bool(rewritten)
            apply(editor.graphs[scope], graph, plan)
        editor.settle_weights()
        _finish(editor, outcome)
        if is_last:
            break
        work.refresh()
    first = multiplications[0]
    last = multiplications[-1]
    if first and last and len(work.contexts) == 1:  # a subgraph may run any number of times
        outcome.plan.multiplications = (first[0], last[1])


def _record(plan: Plan, is_last: bool, outcome: Outcome) -> None:
    """Add one graph's plan to the outcome. Only the last round knows what stays."""
    outcome.changed_anything |= not plan.is_empty
    outcome.plan.folds += plan.folds
    outcome.plan.merges += plan.merges
    if is_last:
        outcome.plan.kept += plan.kept
        outcome.plan.unmerged |= plan.unmerged
    else:
        # Of a BatchNorm whose scale alone was folded, the next round sees only an Add.
        scale_folded = {fold.calls[0] for fold in plan.folds if fold.method == "scale"}
        outcome.plan.kept += [kept for kept in plan.kept if kept.calls[0] in scale_folded]


def _may_allow_more(graph: Graph, plan: Plan) -> bool:
    """Whether another round may find more: edits can join runs, or free a tensor of its readers."""
    if plan.merges or not plan.folds:
        return bool(plan.merges)
    has_arithmetic = any(isinstance(node.op, Affine) and node.op.operators for node in graph.nodes)
    spreads_constants = any(node.kind == "Expand" for node in graph.nodes)
    joins_forks = any(
        len(node.inputs[0].readers) > 1 and len(node.outputs[0].readers) > 1
        for node in plan.removed
    )
    leaves_work = bool(plan.kept or plan.unmerged)
    return has_arithmetic or spreads_constants or joins_forks or leaves_work


def _write_hard_swishes(work: Workspace, outcome: Outcome) -> None:
    if work.model.opset < hard_swish.FIRST_OPSET:
        return
    found = [
        (context.scope, each)
        for context in work.contexts
        for each in hard_swish.find_hard_swishes(context)
    ]
    if not found:
        return
    editor = work.editor()
    for scope, each in found:
        hard_swish.write_hard_swish(editor.graphs[scope], each)
        outcome.hard_swishes.append(each)
    outcome.changed_anything = True
    _finish(editor, outcome)
    work.refresh()


def _merge_groups(work: Workspace, outcome: Outcome, source_names: set[str]) -> None:
    if not any(node.kind == "Split" for _, node in work.nodes()):
        return
    work.refresh()
    editor = work.editor()
    for context in work.contexts:
        for found in find_groups(context, source_names):
            write_grouped(editor.graphs[context.scope], context, found)
            replaced = tuple(node.name for node in found.nodes)
            outcome.grouped.append(MergedLayer(name=found.convs[0].name, replaced=replaced))
    _finish(editor, outcome)


def _finish(editor: ModelEditor, outcome: Outcome) -> None:
    editor.finish()
    outcome.added_operators += editor.added_operators
    outcome.bias_roundings |= editor.bias_roundings


def _rounding_notes(roundings: dict[str, float]) -> list[str]:
    if not roundings:
        return []
    worst = max(roundings, key=roundings.__getitem__)
    return [
        f"Rounded {counted(len(roundings), 'int32 bias', 'int32 biases')} to a new step. That "
        f"moves a layer's output by at most half of the step: {roundings[worst]:.1e}, in '{worst}'."
    ]
