"""Read a script or a notebook into one syntax tree for the linter, within the size limits.

A file that cannot be used raises `LintError`, or its subclass `ParseError` if it is not valid code.
Both hold the path and a message that names the fix.
"""

from __future__ import annotations

import ast
import os
import re
import stat
from collections.abc import Iterator
from functools import cached_property
from importlib.util import decode_source

from bnfold.lint.findings import LintError, ParseError

MAX_CODE_MB = 2
MAX_NOTEBOOK_MB = 100  # Outputs count, and they hold images.

_OPERATORS_AND_CONTEXTS = (ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)


class Source:
    """The Python text of a file, and its syntax tree.

    A notebook's text is its cells joined, and `origins` gives the cell and line of each text line.
    """

    def __init__(self, path: str, text: str, origins: list[tuple[int, int]] | None = None) -> None:
        self.path = path
        self.text = text
        self.origins = origins
        self.errors: list[LintError] = []  # Why some cells were left out.
        self.tree = self._parse()
        self._mentions: dict[str, bool] = {}
        self._texts: dict[ast.AST, str] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def mentions(self, pattern: str) -> bool:
        """Whether the text matches a pattern. Cached, since a rule asks again for each call."""
        if pattern not in self._mentions:
            self._mentions[pattern] = re.search(pattern, self.text) is not None
        return self._mentions[pattern]

    def position(self, line: int) -> tuple[int | None, int]:
        """The cell, if there is one, and the line within it, for a line of the text."""
        if not self.origins:
            return None, line
        return self.origins[min(line, len(self.origins)) - 1]

    def describe(self, line: int) -> str:
        cell, line = self.position(line)
        if cell is None:
            return f"line {line}"
        return f"cell {cell}, line {line}"

    def text_of(self, node: ast.stmt | ast.Lambda) -> str:
        """The whole lines that a node stands on."""
        if node not in self._texts:
            self._texts[node] = "\n".join(self.lines[node.lineno - 1 : node.end_lineno])
        return self._texts[node]

    def segment(self, node: ast.expr) -> str:
        """An expression's own text. `ast.get_source_segment` would split the file each time."""
        lines = [line.encode() for line in self.lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        return b"\n".join(lines)[node.col_offset :].decode(errors="ignore")

    def _parse(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except SyntaxError as error:
            problem = "syntax error"
            if error.lineno:
                problem += f" at {self.describe(error.lineno)}"
            advice = "fix it, or exclude the file if it is not Python 3 that this interpreter reads"
            raise ParseError(self.path, f"{problem}: {error.msg}; {advice}") from None
        except (RecursionError, MemoryError):
            raise too_deep(self.path) from None


class Site:
    """A place in a file: one expression or statement."""

    __slots__ = ("node", "source")

    def __init__(self, source: Source, node: ast.expr | ast.stmt) -> None:
        self.source = source
        self.node = node

    @property
    def column(self) -> int:
        """The column as editors count it, in characters. The syntax tree counts UTF-8 bytes."""
        before = self.source.lines[self.node.lineno - 1].encode()[: self.node.col_offset]
        return len(before.decode(errors="ignore")) + 1


def read_source(path: str) -> Source:
    """Read and parse a script or a notebook. Raises LintError if it cannot be used."""
    if path.lower().endswith(".ipynb"):
        return _read_notebook(path)
    try:
        text = decode_source(read_bytes(path, MAX_CODE_MB))
    except (SyntaxError, UnicodeError, LookupError) as error:
        problem = f"has the wrong encoding ({error}); save it as UTF-8 or fix its coding line"
        raise ParseError(path, problem) from None
    if "\0" in text:
        raise ParseError(path, "holds null bytes, so it is UTF-16 or binary; save it as UTF-8")
    return Source(path, text)


def _read_notebook(path: str) -> Source:
    """Join the cells. One that does not parse cannot have run, so it is left out."""
    from bnfold.lint.notebook import python_cells  # Imported late: most runs see no notebook.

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
    """Read a regular file of at most `limit_mb`. Raises LintError for anything else."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            problem = "is not a regular file; name a .py file, a notebook or a folder"
        elif status.st_size > limit_mb * 1_000_000:
            problem = f"is larger than the limit of {limit_mb} MB; split it or exclude it"
        else:
            with open(path, "rb") as file:
                return file.read()
    except OSError as error:
        problem = f"cannot be read: {error.strerror}; check the path and its permissions"
    raise LintError(path, problem)


def too_deep(path: str) -> LintError:
    return LintError(path, "nests too deeply to check; split its longest expression or exclude it")


def children(node: ast.AST) -> list[ast.AST]:
    """`ast.iter_child_nodes` without operators and contexts, which makes it faster."""
    found: list[ast.AST] = []
    for name in node._fields:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and not isinstance(value, _OPERATORS_AND_CONTEXTS):
            found.append(value)
    return found


def walk(*roots: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk` over `children`."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if type(node) is not ast.Name and type(node) is not ast.Constant:
            pending += children(node)
