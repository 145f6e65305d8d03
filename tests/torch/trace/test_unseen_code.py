"""Code that a copy, or a trace of one example, does not show whole."""

from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Net,
    NormAct,
    assert_same,
    bn,
    conv,
    fold,
    pair,
    randomised,
    reasons,
)


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(), bn(), nn.ReLU(), conv())
        self.features = {}
        self.body[2].register_forward_hook(
            lambda _module, _args, output: self.features.update(inner=output)
        )

    def forward(self, x):
        self.body(x)
        return self.features["inner"]


def test_a_hook_that_closes_over_the_model_fills_the_copy():
    model = randomised(Extractor())
    with torch.no_grad():
        before = model(torch.randn(IMAGE))
    result = bnfold.fold(model, (torch.randn(IMAGE),), bench=False)
    assert model.features["inner"] is before and not result.report.kept
    assert_same(model, result.model, torch.randn(IMAGE))


HOLDERS = {
    "closure": lambda model: [lambda x: model.other(x)],
    "default": lambda model: (lambda x, layer=model.other: layer(x),),
    "keyword default": lambda model: {0: lambda x, *, layer=model.other: layer(x)},
    "partial": lambda model: [partial(lambda scale, x: scale * model.other(x), 2)],
    "nested": lambda model: [(lambda inner: lambda x: inner(x))(lambda x: model.other(x))],
    "wrapped method": lambda model: [torch.no_grad()(model.other.forward)],
    "list of layers": lambda model: [(lambda layers: lambda x: layers[0](x))([model.other])],
    "named tuple": lambda model: namedtuple("Steps", "first")(lambda x: model.other(x)),
    "attribute named as a global": lambda model: [
        eval("lambda m: lambda x: m.other(x)", {"other": model})(model)
    ],
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_function_that_refers_to_the_model_uses_the_loaded_weights(hold, tmp_path):
    def build():
        model = pair(lambda m, x: m.b(m.c(x)).relu() * m.functions[0](x), other=conv())
        model.functions = hold(model)
        return randomised(model)

    model = build()
    fold(model).save(tmp_path / "folded.safetensors")
    assert_same(model, bnfold.load(tmp_path / "folded.safetensors", build()), torch.randn(IMAGE))


def test_a_method_that_reaches_the_original_is_refused():
    class Stray(nn.Module):
        def forward(self, x):
            return model.c(x)

    model = randomised(pair(lambda m, x: m.b(m.stray(x)), stray=Stray()))
    with pytest.raises(bnfold.InputError, match=r"original's 'c\.weight'"):
        fold(model)


def test_a_hook_that_reads_the_model_from_a_global_is_refused():
    model = randomised(nn.Sequential(conv(), bn()))
    model.register_forward_hook(
        eval("lambda _module, _args, out: out * len(model)", {"model": model})
    )
    with pytest.raises(bnfold.InputError, match="the global 'model'"):
        fold(model)


@pytest.mark.parametrize("call", [bnfold.inspect, bnfold.check_mode, bnfold.recalibrate])
def test_a_copy_never_trains_the_original(call):
    model = pair(lambda m, x: m.holder.run(x))
    model.holder = SimpleNamespace(run=lambda x: model.b(x))
    with pytest.raises(bnfold.InputError, match=r"original's 'b\."):
        call(model, (torch.randn(IMAGE),))
    assert not model.b.running_mean.any() and not model.b.num_batches_tracked


def branches(m, x):
    return m.b(m.c(x)) + m.other(x)


IDLE = {
    "slice": (lambda m, x: branches(m, x[..., :50]), torch.randn(2, 4, 8, 60)),
    "pool": (
        lambda m, x: F.adaptive_avg_pool2d(branches(m, x), (1, None)),
        torch.randn(2, 4, 8, 9),
    ),
    "cast": (lambda m, x: branches(m, x.float()), torch.ones(IMAGE, dtype=torch.uint8)),
    "dtype": (
        lambda m, x: branches(m, x / 255 if x.dtype == torch.uint8 else x),
        torch.ones(IMAGE, dtype=torch.uint8),
    ),
    "contiguous": (
        lambda m, x: branches(m, x).contiguous().view(-1, 8),
        torch.randn(IMAGE).contiguous(memory_format=torch.channels_last),
    ),
    "rank": (
        lambda m, x: branches(m, x.mean(1) if x.dim() == 5 else x),
        torch.randn(2, 3, 4, 8, 8),
    ),
}


@pytest.mark.parametrize(("body", "other"), IDLE.values(), ids=IDLE)
def test_code_that_did_nothing_on_the_example_survives(body, other):
    model = randomised(nn.Sequential(pair(body, other=conv(1))))
    result = bnfold.fold(model, (torch.randn(IMAGE),), verify=False)
    assert not result.report.kept
    assert_same(model, result.model, other)


def test_a_path_that_only_larger_images_take_is_found():
    def body(m, x):
        y = m.c(x)
        for _ in range(x.shape[-1] // 12):
            y = F.max_pool2d(y, 2)
        return m.b(y)

    assert reasons(fold(randomised(pair(body)), others=[(2, 4, 20, 20)])) == ["other-path"]


def test_a_parent_in_training_mode_is_named():
    class Parent(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 1)

    model = randomised(Parent(conv(), bn()))
    assert not fold(model).report.warnings
    model.training = True
    assert "The model is in training mode" in fold(model).report.warnings[0]


def test_a_norm_keeps_its_class_if_its_parent_asks_for_it():
    class Asking(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x).relu() if isinstance(layer, nn.BatchNorm2d) else layer(x)
            return x

    assert reasons(fold(randomised(Asking(conv(), bn())), verify=False)) == ["inline-code"]


def test_a_parent_that_reads_a_merged_layer_is_told_to_keep_it():
    block = pair(branches, other=conv(1))
    model = randomised(Net(lambda m, x: m.block(x) * m.block.c.out_channels, block=block))
    with pytest.raises(bnfold.VerificationError, match="name the module in keep"):
        fold(model)
    fold(model, keep="block.c")


def test_a_model_that_copies_itself_into_training_mode():
    class Forgetful(nn.Sequential):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.train()

    folded = fold(randomised(Forgetful(conv(), bn()))).model
    assert not any(module.training for module in folded.modules())


def test_a_graph_module_keeps_its_forward():
    traced = torch.fx.symbolic_trace(randomised(pair(branches, other=conv(1)))).eval()
    result = bnfold.fold(traced, (torch.randn(IMAGE),), bench=False)
    assert not result.report.kept
    assert_same(traced, torch.fx.symbolic_trace(result.model), torch.randn(IMAGE))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_norm_that_holds_an_activation_can_be_scripted():
    model = randomised(nn.Sequential(conv(), NormAct()))
    assert_same(model, torch.jit.script(fold(model).model), torch.randn(IMAGE))


def test_loading_into_lazy_modules_names_the_fix(tmp_path):
    fold(randomised(nn.Sequential(conv(), bn()))).save(tmp_path / "folded.safetensors")
    with pytest.raises(bnfold.InputError, match="Call the model once first"):
        bnfold.load(tmp_path / "folded.safetensors", nn.Sequential(nn.LazyConv2d(4, 3), bn()))
