"""What a user's type checker sees."""

from pathlib import Path

from mypy import api as mypy

ROOT = Path(__file__).parents[1]
USAGE = """
from pathlib import Path
from typing import assert_type

import onnx
import torch

import bnfold

class Net(torch.nn.Module): ...

def use(
    net: Net, exported: torch.export.ExportedProgram, proto: onnx.ModelProto
) -> bnfold.FoldResult:
    assert_type(bnfold.fold(net, (torch.ones(1),)).model, Net)
    assert_type(bnfold.fold(exported).model, torch.export.ExportedProgram)
    assert_type(bnfold.fold(proto).model, onnx.ModelProto)
    assert_type(bnfold.fold("model.onnx").model, onnx.ModelProto)
    assert_type(bnfold.fold(Path("model.onnx")).model, onnx.ModelProto)
    return bnfold.fold(net)
"""


def test_the_folded_model_has_the_type_of_the_source(tmp_path, monkeypatch):
    (tmp_path / "usage.py").write_text(USAGE)
    monkeypatch.chdir(ROOT)  # for the project's settings, and the cache that `make lint` fills
    output, errors, status = mypy.run([str(tmp_path / "usage.py")])
    assert status == 0, output + errors
