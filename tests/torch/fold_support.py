"""Small models with random statistics, and a judge of folds that does not rely on bnfold's own verification."""

import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bnfold

IMAGE = (2, 4, 8, 8)


class Net(nn.Module):
    """`body(self, x)` is its forward; the parts are its modules and parameters."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


class FrozenNorm(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.1)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(
            1, -1, 1, 1
        )


class NormAct(nn.BatchNorm2d):
    def __init__(self, channels=4):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        x = nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        )
        return self.act(self.drop(x))


class RepBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.point = (
            nn.Sequential(conv(bias=False), bn()),
            nn.Sequential(conv(1, bias=False), bn()),
        )
        self.identity, self.act = bn(), nn.ReLU(inplace=True)

    def forward(self, image):
        total = self.dense(image)
        total += self.point(image)
        return self.act(total + self.identity(image))


def conv(kernel=3, **options):
    return nn.Conv2d(4, 4, kernel, **{"padding": kernel // 2, **options})


def bn(**options):
    return nn.BatchNorm2d(4, **options)


def pair(body, **parts):
    return Net(body, **{"c": conv(), "b": bn(), **parts})


class Headed(nn.Module):
    """Puts a layer after each result of a model, whose own layers are then not the last ones."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.head = nn.Linear(1, 1)
        self.train(inner.training)

    def forward(self, *args):
        return [self.head(each.tanh().unsqueeze(-1)) for each in tree_leaves(self.inner(*args))]


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


@torch.no_grad()
def randomised(model, negative=True):
    """In eval mode. A fresh norm is the identity, and would hide every fault."""
    norms = nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm
    for module in model.modules():
        if isinstance(module, norms):
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                if name in ("weight", "running_var"):
                    tensor.uniform_(0.5, 1.5)
                elif tensor.is_floating_point():
                    tensor.normal_(0, 0.5)
                if name == "weight" and negative:
                    tensor.view(-1)[-1] *= -1
    return model.eval()


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def count(word, model, *args):
    """How many operators with this word in their name the model runs."""
    given = [arg.clone() for arg in args]
    with torch.inference_mode(), Census() as census:
        model(*given)
    return sum(word in name for name in census.names)


@torch.no_grad()
def assert_same(first, second, *args, tolerance=2e-5):
    given = [[arg.clone() for arg in args] for _ in range(2)]
    expected, actual = tree_leaves(first(*given[0])), tree_leaves(second(*given[1]))
    for wanted, got in zip(expected + given[0], actual + given[1], strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def fold(model, shape=IMAGE, others=(), **options):
    """Fold, and check on unseen inputs that the result is right and the source untouched."""
    state = copy.deepcopy(dict(model.named_parameters()) | dict(model.named_buffers()))
    result = bnfold.fold(model, (torch.randn(shape),), bench=False, **options)
    torch.testing.assert_close(
        dict(model.named_parameters()) | dict(model.named_buffers()), state, rtol=0, atol=0
    )
    assert type(result.model) is type(model) or (
        "_folded" in result.model._modules and isinstance(result.model, type(model))
    )
    for other in (shape[0] + 3, *shape[1:]), *others:
        assert_same(model, result.model, torch.randn(other))
    return result


def reasons(result):
    return [kept.reason for kept in result.report.kept]
