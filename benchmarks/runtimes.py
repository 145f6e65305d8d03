"""Load ONNX files in ONNX Runtime and OpenVINO on one thread, and time them side by side."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

Feed = dict[str, np.ndarray]
Run = Callable[[], list[np.ndarray]]
Load = Callable[[Path, Feed], Run]

LOADS = 3
"""Each model is loaded several times: its place in memory moves its speed by a few percent."""
_FEWEST_ROUNDS = 3
_SHORTEST_SAMPLE = 2e-3


def onnx_runtime(path: Path, feed: Feed) -> Run:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return partial(ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feed)


def openvino(path: Path, feed: Feed) -> Run:
    # Importing OpenVINO sends a usage event, unless its telemetry module cannot be imported.
    sys.modules["openvino_telemetry"] = None
    from openvino import Core

    core = Core()
    model = core.read_model(path)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    taken = {name: feed[name] for port in model.inputs for name in port.names if name in feed}
    return lambda: list(request.infer(taken).to_tuple())


RUNTIMES: dict[str, Load] = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}


def take_turns(runs: list[Run], seconds: float, rng: np.random.Generator) -> np.ndarray:
    """CPU seconds for one call: a row for each shuffled round, and a column for each run."""
    warm_up = [_cpu_seconds(run, 1) for run in runs]
    repeats = max(1, round(_SHORTEST_SAMPLE / min(warm_up)))
    rounds, deadline = [], time.process_time() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.process_time() < deadline:
        rounds.append(np.empty(len(runs)))
        for index in rng.permutation(len(runs)):
            rounds[-1][index] = _cpu_seconds(runs[index], repeats)
    return np.array(rounds)


def _cpu_seconds(run: Run, repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        run()
    return (time.process_time() - start) / repeats
