"""Run a module's Python code on symbols, so that nothing real is computed, written or sent.

The code is given a `View` in place of each real object: `self`, its attributes and the globals.
Plain data such as `self.stride` reads as it is, because a model is folded as it is configured. A
tensor reads as a symbol. A call of a view is one of three things:

- followed, for the model's own methods and helper functions: their code runs in this way too;
- written down, for a submodule or a PyTorch operator;
- opaque, for anything else. So `torch.save(self.state_dict(), path)` writes no file.
"""

import builtins
import inspect
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch.blocks.methods import (
    CONTAINERS,
    mentions_tensors,
    names_in,
    names_in_function,
    reachable,
)
from bnfold.torch.blocks.symbols import SANDBOXED, CannotFollow, Kind, Run, Symbol
from bnfold.torch.model.private import assert_in_script

_PLAIN = (Number, str, bytes, Enum, range, slice, torch.dtype, torch.device, torch.memory_format)
_MAX_ITEMS = 2000
_PURE_MODULES = frozenset({"functools", "_functools", "itertools", "_operator", "collections"})
_PURE_BUILTINS = frozenset(
    {abs, all, any, dict, enumerate, filter, iter, list, map, next, range, repr, reversed, round}
    | {bool, getattr, hasattr, setattr, delattr, set, slice, sorted, str, sum, tuple, zip, id}
)
"""These only work on what they are given, so they can run for real."""
_NUMERIC_BUILTINS: frozenset[Any] = frozenset({int, float, min, max, divmod, len})
_USUAL_TYPES = (Tensor, list, tuple, dict, int, float, str, bool)
_HARMLESS_METHODS = frozenset({"eval", "to", "cpu", "cuda", "float", "half", "requires_grad_"})
_READING_METHODS = frozenset(
    {"children", "named_children", "modules", "named_modules", "get_submodule", "parameters"}
    | {"named_parameters", "buffers", "named_buffers", "items", "keys", "values", "get"}
)


@dataclass
class ModelIndex:
    """What all runs need to know about the model."""

    module_paths: Mapping[int, str]
    """By the module's id."""
    tensor_paths: Mapping[int, str]
    returning_more: Container[str]
    """The modules that were seen to return something other than one tensor."""
    changing: set[tuple[int, str]]
    """The attributes that a call of the model sets, each with its object's id."""


@dataclass
class Effects:
    """What a run did besides its operations. Modules are given by their paths."""

    class_tests: set[str] = field(default_factory=set)
    """The modules whose class the code depends on."""
    assigned: set[tuple[int, str]] = field(default_factory=set)
    """As `ModelIndex.changing`."""


class View:
    """Stands for a real object, which the code can read but not change or call."""

    __slots__ = "_sandbox", "bnfold_real"
    bnfold_real: Any  # no model has an attribute of this name
    _sandbox: "Sandbox"

    def __init__(self, sandbox: "Sandbox", real: Any) -> None:
        object.__setattr__(self, "_sandbox", sandbox)
        object.__setattr__(self, "bnfold_real", real)

    def __getattr__(self, name: str) -> Any:
        return self._sandbox.attribute(self.bnfold_real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._sandbox.assign(self.bnfold_real, name, value)

    def __delattr__(self, name: str) -> None:
        self._sandbox.assign(self.bnfold_real, name, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._sandbox.call(self.bnfold_real, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.bnfold_real)

    def __len__(self) -> int:
        return len(self.bnfold_real)

    def __contains__(self, item: Any) -> bool:
        return any(item == member for member in self)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.bnfold_real, (Collection, *CONTAINERS)):
            self._sandbox.run.give_up()  # it may be a data loader
        items: list[Any] = self._sandbox.view(list(self.bnfold_real))
        return iter(items)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is Symbol and isinstance(self.bnfold_real, nn.ModuleDict | nn.ParameterDict):
            keys = list(self.bnfold_real)
            index = keys[self._sandbox.run.number(index, "key", len(keys))]
        if type(index) is Symbol and isinstance(self.bnfold_real, CONTAINERS):
            index = index.__index__()
        if not isinstance(self.bnfold_real, (Collection, *CONTAINERS)):
            return self._sandbox.run.opaque("getitem", self, index)
        container: Any = self.bnfold_real
        return self._sandbox.view(container[index])

    def __enter__(self) -> Any:
        return self._sandbox.run.opaque("with", self)

    def __exit__(self, *_: object) -> None:
        return None

    def __or__(self, other: Any) -> tuple[Any, Any]:
        return self, other  # as in isinstance(x, list | tuple)

    def as_operand(self) -> Any:
        """What to write down where this view is passed to other code."""
        return self._sandbox.as_operand(self.bnfold_real)


class _Items(list[Any]):
    """What `parameters()` and the like give. Unlike an iterator, it can be written down."""

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.pop(0)


class Sandbox:
    """The views of one run."""

    def __init__(self, index: ModelIndex, run: Run) -> None:
        self.run = run
        self.effects = Effects()
        self._index = index
        self._views: dict[int, tuple[Any, Any]] = {}
        self._assigned: dict[tuple[int, str], Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        """The copies of lists, dicts and the like, each with the items that it had at first."""
        self._container_attributes: set[tuple[int, str]] = set()

    def view(self, real: Any) -> Any:
        """What the code gets in place of a real object. The same object gives the same view."""
        if real is None or real is ... or isinstance(real, _PLAIN):
            return real
        if id(real) not in self._views:
            self._views[id(real)] = real, View(self, real)  # for a list that holds itself
            self._views[id(real)] = real, self._new_view(real)
        return self._views[id(real)][1]

    def _new_view(self, real: Any) -> Any:
        if isinstance(real, Tensor):
            if id(real) in self._index.tensor_paths:
                return self.run.add(Kind.STORED, self._index.tensor_paths[id(real)], (), True)
            return self.run.add(Kind.METADATA, "tensor", is_tensor=True)
        if isinstance(real, type) and issubclass(real, BaseException):
            return real
        if type(real) not in (tuple, torch.Size, list, set, deque, dict, OrderedDict):
            return View(self, real)
        if len(real) > _MAX_ITEMS and not any(isinstance(item, nn.Module) for item in real):
            return View(self, real)
        if isinstance(real, tuple):
            return tuple(map(self.view, real))
        if isinstance(real, dict):
            copy: Any = {key: self.view(item) for key, item in real.items()}
        else:
            copy = type(real)(map(self.view, real))
        self._containers.append((copy, _items_of(copy)))
        return copy

    def finish(self, result: Any) -> None:
        """Write down the result, and whatever the run left in the model's lists and dicts."""
        for container, before in self._containers:
            after = _items_of(container)
            if len(after) != len(before) or any(map(operator.is_not, after, before)):
                self.run.add(Kind.OPAQUE, "store", after)
                self.effects.assigned |= self._container_attributes
        if isinstance(result, Iterator):
            result = list(result)
        self.run.add(Kind.RETURN, "return", result)
        self.run.check_texts()

    def as_operand(self, real: Any) -> Any:
        if id(real) in self._index.module_paths:
            return self.run.add(Kind.MODULE, self._index.module_paths[id(real)])
        if isinstance(real, nn.Module):  # a slice of a Sequential
            return [self.as_operand(child) for child in real.children()]
        if isinstance(real, MethodType) and isinstance(real.__self__, nn.Module):
            self.run.give_up()  # other code would run it, and it may call any submodule
        return getattr(real, "__name__", type(real).__name__)

    def attribute(self, real: Any, name: str) -> Any:
        if (id(real), name) in self._assigned:
            return self._assigned[id(real), name]
        if (id(real), name) in self._index.changing:
            return self.run.opaque(f".{name}")
        member = inspect.getattr_static(type(real), name, None)
        is_computed = name not in getattr(real, "__dict__", ()) and not isinstance(real, type)
        if is_computed and isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            return self._read_property(real, getter)
        value = getattr(real, name)
        is_container = type(value) in (list, set, deque, dict, OrderedDict)
        if is_container and not any(isinstance(item, nn.Module) for item in _items_of(value)):
            self._container_attributes.add((id(real), name))
        return self.view(value)

    def _read_property(self, real: Any, getter: Any) -> Any:
        names = names_in_function(getter)
        is_module = isinstance(real, nn.Module)
        if is_module and (mentions_tensors(names, real) or list(reachable(real, names))):
            return self.follow(getter, (self.view(real),), {})
        return self._follow_without_choices(getter, (self.view(real),), {}, operands=())

    def assign(self, real: Any, name: str, value: Any) -> None:
        self._assigned[id(real), name] = value
        self.run.add(Kind.OPAQUE, "setattr", value)
        self.effects.assigned.add((id(real), name))

    def call(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(real, nn.Module):
            return self._call_module(real, args, kwargs)
        if isinstance(real, partial):
            given = self.view(real.args) + args
            return self.call(real.func, given, self.view(real.keywords) | kwargs)
        if isinstance(real, MethodType) and isinstance(real.__self__, nn.Module):
            return self._call_method(real, args, kwargs)
        name = getattr(real, "__name__", type(real).__name__)
        origin = getattr(real, "__module__", None) or ""
        if origin in ("builtins", "math"):
            return self._call_builtin(real, args, kwargs)
        if origin in _PURE_MODULES:
            return real(*args, **kwargs)
        if real is assert_in_script:
            return self.run.add(Kind.METADATA, "assert", str(args[1:]))
        if origin == "torch.utils.checkpoint" and name == "checkpoint":
            return args[0](*args[1:])
        if origin.partition(".")[0] == "torch" and not isinstance(real, type):
            is_method = isinstance(real, FunctionType) and "." in real.__qualname__
            if is_method and args and type(args[0]) is View:  # as in nn.Conv2d.forward(self, x)
                return self.follow(real, args, kwargs)
            return self.run.apply(name, *args, **kwargs)
        if isinstance(real, FunctionType):
            return self._call_helper(real, args, kwargs)
        return self.run.opaque(name, args, kwargs)

    def _call_module(self, real: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self._index.module_paths.get(id(real))
        if path is None:  # a slice of a Sequential, or a module that the model does not hold
            return self.follow(type(real).forward, (self.view(real), *args), kwargs)
        if args and args[0] is None:
            raise TypeError(f"{path} needs a tensor")
        is_tensor = path not in self._index.returning_more
        return self.run.add(Kind.CALL, path, (args, kwargs), is_tensor)

    def _call_method(self, real: MethodType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module: Any = real.__self__
        name = getattr(real, "__name__", "")
        is_pytorchs = any(real.__func__ is getattr(base, name, None) for base in CONTAINERS)
        if name == "forward" or not is_pytorchs:
            return self.follow(real.__func__, (self.view(module), *args), kwargs)
        if name in _READING_METHODS:
            result = real(*args, **kwargs)
            if isinstance(result, nn.Module):
                return self.view(result)
            return _Items(map(self.view, result))
        if name in ("__call__", "_wrapped_call_impl"):
            return self._call_module(module, args, kwargs)
        if name.startswith("register_") and name.endswith("hook"):
            self.run.give_up()  # it would run when the module is called
        self.run.add(Kind.OPAQUE, name, () if name in _HARMLESS_METHODS else self.view(module))
        return self.view(module)

    def _call_builtin(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if real is isinstance:
            return self._is_instance(*args)
        if real is type:
            return self._type_of(args[0])
        if real is getattr and type(args[0]) is View and type(args[1]) is Symbol:
            names = [name for name, _ in args[0].named_children()]
            return getattr(args[0], names[self.run.number(args[1], "name", len(names))])
        if real in (str, repr) and args and type(args[0]) is Symbol:
            return self.run.add(Kind.OPAQUE, "str", args)
        if real is callable and type(args[0]) is View:
            return callable(args[0].bnfold_real)
        if real is hasattr and type(args[0]) is Symbol:
            return self.run.truth(self.run.add(Kind.METADATA, f"hasattr {args[1]}"))
        if real in _PURE_BUILTINS:
            return real(*args, **kwargs)
        if real is len:
            return self.run.apply("len", *args) if type(args[0]) is Symbol else len(args[0])
        if real in _NUMERIC_BUILTINS or real.__module__ == "math":
            args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
            operands: list[Any] = []
            self.run.describe(args, operands)
            if not operands:
                return real(*args, **kwargs)
            return self.run.add(Kind.OPAQUE, real.__name__, args)
        return self.run.opaque(real.__name__, args, kwargs)

    def _type_of(self, item: Any) -> Any:
        if type(item) is View:
            self._note_class_test(item.bnfold_real)
            return self.view(type(item.bnfold_real))
        if type(item) is not Symbol:
            return self.view(type(item))
        return self.view(_USUAL_TYPES[self.run.choose("type", len(_USUAL_TYPES), combined=1)])

    def _is_instance(self, item: Any, classes: Any) -> bool:
        classes = _real_classes(classes)
        if type(item) is View:
            is_about_modules = any(issubclass(kind, nn.Module) for kind in classes)
            may_change = isinstance(item.bnfold_real, classes) or nn.Identity in classes
            if is_about_modules and may_change and nn.Module not in classes:
                self._note_class_test(item.bnfold_real)
            return isinstance(item.bnfold_real, classes)
        if type(item) is not Symbol:
            return isinstance(item, classes)
        if item.operation.is_tensor and item.operation.kind is not Kind.ARGUMENT:
            return issubclass(Tensor, classes)
        return self.run.truth(self.run.add(Kind.METADATA, f"isinstance {classes}"))

    def _note_class_test(self, real: Any) -> None:
        if id(real) in self._index.module_paths:
            self.effects.class_tests.add(self._index.module_paths[id(real)])

    def _call_helper(self, real: FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
        """Follow a function. One that can reach no part of the model is opaque if it branches."""
        given = [*args, *kwargs.values(), *self._captured(real)]
        if any(map(self._reaches_model, given)):
            return self.follow(real, args, kwargs)
        return self._follow_without_choices(real, args, kwargs, operands=(args, kwargs))

    def _follow_without_choices(self, real: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        run = self.run
        may_choose = run.may_choose
        failures = run.failures
        run.may_choose = False
        try:
            result = self.follow(real, args, kwargs)
            if run.failures == failures:
                return result
        except (CannotFollow, Exception):
            run.failures = failures
        finally:
            run.may_choose = may_choose
        return run.opaque(getattr(real, "__name__", "property"), operands)

    def _captured(self, function: FunctionType) -> list[Any]:
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        return [self.view(cell.cell_contents) for cell in cells]

    def _reaches_model(self, item: Any) -> bool:
        if type(item) is Symbol:
            return item.operation.kind is Kind.STORED
        if type(item) is View:
            return isinstance(item.bnfold_real, nn.Module | MethodType | FunctionType)
        if isinstance(item, dict):
            item = list(item.values())
        if isinstance(item, list | tuple):
            return any(map(self._reaches_model, item))
        return callable(item)

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a function's own code, with views for its globals, its closure and its defaults."""
        while _is_pytorchs(function) and hasattr(function, "__wrapped__"):  # as under no_grad()
            self.run.add(Kind.OPAQUE, "decorator")
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            self.run.give_up()
        code = function.__code__
        namespace: dict[str, Any] = {"__builtins__": {"__import__": self._import}, SANDBOXED: True}
        for name in names_in(code):
            if name in function.__globals__:
                namespace[name] = self.view(function.__globals__[name])
            elif hasattr(builtins, name):
                namespace[name] = self.view(getattr(builtins, name))
        closure = []
        owner = None
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            closure.append(cell if cell == CellType() else CellType(self.view(cell.cell_contents)))
            if name == "__class__":
                owner = closure[-1].cell_contents
        namespace["super"] = partial(self._super, owner, args[:1])
        defaults = self.view(function.__defaults__)
        copy = FunctionType(code, namespace, function.__name__, defaults, tuple(closure))
        copy.__kwdefaults__ = self.view(function.__kwdefaults__)
        return copy(*args, **kwargs)

    def _super(self, owner: Any, first: tuple[Any, ...], *given: Any) -> Any:
        kind, instance = given or (owner, *first)
        return View(self, super(kind.bnfold_real, instance.bnfold_real))

    def _import(self, name: str, _globals: Any, _locals: Any, members: Any, level: int) -> Any:
        loaded = name if members else name.partition(".")[0]
        if level == 0 and loaded in sys.modules:
            return self.view(sys.modules[loaded])
        return self.run.add(Kind.OPAQUE, f"import {name}")


def _items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _real_classes(classes: Any) -> tuple[type, ...]:
    if type(classes) is View:
        return getattr(classes.bnfold_real, "__args__", None) or (classes.bnfold_real,)
    if isinstance(classes, tuple):
        return tuple(kind for part in classes for kind in _real_classes(part))
    return (classes,)


def _is_pytorchs(function: Any) -> bool:
    origin: str = getattr(function, "__globals__", {}).get("__name__", "")
    return origin.startswith("torch.")
