"""The `bnfold fold` command.

It checks the output paths first, so that no work is wasted. Then it folds, verifies and times.
Last, it writes the model and the web page of --report, and prints the result. That last step is one
`transaction`: if any part of it fails, every file is put back as it was.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import click

from bnfold import pipeline
from bnfold.cli import flags
from bnfold.cli.models import Opened, open_model
from bnfold.cli.output import CANNOT_DO, DONE, FOUND_PROBLEM, Output, print_error
from bnfold.cli.page import Page
from bnfold.errors import CannotVerifyError, TrainingModeError, VerificationError
from bnfold.files import (
    Transaction,
    check_unused,
    check_writable,
    is_same_file,
    numbered,
    transaction,
)
from bnfold.options import FoldOptions, Leftover, Progress, RunOptions
from bnfold.report import details, headlines
from bnfold.report.types import Finding, Report

_EPILOG = """
Exit status: 0 done, even if nothing could be folded; 1 the models differ, a layer is in training
mode, or --strict found a BatchNorm; 2 a bad file or flag, or a model that cannot be run. OUT is
written only with status 0. It may be MODEL itself, but no other file that the run reads.

The JSON output has "model", "output" (the path written, or null), "findings" ("training-mode", or
"batch-norm-remains" for --strict), and the fields in help(bnfold.Report) unless training mode
stopped the fold. A bad file gives "error" instead.
"""


@dataclass
class _Outcome:
    """How a fold ended. Only one whose status is `DONE` has a `result` to save."""

    status: int
    report: Report | None = None
    refusals: tuple[Finding, ...] = ()  # the layers in training mode, or that --strict forbids
    result: pipeline.FoldResult | None = None
    error: CannotVerifyError | None = None


@click.command(epilog=_EPILOG)
@click.argument("model")
@click.argument("out", callback=flags.parse_output, required=False)
@click.option(
    "-o",
    "--output",
    callback=flags.parse_output,
    metavar="OUT",
    help="The file to write. Without it, bnfold only reports.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="GLOB",
    help="Leave alone the layers whose name, first output or enclosing function call matches, "
    "also if they are in training mode. Repeatable.",
)
@click.option("--no-merge", is_flag=True, help="Do not merge linear layers.")
@click.option(
    "--leftover",
    type=click.Choice(get_args(Leftover)),
    default="keep",
    help="Write each BatchNorm that stays as a depthwise Conv, or as Mul and Add.",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Exit 1, and write nothing, if a BatchNorm stays. A Mul and Add does not count.",
)
@click.option(
    "--norm-affine", is_flag=True, help="Fold the scale and shift of the other norms too."
)
@click.option(
    "--force-eval", is_flag=True, help="Turn training-mode layers into their inference form."
)
@click.option(
    "--simplify",
    is_flag=True,
    help="Run onnxsim first, with its own BatchNorm fold off. It loads the whole model.",
)
@click.option(
    "--opset", type=int, metavar="N", help="Convert an ONNX model to this newer opset first."
)
@click.option(
    "--keep-initializer-inputs", is_flag=True, help="Leave alone initializers that are also inputs."
)
@click.option("--no-verify", is_flag=True, help="Run nothing: no verification and no timing.")
@click.option("--no-bench", is_flag=True, help="Skip the timing.")
@flags.threads
@flags.running
@flags.tolerances
@flags.pytorch
@flags.report
@flags.output
def fold(model: str, out: Path | None, **given: Any) -> int:
    """Fold BatchNorm, verify and time the result (the default).

    MODEL is an ONNX file, binary or in one of onnx's text formats; a .pt2 file; or
    package.module:factory.
    """
    if out and given["output"]:
        raise click.UsageError("OUT and -o both name the output. Give one")
    target = out or given["output"]
    output = Output("fold", given["output_format"])
    with output.working("Folding") as progress:
        if target:
            check_writable(target)
            check_unused(target, (*pipeline.files_read(model), given["weights"], given["inputs"]))
        page = None
        if given["report"]:
            page = Page("fold", given["report"], model, target, given["weights"], given["inputs"])
        options = FoldOptions(
            keep=given["keep"],
            merge=not given["no_merge"],
            leftover=given["leftover"],
            norm_affine=given["norm_affine"],
            force_eval=given["force_eval"],
            simplify=given["simplify"],
            keep_initializer_inputs=given["keep_initializer_inputs"],
            opset=given["opset"],
        )
        opened = open_model(model, given)
        opened.require_example()
        if page:  # inspect now, since the output may replace the model
            source = pipeline.inspect_model(opened.model, options, RunOptions(), opened.calls)
        outcome = _fold(opened, options, given, progress)

    written = target if outcome.result else None
    report = outcome.report
    refusals = outcome.refusals
    with transaction() as files:  # it ends after the result is printed, since that can fail too
        with output.working("Writing"):
            if written and outcome.result:
                # A bare OUT may come from a wildcard, and a factory may have read the file there.
                may_be_precious = out is not None or not os.path.exists(model)
                if may_be_precious and not is_same_file(written, Path(model)):
                    files.protected.add(written)  # the file there is kept as OUT.bak
                outcome.result.save(written)
            if page:  # it is made to be shared, so it names no folder
                names = [written.name] if written else []
                lines = headlines.of_fold(report, refusals, names, bool(target))
                page.write(lines, source, report, refusals)
        if report and written:
            report = replace(report, warnings=(*report.warnings, *_file_warnings(files, written)))
        with output.result(_json_fields(model, written, refusals, report)) as terminal:
            paths = [str(path) for path in (written, *files.data_files, given["report"]) if path]
            terminal.headlines(headlines.of_fold(report, refusals, paths, bool(target)))
            if report:
                details.print_report(terminal, report, given["verbose"])
            else:
                details.print_findings(terminal, refusals, given["verbose"])
    if outcome.error:
        print_error(outcome.error)
    return outcome.status


def _fold(opened: Opened, options: FoldOptions, given: flags.Flags, progress: Progress) -> _Outcome:
    running = RunOptions(**opened.data, **flags.run_settings(given), progress=progress)
    try:
        result = pipeline.fold_model(
            opened.model,
            options,
            running,
            opened.calls,
            verify=not given["no_verify"],
            bench=not given["no_bench"],
            notes=opened.notes,
        )
    except TrainingModeError as error:
        return _Outcome(FOUND_PROBLEM, refusals=error.findings)
    except VerificationError as error:
        return _Outcome(FOUND_PROBLEM, error.report)
    except CannotVerifyError as error:
        return _Outcome(CANNOT_DO, error.report, error=error)
    refusals = _remaining_batch_norms(result.report) if given["strict"] else ()
    if refusals:
        return _Outcome(FOUND_PROBLEM, result.report, refusals)
    return _Outcome(DONE, result.report, result=result)


def _remaining_batch_norms(report: Report) -> tuple[Finding, ...]:
    """A finding for each BatchNorm that --strict does not allow."""
    findings = []
    for layer in report.kept:
        is_plain_arithmetic = "+" in layer.kind  # such as "Mul+Add", which every target can run
        if layer.category != "batch-norm" or is_plain_arithmetic:
            continue
        remedy = layer.hint
        if layer.rewritable:
            remedy = "--leftover conv or --leftover affine writes what stays as other operators."
        message = f"stays ({layer.reason})"
        findings.append(
            Finding(code="batch-norm-remains", layer=layer.name, message=message, remedy=remedy)
        )
    return tuple(findings)


def _file_warnings(files: Transaction, written: Path) -> list[str]:
    """Say where a backup was made, and where external data did not get the name OUT.data."""
    warnings = [
        f"{path} held other contents, so it is kept as {backup}."
        for path, backup in files.backups.items()
    ]
    usual = next(numbered(written, "data"))
    for data in files.data_files:
        if data != usual:
            warnings.append(
                f"The weights are in {data}, since {usual} may belong to another model."
            )
    return warnings


def _json_fields(
    model: str, written: Path | None, refusals: tuple[Finding, ...], report: Report | None
) -> dict[str, Any]:
    fields = {
        "model": model,
        "output": str(written) if written else None,
        "findings": [finding.to_dict() for finding in refusals],
    }
    if report is None:
        return fields
    return fields | report.to_dict()
