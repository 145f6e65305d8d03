"""Each case in cases.txt is a program. A comment such as `# BNF001 x6` marks a line that is reported, and its count."""

import json
import re
from pathlib import Path

import pytest

from tests.watch.support import watch, write

_, *PARTS = re.split(
    r"^== (.*)\n", Path(__file__).with_name("cases.txt").read_text("utf-8"), flags=re.MULTILINE
)
CASES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
KIT = CASES.pop("kit")
# Each case is a forked process with a record of its own, so that torch is imported only once.
DRIVER = """
import multiprocessing, pathlib, runpy
import torch._dynamo, kit

for path in sorted(pathlib.Path().glob("case_*.py")):
    process = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=(str(path), None, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0, path
"""


def file_of(name):
    return f"case_{re.sub(r'[^a-z0-9]+', '_', name.lower())}.py"


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    write(folder, "kit.py", KIT)
    write(folder, "driver.py", DRIVER)
    for name, text in CASES.items():
        write(folder, file_of(name), f"from kit import *\n{text}")
    done = watch(folder, "--output-format", "json", "--output-file", "report.json", "driver.py")
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads((folder / "report.json").read_text("utf-8"))["findings"]


def test_cases(findings):
    """One test for all, as each worker of a parallel run would otherwise run them again."""
    expected = {
        (file_of(name), number, match[1], int(match[2]))
        for name, text in CASES.items()
        for number, line in enumerate(text.splitlines(), 2)
        if (match := re.search(r"# (BNF\d+) x(\d+)", line))
    }
    found = {
        (finding["path"], finding["line"], finding["code"], finding["count"])
        for finding in findings
    }
    assert {"false": sorted(found - expected), "missed": sorted(expected - found)} == {
        "false": [],
        "missed": [],
    }

    messages = {finding["path"]: finding["message"] for finding in findings}
    assert messages[file_of("train() outside the loop")] == (
        "`model` was trained in eval mode after an evaluation (set at line 9): BatchNorm1d 'norm' kept its old "
        "statistics; call `model.train()` before this (8 times)"
    )
    assert messages[file_of("a validation loop")] == (
        "`model` ran in train mode (set at line 4) and no gradient followed: BatchNorm1d 'norm' normalises with the "
        "statistics of each input and overwrites its stored ones; call `model.eval()` before this (12 times)"
    )
