"""The abstract values: what the linter's interpreter knows about an expression.

The linter follows a script without running it, to find models that are used in the wrong train/eval
mode. Constants, functions, classes and containers are known more or less exactly. Everything else
is an `Object`. Each value has tags, which pass to whatever is computed from it, as in taint
tracking. A `Source` is a parsed file, and a `Site` is an expression or statement in one.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cached_property

from bnfold.lint.naming import LOSS_OR_TRANSFORM, is_model_name, last_name, words
from bnfold.lint.source import Site, Source

ANY_ITEM = "[]"  # The name of the one object that stands for all the items or children of another.
_MAX_ITEMS = 64
_MAX_ALTERNATIVES = 8
_ORDERINGS = {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le}

# A tag says which forward call or whose weights a tensor came from, or is one of these two strings.
Tags = frozenset[object]
NO_TAGS: Tags = frozenset()
DUMMY_DATA = "made by torch.rand or the like"
HELD_OUT_BATCH = "from a validation or test set"

Text = Sequence[str | Site]  # A part of a message. A site is later written as a line number.


class Risk(IntEnum):
    """How surely a model runs a layer that depends on the mode, such as BatchNorm or dropout.

    The members are ordered from least to most sure, so that risks can be compared.
    """

    NONE = 0
    UNKNOWN = 1  # Its layers are not in view.
    POSSIBLE = 2  # It has such a layer, but a default switches that off.
    CERTAIN = 3


class Value:
    tags: Tags = NO_TAGS


class Constant(Value):
    def __init__(self, value: object) -> None:
        self.value = value


class External(Value):
    """A dotted name from a library. One that starts with "local." is the project's, but unread."""

    def __init__(self, name: str) -> None:
        self.name = name


class LocalFile(Value):
    """A Python module or package of the project."""

    def __init__(self, path: str) -> None:
        self.path = path


class Scope:
    """The variables of a file, or of one call to a function."""

    def __init__(self, source: Source, parent: Scope | None = None) -> None:
        self.source = source
        self.parent = parent
        self.top: Scope = parent.top if parent else self
        self.names: dict[str, Value] = {}
        self.declared: dict[str, Scope] = {}  # The homes of `global` and `nonlocal` names.
        self.pending: dict[str, list[ast.stmt]] = {}  # Statements that run once a name is needed.
        self.imported: dict[str, Value] = {}  # Imports that have been resolved.


class Function(Value):
    """A function of the project, or a method of the class `owner`."""

    def __init__(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope
    ) -> None:
        self.node = node
        self.scope = scope
        self.name: str = getattr(node, "name", "lambda")
        self.owner: Class | None = None

    @property
    def text(self) -> str:
        return self.scope.source.text_of(self.node)

    @cached_property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in getattr(self.node, "decorator_list", [])}

    @cached_property
    def parameters(self) -> dict[str, ast.expr | None]:
        """Each named parameter with its default, or with None if it has none."""
        spec = self.node.args
        positional = [*spec.posonlyargs, *spec.args]
        missing = [None] * (len(positional) - len(spec.defaults))
        names = [parameter.arg for parameter in (*positional, *spec.kwonlyargs)]
        return dict(zip(names, [*missing, *spec.defaults, *spec.kw_defaults], strict=True))


class Partial(Value):
    """A bound method, or the result of `functools.partial`."""

    def __init__(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        self.callee = callee
        self.args = args
        self.kwargs = kwargs


class Class(Value):
    """A class of the project. Its bases are filled in when a method is first looked up."""

    def __init__(self, node: ast.ClassDef, scope: Scope) -> None:
        self.node = node
        self.scope = scope
        self.name = node.name
        self.mro: list[Class] = []
        self.external_bases: list[str] = []
        self.methods: dict[str, Function] = {}
        self.constants: dict[str, Default] = {}
        for item in node.body:
            match item:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self.methods[item.name] = Function(item, scope)
                    self.methods[item.name].owner = self
                case ast.Assign([ast.Name(name)], ast.Constant(value)):
                    self.constants[name] = Default(value)
                case ast.AnnAssign(ast.Name(name), _, ast.Constant(value)):
                    self.constants[name] = Default(value)

    @property
    def text(self) -> str:
        return self.scope.source.text_of(self.node)


class Container(Value):
    """A list or tuple, or with `keys` a dict. If `is_complete`, `values` is all of it, in order."""

    def __init__(
        self, values: Sequence[Value], keys: list[Value] | None = None, is_complete: bool = True
    ) -> None:
        self.values = list(values[:_MAX_ITEMS])
        self.keys = None if keys is None else keys[:_MAX_ITEMS]
        self.is_complete = is_complete and len(values) <= _MAX_ITEMS
        self.tags = tags_of(values)

    def add(self, value: Value, key: Value | None = None) -> None:
        self.is_complete = False
        self.tags |= value.tags
        if len(self.values) < _MAX_ITEMS:
            self.values.append(value)
            if self.keys is not None:
                self.keys.append(key or Object())

    def extend(self, items: Value) -> None:
        """Add the items of a container. Any other value stands for its own items."""
        for value in list(items.values) if isinstance(items, Container) else [items]:
            self.add(value)


class OneOf(Value):
    """One of several values, depending on the path taken."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values
        self.tags = tags_of(values)


class Object(Value):
    """Any other value. It starts out unknown, and what the code does with it shows what it is."""

    # Where it came from.
    cls: Class | None = None
    parent: Object | None = None  # The object that it is a child or an attribute of.
    created_at: Site | None = None  # The call that made it.
    # An entry point is a function that nothing in view calls. These two hold its name.
    given_to_entry_point: str | None = None
    returned_by_entry_point: str | None = None
    # Made by what looks like a constructor, so nothing has set its mode yet.
    from_constructor = False
    third_party = False  # Made by an installed package, or from such a package's class or model.
    mode_unknown = False  # Made by opaque code that may have set its mode.
    unpickled_from: str | None = None  # The name of the file, or "" if that is not a constant.
    is_copy = False  # By `deepcopy`, or by loading the weights of another live model.

    # What it is made of.
    is_module = False
    is_leaf_layer = False  # A module of `torch.nn` without children.
    is_optimizer = False
    architecture = ""  # The library's name for it, such as "resnet18".
    children: Sequence[Object] = ()
    ordered_children: Container | None = None  # The children of a `Sequential`, if all are known.
    risk = Risk.UNKNOWN  # Of its own code. Its children have theirs.
    call_chance = Risk.CERTAIN  # How surely a module around it calls it. That caps its risk there.
    layer_text: Text = ()  # What in its own code depends on the mode.

    # What was done with it.
    own_load_site: Site | None = None  # Where weights were loaded into it, or into a child.
    moved_to_device = False  # By `to()`, `cuda()` or the like.
    updated_by_optimizer = False
    child_edits = 0  # How often a child was added or replaced after construction.

    def __init__(self, tags: Tags = NO_TAGS, name: str = "") -> None:
        self.tags = tags
        self.name = name  # The variable or attribute that it was first seen as.
        self.attributes: dict[str, Value] = {}

    def member(self, name: str) -> Value:
        """The value of an attribute. An unknown one gets a new object, which is then reused."""
        if name not in self.attributes:
            member = self.attributes[name] = Object(self.tags, name)
            member.parent = self
            member.given_to_entry_point = self.given_to_entry_point
        return self.attributes[name]

    def ancestry(self) -> list[Object]:
        """The object itself, its parent, that one's parent, and so on."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain

    @property
    def root(self) -> Object:
        """The whole model that this is a part of."""
        modules = [obj for obj in self.ancestry() if obj.is_module]
        return modules[-1] if modules else self

    @property
    def may_be_model(self) -> bool:
        """Whether it is a module, or else is named like one, or was constructed and moved."""
        if self.is_module or self.cls or self.tags:
            return self.is_module  # Its class is known, or its tags show that it is a tensor.
        if is_model_name(self.name):
            return True
        is_built_and_moved = self.from_constructor and self.moved_to_device  # `m = Thing().cuda()`
        return is_built_and_moved and not words(self.name) & LOSS_OR_TRANSFORM

    @property
    def has_third_party_code(self) -> bool:
        return any(obj.third_party for obj in (*self.ancestry(), *self.children))

    @property
    def load_site(self) -> Site | None:
        """Where its weights, or those of a model around it, were loaded."""
        return next((obj.own_load_site for obj in self.ancestry() if obj.own_load_site), None)

    @property
    def enclosing_pickle(self) -> Object | None:
        """The result of `torch.load` that this is, or is a part of."""
        return next((obj for obj in self.ancestry() if obj.unpickled_from is not None), None)


class Default(Object):
    """A constant that a user may change: an option's default, or a field of a config.

    Its value is only likely, so `known_truth` gives no answer for it unless it `is_fixed`.
    """

    is_fixed = False  # No command line changes it: `action="store_true", default=True`.

    def __init__(self, value: object) -> None:
        super().__init__()
        self.value = value


ConstantOrDefault = Constant | Default  # The values that have a `.value`.
NONE = Constant(None)


class CallSite:
    """A call with its evaluated arguments. A `*` or `**` may add unknown ones."""

    def __init__(
        self,
        site: Site,
        args: list[Value],
        kwargs: dict[str, Value],
        has_unknown_args: bool = False,
    ) -> None:
        self.site = site
        self.args = args
        self.kwargs = kwargs
        self.has_unknown_args = has_unknown_args
        self.values = [*args, *kwargs.values()]
        self.tags = tags_of(self.values)

    def get(self, index: int, name: str = "") -> Value | None:
        """The argument at a position, or else under a keyword."""
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def with_args(self, args: list[Value]) -> CallSite:
        return CallSite(self.site, args, self.kwargs, self.has_unknown_args)


def tags_of(values: Iterable[Value]) -> Tags:
    tags = NO_TAGS
    for value in values:
        if value.tags:
            tags |= value.tags
    return tags


def computed_from(values: Sequence[Value]) -> Object:
    """The result of computing with `values`. `image + noise` is not dummy data; `noise * 2` is."""
    tags = tags_of(values)
    if DUMMY_DATA in tags:
        leading = next(value for value in values if not isinstance(value, Constant))
        if DUMMY_DATA not in leading.tags:
            tags -= {DUMMY_DATA}
    return Object(tags)


def alternatives(value: Value) -> list[Value]:
    return value.values if isinstance(value, OneOf) else [value]


def one_of(values: Sequence[Value]) -> Value:
    """A value that may be any of `values`."""
    distinct = list(dict.fromkeys([one for value in values for one in alternatives(value)]))
    if len(distinct) < 2:
        return distinct[0] if distinct else Object()
    if len(distinct) > _MAX_ALTERNATIVES:
        # Keep the modules, and let one unknown object stand for the rest.
        distinct.sort(key=lambda value: not getattr(value, "is_module", False))
        rest = computed_from(distinct[_MAX_ALTERNATIVES - 1 :])
        rest.mode_unknown = True
        distinct[_MAX_ALTERNATIVES - 1 :] = [rest]
    return OneOf(distinct)


def objects_in(values: Iterable[Value], depth: int = 3) -> list[Object]:
    """The objects among `values`, and inside their containers and alternatives."""
    found: list[Object] = []
    for value in values:
        if isinstance(value, Object):
            found.append(value)
        elif depth and isinstance(value, (OneOf, Container)) and len(found) < _MAX_ITEMS:
            found += objects_in(value.values, depth - 1)
    return found


def models_in(values: Iterable[Value]) -> list[Object]:
    return [obj for obj in objects_in(values) if obj.may_be_model]


def known_truth(value: Value | None) -> bool | None:
    """`bool(value)`, or None if that is not certain."""
    if isinstance(value, Constant) or (isinstance(value, Default) and value.is_fixed):
        return bool(value.value)
    if isinstance(value, Object) and value.is_optimizer:
        return True  # `if optimizer:` is how a shared loop tells training from evaluation.
    return None


def string_in(value: Value | None) -> str:
    """The string that a constant or a default holds, or else ""."""
    if isinstance(value, ConstantOrDefault) and isinstance(value.value, str):
        return value.value
    return ""


def as_default(value: Value) -> Value:
    """Turn a constant into a default, since code that is not in view may have changed it."""
    return Default(value.value) if isinstance(value, Constant) else value


def compare(op: ast.cmpop, left: Value, right: Value) -> ConstantOrDefault | None:
    """The outcome of a comparison, or None if it is not known."""
    is_equality = isinstance(op, (ast.Eq, ast.Is, ast.NotEq, ast.IsNot))
    wants_same = isinstance(op, (ast.Eq, ast.Is))
    if isinstance(left, ConstantOrDefault) and isinstance(right, ConstantOrDefault):
        kind = Constant if type(left) is type(right) is Constant else Default
        if is_equality:
            return kind((left.value == right.value) == wants_same)
        ordering = _ORDERINGS.get(type(op))
        numbers = (int, float)
        if ordering and isinstance(left.value, numbers) and isinstance(right.value, numbers):
            return kind(ordering(left.value, right.value))
    is_none_test = is_equality and isinstance(right, Constant) and right.value is None
    if is_none_test and isinstance(left, Object) and (left.is_module or left.is_optimizer):
        return Constant(not wants_same)
    return None


def and_or(op: ast.boolop, operands: list[Value]) -> Value:
    """The value of `a or b`, or of `a and b`. It is a mere default if it rests on one."""
    is_or = isinstance(op, ast.Or)
    # Drop the operands that surely decide nothing: the false ones of `or`, the true ones of `and`.
    live = [value for value in operands if known_truth(value) in (None, is_or)] or operands[-1:]
    known = [value for value in live if isinstance(value, ConstantOrDefault)]
    # True decides an `or`, and any false value an `and`. A constant beats a default.
    decisive = [value for value in known if value.value is is_or or not (is_or or value.value)]
    if decisive:
        return min(decisive, key=lambda value: isinstance(value, Default))
    if len(known) == len(live):
        return next((value for value in known if is_or and value.value), known[-1])
    return one_of(live)
