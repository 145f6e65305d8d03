"""Run loops. Every loop is taken to run, and runs twice if its first pass changed a mode.

The second pass is what shows that `validate()` leaves the next epoch's training in eval mode.
"""

import ast
import re

from bnfold.lint.flow.access import assign, element
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.trace import Loop, variables_assigned_in
from bnfold.lint.flow.values import Constant, Container, Object, Value
from bnfold.lint.naming import last_name

_MAX_UNROLLED = 4
AnyLoop = ast.For | ast.AsyncFor | ast.While


def run_loop(interp: Interpreter, node: AnyLoop) -> None:
    loop = Loop(node, node.test if isinstance(node, ast.While) else node.iter)
    iterable = interp.evaluate(loop.over)
    for name, value in interp.scope.names.items():
        if isinstance(value, Constant) and name in variables_assigned_in(node):
            interp.scope.names[name] = Object()  # A counter is not a constant.

    frame = interp.frames[-1]
    outer = interp.loops, frame.breaks, frame.continues
    breaks = frame.breaks = []
    interp.loops += (loop,)
    if isinstance(iterable, Container) and _can_unroll(interp, iterable):
        for value in list(iterable.values):
            _run_pass(interp, node, value)
            if interp.over_budget:
                break
    else:
        before = interp.table
        allocated = len(interp.allocated)
        _run_pass(interp, node, element(iterable))
        new = interp.allocated_since(allocated)
        changed = interp.table.changed_since(before)
        if any(new.isdisjoint(model.ancestry()) for model in changed) and not interp.over_budget:
            _run_pass(interp, node, element(iterable))
    interp.loops, frame.breaks, frame.continues = outer

    interp.run(node.orelse)
    if breaks and isinstance(node, ast.While) and isinstance(node.test, ast.Constant):
        interp.reachable = False  # `while True` ends only at a `break`.
    interp.merge([interp.snapshot(), *breaks])


def _can_unroll(interp: Interpreter, items: Container) -> bool:
    """Whether to run a loop item by item, as for `for phase in ("train", "val")`."""
    is_short = items.exact and items.keys is None and 0 < len(items.values) <= _MAX_UNROLLED
    return is_short and not interp.over_budget and not interp.constructing


def _run_pass(interp: Interpreter, node: AnyLoop, item: Value) -> None:
    if not interp.reachable:
        return
    frame = interp.frames[-1]
    frame.continues = []
    if not isinstance(node, ast.While):
        assign(interp, node.target, item)
    interp.run(node.body)
    if frame.continues:
        interp.merge([interp.snapshot(), *frame.continues])
    interp.table = interp.table.without_guards()


def jump(interp: Interpreter, node: ast.Break | ast.Continue) -> None:
    frame = interp.frames[-1]
    paths = frame.breaks if isinstance(node, ast.Break) else frame.continues
    paths.append(interp.snapshot())
    interp.reachable = False


def is_last_pass_test(loop: Loop, test: ast.expr) -> bool:
    """Whether this is `epoch == epochs - 1` in `for epoch in range(epochs)`, or the like."""
    match loop.node, test:
        case (
            ast.For(target=counter, iter=ast.Call(func=ast.Name(id="range"), args=[_, *_] as args)),
            ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]),
        ):
            stop = args[:2][-1]
            return _without_offset(left, right) == _without_offset(counter, stop)
    return False


def _without_offset(*nodes: ast.expr) -> list[str]:
    return [re.sub(r" [+-] 1$", "", ast.unparse(node)) for node in nodes]


def is_periodic_test(loop: Loop, test: ast.expr) -> bool:
    """Whether this is `step % 100 == 0`, which seldom holds on the loop's last pass.

    `(epoch + 1) % 10 == 0` does not count, since the period tends to divide the number of epochs.
    """
    match test:
        case ast.Compare(left=ast.BinOp(step, ast.Mod(), ast.Constant(period)), ops=[ast.Eq()]):
            if period == 1 or not isinstance(loop.over, ast.Call):
                return False
            counts_from_zero = last_name(loop.over) == "range" and len(loop.over.args) == 1
            if counts_from_zero and not isinstance(loop.over.args[0], ast.BinOp):
                return isinstance(step, ast.Name) and ast.unparse(test).endswith("== 0")
            return last_name(loop.over) == "enumerate"
    return False
