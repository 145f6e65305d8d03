"""Run a copy of a module on its examples, and record what it computes.

The record shows which layers a BatchNorm can be folded into. It is a `Trace`: each aten operator
that ran, within the module call (`Frame`) that ran it. The `Tracker` writes it, fed from here:

- A dispatch mode hands it every aten operator.
- Wrappers around each `forward` open and close the frames.
- A function mode sees what never becomes an operator, such as `.numpy()`. It also tells the
  operators that Python called from those in TorchScript or an extension.

A tensor that code may read outside the trace is *pinned*, so that no fold changes it: a result of
the model, what a hook sees, what goes to NumPy or another thread, and what outlives the call. A
parameter or buffer (a `Slot`) is marked *volatile* for the same reasons, or if the model sets it,
and no fold then uses it. An `Activation` is any recorded tensor that is not made from slots alone.
"""

import functools
import gc
import threading
from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.core.reasons import Reason
from bnfold.torch.model.closures import ForbidTensorsOf
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import (
    DisableTorchFunction,
    OperatorMode,
    buffers_of,
    has_hooks,
    parameters_of,
)
from bnfold.torch.model.running import isolated, wrapping_forwards
from bnfold.torch.model.tensors import memory_of, stored_tensors, tensors_in, tied_names
from bnfold.torch.trace import scratch
from bnfold.torch.trace.calls import Activation, Call, Frame, Trace, slot_of
from bnfold.torch.trace.tracker import Tracker

_EXPOSING = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "apply_", "map_"}
    | {"__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"}
)
"""These hand a tensor's memory to code that runs no operator."""


class Recording(TorchFunctionMode):
    """A scratch copy of a model, and the trace of the examples that it has run."""

    def __init__(self, source: nn.Module, original: nn.Module | None = None) -> None:
        """`original` is the user's model, where `source` is itself a copy."""
        self.model = scratch.baked_copy(source)
        self.all_modules = dict(self.model.named_modules())
        """Every module, as it was before the model ran."""
        self.modules = scratch.python_modules(self.model)
        """Those that are not TorchScript."""
        self.hooked = {path for path, module in self.modules.items() if has_hooks(module)}
        """The modules that run with a forward hook."""
        self.tied_to_embeddings = scratch.tied_to_embeddings(source)
        """Every name of an embedding's table. A Linear that shares one absorbs no fold."""
        self.baked = {
            path
            for path, module in scratch.python_modules(source).items()
            if path in self.modules
            and parameters_of(module).keys() != parameters_of(self.modules[path]).keys()
        }
        """The modules that compute their weights, as with weight_norm. The copy stores those."""
        self.changing_attributes: set[tuple[str, str]] = set()
        """(module path, name) of each attribute that a run set. Its value is no constant."""
        self.methods_called: dict[str, set[str]] = defaultdict(set)
        """The methods that the examples call directly, such as `encode`, by their module's path."""
        self.trace = Trace(scratch.add_slots(self.model), tied=tied_names(stored_tensors(source)))

        # The copy must not reach the user's own tensors, as it could through a global variable.
        self._originals_guard = ForbidTensorsOf(source, original or source)
        self._thread = threading.get_ident()
        self._is_in_python_call = False
        self._tracker: Tracker
        for path in self.hooked:
            module = self.modules[path]
            module.register_forward_pre_hook(self._pin_for_hook, prepend=True, with_kwargs=True)

    @property
    def restructured(self) -> list[str]:
        """The modules that the model has removed or replaced as it ran."""
        now = set(self.model.modules())
        return [path for path, module in self.all_modules.items() if module not in now]

    def record(self, example: Example) -> None:
        """Run and record one call. Raises `InputError` if the model fails."""
        attributes = {path: dict(vars(module)) for path, module in self.modules.items()}
        if example.method not in self.all_modules:  # it names a method, and not a submodule
            path, _, method = example.method.rpartition(".")
            self.methods_called[path].add(method)
        with isolated(), wrapping_forwards(self.modules, self._call_forward):
            self._run(example)

        # Note each tensor and attribute that the model has assigned during the call.
        now = stored_tensors(self.model)
        for name, slot in self.trace.slots.items():
            slot.is_volatile |= now.get(name) is not slot.tensor
        for path, module in self.modules.items():
            for name, value in vars(module).items():
                if attributes[path].get(name, ...) is not value:
                    self.changing_attributes.add((path, name))

    def _run(self, example: Example) -> None:
        given = example.cloned()
        tracker = self._tracker = Tracker(self.trace, given.tensors)
        explain = functools.partial(example.failure, is_training=self.model.training)
        with failing_as(explain), self, OperatorMode(self._on_operator):
            result = given.run(self.model)
        # The caller sees the result, and whatever the model has put into its arguments.
        self._pin((result, given.args, given.kwargs), Reason.BOUNDARY)
        del result
        # A tensor that is still alive was stored by the model, unless only garbage refers to it.
        if tracker.live_storages():
            gc.collect()
            tracker.pin_live_storages()

    def _pin(self, items: Any, reason: Reason) -> None:
        with DisableTorchFunction():  # so that this use of the tensors is not taken for the model's
            self._tracker.pin(items, reason)

    def _pin_for_hook(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._pin((args, kwargs), Reason.HOOK)

    def _activations_in(self, items: Any) -> list[Activation]:
        with DisableTorchFunction():
            held = [self._tracker.read(tensor) for tensor in tensors_in(items)]
        return [value for value in held if isinstance(value, Activation)]

    def _call_forward(self, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a module's forward in a frame of its own."""
        if threading.get_ident() != self._thread:  # nothing is recorded in another thread
            module = self.modules[path]
            self._pin((args, kwargs, parameters_of(module), buffers_of(module)), Reason.ESCAPES)
            with torch.inference_mode():
                return forward(*args, **kwargs)

        frame = self._open_frame(path, dict(enumerate(args)) | kwargs)
        try:
            result = forward(*args, **kwargs)
            frame.outputs = self._activations_in(result)
            frame.returns_tensor = isinstance(result, Tensor)
        except Exception:
            # Forget a call that ran nothing, as when a caller only tries whether a keyword works.
            if not frame.items:
                self.trace.frames[path].remove(frame)
            raise
        finally:
            self._tracker.frame = frame.parent or frame
        if not path:  # it is the model itself
            self._pin(result, Reason.BOUNDARY)
        elif path in self.hooked:
            self._pin(result, Reason.HOOK)
        return result

    def _open_frame(self, path: str, arguments: dict[int | str, Any]) -> Frame:
        if path in self.hooked:
            self._pin(arguments, Reason.HOOK)
        outer = self._tracker.frame
        frame = Frame(path, outer, inputs=self._activations_in(arguments))
        for key, argument in arguments.items():
            if isinstance(argument, Tensor):
                frame.arguments[key] = Tensor  # the class, since the tensor must not be kept alive
            elif isinstance(argument, bool | Enum):  # a flag may choose a path through forward
                frame.arguments[key] = argument
            else:
                frame.arguments[key] = None
        outer.items.append(frame)
        self.trace.frames[path].append(frame)
        self._tracker.frame = frame
        return frame

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `__cuda_array_interface__`
            name = getattr(func.__self__, "__name__", "")
        self._originals_guard.check((*args, *kwargs.values()))
        with DisableTorchFunction():
            for position, tensor in enumerate(args):
                if isinstance(tensor, Tensor):
                    # `__set__` assigns a property, as in `a.data = b`, which runs no operator.
                    is_exposed = name == "__set__" or (position == 0 and name in _EXPOSING)
                    self._note_access(tensor, is_exposed)

        was_in_python_call = self._is_in_python_call
        self._is_in_python_call = True
        start = len(self.trace.calls)
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_in_python_call = was_in_python_call
        if name == "__getitem__":
            self._pin_if_slice_was_skipped(args[0], args[1], self.trace.calls[start:])
        return result

    def _note_access(self, tensor: Tensor, is_exposed: bool) -> None:
        """Note which module touches a stored tensor, and pin memory that leaves PyTorch.

        A folded norm's tensor is not deleted if another module touches it, if only for its shape.
        """
        slot = slot_of(self._tracker.peek(tensor))
        if slot is not None:
            slot.accessed_in.add(self._tracker.frame)
        if is_exposed:
            self._tracker.expose(tensor)

    def _pin_if_slice_was_skipped(self, tensor: Tensor, index: Any, calls: list[Call]) -> None:
        """Pin the tensor if `calls`, which `tensor[index]` ran, lack one of the index's slices.

        PyTorch runs no operator for `x[:, :16]` if that is all of x. A larger x would be sliced.
        """
        parts = index if isinstance(index, tuple) else (index,)
        slices = [part for part in parts if isinstance(part, slice)]
        bounded = sum(any(n is not None for n in (s.start, s.stop, s.step)) for s in slices)
        if bounded > sum(call.name == "slice" for call in calls):
            for value in self._activations_in(tensor):
                value.pinned = value.pinned or Reason.UNKNOWN_SHAPE

    def _on_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run and record one aten operator."""
        is_outside_python = not self._is_in_python_call
        with DisableTorchFunction():
            result, call = self._tracker.run(
                func, args, kwargs, is_outside_python=is_outside_python
            )
            if self._shows_unseen_work(call):
                self._tracker.pin_live_storages()  # that work may have read any of them
            return result

    def _shows_unseen_work(self, call: Call) -> bool:
        """Whether the call is a sign that some code computes without recorded operators.

        One sign is a tensor that no recorded operator made, as from another thread. The other is
        an operator without tensor arguments from C++, where an extension allocates its result.
        """
        unexplained = self._tracker.unexplained
        self._tracker.unexplained = []
        if call.name == "lift_fresh":  # it announces a tensor from torch.tensor or from_numpy
            return False
        if unexplained:
            return not self._attribute_memory.issuperset(map(memory_of, unexplained))
        return call.is_outside_python and not call.inputs and not call.constants

    @functools.cached_property
    def _attribute_memory(self) -> set[int]:
        """The storages of the tensors that the modules hold, which no operator has to explain."""
        attributes = tensors_in([vars(module) for module in self.modules.values()])
        return set(map(memory_of, (*attributes, *stored_tensors(self.model).values())))
