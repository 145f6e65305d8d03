"""Decide which dotted names in a .pt2 file are safe for PyTorch to look up.

Each attribute that it reads on the way can be a property or a lazy import. What it finds, a control-flow operator
can call.
"""

import inspect
import math
import operator
from collections.abc import Collection
from types import FunctionType, ModuleType

import torch
from torch import fx, nn

from bnfold.torch.model.private import (
    ADDED_BY_UNLIFTING,
    MADE_ON_DEMAND,
    OperatorBase,
    OpOverloadPacket,
)

_MISSING = object()
_ROOTS = {"torch.nn": torch.nn, "torch": torch, "_operator": operator, "math": math}


def is_plain_source(name: str) -> bool:
    """Whether an entry of `source_fn_stack` leads through PyTorch's modules to a class or function, or nowhere."""
    # The loader goes by how the name starts, so it looks for torchvision.ops.x at torch.ops.x.
    root = next((root for root in _ROOTS if name.startswith(root)), None)
    if root is None:
        return not name.startswith("#")  # an extension's handler would get it
    found: object = _ROOTS[root]
    parts = name.split(".")[root.count(".") + 1 :]
    for index, part in enumerate(parts):
        if found is torch.ops:
            return _is_operator_name(parts[index:])
        owner, found = found, inspect.getattr_static(found, part, _MISSING)
        if found is _MISSING:
            return not _makes_attribute(owner, part)
        if not isinstance(owner, ModuleType) or owner.__name__.partition(".")[0] not in (
            "torch",
            "operator",
            "math",
        ):
            return False
    return not parts or isinstance(found, type | OperatorBase) or inspect.isroutine(found)


def _is_operator_name(parts: list[str]) -> bool:
    """Whether the parts name an operator of `torch.ops`, or nothing. Looking up a missing one is harmless."""
    found: object = torch.ops
    for part in parts:
        owner, found = found, inspect.getattr_static(found, part, _MISSING)
        if found is _MISSING:
            found = getattr(owner, part, _MISSING)
        if found is _MISSING:
            return True
        if not isinstance(found, ModuleType | OpOverloadPacket | OperatorBase):
            return False
        if type(found).__module__.partition(".")[0] != "torch":
            return False
    return True


def _makes_attribute(owner: object, name: str) -> bool:
    """Whether asking for an attribute that is not there can run something."""
    if owner is torch:
        return name in MADE_ON_DEMAND
    return type(owner) not in (ModuleType, FunctionType) or "__getattr__" in vars(owner)


def stray_member(tensors: Collection[str], subgraphs: Collection[str]) -> str | None:
    """Finds a name that would lead to a built-in attribute of a module or tensor, not to the file's own data."""
    of_module = set(dir(nn.Module()))
    of_root = {*dir(fx.GraphModule(nn.Module(), fx.Graph())), *ADDED_BY_UNLIFTING}
    ends = {*tensors, *subgraphs}
    for name in tensors:
        owners = name.split(".")[:-1]
        for depth, owner in enumerate(owners):
            if owner in (of_module if depth else of_root) or ".".join(owners[: depth + 1]) in ends:
                return name
    return next((name for name in subgraphs if name in of_root), None)
