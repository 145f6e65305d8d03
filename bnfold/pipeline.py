"""The steps behind both the public functions and the command line.

An *adapter* is the module that does the work for one framework, ONNX or PyTorch. `adapter_for`
chooses it. `fold_model` has it fold a copy of the model, then verifies and times that copy against
the source. `inspect_model` has it list and check the model's norms.

The user's settings come in three groups: `FoldOptions` (what to fold), `RunOptions` (how to run the
models) and `GivenCalls` (the example arguments of a PyTorch model).
"""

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

    # The default keeps a bare `FoldResult` a valid annotation. Python takes one only from 3.13 on.
    Result = typing_extensions.TypeVar("Result", covariant=True, default=Any)
else:
    Result = TypeVar("Result", covariant=True)


class FoldResult(Generic[Result]):
    """A folded model and its report, as `bnfold.fold` returns them.

    Attributes:
        model: The folded model.
        report: What was folded, what stays and why, the verification and the timings.

    Example:
        result = bnfold.fold("model.onnx")
        print(result.report.batch_norms)
        result.save("folded.onnx")
    """

    def __init__(self, folded: Folded, report: Report, read: Sequence[Path] = ()) -> None:
        self._folded = folded
        self._read = read
        self.report = report

    @property
    def model(self) -> Result:
        """An `onnx.ModelProto` that holds all its weights, or a PyTorch model like the source.

        For an ONNX model over 2 GB use `save` instead, which writes one tensor at a time.
        """
        return cast(Result, self._folded.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. The file appears whole or not at all.

        In the main thread, SIGTERM or SIGHUP undoes an unfinished save before it ends the process.

        Args:
            path: The file to write. It may be the source, but no other file that the fold read.
                For a PyTorch model its suffix chooses the format: .safetensors, .pt2 or .onnx.

        Raises:
            InputError: The file cannot be written, or its suffix does not suit the model.
        """
        check_unused(Path(path), self._read)  # refuses to overwrite a file that the fold read
        self._folded.save(Path(path))


def fold_model(
    model: Any,
    options: FoldOptions,
    running: RunOptions,
    given: GivenCalls,
    verify: bool,
    bench: bool,
    notes: Sequence[str] = (),
) -> FoldResult:
    """Fold, verify and time, as `bnfold.fold` describes. `notes` tell how the model was opened."""
    folded = adapter_for(given, model).fold(model, options, given)
    report = replace(
        folded.report,
        changed=folded.differs,
        notes=(*notes, *folded.report.notes),
        warnings=(*folded.report.warnings, *options.unmatched_notes),
    )
    if verify and folded.differs:
        running.progress("Verifying")
        verification = folded.verify(running)
        report = replace(report, verification=verification)
        if verification.verdict == "failed":
            raise VerificationError(report)
        if verification.verdict == "could-not-check":
            raise CannotVerifyError(report)
        if bench:
            running.progress("Timing")
            report = _with_timings(report, folded, running)
    return FoldResult(folded, report, files_read(model, running.inputs))


def _with_timings(report: Report, folded: Folded, running: RunOptions) -> Report:
    try:
        timings = tuple(folded.bench(running))
    except InputError as error:
        # The fold is verified, so a runtime that will not time it is no reason to lose it.
        return replace(report, warnings=(*report.warnings, f"Not timed: {error}."))
    slower = [
        f"The folded model measured slower ({timing.speedup:.2f}x) with {timing.setting}."
        for timing in timings
        if timing.verdict == "slower"
    ]
    return replace(report, timings=timings, warnings=(*report.warnings, *slower))


def inspect_model(
    model: Any, options: FoldOptions, running: RunOptions, given: GivenCalls
) -> "Inspected":
    """Find a model's norms, and plan a fold with these options."""
    inspected = adapter_for(given, model).inspect(model, options, running, given)
    inspected.notes += options.unmatched_notes
    return inspected


def files_read(model: Any, inputs: Any = None) -> list[Path]:
    """The real paths of the other files that a run reads: input data and external weights."""
    paths = []
    if isinstance(inputs, str | os.PathLike):
        paths.append(inputs)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() not in TORCH_SUFFIXES:
        from bnfold.onnx.files.reading import data_files_of

        paths += data_files_of(Path(model))
    return [Path(os.path.realpath(path)) for path in paths]


def adapter_for(given: GivenCalls, model: Any, *others: Any) -> Adapter:
    """Import the adapter of the models' framework. Raises `InputError` if none suits them all."""
    if any(_is_torch(other) != _is_torch(model) for other in others):
        raise InputError(
            "one model is PyTorch and the other is not. Give two of the same framework"
        )
    if _is_torch(model):
        with needs_extra("torch", "a PyTorch model"):
            from bnfold.torch import adapter as torch_adapter
        return torch_adapter
    if isinstance(model, Mapping):
        raise InputError(
            "a state dict is not a model. Load it into its torch.nn.Module, and give that"
        )
    if not given.is_empty:
        raise InputError(
            "example arguments are for PyTorch models. Give an ONNX model's data as inputs=..."
        )
    from bnfold.onnx import adapter as onnx_adapter

    return onnx_adapter


def _is_torch(model: Any) -> bool:
    # Importing torch is slow. If it is not imported yet, the model cannot be a PyTorch one.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
