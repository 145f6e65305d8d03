"""Time eager PyTorch on the CPU after bnfold, torch.fx's fuser and timm's reparameterize_model.

    python benchmarks/torch_speed.py [--seconds S] [--positive] [NAME ...]

Prints Markdown, and how long the fold itself takes. All versions of a model run in turn, on one
thread, in an order that is shuffled each round.
"""

import argparse
import copy
import random
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
import zoo
from timm.utils import reparameterize_model
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch_sweep import error, print_header, print_row, run

import bnfold

MIN_ROUNDS = 11
TOOLS = {
    "bnfold": lambda model, x: bnfold.fold(model, (x,), bench=False).model,
    "torch.fx": lambda model, _x: fuse(copy.deepcopy(model)),
    "timm": lambda model, _x: reparameterize_model(model).eval(),
}


def interleaved(jobs: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """The CPU time of each call of each job. Other work on the machine disturbs that least."""
    for job in [*jobs.values()] * 2:
        job()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    order = list(jobs)
    shuffler = random.Random(0)
    deadline = time.perf_counter() + seconds
    while len(times[order[0]]) < MIN_ROUNDS or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            start = time.process_time()
            jobs[name]()
            times[name].append(time.process_time() - start)
    return times


def speedup(before: list[float], after: list[float]) -> float:
    return statistics.median(first / second for first, second in zip(before, after, strict=True))


def row(name: str, seconds: float, negative_share: float) -> list[str]:
    model, x = zoo.build(name, negative_share)
    versions: dict[str, nn.Module] = {"source": model}
    for tool, convert in TOOLS.items():
        try:
            versions[tool] = convert(model, x)
        except Exception:
            if tool == "bnfold":
                raise
    times = interleaved({tool: partial(version, x) for tool, version in versions.items()}, seconds)
    unseen = torch.randn_like(x)
    expected, census = run(model, unseen)
    cells = [name, f"{1e3 * statistics.median(times['source']):.1f}", str(census.norms)]
    for tool in TOOLS:
        if tool in versions:
            actual, census = run(versions[tool], unseen)
            gap = error(expected[:1], actual[:1])
            gain = speedup(times["source"], times[tool])
            cells.append(f"{gain:.2f}×, {census.norms} left, {gap:.0e}")
        else:
            cells.append("fails")
    return cells


def own_time(seconds: float) -> str:
    model, x = zoo.build("resnet50")
    jobs = {
        "bnfold": lambda: bnfold.fold(model, (x,), verify=False),
        "freeze": lambda: torch.jit.freeze(torch.jit.trace(model, (x,))),
        "unchecked": lambda: torch.jit.freeze(torch.jit.trace(model, (x,), check_trace=False)),
    }
    ours, theirs, unchecked = map(statistics.median, interleaved(jobs, seconds).values())
    return (
        f"Folding resnet50 with verify=False takes {ours:.2f} s. torch.jit.trace and freeze "
        f"take {theirs:.2f} s, or {unchecked:.2f} s with check_trace=False."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=zoo.NETWORKS, metavar="NAME")
    parser.add_argument("--seconds", type=float, default=8, help="timing budget for each network")
    parser.add_argument(
        "--positive", action="store_true", help="give no BatchNorm a negative scale"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("Each tool's cell: speed-up, BatchNorms left, error.\n")
    print_header("Network", "Unfolded ms", "BatchNorms", *TOOLS)
    for name in options.names:
        print_row(*row(name, options.seconds, 0 if options.positive else 0.05))
    if "resnet50" in options.names:
        print(f"\n{own_time(options.seconds)}")


if __name__ == "__main__":
    main()
