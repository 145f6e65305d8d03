"""A written-out hard-swish becomes HardSwish."""

import numpy as np
import pytest

import bnfold
from bnfold.onnx.fold import hard_swish
from tests.onnx.builder import Builder, fold, kinds


def gate(b, x, shift=3, low=0, top=6):
    return b.Clip(b.Add(x, b.floats(shift)), b.floats(low), b.floats(top), name="gate")


def usual(b, x, **numbers):
    return b.Div(b.Mul(x, gate(b, x, **numbers), name="product"), b.floats(6), name="sixth")


SPELLINGS = {
    "usual": usual,
    "gate divided": lambda b, x: b.Mul(b.Div(gate(b, x), b.floats(6)), x),
    "x divided": lambda b, x: b.Mul(b.Div(x, b.floats([6])), gate(b, x, [3])),
    "times a sixth": lambda b, x: b.Mul(b.floats(1 / 6), b.Mul(gate(b, x), x)),
    "two factors": lambda b, x: b.Div(b.Div(b.Mul(x, gate(b, x)), b.floats(2)), b.floats(3)),
    "relu and min": lambda b, x: b.Mul(
        x, b.Div(b.Min(b.floats(6), b.Relu(b.Sub(x, b.floats(-3)))), b.floats(6))
    ),
    "unit gate": lambda b, x: b.Mul(x, gate(b, b.Div(x, b.floats(6)), 0.5, top=1)),
    "clip first": lambda b, x: b.Mul(
        x, b.Div(b.Add(b.Clip(x, b.floats(-3), b.floats(3)), b.floats(3)), b.floats(6))
    ),
    "mirrored": lambda b, x: b.Div(
        b.Mul(x, b.Clip(b.Sub(b.floats(-3), x), b.floats(-6), b.floats(0))), b.floats(-6)
    ),
    "hard sigmoid": lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=0.1666667)),
    "identities": lambda b, x: b.Div(
        b.Identity(b.Mul(b.Identity(x), b.Identity(gate(b, x)))), b.floats(6)
    ),
}
NEAR_MISSES = {
    "top": lambda b, x: usual(b, x, top=4),
    "foot": lambda b, x: usual(b, x, low=0.01),
    "shift": lambda b, x: usual(b, x, shift=3.001),
    "shift by channel": lambda b, x: usual(b, x, shift=[3, 3, 3, 3, 3, 2]),
    "more axes": lambda b, x: usual(b, x, shift=[[[[[3]]]]]),
    "slope": lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=0.17)),
    "default slope": lambda b, x: b.Mul(x, b.HardSigmoid(x)),
    "no top": lambda b, x: b.Mul(x, b.Relu(b.Add(x, b.floats(3)))),
    "other tensor": lambda b, x: b.Mul(b.Tanh(x), gate(b, x)),
    "shifted x": lambda b, x: b.Mul(b.Add(x, b.floats(1)), gate(b, x)),
    "clipped x": lambda b, x: b.Mul(b.Relu(x), gate(b, x)),
}


def wide_feed(dtype=np.float32):
    return {"x": np.linspace(-8, 8, 288).reshape(2, 4, 6, 6).astype(dtype)}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_becomes_one_operator(spelling, dtype):
    b = Builder(opset=14, dtype=dtype)
    model = b.model(SPELLINGS[spelling](b, b.x))
    result = fold(model, wide_feed(dtype), 10 * np.finfo(dtype).eps)
    assert kinds(result.model) == {"HardSwish": 1} and not result.model.graph.initializer
    assert (result.report.operators.before, result.report.operators.after) == (
        len(model.graph.node),
        1,
    )
    assert f"became HardSwish: {len(model.graph.node) - 1} operator" in result.report.notes[0]
    assert bnfold.fold(model, bench=False).report.verification


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_stays(miss):
    b = Builder()
    model = b.model(NEAR_MISSES[miss](b, b.x))
    assert bnfold.fold(model).model == model


def test_a_type_that_the_runtime_lacks_stays():
    b = Builder(dtype=np.float64)
    model = b.model(usual(b, b.x))
    assert bnfold.fold(model).model == model


@pytest.mark.parametrize("as_output", [False, True])
@pytest.mark.parametrize("place", range(3))
def test_it_stays_if_an_inner_tensor_is_needed(place, as_output):
    b = Builder()
    y, inner = usual(b, b.x), b.nodes[place].output[0]
    model = b.model(y, inner if as_output else b.Tanh(inner))
    assert bnfold.fold(model).model == model


@pytest.mark.parametrize("name", ["gate", "product", "sixth"])
def test_keep_protects_it(name):
    b = Builder()
    model = b.model(usual(b, b.x))
    assert bnfold.fold(model, keep=name).model == model


@pytest.mark.parametrize("factor", [None, 0.17, -2])
def test_another_factor_folds_into_the_next_layer(factor):
    b = Builder()
    y = b.Mul(b.x, gate(b, b.x))
    model = b.model(b.conv(b.Mul(y, b.floats(factor)) if factor else y))
    folded = fold(model, wide_feed()).model
    assert kinds(folded) == {"HardSwish": 1, "Conv": 1}
    assert bnfold.fold(folded).model == folded
    verification = bnfold.fold(model, bench=False).report.verification
    assert verification and not verification.notes


def test_it_is_found_in_a_subgraph():
    b = Builder()
    branches = {
        "then_branch": b.body(lambda: usual(b, b.x)),
        "else_branch": b.body(lambda: b.Tanh(b.x)),
    }
    result = fold(b.model(b.If(np.array(True), **branches)), wide_feed())
    assert kinds(result.model) == {"If": 1, "HardSwish": 1, "Tanh": 1}


def test_an_old_opset_stays_and_the_note_tells_what_the_flag_gains():
    b = Builder(opset=10)
    model = b.model(
        b.Div(b.Mul(b.x, b.Clip(b.Add(b.x, b.floats(3)), min=0.0, max=6.0)), b.floats(6))
    )
    result = bnfold.fold(model)
    assert result.model == model and "--opset 14 saves 3 operators" in result.report.notes[0]
    assert kinds(fold(model, wide_feed(), opset=14).model) == {"HardSwish": 1}


def test_a_wrong_rewrite_is_caught_where_it_ends(monkeypatch):
    monkeypatch.setitem(hard_swish._TOLERANCES, 1, 0.4)
    b = Builder()
    with pytest.raises(bnfold.VerificationError, match="is at fault"):
        bnfold.fold(b.model(b.Mul(b.Tanh(usual(b, b.x, shift=2.5)), b.floats(0))))
