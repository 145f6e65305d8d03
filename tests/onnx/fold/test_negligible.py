"""Tiny weights become zero where they cannot matter, and only there."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from bnfold.core.negligible import TINY, has_tiny
from bnfold.onnx.model.tensors import all_tensors
from bnfold.onnx.verify.stepwise import evened
from tests.onnx.builder import Builder, assert_same_function, feed_for, fold, ints


def tiny_count(model):
    arrays = (np.abs(numpy_helper.to_array(tensor).astype(float)) for tensor in all_tensors(model))
    return sum(int(((array > 0) & (array < TINY)).sum()) for array in arrays)


def sprinkled(b, *shape):
    """A weight with three tiny numbers."""
    weight = b.normal(*shape)
    weight.flat[[1, 6, 11]] = 1e-41, -1e-30, 1e-23
    return weight


def dead_channel(b, x, size=1e-25):
    weight, bias = b.normal(4, 4, 1, 1), b.normal(4)
    weight[0], bias[0] = b.normal(4, 1, 1, scale=size), size
    return b.Conv(x, weight, bias)


def first_channel(b, number):
    return b.floats([number, 1, 1, 1]).reshape(4, 1, 1)


def layer_norm(b, x, factor=None):
    centred = b.Sub(x, b.ReduceMean(x, ints(-1)))
    spread = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, b.floats(2)), ints(-1)), b.floats(1e-5)))
    return b.Div(centred, b.Mul(spread, b.floats(factor)) if factor else spread)


LAYERS = {
    "conv": lambda b: b.Conv(b.x, sprinkled(b, 4, 4, 3, 3), b.normal(4)),
    "no bias": lambda b: b.Relu(b.Conv(b.x, sprinkled(b, 4, 4, 1, 1))),
    "grouped": lambda b: b.Conv(b.x, sprinkled(b, 6, 2, 1, 1), group=2),
    "transposed": lambda b: b.ConvTranspose(b.x, sprinkled(b, 4, 3, 2, 2), b.normal(6), group=2),
    "matmul": lambda b: b.MatMul(b.x, sprinkled(b, 6, 3)),
    "matmul on the left": lambda b: b.MatMul(sprinkled(b, 3, 6), b.x),
    "gemm": lambda b: b.Gemm(b.Flatten(b.x), sprinkled(b, 3, 144), b.normal(3), transB=1),
    "constant node": lambda b: b.MatMul(
        b.x, b.Constant(value=numpy_helper.from_array(sprinkled(b, 6, 3)))
    ),
    "after a norm": lambda b: b.MatMul(layer_norm(b, b.Exp(b.x)), sprinkled(b, 6, 3)),
    "folded": lambda b: b.bn(b.Conv(b.x, sprinkled(b, 4, 4, 1, 1))),
    "drowned by its bias": lambda b: b.Sign(b.Conv(b.x, sprinkled(b, 4, 4, 1, 1), b.normal(4))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_tiny_weights_become_zero_once(name):
    b = Builder()
    result = bnfold.fold(model := b.model(LAYERS[name](b)))
    assert (tiny_count(model), tiny_count(result.model)) == (3, 0)
    assert any(
        note.startswith("3 negligible weight(s) in 1 layer(s)") for note in result.report.notes
    )
    assert result.report.verification.verdict == "passed"
    assert_same_function(model, result.model)
    assert bnfold.fold(result.model, verify=False).model == result.model


def test_a_dead_channel_in_a_gate_goes_with_its_bias():
    b = Builder()
    gate = b.HardSigmoid(
        b.conv(b.Relu(dead_channel(b, b.GlobalAveragePool(b.x), 1e-40)), bias=False)
    )
    result = bnfold.fold(model := b.model(b.Mul(b.x, gate)))
    assert (tiny_count(model), tiny_count(result.model)) == (5, 0)
    assert result.report.verification.verdict == "passed"


def on_first_input(b, x):
    weight = b.normal(4, 4, 1, 1)
    weight[:, 0] *= np.float32(1e-25)
    return b.Conv(x, weight, b.normal(4))


def no_epsilon(b, x):
    return b.BatchNormalization(
        x, *map(b.floats, ([1e7] * 4, [0] * 4, [0] * 4, [1e-36, 1, 1, 1])), epsilon=0.0
    )


TRAPS = {
    "all tiny": lambda b: b.Conv(b.x, b.normal(4, 4, 1, 1, scale=1e-25)),
    "an output": lambda b: dead_channel(b, b.x),
    "factor": lambda b: b.Mul(b.Tanh(dead_channel(b, b.x)), first_channel(b, 1e25)),
    "factors in turn": lambda b: b.Mul(
        b.Tanh(b.Mul(b.Tanh(dead_channel(b, b.x)), first_channel(b, 1e13))), first_channel(b, 1e12)
    ),
    "factor that a later one undoes": lambda b: b.conv(
        b.Tanh(
            b.Mul(
                b.Tanh(b.Mul(b.Tanh(dead_channel(b, b.x)), first_channel(b, 1e25))),
                first_channel(b, 1e-25),
            )
        )
    ),
    "later weight": lambda b: b.Conv(
        b.Tanh(dead_channel(b, b.x)), b.normal(4, 4, 1, 1, scale=1e25), b.normal(4)
    ),
    "slope": lambda b: b.conv(b.PRelu(dead_channel(b, b.x), first_channel(b, 1e25))),
    "batch norm": lambda b: no_epsilon(b, b.Tanh(dead_channel(b, b.x))),
    "division": lambda b: b.conv(b.Div(b.x, dead_channel(b, b.x))),
    "log": lambda b: b.conv(b.Log(b.Abs(dead_channel(b, b.x)))),
    "sign": lambda b: b.conv(b.Sign(dead_channel(b, b.x))),
    "unit length": lambda b: b.conv(b.LpNormalization(dead_channel(b, b.x, 1e-21), axis=-1)),
    "comparison": lambda b: b.conv(b.Cast(b.Greater(dead_channel(b, b.x), b.floats(0)), to=1)),
    "huge gate": lambda b: b.conv(
        b.Mul(dead_channel(b, b.x), b.Exp(b.Add(b.Tanh(b.x), b.floats(57))))
    ),
    "exp": lambda b: on_first_input(b, b.Exp(b.Mul(b.Tanh(b.x), first_channel(b, 57)))),
    "huge input channel": lambda b: on_first_input(
        b, b.Relu(b.Mul(b.Tanh(b.x), first_channel(b, 1e25)))
    ),
    "earlier weight": lambda b: on_first_input(
        b, b.Relu(b.Conv(b.x, first_channel(b, 1e25)[..., None], group=4))
    ),
    "factor in a norm": lambda b: on_first_input(b, layer_norm(b, b.x, 1e-25)),
}


@pytest.mark.parametrize("name", TRAPS)
def test_tiny_weights_that_may_matter_stay(name):
    b = Builder()
    result = fold(b.model(TRAPS[name](b)))
    assert not any("negligible" in note for note in result.report.notes)


def test_subnormals_that_a_fold_writes_stay_if_they_matter():
    b = Builder()
    y = b.Mul(b.Conv(b.x, b.normal(4, 4, 1, 1, scale=1e-20)), b.floats(np.full((4, 1, 1), 1e-19)))
    result = fold(b.model(b.Mul(b.Tanh(y), b.floats(1e38))), tolerance=1e-3)
    assert result.report.folded
    assert tiny_count(result.model) == 16


@pytest.mark.parametrize(
    ("dtype", "number"), [(np.float32, 1e-19), (np.float16, 1e-7), (np.float64, 1e-30)]
)
def test_a_model_with_none_is_unchanged(dtype, number):
    b = Builder(dtype=dtype)
    weight = b.normal(6, 3)
    weight[0] = number, 0, -0.0
    model = b.model(b.MatMul(b.x, weight))
    assert bnfold.fold(model, verify=False).model.SerializeToString() == model.SerializeToString()


def test_kept_layers_and_overridable_weights_stay():
    b = Builder()
    shared, default = b.constant(sprinkled(b, 6, 6)), b.constant(sprinkled(b, 6, 6))
    b.input(default, (6, 6))
    first = b.Tanh(b.MatMul(b.x, shared, name="first"))
    model = b.model(b.MatMul(first, shared), b.MatMul(b.Sin(b.x), shared), b.MatMul(b.x, default))
    result = fold(model, keep=["first"], keep_initializer_inputs=True)
    weights = [node.input[1] for node in result.model.graph.node if node.op_type == "MatMul"]
    assert weights == [shared, f"{shared}_zeroed", f"{shared}_zeroed", default]


def test_a_subgraph_knows_the_size_of_what_it_captures():
    b = Builder()
    huge = b.Mul(b.Tanh(b.x), first_channel(b, 1e25))
    branches = {
        "then_branch": b.body(lambda: on_first_input(b, b.x)),
        "else_branch": b.body(lambda: on_first_input(b, huge)),
    }
    model = b.model(b.If(b.input("flag", (), bool), **branches))
    for flag in (True, False):
        assert tiny_count(fold(model, feed_for(model) | {"flag": np.array(flag)}).model) == 4


def test_an_output_that_a_subgraph_reads_keeps_its_weights():
    b = Builder()
    y = b.Conv(b.x, sprinkled(b, 4, 4, 1, 1))
    branches = {name: b.body(lambda: b.Sign(y)) for name in ("then_branch", "else_branch")}
    model = b.model(y, b.If(b.input("flag", (), bool), **branches))
    assert tiny_count(fold(model).model) == 3


@pytest.mark.parametrize("with_norm", [False, True])
def test_external_data(tmp_path, with_norm):
    b = Builder()
    y = b.Conv(b.x, sprinkled(b, 32, 4, 3, 3), b.normal(32))
    model, path = b.model(b.bn(y, 32) if with_norm else y), tmp_path / "model.onnx"
    onnx.save(
        onnx.ModelProto.FromString(model.SerializeToString()), path, save_as_external_data=True
    )
    bnfold.fold(path).save(tmp_path / "folded.onnx")
    folded = onnx.load(tmp_path / "folded.onnx")
    assert tiny_count(folded) == 0
    assert_same_function(model, folded)


def test_a_layer_in_a_function():
    b = Builder()
    node, opsets = helper.make_node("MatMul", ["a", "w"], ["y"]), [helper.make_opsetid("", b.opset)]
    b.functions.append(helper.make_function("local", "Dense", ["a", "w"], ["y"], [node], opsets))
    assert tiny_count(fold(b.model(b.Dense(b.x, sprinkled(b, 6, 3), domain="local"))).model) == 0


@pytest.mark.parametrize(
    "number", [0.0, -0.0, 1e-45, -1e-45, 9e-21, -9e-21, 1e-20, -1, np.inf, np.nan]
)
def test_the_quick_scan(number):
    array = np.ones(70_000, np.float32)
    array[-1] = number
    assert has_tiny(array) == (0 < abs(number) < TINY)


def test_the_check_by_channel_excuses_only_dead_channels():
    expected, actual = evened(
        np.float32([[1, 1e-6, 1e-25]] * 2), np.float32([[1, 0, 0]] * 2), negligible=1e-12
    )
    assert np.allclose(expected - actual, [0, 1, 0])
