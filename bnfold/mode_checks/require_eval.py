"""`require_eval`: raise when a layer runs in training mode.

Users put `with require_eval():` around inference, to catch a missing `eval()` on that thread. A
`TorchFunctionMode` sees norms and dropout before they run, also in compiled and exported models.
Other layers that depend on the mode, such as stochastic depth, are caught when they return: their
code reads `training`, and the state of a random generator has changed during the call.

An *effect* is what a layer does only in training, as a phrase such as "drops random values".
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import TrainingModeError
from bnfold.mode_checks import effects, hooks
from bnfold.report.types import Finding
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OpOverload, is_compiler_loaded
from bnfold.torch.model.training import (
    in_training,
    operator_effect,
    operator_finding,
    training_effect,
)


@contextmanager
def require_eval() -> Iterator[None]:
    thread = threading.get_ident()

    def refuse_random_draws(args: tuple[Any, ...], *_: Any) -> hooks.Observing:
        module = args[0]
        module_class: Any = type(module)
        if threading.get_ident() == thread and module.training and effects.reads_mode(module_class):
            states = effects.generator_states()
            result = yield  # the module runs here
            if result is not hooks.FAILED and effects.generator_states() != states:
                path = _path_of(module, _running_modules())
                raise TrainingModeError([in_training(path, module, effects.DRAWS)])

    with hooks.MODULE_CALL.observed_by(refuse_random_draws), _FunctionGuard():
        yield


class _FunctionGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        effect = None
        if any(word in name for word in effects.MODE_FUNCTIONS):
            effect = _effect(func, name, args, kwargs)
        # A BatchNorm in train mode adds 1 to `num_batches_tracked` before it normalises. Look at
        # such an addition too, so that the error comes before any buffer has changed.
        is_count = name == "add_" and getattr(args[0], "dtype", None) is torch.int64
        if effect or is_count:
            refuse = _refuse
            if is_compiler_loaded():  # the compiler cannot trace a walk up the stack
                refuse = torch.compiler.disable(_refuse)  # type: ignore[no-untyped-call]
            refuse(name, effect)
        return func(*args, **kwargs)


def _effect(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The effect of one call of a norm, dropout, attention or RNN function, by its arguments."""
    if hasattr(func, "__code__"):  # a function of torch.nn.functional
        arguments = dict(zip(func.__code__.co_varnames, args, strict=False))
        return effects.functional_effect(name, arguments | kwargs)
    if not isinstance(func, OpOverload):  # a built-in, which has an aten operator of its name
        overloads = getattr(torch.ops.aten, name, None)
        if overloads is None:
            return None
        overload = overloads.overloads()[0]
        # An RNN has one signature for a packed sequence, whose fourth argument is the list of
        # weights, and another for a plain tensor.
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            is_packed = len(args) > 3 and isinstance(args[3], list | tuple)
            overload = "data" if is_packed else "input"
        func = getattr(overloads, overload)
    return operator_effect(func, schema_of(func).name, by_name(func, args, kwargs))


def _refuse(name: str, effect: str | None) -> None:
    """Raise for the innermost running module if it is a layer in training mode, or for the call.

    `effect` is None for an integer `add_`, which is no reason to raise by itself.
    """
    running = _running_modules()
    module = running[0] if running else None
    if module is not None:
        module_effect = training_effect(module)
        if module_effect:
            raise TrainingModeError([in_training(_path_of(module, running), module, module_effect)])
    # Outside a module in training mode, bernoulli is deliberate sampling.
    if effect is None or ("bernoulli" in name and (module is None or not module.training)):
        return
    if module is not None:
        raise TrainingModeError([operator_finding(_path_of(module, running), module, name, effect)])
    message = f"{name} {effect}"
    finding = Finding(
        code="training-mode", layer=name, message=message, remedy="Pass training=False"
    )
    raise TrainingModeError([finding])


def _running_modules() -> list[nn.Module]:
    """The modules whose methods are on Python's stack, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    modules = (frame.f_locals.get("self") for frame in methods)
    return [module for module in modules if isinstance(module, nn.Module)]


def _path_of(module: nn.Module, running: list[nn.Module]) -> str:
    """The module's path in the outermost running module that holds it."""
    for outer in reversed(running):
        for path, inner in outer.named_modules():
            if inner is module:
                return str(path)
    return ""
