"""The block rule holds through `except` clauses, keywords, hooks and every kind of method."""

import functools
import logging
import operator
import types
from collections import defaultdict
from enum import Enum

import pytest
import torch
from torch import nn

import bnfold
from tests.torch.fold_support import IMAGE, bn, conv, randomised

X = torch.randn(IMAGE, generator=torch.Generator().manual_seed(0))
CUTS = {"stem": 1}
CALLS = {}
helpers = types.ModuleType("helpers")
helpers.raw_features = lambda block, x: block.c(x)


class Mode(Enum):
    RAW = 1


def called_as(call):
    def register(kind):
        CALLS[kind] = call
        return kind

    return register


class Block(nn.Module):
    skips_norm = False

    def __init__(self):
        super().__init__()
        self.c, self.b, self.head = conv(), bn(), conv()

    def forward(self, x):
        return self._run(x, normalise=not self.skips_norm)

    def _run(self, x, normalise=True):
        y = self.c(x)
        return self.head((self.b(y) if normalise else y).relu())


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.b, self.head = conv(), bn(), conv()

    def forward(self, x):
        return self.head(self.b(self.c(x)).relu())


class Outer(nn.Module):
    def __init__(self, inner=Plain):
        super().__init__()
        self.inner = inner()
        self.steps = nn.Sequential(conv(), bn(), nn.ReLU(), conv())

    def forward(self, x):
        return self.steps(self.inner(x))


@called_as(lambda m: m(X[0]))
class SkipsTheNormOnAnError(Plain):
    def forward(self, x):
        y = self.c(x)
        try:  # noqa: SIM105
            y = self.b(y)
        except ValueError:
            pass
        return self.head(y.relu())


@called_as(lambda m: m(X, {}))
class BareExcept(Plain):
    def forward(self, x, options=types.MappingProxyType({"gain": 2})):
        y = self.c(x)
        try:
            gain = options["gain"]
        except:  # noqa: E722
            return y
        return self.head(self.b(y).relu()) * gain


@called_as(lambda m: m(X, True))
class AsksForTrue(Plain):
    def forward(self, x, raw=None):
        return self.c(x) if raw is True else super().forward(x)


@called_as(lambda m: m(X, Mode.RAW))
class AsksForAMember(Plain):
    def forward(self, x, mode=None):
        return self.c(x) if mode is Mode.RAW else super().forward(x)


@called_as(lambda m: m(X, normalise=False))
class AsksAKeywordForFalse(Plain):
    def forward(self, x, **options):
        return self.c(x) if options.get("normalise") is False else super().forward(x)


@called_as(lambda m: m(X, raw=True, sure=True))
class NeedsTwoKeywords(Plain):
    def forward(self, x, **options):
        return self.c(x) if options.get("raw") and options.get("sure") else super().forward(x)


@called_as(lambda m: m(X, normalise=False))
class PassesKeywordsOn(Block):
    def forward(self, x, **options):
        return self._run(x, **options)


@called_as(lambda m: m(X, normalise=False))
class PassesKeywordsUp(PassesKeywordsOn):
    def forward(self, x, **options):
        return super().forward(x, **options) * 2


@called_as(lambda m: m.features(X[None, None]))
class UnpacksSixSizes(Plain):
    def features(self, x):
        _, _, _, channels, height, width = x.shape
        return self.c(x.reshape(-1, channels, height, width))


@called_as(lambda m: m.features(X, "stem"))
class CutsByATable(Outer):
    def features(self, x, level):
        if level in CUTS:
            return self.steps[: CUTS[level]](x)
        return self.steps(x)


@called_as(lambda m: m.features(X))
class HooksItsConvolutions(Outer):
    def features(self, x):
        found = []
        convolutions = [part for part in self.modules() if isinstance(part, nn.Conv2d)]
        for part in convolutions:
            part.register_forward_hook(lambda _, __, y: found.append(y.clone()))
        self(x)
        return found


@called_as(lambda m: m.features(X))
class PicksByClassName(Outer):
    def features(self, x):
        found = []
        for step in self.steps:
            x = step(x)
            if "BatchNorm" in step.__class__.__name__:
                found.append(x)
        return found


@called_as(lambda m: m.features(X))
class CallsAHelperOfAnotherFile(Outer):
    def features(self, x):
        return helpers.raw_features(self.inner, x)


@called_as(lambda m: m(X, raw=True))
class TakesAFirstChild(Outer):
    def forward(self, x, raw=False):
        return next(iter(self.inner.children()))(x) if raw else super().forward(x)


@called_as(lambda m: m.raw(X))
class SwitchesItsChild(Outer):
    def __init__(self):
        super().__init__(Block)

    def raw(self, x):
        self.inner.skips_norm = True
        y = self(x)
        self.inner.skips_norm = False
        logging.debug(f"{y.mean():.2f}")
        return y


@called_as(operator.attrgetter("prototypes"))
class Property(Plain):
    @property
    def prototypes(self):
        return self.c(X)


@called_as(lambda m: m.grid(6))
class CachedMethod(Plain):
    @functools.lru_cache  # noqa: B019
    def grid(self, size):
        return self.c(torch.ones(1, 4, size, size))


@called_as(lambda m: m.raw(X))
class PartialMethod(Block):
    raw = functools.partialmethod(Block._run, normalise=False)


@called_as(lambda m: m.embed(X))
class MethodInAnAttribute(Plain):
    def __init__(self):
        super().__init__()
        self.embed = self._embed

    def _embed(self, x):
        return self.c(x)


def hiding(method):
    return lambda *args, **kwargs: method(*args, **kwargs)


@called_as(lambda m: m.fuse(X, X))
class FusesTwoInputs(Plain):
    @hiding
    def fuse(self, first, second):
        return self(first) + self(second)


@pytest.mark.parametrize("kind", CALLS, ids=operator.attrgetter("__name__"))
@torch.no_grad()
def test_another_call_gives_what_it_did(kind):
    model = randomised(kind())
    folded = bnfold.fold(model, (X,), verify=False).model
    torch.testing.assert_close(CALLS[kind](folded), CALLS[kind](model), rtol=1e-4, atol=1e-4)


class Ordinary(Outer):
    @property
    def width(self):
        return self.inner.c.out_channels

    def predict(self, x, **options):
        with torch.no_grad():
            return self(x).argmax(1)


@pytest.mark.parametrize("kind", [Plain, Block, Outer, Ordinary])
def test_such_blocks_fold_without_that_code(kind):
    assert not bnfold.fold(randomised(kind()), (X,), verify=False).report.kept


def test_a_default_dict_gains_no_key():
    history = defaultdict(list)

    class Logging(Plain):
        def log(self, key, value):
            history[key].append(value)

    bnfold.fold(randomised(Logging()), (X,), verify=False)
    assert not history


def test_a_container_that_is_only_called_folds_beside_code_that_cannot_be_followed():
    class Cached(Outer):
        def forward(self, x):
            return self.steps(self.inner(x)) * (2 if str(x.device) in CUTS else 1)

    assert not bnfold.fold(randomised(Cached()), (X,), verify=False).report.kept
