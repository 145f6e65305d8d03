"""The latency verdict, on a simulated machine whose clocks the tests control."""

from itertools import count

import numpy as np
import pytest
import torch

import bnfold
from tests.onnx.builder import pair


class Machine:
    """Calls cost CPU time, give or take `jitter`, and wait up to `waiting` times as long."""

    def __init__(self, monkeypatch, jitter=0.01, waiting=0.0):
        self.cpu = self.wall = 0.0
        self.jitter = jitter
        self.waiting = waiting
        self.rng = np.random.default_rng(0)
        self.calls = []
        monkeypatch.setattr("time.thread_time", lambda: self.cpu)
        monkeypatch.setattr("time.perf_counter", lambda: self.wall)

    def model(self, seconds):
        machine = self

        class Model(torch.nn.Module):
            def forward(self, x):
                cost = seconds * np.exp(machine.jitter * machine.rng.standard_normal())
                machine.cpu += cost
                machine.wall += cost * (1 + machine.waiting * machine.rng.random())
                machine.calls.append(seconds)

        return Model().eval()

    def time(self, before, after, threads=1):
        models = self.model(before), self.model(after)
        (timing,) = bnfold.bench(*models, (torch.zeros(1),), threads=threads)
        return timing


@pytest.mark.parametrize("waiting", [0, 3])
@pytest.mark.parametrize(
    ("after", "verdict"), [(0.045, "faster"), (0.05, "no measurable change"), (0.055, "slower")]
)
def test_other_work_does_not_change_the_verdict_on_one_thread(monkeypatch, waiting, after, verdict):
    timing = Machine(monkeypatch, waiting=waiting).time(0.05, after)
    assert (timing.verdict, timing.reason) == (verdict, None)
    assert timing.speedup == pytest.approx(0.05 / after, rel=0.015)


def test_a_noisy_wall_clock_is_inconclusive_and_says_why(monkeypatch):
    timing = Machine(monkeypatch, waiting=3).time(0.05, 0.048, threads=2)
    assert timing.verdict == "inconclusive"
    assert "other work" in timing.reason


def test_a_large_gain_shows_through_the_noise(monkeypatch):
    assert Machine(monkeypatch, waiting=3).time(0.05, 0.02, threads=2).verdict == "faster"


def test_rounds_go_on_until_the_interval_is_tight(monkeypatch):
    steady = Machine(monkeypatch, jitter=0.001).time(0.01, 0.01)
    jumpy = Machine(monkeypatch, jitter=0.03).time(0.01, 0.01)
    assert len(steady.before_runs_ms) == 7 < len(jumpy.before_runs_ms)
    assert jumpy.interval[1] / jumpy.interval[0] <= 1.02


def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty(monkeypatch):
    machine = Machine(monkeypatch, jitter=0.1)
    intervals = [machine.time(0.2, 0.1).interval for _ in range(200)]
    assert sum(low <= 2 <= high for low, high in intervals) >= 186


def test_a_slow_model_is_given_up_on_in_time(monkeypatch):
    machine = Machine(monkeypatch)
    timing = machine.time(5, 4)
    assert timing.verdict == "inconclusive"
    assert "rounds fit" in timing.reason
    assert machine.wall < 40


def test_the_two_sides_take_turns_to_go_first(monkeypatch):
    machine = Machine(monkeypatch)
    machine.time(0.2, 0.1)
    assert machine.calls[4:10] == [0.2, 0.1, 0.1, 0.2, 0.2, 0.1]


def test_the_number_of_threads_is_reported(monkeypatch):
    ticks = count(step=0.01)  # a steady clock ends the timing after the fewest rounds
    monkeypatch.setattr("time.thread_time", ticks.__next__)
    monkeypatch.setattr("time.perf_counter", ticks.__next__)
    assert "one thread" in bnfold.bench(pair(), pair())[0].setting
    assert "2 threads" in bnfold.fold(pair(), threads=2).report.timings[0].setting


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(bnfold.InputError, match="threads is"):
        bnfold.bench(pair(), pair(), threads=threads)
