"""keep, merge, leftover, simplify and norm_affine."""

import numpy as np
import pytest

import bnfold
from tests.onnx.builder import Builder, fold, ints, kinds, pair
from tests.onnx.lift.test_spellings import layer_norm


@pytest.mark.parametrize("pattern", ["norm", "no*", "conv"])
def test_keep_protects_the_norm_or_its_layer(pattern):
    model = pair()
    result = bnfold.fold(model, keep=pattern)
    assert result.model == model
    assert [kept.reason for kept in result.report.kept] == ["kept"]


def test_a_keep_pattern_that_matches_nothing_is_a_warning():
    assert (
        "'nrom' matches nothing"
        in bnfold.fold(pair(), keep="nrom", verify=False).report.warnings[0]
    )


def same_size(b, x, *kernel, **attributes):
    return b.conv(x, kernel=kernel, pads=[size // 2 for size in kernel] * 2, **attributes)


BRANCHES = {
    "three kinds": lambda b: b.Add(
        b.Add(b.bn(same_size(b, b.x, 3, 3)), b.bn(b.conv(b.x))), b.bn(b.x)
    ),
    "asymmetric": lambda b: b.Sum(
        same_size(b, b.x, 3, 3), same_size(b, b.x, 1, 3), same_size(b, b.x, 3, 1)
    ),
    "strided": lambda b: b.Sub(
        same_size(b, b.x, 3, 3, strides=[2, 2]), b.conv(b.x, strides=[2, 2])
    ),
    "mixed groups": lambda b: b.Add(same_size(b, b.x, 3, 3, group=2), b.conv(b.x, group=4)),
    "scaled residual": lambda b: b.Add(
        b.x, b.Mul(b.Sub(same_size(b, b.x, 3, 3), b.bn(b.x)), b.normal(4, 1, 1))
    ),
}


@pytest.mark.parametrize("build", BRANCHES.values(), ids=BRANCHES)
def test_branches_become_one_conv(build):
    b = Builder()
    model = b.model(build(b))
    assert kinds(fold(model).model) == {"Conv": 1}
    assert not fold(model, merge=False).report.merged


def test_linear_branches_become_one():
    b = Builder((3, 4))
    model = b.model(
        b.Add(b.Add(b.Gemm(b.x, b.normal(4, 4)), b.bn(b.x)), b.MatMul(b.x, b.normal(4, 4)))
    )
    assert fold(model).report.layers.after == 1


def test_a_merge_that_would_add_arithmetic_is_not_made():
    b = Builder()
    model = b.model(b.Add(same_size(b, b.x, 1, 5), same_size(b, b.x, 5, 1)))
    assert bnfold.fold(model).model == model


def test_a_branch_that_is_also_an_output_is_not_merged():
    b = Builder()
    x = b.conv(b.x)
    model = b.model(b.Add(x, b.conv(b.x)), x)
    assert bnfold.fold(model).model == model


@pytest.mark.parametrize(
    ("form", "shape", "expected"),
    [
        ("conv", (2, 4, 6, 6), {"Conv": 1}),
        ("conv", (2, 4, 6), {"Conv": 1}),
        ("conv", (2, 4), {"Mul": 1, "Add": 1}),
        ("affine", (2, 4, 6, 6), {"Mul": 1, "Add": 1}),
    ],
)
def test_leftovers_are_rewritten_and_not_counted_as_folded(form, shape, expected):
    b = Builder(shape)
    result = fold(b.model(b.bn(b.x)), leftover=form)
    assert kinds(result.model) == expected
    report = result.report
    assert (len(report.rewritten), report.folded, report.kept, report.batch_norms.after) == (
        1,
        (),
        (),
        0,
    )


def test_simplify_runs_first_and_is_verified():
    b = Builder()
    model = b.model(
        b.info(b.Identity(b.bn(b.Conv(b.x, b.Sin(b.normal(4, 4, 1, 1))))), (2, 4, 6, 6))
    )
    assert bnfold.fold(model).report.kept
    result = bnfold.fold(model, simplify=True, bench=False)
    assert result.report.verification
    assert kinds(result.model) == {"Conv": 1}


def test_simplify_takes_a_size_of_minus_one_for_a_dynamic_one():
    b = Builder((-1, 4, 6, 6))
    y = b.bn(b.conv(b.x))
    flat = b.Reshape(y, b.Concat(b.Slice(b.Shape(y), ints(0), ints(1)), ints(-1), axis=0))
    assert bnfold.fold(
        b.model(b.info(flat, (-1, 144))), simplify=True, bench=False
    ).report.verification


NORMS = {
    "layer": lambda b, x: b.LayerNormalization(x, b.normal(4), b.normal(4)),
    "layer without shift": lambda b, x: b.LayerNormalization(x, b.normal(4)),
    "rms": lambda b, x: b.RMSNormalization(x, b.normal(4)),
    "decomposed": layer_norm,
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norms_scale_and_shift_fold_into_every_reader(norm):
    b = Builder((2, 3, 4), opset=23)
    x = norm(b, b.x)
    model = b.model(*(b.Add(b.MatMul(x, b.normal(4, 4)), b.normal(4)) for _ in "qkv"))
    assert bnfold.fold(model).model == model
    result = fold(model, norm_affine=True)
    [folded] = result.report.folded
    assert (folded.category, len(folded.into)) == ("norm-affine", 3)
    assert bnfold.fold(result.model, norm_affine=True).model == result.model


def test_a_norm_that_the_residual_reads_keeps_its_scale():
    b = Builder((2, 3, 4))
    x = NORMS["layer"](b, b.x)
    result = fold(b.model(b.Add(x, b.Relu(b.MatMul(x, b.normal(4, 4))))), norm_affine=True)
    assert [kept.category for kept in result.report.kept] == ["norm-affine"]
    assert "depend on the input" in result.report.notes[0]


def test_group_norm():
    b = Builder(opset=21)
    model = b.model(b.conv(b.GroupNormalization(b.x, b.normal(4), b.normal(4), num_groups=2)))
    assert [layer.category for layer in fold(model, norm_affine=True).report.folded] == [
        "norm-affine"
    ]


def test_group_norm_as_pytorch_spells_it():
    b = Builder()
    x = b.InstanceNormalization(b.Reshape(b.x, ints(0, 2, -1)), b.floats([1, 1]), b.floats([0, 0]))
    x = b.Add(b.Mul(b.Reshape(x, b.Shape(b.x)), b.normal(4, 1, 1)), b.normal(4, 1, 1))
    assert "Mul" not in kinds(fold(b.model(b.conv(x)), norm_affine=True).model)


def test_instance_norm_cancels_the_bias_before_it():
    b = Builder()
    model = b.model(b.conv(b.InstanceNormalization(b.conv(b.x), b.normal(4), b.normal(4))))
    result = fold(model, norm_affine=True)
    assert len(result.model.graph.node[0].input) == 2
    assert {layer.method for layer in result.report.folded} == {"forward", "cancelled"}
    scale = next(
        t for t in result.model.graph.initializer if t.name == result.model.graph.node[1].input[1]
    )
    assert np.frombuffer(scale.raw_data, np.float32).tolist() == [1] * 4
