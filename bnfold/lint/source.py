"""Read a script or a notebook into a syntax tree, within the stated limits."""

from __future__ import annotations

import ast
import os
import re
import stat
from collections.abc import Iterator
from functools import cached_property
from importlib.util import decode_source

from bnfold.lint.findings import LintError

MAX_CODE_MB = 2
MAX_NOTEBOOK_MB = 100  # Outputs count, and they hold images.

_LEAVES = (ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)


class Source:
    """The Python text of a file. For a notebook, `origins` gives the (cell, line) of each line of that text."""

    def __init__(self, path: str, text: str, origins: list[tuple[int, int]] | None = None) -> None:
        self.path = path
        self.text = text
        self.origins = origins
        self.errors: list[LintError] = []  # Why some cells were left out.
        self.tree = self._parse()
        self._mentions: dict[str, bool] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def mentions(self, pattern: str) -> bool:
        """Whether the text matches a pattern. Cached, since a rule asks again for each call in the file."""
        if pattern not in self._mentions:
            self._mentions[pattern] = re.search(pattern, self.text) is not None
        return self._mentions[pattern]

    def position(self, line: int) -> tuple[int | None, int]:
        if not self.origins:
            return None, line
        return self.origins[min(line, len(self.origins)) - 1]

    def describe(self, line: int) -> str:
        cell, line = self.position(line)
        return f"line {line}" if cell is None else f"cell {cell}, line {line}"

    def text_of(self, node: ast.stmt | ast.Lambda) -> str:
        return "\n".join(self.lines[node.lineno - 1 : node.end_lineno])

    def _parse(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except SyntaxError as error:
            where = f" at {self.describe(error.lineno)}" if error.lineno else ""
            advice = "fix it, or exclude the file if it is not Python 3 that this interpreter reads"
            raise LintError(self.path, f"syntax error{where}: {error.msg}; {advice}") from None
        except ValueError as error:
            raise LintError(self.path, f"is not Python text: {error}; remove them") from None
        except (RecursionError, MemoryError):
            raise too_deep(self.path) from None


class Site:
    """A place in a file."""

    __slots__ = ("node", "source")

    def __init__(self, source: Source, node: ast.expr | ast.stmt) -> None:
        self.source = source
        self.node = node

    @property
    def column(self) -> int:
        # The syntax tree counts UTF-8 bytes; editors count characters.
        before = self.source.lines[self.node.lineno - 1].encode()[: self.node.col_offset]
        return len(before.decode(errors="ignore")) + 1


def read_source(path: str) -> Source:
    if path.lower().endswith(".ipynb"):
        return _read_notebook(path)
    text = _decode(path, read_bytes(path, MAX_CODE_MB))
    if "\0" in text:
        raise LintError(path, "holds null bytes, so it is UTF-16 or binary; save it as UTF-8")
    return Source(path, text)


def _read_notebook(path: str) -> Source:
    """A cell that does not parse cannot have run, so the others are checked without it."""
    from bnfold.lint.notebook import python_cells

    lines: list[str] = []
    origins: list[tuple[int, int]] = []
    errors = []
    for number, cell in python_cells(path, read_bytes(path, MAX_NOTEBOOK_MB), MAX_CODE_MB):
        places = [(number, line) for line in range(1, len(cell) + 1)]
        try:
            Source(path, "\n".join(cell), places)
        except LintError as error:
            errors.append(error)
        else:
            lines += cell
            origins += places
    source = Source(path, "\n".join(lines) + "\n", origins)
    source.errors = errors
    return source


def read_bytes(path: str, limit_mb: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise LintError(path, "is not a regular file; name a .py file, a notebook or a folder")
        if status.st_size > limit_mb * 1_000_000:
            raise LintError(
                path, f"is larger than the limit of {limit_mb} MB; split it or exclude it"
            )
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise LintError(
            path, f"cannot be read: {error.strerror}; check the path and its permissions"
        ) from None


def _decode(path: str, data: bytes) -> str:
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise LintError(
            path, f"has the wrong encoding ({error}); save it as UTF-8 or fix its coding line"
        ) from None


def too_deep(path: str) -> LintError:
    return LintError(path, "nests too deeply to check; split its longest expression or exclude it")


def children(node: ast.AST) -> list[ast.AST]:
    """`ast.iter_child_nodes` without operators and contexts, and faster for it."""
    found: list[ast.AST] = []
    for name in node._fields:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and not isinstance(value, _LEAVES):
            found.append(value)
    return found


def walk(*roots: ast.AST) -> Iterator[ast.AST]:
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if type(node) is not ast.Name and type(node) is not ast.Constant:
            pending += children(node)
