"""Run whole PyTorch models, and compare their outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, Precision, coarsest
from bnfold.errors import InputError
from bnfold.options import RunOptions
from bnfold.report.types import Verification
from bnfold.torch.files.exporting import cannot_write
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import described, failing_as
from bnfold.torch.model.private import tree_leaves
from bnfold.torch.model.running import isolated
from bnfold.torch.model.tensors import named_tensors, precision_of, stored_tensors, to_numpy
from bnfold.verification.difference import Difference, compare, distance
from bnfold.verification.verdict import Compared, WholeRun, conclude

_LAST_BITS = 4
_OWN_ERRORS = 4  # one for each model, and as much again because a few elements show little of it
_ENOUGH_VALUES = 16  # fewer can all be near zero by chance

MakeCopy = Callable[[bool], nn.Module]
"""Makes a new copy of a model: in float64 if it is given True, and else in its own types."""


@dataclass
class Outputs:
    """What a model returned, by name."""

    precision: Precision = FLOAT32
    """The coarsest type among its tensors and those that it was given."""
    arrays: dict[str, Array] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)


def check_options(running: RunOptions) -> None:
    if running.inputs is not None or running.input_shapes or running.provider:
        raise InputError(
            "inputs, input_shapes and provider are for ONNX models. "
            "A PyTorch model runs on its example arguments, on the device where it is"
        )


def run(model: nn.Module, example: Example, seed: int) -> Outputs:
    """Run a copy that nobody else holds."""
    with isolated(seed), _full_float32():
        result = example.fresh().run(model)
    stem = "output" if example.method == "forward" else example.method
    tensors = [*stored_tensors(model).values(), *example.tensors]
    precisions = [precision_of(tensor.dtype) for tensor in tensors]
    outputs = Outputs(coarsest(*list(filter(None, precisions)) or [FLOAT32]))
    for name, tensor in named_tensors(result, stem):
        outputs.arrays[name] = to_numpy(tensor)
        outputs.dtypes[name] = tensor.dtype
    plain = [leaf for leaf in tree_leaves(result) if isinstance(leaf, int | float | np.ndarray)]
    for position, leaf in enumerate(plain):
        outputs.arrays[f"{stem} (plain value {position})"] = np.asarray(leaf)
    return outputs


def copies_of(model: nn.Module) -> MakeCopy:
    def make(in_float64: bool) -> nn.Module:
        with torch.inference_mode(False):
            return copy_model(model).double() if in_float64 else copy_model(model)

    return make


def run_on_varied_values(model: MakeCopy, example: Example, seed: int) -> tuple[Example, Outputs]:
    """Zeros or ones would hide a wrong weight, so noise takes their place if the model allows."""
    varied = example.without_constants(seed)
    if varied is not None:
        with suppress(Exception):
            outputs = run(model(False), varied, seed)
            if not first_nan(outputs):
                return varied, outputs
    with failing_as(example.failure):
        return example, run(model(False), example, seed)


@contextmanager
def _full_float32() -> Iterator[None]:
    """Turn TF32 off. A GPU otherwise convolves with ten bits of mantissa."""
    backends: list[Any] = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def compare_by_channel(
    expected: Array, actual: Array, rtol: float, atol: float, rounding: Array | None = None
) -> Difference:
    """Compare each channel that has enough values on its own, and the tensor as a whole."""
    if expected.shape != actual.shape:
        return compare(expected, actual, rtol)
    axes = [axis for axis in (1, -1) if expected.ndim > 1]
    axes = [axis for axis in axes if expected.size >= _ENOUGH_VALUES * expected.shape[axis]]
    difference = compare(expected, actual, rtol, atol, axes, rounding)
    if axes or difference.problem:
        return difference
    # As one channel, in which a mask's -1e9 does not excuse the other values.
    rounding = None if rounding is None else rounding[None]
    masked = compare(expected[None], actual[None], rtol, atol, [0], rounding)
    problem = masked.problem and masked.problem.replace(" at index 0 of axis 0", "")
    return Difference(masked.error, masked.tolerance, problem)


def largest_differing(expected: Array, actual: Array) -> float:
    """The largest finite value among the elements in which two arrays differ."""
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return 0.0
    return float(
        np.abs(expected).max(initial=0, where=(expected != actual) & np.isfinite(expected))
    )


def compare_outputs(
    expected: Outputs, actual: Outputs, exact: Outputs, running: RunOptions
) -> list[Compared]:
    """Compare two runs. `exact` is the first model's in float64, which shows its own rounding."""
    precision = coarsest(expected.precision, actual.precision)
    found = []
    for name in {**expected.arrays, **actual.arrays}:
        if name not in expected.arrays or name not in actual.arrays:
            difference = Difference(None, 0.0, "is missing from one of the models")
        elif expected.dtypes.get(name) != actual.dtypes.get(name):
            problem = f"is {actual.dtypes.get(name)}, not {expected.dtypes.get(name)}"
            difference = Difference(None, 0.0, problem)
        else:
            arrays = expected.arrays[name], actual.arrays[name], exact.arrays.get(name)
            difference = _compare_output(*arrays, precision, running)
        found.append(Compared(name, difference, is_output=True))
    return found


def _compare_output(
    expected: Array, actual: Array, exact: Array | None, precision: Precision, running: RunOptions
) -> Difference:
    rtol = precision.rtol if running.rtol is None else running.rtol
    atol = running.atol
    if atol is None:
        atol = min(_LAST_BITS * precision.eps, rtol) * largest_differing(expected, actual)
    rounding = None
    if running.rtol is None and exact is not None and exact.shape == expected.shape:
        rounding = _OWN_ERRORS * np.nan_to_num(distance(expected, exact), posinf=0)
    difference = compare_by_channel(expected, actual, rtol, atol, rounding)
    if expected.dtype.kind != "f" and difference.error is not None and difference.error <= rtol:
        return Difference(difference.error, rtol)  # a last bit tips a few labels in a large map
    return difference


def drift(expected: Outputs, other: Outputs) -> float | None:
    """The largest difference between two runs, as a share of an output's largest value."""
    names = expected.arrays.keys() & other.arrays.keys()
    errors = [compare(expected.arrays[name], other.arrays[name], math.inf).error for name in names]
    return max((error for error in errors if error is not None), default=None)


def worst_of(compared: Sequence[Compared]) -> list[Compared]:
    """For each name, the comparison that failed, or else that with the largest error."""
    worst: dict[str, Compared] = {}
    for each in compared:
        if each.name not in worst or _severity(each) > _severity(worst[each.name]):
            worst[each.name] = each
    return list(worst.values())


def _severity(compared: Compared) -> tuple[bool, float]:
    error = compared.difference.error
    return bool(compared.difference.problem), math.inf if error is None else error


def crashed(error: Exception) -> Verification:
    message = f"the second model fails where the first runs: {described(error)}"
    return Verification(verdict="failed", message=message)


def _compare_beyond_rounding(
    first: MakeCopy, example: Example, expected: Outputs, actual: Outputs, running: RunOptions
) -> list[Compared]:
    """Compare two runs. After a miss, allow for the first model's own rounding."""
    compared = compare_outputs(expected, actual, Outputs(), running)
    if any(each.difference.problem for each in compared):
        with suppress(Exception):  # nobody promised that the model runs in float64
            exact = run(first(True), example.in_float64(), running.seed)
            return compare_outputs(expected, actual, exact, running)
    return compared


def verify_outputs(
    first: MakeCopy, second: MakeCopy, example: Example, running: RunOptions
) -> Verification:
    """Compare two models on an example, and on a variant of it with other values.

    Inner tensors are left out, since a fold changes what a layer of the same name returns.
    """
    check_options(running)
    with failing_as(example.failure):
        runs = [(example, run(first(False), example, running.seed))]
    for variant in example.variants(running.seed):
        with suppress(Exception):  # nobody promised that the model takes it
            outputs = run(first(False), variant, running.seed)
            if not first_nan(outputs):
                runs.append((variant, outputs))
                break

    compared = []
    for given, expected in runs:
        try:
            actual = run(second(False), given, running.seed)
        except Exception as error:
            return crashed(error)
        compared += _compare_beyond_rounding(first, given, expected, actual, running)
    whole = WholeRun(worst_of(compared), len(runs), must_agree=True)
    return conclude([], whole, _why_no_evidence(runs))


def check_export(original: MakeCopy, given: Example, path: Path, written: nn.Module) -> None:
    """Raise `InputError` unless a file that is about to be written computes what the model does."""
    example, expected = run_on_varied_values(original, given, seed=0)
    with failing_as(lambda error: cannot_write(path, f"the export fails ({described(error)})")):
        actual = run(written, example, seed=0)
    compared = _compare_beyond_rounding(original, example, expected, actual, RunOptions())
    misses = [each for each in compared if each.difference.problem]
    if not misses:
        return
    reseeded = compare_outputs(expected, run(original(False), example, 1), Outputs(), RunOptions())
    random = {each.name for each in reseeded if each.difference.problem}
    for miss in misses:
        if miss.name not in random:
            problem = f"'{miss.name}' {miss.difference.problem}"
            raise cannot_write(path, f"PyTorch's exporter changes the model: {problem}")


def first_nan(outputs: Outputs) -> str | None:
    floats = {name: array for name, array in outputs.arrays.items() if array.dtype.kind == "f"}
    return next((name for name, array in floats.items() if np.isnan(array).any()), None)


def _why_no_evidence(runs: Sequence[tuple[Example, Outputs]]) -> list[str]:
    """Two models that agree in a saturated or constant output may still differ."""
    advice = "Give real data as the example"
    example, first = runs[0]
    if first_nan(first):
        return [f"the first model gives NaN in '{first_nan(first)}'. {advice}"]
    has_floats = any(each.is_floating_point() and each.numel() > 1 for each in example.tensors)
    for name, array in first.arrays.items():
        other = runs[-1][1].arrays.get(name, array)
        if has_floats and len(runs) > 1:  # the output must follow the input
            other = other[: len(array)] if other.ndim and array.ndim else other
        else:
            other = np.roll(array, 1)
        if compare_by_channel(array, other, first.precision.rtol, atol=0).problem:
            return []
    return [f"no output changes with the inputs tried, so a fault could hide. {advice}"]
