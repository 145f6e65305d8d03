"""The models behind the release_2.* files, which every later release must still open.

Change neither these classes nor the files. With release 8676088 of bnfold on the path, they were
written by `python -c "from tests.torch.checkpoints import release_2; release_2.write()"`.
"""

import torch
from torch import nn

import bnfold
from tests.torch.checkpoints.version_1 import FOLDER, Block, with_numbers


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(2)

    def forward(self, x):
        return self.norm(self.conv(x)).tanh()

    def fuse(self):
        self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
        self.norm = nn.Identity()
        return self


class Library(nn.Module):
    """New and old biases, a merge, a shared layer, a fold across blocks, and library methods."""

    def __init__(self):
        super().__init__()
        self.pair = Pair()
        self.biased = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh())
        self.block = Block()
        self.inner = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1, bias=False))
        self.outer = nn.BatchNorm2d(2)

    def forward(self, x):
        return self.outer(self.inner(self.block(self.biased(self.pair(x)))))

    def save_pretrained(self, folder):
        folder.update(self.state_dict())


class Shared(nn.Sequential):
    def __init__(self):
        layer = nn.Conv2d(2, 2, 1)
        super().__init__(*(nn.Sequential(layer, nn.BatchNorm2d(2), nn.Tanh()) for _ in range(2)))


class Tokens(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(6), nn.Linear(6, 6, bias=False), nn.Tanh(), nn.Linear(6, 2))


MODELS = {"library": Library, "shared": Shared, "tokens": Tokens}


@torch.no_grad()
def write():
    x = torch.randn(2, 2, 6, 6)
    stored = {"input": x}
    for name, make in MODELS.items():
        result = bnfold.fold(with_numbers(make()), (x,), norm_affine=True)
        result.save(FOLDER / f"release_2.{name}.safetensors")
        model = result.model
        stored[name] = {"model": model, "state": model.state_dict(), "output": model(x)}
    torch.save(stored, FOLDER / "release_2.pt")
