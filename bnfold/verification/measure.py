"""Measure one tensor against the original's.

A float tensor passes when `max|a - b| <= atol + rtol * max|a|`: rounding errors scale with a tensor's largest
values, not with each element. Everything else must be equal.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, FLOAT64, Precision
from bnfold.verification.parts import is_mostly_blank, missed_part

# A saturated sigmoid is computed to within a few steps of 1.0's spacing, however small its result.
_ATOL_STEPS = 2
_FAINT = 100
_VARIED = 8
_CLEARLY = 4


@dataclass(frozen=True, slots=True)
class Measurement:
    error: float | None
    tolerance: float
    problem: str | None = None
    is_faint: bool = False
    """So near zero that the absolute allowance hides errors."""

    @property
    def severity(self) -> float:
        return severity(self.error, self.tolerance)


@dataclass(frozen=True, slots=True)
class Tolerance:
    precision: Precision
    rtol: float
    atol: float | None = None
    """The absolute tolerance that the user gave, if any."""
    is_linear: bool = False
    """Whether the tensor is a fold's direct result. Its error scales with it, so it gets no absolute allowance."""

    def whole(self, expected: Array, actual: Array | None) -> Measurement:
        if actual is None:
            return Measurement(None, self.rtol, "is missing")
        if expected.shape != actual.shape:
            return Measurement(
                None, self.rtol, f"has shape {list(actual.shape)}, not {list(expected.shape)}"
            )
        if expected.dtype.kind != "f" or actual.dtype.kind != "f":
            unequal = int(np.count_nonzero(expected != actual))
            problem = f"differs in {unequal} of {expected.size} elements" if unequal else None
            return Measurement(unequal / max(expected.size, 1), 0.0, problem)
        gap, magnitude = _gap_and_magnitude(expected, actual)
        default_atol = 0 if self.is_linear else _ATOL_STEPS * self.precision.eps
        atol = default_atol if self.atol is None else self.atol
        unit = magnitude or 1.0
        tolerance = (atol + self.rtol * magnitude) / unit if magnitude or atol else self.rtol
        if not math.isfinite(gap):
            return Measurement(
                None, tolerance, "has NaN or infinite values that the original lacks"
            )
        problem = _differs(gap / unit, tolerance) if gap / unit > tolerance else None
        return Measurement(
            gap / unit, tolerance, problem, magnitude < (_FAINT if self.atol is None else 1) * atol
        )

    def parts(
        self, whole: Measurement, expected: Array, actual: Array, exact: Array | None = None
    ) -> Measurement:
        """Return `whole`, unless the tensor passes as a whole and one of its small-valued parts fails."""
        if whole.problem or not whole.error or not whole.tolerance:
            return whole
        atol = (
            max(_ATOL_STEPS * self.precision.eps, FLOAT64.rtol) if self.atol is None else self.atol
        )
        miss = missed_part(expected, actual, self.rtol, atol, exact)
        if miss is None or (
            exact is not None and missed_part(exact, actual, self.rtol, atol, expected) is None
        ):
            return whole
        return Measurement(
            miss.error, miss.tolerance, _differs(miss.error, miss.tolerance, f" {miss.where}")
        )

    def is_evidence(self, measured: Measurement, expected: Array) -> bool:
        """Whether the tensor agrees, and would have shown a fault. An empty, constant or saturated one would not."""
        if measured.problem or not expected.size:
            return False
        if expected.dtype.kind != "f":
            return bool((expected != expected.flat[0]).any())
        if expected.size == 1 and abs(float(expected.flat[0])) in (0, 1, math.inf):
            return False
        values = expected[np.isfinite(expected)] if math.isinf(_largest(expected)) else expected
        ends = (
            np.asarray(end) for end in (values.min(initial=np.inf), values.max(initial=-np.inf))
        )
        if expected.size > 1 and not self._are_apart(measured, values, *ends):
            return False
        if not measured.is_faint:
            return True
        return (measured.error or 0) <= self.rtol and len(np.unique(expected)) >= min(
            _VARIED, expected.size
        )

    def follows_input(self, measured: Measurement, expected: Array, other: Array) -> bool:
        """Whether the tensor clearly differs from `other`, its value on another input, and is not mostly blank."""
        if expected.ndim != other.ndim:
            return True
        corner: Any = (*map(slice, map(min, expected.shape, other.shape)), ...)
        if expected.dtype.kind != "f":
            return bool((expected[corner] != other[corner]).any())
        if not measured.is_faint and is_mostly_blank(
            expected, _ATOL_STEPS * min(self.precision.eps, FLOAT32.eps)
        ):
            return False
        return self._are_apart(measured, expected, expected[corner], other[corner])

    def _are_apart(self, measured: Measurement, whole: Array, first: Array, second: Array) -> bool:
        """Whether some values differ by several tolerances, or by far more than the two models do."""
        unit = _largest(whole[np.isfinite(whole)])
        last_bits = _ATOL_STEPS * self.precision.eps
        noise = unit * min(measured.tolerance, _CLEARLY * max((measured.error or 0) - last_bits, 0))
        with np.errstate(all="ignore"):
            distance = np.abs(np.subtract(first, second, dtype=np.result_type(first, np.float32)))
            return bool(((distance > _CLEARLY * noise) & (distance > last_bits * abs(first))).any())

    def agrees_in_evidence(
        self, expected: Array, actual: Array | None, other: Array | None = None
    ) -> bool:
        """Whether an inner tensor can stand in for an output. It must differ from `other`, if that is given."""
        strict = replace(self, is_linear=False)
        if actual is None:
            return False
        measured = strict.parts(strict.whole(expected, actual), expected, actual)
        is_evidence = strict.is_evidence(measured, expected)
        return is_evidence and (other is None or strict.follows_input(measured, expected, other))


def severity(error: float | None, tolerance: float) -> float:
    """An error as a multiple of its tolerance."""
    if error is None:
        return math.inf
    return error / tolerance if tolerance else math.inf if error else 0.0


def _differs(error: float, tolerance: float, where: str = "") -> str:
    return f"differs by {error:.1e}{where}, over the tolerance of {tolerance:.1e}"


def _gap_and_magnitude(expected: Array, actual: Array) -> tuple[float, float]:
    magnitude = _largest(expected)
    if math.isinf(magnitude):  # masks hold infinities, which must match exactly
        finite = np.isfinite(expected)
        if not np.array_equal(expected[~finite], actual[~finite]):
            return math.inf, 1.0
        expected, actual = expected[finite], actual[finite]
        magnitude = _largest(expected)
    with np.errstate(over="ignore"):
        return _largest(
            np.subtract(expected, actual, dtype=np.result_type(expected, actual, np.float32))
        ), magnitude


def _largest(array: Array) -> float:
    return abs(float(np.maximum(array.max(initial=0), -array.min(initial=0))))
