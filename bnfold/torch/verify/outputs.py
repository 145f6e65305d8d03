"""Run whole PyTorch models, and compare their outputs.

This is all that `bnfold.verify` does for two PyTorch models, and it checks a .pt2 or .onnx file
before that is written. An `Example` is one call's arguments. Every run takes a new copy of the
model and of the example, since a model may change either. A `Difference` is the error of one
output, with a `problem` if that is too large. A `Precision` is a float type with its tolerance.
`failing_as` turns an error of the user's model into an `InputError` that explains it, and
`conclude` makes a verdict of the differences.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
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
from bnfold.verification.difference import (
    Difference,
    compare,
    distance,
    first_nan,
    largest_error,
    worst_by_name,
)
from bnfold.verification.verdict import WholeRun, conclude

_LAST_BITS = 4  # machine epsilons of an output's largest value, which any channel may be off by
# The first model's own rounding error is allowed this many times: once for each model, and twice
# more because one run shows only a sample of it.
_OWN_ERRORS = 4
_ENOUGH_VALUES = 16  # in a channel that is judged alone. Fewer can all be near zero by chance

MakeCopy = Callable[[bool], nn.Module]
"""Makes a new copy of a model. Its argument is one of these two."""
IN_FLOAT64 = True
IN_OWN_TYPES = False


@dataclass
class Outputs:
    """What a model returned, by name."""

    precision: Precision
    """The coarsest type among the model's tensors and those that it was given."""
    arrays: dict[str, Array] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)


def check_options(options: RunOptions) -> None:
    """Raise `InputError` for an option that only ONNX models take."""
    if options.inputs is not None or options.input_shapes or options.provider:
        raise InputError(
            "inputs, input_shapes and provider are for ONNX models. "
            "A PyTorch model runs on its example arguments, on the device where it is"
        )


def run(model: nn.Module, example: Example, seed: int) -> Outputs:
    """Run in inference mode, seeded, on a copy of the example. `model` must be a throwaway copy."""
    with isolated(seed), _full_float32():
        result = example.cloned().run(model)
    stem = "output" if example.method == "forward" else example.method
    tensors = [*stored_tensors(model).values(), *example.tensors]
    precisions = list(filter(None, (precision_of(tensor.dtype) for tensor in tensors)))
    outputs = Outputs(coarsest(*precisions) if precisions else FLOAT32)
    for name, tensor in named_tensors(result, stem):
        outputs.arrays[name] = to_numpy(tensor)
        outputs.dtypes[name] = tensor.dtype
    # A result may also hold Python numbers and NumPy arrays, at any depth.
    plain = [leaf for leaf in tree_leaves(result) if isinstance(leaf, int | float | np.ndarray)]
    for position, leaf in enumerate(plain):
        outputs.arrays[f"{stem} (plain value {position})"] = np.asarray(leaf)
    return outputs


def copies_of(model: nn.Module) -> MakeCopy:
    """A function that makes copies of this model."""

    def make(in_float64: bool) -> nn.Module:
        with torch.inference_mode(False):  # the copy gets ordinary tensors, wherever it is made
            return copy_model(model).double() if in_float64 else copy_model(model)

    return make


def run_on_varied_values(model: MakeCopy, example: Example, seed: int) -> tuple[Example, Outputs]:
    """Run the model, and return the example that it ran on with its outputs."""
    # Zeros or ones would hide a wrong weight, so noise takes their place if the model allows.
    varied = example.with_noise_for_constants(seed)  # None if its floats vary already
    if varied is not None:
        with suppress(Exception):
            outputs = run(model(IN_OWN_TYPES), varied, seed)
            if not first_nan(outputs.arrays):
                return varied, outputs
    with failing_as(example.failure):
        return example, run(model(IN_OWN_TYPES), example, seed)


@contextmanager
def _full_float32() -> Iterator[None]:
    """Turn TF32 off. A GPU otherwise convolves with ten bits of mantissa."""
    with ExitStack() as stack:
        cuda: Any = torch.cuda
        backends: Any = torch.backends
        if cuda.is_initialized():
            for backend in backends.cuda.matmul, backends.cudnn.conv:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def compare_by_channel(
    name: str,
    expected: Array,
    actual: Array,
    rtol: float,
    atol: float | None,
    shared_rtol: float = 0.0,
    rounding: Array | None = None,
) -> Difference:
    """Judge each channel that has enough values against its own largest one.

    Without the user's `atol`, it may also be off by `shared_rtol` times the tensor's largest value.
    `rounding` is how far rounding alone may move each element. That much is allowed as well.
    """
    axes = []
    if expected.ndim > 1:  # channels come first or last, so both axes are checked
        axes = [axis for axis in (1, -1) if expected.size >= _ENOUGH_VALUES * expected.shape[axis]]
    by_channel = partial(compare, name, expected, actual, channel_axes=axes, rounding=rounding)
    if atol is None:
        return by_channel(rtol=rtol, shared_rtol=shared_rtol)
    return by_channel(rtol=rtol, atol=atol)


def compare_outputs(
    expected: Outputs, actual: Outputs, options: RunOptions, exact: Outputs | None = None
) -> list[Difference]:
    """Compare two runs. `exact` is the first model's in float64, which shows its own rounding."""
    precision = coarsest(expected.precision, actual.precision)
    rtol = precision.rtol if options.rtol is None else options.rtol
    shared_rtol = min(_LAST_BITS * precision.eps, rtol)

    def compare_one(name: str) -> Difference:
        if name not in expected.arrays or name not in actual.arrays:
            problem = "is missing from one of the models"
            return Difference(name, error=None, tolerance=0.0, problem=problem)
        if expected.dtypes.get(name) != actual.dtypes.get(name):
            problem = f"is {actual.dtypes.get(name)}, not {expected.dtypes.get(name)}"
            return Difference(name, error=None, tolerance=0.0, problem=problem)
        before = expected.arrays[name]
        after = actual.arrays[name]
        rounding = None
        if exact and name in exact.arrays and exact.arrays[name].shape == before.shape:
            rounding = _OWN_ERRORS * np.nan_to_num(distance(before, exact.arrays[name]), posinf=0)
        found = compare_by_channel(name, before, after, rtol, options.atol, shared_rtol, rounding)
        # For integers the error is the share that differs. Rounding may flip a few labels of many.
        if before.dtype.kind != "f" and found.error is not None and found.error <= rtol:
            return Difference(name, error=found.error, tolerance=rtol)
        return found

    return [compare_one(name) for name in expected.arrays | actual.arrays]


def drift(expected: Outputs, other: Outputs) -> float | None:
    """The largest difference between two runs, as a share of an output's largest value."""
    names = expected.arrays.keys() & other.arrays.keys()
    found = [compare(name, expected.arrays[name], other.arrays[name], rtol=0) for name in names]
    return largest_error(found)


def crashed(error: Exception) -> Verification:
    """The verdict on a second model that raised this error."""
    message = f"the second model fails where the first runs: {described(error)}"
    return Verification(verdict="failed", message=message)


def _compare_beyond_rounding(
    first: MakeCopy, example: Example, expected: Outputs, actual: Outputs, options: RunOptions
) -> list[Difference]:
    """Compare two runs. If they differ, compare again and allow for the first's rounding error."""
    differences = compare_outputs(expected, actual, options)
    if options.rtol is None and any(each.problem for each in differences):
        with suppress(Exception):  # the model may not run in float64
            exact = run(first(IN_FLOAT64), example.in_float64(), options.seed)
            return compare_outputs(expected, actual, options, exact)
    return differences


def verify_outputs(
    first: MakeCopy, second: MakeCopy, example: Example, options: RunOptions
) -> Verification:
    """Compare two models on an example, and on a variant of it with other values.

    Inner tensors are left out, since a Conv returns other numbers once a BatchNorm is folded in.
    """
    check_options(options)
    with failing_as(example.failure):
        runs = [(example, run(first(IN_OWN_TYPES), example, options.seed))]
    # Add one variant with shuffled floats: with a larger batch if the model takes it, or else not.
    for variant in example.variants(options.seed):
        with suppress(Exception):  # the model may refuse the variant
            outputs = run(first(IN_OWN_TYPES), variant, options.seed)
            if not first_nan(outputs.arrays):
                runs.append((variant, outputs))
                break

    differences = []
    for given, expected in runs:
        try:
            actual = run(second(IN_OWN_TYPES), given, options.seed)
        except Exception as error:
            return crashed(error)
        differences += _compare_beyond_rounding(first, given, expected, actual, options)
    whole = WholeRun(outputs=worst_by_name(differences), run_count=len(runs), must_agree=True)
    return conclude(regions=[], whole=whole, why_unchecked=_why_no_evidence(runs))


def check_export(original: MakeCopy, given: Example, path: Path, written: nn.Module) -> None:
    """Raise `InputError` unless `written`, the export for `path`, computes what the model does."""
    example, expected = run_on_varied_values(original, given, seed=0)
    with failing_as(lambda error: cannot_write(path, f"the export fails ({described(error)})")):
        actual = run(written, example, seed=0)
    differences = _compare_beyond_rounding(original, example, expected, actual, RunOptions())
    misses = [each for each in differences if each.problem]
    if not misses:
        return
    # An output that changes with the seed is random, and an export draws other numbers.
    reseeded = compare_outputs(expected, run(original(IN_OWN_TYPES), example, seed=1), RunOptions())
    random = {each.name for each in reseeded if each.problem}
    for miss in misses:
        if miss.name not in random:
            problem = f"PyTorch's exporter changes the model: '{miss.name}' {miss.problem}"
            raise cannot_write(path, problem)


def _why_no_evidence(runs: Sequence[tuple[Example, Outputs]]) -> str | None:
    """Why agreement on these runs proves nothing, as in a constant output. None if it is proof."""
    advice = "Give real data as the example"
    example, first = runs[0]
    if first_nan(first.arrays):
        return f"the first model gives NaN in '{first_nan(first.arrays)}'. {advice}"
    has_floats = any(each.is_floating_point() and each.numel() > 1 for each in example.tensors)
    for name, array in first.arrays.items():
        if has_floats and len(runs) > 1:  # the output must follow the input
            other = runs[-1][1].arrays.get(name, array)
            if other.ndim and array.ndim:
                other = other[: len(array)]  # the variant may have one more sample
        else:  # its elements must at least differ from each other
            other = np.roll(array, 1)
        if compare_by_channel(name, array, other, first.precision.rtol, atol=0).problem:
            return None  # one output that varies is enough
    return f"no output changes with the inputs tried, so a fault could hide. {advice}"
