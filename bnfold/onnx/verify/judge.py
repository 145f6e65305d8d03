"""Check one region: run both models' pieces on the same inputs, and compare each channel.

A channel may differ by the tolerance, and by what rounding explains. The latter is measured only
after a miss. The second model's rounding excuses only so much, or any loss of digits would pass.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision, coarsest
from bnfold.onnx.model.scope import LAYERS
from bnfold.onnx.run.runtime import CannotRun
from bnfold.onnx.verify.cutouts import Cutout, Runner
from bnfold.onnx.verify.graph import Kind
from bnfold.onnx.verify.regions import Region
from bnfold.onnx.verify.rounding import Nudges
from bnfold.onnx.verify.trials import Trial, Trials, is_piecewise_linear, run_all
from bnfold.options import RunOptions
from bnfold.verification.difference import Difference, compare, distance

_RTOL = {FLOAT64: 1e-10, FLOAT32: 2e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_NEGLIGIBLE = 1e-24  # the most that a channel can owe to the tiny weights that a fold sets to zero
_CHANNEL_AXES = (1, -1)
_MAX_NUDGES = 32
_FIRST_NUDGES = 8
_HOPELESS = 10  # an error of this many tolerances after the first nudges gets no more of them
_MOST_FORGIVEN = 50  # tolerances, of the whole tensor
_LOOSEST = 0.25  # a tolerance above this share of a tensor's largest value shows nothing


class Unchecked(Exception):
    """The region gave no verdict. The message says why."""


class _Unstable(Exception):
    """Rounding alone changes the shape of the first model's outputs on this trial."""


class RegionCheck:
    def __init__(self, region: Region, runners: Sequence[Runner], options: RunOptions) -> None:
        self._region = region
        self._runners = runners
        self._options = options

    def run(self, trials: Trials) -> list[Difference]:
        """The worst difference in each of the region's outputs.

        Raises:
            Unchecked: If the first model's piece does not run, or its outputs show nothing.
        """
        try:
            first = Cutout(self._runners[0], self._region.first)
            return self._run(first, trials)
        except CannotRun as error:
            raise Unchecked(f"ONNX Runtime cannot run it ({error})") from None

    def _run(self, first: Cutout, trials: Trials) -> list[Difference]:
        outputs = self._region.first.outputs
        found: list[list[Difference]] = [[] for _ in outputs]
        seen: list[list[float]] = [[] for _ in outputs]
        second = None
        for trial in trials.of(self._region, first):
            try:
                second = second or Cutout(self._runners[1], self._region.second)
                differences = self._compare(first, second, trial)
            except _Unstable:
                continue
            except CannotRun as error:
                return self._does_not_run(error)
            if any(difference.problem for difference in differences):
                return differences
            for index, difference in enumerate(differences):
                found[index].append(difference)
                if difference.tolerance < _LOOSEST or self._options.rtol or self._options.atol:
                    seen[index] += self._ends(trial.expected[index])
        for tensor, values in zip(outputs, seen, strict=True):
            if not values or (tensor.kind is Kind.DATA and self._may_hide_a_fault(values)):
                raise Unchecked(f"'{tensor.name}' is constant, NaN or erratic on the inputs tried")
        return [max(each, key=lambda difference: difference.error or 0) for each in found]

    def _does_not_run(self, error: CannotRun) -> list[Difference]:
        """The second piece fails the check, unless it has an operator that is not ONNX's own."""
        known = {node.kind for node in self._region.first.nodes}
        if any("::" in node.kind and node.kind not in known for node in self._region.second.nodes):
            raise error
        failure = Difference(
            None, self._rtol(self._region.precision), f"cannot be computed: {error}"
        )
        return [failure] * len(self._region.first.outputs)

    def _rtol(self, precision: Precision) -> float:
        return _RTOL[precision] if self._options.rtol is None else self._options.rtol

    def _compare(self, first: Cutout, second: Cutout, trial: Trial) -> list[Difference]:
        actual = run_all(second, trial.feeds)
        computed = coarsest(first.precision, second.precision)
        precision = coarsest(computed, self._region.precision)
        rtol = self._rtol(precision)
        atol = _NEGLIGIBLE if self._options.atol is None else self._options.atol

        def differences(roundings: Sequence[Array | None]) -> list[Difference]:
            return [
                compare(expected, result, rtol, atol, _CHANNEL_AXES, rounding)
                for expected, result, rounding in zip(
                    trial.expected, actual, roundings, strict=True
                )
            ]

        found = differences([None] * len(actual))
        if not any(difference.problem for difference in found) or self._options.rtol is not None:
            return found
        if trial.is_loud and not all(map(_is_finite, [*trial.expected, *actual])):
            raise _Unstable  # loud noise may overflow, and in other places in each model

        nudges = Nudges(self._region, self._runners[1], self._options.seed)
        most_forgiven = _LOOSEST if nudges.bias_steps else _MOST_FORGIVEN * rtol
        limits = [most_forgiven * _largest(array) for array in trial.expected]
        roundings = [np.zeros(array.shape, np.float32) for array in trial.expected]
        pairs = islice(nudges.pairs(computed, precision), _MAX_NUDGES)
        for count, (nudge_first, nudge_second) in enumerate(pairs, 1):
            own = _movements(trial.expected, run_all(first, trial.feeds, nudge_first))
            if any(difference.error is None and difference.problem for difference in found):
                if count == _FIRST_NUDGES:
                    break
                continue  # only an unstable first model excuses a NaN or another shape
            other = _movements(actual, run_all(second, trial.feeds, nudge_second))
            for index, limit in enumerate(limits):
                movement = own[index] + np.minimum(other[index], limit)
                roundings[index] = np.fmax(roundings[index], movement)
            found = differences(roundings)
            misses = [difference for difference in found if difference.problem]
            if not misses:
                break
            if count >= _FIRST_NUDGES and not nudges.bias_steps and any(map(_is_hopeless, misses)):
                break
        return found

    def _ends(self, array: Array) -> list[float]:
        """The smallest and the largest finite value. Other than floats must only exist."""
        if not self._has_hidden_layer():
            is_usable = array.dtype.kind != "f" or not array.size or np.isfinite(array).any()
            return [0.0] if is_usable else []
        if array.dtype.kind == "O":
            return [float(index) for index in range(len(set(array.flat)))]
        finite = array[np.isfinite(array)]
        return [float(finite.min()), float(finite.max())] if finite.size else []

    def _has_hidden_layer(self) -> bool:
        has_layer = any(node.kind in LAYERS for node in self._region.first.nodes)
        return has_layer and not is_piecewise_linear(self._region)

    def _may_hide_a_fault(self, values: Sequence[float]) -> bool:
        """Whether a layer's result went through a step that gave one value, such as a Sigmoid."""
        spread = max(values) - min(values)
        return self._has_hidden_layer() and spread <= _RTOL[self._region.precision] * max(
            map(abs, values)
        )


def _movements(before: Sequence[Array], after: Sequence[Array]) -> list[Array]:
    movements = []
    for old, new in zip(before, after, strict=True):
        if old.shape != new.shape:
            raise _Unstable
        movements.append(distance(old, new) if old.dtype.kind == "f" else np.asarray(old != new))
    return movements


def _is_hopeless(miss: Difference) -> bool:
    return miss.error is None or miss.error > _HOPELESS * miss.tolerance


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _largest(array: Array) -> float:
    if array.dtype.kind != "f":
        return 1.0
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
