"""Evaluate expressions. One that has no rule of its own gives an object with its operands' tags."""

import ast
from collections.abc import Callable

from bnfold.lint.flow import results
from bnfold.lint.flow.access import assign, attribute, call_attribute, element, item
from bnfold.lint.flow.builtins import call_builtin
from bnfold.lint.flow.interpreter import Action, Interpreter
from bnfold.lint.flow.modes import Guard
from bnfold.lint.flow.names import lookup, pick_from_file
from bnfold.lint.flow.operations import compare, derive, items_of, join, truth
from bnfold.lint.flow.trace import Loop
from bnfold.lint.flow.values import (
    NONE,
    CallSite,
    Constant,
    Container,
    Default,
    External,
    Function,
    Known,
    LocalFile,
    Object,
    Risk,
    Value,
)
from bnfold.lint.source import Source, children

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def evaluate(interp: Interpreter, node: ast.expr) -> Value:
    # Most expressions are of these three kinds, so they skip the table of handlers.
    if type(node) is ast.Name:
        return lookup(interp, node.id)
    if type(node) is ast.Constant:
        return Constant(node.value)
    if type(node) is ast.Attribute:
        return attribute(interp, evaluate(interp, node.value), node.attr, node)
    return _HANDLERS.get(type(node), _any_expression)(interp, node)


def _any_expression(interp: Interpreter, node: ast.expr) -> Value:
    operands = [child for child in children(node) if isinstance(child, ast.expr)]
    return derive([evaluate(interp, operand) for operand in operands])


def _binary(interp: Interpreter, node: ast.BinOp) -> Value:
    left = evaluate(interp, node.left)
    right = evaluate(interp, node.right)
    if isinstance(left, Container) or isinstance(right, Container):
        return Container(items_of(left) + items_of(right), exact=False)
    result = derive([left, right])
    if result.tags:
        if isinstance(node.op, ast.Sub):
            results.note_comparison(left, right)
        return result  # Also for a loss whose weight defaults to zero.
    has_zero = 0 in (getattr(left, "value", None), getattr(right, "value", None))
    if has_zero and isinstance(node.op, (ast.Mult, ast.Div)):
        return Default(0)  # A share of a dropout rate of zero is zero too.
    return result


def _unary(interp: Interpreter, node: ast.UnaryOp) -> Value:
    value = evaluate(interp, node.operand)
    if isinstance(node.op, ast.Not) and isinstance(value, Default):
        return Default(not value.value)
    if isinstance(node.op, ast.Not) and truth(value) is not None:
        return Constant(not truth(value))
    if isinstance(node.op, ast.USub) and isinstance(value, Constant) and type(value.value) is int:
        return Constant(-value.value)
    return derive([value])


def _boolean(interp: Interpreter, node: ast.BoolOp) -> Value:
    is_or = isinstance(node.op, ast.Or)
    undecided: list[Value] = []
    for operand in node.values:
        value = evaluate(interp, operand)
        if truth(value) is None:
            undecided.append(value)
        elif truth(value) and is_or:
            return join([*undecided, value])
        elif not truth(value) and not is_or:
            return value
    off_by_default = [one for one in undecided if isinstance(one, Default) and not one.value]
    if off_by_default and not is_or:
        return off_by_default[0]
    return join(undecided or [value])


def _compare(interp: Interpreter, node: ast.Compare) -> Value:
    values = [evaluate(interp, operand) for operand in (node.left, *node.comparators)]
    outcome = compare(node.ops[0], *values) if len(values) == 2 else None
    return outcome or results.read_out(derive(values).tags)


def run_branches(interp: Interpreter, test: ast.expr, body: Action, orelse: Action) -> None:
    """Run the side that a test selects, or both if its outcome is not certain."""
    value = evaluate(interp, test)
    outcome = truth(value)
    if isinstance(value, Default) and value.is_fixed:
        outcome = bool(value.value)
    if outcome is True:
        body()
    elif outcome is False:
        orelse()
    else:
        new_in_body, new_in_orelse = interp.branch(_guard(interp.scope.source, test), body, orelse)
        if isinstance(value, Default):
            _limit_risk(interp, new_in_orelse if value.value else new_in_body)


def _guard(source: Source, test: ast.expr) -> Guard:
    """A test's text and wanted outcome, such that `not a` pairs with `a`, and `!=` with `==`."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            text, outcome = _guard(source, operand)
            return text, not outcome
        case ast.Compare(left, [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op], [right]):
            other = repr(right.value) if isinstance(right, ast.Constant) else source.segment(right)
            return f"{source.segment(left)} == {other}", isinstance(op, (ast.Eq, ast.Is))
    return source.segment(test), True


def _limit_risk(interp: Interpreter, objects: frozenset[Object]) -> None:
    """These layers are not built under the default settings. A whole model still counts."""
    for obj in objects:
        if interp.module_being_built or (obj.is_layer and obj.parent is None):
            obj.risk = min(obj.risk, Risk.POSSIBLE)


def _conditional(interp: Interpreter, node: ast.IfExp) -> Value:
    values: list[Value] = []
    run_branches(
        interp,
        node.test,
        lambda: values.append(evaluate(interp, node.body)),
        lambda: values.append(evaluate(interp, node.orelse)),
    )
    return join(values)


def _sequence(interp: Interpreter, node: ast.List | ast.Tuple | ast.Set) -> Value:
    values, exact = _unpack(interp, node.elts)
    return Container(values, exact=exact)


def _unpack(interp: Interpreter, nodes: list[ast.expr]) -> tuple[list[Value], bool]:
    """The values of `a, b, *rest`, and whether these are exactly all of them."""
    values: list[Value] = []
    exact = True
    for node in nodes:
        if not isinstance(node, ast.Starred):
            values.append(evaluate(interp, node))
            continue
        starred = evaluate(interp, node.value)
        if isinstance(starred, Container):
            values += starred.values
            exact &= starred.exact
        else:
            values.append(element(starred))
            exact = False
    return values, exact


def _dict(interp: Interpreter, node: ast.Dict) -> Value:
    keys = [evaluate(interp, key) if key else Object() for key in node.keys]  # No key for `**`.
    values = [evaluate(interp, value) for value in node.values]
    return Container(values, keys, exact=all(node.keys))


def _subscript(interp: Interpreter, node: ast.Subscript) -> Value:
    owner = evaluate(interp, node.value)
    index = evaluate(interp, node.slice)
    if isinstance(owner, LocalFile):
        return pick_from_file(interp, owner, index)
    if isinstance(owner, Container) and isinstance(node.slice, ast.Slice):
        return Container(owner.values, exact=False)
    if index.tags:
        return derive([owner, index])
    return item(owner, index)


def _comprehension(interp: Interpreter, node: Comprehension) -> Value:
    outer = interp.loops, interp.scope.names
    interp.scope.names = dict(interp.scope.names)
    for generator in node.generators:
        assign(interp, generator.target, element(evaluate(interp, generator.iter)))
        interp.loops += (Loop(node, generator.iter),)
    body = node.value if isinstance(node, ast.DictComp) else node.elt
    before = interp.table
    forwards = len(interp.trace.forwards)
    value = evaluate(interp, body)
    ran_a_model = len(interp.trace.forwards) > forwards
    if ran_a_model and interp.table.changed_since(before) and not interp.over_budget:
        value = join([value, evaluate(interp, body)])  # A second pass, as in a loop.
    interp.loops, interp.scope.names = outer
    return Container([value], [Object()] if isinstance(node, ast.DictComp) else None, exact=False)


def _named_expression(interp: Interpreter, node: ast.NamedExpr) -> Value:
    value = evaluate(interp, node.value)
    assign(interp, node.target, value)
    return value


def _yield(interp: Interpreter, node: ast.Yield | ast.YieldFrom) -> Value:
    frame = interp.frames[-1]
    frame.yielded.append(evaluate(interp, node.value) if node.value else NONE)
    frame.table_at_yield = (frame.table_at_yield or interp.table).join(interp.table)
    return Object()


def _call(interp: Interpreter, node: ast.Call) -> Value:
    if isinstance(node.func, ast.Attribute):
        owner = evaluate(interp, node.func.value)
        return call_attribute(interp, owner, node.func, _arguments(interp, node))
    callee = evaluate(interp, node.func)
    call = _arguments(interp, node)
    result = None
    if isinstance(callee, External):
        result = call_builtin(interp, callee.name.rpartition(".")[2], call)
    return result or interp.call(callee, call)


def _arguments(interp: Interpreter, node: ast.Call) -> CallSite:
    args, exact = _unpack(interp, node.args)
    kwargs: dict[str, Value] = {}
    for keyword in node.keywords:
        value = evaluate(interp, keyword.value)
        if keyword.arg:
            kwargs[keyword.arg] = value
        elif isinstance(value, Container) and value.exact and value.keys is not None:
            names = [str(key.value) if isinstance(key, Known) else "**" for key in value.keys]
            kwargs.update(zip(names, value.values, strict=True))
        else:
            kwargs["**"] = value
            exact = False
    return CallSite(interp.site(node), args, kwargs, has_star=not exact)


_HANDLERS: dict[type, Callable[..., Value]] = {
    ast.Await: lambda interp, node: evaluate(interp, node.value),
    ast.Lambda: lambda interp, node: Function(node, interp.scope),
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Dict: _dict,
    ast.Subscript: _subscript,
    ast.NamedExpr: _named_expression,
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), _sequence),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), _comprehension),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
}
