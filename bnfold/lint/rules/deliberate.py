"""Uses of train mode that are meant, though nothing is trained. BNF001 passes over them."""

import ast
from functools import lru_cache

from bnfold.lint.flow.modes import Switch
from bnfold.lint.flow.trace import Forward, variables_assigned_in
from bnfold.lint.naming import DELIBERATE, last_name, words, words_in
from bnfold.lint.rules.context import Context
from bnfold.lint.rules.evidence import in_unit_test
from bnfold.lint.source import Site, walk


def is_deliberate(context: Context) -> bool:
    event = context.event
    # The name of a function such as `adapt` says nothing if training goes through it too.
    is_also_a_step = any(step.site.node is event.site.node for step in context.training_steps)
    if context.purpose & DELIBERATE and not (context.is_evaluation and is_also_a_step):
        return True
    if in_unit_test(event) and (event.synthetic_input or not context.train_calls):
        return True
    if context.train_calls and repeats_one_input(event) and not event.timed:
        return True  # Monte Carlo dropout.
    if _refreshes_statistics(context) or _asks_a_detector_for_losses(event):
        return True
    return any(_has_explaining_comment(site) for site in _train_calls_without_training(context))


def _train_calls_without_training(context: Context) -> list[Site]:
    """The `train()` calls in force that no training step uses, so they must serve this call."""
    used: set[Switch] = context.trace.training_switches
    return [switch.site for switch in context.train_calls if switch.site and switch not in used]


def _refreshes_statistics(context: Context) -> bool:
    """Whether the call is there only to update BatchNorm's running statistics."""
    event = context.event
    if not event.used and not context.is_evaluation:
        is_kept = event.statistics_kept and event.loops and not event.timed
        if context.train_calls or is_kept:
            return True
    over_training_data = bool(event.loops) and "train" in words_in(event.loops[-1].over)
    is_silent = event.no_grad and not event.read_out
    return over_training_data and is_silent and bool(_train_calls_without_training(context))


def _has_explaining_comment(site: Site) -> bool:
    """Whether a comment such as "keep dropout on" stands on this line or the one above."""
    lines = site.source.lines[max(site.node.lineno - 2, 0) : site.node.lineno]
    return any(words(line.partition("#")[2]) & DELIBERATE for line in lines)


def _asks_a_detector_for_losses(event: Forward) -> bool:
    """`model(images, targets)`: torchvision's detectors return their losses only in train mode."""
    match event.site.node:
        case ast.Call(args=[_, second]):
            return "targets" in words_in(second) and event.model.root.cls is None
    return False


def repeats_one_input(event: Forward) -> bool:
    """Whether the call is in a loop such as `for _ in range(n)` that never changes its input."""
    if not event.loops:
        return False
    loop = event.loops[-1]
    if loop.trains or last_name(loop.over) not in ("range", "trange"):
        return False
    # The loop may be in a caller, and then that caller's arguments are what would change.
    calls = {event.site.node} | {site.node for site in event.callers} & _nodes_in(loop.node)
    changed = variables_assigned_in(loop.node) | {"next"}
    changed |= {name for call, name in _in_place_calls(loop.node) if call not in calls}
    return not any(isinstance(node, ast.Name) and node.id in changed for node in walk(*calls))


@lru_cache(maxsize=64)
def _nodes_in(loop: ast.AST) -> set[ast.AST]:
    return set(walk(loop))


@lru_cache(maxsize=64)
def _in_place_calls(loop: ast.AST) -> list[tuple[ast.AST, str]]:
    """The calls that may refill a variable, as `x.copy_(batch)` and `load(x, batch)` do."""
    found: list[tuple[ast.AST, str]] = []
    for node in _nodes_in(loop):
        match node:
            case ast.Expr(ast.Call(func=ast.Attribute(tensor, "copy_")) as call):
                found.append((call, last_name(tensor)))
            case ast.Expr(ast.Call(args=[ast.Name(id=name), _, *_]) as call):
                found.append((call, name))
    return found


def train_mode_is_an_option(context: Context) -> bool:
    """Whether the code chose train mode where an argument could have made it choose eval mode."""
    for site in _train_calls_without_training(context):
        if any(isinstance(argument, ast.Name) for argument in getattr(site.node, "args", ())):
            return True  # `model.train(flag)`
        tested: dict[ast.AST, str] = {}  # For each call right under an `if`, the tested variable.
        for branch in walk(site.source.tree):
            if isinstance(branch, ast.If):
                variable = getattr(
                    branch.test, "left", getattr(branch.test, "operand", branch.test)
                )
                for statement in branch.body + branch.orelse:
                    if isinstance(statement, (ast.Expr, ast.Assign)):
                        tested[statement.value] = site.source.segment(variable)
        calls_to_eval = [call for call in tested if last_name(call) == "eval"]
        if any(tested[call] == tested.get(site.node) for call in calls_to_eval):
            return True
    return False
