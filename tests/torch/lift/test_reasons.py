"""Reason codes that arise from how Python code is written, each beside the same model without the cause."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch.fold_support import Net, fold, pair, parameter, randomised, reasons


@pytest.mark.parametrize(("looks_at", "expected"), [(0, []), (1, ["size-branch"])])
def test_a_branch_on_the_size_of_the_tensor_before_the_norm(looks_at, expected):
    def body(m, x):
        y = m.c(x)
        if (x, y)[looks_at].shape[-1] > 100:
            y = y.tanh() if looks_at else y
        return m.b(y)

    assert reasons(fold(randomised(pair(body)), others=[(1, 4, 2, 200)])) == expected


@pytest.mark.parametrize(("has_bias", "expected"), [(True, []), (False, ["no-gain"])])
def test_a_functional_layer_in_code_that_cannot_be_rewritten(has_bias, expected):
    def body(m, x):
        return torch.sin(m.b(F.linear(x, m.weight, m.bias if has_bias else None)))

    model = Net(body, weight=parameter(4, 4), bias=parameter(4), b=nn.BatchNorm1d(4))
    assert reasons(fold(randomised(model), (3, 4))) == expected
