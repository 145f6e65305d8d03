"""`result.save` and `bnfold.load`, for modules."""

import copy
import json
import os
import random
import subprocess
import sys
import zlib
from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.nn import functional as F

import bnfold
from bnfold.torch.files import exporting
from tests.torch.fold_support import Classifier, Net, RepBlock, assert_same, bn, conv, data, trained

ROOT = Path(__file__).parents[3]
X = data(2, 3, 8, 8)
IMAGE = data(2, 4, 6, 6)


def fold(model, x, **options):
    return bnfold.fold(model, (x,), bench=False, **options)


@pytest.fixture(scope="module")
def result():
    return fold(trained(Classifier()), X, leftover="conv")


@pytest.fixture
def saved(result, tmp_path):
    result.save(tmp_path / "folded.safetensors")
    return tmp_path / "folded.safetensors"


def test_another_process_loads_it_without_an_example(result, saved):
    code = (
        "import sys, bnfold; from tests.torch.fold_support import Classifier, data\n"
        "print(bnfold.load(sys.argv[1], Classifier())(data(3, 3, 9, 9)).tolist())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, saved], cwd=ROOT, capture_output=True, text=True, check=True
    )
    printed = torch.tensor(json.loads(done.stdout))
    assert torch.allclose(printed, result.model(data(3, 3, 9, 9)), atol=1e-6)


def tied():
    model = nn.Sequential(conv(), bn(), nn.Tanh(), conv(), nn.Tanh(), conv())
    model[5].weight = model[3].weight
    return model


def with_unsaved_buffer():
    model = Net(lambda m, x: m.b(m.c(x)).tanh() * m.mask, c=conv(), b=bn())
    model.register_buffer("mask", torch.rand(6), persistent=False)
    return model


def called_twice():
    pair = nn.Sequential(conv(), bn(), nn.Tanh())
    return nn.Sequential(pair, pair)


KINDS = {
    "merge in the root": (RepBlock, {}),
    "leftover affine": (
        lambda: nn.Sequential(nn.Tanh(), bn(), nn.Tanh()),
        {"leftover": "affine"},
    ),
    "a norm stays": (lambda: nn.Sequential(nn.Tanh(), bn(), bn(), nn.Tanh()), {}),
    "nothing to fold": (conv, {}),
    "tied": (tied, {}),
    "called twice": (called_twice, {}),
    "unsaved buffer": (with_unsaved_buffer, {}),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(conv()), bn()),
        {},
    ),
    "spectral norm that stays": (
        lambda: nn.Sequential(conv(), bn(), nn.Tanh(), nn.utils.spectral_norm(conv())),
        {},
    ),
    "new bias": (lambda: Net(lambda m, x: m.b(F.conv2d(x, m.w)), w=conv().weight, b=bn()), {}),
    "cancelled bias": (
        lambda: nn.Sequential(
            conv(), nn.InstanceNorm2d(4, affine=True), conv(1), nn.Tanh(), conv()
        ),
        {"norm_affine": True},
    ),
    "data parallel": (lambda: nn.DataParallel(nn.Sequential(conv(), bn())), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, tmp_path):
    make, options = KINDS[kind]
    folded = fold(trained(make()), IMAGE, verify=False, **options)
    folded.save(tmp_path / "m.safetensors")
    blank = make()
    before = repr(blank)
    loaded = bnfold.load(tmp_path / "m.safetensors", blank)
    assert repr(loaded) == repr(folded.model)
    assert not any(module.training for module in loaded.modules())
    assert list(dict(loaded.named_parameters())) == list(dict(folded.model.named_parameters()))
    assert torch.equal(loaded(IMAGE), folded.model(IMAGE))
    assert repr(blank) == before and blank.training


def test_dtype_and_memory_format_come_from_the_file(tmp_path):
    model = trained(Classifier()).to(torch.bfloat16, memory_format=torch.channels_last)
    folded = fold(model, X.bfloat16(), verify=False)
    folded.save(tmp_path / "m.SAFETENSORS")
    with torch.device("meta"):
        blank = Classifier()
    with torch.inference_mode():
        loaded = bnfold.load(tmp_path / "m.SAFETENSORS", blank)
    loaded = dict(loaded.named_parameters())
    for name, tensor in folded.model.named_parameters():
        assert (loaded[name].dtype, loaded[name].stride()) == (tensor.dtype, tensor.stride())
        assert torch.equal(loaded[name], tensor) and not loaded[name].is_inference()


def test_an_instance_on_the_meta_device_gives_a_whole_model(result, saved):
    with torch.device("meta"):
        blank = Classifier()
    loaded = bnfold.load(saved, blank).to("cpu")
    torch.testing.assert_close(loaded.state_dict(), result.model.state_dict(), rtol=0, atol=0)


def test_a_layer_kept_in_training_mode_stays_so(tmp_path):
    model = trained(nn.Sequential(conv(), bn(), nn.Dropout()))
    model[2].train()
    fold(model, IMAGE, keep="2").save(tmp_path / "m.safetensors")
    loaded = bnfold.load(tmp_path / "m.safetensors", nn.Sequential(conv(), bn(), nn.Dropout()))
    assert [module.training for module in loaded] == [False, False, True]


def test_a_class_whose_train_returns_nothing(tmp_path):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)

    model = Frozen(conv(), bn())
    trained(model)
    fold(model, IMAGE).save(tmp_path / "m.safetensors")
    assert_same(model, bnfold.load(tmp_path / "m.safetensors", Frozen(conv(), bn())), IMAGE)
    assert len(bnfold.inspect(model, (IMAGE,)).layers) == 1
    measured = bnfold.recalibrate(model, [IMAGE])
    torch.testing.assert_close(measured[1].running_mean, model[0](IMAGE).mean((0, 2, 3)))
    model.train()
    assert "differs-from-eval" in [each.code for each in bnfold.check_mode(model, (IMAGE,))]


def changed(change):
    model = Classifier()
    change(model)
    return model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Classifier(width=5), "'head.weight' has the shape"),
        (Classifier(stride=2), "'stem.0' has stride"),
        (Classifier(activation=nn.ReLU), "is a ReLU, not a Tanh"),
        (RepBlock(), "is a RepBlock, not a Classifier"),
        (changed(lambda m: m.stuck.pop(2)), "it has no module 'stuck.2'"),
        (changed(lambda m: m.stuck.append(nn.Tanh())), "an extra module 'stuck.3'"),
        (changed(lambda m: setattr(m.head, "bias", None)), "it has no tensor 'head.bias'"),
        (changed(lambda m: m.register_buffer("gain", torch.ones(1))), "an extra tensor 'gain'"),
    ],
)
def test_another_architecture(saved, model, words):
    before = repr(model), copy.deepcopy(model.state_dict())
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.load(saved, model)
    assert repr(model) == before[0]
    assert all(map(torch.equal, model.state_dict().values(), before[1].values()))


def test_other_wrong_arguments(result, saved, tmp_path):
    with pytest.raises(bnfold.InputError, match="as it was before folding"):
        bnfold.load(saved, result.model)
    with pytest.raises(bnfold.InputError, match="unfolded instance"):
        bnfold.load(saved, Classifier)
    with pytest.raises(bnfold.InputError, match="No such file"):
        bnfold.load(tmp_path / "none.safetensors", Classifier())


def read(path):
    with safe_open(path, "pt") as file:
        return safetensors.torch.load(path.read_bytes()), file.metadata()


def tamper(path, change):
    """Call `change(tensors, description)`, and write the file again with a right checksum."""
    tensors, metadata = read(path)
    description = json.loads(metadata["bnfold"])
    change(tensors, description)
    text = json.dumps(description)
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        header = f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        checksum = zlib.crc32(header + tensor.numpy().tobytes(), checksum)
    metadata |= {"bnfold": text, "bnfold_crc32": f"{checksum:08x}"}
    safetensors.torch.save_file(tensors, path, metadata)


def test_the_format_is_safetensors_with_a_description_and_a_checksum(result, saved):
    tamper(saved, lambda tensors, _description: tensors["head.bias"].add_(1))
    torch.testing.assert_close(bnfold.load(saved, Classifier())(X), result.model(X) + 1)


def test_foreign_and_newer_files(saved, tmp_path):
    tensors, metadata = read(saved)
    other = tmp_path / "other"
    for write, words in (
        (lambda: safetensors.torch.save_file(tensors, other), "plain weights"),
        (
            lambda: safetensors.torch.save_file(tensors, other, metadata | {"bnfold_version": "3"}),
            "Upgrade bnfold",
        ),
        (lambda: torch.save(tensors, other), "not a .safetensors file"),
        (lambda: other.write_bytes(b""), "not a .safetensors file"),
    ):
        write()
        with pytest.raises(bnfold.InputError, match=words):
            bnfold.load(other, Classifier())


def test_a_corrupt_file_is_refused_or_right(result, saved):
    whole = saved.read_bytes()
    rng = random.Random(0)
    blank = Classifier()
    refused = 0
    for trial in range(150):
        content, place = bytearray(whole), rng.randrange(len(whole))
        content[place] ^= 1 << rng.randrange(8)
        saved.write_bytes(content if trial % 10 else whole[:place])
        try:
            assert torch.equal(bnfold.load(saved, blank)(X), result.model(X))
        except bnfold.InputError:
            refused += 1
    assert refused > 140


@pytest.mark.parametrize(
    "step",
    [
        {"call": "merged.zero_grad", "args": []},
        {"call": "merged.forward.__globals__", "args": []},
        {"call": ["merged"], "args": []},
        {"op": "from_file", "args": ["x"]},
        {"op": "clone", "args": [{"value": 0}], "kwargs": {"memory_format": {"format": "hub"}}},
        {"op": "relu", "args": [[{"tensor": "__class__"}]]},
        {"op": "relu", "args": [], "kwargs": {"self": {"tensor": "merged.weight.data"}}},
    ],
)
def test_a_stored_forward_reaches_only_children_tensors_and_listed_operators(saved, step):
    tamper(
        saved, lambda _, described: described["recipe"]["forwards"]["block"]["steps"].append(step)
    )
    with pytest.raises(bnfold.InputError, match="damaged"):
        bnfold.load(saved, Classifier())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors, description: tensors.pop("head.weight"),
        lambda tensors, description: tensors.update({"head.forward": torch.ones(1)}),
        lambda tensors, description: description["recipe"]["dropped"].append("head.in_features"),
        lambda tensors, description: description["tied"].update({"head.bias": "head.forward"}),
        lambda tensors, description: description.pop("source"),
    ],
)
def test_a_description_that_does_not_fit(saved, spoil):
    tamper(saved, spoil)
    with pytest.raises(bnfold.InputError, match="damaged"):
        bnfold.load(saved, Classifier())


def test_a_failed_write_leaves_the_earlier_file(result, saved, monkeypatch):
    def fill_disk(_tensors, path, _metadata):
        Path(path).write_bytes(b"half")
        raise SafetensorError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fill_disk)
    with pytest.raises(bnfold.InputError, match="No space left"):
        result.save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_the_file_has_ordinary_permissions(saved):
    saved.with_name("plain").touch()
    assert saved.stat().st_mode == saved.with_name("plain").stat().st_mode


def test_what_cannot_be_written(result, tmp_path):
    class Counting(nn.Identity):
        def get_extra_state(self):
            return {"calls": 0}

    with pytest.raises(bnfold.InputError, match=r"\.safetensors, \.pt2 or \.onnx"):
        result.save(tmp_path / "m.pt")
    with pytest.raises(bnfold.InputError, match="does not exist"):
        result.save(tmp_path / "none" / "m.onnx")
    with pytest.raises(bnfold.InputError, match="_extra_state"):
        fold(nn.Sequential(conv(), bn(), Counting()).eval(), IMAGE).save(tmp_path / "m.safetensors")
    branching = trained(Net(lambda m, x: m.b(m.c(x)) if x.abs().sum() > 0 else x, c=conv(), b=bn()))
    with pytest.raises(bnfold.InputError, match=r"torch\.export fails"):
        fold(branching, IMAGE).save(tmp_path / "m.pt2")
    assert not os.listdir(tmp_path)


def test_pt2(result, tmp_path):
    result.save(tmp_path / "m.pt2")
    program = torch.export.load(tmp_path / "m.pt2")
    assert "batch_norm" not in str(program.graph)
    assert_same(trained(Classifier()), program.module(), data(2, 3, 8, 8, seed=1))


def test_onnx_with_and_without_external_data(result, tmp_path, monkeypatch):
    def run(x):
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    result.save(tmp_path / "m.onnx")
    assert os.listdir(tmp_path) == ["m.onnx"]
    assert_same(trained(Classifier()), run, X)
    monkeypatch.setattr(exporting, "MAX_INLINE_BYTES", 0)
    (tmp_path / "m.onnx.data").write_text("an earlier model's")
    result.save(tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.1.data", "m.onnx.data"]
    assert (tmp_path / "m.onnx.1.data").stat().st_size
    assert (tmp_path / "m.onnx.data").read_text() == "an earlier model's"
    assert_same(trained(Classifier()), run, X)


class Remarked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(conv(), bn())

    def forward(self, x):
        confidential = self.layers(x).relu()  # a confidential remark
        return confidential + 1


@pytest.mark.parametrize(("is_exported", "strict"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_file_holds_no_example_and_no_source(suffix, is_exported, strict, tmp_path):
    model, x = trained(Remarked()), data(2, 4, 6, 6, seed=5)
    source = torch.export.export(model, (x,), strict=strict) if is_exported else model
    bnfold.fold(source, (x,), bench=False).save(tmp_path / f"m{suffix}")
    content = (tmp_path / f"m{suffix}").read_bytes()
    for secret in x.numpy().tobytes()[:32], b"confidential", __file__.encode():
        assert secret not in content
    if is_exported:  # the user's own program is as it was
        assert torch.equal(source.example_inputs[0][0], x)
        assert any(
            "confidential" in node.meta.get("stack_trace", "") for node in source.graph.nodes
        )


def other_when_exported(m, x):
    return m.layers(x) * (2 if torch.compiler.is_exporting() else 1)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_that_computes_something_else_is_not_written(suffix, tmp_path):
    model = trained(Net(other_when_exported, layers=nn.Sequential(conv(), bn())))
    result = bnfold.fold(model, (data(2, 4, 6, 6),), bench=False)
    with pytest.raises(bnfold.InputError, match="exporter changes the model"):
        result.save(tmp_path / f"m{suffix}")
    assert not list(tmp_path.iterdir())


def test_an_onnx_file_with_mixed_arguments_and_results(tmp_path):
    class Mixed(Remarked):
        def forward(self, x, scale, *, shift, unused=None):
            y = self.layers(x) * scale + shift
            return {"y": y, "nothing": None, "labels": y.argmax(1), "noise": torch.rand_like(y)}

    x = data(2, 4, 6, 6).double()
    model = trained(Mixed()).double()
    bnfold.fold(model, (x, 2), {"unused": None, "shift": x}, bench=False).save(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [each.name for each in graph.input] == ["x", "shift"]
    assert len(graph.output) == 3
