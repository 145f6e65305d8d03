"""The model behind folded.pt and whole.safetensors, which every later release must still load.

Change neither these classes nor the files. With release c8871d0 of bnfold on the path,
they were written by `python -c "from tests.torch.checkpoints import pickled; pickled.write()"`.
"""

import torch
from torch import nn

import bnfold
from tests.torch.checkpoints.version_1 import FOLDER, Block, with_numbers


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Whole(nn.Module):
    """Its fold holds each class of bnfold.torch.modules."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Conv2d(2, 2, 1), NormAct(2)
        )
        self.block = Block()
        self.stuck = nn.Sequential(nn.Tanh(), nn.BatchNorm2d(2), nn.Tanh())
        self.left, self.right = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        x = self.stuck(self.block(self.stem(x)))
        return self.left(x) + self.right(x)


@torch.no_grad()
def write():
    x = torch.randn(2, 1, 6, 6)
    result = bnfold.fold(with_numbers(Whole()), (x,), leftover="affine")
    result.save(FOLDER / "whole.safetensors")
    torch.save({"model": result.model, "input": x, "output": result.model(x)}, FOLDER / "folded.pt")
