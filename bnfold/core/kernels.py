"""The algebra of convolution kernels: two in series make one, and so do several side by side.

Along each spatial axis a convolution reads its input at `stride * output + tap`, and zeros outside
the input. Its *taps* are `dilation * index - pad_begin`: -1, 0 and 1 for a padded 3×3 kernel. A
Linear is a kernel with no spatial axes, and a pad, slice or average pool is one with fixed weights.

    side by side:  kernels with equal strides and output sizes add tap by tap
    in series:     tap = inner_stride * outer_tap + inner_tap, and the weights multiply

A transposed convolution writes its output at `stride * input + tap`, so the same formulas hold
with inner and outer exchanged.

A *merge* uses this to replace several layers, such as RepVGG's parallel branches, by one.
The search for merges builds many kernels and discards most, so a weight is computed only when read.

A `Layer` is a model's Conv or Linear, and a `Window` its strides, dilations and pads.
`along(vector, axis)` lays a vector along an axis, counted from the end, for broadcasting.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.layer import Layer, Window

Sizes = Sequence[int | None]
"""The input's size on each spatial axis, or None where it may vary."""


class Axis(NamedTuple):
    """A kernel along one spatial axis. By default it maps each pixel to the same pixel."""

    taps: range = range(1)
    stride: int = 1
    overhang: int = 0
    """`pad_end - taps[-1]`. With the stride, it decides the output's size, whatever the taps are.

    It is 0 if stride 1 would keep the size, and -2 for a kernel of 3 without padding.
    """

    @property
    def pad_begin(self) -> int:
        return -self.taps[0]

    @property
    def pad_end(self) -> int:
        return self.overhang + self.taps[-1]


@dataclass(frozen=True, slots=True)
class Kernel:
    """A convolution without its bias. Its pads may be negative, which crops the input."""

    out_channels: int
    in_channels: int
    groups: int
    axes: tuple[Axis, ...]
    read_weight: Callable[[], Array]
    """Gives it in float64, as (out_channels, in_channels / groups, *shape) even if transposed."""
    transposed: bool = False

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.taps) for axis in self.axes)

    @property
    def channel_axis(self) -> int:
        """Counted from the end."""
        return -1 - len(self.axes)

    @property
    def weight_count(self) -> int:
        return self.out_channels * self.in_channels // self.groups * math.prod(self.shape)

    @property
    def total_stride(self) -> int:
        return math.prod(axis.stride for axis in self.axes)

    @property
    def is_pointwise(self) -> bool:
        """Whether it maps each pixel to the same pixel, as a 1×1 Conv or a Linear does."""
        return self.axes == (Axis(),) * self.rank

    @property
    def reads_zero_padding(self) -> bool:
        """Whether some outputs read padding, or the gaps of a transposed convolution."""
        if self.transposed:
            return not self.is_pointwise
        return any(axis.pad_begin > 0 or axis.pad_end > 0 for axis in self.axes)

    def output_size(self, axis: Axis, size: int) -> int:
        if self.transposed:
            return axis.stride * (size - 1) + 1 - axis.overhang
        return (size - 1 + axis.overhang) // axis.stride + 1

    def response(self, constant: Array) -> Array:
        """The output for an input that is one number per channel. Wrong near zero padding."""
        shape = self.groups, self.out_channels // self.groups, self.in_channels // self.groups, -1
        by_group = to_vector(constant, self.in_channels).reshape(self.groups, -1)
        weight = self.read_weight().reshape(shape)
        return np.asarray(np.einsum("goik,gi->go", weight, by_group)).ravel()


def _axes(shape: Sequence[int], window: Window) -> tuple[Axis, ...]:
    axes = []
    for size, stride, dilation, begin, end in zip(shape, *window, strict=True):
        taps = range(-begin, dilation * size - begin, dilation)
        axes.append(Axis(taps, stride, end - taps[-1]))
    return tuple(axes)


def of_layer(layer: Layer) -> Kernel:
    """The kernel of a layer that has a window, with the scales that are folded into it so far."""
    assert layer.window is not None

    def read() -> Array:
        weight = layer.gain * layer.new_weight(np.float64)  # `gain` is a Gemm's alpha, or else 1
        return _exchange_channels(weight, layer.groups) if layer.inputs_first else weight

    # `inputs_first` is the weight layout of a transposed convolution, and of some matrix products.
    axes = _axes(layer.weight_shape[2:], layer.window)
    kernel = Kernel(layer.out_channels, layer.in_channels, layer.groups, axes, read)
    return replace(kernel, transposed=layer.inputs_first and not kernel.is_pointwise)


def as_layer(kernel: Kernel, shift: Array, like: Layer) -> Layer:
    """The layer that computes `kernel(x) + shift`, in the number type of `like`."""
    window = Window(
        strides=tuple(axis.stride for axis in kernel.axes),
        dilations=tuple(axis.taps.step for axis in kernel.axes),
        pads_begin=tuple(axis.pad_begin for axis in kernel.axes),
        pads_end=tuple(axis.pad_end for axis in kernel.axes),
    )
    bias = along(to_vector(shift, kernel.out_channels), kernel.channel_axis)
    layer = Layer(
        read_weight=kernel.read_weight,
        weight_shape=(kernel.out_channels, kernel.in_channels // kernel.groups, *kernel.shape),
        bias=bias if shift.any() else None,
        precision=like.precision,
        groups=kernel.groups,
        in_axis=kernel.channel_axis,
        out_axis=kernel.channel_axis,
        reads_zero_padding=kernel.reads_zero_padding,
        bias_slot=like.bias_slot,  # whether it can have a bias, and if that takes an extra Add
        window=window,
    )
    if kernel.transposed:
        layer.inputs_first = True
        layer.read_weight = lambda: _exchange_channels(kernel.read_weight(), kernel.groups)
        layer.weight_shape = kernel.in_channels, kernel.out_channels // kernel.groups, *kernel.shape
    return layer


def _exchange_channels(weight: Array, groups: int) -> Array:
    """Turn (a, b / groups, *shape) into (b, a / groups, *shape)."""
    rows, columns, *shape = weight.shape
    by_group = weight.reshape(groups, rows // groups, columns, *shape)
    return by_group.swapaxes(1, 2).reshape(groups * columns, rows // groups, *shape)


def diagonal(scale: Array, channels: int, rank: int) -> Kernel:
    """The kernel that multiplies each channel by its scale."""
    weight = along(to_vector(scale, channels), -2 - rank)
    return _depthwise(channels, (Axis(),) * rank, lambda: weight)


def _depthwise(channels: int, axes: tuple[Axis, ...], read: Callable[[], Array]) -> Kernel:
    return Kernel(channels, channels, groups=channels, axes=axes, read_weight=read)


def uniform(channels: int, shape: tuple[int, ...], window: Window, rank: int) -> Kernel:
    """The mean of each channel over a window on the last axes. With one tap, a pad or a slice."""
    missing = rank - len(shape)

    def read() -> Array:
        return np.full((channels, 1, *[1] * missing, *shape), 1 / math.prod(shape))

    return _depthwise(channels, (Axis(),) * missing + _axes(shape, window), read)


def selection(indices: Array, channels: int, rank: int) -> Kernel:
    """The kernel that picks these channels, in this order."""

    def read() -> Array:
        weight = np.zeros((len(indices), channels, *(1,) * rank))
        weight[np.arange(len(indices)), indices] = 1
        return weight

    return Kernel(len(indices), channels, groups=1, axes=(Axis(),) * rank, read_weight=read)


def space_to_depth(channels: int, block: int, adjacent: bool) -> Kernel:
    """The kernel that moves each square of pixels into channels.

    If `adjacent`, the pixels of one square become neighbouring channels, as in `pixel_unshuffle`.
    """
    outputs = channels * block**2

    def read() -> Array:
        if adjacent:
            return np.eye(outputs).reshape(outputs, channels, block, block)
        return np.eye(outputs).reshape(outputs, block, block, channels).transpose(0, 3, 1, 2)

    axis = Axis(taps=range(block), stride=block, overhang=1 - block)
    return Kernel(outputs, channels, groups=1, axes=(axis, axis), read_weight=read)


def scaled(kernel: Kernel, scale: Array) -> Kernel:
    """The kernel followed by a scale for each output channel."""
    factors = along(to_vector(scale, kernel.out_channels), -2 - kernel.rank)
    return replace(kernel, read_weight=lambda: factors * kernel.read_weight())


def columns(kernel: Kernel, start: int, count: int) -> Kernel:
    """The part of an ungrouped kernel that reads these input channels."""
    return replace(
        kernel,
        in_channels=count,
        read_weight=lambda: kernel.read_weight()[:, start : start + count],
    )


def with_rank(kernel: Kernel, rank: int) -> Kernel:
    """A pointwise kernel for a tensor with another number of spatial axes."""
    shape = kernel.out_channels, -1, *(1,) * rank
    return replace(
        kernel, axes=(Axis(),) * rank, read_weight=lambda: kernel.read_weight().reshape(shape)
    )


def without_zero_taps(kernel: Kernel, is_used: Array) -> Kernel:
    """Drop the taps where `is_used` is false. A kernel with zeros between its taps gets dilated."""
    if is_used.all() or not is_used.any() or kernel.transposed:
        return kernel
    axes = []
    for axis, indices in zip(kernel.axes, np.nonzero(is_used), strict=True):
        used = [axis.taps[index] for index in np.unique(indices)]
        # No layer takes negative padding, so keep an unused first or last tap to avoid it.
        if used[0] > 0:
            used.insert(0, axis.taps[0])
        if axis.overhang + used[-1] < 0:
            used.append(axis.taps[-1])
        axes.append(axis._replace(taps=_covering([range(tap, tap + 1) for tap in used])))
    place = _place([axis.taps for axis in axes], kernel.axes)
    return replace(kernel, axes=tuple(axes), read_weight=lambda: kernel.read_weight()[:, :, *place])


def _covering(ranges: Sequence[range]) -> range:
    """The shortest evenly spaced run of taps that holds all of these."""
    first = min(taps[0] for taps in ranges)
    last = max(taps[-1] for taps in ranges)
    step = math.gcd(*(tap - first for taps in ranges for tap in taps[:2]))
    return range(first, last + 1, step or 1)


def _place(ranges: Sequence[range], axes: Sequence[Axis]) -> list[slice]:
    """Where some taps, a range for each axis, lie in the weight of a kernel with these axes."""
    place = []
    for taps, axis in zip(ranges, axes, strict=True):
        step = max(taps.step // axis.taps.step, 1)
        place.append(slice(axis.taps.index(taps[0]), axis.taps.index(taps[-1]) + 1, step))
    return place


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
    # Along each axis, the sum needs the taps of all the kernels.
    axes = tuple(
        alike[0]._replace(taps=_covering([axis.taps for axis in alike]))
        for alike in zip(*(kernel.axes for kernel in kernels), strict=True)
    )

    def read() -> Array:
        total = np.zeros(
            (first.out_channels, first.in_channels // groups, *(len(a.taps) for a in axes))
        )
        for kernel in kernels:
            place = _place([axis.taps for axis in kernel.axes], axes)
            total[:, :, *place] += _regrouped(kernel.read_weight(), kernel.groups, groups)
        return total

    return replace(first, groups=groups, axes=axes, read_weight=read)


def in_series(inner: Kernel, outer: Kernel, sizes: Sizes) -> tuple[Kernel, bool] | None:
    """One kernel for `outer(inner(x))`, and whether it is also right at the borders.

    The result is None if one is transposed and the other is an ordinary strided convolution.
    """
    transposed = inner.transposed or outer.transposed
    if transposed:
        if any(kernel.total_stride > 1 and not kernel.transposed for kernel in (inner, outer)):
            return None
        inner = _as_transposed(inner)
        outer = _as_transposed(outer)
        sizes = [None] * inner.rank
    # The result is a sum of copies of one kernel, `fine`: one for each tap of the other, `coarse`,
    # multiplied by that tap's weight and offset by `fine.stride * tap`.
    coarse, fine = (inner, outer) if transposed else (outer, inner)
    pairs = list(zip(coarse.axes, fine.axes, strict=True))
    axes = tuple(_axis_in_series(*pair) for pair in pairs)
    groups = math.gcd(inner.groups, outer.groups)

    def read() -> Array:
        total = np.zeros(
            (outer.out_channels, inner.in_channels // groups, *(len(a.taps) for a in axes))
        )
        coarse_weight = coarse.read_weight()
        fine_weight = fine.read_weight()
        for index in np.ndindex(coarse.shape):
            copy = [
                _copy_at(coarse_axis.taps[position], fine_axis)
                for position, (coarse_axis, fine_axis) in zip(index, pairs, strict=True)
            ]
            tap = coarse_weight[:, :, *index].reshape(coarse.out_channels, -1, *(1,) * inner.rank)
            if transposed:
                product = _product(fine_weight, outer.groups, tap, inner.groups)
            else:
                product = _product(tap, outer.groups, fine_weight, inner.groups)
            total[:, :, *_place(copy, axes)] += product
        return total

    is_exact = all(_keeps_border(*pair, size) for pair, size in zip(pairs, sizes, strict=True))
    return Kernel(outer.out_channels, inner.in_channels, groups, axes, read, transposed), is_exact


def _as_transposed(kernel: Kernel) -> Kernel:
    """A convolution of stride 1 is a transposed one with its taps reversed."""
    if kernel.transposed:
        return kernel
    axes = tuple(
        Axis(range(-taps[-1], 1 - taps[0], taps.step), stride, -overhang)
        for taps, stride, overhang in kernel.axes
    )
    spatial = tuple(range(2, 2 + kernel.rank))
    return replace(
        kernel,
        axes=axes,
        read_weight=lambda: np.flip(kernel.read_weight(), spatial),
        transposed=True,
    )


def _copy_at(coarse_tap: int, fine: Axis) -> range:
    """The taps of the copy of `fine` that belongs to one tap of the coarse kernel."""
    offset = fine.stride * coarse_tap
    return range(fine.taps.start + offset, fine.taps.stop + offset, fine.taps.step)


def _axis_in_series(coarse: Axis, fine: Axis) -> Axis:
    taps = _covering([_copy_at(tap, fine) for tap in coarse.taps])
    return Axis(taps, fine.stride * coarse.stride, fine.stride * coarse.overhang + fine.overhang)


def _keeps_border(coarse: Axis, fine: Axis, size: int | None) -> bool:
    """Whether the joined kernel is right where `coarse` reads its zero padding.

    In place of those zeros, the joined kernel uses what `fine` would give beyond the ends of its
    output. That is zero only if `fine` would read nothing but its own padding there.
    """
    if coarse.pad_begin > 0 and fine.taps[-1] >= fine.stride:
        return False
    if coarse.pad_end <= 0:
        return True
    if size is None:
        return fine.overhang >= fine.pad_begin
    outputs = (size - 1 + fine.overhang) // fine.stride + 1
    return fine.stride * outputs - fine.pad_begin >= size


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


def for_one_layer(kernels: Sequence[Kernel], sizes: Sizes) -> Kernel | None:
    """The sum of the kernels, with pads that a layer accepts. None if it needs negative pads.

    End pads that give the same output size give the same output. Of those, this prefers one equal
    to the pad at the beginning.
    """
    total = side_by_side(kernels)
    if any(axis.pad_begin < 0 for axis in total.axes):
        return None
    if total.transposed:  # a negative end is output padding, which must be under the stride
        return total if all(-axis.pad_end < axis.stride for axis in total.axes) else None
    axes = []
    for position, (axis, size) in enumerate(zip(total.axes, sizes, strict=True)):
        overhangs = [kernel.axes[position].overhang for kernel in kernels]
        if size is not None:  # then `stride` different overhangs give the same output size
            least = axis.stride * (total.output_size(axis, size) - 1) + 1 - size
            overhangs += range(least, least + axis.stride)
        options = [axis._replace(overhang=overhang) for overhang in overhangs]
        options = [option for option in options if option.pad_end >= 0]
        if not options:
            return None
        axes.append(min(options, key=lambda option: option.pad_end != option.pad_begin))
    return replace(total, axes=tuple(axes))
