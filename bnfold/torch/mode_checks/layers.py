"""What the watcher knows about each module: whether its mode matters, and who last set it."""

import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from bnfold.torch.mode_checks.guard import WATCHED, functional_effect
from bnfold.torch.model.private import (
    Dropout,
    NormBase,
    children_of,
    hide_from_compiler,
    is_compiled,
)
from bnfold.torch.model.training import DROPS, effect_in_training
from bnfold.watch.record import Model, Switch

_STANDARD = (NormBase, Dropout, nn.MultiheadAttention, nn.RNNBase)
_FUNCTIONAL = vars(torch.nn.functional)


@dataclass(eq=False, slots=True)
class Layer:
    """Kept beside the module and never in it, so that copies and pickles are as they would be."""

    module: "weakref.ref[nn.Module]"
    is_standard: bool
    """One of PyTorch's own layers, whose settings say what it does in train mode."""
    reads_mode: bool
    is_sealed: bool = False
    """Whether its layers run out of sight: compiled, or on other threads."""
    calls: list[int] = field(default_factory=lambda: [0, 0])
    probed: list[str | None] = field(default_factory=lambda: [None, None])
    """What a probe saw it do, like `calls` for eval mode and for train mode."""
    switch: Switch | None = None
    is_switched_alone: bool = False
    first_use: Any = None
    """The first call since it was put in eval mode."""
    was_trained: bool = False
    is_frozen: bool = False
    """Whether it is kept in eval mode on purpose."""
    as_model: Model | None = None

    def effect(self, module: nn.Module) -> str | None:
        """What the module does in train mode only."""
        if self.is_standard:
            return effect_in_training(module)
        return self.probed[True] or (None if module.training else self.probed[False])

    def is_due(self, module: nn.Module) -> bool:
        """Counts a call, and says whether to look at the module again: at the 1st, 2nd, 4th, 8th and so on."""
        mode = bool(module.training)
        count = self.calls[mode] = self.calls[mode] + 1
        if count & (count - 1):
            return False
        self.is_sealed = is_compiled(module) or (
            isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        )
        return True

    def model(self, module: nn.Module) -> Model:
        if self.as_model is None:
            has_weights = next(module.parameters(), None) is not None
            self.as_model = Model(type(module).__name__, not children_of(module), has_weights)
        return self.as_model


class Layers:
    """By identity, since a module may define `__eq__`."""

    def __init__(self) -> None:
        self._known: dict[int, Layer] = {}
        self._readers: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

    def of(self, module: nn.Module) -> Layer:
        layer = self._known.get(id(module))
        if layer is None:
            key, known, kind = id(module), self._known, type(module)
            is_standard = isinstance(module, _STANDARD) and kind.forward.__module__.startswith(
                "torch.nn."
            )
            if kind not in self._readers:
                self._readers[kind] = _reads_mode(kind)

            def forget(_: object) -> None:
                known.pop(key, None)

            hide_from_compiler(forget, with_callees=True)
            layer = known[key] = Layer(
                weakref.ref(module, forget), is_standard, self._readers[kind]
            )
        return layer


def _reads_mode(kind: type) -> bool:
    def reads(code: CodeType) -> bool:
        return "training" in code.co_names or any(
            reads(c) for c in code.co_consts if isinstance(c, CodeType)
        )

    members = [
        member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values()
    ]
    functions = [member for member in members if isinstance(member, type(reads))]
    for function in functions:  # the list grows by what each decorator wraps
        if (
            isinstance(inner := getattr(function, "__wrapped__", None), type(reads))
            and inner not in functions
        ):
            functions.append(inner)
    return any(reads(function.__code__) for function in functions)


class Probe:
    """Sees the functional calls of one module's own code, such as `F.dropout(x, training=self.training)`.

    It is a profile function. The function mode of `require_eval` would see the same, but it changes tracebacks, the
    place that warnings name, and which attention kernel runs.
    """

    def __init__(self, training: bool) -> None:
        self.training = training
        self.effect: str | None = None

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if self.training and getattr(function, "__name__", "") in ("bernoulli", "bernoulli_"):
                self.effect = self.effect or DROPS
        elif event == "call":
            name = frame.f_code.co_name
            if frame.f_globals is _FUNCTIONAL and any(word in name for word in WATCHED):
                # In eval mode, ask what a dropout would do in train mode.
                forced = {"training": True} if "dropout" in name and not self.training else {}
                self.effect = self.effect or functional_effect(name, {**frame.f_locals, **forced})
            elif name == "compile_wrapper":  # do not slow the compiler down
                sys.setprofile(None)


hide_from_compiler(Probe.__call__, with_callees=True)
