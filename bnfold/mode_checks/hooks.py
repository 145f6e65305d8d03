"""Observe a few of PyTorch's functions, by wrapping them for as long as someone is looking.

Global module hooks would be simpler. But `torch.compile` warns about them and compiles other code,
and they turn off fast paths, so a watched program would no longer compute what it did.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from bnfold.mode_checks import private

FAILED = object()
After = Callable[[Any], None]
"""Is called after the function, with its result or with `FAILED`."""
Observer = Callable[[tuple[Any, ...], dict[str, Any], bool], After | None]
"""Is called before the function, with its arguments and whether compiled code is calling it."""


class Hook:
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
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        afters: list[After] = []
        result = FAILED
        try:
            _call_observers(
                observers, afters, args, kwargs, private.compiler_callback() is not None
            )
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Take this frame out of the traceback. A bare `raise` does not put it back.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if afters:
                _call_afters(afters, result)

    private.hide_from_compiler(watched, with_callees=False)
    return watched


def _call_observers(observers: list[Observer], afters: list[After], *arguments: Any) -> None:
    for observer in observers.copy():  # another thread may change the list
        after = observer(*arguments)
        if after is not None:
            afters.append(after)


def _call_afters(afters: list[After], result: Any) -> None:
    try:
        afters.pop()(result)
    finally:
        if afters:
            _call_afters(afters, result)


private.hide_from_compiler(_call_observers)
private.hide_from_compiler(_call_afters)

MODULE_CALL = Hook(nn.Module, "__call__")
MODULE_CALL_IN_FX = Hook(*private.MODULE_CALL_IN_FX)
TRAIN = Hook(nn.Module, "train")
LOAD_STATE_DICT = Hook(nn.Module, "load_state_dict")
UNPICKLE = Hook(nn.Module, "__setstate__")
NEW_OPTIMIZER = Hook(torch.optim.Optimizer, "__init__")
BACKWARD = Hook(*private.RUN_BACKWARD)
EXPORT = Hook(torch.export, "export")
