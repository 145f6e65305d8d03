"""Plan the folds of a module: record it, apply the block rule, lift it, and run the planner."""

from collections.abc import Sequence

from torch import nn

from bnfold.core.graph import Graph, Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Role
from bnfold.core.plan import Merge, Plan
from bnfold.core.planner import MergeFilter as CanMerge
from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.blocks import rule as block_rule
from bnfold.torch.eager import modes
from bnfold.torch.eager.limits import ModuleLimits, is_batch_norm
from bnfold.torch.eager.merging import MergeFilter
from bnfold.torch.lift import layers
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import Fills, count_norms, split_norms
from bnfold.torch.model.copies import copy_model, separate
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.calls import Slot, slot_of
from bnfold.torch.trace.record import Recording
from bnfold.torch.trace.scratch import LAYERS


class Planned:
    """A recorded module, and the plan for it."""

    def __init__(
        self,
        model: nn.Module,
        original: nn.Module,
        examples: Sequence[Example],
        options: FoldOptions,
        kept: set[str],
    ) -> None:
        self.model = model
        self.recording = Recording(model, original)
        for example in examples:
            self.recording.record(example)
        self.warnings = modes.refuse_training_calls(self.recording, kept)
        self.rule = block_rule.BlockRule(self.recording, options.norm_affine)
        self.separated: list[str] = []
        """The places that got their own copy of a shared layer before the model was recorded."""
        self.neutral: dict[Node, Fills] = {}
        """What to store in the γ and β of a norm that stays, once they are folded."""
        self._options = options
        self._kept = kept

        without_bias: set[Slot] = set()
        while True:
            self.limits = ModuleLimits(self.recording, self.rule, options, kept, without_bias)
            graph = self._lift(self.limits)
            owners = {node.owner for node in graph.nodes if _is_layer(node)}
            self.layers = len(owners)
            norms = {call for node in graph.nodes if is_batch_norm(node.op) for call in node.source}
            self.plan = self._plan(graph, MergeFilter(self.limits.programs, norms))
            unsafe = _unsafe_biases(self.plan)
            if not unsafe:
                break
            without_bias |= unsafe
        self.other_norms = count_norms(self.limits)

    def _lift(self, limits: ModuleLimits) -> Graph:
        for value in limits.trace.activations:  # an earlier plan has linked them
            value.producer = None
            value.readers = []
        graph = lift(limits)
        if self._options.norm_affine:
            self.neutral = split_norms(graph, limits)
        limits.open_added_biases(graph)
        limits.add_unseen_norms(graph)
        return graph

    def _plan(self, graph: Graph, can_merge: CanMerge) -> Plan:
        return plan_folds(graph, self._options.for_planner(can_merge))

    def settle_reasons(self) -> None:
        """Blame the block rule only for the norms that would go without it.

        Its reasons send the user to the exported program, which must then fold them. This plans
        once more, on the same values, so call it when the plan has been applied.
        """
        reasons = (*block_rule.REASONS, Reason.UNKNOWN_SHAPE)
        doubtful = [
            kept
            for kept in self.plan.kept
            if any(blocked.reason in reasons for blocked in kept.blockers.values())
        ]
        if not doubtful:
            return
        self.rule.lift_marks()
        limits = ModuleLimits(self.recording, self.rule, self._options, self._kept)
        plan = self._plan(self._lift(limits), _accept)
        blockers = {kept.calls[0].name: kept.blockers for kept in plan.kept}
        directions = {fold.calls[0].name: fold.method for fold in plan.folds}
        for kept in doubtful:
            name = kept.calls[0].name
            if name in blockers:
                kept.blockers = blockers[name]
                continue
            if directions.get(name) in kept.blockers:
                kept.blockers = {directions[name]: kept.blockers[directions[name]]}
            if kept.blocker.reason is Reason.UNKNOWN_SHAPE:
                kept.blocker.reason = Reason.OTHER_SIZES


def _accept(_merge: Merge) -> bool:
    return True


def _is_layer(node: Node) -> bool:
    return bool(node.source) and layers.layer_operands(node.source[0]) is not None


def _unsafe_biases(plan: Plan) -> set[Slot]:
    """The weights of the layers whose new bias could get lost without an error.

    The unfolded class ignores a new bias, so a removed norm must make its load fail. And code that
    fuses a BatchNorm often takes for granted that the layer before it has no bias.
    """
    removed_norms = (fold for fold in plan.folds if fold.role is not Role.NORM_AFFINE)
    beside_removed = {node for fold in removed_norms for node in fold.into}
    norms = (kept for kept in plan.kept if kept.role is Role.BATCH_NORM)
    read_by_norms = {value for kept in norms for node in kept.calls for value in node.inputs}
    found = set()
    for node in filter(_is_layer, plan.edited):
        operands = layers.layer_operands(node.source[0])
        assert operands is not None and isinstance(node.op, Layer)
        bias = slot_of(operands.bias)
        is_new = node.op.has_bias and (bias is None or bias.is_placeholder)
        if is_new and (node not in beside_removed or node.outputs[0] in read_by_norms):
            found.add(node.owner)
    return {weight for weight in found if isinstance(weight, Slot)}


def plan_module(
    model: nn.Module,
    original: nn.Module,
    examples: Sequence[Example],
    options: FoldOptions,
    kept: set[str],
) -> Planned:
    """Plan the folds. A layer that several modules hold is copied for each, if more norms then go.

    Args:
        model: The model in eval mode.
        original: The user's model, of which `model` may be a copy.
        examples: The calls to record.
        options: What to fold.
        kept: The paths that `keep` protects.
    """
    first = Planned(model, original, examples, options, kept)
    blockers = [blocked for norm in first.plan.kept for blocked in norm.blockers.values()]
    names = {each.name for each in blockers if each.reason in (Reason.SHARED, Reason.OTHER_PATH)}
    paths = _other_places(model, names)
    if not paths or any(options.keeps(*filter(None, paths_around(path))) for path in paths):
        return first
    twin = copy_model(model)
    separate(twin, paths)
    second = Planned(twin, original, examples, options, kept)
    second.separated = paths
    return second if len(second.plan.kept) < len(first.plan.kept) else first


def _other_places(model: nn.Module, names: set[str]) -> list[str]:
    """The further places that hold a layer with one of these paths."""
    modules = dict(model.named_modules())
    layers = {modules[path]: path for path in names if isinstance(modules.get(path), LAYERS)}
    found = []
    for path, parent in modules.items():
        for name, child in children_of(parent).items():
            if child in layers and join(path, name) != layers[child]:
                found.append(join(path, name))
    return found
