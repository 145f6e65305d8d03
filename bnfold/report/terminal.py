"""Print lines, tables and findings. Text from a model goes through `plain`, so it stays text."""

import textwrap
import unicodedata
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from bnfold.report.types import NAMES_SHOWN, Finding, counted
from bnfold.report.wording import grouped_findings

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


def headline(console: Console, label: str, colour: str, text: object) -> None:
    """Print one line of the result, in two columns. An empty label continues the line above."""
    start = f"{label}: " if label else ""
    _print(console, start.ljust(_LABEL_WIDTH), f"bold {colour}", text, _LABEL_WIDTH)


def say(console: Console, label: str, colour: str, text: object) -> None:
    """Print "label: text"."""
    _print(console, f"{label}: ", f"bold {colour}", text, indent=2)


def detail(console: Console, text: object) -> None:
    """Print an indented line under what `say` printed."""
    _print(console, "  ", "", text, indent=4)


def _print(console: Console, start: str, style: str, text: object, indent: int) -> None:
    """A terminal gets wrapped lines, with names kept whole. A log gets one line, to search."""
    line = start + plain(text)
    if console.is_terminal:
        line = textwrap.fill(
            line,
            console.width,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    styled = Text(line)
    styled.stylize(style, 0, len(start.rstrip()))
    console.print(styled, soft_wrap=True)


def table(console: Console, rows: Sequence[Sequence[str]], sides: str) -> None:
    """Print an empty line and a table whose first row is its header.

    `sides` has a "<" or ">" for each column. No cell is cut or wrapped, so names can be searched.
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
    console.print()
    console.print(Text(lines[0], "bold"), soft_wrap=True)
    console.print(Text("\n".join(lines[1:])), soft_wrap=True)


def print_findings(console: Console, findings: Sequence[Finding], verbose: bool) -> None:
    """Print each group of findings: its code, its layers, and its remedy once."""
    for (severity, code, remedy), group in grouped_findings(findings).items():
        colour = "yellow" if severity == "warning" else "cyan"
        shown = group if verbose else group[:NAMES_SHOWN]
        console.print()
        say(console, f"{severity} {code}", colour, counted(len(group), "layer"))
        for finding in shown:
            detail(console, f"{finding.layer}: {finding.message}")
        if len(shown) < len(group):
            detail(console, f"and {len(group) - len(shown):,} more; -v lists each")
        detail(console, remedy)
