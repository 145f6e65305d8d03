import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import Classifier, Net, bn, conv, data, trained

X = data(3, 4, 6, 6)


def findings(model, x=X):
    return [(finding.code, finding.layer) for finding in bnfold.check_mode(model, (x,))]


def test_a_model_in_eval_mode_has_no_findings():
    assert (
        findings(trained(Classifier()), data(3, 3, 8, 8))
        == findings(trained(Classifier()), data(1, 3, 8, 8))
        == []
    )


def test_training_batch_norm():
    found = bnfold.check_mode(trained(nn.Sequential(conv(), bn())).train(), (X,))
    assert [(f.code, f.layer) for f in found] == [
        ("training-mode", "1"),
        ("statistics-move", "1"),
        ("batch-dependence", "1"),
        ("differs-from-eval", "Sequential"),
    ]
    assert "'1.running_mean'" in found[1].message and "moved by up to" in found[1].message
    assert "times its largest value" in found[2].message


def test_training_dropout_is_no_batch_dependence():
    assert findings(nn.Sequential(conv(), nn.Dropout())) == [
        ("training-mode", "1"),
        ("calls-differ", "1"),
        ("differs-from-eval", "Sequential"),
    ]


def test_the_harm_is_measured_against_eval_mode():
    model = nn.BatchNorm1d(2, eps=1e-12)
    x = torch.tensor([[4.0, 1.0], [2.0, 0.0]])  # eval mode keeps it; train mode gives 1 and -1
    model.bias.data[1] = 0.5
    assert bnfold.check_mode(model, (x,))[-1].message == (
        "the result is not that of eval mode: 'output' moves by 0.75 times its largest value, "
        "and the top score changes place in 2 of 2 rows"
    )


def test_functional_dropout_that_ignores_the_mode():
    model = nn.Sequential(conv(), Net(lambda m, x: F.dropout(x, 0.5))).eval()
    assert findings(model) == [("ignores-mode", "1"), ("calls-differ", "1")]
    assert findings(Net(lambda m, x: F.dropout(x, 0.5, m.training)).eval()) == []


def test_stochastic_depth_is_found_by_what_it_runs():
    model = Net(lambda m, x: x * x.new_empty(x.shape).bernoulli_(0.5) if m.training else x)
    assert findings(model)[:2] == [("training-mode", "Net"), ("calls-differ", "Net")]


def test_a_tensor_of_probabilities_is_seen_to_draw():
    model = Net(lambda m, x: x * torch.empty_like(x).bernoulli_(x.sigmoid())).eval()
    assert "calls-differ" in {finding.code for finding in bnfold.check_mode(model, (X,))}


def test_batch_statistics_in_eval_mode():
    assert findings(nn.Sequential(conv(), bn(track_running_stats=False)).eval()) == [
        ("batch-dependence", "1")
    ]
    assert findings(Net(lambda m, x: x - x.mean(0)).eval()) == [("batch-dependence", "Net")]
    assert findings(nn.Sequential(nn.InstanceNorm2d(4), nn.GroupNorm(2, 4))) == []


def test_batch_dependence_with_constant_or_integer_examples():
    assert ("batch-dependence", "Net") in findings(
        Net(lambda m, x: x.softmax(0)), torch.zeros(2, 3)
    )
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(3, track_running_stats=False))
    assert findings(trained(model), torch.tensor([[1, 2, 3], [4, 5, 6]])) == [
        ("batch-dependence", "1")
    ]


def test_time_on_the_first_axis_is_only_a_note():
    class Reversed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 4, bidirectional=True)

        def forward(self, x):
            return self.rnn(x)[0]

    assert [f.severity for f in bnfold.check_mode(trained(Reversed()), (data(5, 2, 4),))] == [
        "note"
    ]


def test_batch_of_one():
    pooled = trained(nn.Sequential(conv(), bn(), nn.AdaptiveAvgPool2d(1))).train()
    assert torch.allclose(copy.deepcopy(pooled)(X[:1]).flatten(), pooled[1].bias, atol=1e-5)
    (finding,) = (f for f in bnfold.check_mode(pooled, (X[:1],)) if f.code == "batch-of-one")
    assert finding.layer == "1" and "β" in finding.message
    assert "batch-of-one" not in dict(findings(pooled))


def test_batch_of_one_that_pytorch_refuses():
    found = findings(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), data(1, 4))
    assert found == [("training-mode", "1"), ("batch-dependence", "1"), ("batch-of-one", "1")]


def test_a_standardised_weight_is_no_batch_of_one():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            weight = F.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True)
            return F.conv2d(x, weight.reshape_as(self.weight))

    assert findings(Standardised(4, 4, 3).eval()) == []
    assert findings(Standardised(4, 4, 3).eval().to(memory_format=torch.channels_last)) == []


def test_nothing_changes():
    def body(m, x):
        return m.b(F.dropout(x.add_(random.random() + np.random.rand())))

    model, x = trained(Net(body, b=bn())).train(), X.clone()
    state, generators = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    expected = copy.deepcopy(np.random.get_state())
    assert len(findings(model, x)) >= 4
    assert model.training and model.b.training and not model.b._forward_hooks and torch.equal(x, X)
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert (
        np.array_equal(np.random.get_state()[1], expected[1])
        and np.random.get_state()[2] == expected[2]
    )


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
def test_torchscript_and_exported_programs():
    model = trained(nn.Sequential(conv(), bn())).train()
    traced = torch.jit.trace(copy.deepcopy(model), X, check_trace=False).eval()
    for frozen in torch.jit.script(model), traced, torch.export.export(model, (X,)):
        assert list(dict(findings(frozen)))[:3] == [
            "training-mode",
            "statistics-move",
            "batch-dependence",
        ]
    assert bnfold.check_mode(torch.export.export(model.eval(), (X,))) == ()


def test_check_mode_errors():
    with pytest.raises(bnfold.InputError, match="example"):
        bnfold.check_mode(Classifier())
    with pytest.raises(bnfold.InputError, match="fails on the example"):
        bnfold.check_mode(Classifier(), (X,))
    with pytest.raises(bnfold.InputError, match="Module"):
        bnfold.check_mode("model.onnx")


def attention(m, x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * m.training)


def packed(m, x):
    return m.rnn(nn.utils.rnn.pack_sequence(list(x[0])))


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw() if self.training else x


LAYERS = {
    "batch norm": bn,
    "sync": lambda: nn.SyncBatchNorm(4),
    "instance norm": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "dropout": nn.Dropout,
    "channel dropout": lambda: nn.Dropout2d(inplace=True),
    "alpha dropout": nn.AlphaDropout,
    "rrelu": nn.RReLU,
    "functional": lambda: Net(lambda m, x: F.dropout(x, 0.2, m.training)),
    "builtin": lambda: Net(lambda m, x: torch.dropout(x, 0.2, m.training)),
    "attention": lambda: Net(attention),
    "stochastic depth": lambda: Net(
        lambda m, x: x * torch.empty(1).bernoulli_(0.9) if m.training else x
    ),
    "depth by rand": lambda: Noisy(lambda: torch.rand(1)),
    "depth by Python's random": lambda: Noisy(random.random),
    "transformer": lambda: Net(
        lambda m, x: m.inner(x[0]), inner=nn.TransformerEncoderLayer(6, 2, 8)
    ),
    "lstm": lambda: Net(lambda m, x: m.rnn(x[0]), rnn=nn.LSTM(6, 2, 2, dropout=0.1)),
    "packed gru": lambda: Net(packed, rnn=nn.GRU(6, 2, 2, dropout=0.1)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_require_eval_raises_before_anything_moves(layer):
    model = nn.Sequential(conv(), LAYERS[layer]())
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(bnfold.TrainingModeError, match=r"'1(\.[\w.]+)?'"), bnfold.require_eval():
        model(X)
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    with bnfold.require_eval():
        model.eval()(X)
    model.train()(X)


def test_require_eval_allows_what_the_mode_does_not_change():
    model = nn.Sequential(
        conv(), nn.Dropout(0), nn.InstanceNorm2d(4), bn(track_running_stats=False)
    )
    with bnfold.require_eval():
        assert model(X).shape == X.shape
        assert nn.LSTM(6, 2)(X[0])[0].shape == (4, 6, 2) and nn.GRUCell(6, 2)(X[0, 0]).shape == (
            6,
            2,
        )
        assert torch.bernoulli(torch.ones(1)).long().add_(1) == 2


def test_require_eval_and_functional_dropout():
    with bnfold.require_eval():
        with pytest.raises(bnfold.TrainingModeError, match=r"training=self\.training") as caught:
            Net(lambda m, x: F.dropout(x)).eval()(X)
        with pytest.raises(bnfold.TrainingModeError, match="training=False"):
            F.dropout(X)
    assert caught.value.findings[0].code == "ignores-mode"


def test_require_eval_nests_and_decorates():
    @bnfold.require_eval()
    def serve(model):
        return model(X)

    with bnfold.require_eval():
        serve(bn().eval())
        with pytest.raises(bnfold.TrainingModeError):
            bn()(X)
    with pytest.raises(bnfold.TrainingModeError):
        serve(bn())
    assert bn()(X).shape == X.shape


def test_require_eval_leaves_other_threads_alone():
    results = []
    with bnfold.require_eval():
        thread = threading.Thread(target=lambda: results.append(bn()(X)))
        thread.start()
        thread.join()
    assert len(results) == 1


def test_require_eval_sees_exported_and_compiled_models():
    model = nn.Sequential(conv(), bn())
    for wrapped in torch.export.export(model, (X,)).module(), torch.compile(model, backend="eager"):
        wrapped(X)
        with pytest.raises(bnfold.TrainingModeError), bnfold.require_eval():
            wrapped(X)
    with bnfold.require_eval():
        assert torch.compile(model.eval(), backend="eager")(X).shape == X.shape


def test_folding_works_inside_require_eval():
    with bnfold.require_eval():
        result = bnfold.fold(trained(nn.Sequential(conv(), bn())), (X,), bench=False)
    assert result.report.batch_norms.after == 0
