"""Find out whether the mode matters to a module that is not one of PyTorch's own layers.

It matters if the module reads `self.training` and then draws random numbers, as stochastic depth
does, or calls a function such as `F.dropout(x, training=self.training)`. `watch` and `require_eval`
both ask this. The answer is an *effect*, a phrase for their messages such as "drops random values".
"""

import ctypes
import inspect
import random
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from bnfold.mode_checks import private
from bnfold.torch.model.training import DROPS, RANDOM_LAYERS, UPDATES_STATISTICS

DRAWS = "draws random numbers"
MODE_FUNCTIONS = ("batch_norm", "instance_norm", *RANDOM_LAYERS)
"""Parts of the names of PyTorch's functions that have a training form."""
_FUNCTIONAL = vars(torch.nn.functional)


@lru_cache(maxsize=1024)
def reads_mode(module_class: type) -> bool:
    """Whether `forward`, or a method that it uses, reads an attribute named `training`."""
    names = ["forward"]
    for name in names:  # the list grows as methods name other methods
        for base in module_class.__mro__:
            member = vars(base).get(name)
            if inspect.isfunction(member) and base is not torch.nn.Module:
                code = getattr(inspect.unwrap(member), "__code__", member.__code__)
                names += _names_in(code).difference(names)
    return "training" in names


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def generator_states() -> list[object]:
    """The states of the default generators of Python, numpy and PyTorch."""
    with private.unobserved():
        tensors = [torch.get_rng_state()]
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            tensors.append(torch.cuda.get_rng_state())
        # Read the memory directly: a tracer would record, and warn about, any tensor method.
        states = [ctypes.string_at(state.data_ptr(), state.nbytes) for state in tensors]
    numpy_state: Any = np.random.get_state()
    return [*states, random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]]


def functional_effect(name: str, arguments: dict[str, Any]) -> str | None:
    """What a call of a function in torch.nn.functional does that inference should not."""
    if not arguments.get("training", arguments.get("use_input_stats")):
        return None
    if "_norm" in name:
        return None if arguments.get("running_var") is None else UPDATES_STATISTICS
    return DROPS if arguments.get("p", arguments.get("dropout_p", 1)) else None


class Probe:
    """Finds the effect of one call of a module, without that of the module's children.

    It is a profile function, for `sys.setprofile`. A torch function mode would see the same calls,
    but it changes tracebacks, the lines that warnings name, and which attention kernel runs.
    """

    def __init__(self, training: bool) -> None:
        self._training = training
        self._states: list[object] = []  # of the random generators, when it last started
        self.effect: str | None = None  # what a functional call does, or would do, in train mode
        self.drew_random_numbers = False  # a random generator moved while this probe was running

    @private.hide_from_compiler
    def __call__(self, frame: FrameType, event: str, _argument: Any) -> None:
        name = frame.f_code.co_name
        if event != "call" or self.effect:
            return
        if name == "compile_wrapper":  # torch.compile is starting, and a profiler slows it down
            sys.setprofile(None)
        elif frame.f_globals is _FUNCTIONAL and any(word in name for word in MODE_FUNCTIONS):
            arguments = dict(frame.f_locals)
            if "dropout" in name and not self._training:
                arguments["training"] = True  # ask what it would do in train mode
            self.effect = functional_effect(name, arguments)

    @staticmethod
    def hand_over(old: "Probe | None", new: "Probe | None") -> None:
        """Pause one probe and start the other, as a call enters or leaves a child module."""
        is_ours = sys.getprofile() is old  # the program may be running a profiler of its own
        if is_ours:
            sys.setprofile(None)
        states = generator_states()
        if old:
            old.drew_random_numbers |= states != old._states
        if new:
            new._states = states
        if is_ours:
            sys.setprofile(new)
