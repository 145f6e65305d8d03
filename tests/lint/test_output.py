"""Exit codes and the four output formats."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bnfold.lint.findings import RULES
from tests.lint.support import BUG, notebook, run, write

MESSAGE = (
    "`net` runs inference in train mode (built at line 2), "
    "which affects the BatchNorm of `resnet18`; call `net.eval()` first"
)
pytestmark = pytest.mark.usefixtures("here")


def test_text_names_the_place_the_cause_and_the_fix(here):
    write(here, "a.py", BUG)
    assert run("a.py") == (1, f"a.py:3:7: BNF001 {MESSAGE}\n", "")


def test_a_clean_file_prints_nothing(here):
    write(here, "a.py", BUG.replace("')", "').eval()"))
    assert run("a.py") == (0, "", "")


def test_a_file_that_does_not_parse_is_reported_and_the_rest_are_checked(here):
    write(here, "a.py", "print 'old'\n")
    write(here, "b.py", BUG)
    status, out, err = run()
    assert status == 1
    assert out.startswith("b.py:3:7: BNF001")
    assert err.startswith("warning: a.py: syntax error at line 1")


@pytest.mark.parametrize(
    "arguments", [["--select", "BNF999"], ["--output-format", "xml"], ["missing.py"]]
)
def test_bad_arguments_exit_with_2(arguments):
    status, _, err = run(*arguments)
    assert status == 2
    assert arguments[-1] in err


def test_json(here):
    write(here, "a.py", BUG)
    report = json.loads(run("--output-format", "json", "a.py", "gone.py")[1])
    assert report["findings"] == [
        {"path": "a.py", "cell": None, "line": 3, "column": 7, "code": "BNF001", "message": MESSAGE}
    ]
    assert [error["path"] for error in report["errors"]] == ["gone.py"]


def test_github(here):
    write(here, "a.py", BUG)
    assert (
        run("--output-format", "github")[1]
        == f"::error file=a.py,line=3,col=7,title=BNF001::{MESSAGE}\n"
    )


def test_github_escapes_the_path(here):
    write(here, "50%,line=9:b.py", BUG)
    assert run("--output-format", "github")[1].startswith(
        "::error file=50%25%2Cline=9%3Ab.py,line=3,"
    )


@pytest.mark.parametrize(("output_format", "commands"), [("text", 0), ("github", 2)])
def test_a_file_name_cannot_add_lines_commands_or_colours(here, output_format, commands):
    write(here, "a\n::warning::b\x1b[31m##[c].py", BUG)
    out = run("--output-format", output_format)[1]
    assert (out.count("\n"), out.count("::"), "\x1b" in out, "##[" in out) == (
        1,
        commands,
        False,
        False,
    )


def test_sarif(here):
    write(here, "my tests/a.py", BUG)
    write(here, "broken.py", "(")
    report = json.loads(run("--output-format", "sarif", ".", "broken.py")[1])
    (only,) = report["runs"]
    place = {
        "artifactLocation": {"uri": "my%20tests/a.py"},
        "region": {"startLine": 3, "startColumn": 7},
    }
    assert report["version"] == "2.1.0"
    assert [rule["id"] for rule in only["tool"]["driver"]["rules"]] == list(RULES)
    assert only["results"] == [
        {
            "ruleId": "BNF001",
            "level": "error",
            "message": {"text": MESSAGE},
            "locations": [{"physicalLocation": place}],
        }
    ]
    assert only["invocations"][0]["executionSuccessful"] is False


def test_annotations_name_the_cell_instead_of_a_line_of_json(here):
    write(here, "a.ipynb", notebook(BUG))
    assert run("--output-format", "github")[1].startswith(
        "::error file=a.ipynb,title=BNF001::cell 2, line 3: "
    )
    (result,) = json.loads(run("--output-format", "sarif")[1])["runs"][0]["results"]
    assert "region" not in result["locations"][0]["physicalLocation"]
    assert result["message"]["text"].startswith("cell 2, line 3: ")


def test_the_hook_runs_without_any_installed_package_on_an_ascii_terminal(here):
    write(here, "модель.py", BUG)
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-S", "-m", "bnfold.lint"], env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert done.stdout.startswith(b"\\u043c")


def test_the_hook_imports_nothing_from_the_repository(here):
    hooks = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
    arguments = re.search(r"entry: python (.*bnfold.lint)", hooks)[1].split()
    for name in (*sys.stdlib_module_names, "bnfold", "sitecustomize"):
        write(here, f"{name}.py", "open('ran', 'w').close()")
    write(here, "a.py", BUG)
    done = subprocess.run(
        [sys.executable, *arguments, "a.py"], env={"PYTHONPATH": "."}, capture_output=True
    )
    assert b"BNF001" in done.stdout and not (here / "ran").exists()


@pytest.mark.parametrize("name", ["第\u30001章.py", "a\u00a0b.py", "می\u200cشود.py"])
def test_a_file_name_stays_whole_in_an_annotation(here, name):
    write(here, name, BUG)
    assert run("--output-format", "github")[1].startswith(f"::error file={name},line=3,")


def test_a_file_name_may_start_with_a_dash(here):
    write(here, "-x.py", BUG)
    assert run("--strict", "-x.py") == (1, f"-x.py:3:7: BNF001 {MESSAGE}\n", "")


def test_code_that_does_not_parse_fails_the_run_only_if_its_file_is_named(here):
    write(here, "old.py", "print 'old'\n")
    assert run()[0] == 0
    assert run("--output-format", "github")[1].startswith("::warning file=old.py::syntax error")
    status, _, err = run(".", "old.py")
    assert status == 2
    assert err.startswith("error: old.py: syntax error at line 1")


@pytest.mark.parametrize("call", ["net.cpu().float()(batch)", "list(map(net, batches))[0]"])
def test_the_advice_names_the_model_and_not_the_code_around_it(here, call):
    write(here, "a.py", BUG.replace("net(batch)", call))
    assert run()[1].endswith("; call `net.eval()` first\n")


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        ("pass", "call `net.eval()` first"),
        ("optimizer.step()", "call `net.eval()` first and `train()` afterwards"),
    ],
)
def test_train_mode_is_advised_only_if_the_script_trains(here, step, advice):
    loop = f"for x in data:\n    net(x).sum().backward()\n    {step}\n"
    write(here, "a.py", BUG.replace("print(net(batch)", loop + "    print(net(val_x)"))
    assert run()[1].endswith(f"; {advice}\n")


def test_the_manual_shows_the_real_output(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    shown = re.search(r"\$ bnfold lint (.*)\n(.*\n)", Path("docs/lint.md").read_text())
    assert run(shown[1]) == (1, shown[2], "")
