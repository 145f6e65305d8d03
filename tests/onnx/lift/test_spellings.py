"""The many ways in which exporters write the same BatchNorm."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

import bnfold
from tests.onnx.builder import Builder, assert_valid, fold, ints, kinds, pair


@pytest.mark.parametrize("opset", [7, 8, 9, 11, 13, 14, 15, 21, 23])
def test_opsets(opset):
    result = fold(pair(opset=opset))
    assert kinds(result.model) == {"Conv": 1, "Relu": 1}
    assert result.model.opset_import[0].version == opset


def test_the_newest_opset():
    result = bnfold.fold(pair(opset=onnx.defs.onnx_opset_version()), verify=False)
    assert_valid(result.model)
    assert kinds(result.model) == {"Conv": 1, "Relu": 1}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-12)])
def test_number_types(dtype, tolerance):
    b = Builder((3, 4), dtype=dtype)
    model = b.model(b.bn(b.Gemm(b.x, b.normal(4, 4))))
    assert kinds(fold(model, tolerance=tolerance).model) == {"Gemm": 1}
    assert bnfold.fold(model, bench=False).report.verification


def test_bfloat16_gives_the_float32_fold_rounded():
    folded = []
    for dtype in ml_dtypes.bfloat16, np.float32:
        b = Builder(dtype=dtype)
        b.floats = lambda values, dtype=dtype: (
            np.asarray(values).astype(ml_dtypes.bfloat16).astype(dtype)
        )
        model = bnfold.fold(b.model(b.bn(b.conv(b.x))), verify=False).model
        folded.append([numpy_helper.to_array(tensor) for tensor in model.graph.initializer])
    for narrow, wide in zip(*folded, strict=True):
        assert narrow.dtype == ml_dtypes.bfloat16
        np.testing.assert_allclose(narrow.astype(np.float32), wide, rtol=2**-8)


def test_float32_statistics_on_float16_data():
    b = Builder(dtype=np.float16, opset=15)
    model = b.model(
        b.BatchNormalization(b.conv(b.x), *(array.astype(np.float32) for array in b.statistics()))
    )
    result = bnfold.fold(model, verify=False)
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {TensorProto.FLOAT16}
    assert kinds(result.model) == {"Conv": 1}


WEIGHTS = {
    "constant node": lambda b, w: b.Constant(value=numpy_helper.from_array(w)),
    "identity": lambda b, w: b.Identity(w),
    "cast": lambda b, w: b.Cast(w.astype(np.float16), to=TensorProto.FLOAT),
    "reshape": lambda b, w: b.Reshape(w.ravel(), ints(*w.shape)),
    "transpose": lambda b, w: b.Transpose(w.T),
    "product": lambda b, w: b.Mul(w, b.floats(2)),
}


@pytest.mark.parametrize("spell", WEIGHTS.values(), ids=WEIGHTS)
def test_weights_behind_other_nodes(spell):
    b = Builder()
    x = b.Conv(b.x, spell(b, b.normal(4, 4, 1, 1)))
    result = fold(b.model(b.BatchNormalization(x, *(spell(b, array) for array in b.statistics()))))
    assert kinds(result.model) == {"Conv": 1}
    assert len(result.model.graph.initializer) == 2


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_chain_of_constants(channels_last):
    b = Builder()
    x, shape = b.conv(b.x), (4,) if channels_last else (1, 4, 1, 1)
    x = b.Transpose(x, perm=[0, 2, 3, 1]) if channels_last else x
    x = b.Div(b.Sub(x, b.normal(*shape)), 2 + b.normal(*shape))
    result = fold(b.model(b.Sub(b.normal(*shape), b.Mul(b.normal(*shape), x))))
    assert set(kinds(result.model)) <= {"Conv", "Transpose"}
    assert result.report.batch_norms.before == 1


def gelu(b, x):
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, b.floats(2**0.5))), b.floats(1))), b.floats(0.5))


def hard_swish(b, x):
    return b.Div(b.Mul(x, b.Clip(b.Add(x, b.floats(3)), b.floats(0), b.floats(6))), b.floats(6))


def layer_norm(b, x):
    centred = b.Sub(x, b.ReduceMean(x, ints(-1)))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, b.floats(2)), ints(-1)), b.floats(1e-5)))
    return b.Add(b.Mul(b.Div(centred, deviation), b.normal(4)), b.normal(4))


def attention(b, x):
    scores = b.Div(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), b.floats(2))
    return b.Softmax(b.Add(b.Identity(scores), b.floats(np.zeros(4))))


@pytest.mark.parametrize("pattern", [gelu, hard_swish, layer_norm, attention])
def test_patterns_that_runtimes_fuse_are_left_alone(pattern):
    b = Builder(
        (2, 4, 4), opset=13 if pattern is hard_swish else 18
    )  # from 14 on, it becomes HardSwish
    x = pattern(b, b.Add(b.MatMul(b.x, b.normal(4, 4)), b.normal(4)))
    model = b.model(b.Add(b.MatMul(x, b.normal(4, 4)), b.normal(4)))
    assert bnfold.fold(model).model == model


def test_statistics_for_each_position_stay():
    b = Builder((2, 4, 3), opset=7)
    x = b.BatchNormalization(
        b.conv(b.x, kernel=[1]), *(a.reshape(4, 3) for a in b.statistics(12)), spatial=0
    )
    assert [kept.reason for kept in fold(b.model(x)).report.kept] == ["other-axis"]


def listed_as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


@pytest.mark.parametrize("ir_version", [3, 8])
def test_initializers_that_are_inputs(ir_version):
    model = listed_as_inputs(pair(opset=8))
    model.ir_version = ir_version
    result = fold(model)
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert set(result.report.removed_inputs) == {tensor.name for tensor in model.graph.initializer}
    kept = bnfold.fold(model, keep_initializer_inputs=True)
    assert kept.model == model
    assert [layer.reason for layer in kept.report.kept] == ["initializer-input"]


def test_a_pair_folds_with_no_shapes_at_all():
    b = Builder(shape=None)
    feed = {"x": b.normal(2, 4, 5, 5)}
    assert kinds(fold(b.model(b.bn(b.conv(b.x))), feed).model) == {"Conv": 1}


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_flatten_that_asks_for_the_batch_size(opset):
    b = Builder(("batch", 4, 2, 2), opset=opset)
    x = b.bn(b.Tanh(b.x))
    shape = b.Concat(b.Gather(b.Shape(x), ints(0)), ints(-1), axis=0)
    assert (
        fold(b.model(b.MatMul(b.Reshape(x, shape), b.normal(16, 3)))).report.batch_norms.after == 0
    )


def test_everything_else_is_as_it_was():
    model = pair(shape=("batch", 4, "height", -1))
    model.doc_string, model.producer_name, model.graph.node[2].doc_string = (
        "about",
        "someone",
        "a note",
    )
    helper.set_model_props(model, {"labels": "cat,dog"})
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.ones(1, np.float32), "sparse"),
        numpy_helper.from_array(ints(2)),
        [4],
    )
    model.graph.sparse_initializer.append(sparse)
    before = model.SerializeToString()
    folded = bnfold.fold(model, bench=False).model
    assert model.SerializeToString() == before
    assert bnfold.fold(model, verify=False).model.SerializeToString() == folded.SerializeToString()
    assert folded.graph.node[-1] == model.graph.node[-1]
    for proto in model, folded:
        del proto.graph.node[:], proto.graph.initializer[:]
    assert folded == model


def test_a_zipmap_output():
    b = Builder((3, 4))
    labelled = b.ZipMap(
        b.bn(b.Gemm(b.x, b.normal(4, 4))), classlabels_int64s=range(4), domain="ai.onnx.ml"
    )
    scores = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model = b.model(helper.make_value_info(labelled, helper.make_sequence_type_proto(scores)))
    result = bnfold.fold(model, bench=False)
    assert result.report.verification
    assert kinds(result.model) == {"Gemm": 1, "ZipMap": 1}
    assert result.model.graph.output == model.graph.output


def test_nodes_out_of_order():
    model = pair()
    model.graph.node.reverse()
    assert kinds(fold(model).model) == {"Conv": 1, "Relu": 1}


def test_a_conv_that_gains_a_bias_can_still_be_quantized(tmp_path):
    b = Builder()
    weight = b.Constant(value=onnx.numpy_helper.from_array(b.normal(4, 4, 1, 1)))
    result = fold(
        b.model(b.info(b.Relu(b.Add(b.Conv(b.x, weight), b.normal(4, 1, 1))), (2, 4, 6, 6)))
    )
    result.save(tmp_path / "folded.onnx")
    quantize_dynamic(tmp_path / "folded.onnx", tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    assert kinds(onnx.load(tmp_path / "int8.onnx"))["ConvInteger"] == 1
