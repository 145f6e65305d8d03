"""What the example calls decide: branches, other methods, and the notes on what they did not show."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import Sequential

from tests.torch import fold_support
from tests.torch.fold_support import (
    IMAGE,
    FrozenNorm,
    Net,
    assert_same,
    bn,
    conv,
    pair,
    randomised,
    reasons,
)

fold = partial(fold_support.fold, verify=False)


def test_size_branch_is_reported_and_both_sides_can_be_given():
    model = randomised(pair(lambda m, x: m.b(m.c(x)) if x.shape[-1] < 64 else m.c(x)))
    result = fold(model)
    assert "size decided a branch in 'the model'" in result.report.notes[0]
    large = (1, 4, 8, 70)
    assert reasons(fold(model, others=[large], calls=[(torch.randn(large),)])) == ["shared-layer"]


def padded_first(m, x):
    if x.shape[-1] % 2:
        x = nn.functional.pad(x, (0, 1))
    return m.b(m.c(x))


def between_whole_blocks(m, x):
    y = m.block(x)
    if len(x) > 9:
        return m.block(y)
    return y


def caches_a_size(m, x):
    if m.size != x.shape[-1]:
        m.size = x.shape[-1]
    return m.block(x)


def on_the_rank(m, x):
    return m.b(m.c(x)) if x.dim() == 4 else m.c(x)


def returns_early(m, x):
    y = m.c(x)
    if x.shape[-1] > 99:
        return y
    return m.b(y)


def reaches_into_a_block(m, x):
    if x.shape[-1] > 99:
        x = m.block[0](x)
    return m.block(x)


def sets_a_flag(m, x):
    skips = False
    if x.shape[-1] > 99:
        skips = True
    y = m.c(x)
    return y if skips else m.b(y)


def changes_what_lies_between(m, x):
    y = m.c(x)
    if x.shape[-1] > 99 or m.training:
        y = y.tanh()
    return m.b(y)


HARMLESS = padded_first, between_whole_blocks, caches_a_size, on_the_rank


@pytest.mark.parametrize(
    "body", [*HARMLESS, returns_early, reaches_into_a_block, sets_a_flag, changes_what_lies_between]
)
def test_a_size_branch_is_noted_only_where_it_could_meet_a_fold(body):
    report = fold(randomised(pair(body, block=Sequential(conv(), bn()), size=0))).report
    assert report.folded
    assert any("decided" in note for note in report.notes) == (body not in HARMLESS)


def test_checking_a_size_is_no_branch():
    def body(m, x):
        assert x.shape[1] == 4 and x.size(2) > 1
        torch._assert(x.shape[-1] % 2 == 0, "even")
        if x.shape[2:] != (8, 8):
            raise ValueError
        return m.b(m.c(x))[: max(len(x), 1)]

    result = fold(randomised(pair(body)))
    assert not result.report.kept and not any("decided" in note for note in result.report.notes)


def test_value_branch_is_reported_and_both_sides_can_be_given():
    model = randomised(pair(lambda m, x: m.b(m.c(x)) if x.mean() < 5 else m.c(x)))
    assert "value reached Python in 'the model'" in fold(model).report.warnings[0]
    bright = torch.randn(IMAGE) + 9
    result = fold(model, calls=[(bright,)])
    assert reasons(result) == ["shared-layer"]
    assert_same(model, result.model, bright)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.b, self.d = conv(), bn(), conv(1)

    def forward_features(self, x):
        return self.b(self.c(x).tanh())

    def forward(self, x):
        return self.d(self.forward_features(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.b = conv(), bn()

    def raw(self, x):
        return self.c(x)

    def forward(self, x):
        return self.b(self.c(x))


def test_what_a_public_method_returns_is_kept():
    model = randomised(Classifier())
    result = fold(model)
    assert reasons(result) == ["nonlinear"]
    assert_same(model.forward_features, result.model.forward_features, torch.randn(IMAGE))


@pytest.mark.parametrize("call", ["raw", "c", {"method": "raw", "args": (torch.randn(IMAGE),)}])
def test_other_methods_can_be_given(call):
    model = randomised(Encoder())
    assert any("did not run 'raw'" in note for note in fold(model).report.notes)
    result = fold(model, calls=[call], verify=True)
    assert reasons(result) == ["shared-layer"]
    assert_same(model.raw, result.model.raw, torch.randn(IMAGE))


def test_other_forward_methods_stay_right_and_no_other_is_called():
    called = []

    class Tapped(Encoder):
        def forward_intermediates(self, x, indices=None):
            return [self.c(x)]

        def forward_tokens(self, x):
            return self.c(x.long())

        def forward_noisy(self, x):
            return self.train()(x)

        def forward_train(self, x):
            called.append(x)

        def save(self, x):
            called.append(x)

    model = randomised(Tapped())
    result = fold(model, verify=True)
    assert_same(model.forward_intermediates, result.model.forward_intermediates, torch.randn(IMAGE))
    assert not called and not result.model.training
    assert not fold(Sequential(model).eval()).report.kept


def test_fold_across_a_block_is_noted():
    model = randomised(
        Net(lambda m, x: m.head(m.body_(x)), body_=Sequential(nn.Tanh(), bn()), head=conv(1))
    )
    assert any("cross the boundary of 'body_'" in note for note in fold(model).report.notes)
    assert fold(model, calls=["body_"]).report.batch_norms.after == 1


def test_norm_whose_other_method_is_called_stays():
    class Scaled(FrozenNorm):
        def gain(self):
            return 2.0

    assert reasons(
        fold(randomised(pair(lambda m, x: m.b(m.c(x)).tanh() * m.b.gain(), b=Scaled())))
    ) == ["inline-code"]
