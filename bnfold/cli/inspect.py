"""`bnfold inspect`, for one model or, as the pre-commit hook runs it, for several.

It lists a model's norms, says what a fold would do with each, and checks their statistics.
It prints that as text or JSON, and --report adds a web page. `given` holds the flags' values.
"""

import os
from typing import Any

import click

from bnfold import pipeline
from bnfold.cli import flags
from bnfold.cli.models import open_model
from bnfold.cli.output import CANNOT_DO, DONE, FOUND_PROBLEM, Output, print_error
from bnfold.cli.page import Page
from bnfold.errors import InputError
from bnfold.files import transaction
from bnfold.inspection import THE_EXAMPLE
from bnfold.options import FoldOptions, RunOptions
from bnfold.report import details, headlines


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--keep",
    multiple=True,
    metavar="GLOB",
    help="Layers that are as they should be: no findings, no fold.",
)
@click.option(
    "--inputs",
    type=flags.PATH,
    metavar="FILE",
    help="Real data to check the statistics with, in a .npz or .npy file. It is cut into batches "
    "along its first axis.",
)
@flags.input_shapes
@flags.pytorch
@flags.report
@click.option("-q", "--quiet", is_flag=True, help="Print only the warnings.")
@flags.output
def inspect(models: tuple[str, ...], **given: Any) -> int:
    """List the normalisation layers and check their statistics.

    MODEL is an ONNX file, a .pt2 file, or package.module:factory.

    Exit status: 0 no warning, 1 some warning, 2 a model could not be read. The JSON output has
    "model" and the fields in help(bnfold.Inspection).
    """
    if len(models) == 1:
        return _inspect(models[0], given)
    if given["report"]:
        raise click.UsageError("--report describes one model. Give one")
    statuses = []
    for model in models:
        try:
            statuses.append(_inspect(model, given))
        except InputError as error:  # one damaged file must not hide the findings of the others
            print_error(error if model in str(error) else f"{model}: {error}")
            statuses.append(CANNOT_DO)
    return max(statuses)


def _inspect(model: str, given: flags.Flags) -> int:
    output = Output("inspect", given["output_format"])
    with output.working("Inspecting") as progress:
        page = None
        if given["report"]:
            page = Page("inspect", given["report"], model, given["weights"], given["inputs"])
        opened = open_model(model, {**given, "seed": 0})  # this command has no --seed
        inputs = opened.data.get("inputs")
        if given["inputs"] and not inputs:
            # Opening a PyTorch model has turned the file into its example arguments.
            inputs = THE_EXAMPLE
        options = FoldOptions(keep=given["keep"])
        running = RunOptions(inputs, progress=progress)
        inspected = pipeline.inspect_model(opened.model, options, running, opened.calls)
        inspected.notes = [*opened.notes, *inspected.notes]
        inspection = inspected.inspection()

    with transaction():  # if the result cannot be printed, the page is taken back
        if page:
            with output.working("Writing the report"):
                page.write(headlines.of_inspection(os.path.basename(model), inspection), inspected)
        with output.result({"model": model, **inspection.to_dict()}) as terminal:
            if not given["quiet"]:
                terminal.headlines(headlines.of_inspection(model, inspection, given["report"]))
                details.print_findings(terminal, inspection.findings, given["verbose"])
                details.print_norms(terminal, inspection.layers, given["verbose"])
            elif inspection.warnings:
                terminal.headlines(headlines.of_findings(model, inspection))
                details.print_findings(terminal, inspection.warnings, given["verbose"])
    return FOUND_PROBLEM if inspection.warnings else DONE
