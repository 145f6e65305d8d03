"""Measure the linter's precision and recall on whole repositories, by default and with `--strict`.

    python benchmarks/lint_accuracy.py precision REPOSITORY... [--labels FILE]
    python benchmarks/lint_accuracy.py recall REPOSITORY... [--labels FILE] [--each 4]

`precision` lists every finding. `recall` draws `--each` calls to `.eval()` from each repository by
a fixed hash, outside unit tests, and deletes one at a time in a copy. A deletion is caught if it
brings a new finding when the changed file, and the scripts that import it, are checked inside their
repository.

Only reading the code says whether a finding is real, or a deleted call was needed. `--labels` names
a file of such verdicts, in lines of `PLACE<tab>LABEL<tab>REASON`, with the places that this script
prints. Totals are given by label.
"""

import argparse
import ast
import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from bnfold.lint import main
from bnfold.lint.findings import LintError
from bnfold.lint.source import read_source

CALL = re.compile(r"^[^#>\n]*?[\w\])](\.eval\(\))", re.MULTILINE)
UNIT_TEST = re.compile(r"(?m)^\s*(?:import|from) (?:pytest|unittest)|def test_\w+\(self")
MAX_IMPORTERS = 10

# A place, the level that reports it ("default", "strict" or "missed"), and a message.
Row = tuple[str, str, str]


def findings(project: Path, paths: list[Path]) -> list[Row]:
    with (
        contextlib.redirect_stdout(io.StringIO()) as report,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        main(["--output-format", "json", "--strict", *map(str, paths)])
    rows = []
    for found in json.loads(report.getvalue())["findings"]:
        path = os.path.relpath(found["path"], project.parent)
        cell = f"cell {found['cell']}:" if found["cell"] else ""
        level = "strict" if found.get("guess") else "default"
        rows.append((f"{path}:{cell}{found['line']}:{found['code']}", level, found["message"]))
    return rows


def read_texts(project: Path) -> dict[Path, str]:
    paths = sorted(
        path for path in project.rglob("*") if path.suffix in (".py", ".ipynb") and path.is_file()
    )
    return {path: path.read_text(encoding="utf-8", errors="replace") for path in paths}


def calls_in(project: Path, texts: dict[Path, str]) -> Iterator[tuple[str, Path, tuple[int, int]]]:
    for path, text in texts.items():
        if ".eval()" in text and "torch" in text and not UNIT_TEST.search(text):
            for call in CALL.finditer(text):
                line = text.count("\n", 0, call.start()) + 1
                yield f"{path.relative_to(project.parent)}:{line}", path, call.span(1)


def is_code(path: Path, span: tuple[int, int], text: str) -> bool:
    """Whether the call is in Python that parses, and not in a string, Markdown or Python 2."""
    path.write_text(text[: span[0]] + ".being_deleted" + text[span[1] :], encoding="utf-8")
    try:
        return any(
            getattr(node, "attr", "") == "being_deleted"
            for node in ast.walk(read_source(str(path)).tree)
        )
    except LintError:
        return False
    finally:
        path.write_text(text, encoding="utf-8")


def caused_by_deleting(
    project: Path, path: Path, span: tuple[int, int], texts: dict[Path, str]
) -> tuple[str, str]:
    """The level and message of the best finding that the deletion brings."""
    intact = texts[path]
    imports = re.compile(rf"(?m)^\W*(?:from|import) .*\b{re.escape(path.stem)}\b")
    importers = [
        other for other, text in texts.items() if path.stem in text and imports.search(text)
    ]
    group = [path, *importers[:MAX_IMPORTERS]]
    path.write_text(intact[: span[0]] + intact[span[1] :], encoding="utf-8")
    after = findings(project, group)
    path.write_text(intact, encoding="utf-8")
    before = {(place, level) for place, level, _ in findings(project, group)} if after else set()
    new = [
        (level, text)
        for place, level, text in after
        if before.isdisjoint({(place, level), (place, "default")})
    ]
    return min(new, default=("missed", ""))


def deletions(folder: Path, each: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(
            shutil.copytree(
                folder, Path(scratch, folder.name), ignore=shutil.ignore_patterns(".git")
            )
        )
        (project / ".git").mkdir()
        texts = read_texts(project)
        calls = sorted(
            calls_in(project, texts), key=lambda call: hashlib.sha256(call[0].encode()).digest()
        )
        drawn = islice((call for call in calls if is_code(*call[1:], texts[call[1]])), each)
        for place, path, span in sorted(drawn):
            yield place, *caused_by_deleting(project, path, span, texts)


def read_labels(path: Path | None) -> dict[str, str]:
    lines = path.read_text().splitlines() if path else []
    return dict(line.split("\t")[:2] for line in lines if "\t" in line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=("precision", "recall"))
    parser.add_argument("repositories", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument(
        "--each", type=int, default=4, help="deletions for each repository (default: 4)"
    )
    parser.add_argument("--labels", type=Path)
    options = parser.parse_args()
    labels = read_labels(options.labels)
    counts: dict[str, Counter[str]] = {}
    for repository in options.repositories:
        is_recall = options.measure == "recall"
        for place, level, text in (
            deletions(repository, options.each) if is_recall else findings(repository, [repository])
        ):
            label = labels.get(place, "unlabelled")
            counts.setdefault(label, Counter())[level] += 1
            print(place, label, level, text, sep="\t", flush=True)
    for label, count in sorted(counts.items()):
        reported = count["default"] + count["strict"]
        default = count["default"]
        print(f"{label}: {count.total()} in all, {default} by default, {reported} with --strict")
