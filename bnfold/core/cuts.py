"""Choose the cheapest way to compute a value, among those that its tree of terms holds.

This is the second stage of a merge, which replaces linear operators by cheaper ones. In the tree
from `terms.py`, a `Term` is a kernel (or only a scale) applied to an `input` value, followed by any
`steps`, such as resizes. An `Expansion` writes a term as a sum of terms one `node` further back:

    y ── A(x) + B(u) ─┬─ A(x)                  A *cut* keeps some terms and expands the others:
                      └─ B(u) ── (B ∘ C)(x)    y = A(x) + B(u), or y = A(x) + (B ∘ C)(x)

Each term of a cut becomes a new layer, or is added as it is. Terms that read the same value may
share one layer, as (A + B ∘ C)(x). A cut is taken only if its estimated `Cost` is enough below that
of the nodes that it replaces. Where `why_invalid` is set, the merge would be wrong, as at padded
borders. Such cuts are sought only to tell the user why nothing merged. `merging.py` builds the best
valid cut. A term `can_become_layer` only if an old Conv or Linear went into it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from bnfold.core import cost, kernels
from bnfold.core.arrays import compact
from bnfold.core.cost import Cost
from bnfold.core.graph import Node, Value
from bnfold.core.kernels import Kernel, Sizes
from bnfold.core.layer import Layer
from bnfold.core.terms import Expansion, Term, may_replace, reads_only_shape

_FEW = 8
"""How many readers of one value, or layers over it, are looked at one by one."""

Group = dict[Term, Kernel]
"""Terms that can share a layer, each with its kernel."""


class NewLayer(NamedTuple):
    """One layer for some terms, with the steps (resizes and the like) around it."""

    term: Term
    """The largest of those terms. The new layer takes its steps and the name of its old layer."""
    kernel: Kernel
    steps_before: int
    """How many of the term's steps run before the layer."""
    cost: Cost
    why_invalid: str | None


class Cut(NamedTuple):
    """One way to compute the value: the sum of `layers` and `operands`."""

    expansions: list[Expansion]
    layers: list[NewLayer]
    operands: list[Term]
    """The terms that are added or subtracted as they are."""
    replaced: list[Node]
    """The nodes that nothing would need any more, in running order."""
    old_cost: Cost
    new_cost: Cost
    why_invalid: str | None
    is_trivial: bool
    """Whether it only takes a Pad or the like into one layer. Its failure is not reported."""

    @property
    def gain(self) -> float:
        return self.old_cost.time - self.new_cost.time


class CutSearch:
    """Searches the tree of one node, the root.

    `terms` starts with the root's result, and lists parents before their children.
    `sizes(value, n)` gives the last n sizes of a value, with None for each that may vary.
    """

    def __init__(self, root: Node, terms: list[Term], sizes: Callable[[Value, int], Sizes]) -> None:
        self._root = root
        self._terms = terms
        self._sizes = sizes
        self._addition_time = cost.of_sum(terms[0].input_size, operands=2).time
        # For each term with a kernel, the layer that it would be if it shared with no other.
        self._alone = {term: self._new_layer({term: term.kernel}) for term in terms if term.kernel}
        self._groups = self._addable_terms()

    def best(self, allow_invalid: bool) -> Cut | None:
        """The cut that gains most, if any pays.

        A shared layer's cost depends on which terms are chosen, and that on the cost. So three
        guesses are tried: no sharing, sharing within layers that exist anyway, and all sharing.
        """
        guesses: list[list[Group]] = [[]]
        if self._groups:
            guesses.append([part for group in self._groups for part in _within_layers(group)])
            guesses.append(self._groups)
        found = None
        for groups in guesses:
            cut = self._evaluate(groups, *self._cheapest(groups, allow_invalid))
            if cut is None or (cut.why_invalid and not allow_invalid):
                continue
            is_better = found is None or cost.is_less(found.gain, cut.gain)
            if is_better and cost.pays(cut.old_cost, cut.new_cost):
                found = cut
        return found

    def why_branches_stay(self) -> str | None:
        """Why a layer and another branch with the same input did not merge, if there are such."""
        branches: dict[Value, list[Term]] = defaultdict(list)
        for term in self._terms:
            is_one_layer = term.can_become_layer and term.depth == 1  # it holds one operator
            if is_one_layer or term.kernel is None:
                branches[term.input].append(term)
        for terms in branches.values():
            if len(terms) < 2 or not any(term.can_become_layer for term in terms):
                continue
            if any(len(group.keys() & terms) > 1 for group in self._groups):
                return "one layer would multiply more than they do"
            return "they differ in stride, padding, channels or type"
        return None

    def _addable_terms(self) -> list[Group]:
        """Group the terms that agree in their input, channels, strides and output size."""
        terms = [term for term in self._terms if not term.steps]
        # A term that is only a scale becomes a kernel with the spatial axes of a layer beside it.
        ranks = {
            term.input: term.kernel.rank for term in terms if term.kernel and term.can_become_layer
        }
        groups: dict[Hashable, Group] = defaultdict(dict)
        for term in terms:
            kernel = term.as_kernel(ranks[term.input]) if term.input in ranks else None
            if kernel:
                strides = tuple(axis.stride for axis in kernel.axes)
                layout = kernel.out_channels, kernel.in_channels, strides, kernel.transposed
                groups[term.input, layout, self._output_sizes(term, kernel)][term] = kernel
        return [group for group in groups.values() if len(group) > 1]

    def _output_sizes(self, term: Term, kernel: Kernel) -> Hashable:
        """Something that is equal only for terms whose results have the same size on every run."""
        sizes = self._sizes(term.input, kernel.rank)
        # Strided parts of one Concat may pad differently. Yet they agree, or the model would fail.
        if term.concat and None in sizes and kernel.total_stride > 1:
            return term.concat
        # Where a size is dynamic, compare `overhang`, the end padding less the kernel's reach. With
        # the stride, which the caller compares, it decides the output size.
        return tuple(
            axis.overhang if size is None else kernel.output_size(axis, size)
            for axis, size in zip(kernel.axes, sizes, strict=True)
        )

    def _new_layer(self, group: Group) -> NewLayer | None:
        """One layer for these terms, or None if no layer can do it."""
        with_layers = [term for term in group if term.can_become_layer]
        if not with_layers:
            return None
        term = max(with_layers, key=lambda term: group[term].weight_count)
        sizes = self._sizes(term.input, group[term].rank)
        kernel = kernels.for_one_layer(list(group.values()), sizes)
        if kernel is None:
            return None
        why_invalid = None
        # Some pools run on an input that is smaller than their window, where a layer would fail.
        if any(term.accepts_small_input for term in group):
            dynamic = (axis for axis, size in zip(kernel.axes, sizes, strict=True) if size is None)
            if any(kernel.output_size(axis, 1) < 1 for axis in dynamic):
                why_invalid = "their pool runs on inputs that would be too small for one layer"
        steps_before, least_cost = min(_places(term, kernel), key=lambda place: place[1].time)
        return NewLayer(term, kernel, steps_before, least_cost, why_invalid)

    def _cheapest(
        self, groups: list[Group], allow_invalid: bool
    ) -> tuple[list[Expansion], list[Term]]:
        """The cheapest expansions and the terms that they leave, if shared layers were free."""
        shared = {term for group in groups for term in group}
        price: dict[Term, float] = {}  # the least time for a term, less that of the nodes it skips
        choice: dict[Term, Expansion] = {}  # how to get that price, unless by keeping the term
        for term in reversed(self._terms):  # children first
            price[term] = 0 if term in shared else self._price_alone(term, allow_invalid)
            for expansion in term.expansions:
                if expansion.why_invalid and not allow_invalid:
                    continue
                # A node with several readers goes only if they all look past it, so each of them
                # gets a share of the saving.
                saved = expansion.cost.time / self._count_readers(expansion.node)
                expanded = sum(price[child] for child in expansion.terms)
                if cost.is_less(expanded, price[term] + saved):
                    price[term] = expanded - saved
                    choice[term] = expansion
        expansions = []
        leaves = []
        waiting = [self._terms[0]]
        while waiting:
            term = waiting.pop()
            if term in choice:
                expansions.append(choice[term])
                waiting += reversed(choice[term].terms)
            else:
                leaves.append(term)
        return expansions, leaves

    def _count_readers(self, node: Node) -> int:
        """How many nodes need the numbers in its result, and not only the shape."""
        readers = node.outputs[0].readers
        if node is self._root:
            return 1
        if len(readers) > _FEW:
            return len(readers)
        return sum(not reads_only_shape(reader, self._root) for reader in readers)

    def _price_alone(self, term: Term, allow_invalid: bool) -> float:
        """The time to compute a term by itself and add it to the others."""
        if term is self._terms[0]:  # the result itself must be expanded, or nothing would merge
            return math.inf
        if term.kernel is None:
            return self._addition_time if allow_invalid or sign_of(term) else math.inf
        layer = self._alone[term]
        if layer is None or (layer.why_invalid and not allow_invalid):
            return math.inf
        # A cut is refused if it has over `MAX_WEIGHTS` times the weights of the old layers, which
        # `stored_weights` counts. Rule such a layer out here, so that another cut can win.
        if layer.cost.weights > cost.MAX_WEIGHTS * term.stored_weights:
            return math.inf
        return self._addition_time + layer.cost.time

    def _evaluate(
        self, groups: list[Group], expansions: list[Expansion], leaves: list[Term]
    ) -> Cut | None:
        """What a cut really costs and saves. None if it cannot be built."""
        remaining = dict.fromkeys(leaves)
        layers = []
        for group in groups:
            chosen = {term: kernel for term, kernel in group.items() if term in remaining}
            layer = self._new_layer(chosen) if len(chosen) > 1 else None
            if layer:
                layers.append(layer)
                for term in chosen:
                    del remaining[term]
        alone = [self._alone[term] for term in remaining if term.kernel]
        layers += filter(None, alone)
        if not layers or None in alone:
            return None
        layers.sort(key=lambda layer: -layer.kernel.weight_count)
        operands = [term for term in remaining if term.kernel is None]
        added = {term.input for term in operands if sign_of(term) > 0}
        if any(term.input in added for term in operands if sign_of(term) < 0):
            return None  # (a + b) - b loses digits that a + (b - b) keeps

        replaced, old_cost = self._savings(expansions, {term.input for term in leaves})
        additions = cost.of_sum(self._terms[0].input_size, len(layers) + len(operands))
        new_cost = cost.total([additions, *(layer.cost for layer in layers)])
        objections = [each.why_invalid for each in expansions] + [
            layer.why_invalid for layer in layers
        ]
        if not all(map(sign_of, operands)):
            objections.append("they are scaled together with other operands")
        why_invalid = next(filter(None, objections), None)
        is_trivial = len(leaves) == 1 and new_cost.multiplications >= old_cost.multiplications
        return Cut(
            expansions, layers, operands, replaced, old_cost, new_cost, why_invalid, is_trivial
        )

    def _savings(self, expansions: list[Expansion], needed: set[Value]) -> tuple[list[Node], Cost]:
        """The nodes that nothing would need any more, in running order, and what they cost."""
        costs = {expansion.node: expansion.cost for expansion in expansions}
        inner = sorted(list(costs)[1:], key=lambda node: -node.order)  # all but the root
        replaced = self._unread(inner, {self._root}, needed)
        saved = cost.total(costs[node] for node in costs if node in replaced)
        # Several layers like the root may read one node, such as a resize. They are merged in turn,
        # and only the last merge frees that node. Credit each with a share, or none would pay.
        equals = _equal_layers(self._root)
        if len(equals) > 1:
            later = self._unread(inner, equals, needed) - replaced
            share = sum(costs[node].time for node in inner if node in later) / len(equals)
            saved = saved._replace(time=saved.time + share)
        return sorted(replaced, key=lambda node: node.order), saved

    def _unread(self, nodes: list[Node], gone: set[Node], needed: set[Value]) -> set[Node]:
        """`gone`, and those of the nodes that only they read. Readers must come first."""
        gone = set(gone)
        for node in nodes:
            result = node.outputs[0]
            readers = (each for each in result.readers if not reads_only_shape(each, self._root))
            if result not in needed and gone.issuperset(readers):
                gone.add(node)
        return gone


def sign_of(term: Term) -> int:
    """1 or -1 if a term without a kernel can be added or subtracted as it is, and otherwise 0."""
    scale = compact(term.scale)
    return int(scale.item()) if scale.size == 1 and abs(scale.item()) == 1 else 0


def _equal_layers(root: Node) -> set[Node]:
    """The layers with the root's weight shape, strides and pads that read its input."""
    layer = root.op
    return {
        reader
        for reader in root.inputs[0].readers[:_FEW]
        if isinstance(layer, Layer)
        and isinstance(reader.op, Layer)
        and (reader.op.weight_shape, reader.op.window) == (layer.weight_shape, layer.window)
        and may_replace(reader, root)
    }


def _within_layers(group: Group) -> Iterator[Group]:
    """Split a group into parts that each fit a kernel no larger than the layers it stands for."""
    for _ in range(_FEW):
        # A host is a kernel with no more weights than the old layers in it. Others must fit inside.
        hosts = [
            kernel for term, kernel in group.items() if kernel.weight_count <= term.stored_weights
        ]
        if not hosts:
            return
        host = max(hosts, key=lambda kernel: kernel.weight_count)
        fitting = {
            term: kernel
            for term, kernel in group.items()
            if kernels.side_by_side([host, kernel]).weight_count == host.weight_count
        }
        if len(fitting) > 1:
            yield fitting
        group = {term: kernel for term, kernel in group.items() if term not in fitting}


def _places(term: Term, kernel: Kernel) -> Iterator[tuple[int, Cost]]:
    """Each possible number of steps before the layer, with the cost of the layer and all steps.

    Any layer can run first. A 1×1 may also run after resizes and pools.
    """
    before: list[Cost] = []
    after = [step.cost(kernel.out_channels) for step in term.steps]
    layer = cost.of_layer(kernel, term.input_size / kernel.in_channels, term.output_pixels)
    yield 0, cost.total([layer, *after])
    for position, step in enumerate(term.steps, 1):
        if not kernel.is_pointwise or not step.is_known_resampling:
            return
        before.append(step.cost(kernel.in_channels))
        layer = cost.of_layer(kernel, step.out_pixels, step.out_pixels)
        yield position, cost.total([layer, *before, *after[position:]])
