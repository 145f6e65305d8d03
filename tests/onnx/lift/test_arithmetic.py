"""Plain arithmetic by constants folds as a BatchNorm does, and is counted apart from it."""

import numpy as np
import pytest

import bnfold
from tests.onnx.builder import Builder, fold, ints, kinds

PADDED = {"kernel": (3, 3), "pads": [1] * 4}


def pair(b, x, scale=1.7, shift=-0.4):
    return b.Add(b.Identity(b.Mul(b.floats([scale]), b.Identity(x))), b.floats([shift]))


def standardised(b, x):
    return b.Div(b.Sub(x, b.normal(4, 1, 1)), b.floats([0.2, 0.3, 0.4, 0.5]).reshape(4, 1, 1))


def biased(b, x):
    return b.Add(b.Identity(b.MatMul(x, b.normal(6, 6))), b.normal(6))


CASES = {
    "backward": (lambda b: pair(b, b.conv(b.x)), {"Conv": 1}),
    "forward": (lambda b: b.conv(pair(b, b.Tanh(b.x))), {"Tanh": 1, "Conv": 1}),
    "through a pool": (
        lambda b: b.conv(b.GlobalMaxPool(pair(b, b.x))),
        {"GlobalMaxPool": 1, "Conv": 1},
    ),
    "pixels": (lambda b: b.conv(b.Div(b.x, b.floats(255)), **PADDED), {"Conv": 1}),
    "scale forward": (
        lambda b: b.conv(pair(b, b.Tanh(b.x)), group=4, **PADDED),
        {"Tanh": 1, "Add": 1, "Conv": 1},
    ),
    "scale backward": (lambda b: pair(b, b.Relu(b.conv(b.x))), {"Conv": 1, "Relu": 1, "Add": 1}),
    "statistics": (lambda b: b.conv(standardised(b, b.x), **PADDED), {"Add": 1, "Conv": 1}),
    "a hidden bias": (
        lambda b: b.Mul(b.Relu(biased(b, b.x)), b.floats(3)),
        {"MatMul": 1, "Add": 1, "Relu": 1},
    ),
    "no division by zero": (
        lambda b: b.conv(pair(b, b.x, scale=0), **PADDED),
        {"Mul": 1, "Add": 1, "Conv": 1},
    ),
    "no negative scale": (
        lambda b: pair(b, b.Relu(b.conv(b.x)), -2),
        {"Conv": 1, "Relu": 1, "Mul": 1, "Add": 1},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_operators_that_are_left(name):
    build, expected = CASES[name]
    b = Builder()
    result = fold(b.model(build(b)))
    assert {
        kind: count for kind, count in kinds(result.model).items() if kind != "Identity"
    } == expected
    assert (result.report.batch_norms.before, result.report.kept) == (0, ())


def written_out_norm_before_padding():
    b = Builder()
    scale = b.Div(b.normal(4, 1, 1), b.Sqrt(b.floats(np.full((4, 1, 1), 2))))
    return b.model(b.conv(b.Add(b.Mul(b.Tanh(b.x), scale), b.normal(4, 1, 1)), **PADDED))


def test_a_batch_norm_whose_shift_stays_is_still_reported():
    result = fold(written_out_norm_before_padding())
    assert kinds(result.model) == {"Tanh": 1, "Add": 1, "Conv": 1}
    assert [(layer.category, layer.method) for layer in result.report.folded] == [
        ("constant", "scale")
    ]
    assert [layer.reason for layer in result.report.kept] == ["zero-padding"]


def test_leftover_respells_the_whole_batch_norm():
    result = fold(written_out_norm_before_padding(), leftover="conv")
    assert kinds(result.model) == {"Tanh": 1, "Conv": 2}
    assert (len(result.report.rewritten), result.report.folded) == (1, ())


def listed(b, model):
    model.graph.input.extend(b.info(tensor.name, tensor.dims) for tensor in model.graph.initializer)
    return model


def test_all_weights_stop_being_inputs_though_nothing_folds():
    b = Builder()
    threshold = b.constant(b.floats(0.1))
    model = listed(b, b.model(b.Max(biased(b, b.PRelu(b.conv(b.x), b.normal(4, 1, 1))), threshold)))
    result = bnfold.fold(model, bench=False)
    assert [value.name for value in result.model.graph.input] == ["x", threshold]
    assert len(result.report.removed_inputs) == 5
    assert result.report.verification.verdict == "passed"
    assert bnfold.fold(model, keep_initializer_inputs=True).model == model


def padded_to_even(b, x):
    """As exporters write "same" padding: amounts that follow from the size, and a Transpose."""
    odd = b.Mod(b.Gather(b.Shape(x), ints(3)), ints(2))
    amounts = b.Reshape(b.Concat(ints(0, 0, 0, 0, 0, 1, 1), odd, axis=0), ints(4, 2))
    return b.Pad(x, b.Reshape(b.Transpose(amounts), ints(-1)), mode="edge")


def test_computed_pads_are_constants_and_hide_no_shape():
    b = Builder((2, 4, 5, 5))
    x = padded_to_even(b, padded_to_even(b, standardised(b, padded_to_even(b, b.Tanh(b.x)))))
    result = fold(b.model(b.conv(x)))
    assert not kinds(result.model).keys() & {"Sub", "Div"}


def test_a_size_that_runtimes_round_otherwise_is_no_constant():
    b = Builder((2, 4, 5, 5))
    pooled = b.MaxPool(
        b.x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1
    )  # inferred 4, really 3
    odd = b.Mod(b.Gather(b.Shape(pooled), ints(3)), ints(2))
    x = b.Pad(b.bn(b.Tanh(pooled)), b.Concat(ints(0, 0, 0, 0, 0, 0, 0), odd, axis=0))
    assert fold(b.model(b.conv(x))).report.batch_norms.after == 1
