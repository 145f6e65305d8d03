"""Verify that a folded PyTorch model computes what the original did, fold by fold, in float64.

The original runs first, and its tensors are kept wherever a fold or a changed block ends. Then the
folded model runs. At the end of each fold its tensor is compared, and overwritten with the
original's. So the next block starts from the same inputs in both models, and no rounding adds up.

Both models then run once in their own dtypes, for the end-to-end error that users expect to see.

A *block* is a module that holds two or more layers or norms, and an `Example` is one call's
arguments. A `MakeCopy` makes a new copy of a model, in float64 or in its own types. A `Difference`
is the error of one tensor, with a `problem` if that is too large. The error is None if it is no
number, as for a NaN or another shape. `conclude` makes a verdict of the differences.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnfold.core.precision import FLOAT64, Precision
from bnfold.options import RunOptions
from bnfold.report.summary import forced_eval_note
from bnfold.report.types import Verification
from bnfold.torch.model.examples import Example
from bnfold.torch.model.running import wrapping_forwards
from bnfold.torch.model.tensors import is_plain, named_tensors, to_numpy
from bnfold.torch.verify import outputs
from bnfold.torch.verify.outputs import IN_OWN_TYPES, MakeCopy, Outputs
from bnfold.verification.difference import Difference, first_nan, worst_by_name
from bnfold.verification.verdict import WholeRun, conclude

# A channel's tolerance is relative to its own size plus this share of the largest channel's, since
# a nearly dead channel still has the rounding error of its neighbours' sums.
_SMALLEST_CHANNEL = 0.05
_NO_FLOAT64 = "The model does not run in float64, so its folds were checked in its own types."


class Region(NamedTuple):
    """A module whose output must be what it was."""

    fold_name: str
    """The fold to blame if it is not."""
    precision: Precision
    """The float type of that output in the user's model, which sets the tolerance."""
    ends_fold: bool
    """True for a layer or norm, whose output is then overwritten. A block's is only compared."""


def verify_fold(
    original: MakeCopy,
    folded: MakeCopy,
    regions: Mapping[str, Region],
    examples: Sequence[Example],
    options: RunOptions,
) -> Verification:
    """Compare a model with its folded form.

    Args:
        original: Makes copies of the unfolded model.
        folded: Makes copies of the folded one.
        regions: By the path that a module has in both.
        examples: The calls to compare them on.
        options: The seed and the tolerances.
    """
    outputs.check_options(options)
    in_regions = []
    in_outputs = []
    own_drifts = []  # between the original in its own types and in float64
    notes: tuple[str, ...] = ()
    for given in examples:
        example, expected = outputs.run_on_varied_values(original, given, options.seed)
        if first_nan(expected.arrays):
            problem = f"the original model gives NaN in '{first_nan(expected.arrays)}'"
            advice = "Give real data as the example, or fold with --no-verify (verify=False)"
            return conclude(regions=[], whole=WholeRun(), why_unchecked=f"{problem}. {advice}")
        try:
            check = _RegionCheck(original, regions, example, options, in_float64=True)
            own_drifts.append(outputs.drift(expected, check.original_outputs))
        except Exception:  # nobody promised that the model runs in float64
            check = _RegionCheck(original, regions, example, options, in_float64=False)
            notes = (_NO_FLOAT64,)
        try:
            in_regions += check.compare_with(folded)
            actual = outputs.run(folded(IN_OWN_TYPES), example, options.seed)
        except Exception as error:
            return outputs.crashed(error)
        in_outputs += outputs.compare_outputs(expected, actual, options)

    # A new NaN or another dtype is a fault. Another shape may not be, since rounding can change
    # how many boxes a detector returns.
    is_broken = any(each.error is None and not each.shapes_differ for each in in_outputs)
    # The whole outputs also decide if the user gave the tolerance, or no region was compared.
    # Otherwise their difference is only reported, beside how far rounding moves the original's.
    must_agree = is_broken or options.rtol is not None or not in_regions
    own_drift = max((drift for drift in own_drifts if drift is not None), default=None)
    run = WholeRun(
        outputs=worst_by_name(in_outputs),
        run_count=len(examples),
        own_drift=own_drift,
        must_agree=must_agree,
        notes=notes,
    )
    return conclude(worst_by_name(in_regions), run)


class _RegionCheck:
    """Runs the original at once and keeps its tensors. `compare_with` runs the folded model."""

    def __init__(
        self,
        original: MakeCopy,
        regions: Mapping[str, Region],
        example: Example,
        options: RunOptions,
        in_float64: bool,
    ) -> None:
        self._regions = regions
        self._example = example.in_float64() if in_float64 else example
        self._options = options
        self._in_float64 = in_float64
        self._expected: dict[str, deque[Tensor]] = defaultdict(deque)  # one for each call
        self._differences: list[Difference] = []
        self.original_outputs = self._run(original(in_float64), self._keep)

    def compare_with(self, folded: MakeCopy) -> list[Difference]:
        self._run(folded(self._in_float64), self._compare)
        return self._differences

    def _run(self, model: nn.Module, visit: Callable[[str, Region, Tensor], None]) -> Outputs:
        def call(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            for name, tensor in named_tensors(result, path or "the model's result"):
                if tensor.is_floating_point() and is_plain(tensor):  # dense, and no subclass
                    visit(name, self._regions[path], tensor)
            return result

        modules = {path: model.get_submodule(path) for path in self._regions}
        with wrapping_forwards(modules, call):  # each module's forward goes through `call`
            return outputs.run(model, self._example, self._options.seed)

    def _keep(self, name: str, region: Region, tensor: Tensor) -> None:
        # float32 halves the memory. Both models go on from the rounded tensor.
        is_narrowed = tensor.dtype is torch.float64 and region.precision is not FLOAT64
        kept = tensor.to(torch.float32 if is_narrowed else tensor.dtype, copy=True)
        self._expected[name].append(kept)
        _overwrite(region, tensor, kept)

    def _compare(self, name: str, region: Region, tensor: Tensor) -> None:
        problem = "is computed more often than in the original"
        difference = Difference(name, error=None, tolerance=0.0, problem=problem)
        if self._expected[name]:
            kept = self._expected[name].popleft()
            actual = to_numpy(tensor.to(kept.dtype))
            rtol = region.precision.rtol if self._options.rtol is None else self._options.rtol
            shared_rtol = _SMALLEST_CHANNEL * rtol
            difference = outputs.compare_by_channel(
                name, to_numpy(kept), actual, rtol, self._options.atol, shared_rtol
            )
            _overwrite(region, tensor, kept)
        self._differences.append(replace(difference, region=region.fold_name, is_output=False))


def _overwrite(region: Region, tensor: Tensor, values: Tensor) -> None:
    """After a fold, go on from `values`. Write in place, so that views of the tensor follow."""
    if region.ends_fold and tensor.shape == values.shape:
        with suppress(RuntimeError):  # an expanded tensor cannot be written to
            tensor.copy_(values)


def with_forced_eval_note(
    result: Verification, given: nn.Module, folded: nn.Module, example: Example
) -> Verification:
    """Note how far --force-eval moved the outputs. `given` is a copy still in training mode."""
    movement = None
    with suppress(Exception):  # in training mode a batch of one can fail
        runs = [outputs.run(model, example, seed=0) for model in (given, folded)]
        movement = outputs.drift(*runs)
    return replace(result, notes=(*result.notes, forced_eval_note(movement)))
