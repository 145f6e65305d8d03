"""Write a value as a sum of terms, by looking back through the linear operators that compute it.

This is the first stage of a merge. A term is `steps(kernel(source))`: the kernel is a convolution
or a matrix (see `kernels.py`), and the steps are resizes, pools, transposes or reshapes that it has
been moved past. The first term is the value itself. One rule for each op of the core's graph then
*expands* a term through the producer of its source:

    K(a + b)         = K(a) + K(b)
    K(layer(x))      = (K ∘ W)(x) + K(bias)     likewise a pad, pool, slice or pick of channels
    K(concat(a, b))  = K₁(a) + K₂(b)            each part with its own columns of K
    K(resize(x))     = resize(K(x))             if K is 1×1; likewise a pool, transpose or reshape

The expansions form a tree. Any cut through it is a way to compute the value, and `cuts.py` picks
the cheapest, by the estimated `Cost` of each operator.
"""

import math
from collections import Counter
from collections.abc import Callable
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
from bnfold.core.plan import MERGED
from bnfold.core.reshape import matching_axis

MAX_DEPTH = 16
"""The most operators that one kernel is followed through. Sums before that are not limited."""
_MAX_FORKS = 8
"""How often one operator may multiply the terms of a tree. Nested ones would do so without end."""

# These complete the note "not merged, since ...".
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
    is_known_resampling: bool
    """Whether it is a resize or a pool whose numbers of pixels are known, and not just guessed."""
    layer: Node | None
    """A layer that suits the layout of its output, if there is one."""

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
    runs_on_less: bool = False
    """Whether it holds a pool that accepts an input smaller than its window, as no layer does."""
    depth: int = 0
    """How many operators went into the kernel and the steps."""
    expansions: "list[Expansion]" = field(default_factory=list, init=False)

    @property
    def out_axis(self) -> int:
        """The channel axis of the term's result."""
        assert self.kernel is not None
        return self.steps[-1].out_axis if self.steps else self.kernel.channel_axis

    def child(self, source: Value, **changes: Any) -> "Term":
        """The term one operator further back, where it reads `source`."""
        return replace(self, source=source, depth=self.depth + (self.kernel is not None), **changes)

    def with_first_kernel(self, kernel: Kernel) -> "Term":
        """The term with a kernel, which has taken over its scale."""
        pixels = self.size / kernel.outputs
        return replace(self, scale=ONE, kernel=kernel, shape=self.source.shape, pixels=pixels)

    def as_kernel(self, rank: int) -> Kernel | None:
        """Its kernel, or else its scale as a kernel with `rank` spatial axes, if it can be one."""
        if self.kernel is not None:
            return self.kernel
        channels = self.source.size_on(-1 - rank)
        scale = compact(self.scale)
        if channels and is_vector(scale, -1 - rank, channels):
            return kernels.diagonal(scale, channels, rank)
        return None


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


class Expander:
    """Builds trees of terms in one graph."""

    def __init__(self, has_exact_sizes: bool) -> None:
        self._has_exact_sizes = has_exact_sizes
        self._used_taps: dict[Node, Array] = {}  # cached, since finding them reads the weight

    def tree(self, root: Node) -> list[Term]:
        """All terms for the root's result. The first is the result, and parents come first."""
        result = root.outputs[0]
        terms = [Term(result, cost.assumed_size(result.shape))]
        forks: Counter[Node] = Counter()
        for term in terms:  # the list grows on the way
            node = term.source.producer
            if node is None or not _may_expand(node, root):
                continue
            if term.depth >= MAX_DEPTH or forks[node] >= _MAX_FORKS:
                continue
            term.expansions = list(filter(None, self._expand(term, node)))
            children = [child for expansion in term.expansions for child in expansion.terms]
            forks[node] += len(children) > 1
            terms += children
            for expansion in term.expansions:
                if node is not root and not self._can_tell_shape(term.source, expansion):
                    expansion.flaw = expansion.flaw or SIZE_IS_READ
        return terms

    def sizes(self, value: Value, rank: int) -> list[int | None]:
        """The last `rank` sizes of a value, as far as they hold on every run."""
        if not self._has_exact_sizes:
            return [None] * rank
        return [value.size_on(axis) for axis in range(-rank, 0)]

    def _can_tell_shape(self, value: Value, expansion: Expansion) -> bool:
        """Whether readers of the value's shape, if any, could work it out from another value."""
        if not _has_shape_readers(value):
            return True
        if not self._has_exact_sizes or value.shape is None or None in value.shape:
            return False
        # On either side of a moved step, there will be a value with the same pixels.
        steps = expansion.terms[0].steps
        if any(value in (*step.node.inputs, *step.node.outputs) for step in steps):
            return True
        return shape_follows(value, expansion.node.inputs[0])

    def _expand(self, term: Term, node: Node) -> list[Expansion | None]:
        """The ways to expand a term through a node. A rule that does not apply gives None."""
        op = node.op
        if op is ops.IDENTITY:
            return [Expansion(node, [replace(term, source=node.inputs[0])], Cost())]
        match op:
            case ops.Sum():
                return [self._sum(term, node, op)]
            case ops.Affine():
                return [self._affine(term, node, op)]
            case Layer():
                return [self._layer(term, node, op)]
            case ops.Pass():
                return [self._filter(term, node, op.filter), self._resample(term, node, op)]
            case ops.Opaque():
                return [self._filter(term, node, op.filter)]
            case ops.Take():
                return [self._filter(term, node, op.then.filter), self._rearrange(term, node)]
        return [self._rearrange(term, node)]

    def _sum(self, term: Term, node: Node, op: ops.Sum) -> Expansion | None:
        if term.steps:
            return None
        kernel = term.kernel
        whole = term.source.shape or ()
        expansion = Expansion(node, [], cost.of_sum(term.size, len(node.inputs)))
        for value, weight in zip(node.inputs, op.weights, strict=True):
            ratio = cost.size_ratio(value.shape, whole) or 1
            part = term.child(value, size=term.size * ratio, concat=None)
            expansion.terms.append(part)
            if kernel is None:
                part.scale = term.scale * weight
                continue
            has_rank = len(value.shape or ()) == len(whole) > kernel.rank
            if not has_rank or value.size_on(kernel.channel_axis) != kernel.inputs:
                return None
            part.kernel = kernels.scaled(kernel, weight * ONE)
            if kernel.is_pointwise:  # it may be broadcast afterwards just as well
                part.pixels = term.pixels * ratio
                part.shape = with_channels(value.shape, kernel.channel_axis, kernel.outputs)
            elif ratio != 1:
                return None
            elif not self._has_exact_sizes or value.shape != whole or None in whole:
                expansion.flaw = MAY_BROADCAST
        return expansion

    def _affine(self, term: Term, node: Node, op: ops.Affine) -> Expansion | None:
        # One that stands before a layer has been folded already, unless that was unsafe.
        if term.weights or op.role is ops.Role.NORM_AFFINE:
            return None
        # It costs nothing here, so that no merge is made for its sake. That is left to the folds.
        kernel = term.kernel
        if kernel is None:
            scaled = term.child(node.inputs[0], scale=term.scale * op.scale)
            return Expansion(node, [scaled], Cost(), lambda: term.scale * op.shift)
        if not all(is_vector(p, kernel.channel_axis, kernel.inputs) for p in (op.scale, op.shift)):
            return None
        inner = kernels.diagonal(op.scale, kernel.inputs, kernel.rank)
        expansion = self._compose(term, node, inner, op.shift)
        return expansion and replace(expansion, cost=Cost())

    def _layer(self, term: Term, node: Node, layer: Layer) -> Expansion | None:
        if layer.window is None:
            return None
        inner = stored = kernels.of_layer(layer)
        bias = layer.new_bias(np.float64)
        if bias is not None and not is_vector(bias, layer.out_axis, layer.out_channels):
            return None
        if (
            layer.reads_zero_padding and not stored.reads_zero_padding
        ):  # the model may pad at other sizes
            return None
        if max(stored.shape, default=1) > 2:
            if node not in self._used_taps:
                self._used_taps[node] = np.asarray(layer.read_weight().any(axis=(0, 1)))
            inner = kernels.without_zero_taps(stored, self._used_taps[node])
        expansion = self._compose(term, node, inner, ZERO if bias is None else bias)
        if expansion:
            [composed] = expansion.terms
            composed.layer = node
            composed.weights += stored.weight_count
            in_pixels = composed.size / inner.inputs
            expansion.cost = cost.of_layer(stored, in_pixels, term.size / inner.outputs)
        return expansion

    def _filter(self, term: Term, node: Node, op: ops.Filter | None) -> Expansion | None:
        """Take a pad, a strided slice or an average pool into the kernel."""
        outer = _image_kernel(term) if op else None
        if op is None or outer is None or len(op.shape) > outer.rank:  # it may work on channels
            return None
        inner = kernels.uniform(outer.inputs, op.shape, op.window, outer.rank)
        expansion = self._compose(term, node, inner, ZERO)
        if expansion is None:
            return None
        [composed] = expansion.terms
        composed.runs_on_less |= op.runs_on_less
        if op.runs_on_less and outer.reads_zero_padding:
            expansion.flaw = PADDING_AT_BORDER
        expansion.flaw = op.why_inexact or expansion.flaw
        taps = math.prod(op.shape)
        if taps > 1:
            expansion.cost = cost.of_step(composed.size, term.size, taps)
        elif inner.total_stride == 1:
            expansion.cost = cost.of_cheap_step(term.size)
        else:  # a strided slice reads only what it writes
            expansion.cost = cost.of_step(term.size, term.size)
        return expansion

    def _compose(
        self, term: Term, node: Node, inner: Kernel, bias: Array, sizes: kernels.Sizes = ()
    ) -> Expansion | None:
        """Expand through a node that computes `inner(x) + bias`."""
        source = node.inputs[0]
        stride = 1 / inner.total_stride if inner.transposed else inner.total_stride
        ratio = cost.size_ratio(source.shape, term.source.shape)
        size = term.size * (ratio or inner.inputs / inner.outputs * stride)
        own_cost = cost.of_step(size, term.size)
        outer = term.kernel
        if outer is None:
            scale = compact(term.scale)
            if not is_vector(scale, inner.channel_axis, inner.outputs):
                return None
            composed = term.with_first_kernel(kernels.scaled(inner, scale)).child(source, size=size)
            return Expansion(node, [composed], own_cost, lambda: scale * bias)
        if (outer.rank, outer.inputs) != (inner.rank, inner.outputs):
            return None
        found = kernels.in_series(inner, outer, sizes or self.sizes(source, inner.rank))
        if found is None:
            return None
        kernel, is_exact = found
        expansion = Expansion(node, [term.child(source, size=size, kernel=kernel)], own_cost)
        if bias.any():
            expansion.shift = lambda: along(outer.response(bias), term.out_axis)
            if outer.reads_zero_padding or not all(step.keeps_constants for step in term.steps):
                expansion.flaw = BIAS_AT_BORDER
        if not is_exact:
            expansion.flaw = PADDING_AT_BORDER
        return expansion

    def _resample(self, term: Term, node: Node, op: ops.Pass) -> Expansion | None:
        """Move a 1×1 kernel before a resize or an average pool."""
        kernel = _image_kernel(term) if op.resamples else None
        if op.resamples is None or kernel is None or not kernel.is_pointwise:
            return None
        axis = kernel.channel_axis
        if op.mixes is None or axis in op.mixes:
            return None
        if term.kernel is None:
            term = term.with_first_kernel(kernel)
        before = with_channels(node.inputs[0].shape, axis, 1)
        ratio = cost.size_ratio(before, with_channels(node.outputs[0].shape, axis, 1))
        if ratio is None and op.resamples.growth is not None:
            ratio = 1 / op.resamples.growth
        # With no ratio, either side may be the smaller one. Then it is only sure to pay if the
        # kernel joins a layer that is there anyway, and does not widen it.
        if ratio is None and kernel.outputs > kernel.inputs:
            return None
        return _move_before(term, node, axis, ratio)

    def _rearrange(self, term: Term, node: Node) -> Expansion | None:
        """Expand through an op that only moves numbers. That pays only before a real layer."""
        kernel = term.kernel
        if kernel is None or not term.weights:
            return None
        op = node.op
        source = node.inputs[0]
        axis = kernel.channel_axis
        match op:
            case ops.Take() if op.axis == axis and op.then.mixes == () and not op.then.drops:
                channels = source.size_on(axis)
                if channels:
                    inner = kernels.selection(op.indices, channels, kernel.rank)
                    return self._compose(term, node, inner, ZERO)
            case ops.Shuffle() if not op.to_space and not kernel.inputs % op.block**2:
                inner = kernels.space_to_depth(kernel.inputs // op.block**2, op.block, op.adjacent)
                # The block divides the sizes, or the model would not run. So any such size will do.
                return self._compose(term, node, inner, ZERO, sizes=[op.block] * 2)
            case ops.Concat() if op.axis == axis and kernel.groups == 1 and not term.steps:
                return _split_columns(term, kernel, node)
            case ops.Permute() if kernel.is_pointwise and len(op.order) > kernel.rank:
                return self._relayout(term, node, op.order[axis] - len(op.order))
            case ops.Reshape() if kernel.is_pointwise and self._has_exact_sizes:
                source_axis = matching_axis(term.source.shape, axis, source.shape)
                if source_axis is not None:
                    return self._relayout(term, node, source_axis)
        return None

    def _relayout(self, term: Term, node: Node, axis: int) -> Expansion:
        expansion = _move_before(term, node, axis, None)
        if self._has_exact_sizes:
            _cancel_round_trip(expansion.terms[0])
        return expansion


def _image_kernel(term: Term) -> Kernel | None:
    """The term's kernel, or else its scale as one, for channels on the second axis."""
    rank = len(term.source.shape or ()) - 2
    return term.as_kernel(rank) if rank > 0 else term.kernel


def _split_columns(term: Term, kernel: Kernel, concat: Node) -> Expansion | None:
    """A kernel after a Concat is a sum of one kernel for each part."""
    counts = [value.size_on(kernel.channel_axis) or 0 for value in concat.inputs]
    if not all(counts) or sum(counts) != kernel.inputs:
        return None
    parts = []
    start = 0
    for value, count in zip(concat.inputs, counts, strict=True):
        share = count / kernel.inputs
        part = term.child(value, size=share * term.size, weights=share * term.weights)
        part.kernel = kernels.columns(kernel, start, count)
        part.concat = term.concat or concat
        parts.append(part)
        start += count
    return Expansion(concat, parts, cost.of_cheap_step(term.size))


def _move_before(term: Term, node: Node, axis: int, ratio: float | None) -> Expansion:
    """Move a pointwise kernel before a step, whose input has its channels on `axis`.

    That input has `ratio` times as many pixels. With None, for another layout or an unknown size,
    the kernel cannot become a layer there: it can only join one that it meets further back.
    """
    kernel = term.kernel
    assert kernel is not None
    source = node.inputs[0]
    pixels = term.pixels * (ratio or 1)
    step = Step(node, axis, kernel.channel_axis, pixels, term.pixels, bool(ratio), term.layer)
    moved = term.child(
        source,
        size=pixels * kernel.inputs,
        kernel=kernels.with_rank(kernel, -1 - axis),
        shape=with_channels(source.shape, axis, kernel.outputs),
        pixels=pixels,
        steps=(step, *term.steps),
        layer=term.layer if ratio else None,
    )
    return Expansion(node, [moved], step.cost(kernel.inputs))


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


def may_replace(node: Node, root: Node) -> bool:
    """Whether a merge that ends at `root` may take the node, in each call of its module."""
    return node.kind != MERGED and len(node.calls) == len(root.calls)


def _may_expand(node: Node, root: Node) -> bool:
    """A step without weights may stay for its other readers. Arithmetic is never done twice."""
    if len(node.outputs) != 1 or not may_replace(node, root):
        return False
    if any(value.precision is not root.outputs[0].precision for value in node.inputs):
        return False
    if node is root:
        return True
    result = node.outputs[0]
    if not isinstance(node.op, Layer | ops.Affine | ops.Sum):
        return not result.pinned
    readers = (reader for reader in result.readers if not reads_only_shape(reader, root))
    return not result.pinned and len(list(islice(readers, 2))) == 1


def reads_only_shape(node: Node, root: Node) -> bool:
    """Whether the node reads a shape, and could get it from another value."""
    return isinstance(node.op, ops.ShapeOnly) and len(node.inputs) == 1 and may_replace(node, root)


def _has_shape_readers(value: Value) -> bool:
    """Only the first few are looked at. A value with more readers hardly ever goes."""
    return any(isinstance(reader.op, ops.ShapeOnly) for reader in value.readers[:MAX_DEPTH])


def shape_follows(value: Value, earlier: Value) -> bool:
    """Whether each size of `value` is fixed, or is a size of `earlier`."""
    if value.shape is None or None in value.shape:
        return False
    return all(isinstance(size, int) or size in (earlier.shape or ()) for size in value.shape)


def with_channels(shape: Shape | None, axis: int, channels: int) -> Shape | None:
    if shape is None or len(shape) < -axis:
        return None
    sizes = list(shape)
    sizes[axis] = channels
    return tuple(sizes)
