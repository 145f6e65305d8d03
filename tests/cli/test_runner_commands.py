"""Nothing from a model or a path reaches a log as a CI runner's command."""

import re
from pathlib import Path

import onnx
import pytest

from tests.cli.support import SAMPLE
from tests.lint.support import BUG

NAME = (
    "::error title=x::a ::stop-commands::b ###[error]c ##vso[task.complete]d "
    "##teamcity[buildStop] onnx::Conv_7"
)
COMMAND = re.compile(r"(?m)^\s*::|##\w*\[")


@pytest.fixture
def model(cli):
    made = onnx.load(SAMPLE)
    for number, node in enumerate(made.graph.node):
        node.name = f"{NAME} {number}"
    last = next(node for node in made.graph.node if made.graph.output[0].name in node.output)
    last.output[0] = made.graph.output[0].name = NAME
    onnx.save(made, "a.onnx")
    return "a.onnx"


@pytest.mark.parametrize("width", [21, 34, 47, 80])
def test_text_at_any_width(cli, model, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("FORCE_COLOR", "1")  # as on a terminal, where lines are wrapped
    for arguments in (
        [model, "--no-bench"],
        ["inspect", model],
        ["verify", model, model],
        [f"\n{NAME}.onnx"],
    ):
        done = cli(*arguments, "-v")
        shown = re.sub(r"\x1b\[[\d;?]*\w", "", f"{done.out}\n{done.err}")
        assert "u0023" in shown and not COMMAND.search(shown)


def test_an_ordinary_name_can_still_be_searched_for(cli, model):
    assert "onnx::Conv_7" in cli("inspect", model).out


def test_json_gives_the_name_back(cli, model):
    done = cli("inspect", model, "--output-format", "json")
    assert not COMMAND.search(done.out) and done.json["layers"][0]["name"].startswith(NAME)


def test_what_other_code_prints(cli, monkeypatch, tmp_path):
    Path("talkative.py").write_text(f"def build():\n    print('a\\r  ' + {NAME!r})\n")
    monkeypatch.syspath_prepend(tmp_path)
    said = cli("talkative:build").err.replace("\r", "\n")
    assert "stop-commands" in said and not COMMAND.search(said)


def test_the_linter_keeps_its_own_annotations(cli):
    Path("##vso[a]##teamcity[b].py").write_text(BUG)
    text = cli("lint", ".", "--output-format", "github").out
    assert text.startswith("::error file=") and not COMMAND.search(text[2:])
    assert (
        cli("lint", ".", "--output-format", "json").json["findings"][0]["path"]
        == "##vso[a]##teamcity[b].py"
    )
