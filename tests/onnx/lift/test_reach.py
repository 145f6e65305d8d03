"""What a fold can cross, and the reason given where it cannot."""

import re
from pathlib import Path

import numpy as np
import pytest

import bnfold
from bnfold.core.reasons import Reason
from tests.onnx.builder import Builder, fold, ints, kinds

POSITIVE = [0.5, 1, 2, 1.5]
PADS = ints(0, 0, 1, 1, 0, 0, 1, 1)
POOL = {"kernel_shape": [2, 2]}


def second_reader(b, gamma=None):
    x = b.conv(b.x)
    return b.Mul(b.Tanh(b.bn(x, gamma=gamma)), b.conv(x))


def shuffled(b):
    grouped = b.Transpose(b.Reshape(b.conv(b.x), ints(2, 2, 2, 6, 6)), perm=[0, 2, 1, 3, 4])
    return b.bn(b.Reshape(grouped, ints(2, 4, 6, 6)))


def sized_by_its_input(b):
    x = b.conv(b.x)
    return b.Reshape(b.bn(x), b.Shape(x))


def pre_activation(b, gamma=POSITIVE):
    stream = b.conv(b.x)
    for _ in range(3):
        stream = b.Add(
            stream, b.conv(b.Relu(b.bn(stream, gamma=gamma)), kernel=(3, 3), pads=[1] * 4)
        )
    return b.conv(b.Relu(b.bn(stream, gamma=POSITIVE)))


FOLDED = {
    "concat": lambda b: b.bn(b.Concat(b.conv(b.x, gives=1), b.conv(b.Tanh(b.x), gives=3), axis=1)),
    "split": lambda b: b.Mul(
        *(b.bn(x, 2) for x in b.Split(b.conv(b.x), ints(2, 2), axis=1, outputs=2))
    ),
    "slice": lambda b: b.bn(b.Slice(b.conv(b.x), ints(3), ints(0), ints(1), ints(-1)), 3),
    "gather": lambda b: b.bn(b.Gather(b.conv(b.x), ints(2, 0, 3), axis=1), 3),
    "shuffle": shuffled,
    "space to depth": lambda b: b.conv(b.SpaceToDepth(b.bn(b.x), blocksize=2), takes=16),
    "flatten": lambda b: b.Gemm(b.Flatten(b.bn(b.Tanh(b.x))), b.normal(144, 3)),
    "mean": lambda b: b.bn(b.ReduceMean(b.conv(b.x), ints(2, 3), keepdims=0)),
    "resize": lambda b: b.bn(b.Resize(b.conv(b.x), "", b.floats([1, 1, 2, 2]), mode="linear")),
    "reflect pad": lambda b: b.conv(b.Pad(b.bn(b.Tanh(b.x)), PADS, mode="reflect"), kernel=(3, 3)),
    "average pool": lambda b: b.bn(b.AveragePool(b.conv(b.x), pads=[1] * 4, **POOL)),
    "max pool": lambda b: b.bn(b.MaxPool(b.conv(b.x), **POOL), gamma=POSITIVE),
    "dropout": lambda b: b.bn(b.Dropout(b.conv(b.x))),
    "sum": lambda b: b.bn(b.Sub(b.conv(b.x), b.conv(b.Tanh(b.x)))),
    "two in a row": lambda b: b.bn(b.bn(b.conv(b.x))),
    "second reader": second_reader,
    "shape reader": sized_by_its_input,
    "pre-activation stream": pre_activation,
}


@pytest.mark.parametrize("build", FOLDED.values(), ids=FOLDED)
def test_nothing_is_left(build):
    b = Builder()
    model = b.model(build(b))
    result = fold(model)
    assert "BatchNormalization" not in kinds(result.model)
    assert bnfold.fold(model, bench=False).report.verification.verdict == "passed"


def exposed(b):
    x = b.conv(b.x)
    return x, b.bn(x)


def quantized(b):
    return b.bn(b.Conv(b.x, b.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), b.floats(0.1))))


def gated(b):
    x = b.conv(b.x)
    return b.Mul(b.bn(x), x)


def added_to_itself(b):
    x = b.Tanh(b.x)
    return b.Add(b.bn(x), x)


KEPT = {
    "padded conv": ("zero-padding", lambda b: b.conv(b.bn(b.x), kernel=(3, 3), pads=[1] * 4)),
    "auto_pad": ("zero-padding", lambda b: b.conv(b.bn(b.x), kernel=(3, 3), auto_pad="SAME_UPPER")),
    "pad operator": ("zero-padding", lambda b: b.conv(b.Pad(b.bn(b.x), PADS))),
    "conv transpose": ("zero-padding", lambda b: b.ConvTranspose(b.bn(b.x), b.normal(4, 4, 2, 2))),
    "pool that counts zeros": (
        "zero-padding",
        lambda b: b.bn(b.AveragePool(b.conv(b.x), pads=[1] * 4, count_include_pad=1, **POOL)),
    ),
    "max pool": ("negative-scale", lambda b: b.bn(b.MaxPool(b.conv(b.x), **POOL))),
    "relu": ("nonlinear", lambda b: b.bn(b.Relu(b.conv(b.x)), gamma=POSITIVE)),
    "relu6": (
        "nonlinear",
        lambda b: b.conv(b.Clip(b.bn(b.x, gamma=POSITIVE), b.floats(0), b.floats(6))),
    ),
    "gate": ("nonlinear", gated),
    "relu, where a positive γ stays too": (
        "nonlinear",
        lambda b: b.Tanh(b.bn(b.Relu(b.conv(b.x)))),
    ),
    "linear, but with no rule": (
        "no-rule",
        lambda b: b.Tanh(b.bn(b.CumSum(b.conv(b.x), np.array(2)))),
    ),
    "skip around it": ("conflicting-paths", added_to_itself),
    "matmul on the last axis": ("other-axis", lambda b: b.bn(b.MatMul(b.x, b.normal(6, 6)))),
    "channels that become pixels": (
        "other-axis",
        lambda b: b.conv(b.DepthToSpace(b.bn(b.x), blocksize=2), takes=1),
    ),
    "tiny scale to undo": ("ill-conditioned", lambda b: second_reader(b, [1e-8, 1, 1, 1])),
    "weight from an input": (
        "dynamic-weights",
        lambda b: b.bn(b.Conv(b.x, b.input("k", (4, 4, 1, 1)))),
    ),
    "quantized weight": ("quantized", quantized),
    "conv output is an output": ("model-boundary", exposed),
}


@pytest.mark.parametrize(("reason", "build"), KEPT.values(), ids=KEPT)
def test_it_stays_with_its_reason_and_the_graph_is_unchanged(reason, build):
    b = Builder()
    outputs = build(b)
    model = b.model(*(outputs if isinstance(outputs, tuple) else [outputs]))
    result = bnfold.fold(model, merge=False)
    [kept] = result.report.kept
    assert kept.reason == reason
    assert kept.blocker in kept.detail or kept.blocker == kept.name
    assert result.model == model


def test_float16_weights_that_would_overflow():
    b = Builder(dtype=np.float16)
    x = b.Conv(b.x, b.floats(np.full((4, 4, 1, 1), 3000)))
    assert [kept.reason for kept in bnfold.fold(b.model(b.bn(x, gamma=[100] * 4))).report.kept] == [
        "out-of-range"
    ]


def test_a_pre_activation_stream_is_split_and_needs_positive_scales():
    b = Builder()
    assert "split" in {layer.method for layer in fold(b.model(pre_activation(b))).report.folded}
    b = Builder()
    assert fold(b.model(pre_activation(b, [1, -1, 1, 1]))).report.kept


def test_a_long_stream_folds_as_a_short_one_does():
    b = Builder()
    stream = b.conv(b.x)
    for _ in range(150):
        stream = b.Add(
            stream, b.Conv(b.Relu(b.bn(stream, gamma=POSITIVE)), b.normal(4, 4, 1, 1, scale=0.002))
        )
    assert not fold(b.model(b.Tanh(stream))).report.kept


def test_the_manual_explains_every_reason_and_no_other():
    page = (Path(__file__).parents[3] / "docs/folding.md").read_text("utf-8")
    table = page.partition("### Why a BatchNorm stays")[2].partition("\n#")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE)) == {
        reason.code for reason in Reason
    }
