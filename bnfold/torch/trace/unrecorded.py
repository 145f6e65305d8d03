"""Recognise Python code that leaves no operator on the example, or one with its sizes filled in.

A program written from the trace would lack that code, and be wrong on another input.
"""

import inspect
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch.trace.call_sites import assigned_names

_CASTS = frozenset({"to", "type", "type_as", "float", "half", "double", "bfloat16", "cpu", "cuda"})
_CASTS |= {"dtype", "is_floating_point"}


def may_do_more(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, is_input: bool
) -> bool:
    """Whether this function, called on an activation, may run more operators on another input."""
    if name == "__getitem__":  # x[..., :16] is no operator while x is shorter
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(part, slice) and part != slice(None) for part in parts)
    if name.startswith("adaptive_"):  # None stands for the input's size
        sizes = (item for item in (*args, *kwargs.values()) if isinstance(item, tuple | list))
        return any(size is None for item in sizes for size in item)
    return result is args[0] if name == "contiguous" else is_input and name in _CASTS


def has_tensor_bounds(index: Any) -> bool:
    slices = [
        part
        for part in (index if isinstance(index, tuple) else (index,))
        if isinstance(part, slice)
    ]
    return any(
        isinstance(bound, Tensor) for part in slices for bound in (part.start, part.stop, part.step)
    )


def axes_sliced_whole(shape: Sequence[int], index: Any) -> list[int]:
    """The axes that `index` has a slice for, but no operator, since the slice takes all of the example."""
    parts = index if isinstance(index, tuple) else (index,)
    widths = [_axes_indexed(part) for part in parts]
    slices, axis = {}, 0
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, slice):
            slices[axis] = part
        axis += len(shape) - sum(widths) if part is ... else width
    bounded = {axis: part for axis, part in slices.items() if part != slice(None)}
    if not bounded and all(isinstance(part, slice) or part is ... for part in parts):
        bounded = slices  # any of them may be x[:n], with None for n
    return [axis for axis, part in bounded.items() if len(range(shape[axis])[part]) == shape[axis]]


def _axes_indexed(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _forward_code(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The attributes and globals that its code mentions."""
    return getattr(_forward_code(module), "co_names", ())


def names_set_in_forward(module: nn.Module) -> frozenset[str]:
    """The attributes that its forward assigns. Read from the code, since assigning the same value shows nowhere."""
    code = _forward_code(module)
    return assigned_names(code) if code else frozenset()


def asks_for_norm_classes(module: nn.Module) -> bool:
    """Whether its forward tells its children apart by their class, which a folded norm loses."""
    names = names_in_forward(module)
    asks = not {"isinstance", "type", "__class__"}.isdisjoint(names)
    return asks and any(
        word in name for name in names for word in ("BatchNorm", "InstanceNorm", "_NormBase")
    )
