"""Decide which dotted names in a .pt2 file are safe for PyTorch to look up.

Each attribute on the way could be a property or a lazy import, and a control-flow operator could
call what is found at the end. So names are followed here with `inspect.getattr_static`, which runs
no code.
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
_PACKAGES = ("torch", "operator", "math")


def is_plain_source(name: str) -> bool:
    """Whether a name in `source_fn_stack` leads to a class or function of PyTorch, or nowhere."""
    # The loader goes by how the name starts, so it looks for torchvision.ops.x at torch.ops.x.
    root = next((root for root in _ROOTS if name.startswith(root)), None)
    if root is None:
        return not name.startswith("#")  # an extension's handler would get it
    found: object = _ROOTS[root]
    parts = name.split(".")[root.count(".") + 1 :]
    for index, part in enumerate(parts):
        if found is torch.ops:
            return _is_operator_name(parts[index:])
        owner = found
        found = inspect.getattr_static(owner, part, _MISSING)
        if found is _MISSING:
            return not _makes_attribute(owner, part)
        if not isinstance(owner, ModuleType) or owner.__name__.partition(".")[0] not in _PACKAGES:
            return False
    return not parts or isinstance(found, type | OperatorBase) or inspect.isroutine(found)


def _is_operator_name(parts: list[str]) -> bool:
    """Whether the parts name an operator of `torch.ops`, or nothing."""
    found: object = torch.ops
    for part in parts:
        owner = found
        found = inspect.getattr_static(owner, part, _MISSING)
        if found is _MISSING:  # torch.ops makes its attributes on demand, which is harmless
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


def find_reserved_name(tensors: Collection[str], subgraphs: Collection[str]) -> str | None:
    """Find a path that leads to an attribute of a module or a tensor, not to the file's data."""
    module_attributes = set(dir(nn.Module()))
    root_attributes = {*dir(fx.GraphModule(nn.Module(), fx.Graph())), *ADDED_BY_UNLIFTING}
    leaves = {*tensors, *subgraphs}
    for name in tensors:
        owners = name.split(".")[:-1]
        for depth, owner in enumerate(owners):
            reserved = module_attributes if depth else root_attributes
            if owner in reserved or ".".join(owners[: depth + 1]) in leaves:
                return name
    return next((name for name in subgraphs if name in root_attributes), None)
