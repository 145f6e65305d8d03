"""Follow each call of a model to the backward pass and the optimizer step that it leads to.

The watcher of `bnfold watch` reports three events: a `ModelCall` (an outermost call, of the module
`root`) has returned, with the layers that ran in each mode; a backward pass starts; an optimizer
has stepped. A call that may be a mistake is added to the `Candidate` for its call stack, which
later gives the verdict:

    InTrainMode          a call in train mode, which is excused if the model learns from it
    TrainedInEvalMode    a call in eval mode, then its backward pass, then a step
    Exported             a call in train mode by an exporter, such as `torch.jit.trace`
    Recomputed           a BatchNorm that activation checkpointing runs a second time

A `ModuleRecord` is what is known of one module. Its `module()` is a weak reference, and its
`change` is the `train()` or `eval()` that set its mode.

Autograd numbers its nodes in order, so a call owns a range of numbers, and a backward pass reaches
the call if it reaches a node in that range. No tensor is kept, so memory is freed as usual.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor

from bnfold.mode_checks import private
from bnfold.torch.model.private import NormBase
from bnfold.torch.model.training import UPDATES_STATISTICS
from bnfold.watching.candidates import (
    Candidate,
    Exported,
    InTrainMode,
    Progress,
    Recomputed,
    TrainedInEvalMode,
)
from bnfold.watching.modes import ModelCall, ModuleRecord
from bnfold.watching.stacks import Stack

# A call waits this many backward passes for its gradient, or for the step that updates its model.
_PATIENCE = 8
_MAX_WAITING = 10_000
# More modules than this in one backward pass are the layers of one model, and not the two of a GAN.
_MAX_ADVERSARIES = 12

_Kind = TypeVar("_Kind", bound=Candidate)


class History:
    """What one process has done. Each event returns the candidate that it added to, if any.

    All candidates share `progress`, which tells their verdicts how far the program has got.
    `is_with_block` is True under `with bnfold.watch()`, and False if the whole program is watched.
    """

    def __init__(self, is_with_block: bool) -> None:
        self.progress = Progress(is_with_block)
        self.candidates: dict[tuple[object, ...], Any] = {}
        self.calls = 0
        self.optimizer_steps = 0
        self.unwatched: set[str] = set()  # the kinds of code that ran out of the watcher's sight
        self._backward_passes = 0
        self._rounds = 0  # in one round, each optimizer steps at most once
        self._stepped_in_round: set[int] = set()
        self._awaiting_gradient = deque[tuple[ModelCall, InTrainMode | None]](maxlen=_MAX_WAITING)
        # Each entry is a call, its layer in eval mode, and that layer's `change` at the time.
        self._awaiting_step = deque[tuple[ModelCall, ModuleRecord, object]](maxlen=_MAX_WAITING)
        # For two models that share a backward pass: the `lead` and `turns` of `_detect_gans`.
        self._turns: dict[tuple[ModuleRecord, ModuleRecord], tuple[int, int]] = {}

    def _add(self, kind: type[_Kind], call: ModelCall, layer: ModuleRecord, effect: str) -> _Kind:
        """Count the call in the candidate of its stack, which is made at the first call."""
        key = kind, call.stack, call.is_grad_enabled, call.root.name
        if key not in self.candidates:
            change = layer.change
            ran_in_train_mode = kind is not TrainedInEvalMode
            if change and change.training != ran_in_train_mode:
                # `training` was assigned since, as Lightning does after a validation, so this
                # change is not the cause.
                change = None
            self.candidates[key] = kind(
                progress=self.progress,
                stack=call.stack,
                model=call.root,
                description=f"{_describe(layer, call.root)} {effect}",
                change=change,
                was_trained=layer.was_trained,
            )
        candidate: _Kind = self.candidates[key]
        candidate.calls += 1
        return candidate

    def _in_train_mode(self) -> list[InTrainMode]:
        return [each for each in self.candidates.values() if isinstance(each, InTrainMode)]

    def _weights_unchanged(self) -> list[InTrainMode]:
        """The candidates whose model's weights were sampled, and have not been seen to change."""
        sampled = [each for each in self._in_train_mode() if each.first_weights]
        return [each for each in sampled if not each.weights_changed]

    def on_return(self, call: ModelCall, result: Any) -> Candidate | None:
        self.calls += 1
        call.steps_before = self.optimizer_steps
        call.backward_passes_before = self._backward_passes
        call.finish()
        # This is None if the program chose train mode for this call, as for Monte Carlo dropout.
        layer = call.judge_train_mode()
        if layer and call.stack.exporter:
            exported = self._add(Exported, call, layer, call.in_train_mode[layer])
            exported.calls = 1  # an exporter may run the model several times
            return exported
        candidate = None
        # It has `got_gradient` already if `forward` took one, or it runs in an autograd Function.
        if layer and not call.got_gradient and not _needs_train_mode(call, result):
            candidate = self._add(InTrainMode, call, layer, call.in_train_mode[layer])
            candidate.add_call(call, layer)
        builds_graph = call.end_node > call.first_node
        if builds_graph and not call.stack.exporter:
            self._awaiting_gradient.append((call, candidate))
        return candidate

    def on_recomputation(self, call: ModelCall) -> Candidate | None:
        """Checkpointing runs a call again in a backward pass. Report that at its first run."""
        call.mark_as_trained()  # its first run may have built no graph
        for layer, effect in call.in_train_mode.items():
            first = layer.last_call_in_train_mode
            momentum = getattr(layer.module(), "momentum", 1)
            moves_statistics = effect == UPDATES_STATISTICS and momentum != 0
            if moves_statistics and first and not first.was_recomputed:
                first.was_recomputed = True
                effect = "updates its running statistics twice in each step"
                return self._add(Recomputed, first, layer, effect)
        return None

    def on_backward(self, outputs: Iterable[Any], stack: Stack, reaches_weights: bool) -> None:
        """Find the waiting calls that this backward pass reaches.

        `reaches_weights` is False for `autograd.grad`, which only returns its gradients. The call
        then keeps waiting, since a `backward()` may follow, as with a gradient penalty.
        """
        for each in self._in_train_mode():
            each.end_streak()  # a streak is the calls from one stack between two backward passes
        self._backward_passes += 1
        # Until an optimizer has stepped, each backward pass counts as a training step.
        self.progress.steps = self._rounds or self._backward_passes
        # Remember the lines that lead to a backward pass, such as `step(loss)`. A verdict reads the
        # program's source to see whether a call's result flows into one of them.
        if not self.progress.backward_frames.issuperset(stack.frames):
            self.progress.backward_frames |= set(stack.frames)

        numbers = _node_numbers(outputs) if self._awaiting_gradient else []
        models: dict[ModuleRecord, None] = {}  # those that are reached, in the order of their calls
        for _ in range(len(self._awaiting_gradient)):
            call, candidate = self._awaiting_gradient.popleft()
            is_reached = bisect_left(numbers, call.first_node) < bisect_left(numbers, call.end_node)
            if is_reached:
                models[call.root] = None
                if candidate and not call.got_gradient:
                    candidate.calls_with_gradient += 1
                call.got_gradient = True
                if reaches_weights:
                    self._on_training(call)
                    continue
            if self._is_recent(call):
                self._awaiting_gradient.append((call, candidate))
        for model in models:
            model.backward_passes += 1
        self._detect_gans([model for model in models if model.has_weights])

    def _is_recent(self, call: ModelCall) -> bool:
        return self._backward_passes - call.backward_passes_before < _PATIENCE

    def _on_training(self, call: ModelCall) -> None:
        """The call's weights get gradients. If it ran in eval mode, wait for a step to use them."""
        call.mark_as_trained()
        layer = call.judge_eval_mode()  # None if the program froze them on purpose
        if layer:
            self._awaiting_step.append((call, layer, layer.change))
        if isinstance(call.root.module(), torch.jit.ScriptModule | torch.fx.GraphModule):
            # A graph is being trained, as for quantization, so exporting in train mode was right.
            for key in [key for key in self.candidates if key[0] is Exported]:
                del self.candidates[key]

    def _detect_gans(self, models: list[ModuleRecord]) -> None:
        """Mark two models as a GAN if they share backward passes, and the later one has more.

        `discriminator(generator(z))` reaches both, and the discriminator's own loss reaches it
        alone. So its lead in backward passes grows again and again. A lead that grows only once is
        a model that was trained alone first.
        """
        if len(models) > _MAX_ADVERSARIES:
            return
        for first, second in combinations(models, 2):
            lead = second.backward_passes - first.backward_passes
            last_lead, turns = self._turns.get((first, second), (0, 0))
            if lead > last_lead:
                turns += 1
            self._turns[first, second] = lead, turns
            if turns > 1:
                first.is_in_gan = second.is_in_gan = True

    def on_step(self, optimizer: torch.optim.Optimizer) -> Candidate | None:
        """Find the waiting calls in eval mode whose model this optimizer has updated."""
        self.progress.has_optimizer = True
        self.optimizer_steps += 1
        if not self._stepped_in_round or id(optimizer) in self._stepped_in_round:
            self._stepped_in_round.clear()
            self._rounds += 1
            self.progress.steps = self._rounds
        self._stepped_in_round.add(id(optimizer))

        unchanged = [each for each in self._weights_unchanged() if each.model.backward_passes]
        if not unchanged and not self._awaiting_step:
            return None
        groups = optimizer.param_groups
        updated = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        # A model that has gradients and is in the optimizer learns, even if the sampled weights
        # stand still, as they do while the learning rate is 0.
        for each in unchanged:
            each.weights_changed = _holds_any(each.model, updated)
        found = None
        for _ in range(len(self._awaiting_step)):
            call, layer, change = self._awaiting_step.popleft()
            if layer.change is not change or layer.is_frozen:
                continue  # the mode was set again before this step, as after an adversarial attack
            # The optimizer must hold weights of the module that `eval()` was called on. It holds
            # none for a linear probe on a frozen backbone, or when it optimizes the input.
            if _holds_any(change.target if change else call.root, updated):
                effect = "was off" if layer.is_torch_layer else "drew no random numbers"
                if isinstance(layer.module(), NormBase):
                    effect = "kept its old statistics"
                found = self._add(TrainedInEvalMode, call, layer, effect)
                # The same mistake after a second `eval()` makes the verdict surer.
                found.is_repeated |= layer.change is not found.change
            elif self._is_recent(call):
                self._awaiting_step.append((call, layer, change))
        return found

    def on_end(self, has_failed: bool) -> None:
        self.progress.has_ended = not has_failed
        if has_failed and self.progress.is_with_block:
            # A call may have been waiting for its backward pass. That excuses it only in a program
            # with an optimizer, and one may have been made before `with bnfold.watch()`.
            self.progress.has_optimizer = True
        for each in self._weights_unchanged():
            each.compare_weights(each.model.module())
        # If the program updates weights by hand, no step is seen, and the summary must say so.
        learners = (each for each in self._in_train_mode() if each.calls_with_gradient)
        learns = any(each.weights_changed for each in learners)
        if learns and not self.optimizer_steps:
            self.unwatched.add("training in eval mode without a torch.optim optimizer")


def _needs_train_mode(call: ModelCall, result: Any) -> bool:
    """Whether the call has a purpose other than training that only train mode can serve."""
    for layer in call.in_train_mode:
        norm = layer.module()
        if isinstance(norm, NormBase) and norm.momentum in (None, 1):
            return True  # its statistics are measured anew, as by `update_bn`
    if type(result) is not dict or not result:
        return False
    # A detector returns its losses only in train mode, so it needs that for its validation loss.
    return all(isinstance(value, Tensor) and value.dim() == 0 for value in result.values())


def _holds_any(record: ModuleRecord, weight_ids: set[int]) -> bool:
    module = record.module()
    return module is not None and not weight_ids.isdisjoint(map(id, module.parameters()))


def _describe(layer: ModuleRecord, root: ModuleRecord) -> str:
    """The layer's class and its path in the model, as in "BatchNorm2d 'stem.1'"."""
    module = layer.module()
    model = root.module()
    if module is None or model is None:
        return "a layer that is made in each call"
    path = next((path for path, inner in model.named_modules() if inner is module), "")
    # Leave out the levels that torch.compile and torch.export add, such as "_orig_mod".
    path = ".".join(part for part in path.split(".") if part not in private.WRAPPED_MODULES)
    name = type(module).__name__
    return f"{name} '{path}'" if path else name


def _node_numbers(outputs: Iterable[Any]) -> list[int]:
    """The sorted numbers of the autograd nodes that lead to these tensors or gradient edges."""
    starts = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    pending = [node for node in starts if node is not None]
    found = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return sorted(map(private.node_number, found))
