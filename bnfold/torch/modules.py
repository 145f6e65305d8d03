"""The modules that a folded model contains. Pickles refer to these names, so they must not move."""

import inspect
import json
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from types import CodeType
from typing import Any, Self

import torch
from torch import Tensor, nn

from bnfold.torch.former import FoldedAway, former_norm
from bnfold.torch.forwards import Program, function_of, source_of


class _InferenceOnly(nn.Module):
    __jit_ignored_attributes__ = ("program", "_former_norm")

    def train(self, mode: bool = True) -> Self:
        if mode:
            warnings.warn(
                "This model was folded by bnfold and is for inference: its BatchNorm layers are gone. "
                "Train the original and fold it again.",
                stacklevel=1,
            )
        return super().train(mode)

    def __getattr__(self, name: str) -> Any:
        """Gives a removed BatchNorm's tensors as those of the identity, to readers for whom that must be right."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            former = former_norm(self)
        if former is not None and name in (*former.parameters, *former.buffers):
            reader = sys._getframe(1)
            adds_bias = reader.f_globals.get("__name__") == "torch.nn.utils.fusion"
            is_forward = reader.f_code.co_name in former.named_in
            if is_forward or (former.layer is not None and (adds_bias or not former.carries_bias)):
                return former.tensors(with_bias=False)[name]
        raise FoldedAway(
            f"this module has no attribute '{name}': bnfold has folded it. "
            "Skip this step if it only fuses BatchNorms. Otherwise take it before the fold, or name the module in keep"
        )

    def __prepare_scriptable__(self) -> Self:
        """TorchScript compiles branches that never run, and sees only the attributes that are stored."""
        if (former := former_norm(self)) and former.named_in:
            vars(self).update(former.tensors(with_bias=False))
        return self


class Folded(_InferenceOnly, nn.Identity):
    """Stands where a BatchNorm was."""


class Rewritten(_InferenceOnly):
    """Replaces a module that did more than the part that was folded. A subclass runs its program, to do the rest."""

    program: Program

    def extra_repr(self) -> str:
        return " -> ".join(step.get("call") or step["op"] for step in self.program["steps"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if type(self) in (
            Rewritten,
            Forwarding,
        ):  # release c8871d0 pickled these classes themselves
            self.__class__ = running(
                type(self), self.program, ["input"] if type(self) is Forwarding else None
            )


class Emptied(_InferenceOnly):
    """Holds what is left of a module whose steps became part of a program around it."""


class Forwarding(Rewritten):
    """In pickles of release c8871d0, a `Rewritten` that only calls one child."""


class RootForward:
    """In pickles of release c8871d0, an attribute that stands in for the root's forward method."""

    __name__ = "forward"
    model: nn.Module

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model = state["model"]
        if "program" in state:
            self.model.__class__ = running(type(self.model), state["program"], state["names"])

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return type(self.model).forward.__code__

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Any:
        return type(self.model).forward(self.model, *args, **kwargs)


class ScaleShift(nn.Module):
    """A BatchNorm as a multiplication and an addition along one axis."""

    def __init__(self, channels: int, axis: int, device: str | None = None) -> None:
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(channels, device=device))
        self.bias = nn.Parameter(torch.zeros(channels, device=device))

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 1 - self.axis % x.dim())
        return x * self.weight.view(shape) + self.bias.view(shape)


def running(base: type, program: Program, parameters: Sequence[str] | None) -> type[Any]:
    """A subclass of the same name whose forward runs the program. torch.fx reads forward from the class alone."""
    while getattr(base, "_runs_program", False):  # it was folded before
        base = base.__mro__[1]
    return _subclass(base, json.dumps([program, parameters]))


@cache
def _subclass(base: type, description: str) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return new_instance, (base, description), module.__getstate__()  # type: ignore[no-untyped-call]

    forward = function_of(source_of(*json.loads(description)))
    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
        "_runs_program": True,
    }
    return type(base.__name__, (base,), members)


def new_instance(base: type, description: str) -> nn.Module:
    """Makes an empty module of a class from `running`, for pickle and deepcopy to fill."""
    return object.__new__(_subclass(base, description))
