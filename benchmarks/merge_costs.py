"""Check the cost rule against the clock: does every merge that it allows run at least as fast?

python benchmarks/merge_costs.py SCRATCH_DIR [KIND ...]

Each kind of merge is built at several widths and sizes, between two small layers, and is timed with
and without `--no-merge`, in ONNX Runtime and OpenVINO on one thread.
"""

import argparse
import itertools
import math
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_tools import print_table
from runtimes import LOADS, RUNTIMES, take_turns

import bnfold

# Input channels, output channels, and the side of the map.
SIZES = [(16, 16, 64), (24, 96, 40), (64, 64, 32), (128, 32, 28), (256, 256, 14), (100, 10, 20)]
EDGE_CHANNELS = 8
TO_THE_END = 2**63 - 1


class Net:
    def __init__(self):
        self.nodes, self.weights = [], []
        self.rng = np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))

    def conv(self, x, takes, gives, size=1, group=1, bias=True, **attributes):
        operands = [self.normal(gives, takes // group, size, size)]
        operands += [self.normal(gives)] if bias else []
        return self.op("Conv", x, *operands, **{"pads": [size // 2] * 4, **attributes}, group=group)

    def pool(self, x, size, stride, pad=0):
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.op("AveragePool", x, count_include_pad=1, **window)

    def enlarge(self, x, mode):
        return self.op("Resize", x, "", np.float32([1, 1, 2, 2]), mode=mode)


def joined_after_resize(net, x, takes, gives):
    small = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    both = net.op("Concat", net.enlarge(small, "nearest"), x, axis=1)
    return net.conv(both, 2 * takes, gives)


def joined_branches(net, x, takes, gives):
    both = net.op("Concat", net.conv(x, takes, gives, 3), net.conv(x, takes, gives), axis=1)
    return net.conv(both, 2 * gives, gives)


def focus(net, x, takes, gives):
    starts = itertools.product((0, 1), repeat=2)
    corners = [net.op("Slice", x, start, [TO_THE_END] * 2, [2, 3], [2, 2]) for start in starts]
    return net.conv(net.op("Concat", *corners, axis=1), 4 * takes, gives, 3)


def stuffed(net, x, takes, gives, group=1):
    weight = np.zeros((gives, takes // group, 5, 5), np.float32)
    weight[..., ::2, ::2] = net.normal(gives, takes // group, 3, 3)
    return net.op("Conv", x, weight, pads=[2] * 4, group=group)


def transposed(net, x, takes, gives, size):
    pads = [size // 2 - 1] * 4
    weight = net.normal(takes, gives, size, size)
    return net.op("ConvTranspose", x, weight, strides=[2, 2], pads=pads)


# Each takes the net, its input, and the numbers of input and output channels.
KINDS = {
    "1×1, 1×1": lambda n, x, i, o: n.conv(n.conv(x, i, i), i, o),
    "3×3, 1×1": lambda n, x, i, o: n.conv(n.conv(x, i, i, 3), i, o),
    "1×1, 3×3": lambda n, x, i, o: n.conv(n.conv(x, i, i, bias=False), i, o, 3),
    "1×1, depthwise 1×1": lambda n, x, i, o: n.conv(n.conv(x, i, o), o, o, group=o),
    "depthwise 3×3, 1×1": lambda n, x, i, o: n.conv(n.conv(x, i, i, 3, group=i), i, o),
    "Pad, 3×3": lambda n, x, i, o: n.conv(n.op("Pad", x, [0, 0, 1, 1] * 2), i, o, 3, pads=[0] * 4),
    "pool, 1×1": lambda n, x, i, o: n.conv(n.pool(x, 2, 2), i, o),
    "1×1, pool": lambda n, x, i, o: n.pool(n.conv(x, i, o), 2, 2),
    "3×3, pool": lambda n, x, i, o: n.pool(n.conv(x, i, o, 3), 2, 2),
    "nearest Resize, 1×1": lambda n, x, i, o: n.conv(n.enlarge(x, "nearest"), i, o),
    "linear Resize, 1×1": lambda n, x, i, o: n.conv(n.enlarge(x, "linear"), i, o),
    "Resize, Concat, 1×1": joined_after_resize,
    "branches, Concat, 1×1": joined_branches,
    "3×3 beside a pool": lambda n, x, i, o: n.op(
        "Add", n.conv(x, i, o, 3), n.pool(n.conv(x, i, o, bias=False), 3, 1, 1)
    ),
    "1×1 beside a low-rank pair": lambda n, x, i, o: n.op(
        "Add", n.conv(x, i, o), n.conv(n.conv(x, i, 4), 4, o)
    ),
    "Focus": focus,
    "SpaceToDepth, 1×1": lambda n, x, i, o: n.conv(n.op("SpaceToDepth", x, blocksize=2), 4 * i, o),
    "channel flip, 3×3": lambda n, x, i, o: n.conv(
        n.op("Gather", x, np.arange(i)[::-1], axis=1), i, o, 3
    ),
    "stuffed 5×5": stuffed,
    "stuffed depthwise 5×5": lambda n, x, i, o: n.conv(n.op("Relu", stuffed(n, x, i, i, i)), i, o),
    "ConvTranspose, 1×1": lambda n, x, i, o: n.conv(transposed(n, x, i, i, 4), i, o),
    "ConvTranspose, 3×3": lambda n, x, i, o: n.conv(transposed(n, x, i, i, 2), i, o, 3),
    "parallel ConvTransposes": lambda n, x, i, o: n.op(
        "Add", transposed(n, x, i, o, 4), transposed(n, x, i, o, 2)
    ),
}


def build(kind: str, takes: int, gives: int, side: int) -> onnx.ModelProto:
    net = Net()
    x = net.op("Relu", net.conv("x", EDGE_CHANNELS, takes))
    y = net.conv(net.op("Relu", KINDS[kind](net, x, takes, gives)), gives, EDGE_CHANNELS)
    source = helper.make_tensor_value_info(
        "x", onnx.TensorProto.FLOAT, [1, EDGE_CHANNELS, side, side]
    )
    result = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [None] * 4)
    graph = helper.make_graph(net.nodes, kind, [source], [result], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def speedups(model: onnx.ModelProto, side: int, folder: Path, seconds: float) -> list[float]:
    """One for each runtime, or none if the rule makes no merge."""
    result = bnfold.fold(model, verify=False)
    if not result.report.merged:
        return []
    paths = [folder / "apart.onnx", folder / "merged.onnx"]
    onnx.save(model, paths[0])
    onnx.save(result.model, paths[1])
    rng = np.random.default_rng(0)
    feed = {"x": rng.standard_normal((1, EDGE_CHANNELS, side, side), np.float32)}
    found = []
    for load in RUNTIMES.values():
        rounds = []
        for _ in range(LOADS):
            runs = [load(path, feed) for path in paths]
            for run in runs:
                run()
            rounds.append(take_turns(runs, seconds / LOADS, rng))
        apart, merged = np.concatenate(rounds).T
        found.append(float(np.median(apart / merged)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--seconds", type=float, default=0.3, help="for one pair in one runtime")
    given = parser.parse_intermixed_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for kind in given.kinds:
        made = []
        for takes, gives, side in SIZES:
            found = speedups(build(kind, takes, gives, side), side, given.folder, given.seconds)
            print(kind, takes, gives, side, np.round(found, 2), file=sys.stderr)
            made += [found] if found else []
        ranges = [f"{min(each):.2f} to {max(each):.2f}" for each in zip(*made, strict=True)]
        rows.append([kind, f"{len(made)} of {len(SIZES)}", *(ranges or [""] * len(RUNTIMES))])
    print_table(["Kind", "Merged", *RUNTIMES], rows)


if __name__ == "__main__":
    main()
