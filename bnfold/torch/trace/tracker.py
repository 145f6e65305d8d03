"""Follow tensors from operator to operator, through views and in-place writes.

A tensor is known by its storage and its place in it, not by its Python object, so `.data` and `.detach()` hide nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from bnfold.core.graph import Value
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason
from bnfold.torch.model.operators import (
    COPIES,
    by_name,
    is_random,
    schema_of,
    uses_batch_statistics,
)
from bnfold.torch.model.private import tree_leaves
from bnfold.torch.model.tensors import is_plain, precision_of, tensors_in
from bnfold.torch.trace.calls import Call, Constant, Facts, Frame, Memory, Slot, Trace, slots_of

_MAX_CONSTANT_DEPTH = 24


@dataclass(eq=False)
class _Storage:
    memory: Memory = field(default_factory=Memory)
    views: dict[Any, tuple[Value | Constant, int]] = field(default_factory=dict)
    """What each view held, and after how many writes."""
    written: Value | Constant | None = None
    is_input: bool = False


class Tracker:
    """Records the operators of one example call into the trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.frame = trace, Frame(None)
        self.unexplained: list[Tensor] = []
        """Tensors that no recorded operator made."""
        trace.runs.append(self.frame)
        self._storages: dict[Any, _Storage] = {}
        self._unusual: list[Tensor] = []
        for slot in trace.slots.values():
            self._bind(slot.tensor, Constant(tuple(slot.tensor.shape), frozenset([slot])))

    def _place(self, tensor: Tensor) -> tuple[_Storage, Any]:
        if is_plain(tensor):
            key: Any = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
            view: Any = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        else:
            key, view = id(tensor), None
            self._unusual.append(tensor)  # keeps the id from being used again
        return self._storages.get(key) or self._storages.setdefault(key, _Storage()), view

    def _bind(self, tensor: Tensor, held: Value | Constant) -> None:
        storage, view = self._place(tensor)
        storage.views[view] = held, len(storage.memory.writes)

    def _new_value(self, tensor: Tensor, maker: Call | None) -> Value:
        plain, precision = is_plain(tensor), precision_of(tensor.dtype)
        value = Value("input", tuple(tensor.shape) if plain else None, precision or FLOAT32)
        if not plain:
            value.pinned = Reason.QUANTIZED if tensor.is_quantized else Reason.NO_RULE
        strides = tensor.stride() if plain else ()
        facts = Facts(
            self._place(tensor)[0].memory, tensor.dtype, strides, len(self.trace.calls), maker=maker
        )
        facts.from_input = maker is not None and any(
            self.trace.facts[source].from_input for source in maker.inputs
        )
        self.trace.facts[value] = facts
        self._bind(tensor, value)
        return value

    def peek(self, tensor: Tensor) -> Value | Constant | None:
        """What the tensor held when it was last seen."""
        storage, view = self._place(tensor)
        return storage.views[view][0] if view in storage.views else None

    def read(self, tensor: Tensor) -> Value | Constant:
        storage, view = self._place(tensor)
        storage.memory.last_read = len(self.trace.calls)
        held, writes = storage.views.get(view, (None, 0))
        if held is not None and writes == len(storage.memory.writes):
            return held
        if not storage.views:
            storage.memory.is_external = True
            self.unexplained.append(tensor)
            return self._new_value(tensor, None)
        # The memory was written through another view, or this view is new. Add a step that no fold may cross.
        sources = (
            [held, storage.written] if held else [other for other, _ in storage.views.values()]
        )
        call = self._call(None, "write through a view", tuple(sources), {})
        self._mark_volatile(call.constants)
        self._append(call, [tensor])
        return call.outputs[0]

    def pin(self, items: Any, reason: Reason) -> None:
        """Forbid a fold to change any tensor among `items`."""
        for held in map(self.read, tensors_in(items)):
            self._pin_held(held, reason)

    def _pin_held(self, held: Value | Constant, reason: Reason) -> None:
        if isinstance(held, Value):
            held.pinned = held.pinned or reason
            self.trace.facts[held].memory.is_external = True
        else:
            self._mark_volatile([held])

    def add_input(self, tensor: Tensor) -> None:
        self.pin(tensor, Reason.BOUNDARY)
        self._place(tensor)[0].is_input = True
        if isinstance(value := self.read(tensor), Value):
            self.trace.facts[value].from_input = True

    def expose(self, tensor: Tensor) -> None:
        """Pins everything in the tensor's memory, which is being handed to code that cannot be followed."""
        self.read(tensor)
        self.frame.reads_values = True
        self._pin_storage(self._place(tensor)[0])

    def survivors(self) -> list[_Storage]:
        """The storages of activations that something still refers to."""
        return [
            storage
            for key, storage in self._storages.items()
            if isinstance(key, StorageWeakRef)
            and not key.expired()  # type: ignore[no-untyped-call]
            and any(
                isinstance(held, Value) and self.trace.facts[held].maker
                for held, _ in storage.views.values()
            )
        ]

    def pin_survivors(self) -> None:
        for storage in self.survivors():
            self._pin_storage(storage)

    def _pin_storage(self, storage: _Storage) -> None:
        storage.memory.is_external = True
        for held, _ in storage.views.values():
            self._pin_held(held, Reason.BOUNDARY if storage.is_input else Reason.ESCAPES)

    def run(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        is_hidden: bool = False,
        symbolic: Collection[str] = (),
    ) -> tuple[Any, Call]:
        """Run an operator and record it."""
        schema = schema_of(func)
        call = self._call(
            func, schema.name, self._resolve(tuple(args)), self._resolve(dict(kwargs))
        )
        call.is_hidden = is_hidden
        call.symbolic = frozenset(symbolic)
        result = func(*args, **kwargs)
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        made = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if self._hands_on(call, args, result):
            return result, call
        for constant in call.constants:
            if constant.slot is not None:
                constant.slot.uses.append(call)
        if uses_batch_statistics(
            call.name, call.named
        ):  # these schemas do not declare their writes
            self._mark_volatile([call.named.get("running_mean"), call.named.get("running_var")])
        targets = [
            t for name in schema.written for t in tree_leaves(by_name(func, args, kwargs)[name])
        ]
        targets = [target for target in targets if isinstance(target, Tensor)]
        for target in targets:
            self._write(call, target)
        made += [target for target in targets if not any(target is tensor for tensor in made)]
        if any(isinstance(leaf, bool | int | float | complex) for leaf in leaves):
            self.frame.reads_values = True
            for slot in slots_of([call]):
                slot.reaches[call] = None
        if self._is_constant(call):
            self._bind_constants(call, made)
        else:
            self._append(call, made)
        for target in targets:
            self._place(target)[0].written = self.peek(target)
        return result, call

    def _resolve(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.read(item)
        if isinstance(item, dict):
            return {key: self._resolve(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self._resolve, item))
        return item

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(
            func, name, args, kwargs, by_name(func, args, kwargs), self.frame, len(self.trace.calls)
        )
        for argument in (*args, *kwargs.values()):
            for leaf in tree_leaves(argument) if isinstance(argument, list | tuple) else [argument]:
                if isinstance(leaf, Value):
                    call.inputs.append(leaf)
                elif isinstance(leaf, Constant):
                    call.constants.append(leaf)
        return call

    def _hands_on(self, call: Call, args: Any, result: Any) -> bool:
        """Whether the operator returned its input unchanged, and would on every call."""
        idle = call.is_copy or call.is_idle_dropout
        return (
            idle
            and not call.is_hidden
            and isinstance(result, Tensor)
            and self._place(result) == self._place(args[0])
        )

    def _write(self, call: Call, target: Tensor) -> None:
        storage = self._place(target)[0]
        call.writes = True
        storage.memory.writes.append(call.time)
        self._mark_volatile(
            [held for held, _ in storage.views.values() if isinstance(held, Constant) and held.slot]
        )

    def _is_constant(self, call: Call) -> bool:
        if call.inputs or not call.constants or "::" in call.name or "empty" in call.name:
            return False
        depth = max(constant.depth for constant in call.constants)
        return depth < _MAX_CONSTANT_DEPTH and not is_random(call.func, call.named)

    def _bind_constants(self, call: Call, made: list[Tensor]) -> None:
        slots = slots_of([call])
        depth = 1 + max(constant.depth for constant in call.constants)
        is_root = call.name in ("sqrt", "rsqrt") or (
            call.name == "pow" and call.named["exponent"] in (0.5, -0.5)
        )
        has_root = is_root or any(constant.has_root for constant in call.constants)
        computes = call.name in COPIES or not getattr(call.func, "is_view", False)
        epsilons = [
            torch.finfo(tensor.dtype).eps
            for tensor in made
            if computes and tensor.is_floating_point()
        ]
        rounding = max([*epsilons, *(constant.rounding for constant in call.constants)])
        for position, tensor in enumerate(made):
            # A view of a whole slot stays that slot, so that later uses of it are still counted.
            if (
                call.writes
                or not isinstance(known := self.peek(tensor), Constant)
                or known.slot is None
            ):
                self._bind(
                    tensor,
                    Constant(tuple(tensor.shape), slots, call, position, depth, has_root, rounding),
                )

    def _append(self, call: Call, made: list[Tensor]) -> None:
        call.outputs = [self._new_value(tensor, call) for tensor in made]
        for value in call.inputs:
            self.trace.facts[value].readers.append(call)
            self.trace.facts[value].memory.last_read = call.time
        for slot in slots_of([call]):
            slot.reaches[call] = None
        self.trace.calls.append(call)
        self.frame.items.append(call)

    @staticmethod
    def _mark_volatile(constants: list[Any]) -> None:
        slots: list[Slot] = [
            slot for held in constants if isinstance(held, Constant) for slot in held.slots
        ]
        for slot in slots:
            slot.is_volatile = True
