"""List a module's methods, and the submodules that each can get at by the names in its code.

The *names* of a method are the attributes, globals and strings that it mentions, itself or through
private helpers. For `return self.norm(self.stem.conv(x))` they are "norm", "stem" and "conv", so
it can get at those three submodules and no others.

Names prove nothing about what a method does: for that it is run on symbols. They say which methods
are worth running, and what to protect from a method that cannot be followed to its end.
"""

import dis
import gc
import inspect
import re
import sys
from collections.abc import Container, Iterator, Mapping
from functools import cache, cached_property, partialmethod
from types import CodeType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import own_tensors

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
DESCENDANT_ACCESSORS = frozenset({"modules", "named_modules", "get_submodule", "get_parameter"})
CHILD_ACCESSORS = DESCENDANT_ACCESSORS | {"children", "named_children", "_modules"}
"""With these, code can get at submodules that it does not name: at any depth, or its children."""
ADDS_HOOK = re.compile(r"register_\w*hook")
"""The names of the methods that add a hook to a module."""
_IN_EVERY_MODULE = frozenset(vars(nn.Module()))
_FUSES = re.compile(
    r"_?(fuse(_(model|modules|convs?|\w*(bn|norm|rep)\w*))?"
    r"|re_?parameteri[sz]e|(switch|convert)_to_deploy)"
)
"""The names that libraries give to a method that folds its module's BatchNorms."""


@cache
def _methods_of(kind: type) -> Mapping[str, Any]:
    """The methods that a class defines outside PyTorch, besides those of every module."""
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("torch."):
            members.update(vars(base))
    own = (name for name in members if not name.startswith("__") and not hasattr(nn.Module, name))
    functions = {name: _function_behind(members[name]) for name in own}
    return {name: function for name, function in functions.items() if inspect.isfunction(function)}


def _function_behind(member: Any) -> Any:
    """The code of a class member that may be a property, a partial method or a cached method."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property | partialmethod):
        return member.func
    return member.__wrapped__ if hasattr(type(member), "cache_clear") else member


def bound_method(module: nn.Module, name: str) -> Any:
    """A module's method. For a property it is the getter, which is not run."""
    member = inspect.getattr_static(module, name, None)
    if isinstance(member, property | cached_property):
        return MethodType(_function_behind(member), module)
    return getattr(module, name)


def fusing_methods(module: nn.Module) -> list[str]:
    """The methods that are named for folding the module's BatchNorms, and need no argument.

    A fold replaces them with a method that does nothing.
    """
    kind: type = type(module)
    # One that forward itself mentions is a part of the computation, whatever its name.
    named = _named_for_fusing(kind)
    return [name for name in named if name not in names_in_method(module, "forward")]


@cache
def _named_for_fusing(kind: type) -> list[str]:
    found = []
    for name in filter(_FUSES.fullmatch, _methods_of(kind)):
        parameters = list(inspect.signature(_methods_of(kind)[name]).parameters.values())
        required = [each for each in parameters[1:] if each.default is each.empty]
        # A decorator that takes `*args` hides what the method needs.
        is_hidden = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        is_method = inspect.isfunction(inspect.getattr_static(kind, name))
        if is_method and not is_hidden and all(each.kind is each.VAR_KEYWORD for each in required):
            found.append(name)
    return found


@cache
def entry_methods(kind: type) -> list[str]:
    """The methods besides forward that users may call on a folded model."""
    found = [name for name in _methods_of(kind) if name not in helper_methods(kind)]
    return found if kind.__call__ is nn.Module.__call__ else [*found, "__call__"]


@cache
def helper_methods(kind: type) -> frozenset[str]:
    """The methods that need only be right for the other methods that call them.

    These are the private ones, and the helpers of a method that fuses BatchNorms.
    """
    methods = _methods_of(kind)
    helpers = set()
    for caller in ("forward", "__init__", *methods):
        for name in _names_in_class(kind, caller).intersection(methods) - {caller}:
            takes_data = len(inspect.signature(methods[name]).parameters) > 1
            if name.startswith("_") or (_FUSES.fullmatch(caller) and not takes_data):
                helpers.add(name)
    return frozenset(helpers)


def names_in_method(module: nn.Module, method: str) -> frozenset[str]:
    """The names of one of a module's methods."""
    kind: type = type(module)
    names = _names_in_class(kind, method)
    for name, member in vars(module).items():
        # A forward may be patched, and any method may call a function that the instance holds.
        is_function = inspect.isfunction(member) or inspect.ismethod(member)
        if is_function and (method == "forward" or name in names):
            names |= names_in_function(member)
    return names


@cache
def _names_in_class(kind: type, method: str) -> frozenset[str]:
    """The names of a method or property, and of the `_private` helpers that it leads to."""
    names: set[str] = set()
    bases = [base for base in kind.__mro__ if base is not nn.Module]
    pending = [method]
    for name in pending:
        for base in bases:  # a method may call the one that it overrides
            member = vars(base).get(name)
            new = names_in_function(_function_behind(member)) - names
            names |= new
            pending += [other for other in new if other.startswith("_") and other[1:2] != "_"]
    return frozenset(names)


def with_getter_names(module: nn.Module, names: frozenset[str]) -> frozenset[str]:
    """Add the names in mentioned methods like `stages()` or `stage(i)`, which may return a part."""
    kind: type = type(module)
    methods = _methods_of(kind)
    getters = (name for name in names & methods.keys() if methods[name].__code__.co_argcount <= 2)
    return names.union(*(_names_in_class(kind, name) for name in getters))


@cache
def _with_properties(kind: type, names: frozenset[str]) -> frozenset[str]:
    """Add the names in the properties that are named, since these may be a submodule."""
    found = (name for name in names if isinstance(getattr(kind, name, None), property))
    more = names.union(*(_names_in_class(kind, name) for name in found))
    return names if more == names else _with_properties(kind, more)


def names_in_function(function: Any) -> frozenset[str]:
    """All that a function mentions, itself or in the global functions that it names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return frozenset()
    names = names_in(function.__code__)
    helpers = (function.__globals__.get(name) for name in names)
    return names.union(*(names_in(each.__code__) for each in helpers if inspect.isfunction(each)))


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes, globals and strings in code and its inner functions.

    An attribute that is read for anything but a direct call is also listed with a leading dot. So
    `self.body(x)` gives "body", and `self.body[0](x)` gives "body" and ".body".
    """
    names = set(code.co_names)
    for instruction in dis.get_instructions(code):
        # A direct call is a LOAD_METHOD. From Python 3.12 on, it is a LOAD_ATTR with the low bit.
        is_call = sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
        if instruction.opname == "LOAD_ATTR" and not is_call:
            names.add(f".{instruction.argval}")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):  # get_submodule("stem.conv") mentions both parts
            names.update(constant.split(".") if "get_submodule" in code.co_names else [constant])
        elif isinstance(constant, tuple):
            names.update(item for item in constant if isinstance(item, str))
    return frozenset(names)


def parameters_of_callees(module: object, names: frozenset[str]) -> set[str]:
    """The parameters of the methods with these names, in the module's classes outside PyTorch."""
    bases = [base for base in type(module).__mro__ if not base.__module__.startswith("torch.")]
    members = (vars(base).get(name) for base in bases for name in names)
    signatures = [inspect.signature(member) for member in members if inspect.isfunction(member)]
    return {name for signature in signatures for name in list(signature.parameters)[1:]}


def may_take_apart(names: frozenset[str], path: str) -> bool:
    """Whether code with these names can do more with the module at this path than call it."""
    name = path.rpartition(".")[2]
    return f".{name}" in names or ("getattr" in names and name in names)


def mentions_part_of(module: nn.Module, names: frozenset[str]) -> bool:
    """Whether code with these names can get at a tensor or a submodule of this module."""
    names_tensor = any(_mentions(names, name) for name in own_tensors(module))
    return names_tensor or next(reachable(module, names), None) is not None


def saves_or_loads(module: nn.Module, method: str) -> bool:
    """Whether it is a method other than forward that mentions a state dict."""
    names = names_in_method(module, method)
    return method != "forward" and not names.isdisjoint({"state_dict", "load_state_dict"})


def may_configure(names: frozenset[str], module: nn.Module) -> bool:
    """Whether code with these names can call a module's methods, or set what its forward reads."""
    kind: type = type(module)
    settings = names.intersection(vars(module), names_in_method(module, "forward")) - {"training"}
    return bool(settings) or not names.isdisjoint(_methods_of(kind))


def reachable(
    module: nn.Module,
    names: frozenset[str],
    all_children: bool = False,
    called_whole: Container[nn.Module] = (),
) -> Iterator[nn.Module]:
    """The submodules that code with these names can get at.

    Args:
        module: Where the code starts.
        names: All that it mentions.
        all_children: Whether it goes through the children of `module`, whatever their names.
        called_whole: The modules that it was seen to call. A container outside these may be
            indexed or looped over, so all its items count as reached.
    """
    pending = [module]
    seen = {module}
    for owner in pending:
        kind: type = type(owner)
        routes = _with_properties(kind, names)
        takes_all = isinstance(owner, CONTAINERS) and owner not in called_whole
        takes_all |= all_children and owner is module
        children = children_of(owner).items()
        found = [child for name, child in children if takes_all or _mentions(routes, name)]
        for name in routes.intersection(vars(owner)) - _IN_EVERY_MODULE:  # such as a plain list
            found += modules_in(vars(owner)[name])
        for part in found:
            if part is not None and part not in seen:
                seen.add(part)
                pending.append(part)
                yield part


def modules_in(item: Any, depth: int = 4) -> Iterator[nn.Module]:
    """The modules that a list, a dict, a closure or any other object holds."""
    if isinstance(item, nn.Module):
        yield item
    elif depth and not isinstance(item, type | ModuleType | Tensor):
        if inspect.isfunction(item):  # its globals would lead to everything
            parts = [item.__closure__, item.__defaults__]
        else:
            parts = gc.get_referents(item)
        for part in filter(gc.is_tracked, parts):  # numbers and strings hold nothing
            yield from modules_in(part, depth - 1)


def _mentions(names: frozenset[str], member: str) -> bool:
    """Whether the names include a member. Only a lookup by string can name one like "0"."""
    if "getattr" in names or "get_submodule" in names:  # as in getattr(self, f"norm{n}")
        return member in names or member.rstrip("0123456789") in names
    return member in names and member.isidentifier()
