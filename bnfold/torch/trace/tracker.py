"""Follow tensors from operator to operator, through views and in-place writes.

The tracker maps each live tensor to what it holds in the trace: a `Value` for an activation, or a
`Constant` for a stored tensor and for what is computed from stored ones alone. A tensor is known
by its storage and its view of that storage, not by its Python object, so `.data` and `.detach()`
hide nothing. To "pin" a value is to forbid any fold that would change it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from bnfold.core.graph import Value
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason
from bnfold.torch.model.operators import (
    by_name,
    is_random,
    schema_of,
    uses_batch_statistics,
)
from bnfold.torch.model.private import tree_leaves
from bnfold.torch.model.tensors import is_plain, precision_of, tensors_in
from bnfold.torch.trace.calls import (
    Call,
    Constant,
    Facts,
    Frame,
    Memory,
    Trace,
    slot_of,
    slots_of,
)

_MAX_CONSTANT_DEPTH = 24


@dataclass(eq=False)
class _Storage:
    """One storage, and the tensors that view it.

    Attributes:
        memory: What the trace records about it.
        views: What each view held, and how many in-place writes the storage had seen by then.
        written: The result of the last in-place write.
        is_input: Whether it belongs to an input of the model.
    """

    memory: Memory = field(default_factory=Memory)
    views: dict[Any, tuple[Value | Constant, int]] = field(default_factory=dict)
    written: Value | Constant | None = None
    is_input: bool = False

    def contents(self) -> list[Value | Constant]:
        return [held for held, _ in self.views.values()]


class Tracker:
    """Records the operators of one example call into the trace.

    Attributes:
        frame: The module call that is running.
        unexplained: The tensors that were read although no recorded operator made them.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.frame = Frame(None)
        self.unexplained: list[Tensor] = []
        self._storages: dict[Any, _Storage] = defaultdict(_Storage)
        self._kept_alive: list[Tensor] = []
        trace.runs.append(self.frame)
        for slot in trace.slots.values():
            self._bind(slot.tensor, Constant(tuple(slot.tensor.shape), frozenset([slot])))

    def run(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        is_hidden: bool = False,
        symbolic: Collection[str] = (),
    ) -> tuple[Any, Call]:
        """Run an operator and record it. `Call` explains `is_hidden` and `symbolic`."""
        name = schema_of(func).name
        call = self._new_call(func, name, self._resolve(tuple(args)), self._resolve(dict(kwargs)))
        call.is_hidden = is_hidden
        call.symbolic = frozenset(symbolic)
        result = func(*args, **kwargs)
        if self._is_identity(call, args, result):
            return result, call

        for constant in call.constants:
            if constant.slot is not None:
                constant.slot.uses.append(call)
        written = self._record_writes(call, args, kwargs)
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        if any(isinstance(leaf, bool | int | float | complex) for leaf in leaves):
            self.frame.reads_values = True
            for slot in slots_of([call]):
                slot.reaches[call] = None

        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        outputs += [tensor for tensor in written if not any(tensor is each for each in outputs)]
        if _gives_constants(call):
            self._bind_constants(call, outputs)
        else:
            self._append(call, outputs)
        for tensor in written:
            self._storage(tensor).written = self.peek(tensor)
        return result, call

    def peek(self, tensor: Tensor) -> Value | Constant | None:
        """What the tensor held when it was last seen. This does not count as a read."""
        storage, view = self._locate(tensor)
        return storage.views[view][0] if view in storage.views else None

    def read(self, tensor: Tensor) -> Value | Constant:
        """What the tensor holds now."""
        storage, view = self._locate(tensor)
        storage.memory.last_read = len(self.trace.calls)
        held, writes = storage.views.get(view, (None, 0))
        if held is not None and writes == len(storage.memory.writes):
            return held
        if not storage.views:
            storage.memory.is_external = True
            self.unexplained.append(tensor)
            return self._new_value(tensor, None)

        # The storage was written through another view, or no operator made this view.
        # Record that as a call without a rule, which no fold can cross.
        sources = [held, storage.written] if held else storage.contents()
        call = self._new_call(None, "write through a view", tuple(sources), {})
        _mark_volatile(call.constants)
        self._append(call, [tensor])
        return call.outputs[0]

    def add_input(self, tensor: Tensor) -> None:
        """Record an input of the model."""
        value = self.read(tensor)
        self._pin(value, Reason.BOUNDARY)
        self._storage(tensor).is_input = True
        if isinstance(value, Value):
            self.trace.facts[value].from_input = True

    def pin(self, items: Any, reason: Reason) -> None:
        """Forbid a fold to change any tensor among `items`."""
        for tensor in tensors_in(items):
            self._pin(self.read(tensor), reason)

    def expose(self, tensor: Tensor) -> None:
        """Pin all of the tensor's storage, which goes to code that runs no operator, as numpy."""
        self.read(tensor)
        self.frame.reads_values = True
        self._pin_storage(self._storage(tensor))

    def survivors(self) -> list[_Storage]:
        """The storages of activations that something still refers to."""
        alive = []
        for key, storage in self._storages.items():
            if isinstance(key, StorageWeakRef) and not key.expired():  # type: ignore[no-untyped-call]
                values = [held for held in storage.contents() if isinstance(held, Value)]
                if any(self.trace.facts[value].maker for value in values):
                    alive.append(storage)
        return alive

    def pin_survivors(self) -> None:
        for storage in self.survivors():
            self._pin_storage(storage)

    def _pin(self, held: Value | Constant, reason: Reason) -> None:
        if isinstance(held, Value):
            held.pinned = held.pinned or reason
            self.trace.facts[held].memory.is_external = True
        else:
            _mark_volatile([held])

    def _pin_storage(self, storage: _Storage) -> None:
        storage.memory.is_external = True
        for held in storage.contents():
            self._pin(held, Reason.BOUNDARY if storage.is_input else Reason.ESCAPES)

    def _locate(self, tensor: Tensor) -> tuple[_Storage, Any]:
        """The tensor's storage, and the key of its view."""
        if not is_plain(tensor):  # it has no storage to go by
            self._kept_alive.append(tensor)  # so that no other tensor gets its id
            return self._storages[id(tensor)], None
        key = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        return self._storages[key], view

    def _storage(self, tensor: Tensor) -> _Storage:
        return self._locate(tensor)[0]

    def _bind(self, tensor: Tensor, held: Value | Constant) -> None:
        storage, view = self._locate(tensor)
        storage.views[view] = held, len(storage.memory.writes)

    def _new_value(self, tensor: Tensor, maker: Call | None) -> Value:
        value = Value("input", None, precision_of(tensor.dtype) or FLOAT32)
        memory = self._storage(tensor).memory
        facts = Facts(memory, tensor.dtype, (), len(self.trace.calls), maker=maker)
        if is_plain(tensor):
            value.shape = tuple(tensor.shape)
            facts.strides = tensor.stride()
        else:
            value.pinned = Reason.QUANTIZED if tensor.is_quantized else Reason.NO_RULE
        if maker is not None:
            facts.from_input = any(self.trace.facts[each].from_input for each in maker.inputs)
        self.trace.facts[value] = facts
        self._bind(tensor, value)
        return value

    def _resolve(self, item: Any) -> Any:
        """Replace each tensor in an operator's arguments with what it holds."""
        if isinstance(item, Tensor):
            return self.read(item)
        if isinstance(item, dict):
            return {key: self._resolve(part) for key, part in item.items()}
        if isinstance(item, list):
            return list(map(self._resolve, item))
        if isinstance(item, tuple):
            return tuple(map(self._resolve, item))
        return item

    def _new_call(self, func: Any, name: str, args: Any, kwargs: Any) -> Call:
        named = by_name(func, args, kwargs)
        call = Call(func, name, args, kwargs, named, self.frame, len(self.trace.calls))
        for argument in (*args, *kwargs.values()):
            leaves = tree_leaves(argument) if isinstance(argument, list | tuple) else [argument]
            for leaf in leaves:
                if isinstance(leaf, Value):
                    call.inputs.append(leaf)
                elif isinstance(leaf, Constant):
                    call.constants.append(leaf)
        return call

    def _is_identity(self, call: Call, args: Any, result: Any) -> bool:
        """Whether the operator returned its input unchanged, and would on every call."""
        if call.is_hidden or not (call.is_copy or call.is_idle_dropout):
            return False
        return isinstance(result, Tensor) and self._locate(result) == self._locate(args[0])

    def _record_writes(self, call: Call, args: Any, kwargs: Any) -> list[Tensor]:
        """Record what the operator has overwritten in place, and return those tensors."""
        if uses_batch_statistics(call.name, call.named):  # these schemas do not declare it
            _mark_volatile([call.named.get("running_mean"), call.named.get("running_var")])
        written = []
        for name in schema_of(call.func).written:
            written += tensors_in(by_name(call.func, args, kwargs)[name])
        for tensor in written:
            call.writes = True
            storage = self._storage(tensor)
            storage.memory.writes.append(call.time)
            _mark_volatile(held for held in storage.contents() if slot_of(held))
        return written

    def _bind_constants(self, call: Call, outputs: list[Tensor]) -> None:
        """Record the outputs of a call on constants as constants too."""
        slots = slots_of([call])
        depth = 1 + max(constant.depth for constant in call.constants)
        has_root = _is_square_root(call) or any(constant.has_root for constant in call.constants)
        epsilons = [constant.rounding for constant in call.constants]
        if call.is_copy or not getattr(call.func, "is_view", False):  # a view rounds nothing
            epsilons += [torch.finfo(x.dtype).eps for x in outputs if x.is_floating_point()]
        for position, tensor in enumerate(outputs):
            # A view of a whole slot stays that slot, so that later uses of it are still counted.
            if call.writes or slot_of(self.peek(tensor)) is None:
                shape = tuple(tensor.shape)
                constant = Constant(shape, slots, call, position, depth, has_root, max(epsilons))
                self._bind(tensor, constant)

    def _append(self, call: Call, outputs: list[Tensor]) -> None:
        """Add a call that makes activations to the trace."""
        call.outputs = [self._new_value(tensor, call) for tensor in outputs]
        for value in call.inputs:
            self.trace.facts[value].readers.append(call)
            self.trace.facts[value].memory.last_read = call.time
        for slot in slots_of([call]):
            slot.reaches[call] = None
        self.trace.calls.append(call)
        self.frame.items.append(call)


def _gives_constants(call: Call) -> bool:
    """Whether it is an aten operator on constants alone, which gives the same on every call."""
    if call.inputs or not call.constants or "::" in call.name or "empty" in call.name:
        return False
    depth = max(constant.depth for constant in call.constants)
    return depth < _MAX_CONSTANT_DEPTH and not is_random(call.func, call.named)


def _is_square_root(call: Call) -> bool:
    if call.name == "pow":
        return call.named["exponent"] in (0.5, -0.5)
    return call.name in ("sqrt", "rsqrt")


def _mark_volatile(operands: Iterable[object]) -> None:
    """Mark the stored tensors behind the constants among these operands as unfit for a fold."""
    for operand in operands:
        if isinstance(operand, Constant):
            for slot in operand.slots:
                slot.is_volatile = True
