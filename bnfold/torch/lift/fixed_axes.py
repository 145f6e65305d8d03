"""Find the axes of a module's activations whose length is the same on every call.

To move a BatchNorm's per-channel scale through a slice or a reshape, bnfold must know where each
channel goes, for every input. But the trace of a module has only the example's sizes. The only ones
to rely on are the channels that a layer or a norm sets, and the output size of an adaptive pool. So
`y[:, :16]` picks known channels of a Conv's result, while `y.view(-1, 400)` may put them anywhere.

This file follows the fixed axes through the recorded calls, using the op that `table.py` gives
each. Axes count from the end. An exported program needs none of this, since it has a symbol for
each size that can change.

An `Activation` is a recorded tensor, and its `maker` is the call that gave it. Among the ops, a
`Pass` works along the axes that it `mixes` and removes those that it `drops`. A `Take` picks known
positions along one axis, and has a `Pass` as its `then`.
"""

from collections.abc import Sequence

from bnfold.core import ops
from bnfold.core.graph import Value
from bnfold.core.reasons import Reason
from bnfold.torch.lift import affines, layers, table
from bnfold.torch.model.private import tree_leaves
from bnfold.torch.trace.calls import Activation, Call, Trace, rank

_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "axis0", "axis1", "source", "destination")


def mark_fixed_axes(trace: Trace) -> None:
    """Set `fixed_axes` on every activation. None means that all of its shape can be relied on."""
    for value in trace.activations:
        if None in (value.shape or ()):  # undo `_forget_sizes`, since a trace can be used again
            value.shape = value.example_shape
        if trace.has_exact_sizes:
            value.fixed_axes = None
        elif value.maker is None or value.varies_with_path or value.pinned is Reason.UNKNOWN_SHAPE:
            # It is an input, or the model may use another tensor or slice here on other inputs.
            value.fixed_axes = set()
        else:
            value.fixed_axes = _axes_after(value.maker, value)


def without_example_sizes(call: Call, op: ops.Op, inputs: Sequence[Value]) -> ops.Op:
    """Keep the op of a reshape, split or concatenation from relying on the example's sizes."""
    source = call.inputs[0]
    if source.fixed_axes is None:
        return op
    if isinstance(op, ops.Reshape) and _after_reshape(call) is None:
        return table.UNKNOWN_ORDER  # only a scale or shift that is the same everywhere passes this
    if isinstance(op, ops.Split) and op.axis not in source.fixed_axes:
        _forget_sizes(call.outputs, op.axis)
    if isinstance(op, ops.Concat):
        # One part of varying length can be worked out from the total. With more, none is known.
        varying = [part for part in inputs if op.axis not in _axes_of(part)]
        if len(varying) > 1:
            _forget_sizes(varying, op.axis)
    return op


def _axes_of(value: Value) -> set[int]:
    if isinstance(value, Activation) and value.fixed_axes:
        return value.fixed_axes
    return set()


def _forget_sizes(values: Sequence[Value], axis: int) -> None:
    for value in values:
        sizes = list(value.shape or ())
        sizes[axis] = None
        value.shape = tuple(sizes)


def _axes_after(call: Call, result: Activation) -> set[int]:
    """The fixed axes of one of a call's results, given those of its inputs."""
    if not call.inputs or any(value.shape is None for value in (*call.inputs, result)):
        return set()
    before = _axes_of(call.inputs[0])
    operands = layers.layer_operands(call)
    if operands:  # it is a convolution or a Linear, whose weight sets the number of channels
        return {1 - rank(operands.weight.shape)}
    if call.name in affines.NORMS:
        return before | {1 - rank(result.shape)}
    if call.name in table.RESHAPES:
        is_fixed = _after_reshape(call) or []
        return {axis for axis, fixed in enumerate(is_fixed, -len(is_fixed)) if fixed}

    op = table.RULES[call.name](call) if call.name in table.RULES else None
    if op is None or isinstance(op, ops.Sum):
        # Take it to work element by element. An axis stays fixed if it is fixed in one input, has
        # kept its size, and is not of size one, which could broadcast.
        return {
            axis
            for value in call.inputs
            for axis in _axes_of(value)
            if rank(value.shape) == rank(result.shape)
            and value.size_on(axis) == result.size_on(axis) != 1
        }
    if call.name in table.CONCATS:  # the joined axis must be fixed in all parts, others in one
        of_parts = [_axes_of(part) for part in call.inputs]
        in_any = set().union(*of_parts) - {op.axis} if isinstance(op, ops.Concat) else set()
        return in_any | set.intersection(*of_parts)
    if isinstance(op, ops.Permute):
        count = len(op.order)
        return {new for new, old in enumerate(op.order, -count) if old - count in before}
    if isinstance(op, ops.Take):
        op = op.then
    elif call.name in table.PICKS:  # the index may have any length
        return before.difference(op.mixes or ()) if isinstance(op, ops.Pass) else set()
    if not isinstance(op, ops.Pass):
        return before
    if "adaptive" in call.name:  # such a pool sets the sizes of the axes that it works along
        return before.union(op.mixes or ())
    # An axis moves closer to the end by one for each axis that is dropped behind it.
    left = before.difference(op.drops)
    return {axis + sum(dropped > axis for dropped in op.drops) for axis in left}


def _after_reshape(call: Call) -> list[bool] | None:
    """Which axes of the result are fixed. None unless the reshape says where each axis goes."""
    source = call.inputs[0]
    count = rank(source.shape)
    is_fixed = [axis in _axes_of(source) for axis in range(-count, 0)]
    dim = call.named.get("dim", ())
    if call.name == "flatten" and count:
        span = slice(call.named["start_dim"] % count, call.named["end_dim"] % count + 1)
        merged = is_fixed[span]
        if any(merged) and not merged[0] and not merged[-1]:
            return None  # with varying axes at both ends, the total does not locate the channels
        takes_any_rank = call.named["start_dim"] >= 0 > call.named["end_dim"]
        if takes_any_rank and _counts_axes_after_a_linear(source):
            return None
        is_fixed[span] = [all(merged)]
    elif call.name == "unflatten":
        axis = dim % count
        is_fixed[axis : axis + 1] = [is_fixed[axis] or size != -1 for size in call.named["sizes"]]
    elif call.name == "unsqueeze":
        is_fixed.insert(dim % (count + 1), True)
    elif call.name == "squeeze" and _axes_of(source).issuperset(table.axes_of(call, dim)):
        gone = [axis for axis in table.axes_of(call, dim) if source.size_on(axis) == 1]
        return [fixed for axis, fixed in enumerate(is_fixed, -count) if axis not in gone]
    else:  # the sizes given to `view` or `reshape` do not say which axes they came from
        return None
    return is_fixed


def _counts_axes_after_a_linear(start: Activation) -> bool:
    """Whether an operator between a Linear and this tensor counts its axes from the front.

    A Linear takes any number of axes, so `linear(x)[:, order]` picks channels only if x has two.
    What replaces a folded BatchNorm1d raises for another number of axes than the example's. But
    `flatten(0, -2)` always gives two, so after it that guard would miss the difference.
    """
    pending = [(start, False)]
    seen = set(pending)
    for value, counts_from_front in pending:
        call = value.maker
        if call is None:
            continue
        operands = layers.layer_operands(call)
        if operands is None:
            axes = tree_leaves([call.named.get(name) for name in (*_AXIS_ARGUMENTS, "start_dim")])
            counts_from_front |= any(isinstance(axis, int) and axis >= 0 for axis in axes)
            counts_from_front |= call.name == "index"
            new = {(source, counts_from_front) for source in call.inputs} - seen
            pending += new
            seen |= new
        elif counts_from_front and call.name not in layers.CONVOLUTIONS:
            return True
    return False
