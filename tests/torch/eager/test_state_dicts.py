"""Weights never cross silently between a folded and an unfolded model."""

import copy
import pickle
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    FrozenNorm,
    NormAct,
    RepBlock,
    assert_same,
    bn,
    conv,
    fold,
    randomised,
    reasons,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
X = torch.randn(IMAGE)


def plain():
    return conv(bias=False)


def tied():
    model = Sequential(conv(), bn(), nn.Tanh(), conv())
    model[3].weight = model[0].weight
    return model


def held_twice():
    shared = plain()
    return Sequential(*(Sequential(shared, bn(), nn.Tanh()) for _ in range(2)))


MODELS = {
    "new bias": lambda: Sequential(plain(), bn(eps=0.1)),
    "own bias": lambda: Sequential(conv(), bn()),
    "no γ": lambda: Sequential(plain(), bn(affine=False)),
    "forward": lambda: Sequential(nn.Tanh(), bn(), conv(1), nn.Tanh(), conv()),
    "two in a row": lambda: Sequential(plain(), bn(), bn()),
    "frozen": lambda: Sequential(conv(), FrozenNorm()),
    "with activation": lambda: Sequential(plain(), NormAct()),
    "called twice": lambda: Sequential(*[Sequential(plain(), bn(), nn.Tanh())] * 2),
    "merged": lambda: Sequential(RepBlock()),
    "merged root": RepBlock,
    "tied": tied,
    "held twice": held_twice,
    "weight norm": lambda: Sequential(nn.utils.parametrizations.weight_norm(conv()), bn()),
    "leftover": lambda: Sequential(nn.Tanh(), bn(), nn.Tanh()),
}


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    make = MODELS[request.param]
    model = randomised(make())
    return make, model, fold(model, leftover="affine", verify=False)


def emptied(model):
    twin = copy.deepcopy(model)
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.data.zero_()
    return twin


def test_the_unfolded_class_refuses_folded_weights(case, tmp_path):
    make, _, result = case
    result.save(tmp_path / "m.safetensors")
    states = [
        result.model.state_dict(),
        pickle.loads(pickle.dumps(result.model)).state_dict(),
        bnfold.load(tmp_path / "m.safetensors", make()).state_dict(),
        safetensors.torch.load_file(tmp_path / "m.safetensors"),
    ]
    for state in states:
        with pytest.raises(RuntimeError, match="size mismatch"):
            make().load_state_dict(state, strict=False)


def test_a_folded_model_takes_folded_weights(case):
    _, model, result = case
    twin = emptied(result.model)
    twin.load_state_dict(result.model.state_dict())
    assert_same(model, twin, X)


def test_no_part_of_the_unfolded_weights_spoils_a_folded_model(case):
    _, model, result = case
    state = model.state_dict()
    parts = [state, dict(model.named_parameters()), *({key: state[key]} for key in state)]
    refusals = 0
    for part in parts:
        twin = copy.deepcopy(result.model)
        try:
            twin.load_state_dict(part, strict=False)
        except bnfold.InputError as error:
            assert "not folded" in str(error)
            refusals += 1
        assert_same(model, twin, X)  # a refused load has changed nothing
    assert refusals >= 3


def test_unfolded_weights_do_not_get_in_beside_the_models_own(case):
    _, model, result = case
    twin = copy.deepcopy(result.model)
    state = twin.state_dict()
    fitting = {key: item for key, item in model.state_dict().items() if key in state}
    state.update({key: item for key, item in fitting.items() if item.shape == state[key].shape})
    with suppress(bnfold.InputError):
        twin.load_state_dict(state)
    assert_same(model, twin, X)


def test_the_state_dict_names_the_models_own_tensors(case):
    _, model, result = case
    folded = result.model
    state = folded.state_dict()
    own = dict(folded.named_parameters(remove_duplicate=False))
    own |= dict(folded.named_buffers(remove_duplicate=False))
    assert state.keys() == own.keys()
    unique = dict(folded.named_parameters()) | dict(folded.named_buffers())
    assert_same(model, lambda x: torch.func.functional_call(folded, unique, (x,)), X)


@pytest.mark.parametrize("name", ["new bias", "own bias", "merged", "merged root"])
@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda model: torch.jit.trace(model, X)]
)
def test_a_traced_copy_takes_the_state_dict(name, trace):
    model = randomised(MODELS[name]())
    folded = fold(model, verify=False).model
    traced = trace(emptied(folded))
    traced.load_state_dict(folded.state_dict())
    assert_same(model, traced, X)


def test_a_single_layer_refuses_its_unfolded_weights():
    model = randomised(MODELS["own bias"]())
    with pytest.raises(bnfold.InputError, match="not folded"):
        fold(model).model[0].load_state_dict(model[0].state_dict())


def test_a_class_whose_loader_skips_wrong_shapes_gives_no_numbers():
    class Lenient(Sequential):
        def load_state_dict(self, state):
            own = self.state_dict()
            fitting = {key: state[key] for key in own.keys() & state if own[key].dim() < 2}
            fitting = {key: item for key, item in fitting.items() if item.shape == own[key].shape}
            return super().load_state_dict(fitting, strict=False)

    blank = Lenient(plain(), bn()).eval()
    blank.load_state_dict(fold(randomised(Lenient(plain(), bn()))).model.state_dict())
    assert blank(X).isnan().all()


def test_a_model_takes_its_own_weights_after_two_folds():
    model = randomised(Sequential(conv(), bn(), nn.Tanh(), plain(), bn(), bn()))
    once = fold(model, keep=["1", "5"]).model
    twice = fold(once).model
    twin = emptied(twice)
    twin.load_state_dict(twice.state_dict())
    assert_same(model, twin, X)
    with pytest.raises(bnfold.InputError, match="not folded"):
        twin.load_state_dict(once.state_dict(), strict=False)


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_fold_of_a_layer_norm_fits_the_unfolded_class_or_is_not_made(has_bias):
    def make():
        return Sequential(nn.GroupNorm(2, 4), conv(1, bias=has_bias), nn.Tanh(), conv())

    model = randomised(make())
    result = fold(model, norm_affine=True)
    assert reasons(result) == ([] if has_bias else ["no-gain"])
    blank = make()
    blank.load_state_dict(result.model.state_dict(), strict=False)
    assert_same(model, blank, X)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.arange(16.0).view(4, 4, 1, 1).sin(), persistent=False)

    def forward(self, x):
        return F.conv2d(x, self.taps)


def unsaved_norm():
    norm = FrozenNorm()
    for name, buffer in list(norm.named_buffers()):
        norm.register_buffer(name, buffer, persistent=False)
    return Sequential(conv(), norm)


@pytest.mark.parametrize("make", [unsaved_norm, lambda: Sequential(Filter(), bn())])
def test_a_fold_that_no_state_dict_would_show_is_not_made(make):
    assert reasons(fold(randomised(make()))) == ["other-path"]
