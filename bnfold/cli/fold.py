"""`bnfold fold`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from bnfold.cli import flags
from bnfold.cli.models import open_model
from bnfold.cli.output import Output, print_error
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
from bnfold.options import FoldOptions, Leftover, RunOptions
from bnfold.report.types import Finding, Report

if TYPE_CHECKING:
    from rich.console import Console

_FOLD_FLAGS = (
    "keep",
    "leftover",
    "norm_affine",
    "force_eval",
    "simplify",
    "keep_initializer_inputs",
    "opset",
)


@click.command()
@click.argument("model")
@click.argument("out", callback=flags.output_file, required=False)
@click.option(
    "-o", "--output", callback=flags.output_file, metavar="OUT", help="The file to write, if any."
)
@click.option(
    "--keep", multiple=True, metavar="GLOB", help="Leave the layers with such names alone."
)
@click.option("--no-merge", is_flag=True, help="Do not merge linear layers.")
@click.option(
    "--leftover",
    type=click.Choice(get_args(Leftover)),
    default="keep",
    help="How to write what stays.",
)
@click.option("--strict", is_flag=True, help="Exit 1, and write nothing, if a BatchNorm remains.")
@click.option(
    "--norm-affine", is_flag=True, help="Fold the scale and shift of the other norms too."
)
@click.option(
    "--force-eval", is_flag=True, help="Turn training-mode layers into their inference form."
)
@click.option("--simplify", is_flag=True, help="Run onnxsim first.")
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
def fold(model: str, out: Path | None, output: Path | None, **given: Any) -> int:
    """Fold BatchNorm, verify and time the result (the default).

    MODEL is an ONNX file, a .pt2 file, or package.module:factory.
    """
    from bnfold import pipeline

    if out and output:
        raise click.UsageError("OUT and -o both name the output. Give one")
    target, screen = out or output, Output("fold", given["output_format"])
    findings: tuple[Finding, ...] = ()
    report, code = None, 0
    with screen.working("Folding") as progress:
        if target:
            check_writable(target)
            check_unused(target, (*pipeline.files_read(model), given["weights"], given["inputs"]))
        page = (
            Page(given["report"], model, target, given["weights"], given["inputs"])
            if given["report"]
            else None
        )
        options = FoldOptions(
            merge=not given["no_merge"], **{name: given[name] for name in _FOLD_FLAGS}
        )
        opened = open_model(model, given)
        opened.require_example()
        if page:
            page.inspect(opened, options)  # now, since the output may replace the model
        try:
            running = RunOptions(**opened.data, **flags.run_settings(given), progress=progress)
            folded = pipeline.adapter_for(opened.calls, opened.model).fold(
                opened.model, options, opened.calls
            )
            verify, bench = not given["no_verify"], not given["no_bench"]
            result = pipeline.check(folded, options, running, verify, bench, opened.notes)
        except TrainingModeError as error:
            findings, code = error.findings, 1
        except (VerificationError, CannotVerifyError) as error:
            report, code = error.report, 1 if isinstance(error, VerificationError) else 2
        else:
            report = result.report
            if given["strict"] and (findings := _strict_findings(report)):
                code = 1
    written = target if not code else None
    with transaction() as files:  # it ends after the result is printed, since that can fail too
        # A bare OUT may come from a wildcard, and a factory may have read the file that is there.
        may_be_precious = out is not None or not os.path.exists(model)
        if written and may_be_precious and not is_same_file(written, Path(model)):
            files.protected.add(written)
        with screen.working("Writing"):
            if written:
                result.save(written)
            if page:
                page.write_fold(report, findings, written)
        if report and written:
            report = replace(report, warnings=(*report.warnings, *_file_warnings(files, written)))
        fields = {
            "model": model,
            "output": written and str(written),
            "findings": [f.to_dict() for f in findings],
        }
        screen.result(
            fields | (report.to_dict() if report else {}),
            lambda console: _print(
                console, report, findings, written, bool(target or code), given["verbose"]
            ),
        )
    if code == 2:
        assert report is not None and report.verification is not None
        print_error(report.verification.message)
    return code


def _file_warnings(files: Transaction, written: Path) -> Iterator[str]:
    for path, kept in files.backups.items():
        yield f"{path} held other contents, so it is kept as {kept}."
    usual = next(numbered(written, "data"))
    for data in files.data_files:
        if data != usual:
            yield f"The weights are in {data}, since {usual} may belong to another model."


def _strict_findings(report: Report) -> tuple[Finding, ...]:
    advice = "--leftover conv or --leftover affine spells it with other operators."
    return tuple(
        Finding(
            code="batch-norm-remains",
            layer=layer.name,
            message=f"stays ({layer.reason})",
            remedy=f"--strict allows none. {advice if layer.rewritable else layer.hint}",
        )
        for layer in report.kept
        if layer.category == "batch-norm"
        and "+" not in layer.kind  # every target can run "Mul+Add"
    )


def _print(
    console: "Console",
    report: Report | None,
    findings: tuple[Finding, ...],
    written: Path | None,
    wanted: bool,
    verbose: bool,
) -> None:
    from bnfold.report import text

    if report:
        text.print_report(console, report, verbose)
    text.print_findings(console, findings, verbose)
    if written:
        text.say(console, "Wrote", "green", written)
    else:
        console.print(
            "Nothing was written."
            if wanted
            else "Nothing was written: give -o OUT to save the result."
        )
