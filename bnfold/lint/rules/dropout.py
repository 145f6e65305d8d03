"""BNF006, BNF007 and BNF008: dropout in a module that `eval()` cannot switch off."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.rules.defaults import is_off_by_default
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source, children, walk
from bnfold.lint.vocabulary import ALWAYS_ON_DROPOUT, last_name, words, words_in

_ON_BY_DEFAULT = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_OFF_BY_DEFAULT = {"alpha_dropout", "feature_alpha_dropout"}
_LAYERS = {"Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"}
# The position and name of the dropout rate.
_ATTENTION = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "flash_attn_func": (3, "dropout_p"),
    "memory_efficient_attention": (4, "p"),
}
_MODE_WORDS = {"training", "train", "eval", "test", "inference", "deterministic", "mode", "phase"}
_WATCHED = _ON_BY_DEFAULT | _OFF_BY_DEFAULT | _LAYERS | _ATTENTION.keys()
_MENTION = r"(?:ropout(?:\dd)?|_attention|_attn_func)\s*\("


def check(source: Source) -> Iterator[Mistake]:
    if not re.search(_MENTION, source.text):
        return
    statements = list(_statements(source.tree.body))
    imports = _imports(statements)
    for cls in statements:
        if isinstance(cls, ast.ClassDef) and _is_ordinary_module(cls):
            for method in cls.body:
                if isinstance(method, ast.FunctionDef) and re.search(
                    _MENTION, source.text_of(method)
                ):
                    yield from _Method(source, imports, cls, method).mistakes()


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        yield from _statements(getattr(statement, "body", []) + getattr(statement, "orelse", []))


def _imports(statements: list[ast.stmt]) -> dict[str, str]:
    names = {"F": "torch.nn.functional", "nn": "torch.nn", "torch": "torch"}
    for statement in statements:
        if isinstance(statement, ast.Import):
            names |= {alias.asname: alias.name for alias in statement.names if alias.asname}
        elif isinstance(statement, ast.ImportFrom):
            names |= {
                alias.asname or alias.name: f"{statement.module}.{alias.name}"
                for alias in statement.names
            }
    return names


def _is_ordinary_module(cls: ast.ClassDef) -> bool:
    bases = {last_name(base) for base in cls.bases} - {"object", "ABC", "Dataset"}
    return bool(bases) and "Function" not in bases and not words(cls.name) & ALWAYS_ON_DROPOUT


@lru_cache(maxsize=1)
def _speaks_of_lasting_dropout(source: Source) -> bool:
    return bool(words(source.text) & (ALWAYS_ON_DROPOUT | {"tacotron", "noise", "generator"}))


class _Method:
    def __init__(
        self, source: Source, imports: dict[str, str], cls: ast.ClassDef, node: ast.FunctionDef
    ) -> None:
        self.source = source
        self.imports = imports
        self.cls = cls
        self.node = node

    def mistakes(self) -> Iterator[Mistake]:
        if self.node.name == "__init__" or words(self.node.name) & (
            ALWAYS_ON_DROPOUT | {"training", "train"}
        ):
            return
        if self._is_only_called_under_a_mode_test():
            return
        for call in self._unguarded_calls(self.node.body, _WATCHED):
            package, _, name = self._dotted(call.func).rpartition(".")
            if name in _ATTENTION and package not in ("", "self"):
                yield from self._attention(call, name)
            elif package == "torch.nn.functional" and name in _ON_BY_DEFAULT | _OFF_BY_DEFAULT:
                yield from self._functional(call, name)
            elif package.startswith("torch.nn") and name in _LAYERS:
                yield from self._built_layer(call, name)

    def _is_only_called_under_a_mode_test(self) -> bool:
        name = self.node.name
        if name == "forward" or f"self.{name}(" not in self.source.text_of(self.cls):
            return False
        methods = [node for node in self.cls.body if isinstance(node, ast.FunctionDef)]
        callers = [_Method(self.source, self.imports, self.cls, node) for node in methods]
        return not any(any(caller._unguarded_calls(caller.node.body, {name})) for caller in callers)

    def _functional(self, call: ast.Call, name: str) -> Iterator[Mistake]:
        is_open = any(isinstance(argument, ast.Starred) for argument in call.args) or not all(
            k.arg for k in call.keywords
        )
        rate, flag = _argument(call, 1, "p"), _argument(call, 2, "training")
        if is_open or not self._is_fixed(rate) or (rate and self._is_callers_choice(rate)):
            return
        if flag is None:
            effect = (
                "stays on in eval mode" if name in _ON_BY_DEFAULT else "stays off in train mode"
            )
            yield self._mistake(
                "BNF006", call, f"`{name}` {effect} by default; pass `training=self.training`"
            )
        elif isinstance(flag, ast.Constant) and flag.value is True and not self._shows_intent(call):
            yield self._mistake(
                "BNF006", call, f"`{name}` is forced on in eval mode; pass `training=self.training`"
            )

    def _shows_intent(self, call: ast.Call) -> bool:
        """A comment beside the call, or a file that speaks of a method which needs dropout at inference."""
        has_comment = any(
            "#" in line for line in self.source.lines[max(call.lineno - 2, 0) : call.end_lineno]
        )
        return has_comment or _speaks_of_lasting_dropout(self.source)

    def _built_layer(self, call: ast.Call, name: str) -> Iterator[Mistake]:
        if self._is_fixed(_argument(call, 0, "p")) and self._runs_here(call):
            text = f"`{name}` is built anew on every call, so `eval()` never reaches it"
            yield self._mistake("BNF007", call, f"{text}; build it in `__init__`")

    def _attention(self, call: ast.Call, name: str) -> Iterator[Mistake]:
        position, keyword = _ATTENTION[name]
        rate = _argument(call, position, keyword)
        if rate is not None and self._is_fixed(rate) and not self._is_callers_choice(rate):
            text = f"`{name}` applies its dropout in eval mode too; pass `{keyword}=rate if self.training else 0.0`"
            yield self._mistake("BNF008", call, text)

    def _mistake(self, code: str, call: ast.Call, text: str) -> Mistake:
        claim, _, fix = text.rpartition("; ")
        mistake = Mistake(code, Site(self.source, call), claim, fix)
        if is_off_by_default(self.source, self.cls, self.node, call):
            mistake.layer_doubt = "a setting that is off by default guards this call"
        return mistake

    def _dotted(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted(node.value)}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _unguarded_calls(
        self, nodes: list[ast.stmt] | list[ast.AST], callees: set[str]
    ) -> Iterator[ast.Call]:
        for node in nodes:
            if isinstance(node, ast.If | ast.IfExp) and self._depends_on_mode(node.test):
                if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Raise):
                    return
                continue
            if isinstance(node, ast.Call) and self._dotted(node.func).rpartition(".")[2] in callees:
                yield node
            yield from self._unguarded_calls(children(node), callees)

    def _is_fixed(self, rate: ast.expr | None) -> bool:
        """Whether the rate is the same in both modes, and not plainly zero."""
        if rate is None:
            return True
        values = self._values_of(rate) or [rate]
        return not self._depends_on_mode(rate) and not all(
            isinstance(v, ast.Constant) and not v.value for v in values
        )

    def _is_callers_choice(self, rate: ast.expr) -> bool:
        spec = self.node.args
        parameters = [*reversed(spec.args), *spec.kwonlyargs]
        defaults = [
            *reversed(spec.defaults),
            *[None] * (len(spec.args) - len(spec.defaults)),
            *spec.kw_defaults,
        ]
        for parameter, default in zip(parameters, defaults, strict=False):
            if parameter.arg == getattr(rate, "id", None) and not self._values_of(rate):
                return not getattr(default, "value", None)
        return isinstance(rate, ast.Call)

    def _depends_on_mode(self, node: ast.expr) -> bool:
        if words_in(node) & _MODE_WORDS:
            return True
        variables = [part for part in walk(node) if isinstance(part, ast.Name | ast.Attribute)]
        return any(
            words_in(value) & _MODE_WORDS for part in variables for value in self._values_of(part)
        )

    def _values_of(self, variable: ast.expr) -> list[ast.expr]:
        """What a local or a `self.x` is assigned, with the tests of any `if` that assigns it, and a property's body."""
        if isinstance(variable, ast.Name) and variable.id != "self":
            scope: ast.AST = self.node
        elif isinstance(variable, ast.Attribute) and last_name(variable.value) == "self":
            scope = self.cls
        else:
            return []
        name, found = last_name(variable), []
        for node in _statements([scope] if isinstance(scope, ast.stmt) else []):
            if _assigns(node, name):
                found.append(getattr(node, "value", None) or variable)
            elif isinstance(node, ast.If) and any(
                _assigns(inner, name) for inner in node.body + node.orelse
            ):
                found += [node.test] if words_in(node.test) & _MODE_WORDS else []
            elif isinstance(node, ast.FunctionDef) and _provides(node, name):
                found.append(ast.Name("mode" if "train" in self.source.text_of(node) else name))
        return found

    def _runs_here(self, layer: ast.Call) -> bool:
        """Whether the layer is called in this method, rather than returned, stored or given a mode."""
        callees = [node.func for node in walk(self.node) if isinstance(node, ast.Call)]
        if layer in callees:
            return True
        if any(last_name(callee) in ("train", "eval") for callee in callees):
            return False
        holders = [
            node.targets[0]
            for node in walk(self.node)
            if isinstance(node, ast.Assign) and node.value is layer
        ]
        return any(
            ast.dump(holder).replace("Store", "Load") == ast.dump(callee)
            for holder in holders
            for callee in callees
        )


def _provides(method: ast.FunctionDef, name: str) -> bool:
    """Whether the method is the property `name`, or a `train` override that assigns it."""
    return method.name == name or (
        method.name == "train" and any(_assigns(s, name) for s in _statements(method.body))
    )


def _assigns(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Assign):
        return any(last_name(target) == name for target in statement.targets)
    return isinstance(statement, ast.AnnAssign) and last_name(statement.target) == name


def _argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
