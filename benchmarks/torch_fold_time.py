"""How long folding a module takes, and how that grows with the number of blocks.

    python benchmarks/torch_fold_time.py

Prints CPU seconds on one thread, the best of three. To compare with another commit, run it with
that checkout on PYTHONPATH.
"""

import time
import warnings

import timm
import torch
from torch import nn

import bnfold


class Branches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wide = pair(3)
        self.narrow = pair(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.wide(x) + self.narrow(x)).tanh()


def pair(kernel: int = 3) -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 4, kernel, padding=kernel // 2), nn.BatchNorm2d(4))


def plain_block() -> nn.Module:
    return nn.Sequential(*pair(), nn.Tanh())


def seconds(model: nn.Module, shape: tuple[int, ...], verify: bool) -> float:
    model.eval()
    example = torch.randn(shape)
    times = []
    for _ in range(3):
        start = time.process_time()
        result = bnfold.fold(model, (example,), verify=verify, bench=False)
        times.append(time.process_time() - start)
    assert result.report.batch_norms.after == 0
    return min(times)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in "resnet50", "mobileone_s0":
        model = timm.create_model(name)
        alone, verified = (seconds(model, (1, 3, 224, 224), verify) for verify in (False, True))
        print(f"{name}: {alone:.2f} s, verified {verified:.2f} s", flush=True)
    for make in plain_block, Branches:
        models = [nn.Sequential(*(make() for _ in range(count))) for count in (100, 1000)]
        few, many = (seconds(model, (1, 4, 8, 8), verify=True) for model in models)
        print(f"{make.__name__}: 100 take {few:.2f} s, 1,000 {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
