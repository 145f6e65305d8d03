"""Time two callables against each other."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from bnfold.report.types import Timing

BUDGET_SECONDS = 2.0
"""The time to spend on one model, over all runtime settings."""
MIN_ROUNDS = 7
MAX_ROUNDS = 200
_SHORTEST_SAMPLE = 1e-3  # quicker calls are repeated, to rise above the clock's own noise
_RESAMPLES = 1000

Run = Callable[[], object]


def time_pair(before: Run, after: Run, setting: str, seconds: float = BUDGET_SECONDS) -> Timing:
    """Interleave the two, swapping their order each round, so that drift and cache effects hit both alike.

    Each callable must return only when its work is done.
    """
    deadline = time.perf_counter() + seconds
    repeats = _warm_up(before, after)
    runs: tuple[list[float], list[float]] = [], []
    while len(runs[0]) < MIN_ROUNDS or (
        len(runs[0]) < MAX_ROUNDS and time.perf_counter() < deadline
    ):
        for side in (0, 1) if len(runs[0]) % 2 else (1, 0):
            runs[side].append(_seconds((before, after)[side], repeats))
    return summarise_runs(*runs, setting)


def time_alone(run: Run) -> list[float]:
    """Time one callable by itself, for models too large to load side by side."""
    repeats = _warm_up(run)
    return [_seconds(run, repeats) for _ in range(MIN_ROUNDS)]


def _warm_up(*runs: Run) -> int:
    for run in runs:
        run()
    return max(1, int(_SHORTEST_SAMPLE / max(min(_seconds(run, 1) for run in runs), 1e-7)))


def _seconds(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def summarise_runs(before: Sequence[float], after: Sequence[float], setting: str) -> Timing:
    """The ratio of the medians, with a bootstrap interval that resamples whole rounds."""
    milliseconds = 1e3 * np.array([before, after])
    medians = np.median(milliseconds, axis=1)
    rounds = np.random.default_rng(0).integers(len(before), size=(_RESAMPLES, len(before)))
    resampled = np.median(milliseconds[:, rounds], axis=2)
    low, high = map(float, np.quantile(resampled[0] / resampled[1], [0.025, 0.975]))
    return Timing(
        setting=setting,
        before_ms=float(medians[0]),
        after_ms=float(medians[1]),
        speedup=float(medians[0] / medians[1]),
        interval=(low, high),
        verdict="faster" if low > 1 else "slower" if high < 1 else "no measurable change",
        before_runs_ms=tuple(milliseconds[0].round(5).tolist()),
        after_runs_ms=tuple(milliseconds[1].round(5).tolist()),
    )
