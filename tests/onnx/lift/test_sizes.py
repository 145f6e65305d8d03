"""A fold may rely only on sizes that hold on every run."""

import numpy as np
import pytest

import bnfold
from tests.onnx.builder import Builder, assert_same_function, feed_for, fold, ints, kinds


def same_branches(b, x, stride):
    convs = (
        b.conv(x, kernel=kernel, strides=[stride] * 2, auto_pad="SAME_UPPER")
        for kernel in [(3, 3), (1, 1)]
    )
    return b.Add(*convs)


def reshaped_by(b, y, shared):
    """A BatchNorm and a Conv, with a Reshape between them to the batch size of `shared`.

    The channels stay in place, so that the BatchNorm can fold, only if `y` has that batch size too.
    """
    sizes = b.Concat(b.Gather(b.Shape(shared), ints(0)), ints(4, -1), axis=0)
    return b.Conv(b.Reshape(b.bn(b.Tanh(y)), sizes), b.normal(2, 4, 1))


def loop(b, first, step):
    carried = [b.info("turn", (), np.int64), b.info("go", (), bool), b.info("carried")]
    body = b.body(lambda: [b.info(b.Identity("go"), (), bool), step("carried")], carried)
    return b.Loop(np.int64(2), np.array(True), first, body=body)


JOINS = {
    "Add": lambda b, shared: b.Add(shared, b.x),
    "Sum": lambda b, shared: b.Sum(shared, shared, b.x),
    "Pow": lambda b, shared: b.Pow(b.Abs(shared), b.Abs(b.x)),
    "Where": lambda b, shared: b.Where(b.Less(shared, b.x), shared, shared),
    "Expand": lambda b, shared: b.Expand(shared, b.Shape(b.x)),
    "MatMul": lambda b, shared: b.MatMul(shared, b.x),
    "Einsum": lambda b, shared: b.Einsum(shared, b.x, equation="...cd,...cd->...cd"),
    "Loop": lambda b, shared: loop(b, shared, lambda y: b.Add(y, b.x)),
}


@pytest.mark.parametrize("name", JOINS)
def test_two_dynamic_sizes_that_broadcast_may_differ(name):
    b = Builder(("n", 4, 3, 3))
    shared = b.input("shared", ("m", 4, 3, 3))
    model = b.model(reshaped_by(b, JOINS[name](b, shared), shared))
    assert fold(model, {"shared": b.normal(1, 4, 3, 3), "x": b.normal(3, 4, 3, 3)}).report.kept


def test_a_dynamic_size_that_meets_itself_stays_known():
    b = Builder(("n", 4, 3, 3))
    gated = b.Mul(b.x, b.Sigmoid(b.GlobalAveragePool(b.x)))
    assert not fold(b.model(reshaped_by(b, gated, b.x))).report.kept


def test_the_fixed_sizes_after_an_einsum_stay_known():
    b = Builder(("n", 4, 3, 3))
    product = b.Einsum(b.x, b.x, equation="...ij,...jk->...ik")
    assert not fold(b.model(b.Gemm(b.Flatten(b.bn(product)), b.normal(36, 2)))).report.kept


def test_a_slice_may_be_shorter_than_a_dynamic_bound():
    b = Builder(("n", 4, 3, 3))
    other = b.input("other", ("m", 4, 3, 3))
    cropped = b.Slice(b.x, ints(0), b.Gather(b.Shape(other), ints(0)), ints(0))
    model = b.model(reshaped_by(b, cropped, other))
    assert fold(model, {"other": b.normal(3, 4, 3, 3), "x": b.normal(1, 4, 3, 3)}).report.kept


def test_a_slice_of_a_dynamic_axis_may_be_shorter_than_its_bound():
    b = Builder(("n", 4, "h", "w"), opset=13)
    cropped = b.Slice(b.x, ints(0, 0), ints(16, 16), ints(2, 3))
    # This BatchNorm folds only through the symbolic pass, which would take the crop to be 16 wide.
    head = reshaped_by(b, b.x, b.x)
    model = b.model(same_branches(b, cropped, 2), head)
    result = bnfold.fold(model, verify=False)
    assert result.report.batch_norms.after == 0
    for size in 7, 8, 20:
        assert_same_function(model, result.model, feed_for(model, free=size))


@pytest.mark.parametrize("size", [5, 6, 7, 8, 9])
@pytest.mark.parametrize(("stride", "convs"), [(2, 1), (3, 2), (5, 2)])
def test_same_padding_merges_only_where_runtimes_agree_on_it(size, stride, convs):
    b = Builder((1, 4, size, size))
    result = fold(b.model(same_branches(b, b.x, stride)))
    assert kinds(result.model)["Conv"] == convs


@pytest.mark.parametrize("size", [5, 7, 9])
def test_same_padding_after_a_pool_that_rounds_up(size):
    b = Builder((1, 4, size, size))
    pooled = b.MaxPool(b.x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    assert not fold(b.model(same_branches(b, pooled, 2))).report.merged


def test_height_and_width_may_both_be_dynamic_in_a_reshape():
    b = Builder(("n", 4, "h", "w"))
    tokens = b.Reshape(b.conv(b.x), ints(0, 4, -1))
    assert not fold(b.model(b.bn(tokens))).report.kept


def test_a_huge_axis_is_sliced_without_listing_its_indices():
    b = Builder((1, 4, 1, 1 << 40))
    model = b.model(b.bn(b.Slice(b.conv(b.x), ints(1), ints(1 << 39), ints(3))))
    assert not bnfold.fold(model, verify=False).report.kept


def test_a_huge_axis_is_joined_without_listing_its_positions():
    b = Builder((1, 4, 1, 1 << 40))
    model = b.model(b.conv(b.Concat(b.bn(b.Tanh(b.x)), b.conv(b.x), axis=3)))
    assert not bnfold.fold(model, verify=False).report.kept


def test_standardised_weights_are_no_training_mode():
    b = Builder()
    ones = b.floats(np.ones(4))
    standard = b.BatchNormalization(
        b.normal(1, 4, 36), ones, 0 * ones, 0 * ones, ones, training_mode=1, outputs=3
    )[0]
    model = b.model(b.bn(b.Conv(b.x, b.Reshape(standard, ints(4, 4, 3, 3)))))
    assert kinds(fold(model).model) == {"Conv": 1}
