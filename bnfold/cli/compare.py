"""`bnfold verify` and `bnfold bench`."""

from typing import Any

import click

from bnfold.cli import flags
from bnfold.cli.models import open_pair
from bnfold.cli.output import Output

_EXIT_CODES = {"passed": 0, "failed": 1, "could-not-check": 2}


def _arguments(first: str, second: str, given: dict[str, Any]) -> dict[str, Any]:
    one, other = open_pair((first, second), given)
    if not other.has_example:
        one.require_example()
    settings = flags.run_settings(given)
    return {
        "first": one.model,
        "second": other.model,
        "args": one.args,
        "kwargs": one.kwargs,
        **one.data,
        **settings,
    }


@click.command()
@flags.two_models
@flags.tolerances
@flags.pytorch
@flags.output
def verify(first: str, second: str, output_format: str, verbose: bool, **given: Any) -> int:
    """Check that two models compute the same outputs and inner tensors."""
    from bnfold import api
    from bnfold.report import text

    screen = Output("verify", output_format)
    with screen.working("Verifying"):
        result = api.verify(**_arguments(first, second, given))
    screen.result(
        {"verification": result.to_dict()},
        lambda console: text.print_verification(console, result, verbose),
    )
    return _EXIT_CODES[result.verdict]


@click.command()
@flags.two_models
@flags.threads
@flags.pytorch
@flags.output_format
def bench(first: str, second: str, output_format: str, **given: Any) -> int:
    """Measure how much faster B runs than A."""
    from bnfold import api
    from bnfold.report import text

    screen = Output("bench", output_format)
    with screen.working("Timing"):
        timings = api.bench(**_arguments(first, second, given))
    screen.result(
        {"timings": [t.to_dict() for t in timings]},
        lambda console: text.print_timings(console, timings),
    )
    return 0
