"""Fold, verify, time and inspect ONNX models, for the command and the public functions.

To fold is to move BatchNorms into the weights of neighbouring layers. The PyTorch side has the same
`fold`, `verify`, `bench` and `inspect`, and only it uses example calls (`GivenCalls`). A `Source`
opens fresh copies of the user's model, each a `Model`: a `ModelProto` whose weights may lie on
disk. A `Workspace` indexes one, with its main graph as `root`. `fold_all` edits the model in place,
and this module turns its `Outcome` into the `Report`.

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
from bnfold.onnx.fold.force_eval import in_eval_form
from bnfold.onnx.fold.rounds import Outcome, fold_all
from bnfold.onnx.fold.simplify import simplified, simplify_advice
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.inspect.norms import inspect as inspect
from bnfold.onnx.lift.modes import training_finding
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS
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
    """Whether the folded model differs from the source at all. If not, verification is skipped."""
    _source: Source
    _open_reference: Callable[[], Model]
    """Opens what the folded model must equal: the source, or its eval form under --force-eval."""
    _was_forced: bool
    """Whether --force-eval took layers out of training mode."""
    _failure_hints: list[str]
    """What to say of the other tools that changed the model, if verification fails."""
    _folded: Model

    @property
    def model(self) -> onnx.ModelProto:
        if self._folded.data_files:  # load the external weights, once
            self._folded = Model(self._folded.in_memory())
        return self._folded.proto

    def verify(self, options: RunOptions) -> Verification:
        from bnfold.onnx.verify import checks

        result = checks.compare(self._open_reference(), self._folded, options, is_fold=True)
        if self._was_forced:  # also tell the user how far that moved the outputs
            movement = checks.output_movement(self._source.open(), self._folded, options)
            result = replace(result, notes=(forced_eval_note(movement), *result.notes))
        if result.verdict == "failed":
            return replace(result, message=". ".join([result.message, *self._failure_hints]))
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
    source_opset = work.model.opset
    source_inputs = work.root.inputs
    source_operators = work.count_operators()

    open_reference = partial(in_eval_form, source, options) if training else source.open
    if options.simplify:
        work = Workspace(simplified(open_reference(), options.keep_initializer_inputs), options)
    elif training:
        work = Workspace(open_reference(), options)
    advice = [] if options.simplify else simplify_advice(work)
    outcome = fold_all(work)

    failure_hints = []
    if training:
        outcome.other_changes.append(f"took {counted(len(training), 'layer')} out of training mode")
    if options.simplify:
        outcome.other_changes.append("ran onnxsim")
        failure_hints.append("onnxsim may be the cause: run without --simplify")
    if work.model.opset != source_opset:
        failure_hints.append("The opset conversion may be the cause: run without --opset")

    report = _report(work, outcome, source_operators)
    other_norms = sum(source_operators[kind] for kind in NORM_OPERATORS)  # LayerNorm and the like
    notes = mode_and_norm_notes(len(training), other_norms, options.norm_affine)
    # Some exporters list the weights as inputs too, and a fold takes those out of the list.
    inputs = set(work.root.inputs)
    removed_inputs = tuple(name for name in source_inputs if name not in inputs)
    report = replace(report, removed_inputs=removed_inputs, notes=(*notes, *report.notes, *advice))

    differs = outcome.changed_anything or bool(removed_inputs)
    if differs and work.model.proto.training_info:
        raise InputError(
            "the model carries training_info, which a fold would break. "
            "Export it for inference only"
        )
    folded = work.finished() if differs else source.open_unchanged()
    return FoldedOnnx(
        report=report,
        differs=differs,
        _source=source,
        _open_reference=open_reference,
        _was_forced=bool(training),
        _failure_hints=failure_hints,
        _folded=folded,
    )


def _report(work: Workspace, outcome: Outcome, source_operators: Counter[str]) -> Report:
    source_layers = sum(source_operators[kind] for kind in LAYERS)
    operators = Count(before=source_operators.total(), after=work.count_operators().total())
    # --leftover writes a BatchNorm that stays as other operators, but not in the oldest opsets.
    can_rewrite = work.model.opset >= leftover.FIRST_OPSET
    report = summarise(
        "onnx", outcome.plan, source_layers, operators, outcome.rewritten, can_rewrite
    )
    notes = [*outcome.notes, *report.notes]
    if report.batch_norms.after and not can_rewrite:
        notes.append(
            f"At opset {work.model.opset}, a BatchNorm that stays cannot be written as other "
            f"operators. --opset {leftover.FIRST_OPSET} or newer allows it."
        )
    # One grouped Conv replaces n + 2 nodes (a Split, n Convs and a Concat), so n - 1 layers go.
    layers_saved = sum(len(merged.replaced) - 3 for merged in outcome.grouped)
    return replace(
        report,
        layers=replace(report.layers, after=report.layers.after - layers_saved),
        merged=(*report.merged, *outcome.grouped),
        other_changes=tuple(outcome.other_changes),
        notes=tuple(notes),
    )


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
    Workspace(source.open(), FoldOptions())  # indexing checks the model, but may also change it
    return source.open()
