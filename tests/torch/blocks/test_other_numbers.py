"""A fold holds for numbers and sizes that the example did not have, with verification off."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    IMAGE,
    Headed,
    Net,
    assert_same,
    bn,
    conv,
    pair,
    parameter,
    randomised,
    reasons,
)


class Taking(Net):
    def forward(self, x, n):
        return self.body(self, x, n)


class Defaulted(Net):
    def forward(self, x, n=0):
        return self.body(self, x, n)


def parts():
    layers = {
        "c": conv(1),
        "d": conv(padding=0),
        "narrow": nn.Conv2d(2, 4, 1),
        "f": nn.Linear(4, 3),
    }
    return {
        **layers,
        "b": bn(),
        "slim": nn.BatchNorm2d(2),
        "square": nn.Linear(4, 4),
        "table": parameter(3, 4),
    }


def normed(m, x):
    return m.b(x.tanh())


def folded(model, *args, **options):
    """Folded with a head after it, since a last layer would take no fold in any case."""
    return bnfold.fold(Headed(model), args, verify=False, **options)


@torch.no_grad()
def assert_holds(model, result, *args):
    torch.testing.assert_close(result.model.inner(*args), model(*args), rtol=1e-4, atol=1e-4)


def between(*parts):
    return torch.cat(parts, 1)


def filler(channels):
    return torch.ones(2, channels, 4, 4)


def by_attribute(m, x, n):
    m.start = n
    return m.narrow(normed(m, x)[:, m.start : m.start + 2])


# name: (forward, the example's number, another)
NUMBERS = {
    "slice": (lambda m, x, n: m.narrow(normed(m, x)[:, n : n + 2]), 0, 2),
    "slice, backward": (lambda m, x, n: m.slim(m.c(x)[:, n : n + 2]), 0, 2),
    "slice by an attribute": (by_attribute, 0, 2),
    "slice that takes all": (lambda m, x, n: m.narrow(normed(m, x)[:, n:][:, :2]), 0, 1),
    "slice up to None": (lambda m, x, n: m.narrow(normed(m, x)[:, :n][:, -2:]), None, 3),
    "slice that takes a whole vector": (
        lambda m, x, n: m.b(m.c(x) * m.d.bias[n:].view(-1, 1, 1)),
        0,
        3,
    ),
    "between two slices": (
        lambda m, x, n: m.c(between(x[:, :n].sin(), m.slim(x[:, 2:]), x[:, n:2].sin())),
        1,
        2,
    ),
    "between two fillers": (
        lambda m, x, n: m.c(between(filler(n), m.slim(x[:, 2:]), filler(2 - n))),
        1,
        2,
    ),
    "after a filler": (lambda m, x, n: m.c(between(filler(n), normed(m, x))[:, :4]), 1, 2),
    "factor of addmm": (
        lambda m, x, n: torch.addmm(m.f.bias, normed(m, x).mean((2, 3)), m.f.weight.T, beta=n),
        1,
        2,
    ),
    "dropout switch": (lambda m, x, n: m.c(F.dropout(normed(m, x), 1.0, n)), False, True),
    "dropout rate": (lambda m, x, n: m.c(F.dropout(normed(m, x), n)), 0.0, 1.0),
    "index of a chunk": (lambda m, x, n: m.narrow(normed(m, x).chunk(2, 1)[n]), 0, 1),
    "module built in forward": (lambda m, x, n: m.c(nn.AvgPool2d(3, 1, n)(normed(m, x))), 0, 1),
    "narrow": (lambda m, x, n: m.narrow(normed(m, x).narrow(1, n, 2)), 0, 1),
    "select": (lambda m, x, n: m.f(normed(m, x).select(1, n)), 0, 1),
    "split": (lambda m, x, n: m.narrow(normed(m, x).split([n, 2, 2 - n], 1)[1]), 1, 2),
    "chunks": (lambda m, x, n: m.c(torch.cat(normed(m, x).chunk(n, 1)[::-1], 1)), 2, 4),
    "pad value": (lambda m, x, n: m.d(F.pad(m.b(m.c(x) + x.tanh()), [1] * 4, value=n)), 0, 3),
    "pad value after ReLU": (
        lambda m, x, n: m.d(F.pad(m.b(m.c(x)).relu(), [1] * 4, value=n)),
        0,
        3,
    ),
    "pad mode": (lambda m, x, n: m.d(F.pad(normed(m, x), [1] * 4, mode=n)), "reflect", "constant"),
    "channel padding": (
        lambda m, x, n: m.c(F.pad(normed(m, x)[None], (0, 0, 0, 0, n, -n), "replicate")[0]),
        0,
        1,
    ),
    "conv padding": (lambda m, x, n: F.conv2d(normed(m, x), m.d.weight, m.d.bias, padding=n), 0, 1),
    "1x1 conv padding": (lambda m, x, n: F.conv2d(normed(m, x), m.c.weight, m.c.bias, 1, n), 0, 1),
    "transposed stride": (
        lambda m, x, n: F.conv_transpose2d(normed(m, x), m.c.weight, m.c.bias, n + 1),
        0,
        1,
    ),
    "pool padding": (lambda m, x, n: m.c(F.avg_pool2d(normed(m, x), 3, 1, n)), 0, 1),
    "pool counts padding": (
        lambda m, x, n: m.c(F.avg_pool2d(normed(m, x), 3, 1, 1, count_include_pad=n)),
        False,
        True,
    ),
    "pool divisor": (
        lambda m, x, n: m.c(F.avg_pool2d(normed(m, x), 2, divisor_override=n)),
        None,
        3,
    ),
    "flip axis": (lambda m, x, n: m.c(normed(m, x).flip(n)), 2, 1),
    "roll axis": (lambda m, x, n: m.c(normed(m, x).roll(1, dims=n)), 2, 1),
    "transpose axis": (lambda m, x, n: m.c(normed(m, x).transpose(n, 3)), 2, 1),
    "mean axis": (
        lambda m, x, n: m.c(normed(m, x).mean(n, keepdim=True).expand(-1, 4, 4, 4)),
        2,
        1,
    ),
    "concat axis": (
        lambda m, x, n: m.c(torch.cat([y := normed(m, x), y], n)[:, -4:, -4:].flip(2)),
        2,
        1,
    ),
    "shuffle groups": (lambda m, x, n: m.c(F.channel_shuffle(normed(m, x), n)), 2, 1),
    "reshape groups": (
        lambda m, x, n: m.c(normed(m, x).view(-1, n, 4 // n, 4, 4).transpose(1, 2).flatten(1, 2)),
        2,
        1,
    ),
    "factor": (lambda m, x, n: m.c(normed(m, x) * (n + 1)), 0, 2),
    "floor": (lambda m, x, n: m.c(m.b(m.d(x) + m.d(x).tanh()).clamp(min=n)), 0, 1),
    "epsilon": (
        lambda m, x, n: F.batch_norm(m.c(x), m.b.running_mean, m.b.running_var, eps=n + 0.1),
        0,
        1,
    ),
    "row of a table": (
        lambda m, x, n: F.batch_norm(m.c(x), m.table[n].detach(), m.b.running_var),
        0,
        1,
    ),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_holds_for_another_argument(name):
    torch.manual_seed(0)
    body, given, other = NUMBERS[name]
    x = torch.randn(2, 4, 4, 4)
    model = randomised(Taking(body, **parts()), negative=False)
    assert_holds(model, folded(model, x, given), x, other)


@pytest.mark.parametrize(
    "name", ["slice", "slice that takes all", "narrow", "select", "conv padding", "pad value"]
)
def test_tensor_in_place_of_a_number(name):
    body, given, other = NUMBERS[name]
    model, x = randomised(Taking(body, **parts()), negative=False), torch.randn(2, 4, 4, 4)
    assert_holds(model, folded(model, x, torch.tensor(given)), x, torch.tensor(other))


WAYS_IN = {
    "list": (lambda m, x, n: m.inner(x, n[0]), lambda n: [n]),
    "dict": (lambda m, x, n: m.inner(x, n=n["at"]), lambda n: {"at": n}),
    "object": (lambda m, x, n: m.inner(x, n.at), lambda n: SimpleNamespace(at=n)),
    "tensor": (lambda m, x, n: m.inner(x, int(n)), torch.tensor),
    "size": (lambda m, x, n: m.inner(x, int(0.5 * len(n))), lambda n: torch.ones(2 * n + 1)),
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_number_that_is_handed_down(name):
    body, wrap = WAYS_IN[name]
    model, x = (
        randomised(Taking(body, inner=Taking(NUMBERS["slice"][0], **parts()))),
        torch.randn(IMAGE),
    )
    assert_holds(model, folded(model, x, wrap(0)), x, wrap(2))


class SetsItsChild(Net):
    def forward(self, x, n):
        self.inner.start = n
        return self.inner(x)


@pytest.mark.parametrize("before", [0, 1])
def test_number_that_is_handed_down_in_an_attribute(before):
    inner = Net(
        lambda m, x: m.narrow(normed(m, x)[:, m.start : m.start + 2]), start=before, **parts()
    )
    model, x = randomised(SetsItsChild(None, inner=inner)), torch.randn(IMAGE)
    assert_holds(model, folded(model, x, 0), x, 2)


def test_number_that_is_handed_down_by_a_method():
    class Inner(Net):
        def choose(self, start):
            self.start = start

    inner = Inner(lambda m, x: m.narrow(normed(m, x)[:, m.start : m.start + 2]), start=0, **parts())
    model = randomised(Taking(lambda m, x, n: m.inner.choose(n) or m.inner(x), inner=inner))
    assert_holds(model, folded(model, torch.randn(IMAGE), 0), torch.randn(IMAGE), 2)


@pytest.mark.parametrize("name", ["slice", "conv padding", "factor"])
def test_default_that_the_example_left_alone(name):
    body, _, other = NUMBERS[name]
    model, x = randomised(Defaulted(body, **parts())), torch.randn(IMAGE)
    assert_holds(model, folded(model, x), x, other)


@pytest.mark.parametrize(
    "name", ["slice", "narrow", "pad value", "conv padding", "pool padding", "row of a table"]
)
def test_number_that_a_child_computed_from_a_size(name):
    measure = Net(lambda _m, x: x.shape[-1] // 100)
    model = randomised(
        Net(lambda m, x: NUMBERS[name][0](m, x, m.measure(x)), measure=measure, **parts())
    )
    assert_holds(model, folded(model, torch.randn(IMAGE)), torch.randn(2, 4, 8, 100))


@pytest.mark.parametrize(
    "count",
    [lambda x: x.size(-1) // 100 + 1, lambda x: int(x.numel() * x.max().sign()) // 3200 + 1],
)
def test_groups_that_follow_the_input(count):
    def body(m, x):
        groups = normed(m, x).view(len(x), count(x), -1, *x.shape[2:])
        return m.c(groups.transpose(1, 2).flatten(1, 2))

    model = randomised(Net(body, **parts()))
    assert_holds(model, folded(model, torch.randn(1, 4, 2, 2)), torch.randn(1, 4, 8, 100))


def test_literals_and_attributes_stay_fixed_beside_sizes_and_arguments():
    def body(m, x, n):
        y = normed(m, x).unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)
        first, second = F.pad(y, [0, 1, 0, 0], mode="replicate").chunk(2, dim=1)
        return m.narrow(torch.cat([second, first], 1)[:, : m.kept]) * n / x.shape[-1]

    model = randomised(Taking(body, kept=2, b=bn(), narrow=nn.Conv2d(2, 4, 1)))
    result = folded(model, torch.randn(IMAGE), 0.5)
    assert reasons(result) == []
    assert_holds(model, result, torch.randn(3, 4, 5, 7), 2.0)


def test_reason_for_a_moving_slice_of_the_channels():
    model = randomised(Taking(NUMBERS["slice"][0], b=bn(), narrow=nn.Conv2d(2, 4, 1)))
    assert reasons(folded(model, torch.randn(IMAGE), 0)) == ["other-path"]


# name: (forward, the example's shape, another)
SIZES = {
    "rows": (lambda m, x: m.f(m.b(x).reshape(-1, 4)), (2, 4, 1, 1), (2, 4, 5, 5)),
    "back from rows": (
        lambda m, x: m.b(m.square(x.reshape(-1, 4)).reshape_as(x)),
        (1, 4, 1, 1),
        (2, 4, 5, 5),
    ),
    "tokens": (lambda m, x: m.f(m.b(x).reshape(len(x), -1, 4)), (1, 4, 1, 1), (2, 4, 5, 5)),
    "counted rows": (
        lambda m, x: m.f(m.b(x).reshape(x.numel() // 4, 4)),
        (2, 4, 1, 1),
        (2, 4, 5, 5),
    ),
    "flattened first": (
        lambda m, x: m.f(m.b(x).flatten(1).view(-1, 4)),
        (2, 4, 1, 1),
        (2, 4, 5, 5),
    ),
    "shrunk by a layer": (
        lambda m, x: m.f(m.b(m.d(x).tanh()).view(-1, 4)),
        (2, 4, 3, 3),
        (2, 4, 5, 5),
    ),
    "squeeze": (lambda m, x: m.f(m.b(x).squeeze()), (2, 4, 1, 1), (2, 4, 4, 4)),
    "squeeze by axis": (lambda m, x: m.f(m.b(x).squeeze(3).squeeze(2)), (2, 4, 1, 1), (2, 4, 4, 4)),
    "broadcast": (
        lambda m, x: m.b(m.c(x) + m.d(F.pad(x, [1] * 4)).mean(3, True)),
        (1, 4, 1, 1),
        (3, 4, 5, 4),
    ),
    "joined and cut": (
        lambda m, x: m.b(torch.cat([m.c(x), x.tanh()], 3)[..., :8]),
        IMAGE,
        (2, 4, 8, 5),
    ),
    "overhanging window": (
        lambda m, x: m.c(F.avg_pool2d(normed(m, x), 2, ceil_mode=True)),
        IMAGE,
        (2, 4, 5, 1),
    ),
    "overhang and padding": (
        lambda m, x: m.b(F.avg_pool2d(m.c(x), 3, 2, 1, True, False)),
        IMAGE,
        (2, 4, 4, 1),
    ),
}


@pytest.mark.parametrize("name", SIZES)
def test_holds_at_another_size(name):
    torch.manual_seed(0)
    body, given, other = SIZES[name]
    model = randomised(Net(body, **parts()))
    assert_holds(model, folded(model, torch.randn(given)), torch.randn(other))


# name: (a step between a Linear and `flatten(0, -2)`, whether the norm after that folds)
BEFORE_ROWS = {
    "index": (lambda m, y: y[:, m.order], False),
    "index_select": (lambda m, y: y.index_select(1, m.order), False),
    "flip": (lambda m, y: y.flip(1), False),
    "flip from the end": (lambda m, y: y.flip(-1), True),
    "nothing": (lambda m, y: y, True),
}


@pytest.mark.parametrize("name", BEFORE_ROWS)
def test_holds_for_another_number_of_axes_that_a_flatten_hides(name):
    step, folds = BEFORE_ROWS[name]
    layers = {"f": nn.Linear(4, 4), "b": nn.BatchNorm1d(4)}
    model = randomised(Net(lambda m, x: m.b(step(m, m.f(x)).flatten(0, -2)), **layers))
    model.register_buffer("order", torch.tensor([3, 1, 0, 2]))
    result = folded(model, torch.randn(3, 4))
    assert reasons(result) == ([] if folds else ["unknown-shape"])
    assert_holds(model, result, torch.randn(3, 4, 4))


def test_a_scalar_index_picks_one_position():
    model = randomised(pair(lambda m, x: m.b(m.c(x).index_select(0, torch.tensor(1)))))
    result = folded(model, torch.randn(IMAGE))
    assert reasons(result) == []
    assert_holds(model, result, torch.randn(3, 4, 5, 5))


STRETCHED = {
    "pool": lambda y, size: F.adaptive_avg_pool2d(y, size),
    "interpolate": lambda y, size: F.interpolate(y, size),
    "expand": lambda y, size: y.expand(-1, -1, *size),
    "repeat": lambda y, size: y.repeat(1, 1, *size),
    "pad": lambda y, size: F.pad(y, (0, size[1] - 1, 0, 0), mode="replicate"),
    "add": lambda y, size: y + torch.ones(size),
}


@pytest.mark.parametrize("name", STRETCHED)
def test_a_pooled_map_that_is_stretched_to_the_inputs_size_grows_again(name):
    def body(m, x):
        return m.f(
            m.b(STRETCHED[name](x.tanh().mean((2, 3), keepdim=True), x.shape[2:])).reshape(-1, 4)
        )

    model = randomised(Net(body, b=bn(), f=nn.Linear(4, 3)))
    assert_holds(model, folded(model, torch.randn(2, 4, 1, 1)), torch.randn(2, 4, 4, 4))


HEADS = {
    "flatten": (lambda y: F.adaptive_avg_pool2d(y, 1).flatten(1), []),
    "squeeze": (lambda y: F.adaptive_avg_pool2d(y, 1).squeeze(-1).squeeze(-1), []),
    "view": (lambda y: F.avg_pool2d(y, 8).view(-1, 4), ["unknown-shape"]),
    "view by batch": (lambda y: F.avg_pool2d(y, 8).view(y.size(0), -1), ["other-path"]),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", HEADS)
def test_only_a_reshape_that_names_its_axes_lets_a_fold_pass(name, batch):
    pooled, expected = HEADS[name]
    model = randomised(Net(lambda m, x: m.f(pooled(normed(m, x))), b=bn(), f=nn.Linear(4, 3)))
    result = folded(model, torch.randn(batch, 4, 8, 8))
    assert reasons(result) == expected
    assert all("exported program" in kept.hint for kept in result.report.kept)
    assert_holds(model, result, torch.randn(3, 4, 8, 8))


ROUNDED = {
    "weight": lambda m, x: m.b(F.conv2d(x, m.c.weight.bfloat16().float(), m.c.bias)),
    "bias": lambda m, x: m.b(F.conv2d(x, m.c.weight, m.c.bias.half().float())),
    "statistics": lambda m, x: F.batch_norm(
        m.c(x), m.b.running_mean.bfloat16().float(), m.b.running_var
    ),
    "factor": lambda m, x: m.b(m.c(x) + m.c.bias.bfloat16().float().view(4, 1, 1)),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_program_keeps_the_rounding_of_a_cast(name):
    torch.manual_seed(0)
    model, x = randomised(pair(ROUNDED[name])), torch.randn(IMAGE)
    result = bnfold.fold(torch.export.export(model, (x,)), verify=False)
    assert reasons(result) == ["dynamic-weights"]
    assert_same(model, result.model.module(), x)


@pytest.mark.parametrize(
    "name", ["slice", "channel padding", "conv padding", "factor", "row of a table"]
)
def test_program_with_a_number_from_a_dynamic_size(name):
    torch.manual_seed(0)
    model = randomised(Net(lambda m, x: NUMBERS[name][0](m, x, x.shape[-1] // 100), **parts()))
    program = torch.export.export(model, (torch.randn(IMAGE),), dynamic_shapes=({3: Dim.AUTO},))
    result = bnfold.fold(program, verify=False)
    # The bare graphs, which run at sizes outside the guards that the exporter added.
    first, second = (each.module(check_guards=False) for each in (program, result.model))
    assert_same(first, second, torch.randn(2, 4, 8, 100))


BLOCKERS = {
    "nonlinear": [
        F.gelu,
        F.hardswish,
        F.relu6,
        lambda y: y.softmax(1),
        lambda y: y * y,
        lambda y: 1 / y,
    ],
    "no-rule": [
        lambda y: torch.fft.fft(y).real,
        lambda y: y * torch.ones(8, 8),
    ],
}


@pytest.mark.parametrize(
    ("reason", "step"), [(reason, step) for reason in BLOCKERS for step in BLOCKERS[reason]]
)
def test_operator_without_a_rule_is_not_called_nonlinear(reason, step):
    model = randomised(pair(lambda m, x: m.b(step(m.c(x)))))
    assert reasons(folded(model, torch.randn(IMAGE))) == [reason]


def test_view_of_the_input_does_not_escape():
    model = randomised(Net(lambda m, x: m.b(x.transpose(2, 3)).tanh(), b=bn()))
    (kept,) = folded(model, torch.randn(IMAGE)).report.kept
    assert kept.reason == "nonlinear"


CASTS = {
    "to": (lambda m, x, n: m.b(m.c(x).to(n).float()), torch.float32, torch.int64),
    "type": (lambda m, x, n: m.b(m.c(x).type(n).float()), torch.float32, torch.int64),
    "type_as": (lambda m, x, n: m.b(m.c(x).type_as(n).float()), torch.ones(1), torch.arange(1)),
}


@pytest.mark.parametrize("name", CASTS)
def test_holds_for_another_type(name):
    body, given, other = CASTS[name]
    model, x = randomised(Taking(body, c=conv(), b=bn())), torch.randn(IMAGE)
    assert_holds(model, folded(model, x, given), x, other)
