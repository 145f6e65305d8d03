"""Verify two models that differ in an operator or an attribute, and in no weight."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import bnfold

HEADER = '<ir_version: 8, opset_import: ["": 17]> test '
VECTOR = "(float[1, 4] x) => (float[1, 4] y)"
RARE_ARM = """{
    limit = Constant<value_float = 1e9>()
    total = ReduceSum<keepdims = 0>(x)
    is_large = Greater(total, limit)
    y = If(is_large)<then_branch = rare () => (float[1, 4] a) { a = Relu(x) },
        else_branch = usual () => (float[1, 4] b) { b = Neg(x) }>
}"""


def verdict(text, old, new, seed=0):
    """Verify the model in `text` against a copy that has `new` in place of `old`."""
    assert old in text
    first = onnx.parser.parse_model(HEADER + text)
    second = onnx.parser.parse_model(HEADER + text.replace(old, new))
    return bnfold.verify(first, second, seed=seed).verdict


def test_a_tensor_that_became_an_integer_fails():
    text = VECTOR + "{ a = Tanh(x) b = Cast<to = 1>(a) y = Cast<to = 1>(b) }"
    assert verdict(text, "b = Cast<to = 1>", "b = Cast<to = 6>") == "failed"


@pytest.mark.parametrize("seed", range(3))
def test_a_moved_threshold_on_a_small_tensor_fails(seed):
    text = f"""{VECTOR} {{
        limit = Constant<value_float = 0.5>()
        score = Sigmoid(x)
        is_over = Greater(score, limit)
        y = Cast<to = 1>(is_over)
    }}"""
    assert verdict(text, "0.5", "0.6", seed) == "failed"


def test_other_logic_on_boolean_inputs_fails():
    text = "(bool a, bool b) => (bool y) { y = And(a, b) }"
    assert verdict(text, "And", "Or") == "failed"


@pytest.mark.parametrize(
    ("condition", "result", "operator", "expected"),
    [
        ("is_large", "a", "Abs", "failed"),
        ("is_large", "c", "Abs", "failed"),
        ("is_huge", "c", "Abs", "could-not-check"),
        ("is_huge", "c", "Relu", "passed"),
    ],
)
def test_a_changed_arm_that_is_not_taken_never_passes(condition, result, operator, expected):
    text = VECTOR + RARE_ARM
    renamed = text.replace("is_large", condition)
    changed = renamed.replace("a) { a = Relu", f"{result}) {{ {result} = {operator}")
    assert verdict(text, text, changed) == expected


@pytest.mark.parametrize(("before", "expected"), [("Relu", "passed"), ("Tanh", "failed")])
def test_a_zero_pad_may_go_into_a_max_pool_only_after_a_relu(before, expected):
    apart = "padded = Pad(a, pads) y = MaxPool<kernel_shape = [3]>(padded)"
    text = f"""(float[1, 8, 6] x) => (float[1, 8, 6] y) {{
        pads = Constant<value_ints = [0, 0, 1, 0, 0, 1]>()
        a = {before}(x)
        {apart}
    }}"""
    assert verdict(text, apart, "y = MaxPool<kernel_shape = [3], pads = [1, 1]>(a)") == expected


def test_a_resize_to_given_sizes_may_move_behind_a_layer():
    header = """(float[1, 2] x) => (float[2, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}, int64[2] sizes = {2, 2}>"""
    old = 'a = Resize(x, "", "", sizes) y = Gemm(a, w)'
    new = 'b = Gemm(x, w) y = Resize(b, "", "", sizes)'
    assert verdict(f"{header} {{ {old} }}", old, new) == "passed"


def test_a_constant_result_beside_a_sigmoid_is_checked():
    text = """(float[1, 2] x) => (float[1, 2] y, float[1, 2] z) <float[2, 2] w = {1, 2, 3, 4}> {
        a = MatMul(x, w) y = Sub(a, a) z = Sigmoid(a)
    }"""
    old = "a = MatMul(x, w) y = Sub(a, a) z = Sigmoid(a)"
    assert verdict(text, old, "b = Gemm(x, w) y = Sub(b, b) z = Sigmoid(b)") == "passed"
    assert verdict(text, old, "b = Gemm(x, w) y = Add(b, b) z = Sigmoid(b)") == "failed"


def test_a_layer_that_gives_next_to_nothing_is_checked():
    text = """(float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1e-29, 0, 0, 1e-29}> {
        y = MatMul(x, w)
    }"""
    assert verdict(text, "MatMul(x, w)", "Gemm(x, w)") == "passed"
    assert verdict(text, "MatMul(x, w)", "Gemm<alpha = 1e20>(x, w)") == "failed"


def test_a_new_if_whose_arm_is_not_taken_never_passes():
    plain = "{ y = Neg(x) }"
    assert verdict(VECTOR + plain, plain, RARE_ARM) == "could-not-check"


def test_a_changed_sparse_initializer_fails():
    def model(value):
        proto = onnx.parser.parse_model(HEADER + VECTOR + "{ y = Add(x, bias) }")
        values = numpy_helper.from_array(np.float32([value]), "bias")
        indices = numpy_helper.from_array(np.int64([2]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
        return proto

    assert bnfold.verify(model(1), model(1))
    assert bnfold.verify(model(1), model(2)).verdict == "failed"


def test_a_change_that_holds_only_at_a_wrongly_inferred_size_fails():
    """onnx infers 6 for 10 * 0.7, and ONNX Runtime computes 7. At 6 the Slice does nothing."""
    text = """(float[1, 10] x) => (float[1, ?] y)
        <float[2] scales = {1, 0.7}, int64[2] starts = {0, 0}, int64[2] ends = {1, 6}> {
        small = Resize(x, "", scales) a = Relu(small) b = Slice(a, starts, ends) y = Neg(b)
    }"""
    assert verdict(text, "b = Slice(a, starts, ends) y = Neg(b)", "y = Neg(a)") == "failed"


def test_a_changed_loop_that_fills_a_list_is_run():
    text = """(float[1, 4] x) => (float[2, 4] y) <int64 turns = {2}> {
        empty = SequenceEmpty()
        rows = Loop(turns, "", empty)<body = turn (int64 i, bool go, seq(float[1, 4]) old)
            => (bool again, seq(float[1, 4]) new) {
            again = Identity(go) row = Neg(x) new = SequenceInsert(old, row)
        }>
        y = ConcatFromSequence<axis = 0>(rows)
    }"""
    renamed = text.replace("new", "longer").replace("rows", "all")
    assert verdict(text, text, renamed.replace("Neg(x)", "Abs(x)")) == "failed"


def test_another_output_shape_fails_although_each_region_agrees():
    """The Loop's value outgrows its declared shape, at which the Slice does nothing."""
    text = """(float[2] x) => (float[?] y)
        <int64 turns = {2}, int64[1] starts = {0}, int64[1] ends = {2}> {
        y = Loop(turns, "", x)<body = turn (int64 i, bool go, float[2] old)
            => (bool again, float[?] new) {
            again = Identity(go) a = Slice(old, starts, ends) b = Neg(a)
            new = Concat<axis = 0>(b, b)
        }>
    }"""
    assert verdict(text, "a = Slice(old, starts, ends) b = Neg(a)", "b = Neg(old)") == "failed"
