"""Look a name up for the linter's abstract interpreter, through scopes and the project's imports.

The linter follows imports to find a model's class and layers, but most are never needed, so it is
lazy. An import statement is only stored in `scope.pending`, under each name that it binds, or under
"*". So are the statements of an imported file. Each runs when its name is first looked up.
Variables are in `scope.names`, and imports that have been resolved are in `scope.imported`.

A module of the project becomes a `LocalFile`. A name from an installed package becomes an
`External`, which holds just its dotted name. So does a project's name whose code was not found,
with the prefix "local.".
"""

import ast
import builtins
import os
from functools import lru_cache

from bnfold.lint.flow.interpreter import Frame, Interpreter
from bnfold.lint.flow.values import External, LocalFile, Object, Scope, Value
from bnfold.lint.source import Source

_MAX_IMPORTED_FILES = 24
_MAX_STAR_IMPORTS = 30  # A file with more is an index of a whole library, and too slow to search.
_BUILTINS = {name: f"builtins.{name}" for name in vars(builtins)}
# What these mean if they come from an unread `import *`, or from another notebook.
CUSTOMARY_IMPORTS = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "np": "numpy"}

Import = ast.Import | ast.ImportFrom


def lookup(interp: Interpreter, name: str) -> Value:
    """The value of a variable. One that is defined nowhere becomes an unknown global."""
    scope: Scope | None = interp.frames[-1].scope
    while scope:
        value = scope.names.get(name)
        if value is None and (scope.pending or scope.imported):
            value = _find(interp, scope, name, seen=frozenset())
        if value:
            return value
        scope = scope.parent
    dotted_name = _BUILTINS.get(name) or CUSTOMARY_IMPORTS.get(name)
    value = External(dotted_name) if dotted_name else Object(name=name)
    interp.scope.top.imported[name] = value
    return value


def defer_import(interp: Interpreter, node: Import) -> None:
    for name in _names_bound(node):
        interp.scope.names.pop(name, None)
        interp.scope.pending[name] = [*interp.scope.pending.get(name, []), node]


def file_attribute(interp: Interpreter, file: LocalFile, name: str) -> Value:
    """`models.name`, where `models` is a file or package of the project."""
    scope = _scope_of(interp, file)
    value = _find(interp, scope, name, seen=frozenset()) if scope else None
    folder = file.path.removesuffix(os.sep + "__init__.py")
    is_package = not folder.endswith(".py")
    if value or not is_package:
        return value or External(f"local.{name}")
    path = interp.project.locate(folder, 1, name)  # A submodule, as in `from . import name`.
    if path:
        return LocalFile(path)
    # A folder such as `clip/` that defines nothing is taken for the installed package of its name.
    body = scope.source.tree.body if scope else []
    has_unread_init = scope is None and folder != file.path
    if has_unread_init or not all(isinstance(node, (ast.Import, ast.Expr)) for node in body):
        return External(f"local.{name}")
    return External(f"{os.path.basename(folder)}.{name}")


def _find(interp: Interpreter, scope: Scope, name: str, seen: frozenset[Scope]) -> Value | None:
    """The value of a name in one scope, after running or importing whatever defines it.

    `seen` holds the files whose `import *` led here, since they may import each other.
    """
    for node in scope.pending.pop(name, ()):
        if isinstance(node, Import):
            scope.imported[name] = _resolve(interp, scope.source, node, name)
        else:
            _run_at_top_level(interp, scope, node)
    value = scope.names.get(name) or scope.imported.get(name)
    stars = scope.pending.get("*", ())
    if value or name in _BUILTINS or scope in seen or len(stars) > _MAX_STAR_IMPORTS:
        return value
    for star in reversed(stars):
        assert isinstance(star, ast.ImportFrom)
        other = _scope_of(interp, _resolve(interp, scope.source, star, "*"))
        value = _find(interp, other, name, seen | {scope}) if other else None
        if value:
            scope.imported[name] = value
            return value
    return None


def _resolve(interp: Interpreter, importer: Source, node: Import, name: str) -> Value:
    """What an import binds to `name`. For "*", that is the module."""
    alias = node.names[_names_bound(node).index(name)]
    if isinstance(node, ast.Import):
        module = alias.name if alias.asname else name
        path = interp.project.locate_import(importer, 0, module)
        return LocalFile(path) if path else External(module)
    path = interp.project.locate_import(importer, node.level, node.module or "")
    if path is None:
        parts = ["local" if node.level else "", node.module, alias.name]
        return External(".".join(filter(None, parts)))
    return LocalFile(path) if name == "*" else file_attribute(interp, LocalFile(path), alias.name)


def _scope_of(interp: Interpreter, file: Value) -> Scope | None:
    """The globals of a project's file, or None if it cannot be read or too many have been."""
    if not isinstance(file, LocalFile) or not file.path.endswith(".py"):
        return None
    if file.path not in interp.files and len(interp.files) <= _MAX_IMPORTED_FILES:
        source = interp.project.try_read(file.path)
        if source:
            interp.files[file.path] = Scope(source)
            interp.files[file.path].pending = dict(_statements_by_name(source))
    return interp.files.get(file.path)


def _run_at_top_level(interp: Interpreter, scope: Scope, statement: ast.stmt) -> None:
    """Run an imported file's statement as at import time.

    What it builds is no part of the objects whose `__init__` is running (`constructing`).
    """
    outer = interp.constructing, interp.reachable
    interp.constructing = []
    interp.reachable = True
    interp.frames.append(Frame(scope))
    interp.run([statement])
    interp.frames.pop()
    interp.constructing, interp.reachable = outer


@lru_cache(maxsize=128)
def _statements_by_name(source: Source) -> dict[str, list[ast.stmt]]:
    """The statements that bind or modify each global of a file."""
    found: dict[str, list[ast.stmt]] = {}
    pending = source.tree.body[::-1]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and "__main__" not in ast.dump(node.test):
            pending += reversed(node.orelse + node.body)
        elif isinstance(node, (ast.Try, ast.With)):
            pending += reversed(node.body)
        for name in _names_bound(node):
            found.setdefault(name, []).append(node)
    return found


def _names_bound(node: ast.AST) -> list[str]:
    """`net` for `import net`, `def net(): ...`, `net = ...` and also `net.cuda().eval()`."""
    match node:
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name):
            return [name]
        case ast.Assign(targets=[inner, *_]) | ast.AnnAssign(target=inner) | ast.Expr(value=inner):
            return _names_bound(inner)
        case ast.Call(func=ast.Attribute(value=inner)):
            return _names_bound(inner)
    return []
