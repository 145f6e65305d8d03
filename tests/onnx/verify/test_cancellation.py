"""Where a whole tensor cancels or is zero, a right fold passes and a wrong one still fails."""

import numpy as np
import onnx.parser
import pytest

import bnfold
from tests.onnx.builder import Builder

TEXT = """<ir_version: 8, opset_import: ["": 17]>
    test (float[8, 2] x) => (float[8, 2] y)
    <float[2, 2] w = {1.3, -2.1, 0.7, 4.2}, float[2] b = {0.0031, 0.0017}, float[2] c = {0, 0},
     float[2, 2] nothing = {0, 0, 0, 0}, float[2, 2] residue = {1e-17, 0, 0, -1e-17},
     float[2, 2] small = {1e-3, 0, 0, 1e-3}>"""


@pytest.mark.parametrize(
    ("before", "right", "wrong"),
    [
        ("p = Gemm(x, w) y = Sub(p, p)", "y = Gemm(x, residue)", "y = Gemm(x, small)"),
        (
            "p = Gemm(x, w, b) q = Gemm(x, w, c) y = Sub(p, q)",
            "y = Gemm(x, nothing, b)",
            "y = Gemm(x, nothing, c)",
        ),
        (
            "p = Gemm(x, w) q = Add(p, b) n = Neg(p) y = Add(q, n)",
            "y = Gemm(x, nothing, b)",
            "y = Gemm(x, small, b)",
        ),
    ],
    ids=["x - x", "all but the bias", "a sum"],
)
def test_terms_that_cancel(before, right, wrong):
    def model(nodes):
        return onnx.parser.parse_model(f"{TEXT} {{ {nodes} }}")

    assert bnfold.verify(model(before), model(right))
    assert bnfold.verify(model(before), model(wrong)).verdict == "failed"


@pytest.mark.parametrize("seed", range(3))
def test_an_exact_sum_before_a_floor_excuses_nothing(seed):
    def model(factor):
        b = Builder((1, 8, 8))
        b.serial = 0 if factor == 1 else 100  # the two models share no inner name
        weight = b.normal(8, 8)
        weight[0, 1] *= factor
        b.Floor(b.Add(b.Floor(b.MatMul(b.x, weight)), b.Floor(b.x)))
        b.nodes[-1].output[0] = "y"
        return b.model("y")

    assert bnfold.verify(model(1), model(1.003), seed=seed).verdict == "failed"


def test_a_tensor_of_zeros_that_becomes_a_shift_and_its_inverse():
    b = Builder()
    zeros = b.Conv(b.Tanh(b.x), b.floats(np.zeros((4, 4, 1, 1))))
    model = b.model(b.conv(zeros, bias=False), b.Tanh(b.bn(zeros)))
    result = bnfold.fold(model, bench=False)
    assert result.report.verification and result.report.batch_norms.after == 0

    wrong = result.model
    (reader,) = (node for node in wrong.graph.node if node.output[0] == model.graph.output[0].name)
    (bias,) = (tensor for tensor in wrong.graph.initializer if tensor.name == reader.input[2])
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) * 1.001, bias.name))
    assert bnfold.verify(model, wrong).verdict == "failed"
