"""The abstract values: what the interpreter knows about an expression.

Constants, functions, classes and containers are known more or less exactly. Everything else is an
`Object`. Each value has tags, which pass to whatever is computed from it, as in taint tracking.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from types import MappingProxyType

from bnfold.lint.naming import LOSS_OR_TRANSFORM, is_model_name, last_name, words
from bnfold.lint.source import Site, Source

MAX_ITEMS = 64
ANY_ITEM = "[]"  # The name of the one object that stands for all the items or children of another.

# A tag is a `Forward` or `Gradient` (see trace.py), a `Weights`, or one of these two strings.
Tags = frozenset[object]
NO_TAGS: Tags = frozenset()
SYNTHETIC = "made by torch.rand or the like"
HELD_OUT_BATCH = "from a validation or test set"

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Risk(IntEnum):
    """How surely a model has a layer that depends on the mode."""

    NONE = 0
    UNKNOWN = 1  # Its layers are opaque.
    POSSIBLE = 2  # It has such a layer, but a default switches that off.
    KNOWN = 3


class Value:
    tags: Tags = NO_TAGS


class Constant(Value):
    def __init__(self, value: object) -> None:
        self.value = value


class External(Value):
    """A dotted name from a library. One that starts with "local." is the project's, but opaque."""

    def __init__(self, name: str) -> None:
        self.name = name


class LazyImport(Value):
    """An import that has not been looked up yet. Most never are, which keeps their files unread."""

    def __init__(self, importer: Source, level: int, module: str, name: str | None) -> None:
        self.importer = importer
        self.level = level
        self.module = module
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
        self.star_imports: list[LazyImport] = []
        # In an imported file, the statements behind each name wait here until it is needed.
        self.pending: dict[str, list[ast.stmt]] = {}


class Function(Value):
    """A function of the project, or a method of the class `owner`."""

    def __init__(
        self, node: Definition | ast.Lambda, scope: Scope, owner: Class | None = None
    ) -> None:
        self.node = node
        self.scope = scope
        self.owner = owner
        self.name: str = getattr(node, "name", "lambda")

    @property
    def text(self) -> str:
        return self.scope.source.text_of(self.node)

    @cached_property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in getattr(self.node, "decorator_list", [])}


class Partial(Value):
    """A bound method, or the result of `functools.partial`."""

    def __init__(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> None:
        self.callee = callee
        self.args = args
        self.kwargs = kwargs


class Class(Value):
    """A class of the project. `classes.linearize` fills in `mro` and `external_bases`."""

    def __init__(self, node: ast.ClassDef, scope: Scope) -> None:
        self.node = node
        self.scope = scope
        self.name = node.name
        self.mro: list[Class] = []
        self.external_bases: list[str] = []
        self.methods: dict[str, Function] = {}
        self.constants: dict[str, object] = {}
        for item in node.body:
            if isinstance(item, Definition):
                self.methods[item.name] = Function(item, scope, self)
            elif isinstance(item, ast.Assign) and isinstance(item.value, ast.Constant):
                self.constants[last_name(item.targets[0])] = item.value.value
            elif isinstance(item, ast.AnnAssign) and isinstance(item.value, ast.Constant):
                self.constants[last_name(item.target)] = item.value.value

    @property
    def text(self) -> str:
        return self.scope.source.text_of(self.node)


class Super(Value):
    """`super()` in a method of the class `after`."""

    def __init__(self, instance: Object, after: Class) -> None:
        self.instance = instance
        self.after = after


class Container(Value):
    """A list or tuple, or with `keys` a dict. `exact` says that `values` is all of it, in order."""

    def __init__(
        self, values: Sequence[Value], keys: list[Value] | None = None, exact: bool = True
    ) -> None:
        self.values = list(values[:MAX_ITEMS])
        self.keys = None if keys is None else keys[:MAX_ITEMS]
        self.exact = exact and len(values) <= MAX_ITEMS
        self.tags = tags_of(values)

    def add(self, value: Value, key: Value | None = None) -> None:
        self.exact = False
        self.tags |= value.tags
        if len(self.values) < MAX_ITEMS:
            self.values.append(value)
            if self.keys is not None:
                self.keys.append(key or Object())


class OneOf(Value):
    """One of several values, depending on the path taken."""

    def __init__(self, values: list[Value], tags: Tags) -> None:
        self.values = values
        self.tags = tags


class Object(Value):
    """Any other value. It starts out unknown, and what the code does with it shows what it is."""

    # Where it came from.
    cls: Class | None = None
    name = ""  # The variable or attribute that it was first seen as.
    parent: Object | None = None  # The object that it is a child or an attribute of.
    origin: Site | None = None  # The call that made it.
    argument_of: str | None = None  # The entry point that was given it.
    returned_by: str | None = None  # The entry point that is taken to pass it to another.
    constructed = False  # Made by what looks like a constructor, so nothing has set its mode yet.
    third_party = False  # Made by an installed package, or from such a package's class or model.
    mode_unknown = False  # Made by opaque code that may have set its mode.
    unpickled = False
    file = ""  # The name of the file that it was unpickled from, if that is a constant.
    is_copy = False

    # What it is made of.
    is_module = False
    is_layer = False  # A module of `torch.nn` without children.
    is_optimizer = False
    architecture = ""  # The library's name for it, such as "resnet18".
    children: Sequence[Object] = ()
    sequence: list[Value] | None = None  # The children of a `Sequential`, if all are known.
    risk = Risk.UNKNOWN  # Of its own code. Its children have theirs.
    risk_limits: Mapping[Object, Risk] = MappingProxyType({})  # For children that may not run.
    layer = ""  # What in its own code depends on the mode, in the words of a message.
    layer_site: Site | None = None
    may_be_unused = False  # Stored on a module under a name that the constructor did not set.

    # What was done with it.
    loaded_at: Site | None = None
    moved = False  # By `to()`, `cuda()` or the like.
    displayed = False  # By TensorBoard's `add_graph`.
    learns = False  # An optimizer updates it.
    edits = 0  # How often a child was replaced after construction.

    def __init__(self, tags: Tags = NO_TAGS) -> None:
        self.tags = tags
        self.attributes: dict[str, Value] = {}

    def member(self, name: str) -> Value:
        """The value of an attribute. An unknown one gets a new object, which is then reused."""
        if name not in self.attributes:
            member = self.attributes[name] = Object(self.tags)
            member.name = name
            member.parent = self
            member.argument_of = self.argument_of
        return self.attributes[name]

    def add_child(self, child: Object) -> None:
        if child not in self.children and child not in self.ancestry():
            self.children = [*self.children, child]
            self.loaded_at = self.loaded_at or child.weights_from
            child.set_parent(self)

    def set_parent(self, parent: Object) -> None:
        """Set the parent, unless there is one already or that would make a cycle."""
        if self.parent is None and self not in parent.ancestry():
            self.parent = parent

    def ancestry(self) -> list[Object]:
        """The object itself, its parent, that one's parent, and so on."""
        chain = [self]
        parent = self.parent
        while parent:
            chain.append(parent)
            parent = parent.parent
        return chain

    @property
    def root(self) -> Object:
        """The whole model that this is a part of."""
        for obj in reversed(self.ancestry()):
            if obj.is_module:
                return obj
        return self

    @property
    def may_be_model(self) -> bool:
        if self.is_module or self.cls or self.tags:
            return self.is_module
        if is_model_name(self.name):
            return True
        return self.constructed and self.moved and not words(self.name) & LOSS_OR_TRANSFORM

    @property
    def has_third_party_code(self) -> bool:
        return any(obj.third_party for obj in (*self.ancestry(), *self.children))

    @property
    def weights_from(self) -> Site | None:
        """Where its weights, or those of a model around it, were loaded."""
        for obj in self.ancestry():
            if obj.loaded_at:
                return obj.loaded_at
        return None

    @property
    def pickle(self) -> Object | None:
        """The result of `torch.load` that this is, or is a part of."""
        return next((obj for obj in self.ancestry() if obj.unpickled), None)


class Default(Object):
    """A constant that a user may change: an option's default, or a field of a config."""

    is_fixed = False  # No command line can change it after all.

    def __init__(self, value: object) -> None:
        super().__init__()
        self.value = value


class Weights:
    """The tag on a model's parameters, and so on an optimizer that was given them."""

    def __init__(self, model: Object) -> None:
        self.model = model


Known = Constant | Default  # The values that have a `.value`.
NONE = Constant(None)


def tags_of(values: Iterable[Value]) -> Tags:
    tags = NO_TAGS
    for value in values:
        if value.tags:
            tags |= value.tags
    return tags


class CallSite:
    """A call whose arguments have been evaluated. `has_star` says that there may be more."""

    def __init__(
        self, site: Site, args: list[Value], kwargs: dict[str, Value], has_star: bool = False
    ) -> None:
        self.site = site
        self.args = args
        self.kwargs = kwargs
        self.has_star = has_star
        self.values = [*args, *kwargs.values()] if kwargs else args

    def get(self, index: int | None, *names: str) -> Value | None:
        """The argument at a position, or else under one of these keywords."""
        if index is not None and index < len(self.args):
            return self.args[index]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return None

    def with_first(self, first: Value) -> CallSite:
        return CallSite(self.site, [first, *self.args], self.kwargs, self.has_star)

    def without_first(self) -> CallSite:
        return CallSite(self.site, self.args[1:], self.kwargs)
