"""`bnfold inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bnfold.cli import flags
from bnfold.cli.models import open_model
from bnfold.cli.output import Output, print_error
from bnfold.cli.page import Page
from bnfold.errors import InputError
from bnfold.files import transaction
from bnfold.inspection import THE_EXAMPLE
from bnfold.options import FoldOptions, RunOptions

if TYPE_CHECKING:
    from rich.console import Console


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
    help="Real data to check the statistics with, .npz or .npy.",
)
@flags.input_shapes
@flags.pytorch
@flags.report
@click.option("-q", "--quiet", is_flag=True, help="Print only the warnings.")
@flags.output
def inspect(models: tuple[str, ...], report: Path | None, **given: Any) -> int:
    """List the normalisation layers and check their statistics.

    MODEL is an ONNX file, a .pt2 file, or package.module:factory. Exits 1 if there is a warning.
    """
    if report and len(models) > 1:
        raise click.UsageError("--report describes one model. Give one")
    if len(models) == 1:
        return _inspect(models[0], report, given)
    worst = 0
    for model in models:  # one damaged file must not hide the findings of the others
        try:
            worst = max(worst, _inspect(model, None, given))
        except InputError as error:
            print_error(error if model in str(error) else f"{model}: {error}")
            worst = 2
    return worst


def _inspect(model: str, report: Path | None, given: dict[str, Any]) -> int:
    from bnfold import pipeline
    from bnfold.report.inspection import print_inspection, print_warnings
    from bnfold.report.text import say

    screen, options = Output("inspect", given["output_format"]), FoldOptions(keep=given["keep"])
    with screen.working("Inspecting") as progress:
        page = Page(report, model, given["weights"], given["inputs"]) if report else None
        opened = open_model(model, {**given, "seed": 0})
        # For PyTorch the data has become the example call.
        inputs = opened.data.get("inputs", THE_EXAMPLE if given["inputs"] else None)
        running = RunOptions(inputs, progress=progress)
        inspected = pipeline.inspect_model(opened.model, options, running, opened.calls)
        inspected.notes[:0] = opened.notes
        inspection = inspected.inspection()

    def as_text(console: "Console") -> None:
        (print_warnings if given["quiet"] else print_inspection)(
            console, model, inspection, given["verbose"]
        )
        if report:
            say(console, "Wrote", "green", report)

    with transaction():
        if page:
            with screen.working("Writing the report"):
                page.write_inspection(inspected)
        screen.result({"model": model, **inspection.to_dict()}, as_text)
    return 1 if inspection.warnings else 0
