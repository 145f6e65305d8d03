"""Check the parts of a tensor whose values are small, where a tolerance set by its largest value hides errors.

A part is a slice along one axis, as scores are beside boxes, or all that lies under a gap in the magnitudes, as logits
do beside a mask. Values also come near zero by chance, with the rounding error of their larger neighbours, so a part
counts only where it holds too many small values for that.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array

_HEADROOM = 4  # a part's largest value understates the sums that it was rounded in
_OWN_ERRORS = 16  # a small part gives few draws of the original's rounding error
_MOST_OWN = 0.25  # the share of a part's largest value that this error can excuse
_MOSTLY = 0.75
_GAP = 8
_LOG_CHANCE = math.log(1e-6)


class Miss(NamedTuple):
    where: str
    error: float
    tolerance: float
    """Both are shares of the part's largest value."""


def missed_part(
    expected: Array, actual: Array, rtol: float, atol: float, exact: Array | None = None
) -> Miss | None:
    """The first part that is off by more than its own scale allows. `exact` is `expected` with less rounding."""
    wide, finite = np.result_type(expected, actual, np.float32), np.isfinite(expected)

    def distance(other: Array | float) -> Array:
        found = np.subtract(
            expected, other, out=np.zeros(expected.shape, wide), where=finite, dtype=wide
        )
        return np.abs(found, out=found)

    gaps = distance(actual)
    if expected.size < 2 or gaps.max() <= atol:
        return None
    sizes, own = distance(0.0), None if exact is None else distance(exact)
    ceilings = [float(sizes.max()), *_ceilings(sizes)]
    for ceiling, lower in zip(ceilings, [*ceilings[1:], -1.0], strict=True):
        if is_under_gap := ceiling < ceilings[0]:
            above = sizes > ceiling
            for array in (sizes, gaps) if own is None else (sizes, gaps, own):
                array[above] = 0
        if not ceiling or gaps.max() <= atol:
            break
        for axis in _axes(sizes, with_whole=is_under_gap):
            scale, gap = _slice_maxima(sizes, axis), _slice_maxima(gaps, axis)
            allowed = atol + _HEADROOM * rtol * scale
            if own is not None:
                allowed += np.minimum(_OWN_ERRORS * _slice_maxima(own, axis), _MOST_OWN * scale)
            # A slice that lies wholly under the next gap is judged there, beside values of its own kind.
            for index in np.flatnonzero((gap > allowed) & (scale > lower)):
                where = [f"among its values up to {ceiling:.1e}"] if is_under_gap else []
                unit = float(scale[index] or gap[index])
                if axis is not None:
                    count = np.count_nonzero(
                        np.unique((sizes if scale[index] else gaps).take(index, axis))
                    )
                    if (
                        count * (math.log(unit) - math.log(ceiling)) + math.log(len(scale))
                        > _LOG_CHANCE
                    ):
                        continue
                    where.append(f"at index {index} of axis {axis}")
                return Miss(" ".join(where), float(gap[index]) / unit, float(allowed[index]) / unit)
    return None


def is_mostly_blank(array: Array, atol: float) -> bool:
    """Whether over three in four slices along some axis lie under `atol`, as saturated scores do beside boxes."""
    sizes = np.abs(array)
    return any(
        np.mean(_slice_maxima(sizes, axis) <= atol) > _MOSTLY
        for axis in _axes(sizes, with_whole=False)
    )


def _axes(array: Array, with_whole: bool) -> Iterator[int | None]:
    if with_whole:
        yield None
    yield from (axis for axis, length in enumerate(array.shape) if 1 < length < array.size)


def _slice_maxima(array: Array, axis: int | None) -> Array:
    return np.atleast_1d(array.max(tuple(other for other in range(array.ndim) if other != axis)))


def _ceilings(sizes: Array) -> list[float]:
    """The value below each large gap in the sorted sizes. n values lie r times lower by chance with odds r ** -n."""
    values = np.unique(sizes)
    values = values[values > 0]
    under = np.flatnonzero(values[:-1] < values[1:] / _GAP)
    chance = (under + 1) * (np.log(values[under]) - np.log(values[under + 1]))
    return [float(value) for value in values[under[chance < _LOG_CHANCE]][::-1]]
