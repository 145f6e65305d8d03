"""Replace runs of linear operators in the core's graph by cheaper layers that compute the same.

    x ─┬─ Conv 3×3 ────────────┬─ Add    becomes    x ── Conv 3×3
       └─ Conv 1×1 ── AvgPool ─┘

For each node that could end such a run, `terms.py` lists the ways to write its result as a sum of
kernels applied to earlier values, and `cuts.py` picks the cheapest way, a `Cut`. This module builds
the nodes for that cut, swaps them into the graph, and records the `Merge` in the plan. Where a
merge would pay and cannot be made, the plan gets the cause, which `NotMerged` carries.
"""

from collections.abc import Callable

import numpy as np

from bnfold.core import kernels
from bnfold.core.arrays import ZERO, Array, compact, is_vector
from bnfold.core.cuts import Cut, CutSearch, NewLayer, sign_of
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine, Pass, Role, Sum
from bnfold.core.plan import MERGED, Fold, Merge, MovedStep, NotMerged, Plan
from bnfold.core.terms import SIZE_IS_READ, Expander, Step, shape_follows, with_channels

MergeFilter = Callable[[Merge], bool]
"""Says whether the adapter can write a merge. To give the user the cause, it raises `NotMerged`."""

_LARGE_TREE = 256
"""The sums inside a tree of more terms are not searched again, which keeps the time linear."""


class Merger:
    """Makes the merges of one graph."""

    def __init__(self, graph: Graph, plan: Plan, can_merge: MergeFilter) -> None:
        self._graph = graph
        self._plan = plan
        self._can_merge = can_merge
        self._expander = Expander(graph.has_exact_sizes)
        self._searched: set[Node] = set()

    def sweep(self) -> bool:
        """Try a merge that ends at each node. Returns whether any was made."""
        plan = self._plan
        before = len(plan.merges)
        causes = dict(plan.unmerged)  # a later search does not see through the new layers
        self._searched.clear()
        # Go from the last node to the first, so that a whole run is seen before its parts.
        for node in self._graph.nodes[::-1]:
            if not _may_end_merge(node) or node in self._searched:
                continue
            merge = None
            try:
                merge = self._find_at_every_call(node)
                if merge and not self._can_merge(merge):
                    raise NotMerged("the code around them cannot be rewritten")
            except NotMerged as cause:
                if not (merge and merge.is_minor):
                    causes[node] = str(cause)
                continue
            if merge:
                self._commit(merge)
        # A run is reported once, at its last node.
        plan.unmerged = {
            node: cause
            for node, cause in causes.items()
            if node.outputs[0].producer is node
            and causes.keys().isdisjoint(node.outputs[0].readers)
        }
        self._graph.refresh()
        return len(plan.merges) > before

    def _find_at_every_call(self, root: Node) -> Merge | None:
        """The calls of a PyTorch module share its weights, so they must all merge alike."""
        found = list(filter(None, map(self._find, root.calls)))
        if not found:
            return None
        owners = {tuple(node.owner for node in merge.replaced) for merge in found}
        replaced = [node for merge in found for node in merge.replaced]
        overlap = len(set(replaced)) < len(replaced)
        if len(found) < len(root.calls) or len(owners) > 1 or overlap:
            raise NotMerged("their module is called in several places that differ")
        found[0].at_other_calls = found[1:]
        return found[0]

    def _find(self, root: Node) -> Merge | None:
        terms = self._expander.tree(root)
        last = terms[-1]
        # Most trees hold one layer as it stands, and need no search.
        is_lone = len(terms) == 2 and last.kernel and last.kernel.weight_count == last.weights
        if is_lone or not any(term.layer for term in terms):
            return None
        if len(terms) > _LARGE_TREE:
            nodes = (each.node for term in terms if not term.kernel for each in term.expansions)
            self._searched.update(node for node in nodes if isinstance(node.op, Sum))
        search = CutSearch(root, terms, self._expander.sizes)
        cut = search.best(allow_flaws=False)
        if cut:
            return _build(root, cut)
        missed = search.best(allow_flaws=True)
        if missed and missed.flaw and not missed.is_minor:
            raise NotMerged(missed.flaw)
        cause = search.why_branches_stay()
        if cause:
            raise NotMerged(cause)
        return None

    def _commit(self, merge: Merge) -> None:
        plan = self._plan
        plan.merges.append(merge)
        for node in merge.replaced:
            if isinstance(node.op, Affine) and node.op.role is not Role.PASSIVE:
                plan.folds.append(Fold(node.calls, node.op.role, "merge", merge.layers))
        for site in merge.at_each_call:
            for node in site.replaced:
                plan.removed.pop(node, None)
                plan.edited.pop(node, None)
            plan.changed.update(node.outputs[0] for node in site.replaced[:-1] + site.added[:-1])
            plan.recomputed[site.replaced[-1].outputs[0]] = site.layer.name
            self._graph.replace(site.replaced, site.added)
            for reader, value in site.shape_sources.items():
                reader.kind = MERGED  # so that no later merge moves it again
                reader.inputs = [value]
                value.readers.append(reader)
        for calls in zip(*(site.layers for site in merge.at_each_call), strict=True):
            for layer in calls:
                layer.calls = list(calls)


def _may_end_merge(node: Node) -> bool:
    resamples = isinstance(node.op, Pass) and node.op.resamples is not None
    if not resamples and not isinstance(node.op, Layer | Sum):
        return False
    is_in_graph = node.outputs[0].producer is node  # an earlier merge may have replaced it
    return is_in_graph and node is node.calls[0]


def _build(root: Node, cut: Cut) -> Merge:
    """Make the nodes of a cut. Raises `NotMerged` if its numbers do not allow it."""
    shift = compact(np.asarray(sum(expansion.shift() for expansion in cut.expansions)))
    biased = next((layer for layer in cut.layers if _can_add(layer, shift)), None)
    if biased is None and shift.any():
        raise NotMerged("a constant is added that no layer's bias can hold")
    chains = [_chain(layer, shift if layer is biased else ZERO) for layer in cut.layers]
    added = [node for chain in chains for node in chain]
    parts = [chain[-1].outputs[0] for chain in chains] + [term.source for term in cut.operands]
    if len(parts) > 1:
        weights = [1.0] * len(chains) + [float(sign_of(term)) for term in cut.operands]
        added.append(Node(root.name, MERGED, Sum(tuple(weights)), parts, [], root.source))
    added[-1].outputs = root.outputs[:1]
    dead = set(cut.dead)
    bypassed = [expansion.node for expansion in cut.expansions if expansion.node not in dead]
    return Merge(cut.dead, added, bypassed, _new_shape_sources(cut.dead, chains), cut.is_minor)


def _can_add(layer: NewLayer, shift: Array) -> bool:
    """Whether the layer's bias can hold the constants of the whole run."""
    is_kept = all(step.keeps_constants for step in layer.term.steps[layer.position :])
    return is_kept and is_vector(shift, layer.term.out_axis, layer.kernel.outputs)


def _chain(new: NewLayer, shift: Array) -> list[Node]:
    """One new layer and the resizes, pools and reshapes around it, in running order."""
    term = new.term
    old = term.layer
    assert old is not None and isinstance(old.op, Layer)
    layer = kernels.as_layer(new.kernel, shift, like=old.op)
    _check_range(layer, shift)
    nodes: list[Node] = []
    value = term.source
    shape = term.shape
    for step in term.steps[: new.position]:
        nodes.append(_moved_step(step, value, layer.in_channels))
        value = nodes[-1].outputs[0]
        shape = with_channels(value.shape, step.out_axis, layer.out_channels)
    output = Value(old.outputs[0].name, shape, value.precision)
    nodes.append(Node(old.name, MERGED, layer, [value], [output], old.source))
    for step in term.steps[new.position :]:
        nodes.append(_moved_step(step, nodes[-1].outputs[0], layer.out_channels))
    return nodes


def _moved_step(step: Step, source: Value, channels: int) -> Node:
    old = step.node.outputs[0]
    output = Value(old.name, with_channels(old.shape, step.out_axis, channels), old.precision)
    origin = MovedStep(step.node, step.out_axis, channels)
    return Node(step.node.name, MERGED, step.node.op, [source], [output], origin)


def _check_range(layer: Layer, shift: Array) -> None:
    """Refuse weights that overflow their type, or that are all too small to keep their digits."""
    precision = layer.precision
    with np.errstate(invalid="ignore"):
        largest = np.abs(layer.read_weight()).max()
    is_in_range = largest <= precision.largest and np.abs(shift).max() <= precision.largest
    if not is_in_range or 0 < largest < precision.smallest / precision.eps:
        raise NotMerged(f"the merged weights would not fit {precision.name}")


def _new_shape_sources(dead: list[Node], chains: list[list[Node]]) -> dict[Node, Value]:
    """For each node that reads the shape of a value that goes, a value to take the sizes from."""
    # Beside each moved step, a new value has the same pixels as the old one there.
    same_pixels: dict[Value, Value] = {}
    for chain in chains:
        for position, node in enumerate(chain):
            if isinstance(node.source, MovedStep):
                same_pixels[node.source.original.outputs[0]] = node.outputs[0]
                if position == 1 and isinstance(chain[0].op, Layer):
                    same_pixels[node.source.original.inputs[0]] = node.inputs[0]
    gone = set(dead)
    start: dict[Value, Value] = {}  # the value that stays, from which each that goes was computed
    found = {}
    for node in dead[:-1]:
        result = node.outputs[0]
        start[result] = start.get(node.inputs[0], node.inputs[0])
        options = start[result], same_pixels.get(result, start[result])
        for reader in result.readers:
            if reader in gone:
                continue
            fitting = [value for value in options if shape_follows(result, value)]
            if not fitting:
                raise NotMerged(SIZE_IS_READ)
            found[reader] = fitting[0]
    return found
