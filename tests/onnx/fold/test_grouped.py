"""Split, equal Convs and Concat become one grouped Conv after a fold."""

import onnx
import pytest

import bnfold
from tests.onnx.builder import Builder, assert_same_function, fold, kinds


def halves(b, first=None, second=None, axis=1, order=1):
    parts = b.Split(b.x, axis=axis, outputs=2)
    takes = 4 if axis == 2 else 2
    convs = [
        b.conv(part, takes, 2, **(more or {}))
        for part, more in zip(parts, (first, second), strict=True)
    ]
    return b.Concat(*convs[::order], axis=1), convs


def one_norm_on_one_half(b):
    left, right = b.Split(b.x, axis=1, outputs=2)
    gamma, beta, mean, variance = (part[:2] for part in b.statistics())
    left = b.BatchNormalization(b.conv(left, 2, 2, bias=False), gamma, beta, mean, variance)
    return b.Concat(left, b.conv(right, 2, 2, bias=False), axis=-3)


WIDE = {"kernel": (3, 3), "pads": [1] * 4, "group": 2, "bias": False}
MERGED = {
    "plain": lambda b: b.bn(halves(b)[0]),
    "already grouped": lambda b: b.bn(halves(b, WIDE, WIDE, axis=-3)[0]),
    "one bias": one_norm_on_one_half,
}


@pytest.mark.parametrize("name", MERGED)
def test_becomes_one_conv(name):
    b = Builder(opset=17)
    model = b.model(MERGED[name](b))
    result = fold(model)
    report = bnfold.fold(model, bench=False).report
    assert kinds(result.model) == {"Conv": 1}
    assert (len(report.merged), report.layers.after, report.operators.after) == (1, 1, 1)
    assert report.verification
    assert kinds(fold(model, merge=False).model)["Conv"] == 2


def read_elsewhere(b):
    y, convs = halves(b)
    return b.Concat(b.bn(b.conv(y)), b.Tanh(convs[0]), b.Tanh(b.bn(b.conv(b.x))), axis=1)


STAYS = {
    "other kernels": lambda b: b.bn(halves(b, {"kernel": (3, 3), "pads": [1] * 4})[0]),
    "other pads": lambda b: b.bn(halves(b, WIDE, WIDE | {"pads": [0, 0, 2, 2]})[0]),
    "another order": lambda b: b.bn(halves(b, order=-1)[0]),
    "split by rows": lambda b: b.bn(halves(b, axis=2)[0]),
    "no fold there": lambda b: b.bn(b.conv(b.Tanh(halves(b)[0]))),
    "read elsewhere": read_elsewhere,
}


@pytest.mark.parametrize("name", STAYS)
def test_stays(name):
    b = Builder(opset=17)
    result = fold(b.model(STAYS[name](b)))
    assert result.report.folded and not result.report.merged


def test_external_data(tmp_path):
    b = Builder((1, 64, 4, 4), opset=17)
    y = b.Concat(*(b.conv(part, 32, 32) for part in b.Split(b.x, axis=1, outputs=2)), axis=1)
    model = b.model(b.Mul(y, b.normal(64, 1, 1)))
    onnx.save(
        onnx.ModelProto.FromString(model.SerializeToString()),
        tmp_path / "in.onnx",
        save_as_external_data=True,
    )
    bnfold.fold(tmp_path / "in.onnx", bench=False).save(tmp_path / "out.onnx")
    folded = onnx.load(tmp_path / "out.onnx")
    assert kinds(folded) == {"Conv": 1}
    assert_same_function(model, folded)
