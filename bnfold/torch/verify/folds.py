"""Verify each fold where it stands: in its block, on that block's own inputs, in float64.

The original runs first, and its tensors are kept wherever a fold or a changed block ends. Then the
folded model runs. At the end of each fold its tensor is compared, and overwritten with the
original's. So the next block starts from the same inputs in both models, and no rounding adds up.

One run of both models in their own types follows, for the figure that users expect.

A *block* is a module that holds two or more layers or norms, and an `Example` is one call's
arguments. A `Difference` is the error of one tensor, and `conclude` makes a verdict of those.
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
from bnfold.torch.verify.outputs import MakeCopy, Outputs
from bnfold.verification.difference import Difference, first_nan, worst_by_name
from bnfold.verification.verdict import WholeRun, conclude

# A channel that is nearly dead still has the rounding error of its neighbours' sums.
_SMALLEST_CHANNEL = 0.05
_NO_FLOAT64 = "The model does not run in float64, so its folds were checked in its own types."


class Region(NamedTuple):
    """A module whose output must be what it was."""

    fold: str
    """The name of the fold to blame."""
    precision: Precision
    ends_fold: bool
    """True for a layer or norm, and False for the block around it."""


def verify_fold(
    source: MakeCopy,
    folded: MakeCopy,
    regions: Mapping[str, Region],
    examples: Sequence[Example],
    running: RunOptions,
) -> Verification:
    """Compare a model with its folded form.

    Args:
        source: Makes copies of the unfolded model.
        folded: Makes copies of the folded one.
        regions: By the path that a module has in both.
        examples: The calls to compare them on.
        running: The seed and the tolerances.
    """
    outputs.check_options(running)
    found = []
    whole = []
    own_drifts = []
    notes: tuple[str, ...] = ()
    for given in examples:
        example, expected = outputs.run_on_varied_values(source, given, running.seed)
        if first_nan(expected.arrays):
            problem = f"the original model gives NaN in '{first_nan(expected.arrays)}'"
            advice = "Give real data as the example, or fold with --no-verify (verify=False)"
            return conclude([], WholeRun(), f"{problem}. {advice}")
        try:
            check = _RegionCheck(source, regions, example, running, in_float64=True)
            own_drifts.append(outputs.drift(expected, check.original_outputs))
        except Exception:  # nobody promised that the model runs in float64
            check = _RegionCheck(source, regions, example, running, in_float64=False)
            notes = (_NO_FLOAT64,)
        try:
            found += check.compare_with(folded)
            actual = outputs.run(folded(False), example, running.seed)
        except Exception as error:
            return outputs.crashed(error)
        whole += outputs.compare_outputs(expected, actual, running)

    # Rounding can change how many boxes a detector returns. It makes no NaN and no other dtype.
    problems = [each.problem or "" for each in whole if each.error is None]
    is_broken = any(not problem.startswith("has shape") for problem in problems)
    # Otherwise a difference in the whole outputs is reported as drift, and fails nothing.
    must_agree = is_broken or running.rtol is not None or not found
    own_drift = max((drift for drift in own_drifts if drift is not None), default=None)
    run = WholeRun(
        outputs=worst_by_name(whole),
        samples=len(examples),
        own_drift=own_drift,
        must_agree=must_agree,
        notes=notes,
    )
    return conclude(worst_by_name(found), run)


class _RegionCheck:
    """Runs the original at once and keeps its tensors. `compare_with` runs the folded model."""

    def __init__(
        self,
        source: MakeCopy,
        regions: Mapping[str, Region],
        example: Example,
        running: RunOptions,
        in_float64: bool,
    ) -> None:
        self._regions = regions
        self._example = example.in_float64() if in_float64 else example
        self._running = running
        self._in_float64 = in_float64
        self._expected: dict[str, deque[Tensor]] = defaultdict(deque)  # one for each call
        self._differences: list[Difference] = []
        self.original_outputs = self._run(source(in_float64), self._keep)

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
            return outputs.run(model, self._example, self._running.seed)

    def _keep(self, name: str, region: Region, tensor: Tensor) -> None:
        # float32 halves the memory. Both models go on from the rounded tensor.
        is_narrowed = tensor.dtype is torch.float64 and region.precision is not FLOAT64
        kept = tensor.to(torch.float32 if is_narrowed else tensor.dtype, copy=True)
        self._expected[name].append(kept)
        _overwrite(region, tensor, kept)

    def _compare(self, name: str, region: Region, tensor: Tensor) -> None:
        difference = Difference(name, None, 0.0, "is computed more often than in the original")
        if self._expected[name]:
            kept = self._expected[name].popleft()
            actual = to_numpy(tensor.to(kept.dtype))
            rtol = region.precision.rtol if self._running.rtol is None else self._running.rtol
            difference = outputs.compare_by_channel(
                name, to_numpy(kept), actual, rtol, self._running.atol, _SMALLEST_CHANNEL * rtol
            )
            _overwrite(region, tensor, kept)
        self._differences.append(replace(difference, region=region.fold, is_output=False))


def _overwrite(region: Region, tensor: Tensor, values: Tensor) -> None:
    """Write in place, so that the model's tensors share memory as they do without this check."""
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
