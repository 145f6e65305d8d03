"""Folds rely on inferred sizes, so each must be the size that ONNX Runtime gives.

A wrong size seldom shows in a result, so most of these tests read the inference itself.
"""

import math
import tracemalloc

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import infer_types
from tests.onnx.builder import Builder, assert_same_function, feed_for, ints, kinds, run
from tests.onnx.random_graphs import RandomGraph


def checked_shapes(model, *feeds):
    """The inferred shapes by name, after checking them against a run on each feed."""
    root = Scope(model.graph)
    constants = infer_types(Model(model), root)
    names = list(root.producers)
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for feed in feeds:
        arrays = feed | dict(zip(names, run(exposed, feed), strict=True))
        symbols = {}
        for name, array in arrays.items():
            dtype, shape = root.type_of(name)
            if shape is None:
                continue
            assert dtype in (0, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)), name
            for inferred, size in zip(shape, array.shape, strict=True):
                parts = str(inferred).split("*")
                factors = [int(p) if p.isdecimal() else symbols.setdefault(p, size) for p in parts]
                assert math.prod(factors) == size, name
            if array.dtype == np.int64 and constants.is_constant(root, name):
                assert np.array_equal(constants.value(root, name), array), name
    return {name: root.type_of(name).shape for name in (*root.inputs, *names)}


def test_the_sizes_of_random_graphs_hold():
    for seed in range(60):
        graph = RandomGraph(seed)
        checked_shapes(graph.model, graph.feed)


def size(b, x, axis):
    return b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), ints(0))


def joined(b, *parts):
    return b.Concat(*parts, axis=0)


def heads(b):
    pixels = b.Mul(size(b, b.x, 2), size(b, b.x, 3))
    padded = b.conv(b.x, gives=6, kernel=(3, 3), pads=[1] * 4)
    return b.Reshape(padded, joined(b, size(b, b.x, 0), ints(2, -1), pixels))


def class_token(b):
    target = joined(b, size(b, b.x, 0), ints(-1, -1))
    return b.Expand(b.normal(1, 1, 5), b.Where(b.Equal(target, ints(-1)), ints(1, 1, 1), target))


def through_floats(b):
    first_two = b.Slice(b.Cast(b.Shape(b.x), to=onnx.TensorProto.FLOAT), ints(0), ints(2))
    return b.Reshape(b.x, joined(b, b.Cast(first_two, to=onnx.TensorProto.INT64), ints(-1)))


def branch(b):
    bodies = {
        "then_branch": b.body(lambda: b.Relu(b.x)),
        "else_branch": b.body(lambda: b.conv(b.x, kernel=(2, 1))),
    }
    return b.If(np.array(False), **bodies)


def stacked(b):
    ports = [b.info("turn", (), np.int64), b.info("go", (), bool), b.info("carried")]
    body = b.body(
        lambda: [b.info(b.Identity("go"), (), bool), b.Neg("carried"), b.Relu(b.x)], ports
    )
    return b.Loop(np.int64(2), np.array(True), b.x, body=body, outputs=2)[1]


# Over an input of [n, 4, h, w]. "?" is any size that is neither a number nor one of the input's.
SHAPES = {
    "heads": (heads, "n 2 3 h*w"),
    "class token": (class_token, "n 1 5"),
    "rows": (lambda b: b.Flatten(b.x, axis=2), "4*n h*w"),
    "halved channels": (
        lambda b: b.Slice(b.x, ints(0), b.Div(size(b, b.x, 1), ints(2)), ints(1)),
        "n 2 h w",
    ),
    "halved rows": (
        lambda b: b.Slice(b.x, ints(0), b.Div(size(b, b.x, 2), ints(2)), ints(2)),
        "n 4 ? w",
    ),
    "resized by scales": (lambda b: b.Resize(b.x, "", b.floats([1, 1, 2, 1.5])), "n 4 2*h ?"),
    "resized to sizes": (lambda b: b.Resize(b.conv(b.x), "", "", b.Shape(b.x)), "n 4 h w"),
    "strided": (lambda b: b.conv(b.x, strides=[2, 1]), "n 4 ? w"),
    "tiled": (lambda b: b.Tile(b.normal(1, 3), joined(b, size(b, b.x, 0), ints(2))), "n 6"),
    "whole slice": (lambda b: b.Slice(b.x, ints(0, 1), ints(2**63 - 1, 3), ints(0, 2)), "n 4 ? w"),
    "split shape": (
        lambda b: b.Reshape(b.x, joined(b, *b.Split(b.Shape(b.x), ints(1, 3), outputs=2)[::-1])),
        "4 h w n",
    ),
    "shape as floats": (through_floats, "n 4 h*w"),
    "sequence": (lambda b: b.SequenceAt(b.SplitToSequence(b.x, axis=1), np.int64(0)), "? 1 ? ?"),
    "branch": (branch, "n 4 ? w"),
    "loop": (stacked, "? n 4 h w"),
}


@pytest.mark.parametrize(("build", "expected"), SHAPES.values(), ids=SHAPES)
def test_dynamic_sizes_are_followed(build, expected):
    b = Builder(("n", 4, "h", "w"))
    result = build(b)
    model = b.model(result)
    shapes = checked_shapes(model, {"x": b.normal(2, 4, 5, 7)}, {"x": b.normal(1, 4, 8, 3)})
    letters = dict(zip(shapes["x"], "n4hw", strict=True))
    found = [
        "*".join(part if part.isdecimal() else letters.get(part, "?") for part in parts)
        for parts in (str(each).split("*") for each in shapes[result])
    ]
    assert " ".join(found) == expected


@pytest.mark.parametrize("width", range(4, 9))
def test_a_pool_that_rounds_up_gets_no_size_that_a_runtime_would_not_give(width):
    b = Builder((1, 4, width))
    pooled = b.MaxPool(b.x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    model = b.model(b.Shape(pooled))
    checked_shapes(model, feed_for(model))


ARGUMENTS = {
    "split": lambda b, n: b.Split(b.x, joined(b, n, b.Sub(ints(4), n)), axis=1, outputs=2)[0],
    "squeeze": lambda b, n: b.Squeeze(b.x, b.Sub(n, ints(1))),
    "axes of a slice": lambda b, n: b.Slice(b.x, ints(0), ints(1), n),
    "steps of a slice": lambda b, n: b.Slice(b.x, ints(0), ints(4), ints(1), n),
    "target of a reshape": lambda b, n: b.Reshape(b.x, joined(b, n, ints(-1, 2))),
}


@pytest.mark.parametrize("build", ARGUMENTS.values(), ids=ARGUMENTS)
def test_no_size_is_guessed_from_an_argument_that_comes_at_run_time(build):
    b = Builder((1, 4, 1, 6))
    model = b.model(b.Relu(build(b, b.input("n", (1,), np.int64))))
    checked_shapes(model, *({"x": b.normal(1, 4, 1, 6), "n": ints(n)} for n in (1, 3)))


DISPUTED = {
    "a scale that rounds": lambda b: b.Resize(b.x, "", b.floats([1, 1, 0.7, 1.4])),
    "a dilated pool": lambda b: b.MaxPool(
        b.x, auto_pad="SAME_UPPER", kernel_shape=[3, 3], dilations=[2, 2]
    ),
    "output padding": lambda b: b.ConvTranspose(
        b.x, b.normal(4, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2], output_padding=[1, 1]
    ),
    "a small output shape": lambda b: b.ConvTranspose(
        b.x, b.normal(4, 4, 3, 3), output_shape=[9, 5]
    ),
    "steps of unknown type": lambda b: b.Slice(
        b.x, ints(0), ints(10), ints(2), b.Range(np.int64(2), np.int64(3), domain="com.microsoft")
    ),
}


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("build", DISPUTED.values(), ids=DISPUTED)
def test_a_size_that_onnx_gets_wrong_is_not_taken_over(build, is_dynamic):
    b = Builder((1, 4, "h" if is_dynamic else 10, 5))
    model = b.model(b.Relu(build(b)))
    checked_shapes(model, feed_for(model, free=10))


def over_its_height(b, x):
    """A Conv whose result is divided by a size. That folds if the size is taken for a constant."""
    height = b.Cast(b.Gather(b.Shape(x), np.int64(2)), to=onnx.TensorProto.FLOAT)
    return b.Div(b.conv(x), height)


def cropped_to_ten(b, x):
    return b.conv(b.Slice(x, np.array([0, 0]), np.array([10, 10]), np.array([2, 3])))


@pytest.mark.parametrize("build", [over_its_height, cropped_to_ten])
@pytest.mark.parametrize("place", ["custom operator", "loop"])
def test_a_declared_size_may_be_stale(place, build):
    b = Builder((1, 4, "h", "w"))
    stale = b.info("inner", (1, 4, 10, 10))
    if place == "loop":
        ports = [b.info("turn", (), np.int64), b.info("go", (), bool), stale]
        body = b.body(lambda: [b.info(b.Identity("go"), (), bool), build(b, "inner")], ports)
        model = b.model(b.Loop(np.int64(2), np.array(True), b.x, body=body))
    else:
        b.FusedConv(b.x, b.normal(4, 4, 1, 1), activation="Relu", domain="com.microsoft")
        b.nodes[-1].output[0] = "inner"
        model = b.model(build(b, "inner"))
        model.graph.value_info.append(stale)
    folded = bnfold.fold(model, verify=False).model
    for size in 5, 13:
        assert_same_function(model, folded, feed_for(model, free=size))


def test_large_masks_do_not_count_against_the_limit_on_constants():
    b = Builder((1, 4, 1024, 1024))
    y = b.bn(b.conv(b.x))
    for _ in range(200):
        y = b.Tanh(b.Add(y, b.Expand(b.normal(1024), b.Shape(y))))
    assert not kinds(bnfold.fold(b.model(y), verify=False).model)["BatchNormalization"]


def test_a_long_chain_of_large_constants_is_not_held_in_memory_at_once():
    b = Builder((1, 512, 2, 2))
    weight = b.normal(512, 512, 1, 1)  # 1 MiB
    for _ in range(100):
        weight = b.Neg(weight)
    model = b.model(b.bn(b.Conv(b.x, weight), channels=512))
    bnfold.fold(model, verify=False)  # so that no import is counted
    tracemalloc.start()
    folded = bnfold.fold(model, verify=False).model
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kinds(folded) == {"Conv": 1} and peak < 30 << 20
