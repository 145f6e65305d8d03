"""Each case in cases.txt is a program. `# BNF001 x6` marks a reported line, with its count."""

import json
import re
from pathlib import Path

from tests.mode_checks.support import watch, write

LISTING = Path(__file__).with_name("cases.txt").read_text("utf-8")
_, *PARTS = re.split(r"^== (.*)\n", LISTING, flags=re.MULTILINE)
CASES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
KIT = CASES.pop("kit")
LIBRARY = """
    import torch

    def load(model):
        return model.eval()

    def fit(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            model.train()
            for x, _ in batches:
                model(x).sum().backward()
                optimizer.step()
            print([model(x).sum() for x, _ in batches])
"""
# Each case is a forked process with facts of its own, so that torch is imported only once.
DRIVER = """
    import gc, multiprocessing, pathlib, runpy, sys
    import torch._dynamo, kit

    gc.freeze()
    sys.path.append("site-packages")
    for path in sorted(pathlib.Path().glob("case_*.py")):
        arguments = str(path), None, "__main__"
        process = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=arguments)
        process.start()
        process.join()
"""
UPDATES = "normalises with the statistics of each input and overwrites its stored ones"
MESSAGES = {
    "a validation loop": (
        f"`model` ran in train mode (set at line 4) and no gradient followed: BatchNorm1d 'norm' "
        f"{UPDATES}; call `model.eval()` before this"
    ),
    "train() outside the loop": (
        "`model` was trained in eval mode (set at line 9): BatchNorm1d 'norm' kept its old "
        "statistics; call `model.train()` before this"
    ),
    "trained as a library loaded it": (
        "`model` was trained in eval mode (set by `load` at line 3): BatchNorm1d 'norm' "
        "kept its old statistics; call `model.train()` before this"
    ),
    "a mistake inside a library": (
        "Net ran in train mode inside library.fit, line 13 (set at library.fit, line 9) and no "
        f"gradient followed: BatchNorm1d 'norm' {UPDATES}; this call also trains, so switch to "
        "eval mode there and back afterwards"
    ),
    "a compiled model": (
        f"`model` ran in train mode (set at line 8) and no gradient followed: BatchNorm1d 'norm' "
        f"{UPDATES}; call `model.eval()` before this"
    ),
}


def file_of(name):
    return f"case_{re.sub(r'[^a-z0-9]+', '_', name.lower())}.py"


def test_cases(tmp_path):
    """One test for all, since each worker of a parallel run would otherwise run them again."""
    write(tmp_path, "kit.py", KIT)
    write(tmp_path, "site-packages/library.py", LIBRARY)
    write(tmp_path, "driver.py", DRIVER)
    for folder in "legacy", "quiet":
        write(tmp_path, f"{folder}/script.py", "from kit import *\nprint(Net()(x).sum())")
    write(tmp_path, "pyproject.toml", "[tool.bnfold.lint]\nexclude = ['legacy/']")
    write(tmp_path, "quiet/pyproject.toml", "[tool.bnfold.lint]\nignore = ['BNF001']")
    expected = set()
    for name, text in CASES.items():
        write(tmp_path, file_of(name), f"from kit import *\n{text}")
        for number, line in enumerate(text.splitlines(), 2):
            for code, count in re.findall(r"# (BNF\d+) x(\d+)", line):
                expected.add((file_of(name), number, code, int(count)))

    done = watch(tmp_path, "--output-format", "json", "--output-file", "report.json", "driver.py")
    assert "Traceback" not in done.stderr, done.stderr[done.stderr.find("Traceback") :]
    findings = json.loads((tmp_path / "report.json").read_text("utf-8"))["findings"]
    found = {(each["path"], each["line"], each["code"], each["count"]) for each in findings}
    assert found == expected
    messages = {finding["path"]: finding["message"] for finding in findings}
    assert {name: messages[file_of(name)] for name in MESSAGES} == MESSAGES
