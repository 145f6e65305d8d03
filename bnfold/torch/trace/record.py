"""Run a scratch copy of the model on its examples, and record what it computes.

A dispatch mode sees every operator. A function mode sees what never becomes one (sizes, `.numpy()`), and tells
operators that Python called from those inside TorchScript or an extension.
"""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.core.graph import Value
from bnfold.core.reasons import Reason
from bnfold.torch.model.closures import ApartFrom
from bnfold.torch.model.copies import isolated
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import (
    DisableTorchFunction,
    OperatorMode,
    buffers_of,
    has_hooks,
    parameters_of,
)
from bnfold.torch.model.tensors import is_plain, memory_of, stored_tensors, tensors_in, tied_names
from bnfold.torch.trace import scratch
from bnfold.torch.trace.arms import reach_of
from bnfold.torch.trace.call_sites import Site, current_site
from bnfold.torch.trace.calls import Call, Constant, Frame, SizeBranch, Trace
from bnfold.torch.trace.loose_numbers import defaults_of, note_arguments, note_attributes
from bnfold.torch.trace.sizes import quotient_axes, watched
from bnfold.torch.trace.tracker import Tracker
from bnfold.torch.trace.unrecorded import axes_sliced_whole, has_tensor_bounds, may_do_more

_SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__", "stride"})
_RANKS = frozenset({"dim", "ndim", "ndimension"})
_EXPORTS = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__"}
)
_EXPORTS |= {"__cuda_array_interface__", "__reduce_ex__", "apply_", "map_"}


class Recorder(TorchFunctionMode):
    def __init__(self, source: nn.Module, original: nn.Module | None = None) -> None:
        """`original` is the user's model, where `source` is itself a copy."""
        self.model, self.trace = scratch.baked_copy(source), Trace()
        self.modules = scratch.python_modules(self.model)
        self.hooked = {path for path, module in self.modules.items() if has_hooks(module)}
        self.patched = scratch.with_fixed_forward(self.modules)
        """Modules that must keep their class and their forward."""
        self.wrapped = {path for path, module in self.modules.items() if "forward" in vars(module)}
        """Modules whose forward was replaced on the instance, as accelerate's hooks do."""
        self.held = dict(self.model.named_modules())
        """Every module, as it was before the model ran."""
        self.trace.tied = tied_names(stored_tensors(source))
        self.tied = scratch.tied_to_embeddings(source)
        before = {
            path: set(parameters_of(module))
            for path, module in scratch.python_modules(source).items()
        }
        self.baked = {
            path
            for path, module in self.modules.items()
            if set(parameters_of(module)) != before[path]
        }
        self.methods = [
            name for name in scratch.own_methods(self.model) if not name.startswith("_")
        ]
        self.methods_run: set[str] = set()
        self.trace.slots = scratch.add_slots(self.model)
        self._foreign = ApartFrom(source, original or source)
        self._thread = threading.get_ident()
        self._paths = {id(module): path for path, module in self.held.items()}
        self._tracker: Tracker
        self._site: Site | None = None
        """Where the running function was called, if numbers that can change were at hand there."""
        self._in_python_call, self._local = False, threading.local()
        for path, module in self.modules.items():
            vars(module)["forward"] = self._framed(path, module, module.forward)
            if path in self.hooked:
                module.register_forward_pre_hook(self._pin_for_hook, prepend=True, with_kwargs=True)
            for name in scratch.own_methods(module):
                if callable(method := getattr(module, name)):
                    vars(module)[name] = self._noted(path, method)
        for name in self.methods:
            vars(self.model)[name] = self._pinning(name, getattr(self.model, name))

    @property
    def restructured(self) -> list[str]:
        """The modules that the model has removed or replaced as it ran."""
        now = set(self.model.modules())
        return [path for path, module in self.held.items() if module not in now]

    def place_in(self, host: str, path: str) -> str:
        """The path by which `host` reaches a module that others hold too. Otherwise `path` itself."""
        inside = self.modules[host].named_modules(prefix=host)
        return next((other for other, module in inside if module is self.modules[path]), path)

    def takes_arguments(self, method: str) -> bool:
        return method in self.methods_run or bool(scratch.required_parameters(self.model, method))

    def record(self, example: Example) -> list[Any]:
        """Runs and records one call. Returns each result's batch size. Raises `InputError` if the model fails."""
        attributes = {path: dict(vars(module)) for path, module in self.modules.items()}
        with isolated():
            given = example.fresh()
            tracker = self._tracker = Tracker(self.trace)
            for tensor in given.tensors:
                tracker.add_input(tensor)
            tracker.strangers.clear()
            method = functools.reduce(getattr, example.method.split("."), self.model)
            note_arguments(
                tracker.frame, (given.args, given.kwargs, defaults_of(method)), from_counts=True
            )
            explain = functools.partial(example.failure, is_training=self.model.training)
            with failing_as(explain), self, OperatorMode(self._on_operator):
                result = given.run(self.model)
            self._pin(result, Reason.BOUNDARY)
            self._pin((given.args, given.kwargs), Reason.BOUNDARY)
            batches = [
                None if tensor.is_nested else tensor.shape[:1] for tensor in tensors_in(result)
            ]
            del result
            if tracker.survivors():
                gc.collect()
                tracker.pin_survivors()
        now = stored_tensors(self.model)
        for name, slot in self.trace.slots.items():
            slot.is_volatile |= now.get(name) is not slot.tensor
        self.patched |= note_attributes(self.trace, self.modules, attributes)
        return batches

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Stops recording, so that the recorder's own use of tensors is not taken for the model's."""
        before = getattr(self._local, "is_paused", False)
        self._local.is_paused = True
        try:
            with DisableTorchFunction():
                yield
        finally:
            self._local.is_paused = before

    def _pin(self, items: Any, reason: Reason) -> None:
        with self._paused():
            self._tracker.pin(items, reason)

    def _pin_for_hook(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._pin((args, kwargs), Reason.HOOK)

    def _values(self, items: tuple[Any, ...]) -> list[Value] | None:
        with self._paused():
            held = [
                self._tracker.read(item) if isinstance(item, Tensor) else None for item in items
            ]
        values = [value for value in held if isinstance(value, Value)]
        return values if len(values) == len(items) else None

    def _framed(
        self, path: str, module: nn.Module, forward: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(forward)
        def framed(*args: Any, **kwargs: Any) -> Any:
            tracker = self._tracker
            if threading.get_ident() != self._thread:  # nothing is recorded in another thread
                self.patched.add(path)
                self._pin((args, kwargs, parameters_of(module), buffers_of(module)), Reason.ESCAPES)
                with torch.inference_mode():
                    return forward(*args, **kwargs)
            if path in self.hooked:
                self._pin((args, kwargs), Reason.HOOK)
            outer = tracker.frame
            frame = Frame(
                path, outer, self._values(scratch.by_position(forward, args, kwargs, not path))
            )
            if outer.path is None:
                note_arguments(frame, (args, kwargs, defaults_of(forward)), from_counts=True)
            elif outer.has_loose_numbers:
                note_arguments(frame, (args, kwargs), outer.is_given_counts)
            outer.items.append(frame)
            self.trace.frames[path].append(frame)
            tracker.frame = frame
            try:
                result = forward(*args, **kwargs)
                (frame.output,) = self._values((result,)) or (None,)
                if frame.has_loose_numbers:
                    note_arguments(outer, result, frame.is_given_counts)
            finally:
                tracker.frame = outer
            if path in self.hooked or not path:
                self._pin(result, Reason.HOOK if path else Reason.BOUNDARY)
            return result

        return framed

    def _noted(self, path: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a method to notice a call from outside its module, which must then keep its class."""

        def noted(*args: Any, **kwargs: Any) -> Any:
            if all(frame.path != path for frame in self._tracker.frame.lineage()):
                self.patched.add(path)
            return method(*args, **kwargs)

        return functools.update_wrapper(noted, method)

    def _pinning(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a public method to pin its arguments and results: users may call it too, so they must not change."""

        @functools.wraps(method)
        def pinning(*args: Any, **kwargs: Any) -> Any:
            self.methods_run.add(name)
            self._pin((args, kwargs), Reason.BOUNDARY)
            result = method(*args, **kwargs)
            self._pin(result, Reason.BOUNDARY)
            return result

        return pinning

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = (
                getattr(func.__self__, "__name__", "") if name == "__get__" else "untyped_storage"
            )
        self._foreign.check((*args, *kwargs.values()))
        with self._paused():
            for position, tensor in enumerate(args):
                if isinstance(tensor, Tensor):
                    self._note_look(
                        tensor, name if position == 0 or name == "untyped_storage" else ""
                    )
        before, time = (self._in_python_call, self._site), len(self.trace.calls)
        self._in_python_call, self._site = True, self._find_site(func, name, args, kwargs)
        try:
            if name == "__getitem__" and self._site and self._site.loose != frozenset():
                self._record_whole_slices(*args)
            result = func(*args, **kwargs)
        finally:
            self._in_python_call, self._site = before
        if not args or not isinstance(args[0], Tensor):
            return result
        with self._paused():
            held = self._tracker.peek(args[0])
        if isinstance(held, Constant):
            return result
        if name in ("view", "reshape") and len(self.trace.calls) > time:
            self.trace.calls[-1].quotient_axes = quotient_axes((*args[1:], *kwargs.values()))
        is_input = held is not None and self.trace.facts[held].maker is None
        self._tracker.frame.is_partial |= may_do_more(name, args, kwargs, result, is_input)
        if name in _SIZES or name in _RANKS:
            with self._paused():
                dim = kwargs.get("dim", args[-1]) if name == "size" else None
                axis = dim % args[0].dim() if isinstance(dim, int) else 0
            return watched(
                result, functools.partial(self._note_size_branch, held, name in _RANKS), axis
            )
        return result

    def _find_site(self, func: Any, name: str, args: Any, kwargs: Any) -> Site | None:
        is_index = name == "__getitem__" and has_tensor_bounds(args[1])
        has_plain_data = not all(isinstance(item, Tensor) for item in (*args, *kwargs.values()))
        if not (is_index or (self._tracker.frame.has_loose_numbers and has_plain_data)):
            return None
        return current_site(name, getattr(Tensor, name, None) is func, self._paths)

    def _record_whole_slices(self, tensor: Tensor, index: Any) -> None:
        """Records a slice that takes a whole axis, such as `x[:, n:]` with n = 0, for which PyTorch runs nothing."""
        with self._paused():
            axes = axes_sliced_whole(tensor.shape, index) if is_plain(tensor) else []
        for axis in axes:
            torch.ops.aten.slice.Tensor(tensor, axis, 0, sys.maxsize)

    def _note_size_branch(self, value: Value | None, is_rank: bool, caller: FrameType) -> None:
        tracker = self._tracker
        tracker.frame.is_partial = True
        if is_rank:  # a fold holds for the examples' number of axes only
            return
        if value is not None:
            value.pinned = value.pinned or Reason.SIZE_BRANCH
        with self._paused():
            reach = reach_of(caller)
            values = {held for held in map(tracker.peek, reach.tensors) if isinstance(held, Value)}
        paths = {self._paths[id(module)] for module in reach.modules if id(module) in self._paths}
        self.trace.size_branches.append(
            SizeBranch(tracker.frame, values, paths, reach.steers_later_code)
        )

    def _note_look(self, tensor: Tensor, name: str) -> None:
        tracker = self._tracker
        held = tracker.peek(tensor)
        if isinstance(held, Constant) and held.slot is not None:
            held.slot.seen_in.add(tracker.frame)
        if name in _EXPORTS:
            tracker.expose(tensor)
        elif name in _SIZES and not isinstance(held, Constant):
            tracker.frame.reads_sizes = True
            if held is not None:
                self.trace.facts[held].size_was_read = True

    def _on_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if getattr(self._local, "is_paused", False):
            return func(*args, **kwargs)
        with DisableTorchFunction():
            find_loose = self._site.loose_names if self._site else None
            result, call = self._tracker.run(
                func, args, kwargs, not self._in_python_call, find_loose
            )
            if self._in_python_call and isinstance(result, int | float):
                self._site = Site(
                    call.name, None
                )  # the function was given a tensor in place of a number
            if self._shows_unseen_work(call):
                self._tracker.pin_survivors()  # any tensor that is still alive may have been read
            return result

    def _shows_unseen_work(self, call: Call) -> bool:
        """Whether unrecorded code has run: an extension allocated a result, or a tensor came from another thread."""
        strangers, self._tracker.strangers = self._tracker.strangers, []
        if strangers and call.name != "lift_fresh":  # that one follows torch.tensor and from_numpy
            return not self._attribute_memory.issuperset(map(memory_of, strangers))
        return (
            call.is_hidden and not call.inputs and not call.constants and call.name != "lift_fresh"
        )

    @functools.cached_property
    def _attribute_memory(self) -> set[int]:
        plain = tensors_in([vars(module) for module in self.modules.values()])
        return set(map(memory_of, (*plain, *stored_tensors(self.model).values())))
