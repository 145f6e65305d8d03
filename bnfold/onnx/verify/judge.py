"""Check one region: run both models' pieces on the same inputs, and compare each channel.

A channel may differ by the tolerance, and by what rounding explains. The latter is measured only
after a miss. The second model's rounding excuses only so much, or any loss of digits would pass.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision, coarsest
from bnfold.onnx.run.runtime import CannotRun
from bnfold.onnx.verify.cutouts import Cutout, Runner
from bnfold.onnx.verify.graph import Kind, Tensor
from bnfold.onnx.verify.regions import Region
from bnfold.onnx.verify.rounding import Nudges
from bnfold.onnx.verify.trials import Trial, Trials, run_all
from bnfold.options import RunOptions
from bnfold.verification.difference import Difference, compare, distance

_RTOL = {FLOAT64: 1e-10, FLOAT32: 2e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_NEGLIGIBLE = 1e-24  # the most that a channel can owe to the tiny weights that a fold sets to zero
_CHANNEL_AXES = (1, -1)
_MAX_NUDGES = 32
_FIRST_NUDGES = 8
_HOPELESS = 10  # an error of this many tolerances after the first nudges gets no more of them
_MOST_FORGIVEN = 150  # tolerances, of the whole tensor
_LOOSEST = 0.25  # a tolerance above this share of a tensor's largest value shows nothing


class Unchecked(Exception):
    """The region gave no verdict. The message says why."""


class _Unstable(Exception):
    """This trial says nothing: it overflows, or rounding alone changes the shape of an output."""


class RegionCheck:
    def __init__(self, region: Region, runners: Sequence[Runner], options: RunOptions) -> None:
        self._region = region
        self._runners = runners
        self._options = options

    def run(self, trials: Trials) -> list[Difference]:
        """The worst difference in each of the region's outputs.

        Raises:
            Unchecked: If the first model's piece does not run, or the runs show too little.
        """
        try:
            first = Cutout(self._runners[0], self._region.first)
            return self._run(first, trials)
        except CannotRun as error:
            raise Unchecked(f"ONNX Runtime cannot run it ({error})") from None

    def _run(self, first: Cutout, trials: Trials) -> list[Difference]:
        outputs = self._region.first.outputs
        found: list[list[Difference]] = [[] for _ in outputs]
        values: list[list[Array]] = [[] for _ in outputs]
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
                if self._is_evidence(difference, trial.expected[index]):
                    values[index].append(trial.expected[index])
        for tensor, arrays in zip(outputs, values, strict=True):
            if not self._would_show_a_fault(tensor, arrays):
                raise Unchecked(f"'{tensor.name}' is constant, NaN or erratic on the inputs tried")
        if self._region.unpaired_ifs:
            name = self._region.unpaired_ifs[0].name
            raise Unchecked(
                f"the arms of the If '{name}' give other names in each model, "
                "so the arm that was not taken has nothing to be compared with"
            )
        return [max(each, key=lambda difference: difference.error or 0) for each in found]

    def _is_evidence(self, difference: Difference, expected: Array) -> bool:
        """Whether a pass means something. It does not if rounding alone made the tolerance wide."""
        if difference.tolerance < _LOOSEST or self._options.rtol or self._options.atol:
            return True
        return _largest(expected) * _LOOSEST <= _NEGLIGIBLE  # as behind a pruned layer

    def _would_show_a_fault(self, tensor: Tensor, arrays: Sequence[Array]) -> bool:
        """Whether an output had numbers, and varied if a Sigmoid or the like may hide a layer."""
        region = self._region
        is_plain = region.is_piecewise_linear or not region.may_saturate(tensor)
        if is_plain or not region.has_layer or tensor.kind is not Kind.DATA:
            return any(not array.size or _finite_mask(array).any() for array in arrays)
        if not arrays:
            return False
        seen = np.concatenate([array[_finite_mask(array)] for array in arrays])
        if seen.dtype.kind != "f" or not seen.size:
            return bool((seen != seen[:1]).any())
        return bool(np.ptp(seen) > _RTOL[self._region.precision] * np.abs(seen).max())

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
        stored = coarsest(computed, self._region.precision)
        found = self._differences(trial.expected, actual, stored, [None] * len(actual))
        misses = [difference for difference in found if difference.problem]
        if not misses or self._options.rtol is not None:
            return found

        if trial.is_loud and not all(_finite_mask(a).all() for a in (*trial.expected, *actual)):
            raise _Unstable  # loud noise may overflow, and in other places in each model
        nudges = Nudges(self._region, self._runners[1], self._options.seed)
        pairs = nudges.pairs(computed, stored)
        if any(miss.error is None for miss in misses):
            # Another shape is excused only if rounding changes the first model's shape too.
            for nudge_first, _ in islice(pairs, _FIRST_NUDGES):
                _movements(trial.expected, run_all(first, trial.feeds, nudge_first))
            return found

        most_forgiven = _LOOSEST if nudges.bias_steps else _MOST_FORGIVEN * _RTOL[stored]
        limits = [most_forgiven * _largest(array) for array in trial.expected]
        roundings = [np.zeros(array.shape, np.float32) for array in trial.expected]
        for count, (nudge_first, nudge_second) in enumerate(islice(pairs, _MAX_NUDGES), 1):
            own = _movements(trial.expected, run_all(first, trial.feeds, nudge_first))
            other = _movements(actual, run_all(second, trial.feeds, nudge_second))
            for index, limit in enumerate(limits):
                movement = own[index] + np.minimum(other[index], limit)
                roundings[index] = np.fmax(roundings[index], movement)
            found = self._differences(trial.expected, actual, stored, roundings)
            misses = [difference for difference in found if difference.problem]
            gives_up = count >= _FIRST_NUDGES and any(map(_is_hopeless, misses))
            if not misses or (gives_up and not nudges.bias_steps):
                break
        return found

    def _differences(
        self,
        expected: Sequence[Array],
        actual: Sequence[Array],
        precision: Precision,
        roundings: Sequence[Array | None],
    ) -> list[Difference]:
        rtol = self._rtol(precision)
        atol = _NEGLIGIBLE if self._options.atol is None else self._options.atol
        return [
            compare(before, after, rtol, atol, _CHANNEL_AXES, rounding)
            for before, after, rounding in zip(expected, actual, roundings, strict=True)
        ]


def _movements(before: Sequence[Array], after: Sequence[Array]) -> list[Array]:
    movements = []
    for old, new in zip(before, after, strict=True):
        if old.shape != new.shape:
            raise _Unstable
        movements.append(distance(old, new) if old.dtype.kind == "f" else np.asarray(old != new))
    return movements


def _is_hopeless(miss: Difference) -> bool:
    return miss.error is None or miss.error > _HOPELESS * miss.tolerance


def _finite_mask(array: Array) -> Array:
    if array.dtype.kind != "f":
        return np.ones(array.shape, bool)
    return np.asarray(np.isfinite(array))


def _largest(array: Array) -> float:
    if array.dtype.kind != "f":
        return 1.0
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
