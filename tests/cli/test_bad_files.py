"""Bad input gets one clear line, quickly, and nothing is written."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.cli.support import SAMPLE, contents, in_new_process, save_external
from tests.onnx.builder import Builder, ints, pair

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (SAMPLE.read_bytes()[:9000], "cut short"),
        (b"<!doctype html>", "not an ONNX model"),
        (b"PK\x03\x04", "not an ONNX model"),
        (POINTER, "git lfs pull"),
    ],
    ids=["empty", "truncated", "web page", "zip", "pointer"],
)
def test_not_a_model(cli, content, words):
    Path("in.onnx").write_bytes(content)
    cli("in.onnx", "out.onnx").assert_refused(words)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("position", "value", "words"), [(2, np.nan, "NaN"), (3, -1, "negative variance")]
)
def test_broken_statistics(cli, position, value, words):
    b = Builder()
    statistics = b.statistics()
    statistics[position][1] = value
    onnx.save(b.model(b.BatchNormalization(b.conv(b.x), *statistics)), "in.onnx")
    cli("in.onnx").assert_refused(words)


@pytest.mark.parametrize(
    ("content", "words"), [(None, "is missing"), (b"123", "too short"), (POINTER, "git lfs pull")]
)
def test_broken_external_data(cli, content, words):
    save_external(pair(), Path("in.onnx"))
    Path("in.onnx.data").unlink() if content is None else Path("in.onnx.data").write_bytes(content)
    cli("in.onnx").assert_refused(words)


@pytest.mark.parametrize("location", ["../secret", "absolute", "link"])
def test_external_data_outside_the_folder(cli, tmp_path, location):
    source = Path("model/in.onnx")
    save_external(pair(), source)
    Path("model/in.onnx.data").rename("secret")
    Path("model/link").symlink_to("../secret")
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = (
        str(tmp_path / "secret") if location == "absolute" else location
    )
    source.write_bytes(model.SerializeToString())
    cli(source).assert_refused("outside the model's folder")


def test_an_operator_name_that_is_not_utf8(cli):
    Path("in.onnx").write_bytes(pair().SerializeToString().replace(b"BatchN", b"Batch\xe0"))
    cli("in.onnx").assert_refused("not UTF-8")


def oversized(b):
    model = b.model(b.bn(b.conv(b.x)))
    model.graph.initializer[0].dims[0] = 1 << 40
    return model


def expanding(b):
    return b.model(b.bn(b.Conv(b.x, b.ConstantOfShape(ints(4, 4, 1 << 16, 1 << 16)))))


def doubling(b):
    weight = b.constant(b.normal(4, 4, 1, 1))
    for _ in range(60):
        weight = b.Concat(weight, weight, axis=2)
    return b.model(b.bn(b.Conv(b.x, weight)))


def cycle(b):
    b.nodes += [helper.make_node("Add", [b.x, "b"], ["a"]), helper.make_node("Relu", ["a"], ["b"])]
    return b.model("b")


def functions(b, callees):
    opsets = [helper.make_opsetid("", b.opset), helper.make_opsetid("local", 1)]
    for number, callee in enumerate(callees):
        calls = [
            helper.make_node(callee, [a], [z], domain="local" * (callee != "Relu"))
            for a, z in ("im", "mo")
        ]
        b.functions.append(helper.make_function("local", f"F{number}", ["i"], ["o"], calls, opsets))
    return b.model(b.bn(b.F0(b.conv(b.x), domain="local")))


def deep_subgraphs(b):
    model = b.model(b.bn(b.conv(b.x)))
    graph = model.graph
    for _ in range(200):
        graph = (
            graph.node.add(op_type="If")
            .attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
            .g
        )
    return model


BOMBS = {
    "declared size": (oversized, "larger than the file"),
    "huge constant": (expanding, "limit"),
    "doubling constant": (doubling, "limit"),
    "cycle": (cycle, "its own output"),
    "recursive function": (lambda b: functions(b, ["F1", "F0"]), "function"),
    "doubling functions": (
        lambda b: functions(b, [*(f"F{n}" for n in range(1, 30)), "Relu"]),
        "function",
    ),
    "deep subgraphs": (deep_subgraphs, "nest"),
}
CAPS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
"""


@pytest.mark.parametrize(("build", "words"), BOMBS.values(), ids=BOMBS)
def test_a_small_file_that_asks_for_much_is_refused_under_a_cap_on_memory_and_time(
    tmp_path, build, words
):
    (tmp_path / "in.onnx").write_bytes(build(Builder()).SerializeToString())
    arguments = tmp_path / "in.onnx", tmp_path / "out.onnx"
    in_new_process(*arguments, before=CAPS, OPENBLAS_NUM_THREADS="1").assert_refused(words)
    assert list(contents(tmp_path)) == [Path("in.onnx")]


def test_a_size_that_is_squared_again_and_again_does_not_fill_the_memory(tmp_path):
    b = Builder(("n", 4, 6, 6))
    sizes = b.Shape(b.x)
    for _ in range(60):
        sizes = b.Mul(sizes, sizes)
    onnx.save(b.model(b.bn(b.conv(b.x)), b.Reshape(b.x, sizes)), tmp_path / "in.onnx")
    done = in_new_process(
        tmp_path / "in.onnx", "--no-verify", before=CAPS, OPENBLAS_NUM_THREADS="1"
    )
    assert done.code == 0 and "folded 1 " in done.out
