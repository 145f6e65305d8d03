"""Flags that several commands share."""

import os
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
NamedShape = tuple[str, tuple[int, ...]]

PATH = click.Path(path_type=Path, readable=False)


def parse_shape(text: str) -> NamedShape:
    """Parse [NAME:]SHAPE. The name ends at the last colon, since names can hold colons."""
    name, _, sizes = text.rpartition(":")
    parts = re.split(r"\s*[,xX×]\s*|\s+", sizes.strip().strip("[]()").strip().removesuffix(","))
    if not all(part.isdecimal() and len(part) < 10 and int(part) > 0 for part in parts):
        raise click.BadParameter(
            f"{text!r} is not a shape. Write positive sizes, as in NAME:1,3,224,224"
        )
    return name, tuple(map(int, parts))


def output_file(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> Path | None:
    """Refuse a name that means a folder. Checked on the text, since `Path` drops a trailing slash."""
    if text is not None and (text == "-" or not os.path.basename(text)):
        raise click.BadParameter(f"{text!r} is not the name of a file. Give one, as in folded.onnx")
    return None if text is None else Path(text)


def run_settings(given: dict[str, Any]) -> dict[str, Any]:
    names = ("seed", "rtol", "atol", "provider", "threads")
    return {name: given[name] for name in names if name in given}


def _together(*options: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: reduce(
        lambda decorated, option: option(decorated), reversed(options), command
    )


input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME:]SHAPE",
    callback=lambda _context, _parameter, texts: [parse_shape(text) for text in texts],
    help="Sizes of an input, as in x:1,3,224,224. Repeat for each input.",
)
running: Callable[[Any], Any] = _together(
    input_shapes,
    click.option("--inputs", type=PATH, metavar="FILE", help="Real data, in a .npz or .npy file."),
    click.option("--seed", type=int, default=0, help="Seed of the made-up inputs."),
    click.option(
        "--provider", metavar="NAME", help="ONNX Runtime execution provider, such as cuda."
    ),
)
two_models: Callable[[Any], Any] = _together(
    click.argument("first", metavar="A"), click.argument("second", metavar="B"), running
)
tolerances: Callable[[Any], Any] = _together(
    click.option(
        "--rtol", type=float, help="Allowed error, as a share of a tensor's largest value."
    ),
    click.option("--atol", type=float, help="Allowed error on top of that."),
)
threads = click.option(
    "--threads", type=int, default=1, metavar="N", help="Time on this many threads.  [default: 1]"
)
trust_pickle = click.option(
    "--trust-pickle", is_flag=True, help="Allow a file that runs code as it loads."
)
report = click.option(
    "--report",
    type=PATH,
    metavar="FILE",
    help="Write a web page about the result, as in report.html.",
)
output_format = click.option("--output-format", type=click.Choice(["text", "json"]), default="text")
pytorch: Callable[[Any], Any] = _together(
    click.option(
        "--weights", type=PATH, metavar="FILE", help="Checkpoint for a module:factory MODEL."
    ),
    trust_pickle,
)
output: Callable[[Any], Any] = _together(
    output_format,
    click.option("-v", "--verbose", is_flag=True, help="List every layer and tensor."),
)
