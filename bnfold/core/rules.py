"""One local rule per op: given the change on some of a node's values, what the others must get.

A rule returns its options, best first, or raises `Blocked`. It never edits anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnfold.core import ops
from bnfold.core.arrays import (
    ONE,
    ZERO,
    Array,
    compact,
    is_vector,
    move_axes,
    same,
    size_on,
    varying_axes,
    with_rank,
)
from bnfold.core.graph import Node, Value
from bnfold.core.layer import BiasSlot, Form, Layer
from bnfold.core.reasons import Reason
from bnfold.core.reshape import reshape_change

Option = list[tuple[Value, Array]]
_LOOK_BACK = 8


@dataclass(slots=True)
class Changes:
    """A scale (`new = change * old`) or a shift (`new = old + change`) for each value reached."""

    is_scale: bool
    inverse: bool = False
    """If true, a scale means `old = change * new`. Forward folds use this, so that readers need not divide."""
    of: dict[Value, Array] = field(default_factory=dict)

    @property
    def neutral(self) -> Array:
        return ONE if self.is_scale else ZERO


def absorbs(node: Node, changes: Changes) -> bool:
    """Whether the node can take the change into its own weights, so that the flood stops there."""
    op = node.op
    if isinstance(op, ops.Affine):
        return op.holds in (ops.Holds.BOTH, ops.Holds.SCALE) or (
            op.holds is ops.Holds.SHIFT and not changes.is_scale
        )
    return isinstance(op, Layer)


def check_absorber(node: Node, value: Value, changes: Changes) -> None:
    op = node.op
    change = changes.of[value]
    is_input = value.producer is not node
    if isinstance(op, Layer):
        is_state = not is_input or value in node.inputs[1:]
        if (op.form is Form.RECURRENT and is_state) or (op.form is Form.TABLE and is_input):
            raise node.blocked(Reason.NONLINEAR)
        channels = (op.in_axis, op.in_channels) if is_input else (op.out_axis, op.out_channels)
        if is_input and op.grid:
            raise node.blocked(Reason.QUANTIZED_INPUT)
        if not is_vector(change, *channels):
            raise node.blocked(Reason.OTHER_AXIS)
        if not changes.is_scale and is_input and op.sees_zeros:
            raise node.blocked(Reason.ZERO_PADDING)
        if not changes.is_scale and op.bias_slot is BiasSlot.NONE:
            raise node.blocked(Reason.NO_GAIN)
    elif isinstance(op, ops.Affine):
        if op.holds is ops.Holds.SCALE and not changes.is_scale:
            raise node.blocked(Reason.NO_GAIN)
        if op.holds is ops.Holds.SCALE and any(
            size_on(op.scale, axis) == 1 for axis in varying_axes(change)
        ):
            raise node.blocked(Reason.OTHER_AXIS)
        if op.channels is not None and not is_vector(change, *op.channels):
            raise node.blocked(Reason.OTHER_AXIS)
        if op.channels is None and any(
            value.size_on(axis) is None for axis in varying_axes(change)
        ):
            raise node.blocked(Reason.UNKNOWN_SHAPE)


def has_choice(node: Node, changes: Changes) -> bool:
    """Whether the node's rule may have several options. The flood visits such nodes last, when more is known."""
    op = node.op
    return isinstance(op, ops.Concat | ops.Split | ops.Take) or (
        isinstance(op, ops.Sum) and not changes.is_scale
    )


def options(node: Node, changes: Changes) -> list[Option]:
    return _RULES[type(node.op)](node, node.op, changes)


def _across(
    node: Node,
    changes: Changes,
    forward: Callable[[Array], Array],
    backward: Callable[[Array], Array],
) -> list[Option]:
    source = node.inputs[0]
    result = node.outputs[0]
    if source in changes.of:
        return [[(result, forward(changes.of[source]))]]
    return [[(source, backward(changes.of[result]))]]


def _through(node: Node, op: ops.Pass, changes: Changes, change: Array, forward: bool) -> Array:
    if not changes.is_scale and op.stops_shift is not None and change.any():
        raise node.blocked(op.stops_shift)
    if changes.is_scale and op.positive_only and (change < 0).any():
        raise node.blocked(Reason.NEGATIVE_SCALE)
    if not forward:
        if any(size_on(change, axis) > 1 for axis in op.adds):
            raise node.blocked(Reason.OTHER_AXIS)
        change = move_axes(change, op.adds, op.drops)
    if op.mixes is None and change.size > 1:
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    if any(size_on(change, axis) > 1 for axis in (*(op.mixes or ()), *op.drops)):
        raise node.blocked(Reason.OTHER_AXIS)
    return move_axes(change, op.drops, op.adds) if forward else change


def _pass(node: Node, op: ops.Pass, changes: Changes) -> list[Option]:
    return _across(
        node,
        changes,
        lambda change: _through(node, op, changes, change, True),
        lambda change: _through(node, op, changes, change, False),
    )


def _affine(node: Node, op: ops.Affine, changes: Changes) -> list[Option]:
    if changes.is_scale:
        if op.holds is ops.Holds.NOTHING and op.shift.any():
            raise node.blocked(Reason.DYNAMIC_WEIGHTS)
        scale = _first_change([*node.inputs, *node.outputs], changes)
        if (
            op.holds is ops.Holds.SHIFT
            and op.channels is not None
            and not is_vector(scale, *op.channels)
        ):
            raise node.blocked(Reason.OTHER_AXIS)
        return _pass(node, ops.IDENTITY, changes)
    if (
        node.inputs[0] not in changes.of
        and np.abs(op.scale).min() * node.inputs[0].precision.max_divisor < 1
    ):
        raise node.blocked(Reason.ILL_CONDITIONED)
    return _across(
        node,
        changes,
        lambda shift: compact(shift * op.scale),
        lambda shift: compact(shift / op.scale),
    )


def _permute(node: Node, op: ops.Permute, changes: Changes) -> list[Option]:
    def permuted(change: Array, order: Sequence[int]) -> Array:
        if change.ndim > len(order):
            raise node.blocked(Reason.OTHER_AXIS)
        return compact(with_rank(change, len(order)).transpose(order))

    inverse = [op.order.index(axis) for axis in range(len(op.order))]
    return _across(
        node,
        changes,
        lambda change: permuted(change, op.order),
        lambda change: permuted(change, inverse),
    )


def _reshape(node: Node, _op: ops.Reshape, changes: Changes) -> list[Option]:
    def reshaped(change: Array, source: Value, target: Value) -> Array:
        result = reshape_change(change, source.shape, target.shape)
        if result is None:
            raise node.blocked(Reason.UNKNOWN_SHAPE)
        return result

    before = node.inputs[0]
    after = node.outputs[0]
    return _across(
        node, changes, lambda c: reshaped(c, before, after), lambda c: reshaped(c, after, before)
    )


def _shuffle(node: Node, op: ops.Shuffle, changes: Changes) -> list[Option]:
    count = op.block**2

    def to_depth(change: Array) -> Array:
        if not {-2, -1}.isdisjoint(varying_axes(change)):
            raise node.blocked(Reason.OTHER_AXIS)
        if size_on(change, -3) == 1:
            return change
        return change.repeat(count, -3) if op.adjacent else np.concatenate([change] * count, -3)

    def to_space(change: Array) -> Array:
        size = size_on(change, -3)
        picked = change
        if size > 1:
            picked = compact(
                change.take(range(0, size, count) if op.adjacent else range(size // count), -3)
            )
        if not same(
            to_depth(picked), change
        ):  # the pixels of one square would need different changes
            raise node.blocked(Reason.OTHER_AXIS)
        return picked

    return _across(node, changes, *((to_space, to_depth) if op.to_space else (to_depth, to_space)))


def _join(node: Node, op: ops.Concat | ops.Split, changes: Changes) -> list[Option]:
    parts, whole = (
        (node.inputs, node.outputs[0])
        if isinstance(op, ops.Concat)
        else (node.outputs, node.inputs[0])
    )
    lead = changes.of[whole] if whole in changes.of else _first_change(parts, changes)
    found: list[Option] = []
    if size_on(lead, op.axis) == 1:
        found.append([(value, lead) for value in (whole, *parts)])
        if whole in changes.of:
            return found
    sizes = [size for part in parts if (size := part.size_on(op.axis)) is not None]
    if len(sizes) < len(parts):
        if not found:
            raise node.blocked(Reason.UNKNOWN_SHAPE)
        return found
    if whole in changes.of:
        if size_on(lead, op.axis) != sum(sizes):
            raise node.blocked(Reason.OTHER_AXIS)
        pieces = np.split(lead, np.cumsum(sizes[:-1]), op.axis)
        return [
            [
                (part, compact(piece) if piece.size else changes.neutral)
                for part, piece in zip(parts, pieces, strict=True)
            ]
        ]
    pieces = [changes.of.get(part, changes.neutral) for part in parts]
    joined = _concatenate(node, pieces, sizes, op.axis)
    piecewise = [*zip(parts, pieces, strict=True), (whole, joined)]
    return [piecewise, *found] if lead.size == 1 else [*found, piecewise]


def _first_change(values: Sequence[Value], changes: Changes) -> Array:
    return next(
        change
        for value in values
        if (change := changes.of.get(value, changes.neutral)) is not changes.neutral
    )


def _spread(node: Node, arrays: Sequence[Array], axis: int) -> list[int]:
    """The shape that holds all of `arrays`, leaving out their sizes on `axis`."""
    rank = max(-axis, *(array.ndim for array in arrays))
    shapes = [list(with_rank(array, rank).shape) for array in arrays]
    for shape in shapes:
        shape[axis] = 1
    try:
        return list(np.broadcast_shapes(*shapes))
    except ValueError:
        raise node.blocked(Reason.CONFLICT) from None


def _concatenate(node: Node, pieces: Sequence[Array], sizes: Sequence[int], axis: int) -> Array:
    shape = _spread(node, pieces, axis)
    full = []
    for piece, size in zip(pieces, sizes, strict=True):
        shape[axis] = size
        full.append(np.broadcast_to(piece, shape))
    return compact(np.concatenate(full, axis))


def _take(node: Node, op: ops.Take, changes: Changes) -> list[Option]:
    source = node.inputs[0]
    result = node.outputs[0]
    if source in changes.of:
        change = changes.of[source]
        if size_on(change, op.axis) > 1:
            change = compact(change.take(op.indices, op.axis))
        return [[(result, _through(node, op.then, changes, change, True))]]
    # Going backward, combine the changes of all known slices of the source, since slices often meet again.
    taken = [
        (
            other.op.indices,
            _through(other, other.op.then, changes, changes.of[other.outputs[0]], False),
        )
        for other in (node, *source.readers)
        if isinstance(other.op, ops.Take)
        and other.op.axis == op.axis
        and other.outputs[0] in changes.of
    ]
    own = taken[0][1]
    found: list[Option] = [[(source, own)]] if size_on(own, op.axis) == 1 else []
    length = source.size_on(op.axis)
    if length is not None:
        shape = _spread(node, [change for _, change in taken], op.axis)
        shape[op.axis] = length
        filled = np.full(shape, changes.neutral)
        for indices, change in taken:
            filled.swapaxes(op.axis, -1)[..., indices] = with_rank(change, filled.ndim).swapaxes(
                op.axis, -1
            )
        # A repeated index may have got two different changes. Reading the result back exposes that conflict.
        read_back = _through(
            node, op.then, changes, compact(filled.take(op.indices, op.axis)), True
        )
        found.append([(source, compact(filled)), (result, read_back)])
    if not found:
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    return found


def _sum(node: Node, op: ops.Sum, changes: Changes) -> list[Option]:
    ports = [*node.inputs, node.outputs[0]]
    if changes.is_scale:
        scale = _first_change(ports, changes)
        return [[(value, scale) for value in ports]]
    # The shifts must satisfy sum(weight * shift) = 0, with the output at weight -1.
    weights: dict[Value, float] = {}
    for value, weight in zip(ports, (*op.weights, -1.0), strict=True):
        weights[value] = weights.get(value, 0.0) + weight
    terms = [weight * changes.of[value] for value, weight in weights.items() if value in changes.of]
    excess = compact(np.asarray(sum(terms)))
    free = [value for value in weights if value not in changes.of]
    if (np.abs(excess) <= 1e-14 * sum(np.abs(term) for term in terms)).all():
        return [[(value, ZERO) for value in free]]
    takers = [value for value in free if weights[value]]
    if not takers:
        raise node.blocked(Reason.CONFLICT)
    takers.sort(
        key=lambda value: 1 if value.producer is node else 0 if _leads_to_bias(value) else 2
    )
    return [
        [(value, -excess / weights[taker] if value is taker else ZERO) for value in free]
        for taker in takers
    ]


def _leads_to_bias(value: Value) -> bool:
    """Whether a shift sent backward from here would soon reach a bias, with no other reader on the way."""
    for _ in range(_LOOK_BACK):
        node = value.producer
        if node is None or value.pinned or len(value.readers) > 1:
            return False
        if isinstance(node.op, Layer | ops.Affine):
            return True
        if not isinstance(node.op, ops.Pass | ops.Permute | ops.Reshape) or getattr(
            node.op, "stops_shift", None
        ):
            return False
        value = node.inputs[0]
    return False


def _shape_only(node: Node, _op: ops.ShapeOnly, changes: Changes) -> list[Option]:
    return [[(value, changes.neutral) for value in node.outputs]]


def _opaque(node: Node, op: ops.Opaque | ops.Normalize, _changes: Changes) -> list[Option]:
    raise node.blocked(op.reason if isinstance(op, ops.Opaque) else Reason.NONLINEAR)


_RULES: dict[type, Callable[[Node, Any, Changes], list[Option]]] = {
    ops.Affine: _affine,
    ops.Concat: _join,
    ops.Normalize: _opaque,
    ops.Opaque: _opaque,
    ops.Pass: _pass,
    ops.Permute: _permute,
    ops.Reshape: _reshape,
    ops.ShapeOnly: _shape_only,
    ops.Shuffle: _shuffle,
    ops.Split: _join,
    ops.Sum: _sum,
    ops.Take: _take,
}
