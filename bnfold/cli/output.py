"""Send a command's result to standard output, and its progress and errors to standard error."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

from bnfold.errors import BnfoldError, InputError
from bnfold.options import Progress
from bnfold.report.types import SCHEMA_VERSION

if TYPE_CHECKING:
    from bnfold.report.terminal import Terminal

# The exit statuses.
DONE = 0
FOUND_PROBLEM = 1
CANNOT_DO = 2


def print_error(message: object) -> None:
    """Print "error: message" on standard error."""
    _terminal(sys.stderr).say("error", "bad", message)


class Output:
    """Prints one command's result, as text or as one line of JSON."""

    def __init__(self, command: str, output_format: str) -> None:
        self._command = command
        self._as_json = output_format == "json"

    @contextmanager
    def result(self, fields: dict[str, Any]) -> Iterator["Terminal"]:
        """Yield the terminal to print the text to. For JSON, mute that and print the `fields`."""
        terminal = _terminal(sys.stdout)
        terminal.quiet = self._as_json
        try:
            yield terminal
            if self._as_json:
                header = {"schema_version": SCHEMA_VERSION, "command": self._command}
                print(json.dumps(header | fields))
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
        spinner = _terminal(sys.stderr).status(first_step, spinner="line")
        try:
            with redirect_stdout(sys.stderr), spinner:
                yield spinner.update
        except BnfoldError as error:
            with self.result({"error": str(error)}):
                pass  # as text, the error is printed when it ends the command
            raise


def _terminal(stream: TextIO) -> "Terminal":
    from bnfold.report.terminal import Terminal  # it imports rich, which would slow --help

    return Terminal(stream)
