"""Run statements in the linter's abstract interpreter, along every path.

The run records events, such as a forward call and its model's mode, which the lint rules judge.

A path has its own variables, and a mode table that says which `train()` or `eval()` may be in force
for each model. The table keeps each such switch with its guards: the conditions under which it was
made. `interp.end_path()` stops the current path and returns it, and `interp.merge(paths)` goes on
from their join. `Object()` is an unknown value, and a value's `tags` say which forward calls it was
computed from. `forget_modes` marks a model's mode as unknown, which silences the rules for it.

Every loop is taken to run, and it runs twice if its first pass changed a mode. The second pass is
what shows that `validate()` leaves the next epoch's training in eval mode.
"""

import ast
import re
from collections.abc import Callable
from functools import reduce

from bnfold.lint.flow.access import assign, bind, loop_item
from bnfold.lint.flow.expressions import evaluate, run_branches
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import ModeTable
from bnfold.lint.flow.names import defer_import
from bnfold.lint.flow.trace import Loop, UncalledMethod, forwards_in, variables_assigned_in
from bnfold.lint.flow.values import (
    HELD_OUT_BATCH,
    NONE,
    Class,
    Constant,
    Container,
    Function,
    Object,
    Value,
    as_default,
    computed_from,
    models_in,
    objects_in,
)
from bnfold.lint.naming import HELD_OUT, RESULTS, last_name, words, words_in

_MAX_UNROLLED = 4
AnyLoop = ast.For | ast.AsyncFor | ast.While


def run(interp: Interpreter, body: list[ast.stmt]) -> None:
    for statement in body:
        if not interp.reachable:
            return
        interp.statements_run += 1
        handler = _HANDLERS.get(type(statement))
        if handler:
            handler(interp, statement)


def _expression(interp: Interpreter, node: ast.Expr) -> None:
    """A bare expression. `net.eval` without parentheses is recorded as a mistake."""
    if isinstance(node.value, ast.Attribute) and node.value.attr in ("eval", "train"):
        model_syntax = node.value.value
        for model in objects_in([evaluate(interp, model_syntax)], depth=1):
            interp.record(UncalledMethod, interp.site(node.value), model, model_syntax)
            interp.forget_modes([model])  # So that a later forward call is not reported as well.
    else:
        interp.expression_statement = node.value  # So a call can tell that its result is dropped.
        evaluate(interp, node.value)


def _assign(interp: Interpreter, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is None:
        return
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    value = evaluate(interp, node.value)
    # Held-out data is validation or test data. A forward call on it suggests an evaluation.
    if interp.loops and _fetches_held_out_batch(node.value) and not forwards_in(value.tags):
        value = Object(frozenset({HELD_OUT_BATCH}))
    # `TRAIN = False` at the top of a script is there to be flipped. It becomes a default, which is
    # a constant that a user may change, so that both sides of `if TRAIN:` run.
    is_flag = isinstance(value, Constant) and isinstance(value.value, (bool, str))
    if is_flag and interp.scope.parent is None and isinstance(targets[0], ast.Name):
        value = as_default(value)
    for target in targets:
        # `val_loss = f(net(x))` shows that x is held out. A bare `val` may just mean "value".
        for event in forwards_in(value.tags):
            name = words(last_name(target))
            event.held_out |= bool(name & HELD_OUT and name & RESULTS)
        assign(interp, target, value)


def _fetches_held_out_batch(node: ast.expr) -> bool:
    """Whether this is a call such as `next(test_batches)`."""
    fetches = isinstance(node, ast.Call) and words(last_name(node)) & {"next", "batch", "tqdm"}
    return bool(fetches and words_in(node) & HELD_OUT)


def _augmented_assign(interp: Interpreter, node: ast.AugAssign) -> None:
    old = evaluate(interp, node.target)
    change = evaluate(interp, node.value)
    if isinstance(old, Container):
        old.extend(change)
    else:
        assign(interp, node.target, computed_from([old, change]))


def _if(interp: Interpreter, node: ast.If) -> None:
    run_branches(
        interp, node.test, lambda: run(interp, node.body), lambda: run(interp, node.orelse)
    )


def _run_one_of(interp: Interpreter, blocks: list[list[ast.stmt]]) -> None:
    """Run each block from the same state, and go on from the join of their ends."""
    start = interp.end_path()
    objects_before = len(interp.allocated)
    ends = []
    for block in blocks:
        interp.merge(start)
        run(interp, block)
        ends += interp.end_path()
    interp.merge(ends, since=objects_before)


def _match(interp: Interpreter, node: ast.Match) -> None:
    evaluate(interp, node.subject)
    _run_one_of(interp, [case.body for case in node.cases])


def _try(interp: Interpreter, node: ast.Try) -> None:
    returns = interp.frames[-1].tables_at_return  # One mode table for each `return` so far.
    earlier_returns = len(returns)
    run(interp, node.body + node.orelse)
    # A handler starts from the end of the body, since a mode left by a failure half-way would only
    # raise false alarms. The empty block is the path on which nothing was raised.
    blocks = [handler.body for handler in node.handlers]
    if interp.reachable:
        blocks.append([])
    interp.reachable = True
    _run_one_of(interp, blocks)
    if node.finalbody and len(returns) > earlier_returns:
        # `finally` runs on the paths that returned too, and often puts a mode back.
        goes_on = interp.reachable
        interp.mode_table = reduce(ModeTable.join, returns[earlier_returns:], interp.mode_table)
        interp.reachable = True
        run(interp, node.finalbody)
        returns[earlier_returns:] = [interp.mode_table]
        interp.reachable &= goes_on
    else:
        run(interp, node.finalbody)


def _with(interp: Interpreter, node: ast.With | ast.AsyncWith) -> None:
    no_grad = interp.no_grad  # Evaluating `torch.no_grad()` sets this.
    for item in node.items:
        value = evaluate(interp, item.context_expr)
        if isinstance(value, Object) and value.cls and not value.is_module:
            # Its `__enter__` is not followed, and may switch the models that it holds.
            interp.forget_modes(models_in(value.attributes.values()))
        if item.optional_vars:
            assign(interp, item.optional_vars, value)
    run(interp, node.body)
    interp.no_grad = no_grad


def _assert(interp: Interpreter, node: ast.Assert) -> None:
    match node.test:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Attribute(value=model, attr="training")):
            # The author has checked for eval mode, so report nothing about this model.
            interp.forget_modes(objects_in([evaluate(interp, model)]))
        case ast.Constant(value=value) if not value:
            interp.end_path()
        case _:
            evaluate(interp, node.test)


def _return(interp: Interpreter, node: ast.Return) -> None:
    frame = interp.frames[-1]
    frame.returned.append(evaluate(interp, node.value) if node.value else NONE)
    frame.tables_at_return.append(interp.mode_table)
    interp.end_path()


def _loop(interp: Interpreter, node: AnyLoop) -> None:
    loop = Loop(node, node.test if isinstance(node, ast.While) else node.iter)
    items = evaluate(interp, loop.iterable)
    for name, value in interp.scope.names.items():
        if isinstance(value, Constant) and name in variables_assigned_in(node):
            interp.scope.names[name] = Object()  # A counter is not a constant.

    frame = interp.frames[-1]
    outer = interp.loops, frame.breaks, frame.continues
    breaks = frame.breaks = []
    interp.loops += (loop,)
    before = interp.mode_table
    objects_before = len(interp.allocated)
    unrolled = _items_to_unroll(interp, items)
    # Unless the loop is unrolled, there are at most two passes over one typical item.
    for number, item in enumerate(unrolled or [loop_item(items)] * 2):
        if number > 0:  # Go on only to a next item, or if a model from before the loop switched.
            made_in_loop = set(interp.allocated[objects_before:])
            switched = interp.mode_table.changes_since(before)
            switched_older = any(model.root not in made_in_loop for model in switched)
            if interp.over_budget or not (unrolled or switched_older):
                break
            _rule_out(interp, _last_pass_test(interp, node))
            # The conditions in the loop may come out differently this time.
            interp.mode_table = interp.mode_table.keeping_guards(before.guards)
        frame.continues = []
        if not isinstance(node, ast.While):
            assign(interp, node.target, item)
        run(interp, node.body)
        interp.merge(interp.end_path() + frame.continues)
    interp.loops, frame.breaks, frame.continues = outer

    # If each pass calls `train()`, an `eval()` under `if step % 100 == 0` seldom outlasts the loop.
    _rule_out(interp, _periodic_test(loop.iterable))
    run(interp, node.orelse)
    if breaks and isinstance(loop.iterable, ast.Constant):
        interp.end_path()  # `while True` ends only at a `break`.
    interp.merge(interp.end_path() + breaks)
    interp.mode_table = interp.mode_table.keeping_guards(before.guards)


def _items_to_unroll(interp: Interpreter, items: Value) -> list[Value]:
    """The items of a loop that is run item by item, such as `for phase in ("train", "val")`.

    The list is empty unless all items of a short list or tuple are known, outside any `__init__`.
    """
    if not isinstance(items, Container) or interp.constructing:
        return []
    is_short = items.is_complete and items.keys is None and len(items.values) <= _MAX_UNROLLED
    return list(items.values) if is_short else []


def _rule_out(interp: Interpreter, pattern: str) -> None:
    """Drop the mode switches that were made under a condition whose text matches `pattern`."""
    for text, holds in sorted(interp.mode_table.guards):
        if holds and re.fullmatch(pattern, text.replace(" ", "")):
            interp.mode_table = interp.mode_table.without_switches_under((text, holds))


def _last_pass_test(interp: Interpreter, node: AnyLoop) -> str:
    """A regex for `epoch == epochs - 1` in `for epoch in range(epochs)`, or "" for another loop.

    A mode that is set under that condition cannot reach a next pass.
    """
    match node:
        case ast.For(ast.Name(counter), ast.Call(ast.Name("range"), [_, *_] as limits)):
            limit = limits[0] if len(limits) == 1 else limits[1]
            stop = interp.scope.source.segment(limit).replace(" ", "").removesuffix("+1")
            return rf"{counter}(?:\+1)?=={re.escape(stop)}(?:-1)?"
    return ""


def _periodic_test(iterable: ast.expr) -> str:
    """A regex for `step % 100 == 0`, which seldom holds on a loop's last pass. "" if none applies.

    `(epoch + 1) % 10 == 0` does not count, since the period tends to divide the number of epochs.
    """
    match iterable:
        case ast.Call(ast.Name("range"), [stop]) if not isinstance(stop, ast.BinOp):
            return r"\w+%(?!1=)\d+==0"
        case ast.Call(ast.Name("enumerate")):
            return r".+%(?!1=)\d+==\w+"
    return ""


def _jump(interp: Interpreter, node: ast.Break | ast.Continue) -> None:
    frame = interp.frames[-1]
    paths = frame.breaks if isinstance(node, ast.Break) else frame.continues
    paths += interp.end_path()


def _define(interp: Interpreter, node: ast.FunctionDef | ast.ClassDef) -> None:
    scope = interp.scope
    value = Class(node, scope) if isinstance(node, ast.ClassDef) else Function(node, scope)
    if scope.source is interp.source:
        interp.defined.append(value)  # If nothing calls it, it is run later with unknown arguments.
    bind(interp, node.name, value)


def _declare(interp: Interpreter, node: ast.Global | ast.Nonlocal) -> None:
    """Note the scope that an assignment to each `global` or `nonlocal` name goes to."""
    scope = interp.scope
    home = scope.parent if isinstance(node, ast.Nonlocal) else None
    scope.declared |= dict.fromkeys(node.names, home or scope.top)


_HANDLERS: dict[type, Callable[..., object]] = {
    ast.Expr: _expression,
    ast.AugAssign: _augmented_assign,
    ast.If: _if,
    ast.Match: _match,
    ast.Assert: _assert,
    ast.Return: _return,
    ast.Raise: lambda interp, node: interp.end_path(),
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), _loop),
    **dict.fromkeys((ast.Break, ast.Continue), _jump),
    **dict.fromkeys((ast.With, ast.AsyncWith), _with),
    **dict.fromkeys((ast.Try, ast.TryStar), _try),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), _define),
    **dict.fromkeys((ast.Import, ast.ImportFrom), defer_import),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _declare),
}
