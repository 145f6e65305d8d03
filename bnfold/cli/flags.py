"""The command-line flags that several commands share.

Each group of flags, such as `tolerances`, is a decorator for a click command. A MODEL argument is a
file, or `package.module:factory`: a Python class or function that builds a PyTorch model.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

Flags = Mapping[str, Any]
"""The values of a command's flags, by click's names for them."""
Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path, readable=False)
"""Any path. click checks nothing, since the code that opens it has the better error message."""


def run_settings(given: Flags) -> dict[str, Any]:
    """Those of a command's flags that say how to run the models, as keywords for the API."""
    names = ("seed", "rtol", "atol", "provider", "threads")
    return {name: given[name] for name in names if name in given}


def parse_output(_context: click.Context, _flag: click.Parameter, text: str | None) -> Path | None:
    """Refuse a name that means a folder. `Path` would drop its trailing slash."""
    if text is None:
        return None
    if text == "-" or not os.path.basename(text):
        raise click.BadParameter(f"{text!r} is not the name of a file. Give one, as in folded.onnx")
    return Path(text)


def _parse_shapes(
    _context: click.Context, _flag: click.Parameter, texts: Sequence[str]
) -> list[tuple[str, tuple[int, ...]]]:
    """Parse each [NAME:]SHAPE. The name ends at the last colon, since names can hold colons."""
    shapes = []
    for text in texts:
        name, _, shape = text.rpartition(":")
        shape = shape.strip().strip("[]()").strip().removesuffix(",")
        sizes = re.split(r"\s*[,xX×]\s*|\s+", shape)
        if not all(size.isdecimal() and len(size) < 10 and int(size) > 0 for size in sizes):
            raise click.BadParameter(
                f"{text!r} is not a shape. Write positive sizes, as in NAME:1,3,224,224"
            )
        shapes.append((name, tuple(map(int, sizes))))
    return shapes


def _together(*decorators: Decorator) -> Decorator:
    """One decorator that adds all these flags, in this order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="[NAME:]SHAPE",
    callback=_parse_shapes,
    help="Sizes of an input, as in x:1,3,224,224 or 1x3x224x224. Repeat for each input. "
    "The name is optional if there is only one.",
)
running = _together(
    input_shapes,
    click.option(
        "--inputs",
        type=PATH,
        metavar="FILE",
        help="Real data: a .npz keyed by input name, or one array in a .npy or .npz. It is "
        "converted to the input's type. Inputs that it leaves out are made up.",
    ),
    click.option("--seed", type=int, default=0, metavar="N", help="Seed of the made-up inputs."),
    click.option(
        "--provider", metavar="NAME", help="ONNX Runtime execution provider, such as cuda."
    ),
)
two_models = _together(
    click.argument("first", metavar="A"), click.argument("second", metavar="B"), running
)
tolerances = _together(
    click.option(
        "--rtol",
        type=float,
        metavar="X",
        help="Allowed error, as a share of a tensor's largest value.",
    ),
    click.option("--atol", type=float, metavar="X", help="Allowed error on top of that."),
)
threads = click.option(
    "--threads",
    type=int,
    default=1,
    metavar="N",
    help="Time on N threads. The default, one, is the most reliable beside other work.",
)
report = click.option(
    "--report",
    type=PATH,
    metavar="FILE",
    help="Also write a web page about the result. Its name must end in .html or .htm.",
)
pytorch = _together(
    click.option(
        "--weights", type=PATH, metavar="FILE", help="Checkpoint for a module:factory MODEL."
    ),
    click.option("--trust-pickle", is_flag=True, help="Allow a file that runs code as it loads."),
)
output_format = click.option(
    "--output-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="JSON is one line for each model.",
)
output = _together(
    output_format,
    click.option("-v", "--verbose", is_flag=True, help="List every layer and tensor."),
)
