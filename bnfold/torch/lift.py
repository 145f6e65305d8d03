"""Turn a trace into the core's graph."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bnfold.core import ops
from bnfold.core.arrays import ONE, ZERO, Array, compact, varying_axes
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot
from bnfold.core.ops import Affine, Holds, Op, Opaque, Role
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.torch import table, weighted
from bnfold.torch.chance_sizes import ChanceSizes
from bnfold.torch.nonlinear import is_nonlinear
from bnfold.torch.operators import uses_batch_statistics
from bnfold.torch.tensors import precision_of
from bnfold.torch.trace import Call, Constant, Trace, rank
from bnfold.torch.weighted import Operands


@dataclass(frozen=True)
class Identity:
    name: str
    kind: str
    owner: Hashable | None


class Editor(Protocol):
    """What can be changed in the kind of model that was traced."""

    def identify(self, calls: list[Call], is_norm: bool) -> Identity: ...

    def is_kept(self, call: Call) -> bool: ...

    def layer_access(self, call: Call, operands: Operands) -> BiasSlot | Reason: ...

    def norm_access(self, calls: list[Call]) -> Holds | Reason:
        """A reason if these calls cannot be removed; otherwise whether their numbers can be rewritten too."""


def lift(trace: Trace, editor: Editor) -> Graph:
    """Each node's `source` is the list of calls that it stands for."""
    return _Lifter(trace, editor).run()


class _Lifter:
    def __init__(self, trace: Trace, editor: Editor) -> None:
        self.trace, self.editor, self.graph = trace, editor, Graph()
        self.chance = ChanceSizes(trace)
        found = ((call, weighted.read_arithmetic(call)) for call in trace.calls if self._is_ordinary(call))
        self.arithmetic = {call: pair for call, pair in found if pair is not None}

    def run(self) -> Graph:
        # Before any node is read: whether a module can be rewritten depends on the pins in it.
        for call in self.trace.calls:
            if call.outputs and not _is_split(call) and self._is_unused(call.outputs[0]):
                call.outputs[0].pinned = Reason.ESCAPES  # why compute it, unless for a reader that cannot be seen?
            elif call.name in table.SPLITS and call.frame.has_loose_numbers:
                for part in filter(self._is_unused, call.outputs):
                    part.pinned = Reason.UNKNOWN_SHAPE  # another number may pick this part
        done: set[Call] = set()
        for call in self.trace.calls:
            if call in done:
                continue
            chain = self._chain(call)
            if chain and (op := self._frozen_norm(chain)):
                done.update(chain)
                self._add(chain, op, call.inputs)
            else:
                self._add([call], *self._read(call))
        return self.graph

    def _add(self, calls: list[Call], op: Op, inputs: list[Value]) -> None:
        is_norm = op.is_batch_norm if isinstance(op, Opaque) else isinstance(op, Affine) and op.role is not Role.PASSIVE
        who = self.editor.identify(calls, is_norm)
        outputs = calls[-1].outputs if isinstance(op, ops.Split | Opaque | ops.ShapeOnly) else calls[-1].outputs[:1]
        for value in outputs:
            value.name = who.name
        self.graph.add(Node(who.name, who.kind, op, list(inputs), outputs, calls, who.owner))

    def _is_unused(self, value: Value) -> bool:
        return not value.pinned and not self.trace.facts[value].readers

    def _is_ordinary(self, call: Call) -> bool:
        """Dense floats of one type in and out, with any further outputs unused."""
        if call.is_hidden or not call.inputs or not call.outputs or "out" in call.named:
            return False
        values = [*call.inputs, call.outputs[0]]
        dtypes = {self.trace.facts[value].dtype for value in values}
        if len(dtypes) > 1 or precision_of(dtypes.pop()) is None or any(value.shape is None for value in values):
            return False
        return _is_split(call) or all(map(self._is_unused, call.outputs[1:]))

    def _read(self, call: Call) -> tuple[Op, list[Value]]:
        if call.name in weighted.NORMS:
            return self._norm(call), call.inputs
        if call.name in table.SHAPE_ONLY and not call.is_hidden:
            return ops.ShapeOnly(), call.inputs
        if not self._is_ordinary(call):
            return self._unknown(call), call.inputs
        if self.editor.is_kept(call):
            return Opaque(Reason.KEPT), call.inputs
        if operands := weighted.layer_operands(call):
            return self._layer(call, operands), call.inputs
        if call.name in weighted.ARITHMETIC and not weighted.has_exact_constants(call):
            return Opaque(Reason.DYNAMIC_WEIGHTS), call.inputs
        if call in self.arithmetic and self._has_known_numbers([call]):
            return Affine(*self.arithmetic[call], Role.PASSIVE, Holds.NOTHING), call.inputs
        if call.name in ("add", "sub", "rsub") and (call.named["alpha"] == 1 or call.has_fixed_numbers):
            weights = weighted.sum_weights(call.name, call.named["alpha"])
            return ops.Sum(weights), [_as_value(call.named[key]) for key in ("self", "other")]
        if call in self.arithmetic and call.name in ("mul", "div", "neg"):
            return ops.Pass(stops_shift=Reason.DYNAMIC_WEIGHTS), call.inputs
        if call.name in table.CONCATS:
            if not call.is_fixed("dim"):
                return Opaque(Reason.UNKNOWN_SHAPE), call.inputs
            parts = [_as_value(part) for part in call.named["tensors"]]
            if all(rank(part.shape) == rank(call.outputs[0].shape) for part in parts):
                axis = table.axis_of(call.outputs[0], call.named["dim"])
                # The length of one part follows from the whole, which a layer fixes. Those of two do not.
                if len(moving := [part for part in parts if self.chance.moves(part, axis)]) > 1:
                    _forget_sizes(moving, axis)
                return ops.Concat(axis), parts
        if call.name in table.RULES and call.args[0] is call.inputs[0]:
            op = self._by_table(call)
            only_shapes = call.name.endswith("_as")
            if not isinstance(op, Opaque) and (only_shapes or len(call.inputs) == 1):
                return op, call.inputs[:1]
            return op if isinstance(op, Opaque) else Opaque(), call.inputs
        return self._unknown(call), call.inputs

    def _by_table(self, call: Call) -> Op:
        """The operator's rule, less whatever it concludes from sizes that only the example has."""
        op, source = table.read(call), call.inputs[0]
        if call in self.chance.unclear and isinstance(op, ops.Reshape):
            return table.UNKNOWN_ORDER
        for axis in call.quotient_axes:
            _forget_sizes(call.outputs, axis)
        if call.name not in table.CUTS or not call.is_fixed("dim"):
            return op
        axis = table.axis_of(source, call.named["dim"])
        if call.is_fixed(*table.BOUNDS) and not self.chance.moves(source, axis):
            return op
        if isinstance(op, ops.Split):
            _forget_sizes(call.outputs, axis)
            return op
        if self.chance.holds_channels(source, axis):
            return table.UNKNOWN_ORDER
        return ops.Pass(mixes=(axis,), drops=(axis,) if call.name == "select" else ())

    def _unknown(self, call: Call) -> Op:
        if "quant" in call.name:
            return Opaque(Reason.QUANTIZED)
        if call.is_hidden:
            return Opaque(Reason.INLINE)
        return Opaque(Reason.NONLINEAR if is_nonlinear(call, self.trace) else Reason.NO_RULE)

    def _layer(self, call: Call, operands: Operands) -> Op:
        if call.inputs != [operands.source] or not weighted.has_exact_constants(call):
            return Opaque(Reason.DYNAMIC_WEIGHTS)
        if not call.loose.isdisjoint(("alpha", "beta")):
            return Opaque(Reason.DYNAMIC_WEIGHTS)
        access = self.editor.layer_access(call, operands)
        if isinstance(access, Reason):
            return Opaque(access)
        may_pad = self.trace.facts[operands.source].size_was_read or call.frame.reads_sizes
        return weighted.read_layer(call, operands, access, may_pad) or Opaque()

    def _norm(self, call: Call) -> Op:
        has_statistics = call.named.get("running_var") is not None
        if not has_statistics or uses_batch_statistics(call.name, call.named):
            counts = has_statistics or call.name != "instance_norm"
            return Opaque(Reason.KEPT if self.editor.is_kept(call) else Reason.BATCH_STATISTICS, counts)
        if not self._is_ordinary(call):
            return Opaque(Reason.INLINE, is_batch_norm=True)
        if call.inputs != [call.named["input"]] or not weighted.has_exact_constants(call):
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True)
        if self.editor.is_kept(call):
            return Opaque(Reason.KEPT, is_batch_norm=True)
        if "eps" in call.loose:
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True)
        try:
            return self._removable([call], weighted.read_norm(call))
        except ValueError as problem:
            name = self.editor.identify([call], is_norm=True).name
            raise InputError(f"BatchNorm '{name}' {problem}. Repair or retrain it, or protect it with keep") from None

    def _removable(self, calls: list[Call], op: Affine) -> Op:
        access = Reason.KEPT if self.editor.is_kept(calls[0]) else self.editor.norm_access(calls)
        return Opaque(access, is_batch_norm=True) if isinstance(access, Reason) else replace(op, holds=access)

    def _chain(self, call: Call) -> list[Call]:
        """The arithmetic that starts at this call and goes on in the same module with nobody else looking."""
        chain: list[Call] = []
        while call in self.arithmetic and (not chain or call.frame is chain[0].frame):
            chain.append(call)
            readers = self.trace.facts[call.outputs[0]].readers
            if len(readers) != 1 or call.outputs[0].pinned:
                break
            call = readers[0]
        return chain

    def _has_known_numbers(self, chain: list[Call]) -> bool:
        """A factor that came from a size or a value would be another one on the next input."""

        def only_slots(call: Call) -> bool:
            return bool(call.constants) and call.named.get("alpha", 1) == call.named.get("value", 1) == 1

        def is_fixed(constant: Constant) -> bool:
            maker = constant.call
            if maker is None:
                return True
            computes = any(isinstance(maker.named.get(key), int | float) for key in ("other", "exponent", "index"))
            moves = maker.name in ("slice", "narrow")
            return (maker.has_fixed_numbers or not (computes or moves)) and all(map(is_fixed, maker.constants))

        return all((c.has_fixed_numbers or only_slots(c)) and all(map(is_fixed, c.constants)) for c in chain)

    def _frozen_norm(self, chain: list[Call]) -> Op | None:
        """Arithmetic with a square root in its scale is a BatchNorm, whatever its class is called."""
        scale: Array = ONE
        shift: Array = ZERO
        for call in chain:
            factor, offset = self.arithmetic[call]
            scale, shift = scale * factor, shift * factor + offset
        axes = {*varying_axes(scale), *varying_axes(shift)}
        has_root = any(constant.has_root for call in chain for constant in call.constants)
        frame = chain[0].frame
        is_whole_module = frame.items == chain and scale.size > 1 and shift.size > 1
        slots = {slot for call in chain for constant in call.constants for slot in constant.slots}
        if len(axes) > 1 or not ((has_root and len(slots) > 1) or is_whole_module):
            return None
        if not self._has_known_numbers(chain):
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm=True) if has_root else None
        channels = (min(axes), int(np.broadcast(scale, shift).size)) if axes else None
        role = Role.BATCH_NORM if has_root else Role.CONSTANT
        op = self._removable(chain, Affine(compact(scale), compact(shift), role, channels=channels))
        return op if has_root or isinstance(op, Affine) else None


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
    if not isinstance(operand, Constant):
        return Value("a Python number", (), pinned=Reason.INLINE)  # it may come from a size or a value
    # No rule rescales a whole stored tensor, such as a position embedding.
    reason = Reason.NO_RULE if operand.is_stable else Reason.DYNAMIC_WEIGHTS
    return Value(min((slot.name for slot in operand.slots), default="constant"), operand.shape, pinned=reason)
