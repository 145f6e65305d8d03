"""Random programs with views, in-place writes and dynamic sizes, run at other sizes."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import bnfold
from tests.torch.fold_support import bn, conv, data, trained

# Each keeps the shape (N, 4, H, W).
LAYERS = [
    bn,
    bn,
    bn,
    lambda: bn(affine=False),
    conv,
    lambda: conv(1, bias=False),
    lambda: conv(groups=2),
]
LAYERS += [
    nn.Dropout,
    lambda: nn.Dropout(inplace=True),
    lambda: nn.ConvTranspose2d(4, 4, 3, padding=1),
]
FUNCTIONS = [
    lambda x, y: x + y,
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x.relu_(),
    lambda x, y: x.relu(),
    lambda x, y: x.tanh(),
    lambda x, y: x.contiguous().view(x.shape[0], 2, 2, -1).transpose(1, 2).reshape(x.shape),
    lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y: (x[:, :2].mul_(2), x)[1],
    lambda x, y: x[:, :, :],
    lambda x, y: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2),
    lambda x, y: x * 0.5 + x.shape[0],
    lambda x, y: F.max_pool2d(x, 3, 1, 1),
    lambda x, y: x + y.mean((2, 3), keepdim=True),
    lambda x, y: x.double(),
    lambda x, y: F.avg_pool2d(x, 3, 1, 1),
    lambda x, y: F.pad(x, [1, 0, 0, 1])[:, :, 1:, :-1],
    lambda x, y: F.avg_pool2d(F.interpolate(x, scale_factor=2.0), 2),
    lambda x, y: F.leaky_relu_(x, 1.0),
    lambda x, y: x.flip(1),
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.layers = nn.ModuleList([conv(), bn()])
        self.steps = []
        for step in range(rng.randint(3, 12)):
            first, second = (max(0, step - rng.choice([0, 0, 0, 1, 2, 3])) for _ in range(2))
            kind = rng.choices(["new layer", "old layer", "tokens", "function"], [8, 1, 1, 7])[0]
            action = len(self.layers)  # the index of a layer, or a function
            if kind == "new layer":
                self.layers.append(rng.choice(LAYERS)())
            elif kind == "tokens":
                self.layers.append(nn.Linear(4, 4, rng.random() < 0.5))
            elif kind == "old layer":
                action = 1
            else:
                action = rng.choice(FUNCTIONS)
            self.steps.append((action, first, second))
        self.unread = sorted(
            set(range(len(self.steps) + 1)) - {first for _, first, _ in self.steps}
        )

    def forward(self, x):
        values = [self.layers[0](x)]
        for action, first, second in self.steps:
            if callable(action):
                values.append(action(values[first], values[second]))
            elif isinstance(self.layers[action], nn.Linear):
                values.append(
                    self.layers[action](values[first].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
                )
            else:
                values.append(self.layers[action](values[first]))
        return [values[index].sin() for index in self.unread]


def check(seed):
    model = trained(RandomModel(seed), seed).double()
    dynamic = ({0: Dim.AUTO, 2: Dim.AUTO},)
    with torch.no_grad():
        program = torch.export.export(model, (data(2, 4, 5, 3).double(),), dynamic_shapes=dynamic)
    program = program.run_decompositions() if seed % 3 == 0 else program
    result = bnfold.fold(
        program, verify=False, leftover=random.Random(seed).choice(["keep", "conv", "affine"])
    )
    x = data(3, 4, 7, 3, seed=1).double()
    with torch.no_grad():
        torch.testing.assert_close(result.model.module()(x), model(x), rtol=1e-9, atol=1e-9)
    assert (
        sum("batch_norm" in str(node.target) for node in result.model.graph.nodes)
        == result.report.batch_norms.after
    )
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check(seed)
