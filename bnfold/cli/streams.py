"""Standard output and error, guarded: nothing that is printed can command a CI runner."""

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


class _Guarded:
    """A stream that escapes CI commands in all that is written, by libraries too. The escapes are valid JSON."""

    def __init__(self, stream: TextIO, annotates: bool, tells_failure: bool) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        self._stream, self._annotates, self._tells_failure = stream, annotates, tells_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        safe = _BRACKETED.sub(r"\\u0023", text)
        try:
            self._stream.write(safe if self._annotates else _LEADING.sub(r"\1\\u003a", safe))
            self._stream.flush()
        except OSError as error:
            # Point the stream at /dev/null, or Python would flush it again at exit and change the exit status.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._tells_failure and not isinstance(error, BrokenPipeError):  # as with `| head`
                raise
        return len(text)


@contextmanager
def guarded(annotates: bool = False) -> Iterator[None]:
    """`annotates` lets through the lines that start with ::, for a command that writes and escapes its own."""
    out = _Guarded(sys.stdout or io.StringIO(), annotates, tells_failure=True)
    err = _Guarded(sys.stderr or io.StringIO(), annotates=False, tells_failure=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
