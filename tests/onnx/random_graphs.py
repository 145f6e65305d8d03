"""Random graphs of every operator with a rule, with shared values, equal axes and awkward γ."""

import math

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.onnx.builder import GATES, Builder, ints
from tests.onnx.random_series import linear_run

STEPS = [linear_run] * 12


def step(weight=1):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


class RandomGraph:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        side = self.pick(1, 2, 4, 4, 4, 4, 6)
        shape = (
            self.pick(1, 2, side),
            *[self.pick(side, side, 4) for _ in range(self.pick(1, 2, 2, 3, 3, 3, 4))],
        )
        self.b = Builder(shape, opset=self.pick(13, 17, 18, 21), seed=seed)
        self.shapes, self.weights, self.batch = {"x": shape}, {}, shape[0]
        self.shared_inputs = {}
        self.is_quantized = seed % 5 == 4
        current = "x"
        for _ in range(rng.integers(3, 13)):
            source = current if self.chance(0.8) else self.pick(*self.shapes)
            current = self.pick(*STEPS)(self, source, self.shapes[source]) or current
        read = {name for node in self.b.nodes for name in node.input}
        outputs = [
            name for name in self.shapes if name != "x" and (name not in read or self.chance(0.03))
        ]
        self.model = self.b.model(*outputs or [self.b.Relu("x")])
        self.feed = {"x": rng.standard_normal(shape).astype(np.float32)}
        dynamic = [axis for axis in range(len(shape)) if self.chance(0.1 if axis == 1 else 0.4)]
        for axis in dynamic:
            self.model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        self.other_feeds = [
            self._feed_at(shape, dynamic, sizes)
            for sizes in ((1,), (1, 2, 3), (2, 5, 8))
            if dynamic
        ]
        """At sizes that the graph was not built for. Not every graph runs at them."""
        self._feed_shared_inputs()
        indices = [
            tensor for tensor in self.b.initializers if tensor.data_type == TensorProto.INT64
        ]
        if indices and self.chance(0.15):
            self._make_overridable(self.pick(*indices))

    def _feed_at(self, shape, dynamic, sizes):
        shape = [self.pick(*sizes) if axis in dynamic else size for axis, size in enumerate(shape)]
        return {"x": self.rng.standard_normal(shape).astype(np.float32)}

    def _feed_shared_inputs(self):
        """Feed each at full size, and once more with one row, which then broadcasts."""
        shapes = self.shared_inputs.items()
        full = {name: self.b.normal(*shape) for name, shape in shapes}
        for feed in (self.feed, *self.other_feeds):
            feed.update(full)
        if full:
            self.other_feeds.append(self.feed | {name: rows[:1] for name, rows in full.items()})

    def _make_overridable(self, tensor):
        self.model.graph.input.append(self.b.info(tensor.name, tensor.dims, np.int64))
        default = numpy_helper.to_array(tensor)
        for other in (np.flip(default), default + 1, default // 2):
            self.other_feeds.append({**self.feed, tensor.name: np.array(other)})

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def made(self, name, shape):
        self.shapes[name] = tuple(map(int, shape))
        return name

    def weight(self, *shape):
        if self.is_quantized and self.chance(0.7):
            return self._quantized_weight(shape)
        if shape not in self.weights or self.chance(0.7):
            self.weights[shape] = self.b.constant(
                self.b.normal(*shape, scale=1.5 / math.sqrt(math.prod(shape) / min(shape[:2])))
            )
        return self.b.Identity(self.weights[shape]) if self.chance(0.1) else self.weights[shape]

    def _quantized_weight(self, shape):
        axis = self.pick(0, 0, 0, 1, 1, None)
        if self.chance(0.3):
            steps = self.b.floats(
                self.rng.uniform(0.005, 0.02, () if axis is None else shape[axis])
            )
            grid = self.b.constant(steps), self.b.constant(np.zeros(steps.shape, np.int8))
            levels = self.b.QuantizeLinear(self.b.normal(*shape), *grid, axis=axis or 0)
            levels = (
                self.b.Clip(levels, np.int8(-127), np.int8(127)) if self.chance(0.5) else levels
            )
            return self.b.DequantizeLinear(levels, *grid, axis=axis or 0)
        zeros = self.rng.integers(100, 150, () if axis is None else shape[axis])
        unsigned = {"low": 0, "high": 255, "dtype": np.uint8, "zero": zeros}
        return self.b.dequantized(*shape, axis=axis, **self.pick({}, {}, {"low": -128}, unsigned))

    def axis(self, shape, first=0):
        axis = int(self.rng.integers(first, len(shape)))
        return axis, axis - len(shape) if self.chance(0.5) else axis

    def with_axes(self, kind, x, axes, since, **attributes):
        if self.b.opset >= since:
            return getattr(self.b, kind)(x, ints(*axes), **attributes)
        return getattr(self.b, kind)(x, axes=axes, **attributes)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


@step(9)
def batch_norm(g, x, shape):
    if len(shape) < 2:
        return None
    gamma = g.rng.uniform(0.4, 1.6, shape[1])
    if g.chance(0.4):
        gamma[g.rng.integers(shape[1])] = g.pick(-1, -0.5, -2, 0, 1e-9, 1e-3, 8)
    return g.made(g.b.bn(x, shape[1], gamma), shape)


@step(6)
def conv(g, x, shape, same_size=False):
    if len(shape) < 3:
        return None
    group = g.pick(*[n for n in (1, 1, 2, shape[1]) if shape[1] % n == 0])
    gives = shape[1] if same_size or g.chance(0.7) else group * g.pick(1, 2, 3)
    kernel = [g.pick(1, 1, 2, 3, 3) for _ in shape[2:]]
    dilations = [g.pick(1, 1, 1, 2) for _ in kernel]
    strides = [1 if same_size else g.pick(1, 1, 2) for _ in kernel]
    reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
    begins = [g.pick(r // 2, r // 2, 0, r) for r in reach]
    ends = [r - begin for r, begin in zip(reach, begins, strict=True)]
    padding = {"pads": begins + ends}
    if (
        not same_size
        and g.chance(0.5)
        and all(r < size for r, size in zip(reach, shape[2:], strict=True))
    ):
        padding, lost = g.pick({}, {"auto_pad": "VALID"}), reach
    else:
        lost = [0] * len(kernel)
        if max(dilations) == 1 and g.chance(0.2):
            padding = {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    operands = [g.weight(gives, shape[1] // group, *kernel), *[g.b.normal(gives)] * g.pick(0, 1)]
    sizes = [
        (size - gone - 1) // stride + 1
        for size, gone, stride in zip(shape[2:], lost, strides, strict=True)
    ]
    y = g.b.Conv(x, *operands, group=group, strides=strides, dilations=dilations, **padding)
    return g.made(y, (shape[0], gives, *sizes))


@step()
def conv_transpose(g, x, shape):
    if len(shape) < 3 or math.prod(shape) > 600:
        return None
    group, kernel, stride = (
        g.pick(*[n for n in (1, 2) if shape[1] % n == 0]),
        g.pick(1, 2),
        g.pick(1, 1, 2),
    )
    gives, spatial = group * g.pick(1, 2, 4), len(shape) - 2
    operands = [
        g.weight(shape[1], gives // group, *[kernel] * spatial),
        *[g.b.normal(gives)] * g.pick(0, 1),
    ]
    y = g.b.ConvTranspose(x, *operands, group=group, strides=[stride] * spatial)
    return g.made(y, (shape[0], gives, *((size - 1) * stride + kernel for size in shape[2:])))


@step(4)
def linear(g, x, shape, same_size=False):
    gives = shape[-1] if same_size or g.chance(0.6) else g.pick(1, 3, 4)
    if len(shape) == 2 and g.chance(0.7):
        flip_x, flip_w = not same_size and g.chance(0.25), g.chance(0.5)
        rows, takes = shape[::-1] if flip_x else shape
        bias = g.pick(
            [], [g.b.normal(gives)], [g.b.normal(1)], [g.b.normal(rows, 1)], [g.b.normal(1, gives)]
        )
        factors = {
            "alpha": g.pick(1.0, 0.5),
            "beta": g.pick(1.0, 2.0, 0.0),
            "transA": flip_x,
            "transB": flip_w,
        }
        weight = g.weight(*((gives, takes) if flip_w else (takes, gives)))
        if not same_size and g.chance(0.15):  # the weight on the left
            factors |= {"transA": not flip_w, "transB": not flip_x}
            return g.made(g.b.Gemm(weight, x, g.b.normal(gives, 1), **factors), (gives, rows))
        return g.made(g.b.Gemm(x, weight, *bias, **factors), (rows, gives))
    if len(shape) > 1 and not same_size and g.chance(0.2):
        return g.made(g.b.MatMul(g.weight(gives, shape[-2]), x), (*shape[:-2], gives, shape[-1]))
    y = g.b.MatMul(x, g.weight(shape[-1], gives))
    return g.made(g.b.Add(y, g.b.normal(gives)) if g.chance(0.5) else y, (*shape[:-1], gives))


@step(2)
def dead_weights(g, x, shape):
    """A layer with some tiny weights, and one dead channel that a later factor may revive."""
    size = shape[-1]
    weight, bias, factor = g.b.normal(size, size), g.b.normal(size), np.ones(size)
    weight[g.rng.random(weight.shape) < 0.3] *= np.float32(g.pick(1e-22, 1e-30, 1e-40))
    weight[:, 0], bias[0], factor[0] = (
        g.b.normal(size, scale=1e-25),
        g.pick(0, 1e-25),
        g.pick(1, 1e25),
    )
    y = g.pick(g.b.Relu, g.b.Tanh)(g.b.Add(g.b.MatMul(x, weight), bias))
    return g.made(g.b.Mul(y, g.b.floats(factor)), shape)


@step(3)
def arithmetic(g, x, shape):
    axis, _ = g.axis(shape)
    sizes = g.pick(
        (),
        (shape[axis], *[1] * (len(shape) - axis - 1)),
        shape[1:2] + (1,) * (len(shape) - 2),
        shape[1:],
    )
    for _ in range(g.pick(1, 1, 2, 4)):
        kind, number = (
            g.pick("Mul", "Add", "Sub", "Div"),
            g.b.floats(g.rng.uniform(0.5, 2, sizes) * g.pick(1, 1, -1)),
        )
        x = getattr(g.b, kind)(*((number, x) if kind != "Div" and g.chance(0.3) else (x, number)))
        x = g.b.Identity(x) if g.chance(0.15) else x
    return g.made(x, shape)


@step()
def normalised_input(g, x, shape):
    """A scale and a shift before a layer. Where that pads with zeros, only the scale can go."""
    y = g.b.Div(g.b.Sub(g.b.Tanh(x), g.b.floats(0.4)), g.b.floats(g.pick(0.2, -3)))
    return conv(g, y, shape, same_size=True) or g.made(y, shape)


@step(4)
def pointwise(g, x, shape):
    b = g.b
    options = [
        b.Relu,
        b.Relu,
        b.LeakyRelu,
        b.Identity,
        b.Dropout,
        b.Tanh,
        b.Abs,
        lambda x: b.Clip(x, b.floats(0)),
    ]
    options += [
        lambda x: b.Clip(x, b.floats(0), b.floats(1)),
        lambda x: b.PRelu(x, b.normal(shape[-1])),
    ]
    options += [lambda x: b.Cast(b.Cast(x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT)]
    return g.made(g.pick(*options)(x), shape)


@step(2)
def hard_swish(g, x, shape):
    """In many spellings, some of them near misses. Later steps may read the gate."""
    b = g.b

    def number(value):
        return b.floats([value] if g.chance(0.3) else value)

    def either_way(operator, *operands):
        y = operator(*g.pick(operands, operands[::-1]))
        return b.Identity(y) if g.chance(0.15) else y

    def sixth(y):
        return (
            b.Div(y, number(6))
            if g.chance(0.5)
            else either_way(b.Mul, y, number(g.pick(1 / 6, 1 / 6, 0.17)))
        )

    if g.chance(0.2):
        return g.made(
            either_way(b.Mul, x, b.HardSigmoid(x, alpha=g.pick(1 / 6, 1 / 6, 0.2))), shape
        )
    shifted, top = either_way(b.Add, x, number(3)), g.pick(6, 6, 6, 6, 4)
    gate = (
        b.Clip(shifted, b.floats(0), b.floats(top))
        if g.chance(0.7)
        else b.Min(b.Relu(shifted), number(top))
    )
    g.made(gate, shape)
    place = g.pick("x", "gate", "product")
    y = either_way(b.Mul, sixth(x) if place == "x" else x, sixth(gate) if place == "gate" else gate)
    return g.made(sixth(y) if place == "product" else y, shape)


@step(3)
def add(g, x, shape):
    fitting = [
        n
        for n, s in g.shapes.items()
        if len(s) <= len(shape)
        and all(a in (1, b) for a, b in zip(s[::-1], shape[::-1], strict=False))
    ]
    kind, other = g.pick("Add", "Add", "Sub", "Sum", "Mean"), g.pick(*fitting)
    if (
        kind == "Mean" and g.shapes[other] != shape
    ):  # ONNX Runtime's Mean mishandles some broadcasts
        kind = "Sum"
    return g.made(getattr(g.b, kind)(*g.pick((x, other), (other, x))), shape)


@step()
def unlike_broadcast(g, x, shape):
    """Two dynamic sizes broadcast, and the result is reshaped by the one that may be 1."""
    if len(shape) < 3:
        return None
    b = g.b
    shared = b.input(b.fresh("shared"), (b.fresh("rows"), *shape[1:]))
    g.shared_inputs[shared] = shape
    if g.chance(0.25):
        y = b.Expand(b.Tanh(shared), b.Shape(x))
    else:
        y = g.pick(b.Add, b.Mul, b.Max, b.Sum)(*g.pick((shared, x), (shared, x), (x, shared)))
    sizes = b.Concat(b.Gather(b.Shape(shared), ints(0)), ints(shape[1], -1), axis=0)
    y = b.Reshape(b.bn(y, shape[1]), sizes)
    y = b.Conv(y, g.weight(4, shape[1], 1))
    return g.made(y, (shape[0], 4, math.prod(shape[2:])))


@step(3)
def branches(g, x, shape):
    total = None
    for _ in range(g.pick(2, 3, 4)):
        y = (
            x
            if g.chance(0.3)
            else (conv if len(shape) > 2 and g.chance(0.85) else linear)(
                g, x, shape, same_size=True
            )
        )
        y = g.pick(batch_norm, batch_norm, arithmetic, lambda *_: None)(g, y, shape) or y
        total = (
            y
            if total is None
            else g.made(getattr(g.b, g.pick("Add", "Add", "Sub"))(total, y), shape)
        )
        if g.chance(0.15):
            total = g.pick(batch_norm, arithmetic, add)(g, total, shape) or total
    return total


@step(2)
def pre_activation(g, x, shape):
    layer = conv if len(shape) > 2 else linear
    for _ in range(g.pick(1, 2, 3)):
        y = g.made(g.b.Relu(batch_norm(g, x, shape) or x), shape)
        x = g.made(g.b.Add(x, layer(g, y, shape, same_size=True)), shape)
    return x


@step(2)
def concat(g, x, shape):
    axis, spelled = g.axis(shape)
    fitting = [
        n
        for n, s in g.shapes.items()
        if len(s) == len(shape) and resized(s, axis, 0) == resized(shape, axis, 0)
    ]
    parts = list(g.rng.permutation([x, *(g.pick(*fitting) for _ in range(g.pick(1, 1, 2)))]))
    return g.made(
        g.b.Concat(*map(str, parts), axis=spelled),
        resized(shape, axis, sum(g.shapes[n][axis] for n in parts)),
    )


@step(2)
def cut(g, x, shape):
    axis, spelled = g.axis(shape)
    size = shape[axis]
    if size > 1 and g.chance(0.4):
        first = int(g.rng.integers(1, size))
        if g.chance(0.5):
            parts = g.b.Split(x, ints(first, size - first), axis=spelled, outputs=2)
        else:
            parts = [
                g.b.Slice(x, ints(start), ints(end), ints(spelled))
                for start, end in ((0, first), (first, 9999))
            ]
        g.made(parts[0], resized(shape, axis, first))
        return g.made(parts[1], resized(shape, axis, size - first))
    if g.chance(0.5):
        start, end, stride = g.pick((0, 9999, 2), (-1, -9999, -1), (size // 2, size, 1))
        y = g.b.Slice(x, ints(start), ints(end), ints(spelled), ints(stride))
        return g.made(y, resized(shape, axis, len(range(size)[start:end:stride])))
    indices = g.rng.integers(
        -size, size, g.pick((3,), (size,), (2, 2), () if len(shape) > 1 else (1,))
    )
    return g.made(
        g.b.Gather(x, np.asarray(indices), axis=spelled),
        shape[:axis] + np.shape(indices) + shape[axis + 1 :],
    )


@step(4)
def rearrange(g, x, shape):
    axis, spelled = g.axis(shape)
    choice = g.rng.integers(6)
    if choice <= 1:
        order = [int(n) for n in g.rng.permutation(len(shape))]
        return g.made(g.b.Transpose(x, perm=order), [shape[n] for n in order])
    if choice == 2:
        return g.made(g.b.Flatten(x, axis=axis), (math.prod(shape[:axis]), math.prod(shape[axis:])))
    if choice == 3 and len(shape) > 1 and shape[axis] == 1:
        return g.made(g.b.Squeeze(x, ints(spelled)), shape[:axis] + shape[axis + 1 :])
    if choice == 3 and len(shape) < 5:
        return g.made(g.b.Unsqueeze(x, ints(axis)), (*shape[:axis], 1, *shape[axis:]))
    twins = [name for name, other in g.shapes.items() if math.prod(other) == math.prod(shape)]
    if choice == 4:
        twin = g.pick(*twins)
        return g.made(g.b.Reshape(x, g.b.Shape(twin)), g.shapes[twin])
    rest = math.prod(shape[axis:])
    factor = g.pick(*[n for n in (1, 2, 3, 4) if rest % n == 0])
    return g.made(
        g.b.Reshape(x, ints(*[0] * axis, factor, -1)), (*shape[:axis], factor, rest // factor)
    )


@step(2)
def pool(g, x, shape):
    spatial = len(shape) - 2
    if spatial < 1 or g.chance(0.3):
        axis, spelled = g.axis(shape)
        kind, keep = (
            g.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"),
            len(shape) == 1 or g.chance(0.5),
        )
        y = g.with_axes(kind, x, [spelled], 13 if kind == "ReduceSum" else 18, keepdims=keep)
        return g.made(y, shape[:axis] + (1,) * keep + shape[axis + 1 :])
    if spatial > 3 or min(shape[2:]) < 2 or g.chance(0.25):
        return (
            g.made(g.pick(g.b.GlobalAveragePool, g.b.GlobalMaxPool)(x), shape[:2] + (1,) * spatial)
            if spatial <= 3
            else None
        )
    pad, stride = g.pick(0, 1), g.pick(1, 1, 2)
    dilation = g.pick(1, 1, 2, 3) if g.b.opset >= 19 and min(shape[2:]) > 3 else 1
    window = {
        "kernel_shape": [2] * spatial,
        "pads": [pad] * 2 * spatial,
        "strides": [stride] * spatial,
    }
    window |= {"dilations": [dilation] * spatial} if dilation > 1 else {}
    y = (
        g.b.MaxPool(x, **window)
        if g.chance(0.5)
        else g.b.AveragePool(x, count_include_pad=g.pick(0, 1), **window)
    )
    return g.made(
        y, (*shape[:2], *((size + 2 * pad - dilation - 1) // stride + 1 for size in shape[2:]))
    )


@step(2)
def enlarge(g, x, shape):
    axis, _ = g.axis(shape)
    if math.prod(shape) > 600:
        return None
    if g.chance(0.6):
        pads = [int(n == axis) for n in range(len(shape))]
        mode = g.pick("constant", "constant", "edge", "reflect" if shape[axis] > 1 else "edge")
        fill = [g.b.floats(g.pick(0, 0, 1.5))] if mode == "constant" and g.chance(0.5) else []
        return g.made(
            g.b.Pad(x, ints(*pads, *pads), *fill, mode=mode), resized(shape, axis, shape[axis] + 2)
        )
    mode = g.pick("linear", "cubic") if len(shape) == 4 and axis > 1 else "nearest"
    larger = resized(shape, axis, 2 * shape[axis])
    target = (
        [np.float32(resized([1] * len(shape), axis, 2))] if g.chance(0.5) else ["", ints(*larger)]
    )
    return g.made(g.b.Resize(x, "", *target, mode=mode), larger)


@step(3)
def shuffle(g, x, shape):
    if len(shape) != 4:
        return None
    batch, channels, height, width = shape
    if height % 2 == width % 2 == 0 and (channels % 4 or g.chance(0.5)):
        return g.made(
            g.b.SpaceToDepth(x, blocksize=2), (batch, 4 * channels, height // 2, width // 2)
        )
    if channels % 4 or g.chance(0.5):
        x, channels = g.made(g.b.Conv(x, g.weight(8, channels, 1, 1)), (batch, 8, height, width)), 8
    y = g.b.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD"))
    return g.made(y, (batch, channels // 4, 2 * height, 2 * width))


@step(2)
def recurrent(g, x, shape):
    if len(shape) != 3:
        return None
    if g.chance(0.7):
        shape = shape[2], shape[0], shape[1]
        x = g.made(g.b.Transpose(x, perm=[2, 0, 1]), shape)
    kind, direction = g.pick(*GATES), g.pick("forward", "reverse", "bidirectional")
    directions, rows = 1 + (direction == "bidirectional"), 4 * GATES[kind]
    operands = [g.b.normal(directions, rows, size, scale=0.2) for size in (shape[2], 4)]
    operands += [g.b.normal(directions, 2 * rows)] * g.pick(0, 1)
    options = {"linear_before_reset": g.pick(0, 1)} if kind == "GRU" else g.pick({}, {"clip": 0.8})
    y, last = getattr(g.b, kind)(
        x, *operands, hidden_size=4, direction=direction, outputs=2, **options
    )
    g.made(last, (directions, shape[1], 4))
    return g.made(y, (shape[0], directions, shape[1], 4))


@step()
def embedding(g, _x, _shape):
    """The indices come from the input, where no rounding moves them. The table may be shared."""
    *shape, rows = g.shapes["x"]
    y = g.b.Gather(
        g.weight(max(rows, 8) if g.chance(0.7) else rows, 4), g.b.ArgMax("x", axis=-1, keepdims=0)
    )
    return g.made(y, (*shape, 4))
