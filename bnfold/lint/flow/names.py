"""Look a name up through scopes, and through imports of the project's own files.

An imported file is not run from its top. Only the statements behind a name run, when that name is
first needed.
"""

import ast
import builtins
import os
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.flow.interpreter import Frame, Interpreter
from bnfold.lint.flow.operations import join, named_object, string_in
from bnfold.lint.flow.values import Constant, External, LazyImport, LocalFile, Scope, Value
from bnfold.lint.source import Source

_MAX_IMPORTED_FILES = 24
_MAX_STAR_IMPORTS = 30  # A file with more is an index of a whole library, and too slow to search.
_BUILTINS = frozenset(vars(builtins))
# What these mean if they come from an opaque `import *`, or from another notebook.
_CUSTOMARY_IMPORTS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "time": "time",
}


def lookup(interp: Interpreter, name: str) -> Value:
    """The value of a variable. One that is defined nowhere becomes an unknown global."""
    scope: Scope | None = interp.frames[-1].scope
    while scope:
        value = scope.names.get(name)
        is_lazy = type(value) is LazyImport or name in scope.pending
        if is_lazy or (value is None and scope.star_imports):
            value = _force(interp, scope, name, frozenset())
        if value is not None:
            return value
        scope = scope.parent
    if name in _BUILTINS:
        return External(f"builtins.{name}")
    value = named_object(name)
    if name in _CUSTOMARY_IMPORTS:
        value = External(_CUSTOMARY_IMPORTS[name])
    interp.scope.top.names[name] = value
    return value


def bind(interp: Interpreter, name: str, value: Value) -> None:
    scope = interp.frames[-1].scope
    scope.declared.get(name, scope).names[name] = value


def imported_names(
    source: Source, node: ast.Import | ast.ImportFrom
) -> Iterator[tuple[str, LazyImport]]:
    """Each name that an import binds, or "*", with its value."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            name = None if alias.name == "*" else alias.name
            value = LazyImport(source, node.level, node.module or "", name)
            yield alias.asname or alias.name, value
        elif alias.asname:
            yield alias.asname, LazyImport(source, 0, alias.name, None)
        else:
            package = alias.name.partition(".")[0]
            yield package, LazyImport(source, 0, package, None)


def file_attribute(interp: Interpreter, file: LocalFile, name: str) -> Value:
    """`models.name`, where `models` is a file or package of the project."""
    if name == "__dict__":
        return file
    scope = _scope_of(interp, file.path)
    value = _force(interp, scope, name, frozenset()) if scope else None
    if value:
        return value
    folder = file.path.removesuffix(os.sep + "__init__.py")
    if folder.endswith(".py"):
        return External(f"local.{name}")
    path = interp.project.locate(folder, 1, name)
    if path:
        return LocalFile(path)
    # A plain folder, or a package that defines nothing, gives way to an installed one of its name.
    body = scope.source.tree.body if scope else []
    is_unread = scope is None and folder != file.path
    if is_unread or not all(isinstance(node, (ast.Import, ast.Expr)) for node in body):
        return External(f"local.{name}")
    return External(f"{os.path.basename(folder)}.{name}")


def pick_from_file(interp: Interpreter, file: LocalFile, name: Value) -> Value:
    """`models.__dict__[args.arch]`. The option's default is in view, and other choices are not."""
    if not string_in(name):
        return External("local.*")
    picked = file_attribute(interp, file, string_in(name))
    if isinstance(picked, External) and picked.name.startswith("local."):
        return External("local.*")
    if isinstance(name, Constant):
        return picked
    return join([picked, External("others.*")])


def _force(interp: Interpreter, scope: Scope, name: str, seen: frozenset[Scope]) -> Value | None:
    """The value of a name in one scope, after running or importing whatever defines it."""
    if name in scope.pending:
        _run_at_top_level(interp, scope, scope.pending.pop(name))
    value = scope.names.get(name)
    if isinstance(value, LazyImport):
        del scope.names[name]  # `from . import x` in a package looks for `x` right here first.
        value = scope.names[name] = _resolve(interp, value)
    if value or name in _BUILTINS or scope in seen or len(scope.star_imports) > _MAX_STAR_IMPORTS:
        return value
    for star in reversed(scope.star_imports):
        file = _resolve(interp, star)
        other = _scope_of(interp, file.path) if isinstance(file, LocalFile) else None
        value = _force(interp, other, name, seen | {scope}) if other else None
        if value:
            scope.names[name] = value
            return value
    return None


def _resolve(interp: Interpreter, lazy: LazyImport) -> Value:
    path = interp.project.locate_import(lazy.importer, lazy.level, lazy.module)
    if path is None:
        parts = ["local" if lazy.level else "", lazy.module, lazy.name]
        return External(".".join(filter(None, parts)))
    if lazy.name:
        return file_attribute(interp, LocalFile(path), lazy.name)
    return LocalFile(path)


def _scope_of(interp: Interpreter, path: str) -> Scope | None:
    if path not in interp.files:
        if not path.endswith(".py") or len(interp.files) > _MAX_IMPORTED_FILES:
            return None
        source = interp.project.try_read(path)
        if source is None:
            return None
        pending, star_imports = _index(source)
        scope = interp.files[path] = Scope(source)
        scope.pending = dict(pending)
        scope.star_imports = list(star_imports)
    return interp.files[path]


def _run_at_top_level(interp: Interpreter, scope: Scope, statements: list[ast.stmt]) -> None:
    saved = interp.constructing, interp.reachable
    interp.constructing = []
    interp.reachable = True
    interp.frames.append(Frame(scope))
    interp.run(statements)
    interp.frames.pop()
    interp.constructing, interp.reachable = saved


@lru_cache(maxsize=128)
def _index(source: Source) -> tuple[dict[str, list[ast.stmt]], list[LazyImport]]:
    """The statements that bind or modify each global of a file, and the file's star imports."""
    pending: dict[str, list[ast.stmt]] = {}
    star_imports = []
    for node in _top_level_statements(source.tree.body):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            pending.setdefault(_global_affected(node), []).append(node)
            continue
        for alias, (name, lazy) in zip(node.names, imported_names(source, node), strict=True):
            if name == "*":
                star_imports.append(lazy)
            elif isinstance(node, ast.Import):
                pending[name] = [ast.Import([alias])]
            else:
                pending[name] = [ast.ImportFrom(node.module, [alias], node.level)]
    return pending, star_imports


def _top_level_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If) and "__main__" not in ast.dump(node.test):
            yield from _top_level_statements(node.orelse + node.body)
        elif isinstance(node, (ast.Try, ast.With)):
            yield from _top_level_statements(node.body)
        else:
            yield node


def _global_affected(node: ast.AST) -> str:
    """`net` for `def net(): ...`, `net = ...` and `net.cuda().eval()`. Otherwise ""."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign(targets=[inner, *_]) | ast.AnnAssign(target=inner) | ast.Expr(value=inner):
            return _global_affected(inner)
        case ast.Call(func=ast.Attribute(value=inner)):
            return _global_affected(inner)
        case ast.Name():
            return node.id
    return ""
