"""What `bnfold watch` adds to a ResNet-18 training step.

    OMP_NUM_THREADS=1 python benchmarks/watch_cost.py        needs torchvision

Each round has one watched step and two plain ones, in changing order, timed in CPU seconds. The figure is the median
ratio within a round, and the second plain step shows the noise. All run in one process, where the watcher is put in and
taken out, because two plain processes can differ by 15%.

The watcher's work does not depend on the size of tensors. So the first row cuts every layer to three channels, which
leaves the same calls and almost no arithmetic, and shows the added time clear of the noise.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torchvision
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

from bnfold.torch.mode_checks.watcher import install
from bnfold.torch.model.private import RUN_BACKWARD
from bnfold.watch.record import read_records

SIZES = (
    (2, 32, 600, True),
    (32, 32, 45, False),
    (8, 224, 15, False),
)  # batch, image side, rounds, cut


def unwatched() -> ExitStack:
    stack = ExitStack()
    for owner, name in (nn.Module, "__call__"), (nn.Module, "train"), RUN_BACKWARD:
        stack.enter_context(patch.object(owner, name, getattr(owner, name).__wrapped__))
    stack.enter_context(patch.dict(_global_optimizer_post_hooks, clear=True))
    return stack


def compare(batch: int, side: int, rounds: int, is_cut: bool) -> None:
    model = torchvision.models.resnet18()
    if is_cut:
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.data = tensor.data[(slice(3),) * min(tensor.dim(), 2)].clone()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(3, (batch,))

    def step(is_watched: bool) -> float:
        with nullcontext() if is_watched else unwatched():
            start = time.process_time()
            model.train()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            return time.process_time() - start

    step(is_watched=True)  # warm up
    times = [
        {turn % 3: step(turn % 3 == 2) for turn in range(first, first + 3)}
        for first in range(rounds)
    ]
    plain = statistics.median(row[0] for row in times)
    noise, cost = (statistics.median(row[index] / row[0] for row in times) - 1 for index in (1, 2))
    size = f"{batch} × {side}², {'cut' if is_cut else 'whole'}"
    print(
        f"{size:16} step {plain * 1000:6.1f} ms   watched {cost:+.1%}   plain again {noise:+.1%}",
        flush=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        for size in SIZES:
            compare(*size)
        (record,) = read_records(Path(folder))
        assert record.fault is None and any(seen.with_gradient for seen in record.seen), (
            "nothing was watched"
        )
