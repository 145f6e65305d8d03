"""A right fold passes with no flags, and a slightly wrong one fails, wherever it stands.

`b` is a `Builder`: `b.Relu(x)` adds a node, and `b.x` is the input. It numbers tensors from
`b.serial`, so two models that start from different numbers share no inner name.
"""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from tests.onnx.builder import Builder, ints, pair

SHAPE = (2, 4, 6, 6)


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def spoiled(model, factor, position=0):
    """A copy in which one initializer is scaled."""
    copy = copy_of(model)
    tensor = copy.graph.initializer[position]
    array = numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return copy


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def with_wrong_channel(folded, share, position=1):
    """A copy in which one channel of a folded layer's weight, or of its bias, is too large."""
    copy = copy_of(folded)
    graphs = list(graphs_in(copy.graph))
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    layers = [
        node
        for graph in graphs
        for node in graph.node
        if node.op_type in ("Conv", "Gemm") and "folded" in node.input[1]
    ]
    tensor = stored[layers[-1].input[position]]
    array = numpy_helper.to_array(tensor).copy()
    array[1] = array[1].astype(float) * (1 + share)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return copy


def block(b, x):
    return b.bn(b.conv(x, kernel=(3, 3), pads=[1] * 4), name="norm")


def plain(b):
    return b.model(b.Relu(block(b, b.x)))


def dead_relu_after(b):
    return b.model(b.Relu(b.Sub(b.Tanh(block(b, b.x)), b.floats(2))))


def dead_relu_before(b):
    return b.model(block(b, b.Relu(b.Sub(b.Tanh(b.x), b.floats(2)))))


def before_another_fold(b):
    return b.model(b.Tanh(block(b, b.Tanh(b.bn(b.conv(b.x))))))


def beside_a_mask(b):
    mask = b.floats(np.triu(np.full((6, 6), -6e4), 1))
    return b.model(b.Softmax(b.Add(b.Tanh(block(b, b.x)), mask)))


def quiet_channel(b):
    statistics = map(b.floats, ([1, 0.005, 1, 1], [0] * 4, [0] * 4, [1] * 4))
    return b.model(b.BatchNormalization(b.conv(b.x), *statistics, name="norm"))


def one_value_per_channel(b):
    x = b.Flatten(b.Tanh(b.ReduceMax(b.x, ints(0, 2, 3))))
    return b.model(b.bn(b.Gemm(x, b.normal(4, 4), b.normal(4), transB=1), name="norm"))


def branch_not_taken(b):
    never = b.Greater(b.ReduceMean(b.x, keepdims=0), b.floats(200))
    branches = {
        "then_branch": b.body(lambda: block(b, b.x)),
        "else_branch": b.body(lambda: b.Neg(b.x)),
    }
    return b.model(b.If(never, **branches))


def loop_not_entered(b):
    ports = [b.info("step", (), np.int64), b.info("go", (), bool), b.info("state")]
    body = b.body(lambda: [b.info(b.Identity("go"), (), bool), block(b, "state")], ports)
    return b.model(b.Loop(np.array(0), np.array(True), b.x, body=body))


def in_a_scan(b):
    body = b.body(lambda: block(b, "row"), [b.info("row")])
    return b.model(b.Scan(b.Unsqueeze(b.x, ints(0)), body=body, num_scan_inputs=1))


def in_unnamed_function_calls(b):
    opsets = [helper.make_opsetid("", b.opset)]
    formal = ["x", "w", "scale", "shift", "mean", "variance", "y"]
    nodes = [
        helper.make_node("Conv", formal[:2], ["t"]),
        helper.make_node("BatchNormalization", ["t", *formal[2:6]], ["u"]),
        helper.make_node("Tanh", ["u"], ["y"]),
    ]
    b.functions.append(helper.make_function("local", "Block", formal[:6], ["y"], nodes, opsets))
    x = b.Block(b.x, b.normal(4, 4, 1, 1), *b.statistics(), domain="local")
    x = b.Block(x, b.input("fed", (4, 4, 1, 1)), *b.statistics(), domain="local")
    for node in b.nodes:
        node.name = ""
    return b.model(x)


def before_a_plugin(b):
    return b.model(b.Plugin(block(b, b.x), domain="vendor"))


def after_a_plugin(b):
    return b.model(block(b, b.Plugin(b.x, domain="vendor")))


def linear_after_a_plugin(b):
    x = b.Plugin(b.x, domain="vendor")
    return b.model(b.bn(b.Gemm(x, b.normal(4, 7), b.normal(4), transB=1), name="norm"))


def two_sizes_after_a_plugin(b):
    large = b.Tanh(b.conv(b.Plugin(b.x, domain="vendor")))
    small = b.Tanh(b.conv(large, strides=[2, 2]))
    return b.model(b.bn(b.Add(b.conv(large, strides=[2, 2]), b.conv(small)), name="norm"))


def string_input(b):
    b.inputs = [helper.make_tensor_value_info("words", TensorProto.STRING, SHAPE)]
    return b.model(block(b, b.Cast("words", to=b.info("").type.tensor_type.elem_type)))


def after_a_wrongly_inferred_type(b):
    """At the opset that the builder imports, onnx takes a LabelEncoder's result for integers."""
    b.inputs = [helper.make_tensor_value_info("words", TensorProto.STRING, ["n", 4])]
    x = b.LabelEncoder("words", domain="ai.onnx.ml", keys_strings=["a"], values_floats=[1.0])
    return b.model(b.bn(b.Gemm(x, b.normal(4, 4), b.normal(4), transB=1), name="norm"))


def sequence_input(b):
    dtype = b.info("").type.tensor_type.elem_type
    b.inputs = [helper.make_tensor_sequence_value_info("images", dtype, None)]
    return b.model(block(b, b.SequenceAt("images", np.array(0))))


def nan_on_noise(b):
    return b.model(block(b, b.Sqrt(b.Sub(b.x, b.floats(500)))))


def on_an_empty_selection(b):
    found = b.Greater(b.ReduceMean(b.x, ints(1, 2, 3), keepdims=0), b.floats(200))
    return b.model(block(b, b.Compress(b.x, found, axis=0)))


def after_random_numbers(b):
    return b.model(block(b, b.Add(b.x, b.RandomNormalLike(b.x))))


PLACES = [
    plain,
    dead_relu_after,
    dead_relu_before,
    before_another_fold,
    beside_a_mask,
    quiet_channel,
    one_value_per_channel,
    branch_not_taken,
    loop_not_entered,
    in_a_scan,
    in_unnamed_function_calls,
    before_a_plugin,
    after_a_plugin,
    linear_after_a_plugin,
    two_sizes_after_a_plugin,
    string_input,
    after_a_wrongly_inferred_type,
    sequence_input,
    nan_on_noise,
    on_an_empty_selection,
    after_random_numbers,
]


def check_both_ways(model, share, position=1):
    """The fold passes, and fails with one wrong channel in its weight (position 1) or bias (2)."""
    result = bnfold.fold(model, bench=False)
    assert result.report.verification and result.report.folded
    wrong = bnfold.verify(model, with_wrong_channel(result.model, share, position))
    assert wrong.verdict == "failed"
    assert wrong.worst.fold in [fold.name for fold in result.report.folded]


@pytest.mark.parametrize(("dtype", "share"), [(np.float32, 5e-5), (np.float16, 5e-3)])
@pytest.mark.parametrize("place", PLACES)
def test_one_wrong_channel_is_caught(place, dtype, share):
    check_both_ways(place(Builder(dtype=dtype)), share)


@pytest.mark.parametrize(("dtype", "share"), [(ml_dtypes.bfloat16, 5e-2), (np.float64, 5e-5)])
def test_a_convolution_that_onnx_runtime_has_no_kernel_for(dtype, share):
    check_both_ways(plain(Builder(dtype=dtype, opset=22)), share)


def test_float64_is_checked_in_float64():
    check_both_ways(one_value_per_channel(Builder(dtype=np.float64)), 1e-9)


def test_a_wrong_bias_is_caught_beside_large_weights():
    b = Builder()
    statistics = map(b.floats, ([1] * 4, [1] * 4, [0] * 4, [1e-4] * 4))
    model = b.model(b.BatchNormalization(b.conv(b.x, bias=False), *statistics))
    check_both_ways(model, 1e-2, position=2)


def test_an_error_at_odd_sizes_only_is_caught():
    def model(**padding):
        b = Builder(("n", 4, "h", "w"))
        return b.model(b.Tanh(b.conv(b.Tanh(b.x), kernel=(3, 3), strides=[2, 2], **padding)))

    assert bnfold.verify(model(auto_pad="SAME_UPPER"), model(pads=[0, 0, 1, 1])).verdict == "failed"


@pytest.mark.parametrize("layer", ["Conv", "Gemm", "MatMul"])
def test_the_originals_own_rounding_fails_no_fold_and_hides_no_fault(layer):
    b = Builder(SHAPE if layer == "Conv" else (8, 4))
    weight = b.normal(4, 4, 1, 1) if layer == "Conv" else b.normal(4, 4)
    bias = b.floats([1e5] * 4)
    x = b.Add(b.MatMul(b.x, weight), bias) if layer == "MatMul" else None
    x = x or getattr(b, layer)(b.x, weight, bias)
    statistics = map(b.floats, ([2] * 4, [0] * 4, [1e5] * 4, [1] * 4))
    model = b.model(b.Tanh(b.BatchNormalization(x, *statistics)))
    folded = bnfold.fold(model, bench=False).model
    position = [len(tensor.dims) > 1 for tensor in folded.graph.initializer].index(True)
    assert bnfold.verify(model, spoiled(folded, 1.001, position)).verdict == "failed"


def test_the_second_models_loss_of_digits_fails():
    def model(offset):
        b = Builder()
        y = b.Sub(b.Add(b.conv(b.x), b.floats(offset)), b.floats(offset))
        b.nodes[1].output[0] = b.nodes[2].input[0] = f"plus_{offset}"
        return b.model(y)

    assert bnfold.verify(model(0), model(10))
    assert bnfold.verify(model(0), model(1e5)).verdict == "failed"


def test_an_overflow_in_float16_fails():
    def model(factor):
        b = Builder(dtype=np.float16)
        b.serial = factor
        # ONNX Runtime computes in float32, but stores float16 between two Transposes.
        large = b.Transpose(b.Transpose(b.Mul(b.x, b.floats(factor))))
        b.Div(large, b.floats(factor))
        b.nodes[-1].output[0] = "y"
        return b.model("y")

    assert bnfold.verify(model(2), model(64))
    assert "infinite" in bnfold.verify(model(2), model(60000)).message


def test_drift_is_reported_beside_the_originals_own():
    b = Builder((2, 16, 4, 4))
    x = b.x
    for _ in range(30):
        rotation = np.linalg.qr(b.rng.standard_normal((16, 16)))[0].reshape(16, 16, 1, 1)
        statistics = map(b.floats, ([3] * 16, [0.1] * 16, [0.1] * 16, [1] * 16))
        x = b.Sin(b.BatchNormalization(b.Conv(x, b.floats(rotation)), *statistics))
    verification = bnfold.fold(b.model(x), bench=False).report.verification
    assert verification and verification.tensors[-1].error > 1e-3
    assert f"differ by at most {verification.tensors[-1].error:.1e}" in verification.message
    assert "drifts by" in verification.notes[0] and "original's own" in verification.notes[0]
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(b.model(x), rtol=1e-3)


def test_the_users_tolerance_decides():
    model = pair()
    assert bnfold.verify(model, spoiled(model, 1.001)).verdict == "failed"
    assert bnfold.verify(model, spoiled(model, 1.001), rtol=0.01)
    assert bnfold.verify(model, spoiled(model, 1.001), atol=1)
    assert bnfold.verify(model, spoiled(model, 1.1), rtol=0.01).verdict == "failed"


def test_a_model_equals_itself_even_if_it_cannot_run():
    model = before_a_plugin(Builder())
    result = bnfold.verify(model, model)
    assert result and "same operators and weights" in result.message
    assert result.notes == (
        "The whole model was not run: vendor:Plugin(-1) is not a registered function/op.",
    )


def test_a_changed_custom_operator_cannot_be_checked():
    def model(**attributes):
        b = Builder()
        return b.model(b.Plugin(b.x, domain="vendor", **attributes))

    result = bnfold.verify(model(size=1), model(size=2))
    assert result.verdict == "could-not-check" and "Plugin" in result.message


def test_nan_never_passes():
    model = pair()
    broken = spoiled(model, np.nan)
    assert bnfold.verify(model, broken).verdict == "failed"
    assert bnfold.verify(broken, spoiled(broken, 2, position=1)).verdict == "could-not-check"


def test_a_second_model_that_needs_other_sizes():
    free = pair(shape=("n", 4, 6, 6))
    fixed = pair(shape=(1, 4, 6, 6))
    assert bnfold.verify(free, fixed).verdict == "could-not-check"
    assert bnfold.verify(free, fixed, input_shapes={"x": (1, 4, 6, 6)})


def test_an_input_that_follows_from_another_is_computed():
    def model(factor):
        """Both give `5 * x` for the factor 2, but split it in other ways between x and `double`."""
        b = Builder()
        double = b.Mul(b.x, b.floats(2))
        b.serial += 10 * factor
        b.Add(b.Mul(double, b.floats(factor)), b.Mul(b.x, b.floats(1 if factor != 1 else 3)))
        b.nodes[-1].output[0] = "y"
        return b.model("y")

    assert bnfold.verify(model(1), model(2))
    assert bnfold.verify(model(1), model(3)).verdict == "failed"


def test_a_change_outside_any_fold_is_caught():
    def model(**attributes):
        b = Builder()
        return b.model(b.LeakyRelu(block(b, b.x), name="activation", **attributes))

    folded = bnfold.fold(model(alpha=0.2), verify=False).model
    assert bnfold.verify(model(alpha=0.1), folded).worst.fold == "activation"


def test_swapped_branches_are_caught():
    model = branch_not_taken(Builder())
    swapped = copy_of(model)
    first, second = swapped.graph.node[-1].attribute
    first.name, second.name = second.name, first.name
    assert bnfold.verify(model, swapped).verdict == "failed"


def test_an_operator_whose_meaning_changed_with_the_opset():
    def model(opset):
        b = Builder(opset=opset)
        return b.model(b.Softmax(b.Relu(b.x), axis=1))

    assert bnfold.verify(model(13), model(18))
    assert bnfold.verify(model(12), model(13)).verdict == "failed"


def test_a_resize_that_differs_only_as_it_shrinks():
    def model(opset, *roi, **attributes):
        b = Builder((1, 1, "h", "w"), opset=opset)
        scales = b.Div(b.floats([1, 1, 2240, 2240]), b.Cast(b.Shape(b.x), to=TensorProto.FLOAT))
        scales = b.Min(b.Floor(scales), b.floats([1, 1, 2.5, 2.5]))
        b.Resize(b.x, *roi, scales, **attributes)
        b.nodes[-1].output[0] = "y"
        return b.model("y")

    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert bnfold.verify(model(10), model(13, "", **floor)).verdict == "failed"


def test_another_tools_fold_that_keeps_the_name_of_the_conv():
    model = plain(Builder())
    folded = bnfold.fold(model, verify=False).model
    conv, relu = folded.graph.node
    conv.output[0] = relu.input[0] = model.graph.node[0].output[0]
    assert bnfold.verify(model, folded)
    assert bnfold.verify(model, with_wrong_channel(folded, 1e-3)).verdict == "failed"


def without_shared_names(tail, factor):
    """A layer's result times a factor, and then `tail`. Another factor than 1 has other names."""
    b = Builder()
    b.serial = 0 if np.all(factor == 1) else 100
    dtype = tail(b, b.Mul(b.conv(b.x), b.floats(factor).reshape(-1, 1, 1)))
    b.nodes[-1].output[0] = "y"
    return b.model(b.info("y", dtype=dtype if isinstance(dtype, type) else None))


def labels(b, x):
    b.ArgMax(x, axis=1)
    return np.int64


def float_mask(b, x):
    return b.Add(x, b.Mul(b.Sub(b.floats(1), b.input("mask", SHAPE)), b.floats(-1e9)))


TAILS = {
    "masked channel": lambda b, x: b.Add(x, b.floats([-1e9, 0, 0, 0]).reshape(4, 1, 1)),
    "masked triangle": lambda b, x: b.Add(x, b.floats(np.triu(np.full((6, 6), -1e9), 1))),
    "float mask": float_mask,
    "boxes": lambda b, x: b.Mul(x, b.floats([5e3, 5e3, 5e3, 1]).reshape(4, 1, 1)),
    "dead": lambda b, x: b.Relu(b.Sub(x, b.floats(100))),
    "saturated": lambda b, x: b.Sigmoid(b.Sub(x, b.floats(100))),
    "softmax": lambda b, x: b.Softmax(x, axis=1),
    "labels": labels,
    "quantizer": lambda b, x: b.rounded(x),
}


@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_models_that_share_no_inner_name(tail):
    first = without_shared_names(tail, 1)
    assert bnfold.verify(first, without_shared_names(tail, 1 + 2**-22))
    wrong = without_shared_names(tail, np.array([1, 1, 1, 1.3]))
    assert bnfold.verify(first, wrong).verdict == "failed"


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_few_values_that_do_not_saturate_are_found(seed):
    first = without_shared_names(TAILS["saturated"], 1)
    wrong = without_shared_names(TAILS["saturated"], np.array([1, 1, 1, 1.3]))
    assert bnfold.verify(first, wrong, seed=seed).verdict == "failed"


def test_a_failure_in_a_large_region_blames_no_single_node():
    def tail(b, x):
        for _ in range(20):
            x = b.Neg(x)

    result = bnfold.verify(without_shared_names(tail, 1), without_shared_names(tail, 2))
    assert result.verdict == "failed" and "any of 22 nodes" in result.notes[0]


def test_an_output_that_shows_nothing_is_no_evidence():
    def tail(b, x):
        return b.Relu(b.Sub(b.Tanh(x), b.floats(2)))

    result = bnfold.verify(without_shared_names(tail, 1), without_shared_names(tail, -1))
    assert result.verdict == "could-not-check"


def test_a_fold_into_a_head_of_zeros_passes():
    b = Builder()
    model = b.model(b.Conv(b.bn(b.Relu(b.x)), b.floats(np.zeros((4, 4, 1, 1)))))
    report = bnfold.fold(model, bench=False).report
    assert report.verification and report.batch_norms.after == 0


def test_a_shape_that_became_a_constant():
    def model(shape, stored):
        b = Builder(shape)
        if stored:
            b.Identity(ints(*SHAPE))
        else:
            b.Shape(b.x)
        b.nodes[-1].output[0] = "sizes"
        b.Expand(b.floats(1), "sizes")
        b.nodes[-1].output[0] = "ones"
        return b.model("ones")

    assert bnfold.verify(model(SHAPE, stored=False), model(SHAPE, stored=True))
    free = (2, 4, "h", "w")
    assert bnfold.verify(model(free, stored=False), model(free, stored=True)).verdict == "failed"


def test_different_interfaces_fail():
    b = Builder()
    x = b.conv(b.x)
    y = b.conv(b.x)
    assert "different outputs" in bnfold.verify(b.model(x), b.model(y)).message
    assert "another order" in bnfold.verify(b.model(x, y), b.model(y, x)).message

    def widen(b, x):
        b.Cast(x, to=TensorProto.DOUBLE)
        return np.float64

    first = without_shared_names(lambda b, x: b.Identity(x), 1)
    result = bnfold.verify(first, without_shared_names(widen, 1))
    assert result.verdict == "failed"
    assert result.message == "the output 'y' has another type in each model"


def test_onnx_runtimes_own_messages_stay_out(capfd):
    b = Builder(("n", 4, "h", "w"))
    reshaped = b.model(b.Reshape(b.x, ints(7, 11), name="flat"))
    (note,) = bnfold.verify(reshaped, reshaped).notes
    assert "Reshape 'flat': The input tensor cannot be reshaped" in note
    assert "::" not in note and "onnxruntime_src" not in note

    b = Builder(opset=6)
    old = b.model(b.Relu(b.x))
    assert bnfold.verify(old, old)
    assert capfd.readouterr() == ("", "")
