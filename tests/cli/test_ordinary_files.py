"""Files as people really have them give the same result as a clean one."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from tests.cli.support import SAMPLE, contents, save_external
from tests.onnx.builder import assert_same_function, feed_for, kinds, pair, run


def assert_clean(cli, source, target="out.onnx"):
    done = cli(source, target, "--no-bench", "--output-format", "json")
    assert (done.code, done.json["verification"]["verdict"]) == (0, "passed")
    sample, folded = onnx.load(SAMPLE), onnx.load(target)
    assert kinds(folded) == kinds(bnfold.fold(sample, verify=False).model)
    assert_same_function(sample, folded)


@pytest.mark.parametrize(
    "name", ["my model.onnx", "模型 ü.onnx", "MODEL.ONNX", "no_suffix", "v1:final.onnx", "[a].onnx"]
)
def test_names(cli, name):
    assert_clean(cli, shutil.copy(SAMPLE, name), f"folded {name}")


@pytest.mark.parametrize("suffix", ["textproto", "json", "onnxtxt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.filterwarnings("ignore:.*experimental")
def test_text_formats(cli, suffix, encoding):
    source = Path(f"in.{suffix}")
    onnx.save(onnx.load(SAMPLE), source)
    source.write_text(source.read_text("utf-8"), encoding, newline="\r\n")
    assert_clean(cli, source, f"out.{suffix}")


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("threshold", [0, 1024])
def test_external_data_in_a_read_only_folder_and_the_output_elsewhere(cli, one_file, threshold):
    source = Path("source/in.onnx")
    save_external(
        onnx.load(SAMPLE), source, all_tensors_to_one_file=one_file, size_threshold=threshold
    )
    before = contents(source.parent)
    source.parent.chmod(0o555)
    assert_clean(cli, source)
    source.parent.chmod(0o755)
    assert contents(source.parent) == before
    shutil.rmtree(source.parent)
    assert run("out.onnx", {"image": np.zeros((1, 1, 8, 8), np.float32)})[0].shape == (1, 10)


@pytest.mark.parametrize("external", [True, False])
def test_the_output_may_be_the_input(cli, tmp_path, external):
    save_external(onnx.load(SAMPLE), Path("in.onnx"), save_as_external_data=external)
    names = set(contents(tmp_path))
    assert_clean(cli, "in.onnx", "in.onnx")
    assert set(contents(tmp_path)) == names


def test_writing_again_does_not_grow_the_data_file(cli, tmp_path):
    save_external(onnx.load(SAMPLE), Path("in.onnx"))
    cli("in.onnx", "out.onnx", "--no-verify")
    first = contents(tmp_path)
    cli("in.onnx", "out.onnx", "--no-verify")
    assert contents(tmp_path) == first


def test_an_output_whose_data_name_the_source_uses(cli):
    save_external(onnx.load(SAMPLE), Path("in.onnx"), location="out.onnx.data")
    assert_clean(cli, "in.onnx")
    assert_same_function(onnx.load(SAMPLE), onnx.load("in.onnx"))


def test_links_as_in_the_hugging_face_cache(cli):
    snapshot = Path("snapshots/main/onnx")
    snapshot.mkdir(parents=True)
    save_external(onnx.load(SAMPLE), Path("blobs/model.onnx"))
    for name, digest in ("model.onnx", "1a"), ("model.onnx.data", "2b"):
        Path("blobs", name).rename(f"blobs/{digest}")
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_clean(cli, snapshot / "model.onnx")


def test_the_result_of_a_model_with_external_data_stands_alone(tmp_path):
    whole = save_external(pair(), tmp_path / "source/in.onnx")
    model = bnfold.fold(tmp_path / "source/in.onnx", verify=False).model
    shutil.rmtree(tmp_path / "source")
    assert_same_function(whole, model)


@pytest.mark.parametrize(
    "shape", ["1x1x8x8", "[1, 1, 8, 8]", "(1,1,8,8)", "image:0:1,1,8,8", "1 1 8 8"]
)
def test_shapes_as_they_are_typed(cli, shape):
    model = onnx.load(SAMPLE)
    stem = next(node for node in model.graph.node if "image" in node.input)
    model.graph.input[0].name = stem.input[0] = "image:0"
    onnx.save(model, "in.onnx")
    assert cli("in.onnx", "--no-bench", "--input-shape", shape).code == 0


def test_data_files(cli):
    data = feed_for(onnx.load(SAMPLE))["image"]
    np.savez("named.npz", image=data)
    np.savez_compressed("unnamed.npz", data)
    np.save("wide.npy", data.astype(np.float64))
    np.save("fortran.npy", np.asfortranarray(data))
    files = "named.npz", "unnamed.npz", "wide.npy", "fortran.npy"
    first, *others = (cli(SAMPLE, "--no-bench", "--inputs", file) for file in files)
    assert first.code == 0 and "Verified:" in first.out
    assert others == [first] * 3


@pytest.mark.parametrize("leftover", ["keep", "conv", "affine"])
def test_node_names_in_a_legacy_encoding(cli, leftover):
    model = onnx.load(SAMPLE)
    for number, node in enumerate(model.graph.node):
        node.name = f"NAME{number}"
    content = model.SerializeToString().replace(b"NAME", "卷积".encode("gbk"))
    Path("in.onnx").write_bytes(content)
    assert cli("in.onnx", "-o", "out.onnx", "--leftover", leftover, "--no-bench").code == 0
    assert_same_function(model, onnx.load("out.onnx"))

    given = onnx.load("in.onnx")
    assert bnfold.verify(given, bnfold.fold(given, bench=False).model)
    assert len(bnfold.inspect(given).layers) == 6
    assert given.SerializeToString() == content
