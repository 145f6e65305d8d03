"""What a caller may rely on: the source, the result and the arguments."""

import copy
import dataclasses
import pickle
import random
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import Sequential

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Net,
    NormAct,
    RepBlock,
    assert_same,
    bn,
    conv,
    count,
    fold,
    randomised,
)


class Residual(Sequential):
    def forward(self, x):
        return x + super().forward(x)


def nested():
    merged_whole = Residual(conv(), bn())
    return randomised(
        Sequential(conv(bias=False), bn(), conv(), NormAct(), RepBlock(), merged_whole)
    )


def merged_root():
    return randomised(RepBlock())


@pytest.fixture(scope="module", params=[nested, merged_root])
def models(request):
    model = request.param()
    return model, fold(model).model


def test_pickle_and_deepcopy(models):
    model, folded = models
    for twin in pickle.loads(pickle.dumps(folded)), copy.deepcopy(folded):
        assert_same(model, twin, torch.randn(IMAGE))
        for parameter in twin.parameters():
            parameter.data.zero_()
        assert not twin(torch.randn(IMAGE)).any()
        assert_same(model, folded, torch.randn(IMAGE))


def test_compile(models):
    model, folded = models
    assert_same(model, torch.compile(folded, backend="eager", fullgraph=True), torch.randn(IMAGE))


@pytest.mark.parametrize("strict", [False, True])
def test_export(models, strict):
    model, folded = models
    sizes = {"image" if isinstance(model, RepBlock) else "input": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(
        folded, (torch.randn(IMAGE),), dynamic_shapes=sizes, strict=strict
    )
    assert "batch_norm" not in str(program.graph)
    assert_same(model, program.module(), torch.randn(5, 4, 8, 8))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(models, dynamo, tmp_path):
    x, path = torch.randn(IMAGE), str(tmp_path / "model.onnx")
    torch.onnx.export(models[1], (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_same(models[0], lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript(models):
    x = torch.randn(IMAGE)
    assert_same(models[0], torch.jit.trace(models[1], x), x)
    assert_same(models[0], torch.jit.script(pickle.loads(pickle.dumps(models[1]))), x)


def test_fx(models):
    assert_same(models[0], torch.fx.symbolic_trace(models[1]), torch.randn(IMAGE))


def test_train_warns(models):
    with pytest.warns(UserWarning, match="for inference"):
        copy.deepcopy(models[1]).train()


def test_folding_again_changes_nothing(models):
    report = fold(models[1]).report
    assert (report.folded, report.merged, report.verification) == ((), (), None)


def test_no_memory_is_shared_with_the_source(models):
    first, second = ({x.data_ptr() for x in model.state_dict().values()} for model in models)
    assert first.isdisjoint(second)


def test_source_example_and_generators_are_untouched():
    def body(m, x):
        m.calls += 1
        return m.b(m.c(x.relu_())).tanh() + torch.rand(()) + random.random() + np.random.rand()

    model, x = randomised(Net(body, c=conv(), b=bn(), calls=0)), torch.randn(IMAGE)
    given = x.clone()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    before = states()
    result = bnfold.fold(model, (given,), bench=False)
    assert result.report.batch_norms.after == 0
    assert states() == before
    assert model.calls == result.model.calls == 0
    assert torch.equal(given, x)


def test_parametrized_source_still_works():
    model = randomised(Sequential(nn.utils.parametrizations.weight_norm(conv()), bn()))
    assert type(fold(model).model[0]) is nn.Conv2d
    assert nn.utils.parametrize.is_parametrized(model[0]) and model[0].weight.shape == (4, 4, 3, 3)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 1e-2), (torch.bfloat16, 1e-1)]
)
def test_dtype_is_kept(dtype, tolerance):
    torch.manual_seed(0)
    model, x = nested().to(dtype), torch.randn(IMAGE, dtype=dtype)
    result = bnfold.fold(model, (x,), bench=False)
    assert result.report.batch_norms.after == 0
    assert {tensor.dtype for tensor in result.model.state_dict().values()} == {dtype}
    assert_same(model, result.model, x, tolerance=tolerance)


def test_float32_norm_in_a_float16_model():
    model, x = randomised(Sequential(conv(bias=False).half(), bn())), torch.randn(IMAGE).half()
    assert_same(model, bnfold.fold(model, (x,), bench=False).model, x, tolerance=1e-2)


def test_overflow_is_refused():
    model = randomised(Sequential(conv().half(), bn(eps=1e-12)))
    model[1].running_var.fill_(1e-13)
    result = bnfold.fold(model, (torch.randn(IMAGE).half(),), bench=False)
    assert [kept.reason for kept in result.report.kept] == ["out-of-range"]


def test_memory_format_and_requires_grad_are_kept():
    model = nested().to(memory_format=torch.channels_last).requires_grad_(False)
    folded = fold(model).model
    weights = [tensor for tensor in folded.parameters() if tensor.dim() == 4]
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)
    assert weights and not any(weight.is_contiguous() for weight in weights)
    assert not any(tensor.requires_grad for tensor in folded.parameters())


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_works_in_any_context(context):
    with context():
        model = nested()
        result = bnfold.fold(model, (torch.randn(IMAGE),), bench=False)
    assert result.report.batch_norms.after == 0
    assert_same(model, result.model, torch.randn(IMAGE))
    result.model(torch.randn(IMAGE, requires_grad=True)).sum().backward()


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.b, self.d, self.e = conv(), bn(), conv(), bn()

    def forward(self, batch, *, gain):
        raw = self.d(batch["views"][1])
        return Output(
            self.b(self.c(batch["views"][0])).tanh() * gain, {"raw": [raw], "normed": self.e(raw)}
        )


def test_nested_arguments_and_outputs():
    batch = {"views": [torch.randn(IMAGE), torch.randn(IMAGE)], "name": "text"}
    report = bnfold.fold(randomised(Structured()), (batch,), {"gain": 2.0}, bench=False).report
    assert [layer.name for layer in report.folded] == ["b"]
    assert "output.extras['raw'][0]" in {tensor.name for tensor in report.verification.tensors}


def test_report_counts_and_timing():
    model, x = nested(), torch.randn(IMAGE)
    result = bnfold.fold(model, x)
    report = result.report
    assert (report.batch_norms.before, report.layers.before, report.layers.after) == (6, 5, 4)
    assert report.operators.before == count("", model, x)
    assert report.operators.after == count("", result.model, x)
    assert "eager PyTorch" in report.timings[0].setting


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: bnfold.fold(model), "needs an example input"),
        (lambda model, x: bnfold.fold(model, [x]), "Give a tuple"),
        (lambda model, x: bnfold.fold(model, (x[:, :3],)), "fails on the example"),
        (
            lambda model, x: bnfold.fold(Net(lambda m, x: x.targets if m.training else x), (x,)),
            "call model.eval",
        ),
        (lambda model, x: bnfold.fold(model, (x,), calls=["nothing"]), "has no method 'nothing'"),
        (lambda model, x: bnfold.fold(model, (x,), simplify=True), "does not apply"),
        (lambda model, x: bnfold.fold(model, (x,), opset=14), "does not apply"),
        (lambda model, x: bnfold.fold(model.to("meta"), (x,)), "meta device"),
        (lambda model, x: bnfold.fold(Sequential(nn.LazyConv2d(4, 1)).eval(), (x,)), "lazy module"),
        (lambda model, x: bnfold.fold(torch.jit.trace(model, x), (x,)), "TorchScript"),
    ],
)
def test_bad_input_names_the_fix(call, message):
    with pytest.raises(bnfold.InputError, match=message):
        call(nested(), torch.randn(IMAGE))
