import numpy as np
import pytest

import bnfold
from tests.onnx.builder import Builder, assert_same_function, kinds


def norm_model(opset, training, statistics=None):
    b = Builder(opset=opset)
    attributes = (
        {"training_mode": int(training)}
        if opset >= 14
        else {"is_test": int(not training)}
        if opset < 7
        else {}
    )
    outputs = 1 if not training else 3 if opset >= 14 else 5
    x = b.BatchNormalization(
        b.conv(b.x), *(statistics or b.statistics()), name="norm", outputs=outputs, **attributes
    )
    return b.model(b.Relu(x if outputs == 1 else x[0]))


def dropout_model(training):
    b = Builder()
    return b.model(b.bn(b.Dropout(b.conv(b.x), b.floats(0.5), np.array(training), name="drop")))


@pytest.mark.parametrize("opset", [6, 9, 15])
def test_a_training_batch_norm_is_a_finding_unless_it_is_kept(opset):
    model = norm_model(opset, training=True)
    with pytest.raises(bnfold.TrainingModeError, match=r"'norm'.*model\.eval\(\)"):
        bnfold.fold(model)
    assert bnfold.fold(model, keep="norm").model == model
    assert not bnfold.fold(norm_model(opset, training=False), verify=False).report.kept


def test_a_training_dropout_is_a_finding():
    with pytest.raises(bnfold.TrainingModeError) as raised:
        bnfold.fold(dropout_model(True))
    assert [(finding.code, finding.layer) for finding in raised.value.findings] == [
        ("training-mode", "drop")
    ]


def test_a_deliberate_dropout_blocks_the_fold_and_the_rest_still_verifies():
    b = Builder()
    model = b.model(b.bn(b.Dropout(b.bn(b.conv(b.x)), b.floats(0.5), np.array(True), name="drop")))
    report = bnfold.fold(model, keep="drop", bench=False).report
    assert (report.batch_norms.after, report.verification.verdict) == (1, "passed")


@pytest.mark.parametrize(
    "build", [lambda t: norm_model(9, t), lambda t: norm_model(15, t), dropout_model]
)
def test_force_eval_gives_the_inference_form_and_says_how_far_that_is(build):
    result = bnfold.fold(build(True), force_eval=True, bench=False)
    assert "BatchNormalization" not in kinds(result.model)
    assert_same_function(build(False), result.model)
    assert "% of their largest value" in result.report.verification.notes[-1]


def test_force_eval_refuses_statistics_that_were_never_measured():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(bnfold.InputError, match="no running statistics"):
        bnfold.fold(norm_model(15, True, [ones, ones, zeros, ones]), force_eval=True)
