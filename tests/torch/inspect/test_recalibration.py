"""`bnfold.recalibrate`."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnfold

DATA = 3 + 2 * torch.randn(257, 4, generator=torch.Generator().manual_seed(0))
SAMPLES = Path(__file__).parents[3] / "samples"


def network(**options):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Dropout(0.5), nn.BatchNorm1d(4, **options), nn.ReLU(), nn.Linear(4, 3), nn.BatchNorm1d(3)
    )


def assert_describes(norm, values, tolerance=1e-5):
    torch.testing.assert_close(norm.running_mean, values.mean(0), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(norm.running_var, values.var(0), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "batches",
    [
        lambda: DATA.split(64),  # the last batch is one sample
        lambda: DATA.split(1),
        lambda: DATA[DATA[:, 0].argsort()].split(16),
        lambda: DataLoader(TensorDataset(DATA, torch.zeros(len(DATA))), 50),
        lambda: ({"input": batch} for batch in DATA.split(100)),
        lambda: DATA,
        lambda: DATA.double().numpy(),
    ],
)
def test_the_statistics_are_those_of_all_the_data_with_dropout_off(batches):
    assert_describes(bnfold.recalibrate(network(), batches())[1], DATA)


def test_uneven_batches_far_from_zero_lose_no_precision():
    values = (1e4 + DATA.double()).cumsum(0)
    batches = values.tensor_split([1, 8, 60])
    assert_describes(bnfold.recalibrate(nn.BatchNorm1d(4).double(), batches), values, 1e-12)


@pytest.mark.parametrize("size", [1, 64])
def test_later_layers_are_measured_behind_the_repaired_ones(size):
    model = network()
    model[1].running_mean.fill_(float("nan"))
    repaired = bnfold.recalibrate(model, DATA.split(size))
    assert_describes(repaired[4], repaired[:4](DATA).detach(), tolerance=0.05)


def test_the_source_and_the_weights_stay_as_they_were():
    model = network(momentum=0.2).train()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    repaired = bnfold.recalibrate(model, DATA.split(64))
    assert model.training
    assert all(torch.equal(before[key], tensor) for key, tensor in model.state_dict().items())
    assert all(torch.equal(before[key], tensor) for key, tensor in repaired.named_parameters())
    assert torch.equal(random, torch.get_rng_state())
    assert not repaired.training and repaired[1].momentum == 0.2


@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_result_is_warm_and_can_be_trained_on(momentum):
    model = network(momentum=momentum)
    model(DATA)
    assert "not-warm" in [finding.code for finding in bnfold.inspect(model.eval()).warnings]
    with torch.inference_mode():
        repaired = bnfold.recalibrate(model, DATA.split(128))
    assert bnfold.inspect(repaired, inputs=DATA).warnings == ()
    repaired.train()(DATA).sum().backward()
    assert repaired[3].weight.grad is not None


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def test_a_subclass_is_measured_on_what_it_normalises():
    sequences = DATA[:256].view(64, 4, 4)
    assert_describes(bnfold.recalibrate(ChannelsLast(4), sequences.split(8)), DATA[:256])


def test_an_instance_norm_keeps_the_average_of_each_samples_variance():
    images = torch.randn(8, 2, 20, 20) + 10 * torch.arange(8.0).view(8, 1, 1, 1)
    repaired = bnfold.recalibrate(nn.InstanceNorm2d(2, track_running_stats=True), images.split(2))
    torch.testing.assert_close(repaired.running_var, images.var((2, 3)).mean(0), rtol=0.01, atol=0)


def test_a_layer_that_does_not_run_keeps_its_statistics():
    model = network()
    model[3].spare = nn.BatchNorm1d(2)
    model[3].spare.running_mean.fill_(7)
    assert bnfold.recalibrate(model, [DATA])[3].spare.running_mean.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("model", "batches", "words"),
    [
        (network(), [], "holds no batch"),
        (network(), 5, "iterable of batches"),
        (network(), ["text"], "holds no tensor"),
        (network(), [DATA, DATA[:, :2]], "fails on batch 2"),
        (network(), [DATA[:1]], "one value for each channel"),
        (network(), [DATA * float("nan")], "NaN or infinite"),
        (nn.LayerNorm(4), [DATA], "no BatchNorm with running statistics"),
        ("model.onnx", [DATA], "Give the torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(model, batches, words):
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.recalibrate(model, batches)


def test_progress_is_shown_on_a_terminal_only(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    bnfold.recalibrate(network(), DATA.split(64))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    bnfold.recalibrate(network(), DATA.split(64))
    shown = capsys.readouterr()
    assert shown.out == "" and "Recalibrating" in shown.err and "100%" in shown.err


def test_the_spoiled_sample_is_noticed_repaired_and_folded(capsys, monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    runpy.run_path(str(SAMPLES / "spoiled_statistics.py"), run_name="__main__")
    lines = re.findall(r"(?m)^(\w+): accuracy ([\d.]+)%, (\d+) warning", capsys.readouterr().out)
    accuracy = {stage: float(percent) for stage, percent, _ in lines}
    warnings = {stage: int(number) for stage, _, number in lines}
    assert warnings["spoiled"] > 0
    assert warnings["trained"] == warnings["recalibrated"] == warnings["folded"] == 0
    assert accuracy["spoiled"] < accuracy["trained"] - 30
    assert accuracy["folded"] == accuracy["recalibrated"] >= accuracy["trained"] - 0.6
