"""Work out which parts of a module its `forward` runs, and whether its own code depends on the mode."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.names import lineage
from bnfold.lint.flow.operations import compare, options, things_in
from bnfold.lint.flow.values import Class, Constant, Function, Partial, Risk, Thing, Usual, Value
from bnfold.lint.source import Site, children
from bnfold.lint.vocabulary import last_name, words

Conditions = tuple[tuple[ast.expr, bool], ...]

_ANY_PART = "*"
_LISTS_PARTS = frozenset(
    {"children", "named_children", "modules", "named_modules", "_modules", "__getattr__"}
)
_RANDOM = re.compile(r"rand|bernoulli|normal|uniform|sample|[dD]rop|noise|batch_norm|running_mean")
_UNKNOWN = Thing()


class _Use:
    """One `self.name` in a method, with the tests that must pass for it to be reached."""

    def __init__(self, name: str, conditions: Conditions, around: tuple[ast.AST, ...]) -> None:
        self.name = name
        self.conditions = conditions
        self.around = around  # The nodes of its statement that hold it, outermost first.


def survey(machine: Machine, model: Thing, cls: Class) -> None:
    """Limit the risk of the parts that `forward` leaves out, and raise the model's own if it reads the mode."""
    methods = [method for known in lineage(machine, cls) for method in known.methods.values()]
    is_plain = all(
        base.endswith(("Module", "PreTrainedModel", "Mixin", "ABC", "object"))
        for base in cls.foreign_bases
    )
    entries = {method.name for method in methods} - {"__init__", "train", "eval"}
    if is_plain and "forward" in entries:
        entries = {
            "forward",
            "__call__",
        }  # Any other base class may call whichever method it likes.
    else:
        entries.add(_ANY_PART)
    reached = dict.fromkeys(entries, Risk.KNOWN)
    pending = sorted(entries)
    while pending:
        name = pending.pop()
        for method in [method for method in methods if method.name == name] + _stored_methods(
            model, name
        ):
            for use in _uses(method.node):
                chance = min(reached[name], chance_of(model, use.conditions))
                if use.name == "training":
                    _note_mode_read(model, method, use, chance)
                elif chance > reached.get(use.name, Risk.NONE) and use.name != "__init__":
                    reached[use.name] = chance
                    pending.append(use.name)
                if use.name in model.attributes and _goes_inside(use):
                    for part in _with_parts(things_in([model.attributes[use.name]])):
                        part.limits = {}
    if _ANY_PART not in reached:
        _limit_parts(model, reached)


def _stored_methods(model: Thing, name: str) -> list[Function]:
    values = options(model.attributes.get(name, _UNKNOWN))
    callees = [value.callee if isinstance(value, Partial) else value for value in values]
    return [callee for callee in callees if isinstance(callee, Function)]


def _goes_inside(use: _Use) -> bool:
    """Whether this is `self.part.inner`, which may run what the part's own `forward` leaves out."""
    return len(use.around) > 1 and isinstance(use.around[-2], ast.Attribute)


def _limit_parts(model: Thing, reached: dict[str, Risk]) -> None:
    limits: dict[Thing, Risk] = {}
    for name, value in model.attributes.items():
        held = [thing for thing in things_in([value]) if thing.is_module and thing is not model]
        for part in _with_parts(held):
            limits[part] = max(limits.get(part, Risk.NONE), reached.get(name, Risk.NONE))
    model.limits = {part: limit for part, limit in limits.items() if limit is not Risk.KNOWN}


def _with_parts(things: list[Thing]) -> set[Thing]:
    found, pending = set(things), list(things)
    while pending:
        new = [part for part in pending.pop().parts if part not in found]
        found.update(new)
        pending += new
    return found


def _note_mode_read(model: Thing, method: Function, use: _Use, chance: Risk) -> None:
    """Only a read that switches noise or statistics counts as known. Others choose what to return or to cache."""
    read, source = use.around[-1], method.scope.source
    assert isinstance(read, ast.expr)
    line = source.lines[read.lineno - 1]
    if "checkpoint" in line or re.fullmatch(r"\s*[\w.]+\s*=\s*self\.training\s*(#.*)?", line):
        return
    chance = min(chance, _effect(model, use.around))
    if not _RANDOM.search(source.text_of(method.node)):
        chance = min(chance, Risk.POSSIBLE)
    if chance > model.risk:
        call = next((node for node in reversed(use.around) if isinstance(node, ast.Call)), None)
        is_named = call is not None and re.search("drop|norm|rrelu", last_name(call))
        model.risk, model.layer_at = chance, Site(source, read)
        model.layer = (
            f"`{last_name(call)}`" if call and is_named else "the code under `self.training`"
        )


def _effect(model: Thing, around: tuple[ast.AST, ...]) -> Risk:
    """Whether the expression around a read of the mode can come out differently in the two modes."""
    for node in reversed(around):
        if isinstance(node, ast.BoolOp):
            on, off = _value(model, node, True), _value(model, node, False)
            if (
                isinstance(on, Constant | Usual)
                and isinstance(off, Constant | Usual)
                and on.value == off.value
            ):
                return (
                    Risk.NONE
                    if isinstance(on, Constant) and isinstance(off, Constant)
                    else Risk.POSSIBLE
                )
        elif (
            isinstance(node, ast.IfExp)
            and isinstance(node.orelse, ast.Constant)
            and not node.orelse.value
        ):
            return chance_of(model, ((node.body, True),))
        elif isinstance(node, ast.Call) and "drop" in last_name(node):
            rates = [
                k.value
                for k in node.keywords
                if k.arg == "p" or words(k.arg or "") & {"prob", "rate"}
            ]
            return chance_of(model, tuple((rate, True) for rate in rates or node.args[1:2]))
    return Risk.KNOWN


def chance_of(model: Thing, conditions: Conditions) -> Risk:
    chance = Risk.KNOWN
    for test, wanted in conditions:
        value = _value(model, test, None)
        if isinstance(value, Constant | Usual) and bool(value.value) != wanted:
            chance = min(chance, Risk.NONE if isinstance(value, Constant) else Risk.POSSIBLE)
    return chance


def _value(model: Thing, node: ast.expr, training: bool | None) -> Value:
    """The value of a test that reads only the module's settings."""
    if isinstance(node, ast.Constant):
        return Constant(node.value)
    if (
        isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id == "self"
    ):
        if node.attr == "training":
            return _UNKNOWN if training is None else Constant(training)
        return model.attributes.get(node.attr, _UNKNOWN)
    if isinstance(node, ast.Attribute) and isinstance(
        owner := _value(model, node.value, training), Thing
    ):
        return owner.attributes.get(node.attr, _UNKNOWN)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        value = _value(model, node.operand, training)
        return type(value)(not value.value) if isinstance(value, Constant | Usual) else _UNKNOWN
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        sides = _value(model, node.left, training), _value(model, node.comparators[0], training)
        return compare(node.ops[0], *sides) or _UNKNOWN
    if isinstance(node, ast.BoolOp):
        deciding = isinstance(node.op, ast.Or)
        values = [_value(model, operand, training) for operand in node.values]
        known = [value for value in values if isinstance(value, Constant | Usual)]
        decisive = [value for value in known if bool(value.value) is deciding]
        if decisive or len(known) == len(values):
            is_certain = (any if decisive else all)(
                isinstance(value, Constant) for value in decisive or known
            )
            return (Constant if is_certain else Usual)(deciding if decisive else not deciding)
    return _UNKNOWN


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
            if isinstance(statement.body[-1], ast.Return | ast.Raise):
                conditions = (*conditions, (statement.test, False))
        elif not isinstance(statement, ast.Assert):
            yield from _uses_in(statement, conditions, ())
        if isinstance(statement, ast.Return):
            return


def _uses_in(node: ast.AST, conditions: Conditions, around: tuple[ast.AST, ...]) -> Iterator[_Use]:
    if isinstance(node, ast.Name):
        if node.id == "self":
            yield _Use(_ANY_PART, conditions, around)
        return
    around = (*around, node)
    if isinstance(node, ast.Attribute) and _is_self(node.value):
        if isinstance(node.ctx, ast.Load):
            yield _Use(_ANY_PART if node.attr in _LISTS_PARTS else node.attr, conditions, around)
    elif isinstance(node, ast.IfExp):
        yield from _uses_in(node.test, conditions, around)
        yield from _uses_in(node.body, (*conditions, (node.test, True)), around)
        yield from _uses_in(node.orelse, (*conditions, (node.test, False)), around)
    else:
        inner = children(node)
        for child in inner:
            if not isinstance(child, ast.stmt | ast.Constant):
                yield from _uses_in(child, conditions, around)
        if not isinstance(node, ast.expr):
            for block in ("body", "orelse", "finalbody"):
                yield from _uses_in_block(getattr(node, block, []), conditions)


def _is_self(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "super"
    return isinstance(node, ast.Name) and node.id == "self"
