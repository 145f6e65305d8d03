"""The classes that a folded model contains. Pickles name this file, so it must not move.

A fold keeps every module's path valid, by leaving a stand-in where it removes something:

| Before                                      | After                                   |
|---------------------------------------------|-----------------------------------------|
| a BatchNorm                                 | `Folded`, an `nn.Identity`              |
| a norm with an activation, or a whole block | `Rewritten`, with a generated `forward` |
| the root, if its `forward` must change      | its own class, with such a `forward`    |
| a branch that was merged into one layer     | `Emptied`, which raises if it is called |
| a BatchNorm under `leftover="affine"`       | `ScaleShift`                            |

A `ForwardSpec` is the list of steps from which `forwards.py` generates such a method. The messages
name `keep`, the option of `bnfold.fold` that leaves a module alone.
"""

import importlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from bnfold.errors import InputError
from bnfold.torch.forwards import ForwardSpec, function_of, show_buffers_to_fx, source_of

_BEFORE_THE_FOLD = "Take this step before the fold, or name the module in keep"


class FoldedAway(InputError, AttributeError):
    """Code asked for a part that the fold removed."""


class StandIn(nn.Module):
    """What is left of a module that the fold removed or rewrote."""

    __jit_ignored_attributes__ = ("program",)
    is_stand_in = True

    def train(self, mode: bool = True) -> Self:
        if mode:
            warnings.warn(
                "This model was folded by bnfold and is for inference: its BatchNorm layers are "
                "gone. Train the original and fold it again.",
                stacklevel=1,
            )
        return super().train(mode)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            problem = f"this module has no attribute '{name}', since bnfold has folded it"
            advice = f"Skip this step if it only fuses BatchNorms. {_BEFORE_THE_FOLD}"
            raise FoldedAway(f"{problem}. {advice}") from None


class Folded(StandIn, nn.Identity):
    """Stands where a BatchNorm was.

    It keeps one buffer in a wrong shape, so that its state dict cannot load into an unfolded model.
    torch.fx drops buffers that no code reads, so `forward` shows it that one.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            show_buffers_to_fx(self, input)
        return input


class Rewritten(StandIn):
    """Replaces a module that did more than what was folded. A subclass runs the other steps."""

    program: ForwardSpec  # pickles know it by this name

    def extra_repr(self) -> str:
        return " -> ".join(step.get("call") or step["op"] for step in self.program["steps"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if type(self) is Rewritten:  # the first release pickled this class itself
            self.__class__ = with_forward(Rewritten, self.program, None)


class Emptied(StandIn):
    """Stands for a module whose steps became a part of the generated forward around it."""

    def forward(self, input: Tensor) -> Tensor:
        raise FoldedAway("bnfold has merged this module into another layer. Name it in keep")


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


@dataclass(eq=False)
class AlreadyFused:
    """Replaces a library's own `fuse()`, which has nothing left to do."""

    module: nn.Module

    def __call__(self, *_args: Any, **_kwargs: Any) -> nn.Module:
        return self.module


class CannotSavePretrained:
    """Replaces `save_pretrained`, whose files are for the unfolded class."""

    def __call__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise InputError(
            "from_pretrained would build this model unfolded, and its weights no longer fit that. "
            "Save it with result.save, and open it with bnfold.load"
        )


def with_forward(base: type, spec: ForwardSpec, parameters: Sequence[str] | None) -> type[Any]:
    """A subclass of the same name whose forward has these steps and argument names.

    If `parameters` is None, it takes any number of inputs. An attribute of the instance would not
    do, since torch.fx reads `forward` from the class.
    """
    while getattr(base, "_is_generated", False):  # it was folded before
        base = base.__mro__[1]
    return _subclass(base, json.dumps([spec, parameters]))


@cache
def _subclass(base: type[nn.Module], description: str) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        state = module.__getstate__()  # type: ignore[no-untyped-call]
        return new_instance, (base, description), state

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        if isinstance(getattr(module, name, None), Emptied):  # forward would ignore a new one
            raise FoldedAway(f"bnfold has merged '{name}' into another layer. {_BEFORE_THE_FOLD}")
        base.__setattr__(module, name, value)

    members = {
        "forward": function_of(source_of(*json.loads(description))),
        "__reduce_ex__": reduce,
        "__setattr__": set_attribute,
        "__module__": base.__module__,
        "_is_generated": True,
    }
    return type(base.__name__, (base,), members)


def new_instance(base: type, description: str) -> nn.Module:
    """An empty module of a class from `with_forward`, for pickle and deepcopy to fill."""
    return object.__new__(_subclass(base, description))


def __getattr__(name: str) -> Any:
    if name in ("Forwarding", "RootForward"):  # pickles of the first release look for them here
        return getattr(importlib.import_module("bnfold.torch.former"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
