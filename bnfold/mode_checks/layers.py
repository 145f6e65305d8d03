"""What the watcher knows about each module and call: whether the mode matters, and who set it."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from bnfold.mode_checks import private
from bnfold.mode_checks.effects import DRAWS, Probe, reads_mode
from bnfold.torch.model.training import effect_in_training
from bnfold.watching.facts import InTrainMode, Model, Switch
from bnfold.watching.stacks import Stack

_STANDARD = (private.NormBase, private.Dropout, nn.MultiheadAttention, nn.RNNBase)


@dataclass(eq=False, slots=True)
class Layer:
    """It is kept beside the module and not in it, so that copies and pickles do not change."""

    module: "weakref.ref[nn.Module]"
    is_standard: bool
    """Whether it is one of PyTorch's own layers, whose settings say what it does in train mode."""
    reads_mode: bool
    hides_children: bool = False
    """Whether its children run out of sight: compiled, or on other threads."""
    calls: dict[bool, int] = field(default_factory=lambda: {False: 0, True: 0})
    probes: dict[bool, Probe] = field(default_factory=dict)
    """The last probe in each mode. Like `calls`, it is indexed by `module.training`."""
    switch: Switch | None = None
    last_call_in_training: "Call | None" = None
    is_loaded: bool = False
    was_trained: bool = False
    is_frozen: bool = False
    """Whether it is kept in eval mode on purpose."""
    model: Model | None = None

    def effect(self, module: nn.Module) -> str | None:
        """What the module does in train mode only."""
        if self.is_standard:
            return effect_in_training(module)
        in_eval = self.probes.get(False)
        in_training = self.probes.get(True)
        if in_training is None:
            return in_eval.effect if in_eval else None
        if in_training.draws and not (in_eval and in_eval.draws):
            return in_training.effect or DRAWS
        return in_training.effect

    def count_call(self, module: nn.Module) -> bool:
        """Returns whether to inspect the module: at its 1st, 2nd, 4th, 8th... call in a mode."""
        training = bool(module.training)
        self.calls[training] += 1
        if self.calls[training].bit_count() > 1:
            return False
        is_parallel = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        self.hides_children = is_parallel or private.is_compiled(module)
        return True

    def as_model(self, module: nn.Module) -> Model:
        if self.model is None:
            has_weights = next(module.parameters(), None) is not None
            self.model = Model(type(module).__name__, is_one_layer(module), has_weights)
        return self.model

    def set_mode(self, module: nn.Module, switch: Switch) -> None:
        """Notes that `train()` or `eval()` is about to reach this module."""
        previous = self.switch
        if switch.training:
            self.is_frozen = False
            switch.is_redundant |= module.training and self.was_trained
            if previous and not previous.training and previous.caller and switch.caller:
                switch.restores |= previous.caller.in_function_of(switch.caller)
        elif self._is_being_frozen(module, switch):
            self.is_frozen = True
        elif not module.training and not switch.is_own:
            return  # a library repeats `eval()`, and the earlier cause is the one to report
        self.switch = switch

    def _is_being_frozen(self, module: nn.Module, switch: Switch) -> bool:
        """Whether this `eval()` is part of the setup: no call has followed the last switch."""
        if self.switch is None or self.switch.first_call:
            return False
        if self.switch.training:  # as in `model.train(); model.backbone.eval()`
            return switch.target is not self.switch.target
        return self.switch.is_own and not module.training and not self.was_trained

    def describe(self, root: nn.Module | None, effect: str) -> str:
        module = self.module()
        if module is None or root is None:
            return f"a layer that is made in each call {effect}"
        paths = {id(inner): path for path, inner in root.named_modules()}
        parts = paths.get(id(module), "").split(".")
        path = ".".join(part for part in parts if part not in private.WRAPPED_MODULES)
        name = type(module).__name__
        return f"{name} '{path}' {effect}" if path else f"{name} {effect}"


@dataclass(eq=False)
class Call:
    """A call of a module from outside any other module's call."""

    stack: Stack
    root: Layer
    model: Model
    training: bool
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    first_node: int = field(default_factory=private.next_node_number)
    end_node: int = 0
    in_train_mode: dict[Layer, str] = field(default_factory=dict)
    """The layers that ran in train mode, each with its effect."""
    in_eval_mode: dict[Layer, bool] = field(default_factory=dict)
    """The layers that ran in eval mode, and whether a gradient can pass through each."""
    switches: set[Switch] = field(default_factory=set)
    entry: InTrainMode | None = None
    step: int = 0
    backward_passes: int = 0
    has_gradient: bool = False
    was_recomputed: bool = False


def is_one_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None


class Layers:
    """Finds a module's `Layer` by identity, since a module may define `__eq__`."""

    def __init__(self) -> None:
        self._known: dict[int, Layer] = {}

    def of(self, module: nn.Module) -> Layer:
        key = id(module)
        if key not in self._known:

            def forget(_reference: object) -> None:
                self._known.pop(key, None)

            private.hide_from_compiler(forget)
            kind: Any = type(module)
            is_standard = isinstance(module, _STANDARD) and "torch.nn." in kind.forward.__module__
            self._known[key] = Layer(weakref.ref(module, forget), is_standard, reads_mode(kind))
        return self._known[key]
