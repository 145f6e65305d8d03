"""What model libraries do with a folded module: it gives the same numbers, or an error that says what to do."""

import copy
import functools
import pickle
import threading

import pytest
import safetensors.torch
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
    pair,
    randomised,
    reasons,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
X = torch.randn(IMAGE)


def plain():
    return conv(bias=False)


def tied():
    model = Sequential(conv(), bn(), nn.Tanh(), conv())
    model[3].weight = model[0].weight
    return model


def tied_norms(norm):
    model = Sequential(norm(), conv(1), nn.Tanh(), norm(), nn.Tanh())
    model[3].weight = model[0].weight
    return model


def held_twice():
    shared = plain()
    return Sequential(*(Sequential(shared, bn(), nn.Tanh()) for _ in range(2)))


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.arange(16.0).view(4, 4, 1, 1).sin(), persistent=False)
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return F.conv2d(x, self.taps, self.bias)


LOADABLE = {
    "new bias": lambda: Sequential(plain(), bn(eps=0.1)),
    "own bias": lambda: Sequential(conv(), bn()),
    "no γ": lambda: Sequential(plain(), bn(affine=False)),
    "forward": lambda: Sequential(nn.Tanh(), bn(), conv(1)),
    "two in a row": lambda: Sequential(plain(), bn(), bn()),
    "frozen": lambda: Sequential(plain(), FrozenNorm()),
    "with activation": lambda: Sequential(plain(), NormAct()),
    "called twice": lambda: Sequential(block := Sequential(plain(), bn(), nn.Tanh()), block),
}
UNLOADABLE = {
    "merged": lambda: Sequential(RepBlock()),
    "merged root": RepBlock,
    "bias before a pool": lambda: Sequential(plain(), nn.AvgPool2d(2), bn()),
    "bias from a norm before": lambda: Sequential(nn.Tanh(), bn(), conv(1, bias=False)),
    "tied": tied,
    "tied γ": lambda: tied_norms(bn),
    "tied γ of a GroupNorm": lambda: tied_norms(lambda: nn.GroupNorm(2, 4)),
    "not persistent": lambda: Sequential(Filter(), bn()),
    "held twice": held_twice,
    "weight norm": lambda: Sequential(nn.utils.parametrizations.weight_norm(conv()), bn()),
    "leftover": lambda: Sequential(nn.Tanh(), bn(), nn.Tanh()),
    "norm affine": lambda: Sequential(nn.GroupNorm(2, 4), conv(1, bias=False)),
}


@pytest.fixture(scope="module", params=[*LOADABLE, *UNLOADABLE])
def case(request):
    make = (LOADABLE | UNLOADABLE)[request.param]
    model = randomised(make())
    return (
        make,
        model,
        fold(model, leftover="affine", norm_affine=True, verify=False),
        request.param in LOADABLE,
    )


def test_the_unfolded_class_takes_the_weights_rightly_or_not_at_all(case, tmp_path):
    make, model, result, is_loadable = case
    result.save(tmp_path / "m.safetensors")
    for folded in (
        result.model,
        pickle.loads(pickle.dumps(result.model)),
        bnfold.load(tmp_path / "m.safetensors", make()),
    ):
        outer, state = Sequential(randomised(make())), Sequential(folded).state_dict()
        state = safetensors.torch.load(
            safetensors.torch.save({name: tensor.clone() for name, tensor in state.items()})
        )
        if is_loadable:
            outer.load_state_dict(state, strict=False)
            assert_same(model, outer, X)
            assert not (extra := state.keys() - outer.state_dict().keys()) or any(
                "bnfold" in key for key in extra
            )
            continue
        with pytest.raises(RuntimeError, match="size mismatch"):
            outer.load_state_dict(state, strict=False)
        with pytest.raises(RuntimeError, match="result_save_and_bnfold_load"):
            outer.load_state_dict(state)


def test_a_loader_that_skips_wrong_shapes_gives_no_numbers():
    blank, state = RepBlock().eval(), fold(randomised(RepBlock())).model.state_dict()
    shapes = {name: tensor.shape for name, tensor in blank.state_dict().items()}
    blank.load_state_dict(
        {name: item for name, item in state.items() if item.shape == shapes.get(name)}, strict=False
    )
    assert blank(X).isnan().all()


def test_a_folded_model_takes_folded_weights_only(case):
    _, model, result, _ = case
    bare = dict(result.model.named_parameters(remove_duplicate=False)) | dict(
        result.model.named_buffers()
    )
    for state in result.model.state_dict(), bare:
        twin = copy.deepcopy(result.model)
        for tensor in (*twin.parameters(), *twin.buffers()):
            tensor.data.zero_()
        twin.load_state_dict(state)
        assert_same(model, twin, X)
    if bare.keys() != model.state_dict().keys():
        with pytest.raises(bnfold.InputError, match="not folded"):
            twin.load_state_dict(model.state_dict(), strict=False)
        assert_same(model, twin, X)


@pytest.mark.parametrize("keep", [(), ("1", "4")])
def test_a_model_takes_its_own_weights_after_one_fold_or_two(keep):
    group_norms = [
        part for _ in range(2) for part in (nn.Tanh(), nn.GroupNorm(2, 4), conv(1, bias=False))
    ]
    model = randomised(Sequential(nn.Tanh(), bn(), conv(1), *group_norms))
    folded = fold(fold(model, norm_affine=True, keep=keep).model, norm_affine=True).model
    folded.load_state_dict(folded.state_dict())
    assert_same(model, folded, X)


def test_a_block_loads_as_the_whole_model_does():
    model, other, blank = (
        randomised(Sequential(Sequential(plain(), bn()), nn.Tanh())) for _ in range(3)
    )
    blank[0].load_state_dict(fold(model).model[0].state_dict(), strict=False)
    folded = fold(other).model
    folded[0].load_state_dict(blank[0].state_dict(), strict=False)  # the bias is only in the mean
    with pytest.raises(bnfold.InputError, match="not folded"):
        folded[0].load_state_dict(other[0].state_dict())
    assert_same(model, folded, X)


def test_folded_weights_may_have_been_stored_as_float16():
    model = randomised(Sequential(plain(), bn()))
    folded = fold(model).model
    folded.load_state_dict(
        {name: tensor.half().float() for name, tensor in folded.state_dict().items()}
    )
    assert_same(model, folded, X, tolerance=2e-3)


class Pretrained(Sequential):
    def save_pretrained(self, folder):
        folder.update(self.state_dict())


def test_save_pretrained_writes_the_unfolded_form_or_refuses():
    model, blank, folder = (
        randomised(Pretrained(plain(), bn())),
        Pretrained(plain(), bn()).eval(),
        {},
    )
    fold(model).model.save_pretrained(folder)
    blank.load_state_dict(folder)
    assert_same(model, blank, X)
    with pytest.raises(bnfold.InputError, match=r"result\.save"):
        fold(randomised(Pretrained(RepBlock()))).model.save_pretrained({})


class ConvNorm(nn.Module):
    """It built its layer without a bias, so its fusing code looks for none."""

    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.c, self.middle, self.b = plain(), middle(), bn()

    def forward(self, x):
        return self.b(self.middle(self.c(x)))

    def fuse(self):
        return Sequential(fused_without_bias(self.c, self.b), self.middle)

    def switch_to_deploy(self):
        assert isinstance(self.b, nn.BatchNorm2d)
        self.c, self.b = nn.utils.fuse_conv_bn_eval(self.c, self.b), nn.Identity()


def fused_without_bias(layer, norm):
    scale, fused = norm.weight / (norm.running_var + norm.eps).sqrt(), conv()
    fused.weight.data, fused.bias.data = (
        layer.weight * scale.view(-1, 1, 1, 1),
        norm.bias - norm.running_mean * scale,
    )
    return fused


def test_a_library_may_fuse_again():
    model = randomised(ConvNorm())
    folded = pickle.loads(pickle.dumps(fold(model).model)).double()
    model.double()
    assert_same(model, folded.fuse(), X.double())
    assert_same(model, nn.utils.fuse_conv_bn_eval(folded.c, folded.b), X.double())
    assert_same(model, folded, X.double())
    assert count("batch_norm", folded, X.double()) == 0
    folded.switch_to_deploy()
    assert_same(model, folded, X.double())


def test_fusing_that_could_lose_a_bias_is_refused():
    folded = fold(randomised(ConvNorm())).model
    with pytest.raises(bnfold.InputError, match="Skip this step"):
        fused_without_bias(folded.c, folded.b)
    assert not hasattr(folded.b, "running_mean")
    with pytest.raises(bnfold.InputError, match="Skip this step"):
        fold(randomised(ConvNorm(functools.partial(nn.AvgPool2d, 2)))).model.fuse()


class TakesBias(ConvNorm):
    def _shift(self, bias):
        scale = self.b.weight / (self.b.running_var + self.b.eps).sqrt()
        return self.b.bias + ((0 if bias is None else bias) - self.b.running_mean) * scale

    def shift(self):
        return self._shift(None if self.c.bias is None else self.c.bias.clone())


def test_fusing_code_that_is_handed_the_bias_adds_it_once():
    model = randomised(TakesBias())
    folded = fold(model).model
    for shift in folded.shift(), folded._shift(folded.c.bias), folded._shift(bias=folded.c.bias):
        torch.testing.assert_close(shift, model.shift())


class NamesStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.is_functional = bn(), False

    def forward(self, x):
        if self.is_functional:
            return F.batch_norm(
                x, self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias
            )
        return self.norm(x)


class PreActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.act, self.c = bn(), nn.ReLU(inplace=True), conv()

    def forward(self, x):
        return x + self.c(self.act(self.b(x)))


class Cheap(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.skip = conv(1), conv(), bn()

    def forward(self, x):
        x = self.first(x).tanh()
        return self.second(x) + self.skip(x)


class AroundCheap(nn.Module):
    """The merge takes the inner block apart, and leaves one of its layers."""

    def __init__(self):
        super().__init__()
        self.inner = Cheap()

    def forward(self, x):
        pooled = F.max_pool2d(F.pad(x, (1, 1, 1, 1), value=float("-inf")), 3, 1)
        return torch.cat(
            [F.avg_pool2d(self.inner(x) + pooled, 2), F.avg_pool2d(x, 2).clamp(max=0.5)], 1
        ).flatten(1)


@pytest.mark.parametrize("block", [NamesStatistics, PreActivation, AroundCheap])
def test_script(block):
    model = randomised(
        Sequential(plain(), block(), conv(1) if block is PreActivation else nn.Tanh()),
        negative=False,
    )
    result = fold(model)
    assert not result.report.kept
    assert_same(model, torch.jit.script(result.model), X)


def test_a_parent_may_normalise_with_the_statistics():
    model = randomised(Sequential(plain(), NamesStatistics()))
    folded = fold(model).model
    folded[1].is_functional = True
    assert_same(model, folded, X)
    with pytest.raises(bnfold.InputError, match="Skip this step"):
        fused_without_bias(folded[0], folded[1].norm)


def test_locks_are_shared_and_other_obstacles_are_named():
    model = randomised(pair(lambda m, x: m.b(m.c(x)), serving={"lock": threading.Lock()}))
    assert fold(model).model.serving["lock"] is model.serving["lock"]
    model.c.batches = [(x for x in [X])]
    with pytest.raises(bnfold.InputError, match=r"'c\.batches\[0\]' cannot be copied"):
        fold(model)


def test_a_model_that_fuses_itself_is_counted_as_it_is_returned():
    class Fusing(ConvNorm):
        def forward(self, x):
            if isinstance(self.b, nn.BatchNorm2d):
                self.switch_to_deploy()
            return self.c(x)

    result = bnfold.fold(randomised(Fusing()), (X,), bench=False)
    assert result.report.batch_norms.after == 1 and isinstance(result.model.b, nn.BatchNorm2d)
    assert "fuses itself" in result.report.warnings[0]


def test_blocks_that_share_an_activation_are_all_merged(tmp_path):
    def make():
        blocks = [RepBlock() for _ in range(3)]
        blocks[1].act = blocks[2].act = blocks[0].act
        return Sequential(*blocks)

    model = randomised(make())
    fold(model).save(tmp_path / "m.safetensors")
    loaded = bnfold.load(tmp_path / "m.safetensors", make())
    assert count("conv", loaded, X) == 3
    assert_same(model, loaded, X)


def test_a_shared_layer_is_copied_only_if_that_removes_a_norm():
    assert not fold(randomised(held_twice())).report.kept
    layer, norm = conv(), bn()
    folded = fold(randomised(Sequential(layer, norm, nn.Tanh(), layer, norm))).model
    assert folded[0] is folded[3] and count("batch_norm", folded, X) == 0
    assert reasons(fold(randomised(held_twice()), keep="1.0")) == ["shared-layer"] * 2


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_pointwise_layer_loses_its_dilation(is_exported):
    model = randomised(Sequential(conv(1, dilation=2, bias=False), bn(), conv(dilation=2), bn()))
    folded = bnfold.fold(
        torch.export.export(model, (X,)).module() if is_exported else model, (X,), bench=False
    ).model
    assert_same(model, folded, X)
    if is_exported:
        convolutions = folded.graph.find_nodes(
            op="call_function", target=torch.ops.aten.conv2d.default
        )
        assert [list(node.args[5]) for node in convolutions] == [[1, 1], [2, 2]]
    else:
        assert (folded[0].dilation, folded[2].dilation) == ((1, 1), (2, 2))


def test_the_module_of_an_exported_program_keeps_its_sizes():
    model = randomised(Net(lambda m, x: {"y": m.block(x)}, block=RepBlock()))
    program = torch.export.export(
        model, (X,), dynamic_shapes=({0: torch.export.Dim("batch", max=16)},)
    )
    result = bnfold.fold(program.module(), (X[:1],), bench=False)
    assert isinstance(result.model, torch.fx.GraphModule) and count("conv", result.model, X) == 1
    assert_same(model, result.model, torch.randn(5, *IMAGE[1:]))
    with pytest.raises(AssertionError, match="16"):
        result.model(torch.randn(17, *IMAGE[1:]))
