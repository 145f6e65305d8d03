"""Find the float32 weights that can become zero. Processors are slow on subnormal numbers, and on such products.

A number under `TINY` goes if all that it can add is lost anyway. Two walks over the graph decide that:

- Forward, each channel's *size* is estimated from the constants before it.
- Backward, each channel gets its *slack*: how far it may move before that outlasts the rounding of a later sum.

After an unknown operator the size is infinite, and before one there is no slack. Neither walk depends on the exact
value of a tiny number, so a second look finds nothing more.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnfold.core import ops
from bnfold.core.arrays import ZERO, Array, along, is_vector, to_vector, varying_axes
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason

TINY = 1e-20
INPUT_SIZE = 1e3
"""The size assumed of a model's inputs."""
LOST = 1e-10
"""The share of a number that is lost beside it. Float32 rounds at 6e-8, so sizes may be 600 times their estimate."""

_CHUNK = 1 << 16
_INFINITE = np.array(np.inf)
_TINY_BITS = np.float32(TINY).view(np.uint32)


class Curve(NamedTuple):
    """A function f of a node's first input, with |f(x)| <= min(slope * |x| + offset, bound)."""

    slope: float = 1.0
    """Also the most by which f magnifies a difference. Infinite if f jumps."""
    offset: float = 0.0
    bound: float = math.inf
    beside: float = 0.0
    """The size of a constant that f in effect adds to x, such as 3 in a hard sigmoid."""
    by_element: bool = True


class Product:
    """The product of a node's two inputs, element by element."""


Behaviour = ops.Op | Curve | Product


def bounded(bound: float) -> Curve:
    """An operator of which only the size of its result is known."""
    return Curve(slope=math.inf, offset=math.inf, bound=bound, by_element=False)


def has_tiny(array: Array) -> bool:
    """Whether a float32 array holds a number under `TINY` other than zero."""
    bits = array.reshape(-1).view(np.uint32)
    for start in range(0, bits.size, _CHUNK):
        doubled = bits[start : start + _CHUNK] << 1  # drops the sign
        doubled -= 1  # zero wraps around to the top
        if doubled.min() < 2 * _TINY_BITS - 1:
            return True
    return False


@dataclass
class Negligible:
    """What one layer can lose."""

    layer: Layer
    sizes: Array
    """Of its input channels."""
    slack: Array
    """Of its output channels."""

    def in_weight(self, weight: Array) -> Array:
        """A mask of the layer's stored weight."""
        mask = np.empty(weight.shape, bool)
        view = _by_output(self.layer, mask)
        groups, _, inputs, taps = view.shape
        # Each weight gets an equal part of its output's slack.
        reach = self.sizes.reshape(groups, 1, inputs, 1) * (inputs * taps * abs(self.layer.gain))
        with np.errstate(all="ignore"):
            for rows, size in _magnitudes(self.layer, weight):
                fits = size * reach < self.slack.reshape(groups, -1, 1, 1)[:, rows]
                view[:, rows] = fits & (size > 0) & (size < np.float32(TINY))
        return mask

    def in_bias(self) -> Array:
        """A mask of the layer's bias."""
        size = np.abs(ZERO if self.layer.bias is None else self.layer.bias)
        axis, count = self.layer.out_axis, self.layer.out_channels
        slack = (
            self.slack.reshape(size.shape)
            if size.size > 1 and is_vector(size, axis, count)
            else self.slack.min()
        )
        return np.asarray((size > 0) & (size < np.minimum(slack, np.float32(TINY))))


class _Rows(NamedTuple):
    """For each output channel of a layer."""

    size: Array
    live_size: Array
    """The size without tiny weights."""
    gain: Array


class Analysis:
    def __init__(
        self, graph: Graph, behaviour: Callable[[Node], Behaviour], given: Callable[[Value], float]
    ) -> None:
        """`given` is the size of a value that no node makes."""
        self._nodes = {node: behaviour(node) for node in graph.nodes}
        self._rows: dict[Node, _Rows] = {}
        self.sizes = {
            v: np.array(given(v)) for node in graph.nodes for v in node.inputs if v.producer is None
        }
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                size = self._size_after(node)
                self.sizes |= dict.fromkeys(node.outputs, np.where(np.isnan(size), np.inf, size))

    def negligible(self) -> Iterator[tuple[Node, Negligible]]:
        """Each float32 layer, except one that is tiny throughout: that is its scale, not a few dead weights."""
        with np.errstate(all="ignore"):
            by_rounding, with_outputs = self._slack(0), self._slack(LOST)
        for node, rows in self._rows.items():
            layer = node.op
            assert isinstance(layer, Layer)
            bias = np.abs(ZERO if layer.bias is None else layer.bias)
            if layer.precision is FLOAT32 and max(rows.live_size.max(), bias.max()) >= TINY:
                strict, loose = (
                    _own_slack(layer, slack[node.outputs[0]])
                    for slack in (by_rounding, with_outputs)
                )
                # A change may reach an output only from a channel whose other weights dwarf it.
                slack = np.maximum(strict, np.minimum(loose, LOST * rows.live_size))
                yield node, Negligible(layer, self._input_sizes(node, layer), slack)

    def _input_sizes(self, node: Node, layer: Layer) -> Array:
        return _per_channel(self.sizes[node.inputs[0]], layer.in_axis, layer.in_channels, np.max)

    def _size_after(self, node: Node) -> Array:
        op, sizes = self._nodes[node], [self.sizes[value] for value in node.inputs]
        match op:
            case Layer():
                rows = self._rows[node] = _measure(op, self._input_sizes(node, op))
                bias = np.abs(ZERO if op.bias is None else op.bias)
                return np.asarray(along(rows.size, op.out_axis) + np.maximum(bias, TINY))
            case ops.Affine():
                size, scale, shift = _aligned(
                    [sizes[0], np.abs(op.scale), np.abs(op.shift)], np.max
                )
                return np.asarray(scale * size + shift)
            case Curve():
                size = sizes[0] if op.by_element else sizes[0].max()
                return np.asarray(np.fmin(op.slope * size + op.offset, op.bound))
            case Product():
                first, second = _aligned(sizes, np.max)
                return np.asarray(first * second)
            case ops.Sum():
                return np.asarray(sum(_aligned(sizes, np.max)))
            case ops.Opaque() | ops.Normalize() | ops.ShapeOnly():
                return _INFINITE
        return (
            sizes[0]
            if _stays_in_place(op, sizes[0])
            else np.array(max(size.max() for size in sizes))
        )

    def _slack(self, at_outputs: float) -> Mapping[Value, Array]:
        # An inner tensor is limited too, even if a later layer would shrink the change: a quantizer may read it.
        slack = {
            value: np.asarray(LOST * np.maximum(size, 1)) for value, size in self.sizes.items()
        }
        slack |= {
            v: np.array(at_outputs if v.pinned is Reason.BOUNDARY else 0.0)
            for v in self.sizes
            if v.pinned
        }
        for node in reversed(self._nodes):
            results = [slack[value] for value in node.outputs] or [ZERO]
            after = (
                results[0]
                if len(results) == 1
                else np.array(min(result.min() for result in results))
            )
            for position, value in enumerate(node.inputs):
                before = self._slack_before(node, position, after)
                before = np.where(np.isnan(before), 0, before)
                if not all(
                    value.size_on(axis) == before.shape[axis] for axis in varying_axes(before)
                ):
                    before = before.min()  # the node may broadcast this input
                slack[value] = np.minimum(*_aligned([slack[value], before], np.min))
        return slack

    def _slack_before(self, node: Node, position: int, after: Array) -> Array:
        op = self._nodes[node]
        match op:
            case Layer():
                by_group = (
                    (_own_slack(op, after) / self._rows[node].gain)
                    .reshape(op.groups, -1)
                    .min(axis=1)
                )
                return along(by_group.repeat(op.in_channels // op.groups), op.in_axis)
            case ops.Affine():
                after, shift, inverse = _aligned(
                    [after, np.abs(op.shift), 1 / np.abs(op.scale)], np.min
                )
                return np.asarray(np.maximum(after, LOST * shift) * inverse)
            case Curve() if position == 0:
                return np.asarray(
                    np.maximum(
                        (after if op.by_element else after.min()) / op.slope, LOST * op.beside
                    )
                )
            case Product():
                inverse = 1 / self.sizes[node.inputs[1 - position]]
                return np.asarray(np.multiply(*_aligned([after, inverse], np.min)) / 2)
            case ops.Sum():
                return after / len(node.inputs)
            case ops.ShapeOnly():
                return _INFINITE
            case Curve() | ops.Opaque() | ops.Normalize():
                return ZERO
        return after if _stays_in_place(op, after) else np.asarray(after.min())


def _own_slack(layer: Layer, after: Array) -> Array:
    """The slack of each output channel, counting what the layer's own bias drowns."""
    bias = np.abs(ZERO if layer.bias is None else layer.bias)
    parts = after, np.where(bias < np.float32(TINY), 0, LOST * bias)
    return np.asarray(
        np.maximum(
            *(_per_channel(part, layer.out_axis, layer.out_channels, np.min) for part in parts)
        )
    )


def _measure(layer: Layer, sizes: Array) -> _Rows:
    """Sizes add as those of independent terms do. Their plain sum would grow tenfold with each layer."""
    squares = np.square(sizes).reshape(layer.groups, -1)
    size, live_size, gain = np.empty((3, layer.groups, layer.out_channels // layer.groups))
    for rows, magnitude in _magnitudes(layer, layer.read_weight()):
        live = np.where(magnitude < np.float32(TINY), 0, magnitude)
        live_size[:, rows] = np.einsum("goik,goik,gi->go", live, live, squares)
        gain[:, rows] = live.sum(axis=(2, 3)) + TINY * live[0, 0].size
        size[:, rows] = live_size[:, rows] + TINY**2 * live.shape[3] * squares.sum(
            axis=1, keepdims=True
        )
    live_size[~np.isfinite(live_size)] = 0
    return _Rows(
        *(abs(layer.gain) * part.ravel() for part in (np.sqrt(size), np.sqrt(live_size), gain))
    )


def _by_output(layer: Layer, weight: Array) -> Array:
    """A view of a weight as (group, output, input, tap)."""
    rows, columns = layer.weight_shape[:2]
    grouped = weight.reshape(layer.groups, rows // layer.groups, columns, -1)
    return grouped.swapaxes(1, 2) if layer.inputs_first else grouped


def _magnitudes(layer: Layer, weight: Array) -> Iterator[tuple[slice, Array]]:
    """A few outputs at a time, so that no float64 copy of the whole weight is made."""
    view = _by_output(layer, weight)
    step = max(1, _CHUNK // view[:, 0].size)
    for start in range(0, view.shape[1], step):
        yield slice(start, start + step), np.abs(view[:, start : start + step].astype(np.float64))


def _per_channel(array: Array, axis: int, count: int, worst: Callable[[Array], Array]) -> Array:
    return to_vector(array if is_vector(array, axis, count) else np.asarray(worst(array)), count)


def _aligned(arrays: Sequence[Array], worst: Callable[[Array], Array]) -> Sequence[Array]:
    """The arrays, or their worst numbers if together they would span more than one axis."""
    spans = {(axis, array.shape[axis]) for array in arrays for axis in varying_axes(array)}
    return arrays if len(spans) <= 1 else [worst(array) for array in arrays]


def _stays_in_place(op: ops.Op, array: Array) -> bool:
    """Whether an operator that moves values keeps them in the channels that `array` tells apart."""
    if not isinstance(op, ops.Pass) or op.mixes is None or op.drops or op.adds:
        return False
    return set(op.mixes).isdisjoint(varying_axes(array))
