"""Record operators into a trace, and follow their tensors through views and in-place writes.

BatchNorm folds are planned from the trace, so it must show every use of a tensor that a fold might
change. The caller hands each aten operator to `Tracker.run`. The tracker knows what each live
tensor holds: a `Constant` for a parameter or buffer (a "slot") and for what is computed from those
alone, and an `Activation` for all else. It records a `Call` with those in place of the tensors.

A tensor is known by its storage and its view of that storage, not by its Python object, so `.data`
and `.detach()` hide nothing. To "pin" a tensor is to forbid any fold that would change it. For a
constant, that means marking its slots *volatile*. A call's "time" is its position in the trace.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason
from bnfold.torch.model.operators import by_name, is_random, schema_of, uses_batch_statistics
from bnfold.torch.model.private import tree_leaves
from bnfold.torch.model.tensors import is_plain, precision_of, tensors_in
from bnfold.torch.trace.calls import (
    Activation,
    Call,
    Constant,
    Frame,
    Memory,
    Trace,
    slot_of,
    slots_of,
)

Held = Activation | Constant
"""What the trace has in place of a tensor."""

_MAX_CONSTANT_DEPTH = 24
"""A longer chain of operators on constants gives an activation, so recomputing stays bounded."""


@dataclass(eq=False)
class _Storage(Memory):
    """A storage with the tensors that view it.

    `Memory` adds the times of its reads and writes, and `is_external`: unrecorded code can see it.
    """

    views: dict[Any, tuple[Held, int]] = field(default_factory=dict)
    """What each view held, and how many in-place writes the storage had seen by then."""
    last_written: Held | None = None
    """The result of the latest in-place write, through whichever view."""
    is_input: bool = False

    def contents(self) -> list[Held]:
        return [held for held, _ in self.views.values()]


class Tracker:
    """Records the operators of one call of the model, whose tensor arguments are `inputs`.

    Attributes:
        frame: The module call that is running.
        unexplained: The tensors that were read although no recorded operator made them. They may
            be a sign that some code, such as another thread, computes unseen.
    """

    def __init__(self, trace: Trace, inputs: Iterable[Tensor]) -> None:
        self.trace = trace
        self.frame = Frame(path=None)
        self.unexplained: list[Tensor] = []
        self._storages: dict[Any, _Storage] = defaultdict(_Storage)
        self._kept_alive: list[Tensor] = []
        trace.runs.append(self.frame)
        for slot in trace.slots.values():
            self._bind(slot.tensor, Constant(tuple(slot.tensor.shape), frozenset([slot])))
        for tensor in inputs:
            held = self.read(tensor)
            _pin(held, Reason.BOUNDARY)
            self._storage(tensor).is_input = True
            if isinstance(held, Activation):
                held.depends_on_input = True
        self.unexplained.clear()  # no operator makes the inputs, and that is as it should be

    def run(self, func: Any, args: Any, kwargs: Any, **fields: Any) -> tuple[Any, Call]:
        """Run an operator, and return its result and its record. `fields` go to the `Call`."""
        call = self._new_call(func, schema_of(func).name, args, kwargs, **fields)
        result = func(*args, **kwargs)
        # A copy or cast that returns its input, as `x.to(x.dtype)` does, is left out of the trace.
        may_be_no_op = call.is_copy and not call.is_outside_python and isinstance(result, Tensor)
        if may_be_no_op and self._locate(result) == self._locate(args[0]):
            return result, call

        # A fold may edit a slot only if it accounts for all its readers. `direct_calls` are given
        # the slot itself. `dependent_calls` make an activation or a Python number from it, perhaps
        # by way of other constants.
        for constant in call.constants:
            if constant.slot is not None:
                constant.slot.direct_calls.append(call)
        written = self._record_writes(call, args, kwargs)
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        if any(isinstance(leaf, bool | int | float | complex) for leaf in leaves):
            self.frame.reads_values = True  # Python gets a number, as from `item()`
            for slot in slots_of([call]):
                slot.dependent_calls[call] = None

        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        outputs += [tensor for tensor in written if not any(tensor is each for each in outputs)]
        if _gives_constants(call):
            self._bind_constants(call, outputs)
        else:
            self._append(call, outputs)
        for tensor in written:
            self._storage(tensor).last_written = self.peek(tensor)
        return result, call

    def peek(self, tensor: Tensor) -> Held | None:
        """What the tensor held when it was last seen. This does not count as a read."""
        storage, view = self._locate(tensor)
        return storage.views[view][0] if view in storage.views else None

    def read(self, tensor: Tensor) -> Held:
        """What the tensor holds now."""
        storage, view = self._locate(tensor)
        storage.last_read = len(self.trace.calls)
        held, writes = storage.views.get(view, (None, 0))
        if held is not None and writes == len(storage.write_times):
            return held
        if not storage.views:  # the storage has never been seen
            storage.is_external = True
            self.unexplained.append(tensor)
            return self._new_activation(tensor, None)

        # The storage was written through another view, or no operator made this view.
        # Record that as a call of an unknown operator, which no fold can cross.
        sources = [held, storage.last_written] if held else storage.contents()
        call = self._new_call(func=None, name="write through a view", args=sources, kwargs={})
        _mark_volatile(call.constants)
        self._append(call, [tensor])
        return call.outputs[0]

    def pin(self, items: Any, reason: Reason) -> None:
        """Forbid a fold to change any tensor among `items`, which may be nested."""
        for tensor in tensors_in(items):
            _pin(self.read(tensor), reason)

    def expose(self, tensor: Tensor) -> None:
        """Pin the tensor's whole storage, since code that is not recorded, like numpy, gets it."""
        self.read(tensor)
        self.frame.reads_values = True
        _pin_storage(self._storage(tensor))

    def live_storages(self) -> list[_Storage]:
        """The storages of computed activations that are still alive, as after `self.last = x`."""
        alive = []
        for key, storage in self._storages.items():
            if isinstance(key, int) or key.expired():  # it is no real storage, or it was freed
                continue
            activations = (held for held in storage.contents() if isinstance(held, Activation))
            if any(value.maker for value in activations):
                alive.append(storage)
        return alive

    def pin_live_storages(self) -> None:
        for storage in self.live_storages():
            _pin_storage(storage)

    def _locate(self, tensor: Tensor) -> tuple[_Storage, Any]:
        """The tensor's storage, and the key of its view."""
        if not is_plain(tensor):  # a sparse, nested or quantized one, or a subclass, goes by its id
            self._kept_alive.append(tensor)  # so that no other tensor gets its id
            return self._storages[id(tensor)], None
        key = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        return self._storages[key], view

    def _storage(self, tensor: Tensor) -> _Storage:
        return self._locate(tensor)[0]

    def _bind(self, tensor: Tensor, held: Held) -> None:
        storage, view = self._locate(tensor)
        storage.views[view] = held, len(storage.write_times)

    def _new_activation(self, tensor: Tensor, maker: Call | None) -> Activation:
        value = Activation(
            name="input",  # lifting renames the results of operators
            precision=precision_of(tensor.dtype) or FLOAT32,
            memory=self._storage(tensor),
            dtype=tensor.dtype,
            time=len(self.trace.calls),
            maker=maker,
            depends_on_input=maker is not None
            and any(each.depends_on_input for each in maker.inputs),
        )
        if is_plain(tensor):
            value.shape = value.example_shape = tuple(tensor.shape)
            value.strides = tensor.stride()
        else:
            value.pinned = Reason.QUANTIZED if tensor.is_quantized else Reason.NO_RULE
        self.trace.activations.append(value)
        self._bind(tensor, value)
        return value

    def _new_call(self, func: Any, name: str, args: Any, kwargs: Any, **fields: Any) -> Call:
        leaves: list[Any] = []

        def resolve(leaf: Any) -> Any:
            leaves.append(self.read(leaf) if isinstance(leaf, Tensor) else leaf)
            return leaves[-1]

        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), resolve)
        named = by_name(func, args, kwargs)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Activation)]
        constants = [leaf for leaf in leaves if isinstance(leaf, Constant)]
        time = len(self.trace.calls)
        return Call(func, name, args, kwargs, named, self.frame, time, inputs, constants, **fields)

    def _record_writes(self, call: Call, args: Any, kwargs: Any) -> list[Tensor]:
        """Record what the operator has overwritten in place, and return those tensors."""
        # Such a norm updates its running statistics, although its schema may not say so.
        if uses_batch_statistics(call.name, call.named):
            _mark_volatile([call.named.get("running_mean"), call.named.get("running_var")])
        written = []
        for name in schema_of(call.func).written:
            written += tensors_in(by_name(call.func, args, kwargs)[name])
        for tensor in written:
            call.is_in_place = True
            storage = self._storage(tensor)
            storage.write_times.append(call.time)
            _mark_volatile(filter(slot_of, storage.contents()))
        return written

    def _bind_constants(self, call: Call, outputs: list[Tensor]) -> None:
        """Record the outputs of a call on constants as constants too."""
        slots = slots_of([call])
        computed_by = frozenset([call]).union(
            *(constant.computed_by for constant in call.constants)
        )
        depth = 1 + max(constant.depth for constant in call.constants)
        epsilons = [constant.coarsest_epsilon for constant in call.constants]
        if call.is_copy or not getattr(call.func, "is_view", False):  # a view rounds nothing
            epsilons += [torch.finfo(x.dtype).eps for x in outputs if x.is_floating_point()]
        for position, tensor in enumerate(outputs):
            # A view of a whole slot stays that slot, so that later uses of it are still counted.
            if call.is_in_place or slot_of(self.peek(tensor)) is None:
                shape = tuple(tensor.shape)
                constant = Constant(
                    shape, slots, call, position, computed_by, depth, coarsest_epsilon=max(epsilons)
                )
                self._bind(tensor, constant)

    def _append(self, call: Call, outputs: list[Tensor]) -> None:
        """Add a call that makes activations to the trace."""
        call.outputs = [self._new_activation(tensor, call) for tensor in outputs]
        for value in call.inputs:
            value.users.append(call)
            value.memory.last_read = call.time
        for slot in slots_of([call]):
            slot.dependent_calls[call] = None
        self.trace.calls.append(call)
        self.frame.items.append(call)


def _gives_constants(call: Call) -> bool:
    """Whether it is an aten operator on constants alone, which gives the same on every call."""
    if call.inputs or not call.constants or call.is_custom_operator:
        return False
    if "empty" in call.name:  # `empty_like` and its kin return uninitialised memory
        return False
    depth = max(constant.depth for constant in call.constants)
    return depth < _MAX_CONSTANT_DEPTH and not is_random(call.func, call.named)


def _pin(held: Held, reason: Reason) -> None:
    if isinstance(held, Activation):
        held.pinned = held.pinned or reason
        held.memory.is_external = True
    else:
        _mark_volatile([held])


def _pin_storage(storage: _Storage) -> None:
    storage.is_external = True
    for held in storage.contents():
        _pin(held, Reason.BOUNDARY if storage.is_input else Reason.ESCAPES)


def _mark_volatile(operands: Iterable[object]) -> None:
    """Mark the stored tensors behind the constants among these operands as unfit for a fold."""
    for operand in operands:
        if isinstance(operand, Constant):
            for slot in operand.slots:
                slot.is_volatile = True
