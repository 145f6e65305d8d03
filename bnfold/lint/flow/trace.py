"""The trace: the events that the interpreter records, and that the rules read."""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import cached_property, lru_cache

from bnfold.lint.flow.modes import Mode, Switch, Switches
from bnfold.lint.flow.values import Function, Object, Risk, Value
from bnfold.lint.source import Site, walk

Stack = list[tuple[Function, Site | None]]  # The running functions, and where each was called.


class Loop:
    """One run of a loop or comprehension. `over` is its iterable, or the test of a `while`."""

    trains = False  # There is a backward pass somewhere inside.

    def __init__(self, node: ast.AST, over: ast.expr) -> None:
        self.node = node
        self.over = over


@lru_cache(maxsize=256)
def variables_assigned_in(loop: ast.AST) -> set[str]:
    names = [node for node in walk(loop) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


class Event:
    """Something that was done to a model, and the circumstances."""

    risk = Risk.UNKNOWN
    superseded = False  # Its entry point was run again, after a function that sets the model up.

    def __init__(
        self, site: Site, model: Object, subject: ast.expr, stack: Stack, switches: Switches
    ) -> None:
        self.site = site
        self.model = model
        self.subject = subject  # The model, as the code spells it.
        self.functions = [function for function, _ in stack]  # Outermost first.
        self.callers = [caller for _, caller in stack if caller]
        self.switches = switches
        self.modes = {switch.mode for switch in switches}
        self.risky_module = model  # The module in the model that `risk` comes from.


class Forward(Event):
    """A forward call. It is also the tag on its result, and so learns what became of that."""

    # The call.
    loops: tuple[Loop, ...] = ()
    no_grad = False
    input: Value | None = None
    synthetic_input = False
    held_out = False  # On validation or test data.
    earlier_backward_passes = 0
    earlier_edits = 0  # Of its model.
    added_child: Object | None = None  # Added after `eval()`. The event has this child's mode.

    # Its result.
    discarded = False  # The call is a statement of its own.
    used = False
    shape_read = False
    read_out = False  # Turned into numbers, labels or an array.
    drawn = False  # Shown or saved as a picture.
    feeds_loss = False  # Perhaps only as a target.
    backpropagated = False
    passed_to_opaque_code = False  # With its gradient.
    escapes = False  # Returned or stored, with its gradient, where an unknown caller can get it.
    fed_to_adversary = False
    compared_with: Forward | None = None  # Another call on the same input.

    # What followed.
    timed = False
    train_follows = False  # The code goes on to call `train()`, with no training in between.
    statistics_kept = False  # The model is then saved, or put in eval mode.
    stepped_in: frozenset[Switch] = frozenset()  # Its switches that held at the optimizer's step.
    has_own_optimizer = False  # That optimizer was given this model's parameters.


class Gradient:
    """The tag on a result from which gradients can still flow back to a forward call."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward


class Export(Event):
    exporter = ""
    result: Object


class FlagWrite(Event):
    """`model.training = False`."""

    eval_follows = False


class Save(Event):
    """`torch.save` of a whole model, which keeps its mode."""

    file = ""  # The name of the file, if it is a constant.


class Trace:
    def __init__(self) -> None:
        self.forwards: list[Forward] = []
        self.exports: list[Export] = []
        self.saves: list[Save] = []
        self.flag_writes: list[FlagWrite] = []
        self.uncalled: list[Event] = []  # `model.eval` without parentheses.
        self.backward_passes = 0
        self.optimizers = 0
        self.is_partial = False  # A quick pass left something out.
        self.lost_train_mode = False  # What it left out was given a trained model in train mode.

    # These are for the rules, which read a finished trace.

    @cached_property
    def forwards_by_root(self) -> defaultdict[Object, list[Forward]]:
        found = defaultdict(list)
        for event in self.forwards:
            found[event.model.root].append(event)
        return found

    def training_steps(self, model: Object) -> list[Forward]:
        """The calls to a model, or to any part of it, that reached `backward()`."""
        return [event for event in self.forwards_by_root[model.root] if event.backpropagated]

    @cached_property
    def saved_in_eval(self) -> bool:
        return any(Mode.EVAL in save.modes for save in self.saves)

    @cached_property
    def training_switches(self) -> set[Switch]:
        """The switches that were in force during some training step."""
        steps = [event for event in self.forwards if event.backpropagated]
        return {switch for step in steps for switch in step.switches}
