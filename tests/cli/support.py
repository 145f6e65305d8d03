"""Run the command as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "samples/digits.onnx"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def assert_refused(self, words):
        assert self.code == 2
        [line] = self.err.splitlines()
        assert line.startswith("error: ") and words in line and "a fault in bnfold" not in line


def in_new_process(*arguments, before="", **environment):
    """`before` is Python code that runs first."""
    code = f"import sys\n{before}\nfrom bnfold.cli import main\nsys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | environment, timeout=120
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def save_external(model, path, **options):
    """Returns a copy of the model as it was."""
    whole = onnx.ModelProto.FromString(model.SerializeToString())
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        model, path, **{"save_as_external_data": True, "location": f"{path.name}.data", **options}
    )
    return whole


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
