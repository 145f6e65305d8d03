"""Send a command's result to standard output, and its progress and errors to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

from bnfold.errors import BnfoldError, InputError
from bnfold.options import Progress
from bnfold.report.types import SCHEMA_VERSION

if TYPE_CHECKING:
    from rich.console import Console

# The exit statuses.
DONE = 0
FOUND_PROBLEM = 1
CANNOT_DO = 2


def print_error(message: object) -> None:
    """Print "error: message" on standard error."""
    from bnfold.report.terminal import say

    say(_console(sys.stderr), "error", "red", message)


class Output:
    """Prints one command's result, as text or as one line of JSON."""

    def __init__(self, command: str, output_format: str) -> None:
        self._command = command
        self._as_json = output_format == "json"

    def result(self, fields: dict[str, Any], print_text: Callable[["Console"], None]) -> None:
        """Print the `fields` as JSON, or call `print_text`."""
        try:
            if self._as_json:
                header = {"schema_version": SCHEMA_VERSION, "command": self._command}
                print(json.dumps(header | fields))
            else:
                print_text(_console(sys.stdout))
        except OSError as error:
            raise InputError(
                f"cannot print the result: {error.strerror}. Send it somewhere else"
            ) from None

    @contextmanager
    def working(self, first_step: str) -> Iterator[Progress]:
        """Show a spinner on a terminal, and yield the function that names its next step.

        What the user's code or a library prints meanwhile goes to standard error, so that it cannot
        spoil the result. An error in the block is a result too, for a program that reads JSON.
        """
        spinner = _console(sys.stderr).status(first_step, spinner="line")
        try:
            with redirect_stdout(sys.stderr), spinner:
                yield spinner.update
        except BnfoldError as error:
            self.result({"error": str(error)}, lambda _console: None)
            raise


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)
