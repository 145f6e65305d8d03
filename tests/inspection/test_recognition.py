"""Every spelling of a norm is listed as what it is, in each form that a model comes in."""

import io

import numpy as np
import onnx
import pytest
import torch

import bnfold
from tests.inspection.spellings import C, Lookalikes, zoo
from tests.onnx.builder import Builder, ints

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(2, C, C, C, generator=torch.Generator().manual_seed(0))


def exported(model, **options):
    file = io.BytesIO()
    torch.onnx.export(model, (X,), file, dynamo=False, do_constant_folding=False, **options)
    return onnx.load_from_string(file.getvalue())


def facts(layer):
    return layer.kind, layer.axes, layer.groups, layer.trainable


def test_a_module_lists_each_spelling_under_its_path():
    model, expected = zoo()
    assert {layer.name: facts(layer) for layer in bnfold.inspect(model, (X,)).layers} == expected


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_lists_each_spelling(decomposed):
    model, expected = zoo()
    program = torch.export.export(model, (X,))
    program = program.run_decompositions() if decomposed else program
    assert {layer.name: facts(layer) for layer in bnfold.inspect(program).layers} == expected


@pytest.mark.parametrize("opset", [13, 17])
def test_the_torchscript_exporters_spellings(opset):
    model, expected = zoo()
    model.rms = torch.nn.Identity()  # this exporter has no rule for it
    del expected["rms"]
    layers = bnfold.inspect(exported(model, opset_version=opset)).layers
    assert {layer.name.split("/")[1]: facts(layer) for layer in layers} == expected


@pytest.mark.parametrize("opset", [18, 23])
def test_the_dynamo_exporters_spellings(opset):
    model, expected = zoo()
    proto = torch.onnx.export(model, (X,), opset_version=opset, verbose=False).model_proto
    assert list(map(facts, bnfold.inspect(proto).layers)) == list(expected.values())


def test_only_a_batch_norm_by_the_batch_is_a_warning():
    model, _ = zoo()
    found = bnfold.inspect(model, (X,))
    assert [(finding.layer, finding.code) for finding in found.warnings] == [
        ("by_batch", "no-running-statistics")
    ]
    assert [layer.name for layer in found.layers if layer.statistics == "frozen"] == [
        "batch",
        "frozen",
    ]
    assert {layer.reason for layer in found.layers if layer.kind != "BatchNorm"} == {
        "input-statistics"
    }


def test_lookalikes_are_not_listed():
    assert bnfold.inspect(Lookalikes().eval(), (X,)).layers == ()
    assert bnfold.inspect(exported(Lookalikes())).layers == ()


def test_a_layer_norm_between_unrelated_reshapes_is_no_group_norm():
    b = Builder((2, 6, 8))
    heads = b.LayerNormalization(b.Reshape(b.x, ints(2, 6, 2, 4)), b.floats(np.ones(4)))
    (layer,) = bnfold.inspect(b.model(b.Reshape(heads, ints(2, 6, 8)))).layers
    assert (layer.kind, layer.axes) == ("LayerNorm", (3,))


def test_a_frozen_chain_is_listed_with_its_fate():
    b = Builder()
    chain = b.Add(
        b.Mul(b.conv(b.x, name="conv"), b.normal(4, 1, 1), name="chain"), b.normal(4, 1, 1)
    )
    (layer,) = bnfold.inspect(b.model(chain)).layers
    assert (layer.name, layer.kind, layer.axes, layer.stored) == (
        "chain",
        "BatchNorm",
        (0, 2, 3),
        8,
    )
    assert (layer.action, layer.detail) == ("fold", "backward into conv")


def test_norms_inside_subgraphs_are_listed():
    b = Builder()
    flag = b.input("flag", (), np.bool_)
    branches = {
        "then_branch": b.body(lambda: b.bn(b.conv(b.x), name="inner")),
        "else_branch": b.body(lambda: b.Relu(b.x)),
    }
    assert [
        (layer.name, layer.action)
        for layer in bnfold.inspect(b.model(b.If(flag, **branches))).layers
    ] == [("inner", "fold")]


@pytest.mark.parametrize("name", ["", "same"])
def test_nodes_without_a_name_of_their_own_keep_their_fates_apart(name):
    b = Builder()
    model = b.model(b.Tanh(b.bn(b.Tanh(b.bn(b.bn(b.conv(b.x)))))))
    for node in model.graph.node:
        node.name = name
    layers = bnfold.inspect(model).layers
    assert [layer.action for layer in layers] == ["fold", "fold", "keep"]
    assert len({layer.name for layer in layers}) == 3
