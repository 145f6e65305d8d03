"""Evaluate expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache

from bnfold.lint.flow import effects
from bnfold.lint.flow.access import assign, attribute, call_attribute, element, item
from bnfold.lint.flow.builtins import call_builtin
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.names import lookup, pick_from_module
from bnfold.lint.flow.operations import compare, derive, either, truth
from bnfold.lint.flow.options import mark_unusual
from bnfold.lint.flow.trace import Loop
from bnfold.lint.flow.values import (
    NONE,
    Call,
    Constant,
    External,
    Function,
    Items,
    LocalModule,
    Thing,
    Usual,
    Value,
)
from bnfold.lint.source import children

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def evaluate(machine: Machine, node: ast.expr) -> Value:
    if type(node) is ast.Name:
        return lookup(machine, node.id)
    if type(node) is ast.Constant:
        return Constant(node.value)
    return _HANDLERS.get(type(node), _combine)(machine, node)


@lru_cache(maxsize=8192)
def condition(node: ast.expr) -> tuple[str, bool]:
    """A test's text and the outcome it asks for, so that `not a` and `a != b` pair up with `a` and `a == b`."""
    outcome = True
    while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        node, outcome = node.operand, not outcome
    if isinstance(node, ast.Compare) and isinstance(
        node.ops[0], ast.NotEq | ast.IsNot | ast.Eq | ast.Is
    ):
        return _spell(node.left, *node.comparators), outcome == isinstance(
            node.ops[0], ast.Eq | ast.Is
        )
    return _spell(node), outcome


def _spell(*nodes: ast.AST) -> str:
    return ",".join(node.id if isinstance(node, ast.Name) else _spell_other(node) for node in nodes)


def _spell_other(node: ast.AST) -> str:
    if isinstance(node, ast.Constant):
        return f"#{hash(node.value)}"
    operators = "".join(
        type(op).__name__ for op in getattr(node, "ops", [getattr(node, "op", node)])
    )
    return f"{getattr(node, 'attr', operators)}({_spell(*children(node))})"


def _combine(machine: Machine, node: ast.expr) -> Value:
    return derive(
        [evaluate(machine, child) for child in children(node) if isinstance(child, ast.expr)]
    )


def _binary(machine: Machine, node: ast.BinOp) -> Value:
    sides = [evaluate(machine, node.left), evaluate(machine, node.right)]
    if any(isinstance(side, Items) for side in sides):
        return Items(
            [v for side in sides for v in (side.values if isinstance(side, Items) else [side])],
            exact=False,
        )
    if isinstance(node.op, ast.Sub):
        effects.note_comparison(sides)
    result = derive(sides)
    if result.tags or not isinstance(node.op, ast.Mult | ast.Div):
        return result  # A loss whose weight defaults to zero is still a loss.
    # A share of a dropout rate that is zero is zero too.
    return Usual(0) if any(getattr(side, "value", None) == 0 for side in sides) else result


def _unary(machine: Machine, node: ast.UnaryOp) -> Value:
    value = evaluate(machine, node.operand)
    if isinstance(node.op, ast.Not) and truth(value) is not None:
        return Constant(not truth(value))
    if isinstance(node.op, ast.Not) and isinstance(value, Usual):
        return Usual(not value.value)
    if (
        isinstance(node.op, ast.USub)
        and isinstance(value, Constant)
        and isinstance(value.value, int)
    ):
        return Constant(-value.value)
    return derive([value])


def _boolean(machine: Machine, node: ast.BoolOp) -> Value:
    deciding = isinstance(node.op, ast.Or)
    undecided: list[Value] = []
    for operand in node.values:
        value = evaluate(machine, operand)
        if truth(value) is deciding:
            return value if not deciding or not undecided else either([*undecided, value])
        if truth(value) is None:
            undecided.append(value)
    usual = [
        value for value in undecided if isinstance(value, Usual) and bool(value.value) is deciding
    ]
    if usual and not deciding:
        return usual[0]
    return either(undecided) if undecided else value


def _compare(machine: Machine, node: ast.Compare) -> Value:
    values = [evaluate(machine, operand) for operand in (node.left, *node.comparators)]
    outcome = compare(node.ops[0], *values) if len(values) == 2 else None
    return outcome or effects.read_out(derive(values).tags)


def fork(
    machine: Machine, test: ast.expr, taken: Callable[[], object], other: Callable[[], object]
) -> None:
    """Run the side that a test selects, or both if that is not known."""
    value = evaluate(machine, test)
    known = bool(value.value) if isinstance(value, Usual) and value.is_fixed else truth(value)
    if known is not None:
        (taken if known else other)()
        return
    born = machine.branch(condition(test), taken, other)
    if isinstance(value, Usual):
        mark_unusual(machine, born[bool(value.value)])


def _if_else(machine: Machine, node: ast.IfExp) -> Value:
    results: list[Value] = []
    fork(
        machine,
        node.test,
        lambda: results.append(evaluate(machine, node.body)),
        lambda: results.append(evaluate(machine, node.orelse)),
    )
    return either(results)


def _sequence(machine: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    values, is_open = _spread(machine, node.elts)
    return Items(values, exact=not is_open)


def _spread(machine: Machine, nodes: list[ast.expr]) -> tuple[list[Value], bool]:
    values: list[Value] = []
    is_open = False
    for node in nodes:
        if not isinstance(node, ast.Starred):
            values.append(evaluate(machine, node))
        elif isinstance(starred := evaluate(machine, node.value), Items):
            values += starred.values
            is_open |= not starred.exact
        else:
            values.append(element(starred))
            is_open = True
    return values, is_open


def _dict(machine: Machine, node: ast.Dict) -> Value:
    keys = [evaluate(machine, key) if key else Thing() for key in node.keys]
    return Items([evaluate(machine, value) for value in node.values], keys, exact=all(node.keys))


def _subscript(machine: Machine, node: ast.Subscript) -> Value:
    owner, index = evaluate(machine, node.value), evaluate(machine, node.slice)
    if isinstance(owner, LocalModule):
        return pick_from_module(machine, owner, index)
    if isinstance(owner, Items) and isinstance(node.slice, ast.Slice):
        return Items(owner.values, exact=False)
    return derive([owner, index]) if index.tags else item(owner, index)


def _comprehension(machine: Machine, node: Comprehension) -> Value:
    loops, names = machine.loops, machine.scope.names
    machine.scope.names = dict(names)
    for generator in node.generators:
        assign(machine, generator.target, element(evaluate(machine, generator.iter)))
        machine.loops += (Loop(node, generator.iter),)
    before, body = machine.modes, node.value if isinstance(node, ast.DictComp) else node.elt
    forwards = len(machine.trace.forwards)
    value = evaluate(machine, body)
    if (
        len(machine.trace.forwards) > forwards
        and machine.modes.changed_since(before)
        and not machine.tired
    ):
        value = either([value, evaluate(machine, body)])  # What the first pass left behind.
    machine.loops, machine.scope.names = loops, names
    return Items([value], [Thing()] if isinstance(node, ast.DictComp) else None, exact=False)


def _named_expression(machine: Machine, node: ast.NamedExpr) -> Value:
    value = evaluate(machine, node.value)
    assign(machine, node.target, value)
    return value


def _yield(machine: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    frame = machine.frames[-1]
    frame.yielded.append(evaluate(machine, node.value) if node.value else NONE)
    frame.modes_at_yield = (
        frame.modes_at_yield.join(machine.modes) if frame.modes_at_yield else machine.modes
    )
    return Thing()


def _call(machine: Machine, node: ast.Call) -> Value:
    callee = evaluate(
        machine, node.func.value if isinstance(node.func, ast.Attribute) else node.func
    )
    call = _arguments(machine, node)
    if isinstance(node.func, ast.Attribute):
        return call_attribute(machine, callee, node.func.attr, call)
    if isinstance(callee, External) and (
        result := call_builtin(machine, callee.name.rpartition(".")[2], call)
    ):
        return result
    return machine.call(callee, call)


def _arguments(machine: Machine, node: ast.Call) -> Call:
    positional, is_open = _spread(machine, node.args)
    named: dict[str, Value] = {}
    for keyword in node.keywords:
        value = evaluate(machine, keyword.value)
        if keyword.arg:
            named[keyword.arg] = value
        elif isinstance(value, Items) and value.exact and value.keys is not None:
            named |= {
                str(getattr(key, "value", "**")): v
                for key, v in zip(value.keys, value.values, strict=True)
            }
        else:
            named["**"], is_open = value, True
    return Call(machine.site(node), positional, named, is_open)


_HANDLERS: dict[type, Callable[..., Value]] = {
    ast.Attribute: lambda machine, node: attribute(
        machine, evaluate(machine, node.value), node.attr, machine.site(node)
    ),
    ast.Await: lambda machine, node: evaluate(machine, node.value),
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _if_else,
    ast.Dict: _dict,
    ast.Subscript: _subscript,
    ast.NamedExpr: _named_expression,
    ast.Lambda: lambda machine, node: Function(node, machine.scope),
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), _sequence),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), _comprehension),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
}
