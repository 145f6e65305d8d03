"""What each tool makes of the zoo: BatchNorms left, error, latency, and its own time and memory.

python benchmarks/onnx_peers.py SCRATCH_DIR [NETWORK ...]
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import zoo
from onnx_tools import Cost, print_table, run_tool

from bnfold.verification.timing import time_pair

TOOLS = ["bnfold", "onnxsim", "onnxslim", "onnxscript", "ONNX Runtime"]


class Result(NamedTuple):
    left: int
    error: float
    speedup: float
    cost: Cost


def batch_norms(path: Path) -> int:
    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)


def session(path: Path, optimised: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options)


def measure(source: Path, tools: list[str]) -> dict[str, Result]:
    [port], out, results = session(source, False).get_inputs(), source.with_name("out.onnx"), {}
    feed = {port.name: np.random.default_rng(0).standard_normal(port.shape, np.float32)}
    [expected] = session(source, False).run(None, feed)
    for tool in tools:
        cost = run_tool(tool, source, out)
        error = (
            np.abs(session(out, False).run(None, feed)[0] - expected).max() / np.abs(expected).max()
        )
        # Load each pair three times, since its place in memory moves its speed by a few percent.
        pairs = (
            [partial(session(path, True).run, None, feed) for path in (source, out)]
            for _ in range(3)
        )
        speedup = median(time_pair(*runs, tool, on_one_thread=True).speedup for runs in pairs)
        results[tool] = Result(batch_norms(out), error, speedup, cost)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", default=zoo.NETWORKS)
    given = parser.parse_intermixed_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    sources = {name: zoo.exported(name, given.folder) for name in given.networks}
    if "resnetv2_50" in sources:
        sources["resnetv2_50, all γ > 0"] = zoo.exported(
            "resnetv2_50", given.folder, negative_share=0
        )
    results = {name: measure(source, TOOLS) for name, source in sources.items()}

    left = [
        [name, batch_norms(sources[name]), *(r.left for r in row.values())]
        for name, row in results.items()
    ]
    total = ["Total", *map(sum, list(zip(*left, strict=True))[1:])]
    print_table(["BatchNorms left", "before", *TOOLS], [*left, total])
    speedups = [
        [name, *(f"{r.speedup:.2f}" for r in row.values())] for name, row in results.items()
    ]
    print_table(["Speed-up", *TOOLS], speedups)
    by_tool = [[row[tool] for row in results.values()] for tool in TOOLS]
    summary = [
        ["Worst error", *(f"{max(r.error for r in runs):.0e}" for runs in by_tool)],
        ["Median CPU s", *(f"{median(r.cost.seconds for r in runs):.2f}" for runs in by_tool)],
        [
            "Median peak memory, MB",
            *(f"{median(r.cost.megabytes for r in runs):.0f}" for runs in by_tool),
        ],
    ]
    print_table(["", *TOOLS], summary)


if __name__ == "__main__":
    main()
