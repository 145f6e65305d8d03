"""Subgraphs and local functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import bnfold
from tests.onnx.builder import Builder, fold, kinds

SHAPE = (2, 4, 6, 6)


@pytest.mark.parametrize("flag", [True, False])
def test_both_branches_of_an_if(flag):
    b = Builder()
    weight = b.constant(b.normal(4, 4, 1, 1))
    branches = {
        name: b.body(lambda: b.bn(b.Conv(b.x, weight))) for name in ("then_branch", "else_branch")
    }
    model = b.model(b.If(b.input("flag", (), bool), **branches))
    result = fold(model, {"x": b.normal(*SHAPE), "flag": np.array(flag)})
    assert kinds(result.model) == {"If": 1, "Conv": 2}
    assert not result.model.graph.initializer
    assert "both changed regions" in bnfold.fold(model, bench=False).report.verification.message


def test_a_loop_body():
    b = Builder()
    ports = [b.info("step", (), np.int64), b.info("go", (), bool), b.info("state", SHAPE)]
    body = b.body(
        lambda: [b.info(b.Identity("go"), (), bool), b.Tanh(b.bn(b.conv("state")))], ports
    )
    assert (
        fold(b.model(b.Loop(np.array(3), np.array(True), b.x, body=body))).report.batch_norms.after
        == 0
    )


def test_a_scan_body():
    b = Builder((3, *SHAPE))
    body = b.body(lambda: b.bn(b.conv("item")), [b.info("item", SHAPE)])
    assert kinds(fold(b.model(b.Scan(b.x, body=body, num_scan_inputs=1))).model) == {
        "Scan": 1,
        "Conv": 1,
    }


def test_a_value_that_a_subgraph_captures_does_not_change():
    b = Builder()
    x = b.conv(b.x)
    branches = {name: b.body(lambda: b.Neg(x)) for name in ("then_branch", "else_branch")}
    result = fold(b.model(b.bn(x), b.If(np.array(True), **branches)))
    assert [kept.reason for kept in result.report.kept] == ["subgraph-boundary"]


def with_functions(b):
    norm = helper.make_node("BatchNormalization", list("igbmv"), ["o"], "norm")
    norm.attribute.append(
        AttributeProto(name="epsilon", ref_attr_name="eps", type=AttributeProto.FLOAT)
    )
    opsets = [helper.make_opsetid("", b.opset)]
    b.functions += [
        helper.make_function("local", "Norm", list("igbmv"), ["o"], [norm], opsets, ["eps"]),
        helper.make_function(
            "local", "Act", ["i"], ["o"], [helper.make_node("Tanh", ["i"], ["o"])], opsets
        ),
    ]
    x = b.x
    for name, epsilon in ("first", 0.5), ("second", 0.01):
        x = b.Act(
            b.Norm(b.conv(x), *b.statistics(), eps=epsilon, domain="local", name=name),
            domain="local",
        )
    return b.model(x)


def test_each_call_of_a_function_folds_with_its_own_attributes_and_other_calls_stay_calls():
    result = fold(with_functions(Builder()))
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "Act"] * 2
    assert [function.name for function in result.model.functions] == ["Act"]


def test_keep_takes_the_name_of_a_call():
    result = fold(with_functions(Builder()), keep="first")
    assert [node.op_type for node in result.model.graph.node] == [
        "Conv",
        "Norm",
        "Act",
        "Conv",
        "Act",
    ]
