"""What the interpreter saw. The rules read this and nothing else."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property, lru_cache

from bnfold.lint.flow.modes import Hazard, Mode, Possible, Setting
from bnfold.lint.flow.values import Function, Risk, Tags, Thing, Value
from bnfold.lint.source import Site, walk


class Loop:
    """One run of a loop or comprehension."""

    def __init__(self, node: ast.AST, over: ast.expr) -> None:
        self.node = node
        self.over = over
        self.trains = False  # There is a backward pass somewhere inside.

    @property
    def assigned(self) -> set[str]:
        return _assigned_in(self.node)


@lru_cache(maxsize=256)
def _assigned_in(loop: ast.AST) -> set[str]:
    return {
        node.id
        for node in walk(loop)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


class Event:
    """Something done to a model, and the circumstances."""

    withdrawn = False  # Its function was run again, from a better starting state.

    def __init__(
        self,
        site: Site,
        model: Thing,
        subject: ast.expr,
        stack: list[tuple[Function, Site | None]],
        modes: Possible,
    ) -> None:
        self.site = site
        self.model = model
        self.subject = subject  # The model, as the code spells it.
        self.functions = [function for function, _ in stack]
        self.callers = [caller for _, caller in stack if caller]
        self.modes = modes
        self.hazard = Hazard(Risk.UNKNOWN, model)

    @property
    def risk(self) -> Risk:
        return self.hazard.risk


class Forward(Event):
    """A forward call. It is also the tag on its result, and learns here what became of that result."""

    loops: tuple[Loop, ...] = ()
    grad_off = False
    made_up_input = False
    discarded = False
    held_out = False

    used = False
    shape_read = False
    read_out = False  # Turned into numbers, labels or an array.
    spread_taken = False
    drawn = False
    timed = False
    feeds_loss = False  # Perhaps only as a target.
    backpropagated = False
    handed_over = False  # Given, with its graph, to code that is not in view.
    outlives_entry = (
        False  # Returned or stored, with its graph, where a caller that is not in view can get it.
    )
    judged_by_adversary = False
    stepped_in: frozenset[Setting] = (
        frozenset()
    )  # Its settings that still held when an optimizer took a step.
    optimizer_known = False
    passes_before = 0  # Backward passes up to this call.
    train_follows = False  # Its function goes on to call `train()`, with no training in between.
    statistics_kept = False
    late_part: Thing | None = None
    rewrites = 0  # Of its model, up to this call.
    fed: Value | None = None
    compared_with: Forward | None = (
        None  # Another call on the same input, whose result this one is set against.
    )


class Graph:
    """The tag on a result that gradients can still flow back from."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward


class Export(Event):
    exporter = ""
    result: Thing | None = None


class FlagWrite(Event):
    """`model.training = False`, or True."""

    value = False
    made_good = False  # A real `eval()` or `train()` goes with it.


class Save(Event):
    """`torch.save` of a whole model, which keeps its mode."""

    file = ""  # The name of the file, if it is a constant.


class Trace:
    def __init__(self) -> None:
        self.saves: list[Save] = []
        self.forwards: list[Forward] = []
        self.exports: list[Export] = []
        self.uncalled: list[Event] = []
        self.flag_writes: list[FlagWrite] = []
        self.is_outline = False  # The insides of some module were left out.
        self.lost_train_mode = False  # Code that was not followed got a model in train mode.
        self.backward_passes = 0
        self.optimizers = 0
        self.other_effects = 0  # Loads, stores of a model, optimizer steps and clock readings.

    # These are for the rules, which read a finished trace.

    @cached_property
    def forwards_by_root(self) -> dict[Thing | None, list[Forward]]:
        found: dict[Thing | None, list[Forward]] = {}
        for event in self.forwards:
            found.setdefault(event.model.root, []).append(event)
        return found

    @cached_property
    def saved_in_eval(self) -> bool:
        return any(setting.mode is Mode.EVAL for save in self.saves for setting in save.modes)

    @cached_property
    def trained_in(self) -> set[Setting]:
        return {
            setting for event in self.forwards if event.backpropagated for setting in event.modes
        }


def forwards_in(tags: Tags) -> Iterator[Forward]:
    return (tag for tag in tags if isinstance(tag, Forward))


def graphs_in(tags: Tags) -> Iterator[Forward]:
    return (tag.forward for tag in tags if isinstance(tag, Graph))
