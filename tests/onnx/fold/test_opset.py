"""`opset=` converts the model before the fold."""

import numpy as np
import onnx
import pytest
from onnx import helper, version_converter

import bnfold
from tests.onnx.builder import Builder, assert_same_function, assert_valid, fold, kinds, pair

RESPELLED = {
    "softmax over several axes": (11, lambda b, x: b.Softmax(x, axis=1)),
    "squeeze": (11, lambda b, x: b.Squeeze(b.Unsqueeze(x, axes=[0]), axes=[0])),
    "upsample": (9, lambda b, x: b.Upsample(x, b.floats([1, 1, 2, 2]), mode="linear")),
    "scatter": (
        9,
        lambda b, x: b.Scatter(x, np.zeros((1, 1, 1, 1), np.int64), b.floats([[[[2]]]])),
    ),
    "pad": (10, lambda b, x: b.Pad(x, pads=[0, 0, 1, 1] * 2, value=1.5)),
    "sequence": (11, lambda b, x: b.SequenceAt(b.SplitToSequence(b.Identity(x)), np.int64(0))),
    "one tensor twice": (11, lambda b, x: b.Add(x, x)),
    "batch norm": (7, lambda b, x: b.bn(x, spatial=1)),
    "another domain": (11, lambda b, x: b.Gelu(x, domain="com.microsoft")),
}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("case", RESPELLED)
def test_a_converted_model_keeps_its_function_and_its_names(case, is_last):
    version, build = RESPELLED[case]
    b = Builder(("batch", 4, "height", 6), opset=version)
    y = build(b, b.Tanh(b.x))
    model = b.model(y if is_last else b.Tanh(y), ir_version=5)
    for part in (model, model.graph, *model.graph.node):
        part.doc_string = "told"
        part.metadata_props.add(key="made by", value="hand")
    result = fold(model, opset=15)
    after = result.model
    assert (after.opset_import[0].version, after.ir_version) == (15, 8)
    assert after.opset_import[1:] == model.opset_import[1:]
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    nodes = {node.name: node for node in after.graph.node}
    for part in (after, after.graph, *(nodes[node.name] for node in model.graph.node)):
        assert (part.doc_string, part.metadata_props[0].value) == ("told", "hand")
    assert {node.output[0] for node in model.graph.node} <= {
        node.output[0] for node in after.graph.node
    }
    assert result.report.operators.after == sum(
        node.op_type != "Constant" for node in after.graph.node
    )
    assert result.report.notes == (f"Converted from opset {version} to 15.",)
    assert bnfold.fold(after, opset=15).model == after
    assert bnfold.fold(model, opset=15, bench=False).report.verification


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize(
    ("scales", "resizes"), [([0.7, 0.4], 1), ([1.7, 1], 1), ([0.7, 1.6], 2), ([0.5, 2], 2)]
)
def test_a_nearest_resize_picks_the_same_pixels(scales, resizes, is_computed):
    b = Builder((1, 2, 11, 13), opset=10)
    scales = b.floats([1, 1, *scales])
    model = b.model(b.Resize(b.x, b.input("scales", [4]) if is_computed else scales))
    feed = {"x": b.normal(1, 2, 11, 13)} | ({"scales": scales} if is_computed else {})
    result = fold(model, feed, tolerance=0, opset=14)
    assert kinds(result.model)["Resize"] == (2 if is_computed else resizes)


def test_a_clip_and_a_pad_get_inputs_of_their_own_type():
    b = Builder(opset=10, dtype=np.float16)
    fold(b.model(b.Pad(b.Clip(b.x, max=0.5), pads=[0, 0, 1, 1] * 2, value=1.5)), opset=14)


def test_a_node_that_would_be_converted_wrongly_is_named():
    b = Builder(opset=18)
    model = b.model(b.GroupNormalization(b.x, b.normal(2), b.normal(2), num_groups=2, name="gn"))
    with pytest.raises(bnfold.InputError, match="'gn' wrongly"):
        bnfold.fold(model, opset=21, verify=False)


def test_a_scan_with_a_batch_axis_is_refused():
    b = Builder((1, 3, 4), opset=8)
    body = b.body(lambda: b.Neg("item"), [b.info("item", (4,))])
    model = b.model(b.Scan("", b.x, body=body, num_scan_inputs=1, name="scan"))
    with pytest.raises(bnfold.InputError, match="'scan' wrongly"):
        bnfold.fold(model, opset=14, verify=False)


def test_a_function_with_an_attribute_that_is_gone_is_expanded():
    b = Builder(opset=13)
    inner = helper.make_node("ReduceMean", ["a"], ["b"])
    inner.attribute.add(name="axes", type=onnx.AttributeProto.INTS, ref_attr_name="along")
    outer = helper.make_node("Inner", ["a"], ["b"], domain="local")
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("local", 1)]
    b.functions += [
        helper.make_function("local", name, ["a"], ["b"], [node], opsets, ["along"])
        for name, node in (("Inner", inner), ("Outer", outer))
    ]
    assert kinds(fold(b.model(b.Outer(b.x, domain="local")), opset=18).model) == {"ReduceMean": 1}


def test_subgraphs_are_converted():
    b = Builder(opset=11)
    x = b.Unsqueeze(b.x, axes=[0])
    bodies = {
        name: b.body(lambda: b.Softmax(b.Squeeze(x, axes=[0])))
        for name in ("then_branch", "else_branch")
    }
    assert kinds(fold(b.model(b.If(np.array(True), **bodies)), opset=14).model)["Flatten"] == 2


def test_a_function_stays_unless_its_nodes_change():
    b = Builder(opset=11)
    for name, attributes in (
        ("Relu", {}),
        ("Unsqueeze", {"axes": [0]}),
        ("Squeeze", {"axes": [0]}),
    ):
        nodes = [helper.make_node(name, ["a"], ["b"], **attributes)]
        b.functions.append(
            helper.make_function(
                "local", f"My{name}", ["a"], ["b"], nodes, [helper.make_opsetid("", 11)]
            )
        )
    after = fold(
        b.model(b.MyUnsqueeze(b.MyRelu(b.x, domain="local"), domain="local")), opset=14
    ).model
    assert [node.op_type for node in after.graph.node] == ["MyRelu", "Constant", "Unsqueeze"]
    assert [function.name for function in after.functions] == ["MyRelu"]


@pytest.mark.parametrize("keep", [False, True])
def test_the_weights_of_an_ir_3_file_do_not_become_real_inputs(keep):
    b = Builder(opset=8)
    y = b.Pow(b.conv(b.x), b.floats(2))
    b.inputs += [b.info(tensor.name, tensor.dims) for tensor in b.initializers]
    result = bnfold.fold(
        b.model(y, ir_version=3), opset=14, keep_initializer_inputs=keep, bench=False
    )
    assert (len(result.model.graph.input), len(result.report.removed_inputs)) == (
        (4, 0) if keep else (1, 3)
    )


def test_the_converter_never_sees_the_weights(tmp_path, monkeypatch):
    b, sizes, convert = Builder(opset=11), [], version_converter.convert_version
    model = b.model(b.Softmax(b.bn(b.conv(b.x, gives=2048), 2048)))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True)
    monkeypatch.setattr(
        version_converter,
        "convert_version",
        lambda m, n: sizes.append(m.ByteSize()) or convert(m, n),
    )
    bnfold.fold(tmp_path / "in.onnx", opset=14, bench=False).save(tmp_path / "out.onnx")
    assert max(sizes) < 2048 and (tmp_path / "out.onnx").stat().st_size < 2048
    assert_valid(onnx.load(tmp_path / "out.onnx"))
    assert_same_function(*(onnx.load(tmp_path / name) for name in ("in.onnx", "out.onnx")))


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (13, "cannot lower"),
        (999, "knows no opset 999"),
        (0, "whole number"),
        ("14", "whole number"),
    ],
)
def test_an_impossible_opset_is_refused(wanted, message):
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(pair(), opset=wanted)


def test_a_failure_of_the_converter_names_the_fix():
    b = Builder(opset=11)
    y = b.Resize(
        b.x,
        b.floats([]),
        b.floats([1, 1, 2, 2]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    with pytest.raises(
        bnfold.InputError, match=r"cannot convert the model from opset 11 to 14.*without --opset"
    ):
        bnfold.fold(b.model(y), opset=14)


def test_a_wrong_conversion_is_caught_and_suspected(monkeypatch):
    b = Builder(opset=11)
    monkeypatch.setattr(version_converter, "convert_version", lambda model, _: model)
    with pytest.raises(bnfold.VerificationError, match="conversion may be the cause"):
        bnfold.fold(b.model(b.Softmax(b.x, axis=1)), opset=14)
