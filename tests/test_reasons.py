"""Every reason code is given by some model."""

from pathlib import Path

import numpy as np
import pytest

import bnfold
from bnfold.core.reasons import Reason
from tests.onnx.builder import Builder, fold
from tests.onnx.lift.test_reach import KEPT


def in_onnx(build, builder=None, **options):
    def reasons():
        b = Builder(**builder or {})
        outputs = build(b)
        model = b.model(*(outputs if isinstance(outputs, tuple) else [outputs]))
        return {kept.reason for kept in bnfold.fold(model, verify=False, **options).report.kept}

    return reasons


def overridable(b):
    weight = b.input(b.constant(b.normal(4, 4, 1, 1)), (4, 4, 1, 1))
    return b.bn(b.Conv(b.x, weight))


def in_a_branch(b):
    x = b.conv(b.x)
    return b.If(
        np.array(True), then_branch=b.body(lambda: b.bn(x)), else_branch=b.body(lambda: b.Relu(x))
    )


def long_stream(b):
    """Each BatchNorm can go only by rescaling the whole stream."""
    stream = b.conv(b.x)
    for _ in range(120):
        stream = b.Add(stream, b.conv(b.Tanh(b.x)))
    return b.Sum(*(b.Tanh(b.bn(stream)) for _ in range(8)))


def tied_table(b):
    table = b.constant(b.normal(8, 4))
    rows = b.bn(b.Gather(table, b.input("ids", (3,), np.int64)))
    return b.MatMul(b.Tanh(rows), b.Transpose(table))


CASES = {
    **{code: in_onnx(build) for code, build in KEPT.values()},
    "kept": in_onnx(lambda b: b.bn(b.conv(b.x), name="norm"), keep="norm"),
    "batch-statistics": in_onnx(
        lambda b: b.conv(b.bn(b.normal(2, 4, 6, 6), outputs=3)[0]), {"opset": 13}
    ),
    "initializer-input": in_onnx(overridable, keep_initializer_inputs=True),
    "out-of-range": in_onnx(
        lambda b: b.bn(b.Conv(b.x, b.floats(np.full((4, 4, 1, 1), 3000))), gamma=[100] * 4),
        {"dtype": np.float16},
    ),
    "unknown-shape": in_onnx(
        lambda b: b.Gemm(b.Flatten(b.bn(b.x)), b.normal(144, 3)), {"shape": None}
    ),
    "unlike-ranges": in_onnx(
        lambda b: b.conv(b.Mul(b.x, b.floats([[[1]], [[2]], [[3]], [[900]]])))
    ),
    "subgraph-boundary": in_onnx(in_a_branch),
    "region-too-large": in_onnx(long_stream),
    "shared-layer": in_onnx(tied_table),
}
PYTORCH_ONLY = ("escapes", "hook", "inline-code", "not-run")
PYTORCH_ONLY += ("block-boundary", "last-layer", "no-gain", "other-path")


def test_every_code_has_a_case():
    assert sorted([*CASES, *PYTORCH_ONLY]) == sorted({reason.code for reason in Reason})


@pytest.mark.parametrize("code", CASES)
def test_the_code_is_given(code):
    assert CASES[code]() == {code}


@pytest.mark.parametrize("code", PYTORCH_ONLY)
def test_a_pytorch_test_names_the_code(code):
    assert any(
        f'"{code}"' in path.read_text("utf-8")
        for path in Path(__file__).with_name("torch").rglob("test_*.py")
    )


def test_a_region_that_is_too_large_still_computes_the_same():
    b = Builder()
    assert fold(b.model(long_stream(b))).report.kept
