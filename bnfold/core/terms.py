"""Write a value as a sum of terms, by looking back through the linear operators that compute it.

This is the first stage of a merge, which replaces linear operators by cheaper ones. A term is
`steps(kernel(input))`. The input is a `Value`, an activation of the core's graph. The `Kernel` is a
convolution without its bias, or a matrix, and its `rank` is its number of spatial axes. The steps
are the resizes, pools, transposes or reshapes that it has been moved past. The first term is the
result of the *root* node itself. One rule for each op then *expands* a term through the node that
produces its input:

    K(a + b)         = K(a) + K(b)
    K(layer(x))      = (K ∘ W)(x) + K(bias)     likewise a pad, pool, slice or pick of channels
    K(concat(a, b))  = K₁(a) + K₂(b)            each part with its own columns of K
    K(resize(x))     = resize(K(x))             if K is 1×1; likewise a pool, transpose or reshape

The expansions form a tree. Any cut through it is a way to compute the value. `cuts.py` picks the
cheapest, by the estimated `Cost` of each operator, and its kernels become the new layers.

Axes count from the end. A graph *has exact sizes* if each number in a shape holds on every run, and
is not just that of an example. Among the nodes' ops, a `Layer` is a Conv or Linear, and a `Pass` is
an operator such as a pool, pad, resize or ReLU. A `Filter` describes a pad, a strided slice or an
average pool as the mean over a sliding window, which is a kernel with fixed weights.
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
"""How often one node may split a term into several. Nested sums would make exponentially many."""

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
    template: Node | None
    """The term's `template` before it moved past this step. Restored if the steps cancel out."""

    @property
    def keeps_constants(self) -> bool:
        """Whether a bias before it comes out the same. Not so for a pool over zero padding."""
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
    """`steps(kernel(input))`, or `scale * input` while there is no kernel."""

    input: Value
    input_size: float
    """The number of elements in the input, estimated where it is dynamic."""
    scale: Array = field(default_factory=lambda: ONE)
    kernel: Kernel | None = None
    output_shape: Shape | None = None
    """The shape of the kernel's output, before the steps."""
    output_pixels: float = 0
    """The number of elements in one channel of that output."""
    steps: tuple[Step, ...] = ()
    """In running order."""
    template: Node | None = None
    """The old layer whose name, operator and number type a new layer for this term would take.

    With None the term cannot become a layer. Its kernel holds no old layer yet, or has since moved
    to another layout or an unknown size.
    """
    stored_weights: float = 0
    """How many weights of the model's layers went into the kernel. 0 means that it holds no layer.

    The search refuses a new layer that has many more weights than this.
    """
    concat: Node | None = None
    """The Concat that it is a part of. That tells `cuts.py` that its parts have equal sizes."""
    accepts_small_input: bool = False
    """Whether it holds a pool that runs on an input smaller than its window. A layer would fail."""
    depth: int = 0
    """How many operators went into the kernel and the steps."""
    expansions: "list[Expansion]" = field(default_factory=list, init=False)

    @property
    def can_become_layer(self) -> bool:
        return self.template is not None

    @property
    def out_axis(self) -> int:
        """The channel axis of the term's result."""
        assert self.kernel is not None
        return self.steps[-1].out_axis if self.steps else self.kernel.channel_axis

    def child(self, value: Value, **changes: Any) -> "Term":
        """The term one operator further back, where it reads `value`."""
        return replace(self, input=value, depth=self.depth + (self.kernel is not None), **changes)

    def with_first_kernel(self, kernel: Kernel) -> "Term":
        """The term with a kernel, which has taken over its scale."""
        pixels = self.input_size / kernel.out_channels
        return replace(
            self, scale=ONE, kernel=kernel, output_shape=self.input.shape, output_pixels=pixels
        )

    def as_kernel(self, rank: int) -> Kernel | None:
        """Its kernel, or else its scale as a kernel with `rank` spatial axes, if it can be one."""
        if self.kernel is not None:
            return self.kernel
        channels = self.input.size_on(-1 - rank)
        scale = compact(self.scale)  # without the axes along which it does not vary
        if channels and is_vector(scale, -1 - rank, channels):
            return kernels.diagonal(scale, channels, rank)
        return None


@dataclass(slots=True)
class Expansion:
    """A term written as `sum(terms) + shift()`, which skips the `node` that produces its input."""

    node: Node
    terms: list[Term]
    cost: Cost
    """What running that node costs."""
    shift: Callable[[], Array] = lambda: ZERO
    why_invalid: str | None = None
    """If set, a merge through it would be wrong, and it only serves to tell the user why."""


class Expander:
    """Builds trees of terms in one graph."""

    def __init__(self, has_exact_sizes: bool) -> None:
        self._has_exact_sizes = has_exact_sizes
        self._used_taps: dict[Node, Array] = {}  # where in its window each weight is not all zero

    def tree(self, root: Node) -> list[Term]:
        """All terms for the root's result. The first is the result, and parents come first."""
        result = root.outputs[0]
        terms = [Term(input=result, input_size=cost.assumed_size(result.shape))]
        forks: Counter[Node] = Counter()
        for term in terms:  # the list grows on the way
            node = term.input.producer
            if node is None or not _may_expand(node, root):
                continue
            if term.depth >= MAX_DEPTH or forks[node] >= _MAX_FORKS:
                continue
            term.expansions = list(filter(None, self._expand(term, node)))
            children = [child for expansion in term.expansions for child in expansion.terms]
            forks[node] += len(children) > 1
            terms += children
            for expansion in term.expansions:
                if node is not root and not self._can_tell_shape(term.input, expansion):
                    expansion.why_invalid = expansion.why_invalid or SIZE_IS_READ
        return terms

    def sizes(self, value: Value, rank: int) -> list[int | None]:
        """The last `rank` sizes of a value, as far as they hold on every run."""
        if not self._has_exact_sizes:
            return [None] * rank
        return [value.size_on(axis) for axis in range(-rank, 0)]

    def _can_tell_shape(self, value: Value, expansion: Expansion) -> bool:
        """Whether the expansion may remove the value, though nodes such as `Shape` read its sizes.

        Those nodes must be able to get the same sizes from a value that stays.
        """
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
            return [Expansion(node, [replace(term, input=node.inputs[0])], Cost())]
        match op:
            case ops.Sum():
                return [self._sum(term, node, op)]
            case ops.Affine():
                return [self._affine(term, node, op)]
            case Layer():
                return [self._layer(term, node, op)]
            case ops.Pass():  # an average pool can join the kernel, or the kernel can pass it
                return [self._filter(term, node, op.filter), self._resample(term, node, op)]
            case ops.Opaque():  # only a pad with nonzero values has a filter, to explain a miss
                return [self._filter(term, node, op.filter)]
            case ops.Take():  # a slice, of pixels or of channels. `then` covers its other axes
                return [self._filter(term, node, op.then.filter), self._rearrange(term, node)]
        return [self._rearrange(term, node)]

    def _sum(self, term: Term, node: Node, op: ops.Sum) -> Expansion | None:
        """Give each operand of a sum its own copy of the term."""
        if term.steps:  # they would have to run once for each operand
            return None
        kernel = term.kernel
        whole = term.input.shape or ()
        expansion = Expansion(node, [], cost.of_sum(term.input_size, len(node.inputs)))
        for value, weight in zip(node.inputs, op.weights, strict=True):
            ratio = cost.size_ratio(value.shape, whole) or 1
            part = term.child(value, input_size=term.input_size * ratio, concat=None)
            expansion.terms.append(part)
            if kernel is None:
                part.scale = term.scale * weight
                continue
            axis = kernel.channel_axis
            has_same_rank = len(value.shape or ()) == len(whole) > kernel.rank
            if not has_same_rank or value.size_on(axis) != kernel.in_channels:
                return None
            part.kernel = kernels.scaled(kernel, weight * ONE)
            if kernel.is_pointwise:  # a 1×1 kernel gives the same before or after broadcasting
                part.output_pixels = term.output_pixels * ratio
                part.output_shape = with_channels(value.shape, axis, kernel.out_channels)
            elif ratio != 1:  # a larger kernel does not, and this operand is broadcast
                return None
            elif not self._has_exact_sizes or value.shape != whole or None in whole:
                expansion.why_invalid = MAY_BROADCAST
        return expansion

    def _affine(self, term: Term, node: Node, op: ops.Affine) -> Expansion | None:
        """Expand through `scale * x + shift`. That counts as no saving, so it causes no merge."""
        # If the kernel holds a layer, the affine comes before that layer, and would be in its
        # weights already if that were safe. NORM_AFFINE marks the γ and β of a LayerNorm or the
        # like. They stay with that norm, since runtimes fuse them with it.
        if term.stored_weights or op.role is ops.Role.NORM_AFFINE:
            return None
        kernel = term.kernel
        if kernel is None:
            scaled = term.child(node.inputs[0], scale=term.scale * op.scale)
            return Expansion(node, [scaled], Cost(), shift=lambda: term.scale * op.shift)
        axis = kernel.channel_axis
        if not all(is_vector(part, axis, kernel.in_channels) for part in (op.scale, op.shift)):
            return None
        inner = kernels.diagonal(op.scale, kernel.in_channels, kernel.rank)
        expansion = self._compose(term, node, inner, op.shift)
        return expansion and replace(expansion, cost=Cost())

    def _layer(self, term: Term, node: Node, layer: Layer) -> Expansion | None:
        if layer.window is None:  # its strides and pads are not given, so it must not merge
            return None
        inner = stored = kernels.of_layer(layer)
        bias = layer.new_bias(np.float64)
        if bias is not None and not is_vector(bias, layer.out_axis, layer.out_channels):
            return None
        # The layer reads zeros that its window does not show, as a ConvTranspose with output
        # padding does. The kernel would then be wrong at the borders.
        if layer.reads_zero_padding and not stored.reads_zero_padding:
            return None
        if max(stored.shape, default=1) > 2:  # it may be a dilated kernel, written out with zeros
            if node not in self._used_taps:
                self._used_taps[node] = np.asarray(layer.read_weight().any(axis=(0, 1)))
            inner = kernels.without_zero_taps(stored, self._used_taps[node])
        expansion = self._compose(term, node, inner, ZERO if bias is None else bias)
        if expansion:
            [composed] = expansion.terms
            composed.template = node
            composed.stored_weights += stored.weight_count
            in_pixels = composed.input_size / inner.in_channels
            expansion.cost = cost.of_layer(stored, in_pixels, term.input_size / inner.out_channels)
        return expansion

    def _filter(self, term: Term, node: Node, op: ops.Filter | None) -> Expansion | None:
        """Take a pad, a strided slice or an average pool into the kernel."""
        outer = _image_kernel(term) if op else None
        if op is None or outer is None:
            return None
        if len(op.shape) > outer.rank:  # it covers the channel axis too
            return None
        inner = kernels.uniform(outer.in_channels, op.shape, op.window, outer.rank)
        expansion = self._compose(term, node, inner, ZERO)
        if expansion is None:
            return None
        [composed] = expansion.terms
        composed.accepts_small_input |= op.accepts_small_input
        if op.accepts_small_input and outer.reads_zero_padding:
            expansion.why_invalid = PADDING_AT_BORDER
        expansion.why_invalid = op.why_inexact or expansion.why_invalid
        taps = math.prod(op.shape)
        if taps > 1:
            expansion.cost = cost.of_step(composed.input_size, term.input_size, taps)
        elif inner.total_stride == 1:
            expansion.cost = cost.of_cheap_step(term.input_size)
        else:  # a strided slice reads only what it writes
            expansion.cost = cost.of_step(term.input_size, term.input_size)
        return expansion

    def _compose(
        self, term: Term, node: Node, inner: Kernel, bias: Array, sizes: kernels.Sizes = ()
    ) -> Expansion | None:
        """Expand through a node that computes `inner(x) + bias`. `sizes` overrides those of x."""
        source = node.inputs[0]
        stride = 1 / inner.total_stride if inner.transposed else inner.total_stride
        ratio = cost.size_ratio(source.shape, term.input.shape)
        # Where the shapes do not tell how large x is, estimate it from the channels and strides.
        size = term.input_size * (ratio or inner.in_channels / inner.out_channels * stride)
        own_cost = cost.of_step(size, term.input_size)
        outer = term.kernel
        if outer is None:
            scale = compact(term.scale)
            if not is_vector(scale, inner.channel_axis, inner.out_channels):
                return None
            with_kernel = term.with_first_kernel(kernels.scaled(inner, scale))
            composed = with_kernel.child(source, input_size=size)
            return Expansion(node, [composed], own_cost, shift=lambda: scale * bias)
        if (outer.rank, outer.in_channels) != (inner.rank, inner.out_channels):
            return None
        found = kernels.in_series(inner, outer, sizes or self.sizes(source, inner.rank))
        if found is None:
            return None
        kernel, is_exact = found
        expansion = Expansion(node, [term.child(source, input_size=size, kernel=kernel)], own_cost)
        if bias.any():
            expansion.shift = lambda: along(outer.response(bias), term.out_axis)
            if outer.reads_zero_padding or not all(step.keeps_constants for step in term.steps):
                expansion.why_invalid = BIAS_AT_BORDER
        if not is_exact:
            expansion.why_invalid = PADDING_AT_BORDER
        return expansion

    def _resample(self, term: Term, node: Node, op: ops.Pass) -> Expansion | None:
        """Move a 1×1 kernel before a resize or an average pool."""
        kernel = _image_kernel(term) if op.resamples else None
        if op.resamples is None or kernel is None or not kernel.is_pointwise:
            return None
        axis = kernel.channel_axis
        # `mixes` lists the axes that it works along, and None means all. Channels must be left out.
        if op.mixes is None or axis in op.mixes:
            return None
        if term.kernel is None:
            term = term.with_first_kernel(kernel)
        before = with_channels(node.inputs[0].shape, axis, 1)
        ratio = cost.size_ratio(before, with_channels(node.outputs[0].shape, axis, 1))
        if ratio is None and op.resamples.growth is not None:
            ratio = 1 / op.resamples.growth  # a 2× upsampling of an image has a growth of 4
        # `ratio` is input pixels for each output pixel. If it is unknown, the move is sure to pay
        # only if the kernel joins an earlier layer, and gives that no more channels than it had.
        if ratio is None and kernel.out_channels > kernel.in_channels:
            return None
        return _move_before(term, node, axis, ratio)

    def _rearrange(self, term: Term, node: Node) -> Expansion | None:
        """Expand through an op that only moves numbers. That pays only before a real layer."""
        kernel = term.kernel
        if kernel is None or not term.stored_weights:
            return None
        op = node.op
        source = node.inputs[0]
        axis = kernel.channel_axis
        match op:
            case ops.Take() if op.axis == axis and op.then.mixes == () and not op.then.drops:
                # It only picks channels, as `x[:, :16]` does. `then` says what else happens: an
                # empty `mixes` that no other axis is sliced, and an empty `drops` that none goes.
                channels = source.size_on(axis)
                if channels:
                    inner = kernels.selection(op.indices, channels, kernel.rank)
                    return self._compose(term, node, inner, ZERO)
            case ops.Shuffle() if not op.to_space and not kernel.in_channels % op.block**2:
                # A SpaceToDepth turns each square of `block` by `block` pixels into channels.
                channels = kernel.in_channels // op.block**2
                inner = kernels.space_to_depth(channels, op.block, op.adjacent)
                # `sizes` serves only to test the borders. The real sizes are multiples of the
                # block, and that test gives the same result for every multiple.
                return self._compose(term, node, inner, ZERO, sizes=[op.block] * 2)
            case ops.Concat() if op.axis == axis and kernel.groups == 1 and not term.steps:
                return _split_columns(term, kernel, node)
            case ops.Permute() if kernel.is_pointwise and len(op.order) > kernel.rank:
                return self._relayout(term, node, op.order[axis] - len(op.order))
            case ops.Reshape() if kernel.is_pointwise and self._has_exact_sizes:
                source_axis = matching_axis(term.input.shape, axis, source.shape)
                if source_axis is not None:
                    return self._relayout(term, node, source_axis)
        return None

    def _relayout(self, term: Term, node: Node, axis: int) -> Expansion:
        """Move a 1×1 kernel before a transpose or reshape, whose input has channels on `axis`."""
        expansion = _move_before(term, node, axis, ratio=None)
        if self._has_exact_sizes:
            _cancel_round_trip(expansion.terms[0])
        return expansion


def _image_kernel(term: Term) -> Kernel | None:
    """The term's kernel, or else its scale as one, for channels on the second axis."""
    rank = len(term.input.shape or ()) - 2
    return term.as_kernel(rank) if rank > 0 else term.kernel


def _split_columns(term: Term, kernel: Kernel, concat: Node) -> Expansion | None:
    """A kernel after a Concat is a sum of one kernel for each part."""
    counts = [value.size_on(kernel.channel_axis) or 0 for value in concat.inputs]
    if not all(counts) or sum(counts) != kernel.in_channels:
        return None
    parts = []
    start = 0
    for value, count in zip(concat.inputs, counts, strict=True):
        share = count / kernel.in_channels
        part = term.child(
            value, input_size=share * term.input_size, stored_weights=share * term.stored_weights
        )
        part.kernel = kernels.columns(kernel, start, count)
        part.concat = term.concat or concat
        parts.append(part)
        start += count
    return Expansion(concat, parts, cost.of_cheap_step(term.input_size))


def _move_before(term: Term, node: Node, axis: int, ratio: float | None) -> Expansion:
    """Move a pointwise kernel before a step, whose input has its channels on `axis`.

    That input has `ratio` times as many pixels. With None, for another layout or an unknown size,
    the kernel cannot become a layer there: it can only join one that it meets further back.
    """
    kernel = term.kernel
    assert kernel is not None
    source = node.inputs[0]
    pixels = term.output_pixels * (ratio or 1)
    step = Step(
        node,
        in_axis=axis,
        out_axis=kernel.channel_axis,
        in_pixels=pixels,
        out_pixels=term.output_pixels,
        is_known_resampling=bool(ratio),
        template=term.template,
    )
    moved = term.child(
        source,
        input_size=pixels * kernel.in_channels,
        kernel=kernels.with_rank(kernel, -1 - axis),
        output_shape=with_channels(source.shape, axis, kernel.out_channels),
        output_pixels=pixels,
        steps=(step, *term.steps),
        template=term.template if ratio else None,
    )
    return Expansion(node, [moved], step.cost(kernel.in_channels))


def _cancel_round_trip(term: Term) -> None:
    """Drop the first steps if together they change nothing, such as NCHW → NHWC → NCHW."""
    axis = term.steps[0].in_axis
    start = with_channels(term.input.shape, axis, 1)
    if start is None or None in start:
        return
    for count, step in enumerate(takewhile(lambda step: step.keeps_pixel_order, term.steps), 1):
        result = step.node.outputs[0]
        if _has_shape_readers(result) and not shape_follows(result, term.input):
            return
        end = with_channels(result.shape, step.out_axis, 1)
        if step.template and (step.out_axis, end) == (axis, start):
            term.template = step.template
            term.steps = term.steps[count:]
            return


def may_replace(node: Node, root: Node) -> bool:
    """Whether a merge that ends at `root` may replace the node. Not if an earlier merge made it.

    A PyTorch module has a node for each time that it ran, and `calls` lists them. The node's module
    must have run as often as the root's.
    """
    return node.kind != MERGED and len(node.calls) == len(root.calls)


def _may_expand(node: Node, root: Node) -> bool:
    """Whether terms may look back through the node."""
    if len(node.outputs) != 1 or not may_replace(node, root):
        return False
    if any(value.precision is not root.outputs[0].precision for value in node.inputs):
        return False
    if node is root:
        return True
    result = node.outputs[0]
    if result.pinned:  # the value must not change or go, for example because it is a model output
        return False
    if not isinstance(node.op, Layer | ops.Affine | ops.Sum):
        return True  # a pad, a slice or the like may stay for its other readers
    # With a second reader, the node would stay, and its arithmetic would be done twice.
    readers = (reader for reader in result.readers if not reads_only_shape(reader, root))
    return len(list(islice(readers, 2))) == 1


def reads_only_shape(node: Node, root: Node) -> bool:
    """Whether the node reads a shape, and could get it from another value."""
    return isinstance(node.op, ops.ShapeOnly) and len(node.inputs) == 1 and may_replace(node, root)


def _has_shape_readers(value: Value) -> bool:
    """Whether one of the value's first few readers reads only its shape.

    To look at all would be slow. `MAX_DEPTH` is only a handy bound, since the shape readers are
    checked in full when the merge is built.
    """
    return any(isinstance(reader.op, ops.ShapeOnly) for reader in value.readers[:MAX_DEPTH])


def shape_follows(value: Value, earlier: Value) -> bool:
    """Whether each size of `value` is fixed, or is a size of `earlier`."""
    if value.shape is None or None in value.shape:
        return False
    return all(isinstance(size, int) or size in (earlier.shape or ()) for size in value.shape)


def with_channels(shape: Shape | None, axis: int, channels: int) -> Shape | None:
    """The shape with `channels` as its size on `axis`."""
    if shape is None or len(shape) < -axis:
        return None
    sizes = list(shape)
    sizes[axis] = channels
    return tuple(sizes)
