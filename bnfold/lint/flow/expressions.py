"""Evaluate expressions in the linter's abstract interpreter.

The interpreter follows a program without running it, to learn which mode each model is in when it
is called. A `Constant` is certain, a `Default` is a constant that a user may change, such as an
option's, a `Container` is a list or dict, and an `Object` is unknown. An expression that has no
rule of its own gives an object with its operands' `tags`, which say what forward calls it was
computed from. `trace` notes on those calls what became of their results, from which the rules tell
inference from training. A module's `risk` is how surely its code depends on the mode.
"""

import ast
from collections.abc import Callable

from bnfold.lint.flow import trace
from bnfold.lint.flow.access import assign, attribute, item, loop_item
from bnfold.lint.flow.calls import call_attribute, call_super
from bnfold.lint.flow.interpreter import Action, Interpreter
from bnfold.lint.flow.modes import Guard, opposite
from bnfold.lint.flow.names import lookup
from bnfold.lint.flow.values import (
    CallSite,
    Constant,
    Container,
    Default,
    Function,
    Object,
    Risk,
    Value,
    and_or,
    compare,
    computed_from,
    known_truth,
    one_of,
    string_in,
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
    return computed_from([evaluate(interp, operand) for operand in operands])


def _binary(interp: Interpreter, node: ast.BinOp) -> Value:
    left = evaluate(interp, node.left)
    right = evaluate(interp, node.right)
    if isinstance(left, Container) or isinstance(right, Container):  # `[a] + b` or `[a] * n`
        items = Container([])
        items.extend(left)
        items.extend(right)
        return items
    result = computed_from([left, right])
    if result.tags and isinstance(node.op, ast.Sub):
        trace.note_comparison(left, right)  # `before - after` may check a rewrite of a model.
    has_zero = 0 in (getattr(left, "value", None), getattr(right, "value", None))
    if has_zero and isinstance(node.op, (ast.Mult, ast.Div)) and not result.tags:
        return Default(0)  # `rate * i / depth` is zero if the dropout rate is.
    return result


def _unary(interp: Interpreter, node: ast.UnaryOp) -> Value:
    value = evaluate(interp, node.operand)
    if isinstance(node.op, ast.Not) and known_truth(value) is not None:
        return Constant(not known_truth(value))
    if isinstance(node.op, ast.Not) and isinstance(value, Default):
        return Default(not value.value)
    if isinstance(node.op, ast.USub) and isinstance(value, Constant) and type(value.value) is int:
        return Constant(-value.value)
    return computed_from([value])


def _boolean(interp: Interpreter, node: ast.BoolOp) -> Value:
    operands = []
    for operand in node.values:
        operands.append(evaluate(interp, operand))
        if known_truth(operands[-1]) is isinstance(node.op, ast.Or):
            break  # A true operand ends an `or`, and a false one ends an `and`.
    return and_or(node.op, operands)


def _compare(interp: Interpreter, node: ast.Compare) -> Value:
    values = [evaluate(interp, operand) for operand in (node.left, *node.comparators)]
    outcome = compare(node.ops[0], *values) if len(values) == 2 else None
    # A comparison such as `labels == y` turns a model's result into something without a gradient.
    return outcome or trace.note_became_numbers(computed_from(values).tags)


def run_branches(interp: Interpreter, test: ast.expr, body: Action, orelse: Action) -> None:
    """Run the side that a test selects, or both if its outcome is not certain."""
    value = evaluate(interp, test)
    outcome = known_truth(value)
    if outcome is not None:
        selected = body if outcome else orelse
        selected()
        return
    new_in_body, new_in_orelse = interp.branch(_guard(interp.scope.source, test), body, orelse)
    if isinstance(value, Default):
        # In `if args.bn: layers.append(nn.BatchNorm2d(8))`, with `bn` off by default, the layer may
        # never be built. So its risk drops from CERTAIN to POSSIBLE, which makes a finding about it
        # only a guess. A whole model that is built on such a side keeps its risk.
        built_against_default = new_in_orelse if value.value else new_in_body
        for obj in built_against_default:
            if interp.module_being_built or (obj.is_leaf_layer and obj.parent is None):
                obj.risk = min(obj.risk, Risk.POSSIBLE)


def _guard(source: Source, test: ast.expr) -> Guard:
    """A test's text and wanted outcome, by which a later `if` on the same test is recognised.

    `not a` has the same text as `a` and the opposite outcome, and likewise `!=` and `==`.
    """
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return opposite(_guard(source, operand))
        case ast.Compare(left, [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as op], [right]):
            other = repr(right.value) if isinstance(right, ast.Constant) else source.segment(right)
            return f"{source.segment(left)} == {other}", isinstance(op, (ast.Eq, ast.Is))
    return source.segment(test), True


def _conditional(interp: Interpreter, node: ast.IfExp) -> Value:
    values: list[Value] = []
    run_branches(
        interp,
        node.test,
        lambda: values.append(evaluate(interp, node.body)),
        lambda: values.append(evaluate(interp, node.orelse)),
    )
    return one_of(values)


def _sequence(interp: Interpreter, node: ast.List | ast.Tuple | ast.Set) -> Value:
    values, is_complete = _unpack(interp, node.elts)
    return Container(values, is_complete=is_complete)


def _unpack(interp: Interpreter, nodes: list[ast.expr]) -> tuple[list[Value], bool]:
    """The values of `a, b, *rest`, and whether these are exactly all of them."""
    values: list[Value] = []
    is_complete = True
    for node in nodes:
        if isinstance(node, ast.Starred):
            starred = evaluate(interp, node.value)
            values += starred.values if isinstance(starred, Container) else [loop_item(starred)]
            is_complete &= isinstance(starred, Container) and starred.is_complete
        else:
            values.append(evaluate(interp, node))
    return values, is_complete


def _dict(interp: Interpreter, node: ast.Dict) -> Value:
    keys = [evaluate(interp, key) if key else Object() for key in node.keys]  # No key for `**`.
    values = [evaluate(interp, value) for value in node.values]
    return Container(values, keys, is_complete=all(node.keys))


def _subscript(interp: Interpreter, node: ast.Subscript) -> Value:
    owner = evaluate(interp, node.value)
    index = evaluate(interp, node.slice)
    if isinstance(owner, Container) and isinstance(node.slice, ast.Slice):
        return Container(owner.values, is_complete=False)
    if index.tags:  # `classes[prediction]` comes from the model's result too.
        return computed_from([owner, index])
    return item(interp, owner, index)


def _comprehension(interp: Interpreter, node: Comprehension) -> Value:
    """Evaluate the body for one typical item. `mode_table` holds the models' current modes."""
    outer = interp.loops, interp.scope.names
    interp.scope.names = dict(interp.scope.names)
    for generator in node.generators:
        assign(interp, generator.target, loop_item(evaluate(interp, generator.iter)))
        interp.loops += (trace.Loop(node, generator.iter),)
    body = node.value if isinstance(node, ast.DictComp) else node.elt
    before = interp.mode_table
    events = len(interp.trace.events)
    value = evaluate(interp, body)
    ran_a_model = any(isinstance(event, trace.Forward) for event in interp.trace.events[events:])
    if ran_a_model and interp.mode_table.changes_since(before) and not interp.over_budget:
        value = one_of([value, evaluate(interp, body)])  # A second pass, as in a loop.
    interp.loops, interp.scope.names = outer
    keys: list[Value] | None = [Object()] if isinstance(node, ast.DictComp) else None
    return Container([value], keys, is_complete=False)


def _named_expression(interp: Interpreter, node: ast.NamedExpr) -> Value:
    value = evaluate(interp, node.value)
    assign(interp, node.target, value)
    return value


def _yield(interp: Interpreter, node: ast.Yield | ast.YieldFrom) -> Value:
    interp.frames[-1].yielded.append(evaluate(interp, node.value) if node.value else Object())
    return Object()


def _call(interp: Interpreter, node: ast.Call) -> Value:
    if not isinstance(node.func, ast.Attribute):
        return interp.call(evaluate(interp, node.func), _arguments(interp, node))
    match node.func.value:
        case ast.Call(func=ast.Name(id="super")):
            return call_super(interp, node.func.attr, _arguments(interp, node))
    owner = evaluate(interp, node.func.value)
    return call_attribute(interp, owner, node.func.attr, _arguments(interp, node))


def _arguments(interp: Interpreter, node: ast.Call) -> CallSite:
    args, is_complete = _unpack(interp, node.args)
    kwargs: dict[str, Value] = {}
    for keyword in node.keywords:
        value = evaluate(interp, keyword.value)
        if keyword.arg:
            kwargs[keyword.arg] = value
        elif isinstance(value, Container) and value.is_complete and value.keys is not None:
            names = [string_in(key) or "**" for key in value.keys]
            kwargs.update(zip(names, value.values, strict=True))
        else:
            kwargs["**"] = value  # Kept under a key that no parameter has, so that its tags count.
            is_complete = False
    return CallSite(interp.site(node), args, kwargs, has_unknown_args=not is_complete)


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
