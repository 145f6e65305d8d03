"""Plan and apply until a fresh look at the model finds nothing more, so that folding twice equals folding once."""

from dataclasses import dataclass, field

from bnfold.core.graph import Graph
from bnfold.core.ops import Affine
from bnfold.core.plan import Kept, Plan
from bnfold.onnx.apply.leftover import rewrite_leftovers
from bnfold.onnx.apply.rewrite import apply
from bnfold.onnx.fold.grouped import find_groups, write_grouped
from bnfold.onnx.fold.hard_swish import (
    FIRST_OPSET,
    HardSwish,
    find_hard_swishes,
    hard_swish_notes,
    write_hard_swish,
)
from bnfold.onnx.fold.negligible import Zeroed, zero_negligible
from bnfold.onnx.fold.opset import convert, needs_conversion
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.model.scope import Scope
from bnfold.report.types import MergedLayer


@dataclass
class Outcome:
    plan: Plan = field(default_factory=Plan)
    """The folds and merges of all rounds and graphs, and what the last round kept."""
    rewritten: set[Kept] = field(default_factory=set)
    edges: dict[str, str] = field(default_factory=dict)
    """Tensors of the main graph where a fold ends, each with that fold."""
    inner_folds: set[str] = field(default_factory=set)
    """The folds inside subgraphs."""
    added_operators: int = 0
    was_converted: bool = False
    respelled: dict[str, str] = field(default_factory=dict)
    """More edges: where a converted node or a hard-swish ends. A fold may remove one, and then has its own."""
    grouped: list[MergedLayer] = field(default_factory=list)
    """Each Split, Convs and Concat that became one grouped Conv."""
    zeroed: Zeroed = field(default_factory=Zeroed)
    notes: list[str] = field(default_factory=list)

    @property
    def changed_anything(self) -> bool:
        folded = self.edges or self.inner_folds or self.plan.folds
        return bool(folded or self.respelled or self.was_converted or self.zeroed.weights)


def fold_all(work: Workspace) -> Outcome:
    outcome, given = Outcome(), work.root.producers.keys()
    _raise_opset(work, outcome)
    names = {
        name
        for context in work.contexts
        for name in (*context.scope.given, *context.scope.producers)
    }
    hard_swishes = [
        each for c in work.contexts if c.opset < FIRST_OPSET for each in find_hard_swishes(c)
    ]
    roundings: dict[str, float] = {}
    counts = []
    while True:
        hard_swishes += _write_hard_swishes(work, outcome)
        plans, editor = work.plan(), work.editor()
        is_last = not any(_may_lift_differently(graph, plan) for graph, plan in plans.values())
        counts.append(plans[work.root][1].multiplications)
        edges: dict[Scope, dict[str, str]] = {}
        for scope, (graph, plan) in plans.items():
            if is_last:
                outcome.rewritten.update(
                    rewrite_leftovers(editor.graphs[scope], plan, work.options.leftover)
                )
                outcome.plan.kept += plan.kept
                outcome.plan.unmerged |= plan.unmerged
            else:  # of a BatchNorm whose scale went, the next round sees only an Add
                halved = {fold.calls[0] for fold in plan.folds if fold.method == "scale"}
                outcome.plan.kept += [kept for kept in plan.kept if kept.calls[0] in halved]
            edges[scope] = apply(editor.graphs[scope], graph, plan)
            outcome.plan.folds += plan.folds
            outcome.plan.merges += plan.merges
        editor.settle_weights()
        editor.finish()
        outcome.added_operators += editor.added_operators
        roundings |= editor.bias_roundings
        outcome.edges |= _root_edges(outcome, work.root, edges)
        if is_last:
            break
        work.refresh()
    if (
        counts[0] and counts[-1] and len(work.contexts) == 1
    ):  # a subgraph may run any number of times
        outcome.plan.multiplications = counts[0][0], counts[-1][1]
    if work.options.merge and outcome.plan.folds:
        _merge_groups(work, outcome, names)
    outcome.zeroed = zero_negligible(work)
    outcome.edges = outcome.zeroed.edges(given) | outcome.edges
    alive = (
        {name for node in work.model.proto.graph.node for name in node.output}
        if outcome.respelled
        else ()
    )
    outcome.edges = {
        name: node for name, node in outcome.respelled.items() if name in alive
    } | outcome.edges
    outcome.notes += [*hard_swish_notes(hard_swishes, work.model.opset), *outcome.zeroed.notes]
    if roundings:
        worst = max(roundings, key=roundings.__getitem__)
        outcome.notes.append(
            f"{len(roundings)} int32 bias(es) were rounded to their new step. That moves a layer's output by at most "
            f"half of that step: {roundings[worst]:.1e}, in '{worst}'."
        )
    return outcome


def _raise_opset(work: Workspace, outcome: Outcome) -> None:
    own, wanted = work.model.opset, work.options.opset
    if wanted and needs_conversion(own, wanted):
        before = work.census().total()
        outcome.respelled, outcome.was_converted = convert(work, wanted), True
        outcome.added_operators += work.census().total() - before
        outcome.notes.append(f"Converted from opset {own} to {wanted}.")


def _write_hard_swishes(work: Workspace, outcome: Outcome) -> list[HardSwish]:
    """Comes before planning, so that the scalars around a hard-swish fold."""
    found = [
        (c.scope, each)
        for c in work.contexts
        if c.opset >= FIRST_OPSET
        for each in find_hard_swishes(c)
    ]
    if found:
        editor = work.editor()
        edges: dict[Scope, dict[str, str]] = {scope: {} for scope in editor.graphs}
        for scope, each in found:
            edges[scope] |= write_hard_swish(editor.graphs[scope], each)
        editor.finish()
        outcome.added_operators += editor.added_operators
        outcome.respelled |= _root_edges(outcome, work.root, edges)
        work.refresh()
    return [each for _, each in found]


def _merge_groups(work: Workspace, outcome: Outcome, given: set[str]) -> None:
    """Comes last, since it needs the folded weights."""
    if not any(node.kind == "Split" for _, node in work.nodes()):
        return
    work.refresh()
    editor = work.editor()
    edges: dict[Scope, dict[str, str]] = {scope: {} for scope in editor.graphs}
    for context in work.contexts:
        for found in find_groups(context, given):
            write_grouped(editor.graphs[context.scope], context, found)
            name = edges[context.scope][found.concat.outputs[0]] = found.convs[0].name
            outcome.grouped.append(
                MergedLayer(name=name, replaced=tuple(node.name for node in found.nodes))
            )
            for gone in (output for node in found.nodes[:-1] for output in node.outputs):
                outcome.edges.pop(gone, None)
    editor.finish()
    outcome.added_operators += editor.added_operators
    outcome.edges = _root_edges(outcome, work.root, edges) | outcome.edges


def _may_lift_differently(graph: Graph, plan: Plan) -> bool:
    """Whether another round may find more: edits can join runs, or free a tensor of its readers."""
    if plan.merges or not plan.folds:
        return bool(plan.merges)
    has_chains = any(isinstance(node.op, Affine) and node.op.operators for node in graph.nodes)
    spreads_constants = any(node.kind == "Expand" for node in graph.nodes)
    joins_forks = any(
        len(node.inputs[0].readers) > 1 and len(node.outputs[0].readers) > 1
        for node in plan.removed
    )
    return has_chains or spreads_constants or joins_forks or bool(plan.kept)


def _root_edges(
    outcome: Outcome, root: Scope, edges: dict[Scope, dict[str, str]]
) -> dict[str, str]:
    """The tensors to verify. A fold in a subgraph is recorded, and gets the outputs of the node that holds it."""
    found: dict[str, str] = {}
    for node in (node for node in root.nodes if node.bodies):
        scopes = (scope for body in node.bodies for scope in body.walk())
        if folds := list(dict.fromkeys(fold for scope in scopes for fold in edges[scope].values())):
            outcome.inner_folds.update(folds)
            found |= dict.fromkeys(node.outputs, "' or '".join(folds[:3]))
    return found | edges[root]
