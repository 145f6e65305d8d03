"""Inspect a PyTorch model's norms: what they are, and what a fold would do with them."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.inspection import THE_EXAMPLE
from bnfold.inspection.inspected import Inspected, also_keeping, is_refused
from bnfold.inspection.norms import Norm, Stored
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Finding
from bnfold.torch.blocks.rule import BlockRule
from bnfold.torch.eager.folding import FoldedModule
from bnfold.torch.eager.limits import ModuleLimits, kept_modules
from bnfold.torch.eager.modes import call_findings
from bnfold.torch.exported.running import exported_examples
from bnfold.torch.files.given_inputs import exported_inputs, module_inputs
from bnfold.torch.inspect.data import NO_BATCH, measure, read_batches, split_batches
from bnfold.torch.inspect.exported import fixed_batch_size, inspect_exported
from bnfold.torch.inspect.traced import add_plan, mark_training, traced_norms
from bnfold.torch.inspect.untraced import declared_norms
from bnfold.torch.model.copies import check_stored, copy_model, unwrap
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.model.training import flag_findings
from bnfold.torch.trace.record import Recording

_NO_EXAMPLE = (
    "Without an example input the model was not run: functional and hand-written norms are not "
    "listed, and what fold would do is not known."
)


def inspect(model: Any, options: FoldOptions, running: RunOptions, given: GivenCalls) -> Inspected:
    """Do `bnfold.inspect` for a module or an exported program."""
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(model, ExportedProgram):
            own = exported_examples(model, *given)[0]
            first, data = _example_and_data(model, running.inputs, own, fixed_batch_size(model))
            return inspect_exported(model, options, first or own, data)
        source = unwrap(model)
        if isinstance(source, torch.jit.ScriptModule):
            raise InputError(
                "a TorchScript module cannot be inspected. Give the Python model, or an ONNX export"
            )
        check_stored(source)
        example = None
        if given.args is not None or given.kwargs is not None:
            example = read_examples(source, *given)[0]
        return _inspect_module(source, options, *_example_and_data(source, running.inputs, example))


def _example_and_data(
    model: Any, inputs: Any, example: Example | None, batch_size: int | None = None
) -> tuple[Example | None, Iterator[Example] | None]:
    """The example, and the batches to measure. Without an example, the first batch is one."""
    if inputs is None:
        return example, None
    if isinstance(inputs, str | os.PathLike):
        read: Any = exported_inputs if isinstance(model, ExportedProgram) else module_inputs
        args, kwargs = read(model, (), Path(inputs), 0)
        data = split_batches(Example(args, kwargs), batch_size)
    elif inputs is THE_EXAMPLE and example is not None:
        data = split_batches(example, batch_size)
        example = None  # it may be too large to record whole
    else:
        data = read_batches(model, inputs, batch_size)
    first = next(data, None)
    if first is None:
        raise InputError(NO_BATCH)
    return example or first, itertools.chain([first], data)


def _inspect_module(
    source: nn.Module, options: FoldOptions, example: Example | None, data: Iterator[Example] | None
) -> Inspected:
    declared = declared_norms(source)
    findings = [] if options.force_eval else _training_findings(source, example)
    kept = frozenset(kept_modules(source, options))
    if example is None:
        norms = list(declared.values())
        mark_training(norms, findings)
        return Inspected(
            norms, "torch", mode_findings=findings, protected=kept, notes=[_NO_EXAMPLE]
        )

    model = copy_model(source).eval()
    recording = Recording(model, source)
    recording.record(example)
    statistics: dict[str, Stored] = {}
    norms = _all_norms(recording, declared, statistics)
    flagged = {finding.layer for finding in findings}
    findings += [finding for finding in call_findings(recording) if finding.layer not in flagged]
    mark_training(norms, findings)
    result = Inspected(norms, "torch", mode_findings=findings, protected=kept)

    # Keep the modules that are in training mode even after eval(), so that the rest is planned.
    refused = [finding.layer for finding in flag_findings(model) + call_findings(recording)]
    refused += [norm.name for norm in norms if is_refused(norm)]
    folded = FoldedModule(model, [example], also_keeping(options, refused))
    add_plan(result, folded.report, folded.plan)
    if data is not None:
        measure(model, data, {name: stored.measured for name, stored in statistics.items()})
        result.measured = True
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


def _all_norms(
    recording: Recording, declared: dict[str, Norm], statistics: dict[str, Stored]
) -> list[Norm]:
    """List the norms that ran, in that order, and then the norm modules that did not."""
    limits = ModuleLimits(recording, BlockRule(recording, False), FoldOptions(), set())
    traced = traced_norms(recording.trace, limits, statistics)
    for norm, path in traced:
        if norm.name == path or path in declared:
            norm.spelling = type(recording.modules[path]).__name__
        if not path and path in declared:  # the whole model is one norm
            norm.aliases = [norm.name, *norm.aliases]
            norm.name = declared[path].name
    ran = {path for _, path in traced} | {name.rpartition(".")[0] for name in statistics}
    unused = [norm for path, norm in declared.items() if path not in ran]
    return [norm for norm, _ in traced] + unused
