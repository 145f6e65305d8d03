"""Guard standard output and error, so that nothing that is printed can command a CI runner.

Runners obey marks such as `::error` in a log, and a node can have any name. One character of each
mark is written as a JSON escape, so a JSON parser still gives the name back.
"""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# GitHub obeys ##[x] anywhere in a line, Azure ##vso[x] and TeamCity ##teamcity[x].
_BRACKETED = re.compile(r"(?<=#)#(?=\w*\[)")
# GitHub obeys ::x:: only where a line starts, so a name such as onnx::Conv_7 can stay as it is.
_LEADING = re.compile(r"((?:^|[\r\n])(?:[^\S\r\n]|\x1b\[[\d;]*m)*:):")


class _GuardedStream:
    """Escapes CI commands in all that is written to a stream, by libraries too."""

    def __init__(self, stream: TextIO, annotates: bool, raises_on_failure: bool) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        self._stream = stream
        self._annotates = annotates
        self._raises_on_failure = raises_on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        safe = _BRACKETED.sub(r"\\u0023", text)
        if not self._annotates:
            safe = _LEADING.sub(r"\1\\u003a", safe)
        try:
            self._stream.write(safe)
            self._stream.flush()
        except OSError as error:
            # Python would flush the stream again at exit, fail, and change the exit status.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # A reader that has seen enough, such as `head`, is no failure.
            if self._raises_on_failure and not isinstance(error, BrokenPipeError):
                raise
        return len(text)


@contextmanager
def guarded(annotates: bool = False) -> Iterator[None]:
    """Guard both streams in the block.

    `annotates` lets lines that start with :: through to standard output. It is for the linter,
    which writes its own annotations and escapes what it puts in them.
    """
    # A stream is None if it was closed when Python started.
    out = _GuardedStream(sys.stdout or io.StringIO(), annotates, raises_on_failure=True)
    err = _GuardedStream(sys.stderr or io.StringIO(), annotates=False, raises_on_failure=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
