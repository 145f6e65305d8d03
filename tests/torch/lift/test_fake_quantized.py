"""A fake-quantized model keeps its BatchNorms, with the advice to fold its ONNX export."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import bnfold
from tests.torch.fold_support import IMAGE, Net, bn, conv, randomised


def prepared(fused):
    model = randomised(
        nn.Sequential(quantization.QuantStub(), conv(), bn(), nn.ReLU(), conv(), bn())
    ).train()
    model = quantization.fuse_modules_qat(model, [["1", "2", "3"], ["4", "5"]]) if fused else model
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
    model = quantization.prepare_qat(model)
    model(torch.randn(IMAGE))
    return model.apply(quantization.disable_observer).eval()


class Rounding(nn.Module):
    """A quantizer spread over modules. Its step is a power, which must not pass for a root."""

    def __init__(self):
        super().__init__()
        self.to_level = Net(lambda _, x: x.round())
        self.register_buffer("bits", torch.tensor(8.0))

    def forward(self, x):
        step = 8 / 2**self.bits
        return (self.to_level(x / step + 3).clamp(-127, 127) - 3) * step


def written_out():
    def layer():
        return Net(
            lambda m, x: nn.functional.conv2d(m.a(x), m.w(m.c.weight)),
            a=Rounding(),
            w=Rounding(),
            c=conv(1),
        )

    return randomised(nn.Sequential(layer(), bn(), nn.ReLU(), layer(), bn()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda: prepared(False), lambda: prepared(True), written_out])
def test_each_batch_norm_is_kept_as_quantized(make):
    report = bnfold.fold(make(), (torch.randn(IMAGE),), verify=False).report
    assert (report.batch_norms.before, report.batch_norms.after, report.folded) == (2, 2, ())
    assert [(kept.reason, "ONNX" in kept.hint) for kept in report.kept] == [("quantized", True)] * 2


def test_the_float_part_of_a_model_still_folds_and_keeps_its_own_reasons():
    model = randomised(nn.Sequential(Rounding(), conv(), bn(), nn.Tanh(), conv(), bn()))
    model[5].register_forward_hook(lambda *_: None)
    report = bnfold.fold(model, (torch.randn(IMAGE),), verify=False).report
    assert [layer.name for layer in report.folded] == ["2"]
    assert [kept.reason for kept in report.kept] == ["hook"]
