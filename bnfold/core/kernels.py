"""The algebra of convolution kernels: two in series make one, and so do several side by side.

Along each spatial axis a convolution reads its input at `stride * output + tap`, and zeros outside
the input. Its taps are `dilation * index - pad_begin`. A Linear is a kernel with no spatial axes.

    side by side:  kernels with equal strides and output sizes add tap by tap
    in series:     tap = inner_stride * outer_tap + inner_tap, and the weights multiply

A transposed convolution writes its output at `stride * input + tap`, so the same formulas hold
with inner and outer exchanged.

Weights are computed only when they are read, so a kernel costs nothing to build and discard.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.layer import Layer, Window

Sizes = Sequence[int | None]
"""The input's size on each spatial axis, or None where it may vary."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """A convolution without its bias. Its pads may be negative, which crops the input."""

    outputs: int
    inputs: int
    groups: int
    shape: tuple[int, ...]
    """The number of taps on each spatial axis."""
    window: Window
    read: Callable[[], Array]
    """Gives the weight in float64, as (outputs, inputs / groups, *shape), transposed or not."""
    transposed: bool = False

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.shape)

    @property
    def channel_axis(self) -> int:
        return -1 - self.rank

    @property
    def weight_count(self) -> int:
        return self.outputs * self.inputs // self.groups * math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        """Whether it maps each pixel to the same pixel, as a 1×1 Conv or a Linear does."""
        pads = self.window.pads_begin + self.window.pads_end
        return math.prod(self.shape + self.window.strides) == 1 and not any(pads)

    @property
    def reads_zeros(self) -> bool:
        """Whether some outputs read padding, or the gaps of a transposed convolution."""
        if self.transposed:
            return not self.is_pointwise
        return any(pad > 0 for pad in self.window.pads_begin + self.window.pads_end)

    def taps(self, axis: int) -> range:
        first = -self.window.pads_begin[axis]
        step = self.window.dilations[axis]
        return range(first, first + step * self.shape[axis], step)

    def overhang(self, axis: int) -> int:
        """The end padding less the last tap. With the stride, it decides the output's size."""
        return self.window.pads_end[axis] - self.taps(axis)[-1]

    def output_size(self, axis: int, size: int) -> int:
        stride = self.window.strides[axis]
        if self.transposed:
            return stride * (size - 1) + 1 - self.overhang(axis)
        return (size - 1 + self.overhang(axis)) // stride + 1

    def response(self, constant: Array) -> Array:
        """The output for an input that is one number per channel. Wrong where `reads_zeros`."""
        weight = self.read().reshape(self.groups, self.outputs // self.groups, -1, self._tap_count)
        by_group = to_vector(constant, self.inputs).reshape(self.groups, -1)
        return np.asarray(np.einsum("goik,gi->go", weight, by_group)).ravel()

    @property
    def _tap_count(self) -> int:
        return math.prod(self.shape)


def _pointwise_window(rank: int) -> Window:
    return Window((1,) * rank, (1,) * rank, (0,) * rank, (0,) * rank)


def of_layer(layer: Layer) -> Kernel:
    """The kernel of a layer that has a window, with the folds made so far."""
    assert layer.window is not None
    shape = layer.weight_shape[2:]

    def read() -> Array:
        weight = layer.gain * layer.new_weight(np.float64)
        return exchange_channels(weight, layer.groups) if layer.inputs_first else weight

    kernel = Kernel(layer.out_channels, layer.in_channels, layer.groups, shape, layer.window, read)
    return replace(kernel, transposed=layer.inputs_first and not kernel.is_pointwise)


def exchange_channels(weight: Array, groups: int) -> Array:
    """Turn (a, b / groups, *shape) into (b, a / groups, *shape)."""
    rows, columns, *shape = weight.shape
    by_group = weight.reshape(groups, rows // groups, columns, *shape)
    return by_group.swapaxes(1, 2).reshape(groups * columns, rows // groups, *shape)


def diagonal(scale: Array, channels: int, rank: int) -> Kernel:
    """The kernel that multiplies each channel by its scale."""
    weight = along(to_vector(scale, channels), -2 - rank)
    return Kernel(
        channels, channels, channels, (1,) * rank, _pointwise_window(rank), lambda: weight
    )


def uniform(channels: int, shape: tuple[int, ...], window: Window, rank: int) -> Kernel:
    """The mean of each channel over a window on the last axes. With one tap, a pad or a slice."""
    missing = rank - len(shape)
    shape = (1,) * missing + shape
    parts = zip(_pointwise_window(missing), window, strict=True)
    window = Window(*(leading + own for leading, own in parts))

    def read() -> Array:
        return np.full((channels, 1, *shape), 1 / math.prod(shape))

    return Kernel(channels, channels, channels, shape, window, read)


def selection(indices: Array, channels: int, rank: int) -> Kernel:
    """The kernel that picks these channels, in this order."""

    def read() -> Array:
        weight = np.zeros((len(indices), channels, *(1,) * rank))
        weight[np.arange(len(indices)), indices] = 1
        return weight

    return Kernel(len(indices), channels, 1, (1,) * rank, _pointwise_window(rank), read)


def space_to_depth(channels: int, block: int, adjacent: bool) -> Kernel:
    """The kernel that moves each square of pixels into channels, as `ops.Shuffle` describes."""
    outputs = channels * block**2

    def read() -> Array:
        if adjacent:
            return np.eye(outputs).reshape(outputs, channels, block, block)
        return np.eye(outputs).reshape(outputs, block, block, channels).transpose(0, 3, 1, 2)

    window = _pointwise_window(2)._replace(strides=(block, block))
    return Kernel(outputs, channels, 1, (block, block), window, read)


def scaled(kernel: Kernel, scale: Array) -> Kernel:
    """The kernel followed by a scale for each output channel."""
    factors = along(to_vector(scale, kernel.outputs), -2 - kernel.rank)
    return replace(kernel, read=lambda: factors * kernel.read())


def columns(kernel: Kernel, start: int, count: int) -> Kernel:
    """The part of an ungrouped kernel that reads these input channels."""
    return replace(kernel, inputs=count, read=lambda: kernel.read()[:, start : start + count])


def with_rank(kernel: Kernel, rank: int) -> Kernel:
    """A pointwise kernel for a tensor with another number of spatial axes."""
    shape = (1,) * rank

    def read() -> Array:
        return kernel.read().reshape(kernel.outputs, -1, *shape)

    return replace(kernel, shape=shape, window=_pointwise_window(rank), read=read)


def without_zero_taps(kernel: Kernel, stored: Array) -> Kernel:
    """Drop the taps at which the `stored` weight is all zeros: a stuffed kernel becomes dilated."""
    is_used = stored.any(axis=(0, 1))
    if is_used.all() or not is_used.any() or kernel.transposed:
        return kernel
    kept = []
    for axis in range(kernel.rank):
        taps = kernel.taps(axis)
        used = [taps[index] for index in np.unique(np.nonzero(is_used)[axis])]
        # No layer takes negative padding, so an end of the kernel stays if it would leave that.
        if used[0] > 0:
            used.insert(0, taps[0])
        if kernel.overhang(axis) + used[-1] < 0:
            used.append(taps[-1])
        kept.append(_covering([range(tap, tap + 1) for tap in used]))
    place = [_place(taps, kernel.taps(axis)) for axis, taps in enumerate(kept)]
    return replace(_with_taps(kernel, kept), read=lambda: kernel.read()[:, :, *place])


def _covering(ranges: Sequence[range]) -> range:
    """The shortest evenly spaced run of taps that holds all of these."""
    first = min(taps[0] for taps in ranges)
    last = max(taps[-1] for taps in ranges)
    step = math.gcd(*(tap - first for taps in ranges for tap in taps[:2]))
    return range(first, last + 1, step or 1)


def _place(taps: range, within: range) -> slice:
    step = max(taps.step // within.step, 1)
    return slice(within.index(taps[0]), within.index(taps[-1]) + 1, step)


def _with_taps(kernel: Kernel, taps: Sequence[range]) -> Kernel:
    """A kernel with other taps, and the same strides and output size. Its `read` must be set."""
    window = Window(
        kernel.window.strides,
        tuple(run.step for run in taps),
        tuple(-run[0] for run in taps),
        tuple(kernel.overhang(axis) + run[-1] for axis, run in enumerate(taps)),
    )
    return replace(kernel, shape=tuple(map(len, taps)), window=window)


def _regrouped(weight: Array, groups: int, fewer: int) -> Array:
    """The same weight for `fewer` groups, with zeros between the old groups."""
    if groups == fewer:
        return weight
    outputs, width, *shape = weight.shape
    wide = np.zeros((outputs, width * groups // fewer, *shape))
    rows = np.arange(outputs)[:, None]
    first_input = rows // (outputs // groups) * width
    wide[rows, (first_input + np.arange(width)) % wide.shape[1]] = weight
    return wide


def side_by_side(kernels: Sequence[Kernel]) -> Kernel:
    """The sum of kernels that read one input, and agree in strides and output size."""
    first = kernels[0]
    if len(kernels) == 1:
        return first
    groups = math.gcd(*(kernel.groups for kernel in kernels))
    taps = [_covering([kernel.taps(axis) for kernel in kernels]) for axis in range(first.rank)]

    def read() -> Array:
        total = np.zeros((first.outputs, first.inputs // groups, *map(len, taps)))
        for kernel in kernels:
            place = [_place(kernel.taps(axis), run) for axis, run in enumerate(taps)]
            total[:, :, *place] += _regrouped(kernel.read(), kernel.groups, groups)
        return total

    return replace(_with_taps(first, taps), groups=groups, read=read)


def _as_transposed(kernel: Kernel) -> Kernel | None:
    """A convolution of stride 1 is a transposed one with its taps reversed."""
    if kernel.transposed:
        return kernel
    if math.prod(kernel.window.strides) > 1:
        return None
    axes = range(kernel.rank)
    window = kernel.window._replace(
        pads_begin=tuple(kernel.taps(axis)[-1] for axis in axes),
        pads_end=tuple(-kernel.overhang(axis) - kernel.taps(axis)[0] for axis in axes),
    )
    spatial = tuple(range(2, 2 + kernel.rank))
    return replace(
        kernel, window=window, read=lambda: np.flip(kernel.read(), spatial), transposed=True
    )


def in_series(inner: Kernel, outer: Kernel, sizes: Sizes) -> tuple[Kernel, bool] | None:
    """One kernel for `outer(inner(x))`, and whether it is also right at the borders.

    There is none for a transposed and a strided convolution.
    """
    # `coarse` is the kernel whose taps are spread apart by the stride of `fine`.
    coarse = outer
    fine = inner
    if inner.transposed or outer.transposed:
        first = _as_transposed(inner)
        second = _as_transposed(outer)
        if first is None or second is None:
            return None
        inner = first
        outer = second
        coarse = inner
        fine = outer
        sizes = [None] * inner.rank
    frame = _frame_in_series(coarse, fine)
    groups = math.gcd(inner.groups, outer.groups)

    def read() -> Array:
        total = np.zeros((outer.outputs, inner.inputs // groups, *frame.shape))
        coarse_weight = coarse.read()
        fine_weight = fine.read()
        for index in np.ndindex(coarse.shape):
            place = []
            for axis, position in enumerate(index):
                offset = fine.window.strides[axis] * coarse.taps(axis)[position]
                taps = fine.taps(axis)
                moved = range(taps.start + offset, taps.stop + offset, taps.step)
                place.append(_place(moved, frame.taps(axis)))
            tap = coarse_weight[:, :, *index].reshape(coarse.outputs, -1, *(1,) * inner.rank)
            if frame.transposed:
                total[:, :, *place] += _product(fine_weight, outer.groups, tap, inner.groups)
            else:
                total[:, :, *place] += _product(tap, outer.groups, fine_weight, inner.groups)
        return total

    kernel = replace(frame, outputs=outer.outputs, inputs=inner.inputs, groups=groups, read=read)
    is_exact = all(_keeps_border(coarse, fine, axis, size) for axis, size in enumerate(sizes))
    return kernel, is_exact


def _frame_in_series(coarse: Kernel, fine: Kernel) -> Kernel:
    """The taps, strides and pads of two kernels in series."""
    shape = []
    strides = []
    dilations = []
    begins = []
    ends = []
    for axis, stride in enumerate(fine.window.strides):
        spread = stride * coarse.window.dilations[axis] * (coarse.shape[axis] - 1)
        reach = fine.window.dilations[axis] * (fine.shape[axis] - 1)
        steps = [stride * coarse.window.dilations[axis]] if spread else []
        steps += [fine.window.dilations[axis]] if reach else []
        dilation = math.gcd(*steps) or 1
        shape.append((spread + reach) // dilation + 1)
        strides.append(stride * coarse.window.strides[axis])
        dilations.append(dilation)
        begins.append(stride * coarse.window.pads_begin[axis] + fine.window.pads_begin[axis])
        ends.append(stride * coarse.window.pads_end[axis] + fine.window.pads_end[axis])
    window = Window(tuple(strides), tuple(dilations), tuple(begins), tuple(ends))
    return replace(coarse, shape=tuple(shape), window=window)


def _keeps_border(coarse: Kernel, fine: Kernel, axis: int, size: int | None) -> bool:
    """Whether `fine`, run on past the ends of its output, gives the zeros that `coarse` pads with.

    It does if it would read nothing but its own padding there.
    """
    taps = fine.taps(axis)
    stride = fine.window.strides[axis]
    if coarse.window.pads_begin[axis] > 0 and taps[-1] >= stride:
        return False
    if coarse.window.pads_end[axis] <= 0:
        return True
    if size is None:
        return fine.overhang(axis) + taps[0] >= 0
    return stride * fine.output_size(axis, size) + taps[0] >= size


def _product(outer: Array, outer_groups: int, inner: Array, inner_groups: int) -> Array:
    """Multiply two weights over the channels between them. One of the two has a single tap."""
    if outer.shape[:2] == (outer_groups, 1):  # depthwise, so it only scales the other
        return np.asarray(outer * inner)
    if inner.shape[:2] == (inner_groups, 1):
        by_group = outer.reshape(outer_groups, -1, *outer.shape[1:])
        product = by_group * inner.reshape(outer_groups, 1, -1, *inner.shape[2:])
        return np.asarray(product.reshape(len(outer), *product.shape[2:]))
    groups = math.gcd(outer_groups, inner_groups)
    outer = _regrouped(outer, outer_groups, groups)
    inner = _regrouped(inner, inner_groups, groups)
    shape = np.broadcast_shapes(outer.shape[2:], inner.shape[2:])
    middle = outer.shape[1]
    # Rows are (output, outer tap) and columns are (input, inner tap), so this is one matmul.
    rows = np.moveaxis(outer, 1, -1).reshape(groups, -1, middle)
    product = rows @ inner.reshape(groups, middle, -1)
    product = product.reshape(len(outer), math.prod(outer.shape[2:]), inner.shape[1], -1)
    return np.asarray(product.swapaxes(1, 2).reshape(len(outer), inner.shape[1], *shape))


def as_layer_pads(kernel: Kernel, sizes: Sizes, alike: Sequence[Kernel]) -> Kernel | None:
    """The kernel with pads that a layer accepts, even ones if possible. None if there are none.

    Any end padding that gives the same output size gives the same output. `alike` are kernels that
    are known to give that size.
    """
    window = kernel.window
    if min(window.pads_begin, default=0) < 0:
        return None
    if kernel.transposed:  # a negative end is output padding, which must be under the stride
        pairs = zip(window.pads_end, window.strides, strict=True)
        return kernel if all(-end < stride for end, stride in pairs) else None
    ends = []
    for axis, size in enumerate(sizes):
        last = kernel.taps(axis)[-1]
        allowed = [other.overhang(axis) + last for other in alike]
        if size is not None:
            least = window.strides[axis] * (kernel.output_size(axis, size) - 1) + last + 1 - size
            allowed += range(least, least + window.strides[axis])
        allowed = [end for end in allowed if end >= 0]
        if not allowed:
            return None
        ends.append(window.pads_begin[axis] if window.pads_begin[axis] in allowed else allowed[0])
    return replace(kernel, window=window._replace(pads_end=tuple(ends)))
