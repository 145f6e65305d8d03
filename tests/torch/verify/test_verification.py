"""Verification of folded modules can fail, and says why."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import Sequential

import bnfold
from bnfold.core.layer import Layer
from tests.torch.eager.test_result import merged_root, nested
from tests.torch.fold_support import IMAGE, Net, bn, conv, fold, pair, randomised


def plant(monkeypatch, method, spoil):
    """Make every fold wrong, by passing each layer's new weight or new bias through `spoil`."""
    right = getattr(Layer, method)
    monkeypatch.setattr(Layer, method, lambda layer, dtype: spoil(right(layer, dtype)))


@pytest.mark.parametrize("make", [nested, merged_root])
@pytest.mark.parametrize(
    ("method", "spoil"),
    [
        ("new_weight", lambda weight: weight[::-1].copy()),
        ("new_weight", lambda weight: weight * (1 + 1e-3)),
        ("new_bias", lambda bias: None if bias is None else bias + 1e-3),
        ("new_bias", lambda bias: None if bias is None else bias * np.nan),
    ],
)
def test_planted_fault_fails_verification(monkeypatch, make, method, spoil):
    plant(monkeypatch, method, spoil)
    with pytest.raises(bnfold.VerificationError) as caught:
        bnfold.fold(make(), (torch.randn(IMAGE),))
    assert "rounding" not in str(caught.value)


def test_fault_that_the_output_hides_is_found_and_named(monkeypatch):
    model = randomised(Sequential(conv(), bn(), nn.Hardtanh(50, 51)))
    plant(monkeypatch, "new_weight", lambda weight: weight * 1.01)
    with pytest.raises(bnfold.VerificationError, match="change at '1' is at fault"):
        bnfold.fold(model, (torch.randn(IMAGE),))


def test_fault_that_an_example_of_zeros_hides_is_found(monkeypatch):
    plant(monkeypatch, "new_weight", lambda weight: weight * 1.01)
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(randomised(Sequential(conv(bias=False), bn())), (torch.zeros(IMAGE),))


def test_nan_never_passes():
    with pytest.raises(bnfold.CannotVerifyError, match="NaN"):
        bnfold.fold(nested(), (torch.full(IMAGE, torch.nan).index_fill(0, torch.tensor(0), 1),))


def test_verify_and_bench_two_models():
    model, x = nested(), torch.randn(IMAGE)
    folded = fold(model).model
    assert bnfold.verify(model, folded, (x,))
    assert bnfold.bench(model, folded, (x,))[0].speedup > 0
    folded[0].weight.data *= 1.01
    assert bnfold.verify(model, folded, (x,)).verdict == "failed"


@pytest.fixture(params=["module", "program"])
def given(request):
    """A function that gives a model as it is, or as a program exported on `x`."""
    torch.manual_seed(0)
    return lambda model, x: model if request.param == "module" else torch.export.export(model, (x,))


def with_tail(tail, layer):
    return Net(lambda self, x: tail(self.layer(x)), layer=layer).eval()


def scaled(layer, factor):
    """A copy whose last output channel has its weights multiplied by `factor`."""
    other = copy.deepcopy(layer)
    other.weight.data[-1] *= factor
    return other


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y.masked_fill(torch.ones(8, 8).triu(1).bool(), -1e9),
        lambda y: torch.cat([5e3 * y[:, :3], y[:, 3:].sigmoid()], 1),
        lambda y: (y + torch.tensor([-1e9, 0, 0, 0]).view(4, 1, 1)).argmax(1),
    ],
    ids=["mask", "boxes", "labels"],
)
def test_a_quiet_part_is_judged_against_its_own_scale(given, tail):
    layer, x = conv(), torch.randn(IMAGE)
    first, right, wrong = (
        given(with_tail(tail, scaled(layer, factor)), x) for factor in (1, 1 + 1e-6, 1.2)
    )
    assert bnfold.verify(first, right, (x,))
    assert bnfold.verify(first, wrong, (x,)).verdict == "failed"


BLIND = {
    "saturated": lambda y, level=2000: (y.exp() - level).sigmoid(),
    "all false": lambda y, level=2000: y > level,
    "dead": lambda y, level=2000: (y.exp() - level).relu_(),
}


@pytest.mark.parametrize("tail", BLIND.values(), ids=BLIND)
def test_a_fold_is_judged_where_it_stands_behind_a_blind_output(given, tail, monkeypatch):
    x = torch.randn(IMAGE)
    model = given(with_tail(tail, randomised(Sequential(conv(), bn()))), x)
    assert bnfold.fold(model, (x,), bench=False).report.verification
    plant(monkeypatch, "new_weight", lambda weight: weight * 1.01)
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model, (x,), bench=False)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y[y > 200],
        lambda y: (y, 0.0, torch.zeros(()), torch.ones_like(y)),
        lambda y: (y > 200).numpy(),
        lambda y: y > y.mean().item() + 200,
        lambda y: y.new_tensor([y.mean().item()]) > 200,
    ],
    ids=["nothing found", "constants", "numpy", "item", "item to tensor"],
)
def test_a_fold_passes_with_outputs_that_show_nothing(tail):
    model = with_tail(tail, randomised(Sequential(conv(), bn())))
    assert bnfold.fold(model, (torch.randn(IMAGE),), bench=False).report.verification


def test_an_output_of_another_type_fails():
    layer, x = conv(), torch.randn(IMAGE)
    first = with_tail(lambda y: {"a": y, "b": -y}, layer)
    assert bnfold.verify(first, with_tail(lambda y: {"b": -y, "a": y}, layer), (x,))
    wider = bnfold.verify(first, with_tail(lambda y: {"a": y.double(), "b": -y}, layer), (x,))
    assert wider.verdict == "failed" and "torch.float64" in wider.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("largest", [nn.AdaptiveMaxPool1d(1), lambda y: y.max(-1, keepdim=True)[0]])
def test_an_index_that_nobody_reads_may_move(given, largest, dtype):
    model = pair(
        lambda self, x: self.b(largest(self.c(x))), c=nn.Conv1d(3, 64, 1), b=nn.BatchNorm1d(64)
    )
    model, x = randomised(model, negative=False).to(dtype), torch.randn(16, 3, 1024, dtype=dtype)
    model.b.weight.data[0] = 0
    assert bnfold.fold(given(model, x), (x,), bench=False).report.verification


@pytest.mark.parametrize(("dtype", "bias"), [(torch.float32, 1e5), (torch.float16, 3000)])
def test_rounding_that_is_the_originals_own_fails_no_fold(given, dtype, bias):
    model, x = Sequential(conv(), bn()).eval(), torch.randn(IMAGE, dtype=dtype)
    nn.init.constant_(model[0].bias, bias)
    nn.init.constant_(model[1].running_mean, bias)
    source = given(model.to(dtype), x)
    result = bnfold.fold(source, (x,), bench=False)
    assert "Rounding alone moves the original" in result.report.verification.notes[-1]
    assert bnfold.verify(source, result.model, (x,))


def magnifying():
    """The first fold's rounding is magnified a hundred thousand times before the second."""
    first, second = (Sequential(conv(), bn()) for _ in range(2))
    return randomised(
        Net(lambda m, x: m.second((1e5 * m.first(x)).sin()), first=first, second=second)
    )


def test_drift_is_reported_and_fails_only_a_tolerance_that_the_user_gave(given):
    x = torch.randn(IMAGE)
    model = given(magnifying(), x)
    verification = bnfold.fold(model, (x,), bench=False).report.verification
    assert verification and "drifts by" in verification.notes[-1]
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model, (x,), rtol=1e-4, bench=False)


def test_a_small_channel_is_judged_against_its_own_scale(given, monkeypatch):
    model, x = Sequential(conv(bias=False), bn()).eval(), torch.randn(IMAGE)
    model[1].weight.data[-1] = 0.01
    factors = np.array([1, 1, 1, 1.002], np.float32).reshape(4, 1, 1, 1)
    plant(monkeypatch, "new_weight", lambda weight: weight * factors)
    with pytest.raises(bnfold.VerificationError, match="at index 3 of axis 1"):
        bnfold.fold(given(model, x), (x,), bench=False)


def test_a_model_that_does_not_run_in_float64_is_checked_in_its_own_types(monkeypatch):
    model, x = randomised(pair(lambda m, x: m.b(m.c(x.float())))), torch.randn(IMAGE)
    assert "own types" in bnfold.fold(model, (x,), bench=False).report.verification.notes[0]
    plant(monkeypatch, "new_weight", lambda weight: weight * 1.01)
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model, (x,), bench=False)


SHOWS_LITTLE = {
    "bias behind a dead layer": lambda y: (y - 200).relu() + torch.arange(8),
    "near one": lambda y: (y.tanh() + 12).sigmoid(),
    "int": lambda y: int((y > 200).sum()),
    "float": lambda y: (y.mean() - 60).sigmoid().item(),
    "bool": lambda y: bool(y.max() > 200),
    "list": lambda y: (y - 200).relu().mean((2, 3)).tolist(),
}


@pytest.mark.parametrize("tail", SHOWS_LITTLE.values(), ids=SHOWS_LITTLE)
def test_an_output_that_does_not_show_the_input_is_no_evidence(tail):
    torch.manual_seed(0)
    model, x = with_tail(tail, randomised(Sequential(conv(), bn()))), torch.randn(IMAGE)
    assert bnfold.fold(model, (x,), bench=False).report.verification
    assert bnfold.verify(model, with_tail(tail, conv()), (x,)).verdict != "passed"


@pytest.mark.parametrize(
    "tail", [torch.round, torch.Tensor.long, lambda y: y > 50], ids=["round", "long", "greater"]
)
def test_rounding_that_tips_a_decision_fails_no_fold(tail):
    torch.manual_seed(0)
    layers, x = (
        Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)),
        torch.randn(2, 3, 32, 32).bfloat16(),
    )
    layers[1].running_mean.normal_()
    assert bnfold.fold(
        with_tail(lambda y: tail(100 * y), layers).bfloat16(), (x,), bench=False
    ).report.verification


def test_a_fold_into_a_head_of_zeros_passes(given):
    model, x = (
        randomised(Sequential(nn.ReLU(), bn(), nn.Conv2d(4, 4, 1), nn.Tanh(), conv())),
        torch.randn(IMAGE),
    )
    for parameter in model[2].parameters():
        nn.init.zeros_(parameter)
    report = bnfold.fold(given(model, x), (x,), bench=False).report
    assert report.verification and report.batch_norms.after == 0
