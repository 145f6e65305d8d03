"""Delete one `.eval()` at a time from real repositories, and count how often the linter notices.

    python benchmarks/lint_recall.py REPOSITORY... [--each 4] [--strict] [--labels FILE]

From each repository it draws `--each` calls by a fixed hash, outside unit tests. A deletion is caught if it brings a
new finding when the changed file, and the scripts that import it, are checked inside their repository.

Many deletions are no bug: the model has no layer that depends on the mode, or another line sets it. `--labels` names a
file that says which are, in lines of `PLACE<tab>needed` or `PLACE<tab>spare`, with the places that this script prints.
"""

import argparse
import contextlib
import hashlib
import io
import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bnfold.lint import main

CALL = re.compile(r"^[^#>\n]*?[\w\])](\.eval\(\))", re.MULTILINE)
MAX_IMPORTERS = 10


def findings(paths: list[Path], strict: bool) -> list[dict]:
    arguments = ["--output-format", "json", *["--strict"] * strict, *map(str, paths)]
    with contextlib.redirect_stdout(io.StringIO()) as report, contextlib.redirect_stderr(io.StringIO()):
        main(arguments)
    return json.loads(report.getvalue())["findings"]


def read_labels(path: Path | None) -> dict[str, str]:
    lines = path.read_text().splitlines() if path else []
    return dict(line.split("\t")[:2] for line in lines if "\t" in line)


def read_texts(project: Path) -> dict[Path, str]:
    paths = sorted(path for path in project.rglob("*") if path.suffix in (".py", ".ipynb") and path.is_file())
    return {path: path.read_text(encoding="utf-8", errors="replace") for path in paths}


def calls_in(project: Path, texts: dict[Path, str]) -> Iterator[tuple[str, Path, tuple[int, int]]]:
    for path, text in texts.items():
        if "torch" not in text or re.search(r"(?m)^\s*(?:import|from) (?:pytest|unittest)|def test_\w+\(self", text):
            continue
        for call in CALL.finditer(text):
            line = text.count("\n", 0, call.start()) + 1
            yield f"{path.relative_to(project.parent)}:{line}", path, call.span(1)


def is_caught(path: Path, span: tuple[int, int], texts: dict[Path, str], strict: bool) -> bool:
    def places(paths: list[Path], text: str) -> set[tuple]:
        path.write_text(text, encoding="utf-8")
        return {(found["path"], found["cell"], found["line"], found["code"]) for found in findings(paths, strict)}

    intact = texts[path]
    broken = intact[: span[0]] + intact[span[1] :]
    imports = re.compile(rf"(?m)^\W*(?:from|import) .*\b{re.escape(path.stem)}\b")
    importers = [other for other, text in texts.items() if path.stem in text and imports.search(text)]
    groups = [[path], [path, *importers[:MAX_IMPORTERS]]] if importers else [[path]]
    return any(places(group, broken) - places(group, intact) for group in groups)


def measure(folder: Path, each: int, strict: bool) -> Iterator[tuple[str, bool]]:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(folder, Path(scratch, folder.name), ignore=shutil.ignore_patterns(".git")))
        (project / ".git").mkdir()
        texts = read_texts(project)
        drawn = sorted(calls_in(project, texts), key=lambda call: hashlib.sha256(call[0].encode()).digest())[:each]
        for place, path, span in sorted(drawn):
            yield place, is_caught(path, span, texts, strict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repositories", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--each", type=int, default=4, help="deletions for each repository (default: 4)")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--labels", type=Path)
    options = parser.parse_args()
    labels = read_labels(options.labels)
    counts: Counter[tuple[str, bool]] = Counter()
    for repository in options.repositories:
        for place, caught in measure(repository, options.each, options.strict):
            label = labels.get(place, "unlabelled")
            counts[label, caught] += 1
            print(place, label, "caught" if caught else "missed", sep="\t", flush=True)
    for label in sorted({label for label, _ in counts}):
        total = counts[label, True] + counts[label, False]
        print(f"{label}: {counts[label, True]} of {total} caught ({counts[label, True] / total:.0%})")
