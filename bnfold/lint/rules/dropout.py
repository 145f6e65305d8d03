"""BNF006, BNF007 and BNF008: dropout in a module's method that `eval()` cannot switch off.

    F.dropout(x, 0.5)                                       # BNF006: `training` defaults to True.
    nn.Dropout(0.5)(x)                                      # BNF007: a new layer is in train mode.
    F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)  # BNF008: it knows no mode.

These rules read only the syntax. A call is fine if it, or its rate, depends on the mode.
`nodes_with_conditions` gives each node of a method with its parent and the tests under which it
runs. `chance_of` says whether those tests hold for an object's attributes, where a `Default` is a
value that a user may change. A mistake with a `layer_doubt` is reported only under `--strict`.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.flow.names import CUSTOMARY_IMPORTS
from bnfold.lint.flow.risk import Conditions, chance_of, nodes_with_conditions
from bnfold.lint.flow.trace import Trace
from bnfold.lint.flow.values import Class, Default, Function, Object, Risk, Scope
from bnfold.lint.naming import MONTE_CARLO, last_name, word_set, words, words_in
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, walk

_FUNCTIONAL = r"torch\.nn\.functional\.(?:dropout(?:\dd)?|(?:feature_)?alpha_dropout)"
_LAYER = r"torch\.nn\..*Dropout(?:\dd)?"
_ATTENTION = {  # The position and name of the dropout rate.
    "scaled_dot_product_attention": (4, "dropout_p"),
    "flash_attn_func": (3, "dropout_p"),
    "memory_efficient_attention": (4, "p"),
}
_MENTION = r"(?:ropout(?:\dd)?|_attention|_attn_func)\s*\("  # Any such call, in a file's text.
_MODE_WORDS = word_set("training train eval test inference deterministic mode phase")
# Methods that need dropout at inference, such as the prenet of Tacotron.
_ALWAYS_ON = MONTE_CARLO | word_set("prenet always permanent")


def check(trace: Trace) -> Iterator[Mistake]:
    # Of the interpreter's trace, only the parsed file is needed.
    if not trace.source.mentions(_MENTION):
        return
    statements = list(_statements_in(trace.source.tree))
    imports = dict(CUSTOMARY_IMPORTS)
    for node in statements:
        if isinstance(node, ast.Import):
            imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            imports |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
    for node in statements:
        if not isinstance(node, ast.ClassDef) or words(node.name) & _ALWAYS_ON:
            continue
        bases = {last_name(base) for base in node.bases} - {"object", "ABC", "Dataset"}
        if bases and "Function" not in bases:  # It may be a module, and is no autograd function.
            cls = Class(node, Scope(trace.source))
            for name, method in cls.methods.items():
                # `training_step` runs only in training, and `mc_forward` wants its dropout.
                is_exempt = name == "__init__" or words(name) & (_ALWAYS_ON | {"training", "train"})
                if not is_exempt and re.search(_MENTION, method.text):
                    yield from _Method(imports, cls, method).mistakes()


class _Method:
    """One method of a class that may be a module."""

    def __init__(self, imports: dict[str, str], cls: Class, method: Function) -> None:
        self.imports = imports  # The dotted name behind each imported name.
        self.cls = cls
        self.method = method
        self.source = cls.scope.source

    def mistakes(self) -> Iterator[Mistake]:
        for node, _, conditions in nodes_with_conditions(self.method.node):
            mistake = self._check_call(node) if isinstance(node, ast.Call) else None
            if mistake and not self._tests_mode(conditions) and self._is_called_in_any_mode():
                # `if self.use_dropout: ...`, where `__init__` has `use_dropout=False`.
                if chance_of(self._default_instance(), conditions) is not Risk.CERTAIN:
                    mistake.layer_doubt = "a setting that is off by default guards this call"
                yield mistake

    def _check_call(self, call: ast.Call) -> Mistake | None:
        path = self._dotted_name(call.func)
        package, _, name = path.rpartition(".")
        site = Site(self.source, call)
        if re.fullmatch(_FUNCTIONAL, path):
            problem = self._functional_problem(call, name)
            if problem and self._is_always_on(_argument(call, 1, "p")):
                return Mistake(
                    "BNF006", site, f"`{name}` {problem}", "pass `training=self.training`"
                )
        elif re.fullmatch(_LAYER, path):
            if self._is_called_here(call) and self._is_always_on(_argument(call, 0, "p")):
                claim = f"`{name}` is built anew on every call, so `eval()` never reaches it"
                return Mistake("BNF007", site, claim, "build it in `__init__`")
        elif package not in ("", "self") and name in _ATTENTION:  # Not the file's own function.
            position, keyword = _ATTENTION[name]
            rate = _argument(call, position, keyword)
            if rate and self._is_always_on(rate):
                claim = f"`{name}` applies its dropout in eval mode too"
                fix = f"pass `{keyword}=rate if self.training else 0.0`"
                return Mistake("BNF008", site, claim, fix)
        return None

    def _dotted_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted_name(node.value)}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _functional_problem(self, call: ast.Call, name: str) -> str:
        """What is wrong with the `training` argument of `F.dropout` or its like, or ""."""
        flag = _argument(call, 2, "training")
        has_star = any(isinstance(argument, ast.Starred) for argument in call.args)
        has_double_star = any(keyword.arg is None for keyword in call.keywords)
        if flag is None and not has_star and not has_double_star:
            if "alpha" in name:
                return "stays off in train mode by default"
            return "stays on in eval mode by default"
        if isinstance(flag, ast.Constant) and flag.value is True:
            # `training=True` counts as deliberate if there is a comment on the call or just above
            # it, or if the file mentions a method that needs dropout at inference.
            lines = self.source.lines[max(call.lineno - 2, 0) : call.end_lineno]
            is_needed = words(self.source.text) & (_ALWAYS_ON | {"tacotron", "noise", "generator"})
            if not is_needed and not any("#" in line for line in lines):
                return "is forced on in eval mode"
        return ""

    def _is_called_here(self, layer: ast.Call) -> bool:
        """Whether this is `nn.Dropout()(x)`, or `drop = nn.Dropout()` and then `drop(x)`."""
        callees = [node.func for node in walk(self.method.node) if isinstance(node, ast.Call)]
        if layer in callees:
            return True
        is_switched = any(last_name(callee) in ("train", "eval") for callee in callees)
        return not is_switched and any(layer in self._values_of(callee) for callee in callees)

    def _is_always_on(self, rate: ast.expr | None) -> bool:
        """Whether a rate is the same in both modes, and not zero or left to a caller."""
        if rate is None:
            return True  # The default is 0.5.
        if isinstance(rate, ast.Call) or self._depends_on_mode(rate):
            return False  # `self.current_rate()` may test the mode as well.
        values = self._values_of(rate)
        if not values and isinstance(rate, ast.Name) and rate.id in self.method.parameters:
            # A parameter is the caller's choice, unless its default is a rate above zero.
            return bool(getattr(self.method.parameters[rate.id], "value", None))
        return not all(isinstance(one, ast.Constant) and not one.value for one in values or [rate])

    def _tests_mode(self, conditions: Conditions) -> bool:
        return any(self._depends_on_mode(test) for test, _ in conditions)

    def _depends_on_mode(self, node: ast.expr) -> bool:
        """True for `self.training`, and for `p` after `p = 0.1 if self.training else 0`."""
        if words_in(node) & _MODE_WORDS:
            return True
        return any(words_in(*self._values_of(part)) & _MODE_WORDS for part in walk(node))

    def _values_of(self, variable: ast.AST) -> list[ast.AST]:
        """The syntax that decides the value of a local or a `self.x`.

        That is each value assigned to it, the mode tests around those, and a property of its name.
        """
        match variable:
            case ast.Name(id=name) if name != "self":
                methods = [self.method]
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                methods = [method for method in self.cls.methods.values() if name in method.text]
            case _:
                return []
        found: list[ast.AST] = [method.node for method in methods if method.name == name]
        for method in methods:
            found += _assignments(method.node).get(name, [])
        return found

    def _is_called_in_any_mode(self) -> bool:
        """False for a helper that is only called as in `if self.training: self._drop(x)`."""
        call = f"self.{self.method.name}("
        callers = [method for method in self.cls.methods.values() if call in method.text]
        for method in callers:
            for node, _, conditions in nodes_with_conditions(method.node):
                is_call = isinstance(node, ast.Call) and last_name(node) == self.method.name
                if is_call and not _Method(self.imports, self.cls, method)._tests_mode(conditions):
                    return True
        return self.method.name == "forward" or not callers

    def _default_instance(self) -> Object:
        """A stand-in for `self`, with those defaults of `__init__` that no keyword here sets."""
        instance = Object()
        initializer = self.cls.methods.get("__init__")
        for name, default in initializer.parameters.items() if initializer else ():
            passed = rf"{self.cls.name}\([^)]*\b{name}="
            if isinstance(default, ast.Constant) and not self.source.mentions(passed):
                instance.attributes[name] = Default(default.value)
        return instance


@lru_cache(maxsize=64)
def _assignments(method: ast.AST) -> dict[str, list[ast.AST]]:
    """For each variable or attribute that a method sets, the values and mode tests around them."""
    found: dict[str, list[ast.AST]] = {}
    for node, parent, conditions in nodes_with_conditions(method):
        value = getattr(parent, "value", None)
        if value and isinstance(getattr(node, "ctx", None), ast.Store):
            tests = [test for test, _ in conditions if words_in(test) & _MODE_WORDS]
            found.setdefault(last_name(node), []).extend([value, *tests])
    return found


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements under a node, at any depth, except in `except`, `finally` and `case`."""
    for statement in getattr(node, "body", []) + getattr(node, "orelse", []):
        yield statement
        yield from _statements_in(statement)


def _argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
