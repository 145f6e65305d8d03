"""Run a module's Python code on symbols, so that nothing real is computed, written or sent.

A `Symbol` stands for any value, and the `Run` writes down what is done with it (`symbols.py`). The
code gets a `ReadOnly` in place of each real object: `self`, its attributes and the globals. Plain
data such as `self.stride` reads as it is, because a model is folded as it is configured. A tensor
reads as a symbol. A call of a `ReadOnly` is one of three things:

- followed, for the model's own methods and helper functions: their code runs in this way too;
- written down, for a submodule or a PyTorch operator;
- opaque, for anything else. So `torch.save(self.state_dict(), path)` writes no file.

`run.add` writes down one operation, and returns the symbol for its result. `run.opaque` does so for
code that does not run. Where Python needs a real answer about a symbol, `run.choose` picks one, and
later runs try the others. A *gap* says that the run may have missed something that real code does.
"""

import builtins
import dis
import inspect
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch.blocks.names import (
    ADDS_HOOK,
    CONTAINERS,
    mentions_part_of,
    modules_in,
    names_in,
    names_in_function,
)
from bnfold.torch.blocks.symbols import SANDBOXED, Kind, Run, Stop, Symbol
from bnfold.torch.model.private import assert_in_script

Attribute = tuple[int, str]
"""An object's id, and the name of one of its attributes."""

_PLAIN = (Number, str, bytes, Enum, range, slice, torch.dtype, torch.device, torch.memory_format)
_MUTABLE = (list, set, deque, dict, OrderedDict)
_MAX_ITEMS = 2000
_PURE_MODULES = frozenset({"functools", "_functools", "itertools", "_operator", "collections"})
_PURE_BUILTINS = frozenset(
    {abs, all, any, dict, enumerate, filter, iter, list, map, next, range, repr, reversed, round}
    | {bool, getattr, hasattr, setattr, delattr, set, slice, sorted, str, sum, tuple, zip, id}
)
"""These only work on what they are given, so they can run for real."""
_NUMERIC_BUILTINS: frozenset[Any] = frozenset({int, float, min, max, divmod})
_USUAL_TYPES = (Tensor, list, tuple, dict, int, float, str, bool)
"""The answers that are tried for `type(symbol)`."""
_CONVERTING = ("eval", "to", "cpu", "cuda", "double", "float", "half", "requires_grad_")
"""These methods of a module call none of its layers, and hand none to other code."""
_LISTING_METHODS = frozenset(
    {"children", "named_children", "modules", "named_modules", "parameters", "named_parameters"}
    | {"buffers", "named_buffers", "items", "keys", "values"}
)


@dataclass
class ModelIndex:
    """What all runs need to know about the model."""

    path_by_id: Mapping[int, str]
    """The path of each module, parameter and buffer, by its id."""
    modules: Mapping[str, nn.Module]
    """By their paths."""
    returning_non_tensor: Container[str]
    """The modules that were seen to return something other than one tensor."""
    changing_attributes: set[Attribute]
    """The attributes that may differ from call to call. They read as symbols."""


class ReadOnly:
    """Stands for a real object, which the code can read but not change or call."""

    __slots__ = "_sandbox", "bnfold_real"
    bnfold_real: Any  # no model has an attribute of this name
    _sandbox: "Sandbox"

    def __init__(self, sandbox: "Sandbox", real: Any) -> None:
        object.__setattr__(self, "_sandbox", sandbox)
        object.__setattr__(self, "bnfold_real", real)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """A module gives its real class, as in `layer.__class__.__name__`."""
        is_module = isinstance(self.bnfold_real, nn.Module)
        return self._sandbox.class_of(self) if is_module else ReadOnly

    def __getattr__(self, name: str) -> Any:
        return self._sandbox.read_attribute(self.bnfold_real, name)

    def __setattr__(self, name: str, value: Any = None) -> None:
        self._sandbox.assigned[id(self.bnfold_real), name] = value
        self._sandbox.run.add(Kind.OPAQUE, "setattr", value)

    __delattr__ = __setattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._sandbox.call(self.bnfold_real, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.bnfold_real)

    def __str__(self) -> str:
        return self._sandbox.text_of(self.bnfold_real)

    def __len__(self) -> int:
        return len(self.bnfold_real)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.bnfold_real, (Collection, *CONTAINERS)):
            self._sandbox.run.add_gap()  # it may be a data loader, of any length
            return iter(self._sandbox.run.add(Kind.OPAQUE, "iter", self))
        return map(self._sandbox.wrap, list(self.bnfold_real))

    def __getitem__(self, index: Any) -> Any:
        real = self.bnfold_real
        run = self._sandbox.run
        if type(index) is Symbol and isinstance(real, nn.ModuleDict | nn.ParameterDict):
            index = list(real)[run.choose_number(index, "key", len(real))]
        elif type(index) is Symbol and isinstance(real, CONTAINERS):
            index = operator.index(index)
        elif not isinstance(real, (Collection, *CONTAINERS)):
            return run.opaque("getitem", self, index)
        elif isinstance(real, defaultdict):  # reading a new key would add it to the user's dict
            real = real.copy()
        return self._sandbox.wrap(real[index])

    def __enter__(self) -> Any:
        return self._sandbox.run.opaque("with", self)

    def __exit__(self, *_: object) -> None:
        return None

    def __or__(self, other: Any) -> tuple[Any, Any]:
        return self, other  # as in isinstance(x, list | tuple)

    def as_operand(self) -> Any:
        """What the run writes down where this is passed to other code."""
        return self._sandbox.as_operand(self.bnfold_real)


class _Items(list[Any]):
    """What `parameters()` and the like give. Unlike an iterator, it can be written down."""

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.pop(0)


class Sandbox:
    """Stands between the code of one run and all real objects.

    Attributes:
        assigned: The attributes that the code has set, with their new values.
        tested_classes: The paths of the modules whose class the code has asked for.
    """

    def __init__(self, index: ModelIndex, run: Run) -> None:
        self.run = run
        self.assigned: dict[Attribute, Any] = {}
        self.tested_classes: set[str] = set()
        self._index = index
        self._wrapped: dict[int, tuple[Any, Any]] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        """The copies of lists, dicts and the like, each with the items that it had at first."""
        self._container_attributes: set[Attribute] = set()

    def wrap(self, real: Any) -> Any:
        """What the code gets in place of a real object. It gets the same each time."""
        if id(real) not in self._wrapped:
            self._wrapped[id(real)] = real, ReadOnly(self, real)  # for a list that holds itself
            self._wrapped[id(real)] = real, self._stand_in_for(real)
        return self._wrapped[id(real)][1]

    def _stand_in_for(self, real: Any) -> Any:
        if real is None or real is ... or isinstance(real, _PLAIN):
            return real
        if isinstance(real, Tensor):
            kind = Kind.STORED if id(real) in self._index.path_by_id else Kind.METADATA
            name = self._index.path_by_id.get(id(real), "tensor")
            return self.run.add(kind, name, is_tensor=True)
        if isinstance(real, type) and issubclass(real, BaseException):
            return real
        is_container = type(real) in (tuple, torch.Size, *_MUTABLE)
        if not is_container or (len(real) > _MAX_ITEMS and not _holds_modules(real)):
            return ReadOnly(self, real)
        if isinstance(real, tuple):
            return tuple(map(self.wrap, real))
        if isinstance(real, dict):
            copy: Any = {key: self.wrap(item) for key, item in real.items()}
        else:
            copy = type(real)(map(self.wrap, real))
        self._containers.append((copy, _items_of(copy)))
        return copy

    def record_result(self, result: Any) -> None:
        """Write down the result, and whatever the run left in the model's lists and dicts."""
        if issubclass(type(result), Iterator):  # `isinstance` would ask for its `__class__`
            result = list(result)
        for container, before in self._containers:
            after = _items_of(container)
            if len(after) != len(before) or any(map(operator.is_not, after, before)):
                self.run.add(Kind.OPAQUE, "store", after)
                # Any list or dict attribute that was read may be this one, so all count as set.
                self.assigned.update(dict.fromkeys(self._container_attributes))
        self.run.add(Kind.RETURN, "return", result)
        # A string that was made of a symbol is harmless as an argument, as in a log message. Any
        # other may have been compared or used as a key, which hides a branch, so it is a gap.
        passed_on = " ".join(operation.literals for operation in self.run.operations)
        self.run.gaps += sum(text not in passed_on for text in self.run.texts)

    def as_operand(self, real: Any) -> Any:
        """Symbols for the modules that other code may call if it gets this object, or a name."""
        if isinstance(real, nn.Module):
            path = self._index.path_by_id.get(id(real))
            found = [] if path is None else [self.run.add(Kind.MODULE, path)]
            if path is None or isinstance(real, CONTAINERS):
                found += map(self.as_operand, real.children())
            return found
        if isinstance(real, MethodType) and isinstance(real.__self__, nn.Module):
            self.run.add_gap()  # other code would run it, and it may call any submodule
        return getattr(real, "__name__", type(real).__name__), self._leave_opaque(real)

    def _leave_opaque(self, real: Any) -> list[Any]:
        """Note an object that is not followed. Returns symbols for the modules that it holds."""
        self.run.opaque_code.append(real)
        held = [module for module in modules_in(real) if id(module) in self._index.path_by_id]
        return list(map(self.as_operand, held))

    def class_of(self, item: Any) -> Any:
        """What `type` gives."""
        self._note_class_test(item)
        return self.wrap(type(_unwrapped(item)))

    def text_of(self, real: Any) -> str:
        """What `str` gives. A module's text shows its class, and those of the modules in it."""
        if not isinstance(real, nn.Module | type):
            return format(self.run.add(Kind.OPAQUE, "str"))
        for part in real.modules() if isinstance(real, nn.Module) else ():
            self._note_class_test(part)
        return repr(real)

    def read_attribute(self, real: Any, name: str) -> Any:
        """Read an attribute. A property is code, so it runs in the sandbox too."""
        key = id(real), name
        if key in self.assigned:
            return self.assigned[key]
        if key in self._index.changing_attributes:
            return self.run.opaque(f".{name}")
        member = inspect.getattr_static(type(real), name, None)
        is_computed = name not in getattr(real, "__dict__", ()) and not isinstance(real, type)
        if is_computed and isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            if isinstance(real, nn.Module) and mentions_part_of(real, names_in_function(getter)):
                return self._follow(getter, (self.wrap(real),), {})
            return self._follow_without_choices(getter, (self.wrap(real),), {}, operands=())
        value = getattr(real, name)
        if type(value) in _MUTABLE and not _holds_modules(value):
            self._container_attributes.add(key)
        return self.wrap(value)

    def call(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follow a call of a real object, write it down, or make it opaque."""
        if isinstance(real, nn.Module):
            return self._call_module(real, args, kwargs)
        if isinstance(real, partial):
            given = self.wrap(real.args) + args
            return self.call(real.func, given, self.wrap(real.keywords) | kwargs)
        if isinstance(real, MethodType) and isinstance(real.__self__, nn.Module):
            return self._call_method(real, args, kwargs)
        name = getattr(real, "__name__", type(real).__name__)
        origin = getattr(real, "__module__", None) or ""
        if origin in ("builtins", "math"):
            return self._call_builtin(real, args, kwargs)
        if origin in _PURE_MODULES:
            return real(*args, **kwargs)
        if real is assert_in_script:  # torch._assert, which can only raise
            return self.run.add(Kind.METADATA, "assert", str(args[1:]))
        if origin == "torch.utils.checkpoint" and name == "checkpoint":
            return args[0](*args[1:])  # it computes what its function does
        package = origin.partition(".")[0]
        if package == "torch" and not isinstance(real, type):
            is_method = isinstance(real, FunctionType) and "." in real.__qualname__
            if is_method and args and type(args[0]) is ReadOnly:  # nn.Conv2d.forward(self, x)
                return self._follow(real, args, kwargs)
            return self.run.call_torch(name, *args, **kwargs)
        if not isinstance(real, FunctionType):
            return self.run.opaque(name, args, kwargs, self._leave_opaque(real))
        captured = [self.wrap(cell.cell_contents) for cell in _cells_of(real).values()]
        if _reaches_model([args, kwargs, captured]):
            return self._follow(real, args, kwargs)
        if package in sys.stdlib_module_names and package != "typing":  # `cast` is common
            return self.run.opaque(name, args, kwargs)
        return self._follow_without_choices(real, args, kwargs, operands=(args, kwargs))

    def _call_module(self, real: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self._index.path_by_id.get(id(real))
        if path is None:  # a slice of a Sequential, or a module that the model does not hold
            return self._follow(type(real).forward, (self.wrap(real), *args), kwargs)
        if args and args[0] is None:  # a real layer would raise too, which ends this path
            raise TypeError(f"{path} needs a tensor")
        is_tensor = path not in self._index.returning_non_tensor
        return self.run.add(Kind.CALL, path, (args, kwargs), is_tensor)

    def _call_method(self, real: MethodType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follow a module's own method. Those of `nn.Module` and its containers are imitated."""
        module: Any = real.__self__
        name = getattr(real, "__name__", "")
        is_pytorchs = any(real.__func__ is getattr(base, name, None) for base in CONTAINERS)
        if name == "forward" or not is_pytorchs:
            return self._follow(real.__func__, (self.wrap(module), *args), kwargs)
        if name in _LISTING_METHODS:
            return _Items(map(self.wrap, real(*args, **kwargs)))
        is_any_name = any(type(key) is Symbol for key in (*args, *kwargs.values()))
        if name == "state_dict" or (name in ("get_parameter", "get_buffer") and is_any_name):
            path = self._index.path_by_id.get(id(module), "")
            return self.run.add(Kind.STATE_DICT, path, self.wrap(module))
        if name == "get_submodule" and is_any_name:
            raise KeyError("a Symbol may name any submodule")  # as a dict of them would
        if name in ("get", "get_submodule", "get_parameter", "get_buffer"):
            return self.wrap(real(*args, **kwargs))
        if name == "_get_name":
            self._note_class_test(module)
            return real()
        if name in ("__call__", "_wrapped_call_impl"):
            return self._call_module(module, args, kwargs)
        if ADDS_HOOK.fullmatch(name):
            self.run.add_gap()  # it would run when the module is called
        if name == "apply" and args and self._is_from_another_library(args[0]):
            # A profiler adds its hooks in this way. Write down the function's names in place of
            # "apply", so that it protects only what it mentions.
            name = " ".join(sorted(names_in(args[0].__code__)))
        # The others are not run. Many, as `to` and `apply`, return the module itself.
        is_eval = name == "train" and any(mode is False for mode in (*args, *kwargs.values()))
        if is_eval or name in _CONVERTING:
            self.run.add(Kind.OPAQUE, "to")  # with no operand, so it protects no module
            return self.wrap(module)
        result = self.run.add(Kind.OPAQUE, name, self.wrap(module))
        return result if name == "load_state_dict" else self.wrap(module)

    def _is_from_another_library(self, function: Any) -> bool:
        """Whether followed code has defined it, in an installed package that is not the model's."""
        if type(function) is not FunctionType:
            return False
        classes = type(self._index.modules[self.run.path]).__mro__
        own_packages = {kind.__module__.partition(".")[0] for kind in classes}
        folders = Path(function.__code__.co_filename).parts
        is_installed = "site-packages" in folders or "dist-packages" in folders
        return is_installed and function.__module__.partition(".")[0] not in own_packages

    def _call_builtin(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_about_symbol = bool(args) and type(args[0]) is Symbol
        if real is isinstance:
            return self._is_instance(*args)
        if real is type and is_about_symbol:
            answer = self.run.choose("type", len(_USUAL_TYPES), combined_count=1)
            return self.wrap(_USUAL_TYPES[answer])
        if real is type:
            return self.class_of(args[0])
        if real is getattr and type(args[0]) is ReadOnly and type(args[1]) is Symbol:
            # The name could be any, so each child is tried.
            names = [name for name, _ in args[0].named_children()]
            return getattr(args[0], names[self.run.choose_number(args[1], "name", len(names))])
        if real is repr and type(args[0]) is ReadOnly:
            return str(args[0])
        if real is callable and type(args[0]) is ReadOnly:
            return callable(args[0].bnfold_real)
        if real is hasattr and is_about_symbol:
            return self.run.choose_truth(self.run.add(Kind.METADATA, f"hasattr {args[1]}"))
        if real in (len, str) and is_about_symbol:
            return self.run.call_torch(real.__name__, *args)
        if real is len or real in _PURE_BUILTINS:
            return real(*args, **kwargs)
        if real in _NUMERIC_BUILTINS or real.__module__ == "math":
            args = tuple(list(item) if issubclass(type(item), Iterator) else item for item in args)
            symbols: list[Any] = []
            self.run.describe(args, symbols)  # this collects the symbols among the arguments
            if symbols:
                return self.run.add(Kind.OPAQUE, real.__name__, args)
            return real(*args, **kwargs)
        return self.run.opaque(real.__name__, args, kwargs)

    def _is_instance(self, item: Any, classes: Any) -> bool:
        classes = _real_classes(classes)
        if type(item) is not Symbol:
            answer = isinstance(_unwrapped(item), classes)
            # Note the test if a fold could change its answer: a replaced module loses its class
            # and may become an Identity, but it is still a Module.
            if (answer or nn.Identity in classes) and nn.Module not in classes:
                self._note_class_test(item)
            return answer
        # A computed or stored tensor is certainly one. A caller may pass something else instead.
        if item.operation.is_tensor and item.operation.kind is not Kind.ARGUMENT:
            return issubclass(Tensor, classes)
        return self.run.choose_truth(self.run.add(Kind.METADATA, f"isinstance {classes}"))

    def _note_class_test(self, item: Any) -> None:
        path = self._index.path_by_id.get(id(_unwrapped(item)))
        if path is not None:
            self.tested_classes.add(path)

    def _follow_without_choices(self, real: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        """Follow code that can reach no part of the model. It is opaque if it branches or fails."""
        run = self.run
        may_choose = run.may_choose
        gaps = run.gaps
        run.may_choose = False
        try:
            result = self._follow(real, args, kwargs)
            if run.gaps == gaps:  # a bare `except` in that code may have caught the Stop
                return result
        except (Stop, Exception):
            pass
        finally:
            run.may_choose = may_choose
        run.gaps = gaps
        run.opaque_code.append(real)
        return run.opaque(getattr(real, "__name__", "property"), operands)

    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a copy of a function whose globals, closure and defaults are wrapped."""
        while _is_pytorchs(function) and hasattr(function, "__wrapped__"):  # as under no_grad()
            self.run.add(Kind.OPAQUE, "decorator")
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            self.run.stop()
        code = function.__code__
        if _has_try(code):  # symbols raise nothing, so no run would enter its `except` clause
            self.run.add_gap()
        namespace: dict[str, Any] = {"__builtins__": {"__import__": self._import}, SANDBOXED: True}
        namespace["__name__"] = function.__module__ or ""  # its inner functions' `__module__`
        for name in names_in(code):
            if name in function.__globals__:
                namespace[name] = self.wrap(function.__globals__[name])
            elif hasattr(builtins, name):
                namespace[name] = self.wrap(getattr(builtins, name))
        cells = _cells_of(function)
        captured = {name: self.wrap(cell.cell_contents) for name, cell in cells.items()}
        # The real `super` would reject the stand-ins for the class and for `self`.
        namespace["super"] = partial(self._super, (captured.get("__class__"), *args[:1]))
        closure = [CellType(captured[n]) if n in cells else CellType() for n in code.co_freevars]
        defaults = self.wrap(function.__defaults__)
        copy = FunctionType(code, namespace, function.__name__, defaults, tuple(closure))
        copy.__kwdefaults__ = self.wrap(function.__kwdefaults__)
        return copy(*args, **kwargs)

    def _super(self, implicit: tuple[Any, ...], *given: Any) -> ReadOnly:
        return ReadOnly(self, super(*map(_unwrapped, given or implicit)))

    def _import(self, name: str, _globals: Any, _locals: Any, members: Any, level: int) -> Any:
        """Only what is loaded can be imported, since an import runs code."""
        loaded = name if members else name.partition(".")[0]
        if level == 0 and loaded in sys.modules:
            return self.wrap(sys.modules[loaded])
        return self.run.add(Kind.OPAQUE, f"import {name}")


@cache
def _has_try(code: CodeType) -> bool:
    """Whether the code has a `try`. Only that and `with` compile to an exception handler."""
    counts = Counter(instruction.opname for instruction in dis.get_instructions(code))
    return counts["PUSH_EXC_INFO"] > counts["WITH_EXCEPT_START"]


def _unwrapped(item: Any) -> Any:
    return item.bnfold_real if type(item) is ReadOnly else item


def _items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _holds_modules(container: Any) -> bool:
    return any(isinstance(item, nn.Module) for item in _items_of(container))


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    """The variables of its closure that have a value, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != CellType()}  # empty cells are equal


def _reaches_model(item: Any) -> bool:
    """Whether an argument is or holds a stored tensor, a module, or code that may call one."""
    if type(item) is Symbol:
        return item.operation.kind is Kind.STORED
    if type(item) is ReadOnly:
        return isinstance(item.bnfold_real, nn.Module | MethodType | FunctionType)
    if isinstance(item, list | tuple | dict):
        return any(map(_reaches_model, item.items() if isinstance(item, dict) else item))
    return callable(item)


def _real_classes(classes: Any) -> tuple[type, ...]:
    """The classes in the second argument of `isinstance`."""
    if isinstance(classes, tuple):
        return tuple(kind for part in classes for kind in _real_classes(part))
    return getattr(_unwrapped(classes), "__args__", None) or (_unwrapped(classes),)


def _is_pytorchs(function: Any) -> bool:
    origin: str = getattr(function, "__globals__", {}).get("__name__", "")
    return origin.startswith("torch.")
