"""Small models for the PyTorch tests, and checks that do not rely on bnfold's own verification."""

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
    """A BatchNorm in plain arithmetic, as detection models have it."""

    def __init__(self, channels=4):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.1)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        scaled = x * scale.view(1, -1, 1, 1)
        return scaled + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)


class NormAct(nn.BatchNorm2d):
    """A BatchNorm that holds its activation, as timm's does."""

    def __init__(self, channels=4):
        super().__init__(channels)
        self.drop = nn.Identity()
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        x = nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        )
        return self.act(self.drop(x))


class RepBlock(nn.Module):
    """Three branches that merge into one convolution, as in RepVGG."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(conv(bias=False), bn())
        self.point = nn.Sequential(conv(1, bias=False), bn())
        self.identity = bn()
        self.act = nn.ReLU(inplace=True)

    def forward(self, image):
        total = self.dense(image)
        total += self.point(image)
        return self.act(total + self.identity(image))


class Classifier(nn.Module):
    """One BatchNorm folds, three merge with their branches, and one must stay."""

    def __init__(self, width=3, stride=1, activation=nn.Tanh):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, stride, bias=False), bn(), activation())
        self.block = RepBlock()
        self.stuck = nn.Sequential(nn.Tanh(), bn(), nn.Tanh())
        self.head = nn.Linear(4, width)

    def forward(self, x):
        return self.head(self.stuck(self.block(self.stem(x))).mean((2, 3)))


def conv(kernel=3, **options):
    return nn.Conv2d(4, 4, kernel, **{"padding": kernel // 2, **options})


def bn(**options):
    return nn.BatchNorm2d(4, **options)


def pair(body, **parts):
    """A `Net` that has a convolution `c` and a BatchNorm `b`."""
    return Net(body, **{"c": conv(), "b": bn(), **parts})


class Headed(nn.Module):
    """Puts a layer after each result of a model.

    No BatchNorm folds forward into a module's last layer. A test of such a fold, or of why it must
    not be made, needs this wrapper, or it passes whatever the code does.
    """

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.head = nn.Linear(1, 1)
        self.train(inner.training)

    def forward(self, *args):
        return [self.head(each.tanh().unsqueeze(-1)) for each in tree_leaves(self.inner(*args))]


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def data(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tensors_of(module, recurse=True):
    return dict(module.named_parameters("", recurse)) | dict(module.named_buffers("", recurse))


@torch.no_grad()
def randomised(model, negative=True):
    """In eval mode, with random norms. A fresh norm is the identity, and would hide every fault."""
    norms = nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm
    for module in model.modules():
        if isinstance(module, norms):
            for name, tensor in tensors_of(module, recurse=False).items():
                if name in ("weight", "running_var"):
                    tensor.uniform_(0.5, 1.5)
                elif tensor.is_floating_point():
                    tensor.normal_(0, 0.5)
                if name == "weight" and negative:
                    tensor.view(-1)[-1] *= -1
    return model.eval()


@torch.no_grad()
def trained(model, seed=0):
    """In eval mode, with every weight drawn from the seed, so that a second call gives the same."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.3)
        elif tensor.is_floating_point():
            spread = 0.8 if tensor.dim() == 1 else 0.3
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * spread)
    return model.eval()


class Census(TorchDispatchMode):
    """Lists the operators that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # the default imports the compiler, which takes seconds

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
    """Check that two models give the same results, and write the same into their arguments."""

    def run(model):
        given = [arg.clone() for arg in args]
        return tree_leaves(model(*given)) + given

    for expected, actual in zip(run(first), run(second), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def fold(model, shape=IMAGE, others=(), **options):
    """Fold, and check that the source is untouched and the result right, also at `others` sizes."""
    before = copy.deepcopy(tensors_of(model))
    result = bnfold.fold(model, (torch.randn(shape),), bench=False, **options)
    torch.testing.assert_close(tensors_of(model), before, rtol=0, atol=0)
    assert isinstance(result.model, type(model))
    assert type(result.model).__name__ == type(model).__name__
    larger_batch = (shape[0] + 3, *shape[1:])
    for other in larger_batch, *others:
        assert_same(model, result.model, torch.randn(other))
    return result


def reasons(result):
    return [kept.reason for kept in result.report.kept]
