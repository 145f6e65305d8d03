"""The weights that a fold writes, on numbers small enough to work out by hand."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from tests.onnx.builder import Builder, fold, ints, kinds


def linear(b, x):
    return b.Gemm(x, b.floats([[1, 2], [3, 4]]), b.floats([1, -1]), transB=1)


def norm(b, x):
    """2x - 1 on the first channel and -3x + 3 on the second."""
    return b.BatchNormalization(x, *b.floats([[4, -3], [1, 0], [1, 1], [3, 0]]), epsilon=1.0)


def weight_and_bias(model):
    stored = {each.name: numpy_helper.to_array(each).tolist() for each in model.graph.initializer}
    [layer] = model.graph.node
    return [stored[name] for name in layer.input[1:]]


def test_backward():
    b = Builder((1, 2))
    result = fold(b.model(norm(b, linear(b, b.x))))
    assert weight_and_bias(result.model) == [[[2, 4], [-9, -12]], [1, 6]]


def test_forward():
    b = Builder((1, 2))
    result = fold(b.model(linear(b, norm(b, b.x))))
    assert weight_and_bias(result.model) == [[[2, -6], [6, -12]], [6, 8]]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 4), st.data())
def test_a_fold_crosses_a_reshape_as_the_data_does(sizes, channels, data):
    b = Builder((2, channels, *sizes))
    shuffled = data.draw(st.permutations([channels, *sizes]))
    reshaped = b.Reshape(b.bn(b.Tanh(b.x), channels), ints(2, *shuffled))
    rows = b.Gemm(b.Flatten(reshaped), b.normal(np.prod(shuffled), 3))
    assert not kinds(fold(b.model(rows)).model)["BatchNormalization"]
