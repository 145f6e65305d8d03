"""Fold exported programs, as torch.export gives them and decomposed."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram, export
from torch.nn import functional as F

import bnfold
from bnfold.torch.apply import numbers
from tests.torch.fold_support import (
    Classifier,
    FrozenNorm,
    Net,
    assert_same,
    bn,
    conv,
    data,
    trained,
)

IMAGE = (2, 4, 6, 6)
BATCH = ({0: Dim.AUTO},)
BATCH_AND_SIZE = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["default", "decomposed"])


def exported(model, x, decomposed=False, dynamic=BATCH, **options):
    program = export(model, (x,), dynamic_shapes=dynamic, **options)
    return program.run_decompositions() if decomposed else program


def fold(program, **options):
    return bnfold.fold(program, bench=False, **options)


def count(program, word):
    return sum(
        word in str(node.target) for node in program.graph.nodes if node.op == "call_function"
    )


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return nn.Sequential(first, bn(), nn.Tanh(), second)


def overwritten(m, x):
    y = m.c(x)
    return m.b(y).relu_(), m.d(y)


def residual(m, x):
    y = m.b(m.c(x))
    y += x.tanh()
    y += m.e(m.d(x))
    return y


def matrix():
    return nn.Parameter(torch.ones(4, 4))


FOLDS = {
    "transposed": (
        lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 3, groups=2, bias=False), bn()),
        IMAGE,
    ),
    "linear without bias": (
        lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)),
        (3, 4),
    ),
    "matmul": (lambda: Net(lambda m, x: m.b(x @ m.w), w=matrix(), b=nn.BatchNorm1d(4)), (3, 4)),
    "forward": (
        lambda: nn.Sequential(bn(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)),
        IMAGE,
    ),
    "frozen": (lambda: nn.Sequential(conv(bias=False), FrozenNorm(), nn.ReLU(inplace=True)), IMAGE),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(conv()), bn()),
        IMAGE,
    ),
    "tied weights": (tied, IMAGE),
    "one norm twice": (
        lambda: Net(lambda m, x: (m.b(m.c(x)), m.b(m.d(x))), c=conv(), d=conv(), b=bn()),
        IMAGE,
    ),
    "written in place": (lambda: Net(overwritten, c=conv(), d=conv(1), b=bn()), IMAGE),
    "merge with a rest": (lambda: Net(residual, c=conv(), d=conv(1), b=bn(), e=bn()), IMAGE),
    "merge of linears": (
        lambda: Net(
            lambda m, x: m.b(m.c(x)) + m.d(x),
            c=nn.Linear(4, 4),
            d=nn.Linear(4, 4),
            b=nn.BatchNorm1d(4),
        ),
        (3, 4),
    ),
    "tokens": (
        lambda: Net(lambda m, x: m.b(m.c(x).mT).mT, c=nn.Linear(4, 4), b=nn.BatchNorm1d(4)),
        (2, 5, 4),
    ),
}


@both_forms
@pytest.mark.parametrize("case", FOLDS)
def test_folds_and_keeps_the_dynamic_batch(case, decomposed):
    make, shape = FOLDS[case]
    model = trained(make())
    result = fold(exported(model, data(*shape), decomposed))
    assert isinstance(result.model, ExportedProgram)
    assert (
        result.report.batch_norms.before
        > result.report.batch_norms.after
        == count(result.model, "batch_norm")
        == 0
    )
    assert not any("running" in name or "tracked" in name for name in result.model.state_dict)
    assert bool(result.report.merged) == case.startswith("merge")
    assert_same(model, result.model.module(), data(5, *shape[1:], seed=1))


@both_forms
def test_source_is_unchanged_and_result_survives_saving(decomposed, tmp_path):
    model = trained(Classifier())
    program = exported(model, data(2, 3, 9, 10), decomposed, BATCH_AND_SIZE)
    text, state, generator = str(program), copy.deepcopy(program.state_dict), torch.get_rng_state()
    result = fold(program)
    assert (result.report.batch_norms.before, result.report.batch_norms.after) == (5, 1)
    assert [layer.name for layer in result.report.kept] == ["stuck.1"]
    assert count(result.model, "conv") == 2
    assert any(tensor.fold for tensor in result.report.verification.tensors)
    assert result.model.range_constraints == program.range_constraints
    result.save(tmp_path / "folded.pt2")
    for tensor in result.model.state_dict.values():
        tensor.detach().zero_()
    assert str(program) == text and torch.equal(torch.get_rng_state(), generator)
    assert all(torch.equal(state[name], tensor) for name, tensor in program.state_dict.items())
    loaded = torch.export.load(tmp_path / "folded.pt2")
    assert_same(model, loaded.module(), data(3, 3, 12, 7))
    assert_same(model, loaded.run_decompositions().module(), data(3, 3, 12, 7))


def test_pytorchs_own_warnings_do_not_reach_the_user():
    program = exported(trained(nn.Sequential(conv(), bn())), data(*IMAGE))
    with warnings.catch_warnings(action="error"):
        assert fold(program).report.folded


def test_a_strict_export():
    model = trained(nn.Sequential(conv(), bn()))
    folded = fold(exported(model, data(*IMAGE), strict=True)).model
    assert sorted(folded.state_dict) == ["0.bias", "0.weight"]
    assert_same(model, folded.module(), data(3, 4, 6, 6))


def test_guards_survive_a_round_trip(tmp_path):
    model = trained(Net(lambda m, x: m.b(m.c(x)) if x.shape[0] % 2 == 0 else x, c=conv(), b=bn()))
    torch.export.save(exported(model, data(4, 4, 6, 6)), tmp_path / "even.pt2")
    folded = fold(torch.export.load(tmp_path / "even.pt2")).model.module()
    assert_same(model, folded, data(6, 4, 6, 6))
    with pytest.raises(AssertionError, match="Guard failed"):
        folded(data(5, 4, 6, 6))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.b(m.c(x) + x.shape[0]),
        lambda m, x: m.b(m.c(x) + m.c.bias.view(-1, 1, 1) * x.shape[0]),
        lambda m, x: m.b(F.conv2d(x, m.c.weight * x.shape[0])),
        lambda m, x: m.b(torch.add(m.c(x), m.c.bias.view(-1, 1, 1), alpha=x.shape[0] - 1)),
        lambda m, x: m.b(F.leaky_relu(m.c(x), x.shape[0] - 1)),
        lambda m, x: m.b(m.c(x).roll(x.shape[0], 1)),
        lambda m, x: m.c(F.pad(m.b(x), (x.shape[0] - 2, 0))),
    ],
)
def test_numbers_that_come_from_a_dynamic_size_are_not_taken_for_constants(body):
    model = trained(Net(body, c=conv(1), b=bn()))
    assert_same(
        model, fold(exported(model, data(*IMAGE)), verify=False).model.module(), data(5, 4, 6, 6)
    )


def test_slices_that_coincide_on_the_example_are_not_one_input():
    def body(m, x):
        start, end = x[:2], x[-2:]
        return m.b(m.c(start)) + m.d(end)

    model = trained(Net(body, c=conv(), d=conv(), b=bn()))
    program = exported(model, data(3, 4, 6, 6), dynamic=({0: Dim("batch", min=2)},))
    assert_same(model, fold(program, args=(data(*IMAGE),)).model.module(), data(5, 4, 6, 6))


def test_a_buffer_that_the_program_writes_is_not_folded():
    def body(m, x):
        m.b.running_mean.add_(1)
        return m.b(m.c(x))

    model = trained(Net(body, c=conv(), b=bn()))
    for decomposed in False, True:
        program = exported(model, data(*IMAGE), decomposed)
        before = program.state_dict["b.running_mean"].clone()
        assert [layer.reason for layer in fold(program).report.kept] == ["dynamic-weights"]
        assert torch.equal(program.state_dict["b.running_mean"], before)


def test_norms_in_subgraphs_are_reported():
    def body(m, x):
        with torch.no_grad():
            y = m.b(m.c(x))
        return m.e(m.d(y))

    model = trained(Net(body, c=conv(), d=conv(), b=bn(), e=bn()))
    result = fold(exported(model, data(*IMAGE)))
    assert [(layer.name, layer.reason) for layer in result.report.kept] == [
        ("b", "subgraph-boundary")
    ]
    assert_same(model, result.model.module(), data(3, 4, 6, 6))
    with torch.no_grad():
        assert not fold(exported(model, data(*IMAGE))).report.kept


def test_a_subgraph_that_writes_in_place_gets_a_tensor_of_its_own():
    def body(m, x):
        y = m.c(x)
        z = m.b(y)
        with torch.no_grad():
            peak = z.relu_().amax()
        return peak, m.d(y)

    model = trained(Net(body, c=conv(), d=conv(1), b=bn()))
    result = fold(exported(model, data(*IMAGE)), verify=False)
    assert count(result.model, "set_grad_enabled") == 1 and not result.report.kept
    assert_same(model, result.model.module(), data(3, 4, 6, 6))


@pytest.mark.filterwarnings("ignore:Attempted to insert")
def test_a_preserved_call_signature_is_a_boundary():
    model = trained(
        nn.Sequential(nn.Sequential(conv(), bn()), nn.Sequential(nn.Tanh(), bn()), conv(1))
    )
    result = fold(exported(model, data(*IMAGE), preserve_module_call_signature=("0", "1")))
    assert [layer.name for layer in result.report.kept] == ["1.1"]
    assert_same(model, torch.export.unflatten(result.model), data(*IMAGE))


def test_keywords_nested_results_and_no_stored_example():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(conv(), bn())

        def forward(self, x, *, other, times):
            return {"sum": self.body(x) + other * times, "plain": [other]}

    model, given = trained(Pair()), {"times": 2, "other": data(*IMAGE, seed=1)}
    program = export(model, (data(*IMAGE),), given)
    program.example_inputs = None
    folded = fold(program).model
    assert count(folded, "batch_norm") == 0
    assert_same(lambda x: model(x, **given), lambda x: folded.module()(x, **given), data(*IMAGE))


@both_forms
@pytest.mark.parametrize("form", ["conv", "affine"])
def test_leftover(form, decomposed):
    model = trained(Classifier())
    result = fold(exported(model, data(2, 3, 8, 8), decomposed), leftover=form)
    assert [layer.name for layer in result.report.rewritten] == ["stuck.1"]
    assert (count(result.model, "batch_norm"), count(result.model, "conv")) == (
        0,
        3 if form == "conv" else 2,
    )
    assert_same(model, result.model.module(), data(3, 3, 8, 8))


def test_keep_and_no_merge():
    program = exported(trained(Classifier()), data(2, 3, 8, 8))
    result = fold(program, keep=["stem", "nothing"], merge=False)
    assert ("stem.1", "kept") in [(layer.name, layer.reason) for layer in result.report.kept]
    assert not result.report.merged and count(result.model, "conv") == 3
    assert ["nothing" in warning for warning in result.report.warnings] == [True]


def test_a_norm_that_stays_can_absorb_another():
    model = trained(nn.Sequential(nn.Tanh(), bn(), bn(), nn.Tanh()))
    result = fold(exported(model, data(*IMAGE)))
    assert count(result.model, "batch_norm") == 1
    assert_same(model, result.model.module(), data(3, 4, 6, 6))


def test_a_respelled_norm_whose_result_a_fold_changed_is_not_compared():
    def body(m, x):
        y = m.a(x.tanh())
        return m.b(y).sin(), m.c(y).sin()

    result = fold(
        exported(trained(Net(body, a=bn(), b=bn(), c=bn())), data(*IMAGE)),
        leftover="affine",
    )
    assert result.report.verification and result.report.folded and result.report.rewritten


def test_norm_affine():
    model = trained(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)))
    result = fold(exported(model, data(3, 4)), norm_affine=True)
    assert [(layer.name, layer.kind) for layer in result.report.folded] == [("1", "LayerNorm")]
    assert (result.model.state_dict["1.weight"] == 1).all()
    assert_same(model, result.model.module(), data(5, 4))
    with pytest.raises(bnfold.InputError, match="run_decompositions"):
        fold(exported(model, data(3, 4), decomposed=True), norm_affine=True)


def test_norm_affine_drops_a_cancelled_bias():
    model = trained(nn.Sequential(conv(), nn.InstanceNorm2d(4, affine=True), conv(1)))
    result = fold(exported(model, data(*IMAGE)), norm_affine=True)
    assert "0.bias" not in result.model.state_dict
    assert_same(model, result.model.module(), data(3, 4, 6, 6))


@both_forms
def test_training_mode_is_refused_or_converted(decomposed):
    model = trained(
        Net(lambda m, x: m.p(m.b(m.c(m.b(m.c(x)).tanh()))), c=conv(), b=bn(), p=nn.Dropout())
    ).train()
    program = exported(model, data(*IMAGE), decomposed)
    with pytest.raises(bnfold.TrainingModeError, match="export again") as caught:
        fold(program)
    assert [finding.layer for finding in caught.value.findings] == ["b", "p"]
    with pytest.raises(bnfold.TrainingModeError):
        bnfold.verify(program, program)
    result = fold(program, force_eval=True)
    assert sorted(result.model.state_dict) == ["c.bias", "c.weight"]
    assert_same(model.eval(), result.model.module(), data(3, 4, 6, 6))


def test_force_eval_needs_measured_statistics():
    with pytest.raises(bnfold.InputError, match="no running statistics"):
        fold(exported(nn.Sequential(conv(), bn()), data(*IMAGE)), force_eval=True)


def test_dropout_named_in_keep_stays_on():
    model = trained(nn.Sequential(conv(), bn(), nn.Dropout()))
    model[2].train()
    folded = fold(exported(model, data(*IMAGE)), keep="2").model
    assert count(folded, "batch_norm") == 0 and (folded.module()(data(*IMAGE)) == 0).any()


def test_verification_names_a_faulty_fold(monkeypatch):
    right = numbers.layer_bias
    monkeypatch.setattr(numbers, "layer_bias", lambda *args: right(*args) * 1.001)
    blind = trained(Net(lambda m, x: m.b(m.c(x)).tanh() * 0, c=conv(), b=bn()))
    with pytest.raises(bnfold.VerificationError, match="the change at 'b' is at fault"):
        fold(exported(blind, data(*IMAGE)))


def test_dtype_and_memory_format_are_kept():
    model = trained(nn.Sequential(conv(), bn())).to(
        torch.bfloat16, memory_format=torch.channels_last
    )
    weight = fold(exported(model, data(*IMAGE).bfloat16())).model.state_dict["0.weight"]
    assert weight.dtype is torch.bfloat16 and weight.stride() == model[0].weight.stride()


def test_bad_requests(tmp_path):
    program = exported(trained(nn.Sequential(conv(), bn())), data(*IMAGE))
    with pytest.raises(bnfold.InputError, match="fails on the example"):
        bnfold.fold(program, (data(2, 4, 7, 7),))
    with pytest.raises(bnfold.InputError, match="no other method"):
        fold(program, calls=["features"])
    with pytest.raises(bnfold.InputError, match=r"\.pt2 or \.onnx"):
        fold(program).save(tmp_path / "folded.safetensors")
