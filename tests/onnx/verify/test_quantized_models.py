"""One last bit can tip a quantizer. That must neither fail a right fold nor hide a wrong one."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnfold
from tests.onnx.builder import Builder, feed_for, ints

DEPTH = 6


def network(batch=2):
    """With steps this fine, some quantizer tips on every input."""
    b = Builder((batch, 4, 24, 24), opset=21)
    x, step, zero = b.x, b.constant(b.floats(3e-4)), b.constant(np.int16(0))
    for index in range(DEPTH):
        x = b.DequantizeLinear(b.QuantizeLinear(x, step, zero), step, zero)
        x = b.Tanh(b.bn(b.Conv(x, b.dequantized(4, 4, 3, 3), pads=[1] * 4), name=f"norm{index}"))
    return b.model(b.Flatten(b.GlobalAveragePool(x)))


def spoil(model, ending, change):
    """A copy in which the last stored tensor with that ending is changed."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    *_, name = (name for node in model.graph.node for name in node.input if name.endswith(ending))
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), name))
    return model


def test_a_right_fold_passes_and_says_how_far_the_outputs_move():
    model = network()
    result = bnfold.fold(model, bench=False)
    for verification in result.report.verification, bnfold.verify(model, result.model):
        assert verification and 0 < verification.tensors[-1].error < 0.05
        assert "--inputs" in verification.notes[0]


def test_outputs_that_move_far_get_a_warning():
    model = network()
    planted = spoil(bnfold.fold(model, verify=False).model, "_bias", lambda bias: bias + 3)
    assert "Warning" in bnfold.verify(model, planted).notes[0]


def test_a_wrong_step_behind_a_tipped_quantizer_is_caught():
    model = network()
    folded = bnfold.fold(model, verify=False).model
    planted = spoil(folded, "_step", lambda steps: steps * [1, 1, 1.0001, 1])
    assert bnfold.verify(model, planted).worst.fold == f"norm{DEPTH - 1}"


@pytest.mark.parametrize("batch", [1, "batch"])
def test_the_top_class_is_compared_on_all_the_data(batch):
    data = np.random.default_rng(0).standard_normal((7, 4, 24, 24))
    report = bnfold.fold(network(batch), inputs=data, bench=False).report
    assert "The top class agrees on 7 of 7" in report.verification.notes[0]


def coarse_bias(tail, after=lambda b, y: b.Relu(y)):
    """A Conv with an int32 bias, then `tail`, a BatchNorm and `after`.

    Rounding the bias by half a step moves the output by many times the tolerance, but under 1%.
    """
    b = Builder()
    weight = b.dequantized(4, 1, 1, 1, low=-7, high=7)
    steps = np.float32(0.04) * numpy_helper.to_array(b.initializers[-2])
    bias = b.DequantizeLinear(
        np.array([9, -40, 2, 0], np.int32), steps, np.zeros(4, np.int32), axis=0
    )
    return b.model(after(b, b.bn(tail(b, b.Conv(b.rounded(b.x, 0.04), weight, bias, group=4)))))


@pytest.mark.parametrize(
    "tail",
    [
        lambda b, y: b.Resize(y, "", b.floats([1, 1, 2, 2])),
        lambda b, y: b.Gather(
            b.Pad(y, ints(0, 0, 1, 1, 0, 0, 1, 1), mode="edge"), ints(3, 1, 0, 2), axis=1
        ),
        lambda b, y: b.Dropout(b.Sum(y, y)),
    ],
)
def test_the_rounding_of_a_bias_is_allowed_wherever_its_shift_came_from(tail):
    assert bnfold.fold(coarse_bias(tail), bench=False).report.verification


@pytest.mark.parametrize(
    "tail", [lambda b, y: y, lambda b, y: b.AveragePool(y, kernel_shape=[2, 2])]
)
def test_an_int32_bias_may_be_off_by_half_a_step_and_no_more(tail):
    model = coarse_bias(tail)
    result = bnfold.fold(model, inputs=feed_for(model), bench=False)
    assert "Rounded 1 int32 bias to" in result.report.notes[0]
    assert bnfold.verify(model, result.model)
    planted = spoil(result.model, "_levels", lambda levels: levels + np.array([0, 1, 0, 0]))
    assert bnfold.verify(model, planted).verdict == "failed"


def test_a_rounded_bias_may_move_what_follows_it_but_hides_no_fault():
    model = coarse_bias(lambda b, y: y, after=lambda b, y: b.conv(b.Mul(y, b.Sigmoid(y))))
    result = bnfold.fold(model, bench=False)
    assert "drifts by" in result.report.verification.notes[-1]
    assert bnfold.verify(model, result.model)
    last_weight = model.graph.node[-1].input[1]
    for ending, change in (
        ("_levels", lambda levels: levels + 1),
        (last_weight, lambda weight: weight * 1.001),
    ):
        assert bnfold.verify(model, spoil(result.model, ending, change)).verdict == "failed"


@pytest.mark.parametrize(
    "layer",
    [
        lambda b: b.RNN(
            b.bn(b.x), b.dequantized(1, 3, 4, axis=1), b.normal(1, 3, 3), hidden_size=3
        ),
        lambda b: b.bn(b.Gather(b.dequantized(9, 4, axis=1), b.ArgMax(b.x, axis=1, keepdims=0))),
    ],
    ids=["recurrent", "table"],
)
def test_other_quantized_layers_are_left_alone(layer):
    b = Builder((2, 4, 4))
    model = b.model(layer(b))
    assert bnfold.fold(model, verify=False).model == model
