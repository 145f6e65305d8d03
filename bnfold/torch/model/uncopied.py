"""Find what `deepcopy` cannot copy in a model: what a copy may share with its original, and what it may not."""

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

_LOCKS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Event,
    threading.Semaphore,
)
_SHARED = (*_LOCKS, SemLock, threading.Thread, Executor, io.TextIOWrapper, ModuleType)
"""These belong to the process, and hold nothing that a model computes with."""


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
    for registry in REGISTRIES if isinstance(item, nn.Module) else ():
        table = members.pop(registry, {})
        members |= dict(table.items())
    return [(join(path, name), part) for name, part in members.items()]
