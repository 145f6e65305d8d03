"""Look up names: through scopes, local imports and base classes."""

from __future__ import annotations

import ast
import builtins
import os
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.flow.machine import MAX_IMPORTED_FILES, Frame, Machine
from bnfold.lint.flow.operations import either, named, options
from bnfold.lint.flow.values import (
    Class,
    Constant,
    Definition,
    External,
    Function,
    Imported,
    LocalModule,
    Scope,
    Usual,
    Value,
)
from bnfold.lint.source import Source
from bnfold.lint.vocabulary import DRIVERS, last_name, words

_MAX_STARS = 30  # More `import *` lines than this make a catalogue, which is too slow to search.
_MODULE_PACKAGES = ("torch.nn.", "torchvision.models.", "timm.models.")
_MODULE_BASES = ("Module", "ModuleClass", "PreTrainedModel")
_BUILTINS = frozenset(vars(builtins))
# What these mean when they come from `import *` of a file that is not on disk, or from another notebook.
_CUSTOMARY = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "time": "time",
}


def lookup(machine: Machine, name: str) -> Value:
    scope: Scope | None = machine.frames[-1].scope
    while scope:
        value = scope.names.get(name)
        if type(value) is Imported or name in scope.unread or (value is None and scope.stars):
            value = _member(machine, scope, name, frozenset())
        if value is not None:
            return value
        scope = scope.parent
    if name in _BUILTINS:
        return External(f"builtins.{name}")
    value = machine.scope.top.names[name] = (
        External(_CUSTOMARY[name]) if name in _CUSTOMARY else named(name)
    )
    return value


def bind(machine: Machine, name: str, value: Value) -> None:
    scope = machine.scope
    scope.outer.get(name, scope).names[name] = value


def imported_names(
    source: Source, node: ast.Import | ast.ImportFrom
) -> Iterator[tuple[str, Imported]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            name = None if alias.name == "*" else alias.name
            yield alias.asname or alias.name, Imported(source, node.level, node.module or "", name)
        else:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, Imported(source, 0, module, None)


def module_attribute(machine: Machine, module: LocalModule, name: str) -> Value:
    if name == "__dict__":
        return module
    scope = _scope_of(machine, module.path)
    if scope and (value := _member(machine, scope, name, frozenset())) is not None:
        return value
    is_package = not module.path.endswith(".py") or module.path.endswith("__init__.py")
    folder = os.path.dirname(module.path) if module.path.endswith(".py") else module.path
    path = machine.project.locate(folder, 1, name) if is_package else None
    # A plain folder, or a package that defines nothing, gives way to an installed package of the same name.
    is_empty = (
        is_package
        and scope
        and all(isinstance(node, ast.Import | ast.Expr) for node in scope.source.tree.body)
    )
    package = "local" if module.path.endswith(".py") and not is_empty else os.path.basename(folder)
    return LocalModule(path) if path else External(f"{package}.{name}")


def pick_from_module(machine: Machine, module: LocalModule, name: Value) -> Value:
    """`vars(models)[name]`. If the name has a default, that is in view, and the other choices are not."""
    if not (isinstance(name, Constant | Usual) and isinstance(name.value, str)):
        return External("local.*")
    usual = module_attribute(machine, module, name.value)
    if isinstance(usual, External) and usual.name.startswith("local."):
        return External("local.*")
    return usual if isinstance(name, Constant) else either([usual, External("others.*")])


def _member(machine: Machine, scope: Scope, name: str, searching: frozenset[Scope]) -> Value | None:
    if name in scope.unread:
        _read_in(machine, scope, scope.unread.pop(name))
    value = scope.names.get(name)
    if isinstance(value, Imported):
        del scope.names[name]  # `from . import x` in a package looks for `x` right here first.
        value = scope.names[name] = resolve(machine, value)
    if (
        value is None
        and 0 < len(scope.stars) <= _MAX_STARS
        and scope not in searching
        and name not in _BUILTINS
    ):
        for star in reversed(scope.stars):
            module = resolve(machine, star)
            other = _scope_of(machine, module.path) if isinstance(module, LocalModule) else None
            if other and (value := _member(machine, other, name, searching | {scope})) is not None:
                scope.names[name] = value
                break
            if isinstance(module, External) and module.name == "torch.nn" and name[0].isupper():
                value = (
                    External(f"torch.nn.{name}")
                    if name.startswith(("Batch", "Drop", "Module", "Seq"))
                    else None
                )
    return value


def resolve(machine: Machine, imported: Imported) -> Value:
    path = machine.project.locate_import(imported.importer, imported.level, imported.module)
    if path is None:
        parts = ["local" if imported.level else "", imported.module, imported.name]
        return External(".".join(filter(None, parts)))
    module = LocalModule(path)
    return module_attribute(machine, module, imported.name) if imported.name else module


def _scope_of(machine: Machine, path: str) -> Scope | None:
    if path not in machine.modules:
        may_read = path.endswith(".py") and len(machine.modules) <= MAX_IMPORTED_FILES
        source = machine.project.try_read(path) if may_read else None
        if source is None:
            return None
        scope = machine.modules[path] = Scope(source)
        unread, stars = _index(source)
        scope.unread, scope.stars = dict(unread), list(stars)
    return machine.modules[path]


def _read_in(machine: Machine, scope: Scope, statements: list[ast.stmt]) -> None:
    building, alive, machine.building, machine.alive = machine.building, machine.alive, [], True
    machine.frames.append(Frame(scope))
    machine.run(statements)
    machine.frames.pop()
    machine.building, machine.alive = building, alive


@lru_cache(maxsize=128)
def _index(source: Source) -> tuple[dict[str, list[ast.stmt]], list[Imported]]:
    """For each global of a file, the statements that bind it or call a method on it."""
    unread: dict[str, list[ast.stmt]] = {}
    stars = []
    for statement in _top_level(source.tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias, (name, imported) in zip(
                statement.names, imported_names(source, statement), strict=True
            ):
                if name == "*":
                    stars.append(imported)
                elif isinstance(statement, ast.Import):
                    unread[name] = [ast.Import([alias])]
                else:
                    unread[name] = [ast.ImportFrom(statement.module, [alias], statement.level)]
        elif subject := _subject(statement):
            unread.setdefault(subject, []).append(statement)
    return unread, stars


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" not in ast.dump(statement.test):
            yield from _top_level(statement.orelse + statement.body)
        elif isinstance(statement, ast.Try | ast.With):
            yield from _top_level(statement.body)
        else:
            yield statement


def _subject(statement: ast.stmt) -> str | None:
    if isinstance(statement, Definition | ast.ClassDef):
        return statement.name
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        return target.id if isinstance(target, ast.Name) else None
    node = statement.value if isinstance(statement, ast.Expr) else None
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        node = node.func.value
    return node.id if isinstance(node, ast.Name) else None


def lineage(machine: Machine, cls: Class) -> list[Class]:
    """The class and its bases that are on disk, nearest first."""
    if not cls.lineage:
        cls.lineage = [cls]
        machine.frames.append(Frame(cls.scope))
        bases = [option for base in cls.node.bases for option in options(machine.evaluate(base))]
        machine.frames.pop()
        for base in bases:
            if isinstance(base, Class):
                inherited = lineage(machine, base)
                cls.lineage = [known for known in cls.lineage if known not in inherited] + inherited
                cls.foreign_bases = [*dict.fromkeys(cls.foreign_bases + base.foreign_bases)]
            else:
                cls.foreign_bases = [*cls.foreign_bases, getattr(base, "name", "")]
    return cls.lineage


def find_method(
    machine: Machine, cls: Class, name: str, after: Class | None = None
) -> Function | None:
    classes = lineage(machine, cls)
    if after:
        classes = classes[classes.index(after) + 1 :] if after in classes else []
    for known in classes:
        if name in known.methods:
            return known.methods[name]
    return None


def is_module_class(machine: Machine, cls: Class) -> bool:
    has_forward = find_method(machine, cls, "forward") is not None
    bases = [
        base for base in cls.foreign_bases if not base.startswith(("builtins.", "abc.", "typing."))
    ]
    if any(base.endswith("Function") for base in bases):
        return False
    if any(base.startswith(_MODULE_PACKAGES) or base.endswith(_MODULE_BASES) for base in bases):
        return True
    return bool(bases) and has_forward and not drives_a_model(cls.node)


def drives_a_model(node: ast.ClassDef) -> bool:
    """Whether a class runs a model without being one, as a pipeline does. Nobody calls `eval()` on those."""
    bases = [last_name(base) for base in node.bases]
    return "Module" not in bases and any(words(name) & DRIVERS for name in (node.name, *bases))
