"""Decide every fold and merge of a graph, for ONNX and PyTorch alike.

It works on the core's graph, where each `Node` has an `op`. A *fold* removes an `Affine` op, which
is a BatchNorm or other constant arithmetic `a * x + c`, by sending its scale and shift into other
nodes' weights (`folding.py`). A `Route` says which of the two go backward and which forward, and
the affine's `Role` what it is in the model. A *merge* replaces linear layers by cheaper ones
(`merging.py`). The planner repeats these steps, and starts over whenever one changes something:

1. folds that make each change once, as into the layer before;
2. merges;
3. folds that make a change in one place and undo it in another, which costs some precision: in
   `y = conv(x); bn(y), conv2(y)`, `conv` takes the BatchNorm and `conv2` its inverse;
4. the scale alone, where a shift cannot go.

It rewrites the core's graph as it goes, and records each change in a `Plan`. The *adapter*, the
ONNX or PyTorch code that built the graph, then makes those changes in the real model. A PyTorch
module has a node for each time that it ran, and these `calls` change together.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnfold.core.arrays import ZERO
from bnfold.core.cost import count_multiplications
from bnfold.core.folding import (
    BACKWARD,
    FORWARD,
    SCALE_FORWARD,
    SHIFT_FORWARD,
    Folder,
    Proposal,
    Route,
)
from bnfold.core.graph import Graph, Node
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.merging import MergeFilter as MergeFilter
from bnfold.core.merging import Merger
from bnfold.core.ops import IDENTITY, Affine, Normalize, Opaque, Rewritable, Role, ShapeOnly
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.core.raw_inputs import pin_normalised_inputs
from bnfold.core.reasons import Blocked, Reason

_NORMS = (Role.BATCH_NORM, Role.SCALE_AND_SHIFT)
"""BatchNorms, and arithmetic that scales and shifts as one does. These are worth every route."""
# SCALE_FORWARD sends the scale forward and the shift backward, and SHIFT_FORWARD does the opposite.
# The first is best on a residual stream: it edits two biases, where the others rescale it all.
_ALL_ROUTES = (SCALE_FORWARD, BACKWARD, FORWARD, SHIFT_FORWARD)
_MANY_READERS = 100


@dataclass(frozen=True, slots=True)
class PlanOptions:
    can_merge: MergeFilter | None = None
    """Asked before each merge. An accepted merge is always made. None turns merging off."""
    norm_affine: bool = False
    """Also fold the γ and β of a LayerNorm or the like, and drop the biases that it cancels."""
    whole_norms: bool = False
    """Never fold only the scale of a BatchNorm made of Mul and Add: `leftover` will rewrite it."""


def plan_folds(graph: Graph, options: PlanOptions = PlanOptions()) -> Plan:
    """Plan all folds and merges.

    Args:
        graph: The model as the core's graph. It is changed, to describe the folded model.
        options: What to try, and which merges the adapter can write.

    Returns:
        The changes for the adapter to apply, and the reason for each norm that stays.
    """
    with np.errstate(over="ignore", under="ignore"):  # the range checks judge the results
        graph.link_calls()
        # Keep `(x - mean) / deviation` on raw inputs of unlike ranges, which quantization needs.
        pin_normalised_inputs(graph)
        return _Planner(graph, options).run()


class _Planner:
    def __init__(self, graph: Graph, options: PlanOptions) -> None:
        self.graph = graph
        self.options = options
        self.plan = Plan()
        self.folder = Folder()
        # For each affine, what stopped it in each direction. The report tells of those that stay.
        self.blockers: dict[Node, dict[str, Blocked]] = defaultdict(dict)

    def run(self) -> Plan:
        plan = self.plan
        options = self.options
        before = count_multiplications(self.graph)
        merger = Merger(self.graph, plan, options.can_merge) if options.can_merge else None
        roles = {*_NORMS, Role.CONSTANT}  # a CONSTANT is a scale or a shift alone
        if options.norm_affine:
            roles.add(Role.NORM_AFFINE)
        while (
            self._fold_all(roles, may_undo=False)
            or (merger and merger.sweep())
            or self._fold_all(_NORMS, may_undo=True)
            or self._fold_scales_alone()
        ):
            pass
        for node in self._first_calls():
            if options.norm_affine and all(map(_bias_is_cancelled, node.calls)):
                self._drop_bias(node)
        for node in self._first_calls():
            self._record_if_kept(node, roles)
        for merge in plan.merges:  # a new layer is written whole, with any later folds
            for layer in merge.layers:
                for call in layer.calls:
                    plan.edited.pop(call, None)
        after = count_multiplications(self.graph)
        if before and after:
            plan.multiplications = before, after
        return plan

    def _first_calls(self) -> list[Node]:
        """The graph's nodes, with only the first of a module that ran several times."""
        return [node for node in self.graph.nodes if node is node.calls[0]]

    def _fold_all(self, roles: Container[Role], may_undo: bool) -> bool:
        """Try each affine of these roles once. Returns whether any folded.

        `may_undo` allows folds that make a change in one place and undo it in another.
        """
        before = len(self.plan.folds)
        affines = [(node, node.op) for node in self._first_calls() if isinstance(node.op, Affine)]
        for node, op in sorted(affines, key=lambda pair: _fold_order(pair[1])):
            if op.role in roles:
                self._fold(node, op.role, may_undo)
        return len(self.plan.folds) > before

    def _fold(self, node: Node, role: Role, may_undo: bool) -> None:
        """Remove one affine by the first route that works, and note what blocks the others."""
        for call in node.calls:
            if isinstance(call.op, Opaque):  # one call cannot fold, so the module must stay
                self.blockers[node] = {"itself": call.blocked(call.op.reason)}
                return
        routes = _routes(role, may_undo)
        if not may_undo and len(node.inputs[0].readers) > _MANY_READERS:
            # Going backward, the other readers would have to undo it, which is slow to find out.
            routes = [FORWARD]
        for route in routes:
            try:
                proposal = self.folder.propose(_affines(node), route)
            except Blocked as blocked:
                if route.method != "split":  # reports explain only "backward" and "forward"
                    self.blockers[node][route.method] = blocked.with_traceback(None)
                continue
            # Leave it for the round that allows undoing. A norm's γ and β get no such round.
            if proposal.undoes and not may_undo and role is not Role.NORM_AFFINE:
                continue
            # A constant that does nothing, such as an empty attention mask, stays. It may be part
            # of a pattern that a runtime fuses.
            if proposal.edits or role is not Role.CONSTANT:
                self._commit(node, role, route.method, proposal)
            return

    def _fold_scales_alone(self) -> bool:
        """Where the shift of a run of arithmetic cannot go, its scale still may. One Add stays."""
        before = len(self.plan.folds)
        roles = [Role.SCALE_AND_SHIFT] if self.options.whole_norms else _NORMS
        for node in self.graph.nodes:
            op = node.op
            if not isinstance(op, Affine) or not _is_mul_and_add(op):
                continue
            if op.role not in roles or len(node.calls) > 1:
                continue
            for route in BACKWARD, FORWARD:
                try:
                    proposal = self.folder.propose_scale(node, op, route)
                except Blocked:
                    continue
                self._commit(node, Role.CONSTANT, "scale", proposal)
                break
        return len(self.plan.folds) > before

    def _commit(self, node: Node, role: Role, method: str, proposal: Proposal) -> None:
        """Make a fold in the graph, and record it in the plan."""
        plan = self.plan
        for absorber, op in proposal.edits.items():
            absorber.op = op
            plan.edited[absorber] = None
        for call in node.calls:
            if call not in proposal.edits:  # it is edited if only its scale went
                call.op = IDENTITY
                plan.removed[call] = None
                plan.edited.pop(call, None)
        plan.changed.update(proposal.changed)
        # Verification compares the values that are computed in another way now.
        for touched in (*proposal.edits, *proposal.crossed, *node.calls):
            plan.recomputed.update(dict.fromkeys(touched.outputs, node.name))
        absorbers = [each for each in proposal.edits if each not in node.calls]
        plan.folds.append(Fold(node.calls, role, method, absorbers))

    def _drop_bias(self, node: Node) -> None:
        """Remove a layer's bias, with any shifts folded into it, since the next norm cancels it."""
        for call in node.calls:
            assert isinstance(call.op, Layer)
            edit = call.op.edit._replace(in_shift=ZERO, out_shift=ZERO)
            call.op = replace(call.op, bias=None, edit=edit)
            self.plan.edited[call] = None
            self.plan.changed.add(call.outputs[0])
            # A norm may be two nodes, the second for its γ and β.
            norms = call.outputs[0].readers
            after = [each for norm in norms for value in norm.outputs for each in value.readers]
            for reader in norms + after:
                self.plan.recomputed.update(dict.fromkeys(reader.outputs, node.name))
        norm = node.outputs[0].readers[:1]
        self.plan.folds.append(Fold(node.calls, Role.CONSTANT, method="cancelled", into=norm))

    def _record_if_kept(self, node: Node, roles: Container[Role]) -> None:
        op = node.op
        if isinstance(op, Opaque) and op.is_batch_norm:
            blockers = {"itself": node.blocked(op.reason)}
            self.plan.kept.append(Kept(node.calls, Role.BATCH_NORM, blockers))
        if not isinstance(op, Affine):
            return
        if op.role in (Role.BATCH_NORM, Role.NORM_AFFINE) and op.role in roles:
            self.plan.kept.append(Kept(node.calls, op.role, self._true_blockers(node, op.role)))
        elif node.outputs[0].pinned is Reason.UNLIKE_RANGES:  # from `pin_normalised_inputs`
            blocked = Blocked(Reason.UNLIKE_RANGES, node.outputs[0].name, "tensor")
            self.plan.kept.append(Kept(node.calls, op.role, {"forward": blocked}))

    def _true_blockers(self, node: Node, role: Role) -> dict[str, Blocked]:
        """Why a norm stays. A negative γ is blamed only if a trial with |γ| would fold."""
        found = self.blockers[node]
        if all(blocked.reason is not Reason.NEGATIVE_SCALE for blocked in found.values()):
            return found
        positive = {call: _with_positive_scale(op) for call, op in _affines(node).items()}
        others = {}
        for route in _routes(role, may_undo=True):
            try:
                self.folder.propose(positive, route)
                return found
            except Blocked as blocked:
                others[route.method] = blocked.with_traceback(None)
        return {side: others[side] for side in found}


def _affines(node: Node) -> dict[Node, Affine]:
    return {call: call.op for call in node.calls if isinstance(call.op, Affine)}


def _routes(role: Role, may_undo: bool) -> Sequence[Route]:
    if role is Role.NORM_AFFINE:  # the norm itself stands before its γ and β
        return [FORWARD]
    return _ALL_ROUTES if may_undo else (BACKWARD, FORWARD)


def _is_mul_and_add(op: Affine) -> bool:
    """Whether it is arithmetic, and no norm operator, that can be rewritten as a Mul and an Add."""
    return bool(op.operators) and op.rewritable is Rewritable.SCALE_AND_SHIFT


def _fold_order(op: Affine) -> int:
    """Runs of Mul and Add go before BatchNorms, which would otherwise just fold into them."""
    if _is_mul_and_add(op) and op.role is not Role.NORM_AFFINE:
        return 0
    return 1 if op.role is Role.BATCH_NORM else 2


def _with_positive_scale(op: Affine) -> Affine:
    """The same norm with |γ| in place of γ."""
    scale = np.abs(op.scale)
    mean = op.statistics.mean if op.statistics else 0
    return replace(op, scale=scale, shift=op.shift + (op.scale - scale) * mean)


def _bias_is_cancelled(node: Node) -> bool:
    """Whether the node is a layer whose bias each reader cancels, as an InstanceNorm does."""
    layer = node.op
    if not isinstance(layer, Layer) or not layer.has_bias:
        return False
    result = node.outputs[0]
    is_linear = layer.out_axis == -1
    if is_linear or layer.bias_slot is not BiasSlot.FREE:  # the bias must be the layer's own
        return False
    if result.pinned or result.pinned_for_folds:  # it must keep its numbers, as an output must
        return False
    bias = layer.bias
    is_per_channel = bias is None or bias.size == bias.shape[0] == layer.out_channels
    if not is_per_channel:
        return False
    # A `Normalize` subtracts the mean over its axes, and with it a bias that is constant there.
    readers = [reader.op for reader in result.readers if not isinstance(reader.op, ShapeOnly)]
    return bool(readers) and all(
        isinstance(reader, Normalize) and layer.out_axis not in reader.axes for reader in readers
    )
