"""Let a BatchNorm's scale fold through the sum over edges in a graph neural network.

    messages = weights * x[sources]                       # a row for each edge
    total = zeros.index_add(0, targets, messages)         # a row for each node
    mean = total / counts

Scaling a channel of `mean` is the same as scaling it in `x`, so the scale can move into the layer
that made `x`. A shift cannot, since nodes differ in how many edges they have. To say so, each of
these recorded calls becomes a `Pass` op with `stops_shift` set. The sum also `mixes` the rows, so
the scale must be equal for all of them. Unlike the rules in `table.py`, these need a look at the
neighbouring calls.

An `Activation` is a recorded tensor, with the call that is its `maker` and those that are its
`users`. If it is `pinned`, no fold may change it, often because unrecorded code can get at it.
"""

from typing import NamedTuple

from bnfold.core.ops import Op, Pass, ShapeOnly
from bnfold.core.reasons import Reason
from bnfold.torch.trace.calls import Activation, Call, Trace, rank

_SUMMED = {"scatter_add": "src", "index_add": "source"}  # the argument that holds the messages
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Reading(NamedTuple):
    """A call's op, and the operands that the op applies to."""

    op: Op
    operands: list[Activation]


def read_edges(trace: Trace) -> dict[Call, Reading]:
    found = {}
    for call in trace.calls:
        # Skip calls from TorchScript or C++, and calls that write to an `out=` argument.
        if call.is_outside_python or "out" in call.named:
            continue
        if call.name == "expand_as" and not call.outputs[0].dtype.is_floating_point:
            # `index.expand_as(messages)` reads only the shape of the messages.
            found[call] = Reading(ShapeOnly(), call.inputs)
        elif call.name in _SUMMED and _sums_rows(call):
            messages = call.named[_SUMMED[call.name]]
            row_axis = -rank(messages.shape)
            row_sum = Pass(mixes=(row_axis,), stops_shift=Reason.ONLY_SCALES_PASS)
            found[call] = Reading(row_sum, [messages])
            for neighbour in filter(None, (messages.maker, *call.outputs[0].users)):
                found |= _read_weighting(neighbour)
    return found


def _sums_rows(call: Call) -> bool:
    """Whether it adds rows up in a tensor of zeros."""
    start = call.named["self"]
    if not isinstance(start, Activation) or start.pinned or start.maker is None:
        return False
    is_along_rows = call.named["dim"] in (0, -rank(start.shape))
    has_rows = _has_rows_like(call.named[_SUMMED[call.name]], call.outputs[0])
    return start.maker.name in _ZEROS and is_along_rows and has_rows


def _has_rows_like(rows: object, result: Activation) -> bool:
    """Whether it is an activation with the result's float type, and its sizes after the first."""
    if not isinstance(rows, Activation) or rank(rows.shape) < 2 or rows.dtype != result.dtype:
        return False
    return rows.dtype.is_floating_point and (rows.shape or ())[1:] == (result.shape or ())[1:]


def _read_weighting(call: Call) -> dict[Call, Reading]:
    """Read `weights * messages` or `total / counts`, and forbid folds to change those factors."""
    is_plain = not call.is_outside_python and not call.named.get("rounding_mode")
    if call.name not in ("mul", "div") or len(call.inputs) != 2 or not is_plain:
        return {}
    orders = [call.inputs, call.inputs[::-1]] if call.name == "mul" else [call.inputs]
    for rows, factors in orders:
        is_same_for_all_channels = factors.size_on(-1) == 1 and rows.size_on(-1) != 1
        if is_same_for_all_channels and _has_rows_like(rows, call.outputs[0]):
            factors.pinned = factors.pinned or Reason.NONLINEAR
            return {call: Reading(Pass(stops_shift=Reason.ONLY_SCALES_PASS), [rows])}
    return {}
