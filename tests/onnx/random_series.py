"""Random linear steps that a merge may join, for the random graphs.

Each function takes the graph, a tensor and its shape, and returns a new tensor, or None if the step
does not suit that shape. The draws favour what nearly merges: biases before padding, uneven pads,
odd sizes, and tensors with a second reader.
"""

import math

import numpy as np

from tests.onnx.builder import ints

TO_THE_END = 2**63 - 1


def _divisor(g, *numbers):
    common = math.gcd(*numbers)
    return g.pick(1, 1, 1, common, *[n for n in (2, 3) if common % n == 0])


def _weight(g, *shape):
    return g.b.normal(*shape, scale=1 / math.sqrt(math.prod(shape) / min(shape[:2])))


def _bias(g, channels):
    return [g.b.normal(channels)] if g.chance(0.4) else []


def _slid(sizes, kernel, strides, dilations, pads):
    rank = len(sizes)
    return [
        (sizes[a] + pads[a] + pads[a + rank] - dilations[a] * (kernel[a] - 1) - 1) // strides[a] + 1
        for a in range(rank)
    ]


def conv(g, x, shape, gives=None, pointwise=False):
    sizes = shape[2:]
    gives = gives or g.pick(1, 2, 4, 12, shape[1])
    group = _divisor(g, gives, shape[1])
    if pointwise or g.chance(0.3):
        ones = [1] * len(sizes)
        y = g.b.Conv(x, _weight(g, gives, shape[1] // group, *ones), *_bias(g, gives), group=group)
        return g.made(y, (shape[0], gives, *sizes))
    kernel, strides, dilations = (
        [g.pick(*choices) for _ in sizes] for choices in ((1, 2, 3, 3), (1, 1, 1, 2), (1, 1, 1, 2))
    )
    pads = [g.pick(0, 1, 1, 2) for _ in sizes * 2] if g.chance(0.6) else [0] * 2 * len(sizes)
    result = _slid(sizes, kernel, strides, dilations, pads)
    if min(result) < 1:
        return None
    weight = _weight(g, gives, shape[1] // group, *kernel)
    if g.chance(0.2):
        weight[..., g.rng.integers(kernel[-1])] *= kernel[-1] == 1
    window = {"strides": strides, "dilations": dilations, "pads": pads, "group": group}
    return g.made(g.b.Conv(x, weight, *_bias(g, gives), **window), (shape[0], gives, *result))


def conv_transpose(g, x, shape, gives=None, stride=None):
    """With `stride`, the result is that many times as large."""
    gives = gives or g.pick(1, 2, 4, 12)
    group = _divisor(g, gives, shape[1])
    axes = []
    for size in shape[2:]:
        step, kernel, dilation = stride or g.pick(1, 2, 2), g.pick(1, 2, 3, 4), g.pick(1, 1, 1, 2)
        reach = dilation * (kernel - 1) + 1
        begin, end, extra = g.pick(0, 0, 1), g.pick(0, 0, 1), g.rng.integers(step)
        if stride:
            begin = g.rng.integers(max(reach - step, 0) + 1)
            end = max(reach - step - begin, 0)
            extra = step - reach + begin + end
        result = step * (size - 1) + reach - begin - end + extra
        axes.append(list(map(int, (step, kernel, dilation, begin, end, extra, result))))
    strides, kernel, dilations, begins, ends, extras, result = zip(*axes, strict=True)
    if min(result) < 1:
        return None
    y = g.b.ConvTranspose(
        x,
        _weight(g, shape[1], gives // group, *kernel),
        *_bias(g, gives),
        group=group,
        strides=strides,
        dilations=dilations,
        pads=begins + ends,
        output_padding=extras,
    )
    return g.made(y, (shape[0], gives, *result))


def pad(g, x, shape, amounts=None):
    rank = len(shape) - 2
    amounts = amounts or [g.pick(0, 1, 1, 2, -1) for _ in range(2 * rank)]
    result = [shape[2 + a] + amounts[a] + amounts[a + rank] for a in range(rank)]
    if min(result) < 1 or (min(amounts) < 0 and min(shape[2:]) < 3):
        return None
    mode = "edge" if g.chance(0.1) and min(amounts) >= 0 else "constant"
    y = g.b.Pad(x, ints(0, 0, *amounts[:rank], 0, 0, *amounts[rank:]), mode=mode)
    return g.made(y, (*shape[:2], *result))


def pool(g, x, shape):
    sizes = shape[2:]
    if g.chance(0.2):
        return g.made(g.b.GlobalAveragePool(x), (*shape[:2], *[1] * len(sizes)))
    kernel, strides = ([g.pick(*choices) for _ in sizes] for choices in ((2, 3), (1, 2, 2)))
    pads = [g.pick(0, 1) for _ in sizes * 2] if g.chance(0.5) else [0] * 2 * len(sizes)
    result = _slid(sizes, kernel, strides, [1] * len(sizes), pads)
    if min(result) < 1:
        return None
    counts = g.pick(0, 1, 1)
    y = g.b.AveragePool(
        x, kernel_shape=kernel, strides=strides, pads=pads, count_include_pad=counts
    )
    return g.made(y, (*shape[:2], *result))


def strided_slice(g, x, shape):
    axis = int(g.rng.integers(1, len(shape)))
    start, end, step = (
        g.pick(0, 0, 1, 2, -2),
        g.pick(TO_THE_END, TO_THE_END, -1, 3),
        g.pick(1, 2, 3),
    )
    if axis == 1 and g.chance(0.5):
        start, end, step = -1, -TO_THE_END, -1
    count = len(range(shape[axis])[start:end:step])
    if not count:
        return None
    y = g.b.Slice(x, ints(start), ints(end), ints(axis), ints(step))
    return g.made(y, (*shape[:axis], count, *shape[axis + 1 :]))


def pick_channels(g, x, shape):
    indices = g.rng.permutation(shape[1]) if g.chance(0.6) else g.rng.integers(shape[1], size=5)
    return g.made(g.b.Gather(x, indices, axis=1), (shape[0], len(indices), *shape[2:]))


def focus(g, x, shape):
    if len(shape) != 4 or shape[2] % 2 or shape[3] % 2:
        return None
    if g.chance(0.3):
        y = g.b.SpaceToDepth(x, blocksize=2)
    else:
        rows = [g.b.Slice(x, ints(top), ints(TO_THE_END), ints(2), ints(2)) for top in (0, 1)]
        corners = [
            g.b.Slice(row, ints(left), ints(TO_THE_END), ints(3), ints(2))
            for left in (0, 1)
            for row in rows
        ]
        y = g.b.Concat(*corners, axis=1)
    return g.made(y, (shape[0], 4 * shape[1], shape[2] // 2, shape[3] // 2))


def resize(g, x, shape):
    if len(shape) != 4:
        return None
    factor = g.pick(2, 2, 3, 0.5) if min(shape[2:]) > 1 else 4
    sizes = [int(size * factor) for size in shape[2:]]
    spelling = g.pick("scales", "scales", "sizes", "computed")
    if spelling == "scales":
        target = [np.float32([1, 1, factor, factor])]
    elif spelling == "sizes":
        target = ["", ints(*shape[:2], *sizes)]
    else:
        target = ["", g.b.Concat(g.b.Gather(g.b.Shape(x), ints(0, 1)), ints(*sizes), axis=0)]
    mode = g.pick("nearest", "linear", "cubic")
    corners = g.pick("half_pixel", "align_corners", "asymmetric")
    y = g.b.Resize(x, "", *target, mode=mode, coordinate_transformation_mode=corners)
    return g.made(y, (*shape[:2], *sizes))


def linear_over_tokens(g, x, shape):
    """A Linear on the channels, between the reshapes and transposes that a transformer has."""
    b = g.b
    gives = g.pick(2, 12, shape[1])
    tokens = b.Transpose(b.Reshape(x, ints(0, 0, -1)), perm=[0, 2, 1])
    y = b.MatMul(tokens, _weight(g, shape[1], gives))
    y = b.Transpose(b.Add(y, b.normal(gives)) if g.chance(0.5) else y, perm=[0, 2, 1])
    target = ints(0, gives, *shape[2:])
    if g.chance(0.5):
        sizes = b.Gather(b.Shape(x), ints(*range(2, len(shape))))
        target = b.Concat(ints(0, g.pick(gives, 0, -1)), sizes, axis=0)
    return g.made(b.Reshape(y, target), (shape[0], gives, *shape[2:]))


def elementwise(g, x, shape):
    b = g.b
    vector = b.normal(shape[1], *[1] * (len(shape) - 2))
    choice = g.pick("slope one", "norm", "spread")
    if choice == "slope one":
        return g.made(b.LeakyRelu(x, alpha=1.0), shape)
    if choice == "norm":
        return g.made(b.bn(x, shape[1], g.rng.uniform(0.3, 1, shape[1])), shape)
    spread = b.Expand(vector, b.Shape(x))
    return g.made(g.pick(b.Mul, b.Add, b.Sub)(*g.pick((x, spread), (spread, x))), shape)


def _branch(g, x, shape, gives, stride):
    """A few steps that give `gives` channels, at the size of a padded 3×3 layer of this stride."""
    b = g.b
    rank = len(shape) - 2
    channels = shape[1]
    window = {"strides": [stride] * rank, "pads": [1] * 2 * rank}
    if g.chance(0.3):
        x = pad(g, x, shape, window.pop("pads"))
    pools = g.chance(0.3)
    if g.chance(0.5) or (pools and gives != channels):
        channels = gives if pools else g.pick(1, 2, gives)
        x = conv(g, x, g.shapes[x], channels, pointwise=True)
    if pools:
        x = b.AveragePool(x, kernel_shape=[3] * rank, count_include_pad=g.pick(0, 1, 1), **window)
    else:
        size = g.pick(1, 3, 3) if "pads" in window else 3
        if size == 1:
            del window["pads"]
        group = _divisor(g, gives, channels)
        weight = _weight(g, gives, channels // group, *[size] * rank)
        x = b.Conv(x, weight, *_bias(g, gives), group=group, **window)
    result = (shape[0], gives, *((size - 1) // stride + 1 for size in shape[2:]))
    return elementwise(g, g.made(x, result), result) if g.chance(0.4) else g.made(x, result)


def branches(g, x, shape):
    gives, stride, count = g.pick(shape[1], shape[1], 6), g.pick(1, 1, 2), g.pick(2, 2, 3)
    if g.chance(0.2):
        parts = [conv_transpose(g, x, shape, gives, stride) for _ in range(count)]
    else:
        parts = [_branch(g, x, shape, gives, stride) for _ in range(count)]
    result = g.shapes[parts[0]]
    parts += [x] if result == shape and g.chance(0.3) else []
    if g.chance(0.3):
        return g.made(g.b.Concat(*parts, axis=1), (shape[0], gives * len(parts), *result[2:]))
    total = parts[0]
    for part in parts[1:]:
        total = g.made(g.pick(g.b.Add, g.b.Add, g.b.Sub)(total, part), result)
    return total


def pooled_branch(g, x, shape):
    """DeepLab's image pooling: a map of one pixel is enlarged and joined, or broadcast in a sum."""
    small = (*shape[:2], *[1] * (len(shape) - 2))
    pooled = g.made(g.b.GlobalAveragePool(x), small)
    pooled = conv(g, pooled, small, shape[1], pointwise=True)
    if g.chance(0.4):
        return g.made(g.b.Add(pooled, conv(g, x, shape, shape[1], pointwise=True)), shape)
    large = g.b.Resize(pooled, "", np.float32([1, 1, *shape[2:]]), mode="nearest")
    return g.made(g.b.Concat(large, x, axis=1), (shape[0], 2 * shape[1], *shape[2:]))


_STEPS = [conv, conv, conv, branches, branches, conv_transpose, pad, pool, strided_slice]
_STEPS += [pick_channels, focus, resize, resize, linear_over_tokens, elementwise, pooled_branch]


def linear_run(g, x, shape):
    """Up to four linear steps, mostly with a layer at the end."""
    if not 3 <= len(shape) <= 5 or math.prod(shape) > 2000:
        return None
    for _ in range(g.pick(1, 2, 2, 3)):
        if math.prod(g.shapes[x]) <= 4000:
            x = g.pick(*_STEPS)(g, x, g.shapes[x]) or x
    if g.chance(0.8):
        x = conv(g, x, g.shapes[x], pointwise=g.chance(0.3)) or x
    return x
