"""Decide every fold of a graph. The planner rewrites the lifted graph as it goes; the model is not touched."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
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
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.merging import Merger
from bnfold.core.ops import IDENTITY, Affine, Holds, Normalize, Opaque, Role, ShapeOnly
from bnfold.core.plan import MERGED, Fold, Kept, Merge, NotMerged, Plan
from bnfold.core.raw_inputs import pin_normalised_inputs
from bnfold.core.reasons import Blocked, Reason

MergeFilter = Callable[[Merge], bool]
"""Says whether the adapter can write a merge. To give the user the cause, it raises `NotMerged` instead."""


@dataclass(frozen=True, slots=True)
class PlanOptions:
    can_merge: MergeFilter | None = None
    """Asked before each merge changes the graph. An accepted merge is always made. None turns merging off."""
    norm_affine: bool = False
    """Also fold the γ and β of norms without frozen statistics, and drop the biases that such norms cancel."""
    whole_norms: bool = False
    """Leave its scale to a written-out BatchNorm that stays, since the adapter will respell it."""


_PLAIN_ROUTES = {
    Role.BATCH_NORM: (BACKWARD, FORWARD),
    Role.SCALE_AND_SHIFT: (BACKWARD, FORWARD),
    Role.CONSTANT: (BACKWARD, FORWARD),
}
# SCALE_FORWARD comes first: on a residual stream it edits two biases, where the others rescale the whole stream.
_DIVIDING_ROUTES = (SCALE_FORWARD, BACKWARD, FORWARD, SHIFT_FORWARD)
_MANY_READERS = 100


def plan_folds(graph: Graph, options: PlanOptions = PlanOptions()) -> Plan:
    with np.errstate(over="ignore", under="ignore"):  # the range checks judge the results
        pin_normalised_inputs(graph)
        return _Planner(graph, options).run()


def _results(norm: Node) -> list[Value]:
    """A norm's outputs, before and after its γ and β."""
    return [
        *norm.outputs,
        *(
            value
            for output in norm.outputs
            for reader in output.readers
            for value in reader.outputs
        ),
    ]


def _turn(op: Affine) -> int:
    """The sort key for folding. Mul and Add runs go before BatchNorms, which would otherwise just fold into them."""
    if op.operators is not None and op.holds is Holds.BOTH and op.role is not Role.NORM_AFFINE:
        return 0
    return 1 if op.role is Role.BATCH_NORM else 2


class _Planner:
    def __init__(self, graph: Graph, options: PlanOptions) -> None:
        self.graph = graph
        self.can_merge = options.can_merge
        self.plan = Plan()
        self.routes = _PLAIN_ROUTES | (
            {Role.NORM_AFFINE: (FORWARD,)} if options.norm_affine else {}
        )
        self.divisible = (
            {Role.SCALE_AND_SHIFT}
            if options.whole_norms
            else {Role.SCALE_AND_SHIFT, Role.BATCH_NORM}
        )
        self.calls: dict[Hashable, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.owner is not None:
                self.calls[node.owner].append(node)
        self.folder = Folder(self.calls)
        self.merger = Merger(graph.has_exact_sizes)
        self.blockers: dict[Node, dict[str, Blocked]] = defaultdict(dict)

    def run(self) -> Plan:
        before = count_multiplications(self.graph)
        # Folds that never divide go first, and again whenever another step has opened the way.
        while (
            self._sweep(may_divide=False)
            or self._merge_layers()
            or self._sweep(may_divide=True)
            or self._fold_scales_alone()
        ):
            pass
        if Role.NORM_AFFINE in self.routes:
            self._drop_cancelled_biases()
        for node in self.graph.nodes:
            sites = self._sites(node)
            op = node.op
            if sites[0] is not node:
                continue
            if isinstance(op, Opaque) and op.is_batch_norm:
                self.plan.kept.append(
                    Kept(sites, Role.BATCH_NORM, {"itself": node.blocked(op.reason)})
                )
            elif (
                isinstance(op, Affine)
                and op.role in (Role.BATCH_NORM, Role.NORM_AFFINE)
                and op.role in self.routes
            ):
                self.plan.kept.append(Kept(sites, op.role, self._true_blockers(sites, op)))
            elif isinstance(op, Affine) and node.outputs[0].pinned is Reason.UNLIKE_RANGES:
                blocked = Blocked(Reason.UNLIKE_RANGES, node.outputs[0].name, "tensor")
                self.plan.kept.append(Kept(sites, op.role, {"forward": blocked}))
        for site in (site for merge in self.plan.merges for site in merge.sites):
            for layer in site.layers:
                self.plan.edited.pop(layer, None)
        self.plan.lacked_sizes = self.merger.lacked_sizes
        after = count_multiplications(self.graph)
        if before and after:
            self.plan.multiplications = before, after
        return self.plan

    def _true_blockers(self, sites: list[Node], op: Affine) -> dict[str, Blocked]:
        """The reasons to report for a kept norm. A negative γ is named only if a positive one would fold."""
        found = self.blockers[sites[0]]
        if all(blocked.reason is not Reason.NEGATIVE_SCALE for blocked in found.values()):
            return found
        real = [site.op for site in sites]
        others = {}
        for site in sites:
            assert isinstance(site.op, Affine)
            site.op = site.op.with_positive_scale()
        try:
            for route in _DIVIDING_ROUTES if op.role is Role.BATCH_NORM else self.routes[op.role]:
                try:
                    self.folder.propose(sites, route)
                    return found
                except Blocked as blocked:
                    others[route.method] = blocked.with_traceback(None)
        finally:
            for site, own in zip(sites, real, strict=True):
                site.op = own
        return {side: others[side] for side in found}

    def _sites(self, node: Node) -> list[Node]:
        return [node] if node.owner is None else self.calls[node.owner]

    def _sweep(self, may_divide: bool) -> bool:
        before = len(self.plan.folds)
        routes = (
            dict.fromkeys((Role.BATCH_NORM, Role.SCALE_AND_SHIFT), _DIVIDING_ROUTES)
            if may_divide
            else self.routes
        )
        affines = [(node, node.op) for node in self.graph.nodes if isinstance(node.op, Affine)]
        for node, op in sorted(affines, key=lambda pair: _turn(pair[1])):
            if op.role in routes and self._sites(node)[0] is node:
                self._fold(self._sites(node), op.role, routes[op.role], may_divide)
        return len(self.plan.folds) > before

    def _fold(
        self, sites: list[Node], role: Role, routes: Sequence[Route], may_divide: bool
    ) -> None:
        if unfoldable := [site for site in sites if isinstance(site.op, Opaque)]:
            assert isinstance(unfoldable[0].op, Opaque)
            self.blockers[sites[0]] = {"itself": unfoldable[0].blocked(unfoldable[0].op.reason)}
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
            if not proposal.edits and role is Role.CONSTANT:
                return  # a constant that does nothing, such as an empty attention mask, may be part of a fused pattern
            self._commit(sites, role, route.method, proposal)
            return

    def _fold_scales_alone(self) -> bool:
        """Where the shift of a run cannot go, as before zero padding, the scale still may. One Add then stays."""
        before = len(self.plan.folds)
        for node in self.graph.nodes:
            op = node.op
            sites = self._sites(node)
            is_run = (
                isinstance(op, Affine)
                and op.operators
                and op.holds is Holds.BOTH
                and op.role in self.divisible
            )
            for forward in (False, True) if is_run and len(sites) == 1 else ():
                with suppress(Blocked):
                    self._commit(
                        sites, Role.CONSTANT, "scale", self.folder.propose_scale(node, forward)
                    )
                    break
        return len(self.plan.folds) > before

    def _commit(self, sites: list[Node], role: Role, method: str, proposal: Proposal) -> None:
        plan = self.plan
        for node, op in proposal.edits.items():
            node.op = op
            plan.edited[node] = None
        for site in (site for site in sites if site not in proposal.edits):
            site.op = IDENTITY
            plan.removed[site] = None
            plan.edited.pop(site, None)
        plan.changed.update(proposal.changed)
        for node in (*proposal.edits, *proposal.crossed, *sites):
            plan.blame.update(dict.fromkeys(node.outputs, sites[0].name))
        plan.folds.append(
            Fold(sites, role, method, [node for node in proposal.edits if node not in sites])
        )

    def _merge_layers(self) -> bool:
        if self.can_merge is None:
            return False
        before = len(self.plan.merges)
        refused = {}
        self.merger.start_sweep()
        # Go from the last node to the first, so that a whole run is seen before its parts.
        for node in self.graph.nodes[::-1]:
            if (
                self.merger.may_end_merge(node)
                and node.outputs[0].producer is node
                and self._sites(node)[0] is node
            ):
                try:
                    if merge := self._merge_at_every_call(node):
                        if not self.can_merge(merge):
                            raise NotMerged("the code around them cannot be rewritten")
                        self._commit_merge(merge)
                except NotMerged as cause:
                    refused[node] = str(cause)
        # A run is reported once, at its last node.
        self.plan.unmerged = {
            node: cause
            for node, cause in refused.items()
            if refused.keys().isdisjoint(node.outputs[0].readers)
        }
        if len(self.plan.merges) == before:
            return False
        self.graph.refresh()
        return True

    def _merge_at_every_call(self, root: Node) -> Merge | None:
        roots = self._sites(root)

        def may_replace(node: Node) -> bool:
            return node.kind != MERGED and len(self._sites(node)) == len(roots)

        found = [merge for site in roots if (merge := self.merger.find(site, may_replace))]
        if not found:
            return None
        first, *first.repeats = found
        owners = [[node.owner for node in merge.replaced] for merge in found]
        replaced = [node for merge in found for node in merge.replaced]
        if (
            len(found) < len(roots)
            or any(other != owners[0] for other in owners)
            or len(set(replaced)) < len(replaced)
        ):
            raise NotMerged("their module is called in several places that differ")
        return first

    def _commit_merge(self, merge: Merge) -> None:
        plan = self.plan
        for node in merge.replaced:
            if isinstance(node.op, Affine) and node.op.role is not Role.PASSIVE:
                plan.folds.append(Fold(self._sites(node), node.op.role, "merge", merge.layers))
        for site in merge.sites:
            for node in site.replaced:
                plan.removed.pop(node, None)
                plan.edited.pop(node, None)
            *inner, last = site.replaced
            plan.changed.update(node.outputs[0] for node in inner)
            plan.changed.update(node.outputs[0] for node in site.added[:-1])
            plan.blame[last.outputs[0]] = site.layer.name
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
        for node in self.graph.nodes:
            sites = self._sites(node)
            if sites[0] is node and all(map(self._bias_is_cancelled, sites)):
                for site in sites:
                    assert isinstance(site.op, Layer)
                    site.op = replace(
                        site.op,
                        bias=None,
                        edit=site.op.edit._replace(in_shift=ZERO, out_shift=ZERO),
                    )
                    self.plan.edited[site] = None
                    self.plan.changed.add(site.outputs[0])
                    for reader in site.outputs[0].readers:
                        self.plan.blame.update(dict.fromkeys(_results(reader), node.name))
                self.plan.folds.append(
                    Fold(sites, Role.CONSTANT, "cancelled", sites[0].outputs[0].readers[:1])
                )

    def _bias_is_cancelled(self, node: Node) -> bool:
        op = node.op
        if (
            not isinstance(op, Layer)
            or not op.has_bias
            or op.out_axis == -1
            or op.bias_slot is not BiasSlot.FREE
        ):
            return False
        readers = [
            reader.op for reader in node.outputs[0].readers if not isinstance(reader.op, ShapeOnly)
        ]
        one_per_channel = op.bias is None or op.bias.size == op.bias.shape[0] == op.out_channels
        cancelled = all(
            isinstance(reader, Normalize) and op.out_axis not in reader.axes for reader in readers
        )
        return bool(readers) and cancelled and one_per_channel and not node.outputs[0].pinned
