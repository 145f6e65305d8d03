"""Make every change to an ONNX model, in this order:

1. Convert it to a newer opset, if asked.
2. Write hard-swishes as HardSwish, apply the folds and merges that the core plans, and join the
   Convs between a Split and a Concat. One edit can allow another, so this repeats until a round
   finds nothing. Folding twice therefore equals folding once.
3. Write the BatchNorms that stay as other operators, if asked.
4. Take the weights out of the model's inputs, where they stop a runtime's optimiser.
5. Set negligible weights to zero.

A `Workspace` is the model being edited. For each of its graphs (a `Scope`, which is a snapshot),
the core plans on a framework-neutral `Graph`. Its `Plan` lists the folds, the merges and the norms
that stay (`Kept`). A fold removes a BatchNorm or another scale and shift. A merge joins layers,
such as parallel Convs.
"""

from dataclasses import dataclass, field

from bnfold.core.graph import Graph
from bnfold.core.plan import Kept, Plan
from bnfold.onnx.apply.leftover import rewrite_leftovers
from bnfold.onnx.apply.rewrite import apply
from bnfold.onnx.fold import hard_swish
from bnfold.onnx.fold.grouped import join_groups
from bnfold.onnx.fold.negligible import zero_negligible
from bnfold.onnx.fold.opset import raise_opset
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.model.scope import LAYERS, Scope
from bnfold.report.types import MergedLayer, counted

_Plans = dict[Scope, tuple[Graph, Plan]]


@dataclass
class Outcome:
    """What was done to a model."""

    plan: Plan = field(default_factory=Plan)
    """The folds and merges of all rounds and graphs, and the norms that stay."""
    rewritten: set[Kept] = field(default_factory=set)
    """Those of `plan.kept` that are now spelled with other operators."""
    grouped: list[MergedLayer] = field(default_factory=list)
    """Each Split, Convs and Concat that became one grouped Conv."""
    other_changes: list[str] = field(default_factory=list)
    """A phrase for each kind of change that is no fold or merge, for the report's first line."""
    notes: list[str] = field(default_factory=list)

    @property
    def changed_anything(self) -> bool:
        """Whether any operator or weight has changed. The caller compares the inputs itself."""
        return bool(self.plan.folds or self.plan.merges or self.rewritten or self.other_changes)


def fold_all(work: Workspace) -> Outcome:
    """Edit the workspace's model in place."""
    outcome = Outcome()
    own_opset = work.model.opset  # 0 if no operator is ONNX's own
    opset = work.options.opset
    if opset and own_opset and opset != own_opset:
        raise_opset(work, opset)
        outcome.other_changes.append(f"converted to opset {opset}")
        outcome.notes.append(f"Converted from opset {own_opset} to {opset}.")

    last_plans = _fold_in_rounds(work, outcome)
    _handle_leftovers(work, last_plans, outcome)

    weights, layers = zero_negligible(work)
    if weights:
        zeroed = counted(weights, "negligible weight")
        outcome.other_changes.append(f"zeroed {zeroed}")
        outcome.notes.append(
            f"{zeroed} in {counted(layers, 'layer')} became zero. "
            "Some processors are slow on tiny numbers."
        )
    return outcome


def _fold_in_rounds(work: Workspace, outcome: Outcome) -> _Plans:
    """Step 2. Returns the last round's plans, which change nothing and say what stays."""
    original_names = {
        name
        for scope in work.root.walk()
        for name in (*scope.inputs_and_initializers, *scope.producers)
    }
    has_hard_swish = work.model.opset >= hard_swish.FIRST_OPSET
    hard_swishes = [] if has_hard_swish else hard_swish.find_all(work)  # only to advise --opset
    bias_roundings: dict[str, float] = {}
    multiplications = []
    while True:
        if has_hard_swish:  # first, so that the scalars around them fold
            hard_swishes += hard_swish.rewrite_all(work)
        plans = work.plan()
        _, main_plan = plans[work.root]
        multiplications.append(main_plan.multiplications)
        if not all(plan.is_empty for _, plan in plans.values()):
            bias_roundings |= _apply(work, plans, outcome.plan)
            if not all(_has_only_plain_pairs(scope, plan) for scope, (_, plan) in plans.items()):
                continue
            plans = {}  # another round would find nothing to fold, and no norm that stays
        # Convs are joined only if a fold gave one a new weight or bias, which has a new name. A
        # runtime such as OpenVINO joins them itself, but not once they have a bias.
        may_join = work.options.merge and outcome.plan.folds
        grouped = join_groups(work, original_names) if may_join else []
        outcome.grouped += grouped
        if not grouped:
            break

    # Each round's count is a pair (before, after), or None if a size is dynamic.
    first = multiplications[0]
    last = multiplications[-1]
    has_subgraphs = len(work.contexts) > 1  # it is unknown how often those run
    if first and last and not has_subgraphs:
        outcome.plan.multiplications = (first[0], last[1])
    if hard_swishes:
        outcome.notes.append(hard_swish.note(hard_swishes, work.model.opset))
    if hard_swishes and has_hard_swish:
        count = counted(len(hard_swishes), "hard-swish", "hard-swishes")
        outcome.other_changes.append(f"rewrote {count}")
    if bias_roundings:
        outcome.notes.append(_rounding_note(bias_roundings))
    return plans


def _has_only_plain_pairs(scope: Scope, plan: Plan) -> bool:
    """Whether the plan only folds BatchNorms into the layer just before each, and keeps no norm.

    Such folds allow no new ones, so the next round can be skipped. Most models are like this, and
    that round would add half to their time.
    """
    for fold in plan.folds:
        folded = fold.calls[0]  # a node of the core's graph. Only PyTorch modules have more calls.
        node = folded.source[0]  # the first of the ONNX nodes that it stands for
        layer = scope.producers.get(node.input(0))
        is_after_layer = layer and layer.kind in LAYERS and scope.only_reader(node.input(0))
        goes_into_it = fold.method == "backward"  # and not into the layers that follow
        if not (node.kind == "BatchNormalization" and is_after_layer and goes_into_it):
            return False
    return not (plan.merges or plan.kept or plan.unmerged)


def _apply(work: Workspace, plans: _Plans, total: Plan) -> dict[str, float]:
    """Apply one round, and add it to `total`. Returns the rounding error of each quantized bias."""
    with work.editing() as editor:
        for scope, (graph, plan) in plans.items():
            total.folds += plan.folds
            total.merges += plan.merges
            # A BatchNorm whose scale alone was folded is reported as kept. Record that now, since
            # the next round sees only the Add that is left.
            scale_folded = {fold.calls[0] for fold in plan.folds if fold.method == "scale"}
            total.kept += [kept for kept in plan.kept if kept.calls[0] in scale_folded]
            apply(editor.graphs[scope], graph, plan)
    return editor.bias_roundings


def _handle_leftovers(work: Workspace, plans: _Plans, outcome: Outcome) -> None:
    """Record the norms that stay, and make steps 3 and 4."""
    for _, plan in plans.values():
        outcome.plan.kept += plan.kept
        outcome.plan.unmerged |= plan.unmerged  # merges that would pay, with why they fail
    weights_are_inputs = not work.root.initializers.keys().isdisjoint(work.root.inputs)
    if work.options.leftover == "keep" and not weights_are_inputs:
        return
    with work.editing() as editor:
        for scope, (graph, plan) in plans.items():
            rewritten = rewrite_leftovers(editor.graphs[scope], plan, work.options.leftover)
            outcome.rewritten.update(rewritten)
            # The plan has no fold left, but it now lists the rewritten norms, for verification.
            apply(editor.graphs[scope], graph, plan)
        editor.remove_weights_from_inputs()


def _rounding_note(roundings: dict[str, float]) -> str:
    worst = max(roundings, key=roundings.__getitem__)
    return (
        f"Rounded {counted(len(roundings), 'int32 bias', 'int32 biases')} to a new quantization "
        "step. That moves a layer's output by at most half of the step: "
        f"{roundings[worst]:.1e}, in '{worst}'."
    )
