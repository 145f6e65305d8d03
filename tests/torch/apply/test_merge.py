"""Parallel branches become one layer, and leftover BatchNorms other operators."""

from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    FrozenNorm,
    Net,
    NormAct,
    RepBlock,
    assert_same,
    bn,
    conv,
    count,
    fold,
    parameter,
    randomised,
    reasons,
)


def unit(*args, **options):
    return Sequential(conv(*args, bias=False, **options), bn())


def two(body=lambda m, x: m.a(x) + m.b(x), **parts):
    return Net(body, **{"a": unit(), "b": unit(1), **parts})


def accumulate(m, x):
    total = 0
    for branch in m.branches:
        total += branch(x)
    return total


def twice():
    block = RepBlock()
    return Sequential(block, block)


# name: (model, convolutions run afterwards)
MERGED = {
    "root": (RepBlock, 1),
    "nested": (lambda: Sequential(RepBlock(), Sequential(RepBlock())), 2),
    "called twice": (twice, 2),
    "difference": (lambda: two(lambda m, x: m.a(x) - 0.5 * m.b(x)), 1),
    "asymmetric": (lambda: two(b=Sequential(nn.Conv2d(4, 4, (1, 3), padding=(0, 1)), bn())), 1),
    "strided": (lambda: two(a=unit(stride=2), b=unit(1, stride=2)), 1),
    "other groups": (lambda: two(b=unit(groups=4)), 1),
    "residual": (lambda: Net(lambda m, x: x + m.a(x), a=unit(groups=4)), 1),
    "layer scale": (
        lambda: Net(
            lambda m, x: x + m.g * (m.a(x) - m.b(x)), a=unit(groups=4), b=bn(), g=parameter(4, 1, 1)
        ),
        1,
    ),
    "from zero": (lambda: Net(accumulate, branches=nn.ModuleList([unit(), unit(), bn()])), 1),
    "frozen": (lambda: two(b=FrozenNorm()), 1),
    "other operand": (lambda: two(lambda m, x: m.a(x) + x.tanh() + m.b(x)), 1),
    "norm after the sum": (lambda: two(lambda m, x: m.n(m.a(x) + m.b(x)), n=bn()), 1),
}


@pytest.mark.parametrize("name", MERGED)
@pytest.mark.parametrize(
    "calls", [(), [(torch.randn(1, 4, 5, 5),)]], ids=["one example", "two examples"]
)
def test_merged(name, calls):
    torch.manual_seed(0)
    make, convolutions = MERGED[name]
    result = fold(randomised(make()), others=[(1, 4, 7, 9)], calls=calls)
    assert result.report.merged
    assert result.report.batch_norms.after == 0
    assert count("conv", result.model, torch.randn(IMAGE)) == convolutions
    layers = [module for module in result.model.modules() if isinstance(module, nn.Conv2d)]
    assert len(layers) == result.report.layers.after


def test_linear_branches():
    model = Net(
        lambda m, x: m.b(m.f(x)) + m.g(x) + x,
        f=nn.Linear(4, 4),
        g=nn.Linear(4, 4),
        b=nn.BatchNorm1d(4),
    )
    assert count("linear", fold(randomised(model), (3, 4)).model, torch.randn(3, 4)) == 1


def input_overwritten(m, x):
    x = x.tanh()
    first = m.a(x)
    x.mul_(2).relu_()
    return first + m.b(x)


def operand_overwritten(m, x):
    other = x.tanh()
    total = m.a(x) + other
    other.zero_()
    return total + m.b(x)


def sum_into_input(m, x):
    x += m.a(x)
    return x


def store_branch(m, x):
    m.last = m.a(x)
    return m.last + m.b(x)


def store_result(m, x):
    m.last = m.a(x) + m.b(x)
    return m.last


def set_gain(m, x):
    m.inner.gain = 1 / x.shape[-1]
    return m.inner(x)


def collect(m, x):
    m.sink.append(y := m.a(x) + m.b(x))
    return y


def watched(module):
    module.register_forward_hook(lambda *_: None)
    return module


NOT_MERGED = {
    "activation in a branch": lambda: two(b=Sequential(conv(1), NormAct())),
    "branch is returned": lambda: two(lambda m, x: ((y := m.a(x)) + m.b(x), y)),
    "branch is stored": lambda: two(store_branch),
    "result is stored": lambda: two(store_result),
    "branch is hooked": lambda: two(b=watched(unit(1))),
    "reflected padding": lambda: two(a=unit(padding_mode="reflect")),
    "more arithmetic": lambda: two(b=unit(3, dilation=3, padding=3)),
    "input overwritten": lambda: two(input_overwritten),
    "operand overwritten": lambda: two(operand_overwritten),
    "sum written into the input": lambda: Net(sum_into_input, a=unit()),
    "weighted by a size": lambda: two(lambda m, x: torch.add(m.a(x), m.b(x), alpha=x.shape[-1])),
    "weighted by a value": lambda: two(lambda m, x: m.a(x) + m.b(x) * x.max().item()),
    "weight set by the parent": lambda: Net(
        set_gain, inner=two(lambda m, x: m.a(x) + m.gain * m.b(x), gain=1 / 8)
    ),
    "result is collected": lambda: Sequential(two(collect, sink=deque()), nn.Tanh()),
    "size decides": lambda: two(lambda m, x: m.a(x) + m.b(x) if x.shape[-1] == 8 else m.a(x)),
}


@pytest.mark.parametrize("name", NOT_MERGED)
def test_not_merged(name):
    torch.manual_seed(0)
    model = randomised(NOT_MERGED[name]())
    assert not fold(model, others=[(1, 4, 7, 9)], verify=False).report.merged


class Starred(RepBlock):
    def forward(self, image, *args):
        return super().forward(image)


CAUSES = {
    "starred": Starred,
    "has a hook": lambda: watched(two()),
    "in another way": lambda: two(lambda m, x: (m.a(x) + m.b(x)).view(len(x), -1)),
    "something else on another input": lambda: two(lambda m, x: m.a(y := x.float()) + m.b(y)),
    "where a BatchNorm goes": lambda: two(a=conv(), b=conv(1)),
    "overwritten": NOT_MERGED["operand overwritten"],
    "multiply more": NOT_MERGED["more arithmetic"],
}


@pytest.mark.parametrize("cause", CAUSES)
def test_report_says_why_a_block_is_not_merged(cause):
    model = randomised(Net(lambda m, x: m.stage(x), stage=CAUSES[cause]()))
    report = fold(model, verify=False).report
    (note,) = (note for note in report.notes if "not merged" in note)
    assert "'stage" in note and cause in note


def test_other_changes_inside_a_module_that_a_merge_opens():
    def body(m, x):
        y = F.conv2d(x, m.w)
        return m.a(x) + F.batch_norm(m.b(y).tanh(), m.mean, m.variance).tanh()

    inner = Net(body, a=conv(), b=bn(), w=parameter(4, 4, 1, 1))
    inner.register_buffer("mean", torch.randn(4))
    inner.register_buffer("variance", torch.rand(4))
    report = fold(randomised(two(a=inner)), leftover="conv").report
    assert (len(report.merged), len(report.rewritten), report.kept) == (1, 1, ())


def test_merge_can_be_turned_off():
    result = fold(randomised(RepBlock()), merge=False)
    assert (result.report.merged, result.report.batch_norms.after) == ((), 1)


def test_kept_branch_is_left_out():
    result = fold(randomised(RepBlock()), keep="point")
    assert reasons(result) == ["kept"]
    assert type(result.model.point[1]) is nn.BatchNorm2d
    assert count("conv", result.model, torch.randn(IMAGE)) == 2


def test_merged_root_takes_its_argument_by_name():
    model, x = randomised(RepBlock()), torch.randn(IMAGE)
    result = bnfold.fold(model, kwargs={"image": x}, bench=False)
    assert result.report.merged
    assert_same(model, lambda x: result.model(image=x), x)
    with pytest.raises(TypeError, match="keyword argument 'x'"):
        result.model(x=x)


def test_root_with_a_method_that_needs_its_branches_is_not_merged():
    class Probed(RepBlock):
        def first_branch(self, image):
            return self.dense(image)

    model = randomised(Probed())
    assert_same(model.first_branch, fold(model).model.first_branch, torch.randn(IMAGE))


@pytest.mark.parametrize("form", ["conv", "affine"])
@pytest.mark.parametrize(
    ("make", "shape", "fits_a_conv"),
    [
        (bn, IMAGE, True),
        (NormAct, IMAGE, True),
        (FrozenNorm, IMAGE, True),
        (lambda: nn.BatchNorm1d(4), (2, 4, 5), True),
        (lambda: nn.BatchNorm3d(4), (2, 4, 2, 2, 2), True),
        (lambda: nn.BatchNorm1d(4), (3, 4), False),
    ],
)
def test_leftover(form, make, shape, fits_a_conv):
    result = fold(randomised(Sequential(nn.Tanh(), make(), nn.Tanh())), shape, leftover=form)
    report, x = result.report, torch.randn(shape)
    assert (report.folded, report.kept, len(report.rewritten)) == ((), (), 1)
    assert report.verification.verdict == "passed"
    assert count("_norm", result.model, x) == count("sqrt", result.model, x) == 0
    assert count("conv", result.model, x) == (form == "conv" and fits_a_conv)


def test_leftover_leaves_batch_statistics_alone():
    model = Sequential(bn(track_running_stats=False)).eval()
    assert reasons(fold(model, leftover="conv")) == ["batch-statistics"]
