"""`require_eval`: raise as a layer is about to run in training mode.

A function mode belongs to one thread and nests by itself. Global module hooks would do neither, and would make
every module look hooked to a fold.
"""

import sys
from contextlib import ContextDecorator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import TrainingModeError
from bnfold.report.types import Finding
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OpOverload, is_compiler_loaded
from bnfold.torch.model.training import (
    DROPS,
    RANDOM_LAYERS,
    UPDATES_STATISTICS,
    in_training,
    operator_effect,
    operator_finding,
    training_effect,
)

WATCHED = ("batch_norm", "instance_norm", *RANDOM_LAYERS)


class Guard(TorchFunctionMode, ContextDecorator):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # Also catch the `add_` with which a BatchNorm counts the batch, since it runs before the norm itself.
        is_count = (
            name == "add_" and isinstance(args[0], torch.Tensor) and args[0].dtype is torch.int64
        )
        effect = (
            _effect(func, name, args, kwargs) if any(word in name for word in WATCHED) else None
        )
        if is_count or effect:
            # Keep torch.compile out of `_refuse`: it walks the stack, which the compiler cannot trace.
            refuse = torch.compiler.disable(_refuse) if is_compiler_loaded() else _refuse  # type: ignore[no-untyped-call]
            refuse(name, effect)
        return func(*args, **kwargs)


def _refuse(name: str, effect: str | None) -> None:
    """Raises `TrainingModeError`, unless the running module shows that the call has nothing to do with training."""
    path, module = _running_module()
    if module is not None and (own := training_effect(module)):
        raise TrainingModeError([in_training(path, module, own)])
    # Allow bernoulli outside a module in training mode: there it is deliberate sampling, not stochastic depth.
    if effect is None or ("bernoulli" in name and (module is None or not module.training)):
        return
    if module is not None:
        raise TrainingModeError([operator_finding(path, module, name, effect)])
    remedy = "Pass training=False"
    raise TrainingModeError(
        [Finding(code="training-mode", layer=name, message=f"{name} {effect}", remedy=remedy)]
    )


def _effect(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    if isinstance(func, OpOverload):
        return operator_effect(func, schema_of(func).name, by_name(func, args, kwargs))
    if hasattr(func, "__code__"):  # torch.nn.functional
        return functional_effect(
            name, dict(zip(func.__code__.co_varnames, args, strict=False)) | kwargs
        )
    overload = _overload(name, args)
    return None if overload is None else _effect(overload, name, args, kwargs)


def functional_effect(name: str, given: dict[str, Any]) -> str | None:
    """What a function of torch.nn.functional does, with these arguments, that inference should not."""
    if not given.get("training", given.get("use_input_stats")):
        return None
    if "_norm" in name:
        return None if given.get("running_var") is None else UPDATES_STATISTICS
    return DROPS if given.get("p", given.get("dropout_p", 1)) else None


def _overload(name: str, args: Any) -> Any:
    """The aten operator behind one of torch's own functions."""
    packet = getattr(torch.ops.aten, name, None)
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        is_packed = len(args) > 3 and isinstance(args[3], list | tuple)
        return getattr(packet, "data" if is_packed else "input")
    return None if packet is None else getattr(packet, packet.overloads()[0])


def _running_module() -> tuple[str, nn.Module | None]:
    """The innermost module on Python's stack, with its path in the outermost one that holds it."""
    running: list[nn.Module] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and isinstance(
            owner := frame.f_locals.get("self"), nn.Module
        ):
            running.append(owner)
        frame = frame.f_back
    named = (pair for outer in reversed(running) for pair in outer.named_modules())
    return next(((path, module) for path, module in named if module is running[0]), ("", None))
