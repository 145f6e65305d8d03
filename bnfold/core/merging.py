"""Replace a run of linear operators by the cheapest layers that compute the same.

    x ─┬─ Conv 3×3 ────────────┬─ Add    becomes    x ── Conv 3×3
       └─ Conv 1×1 ── AvgPool ─┘

`terms.py` lists the ways to write a value as a sum of terms. Terms that read the same source can
share one layer. This module picks the cheapest way, asks `cost.py` whether it pays, and builds the
new nodes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bnfold.core import cost, kernels
from bnfold.core.arrays import ZERO, Array, along, compact, is_vector, to_vector
from bnfold.core.cost import Cost
from bnfold.core.graph import Node, Value
from bnfold.core.kernels import Kernel
from bnfold.core.layer import Layer
from bnfold.core.ops import Pass, Sum
from bnfold.core.plan import MERGED, Merge, MovedStep, NotMerged
from bnfold.core.terms import (
    SIZE_IS_READ,
    Expander,
    Expansion,
    Step,
    Term,
    reads_only_shape,
    scale_as_kernel,
    shape_follows,
    with_channels,
)

_FEW = 8
"""How many readers of one value, or layers over it, are looked at one by one."""
_LARGE_TREE = 256
"""The sums inside a tree of more terms are not searched again, which keeps the time linear."""


class _Member(NamedTuple):
    """A term that can share a layer with others, and its kernel."""

    term: Term
    kernel: Kernel


Partition = list[list[_Member]]
"""Sets of terms that share a layer if they are chosen."""


@dataclass(slots=True)
class _NewLayer:
    """One layer for some terms, with the steps around it."""

    term: Term
    """The term whose layer the new one is spelled like."""
    kernel: Kernel
    position: int
    """How many of the term's steps run before the layer."""
    cost: Cost
    flaw: str | None


@dataclass(slots=True)
class _Rewrite:
    """One cut through the tree of terms."""

    expansions: list[Expansion]
    layers: list[_NewLayer]
    operands: list[Term]
    """The terms that are added as they are."""
    dead: list[Node]
    """The nodes that nothing would need any more, in running order."""
    old: Cost
    new: Cost
    flaw: str | None
    terms: int
    """How many terms the cut has, before any share a layer."""

    @property
    def gain(self) -> float:
        return self.old.time - self.new.time

    @property
    def is_minor(self) -> bool:
        return self.terms == 1 and self.new.multiplications >= self.old.multiplications


class Merger:
    """Finds merges in one graph."""

    def __init__(self, has_exact_sizes: bool) -> None:
        self._expander = Expander(has_exact_sizes)
        self._searched: set[Node] = set()

    @property
    def lacked_sizes(self) -> bool:
        return self._expander.lacked_sizes

    def start_sweep(self) -> None:
        """Call this before each pass over the graph, which must go from its last node back."""
        self._searched.clear()

    def may_end_merge(self, node: Node) -> bool:
        resamples = isinstance(node.op, Pass) and node.op.resamples is not None
        return (resamples or isinstance(node.op, Layer | Sum)) and node not in self._searched

    def find(self, root: Node, may_replace: Callable[[Node], bool]) -> Merge | None:
        """The best merge that ends at `root`, or None if none pays.

        Raises `NotMerged` if one would pay and cannot be made, or if parallel branches stay.
        """
        terms = self._expander.tree(root, may_replace)
        if not any(term.layer for term in terms) or _is_lone_layer(terms):
            return None
        if len(terms) > _LARGE_TREE:
            plain = (term for term in terms if term.kernel is None)
            nodes = (expansion.node for term in plain for expansion in term.expansions)
            self._searched.update(node for node in nodes if isinstance(node.op, Sum))
        search = _Search(terms, self._expander, may_replace)
        rewrite = search.best(allow_flaws=False)
        if rewrite:
            return _build(root, rewrite)
        missed = search.best(allow_flaws=True)
        if missed and missed.flaw and not missed.is_minor:
            raise NotMerged(missed.flaw)
        cause = search.why_branches_stay()
        if cause:
            raise NotMerged(cause)
        return None


class _Search:
    """Chooses a cut through one tree of terms."""

    def __init__(
        self, terms: list[Term], expander: Expander, may_replace: Callable[[Node], bool]
    ) -> None:
        self._terms = terms
        self._sizes = expander.sizes
        self._may_replace = may_replace
        self._addition = cost.of_sum(terms[0].size, 2)
        self._alone = {
            term: self._new_layer([_Member(term, term.kernel)]) for term in terms if term.kernel
        }
        self._addable = self._addable_terms()

    def best(self, allow_flaws: bool) -> _Rewrite | None:
        """The rewrite that gains most, if any pays.

        A shared layer's cost depends on which terms are chosen, and that on the cost. So three
        guesses are tried: no sharing, sharing within layers that exist anyway, and all sharing.
        """
        guesses: list[Partition] = [[]]
        if self._addable:
            guesses.append([part for members in self._addable for part in _around_hosts(members)])
            guesses.append(self._addable)
        found = None
        for partition in guesses:
            rewrite = self._evaluate(partition, *self._cut(partition, allow_flaws))
            if rewrite is None or not cost.pays(rewrite.old, rewrite.new):
                continue
            if rewrite.flaw and not allow_flaws:
                continue
            if found is None or cost.is_less(found.gain, rewrite.gain):
                found = rewrite
        return found

    def why_branches_stay(self) -> str | None:
        """The cause, if a sum has a layer and another branch over the same source."""
        branches: dict[Value, list[Term]] = defaultdict(list)
        for term in self._terms:
            is_one_layer = term.layer is not None and term.depth == 1
            if is_one_layer or term.kernel is None:
                branches[term.source].append(term)
        for terms in branches.values():
            if len(terms) < 2 or not any(term.layer for term in terms):
                continue
            own = set(terms)
            if any(sum(each.term in own for each in members) > 1 for members in self._addable):
                return "one layer would multiply more than they do"
            return "they differ in stride, padding, channels or type"
        return None

    def _addable_terms(self) -> Partition:
        """The sets of terms whose kernels can be added."""
        ranks = {
            term.source: term.kernel.rank
            for term in self._terms
            if term.kernel and term.layer and not term.steps
        }
        sets: dict[Hashable, list[_Member]] = defaultdict(list)
        for term in self._terms:
            if term.steps or term.source not in ranks:
                continue
            kernel = term.kernel or scale_as_kernel(term, ranks[term.source])
            if kernel:
                form = kernel.outputs, kernel.inputs, kernel.window.strides, kernel.transposed
                key = term.source, form, self._output_sizes(term, kernel)
                sets[key].append(_Member(term, kernel))
        return [members for members in sets.values() if len(members) > 1]

    def _output_sizes(self, term: Term, kernel: Kernel) -> Hashable:
        """Something that is equal only for terms whose results have the same size on every run."""
        sizes = self._sizes(term.source, kernel.rank)
        if term.concat and None in sizes and math.prod(kernel.window.strides) > 1:
            return term.concat
        return tuple(
            kernel.overhang(axis) if size is None else kernel.output_size(axis, size)
            for axis, size in enumerate(sizes)
        )

    def _new_layer(self, members: Sequence[_Member]) -> _NewLayer | None:
        """One layer for these terms, or None if no layer can do it."""
        with_layers = [member for member in members if member.term.layer]
        if not with_layers:
            return None
        term = max(with_layers, key=lambda member: member.kernel.weight_count).term
        alike = [member.kernel for member in members]
        total = kernels.side_by_side(alike)
        sizes = self._sizes(term.source, total.rank)
        kernel = kernels.as_layer_pads(total, sizes, alike)
        if kernel is None:
            return None
        flaw = None
        if any(member.term.needs_room for member in members) and any(
            size is None and kernel.output_size(axis, 1) < 1 for axis, size in enumerate(sizes)
        ):
            flaw = "their pool runs on inputs that would be too small for one layer"
        options = [
            _NewLayer(term, kernel, position, _cost_at(term, kernel, position), flaw)
            for position in _positions(term, kernel)
        ]
        return min(options, key=lambda option: option.cost.time)

    def _cut(self, partition: Partition, allow_flaws: bool) -> tuple[list[Expansion], list[Term]]:
        """The cheapest expansions and the terms that they leave, if shared layers were free."""
        shared = {member.term for members in partition for member in members}
        price: dict[Term, float] = {}
        choice: dict[Term, Expansion] = {}
        for term in reversed(self._terms):
            price[term] = 0 if term in shared else self._price_alone(term, allow_flaws)
            for expansion in term.expansions:
                if expansion.flaw and not allow_flaws:
                    continue
                # A step with several readers goes only if they all look past it, so each of them
                # gets a share of the saving.
                readers = 1 if term is self._terms[0] else self._count_readers(term.source)
                saved = expansion.cost.time / readers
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

    def _count_readers(self, value: Value) -> int:
        if len(value.readers) > _FEW:
            return len(value.readers)
        return sum(not reads_only_shape(reader, self._may_replace) for reader in value.readers)

    def _price_alone(self, term: Term, allow_flaws: bool) -> float:
        """The time to compute a term by itself and add it to the others."""
        if term is self._terms[0]:
            return math.inf
        if term.kernel is None:
            return self._addition.time if allow_flaws or _sign(term) else math.inf
        layer = self._alone[term]
        if layer is None or (layer.flaw and not allow_flaws):
            return math.inf
        if layer.cost.weights > cost.MAX_WEIGHTS * term.weights:  # let a lesser merge win instead
            return math.inf
        return self._addition.time + layer.cost.time

    def _evaluate(
        self, partition: Partition, expansions: list[Expansion], leaves: list[Term]
    ) -> _Rewrite | None:
        """What a cut really costs and saves. None if it cannot be built."""
        remaining = dict.fromkeys(leaves)
        layers = []
        for members in partition:
            chosen = [member for member in members if member.term in remaining]
            layer = self._new_layer(chosen) if len(chosen) > 1 else None
            if layer:
                layers.append(layer)
                for member in chosen:
                    del remaining[member.term]
        for term in remaining:
            if term.kernel is not None:
                layer = self._alone[term]
                if layer is None:
                    return None
                layers.append(layer)
        if not layers:
            return None
        layers.sort(key=lambda layer: -layer.kernel.weight_count)
        operands = [term for term in remaining if term.kernel is None]
        added = {term.source for term in operands if _sign(term) > 0}
        if any(term.source in added for term in operands if _sign(term) < 0):
            return None  # (a + b) - b loses digits that a + (b - b) keeps
        dead, old = self._savings(expansions, {term.source for term in leaves})
        additions = cost.of_sum(self._terms[0].size, len(layers) + len(operands))
        new = cost.total([additions, *(layer.cost for layer in layers)])
        flaws = [expansion.flaw for expansion in expansions if expansion.flaw]
        flaws += [layer.flaw for layer in layers if layer.flaw]
        if not all(map(_sign, operands)):
            flaws.append("they are scaled together with other operands")
        flaw = flaws[0] if flaws else None
        return _Rewrite(expansions, layers, operands, dead, old, new, flaw, len(leaves))

    def _savings(self, expansions: list[Expansion], needed: set[Value]) -> tuple[list[Node], Cost]:
        """The nodes that nothing would need any more, in running order, and what they cost."""
        costs = {expansion.node: expansion.cost for expansion in expansions}
        root, *inner = costs
        inner.sort(key=lambda node: -node.order)
        dead = self._unread(inner, {root}, needed)
        saved = cost.total(costs[node] for node in costs if node in dead)
        # Equal layers over one input are merged in turn, and only the last frees the steps before
        # them. Each gets its share of that, or the first might not pay.
        equals = self._equal_layers(root)
        if len(equals) > 1:
            later = self._unread(inner, equals, needed) - dead
            share = sum(costs[node].time for node in inner if node in later) / len(equals)
            saved = saved._replace(time=saved.time + share)
        return sorted(dead, key=lambda node: node.order), saved

    def _unread(self, nodes: list[Node], gone: set[Node], needed: set[Value]) -> set[Node]:
        """`gone`, and those of the nodes that only they read. Readers must come first."""
        gone = set(gone)
        for node in nodes:
            result = node.outputs[0]
            if result not in needed and all(
                reader in gone or reads_only_shape(reader, self._may_replace)
                for reader in result.readers
            ):
                gone.add(node)
        return gone

    def _equal_layers(self, node: Node) -> set[Node]:
        """The layers of the same form as this node that read its input."""
        layer = node.op
        return {
            reader
            for reader in node.inputs[0].readers[:_FEW]
            if isinstance(layer, Layer)
            and isinstance(reader.op, Layer)
            and (reader.op.weight_shape, reader.op.window) == (layer.weight_shape, layer.window)
            and self._may_replace(reader)
        }


def _is_lone_layer(terms: list[Term]) -> bool:
    """Whether the tree holds one layer as it stands. Most do, so this saves the search."""
    kernel = terms[-1].kernel
    return len(terms) == 2 and kernel is not None and kernel.weight_count == terms[-1].weights


def _sign(term: Term) -> int:
    """1 or -1 if a term without a kernel can be added or subtracted as it is, and otherwise 0."""
    scale = compact(term.scale)
    return int(scale.item()) if scale.size == 1 and abs(scale.item()) == 1 else 0


def _around_hosts(members: list[_Member]) -> Iterator[list[_Member]]:
    """Gather the terms that fit into a layer which is no larger than the layers it stands for."""
    for _ in range(_FEW):
        hosts = [each for each in members if each.kernel.weight_count <= each.term.weights]
        if not hosts:
            return
        host = max(hosts, key=lambda member: member.kernel.weight_count).kernel
        fitting = []
        others = []
        for member in members:
            if kernels.side_by_side([host, member.kernel]).weight_count == host.weight_count:
                fitting.append(member)
            else:
                others.append(member)
        if len(fitting) > 1:
            yield fitting
        members = others


def _positions(term: Term, kernel: Kernel) -> Iterator[int]:
    """Where among its steps a layer can run. A 1×1 layer may also follow a resize or a pool."""
    yield 0
    for position, step in enumerate(term.steps, 1):
        if not kernel.is_pointwise or not step.resamples or not step.has_known_ratio:
            return
        yield position


def _cost_at(term: Term, kernel: Kernel, position: int) -> Cost:
    if position == 0:
        layer = cost.of_layer(kernel, term.size / kernel.inputs, term.pixels)
    else:
        pixels = term.steps[position - 1].out_pixels
        layer = cost.of_layer(kernel, pixels, pixels)
    before = [step.cost(kernel.inputs) for step in term.steps[:position]]
    after = [step.cost(kernel.outputs) for step in term.steps[position:]]
    return cost.total([layer, *before, *after])


def _build(root: Node, rewrite: _Rewrite) -> Merge:
    """Make the nodes of a rewrite. Raises `NotMerged` if its numbers do not allow it."""
    result = root.outputs[0]
    shift = compact(np.asarray(sum(expansion.shift() for expansion in rewrite.expansions)))
    carrier = _bias_carrier(rewrite.layers, shift)
    is_summed = len(rewrite.layers) + len(rewrite.operands) > 1
    added: list[Node] = []
    parts: list[Value] = []
    twins: dict[Value, Node] = {}
    for layer in rewrite.layers:
        chain = _chain(layer, shift if layer is carrier else ZERO)
        twins |= _twins(chain)
        added += chain
        parts.append(chain[-1].outputs[0])
    if is_summed:
        weights = [1.0] * len(parts) + [float(_sign(term)) for term in rewrite.operands]
        parts += [term.source for term in rewrite.operands]
        added.append(Node(root.name, MERGED, Sum(tuple(weights)), parts, [], root.source))
    added[-1].outputs = [result]
    dead = set(rewrite.dead)
    bypassed = [expansion.node for expansion in rewrite.expansions if expansion.node not in dead]
    shape_sources = _new_shape_sources(rewrite.dead, twins)
    return Merge(rewrite.dead, added, bypassed, shape_sources, rewrite.is_minor)


def _bias_carrier(layers: list[_NewLayer], shift: Array) -> _NewLayer | None:
    """The layer that gets all the constants as its bias."""
    if not shift.any():
        return None
    for layer in layers:
        is_kept = all(step.keeps_constants for step in layer.term.steps[layer.position :])
        if is_kept and is_vector(shift, layer.term.out_axis, layer.kernel.outputs):
            return layer
    raise NotMerged("a constant is added that no layer's bias can hold")


def _chain(new: _NewLayer, shift: Array) -> list[Node]:
    """The nodes for one new layer and its steps, in running order."""
    term = new.term
    kernel = new.kernel
    assert term.layer is not None
    nodes: list[Node] = []
    value = term.source
    shape = term.shape
    for step in term.steps[: new.position]:
        nodes.append(_moved_step(step, value, kernel.inputs))
        value = nodes[-1].outputs[0]
        shape = with_channels(value.shape, step.out_axis, kernel.outputs)
    output = Value(term.layer.outputs[0].name, shape, value.precision)
    layer = _layer_op(term.layer, kernel, shift)
    nodes.append(Node(term.layer.name, MERGED, layer, [value], [output], term.layer.source))
    for step in term.steps[new.position :]:
        nodes.append(_moved_step(step, nodes[-1].outputs[0], kernel.outputs))
    return nodes


def _twins(chain: list[Node]) -> dict[Value, Node]:
    """For the old values beside each moved step, the new node whose result has the same pixels."""
    twins = {}
    for position, node in enumerate(chain):
        if isinstance(node.source, MovedStep):
            twins[node.source.original.outputs[0]] = node
            if position == 1 and isinstance(chain[0].op, Layer):
                twins[node.source.original.inputs[0]] = chain[0]
    return twins


def _moved_step(step: Step, source: Value, channels: int) -> Node:
    old = step.node.outputs[0]
    output = Value(old.name, with_channels(old.shape, step.out_axis, channels), old.precision)
    origin = MovedStep(step.node, step.out_axis, channels)
    return Node(step.node.name, MERGED, step.node.op, [source], [output], origin)


def _layer_op(model: Node, kernel: Kernel, shift: Array) -> Layer:
    """The kernel as a layer of the same type as `model`."""
    assert isinstance(model.op, Layer)
    _check_range(kernel, shift, model.op)
    axis = kernel.channel_axis
    layer = Layer(
        kernel.read,
        (kernel.outputs, kernel.inputs // kernel.groups, *kernel.shape),
        along(to_vector(shift, kernel.outputs), axis) if shift.any() else None,
        model.op.precision,
        groups=kernel.groups,
        in_axis=axis,
        out_axis=axis,
        sees_zeros=kernel.reads_zeros,
        bias_slot=model.op.bias_slot,
        window=kernel.window,
    )
    if not kernel.transposed:
        return layer
    return replace(
        layer,
        read_weight=lambda: kernels.exchange_channels(kernel.read(), kernel.groups),
        weight_shape=(kernel.inputs, kernel.outputs // kernel.groups, *kernel.shape),
        inputs_first=True,
    )


def _check_range(kernel: Kernel, shift: Array, model: Layer) -> None:
    """Refuse weights that overflow their type, or that are all too small to keep their digits."""
    precision = model.precision
    with np.errstate(invalid="ignore"):
        largest = np.abs(kernel.read()).max()
    is_in_range = largest <= precision.largest and np.abs(shift).max() <= precision.largest
    if not is_in_range or 0 < largest < precision.smallest / precision.eps:
        raise NotMerged(f"the merged weights would not fit {precision.name}")


def _new_shape_sources(dead: list[Node], twins: dict[Value, Node]) -> dict[Node, Value]:
    """For each node that reads the shape of a value that goes, a value to take the sizes from."""
    gone = set(dead)
    earlier: dict[Value, Value] = {}
    found = {}
    for node in dead[:-1]:
        result = node.outputs[0]
        earlier[result] = earlier.get(node.inputs[0], node.inputs[0])
        options = [earlier[result], *(twins[result].outputs if result in twins else ())]
        for reader in result.readers:
            if reader in gone:
                continue
            fitting = [value for value in options if shape_follows(result, value)]
            if not fitting:
                raise NotMerged(SIZE_IS_READ)
            found[reader] = fitting[0]
    return found
