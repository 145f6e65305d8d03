"""The same small models as ONNX, a module and an exported program, and where they differ."""

import io
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import Headed

SHAPE = (2, 4, 6, 6)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.second, self.padded = (
            nn.Conv2d(4, 4, 1),
            nn.Conv2d(4, 4, 1),
            nn.Conv2d(4, 4, 3, padding=1),
        )
        self.wide, self.narrow = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 4, 1)
        self.lstm, self.table = nn.LSTM(4, 3, bidirectional=True), nn.Embedding(4, 4)
        self.norm, self.frozen, self.pair = nn.BatchNorm2d(4), Frozen(), Pair()
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
        self.register_buffer("d", torch.rand(4, 1, 1) + 0.5)
        self.register_buffer("m", torch.randn(4, 1, 1))

    def forward(self, x):
        return self.body(self, x)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4, 1, 1))
        self.register_buffer("variance", torch.rand(4, 1, 1) + 0.5)

    def forward(self, x):
        return (x - self.mean) / self.variance.sqrt()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = (
            nn.Parameter(torch.tensor([1.7])),
            nn.Parameter(torch.tensor([0.3])),
        )

    def forward(self, x):
        return self.scale * x + self.shift


def layer_norm(m, x):
    centred = x - x.mean(1, keepdim=True)
    return m.second(centred / (centred.pow(2).mean(1, keepdim=True) + 1e-5).sqrt() * m.d + m.m)


def attention(m, x):
    tokens = m.first(x).flatten(2)
    return ((tokens * 0.25).transpose(1, 2) @ m.second(x).flatten(2)).softmax(-1)


def gelu(m, x):
    y = m.first(x)
    return m.second(y * (torch.erf(y / 2**0.5) + 1) * 0.5)


BATCH_NORM, ARITHMETIC = (["batch-norm"], []), (["constant"], [])
NOTHING = ([], [])
# What folds, by category, and the reasons of what stays.
MODELS = {
    "pair": (lambda m, x: m.norm(m.first(x)).relu(), BATCH_NORM),
    "forward": (lambda m, x: m.first(m.norm(x.tanh())), BATCH_NORM),
    "before padding": (lambda m, x: m.padded(m.norm(x.tanh())), ([], ["zero-padding"])),
    "between activations": (lambda m, x: m.norm(x.tanh()).sigmoid(), ([], ["nonlinear"])),
    "after a linear operator with no rule": (
        lambda m, x: m.norm(m.first(x).cumsum(2)).tanh(),
        ([], ["no-rule"]),
    ),
    "pixel shuffle": (lambda m, x: m.norm(F.pixel_shuffle(m.wide(x), 2)), BATCH_NORM),
    "pixel unshuffle": (lambda m, x: m.narrow(F.pixel_unshuffle(m.norm(x), 2)), BATCH_NORM),
    "channels that become pixels": (
        lambda m, x: F.pixel_shuffle(m.norm(x), 2).tanh(),
        ([], ["other-axis"]),
    ),
    "lstm": (lambda m, x: m.lstm(m.norm(x).mean(3).permute(2, 0, 1))[0], BATCH_NORM),
    "embedding": (lambda m, x: m.norm(m.table(x.argmax(1)).permute(0, 3, 1, 2)), BATCH_NORM),
    "frozen": (lambda m, x: m.frozen(m.first(x)).tanh(), BATCH_NORM),
    "frozen between activations": (lambda m, x: m.frozen(x.tanh()).tanh(), ([], ["nonlinear"])),
    "learnt scalars": (lambda m, x: m.pair(m.first(x)).tanh(), ARITHMETIC),
    "inline scalars": (lambda m, x: m.first(x) * 1.7 + 0.3, ARITHMETIC),
    "inline vectors": (lambda m, x: (m.first(x) * m.d + m.m).tanh(), ARITHMETIC),
    "inline scale forward": (lambda m, x: m.padded(x.tanh() * m.d), ARITHMETIC),
    "learnt scalars forward": (lambda m, x: m.first(m.pair(x.tanh())), ARITHMETIC),
    "inline scalars before padding": (lambda m, x: m.padded(x.tanh() * 1.7 + 0.3), ARITHMETIC),
    "input range": (lambda m, x: m.padded(x / 255), ARITHMETIC),
    "input statistics before padding": (lambda m, x: m.padded((x - m.m) / m.d), ARITHMETIC),
    "input statistics": (lambda m, x: m.first((x - m.m) / m.d), ARITHMETIC),
    "a flow's step": (lambda m, x: ((x.tanh() - m.m) * m.d).tanh(), NOTHING),
    "layer norm": (layer_norm, NOTHING),
    "attention": (attention, NOTHING),
    "gelu": (gelu, NOTHING),
    "hard-sigmoid": (lambda m, x: x * (F.relu6(m.first(x) + 3) / 6), NOTHING),
}
DIFFERENCES = {
    # In a module, arithmetic folds only if it is a submodule of its own: a block keeps its code.
    **{(name, "module"): NOTHING for name in MODELS if name.startswith(("inline", "input"))},
    # An exporter may have precomputed a BatchNorm's numbers, so in ONNX such a pair counts as one.
    ("inline vectors", "onnx"): BATCH_NORM,
}


def as_onnx(model, x):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, (x,), file, dynamo=False, do_constant_folding=False, opset_version=13
        )
    return bnfold.fold(onnx.load_from_string(file.getvalue()), bench=False)


ROADS = {
    "onnx": as_onnx,
    "module": lambda model, x: bnfold.fold(Headed(model), (x,), bench=False),
    "program": lambda model, x: bnfold.fold(torch.export.export(model, (x,)), bench=False),
}


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("name", MODELS)
def test_every_road_folds_the_same(name, road):
    torch.manual_seed(0)
    body, expected = MODELS[name]
    report = ROADS[road](Model(body).eval(), torch.randn(SHAPE)).report
    stays = [kept.reason for kept in report.kept if kept.reason != "not-run"]
    assert ([layer.category for layer in report.folded], stays) == DIFFERENCES.get(
        (name, road), expected
    )
    assert not report.folded or report.verification.verdict == "passed"
