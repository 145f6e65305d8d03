"""Where a command's words go: results to standard output, progress and errors to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from bnfold.errors import BnfoldError, InputError
from bnfold.options import Progress
from bnfold.report.types import SCHEMA_VERSION

if TYPE_CHECKING:
    from rich.console import Console


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(
        file=sys.stderr if stderr else sys.stdout, markup=False, emoji=False, highlight=False
    )


def print_error(message: object) -> None:
    from bnfold.report.text import say

    say(console(stderr=True), "error", "red", message)


class Output:
    def __init__(self, command: str, output_format: str) -> None:
        self._command, self._as_json = command, output_format == "json"

    def result(self, fields: dict[str, Any], as_text: Callable[["Console"], None]) -> None:
        try:
            if self._as_json:
                print(
                    json.dumps(
                        {"schema_version": SCHEMA_VERSION, "command": self._command, **fields}
                    )
                )
            else:
                as_text(console())
        except OSError as error:
            raise InputError(
                f"cannot print the result: {error.strerror}. Send it somewhere else"
            ) from None

    @contextmanager
    def working(self, first_step: str) -> Iterator[Progress]:
        """Shows progress on a terminal. What the user's code or a library prints is kept out of the result."""
        try:
            with redirect_stdout(sys.stderr):
                if sys.stderr.isatty():
                    with console(stderr=True).status(first_step, spinner="line") as status:
                        yield status.update
                else:
                    yield from _slow_steps_logged(first_step)
        except BnfoldError as error:
            self.result({"error": str(error)}, lambda _console: None)
            raise


_QUIET_SECONDS = 10


def _slow_steps_logged(first_step: str) -> Iterator[Progress]:
    """Progress for a log file: print a step's name only once it has run for `_QUIET_SECONDS`."""
    from threading import Timer

    timers: list[Timer] = []

    def start(step: str) -> None:
        if timers:
            timers.pop().cancel()
        timers.append(Timer(_QUIET_SECONDS, print, [f"{step}..."], {"file": sys.stderr}))
        timers[0].start()

    start(first_step)
    try:
        yield start
    finally:
        timers[0].cancel()
