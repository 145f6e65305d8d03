"""BNF006, BNF007 and BNF008: dropout in a module's method that `eval()` cannot switch off.

    F.dropout(x, 0.5)                                       # BNF006: `training` defaults to True.
    nn.Dropout(0.5)(x)                                      # BNF007: a new layer is in train mode.
    F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)  # BNF008: it knows no mode.

These rules read only the syntax. A call is fine if it, or its rate, depends on the mode.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from bnfold.lint.flow.models.forward import Conditions, chance_of
from bnfold.lint.flow.values import Default, Object, Risk
from bnfold.lint.naming import MONTE_CARLO, last_name, word_set, words, words_in
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source, children, walk

_ON_BY_DEFAULT = word_set("dropout dropout1d dropout2d dropout3d")
_OFF_BY_DEFAULT = word_set("alpha_dropout feature_alpha_dropout")
_LAYERS = word_set("Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout")
_ATTENTION = {  # The position and name of the dropout rate.
    "scaled_dot_product_attention": (4, "dropout_p"),
    "flash_attn_func": (3, "dropout_p"),
    "memory_efficient_attention": (4, "p"),
}
_MENTION = r"(?:ropout(?:\dd)?|_attention|_attn_func)\s*\("
_MODE_WORDS = word_set("training train eval test inference deterministic mode phase")
# Methods that need dropout at inference, such as the prenet of Tacotron.
_ALWAYS_ON = MONTE_CARLO | word_set("prenet always permanent")


def check(source: Source) -> Iterator[Mistake]:
    if not source.mentions(_MENTION):
        return
    statements = list(_statements_in(source.tree))
    imports = _imports(statements)
    for cls in statements:
        if not isinstance(cls, ast.ClassDef) or words(cls.name) & _ALWAYS_ON:
            continue
        bases = {last_name(base) for base in cls.bases} - {"object", "ABC", "Dataset"}
        if bases and "Function" not in bases:
            for method in _methods(cls):
                if re.search(_MENTION, source.text_of(method)):
                    yield from _Method(source, imports, cls, method).mistakes()


class _Method:
    """One method of a class that may be a module."""

    def __init__(
        self, source: Source, imports: dict[str, str], cls: ast.ClassDef, node: ast.FunctionDef
    ) -> None:
        self.source = source
        self.imports = imports
        self.cls = cls
        self.node = node

    def mistakes(self) -> Iterator[Mistake]:
        name = self.node.name
        if name == "__init__" or words(name) & (_ALWAYS_ON | {"training", "train"}):
            return
        if self._is_only_called_under_a_mode_test():
            return
        for call, conditions in self._calls_in_any_mode(self.node.body, ()):
            mistake = self._check_call(call)
            if not mistake:
                continue
            if chance_of(_default_instance(self.source, self.cls), conditions) is not Risk.KNOWN:
                mistake.layer_doubt = "a setting that is off by default guards this call"
            yield mistake

    def _is_only_called_under_a_mode_test(self) -> bool:
        name = self.node.name
        if name == "forward" or f"self.{name}(" not in self.source.text_of(self.cls):
            return False
        for node in _methods(self.cls):
            calls = _Method(self.source, self.imports, self.cls, node)._calls_in_any_mode(node.body)
            if any(last_name(call.func) == name for call, _ in calls):
                return False
        return True

    def _calls_in_any_mode(
        self, nodes: Sequence[ast.AST], conditions: Conditions = ()
    ) -> Iterator[tuple[ast.Call, Conditions]]:
        """The calls that no test of the mode guards, each with the other tests that guard it."""
        for node in nodes:
            if not isinstance(node, (ast.If, ast.IfExp)):
                if isinstance(node, ast.Call):
                    yield node, conditions
                yield from self._calls_in_any_mode(children(node), conditions)
            elif not self._depends_on_mode(node.test):
                for side, outcome in ((node.body, True), (node.orelse, False)):
                    block = side if isinstance(side, list) else [side]
                    yield from self._calls_in_any_mode(block, (*conditions, (node.test, outcome)))
            elif isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Return, ast.Raise)):
                return  # The rest of the block runs in one mode only.

    def _check_call(self, call: ast.Call) -> Mistake | None:
        package, _, name = self._dotted_name(call.func).rpartition(".")
        site = Site(self.source, call)
        if package == "torch.nn.functional" and name in _ON_BY_DEFAULT | _OFF_BY_DEFAULT:
            problem = self._functional_problem(call, name)
            if problem:
                claim = f"`{name}` {problem}"
                return Mistake("BNF006", site, claim, "pass `training=self.training`")
        elif package.startswith("torch.nn") and name in _LAYERS:
            if self._is_always_on(_argument(call, 0, "p")) and self._is_called_here(call):
                claim = f"`{name}` is built anew on every call, so `eval()` never reaches it"
                return Mistake("BNF007", site, claim, "build it in `__init__`")
        elif package not in ("", "self") and name in _ATTENTION:
            position, keyword = _ATTENTION[name]
            rate = _argument(call, position, keyword)
            if rate and self._is_always_on(rate) and not self._is_chosen_by_caller(rate):
                claim = f"`{name}` applies its dropout in eval mode too"
                fix = f"pass `{keyword}=rate if self.training else 0.0`"
                return Mistake("BNF008", site, claim, fix)
        return None

    def _functional_problem(self, call: ast.Call, name: str) -> str:
        rate = _argument(call, 1, "p")
        flag = _argument(call, 2, "training")
        if not self._is_always_on(rate) or self._is_chosen_by_caller(rate):
            return ""
        has_star = any(isinstance(argument, ast.Starred) for argument in call.args)
        if flag is None and not has_star and all(keyword.arg for keyword in call.keywords):
            if name in _ON_BY_DEFAULT:
                return "stays on in eval mode by default"
            return "stays off in train mode by default"
        if isinstance(flag, ast.Constant) and flag.value is True:
            lines = self.source.lines[max(call.lineno - 2, 0) : call.end_lineno]
            has_comment = any("#" in line for line in lines)
            if not has_comment and not _speaks_of_lasting_dropout(self.source):
                return "is forced on in eval mode"
        return ""

    def _dotted_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted_name(node.value)}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _is_always_on(self, rate: ast.expr | None) -> bool:
        """Whether a rate is the same in both modes, and not plainly zero. None is the default."""
        if rate is None:
            return True
        values = self._values_of(rate) or [rate]
        is_zero = all(isinstance(value, ast.Constant) and not value.value for value in values)
        return not is_zero and not self._depends_on_mode(rate)

    def _is_chosen_by_caller(self, rate: ast.expr | None) -> bool:
        """Whether a rate comes from a call, or from a parameter that has no nonzero default."""
        if not isinstance(rate, ast.Name) or self._values_of(rate):
            return isinstance(rate, ast.Call)
        defaults = _defaults(self.node)
        return rate.id in defaults and not getattr(defaults[rate.id], "value", None)

    def _depends_on_mode(self, node: ast.expr) -> bool:
        values = [value for part in walk(node) for value in self._values_of(part)]
        return bool(words_in(node, *values) & _MODE_WORDS)

    def _values_of(self, variable: ast.AST) -> list[ast.AST]:
        """What decides a local or a `self.x`: assigned values, mode tests and properties."""
        match variable:
            case ast.Name(id=name) if name != "self":
                return _assignments(self.node).get(name, [])
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                return _assignments(self.cls).get(name, [])
        return []

    def _is_called_here(self, layer: ast.Call) -> bool:
        """Whether a new layer is called in this method, and not returned, stored or switched."""
        callees = [node.func for node in walk(self.node) if isinstance(node, ast.Call)]
        if layer in callees:
            return True
        names = {last_name(callee) for callee in callees}
        holders = {name for name, values in _assignments(self.node).items() if layer in values}
        return bool(names & holders) and not names & {"train", "eval"}


@lru_cache(maxsize=64)
def _assignments(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """For each variable or attribute that a class or method sets, the syntax that decides it."""
    found: dict[str, list[ast.AST]] = {}
    for node in _statements_in(scope):
        decided: list[tuple[str, ast.AST]] = []
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            decided = [(name, node.value) for name in _targets([node])]
        elif isinstance(node, ast.If) and words_in(node.test) & _MODE_WORDS:
            decided = [(name, node.test) for name in _targets(node.body + node.orelse)]
        elif isinstance(node, ast.FunctionDef) and node.name == "train":
            decided = [(name, node) for name in _targets(list(_statements_in(node)))]
        elif isinstance(node, ast.FunctionDef):
            decided = [(node.name, node)]  # It may be a property.
        for name, value in decided:
            found.setdefault(name, []).append(value)
    return found


def _targets(statements: list[ast.stmt]) -> Iterator[str]:
    for node in statements:
        if isinstance(node, ast.Assign):
            yield from map(last_name, node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield last_name(node.target)


@lru_cache(maxsize=64)
def _default_instance(source: Source, cls: ast.ClassDef) -> Object:
    """An object with the defaults that `__init__` stores, except those that this file overrides."""
    instance = Object()
    initializer = next((node for node in _methods(cls) if node.name == "__init__"), None)
    if initializer is None:
        return instance
    defaults = _defaults(initializer)
    positional = [parameter.arg for parameter in initializer.args.args[1:]]
    for call in _calls_by_name(source).get(cls.name, []):
        given = dict(zip(positional, call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        for name, value in given.items():
            if getattr(value, "value", value) != getattr(defaults.get(name), "value", None):
                defaults[name] = None
    for node in initializer.body:
        if isinstance(node, ast.Assign):  # `self.a = a`, or `self.a, self.b = a, b`
            targets = getattr(node.targets[0], "elts", node.targets)
            values = getattr(node.value, "elts", [node.value])
            for target, value in zip(targets, values, strict=False):
                default = defaults.get(getattr(value, "id", ""))
                if isinstance(default, ast.Constant):
                    instance.attributes[last_name(target)] = Default(default.value)
    return instance


@lru_cache(maxsize=1)
def _calls_by_name(source: Source) -> dict[str, list[ast.Call]]:
    found: dict[str, list[ast.Call]] = {}
    for node in walk(source.tree):
        if isinstance(node, ast.Call):
            found.setdefault(last_name(node.func), []).append(node)
    return found


@lru_cache(maxsize=1)
def _speaks_of_lasting_dropout(source: Source) -> bool:
    return bool(words(source.text) & (_ALWAYS_ON | {"tacotron", "noise", "generator"}))


def _defaults(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """The default of each parameter, or None where it has none."""
    spec = function.args
    missing = [None] * (len(spec.posonlyargs) + len(spec.args) - len(spec.defaults))
    names = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs)]
    return dict(zip(names, [*missing, *spec.defaults, *spec.kw_defaults], strict=True))


def _methods(cls: ast.ClassDef) -> list[ast.FunctionDef]:
    return [node for node in cls.body if isinstance(node, ast.FunctionDef)]


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for statement in getattr(node, "body", []) + getattr(node, "orelse", []):
        yield statement
        yield from _statements_in(statement)


def _imports(statements: list[ast.stmt]) -> dict[str, str]:
    """The dotted name behind each imported name."""
    names = {"F": "torch.nn.functional", "nn": "torch.nn"}
    for node in statements:
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
    return names


def _argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
