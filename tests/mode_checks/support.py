import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "BNFOLD_TRACEBACK": "1",
    "OMP_NUM_THREADS": "1",
}
WATCH = [sys.executable, "-m", "bnfold", "watch"]
NOTHING_WATCHED = "\nbnfold watch: saw no call of a PyTorch model, so nothing was checked.\n"


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(dedent(text).lstrip("\n"), "utf-8")


def run(command, folder, env=ENVIRONMENT, **options):
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=600, **options
    )


def watch(folder, *arguments, **options):
    return run([*WATCH, *arguments], folder, **options)


def python(folder, *arguments, **options):
    return run([sys.executable, *arguments], folder, **options)
