"""Check one region in which two models differ: run both on the same inputs, compare each channel.

This verifies a fold. The first model is the original, and the second is the folded one. A `Region`
has a piece of each that should compute the same, such as Conv → BatchNorm and the Conv that
replaced them. A `Submodel` runs one piece. A `Trial` is some inputs with what the first piece gives
for them, and `RegionInputs` supplies a few. The result is a `Difference` for each of the region's
outputs: its error, and a `problem` if that is too large (a *miss*). A piece lists its `constants`
and the tensors `computed` by its nodes. A `Precision` is a float type, with its `eps`.

A channel's error is usually a tiny share of its values. It is not where the channel's terms cancel,
as when a bias of 1e5 is added and taken away again, or where a last bit tips a quantizer. So after
a miss both pieces run again with their inputs and weights *nudged*, that is moved at random in
their last bits. As far as that moves an output, the models may differ too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.precision import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision, coarsest
from bnfold.onnx.model.scope import LAYERS
from bnfold.onnx.run.runtime import CannotRun, Outputs
from bnfold.onnx.verify.graph import Tensor, trace_constant
from bnfold.onnx.verify.region_inputs import RegionInputs, Trial
from bnfold.onnx.verify.regions import Region
from bnfold.onnx.verify.submodel import Nudge, Runner, Submodel
from bnfold.options import RunOptions
from bnfold.verification.difference import Difference, compare, distance, worst_by_name

_RTOL = {FLOAT64: 1e-10, FLOAT32: 2e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_NEGLIGIBLE = 1e-24  # the most that a channel can owe to the tiny weights that a fold sets to zero
_CHANNEL_AXES = (1, -1)  # the layout is not known, so both are checked
_MAX_NUDGES = 32
_FIRST_NUDGES = 8
_HOPELESS = 10  # stop after the first nudges if an error is still this many times its tolerance
_MAX_EXCUSED_RTOLS = 150  # the second model's own rounding excuses at most this many times `rtol`
_LOOSEST = 0.25  # a tolerance above this share of a tensor's largest value shows nothing
_EPSILONS_OF_A_SUM = 16  # the relative error of a long sum, in machine epsilons
_NUDGE_PERIOD = 4099  # the random factors repeat after this many, since drawing millions is slow


class Unchecked(Exception):
    """The region gave no verdict. The message says why."""


class _Unstable(Exception):
    """This trial says nothing: it overflows, or rounding alone changes the shape of an output."""


@dataclass
class RegionCheck:
    """A region, and what it takes to run it."""

    region: Region
    runners: Sequence[Runner]
    """For the first model and for the second."""
    options: RunOptions

    def run(self, inputs: RegionInputs) -> list[Difference]:
        """The worst difference in each of the region's outputs.

        Raises:
            CannotRun: If the first piece does not run, or the second has a new custom operator.
            Unchecked: If the runs show too little.
        """
        region = self.region
        first = Submodel(self.runners[0], region.first)
        second = None  # made inside the `try`, since computing its constants may fail
        found = []
        # For each output, its values in the trials where a pass meant something.
        evidence: dict[str, list[Array]] = {tensor.name: [] for tensor in region.first.outputs}
        for trial in inputs.trials(region, first):
            try:
                second = second or Submodel(self.runners[1], region.second)
                differences = self._compare(first, second, trial)
            except _Unstable:
                continue
            except CannotRun as error:
                # That is a fault of the second model, unless ONNX Runtime lacks its operator.
                known = {tensor.operator for tensor in region.first.computed}
                new = (each for each in region.second.computed if each.operator not in known)
                if any(tensor.has_custom_operator for tensor in new):
                    raise
                problem = f"cannot be computed: {error}"
                return [
                    Difference(name, error=None, tolerance=0.0, problem=problem)
                    for name in evidence
                ]
            if any(difference.problem for difference in differences):
                return differences
            found += differences
            for difference in differences:
                if self._is_evidence(difference, trial.expected[difference.name]):
                    evidence[difference.name].append(trial.expected[difference.name])

        # Agreement proves nothing if the output was NaN, or stuck at the limit of a Sigmoid.
        for output in region.first.outputs:
            arrays = evidence[output.name]
            if region.may_saturate(output):  # a non-linear operator lies on the way to it
                is_proof = _varies(arrays, _RTOL[region.precision])
            else:
                is_proof = any(array.size == 0 or _finite_mask(array).any() for array in arrays)
            if not is_proof:
                raise Unchecked(f"'{output.name}' is constant, NaN or erratic on the inputs tried")
        return worst_by_name(found)

    def _is_evidence(self, difference: Difference, expected: Array) -> bool:
        """Whether a pass means something. It does not if rounding alone made the tolerance wide."""
        if difference.tolerance < _LOOSEST or self.options.rtol or self.options.atol:
            return True
        # The tolerance is a share of the values, so it is always wide for a tensor of zeros.
        return _largest(expected) * _LOOSEST <= _NEGLIGIBLE

    def _compare(self, first: Submodel, second: Submodel, trial: Trial) -> list[Difference]:
        """Run the second piece on one trial. After a miss, measure rounding and allow for it."""
        expected = trial.expected
        actual = second.run_all(trial.feeds)
        run_type = coarsest(first.precision, second.precision)
        stored_type = coarsest(run_type, self.region.precision)  # float16 is run in float32
        found = self._differences(expected, actual, stored_type, rounding={})
        if not any(each.problem for each in found) or self.options.rtol is not None:
            return found  # the user's own tolerance gets no allowance for rounding
        arrays = (*expected.values(), *actual.values())
        if trial.is_large_noise and not all(_finite_mask(array).all() for array in arrays):
            raise _Unstable  # large noise may overflow, and in other places in each model

        # The first model's weights are exact by definition, so only the type that it is computed
        # in counts. The second model's were also rounded to the type that they are stored in.
        nudges = _Nudges(self.region, self.runners[1])
        seed = self.options.seed
        pairs = zip(nudges.series(run_type, seed), nudges.series(stored_type, seed), strict=True)
        # Nudged weights leave `x - x` at zero, so one term of each sum is multiplied by a nudged 1.
        # That is done only in piecewise linear regions. Before a Floor, it could move an exact sum
        # of whole numbers to the next integer, and so excuse a real error.
        if self.region.is_piecewise_linear:
            first = Submodel(self.runners[0], self.region.first, with_sum_factors=True)

        # The allowance for the second model's rounding is capped at a share of each output's
        # largest value, since otherwise a fold that loses digits would excuse itself. An output of
        # zeros uses the largest value of the others. A new int32 bias is expected to lose digits,
        # so with one the cap is higher, and the loop below never gives up early.
        largest = {name: _largest(array) for name, array in expected.items()}
        share = _LOOSEST if nudges.bias_steps else _MAX_EXCUSED_RTOLS * _RTOL[stored_type]
        limits = {name: share * (own or max(largest.values())) for name, own in largest.items()}

        rounding: Outputs = {}  # the farthest that the nudges have moved each element
        for count, (nudge_first, nudge_second) in enumerate(islice(pairs, _MAX_NUDGES), 1):
            first_nudged = first.run_all(trial.feeds, nudge_first)
            second_nudged = second.run_all(trial.feeds, nudge_second)
            for name, limit in limits.items():
                first_moved = _movement(expected[name], first_nudged[name])
                if actual[name].shape == first_moved.shape:
                    second_moved = _movement(actual[name], second_nudged[name]).clip(0, limit)
                    rounding[name] = np.fmax(rounding.get(name, 0), first_moved + second_moved)
            found = self._differences(expected, actual, stored_type, rounding)
            misses = [each for each in found if each.problem]
            gives_up = count >= _FIRST_NUDGES and any(map(_is_hopeless, misses))
            if not misses or (gives_up and not nudges.bias_steps):
                break
        return found

    def _differences(
        self, expected: Outputs, actual: Outputs, precision: Precision, rounding: Outputs
    ) -> list[Difference]:
        rtol = _RTOL[precision] if self.options.rtol is None else self.options.rtol
        atol = _NEGLIGIBLE if self.options.atol is None else self.options.atol
        by_channel = partial(compare, rtol=rtol, atol=atol, channel_axes=_CHANNEL_AXES)
        return [
            by_channel(name, array, actual[name], rounding=rounding.get(name))
            for name, array in expected.items()
        ]


class _Nudges:
    """Nudges for both pieces of a region. `second` computes the second model's constants."""

    def __init__(self, region: Region, second: Runner) -> None:
        self._non_data_names = region.non_data_names  # sizes, scales and exponents never move
        # A constant that both pieces have, such as the 1 in `(1 - mask) * -1e9`, is meant to be
        # exact. But a layer's weights are nudged in any case, for the rounding of its sums.
        self._exact = region.unchanged_constants()
        self.bias_steps = {}
        """The quantization step of each new int32 bias. Rounding moved it by up to half a step."""
        for tensor in set(region.second.constants) - self._exact:
            for part in trace_constant(tensor).computed:
                if part.operator == "DequantizeLinear" and part.reads[0].dtype == TensorProto.INT32:
                    self.bias_steps[tensor] = np.abs(second.constant(part.reads[1]))  # its scale
        for tensor in region.computed:
            if tensor.operator in LAYERS:
                self._exact.difference_update(tensor.reads)

    def series(self, precision: Precision, seed: int) -> Iterator[Nudge]:
        """Endless nudges for a piece whose weights were rounded to that type."""
        rng = np.random.default_rng(seed)
        while True:
            seed = int(rng.integers(1 << 32))
            # If a value is near a rounding boundary, one of the two signs crosses it.
            for sign in (1, -1):
                yield partial(self._nudged, precision, seed, sign)

    def _nudged(
        self, precision: Precision, seed: int, sign: int, tensor: Tensor, array: Array
    ) -> Array:
        if array.dtype.kind != "f" or tensor.name in self._non_data_names or tensor in self._exact:
            return array
        rng = np.random.default_rng([seed, tensor.position])
        count = min(array.size, _NUDGE_PERIOD)
        factors = sign * rng.choice([-1, 1], count)
        if tensor not in self.bias_steps:  # such a bias always moves by the full half step
            factors = factors * rng.uniform(0.5, 1, count)
        moved = np.resize(factors.astype(array.dtype), array.shape)
        moved *= self._last_bits(tensor, array, precision)
        moved += array
        return moved

    def _last_bits(self, tensor: Tensor, array: Array, precision: Precision) -> Array:
        """How far each element may move."""
        if tensor in self.bias_steps:
            return np.resize(self.bias_steps[tensor] / 2, array.shape)
        sum_error = _EPSILONS_OF_A_SUM * min(precision.eps, FLOAT32.eps)
        if not tensor.is_constant:  # whole numbers in an input stay, since they may be a mask
            return np.where(array == np.round(array), 0, array * sum_error)
        if precision is FLOAT16:  # small weights are subnormal, and have a fixed step
            return np.asarray(np.maximum(np.abs(array) * precision.eps, precision.smallest))
        return array * max(precision.eps, sum_error)


def _movement(before: Array, after: Array) -> Array:
    """How far each element has moved. For integers and booleans that is 1 or 0."""
    if before.shape != after.shape:
        raise _Unstable
    if before.dtype.kind == "f":
        return distance(before, after)
    return np.asarray(before != after, np.float32)


def _is_hopeless(miss: Difference) -> bool:
    """Whether more nudges could hardly excuse it. An error of None is a NaN or another shape."""
    return miss.error is None or miss.error > _HOPELESS * miss.tolerance


def _varies(arrays: Sequence[Array], rtol: float) -> bool:
    """Whether the finite values are not all the same, within the tolerance."""
    if not arrays:
        return False
    seen = np.concatenate([array[_finite_mask(array)] for array in arrays])
    if seen.dtype.kind != "f" or not seen.size:
        return bool((seen != seen[:1]).any())
    return bool(np.ptp(seen) > rtol * np.abs(seen).max())


def _finite_mask(array: Array) -> Array:
    if array.dtype.kind != "f":
        return np.ones(array.shape, bool)
    return np.asarray(np.isfinite(array))


def _largest(array: Array) -> float:
    if array.dtype.kind != "f":
        return 1.0
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
