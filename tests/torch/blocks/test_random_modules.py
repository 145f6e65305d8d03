"""Any module at all folds to one that computes the same, for other sizes and numbers too.

The modules nest, share layers, write in place, take views and keep tensors. They run in float64,
with bnfold's own verification off. For a long run with a tally:

    BNFOLD_RANDOM_MODULES=5000 pytest -s tests/torch/blocks/test_random_modules.py
"""

import gc
import os
import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import (
    FrozenNorm,
    Net,
    NormAct,
    assert_same,
    bn,
    conv,
    parameter,
    randomised,
)

# Every step maps tensors of shape (N, 4, H, H) to another.
FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: a + b,
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: torch.add(a, b, alpha=0.5),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a * b.tanh(),
    lambda a, b: torch.cat([a, b], 1)[:, 1::2],
    lambda a, b: torch.cat([a.chunk(2, 1)[1], b.split(2, 1)[0]], 1),
    lambda a, b: a + b.mean((2, 3), keepdim=True),
    lambda a, b: a.flatten(2).reshape_as(b),
    lambda a, _: a.relu(),
    lambda a, _: a.relu_(),
    lambda a, _: a.mul_(0.5),
    lambda a, _: a.add_(0),
    lambda a, _: (a[:, :2].neg_(), a)[1],
    lambda a, _: 2 - a / 3,
    lambda a, _: a / a.shape[-1],
    lambda a, _: a.tanh(),
    lambda a, _: a.transpose(2, 3),
    lambda a, _: a.contiguous(),
    lambda a, _: a.clone(),
    lambda a, _: a.detach(),
    lambda a, _: a.roll(1, 1),
    lambda a, b: F.avg_pool2d(F.pixel_shuffle(torch.cat([a, b, b, a], 1), 2), 2),
    lambda a, _: F.pixel_unshuffle(F.interpolate(a, scale_factor=2), 2)[:, 1::4],
    lambda a, _: a.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    lambda a, _: F.pad(a, (1, 0, 1, 0))[..., :-1, :-1],
    lambda a, _: F.max_pool2d(a, 3, 1, 1),
    lambda a, _: F.avg_pool2d(a, 3, 1, 1, count_include_pad=False),
    lambda a, _: F.interpolate(F.avg_pool2d(a, 2, ceil_mode=True), a.shape[2:]),
    lambda a, b: a + F.adaptive_avg_pool2d(b, 1).view(-1, 4)[:, :, None, None],
    lambda a, b: torch.cat([a, b], 3)[..., :4].mean(3, keepdim=True) + torch.zeros_like(a),
]
# These also take a number from 0 to 2, which is an argument of the model or comes from a size.
NUMBERED = [
    lambda a, n: torch.cat([a, a], 1)[:, n : n + 4],
    lambda a, n: torch.cat([a, a], 1).narrow(1, n, 4),
    lambda a, n: torch.cat([a[:, n:], a[:, :n]], 1),
    lambda a, n: torch.cat([a, a], 1)[:, n:][:, :4],
    lambda a, n: torch.cat([a[:, :n].tanh(), a[:, 2:], a[:, n:2].tanh()], 1),
    lambda a, n: torch.cat(a.split([n + 1, 3 - n], 1)[::-1], 1),
    lambda a, n: torch.cat(a.chunk(2**n, 1)[::-1], 1),
    lambda a, n: a.select(1, n).unsqueeze(1).expand_as(a) + 0,
    lambda a, n: F.pad(a, (0, 0, 0, 0, n, -n)),
    lambda a, n: F.pad(a, (1, 0, 1, 0), value=n)[..., :-1, :-1],
    lambda a, n: F.avg_pool2d(a, 2 * n + 1, 1, n),
    lambda a, n: a.flip(n + 1),
    lambda a, n: a.roll(1, 3 - n),
    lambda a, n: a + a.mean(n + 1, keepdim=True),
    lambda a, n: F.channel_shuffle(a, 2**n),
    lambda a, n: F.pixel_shuffle(torch.cat([a] * 16, 1), 2**n)[:, :4, :: 2**n, :: 2**n],
    lambda a, n: a * (n + 1),
    lambda a, n: torch.add(a, a.tanh(), alpha=n),
    lambda a, n: a.clamp(min=n),
]


class Numbered(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.function, self.from_size = rng.choice([*NUMBERED, None, None]), rng.random() < 0.3
        self.before, self.after = rng.choice([bn, bn, conv])(), rng.choice([bn, partial(conv, 1)])()
        self.weight = parameter(4, 4, 1, 1)

    def forward(self, x, n):
        x, n = self.before(x), x.shape[-1] // 40 if self.from_size else n
        if self.function is None:
            return self.after(
                F.adaptive_avg_pool2d(F.conv2d(x, self.weight, padding=n), x.shape[2:])
            )
        return self.after(self.function(x, n))


def along_rows(m, x):
    pixels = x.movedim(1, -1)
    return m.r(pixels.flatten(0, 1))[0].reshape_as(pixels).movedim(-1, 1)


LAYERS = [
    conv,
    partial(conv, 1),
    partial(conv, 1, bias=False),
    partial(conv, groups=4, bias=False),
    partial(conv, padding_mode="replicate"),
    partial(nn.ConvTranspose2d, 4, 4, 3, padding=1, groups=2),
    lambda: Net(lambda m, x: m.f(x.movedim(1, -1)).movedim(-1, 1), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x.reshape(-1, 4)).reshape_as(x), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x.flatten(2).mT).mT.reshape(x.shape), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: F.conv2d(x, m.w), w=parameter(4, 4, 1, 1)),
    lambda: nn.Sequential(nn.Conv2d(4, 16, 1), nn.PixelShuffle(2), nn.AvgPool2d(2)),
    lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.PixelUnshuffle(2), nn.Conv2d(16, 4, 1)),
    lambda: Net(along_rows, r=nn.LSTM(4, 2, bidirectional=True, batch_first=True)),
    lambda: Net(along_rows, r=nn.GRU(4, 4, bias=False, batch_first=True)),
    lambda: Net(
        lambda m, x: m.e(torch.ones_like(x[:, 0]).cumsum(1).long() % 3).movedim(-1, 1),
        e=nn.Embedding(3, 4),
    ),
    lambda: Net(lambda m, x: x + m.v, v=parameter(4, 1, 1)),
    lambda: Net(lambda m, x: x * m.v, v=parameter(4, 1, 1)),
]
NORMS = [
    bn,
    bn,
    bn,
    partial(bn, affine=False),
    FrozenNorm,
    NormAct,
    partial(nn.GroupNorm, 2, 4),
    partial(nn.InstanceNorm2d, 4, affine=True),
    lambda: Net(lambda m, x: m.b(x.flatten(2)).reshape_as(x), b=nn.BatchNorm1d(4)),
]


class Block(nn.Module):
    def __init__(self, rng, made, depth):
        super().__init__()
        self.steps, self.parts = [], nn.ModuleList()
        for count in range(1, rng.randint(3, 9)):
            first = count - 1 if rng.random() < 0.6 else rng.choice([0, rng.randrange(count)])
            second = rng.randrange(count)
            if rng.random() < 0.35:
                self.steps.append((rng.choice(FUNCTIONS), first, second))
            else:
                self.steps.append((len(self.parts), first, second))
                self.parts.append(part(rng, made, depth))
        self.stored = rng.randrange(len(self.steps)) if rng.random() < 0.1 else None

    def forward(self, x):
        return self._run(x, 0)

    def _run(self, x, n):
        values = [x]
        for step, first, second in self.steps:
            if callable(step):
                values.append(step(values[first], values[second]))
            else:
                numbers = [n] if isinstance(self.parts[step], Numbered | NumberedBlock) else []
                values.append(self.parts[step](values[first], *numbers))
        if self.stored is not None:
            self.last = values[self.stored + 1]
        return values[-1]


class NumberedBlock(Block):
    def forward(self, x, n):
        return self._run(x, n)


class Branches(nn.Module):
    def __init__(self, rng):
        super().__init__()
        units = [
            nn.Sequential(rng.choice(LAYERS[:4])(), rng.choice(NORMS[:5])())
            for _ in range(rng.randint(1, 2))
        ]
        self.parts = nn.ModuleList([*units, rng.choice([bn, nn.Identity, nn.Tanh, FrozenNorm])()])
        self.in_place = rng.random() < 0.5

    def forward(self, x):
        total = self.parts[0](x)
        for branch in self.parts[1:]:
            total = total.add_(branch(x)) if self.in_place else total - branch(x)
        return total


def part(rng, made, depth):
    draw = rng.random()
    if draw < 0.08 and made:
        return rng.choice(made)
    if draw < 0.2 and depth:
        module = rng.choice([Block, NumberedBlock])(rng, made, depth - 1)
    elif draw < 0.3:
        module = Branches(rng)
    elif draw < 0.38:
        module = Numbered(rng)
    elif draw < 0.42:  # pre-activation
        module = nn.Sequential(
            conv(),
            Net(lambda m, x: x + m.c(m.b(x).relu()), b=bn(), c=conv()),
            bn(),
            nn.ReLU(),
            conv(),
        )
    elif draw < 0.5:
        module = nn.Sequential(rng.choice(LAYERS)(), rng.choice(NORMS)())
    else:
        module = rng.choice(LAYERS if draw < 0.75 else NORMS)()
    if rng.random() < 0.03:
        module.register_forward_hook(lambda _module, _args, output: output.sin())
    made.append(module)
    return module


def with_stored(model, n):
    """The output, and what the blocks kept."""
    blocks = [module for module in model.modules() if "stored" in vars(module)]
    return lambda x: [model(x, n), *(block.last for block in blocks if block.stored is not None)]


@pytest.fixture(autouse=True)
def small_heap():
    """A stored tensor starts the garbage collector, which would walk all of PyTorch."""
    gc.freeze()
    yield
    gc.unfreeze()


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = randomised(NumberedBlock(rng, [], depth=2), negative=rng.random() < 0.5).double()
    # A norm on the input's own statistics refuses a single position.
    own = (getattr(module, "track_running_stats", True) is False for module in model.modules())
    smallest = (
        2 if any(own) or any(isinstance(module, nn.GroupNorm) for module in model.modules()) else 1
    )
    side, n = rng.choice([smallest, 4, 4]), rng.choice([0, 0, 1])
    examples = [
        (torch.randn(rng.choice([1, 2, 4]), 4, side, side).double(), n)
        for _ in range(rng.choice([1, 1, 2]))
    ]
    options = {
        "leftover": rng.choice(["keep", "keep", "conv", "affine"]),
        "norm_affine": rng.random() < 0.5,
    }
    result = bnfold.fold(model, calls=examples, verify=False, **options)
    for batch, side, n in (2, smallest, 0), (1, 4, 1), (3, 5, 2), (1, 40, 0):
        x = torch.randn(batch, 4, side, side).double()
        assert_same(with_stored(model, n), with_stored(result.model, n), x, tolerance=1e-8)
    return result.report


def test_folded_module_computes_the_same():
    count, tally, failures = int(os.environ.get("BNFOLD_RANDOM_MODULES", "100")), Counter(), {}
    for seed in range(count):
        try:
            norms = check(seed).batch_norms
            tally.update(right=1, norms=norms.before, folded=norms.before - norms.after)
        except Exception as error:
            tally["wrong" if isinstance(error, AssertionError) else "failed"] += 1
            failures[seed] = repr(error)[:200]
    print(
        f"\n{count} modules: {tally['right']} right, {tally['wrong']} wrong, "
        f"{tally['failed']} failed. "
        f"{tally['folded']} of {tally['norms']} BatchNorms folded"
    )
    assert not failures, f"by seed: {failures}"


def test_the_modules_reach_every_method():
    missing = {"backward", "forward", "merge"}
    for seed in range(150):
        missing -= {layer.method for layer in check(seed).folded}
        if not missing:
            break
    assert not missing
