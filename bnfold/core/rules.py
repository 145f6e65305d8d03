"""The rules by which a scale or a shift crosses each kind of op in the planner's graph.

To fold a BatchNorm, `flood.py` spreads its scale or its shift from value to value, until weights
absorb it. A *change* is what that does to one value: a small array that broadcasts to it, with axes
counted from the end. Given the changes on some of a node's values, a rule says what the rest get:

    ReLU      a positive scale on one side is the same scale on the other; a shift is blocked
    Concat    each input gets its own piece of the output's change
    Add       a scale goes to all operands, and a shift to any one of them

A rule returns its options, best first, or raises `Blocked`. It never edits anything. Two ops can
*absorb* a change: a `Layer`, such as a Conv, and an `Affine`, which is `scale * x + shift`. An
affine's `rewritable` says which of those two numbers can be written back to the model.
`compact(array)` shrinks each axis along which the numbers are equal to size 1, and
`is_vector(array, axis, length)` says whether it is one number, or one for each place on that axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bnfold.core import arrays, ops
from bnfold.core.arrays import ONE, ZERO, Array, compact, is_vector, size_on, varying_axes
from bnfold.core.graph import Node, Value
from bnfold.core.layer import BiasSlot, Form, Layer
from bnfold.core.reasons import Reason
from bnfold.core.reshape import MAX_ELEMENTS, reshape_change

Option = list[tuple[Value, Array]]
"""One way across a node: the changes that it demands."""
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
        """The change of a value that stays as it is."""
        return ONE if self.is_scale else ZERO

    def first_among(self, values: Sequence[Value]) -> Array:
        """The change of the first of these values that has one."""
        found = (self.of.get(value, self.neutral) for value in values)
        return next(change for change in found if change is not self.neutral)


def absorbs(node: Node, value: Value, changes: Changes) -> bool:
    """Whether the node takes the value's change into its own numbers, so that the flood stops.

    Raises `Blocked` if the node would have to, and cannot.
    """
    op = node.op
    if isinstance(op, Layer):
        _check_layer(node, op, value, changes)
        return True
    if not isinstance(op, ops.Affine) or op.rewritable is ops.Rewritable.NOTHING:
        return False
    change = changes.of[value]
    if op.channels is not None and not is_vector(change, *op.channels):  # (axis, count)
        raise node.blocked(Reason.OTHER_AXIS)
    if op.rewritable is ops.Rewritable.SHIFT and changes.is_scale:
        return False  # the scale passes through this `x + c`, and c is scaled with it
    if op.channels is None and any(value.size_on(axis) is None for axis in varying_axes(change)):
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    return True


def _check_layer(node: Node, layer: Layer, value: Value, changes: Changes) -> None:
    """Raise `Blocked` unless the layer can absorb the change of its input or output, `value`."""
    change = changes.of[value]
    is_input = value.producer is not node
    is_state = not is_input or value in node.inputs[1:]
    if layer.form is Form.RECURRENT and is_state:  # only the data enters an LSTM linearly
        raise node.blocked(Reason.NONLINEAR)
    if layer.form is Form.EMBEDDING and is_input:  # that input holds indices
        raise node.blocked(Reason.NONLINEAR)
    if is_input and layer.quantization:
        raise node.blocked(Reason.QUANTIZED_INPUT)
    if is_input and not is_vector(change, layer.in_axis, layer.in_channels):
        raise node.blocked(Reason.OTHER_AXIS)
    if not is_input and not is_vector(change, layer.out_axis, layer.out_channels):
        raise node.blocked(Reason.OTHER_AXIS)
    if changes.is_scale:
        return
    # A shift goes into the bias, which would also apply it to the padding.
    if is_input and layer.reads_zero_padding:
        raise node.blocked(Reason.ZERO_PADDING)
    if layer.bias_slot is BiasSlot.NONE:  # it has no bias, and cannot get one
        raise node.blocked(Reason.NO_GAIN)


def has_choice(node: Node, changes: Changes) -> bool:
    """Whether the node's rule may have several options."""
    if isinstance(node.op, ops.Sum):
        return not changes.is_scale
    return isinstance(node.op, ops.Concat | ops.Split | ops.Take)


def options(node: Node, changes: Changes) -> list[Option]:
    """The ways to carry the changes across a node, best first. Raises `Blocked` if none."""
    op = node.op
    match op:
        case ops.Opaque():  # an operator that no fold may cross
            raise node.blocked(op.reason)
        case ops.Normalize():  # a norm that uses its input's own statistics, as LayerNorm does
            raise node.blocked(Reason.NONLINEAR)
        case ops.ShapeOnly():  # it ignores its input's numbers, and its result must stay
            return [[(value, changes.neutral) for value in node.outputs]]
        case ops.Sum():
            return _sum(node, op, changes)
        case ops.Concat():
            return _parts_and_whole(node, node.inputs, node.outputs[0], op.axis, changes)
        case ops.Split():
            return _parts_and_whole(node, node.outputs, node.inputs[0], op.axis, changes)
        case ops.Take():
            return _take(node, op, changes)

    # The other ops have one input and one output, and the change of one decides the other's.
    forward = node.inputs[0] in changes.of
    known = node.inputs[0] if forward else node.outputs[0]
    other = node.outputs[0] if forward else node.inputs[0]
    change = changes.of[known]
    match op:
        case ops.Pass():
            change = _pass(node, op, changes.is_scale, change, forward)
        case ops.Affine():
            change = _affine(node, op, changes.is_scale, change, forward)
        case ops.Permute():
            if change.ndim > len(op.order):
                raise node.blocked(Reason.OTHER_AXIS)
            order = op.order if forward else np.argsort(op.order).tolist()
            change = compact(arrays.with_rank(change, len(order)).transpose(order))
        case ops.Reshape():
            reshaped = reshape_change(change, known.shape, other.shape)
            if reshaped is None:
                raise node.blocked(Reason.UNKNOWN_SHAPE)
            change = reshaped
        case ops.Shuffle():
            if op.to_space == forward:  # forward over a pixel shuffle, or back over an unshuffle
                change = _to_space(node, op, change)
            else:
                change = _to_depth(node, op, change)
        case _:
            raise AssertionError(f"{type(op).__name__} has no rule")
    return [[(other, change)]]


def _pass(node: Node, op: ops.Pass, is_scale: bool, change: Array, forward: bool) -> Array:
    """Cross a pool, ReLU or the like. The change must not vary along the axes that it `mixes`.

    The op `drops` some axes of its input and `adds` others, as a squeeze or unsqueeze does.
    `stops_shift` is the reason why no shift can cross, or None if one can.
    """
    if not is_scale and op.stops_shift is not None and change.any():
        raise node.blocked(op.stops_shift)
    if is_scale and op.positive_only and (change < 0).any():
        raise node.blocked(Reason.NEGATIVE_SCALE)
    if not forward:
        if any(size_on(change, axis) > 1 for axis in op.adds):
            raise node.blocked(Reason.OTHER_AXIS)
        change = arrays.move_axes(change, op.adds, op.drops)
    if op.mixes is None and change.size > 1:  # it may mix any axis
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    if any(size_on(change, axis) > 1 for axis in (*(op.mixes or ()), *op.drops)):
        raise node.blocked(Reason.OTHER_AXIS)
    return arrays.move_axes(change, op.drops, op.adds) if forward else change


def _affine(node: Node, op: ops.Affine, is_scale: bool, change: Array, forward: bool) -> Array:
    """Cross an `a * x + c` that does not absorb the change."""
    if is_scale:
        if op.rewritable is ops.Rewritable.NOTHING and op.shift.any():  # c would have to be scaled
            raise node.blocked(Reason.DYNAMIC_WEIGHTS)
        return change
    if forward:
        return compact(change * op.scale)
    # Going backward divides the shift by a, which must not be too near zero.
    if np.abs(op.scale).min() * node.inputs[0].precision.max_divisor < 1:
        raise node.blocked(Reason.ILL_CONDITIONED)
    return compact(change / op.scale)


def _to_depth(node: Node, op: ops.Shuffle, change: Array) -> Array:
    """Each channel becomes `block`² channels, which all get its change."""
    if not {-2, -1}.isdisjoint(varying_axes(change)):
        raise node.blocked(Reason.OTHER_AXIS)
    if size_on(change, -3) == 1:
        return change
    if op.adjacent:  # those channels are neighbours, and not spread over the whole axis
        return change.repeat(op.block**2, -3)
    return np.concatenate([change] * op.block**2, -3)


def _to_space(node: Node, op: ops.Shuffle, change: Array) -> Array:
    """`block`² channels become one, so they must all have the same change."""
    count = op.block**2
    size = size_on(change, -3)
    picked = change
    if size > 1:
        firsts = range(0, size, count) if op.adjacent else range(size // count)
        picked = compact(change.take(firsts, -3))
    if not arrays.same(_to_depth(node, op, picked), change):
        raise node.blocked(Reason.OTHER_AXIS)
    return picked


def _parts_and_whole(
    node: Node, parts: list[Value], whole: Value, axis: int, changes: Changes
) -> list[Option]:
    """The options of a Concat or Split: one change for all, or a piece of it for each part."""
    known = changes.of[whole] if whole in changes.of else changes.first_among(parts)
    sizes = [size for size in (part.size_on(axis) for part in parts) if size is not None]
    # A change can be cut up or put together only if the size of each part is known.
    can_list = len(sizes) == len(parts) and sum(sizes) <= MAX_ELEMENTS
    uniform: list[Option] = []
    if size_on(known, axis) == 1:
        uniform.append([(value, known) for value in (whole, *parts)])
        if whole in changes.of or not can_list:
            return uniform
    if not can_list:
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    ends = np.cumsum(sizes)
    if whole in changes.of:
        if size_on(known, axis) != ends[-1]:
            raise node.blocked(Reason.OTHER_AXIS)
        pieces = np.split(known, ends[:-1], axis)
        pieces = [compact(piece) if piece.size else changes.neutral for piece in pieces]
        return [list(zip(parts, pieces, strict=True))]
    pieces = [changes.of.get(part, changes.neutral) for part in parts]
    places = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    joined = _assembled(node, pieces, places, axis, ends[-1], changes.neutral)
    piecewise = [*zip(parts, pieces, strict=True), (whole, joined)]
    if known.size == 1:  # a scalar could spread to the other parts, but they had better stay
        return [piecewise, *uniform]
    return [*uniform, piecewise]


def _assembled(
    node: Node,
    pieces: Sequence[Array],
    places: Sequence[slice | Array],
    axis: int,
    length: int,
    neutral: Array,
) -> Array:
    """The change that has these pieces in these places along an axis, and is neutral elsewhere."""
    rank = max(-axis, *(piece.ndim for piece in pieces))
    pieces = [arrays.with_rank(piece, rank).swapaxes(axis, -1) for piece in pieces]
    try:
        other_sizes = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
    except ValueError:
        raise node.blocked(Reason.CONFLICT) from None
    whole = np.full((*other_sizes, length), neutral)
    for piece, place in zip(pieces, places, strict=True):
        whole[..., place] = piece
    return compact(whole.swapaxes(axis, -1))


def _take(node: Node, op: ops.Take, changes: Changes) -> list[Option]:
    """The options of a slice, which picks `op.indices` on one axis. `op.then` covers the others."""
    source = node.inputs[0]
    result = node.outputs[0]

    def picked(change: Array) -> Array:
        if size_on(change, op.axis) > 1:
            change = compact(change.take(op.indices, op.axis))
        return _pass(node, op.then, changes.is_scale, change, forward=True)

    if source in changes.of:
        return [[(result, picked(changes.of[source]))]]
    # Going backward, combine the changes of all known slices, since slices often meet again.
    pieces = []
    places = []
    for other in (node, *source.readers):
        take = other.op
        if isinstance(take, ops.Take) and take.axis == op.axis and other.outputs[0] in changes.of:
            change = changes.of[other.outputs[0]]
            pieces.append(_pass(other, take.then, changes.is_scale, change, forward=False))
            places.append(take.indices)
    found: list[Option] = []
    if size_on(pieces[0], op.axis) == 1:
        found.append([(source, pieces[0])])
    length = source.size_on(op.axis)
    if length is not None:
        whole = _assembled(node, pieces, places, op.axis, length, changes.neutral)
        # A repeated index may have got two different changes. Reading it back exposes that.
        found.append([(source, whole), (result, picked(whole))])
    if not found:
        raise node.blocked(Reason.UNKNOWN_SHAPE)
    return found


def _sum(node: Node, op: ops.Sum, changes: Changes) -> list[Option]:
    values = [*node.inputs, node.outputs[0]]
    if changes.is_scale:
        scale = changes.first_among(values)
        return [[(value, scale) for value in values]]
    # The shifts must satisfy sum(weight * shift) = 0, with the output at weight -1.
    weights: dict[Value, float] = {}
    for value, weight in zip(values, (*op.weights, -1.0), strict=True):
        weights[value] = weights.get(value, 0.0) + weight
    terms = [weight * changes.of[value] for value, weight in weights.items() if value in changes.of]
    excess = compact(np.asarray(sum(terms)))
    free = [value for value in weights if value not in changes.of]
    # If the known shifts cancel, to float64's rounding, the other values stay as they are.
    if (np.abs(excess) <= 1e-14 * sum(np.abs(term) for term in terms)).all():
        return [[(value, ZERO) for value in free]]
    takers = [value for value in free if weights[value]]
    if not takers:
        raise node.blocked(Reason.CONFLICT)

    # One of the free values takes all that is left over: best an operand with a bias close by,
    # and next the output.
    takers.sort(key=lambda value: (not _leads_to_bias(value), value.producer is not node))
    found = []
    for taker in takers:
        option = dict.fromkeys(free, ZERO)
        option[taker] = -excess / weights[taker]
        found.append(list(option.items()))
    return found


def _leads_to_bias(value: Value) -> bool:
    """Whether a shift sent backward would soon reach a bias, with no other reader on the way."""
    for _ in range(_LOOK_BACK):
        node = value.producer
        # A pinned value, such as an output of the model, must not change.
        if node is None or value.pinned or len(value.readers) > 1:
            return False
        op = node.op
        lets_shift_pass = isinstance(op, ops.Pass) and not op.stops_shift
        if not lets_shift_pass and not isinstance(op, ops.Permute | ops.Reshape):
            return isinstance(op, Layer | ops.Affine)
        value = node.inputs[0]
    return False
