"""Notice when a tensor's size decides a Python branch.

The recorder hands out sizes as integers that tell when they are compared. A comparison that only guards a `raise`
decides nothing about what the model computes.
"""

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from bnfold.torch.trace.arms import BETWEEN

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")


class _Size(int):
    on_branch: Callable[[FrameType], None]
    is_spatial: bool
    """It comes from an axis after the batch and the channels."""
    is_quotient: bool
    """A division of a spatial size went into it, as into a count of groups that follows the input."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def watched(sizes: Any, on_branch: Callable[[FrameType], None], axis: int = 0) -> Any:
    """Wraps a size or shape so that it, and any integer computed from it, calls `on_branch` on a branch."""
    if isinstance(sizes, torch.Size):
        return torch.Size(
            [watched(size, on_branch, position) for position, size in enumerate(sizes)]
        )
    if type(sizes) is not int:
        return sizes
    size = _Size(sizes)
    size.on_branch, size.is_spatial, size.is_quotient = on_branch, axis > 1, False
    return size


def quotient_axes(arguments: Any) -> tuple[int, ...]:
    """The axes of a shape, counted from the end, that are quotients of spatial sizes or are inferred beside one."""
    sizes = [
        size for item in arguments for size in (item if isinstance(item, tuple | list) else [item])
    ]
    found = [isinstance(size, _Size) and size.is_quotient for size in sizes]
    if not any(found):
        return ()
    inferred = [type(size) is int and size == -1 for size in sizes]
    return tuple(axis for axis in range(-len(sizes), 0) if found[axis] or inferred[axis])


def _computing(operator: Any) -> Callable[[_Size, Any], Any]:
    divides = operator.__name__.endswith(("floordiv__", "mod__"))

    def compute(size: _Size, other: Any) -> Any:
        result = watched(operator(size, other), size.on_branch)
        if isinstance(result, _Size):
            sources = [source for source in (size, other) if isinstance(source, _Size)]
            result.is_spatial = any(source.is_spatial for source in sources)
            result.is_quotient = (divides and result.is_spatial) or any(
                source.is_quotient for source in sources
            )
        return result

    return compute


def _testing(operator: Any) -> Callable[..., Any]:
    def test(size: _Size, *other: Any) -> Any:
        caller = sys._getframe(1)
        # PyTorch's own layers only validate sizes.
        is_stock = caller.f_globals.get("__name__", "").startswith(("torch.", "bnfold.torch."))
        if not is_stock and _is_branch(caller.f_code, caller.f_lasti):
            size.on_branch(caller)
        return operator(size, *other)

    return test


for _name in (f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")):
    setattr(_Size, _name, _computing(getattr(int, _name)))
for _name in (f"__{name}__" for name in _TESTS):
    setattr(_Size, _name, _testing(getattr(int, _name)))


@lru_cache(maxsize=1024)
def _is_branch(code: CodeType, offset: int) -> bool:
    steps = list(dis.get_instructions(code))
    position = max(index for index, step in enumerate(steps) if step.offset <= offset)
    if steps[position].opname in ("COMPARE_OP", "CONTAINS_OP"):
        position += 1
    elif steps[position].opname not in BETWEEN and "_IF_" not in steps[position].opname:
        return False  # inside a built-in function, such as max
    while steps[position].opname in BETWEEN:
        position += 1
    jump = steps[position]
    if "_assert" in code.co_names and "POP_JUMP" not in jump.opname:
        return False
    if "_IF_" not in jump.opname:
        return True  # the answer is kept for later
    arms = steps[position + 1 :], [step for step in steps if step.offset >= jump.argval]
    return not any(map(_only_raises, arms))


def _only_raises(steps: list[dis.Instruction]) -> bool:
    last = next(
        (
            step
            for step in steps
            if any(word in step.opname for word in ("JUMP", "RETURN", "RAISE"))
        ),
        None,
    )
    return last is not None and last.opname == "RAISE_VARARGS"
