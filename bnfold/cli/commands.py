"""The list of commands, and the one place where errors become exit statuses."""

import gc
import os
import signal
from collections.abc import Sequence
from difflib import get_close_matches

import click

from bnfold import __version__
from bnfold.cli.compare import bench, verify
from bnfold.cli.fold import fold
from bnfold.cli.inspect import inspect
from bnfold.cli.output import CANNOT_DO, print_error
from bnfold.errors import BnfoldError, InputError, first_line
from bnfold.files import STOP_SIGNALS


@click.group(
    commands=[fold, verify, bench, inspect],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="bnfold")
def bnfold() -> None:
    """Fold BatchNorm out of ONNX and PyTorch models, and verify the result.

    \b
      bnfold model.onnx -o folded.onnx
      bnfold fold --help        all options of the line above

    Exit status: 0 done, 1 mismatch or findings, 2 could not do the job, 130 interrupted.

    Results go to standard output, and errors to standard error. Text that a CI system would obey,
    such as a layer named ::error, is printed with a JSON escape in it.
    """


# These two are here only for the list of commands. `main` runs them before click is loaded.
bnfold.add_command(
    click.Command("lint", help="Find train/eval mistakes in Python files and notebooks.")
)
bnfold.add_command(
    click.Command("watch", help="Run a Python program, and report its train/eval mistakes.")
)


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status. Any error becomes one line on standard error."""
    # Treat SIGTERM and SIGHUP like Ctrl-C, so that temporary files are removed. A signal that is
    # ignored, as under nohup, stays so.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    # Collect garbage rarely. By default that takes an eighth of a deep model's time.
    gc.set_threshold(100_000)
    try:
        arguments = _with_command([_protect_file_name(argument) for argument in arguments])
        return int(bnfold.main(arguments, "bnfold", standalone_mode=False))
    except click.ClickException as error:
        message = error.format_message()
        if not message.endswith((".", "?", "?)")):
            message += "."
        print_error(f"{message} See: bnfold {arguments[0]} --help")
    except BnfoldError as error:
        print_error(error)
    except (click.Abort, KeyboardInterrupt):
        print_error("interrupted")
        return 128 + signal.SIGINT
    except MemoryError:
        print_error("out of memory. Try --no-verify, or a smaller --input-shape")
    except Exception as error:
        if os.environ.get("BNFOLD_TRACEBACK"):
            raise
        problem = f"{type(error).__name__}: {first_line(error)}"
        print_error(
            f"a fault in bnfold ({problem}). Please report it; BNFOLD_TRACEBACK=1 shows where"
        )
    return CANNOT_DO


def _protect_file_name(argument: str) -> str:
    """Turn a file named `-x.onnx` into `./-x.onnx`. pre-commit puts no `--` before file names."""
    if argument.startswith("-") and argument.lower().endswith(".onnx") and os.path.isfile(argument):
        return os.path.join(os.curdir, argument)
    return argument


def _with_command(arguments: Sequence[str]) -> Sequence[str]:
    """Put the default command, `fold`, in front of arguments that name none."""
    if not arguments:
        return ["--help"]
    first = arguments[0]
    if first in (*bnfold.commands, "-h", "--help", "--version"):
        return arguments
    meant = get_close_matches(first, bnfold.commands, n=1, cutoff=0.7)
    if meant and first.isalpha() and not os.path.exists(first):
        raise InputError(f"there is no command or file '{first}'. Did you mean: bnfold {meant[0]}")
    return ["fold", *arguments]
