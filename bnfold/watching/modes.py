"""Remember who put each module in its mode, and tell whether the program means that mode.

`bnfold watch` keeps a `ModuleRecord` for each module, a `ModeChange` for each `train()` or
`eval()`, and a `ModelCall` for each outermost module call. It reports only modes that are not
meant. A `Stack` is the Python frames at such a moment, innermost first. Equal stacks are one
object, so a stack can remember what happened at its place in the program before.

A mode is meant if it was set just for its use:

    model.train(); samples = [model(x) for _ in range(5)]      meant: Monte Carlo dropout
    model.train(); fit(model); score = model(x)                not meant: that was for `fit`
    model.eval(); fit(model)                                   meant: frozen statistics
    model.eval(); score = model(x); fit(model)                 not meant: that was for the score
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from bnfold.mode_checks import private
from bnfold.mode_checks.effects import DRAWS, Probe, reads_mode
from bnfold.torch.model.private import Dropout, NormBase
from bnfold.torch.model.training import effect_in_training
from bnfold.watching.stacks import Stack

_TORCH_LAYERS = (NormBase, Dropout, nn.MultiheadAttention, nn.RNNBase)


class ModeChange:
    """One call of `train()` or `eval()` on `target`. All submodules share this one record."""

    def __init__(self, stack: Stack, training: bool, target: ModuleRecord) -> None:
        self.stack = stack
        self.training = training
        self.target = target
        self.is_on_one_layer = _is_one_layer(target.module())
        # The caller is the line that asked for the mode, so skip overrides of `train` and `eval`.
        callers = (frame for frame in stack.frames if not frame.is_module_method("train", "eval"))
        self.caller = next(callers, None)
        self.is_by_user = self.caller is not None and self.caller.is_user_code
        self.first_call: ModelCall | None = None  # the first call in the mode that it set
        # Whether training followed. After a `train()`, any call that gets a gradient shows that.
        # After an `eval()`, only `first_call` does.
        self.led_to_training = False
        # The line of `first_call` ran again after an optimizer step. That excuses a policy which
        # acts and learns in turns, all in eval mode.
        self.first_call_recurs = False
        self.undoes_eval = False  # it is a `train()` after an `eval()` in the same function
        # It is a `train()` on a model that was already being trained, which hints at a missing
        # `eval()` before it.
        self.is_redundant = False


class ModuleRecord:
    """What is known of a module. It is stored apart, so that copies and pickles do not change."""

    def __init__(self, module: nn.Module, reference: weakref.ref[nn.Module]) -> None:
        kind: Any = type(module)
        self.module = reference
        self.name: str = kind.__name__
        # PyTorch's own layers say by their settings what they do. If another class reads
        # `self.training`, a `Probe` watches a call of it for dropout, norms and random numbers.
        is_subclass = isinstance(module, _TORCH_LAYERS)
        self.is_torch_layer = is_subclass and "torch.nn." in kind.forward.__module__
        self.needs_probe = reads_mode(kind) and not self.is_torch_layer
        self.probes: dict[bool, Probe] = {}  # the last one in each mode
        self._calls = {False: 0, True: 0}  # in each mode
        self.hides_children = False  # they are compiled, or run on other threads

        self.change: ModeChange | None = None  # what put it in its mode
        self.last_call_in_train_mode: ModelCall | None = None
        self.is_loaded = False  # its weights came from a state dict or a file
        self.was_trained = False  # a backward pass has reached a call of it in train mode
        self.is_frozen = False  # it is kept in eval mode on purpose

        # Only for a module that has been the root of a `ModelCall`:
        self.is_one_layer = False
        self.has_weights = False
        self.backward_passes = 0  # how many backward passes reached a call of it
        self.is_in_gan = False  # trained in turns with another model; GANs sample in train mode

    def count_call(self, module: nn.Module) -> bool:
        """Count a call, and say whether it is due for the costly checks, such as a probe.

        Those are made at the 1st, 2nd, 4th, 8th... call in each mode.
        """
        training = bool(module.training)
        self._calls[training] += 1
        if self._calls[training].bit_count() > 1:
            return False
        uses_threads = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        self.hides_children = uses_threads or private.is_compiled(module)
        return True

    def start_call(self, module: nn.Module, stack: Stack) -> ModelCall:
        """Note that the module is being called from outside any other module's call."""
        self.is_one_layer = _is_one_layer(module)
        self.has_weights = self.has_weights or next(module.parameters(), None) is not None
        call = ModelCall(stack=stack, root=self, training=module.training)
        # We cannot see the backward pass of a call inside an autograd Function, such as reentrant
        # checkpointing. So assume that it gets one.
        call.got_gradient = not call.is_grad_enabled and stack.is_inside("torch.autograd.function")
        return call

    def effect(self, module: nn.Module) -> str | None:
        """What the module does in train mode only, such as "drops random values"."""
        if self.is_torch_layer:
            return effect_in_training(module)
        in_eval = self.probes.get(False)
        in_training = self.probes.get(True)
        if in_training is None:
            return in_eval.effect if in_eval else None
        # Noise in both modes, as in a VAE's sampling, is no effect of the mode.
        if in_training.drew_random_numbers and not (in_eval and in_eval.drew_random_numbers):
            return in_training.effect or DRAWS
        return in_training.effect

    def set_mode(self, module: nn.Module, change: ModeChange) -> None:
        """Note that a `train()` or `eval()` is about to reach this module."""
        previous = self.change
        if change.training:
            self.is_frozen = False
            change.is_redundant |= module.training and self.was_trained
            if previous and not previous.training and previous.caller and change.caller:
                change.undoes_eval |= previous.caller.has_same_function(change.caller)
        elif self._is_being_frozen(module, change):
            self.is_frozen = True
        elif not module.training and not change.is_by_user:
            return  # a library repeats `eval()`, and the earlier cause is the one to report
        self.change = change

    def _is_being_frozen(self, module: nn.Module, change: ModeChange) -> bool:
        """Whether this `eval()` sets the module up for training, and is not for an evaluation."""
        previous = self.change
        if previous is None or previous.first_call:
            return False  # in a setup, two changes follow each other with no call between them
        if previous.training:  # model.train(); model.backbone.eval()
            return change.target is not previous.target
        # `model = Net().eval(); evaluate(model); fit(model)`, where `evaluate` has an `eval()` of
        # its own. The first `eval()` was then not needed for the evaluation, so it is for `fit`.
        return previous.is_by_user and not module.training and not self.was_trained


def _is_one_layer(module: Any) -> bool:
    return next(module.children(), None) is None


@dataclass(eq=False)
class ModelCall:
    """A call of a module, the `root`, from outside any other module's call."""

    stack: Stack
    root: ModuleRecord
    training: bool
    # The layers to which the mode mattered. Each one in train mode comes with its effect, and each
    # one in eval mode with whether a gradient can pass through it.
    in_train_mode: dict[ModuleRecord, str] = field(default_factory=dict)
    in_eval_mode: dict[ModuleRecord, bool] = field(default_factory=dict)
    changes: set[ModeChange] = field(default_factory=set)  # what put them in their modes
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    # Autograd numbers its nodes in order. The call made those in range(first_node, end_node).
    first_node: int = field(default_factory=private.next_node_number)
    end_node: int = 0
    steps_before: int = 0  # how many optimizer steps the program had taken
    backward_passes_before: int = 0
    got_gradient: bool = False  # a backward pass has reached it
    was_recomputed: bool = False  # activation checkpointing has run it again

    def add_layer(self, layer: ModuleRecord, module: nn.Module, passes_gradient: bool) -> None:
        effect = layer.effect(module)
        if effect and module.training:
            self.in_train_mode[layer] = effect
        elif effect:
            self.in_eval_mode[layer] = passes_gradient

    def finish(self) -> None:
        """Note that the call has returned, and so has used the modes that its layers are in."""
        self.end_node = private.next_node_number() if self.is_grad_enabled else self.first_node
        # The root counts too: in eval mode, a fused kernel may run in place of its layers.
        layers = self.root, *self.in_train_mode, *self.in_eval_mode
        self.changes = {layer.change for layer in layers if layer.change}
        for change in self.changes:
            first = change.first_call or self
            change.first_call = first
            if first.stack is self.stack and first.steps_before < self.steps_before:
                change.first_call_recurs = True
        for layer in self.in_train_mode:
            layer.last_call_in_train_mode = self

    def mark_as_trained(self) -> None:
        """Note that a backward pass has reached the call's weights."""
        for layer in self.in_train_mode:
            layer.was_trained = True
            if layer.change:
                layer.change.led_to_training = True
                layer.change.stack.once_led_to_training = True
        for change in self.changes:
            change.led_to_training |= not change.training and change.first_call is self

    def judge_train_mode(self) -> ModuleRecord | None:
        """Return the first layer whose train mode is not meant. If there is none, note that."""
        for layer in self.in_train_mode:
            if not self._means_train_mode(layer):
                return layer
        if self.in_train_mode:  # train mode was meant, which helps to excuse later calls from here
            self.stack.had_deliberate_call = True
        return None

    def judge_eval_mode(self) -> ModuleRecord | None:
        """Mark the layers whose eval mode is meant, and return the first other one that trains."""
        for layer in self.in_eval_mode:
            layer.is_frozen |= self._means_eval_mode(layer)
        trained = (layer for layer, passes_gradient in self.in_eval_mode.items() if passes_gradient)
        return next((layer for layer in trained if not layer.is_frozen), None)

    def _means_train_mode(self, layer: ModuleRecord) -> bool:
        """Whether `train()` was called for this use of the layer."""
        change = layer.change
        if change is None or not change.training or change.caller is None:
            return False  # the layer is new, or `training` was assigned, or no caller is known
        if self._singles_out(layer, change) and (not self.training or layer is self.root):
            return True  # model.eval(); model.dropout.train(); model(x)
        if change.stack.exporter:
            # torch.onnx.export(training=TRAINING) calls `train()` itself. That excuses the calls
            # that the same line of the user's code leads to.
            return change.stack.user_frames == self.stack.user_frames
        if change.led_to_training:
            return False  # model.train(); fit(model); model(x)

        # The setter is the function that called `train()`.
        first = change.first_call or self
        setter_is_running = self.stack.runs_function_of(change.caller)
        setter_made_first_call = first.stack.runs_function_of(change.caller)
        # A line that once ran in a train mode that was meant, such as a sampling loop's, is not
        # reported just because the `train()` is now further back.
        if not self.stack.had_deliberate_call:
            if setter_made_first_call and not setter_is_running:
                return False  # sample(model); model(x), where `sample` called `train()` for itself
            if first.steps_before < self.steps_before:
                return False  # teacher.train(); distil(teacher, student); teacher(x)
        if change.undoes_eval:
            # `model.eval(); ...; model.train()` often ends an evaluation, for the next epoch. It
            # counts only within the setter, and only if training never followed that line.
            return setter_is_running and not change.stack.once_led_to_training
        # Either the user wrote `model.train(); model(x)`, or a library function does both.
        is_called_by_library = not self.stack.frames[0].is_user_code
        return change.is_by_user or (setter_is_running and is_called_by_library)

    def _means_eval_mode(self, layer: ModuleRecord) -> bool:
        """Whether the program means to train in eval mode: that was the first thing done in it."""
        change = layer.change
        if change is None:
            # It was copied or unpickled in eval mode, or changed before the watching began. That
            # counts as meant if the model around it is in train mode, or if it is called alone.
            return self.training or self.root.is_one_layer
        if self._singles_out(layer, change):
            return True  # model.norm.eval(); fit(model)
        if not change.led_to_training:
            return False  # model.eval(); score = model(x); fit(model)
        if change.is_by_user:
            return True  # model.eval(); fit(model)
        # A library's `eval()` is meant if the user's line that led to it also trains, as in
        # `trainer.fit(model)`, but not if that line has ended, as in `from_pretrained(name)`.
        user_frames = change.stack.user_frames
        return not user_frames or user_frames[0] in self.stack.frames

    def _singles_out(self, layer: ModuleRecord, change: ModeChange) -> bool:
        """Whether the mode was set on this layer alone, although it is part of a larger model."""
        # Under `model.encode(x)`, each layer is the root of a call, but is still part of a model.
        is_part = layer is not self.root or self.stack.frames[0].is_in_module_class
        return is_part and change.is_on_one_layer
