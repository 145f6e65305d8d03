"""A fold relies only on values that are the same on every run, computed as a runtime does."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import bnfold
from tests.onnx.builder import Builder, assert_same_function, feed_for, fold, ints, kinds

SWAP = {
    "split": (
        (1, 3),
        (3, 1),
        lambda b, y, n: b.conv(b.Concat(*b.Split(y, n, axis=1, outputs=2)[::-1], axis=1)),
    ),
    "reshape": ((2, 4, 36), (4, 4, 18), lambda b, y, n: b.conv(b.Reshape(y, n), kernel=(1,))),
    "slice": (
        (0,),
        (1,),
        lambda b, y, n: b.conv(b.Slice(y, n, b.Add(n, ints(2)), ints(1)), takes=2),
    ),
}


def list_inputs(model, names=None):
    for tensor in model.graph.initializer:
        if names is None or tensor.name in names:
            model.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    return model


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(("default", "other", "build"), SWAP.values(), ids=SWAP)
def test_an_input_with_a_default_may_be_fed_another_value(default, other, build, keep):
    b = Builder()
    name = b.constant(ints(*default))
    model = list_inputs(b.model(build(b, b.bn(b.Tanh(b.x)), name)), [name])
    folded = bnfold.fold(model, verify=False, keep_initializer_inputs=keep).model
    assert_same_function(model, folded, {**feed_for(model), name: ints(*other)})


def test_sizes_upstream_of_a_fold_stop_being_inputs_where_an_exporter_listed_everything():
    b = Builder()
    sizes, count = b.constant(ints(1, 3)), b.constant(ints(2))
    first, second = b.Split(b.x, sizes, axis=1, outputs=2)
    y = b.conv(b.Concat(b.Tanh(first), b.bn(b.Tanh(second), 3), axis=1))
    result = fold(list_inputs(b.model(b.TopK(y, count, outputs=2)[0])))
    assert not result.report.kept
    assert [value.name for value in result.model.graph.input] == ["x", count]


POOLS = {
    "overhangs": ("AveragePool", {"kernel_shape": [3], "strides": [2], "count_include_pad": 1}),
    "misses the input": ("AveragePool", {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}),
    "maximum of nothing": ("MaxPool", {"kernel_shape": [2], "dilations": [3], "pads": [1, 1]}),
}


@pytest.mark.parametrize(("kind", "window"), POOLS.values(), ids=POOLS)
def test_a_window_that_may_not_fit_is_crossed_only_where_the_size_is_known(kind, window):
    def pooled(width):
        b = Builder((2, 4, width), opset=19)
        return b.model(
            b.bn(getattr(b, kind)(b.conv(b.x, kernel=(1,)), **window), gamma=[0.1, 0.2, 0.1, 0.2])
        )

    assert not fold(pooled(8)).report.kept
    assert fold(pooled("w"), feed_for(pooled("w"), free=2)).report.kept


COMPUTED = {
    "unsorted axes": (11, lambda b: b.Unsqueeze(b.normal(4), axes=[1, 0])),
    "unsorted axes of a squeeze": (11, lambda b: b.Squeeze(b.normal(1, 4, 1, 1), axes=[2, 0])),
    "no axes": (13, lambda b: b.Squeeze(b.normal(4, 1), ints())),
    "backward from before the start": (
        13,
        lambda b: b.Slice(b.normal(4), ints(-9), ints(-99), ints(0), ints(-1)),
    ),
}


@pytest.mark.parametrize(("opset", "build"), COMPUTED.values(), ids=COMPUTED)
def test_a_constant_is_computed_as_the_runtime_does(opset, build):
    b = Builder((2, 4, 4), opset=opset)
    fold(b.model(b.bn(b.Mul(b.conv(b.x, kernel=(1,)), build(b)))))


def test_a_weight_with_opset_6_broadcasting_is_left_alone():
    b = Builder(opset=6)
    model = b.model(
        b.bn(b.Conv(b.x, b.Mul(b.normal(4, 4, 4, 4), b.normal(4), broadcast=1, axis=0)), is_test=1)
    )
    assert [kept.reason for kept in bnfold.fold(model, verify=False).report.kept] == ["no-rule"]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")
def test_a_gemm_of_unknown_rank_need_not_give_a_matrix():
    b = Builder(("n", 4, 4), opset=29)
    model = b.model(
        b.bn(b.Gemm(b.Squeeze(b.x), b.normal(4, 4), b.normal(4))), ir_version=onnx.IR_VERSION
    )
    feed = feed_for(model)
    before, after = (
        ReferenceEvaluator(m).run(None, feed)[0]
        for m in (model, bnfold.fold(model, verify=False).model)
    )
    np.testing.assert_allclose(after, before, atol=1e-4)


def test_a_variance_a_hair_below_zero_folds():
    b = Builder()
    statistics = [*b.statistics()[:3], b.floats([-7.8e-13, 1, 0.5, 2])]
    assert kinds(fold(b.model(b.BatchNormalization(b.conv(b.x), *statistics))).model) == {"Conv": 1}


def test_spatial_zero_with_vectors_folds_and_verifies():
    def network(spatial):
        b = Builder(opset=7)
        return b.model(b.bn(b.Tanh(b.bn(b.conv(b.x), spatial=spatial)), spatial=spatial))

    result = bnfold.fold(network(0), bench=False)
    assert (result.report.verification.verdict, result.report.batch_norms.after) == ("passed", 1)
    assert_same_function(network(1), result.model)
    assert bnfold.verify(network(0), network(1)).verdict == "passed"


@pytest.mark.parametrize("annotated", ["weight", "product"])
def test_a_tensor_with_a_quantization_annotation_keeps_its_value(annotated):
    b = Builder((2, 4))
    weight = b.constant(b.normal(4, 4))
    product = b.MatMul(b.x, weight)
    model = b.model(b.bn(b.Add(product, b.normal(4))))
    note = model.graph.quantization_annotation.add(
        tensor_name={"weight": weight, "product": product}[annotated]
    )
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value=model.graph.initializer[1].name)
    result = fold(model)
    assert [kept.reason for kept in result.report.kept] == ["quantized"]
    assert model.graph.node[0] in result.model.graph.node


def test_sharding_specs_follow_the_folded_tensors():
    b = Builder()
    model = b.model(b.bn(b.conv(b.x)))
    conv = model.graph.node[0]
    setup = conv.device_configurations.add(configuration_id="pair")
    for name in (conv.input[1], conv.output[0]):
        setup.sharding_spec.add(tensor_name=name, device=[0, 1])
    [conv] = bnfold.fold(model, verify=False).model.graph.node
    assert [spec.tensor_name for spec in conv.device_configurations[0].sharding_spec] == [
        conv.input[1],
        conv.output[0],
    ]


@pytest.mark.parametrize("form", ["conv", "affine"])
@pytest.mark.parametrize("static", [False, True])
def test_leftovers_go_through_the_runtimes_quantizers(tmp_path, form, static):
    from onnxruntime import quantization

    b = Builder()
    model = b.model(b.conv(b.bn(b.Relu(b.conv(b.x))), kernel=(3, 3), pads=[1] * 4))
    feed, folded, quantized = feed_for(model), tmp_path / "folded.onnx", tmp_path / "int8.onnx"
    bnfold.fold(model, verify=False, leftover=form).save(folded)

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    if static:
        quantization.quantize_static(folded, quantized, Reader())
    else:
        quantization.quantize_dynamic(folded, quantized, weight_type=quantization.QuantType.QUInt8)
    assert_same_function(model, quantized, feed, tolerance=0.1)
