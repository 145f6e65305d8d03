"""Each finding, on a PyTorch model and on its ONNX export."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bnfold
from tests.onnx.builder import Builder, run

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = torch.randn(64, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def healthy(bias=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=bias),
        nn.BatchNorm2d(16, **options),
        nn.ReLU(),
        nn.Conv2d(16, 2, 1),
    )
    with torch.no_grad():
        for _ in range(60):
            model(DATA)
    return model.eval()


def as_onnx(model, x=DATA[:2]):
    file, mode = io.BytesIO(), torch.onnx.TrainingMode.PRESERVE
    options = {
        "input_names": ["x"],
        "dynamic_axes": {"x": {0: "n"}},
        "do_constant_folding": False,
        "training": mode,
    }
    torch.onnx.export(copy.deepcopy(model), (x,), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.fixture(params=["module", "program", "onnx"])
def inspect(request):
    def inspect(model, x=DATA[:2], data=None):
        if request.param == "onnx":
            return bnfold.inspect(as_onnx(model, x), inputs=None if data is None else data.numpy())
        if request.param == "program":
            return bnfold.inspect(torch.export.export(model, (x,)), inputs=data)
        return bnfold.inspect(model, (x,), inputs=data)

    inspect.form = request.param
    return inspect


def codes(inspection):
    return [(finding.severity, finding.code) for finding in inspection.findings]


def test_a_healthy_model_has_no_finding(inspect):
    found = inspect(healthy(), data=DATA)
    assert found.findings == found.notes == ()
    assert [(layer.statistics, layer.action) for layer in found.layers] == [("frozen", "fold")]


def test_a_64_unit_batch_norm_has_128_trainable_and_128_stored_numbers(inspect):
    (layer,) = inspect(nn.Sequential(nn.BatchNorm1d(64)).eval(), torch.zeros(2, 64)).layers
    assert (layer.trainable, layer.stored, layer.axes) == (128, 128, (0,))


def test_the_worked_batch_and_its_fold():
    batch, expected = torch.tensor([[1.0], [3.0], [5.0], [7.0]]), [-1.683, 0.106, 1.894, 3.683]
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, eps=1e-12))
    for tensor, value in (model[0].weight, 1), (model[1].weight, 2), (model[1].bias, 1):
        nn.init.constant_(tensor, value)
    assert model(batch).flatten().tolist() == pytest.approx(expected, abs=5e-4)
    model[1].running_mean.fill_(4)
    model[1].running_var.fill_(5)
    in_torch, in_onnx = (
        bnfold.fold(model.eval(), (batch,), bench=False),
        bnfold.fold(as_onnx(model, batch), bench=False),
    )
    assert in_torch.report.batch_norms.after == in_onnx.report.batch_norms.after == 0
    assert in_torch.model(batch).flatten().tolist() == pytest.approx(expected, abs=5e-4)
    assert run(in_onnx.model, {"x": batch.numpy()})[0].ravel() == pytest.approx(expected, abs=5e-4)


def test_two_batches_at_momentum_03_are_not_yet_warm(inspect):
    model, batch = nn.Sequential(nn.BatchNorm1d(1, momentum=0.3)), torch.full((4, 1), 2.0)
    model(batch), model(batch)
    assert (model[0].running_mean.item(), model[0].running_var.item()) == pytest.approx(
        (1.02, 0.49)
    )
    (finding,) = inspect(model.eval(), batch).findings
    assert finding.code == "not-warm"
    assert (
        "not yet warm: after 2 batches at momentum 0.3, 49% of the starting value"
        in finding.message
    )


@pytest.mark.parametrize(("batches", "is_cold"), [(43, True), (44, False)])
def test_statistics_are_warm_once_one_percent_of_the_start_remains(batches, is_cold):
    norm = nn.BatchNorm2d(3)
    for _ in range(batches):
        norm(DATA)
    assert codes(bnfold.inspect(norm.eval())) == [("warning", "not-warm")] * is_cold


@pytest.mark.parametrize("count", [0, 3])
def test_a_count_that_began_after_the_statistics_is_not_believed(inspect, count):
    model = healthy()
    model[1].num_batches_tracked.fill_(count)
    assert inspect(model).findings == ()


def test_never_updated(inspect):
    model = healthy()
    model[1].reset_running_stats()
    assert codes(inspect(model)) == [("warning", "never-updated")]


@pytest.mark.parametrize(
    ("momentum", "is_flagged"), [(0.99, True), (0.5, False), (1.0, False), (0.1, False)]
)
def test_keras_momentum(inspect, momentum, is_flagged):
    assert (
        codes(inspect(healthy(momentum=momentum))) == [("warning", "keras-momentum")] * is_flagged
    )


@pytest.mark.parametrize("momentum", [0.99, 0.01])
def test_momentum_is_not_judged_in_files_of_other_producers(momentum):
    b = Builder()
    assert bnfold.inspect(b.model(b.bn(b.x, momentum=momentum))).warnings == ()


def test_training_mode_is_listed_and_the_model_is_left_alone(inspect):
    model = nn.Sequential(*healthy(), nn.Dropout()).train()
    before = copy.deepcopy(model.state_dict())
    found = inspect(model)
    assert codes(found) == [("warning", "training-mode")] * 2
    assert [(layer.statistics, layer.action, layer.reason) for layer in found.layers] == [
        ("input", "refuse", "training-mode")
    ]
    assert model.training and all(
        torch.equal(before[key], tensor) for key, tensor in model.state_dict().items()
    )


def test_a_new_model_in_training_mode_is_judged_by_its_stored_statistics():
    model = nn.Sequential(nn.BatchNorm2d(3))
    for found in (
        bnfold.inspect(model, (DATA,)),
        bnfold.inspect(torch.export.export(model, (DATA,))),
    ):
        assert codes(found) == [("warning", "training-mode"), ("warning", "never-updated")]


@pytest.mark.parametrize("form", ["module", "torchscript exporter", "dynamo exporter"])
def test_no_running_statistics(form):
    model, file = healthy(track_running_stats=False), io.BytesIO()
    if form == "torchscript exporter":
        torch.onnx.export(model, (DATA,), file, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    elif form == "dynamo exporter":
        model = torch.onnx.export(model, (DATA,), verbose=False).model_proto
    found = bnfold.inspect(model)
    assert [(layer.kind, layer.statistics, layer.stored) for layer in found.layers] == [
        ("BatchNorm", "input", 0)
    ]
    assert ("warning", "no-running-statistics") in codes(found)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("running_var", -1.0, "a negative variance in 1 of 16"),
        ("running_var", np.inf, "a NaN or infinite variance in 1 of 16"),
        ("running_mean", np.nan, "a NaN or infinite mean in 1 of 16"),
        ("weight", np.nan, "a NaN or infinite scale or shift in 1 of 16"),
    ],
)
def test_invalid_statistics_do_not_hide_the_other_layers(inspect, part, value, words):
    model = nn.Sequential(*healthy(), nn.Conv2d(2, 16, 1, bias=False), healthy()[1]).eval()
    getattr(model[1], part).data[3] = value
    found = inspect(model, data=DATA)
    assert found.warnings[0].code == "invalid-statistics" and words in found.warnings[0].message
    assert [layer.action for layer in found.layers] == ["refuse", "fold"]


def test_nan_in_a_frozen_chain():
    b = Builder()
    scale = b.floats([1, np.nan, 2, 3]).reshape(4, 1, 1)
    found = bnfold.inspect(b.model(b.Add(b.Mul(b.x, scale), b.normal(4, 1, 1))))
    assert codes(found) == [("warning", "invalid-statistics")]


@pytest.mark.parametrize("part", ["weight", "running_var"])
@pytest.mark.parametrize(("count", "severity"), [(5, "note"), (16, "warning")])
def test_dead_channels_warn_only_when_nearly_all_are(inspect, part, count, severity):
    model = healthy()
    getattr(model[1], part).data[:count] = 0
    (finding,) = [finding for finding in inspect(model).findings if finding.code == "dead-channels"]
    assert finding.severity == severity and finding.message.startswith(f"{count} of 16 channels")


@pytest.mark.parametrize(("shift", "factor"), [(1.5, 1), (0, 6), (0, 1 / 6)])
def test_drift_needs_data(inspect, shift, factor):
    model = healthy()
    model[1].running_mean += shift * model[1].running_var.sqrt()
    model[1].running_var *= factor
    assert inspect(model).warnings == ()
    (finding,) = inspect(model, data=DATA).warnings
    assert finding.code == "statistics-drift"
    assert f"the deviation is {factor**-0.5:.2g} times" in finding.message


def test_too_little_data_is_said_and_not_judged(inspect):
    x = 100 * torch.ones(2, 3, 3, 3)
    found = inspect(healthy(), x, data=x)
    assert found.findings == () and "could not be compared with the data" in found.notes[0]


def test_data_is_cut_to_a_fixed_batch_size():
    model = as_onnx(healthy())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    assert bnfold.inspect(model, inputs=DATA.numpy()).warnings == ()
    assert codes(bnfold.inspect(model, inputs=10 * DATA.numpy())) == [
        ("warning", "statistics-drift")
    ]


def test_a_redundant_bias_is_a_note(inspect):
    assert codes(inspect(healthy(bias=True))) == [("note", "redundant-bias")]


@pytest.mark.parametrize(
    ("layers", "is_redundant"),
    [
        (lambda: (nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4)), True),
        (lambda: (nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4)), False),
        (lambda: (nn.Conv2d(3, 4, 1), nn.ReLU(), nn.InstanceNorm2d(4)), False),
        (lambda: (nn.Linear(6, 6), nn.InstanceNorm2d(3)), False),
        (lambda: (nn.Linear(6, 6), nn.LayerNorm(6)), False),
    ],
)
def test_a_bias_is_redundant_only_where_the_norm_cancels_it(inspect, layers, is_redundant):
    assert (
        codes(inspect(nn.Sequential(*layers()).eval()))
        == [("note", "redundant-bias")] * is_redundant
    )


def test_a_widened_weight_range_is_a_note(inspect):
    model = healthy()
    model[1].weight.data[0] = 40
    (finding,) = inspect(model).findings
    weights = (
        model[0].weight.abs().amax((1, 2, 3))
        * model[1].weight
        / (model[1].running_var + 1e-5).sqrt()
    )
    assert (finding.severity, finding.code) == ("note", "weight-range")
    assert f"widest channel is {weights.max() / weights.quantile(0.5):.3g} times" in finding.message


def test_without_an_example_the_statistics_are_still_judged():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4), nn.GroupNorm(2, 4)).eval()
    found = bnfold.inspect(model)
    assert [(layer.kind, layer.axes, layer.action) for layer in found.layers] == [
        ("BatchNorm", None, "unknown"),
        ("LayerNorm", (-1,), "keep"),
        ("GroupNorm", None, "keep"),
    ]
    assert codes(found) == [("warning", "never-updated")] and "Without an example" in found.notes[0]


def test_keep_says_that_a_layer_is_deliberate():
    model = healthy().train()
    for found in (
        bnfold.inspect(model, (DATA,), keep="1"),
        bnfold.inspect(as_onnx(model), keep="*BatchNorm*"),
    ):
        assert found.findings == found.notes == ()
        assert (found.layers[0].action, found.layers[0].reason) == ("keep", "kept")


def test_the_fates_are_those_of_a_fold():
    found, report = (
        bnfold.inspect("samples/digits.onnx"),
        bnfold.fold("samples/digits.onnx", verify=False).report,
    )
    assert {layer.name for layer in found.layers if layer.action == "fold"} == {
        layer.name for layer in report.folded
    }
    kept = [(layer.name, layer.reason) for layer in found.layers if layer.action == "keep"]
    assert kept == [(layer.name, layer.reason) for layer in report.kept] != []
