"""Compare a tensor with the original's, as a whole or channel by channel.

Rounding errors scale with a tensor's largest values, not with each element. So floats agree when

    max|expected - actual| <= atol + rtol * max|expected|

where the maxima are taken over the whole tensor, or over each channel on its own. NaN and infinite
values must be the same in both tensors. Integers, booleans and strings must be equal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.core.arrays import Array


@dataclass(frozen=True, slots=True)
class Difference:
    """How far a tensor is from the original's.

    Attributes:
        error: The largest difference, as a share of the largest value. If a channel fails, both
            are that channel's. For integers it is the share of elements that differ. It is None if
            the difference is not a number: a NaN, or another shape.
        tolerance: The largest error that would have passed.
        problem: None if the tensors agree. Otherwise the rest of a sentence about the tensor.
    """

    error: float | None
    tolerance: float
    problem: str | None = None


def compare(
    expected: Array,
    actual: Array,
    rtol: float,
    atol: float = 0.0,
    channel_axes: Sequence[int] = (),
    rounding: Array | None = None,
) -> Difference:
    """Compare two arrays. Convert bfloat16 to float32 first.

    Args:
        expected: What the original model computed.
        actual: What the other model computed.
        rtol: The difference allowed, as a share of the largest value.
        atol: An absolute difference that is allowed on top of that.
        channel_axes: Each slice along each of these axes is judged against its own largest value.
            Axes that the arrays lack are ignored. With none, the arrays are judged as a whole.
        rounding: How far rounding alone moves each element. That much is allowed as well.

    Example:
        >>> expected = np.array([[100.0, 0.01]])
        >>> actual = np.array([[100.0, 0.011]])
        >>> compare(expected, actual, 1e-4).problem is None
        True
        >>> compare(expected, actual, 1e-4, channel_axes=[1]).error  # doctest: +ELLIPSIS
        0.09...
    """
    if expected.shape != actual.shape:
        problem = f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        return Difference(None, rtol, problem)
    if (expected.dtype.kind == "f") != (actual.dtype.kind == "f"):
        rounding = None  # a float's last bits always move, which would excuse any integer
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        return _compare_exactly(expected, actual, rounding)

    gaps = distance(expected, actual)
    sizes = np.abs(expected, dtype=gaps.dtype)
    if not math.isfinite(gaps.max(initial=0)):
        finite = np.isfinite(expected)
        same_elsewhere = np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
        if not same_elsewhere or not np.isfinite(actual[finite]).all():
            return Difference(None, rtol, "has other NaN or infinite values than the original")
        gaps = np.where(finite, gaps, 0)
        sizes = np.where(finite, sizes, 0)

    largest = float(sizes.max(initial=0))
    largest_gap = float(gaps.max(initial=0))
    if largest_gap == 0:
        return Difference(0.0, rtol)
    axes = {axis % gaps.ndim for axis in channel_axes if -gaps.ndim <= axis < gaps.ndim}
    if axes:
        # An element that is equal in both, such as a mask's -1e9, must not excuse its neighbours.
        differs = gaps > 0
        sizes *= differs
        if rounding is not None:
            rounding = np.where(differs, rounding, 0)

    most_allowed = math.inf
    slicings: Sequence[int | None] = sorted(axes) or (None,)
    for axis in slicings:
        gap = _maxima(gaps, axis)
        size = _maxima(sizes, axis)
        allowed = atol + rtol * size
        if rounding is not None:
            allowed += _maxima(rounding, axis)
        worst = int(np.argmax(gap - allowed))
        if gap[worst] > allowed[worst]:
            where = "" if axis is None else f" at index {worst} of axis {axis}"
            return _failure(gap[worst], allowed[worst], size[worst] or gap[worst], where)
        most_allowed = min(most_allowed, float(allowed.max()))
    unit = largest or largest_gap
    return Difference(largest_gap / unit, most_allowed / unit)


def distance(first: Array, second: Array) -> Array:
    """The absolute difference of each element, in float32 or a wider type."""
    wide = np.result_type(first, second, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.asarray(np.subtract(first, second, dtype=wide))
    np.abs(gaps, out=gaps)
    return gaps


def _compare_exactly(expected: Array, actual: Array, rounding: Array | None) -> Difference:
    unequal = np.asarray(expected != actual)
    if rounding is not None:
        unequal &= rounding == 0  # a last bit can tip an ArgMax at a near tie
    count = int(np.count_nonzero(unequal))
    if count == 0:
        return Difference(0.0, 0.0)
    return Difference(count / expected.size, 0.0, f"differs in {count} of {expected.size} elements")


def _maxima(array: Array, axis: int | None) -> Array:
    """The largest value of each slice along an axis, or of the whole array."""
    if axis is None:
        return np.array([array.max()], np.float64)
    # Two reductions over contiguous blocks are much faster than one over several axes.
    blocks = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    return np.asarray(blocks.max(axis=0).max(axis=1), np.float64)


def _failure(gap: float, allowed: float, size: float, where: str) -> Difference:
    error = float(gap / size)
    tolerance = float(allowed / size)
    problem = f"differs by {error:.1e}{where}, over the tolerance of {tolerance:.1e}"
    return Difference(error, tolerance, problem)
