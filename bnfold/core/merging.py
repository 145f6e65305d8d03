"""Replace runs of linear operators in the core's graph by cheaper layers that compute the same.

    x ─┬─ Conv 3×3 ────────────┬─ Add    becomes    x ── Conv 3×3
       └─ Conv 1×1 ── AvgPool ─┘

The graph's `Value`s are activations, and each `Node` has an `op`: a `Layer` (Conv or Linear), an
`Affine` (such as a BatchNorm), a `Sum`, or a `Pass` (such as a pool). For each *root*, a node that
could end such a run, `terms.py` writes the result as sums of *terms* in every way that it can. A
term is a kernel applied to an earlier value, followed by any *steps*: the resizes, pools,
transposes and reshapes that the kernel was moved past. `cuts.py` picks the cheapest sum, a `Cut`.

This module builds the nodes for that cut, swaps them into the graph, and records the `Merge` in the
`Plan`: the list of changes that the ONNX or PyTorch code then makes to the real model. If a merge
would save time but cannot be made, the plan gets the cause, from `NotMerged`, for the report.
A PyTorch module that ran several times has a node for each run, and `node.calls` lists them all.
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
"""Says whether the real model can express a merge. It may raise `NotMerged` to give the cause."""

_LARGE_TREE = 256
"""The sums inside a tree of more terms are not searched again, which keeps the time linear."""


class Merger:
    """Makes the merges of one graph."""

    def __init__(self, graph: Graph, plan: Plan, can_merge: MergeFilter) -> None:
        self._graph = graph
        self._plan = plan
        self._can_merge = can_merge
        self._expander = Expander(graph.has_exact_sizes)
        self._searched: set[Node] = set()  # the sums inside large trees

    def sweep(self) -> bool:
        """Try a merge that ends at each node. Returns whether any was made."""
        plan = self._plan
        before = len(plan.merges)
        # Keep the causes from earlier sweeps. A search stops at merged layers, so it may miss them.
        causes = dict(plan.unmerged)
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
                # A trivial merge, such as of a Pad into a Conv, is not worth a note if it fails.
                if merge is None or not merge.is_trivial:
                    causes[node] = str(cause)
                continue
            if merge:
                self._commit(merge)
        # A run is reported once, at its last node.
        plan.unmerged = {
            node: cause
            for node, cause in causes.items()
            if _is_in_graph(node) and causes.keys().isdisjoint(node.outputs[0].readers)
        }
        self._graph.refresh()
        return len(plan.merges) > before

    def _find_at_every_call(self, root: Node) -> Merge | None:
        """The calls of a PyTorch module share its weights, so they must all merge alike."""
        found = list(filter(None, map(self._find, root.calls)))
        if not found:
            return None
        # A node's owner is its module. Each call's merge must replace the same modules.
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
        # Most trees hold only the result and one layer. That can get cheaper only if the kernel has
        # fewer weights than the model stores, as a dilated Conv written out with zeros does.
        is_one_layer = (
            len(terms) == 2 and last.kernel and last.kernel.weight_count == last.stored_weights
        )
        if is_one_layer or not any(term.can_become_layer for term in terms):
            return None
        if len(terms) > _LARGE_TREE:  # a term's `expansions` name the node that produces its input
            nodes = (each.node for term in terms if not term.kernel for each in term.expansions)
            self._searched.update(node for node in nodes if isinstance(node.op, Sum))
        search = CutSearch(root, terms, self._expander.sizes)
        cut = search.best(allow_invalid=False)
        if cut:
            return _build(root, cut)
        # No exact merge pays. Look for one that would pay and is wrong, to tell the user why.
        missed = search.best(allow_invalid=True)
        if missed and missed.why_invalid and not missed.is_trivial:
            raise NotMerged(missed.why_invalid)
        cause = search.why_branches_stay()  # such as two Convs of one input with different strides
        if cause:
            raise NotMerged(cause)
        return None

    def _commit(self, merge: Merge) -> None:
        """Record the merge in the plan, and make it in the graph."""
        plan = self._plan
        plan.merges.append(merge)
        # An affine in the run, such as a BatchNorm, is reported as folded. A PASSIVE one is not,
        # since that role marks arithmetic that bnfold does not set out to remove.
        for node in merge.replaced:
            if isinstance(node.op, Affine) and node.op.role is not Role.PASSIVE:
                plan.folds.append(Fold(node.calls, node.op.role, method="merge", into=merge.layers))
        for site in merge.at_each_call:
            # Earlier folds may have marked these nodes for removal or for new weights. The new
            # layers already hold those changes, so they must not be made to the model as well.
            for node in site.replaced:
                plan.removed.pop(node, None)
                plan.edited.pop(node, None)
            # Verification must not compare the `changed` values with the original model's. The
            # `recomputed` result should still be the same, which makes it a place to verify.
            plan.changed.update(node.outputs[0] for node in site.replaced[:-1] + site.added[:-1])
            plan.recomputed[site.replaced[-1].outputs[0]] = site.layer.name
            self._graph.replace(site.replaced, site.added)
            for reader, value in site.shape_sources.items():
                reader.kind = MERGED  # so that no later merge moves it again
                reader.inputs = [value]
                value.readers.append(reader)
        # The new layers in the same place at each call are one module, and share later edits.
        for calls in zip(*(site.layers for site in merge.at_each_call), strict=True):
            for layer in calls:
                layer.calls = list(calls)


def _may_end_merge(node: Node) -> bool:
    """Whether it is a layer, sum, resize or average pool, and the first call of its module."""
    resamples = isinstance(node.op, Pass) and node.op.resamples is not None
    if not resamples and not isinstance(node.op, Layer | Sum):
        return False
    return _is_in_graph(node) and node is node.calls[0]


def _is_in_graph(node: Node) -> bool:
    """False once a merge has replaced the node."""
    return node.outputs[0].producer is node


def _build(root: Node, cut: Cut) -> Merge:
    """Make the nodes of a cut. Raises `NotMerged` if its numbers do not allow it."""
    # The biases and shifts of the old nodes add up to one constant, which one new bias must hold.
    shift = compact(np.asarray(sum(expansion.shift() for expansion in cut.expansions)))
    biased = next((layer for layer in cut.layers if _can_add(layer, shift)), None)
    if biased is None and shift.any():
        raise NotMerged("a constant is added that no layer's bias can hold")
    chains = [_chain(layer, shift if layer is biased else ZERO) for layer in cut.layers]
    added = [node for chain in chains for node in chain]
    # The cut's `operands` need no layer. They are added or subtracted as they are, like a residual.
    parts = [chain[-1].outputs[0] for chain in chains] + [term.input for term in cut.operands]
    if len(parts) > 1:
        signs = [1.0] * len(chains) + [float(sign_of(term)) for term in cut.operands]
        total = Sum(weights=tuple(signs))
        added.append(Node(root.name, MERGED, total, inputs=parts, outputs=[], source=root.source))
    added[-1].outputs = root.outputs[:1]  # so the root's readers read the last new node
    replaced = set(cut.replaced)
    return Merge(
        replaced=cut.replaced,
        added=added,
        kept_for_other_readers=[each.node for each in cut.expansions if each.node not in replaced],
        shape_sources=_new_shape_sources(cut.replaced, chains),
        is_trivial=cut.is_trivial,
    )


def _can_add(layer: NewLayer, shift: Array) -> bool:
    """Whether the shift can be the layer's bias: it must be one number for each channel.

    The steps after the layer must also leave it as it is, which a pool over zero padding does not.
    """
    survives = all(step.keeps_constants for step in layer.term.steps[layer.steps_before :])
    return survives and is_vector(shift, layer.term.out_axis, layer.kernel.out_channels)


def _chain(new: NewLayer, shift: Array) -> list[Node]:
    """One new layer and the resizes, pools and reshapes around it, in running order."""
    term = new.term
    old = term.template  # the old layer whose name, operator and number type the new one takes
    assert old is not None and isinstance(old.op, Layer)
    layer = kernels.as_layer(new.kernel, shift, like=old.op)
    _check_range(layer, shift)
    nodes: list[Node] = []
    value = term.input
    shape = term.output_shape
    for step in term.steps[: new.steps_before]:  # a 1×1 layer may be cheaper after a pool
        nodes.append(_moved_step(step, value, layer.in_channels))
        value = nodes[-1].outputs[0]
        shape = with_channels(value.shape, step.out_axis, layer.out_channels)
    output = Value(old.outputs[0].name, shape, value.precision)
    nodes.append(Node(old.name, MERGED, layer, inputs=[value], outputs=[output], source=old.source))
    for step in term.steps[new.steps_before :]:
        nodes.append(_moved_step(step, nodes[-1].outputs[0], layer.out_channels))
    return nodes


def _moved_step(step: Step, value: Value, channels: int) -> Node:
    """A copy of the step's node that reads `value`, which has this many channels."""
    old = step.node
    result = old.outputs[0]
    shape = with_channels(result.shape, step.out_axis, channels)
    output = Value(result.name, shape, result.precision)
    moved = MovedStep(original=old, axis=step.out_axis, channels=channels)
    return Node(old.name, MERGED, old.op, inputs=[value], outputs=[output], source=moved)


def _check_range(layer: Layer, shift: Array) -> None:
    """Refuse weights that overflow their type, or that are all too small to keep their digits."""
    precision = layer.precision
    with np.errstate(invalid="ignore"):
        largest = np.abs(layer.read_weight()).max()
    is_in_range = largest <= precision.largest and np.abs(shift).max() <= precision.largest
    if not is_in_range or 0 < largest < precision.smallest_normal:
        raise NotMerged(f"the merged weights would not fit {precision.name}")


def _new_shape_sources(replaced: list[Node], chains: list[list[Node]]) -> dict[Node, Value]:
    """For each node that reads the shape of a value that goes, a value to take the sizes from.

    That is the input from which the old value was computed, or a new value beside a moved step.
    """
    # The input and the output of a moved step differ from the old ones only in their channels.
    same_pixels: dict[Value, Value] = {}
    for chain in chains:
        for position, node in enumerate(chain):
            if isinstance(node.source, MovedStep):
                old_step = node.source.original
                same_pixels[old_step.outputs[0]] = node.outputs[0]
                # In Conv → Resize, the new Conv's result stands in for the old Resize's input. Any
                # later step reads the pixels of an earlier step's output, which is listed already.
                if position == 1 and isinstance(chain[0].op, Layer):
                    same_pixels[old_step.inputs[0]] = node.inputs[0]
    gone = set(replaced)
    start: dict[Value, Value] = {}  # for each value that goes, the input that it was computed from
    found = {}
    for node in replaced[:-1]:
        result = node.outputs[0]
        start[result] = start.get(node.inputs[0], node.inputs[0])
        candidates = start[result], same_pixels.get(result, start[result])
        for reader in result.readers:
            if reader in gone:  # a reader that stays reads only the shape
                continue
            fitting = [value for value in candidates if shape_follows(result, value)]
            if not fitting:
                raise NotMerged(SIZE_IS_READ)
            found[reader] = fitting[0]
    return found
