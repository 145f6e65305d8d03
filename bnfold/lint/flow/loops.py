"""Run loops, with what one pass leaves behind for the next."""

from __future__ import annotations

import ast
import re

from bnfold.lint.flow.access import assign, element
from bnfold.lint.flow.machine import Machine, Path
from bnfold.lint.flow.modes import Modes
from bnfold.lint.flow.trace import Loop
from bnfold.lint.flow.values import Constant, Items, Thing, Value
from bnfold.lint.vocabulary import last_name

_MAX_UNROLLED = 4
AnyLoop = ast.For | ast.AsyncFor | ast.While


def run_loop(machine: Machine, node: AnyLoop) -> None:
    """Every loop is taken to run. A second pass shows what the first left behind, if it changed any mode."""
    frame, outer = machine.frames[-1], machine.loops
    loop = Loop(node, node.test if isinstance(node, ast.While) else node.iter)
    over = machine.evaluate(loop.over)
    for name, value in machine.scope.names.items():
        if isinstance(value, Constant) and name in loop.assigned:
            machine.scope.names[name] = Thing()
    saved = frame.breaks, frame.continues
    frame.breaks, machine.loops = [], (*outer, loop)
    if isinstance(over, Items) and _worth_unrolling(machine, over):
        for value in list(over.values):
            _pass(machine, node, value)
            if machine.tired:
                break
    else:
        before, born = machine.modes, len(machine.born)
        _pass(machine, node, element(over))
        if not machine.tired and _older_model_changed(machine, before, born):
            _pass(machine, node, element(over))
    breaks, (frame.breaks, frame.continues), machine.loops = frame.breaks, saved, outer
    machine.run(node.orelse)
    endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and breaks
    machine.resume([None if endless else machine.snapshot(), *breaks])


def _worth_unrolling(machine: Machine, items: Items) -> bool:
    """Whether to run a loop item by item, as for `for phase in ("train", "val")`."""
    is_short = items.exact and items.keys is None and 0 < len(items.values) <= _MAX_UNROLLED
    return is_short and not machine.tired and not machine.building


def _older_model_changed(machine: Machine, before: Modes, born: int) -> bool:
    changed = machine.modes.changed_since(before)
    young = set(machine.born[born:]) if changed else set()
    return any(young.isdisjoint(model.with_owners()) for model in changed)


def _pass(machine: Machine, node: AnyLoop, value: Value) -> None:
    if not machine.alive:
        return
    frame = machine.frames[-1]
    frame.continues = []
    if not isinstance(node, ast.While):
        assign(machine, node.target, value)
    machine.run(node.body)
    if frame.continues:
        machine.resume([machine.snapshot(), *frame.continues])
    machine.modes = machine.modes.without_guards()


def holds_on_last_pass(machine: Machine, test: ast.expr) -> bool:
    """Whether a test is true on a loop's last pass, as `epoch == epochs - 1` is in `range(epochs)`."""
    loop = machine.loops[-1] if machine.loops else None
    if not (
        loop
        and isinstance(loop.over, ast.Call)
        and loop.over.args
        and last_name(loop.over) == "range"
    ):
        return False
    if not (
        isinstance(test, ast.Compare)
        and isinstance(test.ops[0], ast.Eq)
        and isinstance(loop.node, ast.For)
    ):
        return False
    sides = [_without_offset(node) for node in (test.left, test.comparators[0])]
    return sides == [_without_offset(loop.node.target), _without_offset(loop.over.args[:2][-1])]


def seldom_holds_on_last_pass(machine: Machine, test: ast.expr) -> bool:
    """Whether a test is `step % n == 0`. One that counts epochs from 1 is left out, as n tends to divide them."""
    if not (machine.loops and isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    if not (isinstance(test.left, ast.BinOp) and isinstance(test.left.op, ast.Mod)):
        return False
    over, period = machine.loops[-1].over, test.left.right
    if not (isinstance(period, ast.Constant) and period.value != 1 and isinstance(over, ast.Call)):
        return False
    from_zero = len(over.args) == 1 and isinstance(
        over.args[0], ast.Name | ast.Attribute | ast.Constant
    )
    is_plain = (
        isinstance(test.left.left, ast.Name) and getattr(test.comparators[0], "value", None) == 0
    )
    return last_name(over) == "enumerate" or (last_name(over) == "range" and from_zero and is_plain)


def _without_offset(node: ast.expr) -> str:
    return re.sub(r" [+-] 1$", "", ast.unparse(node))


def jump(machine: Machine, node: ast.Break | ast.Continue) -> None:
    frame = machine.frames[-1]
    paths = frame.breaks if isinstance(node, ast.Break) else frame.continues
    paths.append(Path(dict(machine.scope.names), machine.modes))
    machine.alive = False
