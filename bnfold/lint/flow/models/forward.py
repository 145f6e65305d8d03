"""Read a module's `forward` to see which children run, and whether it uses `self.training`.

`forward` is not interpreted. It is searched for uses of `self.x`, and the conditions around each
use are tested against the values that `__init__` stored:

    def forward(self, x):
        if self.use_dropout:      # If this is False by default...
            x = self.dropout(x)   # ...then this child's risk is at most POSSIBLE.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.flow.operations import alternatives, compare, objects_in
from bnfold.lint.flow.values import Class, Constant, Default, Function, Known, Object, Risk, Value
from bnfold.lint.naming import last_name, word_set, words
from bnfold.lint.source import Site, children

Conditions = tuple[tuple[ast.expr, bool], ...]  # Tests, each with the outcome that it must have.
Nodes = tuple[ast.AST, ...]

_ALL_CHILDREN = "*"
_LISTS_CHILDREN = word_set("children named_children modules named_modules _modules __getattr__")
_RATES = {"p", "prob", "rate"}
_PLAIN_BASES = ("Module", "PreTrainedModel", "Mixin", "ABC", "object")
_NOISE_OR_STATISTICS = r"rand|bernoulli|normal|uniform|sample|[dD]rop|noise|batch_norm|running_mean"


class _Use:
    """One `self.name` in a method. `path` leads from its statement down to it."""

    def __init__(self, name: str, conditions: Conditions, path: Nodes) -> None:
        self.name = name
        self.conditions = conditions
        self.path = path


def analyze_forward(model: Object, cls: Class) -> None:
    """Limit the risk of the children that may not run. Raise the model's if it reads the mode."""
    methods = [method for known in cls.mro for method in known.methods.values()]
    names = {method.name for method in methods} - {"__init__", "train", "eval"}
    if "forward" in names and all(base.endswith(_PLAIN_BASES) for base in cls.external_bases):
        pending = ["__call__", "forward"]
    else:
        pending = sorted(names | {_ALL_CHILDREN})  # An opaque base class may call any method.
    reached = dict.fromkeys(pending, Risk.KNOWN)  # How surely each attribute is used.
    while pending:
        name = pending.pop()
        called = [method for method in methods if method.name == name]
        for method in called + _functions_stored_in(model, name):
            for use in _uses(method.node):
                chance = min(reached[name], chance_of(model, use.conditions))
                if use.name == "training":
                    _note_read_of_mode(model, method, use, chance)
                elif chance > reached.get(use.name, Risk.NONE) and use.name != "__init__":
                    reached[use.name] = chance
                    pending.append(use.name)
                if len(use.path) > 1 and isinstance(use.path[-2], ast.Attribute):
                    # `self.child.inner` may run what the child's own `forward` leaves out.
                    for module in _modules_in(model, use.name):
                        module.risk_limits = {}
    if _ALL_CHILDREN in reached:
        return
    limits: dict[Object, Risk] = {}
    for name in model.attributes:
        for module in _modules_in(model, name):
            limits[module] = max(limits.get(module, Risk.NONE), reached.get(name, Risk.NONE))
    model.risk_limits = limits


def _functions_stored_in(model: Object, name: str) -> list[Function]:
    """The functions behind an attribute such as `self.step = self._fast_step`."""
    values = alternatives(model.attributes[name]) if name in model.attributes else []
    callees = [getattr(value, "callee", value) for value in values]
    return [callee for callee in callees if isinstance(callee, Function)]


def _modules_in(model: Object, name: str) -> set[Object]:
    """The modules that an attribute holds, with all their descendants."""
    held = objects_in([model.attributes[name]]) if name in model.attributes else []
    pending = [obj for obj in held if obj.is_module and obj is not model]
    found = set()
    while pending:
        module = pending.pop()
        if module not in found:
            found.add(module)
            pending += module.children
    return found


def _note_read_of_mode(model: Object, method: Function, use: _Use, chance: Risk) -> None:
    """Only a read that switches noise or statistics is certain. Others choose what to return."""
    read = use.path[-1]
    assert isinstance(read, ast.expr)
    line = method.scope.source.lines[read.lineno - 1]
    if "checkpoint" in line or re.fullmatch(r"\s*[\w.]+\s*=\s*self\.training\s*(#.*)?", line):
        return
    chance = min(chance, _chance_of_effect(model, use.path))
    if not re.search(_NOISE_OR_STATISTICS, method.text):
        chance = min(chance, Risk.POSSIBLE)
    if chance > model.risk:
        model.risk = chance
        model.layer_site = Site(method.scope.source, read)
        model.layer = "the code under `self.training`"
        callees = [last_name(node) for node in use.path if isinstance(node, ast.Call)]
        if callees and re.search("drop|norm|rrelu", callees[-1]):
            model.layer = f"`{callees[-1]}`"


def _chance_of_effect(model: Object, path: Nodes) -> Risk:
    """How surely the expression around `self.training` differs between the two modes."""
    for node in reversed(path):
        match node:
            case ast.BoolOp():  # `self.training and self.rate > 0`
                outcome = _evaluate(model, node)
                if isinstance(outcome, Known):
                    return Risk.NONE if isinstance(outcome, Constant) else Risk.POSSIBLE
            case ast.IfExp(orelse=ast.Constant(value=other)) if not other:
                return chance_of(model, ((node.body, True),))  # `self.rate if self.training else 0`
            case ast.Call() if "drop" in last_name(node):  # `dropout(x, self.rate, self.training)`
                rates = [k.value for k in node.keywords if words(k.arg or "") & _RATES]
                return chance_of(model, tuple((rate, True) for rate in rates or node.args[1:2]))
    return Risk.KNOWN


def chance_of(model: Object, conditions: Conditions) -> Risk:
    """NONE if a condition is sure to fail, POSSIBLE if one fails by default, else KNOWN."""
    chance = Risk.KNOWN
    for test, wanted in conditions:
        value = _evaluate(model, test)
        if isinstance(value, Known) and bool(value.value) != wanted:
            chance = min(chance, Risk.NONE if isinstance(value, Constant) else Risk.POSSIBLE)
    return chance


def _evaluate(model: Object, node: ast.expr) -> Value | None:
    """The value of a test that reads only the module's settings, or None if it is unknown."""
    match node:
        case ast.Constant():
            return Constant(node.value)
        case ast.Name(id="self"):
            return model
        case ast.Attribute() if node.attr != "training":
            owner = _evaluate(model, node.value)
            return owner.attributes.get(node.attr) if isinstance(owner, Object) else None
        case ast.UnaryOp(op=ast.Not()):
            value = _evaluate(model, node.operand)
            return type(value)(not value.value) if isinstance(value, Known) else None
        case ast.Compare(left, [op], [right]):
            sides = [_evaluate(model, side) or Object() for side in (left, right)]
            return compare(op, *sides)
        case ast.BoolOp():
            values = [_evaluate(model, operand) for operand in node.values]
            return _combine(values, is_or=isinstance(node.op, ast.Or))
    return None


def _combine(values: list[Value | None], is_or: bool) -> Value | None:
    """`a or b`, or `a and b`. The outcome is a mere default if it rests on one."""
    known = [value for value in values if isinstance(value, Known)]
    decisive = [value for value in known if bool(value.value) is is_or]
    if decisive:
        is_certain = any(isinstance(value, Constant) for value in decisive)
        return Constant(is_or) if is_certain else Default(is_or)
    if len(known) == len(values):
        is_certain = all(isinstance(value, Constant) for value in known)
        return Constant(not is_or) if is_certain else Default(not is_or)
    return None


@lru_cache(maxsize=4096)
def _uses(method: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[_Use]:
    if isinstance(method, ast.Lambda):
        return list(_uses_in(method.body, (), ()))
    return list(_uses_in_block(method.body, ()))


def _uses_in_block(body: list[ast.stmt], conditions: Conditions) -> Iterator[_Use]:
    for statement in body:
        if isinstance(statement, ast.If):
            yield from _uses_in(statement.test, conditions, ())
            yield from _uses_in_block(statement.body, (*conditions, (statement.test, True)))
            yield from _uses_in_block(statement.orelse, (*conditions, (statement.test, False)))
            if isinstance(statement.body[-1], (ast.Return, ast.Raise)):
                conditions = (*conditions, (statement.test, False))
        elif not isinstance(statement, ast.Assert):
            yield from _uses_in(statement, conditions, ())
        if isinstance(statement, ast.Return):
            return


def _uses_in(node: ast.AST, conditions: Conditions, path: Nodes) -> Iterator[_Use]:
    if isinstance(node, ast.Name):
        if node.id == "self":  # The whole module is passed on.
            yield _Use(_ALL_CHILDREN, conditions, path)
        return
    path = (*path, node)
    if isinstance(node, ast.Attribute) and _is_self(node.value):
        if isinstance(node.ctx, ast.Load):
            name = _ALL_CHILDREN if node.attr in _LISTS_CHILDREN else node.attr
            yield _Use(name, conditions, path)
    elif isinstance(node, ast.IfExp):
        yield from _uses_in(node.test, conditions, path)
        yield from _uses_in(node.body, (*conditions, (node.test, True)), path)
        yield from _uses_in(node.orelse, (*conditions, (node.test, False)), path)
    else:
        for child in children(node):
            if not isinstance(child, (ast.stmt, ast.Constant)):
                yield from _uses_in(child, conditions, path)
        if not isinstance(node, ast.expr):
            for block in ("body", "orelse", "finalbody"):
                yield from _uses_in_block(getattr(node, block, []), conditions)


def _is_self(node: ast.expr) -> bool:
    match node:
        case ast.Name(id="self") | ast.Call(func=ast.Name(id="super")):
            return True
    return False
