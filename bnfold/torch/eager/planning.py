"""Plan the folds of a module.

1. Run a copy on the examples, and record its operators (`Recording`).
2. Mark the tensors that must keep their values, so that the calls that no example made stay right.
   That is the `BlockRule`: a submodule with two or more layers or norms takes and returns what it
   did, on any path through its code. The inputs of the model's last layers do not change either.
3. Translate ("lift") the record into the planner's graph of `Node`s. `ModuleLimits` says which of
   them a module allows to change.
4. Run the planner. Its `Plan` lists the nodes to remove, edit and merge, and the norms that stay.
"""

from collections.abc import Sequence

from torch import nn

from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Role
from bnfold.core.plan import Merge, Plan
from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.blocks.rule import MODULE_ONLY_REASONS, BlockRule
from bnfold.torch.eager import modes
from bnfold.torch.eager.limits import ModuleLimits, is_batch_norm, kept_modules
from bnfold.torch.eager.merging import MergeFilter
from bnfold.torch.lift import layers
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import count_norms, split_norms
from bnfold.torch.model.copies import copy_model, separate
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Slot, slot_of
from bnfold.torch.trace.record import Recording
from bnfold.torch.trace.scratch import LAYERS


class PlannedModule:
    """A recorded module, and the plan for it.

    Attributes:
        fills: What to store in the γ and β of a LayerNorm or the like, once they are folded.
        separated: The places that got their own copy of a shared layer before it was recorded.
    """

    def __init__(
        self, model: nn.Module, given: nn.Module, examples: Sequence[Example], options: FoldOptions
    ) -> None:
        """`model` is in eval mode. `given` is the user's own, whose tensors no run may touch."""
        self.model = model
        self.recording = Recording(model, given)
        for example in examples:
            self.recording.record(example)
        kept = kept_modules(self.recording.all_modules, options)  # by the `keep` option
        self.warnings = modes.refuse_training_calls(self.recording, kept)
        self.rule = BlockRule(self.recording, options.norm_affine)
        self.separated: list[str] = []
        self._options = options

        # Where the plan gives a layer an unsafe bias, forbid that bias and plan again. A `Slot` is
        # a parameter as one module holds it, here the weight of such a layer.
        without_bias: set[Slot] = set()
        self.plan = self._plan(without_bias)
        while _unsafe_biases(self.plan):
            without_bias |= _unsafe_biases(self.plan)
            self.plan = self._plan(without_bias)
        self.other_norm_count = count_norms(self.limits)

    def _plan(self, without_bias: set[Slot]) -> Plan:
        self.limits = limits = ModuleLimits(self.rule, self._options, without_bias)
        for value in limits.trace.activations:  # an earlier plan has linked them
            value.producer = None
            value.readers = []
        graph = lift(limits)
        # With norm_affine, the γ and β of each LayerNorm or the like become a node of their own.
        self.fills = split_norms(graph, limits) if self._options.norm_affine else {}
        limits.allow_editing_added_biases(graph)  # the b of `x @ w + b` can take a shift too
        limits.add_unseen_norms(graph)  # so that the report lists those that did not run
        self.layer_count = len({node.owner for node in graph.nodes if _is_layer(node)})

        norms = {call for node in graph.nodes if is_batch_norm(node.op) for call in node.source}
        # A module takes a merge only if one of these `norms` goes with it, and its new forward can
        # be written. The rule is suspended to plan as for an exported program, which takes any.
        can_merge = _accept if self.rule.is_suspended else MergeFilter(limits.writer, norms)
        return plan_folds(graph, self._options.for_planner(can_merge))

    def settle_reasons(self) -> None:
        """Blame the block rule only for the norms that would go without it.

        The rule's reasons advise the user to fold the exported program, so that must really work.
        To check, this plans again without the rule. That changes the recorded values which the
        first plan refers to, so call it only when that plan has been applied.
        """
        reasons = (*MODULE_ONLY_REASONS, Reason.UNKNOWN_SHAPE)
        # A kept norm has a blocker for each direction that was tried, "backward" or "forward". Its
        # `calls` are its nodes, one for each time that it ran.
        doubtful = [
            kept
            for kept in self.plan.kept
            if any(blocked.reason in reasons for blocked in kept.blockers.values())
        ]
        if not doubtful:
            return
        self.rule.suspend()
        plan = self._plan(set())
        blockers = {kept.calls[0].name: kept.blockers for kept in plan.kept}
        directions = {fold.calls[0].name: fold.method for fold in plan.folds}
        for kept in doubtful:
            name = kept.calls[0].name
            if name in blockers:  # it stays without the rule too, so report that reason
                kept.blockers = blockers[name]
                continue
            if directions.get(name) in kept.blockers:  # report the direction that would work
                kept.blockers = {directions[name]: kept.blockers[directions[name]]}
            # The sizes are unknown only because a module, unlike a program, accepts others too.
            if kept.blocker.reason is Reason.UNKNOWN_SHAPE:
                kept.blocker.reason = Reason.OTHER_SIZES


def _accept(_merge: Merge) -> bool:
    return True


def _is_layer(node: Node) -> bool:
    """Whether it is a Conv or Linear. A node's `source` lists its recorded operators."""
    return bool(node.source) and layers.layer_operands(node.source[0]) is not None


def _unsafe_biases(plan: Plan) -> set[Slot]:
    """The weights of the layers whose new bias could get lost without an error.

    The unfolded class ignores a new bias in a load that is not strict. So a layer may get one only
    from a norm that is removed, since that leaves a buffer in a wrong shape, which makes such a
    load fail. Nor may a layer get one right before a BatchNorm that stays: code that fuses the two
    often expects no bias.
    """
    # A LayerNorm or the like stays when its γ and β fold, which is the role NORM_AFFINE.
    removed_norms = (fold for fold in plan.folds if fold.role is not Role.NORM_AFFINE)
    took_removed_norm = {node for fold in removed_norms for node in fold.into}
    norms = (kept for kept in plan.kept if kept.role is Role.BATCH_NORM)
    read_by_norms = {value for kept in norms for node in kept.calls for value in node.inputs}
    found = set()
    for node in filter(_is_layer, plan.edited):
        operands = layers.layer_operands(node.source[0])
        assert operands is not None and isinstance(node.op, Layer)
        bias = slot_of(operands.bias)
        # The recorded copy gives a layer with no bias one of zeros, to show that it would be used.
        is_new = node.op.has_bias and (bias is None or bias.is_dummy_bias)
        if is_new and (node not in took_removed_norm or node.outputs[0] in read_by_norms):
            found.add(node.owner)  # a layer's owner is its weight
    return {weight for weight in found if isinstance(weight, Slot)}


def plan_module(
    model: nn.Module, given: nn.Module, examples: Sequence[Example], options: FoldOptions
) -> PlannedModule:
    """Plan the folds. Each holder of a shared layer gets a copy, if that lets more norms fold."""
    first = PlannedModule(model, given, examples, options)
    blockers = [blocked for norm in first.plan.kept for blocked in norm.blockers.values()]
    # A blocker is named after the layer or tensor in the way. A copy may help where a layer's calls
    # need different weights (SHARED), or where unseen code may use it too (OTHER_PATH).
    names = {each.name for each in blockers if each.reason in (Reason.SHARED, Reason.OTHER_PATH)}
    paths = _other_places(model, names)
    if not paths or kept_modules(paths, options):
        return first
    twin = copy_model(model)
    separate(twin, paths)
    second = PlannedModule(twin, given, examples, options)
    second.separated = paths
    return second if len(second.plan.kept) < len(first.plan.kept) else first


def _other_places(model: nn.Module, names: set[str]) -> list[str]:
    """The further places that hold a layer with one of these paths."""
    modules = dict(model.named_modules())
    shared = {modules[path]: path for path in names if isinstance(modules.get(path), LAYERS)}
    found = []
    for path, parent in modules.items():
        for name, child in children_of(parent).items():
            if child in shared and join(path, name) != shared[child]:
                found.append(join(path, name))
    return found
