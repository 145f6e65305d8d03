"""Time two callables against each other, also on a machine that is busy with other work.

The two take turns. Each round gives one ratio of their times, so a slow spell of the machine hits
both sides of a ratio alike. The speed-up is the median ratio. Rounds go on until its 95% interval
is tight, or the budget is spent.

Work on one thread is timed by that thread's CPU time, which stands still while another program has
the core. Work on several threads or on an accelerator can only be timed by the wall clock.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from bnfold.report.types import Timing

BUDGET_SECONDS = 4.0
"""The most measured time to spend on one pair, once it has had `MIN_ROUNDS`."""
LIMIT_SECONDS = 30.0
"""No round starts after this much wall-clock time, however few rounds there are."""
MIN_ROUNDS = 7
MAX_ROUNDS = 400

# Two copies of one model can differ by this share, by the chance placement of memory and threads.
_CPU_TIME_MARGIN = 0.02
_WALL_CLOCK_MARGIN = 0.05
_SHORTEST_SAMPLE = 1e-3  # seconds; quicker calls are repeated, to rise above the clock's own noise

Run = Callable[[], object]
Clock = Callable[[], float]


def threads_label(threads: int) -> str:
    """Words for a `Timing.setting`: "one thread" or "4 threads"."""
    return "one thread" if threads == 1 else f"{threads} threads"


def time_pair(before: Run, after: Run, setting: str, on_one_thread: bool = False) -> Timing:
    """Measure how much faster `after` runs than `before`.

    Args:
        before, after: The calls to compare. Each must return only when its work is done.
        setting: How they run, in words, for the report.
        on_one_thread: Whether the calling thread does all the work, so that its CPU time counts.
    """
    clock = _clock(on_one_thread)
    margin = _WALL_CLOCK_MARGIN if clock is time.perf_counter else _CPU_TIME_MARGIN
    deadline = time.perf_counter() + LIMIT_SECONDS
    repeats = min(_warm_up(before), _warm_up(after))
    first: list[float] = []
    second: list[float] = []
    while len(first) < MAX_ROUNDS:
        turns = [(before, first), (after, second)]
        if len(first) % 2:  # alternate who goes first, since that affects the caches
            turns.reverse()
        for run, samples in turns:
            samples.append(_seconds(run, repeats, clock))
        if time.perf_counter() > deadline:
            break
        if len(first) >= MIN_ROUNDS:
            low, high = _interval(np.divide(first, second))
            spent = repeats * (sum(first) + sum(second))
            if high / low <= 1 + margin or spent > BUDGET_SECONDS:
                break
    return summarise_runs(first, second, setting, margin)


def time_alone(run: Run, on_one_thread: bool) -> list[float]:
    """The seconds of each of a few calls, for a model too large to load beside another."""
    deadline = time.perf_counter() + LIMIT_SECONDS / 2
    clock = _clock(on_one_thread)
    repeats = _warm_up(run)
    samples = [_seconds(run, repeats, clock)]
    while len(samples) < MIN_ROUNDS and time.perf_counter() < deadline:
        samples.append(_seconds(run, repeats, clock))
    return samples


def summarise_runs(
    before: Sequence[float],
    after: Sequence[float],
    setting: str,
    margin: float = _WALL_CLOCK_MARGIN,
) -> Timing:
    """Give a verdict on the seconds of each round. A ratio within `margin` of 1 is no change."""
    rounds = min(len(before), len(after))
    before_ms = 1e3 * np.array(before[:rounds])
    after_ms = 1e3 * np.array(after[:rounds])
    ratios = before_ms / after_ms
    low, high = _interval(ratios)

    verdict: Literal["faster", "slower", "no measurable change", "inconclusive"] = "inconclusive"
    reason = None
    if rounds < MIN_ROUNDS:
        reason = (
            f"only {rounds} of {MIN_ROUNDS} rounds fit in {LIMIT_SECONDS:.0f} seconds. "
            "Give smaller inputs or more threads"
        )
    elif low > 1 + margin:
        verdict = "faster"
    elif high < 1 / (1 + margin):
        verdict = "slower"
    elif max(high, 1 / low) <= 1 + 2 * margin:
        verdict = "no measurable change"
    else:
        reason = (
            f"the times still varied too much after {rounds} rounds. "
            "Stop other work on this machine, and time again"
        )
    return Timing(
        setting=setting,
        before_ms=float(np.median(before_ms)),
        after_ms=float(np.median(after_ms)),
        speedup=float(np.median(ratios)),
        interval=(low, high),
        verdict=verdict,
        reason=reason,
        before_runs_ms=tuple(before_ms.round(5).tolist()),
        after_runs_ms=tuple(after_ms.round(5).tolist()),
    )


def _interval(ratios: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The 95% interval of the median, whatever the distribution.

    How many of n ratios lie under the true median is binomial, with a deviation of sqrt(n) / 2.
    """
    ordered = np.sort(ratios)
    count = len(ordered)
    outside = max(0, math.floor((count - 1.96 * math.sqrt(count) - 1) / 2))
    return float(ordered[outside]), float(ordered[-1 - outside])


def _clock(on_one_thread: bool) -> Clock:
    # Windows counts a thread's time in ticks of 16 ms, which is longer than most calls.
    if on_one_thread and sys.platform != "win32":
        return time.thread_time
    return time.perf_counter


def _warm_up(run: Run) -> int:
    """Let the call allocate its memory. Returns how many calls make one sample."""
    seconds = _seconds(run, 1, time.perf_counter)
    if seconds < 1:  # a first call can take many times as long as the next
        seconds = _seconds(run, 1, time.perf_counter)
    return math.ceil(_SHORTEST_SAMPLE / seconds)


def _seconds(run: Run, repeats: int, clock: Clock) -> float:
    start = clock()
    for _ in range(repeats):
        run()
    return max((clock() - start) / repeats, 1e-7)  # never zero, since it is divided by
