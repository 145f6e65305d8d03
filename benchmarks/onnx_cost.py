"""The tools' own time and peak memory on an ordinary, a very deep and a very large model.

python benchmarks/onnx_cost.py SCRATCH_DIR [resnet deep stream large]

"large" needs 10 GB of disk.
"""

import sys
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_tools import print_table, run_tool

BASELINE = "onnx-ir load and save"


class Chain:
    def __init__(self, channels: int, size: int) -> None:
        self.shape, self.nodes, self.weights = (1, channels, size, size), [], []
        self.rng = np.random.default_rng(0)

    def add(self, kind: str, *inputs: str | np.ndarray) -> str:
        names = [item if isinstance(item, str) else self.store(item) for item in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"]))
        return self.nodes[-1].output[0]

    def store(self, array: np.ndarray) -> str:
        self.weights.append(
            numpy_helper.from_array(array.astype(np.float32), f"w{len(self.weights)}")
        )
        return self.weights[-1].name

    def conv(self, x: str, gain: float = 1) -> str:
        channels = self.shape[1]
        weight = (
            self.rng.standard_normal((channels, channels, 1, 1), np.float32) * gain / channels**0.5
        )
        return self.add("Conv", x, weight)

    def norm(self, x: str) -> str:
        return self.add("BatchNormalization", x, *self.rng.uniform(0.5, 1.5, (4, self.shape[1])))

    def save(self, result: str, path: Path) -> Path:
        ports = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, self.shape)]
            for name in ("x", result)
        )
        graph = helper.make_graph(self.nodes, "chain", *ports, self.weights)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            path,
        )
        return path


def deep(blocks: int, folder: Path) -> Path:
    chain, x = Chain(4, 6), "x"
    for _ in range(blocks):
        x = chain.add("Add", x, chain.add("Relu", chain.norm(chain.conv(x))))
    return chain.save(x, folder / f"deep{blocks}.onnx")


def stream(blocks: int, folder: Path) -> Path:
    """Pre-activation blocks: every BatchNorm reads the one residual stream."""
    chain = Chain(4, 6)
    x = chain.conv("x")
    for _ in range(blocks):
        x = chain.add("Add", x, chain.conv(chain.add("Relu", chain.norm(x)), 1 / blocks))
    return chain.save(chain.conv(chain.add("Relu", chain.norm(x))), folder / f"stream{blocks}.onnx")


def large(gibibytes: int, folder: Path) -> Path:
    chain, x, path = Chain(4096, 2), "x", folder / "large.onnx"
    with open(f"{path}.data", "wb") as data:
        for _ in range(16 * gibibytes):
            x = chain.conv(x)
            weight = chain.weights.pop()
            onnx.external_data_helper.set_external_data(
                weight, Path(data.name).name, data.tell(), len(weight.raw_data)
            )
            data.write(weight.raw_data)
            weight.ClearField("raw_data")
            chain.weights.append(
                onnx.TensorProto.FromString(weight.SerializeToString())
            )  # frees the bytes
            x = chain.add("Relu", chain.norm(x))
    return chain.save(x, path)


def compare(source: Path, tools: list[str], rounds: int) -> list[list[object]]:
    """The tools take turns, and the first is the baseline."""
    runs = [
        [run_tool(tool, source, source.with_name("out.onnx")) for tool in tools]
        for _ in range(rounds)
    ]
    rows = []
    for tool, costs in zip(tools, zip(*runs, strict=True), strict=True):
        ratio = median(
            cost.seconds / turn[0].seconds for cost, turn in zip(costs, runs, strict=True)
        )
        seconds, peak = (
            median(cost.seconds for cost in costs),
            max(cost.megabytes for cost in costs),
        )
        rows.append([source.stem, tool, f"{seconds:.2f}", f"{ratio:.2f}", f"{peak:.0f}"])
    return rows


def main(folder: Path, parts: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    if "resnet" in parts:
        import zoo

        tools = [
            BASELINE,
            "bnfold",
            "onnxslim",
            "onnxsim",
            "bnfold verified",
            "onnxslim --model-check",
        ]
        rows += compare(zoo.exported("resnet50", folder), tools, 5)
    for build in (build for build in (deep, stream) if build.__name__ in parts):
        rows += [
            row
            for blocks in (1000, 10000)
            for row in compare(build(blocks, folder), [BASELINE, "bnfold"], 3)
        ]
    if "large" in parts:
        rows += compare(large(3, folder), [BASELINE, "bnfold", "onnxscript", "bnfold verified"], 1)
    print_table(["Model", "Tool", "CPU time, s", "Against load and save", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["resnet", "deep", "stream", "large"])
