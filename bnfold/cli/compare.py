"""`bnfold verify` and `bnfold bench`, the commands that take two models.

Each opens the models, calls the public function of its name, and prints the result as text or JSON.
`given` holds the values of the shared flags, which the decorators add.
"""

from typing import Any

import click

from bnfold import api
from bnfold.cli import flags
from bnfold.cli.models import open_pair
from bnfold.cli.output import CANNOT_DO, DONE, FOUND_PROBLEM, Output
from bnfold.report import details, headlines

_EXIT_STATUSES = {"passed": DONE, "failed": FOUND_PROBLEM, "could-not-check": CANNOT_DO}


@click.command()
@flags.two_models
@flags.tolerances
@flags.pytorch
@flags.output
def verify(first: str, second: str, **given: Any) -> int:
    """Check that two models compute the same.

    Exit status: 0 they agree, 1 they differ, 2 they could not be compared. The JSON output has the
    field "verification"; see help(bnfold.Verification).
    """
    output = Output("verify", given["output_format"])
    with output.working("Verifying"):
        result = api.verify(**_arguments(first, second, given))
    with output.result({"verification": result.to_dict()}) as terminal:
        terminal.headlines(headlines.of_verification(result))
        if given["verbose"]:
            details.print_errors(terminal, result.tensors)
    return _EXIT_STATUSES[result.verdict]


@click.command()
@flags.two_models
@flags.threads
@flags.pytorch
@flags.output_format
def bench(first: str, second: str, **given: Any) -> int:
    """Measure how much faster B runs than A.

    The JSON output has the field "timings"; see help(bnfold.Timing).
    """
    output = Output("bench", given["output_format"])
    with output.working("Timing"):
        timings = api.bench(**_arguments(first, second, given))
    with output.result({"timings": [timing.to_dict() for timing in timings]}) as terminal:
        terminal.headlines(headlines.of_timings(timings))
        details.print_timings(terminal, timings)
    return DONE


def _arguments(first: str, second: str, given: flags.Flags) -> dict[str, Any]:
    """Open both models, and return the keywords for `api.verify` or `api.bench`."""
    one, other = open_pair(first, second, given)
    if not other.has_example:
        one.require_example()  # one example call serves both PyTorch models
    return {
        "first": one.model,
        "second": other.model,
        "args": one.args,
        "kwargs": one.kwargs,
        **one.data,  # `inputs` and `input_shapes`, for ONNX files
        **flags.run_settings(given),
    }
