"""Check the scripts in cases/.

A line that ends in `# BNF00x` must get that finding, and no other line may get any. A `?` after
the code says that the finding is a guess, which only `--strict` reports.
"""

import re
from pathlib import Path

import pytest

from bnfold.lint.findings import RULES
from tests.lint.support import findings, load_cases, write

CASES = load_cases()
MARK = re.compile(r"  # (BNF\d+\??)$", re.MULTILINE)
FIX = re.compile(r"^( *)#\+ ", re.MULTILINE)


def check(folder, files, level="--strict"):
    for name, text in files.items():
        write(folder, name, MARK.sub("", text))
    marks = []
    for found in findings(level, folder):
        path = Path(found["path"]).relative_to(folder).as_posix()
        mark = found["code"] + "?" if "guess" in found else found["code"]
        marks.append((path, found["line"], mark))
    return marks


@pytest.mark.parametrize("name", CASES)
def test_findings_are_exactly_the_marked_lines(name, tmp_path):
    expected = [
        (path, number, mark[1])
        for path, text in sorted(CASES[name].items())
        for number, line in enumerate(text.split("\n"), 1)
        if (mark := MARK.search(line))
    ]
    assert check(tmp_path, CASES[name]) == expected
    certain = [mark for mark in expected if "?" not in mark[2]]
    assert check(tmp_path, CASES[name], "--no-strict") == certain


@pytest.mark.parametrize(
    "name", [name for name, files in CASES.items() if FIX.search("".join(files.values()))]
)
def test_switching_on_the_commented_fix_clears_the_findings(name, tmp_path):
    assert check(tmp_path, {path: FIX.sub(r"\1", text) for path, text in CASES[name].items()}) == []


def test_every_rule_has_a_case_and_a_docs_entry():
    marked = {
        code[:6]
        for files in CASES.values()
        for text in files.values()
        for code in MARK.findall(text)
    }
    page = (Path(__file__).parents[2] / "docs" / "lint.md").read_text()
    assert marked == RULES.keys() - {"BNF009"}  # That one is only `bnfold watch`'s.
    assert dict(re.findall(r"^### (BNF\d+): (.*)$", page, re.MULTILINE)) == RULES
