"""What an expression can stand for."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from types import MappingProxyType

from bnfold.lint.source import Site, Source
from bnfold.lint.vocabulary import last_name

MAX_OPTIONS = 8
MAX_ITEMS = 64

# Tags ride along with data: the forward calls it came from, whose weights it holds, whether it is made up.
Tags = frozenset[object]
NO_TAGS: Tags = frozenset()
MADE_UP = "made up"
HELD_BACK = "from a validation or test set"


class Risk(IntEnum):
    """Whether a model has layers that depend on the mode."""

    NONE = 0
    UNKNOWN = 1
    POSSIBLE = 2  # Such a layer is in view, but a default switches it off.
    KNOWN = 3


class Value:
    tags: Tags = NO_TAGS


class Constant(Value):
    def __init__(self, value: object) -> None:
        self.value = value


class External(Value):
    """A name from a library, or from an import that is not on disk."""

    def __init__(self, name: str) -> None:
        self.name = name


class Imported(Value):
    """An import that has not been looked up yet. Most never are, which keeps other files unread."""

    def __init__(self, importer: Source, level: int, module: str, name: str | None) -> None:
        self.importer = importer
        self.level = level
        self.module = module
        self.name = name


class LocalModule(Value):
    def __init__(self, path: str) -> None:
        self.path = path


class Scope:
    """Variables. An imported file is not run: `unread` holds the statements behind each name until it is needed."""

    def __init__(self, source: Source, parent: Scope | None = None) -> None:
        self.source = source
        self.parent = parent
        self.names: dict[str, Value] = {}
        self.outer: dict[str, Scope] = {}
        self.unread: dict[str, list[ast.stmt]] = {}
        self.stars: list[Imported] = []

    @property
    def top(self) -> Scope:
        return self.parent.top if self.parent else self


Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Function(Value):
    def __init__(
        self, node: Definition | ast.Lambda, scope: Scope, owner: Class | None = None
    ) -> None:
        self.node = node
        self.scope = scope
        self.owner = owner
        self.name = getattr(node, "name", "lambda")

    @cached_property
    def decorators(self) -> set[str]:
        return {last_name(decorator) for decorator in getattr(self.node, "decorator_list", [])}


class Partial(Value):
    """A callable with some arguments already given: a bound method, or the result of `functools.partial`."""

    def __init__(
        self, callee: Value, positional: list[Value], named: dict[str, Value] | None = None
    ) -> None:
        self.callee = callee
        self.positional = positional
        self.named = named or {}


class Class(Value):
    def __init__(self, node: ast.ClassDef, scope: Scope) -> None:
        self.node = node
        self.scope = scope
        self.methods = {
            item.name: Function(item, scope, self)
            for item in node.body
            if isinstance(item, Definition)
        }
        self.lineage: list[Class] = []  # Filled on first use, like `foreign_bases`.
        self.foreign_bases: list[str] = []

    @cached_property
    def settings(self) -> dict[str, object]:
        """The constants that the body assigns."""
        return {
            last_name(
                item.targets[0] if isinstance(item, ast.Assign) else item.target
            ): item.value.value
            for item in self.node.body
            if isinstance(item, ast.Assign | ast.AnnAssign) and isinstance(item.value, ast.Constant)
        }


class Super(Value):
    def __init__(self, instance: Thing, after: Class) -> None:
        self.instance = instance
        self.after = after


class Items(Value):
    """A list, tuple or dict. `exact` says that `values` is all of it, in order."""

    def __init__(
        self, values: Sequence[Value], keys: list[Value] | None = None, exact: bool = True
    ) -> None:
        self.values = list(values[:MAX_ITEMS])
        self.keys = keys if keys is None else keys[:MAX_ITEMS]
        self.exact = exact and len(values) <= MAX_ITEMS
        self.tags = tags_of(values)

    def add(self, value: Value, key: Value | None = None) -> None:
        self.exact = False
        self.tags |= value.tags
        if len(self.values) < MAX_ITEMS:
            self.values.append(value)
            if self.keys is not None:
                self.keys.append(key or Thing())


class Choice(Value):
    """One of several values, depending on the path taken."""

    def __init__(self, options: list[Value], tags: Tags) -> None:
        self.options = options
        self.tags = tags


class Thing(Value):
    """Any other object. It starts out unknown, and what the code does with it may show that it is a model."""

    cls: Class | None = None
    name = ""  # The variable, attribute or callee that it was first seen as.
    parent: Thing | None = None  # The object that it is a part or an attribute of.
    is_chosen_by_type = (
        False  # One of the layers of its parent that passed a test such as `isinstance`.
    )
    origin: Site | None = None
    argument_of: str | None = (
        None  # Passed in by a caller that is not in view, to this function or class.
    )
    returned_by: str | None = (
        None  # Taken to go from this function to another, through a caller that is not in view.
    )

    is_module = False
    is_layer = False
    risk = Risk.UNKNOWN  # Of its own code; its parts have theirs.
    layer = ""  # What in its own code depends on the mode, as a message names it.
    layer_at: Site | None = None
    parts: Sequence[Thing] = ()
    limits: Mapping[Thing, Risk] = MappingProxyType(
        {}
    )  # The most that a part adds, if `forward` may leave it out.
    sequence: list[Value] | None = (
        None  # The items of a `Sequential` or `ModuleList`, if all of them are known.
    )
    rewrites = 0  # How often a part was replaced after it was built.
    family = ""  # The library's name for the architecture.
    constructed = (
        False  # Made by what looks like a constructor, so nothing can have set its mode yet.
    )

    foreign = False  # Made by an installed package, or from one's class or model.
    untraceable = False  # Made by code that may have set its mode, and was not followed.

    loaded: Site | None = None
    unpickled = False
    file = ""  # The name of the file that it was unpickled from, if that is a constant.
    is_copy = False
    may_be_unused = False
    moved = False
    displayed = False  # Given to a viewer of graphs.
    learns = False
    is_optimizer = False

    def __init__(self, tags: Tags = NO_TAGS) -> None:
        self.tags = tags
        self.attributes: dict[str, Value] = {}

    def member(self, name: str) -> Value:
        """The value of an attribute. An unknown one gets a new object, which is reused from then on."""
        if name not in self.attributes:
            child = self.attributes[name] = Thing(self.tags)
            child.name, child.parent, child.argument_of = name, self, self.argument_of
        return self.attributes[name]

    def adopt(self, part: Thing) -> None:
        if part in self.parts or part in self.with_owners():
            return
        self.parts = [*self.parts, part]
        self.loaded = self.loaded or part.weights_from
        part.belong_to(self)

    def belong_to(self, owner: Thing) -> None:
        """Set the owner, unless there is one already or that would make a cycle."""
        if self.parent is None and self not in owner.with_owners():
            self.parent = owner

    def with_owners(self) -> list[Thing]:
        chain, owner = [self], self.parent
        while owner:
            chain.append(owner)
            owner = owner.parent
        return chain

    @property
    def root(self) -> Thing:
        """The whole model that this is a part of."""
        return next((thing for thing in reversed(self.with_owners()) if thing.is_module), self)

    @property
    def is_foreign(self) -> bool:
        return any(thing.foreign for thing in [*self.with_owners(), *self.parts])

    @property
    def weights_from(self) -> Site | None:
        return next((thing.loaded for thing in self.with_owners() if thing.loaded), None)


class Usual(Thing):
    """A setting that has this value unless someone changes it: an option's default, or a constant in a config."""

    is_fixed = False  # No command line can change it.

    def __init__(self, value: object) -> None:
        super().__init__()
        self.value = value


class Weights:
    """The tag on a model's parameters, and so on an optimizer that was given them."""

    def __init__(self, model: Thing) -> None:
        self.model = model


NONE = Constant(None)


def tags_of(values: Iterable[Value]) -> Tags:
    tags = NO_TAGS
    for value in values:
        if value.tags:
            tags |= value.tags
    return tags


class Call:
    """A call with its arguments evaluated."""

    def __init__(
        self, site: Site, positional: list[Value], named: dict[str, Value], is_open: bool = False
    ) -> None:
        self.site = site
        self.positional = positional
        self.named = named
        self.is_open = is_open  # `*args` or `**kwargs` may hold more.
        self.values = [*positional, *named.values()] if named else positional

    def get(self, index: int | None, *names: str) -> Value | None:
        if index is not None and index < len(self.positional):
            return self.positional[index]
        return next((self.named[name] for name in names if name in self.named), None)

    def after(self, first: list[Value], defaults: dict[str, Value] | None = None) -> Call:
        return Call(
            self.site, first + self.positional, {**(defaults or {}), **self.named}, self.is_open
        )
