"""The models behind the checkpoints in this folder, which every later release must still load.

Change neither these classes nor the files. They were written by
`python -m tests.torch.checkpoints.version_1`.
"""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import bnfold

FOLDER = Path(__file__).parent


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2))
        self.skip = nn.BatchNorm2d(2)

    def forward(self, x):
        return torch.relu(self.wide(x) + self.skip(x))


class Images(nn.Module):
    """A fold into a parametrized layer, a merge, a leftover convolution, and tied weights."""

    def __init__(self):
        super().__init__()
        first = nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 2, 3, bias=False))
        self.stem = nn.Sequential(first, nn.BatchNorm2d(2), nn.Tanh())
        self.block = Block()
        self.stuck = nn.Sequential(nn.Tanh(), nn.BatchNorm2d(2), nn.Tanh())
        self.head = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1))
        self.head[2].weight = self.head[0].weight

    def forward(self, x):
        return self.head(self.stuck(self.block(self.stem(x))))


class Vectors(nn.Module):
    """A program in the root, with a new bias, merged linear layers and a leftover norm."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.empty(3, 3))
        self.left, self.right = nn.Linear(3, 3), nn.Linear(3, 3)
        self.first, self.second, self.stuck = (nn.BatchNorm1d(3) for _ in range(3))

    def forward(self, x):
        x = self.first(F.linear(x, self.matrix)).tanh()
        return self.stuck((self.second(self.left(x)) + self.right(x)).tanh())


@torch.no_grad()
def with_numbers(model):
    """From a formula, since a random generator's numbers may change between releases of PyTorch."""
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            wave = torch.sin(torch.arange(tensor.numel()) * 1.7 + sum(name.encode())).view(
                tensor.shape
            )
            tensor.copy_(wave + 1.5 if name.endswith("running_var") else wave)
    return model.eval()


CASES = {"images": (Images, (2, 1, 6, 6), "conv"), "vectors": (Vectors, (4, 3), "affine")}

if __name__ == "__main__":
    for name, (make, shape, leftover) in CASES.items():
        model = with_numbers(make()).to(memory_format=torch.channels_last)
        bnfold.fold(model, (torch.randn(shape),), leftover=leftover).save(
            FOLDER / f"{name}.safetensors"
        )
