"""A fold may rely only on sizes that hold on every run."""

import numpy as np
import pytest

import bnfold
from tests.onnx.builder import Builder, assert_same_function, feed_for, fold, ints, kinds


def flattened(b, x):
    """`x.view(x.size(0), -1)`, which onnx's own inference cannot follow."""
    return b.Reshape(x, b.Concat(b.Slice(b.Shape(x), ints(0), ints(1)), ints(-1), axis=0))


def same_branches(b, x, stride):
    convs = (
        b.conv(x, kernel=kernel, strides=[stride] * 2, auto_pad="SAME_UPPER")
        for kernel in [(3, 3), (1, 1)]
    )
    return b.Add(*convs)


def test_a_slice_of_a_dynamic_axis_may_be_shorter_than_its_bound():
    b = Builder(("n", 4, "h", "w"), opset=13)
    cropped = b.Slice(b.x, ints(0, 0), ints(16, 16), ints(2, 3))
    head = b.Gemm(flattened(b, b.bn(b.GlobalMaxPool(b.Tanh(b.x)))), b.normal(4, 2))
    model = b.model(same_branches(b, cropped, 2), head)
    folded = bnfold.fold(model, verify=False).model
    for size in 7, 8, 20:
        assert_same_function(model, folded, feed_for(model, free=size))


@pytest.mark.parametrize("size", [5, 6, 7, 8, 9])
@pytest.mark.parametrize("stride", [2, 3, 4, 5])
def test_same_padding_with_a_stride(size, stride):
    b = Builder((1, 4, size, size))
    result = fold(b.model(same_branches(b, b.x, stride)))
    assert stride > 2 or kinds(result.model) == {"Conv": 1}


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


def test_standardised_weights_are_no_training_mode():
    b = Builder()
    ones = b.floats(np.ones(4))
    standard = b.BatchNormalization(
        b.normal(1, 4, 36), ones, 0 * ones, 0 * ones, ones, training_mode=1, outputs=3
    )[0]
    model = b.model(b.bn(b.Conv(b.x, b.Reshape(standard, ints(4, 4, 3, 3)))))
    assert kinds(fold(model).model) == {"Conv": 1}
