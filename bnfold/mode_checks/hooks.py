"""Observe PyTorch's functions, such as `Module.__call__`, without changing what a program does.

`watch` and `require_eval` use this to see which modules run, and in which mode. A function is
wrapped for as long as someone observes it. PyTorch's global module hooks would be simpler, but they
make `torch.compile` warn and compile different code, and they turn off fast paths.

An observer is called first, and is told whether the call is made under `torch.compile`. If it is a
generator, the function runs at its `yield`:

    def observer(args, kwargs, in_compiled_code):
        print("before", args)
        result = yield  # FAILED if the function raised
        print("after", result)

    with MODULE_CALL.observed_by(observer):
        model(x)
"""

import functools
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from bnfold.mode_checks import private

FAILED = object()
Observing = Generator[None, Any, Any]
Observer = Callable[[tuple[Any, ...], dict[str, Any], bool], Observing | None]


class Hook:
    """One function, by its class or module and its name. Its observers may leave in any order."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = owner
        self._name = name
        self._observers: list[Observer] = []
        self._wrapper: Any = None
        self._lock = threading.Lock()

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        with self._lock:
            if self._wrapper is None:
                self._wrapper = _wrap(getattr(self._owner, self._name), self._observers)
                setattr(self._owner, self._name, self._wrapper)
            self._observers.append(observer)
        try:
            yield
        finally:
            with self._lock:
                self._observers.remove(observer)
                # If someone else has wrapped our wrapper, it stays, and does nothing.
                if not self._observers and getattr(self._owner, self._name) is self._wrapper:
                    setattr(self._owner, self._name, self._wrapper.__wrapped__)
                    self._wrapper = None


def _wrap(original: Callable[..., Any], observers: list[Observer]) -> Callable[..., Any]:
    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # the compiler is tracing this, and must see no observer
            return original(*args, **kwargs)
        waiting: list[Observing] = []
        result = FAILED
        try:
            in_compiled_code = private.compiler_callback() is not None
            _start(observers, waiting, args, kwargs, in_compiled_code)
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Take this frame out of the traceback. A bare `raise` does not put it back.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if waiting:
                _finish(waiting, result)

    private.hide_from_compiler(watched, with_callees=False)  # `original` may still be compiled
    return watched


@private.hide_from_compiler
def _start(observers: list[Observer], waiting: list[Observing], *arguments: Any) -> None:
    """Call each observer, and add to `waiting` the generators that have stopped at a `yield`."""
    for observer in observers.copy():  # another thread may change the list
        observing = observer(*arguments)
        if observing is not None and next(observing, "has returned") is None:
            waiting.append(observing)


@private.hide_from_compiler
def _finish(waiting: list[Observing], result: Any) -> None:
    """Resume every observer, the last one first, even if one of them raises."""
    try:
        with suppress(StopIteration):
            waiting.pop().send(result)
    finally:
        if waiting:
            _finish(waiting, result)


MODULE_CALL = Hook(nn.Module, "__call__")
MODULE_CALL_IN_FX = Hook(*private.MODULE_CALL_IN_FX)  # torch.fx's own copy of `Module.__call__`
TRAIN = Hook(nn.Module, "train")
LOAD_STATE_DICT = Hook(nn.Module, "load_state_dict")
UNPICKLE = Hook(nn.Module, "__setstate__")
NEW_OPTIMIZER = Hook(torch.optim.Optimizer, "__init__")
BACKWARD = Hook(*private.RUN_BACKWARD)
EXPORT = Hook(torch.export, "export")
