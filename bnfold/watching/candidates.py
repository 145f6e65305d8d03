"""Tell a mistake from a deliberate use of a mode, by what the program did and never by its names.

`bnfold watch` runs a program and reports its train/eval mistakes. A `Candidate` collects the
suspicious calls of one class of model from one call stack. Each kind of mistake has a subclass,
whose `code` labels it in the report. A call whose mode was set just for it, as by
`model.train(); model(x)`, is not suspicious. `history.py` updates the counters as the program calls
models, runs backward passes and steps optimizers, and the verdict is asked for again and again. It
is *likely* while the rest of the run could still excuse the calls, and then reported at the end.

A *step* is one round of the optimizers, or one backward pass if the program has no optimizer. A
*streak* is the calls that one stack makes between two backward passes, such as a validation loop.

`uses_of_result` reads the program's source, and gives flags for what becomes of the model's result:
it is DISCARDED, its SHAPE or its VALUES are read, or it may reach a backward pass (TRAINING).
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar

import torch
from torch import nn

from bnfold.mode_checks import private
from bnfold.watching.dataflow import Use, uses_of_result
from bnfold.watching.modes import ModeChange, ModelCall, ModuleRecord
from bnfold.watching.stacks import Frame, Stack

_STEPS_UNTIL_CERTAIN = 32
# A call that is made in this share of the steps, or more, may be part of the training step.
_SHARE_OF_STEPS = 0.3
# A teacher may see two views of a batch in one step. More calls in a row are a loop over data.
_SHORTEST_LOOP = 3
# A graph that this many calls have added to, in a program with no optimizer, is not for training.
_LONGEST_GRAPH = 128


class Verdict(Enum):
    FINE = auto()
    LIKELY = auto()
    CERTAIN = auto()


@dataclass
class Progress:
    """How far the watched program has got."""

    is_with_block: bool  # the user chose the watched lines, by `with bnfold.watch()`
    steps: int = 0
    has_optimizer: bool = False
    backward_frames: frozenset[Frame] = frozenset()  # the lines under which a backward pass ran
    has_ended: bool = False  # it stays False if the program ends in an exception


@dataclass(eq=False)
class Candidate:
    code: ClassVar[str]
    progress: Progress
    stack: Stack
    model: ModuleRecord
    description: str  # the first layer to which the mode mattered, and what it did
    change: ModeChange | None  # the `train()` or `eval()` that put that layer in its mode
    was_trained: bool  # that layer was trained in train mode before these calls
    calls: int = 0
    is_certain: bool = False  # a certain verdict was reported, and is never taken back

    @property
    def count(self) -> int:
        """How many of the calls were mistakes."""
        return self.calls

    def verdict(self) -> Verdict:
        return Verdict.CERTAIN


class Recomputed(Candidate):
    """Activation checkpointing ran a BatchNorm again, which updated its statistics twice."""

    code = "BNF009"


class Exported(Candidate):
    """An exporter ran the model in train mode. It is withdrawn if such a graph is then trained."""

    code = "BNF003"

    def verdict(self) -> Verdict:
        return Verdict.LIKELY


class TrainedInEvalMode(Candidate):
    """An optimizer updated the model with the gradients of a call in eval mode."""

    code = "BNF002"
    is_repeated = False  # it happened after more than one `eval()`

    def verdict(self) -> Verdict:
        """A program may choose eval mode once and for all, as some do for a policy network."""
        change = self.change
        if self.was_trained:
            return Verdict.CERTAIN  # fit(model); model.eval(); model(x); fit(model)
        if change is None or not change.is_by_user or change.first_call is None:
            return Verdict.CERTAIN  # the user did not choose the mode: fit(from_pretrained(name))
        # The first model call after the `eval()` shows what that `eval()` was for.
        first_use = uses_of_result(change.first_call.stack, self.progress.backward_frames)
        if change.first_call_recurs:
            return Verdict.FINE  # policy.eval(), and then a loop of act(policy); fit(policy)
        if first_use == Use.SHAPE:
            return Verdict.FINE  # model.eval(); model(x).shape; fit(model)
        # After a single `eval()`, the program may still turn out to be such a policy loop.
        return Verdict.CERTAIN if self.is_repeated else Verdict.LIKELY


@dataclass(eq=False)
class InTrainMode(Candidate):
    """The model ran in train mode. That is fine if it learns from the calls, or they help it to."""

    code = "BNF001"
    builds_graph: bool = False
    is_loaded: bool = False  # the weights came from a state dict or a file
    began_on_purpose: bool = False  # earlier calls from this stack followed their own `train()`
    saw_redundant_train: bool = False  # `train()` was called on the model as it was being trained
    calls_with_gradient: int = 0  # how many of the calls a backward pass reached
    streaks: int = 0  # how many streaks a backward pass has ended
    open_streak: int = 0  # the calls since then
    longest_streak: int = 0
    first_step: int = 0  # the number of steps before the first call
    last_step: int = 0  # the number of steps when the last streak ended
    first_weights: list[float] = field(default_factory=list)  # a sample, if they can be read
    weights_changed: bool = False  # that sample changed, or an optimizer stepped on the weights

    @property
    def count(self) -> int:
        """The calls without a gradient. If all had one, as for a saliency map, all are mistakes."""
        return self.calls - self.calls_with_gradient or self.calls

    def add_call(self, call: ModelCall, layer: ModuleRecord) -> None:
        """Note a call that `calls` already counts. `layer` is the one left in train mode."""
        if self.calls == 1:
            self.builds_graph = call.end_node > call.first_node  # it made autograd nodes
            self.is_loaded = layer.is_loaded
            self.began_on_purpose = call.stack.had_deliberate_call
            self.first_step = self.progress.steps
        self.saw_redundant_train |= bool(layer.change and layer.change.is_redundant)
        # Reading the weights waits for a GPU, so it is done only now and then.
        if not self.open_streak and (self.streaks <= 4 or self.streaks % 16 == 0):
            self.compare_weights(call.root.module())
        self.open_streak += 1
        self.longest_streak = max(self.longest_streak, self.open_streak)

    def end_streak(self) -> None:
        """Note that a backward pass starts."""
        if self.open_streak:
            self.streaks += 1
            self.open_streak = 0
            self.last_step = self.progress.steps

    def compare_weights(self, module: nn.Module | None) -> None:
        """Compare values, because an update through `.data` leaves no other sign."""
        values = [] if module is None or self.weights_changed else _sample_weights(module)
        if values:
            self.first_weights = self.first_weights or values
            self.weights_changed = values != self.first_weights

    def verdict(self) -> Verdict:
        """Calls that a backward pass reached are judged apart. Any other needs an excuse.

        | The program                                                | Verdict                  |
        |------------------------------------------------------------|--------------------------|
        | `loss(model(x)).backward(); optimizer.step()`              | fine: it is training     |
        | `model(x).sum().backward()`, and the weights never change  | likely: a saliency map   |
        | `width = model(x).shape[1]`                                | fine: a dry run          |
        | `target = teacher(x)` before each step, and it learns too  | fine: part of the step   |
        | a loop of `score += model(x)` between two epochs           | certain, from 3 calls on |
        """
        progress = self.progress
        if self._is_new_model_under_test() or self._is_transform_in_loader_worker():
            return Verdict.FINE
        if self.calls_with_gradient:
            # This looks like training, so only the whole run can show that it is not.
            is_gradient_unused = self._never_learns() and not self.began_on_purpose
            is_mistake = is_gradient_unused or self._also_validates()
            return Verdict.LIKELY if is_mistake and progress.has_ended else Verdict.FINE
        if self._may_await_backward_pass():
            return Verdict.FINE
        uses = self._uses()
        if self._is_dry_run(uses):
            return Verdict.FINE
        if Use.TRAINING in uses and self._is_made_for_each_step():
            # Targets, pseudo-labels or a GAN's fakes are fine, unless they come from a frozen
            # teacher. Its weights are first given a few steps in which to change.
            return Verdict.LIKELY if self.streaks > 2 and self._never_learns() else Verdict.FINE
        if self._is_gan_sample():
            return Verdict.FINE
        return Verdict.CERTAIN if self._is_settled(uses) else Verdict.LIKELY

    def _uses(self) -> Use:
        return uses_of_result(self.stack, self.progress.backward_frames)

    def _is_new_model_under_test(self) -> bool:
        """Unit tests run models with random weights, only to show that they work."""
        is_new = not self.is_loaded and not self.was_trained
        is_test = not self.progress.is_with_block and self.stack.is_inside("_pytest.", "unittest.")
        return is_new and is_test

    def _is_transform_in_loader_worker(self) -> bool:
        """A data loader's worker augments samples for training that happens in another process."""
        return not self.model.has_weights and self.stack.is_inside("torch.utils.data._utils.worker")

    def _never_learns(self) -> bool:
        """Whether the weights stay as they are, as for a frozen teacher or a saliency map."""
        # Under `model.forward(x)` each layer is seen alone, and the others may be learning.
        is_part_of_a_model = self.stack.frames[0].is_module_method("forward")
        return bool(self.first_weights) and not self.weights_changed and not is_part_of_a_model

    def _also_validates(self) -> bool:
        """Whether one line serves both phases, as in `for phase in ("train", "val"): model(x)`.

        Then the run ends with a loop of calls that get no gradient, had such a loop before, and a
        tenth of all calls are of that kind. A loop that only skips a few bad batches is not.
        """
        without_gradient = self.calls - self.calls_with_gradient
        ends_with_loop = self.open_streak > 1
        also_lacked_gradients_before = without_gradient > self.open_streak
        is_frequent = without_gradient >= self.calls / 10
        return ends_with_loop and also_lacked_gradients_before and is_frequent

    def _may_await_backward_pass(self) -> bool:
        """Whether the first backward pass for these calls may still come."""
        is_waiting = self.builds_graph and not self.streaks and not self.progress.has_ended
        # A program that has made no optimizer is taken for inference that forgot `no_grad`.
        if not is_waiting or not self.progress.has_optimizer:
            return False
        # Several calls after training has begun are a validation loop without `no_grad`, unless
        # the source leads them to a backward pass, as in `sum(model(x) for x in data).backward()`.
        is_loop_after_training = self.progress.steps > 0 and self.calls >= _SHORTEST_LOOP
        return not is_loop_after_training or Use.TRAINING in self._uses()

    def _is_dry_run(self, uses: Use) -> bool:
        """Whether the model runs for a shape or a side effect, as in a warm-up or a summary."""
        if uses == Use.SHAPE:
            return True  # width = model(x).shape[1]
        if any(frame.is_module_method("__init__") for frame in self.stack.frames):
            return True  # a model runs its backbone as it is built, to size its head
        is_trained_in_this_run = self.model.backward_passes > 0
        if uses == Use.DISCARDED:
            # A bare `model(x)` refreshes the statistics of a model in training, or is a short
            # warm-up. Inside `with bnfold.watch()`, it is the very call that the user asks about.
            is_warm_up = self.calls < _SHORTEST_LOOP and not self.progress.is_with_block
            return is_trained_in_this_run or is_warm_up
        # One call before the training: print("first loss", model(x)); fit(model)
        return self.calls == 1 and is_trained_in_this_run and not self.was_trained

    def _is_made_for_each_step(self) -> bool:
        """Whether the calls come before enough of the steps to be a part of the training step."""
        if not self.streaks:
            return False  # no backward pass has followed them
        is_absent_before_first_step = self.first_step > 0
        is_present_after_last_step = self.progress.has_ended and self.open_streak > 0
        if is_absent_before_first_step and is_present_after_last_step:
            return False  # they follow each step, as a score does, and prepare none
        if self.streaks == 1:  # one streak gives no rate, so it only has to be recent
            return self.progress.steps - self.first_step <= 1
        steps_since_first_streak = self.last_step - self.first_step
        later_streaks = self.streaks - 1
        return later_streaks >= _SHARE_OF_STEPS * steps_since_first_streak

    def _is_gan_sample(self) -> bool:
        """GANs draw a batch of samples in train mode by custom.

        A program that keeps calling `train()` does not follow that custom: it lacks the `eval()`.
        """
        is_one_batch = self.longest_streak < _SHORTEST_LOOP
        # A model counts as part of a GAN if it and another take turns in the backward passes.
        return self.model.is_in_gan and is_one_batch and not self.saw_redundant_train

    def _is_settled(self, uses: Use) -> bool:
        """Whether the rest of the run can no longer show that the calls prepare for training."""
        progress = self.progress
        if uses == Use.DISCARDED:
            return False  # training the model later would make it a dry run
        if progress.steps - self.first_step >= _STEPS_UNTIL_CERTAIN:
            return True
        if Use.TRAINING in uses:
            return False  # they may yet turn out to be made for each step
        if self.builds_graph:  # a backward pass may still reach them
            return self.longest_streak >= _LONGEST_GRAPH and not progress.has_optimizer
        # Until the first backward pass, we do not know which of the program's functions train.
        knows_training = progress.steps > 0 or not progress.has_optimizer
        return self.longest_streak >= _SHORTEST_LOOP and knows_training


def _sample_weights(module: nn.Module) -> list[float]:
    """A few values from the first, middle and last weight, preferring those that can be trained."""
    plain = [weight for weight in module.parameters() if type(weight) is nn.Parameter]
    readable = [weight for weight in plain if weight.is_cpu or weight.is_cuda]
    weights = [weight for weight in readable if weight.requires_grad] or readable
    if not weights or (weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return []
    with private.unobserved():
        chosen = [weights[index].detach() for index in (0, len(weights) // 2, -1)]
        return [value for weight in chosen for value in weight.to_dense().flatten()[:64].tolist()]
