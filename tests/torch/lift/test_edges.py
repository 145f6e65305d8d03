"""Sums over a graph's edges. A scale passes back through them, and a shift needs a later bias."""

import pytest
import torch
from torch import nn

import bnfold
from tests.torch.fold_support import assert_same, parameter, randomised, reasons


def scattered(messages, edges, start):
    return start.scatter_add_(0, edges[1].view(-1, 1).expand_as(messages), messages)


def convolution(m, x, edges):
    messages = x[edges[0]].sum(1, keepdim=True).sigmoid() * m.lin(x).index_select(0, edges[0])
    return scattered(messages, edges, messages.new_zeros(len(x), 4))


def mean(m, x, edges):
    total = torch.zeros_like(x).index_add(0, edges[1], m.lin(x)[edges[0]])
    return total / x.new_ones(len(x)).index_add(0, edges[1], x.new_ones(edges.shape[1])).view(-1, 1)


def weights_from_the_messages(m, x, edges):
    messages = m.lin(x).index_select(0, edges[0])
    return scattered(messages[:, :1] * messages, edges, torch.zeros_like(x))


def onto_the_input(m, x, edges):
    return scattered(m.lin(x).index_select(0, edges[0]), edges, x.clone())


def onto_changed_zeros(m, x, edges):
    start = torch.zeros_like(x)
    start[0] += 1
    return scattered(m.lin(x).index_select(0, edges[0]), edges, start)


def across_channels(m, x, edges):
    return torch.zeros_like(x).scatter_add(1, x.argsort(1), m.lin(x))


class Graph(nn.Module):
    def __init__(self, body, has_bias=True):
        super().__init__()
        self.body = body
        self.lin = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.bias = parameter(4) if has_bias else None

    def forward(self, x, edges):
        total = self.body(self, x, edges)
        return self.norm(total if self.bias is None else total + self.bias).tanh()


def graph(nodes):
    return torch.randn(nodes, 4), torch.randint(nodes, (2, 3 * nodes))


def folded(model):
    result = bnfold.fold(randomised(model), graph(6), bench=False)
    assert_same(model, result.model, *graph(11))
    return result


@pytest.mark.parametrize("body", [convolution, mean])
def test_the_norm_goes(body):
    assert not folded(Graph(body)).report.kept
    assert reasons(folded(Graph(body, has_bias=False))) == ["no-rule"]


@pytest.mark.parametrize(
    "body", [weights_from_the_messages, onto_the_input, onto_changed_zeros, across_channels]
)
def test_the_norm_stays(body):
    assert folded(Graph(body)).report.kept


def test_an_axis_that_the_caller_gives_may_change():
    class Chosen(Graph):
        def forward(self, x, order, axis):
            return self.norm(self.lin(x).index_select(axis, order)).tanh()

    model = randomised(Chosen(None))
    x = torch.randn(4, 4)
    order = torch.tensor([2, 0, 3, 1])
    result = bnfold.fold(model, (x, order, 0), bench=False)
    assert_same(lambda x: model(x, order, 1), lambda x: result.model(x, order, 1), x)
