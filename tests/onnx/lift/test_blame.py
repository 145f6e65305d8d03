"""Only a node that is shown to be wrong is called malformed. Any other failure is bnfold's own."""

import numpy as np
import pytest

import bnfold
from bnfold.cli import main
from bnfold.onnx.lift import table
from tests.cli.support import SAMPLE
from tests.onnx.builder import Builder, ints


def planted(*_):
    raise IndexError("planted")


def fold(model):
    return bnfold.fold(model, verify=False)


def sound(opset=18):
    b = Builder(opset=opset)
    return b.model(b.Mul(b.bn(b.conv(b.x)), b.normal(4, 1, 1)))


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("action", [fold, bnfold.inspect])
@pytest.mark.parametrize("kind", ["Conv", "BatchNormalization", "Mul"])
def test_a_bug_is_not_blamed_on_the_model(monkeypatch, kind, action, opset):
    monkeypatch.setitem(table.RULES, kind, planted)
    with pytest.raises(IndexError, match="planted"):
        action(sound(opset))


def branch(b):
    body = b.body(lambda: b.Relu(b.x))
    return b.If(np.array(True), then_branch=body, else_branch=body)


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("If", branch),
        ("Relu", lambda b: b.Relu(b.x, domain="ai.onnx")),
        ("Relu", lambda b: b.Relu(b.Unknown(b.x, domain="custom"))),
        (
            "SimplifiedLayerNormalization",
            lambda b: b.SimplifiedLayerNormalization(b.x, b.normal(6)),
        ),
        (
            "GroupNormalization",
            lambda b: b.GroupNormalization(b.x, b.normal(2), b.normal(2), num_groups=2),
        ),
    ],
)
def test_nor_on_a_sound_node_that_onnx_cannot_judge_as_it_stands(monkeypatch, kind, build):
    monkeypatch.setitem(table.RULES, kind, planted)
    b = Builder()
    with pytest.raises(IndexError, match="planted"):
        fold(b.model(build(b)))


def test_the_command_calls_a_bug_its_own(monkeypatch, capsys):
    monkeypatch.setitem(table.RULES, "Conv", planted)
    monkeypatch.delenv("BNFOLD_TRACEBACK", raising=False)
    assert main([str(SAMPLE), "--no-verify"]) == 2
    assert "a fault in bnfold (IndexError: planted)" in capsys.readouterr().err


MALFORMED = {
    "a check in a rule": lambda b: b.Transpose(b.x, perm=[0, 0, 1, 2], name="bad"),
    "an index out of range": lambda b: b.Gather(b.x, ints(9), axis=1, name="bad"),
    "a missing input": lambda b: b.Conv(b.x, name="bad"),
    "a missing attribute": lambda b: b.MaxPool(b.x, name="bad"),
    "an attribute's type": lambda b: b.Concat(b.x, b.x, axis="one", name="bad"),
    "what only inference sees": lambda b: b.MaxPool(
        b.x, kernel_shape=[2, 2], strides=[1], name="bad"
    ),
    "statistics": lambda b: b.BatchNormalization(b.x, *b.statistics()[:3], b.normal(3), name="bad"),
    "a constant": lambda b: b.Mul(b.x, b.Reshape(b.normal(4), ints(5), name="bad")),
}


@pytest.mark.parametrize("action", [fold, bnfold.inspect])
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_node_is_named(fault, opset, action):
    b = Builder(opset=opset)
    with pytest.raises(bnfold.InputError, match="node 'bad' is malformed"):
        action(b.model(MALFORMED[fault](b)))
