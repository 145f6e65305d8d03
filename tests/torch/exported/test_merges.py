"""Linear operators of an exported program become fewer layers, or a note says why not."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import Sequential
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import Net, parameter, randomised

EXAMPLE = (2, 16, 12, 12)


def conv(size=1, takes=16, gives=16, **options):
    return nn.Conv2d(takes, gives, size, **options)


def diverse_branches(m, x):
    padded = F.pad(x, [1] * 4)
    return m.wide(x) + m.deep(padded) + m.pooled(padded)


def focus(m, x):
    corners = [x[..., top::2, left::2] for left in (0, 1) for top in (0, 1)]
    return m.c(torch.cat(corners, 1))


def projections(m, x):
    """SegFormer's head. The view at the end needs the memory format that the Conv gave."""
    maps = []
    for linear, small in (m.first, x), (m.second, F.max_pool2d(x, 2)):
        tokens = linear(small.flatten(2).transpose(1, 2))
        image = tokens.permute(0, 2, 1).reshape(x.shape[0], -1, *small.shape[2:])
        maps.append(F.interpolate(image, size=x.shape[2:], mode="bilinear"))
    return m.mix(torch.cat([*maps, x], 1)).view(x.shape[0], -1)


def spread(m, x):
    y = m.first(x)
    return m.second(y * m.gain.expand_as(y) + m.offset.expand_as(y))


# name: (the model, the layers that it keeps, the operators that it loses)
MERGED = {
    "slope one": (
        lambda: Sequential(conv(), nn.BatchNorm2d(16), nn.LeakyReLU(1.0, inplace=True), conv()),
        1,
        "leaky_relu",
    ),
    "diverse branches": (
        lambda: Net(
            diverse_branches,
            wide=conv(3, padding=1),
            deep=Sequential(conv(), nn.BatchNorm2d(16), conv(3)),
            pooled=Sequential(conv(), nn.AvgPool2d(3, 1), nn.BatchNorm2d(16)),
        ),
        1,
        "pad pool add.",
    ),
    "focus": (lambda: Net(focus, c=conv(3, 64, 8, padding=1)), 1, "slice cat"),
    "unshuffle": (lambda: Sequential(nn.PixelUnshuffle(2), conv(1, 64)), 1, "unshuffle"),
    "flip": (lambda: Net(lambda m, x: m.c(x.flip(1)), c=conv(3)), 1, "flip"),
    "pick": (lambda: Net(lambda m, x: m.c(x[:, [*range(1, 16), 0]]), c=conv(3)), 1, "index"),
    "spread constants": (
        lambda: Net(
            spread,
            first=conv(),
            second=conv(),
            gain=parameter(1, 16, 1, 1),
            offset=parameter(16, 1, 1),
        ),
        1,
        "expand mul",
    ),
    "low-rank adapter": (
        lambda: Net(
            lambda m, x: m.base(y := x.mean((2, 3))) + 2 * m.up(m.down(y)),
            base=nn.Linear(16, 16),
            down=nn.Linear(16, 2, bias=False),
            up=nn.Linear(2, 16, bias=False),
        ),
        1,
        "add.",
    ),
    "transposed branches": (
        lambda: Net(
            lambda m, x: m.a(x) + m.b(x),
            a=nn.ConvTranspose2d(16, 8, 3, 2, 1, output_padding=1),
            b=nn.ConvTranspose2d(16, 8, 2, 2),
        ),
        1,
        "add.",
    ),
    "1×1 after a resize": (
        lambda: Sequential(conv(gives=32), nn.Upsample(scale_factor=2), conv(takes=32, gives=8)),
        1,
        "",
    ),
    "projections": (
        lambda: Net(
            projections, first=nn.Linear(16, 64), second=nn.Linear(16, 64), mix=conv(1, 144, 48)
        ),
        3,
        "cat",
    ),
}


def fold(model, form):
    """The report and the operators that are left, once the result is seen to compute the same."""
    half = Dim("half", min=2, max=64)
    dynamic = ({0: Dim.AUTO, 2: 2 * half},) if form == "dynamic" else None
    program = torch.export.export(model, (torch.randn(EXAMPLE),), dynamic_shapes=dynamic)
    if form == "decomposed":
        program = program.run_decompositions()
    result = bnfold.fold(program, verify=False)
    x = torch.randn((3, 16, 6, 12) if dynamic else EXAMPLE)
    torch.testing.assert_close(result.model.module()(x.clone()), model(x), rtol=1e-4, atol=1e-5)
    nodes = result.model.graph.nodes
    return result.report, " ".join(str(node.target) for node in nodes if node.op == "call_function")


@pytest.mark.parametrize("form", ["fixed", "dynamic"])
@pytest.mark.parametrize(("make", "layers", "gone"), MERGED.values(), ids=MERGED)
def test_merged(make, layers, gone, form):
    torch.manual_seed(0)
    report, operators = fold(randomised(make()), form)
    assert report.merged and not report.notes
    assert report.layers.after == layers == operators.count("conv") + operators.count(".linear")
    assert not any(name in operators for name in gone.split())


@pytest.mark.parametrize("name", ["diverse branches", "low-rank adapter", "transposed branches"])
def test_a_decomposed_program_merges_too(name):
    report, _ = fold(randomised(MERGED[name][0]()), "decomposed")
    assert report.layers.after == 1
    assert report.multiplications.after < report.multiplications.before


def overwrites_input(m, x):
    x = x.tanh()
    y = m.a(x)
    x.zero_()
    return m.b(y) + x.sum()


def adds_into_a_view(m, x):
    x = x.tanh()
    crop = x[..., ::2]
    crop += m.a(x)
    return crop


CAUSES = {
    "overwritten": lambda: Net(overwrites_input, a=conv(), b=conv()),
    "not their own": lambda: Net(adds_into_a_view, a=conv(stride=(1, 2))),
    "uneven padding": lambda: Sequential(nn.ZeroPad2d((1, 0, 0, 0)), conv(), conv(3)),
    "wrong at the borders": lambda: Sequential(conv(), conv(3, padding=1)),
}


@pytest.mark.parametrize(("cause", "make"), CAUSES.items(), ids=CAUSES)
def test_a_note_says_why_a_merge_is_not_made(cause, make):
    report, _ = fold(make().eval(), "fixed")
    assert not report.merged
    assert any(cause in note for note in report.notes)
