"""Recurrent layers absorb on their input side only, and embedding tables on their output side."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import bnfold
from tests.onnx.builder import GATES, Builder, feed_for, fold, kinds


def recurrent(b, kind, x, *rest, bias=True, **attributes):
    """Four inputs and four hidden units. `rest` are the inputs after B."""
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), 4 * GATES[kind]
    weights = b.normal(directions, rows, 4), b.normal(directions, rows, 4)
    biases = b.normal(directions, 2 * rows) if bias else ""
    return getattr(b, kind)(x, *weights, biases, *rest, hidden_size=4, outputs=2, **attributes)


def steps(b):
    return b.Transpose(b.bn(b.x), perm=[2, 0, 1])


def reasons(model):
    result = bnfold.fold(model, verify=False)
    assert result.model == model
    return [kept.reason for kept in result.report.kept]


FORMS = [
    {},
    {"bias": False},
    {"direction": "reverse"},
    {"direction": "bidirectional"},
    {"clip": 0.7},
]
FORMS += [{"direction": "bidirectional", "bias": False}]


@pytest.mark.parametrize(
    ("kind", "form"),
    [*((kind, form) for kind in GATES for form in FORMS), ("GRU", {"linear_before_reset": 1})],
)
@pytest.mark.parametrize("lengths", ["", np.int32([3, 5])], ids=["whole", "cut short"])
def test_a_norm_folds_into_the_input_side(kind, form, lengths):
    b = Builder((2, 4, "time"))
    model = b.model(*recurrent(b, kind, steps(b), lengths, **form))
    assert kinds(fold(model).model) == {"Transpose": 1, kind: 1}


def test_a_given_state_and_a_left_out_output():
    b = Builder((2, 4, "time"))
    _, last = recurrent(
        b, "LSTM", steps(b), "", b.input("h", (1, 2, 4)), b.input("c", (1, 2, 4)), b.normal(1, 12)
    )
    b.nodes[-1].output[0] = ""
    result = bnfold.fold(b.model(last), bench=False)
    assert (result.report.batch_norms.after, result.report.verification.verdict) == (0, "passed")


@pytest.mark.parametrize("kind", GATES)
def test_batch_first(kind):
    """ONNX Runtime cannot run this layout."""
    b = Builder((2, 4, 5))
    model = b.model(recurrent(b, kind, b.Transpose(b.bn(b.x), perm=[0, 2, 1]), layout=1)[0])
    folded = bnfold.fold(model, verify=False).model
    assert "BatchNormalization" not in kinds(folded)
    np.testing.assert_allclose(
        *(ReferenceEvaluator(m).run(None, feed_for(model)) for m in (model, folded)), atol=1e-5
    )


def also_the_state(b):
    x = steps(b)
    return recurrent(b, "GRU", x, "", x)[0]


RECURRENT_TRAPS = {
    "on the output": (
        "nonlinear",
        lambda b: b.bn(b.Transpose(recurrent(b, "RNN", b.Transpose(b.x))[1], perm=[1, 2, 0])),
    ),
    "also the state": ("no-rule", also_the_state),
    "along the batch": (
        "other-axis",
        lambda b: recurrent(b, "RNN", b.Transpose(b.bn(b.x), perm=[2, 1, 0]))[0],
    ),
    "given bias": (
        "dynamic-weights",
        lambda b: b.RNN(
            steps(b), b.normal(1, 4, 4), b.normal(1, 4, 4), b.input("bias", (1, 8)), hidden_size=4
        ),
    ),
}


@pytest.mark.parametrize(("reason", "build"), RECURRENT_TRAPS.values(), ids=RECURRENT_TRAPS)
def test_what_a_recurrent_layer_cannot_absorb(reason, build):
    b = Builder((4, 4, 1))
    assert reasons(b.model(build(b))) == [reason]


def ids(b):
    return b.ArgMax(b.x, axis=-1, keepdims=0)


def test_a_table_takes_a_scale_and_a_shift_with_no_new_operator():
    b = Builder(("batch", "time", 7))
    rows = b.Mul(b.Gather(b.Identity(b.normal(7, 4)), ids(b)), b.floats(2))
    folded = fold(b.model(b.bn(b.Transpose(rows, perm=[0, 2, 1])))).model
    assert kinds(folded) == {"ArgMax": 1, "Gather": 1, "Transpose": 1}
    assert len(folded.graph.initializer) == 1


def with_head(b, table):
    return b.MatMul(b.bn(b.Tanh(b.bn(b.Gather(b.Identity(table), ids(b))))), b.Transpose(table))


TABLE_TRAPS = {
    "tied to the head": (["shared-layer"] * 2, with_head),
    "read twice": (
        ["shared-layer"],
        lambda b, w: b.Mul(b.bn(b.Gather(w, ids(b))), b.Gather(w, b.Neg(ids(b)))),
    ),
    "columns": (["no-rule"], lambda b, w: b.bn(b.Gather(w, ids(b), axis=1))),
    "along the ids": (["other-axis"], lambda b, w: b.bn(b.Transpose(b.Gather(w, ids(b))))),
}


@pytest.mark.parametrize(("expected", "build"), TABLE_TRAPS.values(), ids=TABLE_TRAPS)
def test_what_a_table_cannot_absorb(expected, build):
    b = Builder((4, 4))
    assert reasons(b.model(build(b, b.constant(b.normal(4, 4))))) == expected
