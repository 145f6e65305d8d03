"""The example calls on which a model is recorded, verified and timed.

`read_examples` turns the arguments of `bnfold.fold` into a list of `Example`s:

    fold(model, (x,), calls=["encode"])   ->   [Example((x,)), Example((x,), method="encode")]

An `Example` also makes copies of itself with other values or sizes, so that a check does not
depend on what the user happened to pass.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch.model.failures import described, failing_as
from bnfold.torch.model.tensors import is_plain, tensors_in


@dataclass(frozen=True)
class Example:
    """One call of a model. `method` is a dotted path from the model to a method or a submodule."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    method: str = "forward"

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Example":
        """A deep copy with `change` applied to each tensor."""
        # deepcopy takes each tensor's copy from its memo, however deeply the tensor is nested.
        memo: dict[int, Any] = {id(tensor): change(tensor.detach()) for tensor in self.tensors}
        problem = "cannot copy the example"
        with failing_as(lambda error: InputError(f"{problem}: {described(error)}. Pass tensors")):
            args, kwargs = copy.deepcopy((self.args, dict(self.kwargs)), memo)
        return replace(self, args=args, kwargs=kwargs)

    def cloned(self) -> "Example":
        """A copy to run on, since models may write to their inputs."""
        return self.mapped(Tensor.clone)

    def run(self, model: nn.Module) -> Any:
        owner, _, name = self.method.rpartition(".")
        module = model.get_submodule(owner)
        if name == "forward":
            return module(*self.args, **self.kwargs)  # this runs its hooks too
        return getattr(module, name)(*self.args, **self.kwargs)

    @property
    def batch_size(self) -> int | None:
        """The size of axis 0 of the first tensor that has such an axis."""
        return next((len(x) for x in self.tensors if x.dim() and not x.is_nested), None)

    def with_extra_sample(self) -> "Example":
        """A copy whose batch has its first sample once more."""
        size = self.batch_size
        return self.mapped(lambda x: torch.cat([x, x[:1]]) if is_batched(x, size) else x.clone())

    def variants(self, seed: int) -> "list[Example]":
        """Two copies with other floats. The first has one more sample, which a model may refuse."""
        change = partial(other_values, generator=torch.Generator().manual_seed(seed))
        return [self.with_extra_sample().mapped(change), self.mapped(change)]

    def with_noise_for_constants(self, seed: int) -> "Example | None":
        """A copy with noise if each float input repeats one number, as zeros do. Otherwise None."""
        floats = [
            x for x in self.tensors if x.is_floating_point() and is_plain(x) and x.numel() > 1
        ]
        if not floats or not all(map(_is_constant, floats)):
            return None
        return self.mapped(partial(other_values, generator=torch.Generator().manual_seed(seed)))

    def in_float64(self) -> "Example":
        return self.mapped(lambda x: x.double() if x.is_floating_point() else x)

    def failure(self, error: Exception, is_training: bool = False) -> InputError:
        """What to tell the user when the model raises `error` on this call."""
        advice = "Give"
        if is_training:
            advice = "It is in training mode: call model.eval() first. Otherwise give"
        return InputError(
            f"the model's {self.method} fails on the example: {described(error)}. "
            f"{advice} arguments that it accepts, on its device and in its dtype"
        )


def is_batched(tensor: Tensor, size: int | None) -> bool:
    """Whether the tensor's first axis can be a batch of this size."""
    return _is_dense(tensor) and tensor.shape[:1] == (size,)


def other_values(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Shuffle a float tensor, which keeps its range, or give noise for a constant one.

    Integers may be indices, so they stay.
    """
    if not tensor.is_floating_point() or not _is_dense(tensor) or tensor.numel() < 2:
        return tensor.clone()
    if _is_constant(tensor):  # zeros or ones would hide a wrong weight
        values = torch.rand(tensor.shape, generator=generator)
    else:
        order = torch.randperm(tensor.numel(), generator=generator)
        values = tensor.flatten()[order].view(tensor.shape)
    return torch.empty_like(tensor).copy_(values)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def read_examples(
    model: nn.Module, args: Any, kwargs: Any, calls: Sequence[Any] = ()
) -> list[Example]:
    """Read the `args`, `kwargs` and `calls` of `bnfold.fold`. The main call comes first."""
    if isinstance(calls, str | Mapping | Tensor):
        calls = [calls]
    has_main = args is not None or kwargs is not None
    examples = [_example(args, kwargs)] if has_main else []
    for call in calls:
        if isinstance(call, str) and has_main:
            examples.append(replace(examples[0], method=call))
        elif isinstance(call, tuple | Tensor):
            examples.append(_example(call))
        elif isinstance(call, Mapping) and call and set(call) <= {"method", "args", "kwargs"}:
            examples.append(_example(**call))
        else:
            raise InputError(
                "each of calls is a tuple of arguments, a method's name to call with the main "
                'example, or {"method": ..., "args": ..., "kwargs": ...}'
            )
    if not examples:
        raise InputError(
            "a PyTorch model needs an example input, to see what it computes. Pass its arguments "
            "as a tuple after the model, as in (torch.randn(2, 3, 224, 224),), or as kwargs={...}"
        )
    for example in examples:
        _check_method(model, example.method)
    return examples


def _example(args: Any = None, kwargs: Any = None, method: str = "forward") -> Example:
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | None):
        advice = "Give a tuple of the model's arguments, such as (example,)"
        raise InputError(f"args is a {type(args).__name__}. {advice}")
    if not isinstance(kwargs, Mapping | None):
        advice = "Give a dict of the model's keyword arguments"
        raise InputError(f"kwargs is a {type(kwargs).__name__}. {advice}")
    return Example(args or (), kwargs or {}, method)


def _check_method(model: nn.Module, method: str) -> None:
    found: Any = model
    for part in str(method).split("."):
        found = getattr(found, part, None)
    if not callable(found):
        advice = "Name a method or a submodule in calls"
        raise InputError(f"{type(model).__name__} has no method {method!r}. {advice}")
