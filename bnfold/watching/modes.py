"""Remember who put each module in its mode, and tell whether the program means that mode.

The watcher keeps a `ModuleRecord` for each module, a `ModeChange` for each `train()` or `eval()`,
and a `ModelCall` for each outermost module call. A `Stack` is the Python frames at such a moment,
innermost first, and a frame `is_own` if it is the user's code and not a library's.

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

_STANDARD_LAYERS = (NormBase, Dropout, nn.MultiheadAttention, nn.RNNBase)


class ModeChange:
    """One call of `train()` or `eval()` on `target`. Its children share it."""

    def __init__(self, stack: Stack, training: bool, target: ModuleRecord) -> None:
        self.stack = stack
        self.training = training
        self.target = target
        self.is_on_one_layer = _is_one_layer(target.module())
        callers = (frame for frame in stack.frames if not frame.is_method("train", "eval"))
        self.caller = next(callers, None)
        self.is_own = self.caller is not None and self.caller.is_own
        self.first_call: ModelCall | None = None  # the first call in the mode that it set
        self.led_to_training = False  # any call after `train()`, or the first after `eval()`
        self.is_kept = False  # its first call ran again after a step, with no new change
        self.undoes_eval = False  # it is a `train()` after an `eval()` in the same function
        self.is_redundant = False  # it is a `train()` on a model that was already being trained


class ModuleRecord:
    """It is kept beside the module and not in it, so that copies and pickles do not change."""

    def __init__(self, module: nn.Module, reference: weakref.ref[nn.Module]) -> None:
        kind: Any = type(module)
        self.module = reference
        self.name: str = kind.__name__
        # PyTorch's own layers say by their settings what they do. Others need a `Probe`.
        is_subclass = isinstance(module, _STANDARD_LAYERS)
        self.is_standard = is_subclass and "torch.nn." in kind.forward.__module__
        self.needs_probe = reads_mode(kind) and not self.is_standard
        self.probes: dict[bool, Probe] = {}  # the last one in each mode
        self._calls = {False: 0, True: 0}  # in each mode
        self.hides_children = False  # they are compiled, or run on other threads

        self.change: ModeChange | None = None  # what put it in its mode
        self.last_call_in_train_mode: ModelCall | None = None
        self.is_loaded = False  # its weights came from a state dict or a file
        self.was_trained = False  # in train mode
        self.is_frozen = False  # it is kept in eval mode on purpose

        # Only for a module that has been the root of a `ModelCall`:
        self.is_one_layer = False
        self.has_weights = False
        self.gradients = 0  # how many backward passes reached it
        self.is_adversarial = False  # it takes turns with another model, as in a GAN

    def count_call(self, module: nn.Module) -> bool:
        """Say whether to examine this call: only the 1st, 2nd, 4th, 8th... in a mode are."""
        training = bool(module.training)
        self._calls[training] += 1
        if self._calls[training].bit_count() > 1:
            return False
        is_parallel = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        self.hides_children = is_parallel or private.is_compiled(module)
        return True

    def start_call(self, module: nn.Module, stack: Stack) -> ModelCall:
        """Note that the module is being called from outside any other module's call."""
        self.is_one_layer = _is_one_layer(module)
        self.has_weights = self.has_weights or next(module.parameters(), None) is not None
        call = ModelCall(stack, self, module.training)
        # An autograd Function, such as reentrant checkpointing, takes its gradient out of sight.
        call.has_gradient = not call.has_grad and stack.is_inside("torch.autograd.function")
        return call

    def effect(self, module: nn.Module) -> str | None:
        """What the module does in train mode only, such as "drops random values"."""
        if self.is_standard:
            return effect_in_training(module)
        in_eval = self.probes.get(False)
        in_training = self.probes.get(True)
        if in_training is None:
            return in_eval.effect if in_eval else None
        if in_training.draws and not (in_eval and in_eval.draws):
            return in_training.effect or DRAWS
        return in_training.effect

    def set_mode(self, module: nn.Module, change: ModeChange) -> None:
        """Note that a `train()` or `eval()` is about to reach this module."""
        previous = self.change
        if change.training:
            self.is_frozen = False
            change.is_redundant |= module.training and self.was_trained
            if previous and not previous.training and previous.caller and change.caller:
                change.undoes_eval |= previous.caller.in_function_of(change.caller)
        elif self._is_being_frozen(module, change):
            self.is_frozen = True
        elif not module.training and not change.is_own:
            return  # a library repeats `eval()`, and the earlier cause is the one to report
        self.change = change

    def _is_being_frozen(self, module: nn.Module, change: ModeChange) -> bool:
        """Whether this `eval()` is part of the setup: no call has followed the last change."""
        if self.change is None or self.change.first_call:
            return False
        if self.change.training:  # as in `model.train(); model.backbone.eval()`
            return change.target is not self.change.target
        return self.change.is_own and not module.training and not self.was_trained


def _is_one_layer(module: Any) -> bool:
    return next(module.children(), None) is None


@dataclass(eq=False)
class ModelCall:
    """A call of a module, the `root`, from outside any other module's call."""

    stack: Stack
    root: ModuleRecord
    training: bool
    # The layers to which the mode mattered: with their effect, or whether a gradient passes them.
    in_train_mode: dict[ModuleRecord, str] = field(default_factory=dict)
    in_eval_mode: dict[ModuleRecord, bool] = field(default_factory=dict)
    changes: set[ModeChange] = field(default_factory=set)  # what put them in their modes
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    first_node: int = field(default_factory=private.next_node_number)  # of its autograd graph
    end_node: int = 0
    step: int = 0  # how many optimizer steps came before it
    backward_passes: int = 0  # and how many backward passes
    has_gradient: bool = False
    was_recomputed: bool = False

    def add_layer(self, layer: ModuleRecord, module: nn.Module, passes_gradient: bool) -> None:
        effect = layer.effect(module)
        if effect and module.training:
            self.in_train_mode[layer] = effect
        elif effect:
            self.in_eval_mode[layer] = passes_gradient

    def finish(self) -> None:
        """Note that the call has returned, and so has used the modes that its layers are in."""
        self.end_node = private.next_node_number() if self.has_grad else self.first_node
        # The root counts too: in eval mode, a fused kernel may run in place of its layers.
        layers = self.root, *self.in_train_mode, *self.in_eval_mode
        self.changes = {layer.change for layer in layers if layer.change}
        for change in self.changes:
            first = change.first_call or self
            change.first_call = first
            change.is_kept |= first.stack is self.stack and first.step < self.step
        for layer in self.in_train_mode:
            layer.last_call_in_train_mode = self

    def mark_as_trained(self) -> None:
        """Note that a backward pass has reached the call's weights."""
        for layer in self.in_train_mode:
            layer.was_trained = True
            if layer.change:
                layer.change.led_to_training = layer.change.stack.led_to_training = True
        for change in self.changes:
            change.led_to_training |= not change.training and change.first_call is self

    def first_layer_left_in_train_mode(self) -> ModuleRecord | None:
        """The first layer in train mode, other than those that were put in it for this call."""
        for layer in self.in_train_mode:
            if not self._means_train_mode(layer):
                return layer
        self.stack.was_deliberate |= bool(self.in_train_mode)
        return None

    def first_layer_left_in_eval_mode(self) -> ModuleRecord | None:
        """The first layer that is trained in eval mode, other than those frozen on purpose."""
        for layer in self.in_eval_mode:
            layer.is_frozen |= self._means_eval_mode(layer)
        trained = (layer for layer, passes_gradient in self.in_eval_mode.items() if passes_gradient)
        return next((layer for layer in trained if not layer.is_frozen), None)

    def _means_train_mode(self, layer: ModuleRecord) -> bool:
        """Whether `train()` was called for this use of the layer."""
        change = layer.change
        if change is None or not change.training or change.caller is None:
            return False
        if self._singles_out(layer, change) and (not self.training or layer is self.root):
            return True  # as for Monte Carlo dropout, or test-time adaptation
        if change.stack.exporter:  # as for `torch.onnx.export(training=TRAINING)`
            return change.stack.own == self.stack.own
        if change.led_to_training:
            return False
        is_running = self.stack.is_in_function_of(change.caller)
        first = change.first_call or self
        has_returned = not is_running and first.stack.is_in_function_of(change.caller)
        if not self.stack.was_deliberate and (has_returned or first.step < self.step):
            return False  # it was meant for an earlier use, such as a teacher's targets
        if change.undoes_eval:  # the `train()` at the end of an evaluation is for the next epoch
            return is_running and not change.stack.led_to_training
        return change.is_own or (is_running and not self.stack.frames[0].is_own)

    def _means_eval_mode(self, layer: ModuleRecord) -> bool:
        """Whether the program means to train in eval mode: that was the first thing done in it."""
        change = layer.change
        if change is None:  # it was copied or unpickled so, or changed before we watched
            return self.training or self.root.is_one_layer
        if self._singles_out(layer, change):
            return True
        if not change.led_to_training:
            return False
        # A library's `eval()` in an earlier call, as in `from_pretrained`, is not the user's.
        own = change.stack.own
        return change.is_own or not own or own[0] in self.stack.frames

    def _singles_out(self, layer: ModuleRecord, change: ModeChange) -> bool:
        """Whether the mode was set on this layer alone, although it is part of a larger model."""
        is_part = layer is not self.root or self.stack.frames[0].in_model
        return is_part and change.is_on_one_layer
