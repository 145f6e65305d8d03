"""The steps behind the public functions and the command line: choose the adapter, then fold, verify and time."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from bnfold.adapter import Adapter, Folded
from bnfold.errors import CannotVerifyError, InputError, VerificationError, needs_extra
from bnfold.files import TORCH_SUFFIXES, check_unused
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Report

if TYPE_CHECKING:
    import typing_extensions

    from bnfold.inspection.inspected import Inspected

    # The default keeps a bare `FoldResult` a valid annotation. Python itself takes a default only from 3.13 on.
    Result = typing_extensions.TypeVar("Result", covariant=True, default=Any)
else:
    Result = TypeVar("Result", covariant=True)


class FoldResult(Generic[Result]):
    """A folded model and its report."""

    def __init__(self, folded: Folded, report: Report, read: Sequence[Path] = ()) -> None:
        self._folded, self._read = folded, read
        self.report = report

    @property
    def model(self) -> Result:
        """A self-contained `onnx.ModelProto`, or a PyTorch model of the source's class."""
        return cast(Result, self._folded.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The file appears whole or not at all, and may be the source, but no other input."""
        check_unused(Path(path), self._read)
        self._folded.save(Path(path))


def files_read(model: Any, inputs: Any = None) -> list[Path]:
    """The real paths of the other files that a run reads: input data and external weights."""
    found = [inputs] if isinstance(inputs, str | os.PathLike) else []
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() not in TORCH_SUFFIXES:
        from bnfold.onnx.files.reading import data_files_of

        found += data_files_of(Path(model))
    return [Path(os.path.realpath(path)) for path in found]


def inspect_model(
    model: Any, options: FoldOptions, running: RunOptions, given: GivenCalls
) -> "Inspected":
    found = adapter_for(given, model).inspect(model, options, running, given)
    found.notes += options.unmatched_notes
    return found


def check(
    folded: Folded,
    options: FoldOptions,
    running: RunOptions,
    verify: bool,
    bench: bool,
    notes: Sequence[str] = (),
    read: Sequence[Path] = (),
) -> FoldResult:
    """Verify and time what an adapter folded. `notes` tell how the model was opened; `read` is never written."""
    report = folded.report
    report = replace(
        report, notes=(*notes, *report.notes), warnings=(*report.warnings, *options.unmatched_notes)
    )
    if verify and folded.differs:
        running.progress("Verifying")
        verification = folded.verify(running)
        report = replace(report, verification=verification)
        if not verification:
            raise (VerificationError if verification.verdict == "failed" else CannotVerifyError)(
                report
            )
        if bench:
            running.progress("Timing")
            report = _with_timings(report, folded, running)
    return FoldResult(folded, report, read)


def _with_timings(report: Report, folded: Folded, running: RunOptions) -> Report:
    try:
        timings = tuple(folded.bench(running))
    except (
        InputError
    ) as error:  # the fold is verified, so a runtime that will not time it is no reason to lose it
        return replace(report, warnings=(*report.warnings, f"Not timed: {error}."))
    slower = (
        f"The folded model measured slower ({timing.speedup:.2f}x) with {timing.setting}."
        for timing in timings
        if timing.verdict == "slower"
    )
    return replace(report, timings=timings, warnings=(*report.warnings, *slower))


def is_torch(model: Any) -> bool:
    # Do not import torch, which is slow. If it is not imported yet, the model cannot be a PyTorch one.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def adapter_for(given: GivenCalls, model: Any, *others: Any) -> Adapter:
    if any(is_torch(other) != is_torch(model) for other in others):
        raise InputError(
            "one model is PyTorch and the other is not. Give two of the same framework"
        )
    if is_torch(model):
        with needs_extra("torch", "a PyTorch model"):
            from bnfold.torch import adapter as torch_adapter
        return torch_adapter
    if isinstance(model, Mapping):
        raise InputError(
            "a state dict is not a model. Load it into its torch.nn.Module, and give that"
        )
    if any(
        example is not None and not (isinstance(example, tuple) and not example)
        for example in given
    ):
        raise InputError(
            "example arguments are for PyTorch models. Give an ONNX model's data as inputs=..."
        )
    from bnfold.onnx import adapter as onnx_adapter

    return onnx_adapter
