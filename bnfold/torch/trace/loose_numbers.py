"""Mark the module calls that Python numbers can reach from outside: as arguments, results or attributes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch.model.private import tree_leaves
from bnfold.torch.model.tensors import paths_around
from bnfold.torch.trace.calls import Frame, Trace
from bnfold.torch.trace.unrecorded import names_in_forward, names_set_in_forward


def defaults_of(function: Any) -> list[Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # TorchScript's have none to read
        return []
    return [
        parameter.default for parameter in parameters if parameter.default is not parameter.empty
    ]


def note_arguments(frame: Frame, items: Any, from_counts: bool) -> None:
    """Marks the frame if `items`, which come from code whose numbers can change, hold anything but tensors."""
    plain = [leaf for leaf in tree_leaves(items) if not isinstance(leaf, Tensor)]
    frame.is_given_numbers |= bool(plain)
    frame.is_given_dtype |= frame.path is None and any(
        isinstance(leaf, torch.dtype) for leaf in plain
    )
    frame.is_given_counts |= from_counts and not all(
        isinstance(leaf, bool | float | str | None) for leaf in plain
    )


def note_attributes(
    trace: Trace, modules: Mapping[str, nn.Module], before: Mapping[str, dict[str, Any]]
) -> set[str]:
    """Marks the calls of modules that set or read a changing attribute, which may carry a size or a value.

    `before` holds each module's attributes ahead of the call. Returns the modules that had one set.
    """
    setters = (
        path
        for path, frames in trace.frames.items()
        if any(frame.has_loose_numbers for frame in frames)
    )
    set_by = {path: names_set_in_forward(modules[path]) for path in setters}
    changed = set()
    for path, module in modules.items():
        ancestry = [outer for outer in paths_around(path) if outer in modules]
        in_code = {name for outer in ancestry for name in set_by.get(outer, ())}
        assigned = {
            name for name, item in vars(module).items() if before[path].get(name, ...) is not item
        }
        numbers = {name for name in assigned | in_code if _holds_numbers(vars(module).get(name))}
        if not assigned and not numbers:
            continue
        changed.add(path)
        readers = (
            outer for outer in ancestry if not numbers.isdisjoint(names_in_forward(modules[outer]))
        )
        for frame in (
            frame for reader in (path, *readers) for frame in trace.frames.get(reader, ())
        ):
            frame.reads_sizes = True
            frame.keeps_numbers |= bool(numbers)
    return changed


def _holds_numbers(item: Any) -> bool:
    return any(isinstance(leaf, int | float | str | torch.Size) for leaf in tree_leaves(item))
