"""The smallest error in a fold that verification catches, in each floating-point type.

python benchmarks/planted_errors.py

The network is four times Conv, BatchNorm and ReLU. The second fold is made to write a weight that
is too large by some share, in every channel or in one. The figure is the smallest share on a 1-2-5
scale from which every larger one fails too, on each of five seeds. Right folds must pass on all.

Each seed puts the ONNX network in another place: alone, before a dead ReLU, in the arm of an If
that is not taken, in a Loop that is not entered, and between two custom operators.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import bnfold
from bnfold.core.layer import Layer

SEEDS = range(5)
CHANNELS = 16
SHARES = [digit * 10.0**power for power in range(0, -13, -1) for digit in (5, 2, 1)]


@torch.no_grad()
def network(seed: int, dtype: torch.dtype) -> tuple[nn.Module, torch.Tensor]:
    """In float64 it is made of Linear layers, since ONNX Runtime has no such convolution."""
    torch.manual_seed(seed)
    is_flat = dtype is torch.float64
    model = nn.Sequential()
    for takes, gives in (8, 8), (8, CHANNELS), (CHANNELS, 8), (8, 8):
        layer = nn.Linear(takes, gives) if is_flat else nn.Conv2d(takes, gives, 3, padding=1)
        norm = nn.BatchNorm1d(gives) if is_flat else nn.BatchNorm2d(gives)
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.3)
        model.extend([layer, norm, nn.ReLU()])
    shape = (64, 8) if is_flat else (2, 8, 16, 16)
    torch.optim.swa_utils.update_bn([torch.randn(shape)], model)
    return model.eval().to(dtype), torch.randn(shape).to(dtype)


def as_module(seed: int, dtype: torch.dtype) -> Callable[[], object]:
    model, example = network(seed, dtype)
    return partial(bnfold.fold, model, (example,), bench=False)


def as_onnx(seed: int, dtype: torch.dtype) -> Callable[[], object]:
    model, example = network(seed, dtype)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (example,),
            file,
            input_names=["x"],
            output_names=["result"],
            opset_version=17,
            dynamo=False,
            do_constant_folding=False,
        )
    proto = onnx.load_from_string(file.getvalue())
    nodes = PLACES[seed](proto)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    proto.graph.output[0].name = "y"
    return partial(bnfold.fold, proto, bench=False)


def alone(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [*proto.graph.node, helper.make_node("Identity", ["result"], ["y"])]


def before_a_dead_relu(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    negative = helper.make_node("Neg", ["result"], ["negative"])
    return [*proto.graph.node, negative, helper.make_node("Relu", ["negative"], ["y"])]


def in_an_arm_not_taken(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    proto.graph.initializer.append(numpy_helper.from_array(np.array(False), "never"))
    arm = helper.make_graph(proto.graph.node, "arm", [], [onnx.ValueInfoProto(name="result")])
    copy = helper.make_node("Identity", ["x"], ["copy"])
    other = helper.make_graph([copy], "other", [], [onnx.ValueInfoProto(name="copy")])
    return [helper.make_node("If", ["never"], ["y"], then_branch=arm, else_branch=other)]


def in_a_loop_not_entered(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    proto.graph.initializer.append(numpy_helper.from_array(np.array(0), "never"))
    dtype = proto.graph.input[0].type.tensor_type.elem_type
    step = helper.make_tensor_value_info("step", TensorProto.INT64, [])
    go_on = helper.make_tensor_value_info("go_on", TensorProto.BOOL, [])
    state = helper.make_tensor_value_info("state", dtype, None)
    result = helper.make_tensor_value_info("result", dtype, None)
    body = helper.make_graph(proto.graph.node, "body", [step, go_on, state], [go_on, result])
    return [helper.make_node("Loop", ["never", "", "x"], ["y"], body=body)]


def between_custom_operators(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    proto.opset_import.append(helper.make_opsetid("vendor", 1))
    proto.graph.input[0].name = "raw"
    before = helper.make_node("Decode", ["raw"], ["x"], domain="vendor")
    after = helper.make_node("Encode", ["result"], ["y"], domain="vendor")
    return [before, *proto.graph.node, after]


PLACES = [
    alone,
    before_a_dead_relu,
    in_an_arm_not_taken,
    in_a_loop_not_entered,
    between_custom_operators,
]


@contextmanager
def planted(share: float, channels: slice) -> Iterator[None]:
    """Scale these output channels of the second layer's new weight."""
    right = Layer.new_weight

    def new_weight(layer: Layer, dtype: np.dtype) -> np.ndarray:
        weight = right(layer, dtype).copy()
        if len(weight) == CHANNELS:
            weight[channels] = weight[channels].astype(np.float64) * (1 + share)
        return weight

    with mock.patch.object(Layer, "new_weight", new_weight):
        yield


def fails(fold: Callable[[], object]) -> bool:
    try:
        fold()
    except bnfold.VerificationError:
        return True
    return False


def smallest_caught(folds: list[Callable[[], object]], channels: slice) -> str:
    smallest = "none"
    for share in SHARES:
        with planted(share, channels):
            if not all(map(fails, folds)):
                break
        smallest = f"{share:.0e}"
    return smallest


def main() -> None:
    print("| Model | Type | Every channel | One channel |\n|---|---|---|---|")
    types = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
    for name, make, dtypes in ("ONNX", as_onnx, types[:3]), ("PyTorch", as_module, types):
        for dtype in dtypes:
            folds = [make(seed, dtype) for seed in SEEDS]
            if any(map(fails, folds)):
                raise SystemExit(f"a right fold fails: {name}, {dtype}")
            figures = " | ".join(
                smallest_caught(folds, channels) for channels in (slice(None), slice(1))
            )
            print(f"| {name} | {str(dtype).removeprefix('torch.')} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
