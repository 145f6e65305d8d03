"""Each row of the operator tables has a case that runs the operator and folds across it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bnfold
from bnfold.torch.lift import affines, layers, table
from tests.torch.fold_support import Census, Net, assert_same, fold, parameter, randomised, reasons

aten = torch.ops.aten


def first(result):
    return result[0] if isinstance(result, tuple) else result


def with_sizes(operator, sizes, x):
    return first(operator(x, sizes))


def rejoined(operator):
    return lambda x: torch.cat(operator(x)[::-1], 1)


# A scale and a shift pass each of these.
# Each takes a layer's output of shape (batch, 4, 6, 6), unless its name says 1d or 3d.
BETWEEN = {
    "alias": aten.alias,
    "clone": torch.clone,
    "contiguous": lambda x: x.mT.contiguous(),
    "detach": torch.detach,
    "lift_fresh": aten.lift_fresh,
    "to": lambda x: x.to(memory_format=torch.channels_last),
    "_to_copy": aten._to_copy,
    "type_as": lambda x: x.type_as(x),
    **{
        name: lambda x, name=name: getattr(aten, name)(x, 0.5, False)
        for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    },
    "native_dropout": lambda x: aten.native_dropout(x, 0.5, False)[0],
    "view": lambda x: x.view(-1, 4, 36),
    "reshape": lambda x: x.reshape(-1, 4, 4, 9),
    "_unsafe_view": lambda x: aten._unsafe_view(x, [-1, 4, 36]),
    "view_as": lambda x: x.flatten(2).view_as(x),
    "reshape_as": lambda x: x.flatten(2).reshape_as(x),
    "flatten": lambda x: x.flatten(2),
    "unflatten": lambda x: x.unflatten(3, (2, 3)),
    "squeeze": lambda x: x.mean(3, keepdim=True).squeeze(3),
    "unsqueeze": lambda x: x.unsqueeze(4),
    "expand": lambda x: x.mean(3, keepdim=True).expand(-1, -1, -1, 3),
    "expand_as": lambda x: x.mean(3, keepdim=True).expand_as(x),
    "permute": lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 2, 1),
    "transpose": lambda x: x.transpose(1, 3).permute(0, 3, 1, 2),
    "swapaxes": lambda x: x.swapaxes(1, 2).permute(0, 2, 3, 1),
    "swapdims": lambda x: x.swapdims(1, 3).permute(0, 3, 1, 2),
    "t": lambda x: x.mean((2, 3)).t().permute(1, 0),
    "mT": lambda x: x.mean(3).mT.permute(0, 2, 1),
    "numpy_T": lambda x: x.mean((2, 3)).T.permute(1, 0),
    "movedim": lambda x: x.movedim(1, 3).permute(0, 3, 1, 2),
    "moveaxis": lambda x: x.moveaxis(1, 3).permute(0, 3, 1, 2),
    "slice": lambda x: x[:, 1::2],
    "narrow": lambda x: x.narrow(1, 1, 2),
    "select": lambda x: x.select(3, 1),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, 3), 3),
    "flip": lambda x: x.flip(3),
    "roll": lambda x: x.roll(1, 2),
    "split": rejoined(lambda x: x.split(2, 1)),
    "split_with_sizes": rejoined(lambda x: x.split([1, 3], 1)),
    "chunk": rejoined(lambda x: x.chunk(2, 1)),
    "unsafe_split": rejoined(lambda x: x.unsafe_split(2, 1)),
    "unsafe_chunk": rejoined(lambda x: x.unsafe_chunk(2, 1)),
    **{
        name: lambda x, name=name: getattr(torch, name)(x.chunk(2, 1)[::-1], 1)
        for name in ("cat", "concat", "concatenate")
    },
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), "circular"),
    "upsample_linear1d": lambda x: aten.upsample_linear1d(x, [9], False),
    "upsample_bilinear2d": lambda x: aten.upsample_bilinear2d(x, [9, 9], False),
    "upsample_bicubic2d": lambda x: aten.upsample_bicubic2d(x, [9, 9], False),
    "upsample_trilinear3d": lambda x: aten.upsample_trilinear3d(x, [9, 9, 9], False),
    **{name: lambda x, name=name: getattr(x, name)(3) for name in ("mean", "amax", "amin")},
    "max": lambda x: x.max(3)[0],
    "min": lambda x: x.min(3)[0],
}
for n in 1, 2, 3:
    for name, sizes in {
        "reflection_pad{}d": [1, 2] * n,
        "replication_pad{}d": [1, 2] * n,
        **dict.fromkeys(
            ("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d", "avg_pool{}d"),
            [2] * n,
        ),
        **dict.fromkeys(
            ("adaptive_avg_pool{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"), [4] * n
        ),
        **({"_adaptive_avg_pool{}d": [4] * n} if n > 1 else {}),
    }.items():
        BETWEEN[name.format(n)] = partial(with_sizes, getattr(aten, name.format(n)), sizes)

# The same for the operators that let a positive scale pass, and stop a shift.
ONLY_SCALES_PASS = {
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "prelu": nn.PReLU(4),
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(min=0),
    "clamp_min": lambda x: x.clamp_min(0),
    "clip": lambda x: x.clip(0),
    "constant_pad_nd": lambda x: aten.constant_pad_nd(x, [1, 2]),
    "sum": lambda x: x.sum(3),
}

# These take the model too, for its tensors. Each is followed by a BatchNorm.
WEIGHTED = {
    **{
        f"conv{n}d": lambda m, x, n=n: getattr(F, f"conv{n}d")(x, m.kernel, m.bias)
        for n in (1, 2, 3)
    },
    **{
        f"conv_transpose{n}d": lambda m, x, n=n: getattr(F, f"conv_transpose{n}d")(
            x, m.kernel, m.bias, 2
        )
        for n in (1, 2, 3)
    },
    "index": lambda m, x: m.layer(x)[:, m.order],
    "index_select": lambda m, x: m.layer(x).index_select(1, m.order),
    "convolution": lambda m, x: aten.convolution(
        x, m.kernel, m.bias, [1, 1], [1, 1], [1, 1], True, [0, 0], 1
    ),
    "linear": lambda m, x: F.linear(x.mean((2, 3)), m.matrix, m.bias),
    "matmul": lambda m, x: x.mean((2, 3)) @ m.matrix + m.bias,
    "mm": lambda m, x: torch.mm(x.mean((2, 3)), m.matrix) + m.bias,
    "addmm": lambda m, x: torch.addmm(m.bias, x.mean((2, 3)), m.matrix),
    "add": lambda m, x: m.layer(x) + F.conv2d(x, m.kernel).flip(3),
    "sub": lambda m, x: m.layer(x) - F.conv2d(x, m.kernel).flip(3),
    "rsub": lambda m, x: torch.rsub(m.layer(x), F.conv2d(x, m.kernel).flip(3), alpha=2),
}
# Each is all that a module of its own does, with the per-channel tensors `a` and `b`.
ARITHMETIC = {
    "add": lambda m, x: m.a + x,
    "sub": lambda m, x: m.a - x,
    "rsub": lambda m, x: 0.3 - x,
    "mul": lambda m, x: x * m.a,
    "div": lambda m, x: x / m.a.exp(),
    "true_divide": lambda m, x: x.true_divide(1.7),
    "neg": lambda m, x: -x,
    "addcmul": lambda m, x: torch.addcmul(m.a, x, m.b),
}
NORMS = {
    "batch_norm": lambda x, *parts: aten.batch_norm(x, *parts, False, 0.1, 1e-3, False),
    "instance_norm": lambda x, *parts: aten.instance_norm(x, *parts, False, 0.1, 1e-3, False),
    "native_batch_norm": lambda x, *parts: aten.native_batch_norm(x, *parts, False, 0.1, 1e-3),
    "_batch_norm_no_update": lambda x, *parts: aten._batch_norm_no_update(x, *parts, 0.1, 1e-3),
    "_native_batch_norm_legit": lambda x, *parts: aten._native_batch_norm_legit(
        x, *parts, False, 0.1, 1e-3
    ),
    "_native_batch_norm_legit_no_training": lambda x, *p: aten._native_batch_norm_legit_no_training(
        x, *p, 0.1, 1e-3
    ),
    "_native_batch_norm_legit_functional": lambda x, *p: aten._native_batch_norm_legit_functional(
        x, *p, False, 0.1, 1e-3
    ),
}
LOOKS_AT_SHAPE = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "full_like": lambda x: torch.full_like(x, 2),
    "new_zeros": lambda x: x.new_zeros(2),
    "new_ones": lambda x: x.new_ones(2),
    "new_full": lambda x: x.new_full((2,), 2),
    "_assert_tensor_metadata": lambda x: (
        aten._assert_tensor_metadata(x, dtype=torch.float32) or torch.ones(1)
    ),
}
CHANNELS_LEFT = {"slice": 2, "narrow": 2, "pixel_shuffle": 1}
NEEDS_A_GPU = {"cudnn_batch_norm"}


class AnyRankNorm(nn.BatchNorm2d):
    def _check_input_dim(self, x):
        pass


# A module may get other sizes and types, so only a program folds through these.
ONLY_IN_PROGRAMS = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "expand_as"}
ONLY_IN_PROGRAMS |= {"squeeze", "type_as", "addcmul", "_assert_tensor_metadata"}


def assert_folds(name, body, channels=4, kept=(), is_exported=False, shifts=True, **parts):
    spatial = next((n for n in (1, 3) if f"{n}d" in name), 2)
    tensors = {"kernel": parameter(4, 4, *[3] * spatial), "matrix": parameter(4, 4)}
    tensors |= {
        "bias": parameter(4),
        "order": nn.Parameter(torch.tensor([2, 0, 3, 1]), requires_grad=False),
        "layer": getattr(nn, f"Conv{spatial}d")(4, 4, 3),
    }
    model = randomised(Net(body, norm=AnyRankNorm(channels), **tensors, **parts), negative=False)
    if not shifts:
        model.norm.bias.data.zero_()
        model.norm.running_mean.zero_()
    x = torch.randn(2, 4, *[8] * spatial)
    with torch.inference_mode(), Census() as ran:
        model(x.clone())
    assert name in [overload.partition(".")[0] for overload in ran.names]
    if is_exported or name in ONLY_IN_PROGRAMS:
        result = bnfold.fold(torch.export.export(model, (x,)), bench=False)
        assert_same(model, result.model.module(), torch.randn(x.shape))
    else:
        result = fold(model, x.shape)
    assert result.report.batch_norms.before >= 1
    assert (reasons(result), result.report.batch_norms.after) == (list(kept), len(kept))


def test_every_row_has_a_case():
    rows = {
        *table.RULES,
        *table.SHAPE_ONLY,
        *layers.LAYERS,
        *affines.NORMS,
        *affines.ARITHMETIC,
    }
    cases = BETWEEN | ONLY_SCALES_PASS | WEIGHTED | ARITHMETIC | NORMS | LOOKS_AT_SHAPE
    assert rows == {*cases, *NEEDS_A_GPU}


@pytest.mark.parametrize("name", sorted(BETWEEN))
def test_a_fold_crosses(name):
    assert_folds(name, lambda m, x: m.norm(BETWEEN[name](m.layer(x))), CHANNELS_LEFT.get(name, 4))


@pytest.mark.parametrize("name", ONLY_SCALES_PASS)
def test_a_scale_crosses_and_a_shift_does_not(name):
    def body(m, x):
        return m.norm(m.step(m.layer(x)))

    step = ONLY_SCALES_PASS[name]
    assert_folds(name, body, shifts=False, step=step)
    shifting = Net(body, layer=nn.Conv2d(4, 4, 3), step=step, norm=AnyRankNorm(4))
    assert fold(randomised(shifting, negative=False)).report.kept


@pytest.mark.parametrize("name", WEIGHTED)
def test_a_fold_reaches_or_crosses_stored_weights(name):
    assert_folds(name, lambda m, x: m.norm(WEIGHTED[name](m, x)))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_constant_arithmetic_folds_with_the_norm(name):
    step = Net(ARITHMETIC[name], a=parameter(4, 1, 1), b=parameter(4, 1, 1))
    assert_folds(
        name, lambda m, x: m.norm(m.step(m.layer(x))), is_exported=name == "rsub", step=step
    )


@pytest.mark.parametrize("name", NORMS)
def test_each_spelling_of_a_batch_norm_folds(name):
    def body(m, x):
        return first(
            NORMS[name](
                m.layer(x), m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
            )
        )

    # This one's schema says that it writes to the statistics, so it is recognised and stays.
    kept = ["dynamic-weights"] if name == "_native_batch_norm_legit" else []
    assert_folds(name, body, kept=kept, is_exported=name.startswith(("_", "native")))


@pytest.mark.parametrize("name", LOOKS_AT_SHAPE)
def test_a_look_at_the_shape_blocks_nothing(name):
    assert_folds(name, lambda m, x: m.norm(y := m.layer(x)).tanh() + LOOKS_AT_SHAPE[name](y).mean())
