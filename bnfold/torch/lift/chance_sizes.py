"""Find the sizes in a module's trace that hold for the example only, so that no fold relies on them.

An axis of size one shows no order, so a reshape around it can look harmless. And where Python's numbers set
a length, or parts of unknown length were joined, a position no longer says which channel lies there. An exported
program states its sizes, and needs none of this.
"""

import math
from itertools import accumulate
from operator import mul

from bnfold.core import ops
from bnfold.core.graph import Value
from bnfold.torch.lift import table, weighted
from bnfold.torch.trace.calls import Call, Trace, rank

_REDUCTIONS = (
    "mean",
    "sum",
    "amax",
    "amin",
    "max",
    "min",
    "std",
    "var",
    "norm",
    "linalg_vector_norm",
    "logsumexp",
)
_LENGTHS = (
    "size",
    "repeats",
    "dims",
    "k",
    "indices",
    "sections",
    "upscale_factor",
    "downscale_factor",
)


class ChanceSizes:
    """Follows such sizes through a trace. Axes count from the end. The batch axis is left to a second recording."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._growing: dict[Value, set[int]] = {}
        """The axes that have size one, or hold such an axis, and may be longer on another input."""
        self._moving: dict[Value, set[int]] = {}
        """The axes along which a position may hold another channel on another call."""
        self.unclear: set[Call] = set()
        """Reshapes that may order their elements differently at other sizes."""
        for call in [] if trace.states_sizes else trace.calls:
            for value in call.outputs:
                self._growing[value] = self._follow(call, value)
                self._moving[value] = self._moving_after(call, value)

    def moves(self, value: Value, axis: int) -> bool:
        return axis in self._moving.get(value, ())

    def holds_channels(self, value: Value, axis: int) -> bool:
        """Whether a layer or a norm sets the length of this axis. In an image or a table, it is the second."""
        while (maker := self._trace.facts[value].maker) and maker.inputs and rank(value.shape) == 3:
            if (channels := _channel_axis(maker)) is not None:
                return axis == channels
            if maker.name in table.PERMUTES or rank(maker.inputs[0].shape) != 3:
                break
            value = maker.inputs[0]
        if maker and maker.name == "linear":
            return axis == -1
        return rank(value.shape) != 3 and axis == 1 - rank(value.shape)

    def _moving_after(self, call: Call, result: Value) -> set[int]:
        every = set(range(-rank(result.shape), 0))
        inherited = {axis for value in call.inputs for axis in self._moving.get(value, ())}
        if weighted.layer_operands(call) or call.name in weighted.NORMS:
            return inherited - {_channel_axis(call)}
        if call.name in table.RESHAPES:
            return every if inherited or not call.has_fixed_order else set()
        if "dim" in call.loose and call.name in (*table.CONCATS, *table.CUTS):
            return every
        if call.name in table.PERMUTES and call.inputs:
            op = table.read(call)
            return _permuted(inherited, op) if isinstance(op, ops.Permute) else every
        if call.name in table.CONCATS and isinstance(call.named["dim"], int):
            axis = table.axis_of(result, call.named["dim"])
            return (
                inherited
                if all(self.holds_channels(part, axis) for part in call.inputs)
                else inherited | {axis}
            )
        if (
            call.inputs
            and all(rank(value.shape) != len(every) for value in call.inputs)
            and inherited
        ):
            return every
        if (
            call.name in table.CUTS
            and call.name != "select"
            and call.inputs
            and not call.is_fixed(*table.BOUNDS)
        ):
            return inherited | {table.axis_of(result, call.named["dim"])}
        if call.name in table.PADS and not call.is_fixed("pad", "padding"):
            return inherited | set(table.padded_axes(call))
        return every if _is_sized_by_python(call, _LENGTHS) else inherited

    def _of(self, value: Value) -> set[int]:
        return self._growing.get(value, _ones(value))

    def _follow(self, call: Call, result: Value) -> set[int]:
        ones = _ones(result)
        if not call.inputs or any(value.shape is None for value in (*call.inputs, result)):
            return ones
        source = call.inputs[0]
        if call.name in table.RESHAPES:
            return self._reshaped(call, source, result)
        if call.name in table.PERMUTES and isinstance(
            op := table.RULES[call.name](call), ops.Permute
        ):
            return _permuted(self._of(source), op)
        if _is_sized_by_python(call, (*_LENGTHS, "output_size", "pad", "padding")):
            return ones - {_channel_axis(call)}
        if rank(source.shape) > rank(result.shape):
            return ones if self._of(source) else set()
        inherited = {
            axis for value in call.inputs for axis in self._of(value) if -axis <= rank(result.shape)
        }
        shrunk = {axis for axis in ones if source.size_on(axis) != 1}
        if call.name in _REDUCTIONS and (dims := call.named.get("dim")) is not None:
            return inherited - set(table.axes_of(call, dims))
        if "adaptive" in call.name and not call.frame.is_partial:
            return inherited - set(table.window_axes(call))
        if "pool" in call.name or (call.name in ("slice", "narrow") and _takes_one(call)):
            return inherited  # a window over the whole map is global pooling
        return (inherited | shrunk) - {_channel_axis(call)}

    def _reshaped(self, call: Call, source: Value, result: Value) -> set[int]:
        """The result's axes that may grow. Each is found by how many elements lie before it in the source."""
        before, after, count = _products(source), _products(result), rank(result.shape)
        given = next((sizes for key in ("size", "shape") if (sizes := call.named.get(key))), ())
        inferred = [index for index, size in enumerate(given) if size == -1]
        found = set()
        for axis in self._of(source):
            place = before[axis]
            touching = [
                index for index in range(count) if after[index] <= place <= after[index + 1]
            ]
            alone = [index for index in touching if after[index] == after[index + 1]]
            if call.name == "squeeze":
                dims = call.named.get("dim")
                is_clear = dims is not None and axis not in table.axes_of(call, dims)
            elif call.name in table.GUESSED_RESHAPES:
                follows_sizes = bool(alone) and (not inferred or not call.is_fixed("size", "shape"))
                is_clear = follows_sizes or any(index in touching for index in inferred)
            else:
                is_clear = True
            if not is_clear:
                self.unclear.add(call)
            found |= {index - count for index in (alone or touching if is_clear else range(count))}
        return found


def _is_sized_by_python(call: Call, lengths: tuple[str, ...]) -> bool:
    """Whether one of these arguments, or a tensor that forward builds, may differ on another call."""
    return not call.loose.isdisjoint(lengths) or any(
        c.call and not c.is_stable for c in call.constants
    )


def _permuted(axes: set[int], op: ops.Permute) -> set[int]:
    count = len(op.order)
    return {new - count for new, old in enumerate(op.order) if old - count in axes}


def _ones(value: Value) -> set[int]:
    return {axis for axis in range(1 - rank(value.shape), 0) if value.size_on(axis) == 1}


def _products(value: Value) -> list[int]:
    sizes = [size if isinstance(size, int) else 1 for size in value.shape or ()]
    return list(accumulate(sizes, mul, initial=1)) if math.prod(sizes) else [0] * (len(sizes) + 1)


def _channel_axis(call: Call) -> int | None:
    if operands := weighted.layer_operands(call):
        return 1 - rank(operands.weight.shape)
    return 1 - rank(call.inputs[0].shape) if call.name in weighted.NORMS else None


def _takes_one(call: Call) -> bool:
    """Whether a slice's length is fixed by its bounds, whatever the size of its input."""
    start, end = call.named["start"] or 0, call.named.get("end")
    if not call.is_fixed("start", "end", "length"):
        return False
    return call.name == "narrow" or start == -1 or end == start + 1
