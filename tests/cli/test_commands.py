import json
from pathlib import Path

import onnx
import pytest

from tests.cli.support import SAMPLE, in_new_process
from tests.onnx.builder import Builder, pair
from tests.onnx.fold.test_training_mode import norm_model
from tests.onnx.verify.test_verification import spoiled


def test_the_three_spellings_write_the_same_bytes(cli):
    spellings = (SAMPLE, "-o", "0.onnx"), ("fold", SAMPLE, "-o", "1.onnx"), (SAMPLE, "2.onnx")
    assert [cli(*arguments, "--no-bench").code for arguments in spellings] == [0, 0, 0]
    assert len({Path(f"{n}.onnx").read_bytes() for n in range(3)}) == 1


def test_the_sample_shows_each_kind_and_without_an_output_nothing_is_written(cli, tmp_path):
    done = cli(SAMPLE, "-v")
    for words in (
        "backward into",
        "forward into",
        "merge into",
        "Kept 1 BatchNorm (zero-padding)",
        "Verified:",
        "optimiser on",
    ):
        assert words in done.out
    assert (done.code, list(tmp_path.iterdir())) == (0, [])


def test_json(cli):
    fields = cli(SAMPLE, "out.onnx", "--no-bench", "--output-format", "json").json
    assert (fields["schema_version"], fields["output"], fields["timings"]) == (1, "out.onnx", [])
    assert fields["batch_norms"] == {"before": 6, "after": 1}
    assert fields["verification"]["verdict"] == "passed"


def test_an_error_is_json_too(cli):
    done = cli("absent.onnx", "--output-format", "json")
    done.assert_refused("absent.onnx")
    assert "absent.onnx" in done.json["error"]


def test_strict(cli):
    assert cli(SAMPLE, "out.onnx", "--strict", "--no-verify").code == 1
    assert not Path("out.onnx").exists()
    assert cli(SAMPLE, "out.onnx", "--strict", "--leftover", "conv", "--no-bench").code == 0


def test_strict_accepts_a_mul_and_an_add(cli):
    b = Builder()
    onnx.save(b.model(b.Add(b.Mul(b.Tanh(b.x), b.normal(4, 1, 1)), b.normal(4, 1, 1))), "in.onnx")
    assert cli("in.onnx", "out.onnx", "--strict").code == 0


def test_training_mode_is_exit_1_and_nothing_is_written(cli):
    onnx.save(norm_model(15, training=True), "in.onnx")
    done = cli("in.onnx", "out.onnx")
    assert (done.code, Path("out.onnx").exists()) == (1, False)
    assert "norm" in done.out and "model.eval()" in done.out


def test_a_failed_verification_is_exit_1_and_nothing_is_written(cli):
    done = cli(SAMPLE, "out.onnx", "--rtol", "0", "--atol", "0")
    assert (done.code, Path("out.onnx").exists()) == (1, False)
    assert "stem_norm/BatchNormalization' is at fault" in done.out


def test_a_change_that_cannot_run_is_exit_2_and_nothing_is_written(cli):
    b = Builder(opset=6)  # ONNX Runtime has no BatchNormalization that old
    onnx.save(b.model(b.bn(b.conv(b.x), is_test=1)), "in.onnx")
    cli("in.onnx", "out.onnx").assert_refused("--no-verify")
    assert not Path("out.onnx").exists()


def test_verify_and_bench(cli):
    onnx.save(pair(), "a.onnx")
    onnx.save(spoiled(pair(), 1.01), "b.onnx")
    assert [cli("verify", "a.onnx", other).code for other in ("a.onnx", "b.onnx", "c.onnx")] == [
        0,
        1,
        2,
    ]
    assert len(cli("bench", "a.onnx", "b.onnx", "--output-format", "json").json["timings"]) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--input-shape", "1,x"], "not a shape"),
        (["--nonsense"], "--help"),
        (["a.onnx", "-o", "b.onnx"], "Give one"),
        (["-o", "absent/out.onnx"], "does not exist"),
        (["-o", "."], "folder"),
        (["--inputs", SAMPLE], "numpy.savez"),
        (["--weights", "w.pt"], "Leave one of them out"),
    ],
)
def test_bad_arguments(cli, arguments, words):
    cli(SAMPLE, *arguments).assert_refused(words)


def test_names_stay_text_even_in_an_ascii_terminal(tmp_path):
    b = Builder()
    onnx.save(b.model(b.bn(b.x, name="[bold]層\x1b[2J:smile:")), tmp_path / "in.onnx")
    done = in_new_process(tmp_path / "in.onnx", PYTHONIOENCODING="ascii")
    assert done.code == 0
    assert r"[bold]\u5c64\x1b[2J:smile:" in done.out


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "onnx", "rich"}),
        (["fold", "--help"], {"numpy", "onnx", "rich"}),
        ([SAMPLE, "--no-verify"], {"onnxruntime", "torch"}),
        ([SAMPLE, "--no-bench"], {"torch"}),
    ],
)
def test_only_what_is_needed_is_imported(arguments, unwanted):
    tell = (
        "import atexit, json\n"
        "atexit.register(lambda: print(json.dumps(list(sys.modules)), file=sys.stderr))"
    )
    done = in_new_process(*arguments, before=tell)
    assert done.code == 0
    assert not unwanted.intersection(json.loads(done.err))


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("torch", ["model.pt2"], "torch"),
        ("onnxsim", [SAMPLE, "--simplify"], "simplify"),
    ],
)
def test_a_missing_extra_names_its_install_command(module, arguments, extra):
    in_new_process(*arguments, before=f"sys.modules[{module!r}] = None").assert_refused(
        f'pip install ".[{extra}]"'
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([SAMPLE, "-o", "out.pt2", "--no-verify"], "End its name in .onnx"),
        ([SAMPLE, "-o", "new/"], "not the name of a file"),
        ([SAMPLE, "-o", "-"], "not the name of a file"),
        (["verfy", SAMPLE, SAMPLE], "Did you mean: bnfold verify"),
        (["torch.nn:Identity"], "--input-shape"),
        (["verify", "torch.nn:Identity", "torch.nn:Identity"], "--input-shape"),
    ],
)
def test_a_slip_names_its_fix_and_writes_nothing(cli, arguments, words):
    cli(*arguments).assert_refused(words)
    assert not list(Path().iterdir())
