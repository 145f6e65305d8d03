"""Point the functions that a copied model holds at the copy, and refuse a copy that still reaches its original.

`deepcopy` shares functions, so a hook or a lambda that closes over `self` would go on using the original.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError
from bnfold.torch.model.private import forward_hooks_of
from bnfold.torch.model.tensors import stored_tensors


class ApartFrom(TorchFunctionMode):
    """Raises before an operator gets a tensor of these models. Use it while a copy of them runs."""

    def __init__(self, *models: nn.Module) -> None:
        self._names = {
            id(tensor): name for model in models for name, tensor in stored_tensors(model).items()
        }

    def check(self, arguments: Iterable[object]) -> None:
        for argument in arguments:
            if id(argument) in self._names:
                raise _still_uses(
                    f"the original's '{self._names[id(argument)]}', through a closure or a global"
                )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.check((*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


def _still_uses(what: str) -> InputError:
    return InputError(
        f"a copy of the model still uses {what}. Read it from self, or from a hook's module argument"
    )


def rebind_functions(model: nn.Module, copies: Mapping[int, Any]) -> None:
    """Points the functions that `model` holds at its own parts. `copies` is the memo of the deep copy."""
    members = {name for module in model.modules() for name, _ in module.named_children()}
    rebinder = _Rebinder(copies, members)
    for module in model.modules():
        rebinder.within(vars(module))
        for hooks in forward_hooks_of(module):  # such a hook may be a part of the model
            hooks.update(
                {key: copies[id(hook)] for key, hook in hooks.items() if id(hook) in copies}
            )


class _Rebinder:
    def __init__(self, copies: Mapping[int, Any], members: set[str]) -> None:
        self._members = members
        self._copies = copies
        self._seen: dict[int, tuple[Any, Any]] = {}

    def within(self, item: Any) -> Any:
        """Rebinds the functions in something that the copy holds. Its lists and dicts are changed in place."""
        if isinstance(item, MethodType):
            return self._captured(item)
        if not isinstance(item, dict | list | tuple | partial | FunctionType) or not item:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # ends cycles, and keeps the id from being used again
            self._seen[id(item)] = item, self._rebuilt(item)
        return self._seen[id(item)][1]

    def _rebuilt(self, item: Any) -> Any:
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, partial):
            parts = [item.func, *item.args, *item.keywords.values()]
            if all(self._captured(part) is part for part in parts):
                return item
            keywords = {name: self._captured(part) for name, part in item.keywords.items()}
            return partial(self._captured(item.func), *map(self._captured, item.args), **keywords)
        return _with_changes(item, self._changed(item, self.within), in_place=True)

    def _captured(self, item: Any) -> Any:
        """The copy's counterpart of something that a function refers to. What is no part of the model stays shared."""
        if isinstance(item, FunctionType):
            return self.within(item)
        if isinstance(item, MethodType) and id(item.__self__) in self._copies:
            return MethodType(item.__func__, self._copies[id(item.__self__)])
        if type(item) in (dict, list, tuple) and id(item) not in self._copies:
            return _with_changes(item, self._changed(item, self._copy_of_module), in_place=False)
        return self._copies.get(id(item), item)

    def _copy_of_module(self, item: Any) -> Any:
        return self._copies.get(id(item), item) if isinstance(item, nn.Module) else item

    @staticmethod
    def _changed(items: Any, change: Callable[[Any], Any]) -> dict[Any, Any]:
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        return {key: new for key, old in pairs if (new := change(old)) is not old}

    def _check_globals(self, function: FunctionType) -> None:
        """Refuse a function that reaches the original through a global, which cannot be changed."""
        for name in set(function.__code__.co_names) - self._members:  # those are attributes
            item = function.__globals__.get(name)
            if isinstance(item, nn.Module) and id(item) in self._copies:
                where = f"the global '{name}' in {function.__name__}"
                raise _still_uses(f"the original, through {where}")

    def _function(self, function: FunctionType) -> FunctionType:
        self._check_globals(function)
        old_cells, old_defaults = function.__closure__ or (), function.__defaults__ or ()
        filled = {
            key: cell.cell_contents for key, cell in enumerate(old_cells) if cell != CellType()
        }
        cells, defaults, keywords = (
            self._changed(items, self._captured)
            for items in (filled, old_defaults, function.__kwdefaults__ or {})
        )
        if not (cells or defaults or keywords):
            return function
        rebound = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=_with_changes(old_defaults, defaults, in_place=False),
            closure=tuple(
                CellType(cells[key]) if key in cells else cell for key, cell in enumerate(old_cells)
            ),
        )
        rebound.__kwdefaults__ = (function.__kwdefaults__ or {}) | keywords
        update_wrapper(rebound, function)
        del vars(rebound)["__wrapped__"]  # it would keep the original model alive
        if "__wrapped__" in vars(function):
            vars(rebound)["__wrapped__"] = self._captured(vars(function)["__wrapped__"])
        return rebound


def _with_changes(items: Any, changes: Mapping[Any, Any], in_place: bool) -> Any:
    if not changes:
        return items
    if isinstance(items, tuple):
        return getattr(items, "_make", tuple)(
            changes.get(key, old) for key, old in enumerate(items)
        )
    items = items if in_place else items.copy()
    for key, new in changes.items():
        items[key] = new
    return items
