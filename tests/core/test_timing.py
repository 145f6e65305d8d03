import numpy as np
import pytest

from bnfold.verification.timing import summarise_runs, time_pair


@pytest.mark.parametrize(
    ("factor", "verdict"), [(0.5, "faster"), (1, "no measurable change"), (2, "slower")]
)
def test_the_verdict_follows_the_interval(factor, verdict):
    before, after = np.random.default_rng(0).uniform(0.9e-3, 1.1e-3, (2, 40))
    timing = summarise_runs(before, factor * after, "setting")
    assert timing.verdict == verdict
    assert timing.interval[0] < 1 / factor < timing.interval[1]


def test_the_two_sides_take_turns_to_go_first(monkeypatch):
    order = []
    monkeypatch.setattr("time.perf_counter", lambda: float(len(order)))
    time_pair(lambda: order.append("a"), lambda: order.append("b"), "setting")
    assert "".join(order).endswith("baabbaab" + "baabba")
