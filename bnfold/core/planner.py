"""Decide every fold and merge of a graph.

The planner rewrites the lifted graph as it goes, and records each change in a `Plan`. The model
itself is not touched. It repeats these steps, and starts over whenever one changes something:

1. folds that need no division by a scale;
2. merges of linear layers;
3. folds that do divide;
4. the scale alone, where a shift cannot go.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from bnfold.core.merging import Merger
from bnfold.core.ops import IDENTITY, Affine, Holds, Normalize, Opaque, Role, ShapeOnly
from bnfold.core.plan import MERGED, Fold, Kept, Merge, NotMerged, Plan
from bnfold.core.raw_inputs import pin_normalised_inputs
from bnfold.core.reasons import Blocked, Reason

MergeFilter = Callable[[Merge], bool]
"""Says whether the adapter can write a merge. To give the user the cause, it raises `NotMerged`."""


@dataclass(frozen=True, slots=True)
class PlanOptions:
    can_merge: MergeFilter | None = None
    """Asked before each merge. An accepted merge is always made. None turns merging off."""
    norm_affine: bool = False
    """Also fold the γ and β of a LayerNorm or the like, and drop the biases that it cancels."""
    whole_norms: bool = False
    """Leave its scale to a written-out BatchNorm that stays, since the adapter will respell it."""


_PLAIN_ROUTES: dict[Role, Sequence[Route]] = {
    Role.BATCH_NORM: (BACKWARD, FORWARD),
    Role.SCALE_AND_SHIFT: (BACKWARD, FORWARD),
    Role.CONSTANT: (BACKWARD, FORWARD),
}
# SCALE_FORWARD comes first: on a residual stream it edits two biases, where the others rescale the
# whole stream.
_ALL_ROUTES = (SCALE_FORWARD, BACKWARD, FORWARD, SHIFT_FORWARD)
_DIVIDING_ROUTES: dict[Role, Sequence[Route]] = {
    Role.BATCH_NORM: _ALL_ROUTES,
    Role.SCALE_AND_SHIFT: _ALL_ROUTES,
}
_MANY_READERS = 100


def plan_folds(graph: Graph, options: PlanOptions = PlanOptions()) -> Plan:
    """Plan all folds and merges.

    Args:
        graph: A lifted graph. It is changed, to describe the folded model.
        options: What to try, and which merges the adapter can write.

    Returns:
        The changes for the adapter to apply, and the reason for each norm that stays.
    """
    with np.errstate(over="ignore", under="ignore"):  # the range checks judge the results
        pin_normalised_inputs(graph)
        return _Planner(graph, options).run()


def _fold_order(op: Affine) -> int:
    """Runs of Mul and Add go before BatchNorms, which would otherwise just fold into them."""
    if op.operators is not None and op.holds is Holds.BOTH and op.role is not Role.NORM_AFFINE:
        return 0
    if op.role is Role.BATCH_NORM:
        return 1
    return 2


class _Planner:
    def __init__(self, graph: Graph, options: PlanOptions) -> None:
        self.graph = graph
        self.options = options
        self.plan = Plan()
        self.routes = dict(_PLAIN_ROUTES)
        if options.norm_affine:
            self.routes[Role.NORM_AFFINE] = (FORWARD,)
        self.calls: dict[Hashable, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.owner is not None:
                self.calls[node.owner].append(node)
        self.folder = Folder(self.calls)
        self.merger = Merger(graph.has_exact_sizes)
        self.blockers: dict[Node, dict[str, Blocked]] = defaultdict(dict)

    def run(self) -> Plan:
        before = count_multiplications(self.graph)
        while (
            self._fold_all(self.routes, may_divide=False)
            or self._merge_all()
            or self._fold_all(_DIVIDING_ROUTES, may_divide=True)
            or self._fold_scales_alone()
        ):
            pass
        if self.options.norm_affine:
            self._drop_cancelled_biases()
        self._record_kept()
        for merge in self.plan.merges:  # a new layer is written whole, with any later folds
            for site in merge.sites:
                for layer in site.layers:
                    self.plan.edited.pop(layer, None)
        self.plan.lacked_sizes = self.merger.lacked_sizes
        after = count_multiplications(self.graph)
        if before and after:
            self.plan.multiplications = before, after
        return self.plan

    def _sites(self, node: Node) -> list[Node]:
        """All the calls of the node's module. They share weights, so they are treated as one."""
        if node.owner is None:
            return [node]
        return self.calls[node.owner]

    def _first_calls(self) -> list[Node]:
        return [node for node in self.graph.nodes if self._sites(node)[0] is node]

    def _fold_all(self, routes: Mapping[Role, Sequence[Route]], may_divide: bool) -> bool:
        """Try each affine once. Returns whether any folded."""
        before = len(self.plan.folds)
        affines = [(node, node.op) for node in self._first_calls() if isinstance(node.op, Affine)]
        for node, op in sorted(affines, key=lambda pair: _fold_order(pair[1])):
            if op.role in routes:
                self._fold(self._sites(node), op.role, routes[op.role], may_divide)
        return len(self.plan.folds) > before

    def _fold(
        self, sites: list[Node], role: Role, routes: Sequence[Route], may_divide: bool
    ) -> None:
        for site in sites:
            if isinstance(site.op, Opaque):
                self.blockers[sites[0]] = {"itself": site.blocked(site.op.reason)}
                return
        has_many_readers = len(sites[0].inputs[0].readers) > _MANY_READERS
        for route in routes:
            if route == BACKWARD and has_many_readers and not may_divide:
                continue  # they would all have to divide, and finding that out takes long
            try:
                proposal = self.folder.propose(sites, route)
            except Blocked as blocked:
                if route.method != "split":
                    self.blockers[sites[0]][route.method] = blocked.with_traceback(None)
                continue
            if proposal.divides and not may_divide and role is not Role.NORM_AFFINE:
                continue
            # A constant that does nothing, such as an empty attention mask, stays. It may be part
            # of a pattern that a runtime fuses.
            if proposal.edits or role is not Role.CONSTANT:
                self._commit_fold(sites, role, route.method, proposal)
            return

    def _fold_scales_alone(self) -> bool:
        """Where the shift of a run of arithmetic cannot go, its scale still may. One Add stays."""
        before = len(self.plan.folds)
        roles = {Role.SCALE_AND_SHIFT}
        if not self.options.whole_norms:
            roles.add(Role.BATCH_NORM)
        for node in self.graph.nodes:
            op = node.op
            if not isinstance(op, Affine) or not op.operators or op.holds is not Holds.BOTH:
                continue
            if op.role not in roles or len(self._sites(node)) > 1:
                continue
            for route in BACKWARD, FORWARD:
                try:
                    proposal = self.folder.propose_scale(node, route)
                except Blocked:
                    continue
                self._commit_fold([node], Role.CONSTANT, "scale", proposal)
                break
        return len(self.plan.folds) > before

    def _commit_fold(self, sites: list[Node], role: Role, method: str, proposal: Proposal) -> None:
        plan = self.plan
        for node, op in proposal.edits.items():
            node.op = op
            plan.edited[node] = None
        for site in sites:
            if site not in proposal.edits:
                site.op = IDENTITY
                plan.removed[site] = None
                plan.edited.pop(site, None)
        plan.changed.update(proposal.changed)
        for node in (*proposal.edits, *proposal.crossed, *sites):
            plan.blame.update(dict.fromkeys(node.outputs, sites[0].name))
        absorbers = [node for node in proposal.edits if node not in sites]
        plan.folds.append(Fold(sites, role, method, absorbers))

    def _merge_all(self) -> bool:
        """Try a merge that ends at each node. Returns whether any was made."""
        can_merge = self.options.can_merge
        if can_merge is None:
            return False
        before = len(self.plan.merges)
        refused = dict(self.plan.unmerged)  # a later search does not see through the new layers
        self.merger.start_sweep()
        # Go from the last node to the first, so that a whole run is seen before its parts.
        for node in reversed(self._first_calls()):
            if not self.merger.may_end_merge(node) or node.outputs[0].producer is not node:
                continue
            merge = None
            try:
                merge = self._merge_at_every_call(node)
                if merge and not can_merge(merge):
                    raise NotMerged("the code around them cannot be rewritten")
            except NotMerged as cause:
                if not (merge and merge.is_minor):
                    refused[node] = str(cause)
                continue
            if merge:
                self._commit_merge(merge)
        # A run is reported once, at its last node.
        self.plan.unmerged = {
            node: cause
            for node, cause in refused.items()
            if node.outputs[0].producer is node
            and refused.keys().isdisjoint(node.outputs[0].readers)
        }
        if len(self.plan.merges) == before:
            return False
        self.graph.refresh()
        return True

    def _merge_at_every_call(self, root: Node) -> Merge | None:
        roots = self._sites(root)

        def may_replace(node: Node) -> bool:
            return node.kind != MERGED and len(self._sites(node)) == len(roots)

        searches = (self.merger.find(site, may_replace) for site in roots)
        found = [merge for merge in searches if merge]
        if not found:
            return None
        owners = {tuple(node.owner for node in merge.replaced) for merge in found}
        replaced = [node for merge in found for node in merge.replaced]
        overlap = len(set(replaced)) < len(replaced)
        if len(found) < len(roots) or len(owners) > 1 or overlap:
            raise NotMerged("their module is called in several places that differ")
        found[0].repeats = found[1:]
        return found[0]

    def _commit_merge(self, merge: Merge) -> None:
        plan = self.plan
        for node in merge.replaced:
            if isinstance(node.op, Affine) and node.op.role is not Role.PASSIVE:
                plan.folds.append(Fold(self._sites(node), node.op.role, "merge", merge.layers))
        for site in merge.sites:
            for node in site.replaced:
                plan.removed.pop(node, None)
                plan.edited.pop(node, None)
            plan.changed.update(node.outputs[0] for node in site.replaced[:-1] + site.added[:-1])
            plan.blame[site.replaced[-1].outputs[0]] = site.layer.name
            self.graph.replace(site.replaced, site.added)
            for reader, value in site.shape_sources.items():
                reader.kind = MERGED  # so that no later merge moves it again
                reader.inputs = [value]
                value.readers.append(reader)
            if merge.repeats:
                for layer, first in zip(site.layers, merge.layers, strict=True):
                    layer.owner = first
                    self.calls[first].append(layer)
        plan.merges.append(merge)

    def _drop_cancelled_biases(self) -> None:
        for node in self._first_calls():
            sites = self._sites(node)
            if not all(map(_bias_is_cancelled, sites)):
                continue
            for site in sites:
                assert isinstance(site.op, Layer)
                edit = site.op.edit._replace(in_shift=ZERO, out_shift=ZERO)
                site.op = replace(site.op, bias=None, edit=edit)
                self.plan.edited[site] = None
                self.plan.changed.add(site.outputs[0])
                # A norm may be two nodes, the second for its γ and β.
                norms = site.outputs[0].readers
                after = [each for norm in norms for value in norm.outputs for each in value.readers]
                for reader in norms + after:
                    self.plan.blame.update(dict.fromkeys(reader.outputs, node.name))
            norm = node.outputs[0].readers[:1]
            self.plan.folds.append(Fold(sites, Role.CONSTANT, "cancelled", norm))

    def _record_kept(self) -> None:
        for node in self._first_calls():
            sites = self._sites(node)
            op = node.op
            if isinstance(op, Opaque) and op.is_batch_norm:
                blockers = {"itself": node.blocked(op.reason)}
                self.plan.kept.append(Kept(sites, Role.BATCH_NORM, blockers))
            if not isinstance(op, Affine):
                continue
            if op.role in (Role.BATCH_NORM, Role.NORM_AFFINE) and op.role in self.routes:
                self.plan.kept.append(Kept(sites, op.role, self._true_blockers(sites, op)))
            elif node.outputs[0].pinned is Reason.UNLIKE_RANGES:
                blocked = Blocked(Reason.UNLIKE_RANGES, node.outputs[0].name, "tensor")
                self.plan.kept.append(Kept(sites, op.role, {"forward": blocked}))

    def _true_blockers(self, sites: list[Node], op: Affine) -> dict[str, Blocked]:
        """Why a norm stays. A negative γ is named only if a positive one would fold."""
        found = self.blockers[sites[0]]
        if all(blocked.reason is not Reason.NEGATIVE_SCALE for blocked in found.values()):
            return found
        real_ops = [site.op for site in sites]
        for site in sites:
            assert isinstance(site.op, Affine)
            site.op = site.op.with_positive_scale()
        others = {}
        try:
            for route in _DIVIDING_ROUTES.get(op.role) or self.routes[op.role]:
                try:
                    self.folder.propose(sites, route)
                    return found
                except Blocked as blocked:
                    others[route.method] = blocked.with_traceback(None)
        finally:
            for site, real in zip(sites, real_ops, strict=True):
                site.op = real
        return {side: others[side] for side in found}


def _bias_is_cancelled(node: Node) -> bool:
    """Whether the node is a layer whose bias each reader cancels, as an InstanceNorm does."""
    layer = node.op
    if not isinstance(layer, Layer) or not layer.has_bias:
        return False
    result = node.outputs[0]
    if layer.out_axis == -1 or layer.bias_slot is not BiasSlot.FREE:
        return False
    if result.pinned or result.fixed:
        return False
    bias = layer.bias
    if bias is not None and not bias.size == bias.shape[0] == layer.out_channels:
        return False
    readers = [reader.op for reader in result.readers if not isinstance(reader.op, ShapeOnly)]
    return bool(readers) and all(
        isinstance(reader, Normalize) and layer.out_axis not in reader.axes for reader in readers
    )
