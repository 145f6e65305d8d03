"""Fold, verify and time ONNX models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from bnfold.errors import InputError, TrainingModeError
from bnfold.onnx.files import writing
from bnfold.onnx.files.reading import Source
from bnfold.onnx.fold.fixed_shapes import fixed_shape_notes
from bnfold.onnx.fold.force_eval import in_eval_form
from bnfold.onnx.fold.rounds import fold_all
from bnfold.onnx.fold.simplify import simplified
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.inspect.norms import inspect as inspect
from bnfold.onnx.lift.modes import training_finding
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS
from bnfold.onnx.model.mxnet import mend_spatial_flags
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.summary import forced_eval_note, mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification


@dataclass
class FoldedOnnx:
    report: Report
    differs: bool
    _source: Source
    _open_reference: Callable[[], Model]
    """What the folded model must equal: the source, or its inference form if that was forced."""
    _was_forced: bool
    _suspects: list[str]
    """What to say of the other tools that changed the model, if verification fails."""
    _folded: Model

    @property
    def model(self) -> onnx.ModelProto:
        if self._folded.data_files:
            self._folded = Model(self._folded.in_memory())
        return self._folded.proto

    def verify(self, options: RunOptions) -> Verification:
        # ONNX Runtime is slow to import, and --no-verify runs nothing.
        from bnfold.onnx.verify import checks

        result = checks.compare(self._open_reference(), self._folded, options)
        if self._was_forced:
            movement = checks.output_movement(self._source.open(), self._folded, options)
            result = replace(result, notes=(forced_eval_note(movement), *result.notes))
        if result.verdict == "failed":
            return replace(result, message=". ".join([result.message, *self._suspects]))
        return result

    def bench(self, options: RunOptions) -> list[Timing]:
        from bnfold.onnx.verify import latency

        return latency.time_models(self._open_reference(), self._folded, options)

    def save(self, path: Path) -> None:
        writing.save(self._folded, path)


def fold(model: Any, options: FoldOptions, _calls: GivenCalls) -> FoldedOnnx:
    source = Source(model)
    work = Workspace(source.open(), options)
    training = work.training_nodes()
    if training and not options.force_eval:
        raise TrainingModeError([training_finding(node) for _, node in training])
    before, inputs = work.census(), work.root.inputs
    open_reference = (
        partial(in_eval_form, source, options) if training else partial(_runnable, source)
    )
    if options.simplify:
        work = Workspace(simplified(open_reference(), options.keep_initializer_inputs), options)
    elif training:
        work = Workspace(open_reference(), options)
    remaining = work.census() if options.simplify else before
    advice = [] if options.simplify else fixed_shape_notes(work)
    outcome = fold_all(work)
    left = {value.name for value in work.model.proto.graph.input}
    removed = tuple(name for name in inputs if name not in left)
    differs = options.simplify or bool(training) or outcome.changed_anything or bool(removed)
    if differs and work.model.proto.training_info:
        raise InputError(
            "the model carries training_info, which a fold would break. Export it for inference only"
        )
    if differs and work.inlining:
        work.inlining.restore()
    folded = work.model if differs else source.open()

    operators = Count(before=before.total(), after=remaining.total() + outcome.added_operators)
    report = summarise(
        "onnx", outcome.plan, sum(before[kind] for kind in LAYERS), operators, outcome.rewritten
    )
    notes = mode_and_norm_notes(
        len(training), sum(before[kind] for kind in NORM_OPERATORS), options.norm_affine
    )
    absorbed = sum(
        len(merged.replaced) - 3 for merged in outcome.grouped
    )  # all but its Split, Concat and one Conv
    layers = replace(report.layers, after=report.layers.after - absorbed)
    report = replace(report, layers=layers, merged=(*report.merged, *outcome.grouped))
    report = replace(
        report, removed_inputs=removed, notes=(*notes, *outcome.notes, *report.notes, *advice)
    )
    suspects = ["onnxsim may be the cause: run without --simplify"] if options.simplify else []
    suspects += (
        ["The opset conversion may be the cause: run without --opset"]
        if outcome.was_converted
        else []
    )
    return FoldedOnnx(report, differs, source, open_reference, bool(training), suspects, folded)


def verify(first: Any, second: Any, options: RunOptions, _calls: GivenCalls) -> Verification:
    from bnfold.onnx.verify import checks

    return checks.compare(_checked(first), _checked(second), options)


def bench(first: Any, second: Any, options: RunOptions, _calls: GivenCalls) -> list[Timing]:
    from bnfold.onnx.verify import latency

    return latency.time_models(_checked(first), _checked(second), options)


def _checked(given: Any) -> Model:
    """Open a model to run it, after checking that it is within bnfold's limits."""
    source = Source(given)
    Workspace(source.open(), FoldOptions())
    return _runnable(source)


def _runnable(source: Source) -> Model:
    return mend_spatial_flags(source.open())
