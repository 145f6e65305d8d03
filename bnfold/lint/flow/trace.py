"""The trace: the events that the linter's interpreter records for a file, and the rules read.

The interpreter is abstract, so no code really runs. An event is something that the code does to a
model (an `Object`), and the rules judge from it whether the model was in the right mode. A `Site`
is a place in a file, and a `Switch` is a `train()` or `eval()` call with its mode. Code is *in
view* if the interpreter has read it.

Every value has a set of tags, which pass to whatever is computed from it. The result of a forward
call has its event as a tag. The functions at the end take a value's tags, and note on those events
what became of it. That tells training, whose result reaches `backward()`, from inference.
"""

from __future__ import annotations

import ast
from functools import cached_property, lru_cache

from bnfold.lint.flow.modes import Mode, Switch, Switches
from bnfold.lint.flow.values import Function, Object, Risk, Tags, Text, Value
from bnfold.lint.naming import EVALUATION, HELD_OUT, TRAINING, Words, last_name, words, words_in
from bnfold.lint.source import Site, Source, walk

TYPE_CHECKING = False  # Importing `typing` would add a tenth to the linter's start-up time.
if TYPE_CHECKING:
    from typing import TypeVar

    Kind = TypeVar("Kind", bound="Event")

_LOOK_AHEAD = 64  # In events. The limit keeps the work of the rules linear.
_PICTURES = {"image", "images", "img", "grid", "imshow", "imsave", "sample", "samples"}


class Loop:
    """One run of a loop or comprehension. For a `while`, `iterable` holds its test."""

    has_backward = False  # There is a backward pass somewhere inside.

    def __init__(self, node: ast.AST, iterable: ast.expr) -> None:
        self.node = node
        self.iterable = iterable


@lru_cache(maxsize=256)
def variables_assigned_in(loop: ast.AST) -> set[str]:
    names = [node for node in walk(loop) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


class Event:
    """Something that was done to a model, and the circumstances."""

    switches: Switches  # The `train()` and `eval()` calls that may be in force.
    functions: list[Function]  # Those that are running, outermost first.
    callers: list[Site]  # Where they were called. The outermost may have no caller in view.
    loops: tuple[Loop, ...]
    risk = Risk.UNKNOWN  # How surely a layer that depends on the mode runs.

    def __init__(self, trace: Trace, site: Site, model: Object, model_syntax: ast.expr) -> None:
        self.trace = trace
        self.site = site
        self.model = model
        self.model_syntax = model_syntax  # The model, as the code spells it.
        self.risky_module = model  # The module in the model that `risk` comes from.
        self.index = len(trace.events)
        self.earlier_backward_passes = trace.backward_passes
        self.child_edits_before = model.root.child_edits  # How often a child was added or replaced.

    @cached_property
    def modes(self) -> set[Mode]:
        return {switch.mode for switch in self.switches}

    @property
    def mode_not_set_here(self) -> bool:
        """Whether the model came from elsewhere, and nothing in view has set its mode."""
        return self.modes == {Mode.NOT_SET_HERE}

    @property
    def train_calls(self) -> list[Switch]:
        return [switch for switch in self.switches if switch.mode is Mode.TRAIN]

    @cached_property
    def root(self) -> Object:
        """The whole model of which `model` is a part. Ask only when the trace is finished."""
        return self.model.root

    @property
    def next_events(self) -> list[Event]:
        """The next few events, as far as they concern the same whole model."""
        events = self.trace.events[self.index + 1 : self.index + _LOOK_AHEAD]
        return [event for event in events if event.root is self.root]

    @property
    def name_words(self) -> Words:
        """The words in the model's names."""
        return words(last_name(self.model_syntax)) | words(self.root.name)

    @cached_property
    def function_words(self) -> Words:
        """The words in the names of the running functions, and of the innermost one's class."""
        names = [function.name for function in self.functions]
        if self.functions and self.functions[-1].owner:
            names.append(self.functions[-1].owner.name)
        return words(" ".join(names))


class Forward(Event):
    """A forward call."""

    no_grad = False
    input: Value | None = None
    dummy_input = False  # Made by `torch.rand` or the like.
    held_out = False  # On validation or test data.
    cause: Text = ()  # Why it is in train mode, if a layer was added after `eval()`.

    # What became of its result.
    result_discarded = False  # The call is a statement of its own.
    result_used = False  # Printing it, or reading its shape, does not count.
    shape_read = False
    became_numbers = False  # Turned into numbers, labels or an array.
    shown_as_picture = False  # As with `imshow` or `save_image`.
    feeds_loss = False  # Perhaps only as a target.
    backpropagated = False
    passed_to_opaque_code = False  # With its gradient.
    escapes = False  # Returned or stored, with its gradient, where an unknown caller can get it.
    fed_to_adversary = False  # Given to the discriminator of a GAN.
    compared_with: Forward | None = None  # Another call on the same input.
    timed = False  # It lies between two readings of a clock.
    # Those of its switches that were still in force at the `optimizer.step()` after it.
    switches_at_step: frozenset[Switch] = frozenset()
    optimizer_has_its_parameters = False  # Not just those of another part of the model.

    @cached_property
    def training_steps(self) -> list[Forward]:
        """The calls to the same whole model that reached `backward()`."""
        return [call for call in self.trace.calls_by_root[self.root] if call.backpropagated]

    @property
    def is_trained(self) -> bool:
        return bool(self.training_steps) or self.root.updated_by_optimizer

    @property
    def in_training_loop(self) -> bool:
        return any(loop.has_backward for loop in self.loops)

    @cached_property
    def named_as_evaluation(self) -> bool:
        """Whether the name of a running function, or of the data, says so."""
        for function in self.functions:
            if words(function.name) & EVALUATION and not words(function.name) & TRAINING:
                return True
        data: list[ast.AST] = [loop.iterable for loop in self.loops]
        for site in (self.site, *self.callers[-2:]):
            if isinstance(site.node, ast.Call):
                data += [*site.node.args, *site.node.keywords]
        return self.held_out or bool(words_in(*data) & HELD_OUT)


class ModeChange(Event):
    """`model.train()` or `model.eval()`. Its `modes` holds the new mode."""


class UncalledMethod(Event):
    """`model.eval` or `model.train` as a statement, without parentheses."""


class FlagWrite(Event):
    """`model.training = False`."""


class UnfollowedCall(Event):
    """Code that was not followed got a model, and may have run or switched it."""


class Export(Event):
    """`result = torch.jit.trace(model, x)` or the like. `exporter` is that function's name."""

    exporter = ""
    result: Object


class Save(Event):
    """`torch.save` of a model or its weights."""

    pickled_to: str | None = None  # For a whole model, the file's name, or "" if that is unknown.


class Trace:
    """What the file `source` does to models, in the order of the interpreter's run."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.events: list[Event] = []
        self.backward_passes = 0
        self.optimizers = 0
        self.skipped_something = False  # A quick first pass skipped code; a full pass may follow.

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    @cached_property
    def calls_by_root(self) -> dict[Object, list[Forward]]:
        """The forward calls to each whole model."""
        calls: dict[Object, list[Forward]] = {}
        for event in self.of(Forward):
            calls.setdefault(event.root, []).append(event)
        return calls

    @cached_property
    def whole_model_saves(self) -> list[Save]:
        return [save for save in self.of(Save) if save.pickled_to is not None]

    @cached_property
    def pickles_in_eval_mode(self) -> bool:
        return any(Mode.EVAL in save.modes for save in self.whole_model_saves)


class Gradient:
    """The tag on a result from which gradients can still flow back to a forward call."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward


class Weights:
    """The tag on a model's parameters, and so on an optimizer that was given them."""

    def __init__(self, model: Object) -> None:
        self.model = model


def forwards_in(tags: Tags) -> list[Forward]:
    return [tag for tag in tags if isinstance(tag, Forward)]


def forwards_with_gradient(tags: Tags) -> list[Forward]:
    return [tag.forward for tag in tags if isinstance(tag, Gradient)]


def owners_of_weights(tags: Tags) -> list[Object]:
    return [tag.model for tag in tags if isinstance(tag, Weights)]


def detach(tags: Tags) -> Tags:
    return frozenset(tag for tag in tags if not isinstance(tag, (Gradient, Weights)))


def note_use(tags: Tags, callee: str = "") -> None:
    """Note that the value goes into a computation, or into the function named `callee`."""
    for event in forwards_in(tags):
        event.result_used = True
        event.shown_as_picture |= bool(words(callee) & _PICTURES)


def note_became_numbers(tags: Tags) -> Object:
    """The value goes through `item()`, `argmax()` or the like. The result has no gradient."""
    for event in forwards_in(tags):
        event.result_used = event.became_numbers = True
    return Object(detach(tags))


def note_shape_read(tags: Tags) -> Object:
    for event in forwards_in(tags):
        event.shape_read = True
    return Object()


def note_opaque_use(tags: Tags, callee: str = "") -> None:
    """The value goes to code that the linter has not read, which may call `backward()` on it."""
    note_use(tags, callee)
    for event in forwards_with_gradient(tags):
        event.passed_to_opaque_code = True


def note_escape(tags: Tags) -> None:
    """The value is returned or stored, so code that is not in view may train on it."""
    note_use(tags)
    for event in forwards_with_gradient(tags):
        event.escapes = True


def note_comparison(left: Value, right: Value) -> None:
    """Pair up two calls on one input whose results are subtracted or compared."""
    for first in forwards_in(left.tags - right.tags):
        for second in forwards_in(right.tags - left.tags):
            if first.input is second.input:
                first.compared_with = second
                second.compared_with = first
