"""Compare a tensor with the original model's, as a whole or channel by channel.

This is how a model with folded BatchNorms is checked against the model that it was made from.
Rounding errors scale with a tensor's largest values, not with each element. So floats agree when

    max|expected - actual| <= atol + rtol * max|expected|

where the maxima are taken over the whole tensor, or over each channel on its own. NaN and infinite
values must be the same in both tensors. Integers, booleans and strings must be equal.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.core.arrays import Array


@dataclass(frozen=True, slots=True)
class Difference:
    """How far a tensor is from the original's.

    Attributes:
        name: The tensor's name.
        error: The largest difference, as a share of the largest value. If a channel fails, both
            are that channel's. For integers it is the share of elements that differ. It is None if
            the difference is not a number: a NaN, or another shape.
        tolerance: The largest error that would have passed.
        problem: None if the tensors agree. Otherwise the rest of a sentence about the tensor.
        region: The name of the changed part of the model that computes the tensor, if that part
            was checked on its own. None if the whole model was compared.
        is_output: Whether the model returns it.
        shapes_differ: Whether the problem is that it has another shape.
    """

    name: str
    error: float | None
    tolerance: float
    problem: str | None = None
    region: str | None = None
    is_output: bool = True
    shapes_differ: bool = False

    def severity(self) -> tuple[bool, float]:
        """A key to sort by: first whether it fails, and then its error."""
        return bool(self.problem), math.inf if self.error is None else self.error


def compare(
    name: str,
    expected: Array,
    actual: Array,
    rtol: float,
    atol: float = 0.0,
    channel_axes: Sequence[int] | None = None,
    rounding: Array | None = None,
    shared_rtol: float = 0.0,
) -> Difference:
    """Compare two values of the tensor `name`. Convert bfloat16 to float32 first.

    Args:
        expected: What the original model computed.
        actual: What the other model computed.
        rtol: The difference allowed, as a share of the largest value.
        atol: An absolute difference that is allowed on top of that.
        channel_axes: Judge each channel along each of these axes against its own largest value,
            counting only the elements that differ. A tensor with none of the axes is one channel.
            None judges the whole tensor against the largest of all its values.
        rounding: How far rounding alone moves each element. That much is allowed as well.
        shared_rtol: Each channel may also be off by this share of the largest value of any channel.
    """
    if expected.shape != actual.shape:
        problem = f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        return Difference(name, error=None, tolerance=rtol, problem=problem, shapes_differ=True)
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        return _compare_exactly(name, expected, actual, rounding)

    gaps = distance(expected, actual)
    magnitudes = np.abs(expected, dtype=gaps.dtype)
    if not math.isfinite(gaps.max(initial=0)):
        finite = np.isfinite(expected)
        same_elsewhere = np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
        if not same_elsewhere or not np.isfinite(actual[finite]).all():
            problem = "has other NaN or infinite values than the original"
            return Difference(name, error=None, tolerance=rtol, problem=problem)
        gaps = np.where(finite, gaps, 0)
        magnitudes = np.where(finite, magnitudes, 0)

    largest_gap = float(gaps.max(initial=0))
    if largest_gap == 0:
        return Difference(name, error=0.0, tolerance=rtol)
    largest = float(magnitudes.max()) or largest_gap  # any gap from all zeros is an error of 1
    if channel_axes is not None:
        # An element that is equal in both, such as a mask's -1e9, must not excuse its neighbours.
        differs = gaps > 0
        magnitudes *= differs
        if rounding is not None:
            rounding = np.where(differs, rounding, 0)

    most_allowed = math.inf
    axes = {axis % gaps.ndim for axis in channel_axes or () if -gaps.ndim <= axis < gaps.ndim}
    slicings: Sequence[int | None] = sorted(axes) or (None,)
    for axis in slicings:
        gap = _maxima(gaps, axis)
        magnitude = _maxima(magnitudes, axis)
        allowed = atol + rtol * magnitude + shared_rtol * magnitude.max()
        if rounding is not None:
            allowed += _maxima(rounding, axis)
        worst = int(np.argmax(gap - allowed))
        if gap[worst] > allowed[worst]:
            scale = magnitude[worst] or gap[worst]
            error = float(gap[worst] / scale)
            tolerance = float(allowed[worst] / scale)
            where = "" if axis is None else f" at index {worst} of axis {axis}"
            problem = f"differs by {error:.1e}{where}, over the tolerance of {tolerance:.1e}"
            return Difference(name, error, tolerance, problem)
        most_allowed = min(most_allowed, float(allowed.max()))
    return Difference(name, error=largest_gap / largest, tolerance=most_allowed / largest)


def distance(first: Array, second: Array) -> Array:
    """The absolute difference of each element, in float32 or a wider type."""
    wide = np.result_type(first, second, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.asarray(np.subtract(first, second, dtype=wide))
    np.abs(gaps, out=gaps)
    return gaps


def _compare_exactly(
    name: str, expected: Array, actual: Array, rounding: Array | None
) -> Difference:
    unequal = np.asarray(expected != actual)
    # An element that rounding alone changes is excused, since a last bit can tip an ArgMax. That
    # does not hold if one side is a float: rounding always moves it, so everything would pass.
    if rounding is not None and "f" not in (expected.dtype.kind, actual.dtype.kind):
        unequal &= rounding == 0
    count = int(np.count_nonzero(unequal))
    if count == 0:
        return Difference(name, error=0.0, tolerance=0.0)
    problem = f"differs in {count} of {expected.size} elements"
    return Difference(name, error=count / expected.size, tolerance=0.0, problem=problem)


def _maxima(array: Array, axis: int | None) -> Array:
    """The largest value of each slice along an axis, or of the whole array."""
    if axis is None:
        return np.array([array.max()], np.float64)
    # Two reductions over contiguous blocks are much faster than one over several axes.
    blocks = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    return np.asarray(blocks.max(axis=0).max(axis=1), np.float64)


def worst_by_name(differences: Iterable[Difference]) -> list[Difference]:
    """The most severe difference of each tensor, in the order in which the tensors first appear."""
    worst: dict[str, Difference] = {}
    for each in differences:
        worst[each.name] = max(worst.get(each.name, each), each, key=Difference.severity)
    return list(worst.values())


def largest_error(differences: Iterable[Difference]) -> float | None:
    """The largest of the errors that are numbers."""
    return max((each.error for each in differences if each.error is not None), default=None)


def first_nan(arrays: Mapping[str, Array]) -> str | None:
    """The name of the first array that holds a NaN."""
    for name, array in arrays.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            return name
    return None
