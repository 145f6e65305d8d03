"""What the command line opens as a PyTorch MODEL, and the checkpoints that --weights reads."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import bnfold
from tests.torch.fold_support import Classifier, assert_same, conv, data, trained

FACTORY = "tests.torch.fold_support:Classifier"
MODEL = trained(Classifier())
STATE = MODEL.state_dict()
X = data(2, 3, 8, 8)
SHAPE = "--input-shape", "2,3,8,8"


def fold_to(output, cli, *arguments):
    """Run the command, and return the report's notes."""
    quickly = "--no-verify", "--no-bench", "--output-format", "json"
    outcome = cli(*arguments, "-o", output, *quickly)
    assert outcome.code == 0, outcome.err
    return " ".join(outcome.json["notes"])


def factory(build):
    return f"{build.__module__}:{build.__name__}"


def with_weights(cli, weights, build=Classifier, shape="2,3,8,8"):
    """The model that the command folds, given this factory and these weights, and the notes."""
    options = "--weights", weights, "--input-shape", shape
    notes = fold_to("out.safetensors", cli, factory(build), *options)
    return bnfold.load("out.safetensors", build()), notes


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


class Touches:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


LAYOUTS = {
    "bare": STATE,
    "state_dict": {
        "epoch": 3,
        "state_dict": STATE,
        "optimizer": {"state": {0: {"step": torch.ones(())}}},
    },
    "model beside its average": {
        "model_ema": trained(Classifier(), 1).state_dict(),
        "model": STATE,
    },
    "another key": {"net_g": STATE},
    "data parallel": {"model_state_dict": prefixed("module.")},
    "compiled": prefixed("_orig_mod.module."),
    "compiled part": {
        name.replace("block.", "block._orig_mod."): tensor for name, tensor in STATE.items()
    },
    "lightning": {
        "state_dict": prefixed("net.") | {"loss.weight": torch.ones(3)},
        "hyper_parameters": {"lr": 0.1},
    },
    "no batch counts": {name: tensor for name, tensor in STATE.items() if "tracked" not in name},
    "with settings": {
        "model": STATE,
        "args": argparse.Namespace(out=Path("x")),
        "best": np.float64(1),
        "m": np.eye(2),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_as_people_save_them(layout, cli):
    torch.save(LAYOUTS[layout], "w.ckpt")
    assert_same(MODEL, with_weights(cli, "w.ckpt")[0], X)


def test_weights_from_a_gpu_an_old_pytorch_and_safetensors(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _storage: "cuda:7")
        torch.save(STATE, "gpu.pt")
    assert b"cuda:7" in Path("gpu.pt").read_bytes()
    torch.save(STATE, "old.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(prefixed("module."), "w.safetensors")
    for name in "gpu.pt", "old.pth", "w.safetensors":
        assert_same(MODEL, with_weights(cli, name)[0], X)


class Versioned(nn.Linear):
    """Version 1 stored the weight negated. Like MNASNet, it insists on knowing."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if "version" not in metadata:
            raise ValueError("no version")
        if metadata["version"] == 1:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def versioned():
    return nn.Sequential(Versioned(2, 2))


def versioned_layer():
    return Versioned(2, 2)


def wrapped(model, *names):
    for name in reversed(names):
        model = nn.ModuleDict({name: model})
    return model


@pytest.mark.parametrize("build", [versioned, versioned_layer])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "stored",
    [
        nn.Module.state_dict,
        lambda model: {"epoch": 1, "model": model.state_dict()},
        lambda model: wrapped(model, "module").state_dict(),
        lambda model: {"state_dict": wrapped(model, "net", "_orig_mod").state_dict()},
    ],
)
def test_modules_learn_which_version_saved_their_weights(stored, version, build, cli):
    model = build()
    *_, layer = model.modules()
    layer._version = version
    torch.save(stored(model), "w.pt")
    loaded, notes = with_weights(cli, "w.pt", build, "1,2")
    expected = layer.weight if version == 2 else -layer.weight
    assert torch.equal(next(loaded.parameters()), expected)
    assert "versions" not in notes


def test_weights_without_versions_are_taken_as_current_where_a_module_insists(cli):
    model = versioned()
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    loaded, notes = with_weights(cli, "w.safetensors", versioned, "1,2")
    assert torch.equal(loaded[0].weight, model[0].weight) and "versions" in notes


def tied():
    model = nn.Sequential(conv(), conv())
    model[1].weight = model[0].weight
    return model


def test_tied_weights_that_safetensors_stored_once(cli):
    model = trained(tied())
    safetensors.torch.save_model(model, "w.safetensors")
    loaded, _ = with_weights(cli, "w.safetensors", tied, "1,4,3,3")
    assert torch.equal(loaded[1].weight, model[1].weight)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            {name: tensor for name, tensor in STATE.items() if name != "head.bias"},
            "lacks the model's 'head.bias'",
        ),
        (STATE | {"neck.weight": torch.ones(1)}, "no place for 'neck.weight'"),
        (Classifier(width=9).state_dict(), "size mismatch for head.weight"),
        (
            prefixed("teacher.") | prefixed("student."),
            "several sets of weights that fit: 'teacher', 'student'",
        ),
        ({"epoch": 1}, "none of the model's weights"),
        (torch.ones(2), "none of the model's weights"),
    ],
)
def test_weights_that_do_not_fit(content, words, cli):
    torch.save(content, "w.pt")
    cli(FACTORY, "--weights", "w.pt", *SHAPE).assert_refused(words)


@pytest.mark.parametrize("model", [["whole.pt"], [FACTORY, "--weights", "whole.pt"]])
def test_nothing_is_unpickled_without_the_flag(model, cli):
    torch.save({"model": MODEL, "extra": Touches(Path("ran"))}, "whole.pt")
    cli(*model, *SHAPE).assert_refused("--trust-pickle")
    assert not Path("ran").exists()
    fold_to("out.safetensors", cli, *model, *SHAPE, "--trust-pickle")
    assert Path("ran").exists()
    assert_same(MODEL, bnfold.load("out.safetensors", Classifier()), X)


def test_a_pickled_model_keeps_its_mode(cli):
    torch.save(Classifier(), "whole.pt")
    outcome = cli("whole.pt", "--trust-pickle", *SHAPE)
    assert outcome.code == 1 and "training mode" in outcome.out


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_files_that_are_no_model(cli):
    torch.save({"state_dict": STATE}, "w.pth")
    safetensors.torch.save_file(STATE, "w.safetensors")
    torch.jit.save(torch.jit.script(conv()), "script.pt")
    bnfold.fold(MODEL, (X,), verify=False).save("folded.safetensors")
    Path("cut.pt").write_bytes(Path("w.pth").read_bytes()[:900])
    Path("empty.pt2").touch()
    for name, words in {
        "w.pth": "package.module:factory --weights w.pth",
        "w.safetensors": "holds weights but no model",
        "folded.safetensors": "bnfold.load",
        "script.pt": "TorchScript",
        "cut.pt": "damaged",
        "empty.pt2": "damaged",
        "none.pt": "No such file",
        "none.pt2": "No such file",
    }.items():
        cli(name).assert_refused(words)
    cli("w.pth", "--weights", "w.pth").assert_refused("--weights is for a module:factory")


@pytest.fixture
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("my_project").mkdir()
    Path("my_project/nets.py").write_text(
        "from tests.torch.fold_support import Classifier\n"
        "def build():\n    print('building')\n    return Classifier()\n"
        "def sized(width):\n    return Classifier(width)\n"
        "def nothing():\n    pass\n"
    )
    Path("my_project/script.py").write_text("raise SystemExit(3)")
    torch.save(STATE, "w.pt")
    yield cli
    for name in [name for name in sys.modules if name.startswith("my_project")]:
        del sys.modules[name]


def test_a_factory_in_the_current_folder(project):
    inputs = "--weights", "w.pt", "--input-shape", "1,3,8,8"
    outputs = "--output-format", "json", "-o", "folded.safetensors"
    outcome = project("my_project.nets:build", *inputs, *outputs, "--no-bench")
    assert outcome.code == 0 and outcome.json["verification"]["verdict"] == "passed"
    assert any("put in eval mode" in note for note in outcome.json["notes"])
    assert_same(MODEL, bnfold.load("folded.safetensors", Classifier()), X)


def test_verify_and_bench_open_a_folded_checkpoint(project):
    shape = "--input-shape", "2,3,8,8"
    folded = "folded.safetensors"
    given = "--weights", "w.pt", *shape
    assert project(FACTORY, *given, "--no-verify", "-o", folded).code == 0
    assert project("verify", FACTORY, folded, *given).code == 0
    assert project("verify", folded, FACTORY, *given).code == 0
    assert project("verify", FACTORY, folded, *shape).code == 1
    timed = project("bench", FACTORY, folded, *given, "--output-format", "json")
    assert len(timed.json["timings"]) == 1
    torch.save(MODEL, "whole.pt")
    assert project("verify", "whole.pt", folded, *shape, "--trust-pickle").code == 0
    project("verify", FACTORY, folded).assert_refused("needs an example")
    project("verify", "torch.nn:ReLU", folded, *shape).assert_refused("another architecture")
    for other in folded, "model.onnx":
        project("verify", other, folded, *shape).assert_refused("needs the code of the model")
    project("verify", "whole.pt", folded, *given).assert_refused("both models are files")


def test_factories_that_fail(project):
    project("my_project.gone:build").assert_refused("No module named")
    project("my_project.nets:gone").assert_refused("has no attribute")
    project("my_project.script:build").assert_refused("SystemExit")
    project("my_project.nets:sized").assert_refused("needs no arguments")
    project("my_project.nets:nothing").assert_refused("returned a NoneType")
    project("my_project.nets:Classifier").assert_refused("needs an example")
    project("my_project.nets:Classifier", "--input-shape", "99999,99999").assert_refused(
        "Give a smaller one"
    )


class Listening(nn.Module):
    calls = []  # noqa: RUF012 (the copies that bnfold runs all write to it)

    def forward(self, x, scale=None, mask=None):
        self.calls.append((x.clone(), scale, mask))
        return x


def test_inputs_by_position_and_by_name(cli):
    def first_call(*options):
        Listening.calls.clear()
        assert cli(factory(Listening), *options, "--no-bench").code == 0
        return Listening.calls[0]

    x, scale, mask = first_call("--input-shape", "1,2", "--input-shape", "mask:3")
    assert (x.shape, scale, mask.shape) == ((1, 2), None, (3,))
    x, scale, mask = first_call("--input-shape", "image:1,2")
    assert (x.shape, scale, mask) == ((1, 2), None, None)
    np.savez("in.npz", X.double().numpy(), mask=np.arange(3))
    x, _, mask = first_call("--inputs", "in.npz")
    assert torch.equal(x, X) and (x.dtype, mask.dtype) == (torch.float32, torch.int64)
