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
    """If true, a scale means `old = change * new`, so that a forward fold need not divide."""
    of: dict[Value, Array] = field(default_factory=dict)

    @property
    def neutral(self) -> Array:
        return ONE if self.is_scale else ZERO


def absorbs(node: Node, changes: Changes) -> bool:
    """Whether the node can take the change into its own weights, so that the flood stops there."""
    op = node.op
    if not isinstance(op, ops.Affine):
        return isinstance(op, Layer)
    if op.holds is ops.Holds.SHIFT:
        return not changes.is_scale
    return op.holds is not ops.Holds.NOTHING


def check_absorber(node: Node, value: Value, changes: Changes) -> None:
    """Raise `Blocked` unless a node that absorbs changes can take this one, on this value."""
    if isinstance(node.op, Layer):
        _check_layer(node, node.op, value, changes)
    elif isinstance(node.op, ops.Affine):
        _check_affine(node, node.op, value, changes)


def _check_layer(node: Node, layer: Layer, value: Value, changes: Changes) -> None:
    change = changes.of[value]
    is_input = value.producer is not node
    is_state = not is_input or value in node.inputs[1:]
    if (layer.form is Form.RECURRENT and is_state) or (layer.form is Form.TABLE and is_input):
        raise node.blocked(Reason.NONLINEAR)
    if is_input and layer.grid:
        raise node.blocked(Reason.QUANTIZED_INPUT)
    if is_input and not is_vector(change, layer.in_axis, layer.in_channels):
        raise node.blocked(Reason.OTHER_AXIS)
    if not is_input and not is_vector(change, layer.out_axis, layer.out_channels):
        raise node.blocked(Reason.OTHER_AXIS)
    if changes.is_scale:
        return
    if is_input and layer.sees_zeros:
        raise node.blocked(Reason.ZERO_PADDING)
    if layer.bias_slot is BiasSlot.NONE:
        raise node.blocked(Reason.NO_GAIN)


def _check_affine(node: Node, op: ops.Affine, value: Value, changes: Changes) -> None:
    change = changes.of[value]
    axes = varying_axes(change)
    if op.holds is ops.Holds.SCALE:
        if not changes.is_scale:
            raise node.blocked(Reason.NO_GAIN)
        if any(size_on(op.scale, axis) == 1 for axis in axes):
            raise node.blocked(Reason.OTHER_AXIS)
    if op.channels is not None and not is_vector(change, *op.channels):
        raise node.blocked(Reason.OTHER_AXIS)
    if op.channels is None and any(value.size_on(axis) is None for axis in axes):
        raise node.blocked(Reason.UNKNOWN_SHAPE)


def has_choice(node: Node, changes: Changes) -> bool:
    """Whether the rule may have several options. Such nodes wait until more is known."""
    op = node.op
    if isinstance(op, ops.Sum):
        return not changes.is_scale
    return isinstance(op, ops.Concat | ops.Split | ops.Take)


def options(node: Node, changes: Changes) -> list[Option]:
    """The ways to carry the changes across a node, best first. Raises `Blocked` if none."""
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
        must_stay_vector = op.holds is ops.Holds.SHIFT
        if must_stay_vector and op.channels and not is_vector(scale, *op.channels):
            raise node.blocked(Reason.OTHER_AXIS)
        return _pass(node, ops.IDENTITY, changes)
    source = node.inputs[0]
    goes_backward = source not in changes.of
    if goes_backward and np.abs(op.scale).min() * source.precision.max_divisor < 1:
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
        if op.adjacent:
            return change.repeat(count, -3)
        return np.concatenate([change] * count, -3)

    def to_space(change: Array) -> Array:
        size = size_on(change, -3)
        picked = change
        if size > 1:
            firsts = range(0, size, count) if op.adjacent else range(size // count)
            picked = compact(change.take(firsts, -3))
        # All the pixels of one square must need the same change.
        if not same(to_depth(picked), change):
            raise node.blocked(Reason.OTHER_AXIS)
        return picked

    if op.to_space:
        return _across(node, changes, to_space, to_depth)
    return _across(node, changes, to_depth, to_space)


def _concat(node: Node, op: ops.Concat, changes: Changes) -> list[Option]:
    return _parts_and_whole(node, node.inputs, node.outputs[0], op.axis, changes)


def _split(node: Node, op: ops.Split, changes: Changes) -> list[Option]:
    return _parts_and_whole(node, node.outputs, node.inputs[0], op.axis, changes)


def _parts_and_whole(
    node: Node, parts: list[Value], whole: Value, axis: int, changes: Changes
) -> list[Option]:
    """Either everything gets the same change, or each part gets its own piece of the whole's."""
    known = changes.of[whole] if whole in changes.of else _first_change(parts, changes)
    uniform: list[Option] = []
    if size_on(known, axis) == 1:
        uniform.append([(value, known) for value in (whole, *parts)])
        if whole in changes.of:
            return uniform
    maybe_sizes = [part.size_on(axis) for part in parts]
    sizes = [size for size in maybe_sizes if size is not None]
    if len(sizes) < len(parts):
        if not uniform:
            raise node.blocked(Reason.UNKNOWN_SHAPE)
        return uniform
    if whole in changes.of:
        if size_on(known, axis) != sum(sizes):
            raise node.blocked(Reason.OTHER_AXIS)
        pieces = np.split(known, np.cumsum(sizes[:-1]), axis)
        pieces = [compact(piece) if piece.size else changes.neutral for piece in pieces]
        return [list(zip(parts, pieces, strict=True))]
    pieces = [changes.of.get(part, changes.neutral) for part in parts]
    joined = _concatenate(node, pieces, sizes, axis)
    piecewise = [*zip(parts, pieces, strict=True), (whole, joined)]
    if known.size == 1:
        return [piecewise, *uniform]
    return [*uniform, piecewise]


def _first_change(values: Sequence[Value], changes: Changes) -> Array:
    found = (changes.of.get(value, changes.neutral) for value in values)
    return next(change for change in found if change is not changes.neutral)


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
    # Going backward, combine the changes of all known slices, since slices often meet again.
    taken = []
    for other in (node, *source.readers):
        take = other.op
        if isinstance(take, ops.Take) and take.axis == op.axis and other.outputs[0] in changes.of:
            change = _through(other, take.then, changes, changes.of[other.outputs[0]], False)
            taken.append((take.indices, change))
    own = taken[0][1]
    found: list[Option] = []
    if size_on(own, op.axis) == 1:
        found.append([(source, own)])
    length = source.size_on(op.axis)
    if length is not None:
        shape = _spread(node, [change for _, change in taken], op.axis)
        shape[op.axis] = length
        filled = np.full(shape, changes.neutral)
        for indices, change in taken:
            piece = with_rank(change, filled.ndim).swapaxes(op.axis, -1)
            filled.swapaxes(op.axis, -1)[..., indices] = piece
        # A repeated index may have got two different changes. Reading it back exposes that.
        picked = compact(filled.take(op.indices, op.axis))
        read_back = _through(node, op.then, changes, picked, True)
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

    def preference(value: Value) -> int:
        if value.producer is node:
            return 1
        return 0 if _leads_to_bias(value) else 2

    # One of the free values takes all that is left over.
    found = []
    for taker in sorted(takers, key=preference):
        option = dict.fromkeys(free, ZERO)
        option[taker] = -excess / weights[taker]
        found.append(list(option.items()))
    return found


def _leads_to_bias(value: Value) -> bool:
    """Whether a shift sent backward would soon reach a bias, with no other reader on the way."""
    for _ in range(_LOOK_BACK):
        node = value.producer
        if node is None or value.pinned or len(value.readers) > 1:
            return False
        if isinstance(node.op, Layer | ops.Affine):
            return True
        if not isinstance(node.op, ops.Pass | ops.Permute | ops.Reshape):
            return False
        if isinstance(node.op, ops.Pass) and node.op.stops_shift:
            return False
        value = node.inputs[0]
    return False


def _shape_only(node: Node, _op: ops.ShapeOnly, changes: Changes) -> list[Option]:
    return [[(value, changes.neutral) for value in node.outputs]]


def _opaque(node: Node, op: ops.Opaque | ops.Normalize, _changes: Changes) -> list[Option]:
    raise node.blocked(op.reason if isinstance(op, ops.Opaque) else Reason.NONLINEAR)


_RULES: dict[type, Callable[[Node, Any, Changes], list[Option]]] = {
    ops.Affine: _affine,
    ops.Concat: _concat,
    ops.Normalize: _opaque,
    ops.Opaque: _opaque,
    ops.Pass: _pass,
    ops.Permute: _permute,
    ops.Reshape: _reshape,
    ops.ShapeOnly: _shape_only,
    ops.Shuffle: _shuffle,
    ops.Split: _split,
    ops.Sum: _sum,
    ops.Take: _take,
}
