"""Modules whose every BatchNorm can go."""

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    FrozenNorm,
    Headed,
    Net,
    NormAct,
    assert_same,
    bn,
    conv,
    count,
    fold,
    parameter,
    randomised,
)

ROWS, TOKENS = (3, 4), (2, 5, 4)


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return Sequential(first, bn(), nn.Tanh(), second, bn())


def aliased():
    norm = bn()
    return Net(lambda m, x: m.steps(m.c(x)), c=conv(), b=norm, steps=Sequential(norm, nn.ReLU()))


def inline_norm():
    model = Net(lambda m, x: F.batch_norm(m.c(x), m.mean, m.variance, eps=0.1).relu(), c=conv())
    model.register_buffer("mean", torch.randn(4))
    model.register_buffer("variance", torch.rand(4))
    return Sequential(model)


def functional(body, norm=bn, **shapes):
    return Sequential(
        Net(body, **{name: parameter(*shape) for name, shape in shapes.items()}), norm()
    )


def rows():
    return nn.BatchNorm1d(4)


CASES = {
    "conv1d": (lambda: Sequential(nn.Conv1d(4, 6, 3, stride=2), nn.BatchNorm1d(6)), (2, 4, 9)),
    "conv2d": (lambda: Sequential(conv(bias=False, groups=2, dilation=2), bn(eps=0.1)), IMAGE),
    "conv3d": (
        lambda: Sequential(nn.Conv3d(4, 2, 2, bias=False), nn.BatchNorm3d(2)),
        (2, 4, 3, 3, 3),
    ),
    "same padding": (lambda: Sequential(conv(4, padding="same"), bn()), IMAGE),
    "transposed": (
        lambda: Sequential(nn.ConvTranspose2d(4, 6, 3, 2, groups=2, bias=False), nn.BatchNorm2d(6)),
        IMAGE,
    ),
    "linear": (
        lambda: Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, affine=False)),
        ROWS,
    ),
    "one channel": (lambda: Sequential(nn.Conv2d(4, 1, 3), nn.BatchNorm2d(1)), IMAGE),
    "sync": (lambda: Sequential(conv(), nn.SyncBatchNorm(4)), IMAGE),
    "instance": (
        lambda: Sequential(conv(), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
        IMAGE,
    ),
    "frozen": (lambda: Sequential(conv(bias=False), FrozenNorm(), nn.ReLU(inplace=True)), IMAGE),
    "frozen, forward": (lambda: Sequential(nn.Tanh(), FrozenNorm(), conv(1)), IMAGE),
    "with activation": (lambda: Sequential(conv(), NormAct()), IMAGE),
    "result unused": (
        lambda: Net(lambda m, x: [m.b(m.c(x)), m.d(x)][1], c=conv(), d=conv(), b=NormAct()),
        IMAGE,
    ),
    "inline": (inline_norm, IMAGE),
    "two in a row": (lambda: Sequential(conv(), bn(), bn()), IMAGE),
    "first": (lambda: Sequential(bn(), conv(padding=0, bias=False)), IMAGE),
    "reflected padding": (lambda: Sequential(nn.Tanh(), bn(), conv(padding_mode="reflect")), IMAGE),
    "after activation": (
        lambda: Sequential(nn.Tanh(), rows(), nn.Dropout(), nn.Linear(4, 2)),
        ROWS,
    ),
    "flatten": (
        lambda: Sequential(nn.Tanh(), bn(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 2)),
        IMAGE,
    ),
    "mean": (
        lambda: Net(lambda m, x: m.f(m.b(x.relu()).mean((2, 3))), b=bn(), f=nn.Linear(4, 2)),
        IMAGE,
    ),
    "upsampled": (
        lambda: Sequential(conv(), nn.Upsample(scale_factor=2, mode="bilinear"), bn()),
        IMAGE,
    ),
    "pixel slices": (lambda: Net(lambda m, x: m.b(m.c(x)[..., 1:, ::2]), c=conv(), b=bn()), IMAGE),
    "pixels picked": (
        lambda: Net(lambda m, x: m.b(m.c(x)[:, :, [5, 0, 0]]), c=conv(), b=bn()),
        IMAGE,
    ),
    "sum": (
        lambda: Net(lambda m, x: m.b(m.c(x) - m.d(x.tanh())), c=conv(), d=conv(), b=bn()),
        IMAGE,
    ),
    "concat": (
        lambda: Net(
            lambda m, x: m.b(torch.cat([m.c(x), m.d(x)], 1)),
            c=conv(),
            d=conv(1),
            b=nn.BatchNorm2d(8),
        ),
        IMAGE,
    ),
    "chunk": (
        lambda: Net(
            lambda m, x: (m.b((y := m.c(x).chunk(2, 1))[0]), y[1]), c=nn.Conv2d(4, 8, 1), b=bn()
        ),
        IMAGE,
    ),
    "transposed tokens": (
        lambda: Net(lambda m, x: m.b(m.f(x).mT).mT, f=nn.Linear(4, 4), b=rows()),
        TOKENS,
    ),
    "flattened tokens": (
        lambda: Net(
            lambda m, x: m.b((y := m.f(x)).flatten(0, 1)).reshape_as(y), f=nn.Linear(4, 4), b=rows()
        ),
        TOKENS,
    ),
    "second reader": (
        lambda: Net(lambda m, x: (m.b(y := m.c(x)), m.d(y)), c=conv(), d=conv(1), b=bn()),
        IMAGE,
    ),
    "layer scale": (
        lambda: Net(lambda m, x: m.b(m.c(x) * m.g), c=conv(), g=parameter(4, 1, 1), b=bn()),
        IMAGE,
    ),
    "functional conv": (
        lambda: functional(lambda m, x: F.conv2d(x, m.w, m.b), w=(4, 4, 3, 3), b=(4,)),
        IMAGE,
    ),
    "functional conv, no bias": (
        lambda: functional(lambda m, x: F.conv2d(x, m.w, stride=2), w=(4, 4, 3, 3)),
        IMAGE,
    ),
    "functional linear, no bias": (
        lambda: functional(lambda m, x: F.linear(x, m.w), rows, w=(4, 4)),
        ROWS,
    ),
    "functional in the root": (
        lambda: Net(lambda m, x: m.b(F.conv2d(x, m.w)), w=parameter(4, 4, 1, 1), b=bn()),
        IMAGE,
    ),
    "addmm": (
        lambda: functional(lambda m, x: torch.addmm(m.b, x, m.w), rows, w=(4, 4), b=(4,)),
        ROWS,
    ),
    "matmul and add": (
        lambda: functional(lambda m, x: x @ m.w + m.b, rows, w=(4, 4), b=(4,)),
        ROWS,
    ),
    "matmul, transposed": (
        lambda: functional(lambda m, x: x @ m.w.T + m.b, rows, w=(4, 3), b=(4,)),
        (3, 3),
    ),
    "matmul, no bias": (lambda: functional(lambda m, x: x @ m.w.t(), rows, w=(4, 4)), ROWS),
    "bias added apart": (
        lambda: functional(
            lambda m, x: F.conv2d(x, m.w) + m.b[None, :, None, None], w=(4, 4, 3, 3), b=(4,)
        ),
        IMAGE,
    ),
    "weight_norm": (lambda: Sequential(parametrizations.weight_norm(conv()), bn()), IMAGE),
    "legacy weight_norm": (lambda: Sequential(nn.utils.weight_norm(conv()), bn()), IMAGE),
    "spectral_norm": (lambda: Sequential(parametrizations.spectral_norm(conv()), bn()), IMAGE),
    "legacy spectral_norm": (lambda: Sequential(nn.utils.spectral_norm(conv()), bn()), IMAGE),
    "pruned": (lambda: Sequential(prune.l1_unstructured(conv(), "weight", 0.5), bn()), IMAGE),
    "pruned norm": (
        lambda: Sequential(conv(), prune.l1_unstructured(randomised(bn()), "weight", 1)),
        IMAGE,
    ),
    "tied": (tied, IMAGE),
    "under two names": (aliased, IMAGE),
    "pair twice": (lambda: Net(lambda m, x: m.b(m.c(m.b(m.c(x)).tanh())), c=conv(), b=bn()), IMAGE),
    "one norm, two convs": (
        lambda: Net(lambda m, x: (m.b(m.c(x)), m.b(m.d(x))), c=conv(), d=conv(), b=bn()),
        IMAGE,
    ),
    "called by keyword": (lambda: Net(lambda m, x: m.c(input=m.b(x)), c=conv(1), b=bn()), IMAGE),
    "norm called by keyword": (
        lambda: Net(lambda m, x: m.b(input=m.c(x)), c=conv(), b=bn()),
        IMAGE,
    ),
    "parent reads its dtype": (
        lambda: Net(lambda m, x: m.b(m.c(x.to(m.b.weight.dtype))), c=conv(), b=bn()),
        IMAGE,
    ),
    "checkpointed": (
        lambda: Net(
            lambda m, x: torch.utils.checkpoint.checkpoint(m.s, x, use_reentrant=False),
            s=Sequential(conv(), bn()),
        ),
        IMAGE,
    ),
    "DataParallel": (lambda: nn.DataParallel(Sequential(conv(), bn())), IMAGE),
    "inner DataParallel": (lambda: Sequential(nn.DataParallel(conv()), bn()), IMAGE),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_every_batch_norm_goes(name):
    torch.manual_seed(0)
    make, shape = CASES[name]
    result = fold(Headed(randomised(make())), shape)
    assert result.report.kept == ()
    assert result.report.batch_norms.before > result.report.batch_norms.after == 0
    assert result.report.verification.verdict == "passed"
    assert count("_norm", result.model, torch.randn(shape)) == 0
    assert not any(
        key.endswith(("running_var", "num_batches_tracked"))
        for key, _ in result.model.named_buffers()
    )


def test_worked_example():
    model = Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, eps=1e-12)).eval()
    numbers = {
        "0.weight": 1,
        "0.bias": 0,
        "1.weight": 2,
        "1.bias": 1,
        "1.running_mean": 4,
        "1.running_var": 5,
    }
    for name, number in numbers.items():
        model.state_dict()[name].fill_(number)
    batch = torch.tensor([[1.0], [3.0], [5.0], [7.0]])
    folded = bnfold.fold(model, (batch,), bench=False).model
    assert folded(batch).flatten().tolist() == pytest.approx(
        [-1.683, 0.106, 1.894, 3.683], abs=1e-3
    )


def test_zero_scale_folds_backward():
    model = randomised(Sequential(conv(), bn()))
    model[1].weight.data[0] = 0
    assert fold(model).report.batch_norms.after == 0


def test_pruned_weights_stay_zero():
    model = randomised(Sequential(prune.l1_unstructured(conv(), "weight", 0.5), bn()))
    assert torch.equal(fold(model).model[0].weight == 0, model[0].weight_mask == 0)


def preactivation():
    def forward(m, x):
        x = m.stem(x)
        x = x + m.first(m.first_norm(x))
        x = x + m.second(m.second_norm(x))
        return m.head(m.last_norm(x))

    layers = {"stem": conv(), "first": conv(bias=False), "second": conv(bias=False)}
    norms = {f"{name}_norm": NormAct() for name in ("first", "second", "last")}
    return randomised(Headed(Net(forward, head=conv(1), **layers, **norms)), negative=False)


def test_preactivation_stream_is_split():
    model = preactivation()
    result = fold(model)
    assert "split" in {layer.method for layer in result.report.folded}
    assert result.report.batch_norms.after == 0
    model.inner.first_norm.weight.data[0] *= -1
    assert {kept.reason for kept in fold(model).report.kept} == {"negative-scale"}


def test_compiled_wrapper_is_kept():
    model = torch.compile(randomised(Sequential(conv(), bn())), backend="eager")
    x = torch.randn(IMAGE)
    result = bnfold.fold(model, (x,), bench=False)
    assert type(result.model) is type(model)
    assert result.report.batch_norms.after == 0
    assert result.model._orig_mod is not model._orig_mod
    assert_same(model, result.model, x)


@pytest.mark.parametrize(("has_bias", "expected"), [(True, []), (False, ["no-gain"])])
def test_a_functional_layer_in_code_that_cannot_be_rewritten(has_bias, expected):
    def body(m, x):
        return torch.sin(m.b(F.linear(x, m.weight, m.bias if has_bias else None)))

    model = Net(body, weight=parameter(4, 4), bias=parameter(4), b=nn.BatchNorm1d(4))
    assert [kept.reason for kept in fold(randomised(model), ROWS).report.kept] == expected
