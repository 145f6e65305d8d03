"""Make the functions in a copied model refer to the copy.

`copy.deepcopy` does not copy functions. So after

    self.run = lambda x: self.norm(self.conv(x))

a copy's `run` would still call the original's layers. It would miss the edits made to the copy, and
could change the user's model. So `redirect_functions` builds a function, method, partial or tuple
again if it refers to anything that was copied.

A global variable cannot be redirected, so a copy that reaches its original through one is refused:
at once if a function names the global, and otherwise by `ForbidTensorsOf` while the copy runs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError
from bnfold.torch.model.tensors import stored_tensors

_HOLDERS = (FunctionType, CellType, MethodType, partial, tuple, list, dict)


def redirect_functions(model: nn.Module, memo: Mapping[int, Any]) -> None:
    """Change a deep copy in place. `memo` is deepcopy's: the copy of each object, by its id."""
    ids_of_copies = set(map(id, memo.values()))
    child_names = {name for module in model.modules() for name, _ in module.named_children()}
    results = dict(memo)  # what the copy must hold in place of each object, by its id
    visited = []  # holding an object keeps its id from being reused

    def redirect(item: Any) -> Any:
        if id(item) in results or not isinstance(item, _HOLDERS) or not item:
            return results.get(id(item), item)
        visited.append(item)
        results[id(item)] = item  # a cycle ends here
        if isinstance(item, FunctionType):
            _refuse_globals(item, memo, child_names)
        if isinstance(item, dict | list) and id(item) in ids_of_copies:
            edit(item)  # it belongs to the copy, so it may change in place
        else:
            parts, build = _take_apart(item)
            redirected = list(map(redirect, parts))
            if not all(map(is_, parts, redirected)):
                results[id(item)] = build(*redirected)
        return results[id(item)]

    def edit(container: dict[Any, Any] | list[Any]) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, old in list(items):
            new = redirect(old)
            if new is not old:
                container[key] = new

    for module in model.modules():
        edit(vars(module))


def _take_apart(item: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
    """The parts through which an object can reach a model, and what builds it from such parts."""
    parts: Sequence[Any]
    match item:
        case FunctionType():
            keywords = tuple((item.__kwdefaults__ or {}).items())
            parts = item.__closure__, item.__defaults__, keywords, tuple(vars(item).items())
            return parts, partial(_function_like, item)
        case CellType() if item != CellType():  # an empty cell's variable has no value yet
            return [item.cell_contents], CellType
        case MethodType():
            return [item.__self__], partial(MethodType, item.__func__)
        case partial():
            parts = item.func, item.args, tuple(item.keywords.items())
            return parts, lambda func, args, keywords: partial(func, *args, **dict(keywords))
        case tuple():
            make = getattr(item, "_make", tuple)  # a namedtuple keeps its class
            return item, lambda *parts: make(parts)
        case list() if _holds_layers(item, item):
            return item, lambda *parts: list(parts)
        case dict() if _holds_layers(item, item.values()):
            return list(item.items()), lambda *pairs: dict(pairs)
    return [], lambda: item


def _holds_layers(container: object, parts: Iterable[object]) -> bool:
    """Whether it is a plain list or dict with a module in it.

    Only those are built again. Any other stays shared, since a user's hook may record into it.
    """
    return type(container) in (list, dict) and any(isinstance(part, nn.Module) for part in parts)


def _function_like(
    old: FunctionType, closure: Any, defaults: Any, keywords: Any, attributes: Any
) -> FunctionType:
    """A function with the code and globals of `old`, and these other parts."""
    new = FunctionType(old.__code__, old.__globals__, old.__name__, defaults, closure)
    new.__kwdefaults__ = dict(keywords)
    update_wrapper(new, old)
    new.__dict__ = dict(attributes)  # without a `__wrapped__` that keeps the original alive
    return new


def _refuse_globals(function: FunctionType, memo: Mapping[int, Any], child_names: set[str]) -> None:
    """Raise `InputError` if the function names a global that is a module of the original."""
    # co_names mixes globals and attributes. A submodule's name is taken to be an attribute.
    for name in set(function.__code__.co_names) - child_names:
        item = function.__globals__.get(name)
        if isinstance(item, nn.Module) and id(item) in memo:
            raise _still_uses(f"the original, through the global '{name}' in {function.__name__}")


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
