"""Modules where the obvious fold is wrong. Verification is off, so only planning can stop it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch import fold_support
from tests.torch.fold_support import (
    FrozenNorm,
    Headed,
    Net,
    bn,
    conv,
    pair,
    parameter,
    randomised,
    reasons,
)

fold = partial(fold_support.fold, verify=False)


def hooked(module, before=False):
    if before:
        module.register_forward_pre_hook(lambda _module, args: args[0].abs())
    else:
        module.register_forward_hook(lambda _module, _args, output: None)
    return module


def editing(module):
    module.register_forward_hook(lambda _module, _args, output: output.tanh())
    return module


class Standardised(nn.Conv2d):
    def forward(self, x):
        weight = F.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True)
        return F.conv2d(x, weight.reshape_as(self.weight), self.bias)


class PadsOddSizes(nn.Conv2d):
    def forward(self, x):
        extra = x.shape[-1] % 2
        return super().forward(F.pad(x, (0, extra, 0, extra)) if extra else x)


class Through(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return torch.from_numpy(x.detach().numpy().clip(0))


def write_through_view(m, x):
    y = m.c(x)
    y[:, :2].mul_(3)
    return m.b(y)


def assign_slice(m, x):
    y = m.c(x)
    y[:, 0] = 1
    return m.b(y)


def write_through_data(m, x):
    y = m.c(x)
    y.data.tanh_()
    return m.b(y)


def store(m, x):
    m.last = m.c(x)
    return m.b(m.last)


def update_weight(m, x):
    m.c.weight.data.clamp_(-0.1, 0.1)
    return m.b(m.c(x))


def listed_weight():
    model = pair(lambda m, x: m.b(F.conv2d(x, m.weights[0], m.c.bias)))
    model.weights = [model.c.weight]
    return model


def tied_to_embedding():
    model = Net(
        lambda m, x: m.f(m.b(x.tanh())),
        b=nn.BatchNorm1d(4),
        f=nn.Linear(4, 9),
        table=nn.Embedding(9, 4),
    )
    model.f.weight = model.table.weight
    return model


def other_thread(m, x):
    y = m.c(x)
    with ThreadPoolExecutor(1) as pool:
        return m.b(y) + pool.submit(torch.tanh, y).result()


def conv_on_both_threads(m, x):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(m.c, -x).result()
    return m.b(m.c(x)).tanh() + other


def scripted(module):
    return torch.jit.script(randomised(module))


# name: (model, the reason)
KEPT = {
    "activation between": (lambda: pair(lambda m, x: m.b(m.c(x).tanh())), "nonlinear"),
    "product with its input": (lambda: pair(lambda m, x: m.b(y := m.c(x)) * y), "nonlinear"),
    "input is returned": (lambda: pair(lambda m, x: (m.b(y := m.c(x)), y)), "model-boundary"),
    "input is stored": (lambda: pair(store), "escapes"),
    "read by numpy": (
        lambda: pair(lambda m, x: m.b(y := m.c(x)).tanh() + float(y.detach().numpy().max())),
        "escapes",
    ),
    "read by a Function": (
        lambda: pair(lambda m, x: m.b(y := m.c(x)) + Through.apply(y)),
        "escapes",
    ),
    "read by a thread": (lambda: pair(other_thread), "escapes"),
    "conv on two threads": (lambda: pair(conv_on_both_threads), "dynamic-weights"),
    "zero padding": (lambda: Sequential(nn.Tanh(), bn(), conv()), "zero-padding"),
    "padded pool": (lambda: Sequential(conv(), nn.AvgPool2d(3, 1, 1), bn()), "zero-padding"),
    "into a transposed conv": (
        lambda: Sequential(nn.Tanh(), bn(), nn.ConvTranspose2d(4, 4, 3)),
        "zero-padding",
    ),
    "negative through max": (lambda: Sequential(conv(), nn.MaxPool2d(2), bn()), "negative-scale"),
    "linear on the width": (lambda: Sequential(nn.Linear(8, 8), bn()), "other-axis"),
    "conv twice": (lambda: pair(lambda m, x: (m.b(m.c(x)), m.c(-x))), "shared-layer"),
    "two norms on one conv": (
        lambda: pair(lambda m, x: (m.b(m.c(x)), m.a(m.c(-x))), a=bn()),
        "shared-layer",
    ),
    "norm twice": (lambda: pair(lambda m, x: m.b(m.b(m.c(x)).tanh())), "nonlinear"),
    "weight used again": (
        lambda: pair(lambda m, x: F.conv_transpose2d(m.b(m.c(x)).tanh(), m.c.weight)),
        "shared-layer",
    ),
    "bias used again": (
        lambda: pair(lambda m, x: m.b(m.c(x)).tanh() * m.c.bias.sum()),
        "shared-layer",
    ),
    "weight read as a number": (
        lambda: pair(lambda m, x: m.b(m.c(x)).tanh() * m.c.weight.max().item()),
        "shared-layer",
    ),
    "weight is returned": (lambda: pair(lambda m, x: (m.b(m.c(x)), m.c.weight)), "dynamic-weights"),
    "weight is written": (lambda: pair(update_weight), "dynamic-weights"),
    "weight held in a list": (listed_weight, "dynamic-weights"),
    "weight from the input": (
        lambda: pair(lambda m, x: m.b(F.conv2d(x, m.c.weight * x.mean()))),
        "dynamic-weights",
    ),
    "standardised weight": (lambda: Sequential(Standardised(4, 4, 3), bn()), "dynamic-weights"),
    "added bias used again": (
        lambda: Net(
            lambda m, x: m.b(m.c(x) + m.v).tanh() * m.v, c=conv(), b=bn(), v=parameter(4, 1, 1)
        ),
        "dynamic-weights",
    ),
    "no statistics": (
        lambda: Sequential(conv(), bn(track_running_stats=False)),
        "batch-statistics",
    ),
    "hook after the conv": (lambda: Sequential(hooked(conv()), bn()), "hook"),
    "hook that edits": (lambda: Sequential(editing(conv()), bn()), "nonlinear"),
    "hook on the norm": (lambda: Sequential(conv(), hooked(bn())), "hook"),
    "hook before the norm": (lambda: Sequential(conv(), hooked(bn(), before=True)), "hook"),
    "hook on a frozen norm": (lambda: Sequential(conv(), hooked(FrozenNorm())), "hook"),
    "hook on a block": (lambda: Sequential(hooked(Sequential(conv())), bn()), "hook"),
    "written through a view": (lambda: pair(write_through_view), "no-rule"),
    "slice assigned": (lambda: pair(assign_slice), "no-rule"),
    "written through data": (lambda: pair(write_through_data), "nonlinear"),
    "other type between": (lambda: pair(lambda m, x: m.b(m.c(x).half().float())), "no-rule"),
    "scripted conv": (lambda: Sequential(scripted(conv()), bn()), "inline-code"),
    "scripted norm": (lambda: Sequential(conv(), scripted(bn())), "inline-code"),
    "scripted reader": (
        lambda: pair(lambda m, x: m.b(y := m.c(x)) + m.s(y), s=scripted(conv(1))),
        "inline-code",
    ),
    "never run": (lambda: pair(lambda m, x: m.c(x)), "not-run"),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", KEPT)
def test_stays_with_its_reason(name):
    torch.manual_seed(0)
    make, reason = KEPT[name]
    result = fold(randomised(make()))
    assert set(reasons(result)) == {reason}
    assert not result.report.folded


def test_weight_tied_to_an_embedding_stays_tied():
    result = fold(randomised(tied_to_embedding()), (3, 4))
    assert reasons(result) == ["shared-layer"]
    assert result.model.f.weight is result.model.table.weight


def test_linear_over_tokens_with_norm_on_the_other_axis():
    model = randomised(Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    assert reasons(fold(model, (2, 4, 4))) == ["other-axis"]


def test_position_embedding_is_named_as_the_blocker():
    model = pair(lambda m, x: m.b(m.c(x) + m.positions), positions=parameter(1, 4, 8, 8))
    (kept,) = fold(randomised(model)).report.kept
    assert (kept.reason, kept.blocker) == ("no-rule", "positions")


def test_channels_among_parts_of_unknown_length_are_left_to_the_exported_program():
    def body(m, x):
        return m.c(torch.cat([x, m.b(x.tanh()), x.sin()], 1))

    model = Headed(randomised(pair(body, c=nn.Conv2d(12, 4, 1))))
    (kept,) = fold(model).report.kept
    assert kept.reason == "unknown-shape" and "exported program" in kept.hint
    program = torch.export.export(model, (torch.randn(fold_support.IMAGE),))
    assert not bnfold.fold(program, bench=False).report.kept


def test_global_hook():
    def hook(_module, _args, output):
        return output.tanh()

    with nn.modules.module.register_module_forward_hook(hook):
        assert reasons(fold(randomised(Sequential(conv(), bn())))) == ["hook"]


def test_patched_forward():
    model = randomised(Sequential(conv(), bn()))
    model[1].forward = partial(lambda norm, x: nn.BatchNorm2d.forward(norm, x).tanh(), model[1])
    (kept,) = fold(model).report.kept
    assert kept.reason == "hook" and "accelerate" in kept.hint


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantized_layer():
    model = randomised(Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    quantized = torch.ao.quantization.quantize_dynamic(model)
    assert reasons(fold(quantized, (3, 4), verify=True)) == ["quantized"]


def overwrite_input(m, x):
    y = m.c(x)
    z = m.b(y)
    return m.d(y), z.relu_(), m.d(y)


def overwrite_source(m, x):
    y = m.c(x)
    z = m.b(y)
    y.zero_()
    return z


def overwrite_argument(m, x):
    y = m.b(x)
    y += m.d(x)
    return m.e(y)


def scale_by_size(m, x):
    y = m.b(x.tanh())
    return m.d(y / y.shape[-1])


def pad_odd(m, x):
    y = m.b(x.tanh())
    if y.shape[-1] % 2:
        y = F.pad(y, (0, 1))
    return m.d(y)


# The norm can go, but only with care: a copy must stay, or the channels come in another order.
FOLDED_WITH_CARE = {
    "result overwritten": lambda: pair(overwrite_input, d=conv(1)),
    "argument would be overwritten": lambda: pair(overwrite_argument, d=conv(1), e=conv(1)),
    "view of a slice": lambda: pair(lambda m, x: m.b(m.c(x)[..., 1:]).view(len(x), -1)),
    "view of an expansion": lambda: pair(
        lambda m, x: m.b(m.c(x)[..., :1].expand(-1, -1, -1, 3)).relu_().view(-1)
    ),
    "channels flipped": lambda: pair(lambda m, x: m.b(m.c(x).flip(1))),
    "channels shuffled": lambda: Sequential(conv(), nn.ChannelShuffle(2), bn()),
}
# The norm stays today. A fold that is right at every size would be welcome too.
RIGHT_EITHER_WAY = {
    "source overwritten": lambda: pair(overwrite_source),
    "scale from a size": lambda: pair(scale_by_size, d=conv(1)),
    "scale from the batch size": lambda: pair(lambda m, x: m.b(m.c(x) + len(x))),
    "sum over pixels": lambda: pair(lambda m, x: m.b(m.c(x).sum((2, 3), keepdim=True))),
    "pads odd sizes": lambda: Sequential(nn.Tanh(), bn(), PadsOddSizes(4, 4, 2, 2)),
    "pads odd sizes before a 1x1": lambda: pair(pad_odd, d=conv(1)),
    "batch decides": lambda: pair(lambda m, x: m.b(m.c(x)) if len(x) == 2 else m.c(x)),
    "norm weight used again": lambda: pair(
        lambda m, x: m.b(m.c(x)).tanh() * m.b.weight.view(-1, 1, 1)
    ),
    "batch and channels swapped": lambda: pair(
        lambda m, x: m.b(m.c(x).reshape(4, len(x), 8, -1).transpose(0, 1))
    ),
    "channels indexed": lambda: pair(lambda m, x: m.b(m.c(x)[:, [1, 1, 3, 0]])),
    "bound in a tensor": lambda: pair(lambda m, x: m.b(m.c(x)).narrow(1, torch.tensor(1), 2)),
    "broadcast over channels": lambda: pair(
        lambda m, x: m.b(m.c(x) + m.d(x)), d=nn.Conv2d(4, 1, 1)
    ),
    "clamp at zero": lambda: Sequential(nn.Tanh(), bn(), nn.Hardtanh(0, 1), conv(1)),
}


def fold_and_run_at_other_sizes(make):
    torch.manual_seed(0)
    return fold(Headed(randomised(make())), others=[(1, 4, 8, 9), (3, 4, 8, 20)])


@pytest.mark.parametrize("name", FOLDED_WITH_CARE)
def test_goes_and_is_right_at_other_sizes(name):
    assert fold_and_run_at_other_sizes(FOLDED_WITH_CARE[name]).report.batch_norms.after == 0


@pytest.mark.parametrize("name", RIGHT_EITHER_WAY)
def test_is_right_at_other_sizes(name):
    assert "last-layer" not in reasons(fold_and_run_at_other_sizes(RIGHT_EITHER_WAY[name]))


def test_closure_over_the_original_does_not_train_it():
    model = randomised(pair(lambda _copy, x: model.b(model.c(x)))).train()
    mean = model.b.running_mean.clone()
    result = bnfold.fold(model, (torch.randn(2, 4, 8, 8),), force_eval=True, bench=False)
    assert result.report.batch_norms.after == 0
    assert torch.equal(model.b.running_mean, mean)


def test_broken_statistics_are_refused():
    model = randomised(Sequential(conv(), bn()))
    model[1].running_var[0] = torch.nan
    with pytest.raises(bnfold.InputError, match="'1' has NaN"):
        fold(model)
