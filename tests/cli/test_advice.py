"""The report's advice is true of the model at hand."""

import numpy as np
import onnx
import pytest

import bnfold
from tests.onnx.builder import Builder, fold, ints


def keras_layer_norm(b):
    """tf2onnx's spelling, for a last axis of six."""
    flat = b.Reshape(b.MatMul(b.x, b.normal(6, 6)), ints(1, 48, 6, 1))
    mean = b.ReduceMean(flat, ints(0, 2, 3))
    squares = b.ReduceSumSquare(b.Sub(flat, mean), ints(0, 2, 3), keepdims=0)
    statistics = b.Squeeze(mean, ints(0, 2, 3)), b.Div(squares, b.floats(5))
    normal = b.BatchNormalization(flat, b.floats(np.ones(48)), b.floats(np.zeros(48)), *statistics)
    return b.Add(b.Mul(b.Reshape(normal, ints(2, 4, 6, 6)), b.normal(6)), b.normal(6))


def test_the_layer_norm_of_keras_is_no_batch_norm():
    b = Builder()
    model = b.model(b.Tanh(keras_layer_norm(b)))
    inspection = bnfold.inspect(model)
    (layer,) = inspection.layers
    assert (layer.kind, layer.trainable, layer.reason) == ("LayerNorm", 12, "input-statistics")
    assert not inspection.findings
    (kept,) = fold(model).report.kept  # the operator is still there
    assert "is a LayerNorm" in kept.detail


STAYING = {
    "between curves": (True, lambda b: b.Tanh(b.bn(b.Tanh(b.x)))),
    "protected": (False, lambda b: b.bn(b.conv(b.x), name="mine")),
    "layer norm": (False, keras_layer_norm),
    "fed": (False, lambda b: b.BatchNormalization(b.x, b.input("g", [4]), *b.statistics()[1:])),
}


@pytest.mark.parametrize("name", STAYING)
def test_strict_advises_leftover_only_where_it_helps(cli, name):
    helps, build = STAYING[name]
    b = Builder()
    onnx.save(b.model(build(b)), "m.onnx")
    command = "m.onnx", "--strict", "--keep", "mine", "--no-verify"
    done = cli(*command)
    assert (done.code, "--leftover" in done.out) == (1, helps)
    assert (cli(*command, "--leftover", "affine").code == 0) == helps


@pytest.mark.parametrize(("shape", "is_fixed"), [((1, 4, 2, 8), True), (("n", 4, "h", "w"), False)])
def test_arithmetic_on_fixed_shapes_points_to_simplify(shape, is_fixed):
    b = Builder(shape)
    x = b.x
    for _ in range(3):
        x = b.Relu(b.bn(b.conv(x)))
        sizes = [b.Gather(b.Shape(x), ints(axis)) for axis in (0, 1, 3, 2)]
        x = b.Reshape(x, b.Concat(*sizes, axis=0))
    notes = bnfold.fold(b.model(x), verify=False).report.notes
    assert any("--simplify" in note for note in notes) == is_fixed


def test_below_opset_7_strict_advises_a_newer_opset_first(cli):
    b = Builder(opset=6)
    onnx.save(b.model(b.Tanh(b.bn(b.Tanh(b.x), is_test=1))), "m.onnx")
    command = "m.onnx", "--strict", "--no-verify", "--leftover", "affine"
    done = cli(*command)
    assert done.code == 1 and "--leftover" not in done.out and "--opset 7" in done.out
    assert cli(*command, "--opset", "7").code == 0
