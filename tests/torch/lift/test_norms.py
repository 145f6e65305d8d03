"""The options norm_affine and force_eval, on modules."""

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Headed,
    Net,
    assert_same,
    bn,
    conv,
    fold,
    parameter,
    randomised,
    reasons,
)

TOKENS = (2, 5, 4)


def linear(**options):
    return nn.Linear(4, 4, **options)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def channels_first(m, x):
    x = x - x.mean(1, keepdim=True)
    x = x / torch.sqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)
    return m.w[:, None, None] * x + m.b[:, None, None]


def written(body, *names):
    return Net(body, **{name: parameter(4) for name in names})


def addmm(m, x):
    return torch.addmm(m.b, x.flatten(0, 1), m.w)


def attention(m, x):
    y = m.n(x)
    return x + F.scaled_dot_product_attention(m.q(y), m.k(y), m.v(y))


FOLDED = {
    "LayerNorm": (lambda: Sequential(nn.LayerNorm(4), linear()), TOKENS),
    "LayerNorm without shift": (lambda: Sequential(nn.LayerNorm(4, bias=False), linear()), TOKENS),
    "LayerNorm over two axes": (
        lambda: Sequential(nn.LayerNorm((5, 4)), nn.Flatten(), nn.Linear(20, 2)),
        TOKENS,
    ),
    "RMSNorm": (lambda: Sequential(nn.RMSNorm(4), linear(bias=False)), TOKENS),
    "GroupNorm": (lambda: Sequential(nn.GroupNorm(2, 4), conv(1)), IMAGE),
    "InstanceNorm": (lambda: Sequential(nn.InstanceNorm2d(4, affine=True), conv(padding=0)), IMAGE),
    "three readers": (
        lambda: Net(attention, n=nn.LayerNorm(4), q=linear(), k=linear(), v=linear()),
        TOKENS,
    ),
    "addmm": (
        lambda: Sequential(nn.LayerNorm(4), Net(addmm, w=parameter(4, 12), b=parameter(12))),
        TOKENS,
    ),
    "written RMS": (
        lambda: Sequential(written(lambda m, x: m.w * rms(x.float()), "w"), linear()),
        TOKENS,
    ),
    "one plus weight": (
        lambda: Sequential(written(lambda m, x: rms(x) * (1 + m.w), "w"), linear()),
        TOKENS,
    ),
    "written LayerNorm": (lambda: Sequential(written(channels_first, "w", "b"), conv(1)), IMAGE),
    "called twice": (
        lambda: Net(lambda m, x: m.f(m.n(m.f(m.n(x)))), n=nn.LayerNorm(4), f=linear()),
        TOKENS,
    ),
}


@pytest.mark.parametrize("name", FOLDED)
def test_scale_and_shift_fold_on_request(name):
    torch.manual_seed(0)
    make, shape = FOLDED[name]
    model = Headed(randomised(make()))
    plain = fold(model, shape).report
    assert not plain.folded
    assert "statistics depend on the input" in plain.notes[0]
    result = fold(model, shape, norm_affine=True)
    assert {layer.category for layer in result.report.folded} == {"norm-affine"}
    assert result.report.kept == ()
    assert result.report.verification.verdict == "passed"
    for layer in result.report.folded:
        for tensor in result.model.get_submodule(layer.name).parameters():
            assert tensor.unique().tolist() in ([0], [1])
    assert not fold(result.model, shape, norm_affine=True).report.folded


KEPT = {
    "residual reads it": (
        lambda: Net(
            lambda m, x: (y := m.n(x)) + m.f(y).tanh(), n=nn.LayerNorm(8), f=nn.Linear(8, 8)
        ),
        "model-boundary",
    ),
    "zero padding": (lambda: Sequential(nn.GroupNorm(2, 4), conv()), "zero-padding"),
    "other axis": (lambda: Sequential(nn.LayerNorm(8), conv(1)), "other-axis"),
    "last": (lambda: Sequential(conv(), nn.GroupNorm(2, 4)), "model-boundary"),
}


@pytest.mark.parametrize("name", KEPT)
def test_scale_and_shift_stay_with_a_reason(name):
    make, reason = KEPT[name]
    assert reasons(fold(randomised(make()), norm_affine=True, leftover="affine")) == [reason]


def test_scale_that_is_used_elsewhere_stays():
    model = Net(lambda m, x: m.f(m.n(x)).tanh() * m.n.weight, n=nn.LayerNorm(4), f=linear())
    result = fold(Headed(randomised(model)), TOKENS, norm_affine=True, verify=False)
    assert not result.report.folded


def test_kept_norm_stays():
    model = Headed(randomised(Sequential(nn.LayerNorm(4), linear())))
    assert not fold(model, TOKENS, norm_affine=True, keep="inner.0").report.folded


def test_batch_norm_folds_into_the_norm_before_it():
    model = randomised(Sequential(nn.GroupNorm(2, 4), bn(), nn.Tanh()))
    assert fold(model, norm_affine=True).report.batch_norms.after == 0


@pytest.mark.parametrize(
    ("norm", "cancels"),
    [(nn.InstanceNorm2d(4), True), (nn.GroupNorm(4, 4), True), (nn.GroupNorm(2, 4), False)],
)
def test_cancelled_bias_is_dropped(norm, cancels):
    model = randomised(Sequential(conv(), norm))
    assert fold(model).model[0].bias is not None
    assert (fold(model, norm_affine=True).model[0].bias is None) == cancels


def test_force_eval_folds_the_inference_form():
    model, x = randomised(Sequential(conv(), bn(), nn.Dropout())).train(), torch.randn(IMAGE)
    mean = model[1].running_mean.clone()
    with pytest.raises(bnfold.TrainingModeError):
        bnfold.fold(model, (x,))
    result = bnfold.fold(model, (x,), force_eval=True, bench=False)
    assert model.training and model[1].training and torch.equal(model[1].running_mean, mean)
    assert not any(module.training for module in result.model.modules())
    assert result.report.batch_norms.after == 0
    assert "in training mode" in result.report.notes[0]
    note = result.report.verification.notes[-1]
    assert "moved the outputs by" in note and " 0.0%" not in note
    assert_same(model.eval(), result.model, x)


@pytest.mark.parametrize("options", [{}, {"track_running_stats": False}])
def test_force_eval_needs_measured_statistics(options):
    with pytest.raises(bnfold.InputError, match="cannot convert '1'"):
        bnfold.fold(Sequential(conv(), bn(**options)), (torch.randn(IMAGE),), force_eval=True)


def test_force_eval_leaves_a_kept_dropout_on():
    model = nn.DataParallel(randomised(Sequential(conv(), bn(), nn.Dropout()))).train()
    folded = bnfold.fold(model, (torch.randn(IMAGE),), force_eval=True, keep="2", bench=False).model
    assert [name for name, module in folded.named_modules() if module.training] == ["module.2"]
