"""Find the axes of a module's activations whose length is the same on every call.

A trace has only the example's sizes. A fold may rely on those that a layer or a norm sets, which
are the channels, and on the output size of an adaptive pool. Along any other axis, a position says
nothing about which channel lies there. An exported program states its sizes itself.
"""

from bnfold.core import ops
from bnfold.core.graph import Value
from bnfold.core.reasons import Reason
from bnfold.torch.lift import table, weighted
from bnfold.torch.trace.calls import Call, Trace, rank


class FixedAxes:
    """Follows such axes through a trace. Axes count from the end."""

    def __init__(self, trace: Trace) -> None:
        self._states_sizes = trace.states_sizes
        self._facts = trace.facts
        self._axes: dict[Value, set[int]] = {}
        self.unclear: set[Call] = set()
        """The reshapes that may put a channel in other places at other sizes."""
        if not trace.states_sizes:
            for call in trace.calls:
                for value in call.outputs:
                    self._axes[value] = self._after(call, value)

    def has(self, value: Value, axis: int) -> bool:
        return self._states_sizes or axis in self._of(value)

    def _of(self, value: Value) -> set[int]:
        facts = self._facts.get(value)
        if facts is None or facts.is_unsteady or value.pinned is Reason.UNKNOWN_SHAPE:
            return set()  # on another call, its readers may get a part of it, or another tensor
        return self._axes.get(value, set())

    def _after(self, call: Call, result: Value) -> set[int]:
        if not call.inputs or any(value.shape is None for value in (*call.inputs, result)):
            return set()
        source = call.inputs[0]
        operands = weighted.layer_operands(call)
        if operands:
            return {1 - rank(operands.weight.shape)}
        if call.name in weighted.NORMS:
            return self._of(source) | {1 - rank(source.shape)}
        if call.name in table.RESHAPES:
            return self._after_reshape(call, source, result)
        if call.name in table.CONCATS:
            axis = table.axis_of(result, call.named["dim"])
            known = [self._of(part) for part in call.inputs]
            return set().union(*known) - {axis} | set.intersection(*known)

        op = table.read(call) if call.name in table.RULES else None
        if isinstance(op, ops.Permute):
            count = len(op.order)
            places = enumerate(op.order, -count)
            return {new for new, old in places if old - count in self._of(source)}
        if isinstance(op, ops.Take):
            op = op.then
        if isinstance(op, ops.Pass) and op.drops:
            kept = self._of(source).difference(op.drops)
            return {axis + sum(dropped > axis for dropped in op.drops) for axis in kept}
        if "adaptive" in call.name and isinstance(op, ops.Pass):
            return self._of(source).union(op.mixes or ())
        if op is not None:
            return set(self._of(source))
        same_rank = [value for value in call.inputs if rank(value.shape) == rank(result.shape)]
        return {
            axis
            for value in same_rank
            for axis in self._of(value)
            if value.size_on(axis) == result.size_on(axis) != 1
        }

    def _after_reshape(self, call: Call, source: Value, result: Value) -> set[int]:
        """Only a reshape that names its axes says where each goes. `view(-1, 400)` does not."""
        count = rank(source.shape)
        is_fixed = [axis in self._of(source) for axis in range(-count, 0)]
        named = call.named
        if call.name == "flatten" and count:
            start = named["start_dim"] % count
            end = named["end_dim"] % count + 1
            merged = is_fixed[start:end]
            if any(merged) and not merged[0] and not merged[-1]:
                self.unclear.add(call)  # the two outer lengths could trade off
            is_fixed[start:end] = [all(merged)]
        elif call.name == "unflatten":
            axis = named["dim"] % count
            is_fixed[axis : axis + 1] = [is_fixed[axis] or size != -1 for size in named["sizes"]]
        elif call.name == "unsqueeze":
            is_fixed.insert(named["dim"] % (count + 1), True)
        elif call.name == "squeeze" and self._squeezes_fixed_axes(call):
            axes = table.axes_of(call, named["dim"])
            gone = [axis + count for axis in axes if source.size_on(axis) == 1]
            is_fixed = [fixed for axis, fixed in enumerate(is_fixed) if axis not in gone]
        else:
            self.unclear.add(call)
            return set()
        return {axis for axis, fixed in enumerate(is_fixed, -len(is_fixed)) if fixed}

    def _squeezes_fixed_axes(self, call: Call) -> bool:
        dims = call.named.get("dim")
        return dims is not None and self._of(call.inputs[0]).issuperset(table.axes_of(call, dims))
