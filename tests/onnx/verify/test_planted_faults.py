"""Break a fold rule on purpose. The random-graph test and verification must each notice."""

import dataclasses

import pytest

import bnfold
from bnfold.core import ops
from bnfold.core.arrays import ONE
from bnfold.core.layer import Layer
from bnfold.onnx.lift import affines
from tests.onnx.builder import Builder, fold
from tests.onnx.fold.test_random_graphs import check

NEW_WEIGHT, NEW_BIAS = Layer.new_weight, Layer.new_bias


def drop_epsilon(patch):
    def batch_norm(gamma, beta, mean, variance, epsilon, axis):
        return ops.batch_norm(gamma, beta, mean, variance, 1e-12, axis)

    patch.setattr(affines, "batch_norm", batch_norm)


def scale_the_wrong_axis(patch):
    def new_weight(layer, dtype):
        square = layer.weight_shape[0] == layer.weight_shape[1] and layer.groups == 1
        return NEW_WEIGHT(
            dataclasses.replace(layer, inputs_first=layer.inputs_first != square), dtype
        )

    patch.setattr(Layer, "new_weight", new_weight)


def leave_the_bias_unscaled(patch):
    def new_bias(layer, dtype):
        return NEW_BIAS(dataclasses.replace(layer, edit=layer.edit._replace(out_scale=ONE)), dtype)

    patch.setattr(Layer, "new_bias", new_bias)


def ignore_padding(patch):
    always_false = property(lambda layer: False, lambda layer, value: None)
    patch.setattr(Layer, "reads_zero_padding", always_false)


FAULTS = [drop_epsilon, scale_the_wrong_axis, leave_the_bias_unscaled, ignore_padding]


def victim():
    b = Builder()
    x = b.Tanh(b.bn(b.conv(b.x), name="first"))
    return b.model(b.conv(b.bn(x, name="second"), kernel=(3, 3), pads=[1] * 4))


def test_the_victim_is_sound_without_a_fault():
    fold(victim())
    assert bnfold.fold(victim(), bench=False).report.verification


@pytest.mark.parametrize("plant", FAULTS)
def test_verification_names_the_fold_at_fault(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(bnfold.VerificationError) as raised:
        bnfold.fold(victim())
    assert raised.value.report.verification.worst.fold == (
        "second" if plant is ignore_padding else "first"
    )


@pytest.mark.parametrize("plant", FAULTS)
def test_the_random_graph_test_fails(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(100):
            check(seed)
