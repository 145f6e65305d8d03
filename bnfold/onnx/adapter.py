"""Fold, verify, time and inspect ONNX models. `bnfold/adapter.py` describes this interface.

ONNX Runtime is slow to import, and --no-verify runs nothing. So the modules that need it are
imported where they are used.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from bnfold.errors import InputError, TrainingModeError
from bnfold.onnx.apply import leftover
from bnfold.onnx.files import writing
from bnfold.onnx.files.reading import Source
from bnfold.onnx.fold.fixed_shapes import fixed_shape_notes
from bnfold.onnx.fold.force_eval import in_eval_form
from bnfold.onnx.fold.rounds import Outcome, fold_all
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
from bnfold.report.types import Count, Report, Timing, Verification, counted


@dataclass
class FoldedOnnx:
    """A folded model, beside the source that it came from."""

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
        from bnfold.onnx.verify import checks

        result = checks.compare(self._open_reference(), self._folded, options, is_fold=True)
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
    """Fold a path or a `ModelProto`. Raises `InputError` or `TrainingModeError`."""
    source = Source(model)
    work = Workspace(source.open(), options)
    training = work.training_nodes()
    if training and not options.force_eval:
        raise TrainingModeError([training_finding(node) for _, node in training])
    source_inputs = work.root.inputs
    source_operators = work.count_operators()
    operators = source_operators.total()

    open_reference = partial(_runnable, source)
    if training:
        open_reference = partial(in_eval_form, source, options)
    if options.simplify:
        work = Workspace(simplified(open_reference(), options.keep_initializer_inputs), options)
        operators = work.count_operators().total()
    elif training:
        work = Workspace(open_reference(), options)
    advice = [] if options.simplify else fixed_shape_notes(work)
    outcome = fold_all(work)

    inputs = {value.name for value in work.model.proto.graph.input}
    removed_inputs = tuple(name for name in source_inputs if name not in inputs)
    differs = bool(outcome.changed_anything or removed_inputs or training or options.simplify)
    folded = _finished(work) if differs else source.open()

    can_rewrite = work.model.opset >= leftover.FIRST_OPSET
    report = _report(outcome, source_operators, operators + outcome.added_operators, can_rewrite)
    if report.batch_norms.after and not can_rewrite:
        advice.append(
            f"At opset {work.model.opset}, a BatchNorm that stays cannot be written as other "
            f"operators. --opset {leftover.FIRST_OPSET} or newer allows it."
        )
    other_norms = sum(source_operators[kind] for kind in NORM_OPERATORS)
    notes = mode_and_norm_notes(len(training), other_norms, options.norm_affine)
    notes += (*outcome.notes, *report.notes, *advice)
    changes = list(outcome.other_changes)
    if training:
        changes.append(f"took {counted(len(training), 'layer')} out of training mode")
    if options.simplify:
        changes.append("ran onnxsim")
    report = replace(
        report, other_changes=tuple(changes), removed_inputs=removed_inputs, notes=notes
    )

    suspects = []
    if options.simplify:
        suspects.append("onnxsim may be the cause: run without --simplify")
    if outcome.was_converted:
        suspects.append("The opset conversion may be the cause: run without --opset")
    return FoldedOnnx(report, differs, source, open_reference, bool(training), suspects, folded)


def _finished(work: Workspace) -> Model:
    """The edited model, with its untouched function calls put back."""
    if work.model.proto.training_info:
        raise InputError(
            "the model carries training_info, which a fold would break. "
            "Export it for inference only"
        )
    if work.inlining:
        work.inlining.restore()
    return work.model


def _report(
    outcome: Outcome, source_operators: Counter[str], operators_left: int, can_rewrite: bool
) -> Report:
    source_layers = sum(source_operators[kind] for kind in LAYERS)
    operators = Count(before=source_operators.total(), after=operators_left)
    report = summarise(
        "onnx", outcome.plan, source_layers, operators, outcome.rewritten, can_rewrite
    )
    # A grouped Conv replaces a Split, a Concat and some Convs, and is one layer itself.
    absorbed = sum(len(merged.replaced) - 3 for merged in outcome.grouped)
    layers = replace(report.layers, after=report.layers.after - absorbed)
    return replace(report, layers=layers, merged=(*report.merged, *outcome.grouped))


def verify(first: Any, second: Any, options: RunOptions, _calls: GivenCalls) -> Verification:
    """Compare two models, each a path or a `ModelProto`."""
    from bnfold.onnx.verify import checks

    return checks.compare(_checked(first), _checked(second), options)


def bench(first: Any, second: Any, options: RunOptions, _calls: GivenCalls) -> list[Timing]:
    """Time the second model against the first."""
    from bnfold.onnx.verify import latency

    return latency.time_models(_checked(first), _checked(second), options)


def _checked(given: Any) -> Model:
    """Open a model to run it, after checking that it is within bnfold's limits."""
    source = Source(given)
    Workspace(source.open(), FoldOptions())
    return _runnable(source)


def _runnable(source: Source) -> Model:
    return mend_spatial_flags(source.open())
