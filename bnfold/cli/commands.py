"""The command group, and the one place where errors become exit codes."""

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
from bnfold.cli.output import print_error
from bnfold.errors import BnfoldError, first_line
from bnfold.files import STOP_SIGNALS

CANNOT_DO = 2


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

    Exit status: 0 done, 1 mismatch or findings, 2 could not do the job.
    """


@bnfold.command()
def lint() -> None:
    """Find train/eval mistakes in Python files and notebooks."""
    # Only for the list of commands: `main` hands its arguments to bnfold.lint before click is loaded.


@bnfold.command()
def watch() -> None:
    """Run a Python program, and report its train/eval mistakes."""
    # Only for the list of commands, like `lint`.


def run(arguments: Sequence[str]) -> int:
    if not arguments:
        arguments = ["--help"]
    elif arguments[0] not in (*bnfold.commands, "-h", "--help", "--version"):
        meant = get_close_matches(arguments[0], bnfold.commands, 1, 0.7)
        if meant and arguments[0].isalpha() and not os.path.exists(arguments[0]):
            print_error(
                f"there is no command or file '{arguments[0]}'. Did you mean: bnfold {meant[0]}"
            )
            return CANNOT_DO
        arguments = ["fold", *arguments]
    # Treat SIGTERM and SIGHUP like Ctrl-C, so that temporary files are removed. Ignored signals (nohup) stay so.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(
        100_000
    )  # collect garbage rarely: by default it takes an eighth of a deep model's time
    try:
        return int(bnfold.main(arguments, "bnfold", standalone_mode=False))
    except click.ClickException as error:
        message = error.format_message()
        stop = "" if message.endswith((".", "?", "?)")) else "."
        print_error(f"{message}{stop} See: bnfold {arguments[0]} --help")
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
