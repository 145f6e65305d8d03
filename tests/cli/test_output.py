"""What the commands print: the result first, and then the details."""

import re

import onnx
import pytest

from bnfold.verification import timing
from tests.cli.support import SAMPLE
from tests.onnx.builder import Builder


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr(timing, "BUDGET_SECONDS", 0.02)


def result_of(done):
    """The lines above the first empty one, by their labels."""
    lines = done.out.partition("\n\n")[0].splitlines()
    return dict(re.split(r": +", line, maxsplit=1) for line in lines if not line.startswith(" "))


def test_a_fold_leads_with_its_result(cli):
    result = result_of(cli(SAMPLE, "-o", "out.onnx"))
    assert list(result)[:4] == ["Changed", "Verified", "Speed", "Wrote"]
    assert result["Changed"] == "folded 5 of 6 BatchNorms; made 1 merge of linear layers"
    assert result["Wrote"] == "out.onnx"


def test_a_fold_that_was_not_checked_or_saved_says_so(cli):
    result = result_of(cli(SAMPLE, "--no-verify", "--leftover", "conv"))
    assert "rewrote 1 BatchNorm" in result["Changed"]
    assert "Unchecked" in result and "Verified" not in result
    assert result["Wrote"] == "nothing" and "-o OUT" in result["Next"]


def test_a_rewrite_without_a_fold_is_a_change(cli):
    b = Builder(opset=13)
    gate = b.HardSigmoid(b.x, alpha=1 / 6, beta=0.5)
    onnx.save(b.model(b.Mul(b.x, gate)), "m.onnx")
    assert "notes below" in result_of(cli("m.onnx"))["Next"]
    result = result_of(cli("m.onnx", "--opset", "14", "--no-bench"))
    assert result["Changed"] == "converted to opset 14; rewrote 1 hard-swish"


def test_an_unchanged_model_gets_a_verdict_and_a_next_step(cli):
    b = Builder()
    onnx.save(b.model(b.Tanh(b.x)), "m.onnx")
    result = result_of(cli("m.onnx"))
    assert "no BatchNorm" in result["Unchanged"] and "Use it as it is" in result["Next"]
    assert cli("m.onnx", "--output-format", "json").json["changed"] is False


def test_kept_batch_norms_are_grouped_and_each_name_stands_once(cli):
    b = Builder()
    x = b.Tanh(b.x)
    for number in range(5):
        x = b.Tanh(b.bn(x, name=f"norm_{number}"))
    onnx.save(b.model(x), "m.onnx")
    done = cli("m.onnx", "--strict", "--keep", "norm_4")
    assert "Kept 4 BatchNorms (nonlinear): norm_0, norm_1, norm_2 and 1 more" in done.out
    assert done.out.count("norm_0") == done.out.count("norm_4") == 1
    assert result_of(done)["Refused"] == "5 BatchNorms stay, and --strict allows none"
    assert "norm_3" in cli("m.onnx", "-v").out


def test_weights_that_leave_the_inputs_are_explained(cli):
    b = Builder()
    model = b.model(b.bn(b.Conv(b.x, b.normal(4, 4, 1, 1))))
    model.graph.input.extend(b.info(each.name, each.dims) for each in model.graph.initializer)
    onnx.save(model, "m.onnx")
    done = cli("m.onnx", "--no-verify")
    assert "made 5 weight inputs constant" in result_of(done)["Changed"]
    assert "--keep-initializer-inputs" in done.out


def test_multiplications_are_counted_before_and_after(cli):
    # Merging takes the 1x1 branch: 16 x 16 channels at each of 8 x 8 positions.
    counts = re.search(r"Multiplications +([\d,]+) +([\d,]+)", cli(SAMPLE, "--no-verify").out)
    before, after = (int(count.replace(",", "")) for count in counts.groups())
    assert before - after == 16 * 16 * 8 * 8


def test_an_inconclusive_timing_says_why(cli, monkeypatch):
    monkeypatch.setattr(timing, "LIMIT_SECONDS", 0)
    done = cli("bench", SAMPLE, SAMPLE)
    assert result_of(done)["Speed"].startswith("inconclusive in ONNX Runtime")
    assert done.out.count("Inconclusive: only 1 of 7 rounds") == 1


def test_an_inspection_leads_with_its_result(cli):
    result = result_of(cli("inspect", SAMPLE))
    assert result["Inspected"].endswith("with 6 BatchNorms")
    assert (result["Found"], result["Fold"]) == ("no warning", "would fold 5 and keep 1")


def test_a_long_list_of_layers_is_cut_short_unless_verbose(cli):
    b = Builder()
    x = b.x
    for number in range(12):
        x = b.Relu(b.bn(b.Conv(x, b.normal(4, 4, 1, 1)), name=f"norm_{number}"))
    onnx.save(b.model(x), "m.onnx")
    assert "and 2 more; -v lists each" in cli("inspect", "m.onnx").out
    assert "norm_11" in cli("inspect", "m.onnx", "-v").out


@pytest.mark.parametrize("arguments", [[SAMPLE], ["verify", SAMPLE, SAMPLE], ["fold", "--help"]])
def test_the_text_fits_a_terminal_of_80_columns(cli, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    shown = re.sub(r"\x1b\[[\d;]*m", "", cli(*arguments).out)
    assert max(map(len, shown.splitlines())) <= 80
