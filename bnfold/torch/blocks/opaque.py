"""Bound what code that is not followed can do with the modules that a method hands to it.

    def features(self, x):
        return Extractor(self.stem)(x)

A `Run` of this method on symbols does not enter `Extractor`. It only writes down an `OPAQUE`
operation with the `MODULE` operand "stem". That code may then get at whatever it mentions, which
are its *names* (`names.py`). If these include "conv", then `stem.conv` must take and return what it
did. A name may also be data, as in `Extractor(self.stem, layer="conv")`.

A *switch* is a call of a module's `train` or `apply`, which can change how all its layers behave.
"""

import gc
import re
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from bnfold.torch.blocks.names import (
    ADDS_HOOK,
    CHILD_ACCESSORS,
    helper_methods,
    names_in,
    reachable,
)
from bnfold.torch.blocks.ports import runs_a_layer
from bnfold.torch.blocks.sandbox import Attribute
from bnfold.torch.blocks.symbols import Kind, Operation, Run

_MAX_PARTS = 200  # a larger collection is a data set or a vocabulary, and no list of layers

_Names = tuple[frozenset[str], frozenset[str]]
_known_names: WeakKeyDictionary[type | FunctionType, _Names] = WeakKeyDictionary()
"""The results of `_names_behind`. The keys are weak, since a closure may hold a model."""


def within_reach(
    run: Run, modules: Mapping[str, nn.Module]
) -> tuple[set[nn.Module], set[Attribute]]:
    """The modules that the run's opaque code may call or change, and the attributes it may set."""
    operations = _operations_that_matter(run)
    operands = [operand for each in operations for operand in each.operands]
    given = {modules[operand.name] for operand in operands if operand.kind is Kind.MODULE}
    if not given:
        return set(), set()

    in_code = _words(*(each.name for each in operations))
    in_data = _words(*(each.literals for each in operations))
    for item in run.opaque_code:
        code, strings = _code_and_strings([getattr(item, "__self__", item)])
        in_data |= strings
        for more_in_code, more_in_data in map(_names_behind, code):
            in_code |= more_in_code
            in_data |= more_in_data
    names = in_code | in_data

    # Many other classes have an `apply`. So in code that is not followed, it counts with a hook.
    applies_hooks = "apply" in in_code and any(map(ADDS_HOOK.fullmatch, in_code))
    may_switch = "train" in in_code or applies_hooks or any(map(_is_switch, operations))
    parts = {part for module in given for part in (module, *reachable(module, names))}
    for part in list(parts):
        kind: type = type(part)
        if may_switch or names & (CHILD_ACCESSORS | helper_methods(kind)):
            parts.update(part.modules())
    settings = names - vars(nn.Module()).keys()
    return parts, {(id(part), name) for part in parts for name in settings & vars(part).keys()}


def _operations_that_matter(run: Run) -> list[Operation]:
    """The opaque operations that may bear on what some layer's caller gets."""
    opaque = [each for each in run.operations if each.kind is Kind.OPAQUE]
    if run.method != "forward" and not runs_a_layer(run):
        # It only sets the model up or saves it. Of that, just a hook sees later calls.
        return [each for each in opaque if ADDS_HOOK.fullmatch(each.name)]

    # A switch after the last use of a layer cannot change this result.
    for operation in reversed(run.operations):
        meets_data = {Kind.MODULE, Kind.ARGUMENT} <= operation.origins
        if _is_switch(operation):
            opaque.remove(operation)
        elif operation.kind is Kind.CALL or (meets_data and operation.kind is not Kind.RETURN):
            break
    return opaque


def _is_switch(operation: Operation) -> bool:
    has_module = any(operand.kind is Kind.MODULE for operand in operation.operands)
    return operation.kind is Kind.OPAQUE and operation.name in ("train", "apply") and has_module


def _words(*texts: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", " ".join(texts)))


def _names_behind(start: type | FunctionType) -> _Names:
    """The names in a class or function and all the code that it names, and those in their data."""
    if start in _known_names:
        return _known_names[start]
    in_code: set[str] = set()
    in_data: set[str] = set()
    pending = [start]
    for item in pending:  # the list grows as it is walked
        package = str(item.__module__).partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            continue  # these know no model's own names
        if isinstance(item, type):
            members = [member for name, member in vars(item).items() if name != "__doc__"]
            found = [*item.__bases__, *members]
        else:
            own = names_in(item.__code__)
            in_code |= own
            found = [item.__defaults__, item.__kwdefaults__, vars(item).get("__wrapped__")]
            found += map(item.__globals__.get, own)
            files = [vars(each) for each in found if isinstance(each, ModuleType)]
            found += [file.get(name) for file in files for name in own]  # as in `utils.Extractor`
        code, strings = _code_and_strings(found)
        in_data |= strings
        pending += code.difference(pending)
    _known_names[start] = frozenset(in_code), frozenset(in_data)
    return _known_names[start]


def _code_and_strings(items: list[Any]) -> tuple[set[type | FunctionType], frozenset[str]]:
    """The functions and classes that these objects are or hold, and the names in their strings."""
    parts = [*items, *(part for item in items for part in _held_by(item))]
    code = {part if isinstance(part, type | FunctionType) else type(part) for part in parts}
    paths = [part for part in parts if isinstance(part, str) and " " not in part]
    return code, _words(*paths)


def _held_by(item: Any, depth: int = 3) -> Iterator[Any]:
    """What a collection, a decorated method or another object holds, other than modules."""
    if not depth or isinstance(item, type | FunctionType | ModuleType | Tensor | nn.Module):
        return
    parts = gc.get_referents(item)
    if type(item) is dict:  # the keys of a state dict, such as an EMA's, pick no layer to run
        keys = [key for key, value in item.items() if not isinstance(value, Tensor)]
        parts = [*keys, *item.values()]
    for part in parts if len(parts) <= _MAX_PARTS else ():
        if not isinstance(part, nn.Module):
            yield part
            yield from _held_by(part, depth - 1)
