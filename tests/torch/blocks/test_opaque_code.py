"""The block rule holds where a method hands its modules to code that bnfold does not follow."""

import contextlib
import copy
import gc
import logging
import operator
import runpy
import types

import pytest
import torch
from torch import nn

import bnfold
from tests.torch.fold_support import IMAGE, bn, conv, randomised

X = torch.randn(IMAGE, generator=torch.Generator().manual_seed(0))


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.drop, self.b, self.head = conv(), nn.Dropout(0.5), bn(), conv()
        self.skips_norm = False
        self.stride = 1

    def forward(self, x):
        return self._run(x, normalise=not self.skips_norm) * self.stride

    def _run(self, x, normalise):
        y = self.drop(self.c(x))
        return self.head((self.b(y) if normalise else y).relu())


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
        self.tap = "c"
        self.extractor = Extractor(self.inner)
        self.holder = Holder(self.inner)
        self.through = Through(First(self.inner))
        self.config = types.SimpleNamespace(name="c")
        self.average = Average(self.inner)

    def forward(self, x):
        return self.inner(x)


class Extractor:
    def __init__(self, block):
        self.block = block

    def __call__(self, x):
        return self.block.c(x)


helpers = types.ModuleType("helpers")
helpers.Extractor = Extractor


class ExtractorModule(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block.c(x)


class SubExtractor(Extractor):
    pass


class Holder:
    def __init__(self, block):
        self.block = block


class Stepper:
    def first(self, block, x):
        return next(block.children())(x)

    def describe(self, block):
        logging.debug("%d children", len(list(block.children())))


class ByName:
    def __init__(self, block, name):
        self.layer = getattr(block, name)

    def __call__(self, x):
        return self.layer(x)


class ByDefault(ByName):
    def __init__(self, block, name="c"):
        super().__init__(block, name)


class ByConfig(ByName):
    def __init__(self, block, config):
        super().__init__(block, config.name)


class ByClassAttribute(Holder):
    NAMES = ("c",)

    def __call__(self, x):
        return [getattr(self.block, name)(x) for name in self.NAMES]


class ByClassMethod(Holder):
    @classmethod
    def of(cls, block):
        return cls(block.c)

    def __call__(self, x):
        return self.block(x)


class Through(Holder):
    def __call__(self, x):
        return self.block.first(x)


class First(Holder):
    def first(self, x):
        return self.block.c(x)


class Delegating(Holder):
    def __call__(self, x):
        return Extractor(self.block)(x)


class FromAnotherFile(Holder):
    def __call__(self, x):
        return helpers.Extractor(self.block)(x)


class CallsAPrivateMethod(Holder):
    def __call__(self, x):
        return self.block._run(x, normalise=False)


class WithoutNorm(Holder):
    def __enter__(self):
        self.block.skips_norm = True

    def __exit__(self, *_):
        self.block.skips_norm = False


class Settings(dict):
    __getattr__ = dict.__getitem__


class Flip:
    def apply(self, x):
        return x.flip(-1)


class Average:
    def __init__(self, model):
        self.weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def update(self, model):
        for name, tensor in model.state_dict().items():
            self.weights[name] = (self.weights[name] + tensor) / 2


class Tiles(Holder):
    settings = Settings(count=2)

    def __call__(self, x):
        return torch.cat([self.block(tile) for tile in x.chunk(self.settings.count, -1)], -1)


class Loss:
    def __init__(self, model):
        self.device = next(model.parameters()).device
        self.stride = model.inner.stride

    def __call__(self, y):
        return y.square().mean()


@contextlib.contextmanager
def training(model):
    model.train()
    yield
    model.eval()


@contextlib.contextmanager
def without_norm(block):
    block.skips_norm = True
    yield
    block.skips_norm = False


def first_layer_of(holder, x):
    return holder.block.c(x) if x.dim() == 4 else x


def enable_dropout(module):
    if isinstance(module, nn.Dropout):
        module.train()


def after(switch):
    def method(self, x):
        switch(self)
        y = self(x)
        self.eval()
        return y

    return method


def tiles_in_train_mode(self, x):
    self.train()
    y = Tiles(self.inner)(x)
    self.eval()
    return y


def inside(context):
    def method(self, x):
        with context(self):
            return self(x)

    return method


def hooks_by_class_name(self, x):
    found = []
    for part in self.modules():
        if part.__class__.__name__ == "Conv2d":
            part.register_forward_hook(lambda _, __, y: found.append(y.clone()))
    self(x)
    return found


def hooks_by_apply(self, x):
    found = []
    self.apply(lambda part: part.register_forward_hook(lambda _, __, y: found.append(y.clone())))
    self(x)
    return found


def returns_to_train_mode(self, x):
    y = self(x)
    self.train()
    return y


def logs_itself(self, x):
    logging.debug("running %s", self)
    return self(x)


OPENING = {
    "class": lambda self, x: Extractor(self.inner)(x),
    "subclass": lambda self, x: SubExtractor(self.inner)(x),
    "module class": lambda self, x: ExtractorModule(self.inner)(x),
    "class in a class": lambda self, x: Delegating(self.inner)(x),
    "class of another file": lambda self, x: FromAnotherFile(self.inner)(x),
    "function with a branch": lambda self, x: first_layer_of(self.holder, x),
    "object in an attribute": lambda self, x: self.extractor(x),
    "method of an object": lambda self, x: Stepper().first(self.inner, x),
    "attribute of an object": lambda self, x: Holder(self.inner).block.c(x),
    "name in a setting": lambda self, x: ByName(self.inner, self.tap)(x),
    "name in a config": lambda self, x: ByConfig(self.inner, self.config)(x),
    "name in a default": lambda self, x: ByDefault(self.inner)(x),
    "name in a class attribute": lambda self, x: ByClassAttribute(self.inner)(x),
    "class method": lambda self, x: ByClassMethod.of(self.inner)(x),
    "object in an object": lambda self, x: self.through(x),
    "train around a wrapper": tiles_in_train_mode,
    "_get_name": lambda self, x: [m(x) for m in self.modules() if m._get_name() == "Conv2d"],
    "private method": lambda self, x: CallsAPrivateMethod(self.inner)(x),
    "copy": lambda self, x: copy.deepcopy(self.inner).c(x),
    "attrgetter": lambda self, x: operator.attrgetter("inner.c")(self)(x),
    "methodcaller": lambda self, x: operator.methodcaller("_run", x, False)(self.inner),
    "str": lambda self, x: [m(x) for m in self.modules() if str(m).startswith("Conv")],
    "repr": lambda self, x: [m(x) for m in self.modules() if repr(m).startswith("Conv")],
    "str of a type": lambda self, x: [m(x) for m in self.modules() if "Conv" in str(type(m))],
    "class name": hooks_by_class_name,
    "__class__": lambda self, x: [m(x) for m in self.modules() if m.__class__ is nn.Conv2d],
    "__name__": lambda self, x: [m(x) for m in self.modules() if "Conv" in m.__class__.__name__],
    "hooks by apply": hooks_by_apply,
    "train": after(lambda self: self.train()),
    "apply": after(lambda self: self.apply(enable_dropout)),
    "generator context": inside(training),
    "generator context with a setting": inside(lambda self: without_norm(self.inner)),
    "class context": inside(lambda self: WithoutNorm(self.inner)),
}
HARMLESS = {
    "calls the block whole": lambda self, x: Tiles(self.inner)(x),
    "reads settings": lambda self, x: Loss(self)(self(x)),
    "train(False)": after(lambda self: self.train(False)),
    "train afterwards": returns_to_train_mode,
    "apply alone": lambda self, x: self.apply(enable_dropout),
    "logging": logs_itself,
    "own class name": lambda self, x: {self.__class__.__name__: [m(x) for m in self.children()]},
    "a message about training": lambda self, x: logging.debug("train %s", Tiles(self.inner)(x)),
    "another apply": lambda self, x: Tiles(self.inner)(Flip().apply(x)),
    "moving average": lambda self, x: (self(x), self.average.update(self.inner)),
    "setup by other code": lambda self, x: Stepper().describe(self.inner),
}


def with_method(method):
    return randomised(type("Model", (Base,), {"method": method})())


@pytest.mark.parametrize("name", OPENING)
@torch.no_grad()
def test_the_method_gives_what_it_did(name):
    model = with_method(OPENING[name])
    folded = bnfold.fold(model, (X,), verify=False).model
    with torch.random.fork_rng():
        actual = folded.method(X)
    with torch.random.fork_rng():
        expected = model.method(X)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", HARMLESS)
def test_code_that_cannot_get_at_the_layers_costs_no_fold(name):
    assert not bnfold.fold(with_method(HARMLESS[name]), (X,), verify=False).report.kept


LIBRARY = """
def restore(modes):
    for part, mode in modes.items():
        if part.training != mode:
            part.train(mode)


def profile(model, x):
    calls = []
    modes = {part: part.training for part in model.modules()}
    model.apply(lambda part: part.register_forward_hook(lambda *_: calls.append(1)))
    model(x)
    restore(modes)
    return len(calls)


def sample(model, x):
    model.apply(lambda part: part.train())
    return model(x)
"""


@pytest.mark.parametrize(
    ("folder", "function", "kept"),
    [("site-packages", "profile", 0), ("site-packages", "sample", 1), ("project", "profile", 1)],
)
def test_only_an_installed_profiler_is_taken_to_watch(tmp_path, folder, function, kept):
    file = tmp_path / folder / "library.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    run = runpy.run_path(str(file), run_name="library")[function]
    model = with_method(lambda self, x: (run(self, x), self(x)))
    assert len(bnfold.fold(model, (X,), verify=False).report.kept) == kept


def test_a_fold_keeps_no_copy_of_the_model_alive():
    def build():
        model = with_method(lambda self, x: Holder(self.callback).block(Tiles(self.inner)(x)))
        model.callback = lambda y: y * model.inner.stride
        return model

    model = build()
    kind = type(model)
    bnfold.fold(model, (X,), verify=False)
    del model
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is kind]
