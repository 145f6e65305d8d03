"""Whatever stops a write, the output is the old model or the new one, and the input is whole."""

import itertools
import os
import shutil
import signal

import onnx
import pytest

from tests.cli.support import SAMPLE, contents, in_new_process, save_external
from tests.onnx.builder import kinds, pair

DISK_FULL = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
"""
SIGNAL_AT_STEP = """
import itertools, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
steps, replace = itertools.count(), os.replace
def signal_then_replace(*paths):
    if next(steps) == {step}:
        os.kill(os.getpid(), {number})
    replace(*paths)
os.replace = signal_then_replace
"""


def prepare(folder, external, in_place):
    source, target = folder / "in.onnx", folder / ("in.onnx" if in_place else "out.onnx")
    save_external(onnx.load(SAMPLE), source, save_as_external_data=external)
    if not in_place:
        save_external(pair(), target, save_as_external_data=external)
    return source, target


def weights(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]


@pytest.mark.parametrize(("external", "in_place"), list(itertools.product([True, False], repeat=2)))
def test_a_full_disk_changes_nothing(tmp_path, external, in_place):
    arguments = prepare(tmp_path, external, in_place)
    before = contents(tmp_path)
    in_new_process(*arguments, "--no-verify", before=DISK_FULL).assert_refused("cannot write")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("number", "external", "in_place"),
    [
        (signal.SIGINT, True, False),
        (signal.SIGTERM, False, False),
        (signal.SIGKILL, True, True),
        (signal.SIGKILL, True, False),
        (signal.SIGKILL, False, True),
    ],
)
def test_a_signal_at_every_step(tmp_path, number, external, in_place):
    seen = []
    for step in itertools.count():
        folder = tmp_path / "work"
        shutil.rmtree(folder, ignore_errors=True)
        source, target = prepare(folder, external, in_place)
        before, old = contents(folder), weights(target)
        done = in_new_process(
            source, target, "--no-verify", before=SIGNAL_AT_STEP.format(step=step, number=number)
        )
        assert "Traceback" not in done.err
        assert in_place or all(
            contents(folder)[name] == before[name] for name in before if "in." in name.name
        )
        assert {name for name in os.listdir(folder) if name.endswith(".onnx")} == {
            source.name,
            target.name,
        }
        if step == 0 and number != signal.SIGKILL:
            assert contents(folder) == before
        if done.code == 0:
            break
        seen.append(weights(target))
    assert kinds(onnx.load(target))["BatchNormalization"] == 1
    assert seen and all(found in (old, weights(target)) for found in seen)
