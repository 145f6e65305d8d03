"""Print labelled lines and tables. Text from a model goes through `plain`, so it stays text."""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bnfold.report.headlines import Headline, Tone

_COLOURS = {"bad": "red", "warn": "yellow", "good": "green", "note": "cyan", "plain": ""}
_LABEL_WIDTH = 11
# Control, format, surrogate, line separator and paragraph separator characters.
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def plain(text: object) -> str:
    """Spell out the characters that could move the cursor, or hide or reorder text."""
    letters = []
    for letter in str(text):
        if unicodedata.category(letter) in _INVISIBLE:
            letter = ascii(letter)[1:-1]
        letters.append(letter)
    return "".join(letters)


class Terminal(Console):
    """A stream that results are printed to. It has colours and wraps only if it is a terminal."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(file=stream, markup=False, emoji=False, highlight=False)

    def headlines(self, lines: Iterable[Headline]) -> None:
        """Print the first lines of a result, with their labels in a column of their own."""
        for label, tone, text in lines:
            start = f"{label}: " if label else ""
            self._line(start.ljust(_LABEL_WIDTH), tone, text, indent=_LABEL_WIDTH)

    def say(self, label: str, tone: Tone, text: object) -> None:
        """Print "label: text"."""
        self._line(f"{label}: ", tone, text, indent=2)

    def section(self, label: str, tone: Tone, text: str, details: Iterable[str]) -> None:
        """Print an empty line, then "label: text", and then each detail on an indented line."""
        self.print()
        self.say(label, tone, text)
        for detail in details:
            self.detail(detail)

    def detail(self, text: str) -> None:
        """Print an indented line under what `say` printed."""
        self._line("  ", "plain", text, indent=4)

    def table(self, rows: Sequence[Sequence[str]], sides: str) -> None:
        """Print an empty line and a table whose first row is its header.

        `sides` has a "<" or ">" for each column. No cell is cut or wrapped, so that names can be
        searched for.
        """
        rows = [[plain(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = []
            for cell, side, width in zip(row, sides, widths, strict=True):
                padding = " " * (width - cell_len(cell))
                cells.append(cell + padding if side == "<" else padding + cell)
            lines.append("  ".join(cells).rstrip())
        self.print()
        self.print(Text(lines[0], "bold"), soft_wrap=True)
        self.print(Text("\n".join(lines[1:])), soft_wrap=True)

    def _line(self, start: str, tone: Tone, text: object, indent: int) -> None:
        """A terminal gets wrapped lines, with names kept whole. A log gets one line, to search."""
        line = start + plain(text)
        if self.is_terminal:
            line = textwrap.fill(
                line,
                self.width,
                subsequent_indent=" " * indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        styled = Text(line)
        styled.stylize(f"bold {_COLOURS[tone]}", 0, len(start.rstrip()))
        self.print(styled, soft_wrap=True)
