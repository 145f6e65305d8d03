"""Find the attributes of a model that `copy.deepcopy` fails on.

Locks, threads and open files hold nothing that a model computes with, so the copy shares them.
Any other such attribute is named in the error.
"""

import copy
import io
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from multiprocessing.synchronize import SemLock
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from bnfold.torch.model.private import REGISTRIES
from bnfold.torch.model.tensors import join

_LOCKS = (type(threading.Lock()), type(threading.RLock()), SemLock)
_THREADING = (threading.Condition, threading.Event, threading.Semaphore, threading.Thread, Executor)
_SHARED = (*_LOCKS, *_THREADING, io.TextIOWrapper, ModuleType)


def shareable(model: nn.Module) -> dict[int, Any]:
    """A memo that makes `deepcopy` share the model's locks and the like."""
    return {id(item): item for _, item in _walk(model, "", {}) if isinstance(item, _SHARED)}


def first_uncopyable(model: nn.Module) -> str | None:
    """The path of an attribute that cannot be copied, although all of its parts can."""
    memo = shareable(model)
    for path, item in _walk(model, "", {}):
        if not isinstance(item, Tensor):
            try:
                copy.deepcopy(item, memo | {id(part): part for _, part in _parts(item, path)})
            except Exception:
                return path or None
    return None


def _walk(item: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Each object once, after its parts."""
    if id(item) not in seen and not isinstance(item, str | int | float | type | FunctionType):
        seen[id(item)] = item
        for name, part in _parts(item, path):
            yield from _walk(part, name, seen)
        yield path, item


def _parts(item: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(item, (*_SHARED, Tensor)):
        return []
    if isinstance(item, Mapping):
        return [(f"{path}[{key!r}]", part) for key, part in item.items()]
    if isinstance(item, list | tuple | set):
        return [(f"{path}[{index}]", part) for index, part in enumerate(item)]
    members = dict(getattr(item, "__dict__", {}))
    if isinstance(item, nn.Module):  # write `conv`, as the user does, and not `_modules['conv']`
        for registry in REGISTRIES:
            members.update(members.pop(registry, {}).items())
    return [(join(path, name), part) for name, part in members.items()]
