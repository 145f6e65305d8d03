"""A run that ends well costs the user no file, and one that ends badly writes none."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from safetensors.torch import save_file

import bnfold
from tests.cli.support import SAMPLE, contents, in_new_process, save_external
from tests.onnx.builder import Builder, assert_same_function, feed_for, kinds, pair

FACTORY = "tests.cli.test_no_file_is_lost:network", "--input-shape", "1,3,8,8", "--no-verify"


def network():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))


def trained(epoch, model=None):
    model = model or pair()
    weight = model.graph.initializer[0]
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight) * (1 + epoch), weight.name)
    )
    return model


def store(model, name, external=True, **options):
    return save_external(
        model, Path(name), save_as_external_data=external, size_threshold=0, **options
    )


def assert_holds(name, model):
    assert_same_function(model, onnx.load(name, format="protobuf"))


@pytest.mark.parametrize("external", [True, False])
def test_a_wildcard_keeps_the_second_model(cli, external):
    first, second = store(trained(0), "a.onnx", external), store(trained(1), "b.onnx", external)
    before = Path("b.onnx").read_bytes()
    Path("b.onnx.bak").write_text("older")
    for _ in range(2):
        done = cli("a.onnx", "b.onnx", "--no-verify")
        assert done.code == 0
    assert sorted(map(str, Path().glob("*.bak"))) == ["b.onnx.1.bak", "b.onnx.bak"]
    assert (Path("b.onnx.1.bak").read_bytes(), Path("b.onnx.bak").read_text()) == (before, "older")
    assert_holds("b.onnx.1.bak", second)
    assert_holds("b.onnx", first)


@pytest.mark.parametrize("external", [True, False])
def test_a_twin_of_a_model_with_nothing_to_fold_is_kept(cli, external):
    b = Builder()
    model = b.model(b.conv(b.x))
    store(onnx.ModelProto.FromString(model.SerializeToString()), "a.onnx", external)
    twin = store(trained(1, model), "b.onnx", external)
    assert (
        "kept as b.onnx.bak"
        in cli("a.onnx", "b.onnx", "--output-format", "json").json["warnings"][0]
    )
    assert_holds("b.onnx.bak", twin)


@pytest.mark.parametrize("external", [True, False])
def test_a_named_output_is_replaced(cli, tmp_path, external):
    for epoch in range(3):
        Path("a.onnx.data").unlink(missing_ok=True)
        model = store(trained(epoch), "a.onnx", external)
        assert "Warning" not in cli("a.onnx", "-o", "out.onnx", "--no-verify").out
        assert_holds("out.onnx", model)
    assert len(contents(tmp_path)) == (4 if external else 2)


@pytest.mark.parametrize("external", [True, False])
def test_a_folded_model_with_other_weights_is_kept(cli, external):
    store(trained(0), "candidate.onnx", external)
    production = store(trained(1), "trained.onnx", external)
    cli("trained.onnx", "-o", "production.onnx", "--no-verify")
    assert cli("candidate.onnx", "production.onnx", "--no-verify").code == 0
    assert_holds("production.onnx.bak", production)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")
def test_two_runs_do_not_mix_their_model_and_data(cli, monkeypatch):
    b = Builder(seed=1)
    other = b.model(b.Tanh(b.bn(b.conv(b.x, gives=24, kernel=(3, 3)), 24)))
    store(pair(), "a.onnx")
    other = store(other, "b.onnx")
    first, second = (bnfold.fold(name, verify=False) for name in ("a.onnx", "b.onnx"))
    rival = threading.Thread(target=second.save, args=["out.onnx"])
    replace = os.replace

    def start_rival_after_the_data(source, target):
        replace(source, target)
        if rival.ident is None:
            rival.start()
            rival.join(0.5)  # unless it has to wait, it is done by then

    monkeypatch.setattr(os, "replace", start_rival_after_the_data)
    first.save("out.onnx")
    rival.join()
    assert_holds("out.onnx", other)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt2"])
def test_a_factory_spares_a_file_that_it_may_have_read(cli, name):
    if name.endswith(".pt2"):
        torch.export.save(torch.export.export(network().eval(), (torch.ones(1, 3, 8, 8),)), name)
    else:
        save_file(network().state_dict(), name)
    before = Path(name).read_bytes()
    assert cli(*FACTORY, "-o", name).code == 0
    assert Path(f"{name}.bak").read_bytes() == before


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("victim", ["weights.html", "x.npy"])
def test_no_output_is_an_input(cli, tmp_path, link, victim):
    np.save("x.npy", *feed_for(store(pair(), "a.onnx", location="weights.html")).values())
    if link:
        link(victim, victim := "link.html")
    before = contents(tmp_path)
    for flag in [], ["-o"], ["--report"]:
        cli("a.onnx", "--inputs", "x.npy", *flag, victim).assert_refused("would overwrite")
    cli("inspect", "a.onnx", "--inputs", "x.npy", "--report", victim).assert_refused(
        "would overwrite"
    )
    result = bnfold.fold("a.onnx", inputs="x.npy", verify=False)
    assert not kinds(result.model)["BatchNormalization"]  # from here on it needs no file
    with pytest.raises(bnfold.InputError, match="would overwrite"):
        result.save(victim)
    assert contents(tmp_path) == before


def test_the_output_is_not_the_weights(cli):
    save_file(network().state_dict(), "w.safetensors")
    cli(*FACTORY, "--weights", "w.safetensors", "-o", "./w.safetensors").assert_refused(
        "would overwrite"
    )


@pytest.mark.parametrize("set_aside", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["v1.onnx", "v1"])
def test_an_output_that_was_set_aside_keeps_its_data(cli, set_aside, name):
    first, second = store(trained(0), "a.onnx"), store(trained(1), "b.onnx")
    cli("a.onnx", "-o", "out.onnx", "--no-verify")
    set_aside("out.onnx", name)
    for source in "a.onnx", "b.onnx":
        assert "weights are in out.onnx.1.data" in cli(source, "-o", "out.onnx", "--no-verify").out
    assert_holds(name, first)
    assert_holds("out.onnx", second)


def test_a_copy_of_the_source_survives_a_fold_in_place(cli):
    model = store(pair(), "a.onnx")
    shutil.copy("a.onnx", "a.orig")
    bnfold.fold("a.onnx", verify=False).save("a.onnx")
    assert_holds("a.orig", model)
    assert_holds("a.onnx", model)


def test_a_deleted_output_comes_back_the_same(cli, tmp_path):
    store(pair(), "a.onnx")
    cli("a.onnx", "out.onnx", "--no-verify")
    before = contents(tmp_path)
    os.remove("out.onnx")
    cli("a.onnx", "out.onnx", "--no-verify")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("location", ["a.onnx.data", "weights"])
def test_private_files_are_private_at_every_step(cli, monkeypatch, location):
    store(pair(), "a.onnx", location=location)
    Path("r.html").touch()
    modes = {"a.onnx": 0o400, location: 0o600, "r.html": 0o700}
    for name, mode in modes.items():
        os.chmod(name, mode)
    replace = os.replace

    def checked(*paths):
        assert not any(path.stat().st_mode & 0o077 for path in Path().iterdir())
        replace(*paths)

    monkeypatch.setattr(os, "replace", checked)
    assert cli("a.onnx", "a.onnx", "--no-verify", "--report", "r.html").code == 0
    assert {name: os.stat(name).st_mode & 0o777 for name in os.listdir()} == modes | {
        "a.onnx.data": 0o600
    }


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("output", [["-o", "b.onnx"], ["b.onnx"], ["a.onnx"]])
def test_a_failure_at_any_step_puts_everything_back(cli, tmp_path, monkeypatch, has_links, output):
    store(trained(0), "a.onnx"), store(trained(1), "b.onnx")
    before, replace, countdown = contents(tmp_path), os.replace, 0

    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    def failing(*paths):
        nonlocal countdown
        countdown -= 1
        (replace if countdown else refuse)(*paths)

    monkeypatch.setattr(os, "replace", failing)
    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    for step in range(1, 5):  # the stand-in or the kept model, the data, the model, the page
        countdown = step
        cli("a.onnx", *output, "--no-verify", "--report", "r.html").assert_refused("cannot write")
        assert contents(tmp_path) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", [["-o", "out.onnx"], ["-o", "out.onnx", "--output-format", "json"], []]
)
def test_a_result_that_cannot_be_printed_writes_nothing(cli, arguments):
    command = ["fold", "--no-verify"] if arguments else ["inspect"]
    full = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"
    in_new_process(*command, SAMPLE, *arguments, "--report", "r.html", before=full).assert_refused(
        "cannot print"
    )
    assert not os.listdir()


def test_a_reader_that_has_left_is_no_failure(cli):
    gone = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    assert in_new_process(SAMPLE, "out.onnx", "--no-verify", before=gone) == (0, "", "")
    assert os.listdir() == ["out.onnx"]


SIGNAL_AT_EACH_MOVE = """
import os, signal
signal.signal({number}, signal.{handler})
replace = os.replace
def replace_then_signal(*paths):
    replace(*paths)
    os.kill(os.getpid(), {number})
os.replace = replace_then_signal
"""


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_repeated_signals_undo_the_command_and_the_library(cli, tmp_path, number):
    store(pair(), "a.onnx")
    before, code = contents(tmp_path), SIGNAL_AT_EACH_MOVE.format(number=number, handler="SIG_DFL")
    assert in_new_process("a.onnx", "a.onnx", "--no-verify", before=code).code == 130
    code += "import bnfold; bnfold.fold('a.onnx', verify=False).save('a.onnx')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -number
    assert contents(tmp_path) == before


def test_nohup_holds(cli):
    code = SIGNAL_AT_EACH_MOVE.format(number=signal.SIGHUP, handler="SIG_IGN")
    assert in_new_process(SAMPLE, "out.onnx", "--no-verify", before=code).code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf8(cli):
    odd = os.fsdecode(b"caf\xe9")
    os.mkdir(odd)
    done = cli(SAMPLE, f"{odd}/{odd}.onnx", "--no-bench", "--report", f"{odd}/{odd}.html")
    assert done.code == 0, done.err
    assert cli("verify", SAMPLE, f"{odd}/{odd}.onnx").code == 0
    # A model names its external data in UTF-8.
    store(pair(), "a.onnx")
    cli("a.onnx", "-o", f"{odd}/b.onnx", "--no-verify").assert_refused("is not UTF-8")
    assert len(os.listdir(odd)) == 2
