"""Do `bnfold inspect` for a PyTorch module or an exported program.

Both take the same steps, and the user's model is never changed:

1. Trace one example call, and list the norms that ran and the layers in training mode.
2. Fold the norms into their neighbouring layers on a copy, to learn what `fold` would do with each.
3. If there is data, measure the input of each BatchNorm, to compare with its running statistics.

A module without an example cannot be traced, so only its norm modules are listed. An `Example` is
the arguments of one call, a `Norm` describes one layer, and `Inspected` collects the results. Of
the options, `force_eval` judges the model as if it were in eval mode, and `keep` names the layers
that the user wants left alone.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.inspection import THE_EXAMPLE
from bnfold.inspection.inspected import Inspected, trial_options
from bnfold.inspection.norms import Moments, Norm
from bnfold.inspection.ranges import weight_ranges
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Finding
from bnfold.torch.eager.folding import FoldedModule
from bnfold.torch.eager.limits import CallNames, kept_modules
from bnfold.torch.eager.modes import call_findings
from bnfold.torch.exported import modes
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.limits import ExportedLimits
from bnfold.torch.exported.nodes import is_kept, module_of, operators
from bnfold.torch.exported.running import as_module, exported_examples
from bnfold.torch.exported.tracing import trace_exported
from bnfold.torch.files.given_inputs import arguments_for, user_inputs
from bnfold.torch.inspect.data import NO_BATCH, measure, read_batches, split_batches
from bnfold.torch.inspect.layers import add_planned_norms, declared_norms, traced_norms
from bnfold.torch.model.copies import check_materialized, eval_copy, unwrap
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.model.training import flag_findings
from bnfold.torch.trace.record import Recording

_NO_EXAMPLE = (
    "Without an example input the model was not run: functional and hand-written norms are not "
    "listed, and what fold would do is not known."
)
_Data = Iterator[Example] | None


def inspect(model: Any, options: FoldOptions, running: RunOptions, given: GivenCalls) -> Inspected:
    """Inspect a model on the `given` example, and compare its statistics with `running.inputs`."""
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(model, ExportedProgram):
            own = exported_examples(model, *given)[0]
            example, data = _example_and_data(model, running.inputs, own)
            return _inspect_exported(model, options, example or own, data)
        source = unwrap(model)
        if isinstance(source, torch.jit.ScriptModule):
            raise InputError(
                "a TorchScript module cannot be inspected. Give the Python model, or an ONNX export"
            )
        check_materialized(source)
        example = None
        if given.args is not None or given.kwargs is not None:
            example = read_examples(source, *given)[0]
        return _inspect_module(source, options, *_example_and_data(source, running.inputs, example))


def _example_and_data(
    model: Any, inputs: Any, example: Example | None
) -> tuple[Example | None, _Data]:
    """The example, and the batches to measure. The first batch stands in for a missing example.

    `inputs` is None, a file, batches, or `THE_EXAMPLE` if the example itself is the real data.
    """
    if inputs is None:
        return example, None
    is_exported = isinstance(model, ExportedProgram)
    batch_size = _fixed_batch_size(model) if is_exported else None
    if isinstance(inputs, str | os.PathLike):
        args, kwargs = arguments_for(model, shapes=(), data=Path(inputs), seed=0)
        data = split_batches(Example(args or (), kwargs or {}), batch_size)
    elif inputs is THE_EXAMPLE and example is not None:
        data = split_batches(example, batch_size)
        example = None  # it may be too large to record whole
    else:
        data = read_batches(model, inputs, batch_size)
    first = next(data, None)
    if first is None:
        raise InputError(NO_BATCH)
    return example or first, itertools.chain([first], data)


def _fixed_batch_size(exported: ExportedProgram) -> int | None:
    """The only batch size that the program takes, or None if that size is dynamic."""
    for node in user_inputs(exported):
        example = node.meta["val"]
        if isinstance(example, Tensor) and example.dim():
            return example.shape[0] if isinstance(example.shape[0], int) else None
    return None


def _inspect_exported(
    exported: ExportedProgram, options: FoldOptions, example: Example, data: _Data
) -> Inspected:
    if options.force_eval:
        exported, _ = modes.force_eval(exported, options)
    trace = trace_exported(exported, example)
    # Tracing a norm in training mode has just updated its statistics, so go back to the stored
    # ones. A slot is a parameter or buffer, and it is volatile if a call may write to it.
    for name, slot in trace.slots.items():
        if slot.is_volatile:
            slot.tensor = exported.state_dict.get(name, slot.tensor)
    norms = list(traced_norms(trace, ExportedLimits(trace, FoldOptions()).identify))
    findings = modes.training_findings(exported, options)
    kept = set()
    for node in operators(exported):
        if options.keep and is_kept(node, options):
            module_path, _ = module_of(node)
            kept |= {node.name, module_path}  # a finding may go by either name

    result = _new_result(norms, findings, kept)
    _add_fold(result, FoldedExported(exported, [example], trial_options(options, norms, findings)))
    if data is not None:
        _add_measurements(result, as_module(exported), data)
    return result


def _inspect_module(
    source: nn.Module, options: FoldOptions, example: Example | None, data: _Data
) -> Inspected:
    findings = [] if options.force_eval else _training_findings(source, example)
    kept = kept_modules(dict(source.named_modules()), options)
    if example is None:
        result = _new_result(list(declared_norms(source).values()), findings, kept)
        result.notes.append(_NO_EXAMPLE)
        return result

    model = eval_copy(source)
    recording = Recording(model, source)
    recording.record(example)
    norms = _module_norms(recording, declared_norms(source))
    still_training = call_findings(recording)  # these train even after eval()
    flagged = {finding.layer for finding in findings}
    findings += [finding for finding in still_training if finding.layer not in flagged]

    result = _new_result(norms, findings, kept)
    # `fold` refuses a model with a layer that trains, so the trial leaves such layers alone.
    trial = trial_options(options, norms, flag_findings(model) + still_training)
    _add_fold(result, FoldedModule(model, [example], trial))
    if data is not None:
        _add_measurements(result, model, data)
    return result


def _training_findings(model: nn.Module, example: Example | None) -> list[Finding]:
    """What the model does wrong in the mode that it is in, by its flags and by running it."""
    findings = {finding.layer: finding for finding in flag_findings(model)}
    if example is not None and any(module.training for module in model.modules()):
        with suppress(InputError):  # in training mode it may need targets, or a larger batch
            recording = Recording(model)
            recording.record(example)
            findings = {finding.layer: finding for finding in call_findings(recording)} | findings
    return list(findings.values())


def _module_norms(recording: Recording, declared: dict[str, Norm]) -> list[Norm]:
    """The norms that ran, in that order, and then those of the norm modules that did not."""
    traced = traced_norms(recording.trace, CallNames(recording).identify)
    ran = set(traced.values())
    for norm, path in traced.items():
        if norm.name == path or path in declared:  # the module is the norm, so show its class
            norm.spelling = type(recording.modules[path]).__name__
        if not path and path in declared:  # the whole model is one norm
            norm.aliases.insert(0, norm.name)
            norm.name = declared[path].name
        # A module whose statistics were used has run too, even if another module made the call.
        if norm.statistics and norm.statistics.mean_path:
            ran.add(norm.statistics.mean_path.rpartition(".")[0])
    return [*traced, *(norm for path, norm in declared.items() if path not in ran)]


def _new_result(norms: list[Norm], findings: list[Finding], kept: set[str]) -> Inspected:
    """Collect the results. A norm with a training-mode finding is marked as not frozen."""
    in_training = {finding.layer for finding in findings if finding.code == "training-mode"}
    for norm in norms:
        if norm.name in in_training and norm.statistics:
            norm.is_training = True
            norm.frozen = False
    return Inspected(framework="torch", norms=norms, mode_findings=findings, protected=kept)


def _add_fold(result: Inspected, folded: FoldedModule | FoldedExported) -> None:
    result.report = folded.report
    result.ranges = weight_ranges(folded.plan)
    add_planned_norms(result.norms, folded.plan)


def _add_measurements(result: Inspected, model: nn.Module, data: Iterator[Example]) -> None:
    # Norms that share a running mean share one `Moments`, the mean and variance of the data.
    moments: dict[str, Moments] = {}
    for statistics in (norm.statistics for norm in result.norms if norm.statistics):
        statistics.measured = moments.setdefault(statistics.mean_path, statistics.measured)
    measure(model, data, moments)
    result.was_measured = True
