"""Time the pre-commit hook against what it cannot avoid.

    python benchmarks/lint_speed.py [FOLDER...]

One file is set against a bare Python start, and each folder against a process that only runs
`ast.parse` on its scripts and notebook cells. Both sides run in a new virtual environment that
holds nothing but the linter, as the hook's does. They take turns, and the figure is the ratio of
their median CPU times, so other load matters little.
"""

import argparse
import compileall
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pathspec

import bnfold

SCRIPT = """
import torch
import torchvision
from torch import nn

def train(model, loader, optimizer):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

def validate(model, loader):
    with torch.no_grad():
        return sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader)

def main():
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(10):
        train(model, training, optimizer)
        print(epoch, validate(model, validation))

main()
"""
PARSE_ONLY = """
import ast, contextlib, gc, json, pathlib, sys
gc.disable()
for path in pathlib.Path(sys.argv[1]).rglob("*.py"):
    with contextlib.suppress(SyntaxError):
        ast.parse(path.read_bytes())
for path in pathlib.Path(sys.argv[1]).rglob("*.ipynb"):
    with contextlib.suppress(ValueError, KeyError):
        for cell in json.loads(path.read_bytes())["cells"]:
            with contextlib.suppress(SyntaxError):
                cell["cell_type"] == "code" and ast.parse("".join(cell["source"]))
"""


def hook_environment(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for package in (bnfold, pathspec):
        copy = shutil.copytree(package.__path__[0], packages / package.__name__)
        compileall.compile_dir(copy, quiet=1)
    return folder / "bin" / "python"


def cpu_seconds(command: list[str | Path]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if "Traceback" in done.stderr or "No module named" in done.stderr:
        sys.exit(done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(name: str, hook: list[str | Path], baseline: list[str | Path], rounds: int) -> None:
    times = [(cpu_seconds(hook), cpu_seconds(baseline)) for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name:16} hook {ours:7.3f} s   baseline {theirs:7.3f} s   {ours / theirs:4.1f}×",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=lambda name: Path(name).resolve())
    parser.add_argument("--rounds", type=int, default=3, help="for each folder (default: 3)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        python = hook_environment(Path(scratch, "environment"))
        Path("train.py").write_text(SCRIPT)
        compare("one file", [python, "-m", "bnfold.lint", "train.py"], [python, "-c", "pass"], 60)
        for tree in options.folders:
            compare(
                tree.name,
                [python, "-m", "bnfold.lint", tree],
                [python, "-c", PARSE_ONLY, tree],
                options.rounds,
            )
