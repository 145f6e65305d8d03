"""Run statements, along every path. Loops are in loops.py."""

import ast
from collections.abc import Callable

from bnfold.lint.flow import effects, loops
from bnfold.lint.flow.access import assign
from bnfold.lint.flow.calls import ContextManager
from bnfold.lint.flow.expressions import evaluate, run_branches
from bnfold.lint.flow.interpreter import Action, Interpreter, PathState
from bnfold.lint.flow.names import bind, imported_names
from bnfold.lint.flow.operations import as_default, derive, items_of, models_in, objects_in
from bnfold.lint.flow.results import forwards_in
from bnfold.lint.flow.trace import Event
from bnfold.lint.flow.values import (
    HELD_OUT_BATCH,
    NONE,
    Class,
    Constant,
    Container,
    Definition,
    Function,
    Object,
)
from bnfold.lint.naming import HELD_OUT, last_name, word_set, words, words_in

_RESULTS = word_set(
    "loss acc accuracy pred preds prediction predictions output outputs logits auc mse rmse"
)


def run(interp: Interpreter, body: list[ast.stmt]) -> None:
    for statement in body:
        if not interp.reachable:
            return
        interp.statements += 1
        handler = _HANDLERS.get(type(statement))
        if handler:
            handler(interp, statement)


def _expression(interp: Interpreter, node: ast.Expr) -> None:
    match node.value:
        case ast.Attribute(value=subject, attr="eval" | "train"):
            for model in objects_in([evaluate(interp, subject)], depth=1):
                event = Event(interp.site(node.value), model, subject, interp.stack, {})
                interp.trace.uncalled.append(event)
                effects.forget_modes(interp, [model])  # What follows is the same mistake.
        case ast.Call(func=ast.Attribute(attr="add_argument")):
            _add_argument(interp, node.value)
        case _:
            interp.discarded = node.value
            evaluate(interp, node.value)


def _add_argument(interp: Interpreter, call: ast.Call) -> None:
    """Keep an argparse option's default, which says what a usual run builds."""
    flags = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
    given = {k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)}
    name = given.get("dest") or max(flags, key=len, default="").lstrip("-").replace("-", "_")
    default = given.get("default")
    is_fixed = False
    if given.get("action") in ("store_true", "store_false"):
        if_passed = given["action"] == "store_true"
        is_fixed = default is if_passed  # Passing the flag changes nothing.
        if default is None:
            default = not if_passed
    if default is not None:
        interp.options[str(name)] = (default, is_fixed and name not in interp.options)


def _assign(interp: Interpreter, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is None:
        return
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    value = evaluate(interp, node.value)
    if interp.loops and _fetches_held_out_batch(node.value) and not forwards_in(value.tags):
        value = Object(frozenset({HELD_OUT_BATCH}))
    # A flag at the top of a script is there to be flipped, so neither side of it is dead code.
    is_flag = isinstance(value, Constant) and isinstance(value.value, (bool, str))
    if is_flag and interp.scope.parent is None and isinstance(targets[0], ast.Name):
        value = as_default(value)
    for target in targets:
        # `val_loss` is a validation result, while a bare `val` may mean "value".
        name = words(last_name(target))
        if value.tags and name & HELD_OUT and name & _RESULTS:
            for event in forwards_in(value.tags):
                event.held_out = True
        assign(interp, target, value)


def _fetches_held_out_batch(node: ast.expr) -> bool:
    """Whether this is a call such as `next(test_batches)`."""
    fetches = isinstance(node, ast.Call) and words(last_name(node)) & {"next", "batch", "tqdm"}
    return bool(fetches and words_in(node) & HELD_OUT)


def _augmented_assign(interp: Interpreter, node: ast.AugAssign) -> None:
    old = evaluate(interp, node.target)
    change = evaluate(interp, node.value)
    if isinstance(old, Container):
        for value in items_of(change):
            old.add(value)
    else:
        assign(interp, node.target, derive([old, change]))


def _if(interp: Interpreter, node: ast.If) -> None:
    before = interp.table
    body = node.body
    if interp.loops and loops.is_last_pass_test(interp.loops[-1], node.test):
        body = [*body, ast.Break()]
    run_branches(interp, node.test, lambda: run(interp, body), lambda: run(interp, node.orelse))
    if interp.loops and loops.is_periodic_test(interp.loops[-1], node.test):
        for model in interp.table.changed_since(before):
            for switch in interp.table.switches(model).keys() - before.switches(model).keys():
                switch.periodic_in = interp.loops[-1].node


def _run_each(interp: Interpreter, start: PathState, blocks: list[list[ast.stmt]]) -> None:
    """Run each block from the same state, and go on from the join of their ends."""
    ends = []
    for block in blocks:
        interp.restore(start.names, start.table)
        run(interp, block)
        ends.append(interp.snapshot())
    interp.merge(ends)


def _match(interp: Interpreter, node: ast.Match) -> None:
    evaluate(interp, node.subject)
    start = PathState(interp.scope.names, interp.table)
    _run_each(interp, start, [case.body for case in node.cases])


def _assert(interp: Interpreter, node: ast.Assert) -> None:
    match node.test:
        case ast.UnaryOp(op=ast.Not(), operand=ast.Attribute(value=model, attr="training")):
            effects.forget_modes(interp, objects_in([evaluate(interp, model)]))
        case ast.Constant(value=value) if not value:
            interp.reachable = False
        case _:
            evaluate(interp, node.test)


def _return(interp: Interpreter, node: ast.Return) -> None:
    frame = interp.frames[-1]
    frame.returned.append(evaluate(interp, node.value) if node.value else NONE)
    frame.tables_at_return.append(interp.table)
    interp.reachable = False


def _raise(interp: Interpreter, node: ast.Raise) -> None:
    interp.reachable = False


def _with(interp: Interpreter, node: ast.With | ast.AsyncWith) -> None:
    no_grad = interp.no_grad  # Evaluating `torch.no_grad()` sets this.
    managers: list[ContextManager] = []
    for item in node.items:
        value = evaluate(interp, item.context_expr)
        if isinstance(value, ContextManager):
            managers.append(value)
            interp.table = value.inside
            value = value.yielded
        elif isinstance(value, Object) and value.cls and not value.is_module:
            # Its `__enter__` is not followed, and may switch the models that it holds.
            effects.forget_modes(interp, models_in(value.attributes.values()))
        if item.optional_vars:
            assign(interp, item.optional_vars, value)
    earlier_returns = len(interp.frames[-1].tables_at_return)
    run(interp, node.body)
    interp.no_grad = no_grad

    def leave() -> None:
        for manager in reversed(managers):
            for model in manager.after.changed_since(manager.inside):
                interp.table = interp.table.assign(model, manager.after.switches(model))

    if managers:
        _on_every_exit(interp, earlier_returns, leave)


def _try(interp: Interpreter, node: ast.Try) -> None:
    earlier_returns = len(interp.frames[-1].tables_at_return)
    start = PathState(dict(interp.scope.names), interp.table)
    run(interp, node.body + node.orelse)
    # A handler starts from the end of the body: a failure half-way is no path to judge a mode by.
    end = interp.snapshot()
    _run_each(interp, end or start, [handler.body for handler in node.handlers])
    interp.merge([end, interp.snapshot()])
    if node.finalbody:
        _on_every_exit(interp, earlier_returns, lambda: run(interp, node.finalbody))


def _on_every_exit(interp: Interpreter, earlier_returns: int, clean_up: Action) -> None:
    """Apply `clean_up` to the path that goes on, and to those that returned inside the block."""
    tables = interp.frames[-1].tables_at_return
    goes_on = interp.snapshot()
    if tables[earlier_returns:] and not interp.over_budget:
        names = interp.scope.names
        interp.merge([PathState(dict(names), table) for table in tables[earlier_returns:]])
        del tables[earlier_returns:]
        clean_up()
        tables.append(interp.table)
    interp.merge([goes_on])
    if interp.reachable:
        clean_up()


def _define(interp: Interpreter, node: Definition | ast.ClassDef) -> None:
    scope = interp.scope
    value = Class(node, scope) if isinstance(node, ast.ClassDef) else Function(node, scope)
    interp.frames[-1].defined.append(value)
    bind(interp, node.name, value)


def _import(interp: Interpreter, node: ast.Import | ast.ImportFrom) -> None:
    for name, value in imported_names(interp.scope.source, node):
        if name == "*":
            interp.scope.star_imports.append(value)
        else:
            bind(interp, name, value)


def _declare(interp: Interpreter, node: ast.Global | ast.Nonlocal) -> None:
    scope = interp.scope
    home = scope.top
    if isinstance(node, ast.Nonlocal) and scope.parent:
        home = scope.parent
    scope.declared |= dict.fromkeys(node.names, home)


_HANDLERS: dict[type, Callable[..., None]] = {
    ast.Expr: _expression,
    ast.AugAssign: _augmented_assign,
    ast.If: _if,
    ast.Match: _match,
    ast.Assert: _assert,
    ast.Return: _return,
    ast.Raise: _raise,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), loops.run_loop),
    **dict.fromkeys((ast.Break, ast.Continue), loops.jump),
    **dict.fromkeys((ast.With, ast.AsyncWith), _with),
    **dict.fromkeys((ast.Try, ast.TryStar), _try),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), _define),
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _declare),
}
