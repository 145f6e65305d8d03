"""Tell a mistake from a deliberate use. The run gives the facts, and the source says what they are for."""

import ast
import re
from collections.abc import Iterable

from bnfold.watch.record import Frame, InTrainMode, Record, Stack, TrainedInEvalMode
from bnfold.watch.sources import Sources

_EVALUATION = {
    "val",
    "valid",
    "validate",
    "validation",
    "test",
    "testing",
    "eval",
    "evaluate",
    "evaluation",
}
_TRAINING = {"train", "training", "fit"}
_ON_PURPOSE = {
    "mc",
    "mcdropout",
    "monte",
    "montecarlo",
    "uncertainty",
    "adabn",
    "recalibrate",
    "dry",
    "dryrun",
}
_MADE_UP = {"zeros", "empty", "dummy"}
_SPREAD = {"std", "var"}
_TEST_RUNNERS = ("_pytest.", "unittest.")
_PART_OF_TRAINING = 0.3
"""A call that is made in this share of the steps, or more, is part of the step."""


def _words(names: Iterable[str]) -> set[str]:
    parts = (
        word.lower() for name in names for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    )
    return {re.sub(r"(?<=.)(loader|data|set)$", "", word) for word in parts}


def _words_in(nodes: Iterable[ast.AST]) -> set[str]:
    inner = [part for node in nodes for part in ast.walk(node)]
    return _words(getattr(part, "id", None) or getattr(part, "attr", "") for part in inner)


def _name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def is_unit_test(frame: Frame, stack: Stack) -> bool:
    """Whether the frame is a test function, where fresh models run only to show that they do."""
    return _name(frame).startswith("test") and any(
        outer.module.startswith(_TEST_RUNNERS) for outer in stack
    )


def _in_evaluating_function(stack: Stack, sources: Sources, unless_also_in: Stack = ()) -> bool:
    shared = {(frame.path, frame.function) for frame in unless_also_in}
    own = [frame for frame in sources.own(stack) if (frame.path, frame.function) not in shared]
    names = (_words([_name(frame)]) for frame in own if not is_unit_test(frame, stack))
    return any(words & _EVALUATION and not words & _TRAINING for words in names)


def _evaluates(stack: Stack, sources: Sources) -> bool:
    """Whether the names of the running functions, or of the data, speak of an evaluation."""
    calls = filter(None, map(sources.call, sources.own(stack)[:2]))
    return _in_evaluating_function(stack, sources) or any(
        _words_in(call.data) & _EVALUATION for call in calls
    )


def is_left_in_eval_mode(seen: TrainedInEvalMode, sources: Sources) -> bool:
    """A model that never trained in train mode may be in eval mode on purpose, as a policy is between rollouts."""
    stacks = [seen.first_use, seen.switch.stack if seen.switch else ()]
    is_named = any(_in_evaluating_function(stack, sources, seen.stack) for stack in stacks)
    calls = filter(None, map(sources.call, sources.own(seen.first_use)[:2]))
    return (
        seen.was_in_training
        or is_named
        or any(_words_in(call.data) & _EVALUATION for call in calls)
    )


class Inference:
    """The evidence about calls in train mode. `frame` is where they would be reported."""

    def __init__(
        self, seen: InTrainMode, frame: Frame, record: Record, succeeded: bool, sources: Sources
    ) -> None:
        self.seen, self.record, self.sources = seen, record, sources
        self.ran_to_its_end = succeeded and record.is_complete
        self.outward = seen.stack[seen.stack.index(frame) :]
        self.call = sources.call(frame)
        self.evaluates = _evaluates(self.outward, sources)

    def is_mistake(self) -> bool:
        seen = self.seen
        if (
            seen.calls == seen.with_gradient
            or _words(map(_name, self.sources.own(seen.stack))) & _ON_PURPOSE
        ):
            return False
        if seen.with_gradient:
            return self._is_also_used_to_validate()
        if (
            self._is_cut_short()
            or self._is_dry_run()
            or self._samples_dropout()
            or self._is_augmentation()
        ):
            return False
        if self._is_part_of_the_step():
            return self.is_frozen()
        return self.evaluates or not seen.model.is_adversarial

    def is_frozen(self) -> bool:
        """Weights that nothing updates, in the mode that they were built in. An EMA teacher's weights move."""
        seen = self.seen
        return (
            seen.weights_move is False
            and seen.bursts > 2
            and not seen.model.gradients
            and seen.switch is None
        )

    def _is_also_used_to_validate(self) -> bool:
        """One line that serves both phases, as opposed to a training step that is skipped now and then."""
        seen = self.seen
        without = seen.calls - seen.with_gradient
        return self.ran_to_its_end and 1 < seen.last_burst < without and without >= seen.calls / 10

    def _is_cut_short(self) -> bool:
        """Whether the program may have stopped before the backward pass that these calls were for."""
        seen = self.seen
        if self.ran_to_its_end or seen.bursts or self.evaluates:
            return False
        calls = filter(None, map(self.sources.call, self.sources.own(self.outward)))
        around = (call.scope if seen.builds_graph else call.loop for call in calls)
        return "backward" in _words_in(filter(None, around)) or bool(
            _words(map(_name, self.outward)) & _TRAINING
        )

    def _is_part_of_the_step(self) -> bool:
        """Targets, pseudo-labels or fakes: made in step after step, and always ahead of a backward pass."""
        seen = self.seen
        if not seen.bursts or _in_evaluating_function(
            self.outward, self.sources, seen.next_backward
        ):
            return False
        if seen.last_burst and self.ran_to_its_end and not seen.began_before_training:
            return False  # it comes after each step, not before
        if seen.bursts == 1:
            return self.record.steps - seen.first_step <= 1 and not self.evaluates
        return seen.bursts - 1 >= _PART_OF_TRAINING * (seen.last_step - seen.first_step)

    def _is_dry_run(self) -> bool:
        """A run for its shapes or its side effects: a probe, a summary, a warm-up, or fresh statistics."""
        seen, uses = self.seen, self._uses()
        if uses - {"unread"} == {"shape"}:
            return True
        if self.evaluates:
            return False
        arguments = _words_in(self.call.arguments) if self.call else set()
        is_made_up = bool(arguments & {*_MADE_UP, "ones", "rand", "randn"})
        if not uses:
            return bool(seen.calls < 3 or seen.switch or seen.model.gradients or is_made_up)
        if uses == {"unread"} and is_made_up:
            return True
        if any(frame.in_model and _name(frame) == "__init__" for frame in seen.stack):
            return True
        return (
            seen.calls == 1
            and not seen.was_trained
            and bool(seen.model.gradients or arguments & _MADE_UP)
        )

    def _uses(self) -> set[str]:
        """What becomes of the model's result, through the functions that return it."""
        found: set[str] = set()
        start = next(
            (index for index, frame in enumerate(self.seen.stack) if _name(frame) != "forward"), 0
        )
        for frame in self.seen.stack[start:]:
            call = self.sources.call(frame)
            uses = call.uses() if call else {"values"}
            if frame.in_model and frame not in self.outward and "values" in uses:
                continue  # the model's own method, which is still computing the result
            found |= uses - {"returned"}
            if "returned" not in uses:
                break
        return found

    def _samples_dropout(self) -> bool:
        """Monte Carlo dropout: one input again and again, or a `train()` of its own and a spread of the results."""
        seen = self.seen
        if not seen.is_random:
            return False
        calls = filter(None, map(self.sources.call, self.sources.own(self.outward)[:2]))
        words = _words_in(call.scope for call in calls)
        is_switched_for_this = seen.switch is not None and not seen.switch.used_to_train
        if seen.repeats:
            return is_switched_for_this or bool(words & {*_SPREAD, "stack"})
        return is_switched_for_this and bool(words & _SPREAD)

    def _is_augmentation(self) -> bool:
        """A dropout that belongs to no model, and is applied to data."""
        return not self.seen.model.has_weights and not self.seen.stack[0].in_model
