"""Linear operators in series or side by side become fewer layers, or a note says why not."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests.onnx.builder import Builder, assert_same_function, fold, ints, kinds

FIXED = (1, 16, 12, 12)
DYNAMIC = ("n", 16, "h", "w")
SAME = {"kernel": (3, 3), "pads": [1] * 4}
POOL = {"kernel_shape": [3, 3], "pads": [1] * 4}
ONE_PIXEL = ints(0, 0, 1, 1, 0, 0, 1, 1)
TWICE = np.float32([1, 1, 2, 2])
TO_THE_END = 2**63 - 1


def conv(b, x, takes=16, gives=16, **options):
    return b.conv(x, takes, gives, **options)


def transposed(b, x, size, **attributes):
    return b.ConvTranspose(
        x, b.normal(16, 16, size, size), b.normal(16), strides=[2, 2], **attributes
    )


def diverse_branches(b):
    padded = b.Pad(b.x, ONE_PIXEL)
    deep = conv(b, b.bn(conv(b, padded), 16), kernel=(3, 3))
    pooled = b.bn(b.AveragePool(conv(b, padded), kernel_shape=[3, 3]), 16)
    return b.Sum(conv(b, b.x, **SAME), conv(b, b.x), deep, pooled)


def focus(b):
    rgb = b.Tanh(conv(b, b.x, gives=3))
    starts = [(0, 0), (1, 0), (0, 1), (1, 1)]
    ends = ints(TO_THE_END, TO_THE_END)
    corners = [b.Slice(rgb, ints(*start), ends, ints(2, 3), ints(2, 2)) for start in starts]
    return conv(b, b.Concat(*corners, axis=1), takes=12, **SAME)


def low_rank_adapter(b):
    tokens = b.Transpose(b.x, perm=[0, 2, 3, 1])
    adapter = b.MatMul(b.MatMul(tokens, b.normal(16, 2)), b.normal(2, 16))
    return b.Add(b.MatMul(tokens, b.normal(16, 16)), b.Mul(adapter, b.floats(2)))


def spread(b):
    y = conv(b, b.x)
    gain, offset = (b.Expand(b.normal(1, 16, 1, 1), b.Shape(y)) for _ in range(2))
    return conv(b, b.Add(b.Mul(y, gain), offset))


# name: (the graph, the operators that it becomes)
MERGED = {
    "two layers": (lambda b: conv(b, conv(b, b.x, **SAME), gives=8), "Conv"),
    "strided layers": (
        lambda b: conv(b, conv(b, b.x, bias=False), strides=[2, 2], **SAME),
        "Conv",
    ),
    "slope one": (lambda b: conv(b, b.LeakyRelu(conv(b, b.x), alpha=1.0)), "Conv"),
    "pad": (lambda b: conv(b, b.Pad(b.x, ints(0, 0, 0, 2, 0, 0, 1, 0)), kernel=(3, 3)), "Conv"),
    "channel order": (
        lambda b: conv(b, b.Gather(b.x, np.arange(16)[::-1], axis=1), **SAME),
        "Conv",
    ),
    "space to depth": (lambda b: conv(b, b.SpaceToDepth(b.x, blocksize=2), takes=64), "Conv"),
    "focus": (focus, "Conv Tanh Conv"),
    "spread constants": (spread, "Conv"),
    "pool beside a layer": (
        lambda b: b.Sub(conv(b, b.x, **SAME), b.AveragePool(b.x, count_include_pad=1, **POOL)),
        "Conv",
    ),
    "diverse branches": (diverse_branches, "Conv"),
    "low-rank adapter": (low_rank_adapter, "Transpose MatMul"),
    "joined branches": (
        lambda b: conv(b, b.Concat(conv(b, b.x, **SAME), conv(b, b.x), axis=1), takes=32),
        "Conv",
    ),
    "transposed branches": (
        lambda b: b.Add(
            transposed(b, b.x, 3, pads=[1] * 4, output_padding=[1, 1]), transposed(b, b.x, 2)
        ),
        "ConvTranspose",
    ),
    "transposed, then 1×1": (lambda b: conv(b, transposed(b, b.x, 4), gives=2), "ConvTranspose"),
    "1×1 after a resize": (
        lambda b: conv(b, b.Resize(b.x, "", TWICE, mode="linear"), gives=8),
        "Conv Resize",
    ),
    "1×1 before a pool": (
        lambda b: b.AveragePool(conv(b, b.x), kernel_shape=[2, 2], strides=[2, 2]),
        "AveragePool Conv",
    ),
}


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


def image(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape).astype(np.float32)}


@pytest.mark.parametrize("shape", [FIXED, DYNAMIC], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(("build", "expected"), MERGED.values(), ids=MERGED)
def test_merged(build, expected, shape):
    b = Builder(shape)
    model = b.model(build(b))
    result = fold(model, image(*FIXED))
    assert operators(result.model) == expected
    assert not result.report.notes
    assert not bnfold.fold(model, merge=False, verify=False).report.merged
    if shape == DYNAMIC:
        assert_same_function(model, result.model, image(3, 16, 2, 6))


def projections(b):
    """SegFormer's head: each map is projected as tokens, enlarged and joined, and then mixed."""
    sizes = b.Slice(b.Shape(b.x), ints(2), ints(4))
    maps = []
    for x in b.x, b.MaxPool(b.x, kernel_shape=[2, 2], strides=[2, 2]):
        tokens = b.Transpose(b.Reshape(x, ints(0, 0, -1)), perm=[0, 2, 1])
        projected = b.Transpose(
            b.Add(b.MatMul(tokens, b.normal(16, 64)), b.normal(64)), perm=[0, 2, 1]
        )
        y = b.Reshape(
            projected, b.Concat(ints(0, -1), b.Slice(b.Shape(x), ints(2), ints(4)), axis=0)
        )
        target = b.Concat(b.Slice(b.Shape(y), ints(0), ints(2)), sizes, axis=0)
        maps.append(b.Resize(y, "", "", target, mode="linear"))
    return b.conv(b.Concat(*maps, axis=1), 128, 48)


@pytest.mark.parametrize("shape", [FIXED, ("n", 16, 12, 12), DYNAMIC])
def test_a_layer_passes_resizes_and_reshapes_into_the_layers_before_them(shape):
    b = Builder(shape)
    model = b.model(projections(b))
    result = fold(model, image(*FIXED))
    assert kinds(result.model)["Conv"] + kinds(result.model)["MatMul"] == 2
    if shape == DYNAMIC:
        assert_same_function(model, result.model, image(2, 16, 7, 10))
    else:
        assert not kinds(result.model)["Transpose"]


def test_a_stuffed_kernel_becomes_dilated_and_the_report_counts_the_multiplications():
    b = Builder(("n", 16, 12, 12))
    weight = np.zeros((16, 1, 9, 9), np.float32)
    weight[..., ::4, ::4] = b.normal(16, 1, 3, 3)
    count = fold(b.model(b.Conv(b.x, weight, group=16, pads=[4] * 4))).report.multiplications
    assert (count.before, count.after) == (16 * 144 * 81, 16 * 144 * 9)


def test_multiplications_are_not_counted_for_a_dynamic_image():
    b = Builder(DYNAMIC)
    assert fold(b.model(conv(b, b.x))).report.multiplications is None


def second_reader(b):
    y = conv(b, b.x)
    return b.Mul(conv(b, y), y)


LEFT_ALONE = {
    "low-rank pair": lambda b: conv(b, conv(b, b.x, gives=4), takes=4),
    "separable pair": lambda b: conv(b, conv(b, b.x, group=16, **SAME)),
    "second reader": second_reader,
    "quantizer between": lambda b: conv(b, b.rounded(conv(b, b.x))),
    "quantized weight": lambda b: b.Conv(conv(b, b.x), b.dequantized(16, 16, 1, 1)),
    "half of the channels": lambda b: conv(b, b.Gather(b.x, np.arange(8), axis=1), 8, **SAME),
    "resize that would widen": lambda b: conv(b, b.Resize(b.x, "", TWICE), gives=64),
    "plain concat": lambda b: conv(b, b.Concat(b.x, b.Tanh(b.x), axis=1), takes=32),
    "reflected pad": lambda b: conv(b, b.Pad(b.x, ONE_PIXEL, mode="reflect"), kernel=(3, 3)),
}


@pytest.mark.parametrize("build", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_a_merge_that_would_not_pay_is_neither_made_nor_mentioned(build):
    b = Builder(FIXED)
    model = b.model(build(b))
    result = bnfold.fold(model, verify=False)
    assert result.model == model
    assert not result.report.notes


def size_is_read(b):
    y = conv(b, b.x, kernel=(3, 3))
    return b.Mul(conv(b, y), b.Cast(b.ReduceProd(b.Shape(y)), to=TensorProto.FLOAT))


def beside_a_layer(b, branch):
    return b.Add(conv(b, b.x, **SAME), branch)


CAUSES = {
    "a bias before zero padding": lambda b: conv(b, conv(b, b.x), **SAME),
    "zero padding between two kernels": lambda b: conv(
        b, conv(b, b.x, gives=64, bias=False, **SAME), takes=64, **SAME
    ),
    "something other than zeros": lambda b: beside_a_layer(
        b, conv(b, b.Pad(b.x, ONE_PIXEL, mode="edge"), kernel=(3, 3))
    ),
    "divides by fewer pixels": lambda b: beside_a_layer(b, b.AveragePool(b.x, **POOL)),
    "too small for one layer": lambda b: b.AveragePool(
        conv(b, b.x, **SAME), kernel_shape=[2, 2], strides=[2, 2]
    ),
    "read a dynamic size": size_is_read,
    "scaled together": lambda b: b.Mean(conv(b, b.x), conv(b, b.x), b.Tanh(b.x)),
    "multiply more": lambda b: b.Add(conv(b, b.x, group=16, **SAME), conv(b, b.x)),
    "differ in stride": lambda b: b.Add(conv(b, b.x, strides=[12, 12]), conv(b, b.x)),
}


@pytest.mark.parametrize(("cause", "build"), CAUSES.items(), ids=CAUSES)
def test_a_note_says_why_a_merge_is_not_made(cause, build):
    b = Builder(DYNAMIC)
    model = b.model(build(b))
    result = bnfold.fold(model, verify=False)
    [note] = result.report.notes
    assert cause in note
    assert result.model == model


@pytest.mark.parametrize("scale", [300, 1e-3])
def test_weights_whose_product_float16_cannot_hold_stay_apart(scale):
    b = Builder(FIXED, dtype=np.float16)
    first, second = (b.normal(16, 16, 1, 1, scale=scale) for _ in range(2))
    report = bnfold.fold(b.model(b.Conv(b.Conv(b.x, first), second)), verify=False).report
    assert not report.merged
    assert "would not fit float16" in report.notes[0]


def test_a_spread_constant_that_a_layer_reads_stays():
    b = Builder(DYNAMIC)
    spread = b.Expand(b.normal(1, 16, 1, 1), b.Shape(b.x))
    result = fold(b.model(conv(b, b.Mul(spread, b.floats(3)))))
    assert operators(result.model) == "Shape Expand Conv"


def test_a_resize_may_list_an_empty_tensor_of_scales():
    b = Builder(FIXED, opset=11)
    large = b.Resize(b.x, b.floats([]), b.floats([]), ints(1, 16, 24, 24))
    assert operators(fold(b.model(conv(b, large, gives=4))).model) == "Conv Resize"


def test_an_empty_tensor_of_sizes_stays_as_it_is():
    """ONNX Runtime loads such a Resize and will not run it, so only the graph is checked."""
    b = Builder(FIXED, opset=11)
    large = b.Resize(b.x, b.floats([]), TWICE, ints())
    _, resize = bnfold.fold(b.model(conv(b, large, gives=4)), verify=False).model.graph.node
    assert resize.input[1:] == b.nodes[0].input[1:]


def test_a_kept_layer_is_not_merged():
    b = Builder(FIXED)
    model = b.model(conv(b, conv(b, b.x, name="first")))
    assert bnfold.fold(model, keep=["first"], verify=False).model == model


def test_hundreds_of_branches_in_a_chain_of_sums_are_one_merge():
    b = Builder()
    total = b.conv(b.x, **SAME)
    for _ in range(300):
        total = b.Add(total, b.bn(b.conv(b.x)))
    result = fold(b.model(total))
    assert (operators(result.model), len(result.report.merged)) == ("Conv", 1)


def test_a_merge_does_not_add_a_large_tensor_that_cancelled_before():
    b = Builder()
    large = b.Conv(b.x, b.normal(4, 4, 1, 1, scale=1e6))
    total = b.Add(b.bn(b.x), large)
    result = b.Sub(b.Sub(total, total), b.bn(b.conv(b.x)))
    fold(b.model(result, large))
