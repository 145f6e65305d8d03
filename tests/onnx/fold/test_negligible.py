"""Subnormal parameters become zero, and so do weights under 1e-30 behind another layer."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from tests.onnx.builder import Builder, assert_same_function, feed_for, fold

SUBNORMAL, TINY, SMALL = np.float32([1e-41, -1e-33, 1e-23])


def small_numbers(model):
    """Which of the three numbers the model still stores."""

    def stored(graph):
        yield from graph.initializer
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else stored(attribute.g)

    arrays = [numpy_helper.to_array(tensor) for tensor in stored(model.graph)]
    return [n for n in (SUBNORMAL, TINY, SMALL) if any((array == n).any() for array in arrays)]


def sprinkled(b, *shape):
    weight = b.normal(*shape)
    weight.flat[:3] = SUBNORMAL, TINY, SMALL
    return weight


def hidden(b):
    return b.Tanh(b.conv(b.x))


LAYERS = {
    "conv": lambda b, x: b.Conv(x, sprinkled(b, 4, 4, 3, 3), b.normal(4)),
    "bias": lambda b, x: b.Conv(x, b.normal(4, 4, 3, 3), sprinkled(b, 4)),
    "transposed": lambda b, x: b.ConvTranspose(x, sprinkled(b, 4, 3, 2, 2), group=2),
    "matmul on the left": lambda b, x: b.MatMul(sprinkled(b, 3, 6), x),
    "behind a transpose": lambda b, x: b.MatMul(x, b.Transpose(sprinkled(b, 3, 6))),
    "gemm": lambda b, x: b.Gemm(b.Flatten(x), sprinkled(b, 3, 144), transB=1),
    "constant node": lambda b, x: b.MatMul(
        x, b.Constant(value=numpy_helper.from_array(sprinkled(b, 6, 3)))
    ),
    "among unknown operators": lambda b, x: b.Sin(b.MatMul(b.Exp(x), sprinkled(b, 6, 3))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_later_layer_loses_what_is_under_1e_30(name):
    b = Builder()
    model = b.model(LAYERS[name](b, hidden(b)))
    result = bnfold.fold(model, bench=False)
    assert small_numbers(result.model) == [SMALL]
    assert result.report.notes[0].startswith("2 negligible weights in 1 layer became zero")
    assert result.report.verification.verdict == "passed"
    assert_same_function(model, result.model)
    assert bnfold.fold(result.model, verify=False).model == result.model


ONLY_SUBNORMALS = {
    "first layer": lambda b: LAYERS["conv"](b, b.x),
    "partly raw input": lambda b: LAYERS["conv"](b, b.Add(hidden(b), b.x)),
    "tiny throughout": lambda b: b.MatMul(hidden(b), np.float32([[SUBNORMAL, TINY, SMALL]] * 6)),
    "slope": lambda b: b.PRelu(hidden(b), sprinkled(b, 6)),
    "layer scale": lambda b: b.Tanh(b.Mul(hidden(b), sprinkled(b, 6))),
    "layer norm": lambda b: b.LayerNormalization(hidden(b), sprinkled(b, 6)),
    "batch norm": lambda b: b.BatchNormalization(hidden(b), sprinkled(b, 4), *b.statistics()[1:]),
    "recurrent": lambda b: b.RNN(
        b.input("steps", (2, 1, 4)), b.normal(1, 3, 4), sprinkled(b, 1, 3, 3), hidden_size=3
    ),
}


@pytest.mark.parametrize("name", ONLY_SUBNORMALS)
def test_other_parameters_lose_only_subnormals(name):
    b = Builder()
    assert small_numbers(fold(b.model(ONLY_SUBNORMALS[name](b))).model) == [TINY, SMALL]


def test_a_tiny_weight_of_a_huge_input_counts():
    b = Builder((1, 2))
    model = b.model(b.Gemm(b.x, b.floats([[0.5], [2e-33]])))
    fold(model, {"x": b.floats([[1, 6e33]])})


NOT_WEIGHTS = {
    "epsilon": lambda b, x: b.Log(b.Add(b.Relu(x), SUBNORMAL)),
    "bound": lambda b, x: b.Log(b.Max(x, np.float32([SUBNORMAL, 1] * 3))),
    "variance with no epsilon": lambda b, x: b.BatchNormalization(
        x, *map(b.floats, ([1e-20] * 4, [0] * 4, [0] * 4, [SUBNORMAL, 1, 1, 1])), epsilon=0.0
    ),
}


@pytest.mark.parametrize("name", NOT_WEIGHTS)
def test_a_subnormal_that_guards_against_zero_stays(name):
    b = Builder()
    model = b.model(NOT_WEIGHTS[name](b, hidden(b)))
    assert fold(model).model == model


@pytest.mark.parametrize(("dtype", "number"), [(np.float16, 1e-7), (np.float64, 1e-40)])
def test_other_types_are_unchanged(dtype, number):
    b = Builder(dtype=dtype)
    weight = b.normal(6, 3)
    weight[0] = number, 0, -0.0
    model = b.model(b.MatMul(b.Tanh(b.MatMul(b.x, b.normal(6, 6))), weight))
    assert bnfold.fold(model, verify=False).model == model


def test_kept_layers_and_overridable_weights_stay():
    b = Builder()
    shared = b.constant(sprinkled(b, 6, 6))
    default = b.input(b.constant(sprinkled(b, 6, 6)), (6, 6))
    first = b.Tanh(b.MatMul(b.x, shared, name="first"))
    model = b.model(b.MatMul(first, shared), b.MatMul(b.Sin(b.x), shared), b.MatMul(b.x, default))
    result = fold(model, keep=["first"], keep_initializer_inputs=True)
    weights = [node.input[1] for node in result.model.graph.node if node.op_type == "MatMul"]
    assert weights == [shared, f"{shared}_zeroed", f"{shared}_zeroed", default]


@pytest.mark.parametrize(("is_raw", "left"), [(True, [TINY, SMALL]), (False, [SMALL])])
def test_a_subgraph_knows_whether_it_captures_raw_inputs(is_raw, left):
    b = Builder()
    x = b.Abs(b.x) if is_raw else hidden(b)
    then = b.body(lambda: b.MatMul(x, sprinkled(b, 6, 6)))
    model = b.model(b.If(np.array(True), then_branch=then, else_branch=b.body(lambda: b.Neg(x))))
    assert small_numbers(fold(model, feed_for(model)).model) == left


def test_external_data(tmp_path):
    b = Builder()
    model = b.model(b.Conv(hidden(b), sprinkled(b, 32, 4, 3, 3)))
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, tmp_path / "model.onnx", save_as_external_data=True)
    bnfold.fold(tmp_path / "model.onnx", bench=False).save(tmp_path / "folded.onnx")
    folded = onnx.load(tmp_path / "folded.onnx")
    assert small_numbers(folded) == [SMALL]
    assert_same_function(model, folded)


def test_a_layer_in_a_function():
    b = Builder()
    nodes = [helper.make_node("MatMul", ["a", "w"], ["y"])]
    opsets = [helper.make_opsetid("", b.opset)]
    b.functions.append(helper.make_function("local", "Dense", ["a", "w"], ["y"], nodes, opsets))
    model = b.model(b.Dense(hidden(b), sprinkled(b, 6, 3), domain="local"))
    assert small_numbers(fold(model).model) == [SMALL]
