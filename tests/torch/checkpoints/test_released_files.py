"""What release c8871d0 stored opens in this one, and gives the outputs that it gave there."""

import copy

import pytest
import torch

import bnfold
from bnfold.torch import modules
from tests.torch.checkpoints import pickled
from tests.torch.checkpoints.version_1 import FOLDER, with_numbers
from tests.torch.fold_support import assert_same


@pytest.mark.parametrize("form", ["pickle", "checkpoint"])
def test_a_released_fold_keeps_its_outputs(form):
    stored = torch.load(FOLDER / "folded.pt", weights_only=False)
    model = (
        stored["model"]
        if form == "pickle"
        else bnfold.load(FOLDER / "whole.safetensors", pickled.Whole())
    )
    classes = {kind for part in (*model.modules(), model.forward) for kind in type(part).__mro__}
    assert classes >= {modules.Folded, modules.Rewritten, modules.ScaleShift}
    assert form != "pickle" or classes >= {modules.Forwarding, modules.RootForward}
    assert not any("running" in name for name, _ in model.named_buffers())
    torch.testing.assert_close(copy.deepcopy(model)(x=stored["input"]), stored["output"])
    torch.testing.assert_close(model(stored["input"]), stored["output"])
    assert_same(with_numbers(pickled.Whole()), model, torch.randn(3, 1, 7, 9))
