"""The example calls that a model is folded and verified on."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch.model.failures import failing_as, told
from bnfold.torch.model.tensors import is_plain, tensors_in


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    method: str = "forward"

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Example":
        """A deep copy with each tensor changed."""
        memo: dict[int, Any] = {id(tensor): change(tensor.detach()) for tensor in self.tensors}
        with failing_as(
            lambda cause: InputError(
                f"the example cannot be copied: {told(cause)}. Pass plain data"
            )
        ):
            args, kwargs = copy.deepcopy((self.args, dict(self.kwargs)), memo)
        return replace(self, args=args, kwargs=kwargs)

    def fresh(self) -> "Example":
        """A copy to run on, since models may write to their inputs."""
        return self.mapped(Tensor.clone)

    def run(self, model: nn.Module) -> Any:
        owner, _, name = self.method.rpartition(".")
        module = model.get_submodule(owner)
        return (module if name == "forward" else getattr(module, name))(*self.args, **self.kwargs)

    @property
    def batch_size(self) -> int | None:
        """The first axis of the first tensor."""
        return next(
            (tensor.shape[0] for tensor in self.tensors if tensor.dim() and not tensor.is_nested),
            None,
        )

    def with_extra_sample(self) -> "Example":
        size = self.batch_size
        return self.mapped(lambda x: torch.cat([x, x[:1]]) if is_batched(x, size) else x.clone())

    def variants(self, seed: int) -> "list[Example]":
        """Two variants with other floats, the first with one more sample. Integers may be indices, so they stay."""
        generator = torch.Generator().manual_seed(seed)
        return [
            each.mapped(lambda x: other_values(x, generator))
            for each in (self.with_extra_sample(), self)
        ]

    def without_constants(self, seed: int) -> "Example | None":
        """A copy with noise in place of its floats. None unless all of them are constant."""
        floats = [
            x for x in self.tensors if x.is_floating_point() and is_plain(x) and x.numel() > 1
        ]
        if not floats or any((x != x.flatten()[0]).any() for x in floats):
            return None
        generator = torch.Generator().manual_seed(seed)
        return self.mapped(lambda x: other_values(x, generator))

    def in_float64(self) -> "Example":
        return self.mapped(lambda x: x.double() if x.is_floating_point() else x)

    def failure(self, error: Exception, is_training: bool = False) -> InputError:
        advice = (
            "It is in training mode: call model.eval() first. Otherwise give"
            if is_training
            else "Give"
        )
        return InputError(
            f"the model's {self.method} fails on the example: {told(error)}. "
            f"{advice} arguments that it accepts, on its device and in its dtype"
        )


def is_batched(tensor: Tensor, size: int | None) -> bool:
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dim() > 0
        and tensor.shape[0] == size
    )


def other_values(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if (
        not tensor.is_floating_point()
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.numel() < 2
    ):
        return tensor.clone()
    flat = tensor.flatten()
    if (flat == flat[0]).all():  # zeros or ones would hide a wrong weight
        values = torch.rand(tensor.shape, generator=generator)
    else:
        values = flat[torch.randperm(len(flat), generator=generator)].view(tensor.shape)
    return torch.empty_like(tensor).copy_(values)


def read_examples(
    model: nn.Module, args: Any, kwargs: Any, calls: Sequence[Any] = ()
) -> list[Example]:
    """The main call, if there is one, and then the others."""
    if isinstance(calls, str | Mapping | Tensor):
        calls = [calls]
    examples = [] if args is None and kwargs is None else [_example(args, kwargs)]
    main = examples[0] if examples else None
    for call in calls:
        if isinstance(call, str) and main is not None:
            examples.append(replace(main, method=call))
        elif isinstance(call, tuple | Tensor):
            examples.append(_example(call, None))
        elif isinstance(call, Mapping) and call and set(call) <= {"method", "args", "kwargs"}:
            examples.append(
                _example(call.get("args"), call.get("kwargs"), call.get("method", "forward"))
            )
        else:
            raise InputError(
                "each of calls is a tuple of arguments, a method's name to call with the main example, "
                'or {"method": ..., "args": ..., "kwargs": ...}'
            )
    if not examples:
        raise InputError(
            "a PyTorch model needs an example input, to see what it computes. "
            "Pass its arguments as a tuple after the model, as in (torch.randn(2, 3, 224, 224),), or as kwargs={...}"
        )
    for example in examples:
        _check_method(model, example.method)
    return examples


def _example(args: Any, kwargs: Any, method: str = "forward") -> Example:
    if not isinstance(args, tuple | Tensor | None):
        raise InputError(
            f"args is a {type(args).__name__}. Give a tuple of the model's arguments, such as (example,)"
        )
    if not isinstance(kwargs, Mapping | None):
        raise InputError(
            f"kwargs is a {type(kwargs).__name__}. Give a dict of the model's keyword arguments"
        )
    return Example((args,) if isinstance(args, Tensor) else args or (), kwargs or {}, method)


def _check_method(model: nn.Module, method: str) -> None:
    found: Any = model
    for part in str(method).split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(
            f"{type(model).__name__} has no method {method!r}. Name a method or a submodule in calls"
        )
