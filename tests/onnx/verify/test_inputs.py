"""The inputs that a whole model is run on need no flags, and follow those that are given."""

import numpy as np
import onnxruntime as ort
import pytest

import bnfold
from tests.onnx.builder import Builder, pair


@pytest.fixture
def feeds(monkeypatch):
    """The inputs that ONNX Runtime ran a whole model on."""
    seen = []
    run = ort.InferenceSession.run

    def spy(session, names, feed, options):
        result = run(session, names, feed, options)
        if "x" in feed:
            seen.append(feed)
        return result

    monkeypatch.setattr(ort.InferenceSession, "run", spy)
    return seen


def verified(model):
    return bnfold.fold(model, bench=False).report.verification


def test_dynamic_sizes_are_found_and_varied(feeds):
    assert verified(pair(shape=("n", "c", "h", -1)))
    batches, channels, heights, _ = zip(*(feed["x"].shape for feed in feeds), strict=True)
    assert set(channels) == {4}
    assert len(set(batches)) > 1 and {height % 2 for height in heights} == {0, 1}


def test_a_size_that_only_a_later_layer_fixes(feeds):
    b = Builder(("n", 4, "h", "w"))
    assert verified(b.model(b.Gemm(b.Flatten(b.bn(b.conv(b.x))), b.normal(4 * 28 * 28, 2))))
    assert {feed["x"].shape[2:] for feed in feeds} == {(28, 28)}


def test_sizes_that_cannot_fit_are_not_run(monkeypatch):
    """ONNX Runtime can take long to refuse a size, or crash on it."""
    heights = set()
    run = ort.InferenceSession.run

    def spy(session, names, feed, options):
        if "x" in feed:
            heights.add(feed["x"].shape[2])
        return run(session, names, feed, options)

    monkeypatch.setattr(ort.InferenceSession, "run", spy)
    b = Builder((2, 4, "h", 6))
    model = b.model(b.Gemm(b.Flatten(b.bn(b.conv(b.x))), b.normal(4 * 50 * 6, 2)))
    assert bnfold.fold(model).report.verification.samples == 1
    assert 50 in heights and min(heights) == 50 and len(heights) < 6


@pytest.mark.parametrize("rank", [3, 4])
def test_an_input_of_unknown_rank_gets_one_that_runs(feeds, rank):
    b = Builder(shape=None)
    hidden = b.Tanh(b.x)  # shape inference does not pass the weight's rank back through this
    verification = verified(b.model(b.bn(b.conv(hidden, takes=64, kernel=(1,) * (rank - 2)))))
    assert verification and verification.samples and not verification.notes
    assert {feed["x"].ndim for feed in feeds} == {rank}


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([0, 1, 2], None),
        ([0, 9, 2], "Batch 2 of the inputs was left out"),
        ([0, 9, 9, 2], "2 batches of the inputs were left out"),
    ],
)
def test_a_later_batch_that_the_original_cannot_run_is_left_out_with_a_note(ids, words):
    """Each id is one batch, and 9 lies outside the table of three rows."""
    b = Builder((1,), dtype=np.int64)
    b.dtype = np.dtype(np.float32)  # only the input is an integer
    model = b.model(b.bn(b.Gemm(b.Gather(b.normal(3, 4), b.x), b.normal(4, 4))))
    result = bnfold.fold(model, inputs=np.array(ids), bench=False)
    compared = bnfold.verify(model, result.model, inputs=np.array(ids))
    for verification in result.report.verification, compared:
        assert verification and verification.samples == len(ids) - ids.count(9)
        if words:
            (note,) = verification.notes
            assert words in note and "Gather" in note
        else:
            assert not verification.notes


def test_indices_stay_inside_their_table(feeds):
    b = Builder((2, 4))
    looked_up = b.Gather(b.normal(3, 4), b.input("ids", (20,), np.int64))
    assert verified(b.model(b.bn(b.Gemm(looked_up, b.normal(4, 4)))))
    assert set(feeds[0]["ids"]) == {0, 1, 2}


def test_a_model_that_needs_positive_inputs():
    b = Builder()
    verification = verified(b.model(b.bn(b.conv(b.Log(b.x)))))
    assert verification and not verification.notes


def test_floats_follow_the_models_own_input_normalisation(feeds):
    b = Builder()
    standard = b.Div(b.Sub(b.x, b.floats(1000)), b.floats(50))
    assert verified(b.model(b.bn(b.conv(b.Tanh(standard)))))
    assert feeds[0]["x"].mean() == pytest.approx(1000, rel=0.2)
    assert feeds[0]["x"].std() == pytest.approx(50, rel=0.2)


def test_an_integer_image_gets_pixels(feeds):
    b = Builder()
    pixels = b.Cast(b.input("image", (2, 4, 6, 6), np.int32), to=1)
    assert verified(b.model(b.bn(b.conv(pixels))))
    assert 200 < feeds[0]["image"].max() < 256


def test_given_shapes_data_and_seeds_are_used(feeds):
    model = pair(shape=("n", 4, "h", "w"))
    bnfold.verify(model, model, input_shapes={"x": (5, 4, 7, 7)})
    assert {feed["x"].shape for feed in feeds} == {(5, 4, 7, 7)}
    last = feeds[-1]["x"]
    bnfold.verify(model, model, input_shapes={"x": (5, 4, 7, 7)}, seed=1)
    assert not np.array_equal(last, feeds[-1]["x"])
    data = np.random.default_rng(0).random((1, 4, 3, 9))
    assert bnfold.verify(model, model, inputs=data).samples == 1
    assert np.array_equal(feeds[-1]["x"], data.astype(np.float32))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_shapes": {"y": (1, 4, 6, 6)}}, "names no input"),
        ({"input_shapes": {"x": (1, 3)}}, "takes the shape"),
        ({"inputs": {"a": 1, "b": 2}}, "the model takes"),
        ({"provider": "abacus"}, "CPUExecutionProvider"),
        ({"provider": ["cpu"]}, "one name"),
        ({"input_shapes": (1, 4, 6, 6)}, "by name"),
        ({"rtol": float("nan")}, "finite"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(bnfold.InputError, match=words):
        bnfold.fold(pair(), **options)


def test_a_volume_is_timed_at_a_size_that_fits(feeds):
    b = Builder(("n", 4, "d", "h", "w"))
    timings = bnfold.fold(b.model(b.bn(b.conv(b.x, kernel=(1, 1, 1))))).report.timings
    assert "optimiser on" in timings[0].setting and "optimiser off" in timings[1].setting
    assert max(feed["x"].size for feed in feeds) < 224**3


@pytest.mark.parametrize("function", [bnfold.verify, bnfold.bench])
def test_a_provider_that_does_not_start_is_refused(monkeypatch, function):
    """ONNX Runtime's GPU build lists CUDA on any machine, and runs on the CPU if that fails."""
    load = ort.InferenceSession
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        ort, "InferenceSession", lambda model, *_, **__: load(model, None, ["CPUExecutionProvider"])
    )
    with pytest.raises(bnfold.InputError, match="could not start CUDAExecutionProvider"):
        function(pair(), pair(), provider="cuda")
    with pytest.raises(bnfold.InputError, match="could not start CUDAExecutionProvider"):
        bnfold.fold(pair(), provider="cuda")
