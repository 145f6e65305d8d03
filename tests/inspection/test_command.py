"""`bnfold inspect`, as a user and the check-model hook run it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from bnfold.cli import main
from bnfold.inspection import diagnosis
from tests.onnx.builder import Builder

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BNFOLD_TRACEBACK", "1")
    shutil.copy(ROOT / "samples/digits.onnx", "good.onnx")
    b = Builder()
    ones, zeros = b.floats(np.ones(4)), b.floats(np.zeros(4))
    onnx.save(
        b.model(b.BatchNormalization(b.x, ones, zeros, zeros, ones, name="[red]\x1b[2Jnew")),
        "new.onnx",
    )
    b = Builder()
    onnx.save(b.model(b.bn(b.conv(b.x))), "noted.onnx")


@pytest.mark.parametrize(("model", "code"), [("good.onnx", 0), ("noted.onnx", 0), ("new.onnx", 1)])
def test_only_warnings_fail_and_nothing_is_written(model, code, tmp_path, capsys):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["inspect", model]) == code
    assert ("note redundant-bias" in capsys.readouterr().out) == (model == "noted.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_json(capsys):
    assert main(["inspect", "new.onnx", "--output-format", "json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert list(result) == [
        "schema_version",
        "command",
        "model",
        "framework",
        "layers",
        "findings",
        "notes",
    ]
    assert (
        " ".join(result["layers"][0])
        == "name kind spelling axes groups statistics trainable stored action reason detail"
    )
    assert [(finding["code"], bool(finding["remedy"])) for finding in result["findings"]] == [
        ("never-updated", True)
    ]


def test_names_stay_text(capsys):
    main(["inspect", "new.onnx"])
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "[red]\\x1b[2Jnew" in shown


@pytest.fixture
def hook():
    hooks = (ROOT / ".pre-commit-hooks.yaml").read_text()
    return shlex.split(re.search(r"id: check-model\n(?:  .*\n)*?  entry: bnfold (.*)", hooks)[1])


@pytest.mark.parametrize("name", ["-x.onnx", "--keep=all.ONNX", "-q.onnx"])
def test_the_hook_reads_a_file_that_is_named_like_an_option(hook, name, capsys):
    shutil.copy("new.onnx", name)
    assert main([*hook, "--keep", "other", name, "good.onnx"]) == 1
    shown = capsys.readouterr().out
    assert name in shown and "never-updated" in shown


def test_the_hook_reports_each_bad_file_and_is_silent_on_good_ones(hook, capsys):
    assert main([*hook, "good.onnx", "noted.onnx"]) == 0
    assert capsys.readouterr() == ("", "")
    assert main([*hook, "new.onnx", "good.onnx"]) == 1
    assert "new.onnx" in capsys.readouterr().out
    Path("cut.onnx").write_bytes(Path("good.onnx").read_bytes()[:999])
    assert main([*hook, "cut.onnx", "new.onnx"]) == 2
    shown = capsys.readouterr()
    assert "cut.onnx" in shown.err and "never-updated" in shown.out


@pytest.mark.parametrize("model", ["good.onnx", "digits:trained"])
def test_data_from_a_file(model, monkeypatch, capsys):
    from sklearn.datasets import load_digits

    monkeypatch.syspath_prepend(ROOT / "samples")
    images = load_digits().images[:200, None]
    np.save("scaled.npy", images / 16)
    np.savez("raw.npz", image=images)
    assert main(["inspect", model, "--inputs", "scaled.npy"]) == 0
    assert main(["inspect", model, "--inputs", "raw.npz"]) == 1
    assert "statistics-drift" in capsys.readouterr().out


def test_made_up_inputs_are_not_taken_for_data(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "samples")
    assert main(["inspect", "digits:trained", "--input-shape", "64,1,8,8", "-v"]) == 0
    assert "backward into stem" in capsys.readouterr().out


def test_data_of_the_wrong_shape(capsys):
    np.save("wrong.npy", np.zeros((4, 3, 8, 8), np.float32))
    assert main(["inspect", "good.onnx", "--inputs", "wrong.npy"]) == 2
    assert "takes the shape" in capsys.readouterr().err


def test_every_code_is_documented():
    page = (ROOT / "docs/inspect.md").read_text()
    assert [code for code in diagnosis.REMEDIES if f"| `{code}` |" not in page] == []
