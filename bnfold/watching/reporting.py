"""Print each finding of `watch` once, and end with a line on what was watched.

`watch` runs a program, and finds where its models run in the wrong train or eval mode. Each watched
process keeps saving a `Snapshot` of all its findings. A *certain* finding is printed at once. A
*likely* one could still be excused by the rest of the run, so it waits for the end. The output
formats and the settings, `Configs`, are the linter's.
"""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bnfold.lint.config import Configs
from bnfold.lint.findings import LintError
from bnfold.lint.output import FORMATS, Report, printable


@dataclass(frozen=True)
class ModeFinding:
    """A line at which a model ran in the wrong mode, `count` times.

    In IPython or Jupyter, `cell` is the 3 of `In[3]`, and `line` counts within that cell.
    """

    path: str
    cell: int | None
    line: int
    column: int
    code: str
    message: str
    count: int = 0

    def __str__(self) -> str:
        return render("text", [self]).rstrip("\n")


@dataclass
class Snapshot:
    """What one watched process has seen so far."""

    calls: int = 0  # of models
    steps: int = 0  # of optimizers
    unwatched: list[str] = field(default_factory=list)  # the kinds of code that it could not see
    certain: list[ModeFinding] = field(default_factory=list)
    likely: list[ModeFinding] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # a message for each path

    def save(self, path: Path) -> None:
        with suppress(OSError):  # a process may outlive the command, which removes the folder
            replace_file(path, json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Snapshot":
        fields = json.loads(path.read_text("utf-8"))
        for name in "certain", "likely":
            fields[name] = [ModeFinding(**finding) for finding in fields[name]]
        return cls(**fields)


def replace_file(path: Path, text: str) -> None:
    """Write the file so that a reader never sees half of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8", "backslashreplace")
    partial.replace(path)


def render(format_name: str, findings: Sequence[Any], errors: Sequence[LintError] = ()) -> str:
    return FORMATS[format_name](Report("watch", list(findings), list(errors)))


def write_to_stderr(text: str) -> None:
    if text and sys.stderr is not None:
        with suppress(OSError, ValueError):  # the program may have closed the stream
            # Start with a line break, since a progress bar may have left its line open.
            print(f"\n{text}", end="", file=sys.stderr, flush=True)


class Reporter:
    """Joins the snapshots of all processes, and writes what is new in them to standard error."""

    def __init__(self, configs: Configs, format_name: str = "text") -> None:
        self._configs = configs
        self._format_name = format_name
        self._folder = os.path.join(os.getcwd(), "")
        self._told: set[tuple[object, ...]] = set()
        self.findings: list[ModeFinding] = []
        self.errors: dict[str, str] = {}
        self.summary = ""

    def update(self, snapshots: Sequence[Snapshot], has_ended: bool) -> None:
        """Join the findings of one place into one, with the first message and the total count."""
        by_place: dict[tuple[Any, ...], ModeFinding] = {}
        for snapshot in snapshots:
            self.errors |= snapshot.errors
            for finding in snapshot.certain + (snapshot.likely if has_ended else []):
                path = os.path.join(self._folder, finding.path)
                if finding.code not in self._configs.codes(path):  # it is off for this file
                    continue
                # GitHub and editors want a path that is relative to the current folder.
                finding = replace(finding, path=finding.path.removeprefix(self._folder))
                place = finding.path, finding.cell or 0, finding.line, finding.column, finding.code
                first = by_place.get(place, replace(finding, count=0))
                by_place[place] = replace(first, count=first.count + finding.count)
        self.findings = [by_place[place] for place in sorted(by_place)]
        self.summary = _summarise(snapshots, len(self.findings))
        new = [by_place[place] for place in sorted(by_place.keys() - self._told)]
        self._told |= by_place.keys()
        if self._format_name in ("text", "github"):  # the others are whole documents
            write_to_stderr(render(self._format_name, new))

    def report(self, format_name: str) -> str:
        errors = [LintError(path, message) for path, message in self.errors.items()]
        return render(format_name, self.findings, errors)

    def write_last_lines(self) -> None:
        lines = [f"error: {path}: {message}" for path, message in self.errors.items()]
        write_to_stderr("".join(f"{printable(line)}\n" for line in [*lines, self.summary]))


def _summarise(snapshots: Sequence[Snapshot], findings: int) -> str:
    calls = sum(snapshot.calls for snapshot in snapshots)
    steps = sum(snapshot.steps for snapshot in snapshots)
    text = "bnfold watch: saw no call of a PyTorch model, so nothing was checked."
    if calls:
        watched = f"{_counted(calls, 'model call')} and {_counted(steps, 'optimizer step')}"
        text = f"bnfold watch: {_counted(findings, 'finding')} in {watched}."
    unwatched = {kind for snapshot in snapshots for kind in snapshot.unwatched}
    if unwatched:
        text += f" Not watched: {'; '.join(sorted(unwatched))}."
    return text


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
