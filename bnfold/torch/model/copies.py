"""Copy a user's model, since bnfold never runs or edits the model itself.

`copy_model` is `copy.deepcopy`, extended to what real models hold:

- A tensor that autograd computed is copied without its history.
- Locks, threads and open files are shared, since a model computes nothing with them.
- Hooks are shared, so that each still writes to the user's own recorder.
- Functions that close over the model are built again, to refer to the copy.

The other functions prepare a model for that: they take off and restore wrappers such as
DataParallel, copy single submodules, and check that the weights hold numbers.
"""

import copy
import io
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from multiprocessing.synchronize import SemLock
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, first_line
from bnfold.torch.model.closures import redirect_functions
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import COMPILED_MODULE, children_of, forward_hooks_of
from bnfold.torch.model.tensors import named_parts, stored_tensors

_LOCKS = (type(threading.Lock()), type(threading.RLock()), SemLock)
_THREADING = (threading.Condition, threading.Event, threading.Semaphore, threading.Thread, Executor)
_SHARED = (*_LOCKS, *_THREADING, io.TextIOWrapper, ModuleType)


class _DetachWhenCopied(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that autograd computed, such as weight_norm's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Make a deep copy, or raise an `InputError` that names the attribute in the way.

    Args:
        model: The model, which does not change.
        memo: What the copy holds in place of some objects, by their ids, as for `copy.deepcopy`.
    """
    given = dict(memo or {})
    # Each dict of hooks gets a shallow copy, so that the hooks in it stay shared.
    for module in model.modules():
        given.update((id(hooks), copy.copy(hooks)) for hooks in forward_hooks_of(module) if hooks)

    memo = dict(given)
    with failing_as(lambda error: _cannot_copy(model, error)):
        with torch.inference_mode(False), _DetachWhenCopied(), warnings.catch_warnings():
            # Some models call train() as they are copied, and a folded model warns about that.
            warnings.filterwarnings("ignore", "This model was folded")
            try:
                result = copy.deepcopy(model, memo)
            except (TypeError, RuntimeError):
                # Try again, and share locks and the like. They are rare, and slow to search for.
                memo = _shared(model) | given
                result = copy.deepcopy(model, memo)
        redirect_functions(result, memo)

    # Restore each module's mode, since torchvision's feature extractor is copied in training mode.
    for module in model.modules():
        copied = memo.get(id(module), module)
        is_training = getattr(module, "training", None)
        if id(module) not in given and getattr(copied, "training", None) != is_training:
            copied.train(is_training)
    return result


def _shared(model: nn.Module) -> dict[int, Any]:
    """A memo that makes `deepcopy` share the model's locks and the like."""
    return {id(item): item for _, item in _walk(model, "", {}) if isinstance(item, _SHARED)}


def _walk(item: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Each object that is not a tensor, once, after its parts, with a path such as `.a[0]`."""
    if id(item) in seen or isinstance(item, Tensor | str | int | float | type | FunctionType):
        return
    seen[id(item)] = item
    if not isinstance(item, _SHARED):
        for key, part in named_parts(list(item) if isinstance(item, set) else item):
            yield from _walk(part, path + key, seen)
    yield path, item


def _cannot_copy(model: nn.Module, error: Exception) -> InputError:
    """Name the first attribute that cannot be copied, although all of its parts can."""
    problem = f"cannot be copied: {first_line(error)}"
    memo = _shared(model)
    for path, item in _walk(model, "", {}):
        # With its parts in the memo, only the object itself is copied.
        parts = {id(part): part for _, part in named_parts(item)}
        try:
            copy.deepcopy(item, memo | parts)
        except Exception:
            name = re.sub(r"\._modules\['(.*?)'\]", r".\1", path).removeprefix(".")
            if name:
                return InputError(f"the model's '{name}' {problem}. Remove it while you fold")
    return InputError(f"the model {problem}. Remove the attribute that copy.deepcopy fails on")


def eval_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode."""
    result = copy_model(model)
    result.eval()  # this returns None if the class has a `train` of its own that does
    return result


def separate(model: nn.Module, paths: Iterable[str]) -> None:
    """Replace the module at each path with a copy of it that shares its tensors.

    A module that the model holds under two names can then be edited under one of them alone.
    """
    for path in paths:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(path)
        shared = {id(tensor): tensor for tensor in stored_tensors(module).values()}
        children_of(model.get_submodule(owner))[name] = copy_model(module, shared)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get(COMPILED_MODULE)
    return model if compiled is None else unwrap(compiled)


def rewrap(model: nn.Module, inner: nn.Module, in_eval_mode: bool = False) -> nn.Module:
    """Put `inner` in copies of the wrappers around `model`, which undoes `unwrap`.

    `in_eval_mode` clears the `training` flag of the wrappers, and leaves `inner` as it is.
    """
    result = copy_model(model, {id(unwrap(model)): inner})
    if in_eval_mode:
        for wrapper in set(result.modules()) - set(inner.modules()):
            wrapper.training = False
    return result


def check_materialized(model: nn.Module, allow_meta: bool = False) -> None:
    """Raise `InputError` if a parameter or buffer holds no numbers yet."""
    for name, tensor in stored_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"'{name}' belongs to a lazy module that has not run yet. Call the model once first"
            )
        if tensor.is_meta and not allow_meta:
            advice = "Load the weights first"
            if any(hasattr(module, "_hf_hook") for module in model.modules()):
                advice = "Fold before accelerate offloads the model"
            raise InputError(f"'{name}' is on the meta device, so it holds no numbers. {advice}")
