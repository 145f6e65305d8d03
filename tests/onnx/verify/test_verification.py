"""Verification must be able to fail, and must need no flags on ordinary models."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import bnfold
from bnfold.onnx.lift import affines
from bnfold.onnx.run.runtime import Session
from bnfold.verification.parts import missed_part
from tests.onnx.builder import Builder, pair


def spoiled(model, factor, position=0):
    copy = type(model).FromString(model.SerializeToString())
    tensor = copy.graph.initializer[position]
    tensor.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name)
    )
    return copy


@pytest.fixture
def feeds(monkeypatch):
    """The inputs that ran."""
    seen, call = [], Session.call

    def spy(session, feed):
        result = call(session, feed)
        seen.append(feed)
        return result

    monkeypatch.setattr(Session, "call", spy)
    return seen


def test_a_tenth_of_a_percent_fails_unless_the_tolerance_allows_it():
    model = pair()
    assert bnfold.verify(model, model).verdict == "passed"
    assert bnfold.verify(model, spoiled(model, 1.001)).verdict == "failed"
    assert bnfold.verify(model, spoiled(model, 1.001), rtol=0.01)
    assert bnfold.verify(model, spoiled(model, 1.001), atol=1)


def test_inner_tensors_show_what_a_blind_output_hides():
    b = Builder()
    inner = b.conv(b.x)
    model = b.model(b.Sigmoid(b.Sub(inner, b.floats(100))))
    result = bnfold.verify(model, spoiled(model, 1.01))
    assert (result.verdict, result.worst.name) == ("failed", inner)


def test_nan_never_passes():
    model = pair()
    broken = spoiled(model, np.nan)
    assert bnfold.verify(model, broken).verdict == "failed"
    assert bnfold.verify(broken, broken).verdict == "could-not-check"


def test_different_interfaces_fail():
    b = Builder()
    assert "different outputs" in bnfold.verify(pair(), b.model(b.Relu(b.x))).message


def test_dynamic_sizes_are_found_and_varied(feeds):
    assert bnfold.fold(pair(shape=("n", "c", "h", -1)), bench=False).report.verification
    shapes = {feed["x"].shape for feed in feeds}
    assert {shape[1] for shape in shapes} == {4}
    assert len({shape[0] for shape in shapes}) > 1 and len({shape[3] for shape in shapes}) > 1


def test_a_size_that_only_a_later_layer_fixes(feeds):
    b = Builder(("n", 4, "h", "w"))
    assert bnfold.fold(
        b.model(b.Gemm(b.Flatten(b.bn(b.conv(b.x))), b.normal(4 * 28 * 28, 2))), bench=False
    ).report.verification
    assert {feed["x"].shape[2:] for feed in feeds} == {(28, 28)}


def test_indices_stay_inside_their_table(feeds):
    b = Builder((2, 4))
    looked_up = b.Gather(b.normal(3, 4), b.input("ids", ("n",), np.int64))
    assert bnfold.fold(
        b.model(b.bn(b.Gemm(looked_up, b.normal(4, 4)))), bench=False
    ).report.verification
    assert 0 < max(feed["ids"].max() for feed in feeds) < 3


def test_a_model_that_needs_positive_inputs():
    b = Builder()
    assert bnfold.fold(b.model(b.bn(b.conv(b.Log(b.x)))), bench=False).report.verification


def test_given_shapes_data_and_seeds_are_used(feeds):
    model, data = pair(shape=("n", 4, "h", "w")), np.random.default_rng(0).random((1, 4, 3, 9))
    bnfold.verify(model, model, input_shapes={"x": (5, 4, 7, 7)})
    assert {feed["x"].shape for feed in feeds} == {(5, 4, 7, 7)}
    last = feeds[-1]["x"]
    bnfold.verify(model, model, input_shapes={"x": (5, 4, 7, 7)}, seed=1)
    assert not np.array_equal(last, feeds[-1]["x"])
    bnfold.verify(model, model, inputs=data)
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


def test_a_custom_operator_cannot_be_checked_and_the_message_names_the_flag():
    b = Builder()
    model = b.model(b.Mystery(b.bn(b.conv(b.x)), domain="custom"))
    with pytest.raises(bnfold.CannotVerifyError, match=r"Mystery.*--no-verify"):
        bnfold.fold(model)
    assert bnfold.fold(model, verify=False).report.batch_norms.after == 0


def test_timing_runs_with_the_optimiser_on_and_off():
    timings = bnfold.fold(pair()).report.timings
    assert [("optimiser on" in t.setting, "optimiser off" in t.setting) for t in timings] == [
        (1, 0),
        (0, 1),
    ]
    assert all(len(t.before_runs_ms) == len(t.after_runs_ms) >= 7 for t in timings)


def test_floats_follow_the_models_own_input_normalisation(feeds):
    b = Builder()
    standard = b.Div(b.Sub(b.x, b.floats(1000)), b.floats(50))
    assert bnfold.fold(b.model(b.bn(b.conv(b.Tanh(standard)))), bench=False).report.verification
    assert (feeds[0]["x"].mean(), feeds[0]["x"].std()) == pytest.approx((1000, 50), rel=0.2)


def test_an_integer_image_gets_pixels(feeds):
    b = Builder()
    pixels = b.Cast(b.input("image", (2, 4, 6, 6), np.int32), to=1)
    assert bnfold.fold(b.model(b.bn(b.conv(pixels))), bench=False).report.verification
    assert 200 < feeds[0]["image"].max() < 256


def test_a_volume_is_timed_at_a_size_that_fits(feeds):
    b = Builder(("n", 4, "d", "h", "w"))
    assert bnfold.fold(b.model(b.bn(b.conv(b.x, kernel=(1, 1, 1))))).report.timings
    assert max(feed["x"].size for feed in feeds) < 224**3


def deep_stack(depth):
    b = Builder((2, 16, 4, 4), dtype=np.float16)
    x = b.x
    for _ in range(depth):
        rotation = np.linalg.qr(b.rng.standard_normal((16, 16)))[0].reshape(16, 16, 1, 1)
        statistics = map(b.floats, ([1.9] * 16, [0.1] * 16, [0.1] * 16, [1] * 16))
        x = b.Sin(b.BatchNormalization(b.Conv(x, b.floats(rotation)), *statistics))
    return b.model(x)


def test_rounding_that_adds_up_is_judged_fold_by_fold():
    model = deep_stack(14)
    verification = bnfold.fold(model, bench=False).report.verification
    assert verification and "rounding adds up" in verification.notes[-1]
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model, rtol=2e-2)


def test_a_fold_that_is_slightly_wrong_fails_fold_by_fold_too(monkeypatch):
    right = affines.batch_norm
    monkeypatch.setattr(
        affines, "batch_norm", lambda gamma, *rest, **named: right(gamma * 1.0003, *rest, **named)
    )
    with pytest.raises(bnfold.VerificationError, match="'norm' is at fault"):
        bnfold.fold(pair())


def test_a_fault_in_a_quiet_channel_is_not_taken_for_rounding(monkeypatch):
    b = Builder(dtype=np.float16)
    statistics = map(b.floats, ([0.005, 1, 1, 1], [0] * 4, [0] * 4, [1] * 4))
    quiet = b.BatchNormalization(b.conv(b.x), *statistics)
    model = b.model(b.Conv(b.Relu(quiet), b.floats([200, 0, 0, 0]).reshape(1, 4, 1, 1)))
    assert bnfold.fold(model, bench=False).report.verification
    right = affines.batch_norm
    monkeypatch.setattr(
        affines, "batch_norm", lambda gamma, *rest: right(gamma * [1.1, 1, 1, 1], *rest)
    )
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model)


def test_a_model_that_drifts_far_fails_whatever_the_cause():
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(deep_stack(60))


def scaled_then(tail, factor, dtype=np.float32, serial=0):
    """Logits times a factor, and then `tail`. Models with another `serial` share no inner name."""
    b = Builder(dtype=dtype)
    b.serial = serial
    kind = tail(b, b.Mul(b.conv(b.x), b.floats(factor).reshape(-1, 1, 1)))
    b.nodes[-1].output[0] = "y"
    return b.model(b.info("y", dtype=kind if isinstance(kind, type) else None))


def verdict_on(tail, factor, dtype=np.float32):
    return bnfold.verify(scaled_then(tail, 1, dtype), scaled_then(tail, factor, dtype, serial=100))


LOUD_NEIGHBOURS = {
    "masked channel": lambda b, x: b.Add(x, b.floats([-6e4, 0, 0, 0]).reshape(4, 1, 1)),
    "masked triangle": lambda b, x: b.Add(
        x, b.floats(np.triu(np.full((6, 6), np.finfo(b.dtype).min), 1))
    ),
    "boxes": lambda b, x: b.Mul(x, b.floats([5e3, 5e3, 5e3, 1]).reshape(4, 1, 1)),
    "flat boxes": lambda b, x: b.Flatten(
        b.Add(b.Tanh(x), b.floats([640, 640, 640, 0]).reshape(4, 1, 1))
    ),
}


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2e-3), (np.float16, 0.3)])
@pytest.mark.parametrize("tail", LOUD_NEIGHBOURS.values(), ids=LOUD_NEIGHBOURS)
def test_a_quiet_part_is_judged_against_its_own_scale(tail, dtype, error):
    assert verdict_on(tail, 1 + 2 * np.finfo(dtype).eps, dtype)
    assert verdict_on(tail, [1, 1, 1, 1 + error], dtype).verdict == "failed"


def test_a_fault_beside_a_mask_is_not_taken_for_rounding(monkeypatch):
    b = Builder()
    mask = b.floats(np.triu(np.full((6, 6), -1e9), 1))
    model = b.model(b.Relu(b.bn(b.conv(b.Add(b.Tanh(b.x), mask)))))
    assert bnfold.fold(model, bench=False).report.verification
    right = affines.batch_norm
    monkeypatch.setattr(
        affines, "batch_norm", lambda gamma, beta, *rest: right(gamma, beta + 1, *rest)
    )
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model)


def test_a_slice_that_is_small_by_chance_is_no_part():
    rng = np.random.default_rng(0)
    for _ in range(20):
        logits = 10 * rng.standard_normal((2, 1000))
        logits[:, :10] = -1e9
        assert (
            missed_part(logits, logits + 0.02 * rng.standard_normal(logits.shape), 2e-2, 2e-3)
            is None
        )


def test_labels_that_never_agree_do_not_pass():
    def model(sign):
        b = Builder()
        b.serial = 100 + 50 * sign
        LOUD_NEIGHBOURS["masked channel"](b, b.Mul(b.conv(b.x), b.floats(sign * 1e-3)))
        b.nodes[-1].output[0], b.serial = "logits", 500
        return b.model(b.info(b.ArgMax("logits", axis=1), dtype=np.int64))

    assert bnfold.verify(model(1), model(1))
    assert bnfold.verify(model(1), model(-1)).verdict == "failed"


def saturated(b, x, shift=100):
    return b.Sigmoid(b.Sub(x, b.floats(shift)))


def nothing_found(b, x, threshold=100):
    b.Greater(x, b.floats(threshold))
    return np.bool_


@pytest.mark.parametrize("tail", [saturated, nothing_found])
def test_a_blind_output_needs_the_same_tail_from_a_tensor_that_agrees(tail):
    model = scaled_then(tail, 1)
    assert "same from there on" in bnfold.verify(model, model).notes[0]
    assert bnfold.verify(model, scaled_then(lambda b, x: tail(b, x, 200), 1)).verdict != "passed"
    assert verdict_on(tail, -1).verdict == "could-not-check"


def test_one_output_is_no_evidence_for_another():
    def model(squash):
        b = Builder()
        x = b.conv(b.x)
        return b.model(x, getattr(b, squash)(b.Sub(x, b.floats(200))))

    assert bnfold.verify(model("Sigmoid"), model("Sigmoid"))
    assert bnfold.verify(model("Sigmoid"), model("Relu")).verdict == "could-not-check"


def test_an_output_that_follows_from_shapes_alone_may_be_constant():
    def model(is_stored):
        b = Builder()
        x, one = b.conv(b.x), numpy_helper.from_array(b.floats([1]))
        b.Identity(b.floats(np.ones((2, 4, 6, 6)))) if is_stored else b.ConstantOfShape(
            b.Shape(x), value=one
        )
        b.nodes[-1].output[0] = "ones"
        return b.model(x, "ones")

    assert bnfold.verify(model(False), model(True))


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-3}])
def test_a_fold_before_a_blind_output_passes(options):
    b = Builder()
    model = b.model(saturated(b, b.conv(b.Relu(b.bn(b.conv(b.x))))))
    assert (
        "same from there on"
        in bnfold.fold(model, bench=False, **options).report.verification.notes[0]
    )


def test_outputs_in_another_order_or_type_fail():
    b = Builder()
    x, y = b.conv(b.x), b.conv(b.x)
    assert "another order" in bnfold.verify(b.model(x, y), b.model(y, x)).message

    def widen(b, x):
        b.Cast(x, to=TensorProto.DOUBLE)
        return np.float64

    result = bnfold.verify(scaled_then(lambda b, x: b.Identity(x), 1), scaled_then(widen, 1))
    assert (result.verdict, result.message) == (
        "failed",
        "the output 'y' has another type in each model",
    )


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose", "Gemm", "MatMul"])
def test_rounding_that_is_the_originals_own_fails_no_fold(layer, monkeypatch):
    b = Builder((2, 4, 6, 6) if "Conv" in layer else (8, 4))
    weight, bias = b.normal(4, 4, *[1, 1] * ("Conv" in layer)), b.floats([1e5] * 4)
    x = (
        b.Add(b.MatMul(b.x, weight), bias)
        if layer == "MatMul"
        else getattr(b, layer)(b.x, weight, bias)
    )
    model = b.model(
        b.Tanh(b.BatchNormalization(x, *map(b.floats, ([1] * 4, [0] * 4, [1e5] * 4, [1] * 4))))
    )
    result = bnfold.fold(model, bench=False)
    assert "own rounding" in result.report.verification.notes[-1]
    assert bnfold.verify(model, result.model)
    right = affines.batch_norm
    monkeypatch.setattr(affines, "batch_norm", lambda gamma, *rest: right(gamma * 1.0003, *rest))
    with pytest.raises(bnfold.VerificationError):
        bnfold.fold(model)


def masked(b, x):
    return b.Add(x, b.Mul(b.Sub(b.floats(1), b.input("mask", (2, 4, 6, 6))), b.floats(-1e9)))


@pytest.mark.parametrize("inputs", [None, {"mask": np.triu(np.ones((2, 4, 6, 6)))}])
def test_a_float_mask_hides_no_fault(inputs):
    first, right, wrong = (
        scaled_then(masked, factor, serial=100 * i) for i, factor in enumerate((1, 1 + 1e-6, -1))
    )
    assert bnfold.verify(first, right, inputs=inputs)
    assert bnfold.verify(first, wrong, inputs=inputs).verdict == "failed"


def test_the_originals_own_error_excuses_only_so_much():
    logits = np.random.default_rng(0).standard_normal(100)
    logits[:10] = -1e9
    assert missed_part(logits, logits + 0.1, 1e-4, 1e-7, exact=logits - 0.01) is None
    assert missed_part(logits, logits + 1, 1e-4, 1e-7, exact=logits - 60)


SHOWS_LITTLE = {
    "bias behind a dead layer": lambda b, x: b.Add(
        b.Relu(b.Sub(x, b.floats(100))), b.floats(np.arange(6))
    ),
    "offset": lambda b, x: b.Add(x, b.floats(1e7)),
    "near one": lambda b, x: b.Sigmoid(b.Add(b.Tanh(x), b.floats(12))),
    "saturated scores": lambda b, x: b.Concat(b.x, *[saturated(b, x)] * 4, axis=1),
}


@pytest.mark.parametrize("tail", SHOWS_LITTLE.values(), ids=SHOWS_LITTLE)
def test_an_output_that_varies_without_showing_the_input_is_no_evidence(tail):
    assert verdict_on(tail, -1).verdict == "could-not-check"
    b = Builder()
    model = b.model(tail(b, b.bn(b.conv(b.x))))
    assert bnfold.verify(model, bnfold.fold(model, bench=False).model)


def test_a_wrong_table_behind_a_tipped_tie_does_not_pass():
    def model(factor, table):
        b = Builder((2, 4, 64, 64), dtype=np.float16)
        scores = b.Mul(b.x, b.floats([factor, 1, 1, 0.01]).reshape(4, 1, 1))
        return b.model(b.info(b.Gather(np.array(table), b.ArgMax(scores, axis=1)), dtype=np.int64))

    right = bnfold.verify(model(1, [0, 1, 2, 3]), model(1.01, [0, 1, 2, 3]))
    assert right and "tipped" in right.notes[0]
    assert "near tie" in bnfold.verify(model(1, [0, 1, 2, 3]), model(1.01, [0, 1, 2, 9])).message


def test_a_fold_into_a_head_of_zeros_passes():
    b = Builder()
    model = b.model(b.Conv(b.bn(b.Relu(b.x)), b.floats(np.zeros((4, 4, 1, 1)))))
    report = bnfold.fold(model, bench=False).report
    assert report.verification and report.batch_norms.after == 0
