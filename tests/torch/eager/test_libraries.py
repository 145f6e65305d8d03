"""What model libraries do with a folded module: the same numbers, or a clear error."""

import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Net,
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


def held_twice():
    shared = plain()
    return Sequential(*(Sequential(shared, bn(), nn.Tanh()) for _ in range(2)))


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


def test_a_librarys_own_fusing_does_nothing():
    model = randomised(ConvNorm())
    folded = pickle.loads(pickle.dumps(fold(model).model))
    assert folded.fuse() is folded
    folded.switch_to_deploy()
    assert_same(model, folded, X)


def test_other_fusing_code_is_refused():
    folded = fold(randomised(ConvNorm())).model
    for fuse in fused_without_bias, nn.utils.fuse_conv_bn_eval:
        with pytest.raises(bnfold.InputError, match="Skip this step"):
            fuse(folded.c, folded.b)


def test_a_layer_before_a_norm_that_stays_gets_no_bias():
    model = randomised(Sequential(nn.Tanh(), bn(), conv(1, bias=False), bn(), nn.Tanh(), conv()))
    folded = fold(model, keep="3").model
    assert folded[2].bias is None


class Pretrained(Sequential):
    def save_pretrained(self, folder):
        folder.update(self.state_dict())


def test_save_pretrained_is_refused():
    with pytest.raises(bnfold.InputError, match=r"result\.save"):
        fold(randomised(Pretrained(plain(), bn()))).model.save_pretrained({})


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


@pytest.mark.parametrize("block", [NamesStatistics, AroundCheap])
def test_script(block):
    model = randomised(Sequential(plain(), block(), nn.Tanh()), negative=False)
    result = fold(model)
    assert bool(result.report.merged) == (block is AroundCheap)
    assert_same(model, torch.jit.script(result.model), X)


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
