"""BNF001: a forward call in train mode whose result never reaches `backward()`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile

from bnfold.lint import vocabulary as names
from bnfold.lint.flow.effects import may_be_model
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Forward, Loop, Trace
from bnfold.lint.flow.values import Risk, Thing
from bnfold.lint.rules.deliberate import is_asked_for, is_deliberate, samples_one_input
from bnfold.lint.rules.evidence import callers_doubt, why_train_mode, with_evidence
from bnfold.lint.rules.mistake import Mistake, modes_of, spelled
from bnfold.lint.vocabulary import Words, words, words_in

_DATA = names.vocabulary(
    "loader dataloader iterator iter batches dataset loaders dataloaders dl bar pbar tqdm"
)
_READS_GRADIENTS = r"\.grad\b|backward_hook\(|register_hook\("
_ADVERSARY = r"(?i:discrim|critic|adversar|\bdisc?[_(]|(?<!or)gan\b|net_?d\b)|\bD[_(]"
_UPDATES_WEIGHTS = r"(?im)^[^#\n]*(?:optim|\.step\(|lr\b|learning_?rate|\btrain\w*\()"


def check(trace: Trace) -> Iterator[Mistake]:
    forwards = [event for event in trace.forwards if not event.withdrawn]
    trained = {event.model.root for event in forwards if event.backpropagated}
    sampled = {
        event.model.root for event in forwards if event.judged_by_adversary and event.feeds_loss
    }
    found: dict[tuple[object, ...], Mistake] = {}
    for event in sorted(forwards, key=lambda event: not event.timed and event.discarded):
        if event.risk is Risk.NONE or modes_of(event) & {Mode.EVAL, Mode.LOST}:
            continue
        if event.backpropagated and (
            is_part_of_training(event, trace) or not _explains_a_prediction(event, trace)
        ):
            continue
        case = _Case(event, trace, event.model.root in trained, event.model.root in sampled)
        earlier = found.get(case.identity)
        if (earlier is None or earlier.guess) and case.is_mistake():
            mistake = case.mistake()
            found[case.identity] = earlier if earlier and mistake.guess else mistake
    yield from found.values()


def is_part_of_training(event: Forward, trace: Trace) -> bool:
    """Whether the call belongs to a training step, whatever its model's layers and weights turn out to be."""
    if (event.feeds_loss or event.backpropagated) and (
        event.model.root.learns or Mode.TRAIN in modes_of(event)
    ):
        return True
    optimizes_input = isinstance(event.fed, Thing) and event.fed.learns
    return event.backpropagated and bool(trace.optimizers) and not optimizes_input


def _explains_a_prediction(event: Forward, trace: Trace) -> bool:
    """A saliency map or an attack: gradients are read off, in code that updates no weights."""
    if not event.model.weights_from:
        return False
    if trace.optimizers:
        return True  # Outside a training step, what they update is the input.
    source = (event.callers[0] if event.callers else event.site).source
    reads_gradients = any(text.mentions(_READS_GRADIENTS) for text in (source, event.site.source))
    return (
        reads_gradients
        and not source.mentions(_UPDATES_WEIGHTS)
        and not event.site.source.mentions(r"\.step\(")
    )


def _speaks_of_adversary(trace: Trace, model: Thing) -> bool:
    steps = [step for step in trace.forwards_by_root[model] if step.backpropagated]
    sites = [site for step in steps for site in (step.site, *step.callers)]
    return any(site.source.mentions(_ADVERSARY) for site in sites)


class _Case:
    """The evidence about one forward call that is in train mode, or in a mode that nothing has set."""

    def __init__(
        self, event: Forward, trace: Trace, backpropagated_elsewhere: bool, is_generator: bool
    ) -> None:
        self.event = event
        self.trace = trace
        self.model = event.model
        self.root = event.model.root
        self.explicit = Mode.TRAIN in modes_of(event)
        self.unset = modes_of(event) == {Mode.UNSET}
        self.label = words(names.last_name(event.subject)) | words(self.root.name)
        self.in_training = backpropagated_elsewhere or self.root.learns
        self.is_generator = is_generator or (
            bool(self.label & names.GENERATOR)
            and not (backpropagated_elsewhere and not _speaks_of_adversary(trace, self.root))
        )
        self.has_adversary = is_generator
        self.inside_training_loop = any(loop.trains for loop in event.loops)
        self.pickled = any(thing.unpickled for thing in event.model.with_owners())

    @cached_property
    def purpose(self) -> Words:
        """The words in the names of the functions that are running."""
        found = [words(function.name) for function in self.event.functions]
        found += [
            words(function.owner.node.name)
            for function in self.event.functions[-1:]
            if function.owner
        ]
        return frozenset().union(*found)

    @cached_property
    def data(self) -> Words:
        """The words in what is fed to the model, and in what the loops around it run over."""
        calls = [site.node for site in (self.event.site, *self.event.callers[-2:])]
        arguments = [
            argument
            for call in calls
            if isinstance(call, ast.Call)
            for argument in (*call.args, *call.keywords)
        ]
        return words_in(*arguments, *(loop.over for loop in self.event.loops))

    @cached_property
    def evaluates(self) -> bool:
        functions = [words(function.name) for function in self.event.functions]
        by_name = any(
            found & names.EVALUATION and not found & names.TRAINING for found in functions
        )
        return by_name or self.event.held_out or bool(self.data & names.HELD_OUT)

    @property
    def identity(self) -> tuple[object, ...]:
        """The key for reporting once: a loaded model needs one `eval()`, one in training needs it at each use."""
        if not self.in_training:
            return (self.root,)
        places = [
            function.node
            for function in self.event.functions
            if words(function.name) & names.EVALUATION
        ]
        return self.root, places[0] if places else self.inside_training_loop

    def is_mistake(self) -> bool:
        if self._checks_a_rewrite():
            return True
        if (
            not self._is_model()
            or is_deliberate(self.event, self.trace, self.purpose, self.evaluates)
            or not self._result_matters()
        ):
            return False
        if self.event.feeds_loss:
            return (
                not self._is_a_modules_own_method()
                if self.event.backpropagated
                else self._is_frozen_teacher()
            )
        if self._was_meant_for_eval():
            return True
        if self._may_train_out_of_view() or self._is_a_modules_own_method():
            return False
        return (
            self._evaluates_during_training() if self.in_training else self._runs_for_its_results()
        )

    def _was_meant_for_eval(self) -> bool:
        """Whether the code puts train mode back after the call, though nothing had left it."""
        event = self.event
        if not event.train_follows or (
            event.risk < Risk.POSSIBLE and self.label & names.REINFORCEMENT
        ):
            return False
        return event.used and (event.grad_off or event.read_out) and not event.judged_by_adversary

    def _checks_a_rewrite(self) -> bool:
        """Whether the result is set against that of the same model after a rewrite, or of another in eval mode."""
        event, other = self.event, self.event.compared_with
        if (
            other is None
            or self.explicit
            or self.unset
            or self.in_training
            or self.root.is_layer
            or event.feeds_loss
        ):
            return False
        if other.model.root is self.root:
            return other.rewrites != event.rewrites
        return modes_of(other) == {Mode.EVAL}

    def _is_model(self) -> bool:
        if self.event.risk is Risk.UNKNOWN and self.label & names.SCORING:
            return False
        if self.root.is_layer or self._comes_from_an_unseen_base():
            return False
        if (
            self.model is not self.root
            and self.model not in self.root.parts
            and not self.model.is_module
        ):
            is_part = names.is_model_name(self.model.name) or self.model.name in ("[]", "features")
            return is_part and self.root.is_module
        root = self.root
        if root.is_module or root.moved or root.weights_from:
            return root.is_module or may_be_model(root) or self.pickled
        return may_be_model(root) and (self.pickled or bool(self.label & names.WHOLE_MODEL))

    def _comes_from_an_unseen_base(self) -> bool:
        """Whether an unseen base class made the model, and so may have set its mode too."""
        owner = self.root.parent
        if not (self.unset and owner and owner.cls and self.root.origin is None):
            return False
        return any(
            not base.startswith(("builtins.", "abc.", "typing."))
            for base in owner.cls.foreign_bases
        )

    def _result_matters(self) -> bool:
        event = self.event
        if event.timed and not self.explicit:
            return True
        if event.used:
            return True
        return not (event.shape_read or event.made_up_input) and not (
            event.discarded and self.in_training
        )

    def _is_frozen_teacher(self) -> bool:
        """Trained weights that nothing updates, run without gradients to make targets."""
        root = self.root
        is_frozen = (
            not self.in_training
            and not root.is_copy
            and not self.explicit
            and root.argument_of is None
        )
        is_averaged = bool(self.label & {"ema", "momentum", "target", "k", "key"})
        makes_targets = self.event.grad_off or self.event.read_out
        matters = self.event.risk >= Risk.POSSIBLE or "teacher" in self.label
        return is_frozen and makes_targets and matters and bool(root.loaded) and not is_averaged

    def _may_train_out_of_view(self) -> bool:
        event = self.event
        if event.grad_off or self.evaluates:
            return False
        trains_something = (
            self.trace.optimizers or self.trace.backward_passes or self.purpose & names.TRAINING
        )
        if event.outlives_entry and event.functions:
            serves = (
                self.purpose & names.SERVING
                or event.read_out
                or (self._is_wrapped() and not trains_something)
            )
            return (
                self.in_training
                or not serves
                or bool(self.explicit and self.purpose & names.TRAINING)
            )
        return bool(
            event.handed_over and trains_something and (self.in_training or not event.read_out)
        )

    def _is_a_modules_own_method(self) -> bool:
        """Whether this is a module's own method. Its owner chooses the mode, unless it trains itself."""
        return bool(self.root.cls and self.unset and self.root.argument_of and not self.root.learns)

    def _is_wrapped(self) -> bool:
        """Built and loaded by a class that is no module, so no caller's `eval()` would reach it."""
        owner = self.event.functions[0].owner
        is_own = bool(self.root.loaded and self.root.origin) and self.root.cls is not owner
        return is_own and owner is not None and not self.purpose & names.SCORING

    def _evaluates_during_training(self) -> bool:
        event = self.event
        if self.label & names.REINFORCEMENT and event.risk is Risk.UNKNOWN:
            return False
        if event.judged_by_adversary or self.label & names.ADVERSARY:
            return False
        if self.is_generator and self._samples_between_epochs():
            return True
        if event.made_up_input:
            return False
        if (
            self.is_generator
            and not (self.has_adversary or event.drawn)
            and event.read_out
            and self.evaluates
        ):
            return True
        if self.is_generator or (event.drawn and self.inside_training_loop):
            goes_through_test_set = bool(
                event.loops and words_in(event.loops[-1].over) & names.HELD_OUT
            )
            if (
                goes_through_test_set
                and not event.loops[-1].trains
                and event.grad_off
                and event.read_out
            ):
                return True
            return bool(self.purpose & names.EVALUATION) and (
                goes_through_test_set or not event.drawn
            )
        if self.evaluates or self.purpose & names.SERVING - names.EVALUATION:
            return True
        if self.label & names.REINFORCEMENT or self.purpose & names.REINFORCEMENT:
            return False
        has_own_loop = bool(event.loops) and not event.loops[-1].trains
        if self.inside_training_loop:
            return (
                self._is_a_pass_over_data(event.loops[-1])
                if has_own_loop
                else self._scores_an_epoch()
            )
        if self.purpose & names.TRAINING:
            return (
                (event.grad_off or event.risk >= Risk.POSSIBLE)
                and event.read_out
                and self._follows_a_training_loop()
            )
        if self.unset and self.root.argument_of and not self.root.learns:
            return False  # As in an attack, whose gradients go to the input. The caller chooses the mode.
        # Features that are only stored before any training, as in a memory bank, may be meant to match training's.
        return event.read_out or (event.grad_off and not self._comes_before_all_training())

    def _comes_before_all_training(self) -> bool:
        steps = [other for other in self.trace.forwards_by_root[self.root] if other.backpropagated]
        return bool(steps) and not self.event.passes_before

    def _samples_between_epochs(self) -> bool:
        """Whether each epoch starts with a `train()` that has nothing to undo, unless this call ran in eval mode."""
        event = self.event
        epochs = {loop.node for loop in event.loops if loop.trains}
        is_reset = any(
            setting.mode is Mode.TRAIN and setting.repeated_in in epochs for setting in event.modes
        )
        is_ever_in_eval = any(
            Mode.EVAL in modes_of(other) for other in self.trace.forwards_by_root[self.root]
        )
        return (
            is_reset
            and not is_ever_in_eval
            and event.read_out
            and self._follows_a_training_loop(len(epochs))
        )

    def _is_a_pass_over_data(self, loop: Loop) -> bool:
        event = self.event
        if words_in(loop.over) & _DATA:
            return event.read_out or event.grad_off
        counts = isinstance(loop.node, ast.While) or "range" in words_in(
            loop.over
        )  # As rollouts do.
        return event.read_out and event.grad_off and not counts

    def _scores_an_epoch(self) -> bool:
        event = self.event
        steps = [other for other in self.trace.forwards_by_root[self.root] if other.backpropagated]
        if any(step.loops[-1:] == event.loops[-1:] for step in steps):
            return False  # Each pass of this loop is one training step, and no epoch.
        return (
            event.read_out
            and event.risk >= Risk.POSSIBLE
            and self._follows_a_training_loop(len(event.loops))
        )

    def _follows_a_training_loop(self, deeper_than: int = 0) -> bool:
        earlier = takewhile(
            lambda other: other is not self.event, self.trace.forwards_by_root[self.root]
        )
        steps = [other for other in earlier if other.backpropagated]
        return any(len(step.loops) > deeper_than for step in steps)

    def _runs_for_its_results(self) -> bool:
        event, root = self.event, self.root
        if self.inside_training_loop and not self.evaluates:
            return self._is_frozen_teacher()
        if root.is_copy and not self.evaluates:
            return False
        if self.model.weights_from:
            return True
        if self.pickled:
            return not self.trace.saved_in_eval
        if self.explicit:
            return not event.made_up_input and (
                self.evaluates or (event.grad_off and event.read_out)
            )
        if event.timed and root.constructed and not self.trace.optimizers:
            return root.is_module or root.moved
        if self.unset:
            return self._is_whole_evaluation_loop()
        return (
            not event.made_up_input
            and event.risk >= Risk.POSSIBLE
            and (event.grad_off or self.evaluates)
        )

    def _is_whole_evaluation_loop(self) -> bool:
        """A function that is given a model and a loader, and does all of an evaluation except set the mode."""
        event = self.event
        if not (event.functions and self.root.argument_of and self.root.parent is None):
            return False
        entry = words(event.functions[0].name)
        runs_over_data = any(words_in(loop.over) & (_DATA | names.HELD_OUT) for loop in event.loops)
        is_whole_job = event.loops or self.trace.backward_passes
        runs_over_data |= bool(is_whole_job and event.grad_off and entry & names.SCORING_A_SPLIT)
        is_evaluation = entry & names.EVALUATION and not entry & names.TRAINING
        return bool(is_evaluation and runs_over_data and (event.grad_off or event.read_out))

    def _calls_an_unseen_method(self) -> bool:
        callee = getattr(self.event.site.node, "func", None)
        return (
            isinstance(callee, ast.Attribute)
            and callee.value is self.event.subject
            and callee.attr != "forward"
        )

    def _doubt(self) -> str:
        """Why this may be no inference, though it looks like it."""
        event = self.event
        is_trained = (
            self.model.weights_from
            or self.pickled
            or self.in_training
            or self.explicit
            or self.unset
        )
        if event.timed and not event.loops and not is_trained:
            return "one timed call may be only a smoke test"
        if not event.timed and samples_one_input(event):
            return "the repeated calls may be Monte Carlo sampling"
        if self.in_training and not (event.used or event.timed or self.evaluates):
            return "its result is not used, so it may be a dry run"
        if event.discarded and not event.timed and self._calls_an_unseen_method():
            return "its result is not used, so that method may run no layers"
        if is_asked_for(event, self.trace):
            return "a caller may ask for train mode on purpose"
        # Whatever mode a caller sets, it cannot suit both a function's training and its evaluation.
        steps = [
            other
            for other in self.trace.forwards_by_root[self.root]
            if other.backpropagated and other is not event
        ]
        is_settled = self._was_meant_for_eval() or any(
            step.functions[:1] == event.functions[:1] for step in steps
        )
        return "" if is_settled else callers_doubt(event)

    def mistake(self) -> Mistake:
        name = spelled(self.event)
        verb = "may run" if self.unset else "runs"
        fix = f"call `{name}.eval()` first"
        if self.inside_training_loop and self.root.learns:
            fix += " and `train()` afterwards"
        claim = f"`{name}` {verb} inference in train mode"
        mistake = with_evidence(
            "BNF001", self.event, claim, why_train_mode(self.event), fix, self._doubt()
        )
        if self.unset and not self.in_training and not self._was_meant_for_eval():
            mistake.unless_callers_of = self.root.argument_of
        mistake.unless_callers_of = self.root.returned_by or mistake.unless_callers_of
        return mistake
