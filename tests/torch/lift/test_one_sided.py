"""Recurrent layers and embeddings, in modules and in exported programs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from bnfold.torch.lift import one_sided
from tests.torch.fold_support import Headed, Net, assert_same, count, parameter, randomised, reasons

SHAPE = (3, 4, 5)
pytestmark = pytest.mark.filterwarnings(
    "ignore:The tensor attributes", "ignore:LSTM with projections"
)


def net(body, **parts):
    return Net(body, b=nn.BatchNorm1d(4), **parts)


def sequence(kind, **options):
    return net(lambda m, x: m.r(m.b(x).mT), r=kind(4, 6, **options))


def cell(kind, **options):
    return net(lambda m, x: m.r(m.b(x).mean(2)), r=kind(4, 6, **options))


def looked_up(m, x):
    return m.b(m.e(x.argmax(1)).mT)


def with_head():
    model = net(
        lambda m, x: m.f(m.c(looked_up(m, x).tanh()).mT), e=nn.Embedding(4, 4), f=nn.Linear(4, 4)
    )
    model.c, model.f.weight = nn.BatchNorm1d(4), model.e.weight
    return model


def with_idle_head():
    model = net(looked_up, e=nn.Embedding(4, 4), f=nn.Linear(4, 4))
    model.f.weight = model.e.weight
    return model


# Named after the operator that they run.
FOLDED = {
    "lstm": partial(sequence, nn.LSTM),
    "lstm deep": partial(
        sequence, nn.LSTM, num_layers=3, bidirectional=True, batch_first=True, dropout=0.5
    ),
    "lstm projected": partial(sequence, nn.LSTM, num_layers=2, bidirectional=True, proj_size=2),
    "lstm last state": lambda: net(lambda m, x: m.r(m.b(x).mT)[1][0], r=nn.LSTM(4, 6)),
    "gru": partial(sequence, nn.GRU, bidirectional=True),
    "gru twice": lambda: net(lambda m, x: (m.r(y := m.b(x).mT), m.r(y.flip(0))), r=nn.GRU(4, 6)),
    "rnn_tanh": partial(sequence, nn.RNN, num_layers=2),
    "rnn_relu": partial(sequence, nn.RNN, nonlinearity="relu"),
    "lstm_cell": partial(cell, nn.LSTMCell),
    "gru_cell": partial(cell, nn.GRUCell),
    "rnn_tanh_cell": partial(cell, nn.RNNCell),
    "rnn_relu_cell": partial(cell, nn.RNNCell, nonlinearity="relu"),
    "embedding": lambda: net(looked_up, e=nn.Embedding(4, 4)),
    "embedding padded": lambda: net(looked_up, e=nn.Embedding(4, 4, padding_idx=0)),
    "embedding functional": lambda: net(
        lambda m, x: m.b(F.embedding(x.argmax(1), m.w).mT), w=parameter(4, 4)
    ),
}
KEPT = {
    "no bias": (partial(sequence, nn.LSTM, bias=False), ["no-gain"]),
    "after the layer": (lambda: net(lambda m, x: m.b(m.r(x)[0].mT), r=nn.GRU(5, 4)), ["nonlinear"]),
    "on the state": (
        lambda: net(lambda m, x: m.r(y := m.b(x.tanh()).mean(2), y), r=nn.GRUCell(4, 4)),
        ["nonlinear"],
    ),
    "another input": (
        lambda: net(lambda m, x: (m.r(m.b(x).mT), m.r(x.mT)), r=nn.GRU(4, 6)),
        ["shared-layer"],
    ),
    "max_norm": (lambda: net(looked_up, e=nn.Embedding(4, 4, max_norm=0.5)), ["dynamic-weights"]),
    "tied": (with_head, ["shared-layer"] * 2),
    "tied to a layer that does not run": (with_idle_head, ["shared-layer"]),
}


def fold(make, form):
    torch.manual_seed(0)
    model, x = Headed(randomised(make())), torch.randn(SHAPE)
    source = model if form == "module" else torch.export.export(model, (x,))
    result = bnfold.fold(source, (x,), bench=False)
    folded = result.model if form == "module" else result.model.module()
    assert_same(model, folded, torch.randn(SHAPE))
    return model, result


def test_every_row_has_a_case():
    assert {name.split()[0] for name in FOLDED} == one_sided.LAYERS


@pytest.mark.parametrize("form", ["module", "program"])
@pytest.mark.parametrize("name", FOLDED)
def test_the_norm_goes(name, form):
    model, result = fold(FOLDED[name], form)
    assert count(f"{name.split()[0]}.", model, torch.randn(SHAPE))
    assert (reasons(result), result.report.verification.verdict) == ([], "passed")
    names = result.model.state_dict() if form == "module" else result.model.state_dict
    assert "inner.b.running_var" not in names


@pytest.mark.parametrize("form", ["module", "program"])
@pytest.mark.parametrize("name", KEPT)
def test_the_norm_stays_with_its_reason(name, form):
    make, expected = KEPT[name]
    assert reasons(fold(make, form)[1]) == expected


@pytest.mark.parametrize("name", ["lstm projected", "gru_cell", "embedding padded"])
def test_a_checkpoint_loads_and_runs_at_other_sizes(name, tmp_path):
    model, result = fold(FOLDED[name], "module")
    result.save(tmp_path / "m.safetensors")
    loaded = bnfold.load(tmp_path / "m.safetensors", Headed(FOLDED[name]()))
    assert_same(model, loaded, torch.randn(1, 4, 9))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.BatchNorm1d(4), nn.LSTM(4, 6)

    def forward(self, x):
        return self.lstm(self.norm(x).transpose(1, 2))[0]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_sees_the_new_weights():
    """A scripted LSTM reads its list of weights, and does not refresh it as an eager one does."""
    model = randomised(Sequential(Recurrent(), nn.Linear(6, 2)))
    folded = bnfold.fold(model, (torch.randn(SHAPE),), verify=False).model
    assert isinstance(folded[0].norm, nn.Identity)
    assert_same(model, torch.jit.script(folded), torch.randn(SHAPE))


def test_a_scale_alone_needs_no_bias():
    model = Headed(randomised(sequence(nn.LSTM, bias=False, bidirectional=True, proj_size=2)))
    model.inner.b.bias.data.zero_()
    model.inner.b.running_mean.zero_()
    result = bnfold.fold(model, (torch.randn(SHAPE),), bench=False)
    assert reasons(result) == []
    assert_same(model, result.model, torch.randn(SHAPE))
