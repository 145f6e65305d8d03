"""Small models for the tests of files, exported programs and mode checks."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class Lambda(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(conv(bias=False), norm())
        self.narrow = nn.Sequential(conv(1, bias=False), norm())
        self.skip = norm()

    def forward(self, x):
        return torch.relu(self.wide(x) + self.narrow(x) + self.skip(x))


class Net(nn.Module):
    """One BatchNorm folds, three merge with their branches, and one must stay."""

    def __init__(self, width=3, stride=1, activation=nn.Tanh):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, stride, bias=False), norm(), activation())
        self.block = Branches()
        self.stuck = nn.Sequential(nn.Tanh(), norm(), nn.Tanh())
        self.head = nn.Linear(4, width)

    def forward(self, x):
        return self.head(self.stuck(self.block(self.stem(x))).mean((2, 3)))


def conv(kernel=3, **options):
    return nn.Conv2d(4, 4, kernel, **{"padding": kernel // 2, **options})


def norm(**options):
    return nn.BatchNorm2d(4, **options)


@torch.no_grad()
def trained(model, seed=0):
    """In eval mode, with seeded numbers that no fresh layer has, and some negative scales."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.3)
        elif tensor.is_floating_point():
            tensor.copy_(
                torch.randn(tensor.shape, generator=generator) * (0.8 if tensor.dim() == 1 else 0.3)
            )
    return model.eval()


def data(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def assert_same(first, second, x):
    for expected, actual in zip(
        tree_leaves(first(x.clone())), tree_leaves(second(x.clone())), strict=True
    ):
        assert expected.shape == actual.shape
        assert (expected - actual).abs().max() <= 2e-5 * expected.abs().max()
