"""The rule codes, and the two things that the linter reports: findings and unusable files."""

from __future__ import annotations

RULES = {
    "BNF001": "Inference in train mode",
    "BNF002": "Training in eval mode",
    "BNF003": "Export in train mode",
    "BNF004": "Mode method not called",
    "BNF005": "Training flag assigned",
    "BNF006": "Functional dropout ignores the mode",
    "BNF007": "Dropout built in forward",
    "BNF008": "Attention dropout ignores the mode",
    "BNF009": "Statistics updated twice",  # Only `bnfold watch` reports this one.
}


class LintError(Exception):
    """A file or setting that cannot be used. The message names the cause and the fix."""

    level = "error"  # Or "warning", which does not change the exit status.

    def __init__(self, path: str, message: str) -> None:
        super().__init__(f"{path}: {message}")
        self.path = path
        self.message = message


class ParseError(LintError):
    """A script, notebook or cell that was read, but is not code that this Python can parse."""


class Finding:
    """One reported mistake. Its attributes are the fields of the JSON output.

    Lines and columns count from 1. In a notebook the line counts within `cell`.
    """

    # True for an uncertain finding, which only `--strict` reports. The default is on the class, so
    # that the JSON of a certain finding leaves the field out.
    guess = False

    def __init__(
        self, path: str, cell: int | None, line: int, column: int, code: str, message: str
    ) -> None:
        self.path = path
        self.cell = cell
        self.line = line
        self.column = column
        self.code = code
        self.message = message

    @property
    def key(self) -> tuple[str, int, int, int, str]:
        """What findings are sorted by. Two with the same key are the same finding."""
        return self.path, self.cell or 0, self.line, self.column, self.code
