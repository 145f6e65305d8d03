"""Make the functions in a copied model refer to the copy.

`copy.deepcopy` does not copy functions. So after

    self.run = lambda x: self.norm(self.conv(x))

a copy's `run` would still call the original's layers. `rebind_functions` replaces such a function
with one whose closure and defaults refer to the copy. A global variable cannot be redirected, so
a copy that reaches its original through one is refused.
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


class ForbidTensorsOf(TorchFunctionMode):
    """Raises before an operator gets a tensor of these models. Use it while a copy of them runs."""

    def __init__(self, *models: nn.Module) -> None:
        self._names = {
            id(tensor): name for model in models for name, tensor in stored_tensors(model).items()
        }

    def check(self, arguments: Iterable[object]) -> None:
        for argument in arguments:
            if id(argument) in self._names:
                name = self._names[id(argument)]
                raise _still_uses(f"the original's '{name}', through a closure or a global")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.check((*args, *kwargs.values()))
        return func(*args, **kwargs)


def _still_uses(what: str) -> InputError:
    advice = "Read it from self, or from a hook's module argument"
    return InputError(f"a copy of the model still uses {what}. {advice}")


def rebind_functions(model: nn.Module, memo: Mapping[int, Any]) -> None:
    """Change a deep copy in place. `memo` is deepcopy's: the copy of each object, by its id."""
    rebinder = _Rebinder(model, memo)
    for module in model.modules():
        rebinder.rebind(vars(module))
        for hooks in forward_hooks_of(module):
            for key, hook in hooks.items():
                hooks[key] = memo.get(id(hook), hook)  # the hook itself may be part of the model


class _Rebinder:
    def __init__(self, model: nn.Module, memo: Mapping[int, Any]) -> None:
        self._memo = memo
        self._child_names = {name for part in model.modules() for name, _ in part.named_children()}
        # Each visited object with its result. Holding the object keeps its id from being reused.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def rebind(self, item: Any) -> Any:
        """Rebind the functions in something that the copy owns. Lists and dicts change in place."""
        if isinstance(item, MethodType):
            return self._in_copy(item)
        if not isinstance(item, dict | list | tuple | partial | FunctionType) or not item:
            return item
        if id(item) in self._visited:
            return self._visited[id(item)][1]

        self._visited[id(item)] = item, item  # a cycle ends here
        result: Any
        if isinstance(item, FunctionType):
            result = self._rebind_function(item)
        elif isinstance(item, partial):
            result = self._rebind_partial(item)
        else:
            result = _map_items(self.rebind, item, in_place=True)
        self._visited[id(item)] = item, result
        return result

    def _in_copy(self, item: Any) -> Any:
        """The copy's counterpart of what a function refers to. What is not in the model stays."""
        if isinstance(item, FunctionType):
            return self.rebind(item)
        if isinstance(item, MethodType) and id(item.__self__) in self._memo:
            return MethodType(item.__func__, self._memo[id(item.__self__)])
        if type(item) in (dict, list, tuple) and id(item) not in self._memo:
            return _map_items(self._module_in_copy, item)
        return self._memo.get(id(item), item)

    def _module_in_copy(self, item: Any) -> Any:
        return self._memo.get(id(item), item) if isinstance(item, nn.Module) else item

    def _rebind_partial(self, function: "partial[Any]") -> Any:
        func = self._in_copy(function.func)
        args = _map_items(self._in_copy, function.args)
        keywords = _map_items(self._in_copy, function.keywords)
        if func is function.func and args is function.args and keywords is function.keywords:
            return function
        return partial(func, *args, **keywords)

    def _rebind_function(self, function: FunctionType) -> FunctionType:
        self._refuse_globals(function)
        old = function.__closure__, function.__defaults__, function.__kwdefaults__
        closure = _map_items(self._rebind_cell, function.__closure__)
        defaults = _map_items(self._in_copy, function.__defaults__)
        keywords = _map_items(self._in_copy, function.__kwdefaults__)
        if closure is old[0] and defaults is old[1] and keywords is old[2]:
            return function

        rebound = FunctionType(function.__code__, function.__globals__, None, defaults, closure)
        rebound.__kwdefaults__ = keywords
        update_wrapper(rebound, function)
        del vars(rebound)["__wrapped__"]  # it would keep the original model alive
        if "__wrapped__" in vars(function):
            vars(rebound)["__wrapped__"] = self._in_copy(vars(function)["__wrapped__"])
        return rebound

    def _rebind_cell(self, cell: CellType) -> CellType:
        if cell == CellType():  # its variable has no value yet
            return cell
        contents = self._in_copy(cell.cell_contents)
        return cell if contents is cell.cell_contents else CellType(contents)

    def _refuse_globals(self, function: FunctionType) -> None:
        # co_names lists attributes as well as globals, and a child's name is most likely the first.
        for name in set(function.__code__.co_names) - self._child_names:
            item = function.__globals__.get(name)
            if isinstance(item, nn.Module) and id(item) in self._memo:
                where = f"the global '{name}' in {function.__name__}"
                raise _still_uses(f"the original, through {where}")


def _map_items(change: Callable[[Any], Any], items: Any, in_place: bool = False) -> Any:
    """Apply `change` to the items of a dict, list or tuple. If none changes, return `items`."""
    pairs = items.items() if isinstance(items, dict) else enumerate(items or ())
    changes = {}
    for key, old in pairs:
        new = change(old)
        if new is not old:
            changes[key] = new
    if not changes:
        return items
    if isinstance(items, tuple):
        make = getattr(items, "_make", tuple)  # a namedtuple keeps its class
        return make(changes.get(index, old) for index, old in enumerate(items))
    if not in_place:
        items = items.copy()
    for key, new in changes.items():
        items[key] = new
    return items
