"""Turn a trace into the core's graph.

Each recorded call becomes one node. Layers, norms and arithmetic are read by `weighted.py`, and the
other operators by `table.py`. Whatever is not understood becomes `Opaque`, which no fold crosses.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, Protocol

from bnfold.core import ops
from bnfold.core.arithmetic import find_runs
from bnfold.core.arrays import varying_axes
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.ops import Affine, Holds, Op, Opaque, Role
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.torch.lift import edges, one_sided, quantized, table, weighted
from bnfold.torch.lift.fixed_axes import FixedAxes
from bnfold.torch.lift.nonlinear import is_nonlinear
from bnfold.torch.lift.steps import read_steps
from bnfold.torch.lift.weighted import Operands
from bnfold.torch.model.operators import uses_batch_statistics
from bnfold.torch.model.tensors import precision_of
from bnfold.torch.trace.calls import Call, Constant, Trace, rank


class Identity(NamedTuple):
    name: str
    kind: str
    owner: Hashable | None


class Limits(Protocol):
    """What can be changed in the kind of model that was traced."""

    trace: Trace

    def identify(self, calls: list[Call], is_norm: bool) -> Identity: ...

    def is_kept(self, call: Call) -> bool: ...

    def refusal(self, call: Call) -> Reason | None:
        """Why the call's stored tensors cannot be relied on, if so."""

    def layer_access(self, call: Call, operands: Operands) -> BiasSlot | Reason: ...

    def folds_arithmetic(self, calls: list[Call]) -> bool:
        """Whether a run of constant arithmetic that is no BatchNorm is worth removing."""

    def affine_access(self, calls: list[Call], op: Affine) -> Holds | Reason:
        """Why these calls cannot be removed, or else which of their numbers can be rewritten."""


def lift(limits: Limits) -> Graph:
    """Build the core's graph. Each node's `source` is the list of calls that it stands for."""
    return _Lifter(limits.trace, limits).run()


class _Lifter:
    def __init__(self, trace: Trace, limits: Limits) -> None:
        self.trace = trace
        self.limits = limits
        self.graph = Graph(trace.states_sizes)
        self.fixed_axes = FixedAxes(trace)
        self.quantizers = quantized.quantizer_calls(trace)
        self.edges = edges.read_edges(trace)
        found = (
            (call, weighted.read_arithmetic(call))
            for call in trace.calls
            if self._is_ordinary(call)
        )
        self.arithmetic = {call: pair for call, pair in found if pair is not None}

    def run(self) -> Graph:
        # Pin unused results first: whether a module can be rewritten depends on the pins in it.
        for call in self.trace.calls:
            if call.outputs and not _is_split(call) and self._is_unused(call.outputs[0]):
                call.outputs[0].pinned = Reason.ESCAPES  # code that is not traced may read it
            elif call.name in table.SPLITS and call.symbolic:
                for part in filter(self._is_unused, call.outputs):
                    part.pinned = Reason.UNKNOWN_SHAPE  # another number may pick this part
        for call in self.trace.calls:
            op, inputs = self._read(call)
            outputs = call.outputs
            if not isinstance(op, Layer | ops.Split | Opaque | ops.ShapeOnly):
                outputs = outputs[:1]
            self.graph.add(self._named(Node("", "", op, list(inputs), outputs, [call])))
        self._join_arithmetic()
        quantized.blame_quantization(self.graph)
        return self.graph

    def _named(self, node: Node) -> Node:
        op = node.op
        is_norm = isinstance(op, Affine) and op.role is not Role.PASSIVE
        is_norm |= isinstance(op, Opaque) and op.is_batch_norm
        node.name, node.kind, node.owner = self.limits.identify(node.source, is_norm)
        # All calls that read one weight get the same edit.
        if node.source[0].name in one_sided.LAYERS:
            node.owner = next(iter(one_sided.slots(node.source[0])[0]), None)
        for value in node.outputs:
            value.name = node.name
        return node

    def _join_arithmetic(self) -> None:
        """Join each run of constant arithmetic into one node, where the limits allow it."""
        runs = find_runs(self.graph, read_steps(self.trace), lambda value: value, _may_join)
        owners = [self.limits.identify(run.node.source, is_norm=True).owner for run in runs]
        sites = Counter(owners)
        for (steps, node), owner in zip(runs, owners, strict=True):
            assert isinstance(node.op, Affine)
            is_in_every_call = owner is None or sites[owner] == len(
                self.trace.frames[node.source[0].frame.path]
            )
            op = self._run(node.source, node.op, is_in_every_call)
            if op:
                self.graph.replace(steps, [self._named(replace(node, op=op))])
        self.graph.refresh()

    def _run(self, calls: list[Call], op: Affine, is_in_every_call: bool) -> Op | None:
        is_batch_norm = op.role is Role.BATCH_NORM
        if any(map(self.limits.is_kept, calls)):
            return Opaque(Reason.KEPT, is_batch_norm)
        if op.role in (Role.NORM_AFFINE, Role.PASSIVE):
            return replace(op, holds=Holds.NOTHING)
        if not is_batch_norm and not self.limits.folds_arithmetic(calls):
            return None
        both = op.scale + op.shift
        axes = varying_axes(both)
        channels = (axes[0], both.size) if axes else None
        found = self._removable(calls, replace(op, channels=channels))
        if isinstance(found, Affine) and not is_in_every_call:
            found = Opaque(Reason.SHARED, is_batch_norm=True)
        return found if is_batch_norm or isinstance(found, Affine) else None

    def _is_unused(self, value: Value) -> bool:
        return not value.pinned and not self.trace.facts[value].readers

    def _is_ordinary(self, call: Call) -> bool:
        """Whether the call takes and gives dense floats of one type, with no other used output."""
        if call.is_hidden or not call.inputs or not call.outputs or "out" in call.named:
            return False
        values = [*call.inputs, call.outputs[0]]
        dtypes = {self.trace.facts[value].dtype for value in values}
        if (
            len(dtypes) > 1
            or precision_of(dtypes.pop()) is None
            or any(value.shape is None for value in values)
        ):
            return False
        return _is_split(call) or all(map(self._is_unused, call.outputs[1:]))

    def _read(self, call: Call) -> tuple[Op, list[Value]]:
        refusal = self.limits.refusal(call)
        if refusal and not self.limits.is_kept(call) and not self._is_quantized(call):
            has_root = any(constant.has_root for constant in call.constants)
            is_norm = call.named.get("running_var") is not None or (has_root and call.name == "mul")
            return Opaque(refusal, is_norm), call.inputs
        if call.name in weighted.NORMS:
            return self._norm(call), call.inputs
        if call.name in table.SHAPE_ONLY and not call.is_hidden:
            return ops.ShapeOnly(), call.inputs
        if call in self.quantizers:
            return Opaque(Reason.QUANTIZED), call.inputs
        is_one_sided = call.name in one_sided.LAYERS and call.inputs and not call.is_hidden
        if (is_one_sided or call in self.edges) and self.limits.is_kept(call):
            return Opaque(Reason.KEPT), call.inputs
        if is_one_sided:
            return one_sided.read(call, self.trace), call.inputs
        if call in self.edges:
            return self.edges[call]
        if not self._is_ordinary(call):
            return self._unknown(call), call.inputs
        if call in self.arithmetic:
            has_root = any(constant.has_root for constant in call.constants)
            if _has_known_numbers(call):
                step = Affine(*self.arithmetic[call], Role.PASSIVE, Holds.NOTHING, operators=1)
                return replace(step, from_statistics=has_root), call.inputs
            if has_root and call.name in ("mul", "div"):
                return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True), call.inputs
        if self.limits.is_kept(call):
            return Opaque(Reason.KEPT), call.inputs
        if quantized.has_quantized_weight(call, self.trace, self.quantizers):
            return Opaque(Reason.QUANTIZED), call.inputs
        operands = weighted.layer_operands(call)
        if operands:
            return self._layer(call, operands), call.inputs
        if call.name in weighted.ARITHMETIC and not weighted.has_exact_constants(call):
            return Opaque(Reason.DYNAMIC_WEIGHTS), call.inputs
        if call.name in ("add", "sub", "rsub") and (call.named["alpha"] == 1 or not call.symbolic):
            weights = weighted.sum_weights(call.name, call.named["alpha"])
            return ops.Sum(weights), [_as_value(call.named[key]) for key in ("self", "other")]
        if call in self.arithmetic and call.name in ("mul", "div", "neg"):
            return ops.Pass(stops_shift=Reason.DYNAMIC_WEIGHTS), call.inputs
        if call.name in table.CONCATS:
            return self._concat(call)
        if call.name in table.RULES and call.args[0] is call.inputs[0]:
            op = self._by_table(call)
            if isinstance(op, Opaque):
                return op, call.inputs
            if len(call.inputs) == 1 or call.name.endswith("_as"):  # the others give only a shape
                return op, call.inputs[:1]
            return Opaque(), call.inputs
        return self._unknown(call), call.inputs

    def _concat(self, call: Call) -> tuple[Op, list[Value]]:
        if not call.is_fixed("dim"):
            return Opaque(Reason.UNKNOWN_SHAPE), call.inputs
        parts = [_as_value(part) for part in call.named["tensors"]]
        if any(rank(part.shape) != rank(call.outputs[0].shape) for part in parts):
            return self._unknown(call), call.inputs
        axis = table.axis_of(call.outputs[0], call.named["dim"])
        # One part of varying length can be worked out from the total. With more, none is known.
        varying = [part for part in parts if not self.fixed_axes.has(part, axis)]
        if len(varying) > 1:
            _forget_sizes(varying, axis)
        return ops.Concat(axis), parts

    def _is_quantized(self, call: Call) -> bool:
        has_levels = quantized.has_quantized_weight(call, self.trace, self.quantizers)
        return has_levels or call in self.quantizers

    def _by_table(self, call: Call) -> Op:
        """The table's rule, weakened wherever it relies on sizes that only the example has."""
        op = table.read(call)
        source = call.inputs[0]
        if call in self.fixed_axes.unclear and isinstance(op, ops.Reshape):
            return table.UNKNOWN_ORDER
        if call.name in table.CHANNEL_PICKS and isinstance(op, ops.Take):
            return op if self.fixed_axes.has(source, op.axis) else ops.Pass(mixes=(op.axis,))
        if call.name not in table.CUTS or not call.is_fixed("dim"):
            return op
        axis = table.axis_of(source, call.named["dim"])
        if call.is_fixed(*table.BOUNDS) and self.fixed_axes.has(source, axis):
            return op
        if isinstance(op, ops.Split):
            _forget_sizes(call.outputs, axis)
            return op
        return table.cut_of_any_length(call, axis)

    def _unknown(self, call: Call) -> Op:
        if call.is_hidden:
            return Opaque(Reason.INLINE)
        return Opaque(Reason.NONLINEAR if is_nonlinear(call, self.trace) else Reason.NO_RULE)

    def _layer(self, call: Call, operands: Operands) -> Op:
        if (
            call.inputs != [operands.source]
            or not weighted.has_exact_constants(call)
            or not call.is_fixed("alpha", "beta")
        ):
            return Opaque(Reason.DYNAMIC_WEIGHTS)
        access = self.limits.layer_access(call, operands)
        if isinstance(access, Reason):
            return Opaque(access)
        return weighted.read_layer(call, operands, access) or Opaque()

    def _norm(self, call: Call) -> Op:
        has_statistics = call.named.get("running_var") is not None
        if not has_statistics or uses_batch_statistics(call.name, call.named):
            counts = has_statistics or call.name != "instance_norm"
            return Opaque(
                Reason.KEPT if self.limits.is_kept(call) else Reason.BATCH_STATISTICS, counts
            )
        if not self._is_ordinary(call):
            return Opaque(Reason.INLINE, is_batch_norm=True)
        if call.inputs != [call.named["input"]] or not weighted.has_exact_constants(call):
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True)
        if self.limits.is_kept(call):
            return Opaque(Reason.KEPT, is_batch_norm=True)
        if not call.is_fixed("eps"):
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True)
        try:
            return self._removable([call], weighted.read_norm(call))
        except ops.BadStatistics as problem:
            name = self.limits.identify([call], is_norm=True).name
            raise InputError(
                f"BatchNorm '{name}' {problem}. Repair or retrain it, or protect it with keep"
            ) from None

    def _removable(self, calls: list[Call], op: Affine) -> Op:
        access = self.limits.affine_access(calls, op)
        if isinstance(access, Reason):
            return Opaque(access, is_batch_norm=True)
        return replace(op, holds=access)


def _may_join(first: Node, second: Node) -> bool:
    """A run stays within one module, and does not cross a copy, which may guard a write."""
    return first.source[0].frame is second.source[0].frame and second.op is not ops.IDENTITY


def _has_known_numbers(call: Call) -> bool:
    """Whether the call's numbers are the same for every input, and not taken from a size."""
    only_slots = call.constants and call.named.get("alpha", 1) == call.named.get("value", 1) == 1
    return bool(only_slots) or not call.symbolic


def _forget_sizes(values: list[Value], axis: int) -> None:
    for value in values:
        sizes = list(value.shape or ())
        sizes[axis] = None
        value.shape = tuple(sizes)


def _is_split(call: Call) -> bool:
    return "split" in call.name or "chunk" in call.name


def _as_value(operand: object) -> Value:
    """A constant operand, as a value that nothing can change."""
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, Constant):  # it may come from a size or a value
        return Value("a Python number", (), pinned=Reason.INLINE)
    # No rule rescales a whole stored tensor, such as a position embedding.
    reason = Reason.NO_RULE if operand.is_stable else Reason.DYNAMIC_WEIGHTS
    return Value(
        min((slot.name for slot in operand.slots), default="constant"), operand.shape, pinned=reason
    )
