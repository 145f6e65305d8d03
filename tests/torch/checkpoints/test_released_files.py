"""What earlier releases stored opens in this one, and gives the outputs that it gave there."""

import copy
import pickle

import pytest
import torch
from torch import nn

import bnfold
from tests.torch.checkpoints import pickled, release_2, version_1
from tests.torch.checkpoints.version_1 import FOLDER, with_numbers
from tests.torch.fold_support import assert_same, count


@pytest.mark.parametrize("name", version_1.CASES)
def test_a_checkpoint_of_the_first_release(name):
    make, shape, _ = version_1.CASES[name]
    model = bnfold.load(FOLDER / f"{name}.safetensors", make())
    assert count("batch_norm", model, torch.randn(shape)) == 0
    assert_same(with_numbers(make()), model, torch.randn(shape))


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
def test_each_class_of_the_first_release(form):
    stored = torch.load(FOLDER / "folded.pt", weights_only=False)
    model = stored["model"]
    if form == "checkpoint":
        model = bnfold.load(FOLDER / "whole.safetensors", pickled.Whole())
    assert count("batch_norm", model, stored["input"]) == 0
    torch.testing.assert_close(copy.deepcopy(model)(x=stored["input"]), stored["output"])
    torch.testing.assert_close(model(stored["input"]), stored["output"])
    assert_same(with_numbers(pickled.Whole()), model, torch.randn(3, 1, 7, 9))


@pytest.fixture
def stored():
    return torch.load(FOLDER / "release_2.pt", weights_only=False)


def opened(stored, name, form):
    if form == "pickle":
        return pickle.loads(pickle.dumps(stored[name]["model"]))
    return bnfold.load(FOLDER / f"release_2.{name}.safetensors", release_2.MODELS[name]())


def zeroed(model):
    for tensor in model.parameters():
        tensor.data.zero_()
    return model


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
@pytest.mark.parametrize("name", release_2.MODELS)
def test_a_model_of_the_second_release_and_its_state_dicts(stored, name, form):
    model = opened(stored, name, form)
    torch.testing.assert_close(model(stored["input"]), stored[name]["output"])
    for state in stored[name]["state"], copy.deepcopy(model.state_dict()):
        zeroed(model).load_state_dict(state)
        torch.testing.assert_close(model(stored["input"]), stored[name]["output"])


@pytest.mark.parametrize("name", ["library", "shared"])
def test_a_state_dict_of_the_second_release_loads_into_a_new_fold(stored, name):
    unfolded = with_numbers(release_2.MODELS[name]())
    model = zeroed(bnfold.fold(unfolded, (stored["input"],), bench=False).model)
    model.load_state_dict(stored[name]["state"])
    torch.testing.assert_close(model(stored["input"]), stored[name]["output"])


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
def test_a_model_of_the_second_release_is_still_guarded(stored, form):
    model = opened(stored, "library", form)
    unfolded = with_numbers(release_2.Library())
    with pytest.raises(bnfold.InputError, match="not folded"):
        model.load_state_dict(unfolded.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="size mismatch"):
        unfolded.load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(bnfold.InputError, match=r"result\.save"):
        model.save_pretrained({})
    assert isinstance(model.pair.fuse().norm, nn.Identity)
    torch.testing.assert_close(model(stored["input"]), stored["library"]["output"])
