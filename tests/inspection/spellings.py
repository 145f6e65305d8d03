"""Norms as people write them by hand, each with what it is."""

import torch
from torch import nn

C = 8


class Written(nn.Module):
    def __init__(self, formula, shape=(C,), shift=True):
        super().__init__()
        self.formula = formula
        self.gamma = nn.Parameter(torch.rand(shape) + 0.5)
        self.beta = nn.Parameter(torch.rand(shape)) if shift else None

    def forward(self, x):
        return self.formula(x, self.gamma, self.beta)


def textbook(x, gamma, beta, axes=-1):
    centred = x - x.mean(axes, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(axes, keepdim=True) + 1e-5) * gamma + beta


def annotated_transformer(x, gamma, beta):
    return gamma * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + beta


def keras(x, gamma, beta):
    mean = x.mean(-1, keepdim=True)
    scale = torch.rsqrt(((x - mean) * (x - mean)).mean(-1, keepdim=True) + 1e-3) * gamma
    return x * scale + (beta - mean * scale)


def flax(x, gamma, beta):
    mean = x.mean(-1, keepdim=True)
    variance = ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=0)
    return (x - mean) * (torch.rsqrt(variance + 1e-6) * gamma) + beta


def llama(x, gamma, _beta):
    wide = x.double()
    return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def grouped(x, gamma, beta):
    groups = x.reshape(len(x), 2, -1)
    variance = groups.var(-1, keepdim=True, unbiased=False)
    return ((groups - groups.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt()).reshape(
        x.shape
    ) * gamma + beta


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "weight", "bias", "running_mean", "running_var":
            self.register_buffer(name, torch.rand(C) + 0.5)

    def forward(self, x):
        scale = self.weight.view(1, -1, 1, 1) * (self.running_var.view(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (
            self.bias.view(1, -1, 1, 1) - self.running_mean.view(1, -1, 1, 1) * scale
        )


def _trained(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def zoo():
    """A model for inputs of (N, C, C, C), and each layer's kind, axes, groups and parameters."""
    torch.manual_seed(0)
    image = (C, 1, 1)
    layers = {
        "batch": (_trained(nn.BatchNorm2d(C)), "BatchNorm", (0, 2, 3), None, 2 * C),
        "layer": (_trained(nn.LayerNorm([C, C])), "LayerNorm", (2, 3), None, 2 * C * C),
        "instance": (
            _trained(nn.InstanceNorm2d(C, affine=True)),
            "InstanceNorm",
            (2, 3),
            None,
            2 * C,
        ),
        "group": (_trained(nn.GroupNorm(4, C)), "GroupNorm", (1, 2, 3), 4, 2 * C),
        "rms": (_trained(nn.RMSNorm(C)), "RMSNorm", (3,), None, C),
        "textbook": (Written(textbook), "LayerNorm", (3,), None, 2 * C),
        "annotated": (Written(annotated_transformer), "LayerNorm", (3,), None, 2 * C),
        "keras": (Written(keras), "LayerNorm", (3,), None, 2 * C),
        "flax": (Written(flax), "LayerNorm", (3,), None, 2 * C),
        "llama": (Written(llama, shift=False), "RMSNorm", (3,), None, C),
        "convnext": (
            Written(lambda *a: textbook(*a, axes=1), image),
            "LayerNorm",
            (1,),
            None,
            2 * C,
        ),
        "style": (
            Written(lambda *a: textbook(*a, axes=(2, 3)), image),
            "InstanceNorm",
            (2, 3),
            None,
            2 * C,
        ),
        "grouped": (Written(grouped, image), "GroupNorm", (1, 2, 3), 2, 2 * C),
        "by_batch": (
            Written(lambda *a: textbook(*a, axes=(0, 2, 3)), image),
            "BatchNorm",
            (0, 2, 3),
            None,
            2 * C,
        ),
        "frozen": (Frozen(), "BatchNorm", (0, 2, 3), None, 0),
    }
    model = nn.Sequential()
    for name, (layer, *_) in layers.items():
        model.add_module(f"before_{name}", nn.Tanh())
        model.add_module(name, layer)
    return model.eval(), {name: tuple(facts) for name, (_, *facts) in layers.items()}


class Lookalikes(nn.Module):
    """Means, roots and divisions that normalise nothing."""

    def forward(self, x):
        gate = x * x.mean((2, 3), keepdim=True).sigmoid()
        other = gate / (x.pow(2).mean(-1, keepdim=True) + 1).sqrt()
        by_variance = other / (other.pow(2).mean(-1, keepdim=True) + 1)
        return by_variance - by_variance.mean(-1, keepdim=True)
