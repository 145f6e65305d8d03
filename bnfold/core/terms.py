"""Write a value as a sum of terms, by looking back through the linear operators that compute it.

A term is `steps(kernel(source))`. The first term is the value itself. One rule for each op then
expands a term through the producer of its source:

    K(a + b)         = K(a) + K(b)
    K(layer(x))      = (K ∘ W)(x) + K(bias)     likewise a pad, pool, slice or pick of channels
    K(concat(a, b))  = K₁(a) + K₂(b)            each part with its own columns of K
    K(resize(x))     = resize(K(x))             if K is 1×1; likewise a pool, transpose or reshape

The expansions form a tree. Any cut through it is a way to compute the value, and `merging.py`
picks the cheapest.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from bnfold.core import cost, kernels, ops
from bnfold.core.arrays import ONE, ZERO, Array, along, compact, is_vector
from bnfold.core.cost import Cost
from bnfold.core.graph import Node, Shape, Value
from bnfold.core.kernels import Kernel
from bnfold.core.layer import Layer
from bnfold.core.reshape import matching_axis

MAX_DEPTH = 16
"""The most operators that one kernel is followed through. Sums before that are not limited."""
_MAX_FORKS = 8
"""How often one operator may multiply the terms of a tree. Nested ones would do so without end."""

BIAS_AT_BORDER = "a bias before zero padding would be wrong at the borders"
PADDING_AT_BORDER = "zero padding between two kernels would be wrong at the borders"
MAY_BROADCAST = "the operands of their sum may differ in size"
SIZE_IS_READ = "other operators read a dynamic size of a tensor between them"


class Step(NamedTuple):
    """An operator that treats all channels alike, so that a 1×1 layer can run on either side."""

    node: Node
    in_axis: int
    """The channel axis of its input."""
    out_axis: int
    in_pixels: float
    out_pixels: float
    has_known_ratio: bool
    layer: Node | None
    """A layer that suits the layout of its output, if there is one."""

    @property
    def resamples(self) -> bool:
        """Whether it is a resize or a pool, which leaves the channel axis in place."""
        return isinstance(self.node.op, ops.Pass)

    @property
    def keeps_constants(self) -> bool:
        return not (isinstance(self.node.op, ops.Pass) and self.node.op.stops_shift)

    @property
    def keeps_pixel_order(self) -> bool:
        """Whether it is a reshape, or a transpose that moves only the channel axis."""
        op = self.node.op
        if not isinstance(op, ops.Permute):
            return isinstance(op, ops.Reshape)
        others = [axis for axis in op.order if axis != self.in_axis + len(op.order)]
        return others == sorted(others)

    def cost(self, channels: int) -> Cost:
        op = self.node.op
        if isinstance(op, ops.Reshape):
            return cost.of_cheap_step(channels * self.in_pixels)
        taps = math.prod(op.filter.shape) if isinstance(op, ops.Pass) and op.filter else 0
        return cost.of_step(channels * self.in_pixels, channels * self.out_pixels, taps)


@dataclass(eq=False, slots=True)
class Term:
    """`steps(kernel(source))`, or `scale * source` while there is no kernel."""

    source: Value
    size: float
    """The number of elements in the source, estimated where it is dynamic."""
    scale: Array = field(default_factory=lambda: ONE)
    kernel: Kernel | None = None
    shape: Shape | None = None
    """Of the kernel's output."""
    pixels: float = 0
    """In the kernel's output."""
    steps: tuple[Step, ...] = ()
    """In running order."""
    layer: Node | None = None
    """The layer that a new one is spelled like. None where the term cannot become a layer."""
    weights: float = 0
    """How many stored weights went into the kernel."""
    concat: Node | None = None
    """Terms from the parts of one Concat have equal sizes, or the model would not run."""
    needs_room: bool = False
    """See `ops.Filter.runs_on_less`."""
    depth: int = 0
    """How many operators went into the kernel and the steps."""
    expansions: "list[Expansion]" = field(default_factory=list)

    @property
    def out_axis(self) -> int:
        """The channel axis of the term's result."""
        assert self.kernel is not None
        return self.steps[-1].out_axis if self.steps else self.kernel.channel_axis


@dataclass(slots=True)
class Expansion:
    """A term written as `sum(terms) + shift()`, without the producer of its source."""

    node: Node
    terms: list[Term]
    cost: Cost
    """Of the node."""
    shift: Callable[[], Array] = lambda: ZERO
    flaw: str | None = None
    """Why it would be wrong, if so. Such an expansion only serves to explain a missed merge."""


def with_channels(shape: Shape | None, axis: int, channels: int) -> Shape | None:
    if shape is None or len(shape) < -axis:
        return None
    sizes = list(shape)
    sizes[axis] = channels
    return tuple(sizes)


class Expander:
    """Builds trees of terms in one graph."""

    def __init__(self, has_exact_sizes: bool) -> None:
        self._has_exact_sizes = has_exact_sizes
        self._kernels: dict[Node, tuple[Layer, Kernel]] = {}
        self.lacked_sizes = False
        """Whether a layer could not be followed through a Concat or resize of unknown channels."""

    def tree(self, root: Node, may_replace: Callable[[Node], bool]) -> list[Term]:
        """All terms for the root's result. The first is the result, and parents come first."""
        result = root.outputs[0]
        terms = [Term(result, cost.assumed_size(result.shape))]
        forks: Counter[Node] = Counter()
        for term in terms:  # the list grows on the way
            node = term.source.producer
            if node is None or len(node.outputs) != 1 or not may_replace(node):
                continue
            if term.depth >= MAX_DEPTH or forks[node] >= _MAX_FORKS:
                continue
            if any(value.precision is not result.precision for value in node.inputs):
                continue
            if node is not root and not _may_look_past(node, may_replace):
                continue
            term.expansions = list(self._expand(term, node))
            children = [child for expansion in term.expansions for child in expansion.terms]
            forks[node] += len(children) > 1
            terms += children
            for expansion in term.expansions:
                if node is not root and not self._can_tell_shape(term, expansion):
                    expansion.flaw = expansion.flaw or SIZE_IS_READ
        return terms

    def sizes(self, value: Value, rank: int) -> list[int | None]:
        """The last `rank` sizes of a value, as far as they hold on every run."""
        if not self._has_exact_sizes:
            return [None] * rank
        return [value.size_on(axis) for axis in range(-rank, 0)]

    def _can_tell_shape(self, term: Term, expansion: Expansion) -> bool:
        """Whether readers of the source's shape, if any, could work it out from another value."""
        value = term.source
        if not _has_shape_readers(value):
            return True
        if not self._has_exact_sizes or value.shape is None or None in value.shape:
            return False
        # On either side of a moved step, there will be a value with the same pixels.
        steps = expansion.terms[0].steps
        if any(value in (*step.node.inputs, *step.node.outputs) for step in steps):
            return True
        return shape_follows(value, expansion.node.inputs[0])

    def _expand(self, term: Term, node: Node) -> Iterator[Expansion]:
        op = node.op
        if op is ops.IDENTITY:
            yield Expansion(node, [replace(term, source=node.inputs[0])], Cost())
        elif isinstance(op, ops.Sum):
            yield from self._sum(term, node, op)
        elif isinstance(op, ops.Affine):
            yield from self._affine(term, node, op)
        elif isinstance(op, Layer):
            yield from self._layer(term, node, op)
        elif isinstance(op, ops.Pass):
            yield from self._filter(term, node, op.filter)
            yield from self._resample(term, node, op)
        elif isinstance(op, ops.Opaque):
            yield from self._filter(term, node, op.filter)
        elif isinstance(op, ops.Take):
            yield from self._filter(term, node, op.then.filter)
            yield from self._pick(term, node, op)
        elif isinstance(op, ops.Shuffle):
            yield from self._space_to_depth(term, node, op)
        elif isinstance(op, ops.Concat):
            yield from self._concat(term, node, op)
        elif isinstance(op, ops.Permute | ops.Reshape):
            yield from self._relayout(term, node, op)

    def _sum(self, term: Term, node: Node, op: ops.Sum) -> Iterator[Expansion]:
        if term.steps:
            return
        kernel = term.kernel
        whole = term.source.shape
        parts = []
        flaw = None
        for value, weight in zip(node.inputs, op.weights, strict=True):
            ratio = cost.size_ratio(value.shape, whole) or 1
            part = _moved(term, value, size=term.size * ratio, concat=None)
            parts.append(part)
            if kernel is None:
                part.scale = term.scale * weight
                continue
            axis = kernel.channel_axis
            if not _has_channels(value, kernel) or len(value.shape or ()) != len(whole or ()):
                return
            part.kernel = kernels.scaled(kernel, weight * ONE)
            if kernel.is_pointwise:  # it may be broadcast afterwards just as well
                part.pixels = term.pixels * ratio
                part.shape = with_channels(value.shape, axis, kernel.outputs)
            elif ratio != 1:
                return
            elif not self._has_exact_sizes or value.shape != whole or None in (whole or ()):
                flaw = MAY_BROADCAST
        yield Expansion(node, parts, cost.of_sum(term.size, len(parts)), flaw=flaw)

    def _affine(self, term: Term, node: Node, op: ops.Affine) -> Iterator[Expansion]:
        # One that stands before a layer has been folded already, unless that was unsafe.
        if term.weights or op.role is ops.Role.NORM_AFFINE:
            return
        # It costs nothing here, so that no merge is made for its sake. That is left to the folds.
        if term.kernel is None:
            scaled = _moved(term, node.inputs[0], scale=term.scale * op.scale)
            yield Expansion(node, [scaled], Cost(), lambda: term.scale * op.shift)
            return
        channels = term.kernel.inputs
        if all(
            is_vector(part, term.kernel.channel_axis, channels) for part in (op.scale, op.shift)
        ):
            inner = kernels.diagonal(op.scale, channels, term.kernel.rank)
            for expansion in self._compose(term, node, inner, op.shift):
                yield replace(expansion, cost=Cost())

    def _layer(self, term: Term, node: Node, layer: Layer) -> Iterator[Expansion]:
        if layer.window is None:
            return
        inner = self._kernel_of(node, layer)
        stored = kernels.of_layer(layer)
        bias = layer.new_bias(np.float64)
        if bias is not None and not is_vector(bias, layer.out_axis, layer.out_channels):
            return
        if layer.sees_zeros and not stored.reads_zeros:  # the model may pad at other sizes
            return
        for expansion in self._compose(term, node, inner, ZERO if bias is None else bias):
            [composed] = expansion.terms
            composed.layer = node
            composed.weights += stored.weight_count
            own = cost.of_layer(stored, composed.size / inner.inputs, term.size / inner.outputs)
            yield replace(expansion, cost=own)

    def _kernel_of(self, node: Node, layer: Layer) -> Kernel:
        """The layer's kernel without its zero taps. It is cached, since that reads the weight."""
        if node not in self._kernels or self._kernels[node][0] is not layer:
            kernel = kernels.of_layer(layer)
            if max(kernel.shape, default=1) > 2:
                kernel = kernels.without_zero_taps(kernel, layer.read_weight())
            self._kernels[node] = layer, kernel
        return self._kernels[node][1]

    def _filter(self, term: Term, node: Node, op: ops.Filter | None) -> Iterator[Expansion]:
        if op is None:
            return
        outer = _kernel_for_fixed_step(term)
        if outer is None or len(op.shape) > outer.rank:  # then it works on the channel axis too
            return
        inner = kernels.uniform(outer.inputs, op.shape, op.window, outer.rank)
        for expansion in self._compose(term, node, inner, ZERO):
            [composed] = expansion.terms
            composed.needs_room |= op.runs_on_less
            if op.runs_on_less and outer.reads_zeros:
                expansion.flaw = PADDING_AT_BORDER
            expansion.flaw = op.flaw or expansion.flaw
            taps = math.prod(op.shape)
            if taps > 1:
                expansion.cost = cost.of_step(composed.size, term.size, taps)
            elif math.prod(op.window.strides) == 1:
                expansion.cost = cost.of_cheap_step(term.size)
            else:  # a strided slice reads only what it writes
                expansion.cost = cost.of_step(term.size, term.size)
            yield expansion

    def _pick(self, term: Term, node: Node, op: ops.Take) -> Iterator[Expansion]:
        kernel = term.kernel
        channels = node.inputs[0].size_on(op.axis)
        if not term.weights or kernel is None or op.axis != kernel.channel_axis:
            return
        if channels and op.then.mixes == () and not op.then.drops:
            inner = kernels.selection(op.indices, channels, kernel.rank)
            yield from self._compose(term, node, inner, ZERO)

    def _space_to_depth(self, term: Term, node: Node, op: ops.Shuffle) -> Iterator[Expansion]:
        kernel = term.kernel
        if op.to_space or not term.weights or kernel is None or kernel.rank != 2:
            return
        if kernel.inputs % op.block**2:
            return
        inner = kernels.space_to_depth(kernel.inputs // op.block**2, op.block, op.adjacent)
        # The block divides the sizes, or the model would not run. So any such size tells the rest.
        yield from self._compose(term, node, inner, ZERO, sizes=[op.block] * 2)

    def _compose(
        self, term: Term, node: Node, inner: Kernel, bias: Array, sizes: kernels.Sizes = ()
    ) -> Iterator[Expansion]:
        """Expand through a node that computes `inner(x) + bias`."""
        source = node.inputs[0]
        stride = math.prod(inner.window.strides)
        assumed = inner.inputs / inner.outputs * (1 / stride if inner.transposed else stride)
        size = term.size * (cost.size_ratio(source.shape, term.source.shape) or assumed)
        own = cost.of_step(size, term.size)
        outer = term.kernel
        if outer is None:
            scale = compact(term.scale)
            if is_vector(scale, inner.channel_axis, inner.outputs):
                first = _with_first_kernel(term, kernels.scaled(inner, scale))
                composed = _moved(first, source, size=size)
                yield Expansion(node, [composed], own, lambda: scale * bias)
            return
        if (outer.rank, outer.inputs) != (inner.rank, inner.outputs):
            return
        found = kernels.in_series(inner, outer, sizes or self.sizes(source, inner.rank))
        if found is None:
            return
        kernel, is_exact = found
        expansion = Expansion(node, [_moved(term, source, size=size, kernel=kernel)], own)
        if not is_exact:
            expansion.flaw = PADDING_AT_BORDER
        if bias.any():
            expansion.shift = lambda: along(outer.response(bias), term.out_axis)
            if outer.reads_zeros or not all(step.keeps_constants for step in term.steps):
                expansion.flaw = expansion.flaw or BIAS_AT_BORDER
        yield expansion

    def _resample(self, term: Term, node: Node, op: ops.Pass) -> Iterator[Expansion]:
        if op.resamples is None:
            return
        kernel = _kernel_for_fixed_step(term)
        if kernel is None or not kernel.is_pointwise:
            return
        axis = kernel.channel_axis
        if op.mixes is None or axis in op.mixes:
            self.lacked_sizes |= bool(term.weights) and term.source.size_on(axis) is None
            return
        if term.kernel is None:
            term = _with_first_kernel(term, kernel)
        before = with_channels(node.inputs[0].shape, axis, 1)
        after = with_channels(node.outputs[0].shape, axis, 1)
        ratio = cost.size_ratio(before, after)
        if ratio is None and op.resamples.growth is not None:
            ratio = 1 / op.resamples.growth
        expansion = _across(term, node, axis, ratio)
        if ratio is None:
            # Either side may be the smaller one. Then it is only sure to pay if the kernel joins a
            # layer that is there anyway, and does not widen it.
            expansion.terms[0].layer = None
            if kernel.outputs > kernel.inputs:
                return
        yield expansion

    def _relayout(
        self, term: Term, node: Node, op: ops.Permute | ops.Reshape
    ) -> Iterator[Expansion]:
        kernel = term.kernel
        if kernel is None or not term.weights or not kernel.is_pointwise:
            return
        axis: int | None = None
        if isinstance(op, ops.Permute) and len(op.order) > kernel.rank:
            axis = op.order[kernel.channel_axis] - len(op.order)
        elif isinstance(op, ops.Reshape) and self._has_exact_sizes:
            axis = matching_axis(term.source.shape, kernel.channel_axis, node.inputs[0].shape)
        if axis is not None:
            expansion = _across(term, node, axis, 1)
            expansion.terms[0].layer = None  # only a layer that is there knows this layout
            if self._has_exact_sizes:
                _cancel_round_trip(expansion.terms[0])
            yield expansion

    def _concat(self, term: Term, node: Node, op: ops.Concat) -> Iterator[Expansion]:
        kernel = term.kernel
        if kernel is None or not term.weights or term.steps:
            return
        if kernel.groups > 1 or op.axis != kernel.channel_axis:
            return
        counts = [value.size_on(op.axis) or 0 for value in node.inputs]
        self.lacked_sizes |= not all(counts) and kernel.is_pointwise
        if not all(counts) or sum(counts) != kernel.inputs:
            return
        parts = []
        start = 0
        for value, count in zip(node.inputs, counts, strict=True):
            share = count / kernel.inputs
            part = _moved(term, value, size=share * term.size, weights=share * term.weights)
            part.kernel = kernels.columns(kernel, start, count)
            part.concat = term.concat or node
            parts.append(part)
            start += count
        yield Expansion(node, parts, cost.of_cheap_step(term.size))


def _across(term: Term, node: Node, axis: int, ratio: float | None) -> Expansion:
    """Move a pointwise kernel before a step, whose input has `ratio` times as many pixels."""
    assert term.kernel is not None
    source = node.inputs[0]
    pixels = term.pixels * (ratio or 1)
    out_axis = term.kernel.channel_axis
    step = Step(node, axis, out_axis, pixels, term.pixels, ratio is not None, term.layer)
    moved = _moved(
        term,
        source,
        size=pixels * term.kernel.inputs,
        kernel=kernels.with_rank(term.kernel, -1 - axis),
        shape=with_channels(source.shape, axis, term.kernel.outputs),
        pixels=step.in_pixels,
        steps=(step, *term.steps),
    )
    return Expansion(node, [moved], step.cost(term.kernel.inputs))


def _cancel_round_trip(term: Term) -> None:
    """Drop the first steps if they end in the layout that they start from, as around a Linear."""
    axis = term.steps[0].in_axis
    start = with_channels(term.source.shape, axis, 1)
    if start is None or None in start:
        return
    for count, step in enumerate(takewhile(lambda step: step.keeps_pixel_order, term.steps), 1):
        result = step.node.outputs[0]
        if _has_shape_readers(result) and not shape_follows(result, term.source):
            return
        end = with_channels(result.shape, step.out_axis, 1)
        if step.layer and (step.out_axis, end) == (axis, start):
            term.layer = step.layer
            term.steps = term.steps[count:]
            return


def _moved(term: Term, source: Value, **changes: Any) -> Term:
    """A child of the term, which reads `source`."""
    depth = term.depth + (term.kernel is not None)
    return replace(term, source=source, depth=depth, expansions=[], **changes)


def _with_first_kernel(term: Term, kernel: Kernel) -> Term:
    """The term with a kernel, which has taken over its scale."""
    pixels = term.size / kernel.outputs
    return replace(term, scale=ONE, kernel=kernel, shape=term.source.shape, pixels=pixels)


def _kernel_for_fixed_step(term: Term) -> Kernel | None:
    """The term's kernel, or else its scale as one, for channels on the second axis."""
    if term.kernel is not None:
        return term.kernel
    rank = len(term.source.shape or ()) - 2
    return scale_as_kernel(term, rank) if rank > 0 else None


def scale_as_kernel(term: Term, rank: int) -> Kernel | None:
    """A kernel with `rank` spatial axes for a term that has none, if its scale allows one."""
    channels = term.source.size_on(-1 - rank)
    scale = compact(term.scale)
    if channels and is_vector(scale, -1 - rank, channels):
        return kernels.diagonal(scale, channels, rank)
    return None


def _has_channels(value: Value, kernel: Kernel) -> bool:
    has_axis = len(value.shape or ()) > kernel.rank
    return has_axis and value.size_on(kernel.channel_axis) == kernel.inputs


def _may_look_past(node: Node, may_replace: Callable[[Node], bool]) -> bool:
    """Whether a term may be expanded through the node.

    A step without weights may stay for its other readers. Arithmetic is never done twice.
    """
    result = node.outputs[0]
    if result.pinned:
        return False
    if not isinstance(node.op, Layer | ops.Affine | ops.Sum):
        return True
    readers = (reader for reader in result.readers if not reads_only_shape(reader, may_replace))
    first_two = list(islice(readers, 2))
    return len(first_two) == 1


def _has_shape_readers(value: Value) -> bool:
    """Only the first few are looked at. A value with more readers hardly ever goes."""
    readers = islice(value.readers, MAX_DEPTH)
    return any(isinstance(reader.op, ops.ShapeOnly) for reader in readers)


def reads_only_shape(node: Node, may_replace: Callable[[Node], bool]) -> bool:
    """Whether the node reads a shape, and could get it from another value."""
    return isinstance(node.op, ops.ShapeOnly) and len(node.inputs) == 1 and may_replace(node)


def shape_follows(value: Value, earlier: Value) -> bool:
    """Whether each size of `value` is fixed, or is a size of `earlier`."""
    if value.shape is None or None in value.shape:
        return False
    return all(isinstance(size, int) or size in (earlier.shape or ()) for size in value.shape)
