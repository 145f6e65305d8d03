"""Run the linter the way a user does, on files written to a temporary folder."""

import contextlib
import io
import json
import re
from pathlib import Path

from bnfold.lint import main

CASES = Path(__file__).parent / "cases"
PRELUDE = """import time
import torch
import torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 2)
    def forward(self, x):
        return self.head(self.body(x))
"""
BUG = """import torch, torchvision
net = torchvision.models.resnet18(weights='DEFAULT')
print(net(batch).argmax())
"""


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def findings(*arguments):
    status, out, err = run("--output-format", "json", *arguments)
    assert status in (0, 1), err
    return json.loads(out)["findings"]


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def notebook(*cells):
    made = [
        {"cell_type": "code", "source": cell.splitlines(keepends=True), "outputs": []}
        for cell in cells
    ]
    return json.dumps(
        {"cells": [{"cell_type": "markdown", "source": ["# Title"]}, *made], "nbformat": 4},
        indent=1,
    )


def load_cases():
    """The files of each case: after `=== name` comes main.py, then any `--- other.py` files."""
    cases = {}
    for listing in sorted(CASES.glob("*.txt")):
        for section in listing.read_text().split("=== ")[1:]:
            name, body = section.split("\n", 1)
            parts = ["main.py", *re.split(r"^--- (\S+)\n", body, flags=re.MULTILINE)]
            files = {
                path: PRELUDE + text for path, text in zip(parts[::2], parts[1::2], strict=True)
            }
            cases[f"{listing.stem}-{name}"] = files
    return cases
