"""Run statements along every path."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache

from bnfold.lint.flow import effects
from bnfold.lint.flow.access import assign
from bnfold.lint.flow.calls import Context
from bnfold.lint.flow.expressions import evaluate, fork
from bnfold.lint.flow.loops import holds_on_last_pass, jump, run_loop, seldom_holds_on_last_pass
from bnfold.lint.flow.machine import Machine, Path
from bnfold.lint.flow.names import bind, find_method, imported_names
from bnfold.lint.flow.operations import derive, soften, things_in
from bnfold.lint.flow.options import note_option
from bnfold.lint.flow.trace import Event, forwards_in
from bnfold.lint.flow.values import (
    HELD_BACK,
    NONE,
    Class,
    Constant,
    Definition,
    Function,
    Items,
    Thing,
    Value,
)
from bnfold.lint.vocabulary import HELD_OUT, RESULTS, last_name, words, words_in


def run(machine: Machine, body: list[ast.stmt]) -> None:
    for statement in body:
        if not machine.alive:
            return
        machine.steps += 1
        if handler := _HANDLERS.get(type(statement)):
            handler(machine, statement)


def _expression(machine: Machine, node: ast.Expr) -> None:
    if isinstance(node.value, ast.Attribute) and node.value.attr in ("eval", "train"):
        for model in things_in([evaluate(machine, node.value.value)], depth=1):
            event = Event(
                machine.site(node.value),
                model,
                node.value.value,
                machine.stack,
                machine.modes.of(model),
            )
            machine.trace.uncalled.append(event)
            effects.lose_track(machine, [model])  # What follows from it is the same mistake.
        return
    if isinstance(node.value, ast.Call) and getattr(node.value.func, "attr", "") == "add_argument":
        note_option(machine, node.value)
        return
    machine.discarded = node.value
    evaluate(machine, node.value)


def _assign(machine: Machine, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is None:
        return
    value = evaluate(machine, node.value)
    if machine.loops and _fetches_held_out_batch(node.value, value):
        value = Thing(frozenset({HELD_BACK}))
    # A switch at the top of a script is there to be flipped, so neither side of it is dead code.
    is_switch = (
        machine.scope.parent is None
        and isinstance(value, Constant)
        and isinstance(value.value, bool | str)
    )
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        if value.tags and _names_a_held_out_result(target):
            for event in forwards_in(value.tags):
                event.held_out = True
        assign(
            machine, target, soften(value) if is_switch and isinstance(target, ast.Name) else value
        )


def _names_a_held_out_result(target: ast.expr) -> bool:
    """Whether a name suggests a validation result, as `val_loss` does. A bare `val` may mean "value"."""
    found = words(last_name(target))
    return bool(found & HELD_OUT and found & RESULTS)


def _fetches_held_out_batch(node: ast.expr, value: Value) -> bool:
    """Whether this takes a batch of validation or test data, as `x, y = next(test_batches)` does."""
    if not _reads_held_out_data(node) or (
        isinstance(value, Thing) and (value.is_module or value.cls)
    ):
        return False
    return not any(forwards_in(value.tags))


@lru_cache(maxsize=4096)
def _reads_held_out_data(node: ast.expr) -> bool:
    fetches = isinstance(node, ast.Call) and words(last_name(node)) & {"next", "batch", "tqdm"}
    return bool(fetches and words_in(node) & HELD_OUT)


def _augmented(machine: Machine, node: ast.AugAssign) -> None:
    old, change = evaluate(machine, node.target), evaluate(machine, node.value)
    if isinstance(old, Items):
        for value in change.values if isinstance(change, Items) else [change]:
            old.add(value)
    else:
        assign(machine, node.target, derive([old, change]))


def _if(machine: Machine, node: ast.If) -> None:
    body = [*node.body, ast.Break()] if holds_on_last_pass(machine, node.test) else node.body
    before = machine.modes
    fork(machine, node.test, lambda: run(machine, body), lambda: run(machine, node.orelse))
    if machine.modes is not before and seldom_holds_on_last_pass(machine, node.test):
        for model in machine.modes.changed_since(before):
            for setting in machine.modes.of(model).keys() - before.of(model).keys():
                setting.now_and_then_in = machine.loops[-1].node


def _match(machine: Machine, node: ast.Match) -> None:
    evaluate(machine, node.subject)
    names, modes, ends = machine.scope.names, machine.modes, []
    for case in node.cases:
        machine.resume([Path(dict(names), modes)])
        run(machine, case.body)
        ends.append(machine.snapshot())
    machine.resume(ends)


def _assert(machine: Machine, node: ast.Assert) -> None:
    test = node.test
    if (
        isinstance(test, ast.UnaryOp)
        and isinstance(test.operand, ast.Attribute)
        and test.operand.attr == "training"
    ):
        effects.lose_track(machine, things_in([evaluate(machine, test.operand.value)]))
    elif isinstance(test, ast.Constant) and not test.value:
        machine.alive = False
    else:
        evaluate(machine, test)


def _return(machine: Machine, node: ast.Return) -> None:
    frame = machine.frames[-1]
    value = evaluate(machine, node.value) if node.value else NONE
    frame.results.append(value)
    frame.exits.append(machine.modes)
    machine.alive = False


def _raise(machine: Machine, node: ast.Raise) -> None:
    machine.alive = False


def _with(machine: Machine, node: ast.With | ast.AsyncWith) -> None:
    grad_off, contexts = machine.grad_off, []
    for entry in node.items:
        value = evaluate(machine, entry.context_expr)
        if isinstance(value, Context):
            contexts.append(value)
            machine.modes, value = value.inside, value.value
        elif (
            isinstance(value, Thing) and value.cls and find_method(machine, value.cls, "__enter__")
        ):
            effects.lose_track(machine, effects.models_in([*value.attributes.values()]))
        if entry.optional_vars:
            assign(machine, entry.optional_vars, value)
    exits = len(machine.frames[-1].exits)
    run(machine, node.body)
    machine.grad_off = grad_off
    if contexts:
        _on_every_way_out(machine, exits, lambda: _leave(machine, contexts))


def _leave(machine: Machine, contexts: list[Context]) -> None:
    for context in reversed(contexts):
        for model in context.after.changed_since(context.inside):
            machine.modes = machine.modes.assign(model, context.after.of(model))


def _try(machine: Machine, node: ast.Try) -> None:
    exits, start = len(machine.frames[-1].exits), machine.snapshot()
    run(machine, node.body + node.orelse)
    ends = [machine.snapshot()]
    # A handler starts from the end of the body: a failure half-way is not the path to judge the mode by.
    if failed := ends[0] or start:
        for handler in node.handlers:
            machine.resume([Path(dict(failed.names), failed.modes)])
            run(machine, handler.body)
            ends.append(machine.snapshot())
    machine.resume(ends)
    if node.finalbody:
        _on_every_way_out(machine, exits, lambda: run(machine, node.finalbody))


def _on_every_way_out(machine: Machine, first_exit: int, clean_up: Callable[[], None]) -> None:
    """Apply `clean_up` to the path that goes on, and to the returns since `first_exit`."""
    frame, goes_on = machine.frames[-1], machine.snapshot()
    if (returns := frame.exits[first_exit:]) and not machine.tired:
        del frame.exits[first_exit:]
        machine.resume([Path(dict(machine.scope.names), modes) for modes in returns])
        clean_up()
        frame.exits.append(machine.modes)
    machine.resume([goes_on])
    if machine.alive:
        clean_up()


def _define(machine: Machine, node: Definition | ast.ClassDef) -> None:
    value = (
        Class(node, machine.scope)
        if isinstance(node, ast.ClassDef)
        else Function(node, machine.scope)
    )
    machine.frames[-1].defined.append(value)
    bind(machine, node.name, value)


def _import(machine: Machine, node: ast.Import | ast.ImportFrom) -> None:
    for name, imported in imported_names(machine.scope.source, node):
        if name == "*":
            machine.scope.stars.append(imported)
        else:
            bind(machine, name, imported)


def _declare(machine: Machine, node: ast.Global | ast.Nonlocal) -> None:
    scope = machine.scope
    home = scope.top if isinstance(node, ast.Global) else scope.parent or scope
    scope.outer |= dict.fromkeys(node.names, home)


_HANDLERS: dict[type, Callable[..., None]] = {
    ast.Expr: _expression,
    ast.AugAssign: _augmented,
    ast.If: _if,
    ast.Match: _match,
    ast.Assert: _assert,
    ast.Return: _return,
    ast.Raise: _raise,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), _assign),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), run_loop),
    **dict.fromkeys((ast.Break, ast.Continue), jump),
    **dict.fromkeys((ast.With, ast.AsyncWith), _with),
    **dict.fromkeys((ast.Try, ast.TryStar), _try),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), _define),
    **dict.fromkeys((ast.Import, ast.ImportFrom), _import),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _declare),
}
