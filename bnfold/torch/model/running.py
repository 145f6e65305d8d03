"""The contexts in which bnfold runs a model.

`isolated` makes a run repeatable and leaves the user's global state alone. `wrapping_forwards`
intercepts each call of a module. `quiet` keeps PyTorch's logs and warnings from the user.
"""

import logging
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import nn

from bnfold.torch.model.private import is_compiler_loaded


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run the block in inference mode, with no compiler or autocast, and with seeded randomness.

    The random generators get their state back afterwards. Inference mode is needed because only
    there does a dispatch mode see `linear` and `batch_norm` whole, as torch.export does.
    """
    gpus: list[int] = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gpus = list(range(torch.cuda.device_count()))
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if gpus:
            stack.enter_context(torch.autocast("cuda", enabled=False))
        stack.enter_context(torch.inference_mode())
        yield


@contextmanager
def wrapping_forwards(
    modules: Mapping[str, nn.Module], call: Callable[[str, Any, Any, Any], Any]
) -> Iterator[None]:
    """Inside the block, each module runs `call(path, forward, args, kwargs)` for its forward.

    Unlike a hook, this also sees `module.forward(x)`.
    """

    def wrapped(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(forward)(lambda *args, **kwargs: call(path, forward, args, kwargs))

    originals = {path: vars(module).get("forward") for path, module in modules.items()}
    wrappers = {path: wrapped(path, module.forward) for path, module in modules.items()}
    for path, module in modules.items():
        vars(module)["forward"] = wrappers[path]
    try:
        yield
    finally:
        for path, module in modules.items():
            # If the model has assigned a new forward in the meantime, that one stays.
            if vars(module).get("forward") is wrappers[path]:
                del vars(module)["forward"]
                if originals[path] is not None:
                    vars(module)["forward"] = originals[path]


@contextmanager
def quiet() -> Iterator[None]:
    """Silence logs and warnings, since PyTorch's exporters log tracebacks and their own trouble."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
