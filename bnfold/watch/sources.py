"""The source code behind a stack: which frames are the user's own, and what the code does with a call's result."""

import ast
import os
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from bnfold.lint.findings import LintError
from bnfold.lint.source import Site, Source, read_source
from bnfold.watch.record import Frame, Stack, kept_source

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ABOUT_SHAPE = {"shape", "size", "numel", "nelement", "dim", "ndim", "dtype", "device", "keys"}
_SAME_VALUES = {
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "detach",
    "cpu",
    "numpy",
    "data",
    "contiguous",
}


class Call:
    """A call in a source file."""

    def __init__(self, site: Site, parents: dict[ast.AST, ast.AST]) -> None:
        self.site, self._parents = site, parents

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        """What encloses the node, up to and including its function."""
        while not isinstance(node, _SCOPES):
            node = self._parents[node]
            yield node

    @property
    def scope(self) -> ast.AST:
        return [self.site.node, *self._around(self.site.node)][-1]

    @property
    def loop(self) -> ast.AST | None:
        kinds = (ast.For, ast.While, *_COMPREHENSIONS)
        return next(
            (node for node in self._around(self.site.node) if isinstance(node, kinds)), None
        )

    @property
    def arguments(self) -> list[ast.AST]:
        node = self.site.node
        return [*node.args, *node.keywords] if isinstance(node, ast.Call) else []

    @property
    def data(self) -> list[ast.AST]:
        """The arguments, and what the loop around the call runs over."""
        loop = self.loop
        if isinstance(loop, _COMPREHENSIONS):
            return [*self.arguments, *(generator.iter for generator in loop.generators)]
        return [*self.arguments, loop.iter] if isinstance(loop, ast.For) else self.arguments

    def uses(self) -> set[str]:
        """What becomes of the result: any of "shape", "returned", "unread" and "values". Empty if thrown away."""
        return (
            self._uses(self.site.node, set())
            if isinstance(self.site.node, ast.Call)
            else {"values"}
        )

    def _uses(self, node: ast.AST, followed: set[str]) -> set[str]:
        parent = self._parents[node]
        match parent:
            case ast.Expr():
                return set()
            case ast.Return() | ast.Lambda():
                return {"returned"}
            case ast.Attribute(attr=name) if name in _ABOUT_SHAPE:
                return {"shape"}
            case ast.Call(func=ast.Name(id="len" | "type" | "isinstance")):
                return {"shape"}
            case ast.Attribute(attr=name) if name in _SAME_VALUES:
                return self._uses(parent, followed)
            case ast.Call(func=inner) | ast.Subscript(value=inner) if inner is node:
                return self._uses(parent, followed)
            case (
                ast.Assign(targets=[target])
                | ast.comprehension(target=target)
                | ast.For(target=target)
            ):
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                if all(isinstance(name, ast.Name) for name in names):
                    return self._uses_of_names(
                        {ast.unparse(name) for name in names} - followed, node, followed
                    )
        return {"values"}

    def _uses_of_names(self, names: set[str], value: ast.AST, followed: set[str]) -> set[str]:
        """A name may be used for something else later, so only the reads before its next assignment count."""
        uses: set[str] = set()
        block = next(node for node in self._around(value) if isinstance(node, (ast.stmt, *_SCOPES)))
        for name in names:
            mentions = [
                node
                for node in ast.walk(self.scope)
                if isinstance(node, ast.Name) and node.id == name
            ]
            start = getattr(block, "lineno", 0)
            later = sorted(
                (node for node in mentions if node.lineno >= start), key=lambda node: node.lineno
            )
            reads = [node for node in later if isinstance(node.ctx, ast.Load)]
            if not reads and name != "_":
                uses.add("unread")
            first_read = reads[0].lineno if reads else start
            end = min(
                (n.lineno for n in later if isinstance(n.ctx, ast.Store) and n.lineno > first_read),
                default=None,
            )
            for read in reads:
                if (end is None or read.lineno <= end) and read not in ast.walk(value):
                    uses |= self._uses(read, followed | {name})
        return uses


class Sources:
    def __init__(self, folder: Path, main_package: str | None) -> None:
        self._folder, self._main_package = folder, main_package
        self._files: dict[str, tuple[Source, dict[ast.AST, ast.AST]] | None] = {}

    def own(self, stack: Stack) -> list[Frame]:
        """The frames of the user's code. If there are none, the user's program is the installed one that was run."""
        readable = [frame for frame in stack if kept_source(self._folder, frame.path).exists()]
        installed_program = (
            f for f in readable if f.module.partition(".")[0] in ("__main__", self._main_package)
        )
        return [frame for frame in readable if not _is_installed(frame.path)] or list(
            installed_program
        )

    def call(self, frame: Frame) -> Call | None:
        """The call that the frame is making, or else its statement. None if the file cannot be parsed."""
        if (file := self._file(frame.path)) is None:
            return None
        source, parents = file
        calls = (
            n
            for n in parents
            if isinstance(n, ast.Call) and (n.end_lineno, n.end_col_offset) == frame.end
        )
        on_line = (n for n in parents if isinstance(n, ast.expr) and n.lineno == frame.line)
        node = next(calls, None) or next(on_line, None)
        return None if node is None else Call(Site(source, node), parents)

    def _file(self, path: str) -> tuple[Source, dict[ast.AST, ast.AST]] | None:
        if path not in self._files:
            try:
                with warnings.catch_warnings(
                    action="ignore"
                ):  # the parser warns about the user's escape sequences
                    source = read_source(str(kept_source(self._folder, path)))
            except LintError:
                self._files[path] = None
            else:
                parents = {
                    child: node
                    for node in ast.walk(source.tree)
                    for child in ast.iter_child_nodes(node)
                }
                self._files[path] = source, parents
        return self._files[path]


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)
