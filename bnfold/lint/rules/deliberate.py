"""Uses of train mode that are meant, though nothing is trained."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache

from bnfold.lint.flow.modes import Mode, Setting
from bnfold.lint.flow.relevance import is_test_file
from bnfold.lint.flow.trace import Event, Forward, Trace
from bnfold.lint.source import Site, walk
from bnfold.lint.vocabulary import DELIBERATE, Words, last_name, words, words_in


def is_deliberate(event: Forward, trace: Trace, purpose: Words, evaluates: bool) -> bool:
    switches = [setting for setting in event.modes if setting.mode is Mode.TRAIN]
    if purpose & DELIBERATE and not (
        switches and evaluates and _is_also_the_training_step(event, trace)
    ):
        return True
    if in_unit_test(event) and (event.made_up_input or not switches):
        return True
    if _repeats_one_input(event) and not event.timed and (switches or event.spread_taken):
        return True  # Monte Carlo dropout.
    if switches and not evaluates and (event.discarded or not event.used):
        return True  # Refreshing BatchNorm statistics.
    if event.statistics_kept and event.loops and not (event.used or evaluates or event.timed):
        return True
    if any(switch not in trace.trained_in for switch in switches) and _passes_over_training_data(
        event
    ):
        return True  # The same, with a result that is kept.
    return any(_is_explained(switch, trace) for switch in switches) or _asks_a_detector_for_losses(
        event
    )


def in_unit_test(event: Event) -> bool:
    """Whether the call is in a unit test, where fresh models are run only to check shapes."""
    entry = event.functions[0] if event.functions else None
    if entry is None or not entry.name.startswith("test"):
        return False
    if entry.owner and "Test" in entry.owner.node.name and "Tester" not in entry.owner.node.name:
        return True
    return (
        entry.scope.source.mentions("assert")
        and (not event.callers or event.callers[0].node.col_offset > 0)
        and (entry.name.startswith("test_") and not entry.scope.source.mentions("__main__"))
    )


def in_test_code(event: Event) -> bool:
    return in_unit_test(event) or is_test_file(
        (event.callers[0] if event.callers else event.site).source
    )


def samples_one_input(event: Forward) -> bool:
    """Whether a loop right around the call feeds it the same variables on every pass."""
    node = event.site.node
    if not (_repeats_one_input(event) and isinstance(node, ast.Call) and node.args):
        return False
    return all(isinstance(argument, ast.Name) for argument in node.args) and node in _nodes_in(
        event.loops[-1].node
    )


def is_asked_for(event: Forward, trace: Trace) -> bool:
    """Whether code that could have chosen eval mode chose train mode, and nothing is trained in it."""
    switches = [
        setting
        for setting in event.modes
        if setting.mode is Mode.TRAIN and setting not in trace.trained_in
    ]
    return any(switch.site and _is_one_of_two_choices(switch.site) for switch in switches)


def _is_one_of_two_choices(switch: Site) -> bool:
    call = switch.node
    if isinstance(call, ast.Call) and any(isinstance(argument, ast.Name) for argument in call.args):
        return True
    around = [node for node in walk(switch.source.tree) if isinstance(node, ast.If)]
    tests = [node for node in around if _calls_directly(node, lambda other: other is call)]
    # The other choice is the other side of that `if`, or another `if` on the same variable.
    same = [
        node for node in around for test in tests if _variable(node.test) == _variable(test.test)
    ]
    return any(_calls_directly(node, lambda other: last_name(other) == "eval") for node in same)


def _variable(test: ast.expr) -> str:
    subject = test.left if isinstance(test, ast.Compare) else getattr(test, "operand", test)
    return ast.unparse(subject)


def _calls_directly(branch: ast.If, is_wanted: Callable[[ast.expr], bool]) -> bool:
    sides = branch.body + branch.orelse
    return any(
        isinstance(statement, ast.Expr | ast.Assign) and is_wanted(statement.value)
        for statement in sides
    )


def _repeats_one_input(event: Forward) -> bool:
    loop = event.loops[-1] if event.loops else None
    if loop is None or loop.trains or last_name(loop.over) not in ("range", "trange"):
        return False
    # The loop may be in a caller, and then that caller's arguments are what changes.
    calls = {
        event.site.node,
        *(site.node for site in event.callers if site.node in _nodes_in(loop.node)),
    }
    fillers = _fillers_in(loop.node)
    for part in walk(*calls):
        if isinstance(part, ast.Name) and (
            part.id in loop.assigned or not fillers.get(part.id, calls) <= calls
        ):
            return False
        if isinstance(part, ast.Call) and last_name(part) == "next":
            return False
    return True


@lru_cache(maxsize=64)
def _nodes_in(loop: ast.AST) -> set[ast.AST]:
    return set(walk(loop))


@lru_cache(maxsize=64)
def _fillers_in(loop: ast.AST) -> dict[str, set[ast.expr | ast.stmt]]:
    """For each variable, the calls in a loop that may refill it, as `x.copy_(batch)` and `load(x, batch)` do."""
    fillers: dict[str, set[ast.expr | ast.stmt]] = {}
    for node in _nodes_in(loop):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and call.func.attr == "copy_":
                fillers.setdefault(last_name(call.func.value), set()).add(call)
            elif len(call.args) > 1 and isinstance(call.args[0], ast.Name):
                fillers.setdefault(call.args[0].id, set()).add(call)
    return fillers


def _is_also_the_training_step(event: Forward, trace: Trace) -> bool:
    """Whether training goes through the same call. Then its function's name says nothing about evaluation."""
    steps = trace.forwards_by_root[event.model.root]
    return any(step.backpropagated and step.site.node is event.site.node for step in steps)


def _passes_over_training_data(event: Forward) -> bool:
    return (
        bool(event.loops)
        and "train" in words_in(event.loops[-1].over)
        and event.grad_off
        and not event.read_out
    )


def _is_explained(switch: Setting, trace: Trace) -> bool:
    """A `train()` that no training uses, with a comment such as "keep dropout on"."""
    if switch.site is None or switch in trace.trained_in:
        return False
    line = switch.site.node.lineno
    lines = switch.site.source.lines[max(line - 2, 0) : line]
    return any(words(text.partition("#")[2]) & DELIBERATE for text in lines)


def _asks_a_detector_for_losses(event: Forward) -> bool:
    """Whether the call asks a detector for its losses, which it returns only in train mode."""
    node, root = event.site.node, event.model.root
    takes_targets = (
        isinstance(node, ast.Call) and len(node.args) == 2 and "targets" in words_in(node.args[1])
    )
    return takes_targets and (root.cls is None or "detection" in root.family)
