"""What watching adds to a ResNet-18 training step.

    OMP_NUM_THREADS=1 python benchmarks/watch_cost.py        needs torchvision

Each round has one watched step and two plain ones, in changing order, timed in CPU seconds. The
figure is the median ratio within a round, and the second plain step shows the noise. All run in one
process, with the hooks taken out for the plain steps, because two processes can differ by 15%.

The watcher's work does not depend on the size of tensors. So the first row cuts every layer to
three channels, which leaves the same calls and almost no arithmetic, and shows the added time.
"""

import statistics
import time
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import torch
import torchvision
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import bnfold
from bnfold.mode_checks.private import RUN_BACKWARD

# The batch size, the side of an image, the number of rounds, and whether the layers are cut.
SIZES = (2, 32, 300, True), (32, 32, 45, False), (8, 224, 15, False)


def unwatched():
    stack = ExitStack()
    for owner, name in (nn.Module, "__call__"), (nn.Module, "train"), RUN_BACKWARD:
        stack.enter_context(patch.object(owner, name, getattr(owner, name).__wrapped__))
    stack.enter_context(patch.dict(_global_optimizer_post_hooks, clear=True))
    return stack


def compare(batch, side, rounds, is_cut):
    model = torchvision.models.resnet18()
    if is_cut:
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.data = tensor.data[(slice(3),) * min(tensor.dim(), 2)].clone()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    images = torch.randn(batch, 3, side, side)
    labels = torch.randint(3, (batch,))

    def step(kind):
        with nullcontext() if kind == "watched" else unwatched():
            start = time.process_time()
            model.train()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            return time.process_time() - start

    step("watched")  # warm up
    kinds = ["plain", "again", "watched"]
    times = []
    for _ in range(rounds):
        times.append({kind: step(kind) for kind in kinds})
        kinds.append(kinds.pop(0))
    plain = statistics.median(row["plain"] for row in times)
    cost = statistics.median(row["watched"] / row["plain"] for row in times) - 1
    noise = statistics.median(row["again"] / row["plain"] for row in times) - 1
    size = f"{batch} × {side}², {'cut' if is_cut else 'whole'}"
    print(f"{size:16} step {plain * 1000:6.1f} ms   watched {cost:+.1%}   plain again {noise:+.1%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with bnfold.watch() as watched:
        for size in SIZES:
            compare(*size)
    steps = sum(rounds + 1 for _, _, rounds, _ in SIZES)
    assert f"0 findings in {steps} model calls and {steps} optimizer steps" in watched.summary
