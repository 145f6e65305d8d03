"""Turn --input-shape and --inputs into a PyTorch model's example arguments."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.torch.model.copies import unwrap
from bnfold.torch.model.private import pytree, tree_leaves
from bnfold.torch.model.tensors import first_float_tensor, stored_tensors
from bnfold.verification.data import read_arrays

NamedShape = tuple[str, tuple[int, ...]]
Arguments = tuple[tuple[Any, ...] | None, dict[str, Any] | None]
_ShapeOrArray = tuple[int, ...] | Array
_MAX_ELEMENTS = 1 << 28


def module_inputs(
    model: nn.Module, shapes: Sequence[NamedShape], data: Path | None, seed: int
) -> Arguments:
    """A module's args and kwargs: unnamed inputs by position, and named ones by keyword."""
    given = _given(shapes, data)
    if not given:
        return None, None
    like = first_float_tensor(stored_tensors(model))
    generator = _generator(seed)
    tensors = [(name, _tensor(item, like, generator)) for name, item in given]
    try:
        parameters = list(inspect.signature(unwrap(model).forward).parameters)
    except ValueError:  # TorchScript has no signature
        parameters = []
    first_name, first = tensors[0]
    if len(tensors) == 1 and first_name not in parameters[1:]:
        return (first,), {}  # a lone input goes first, whatever the file calls it
    args = tuple(tensor for name, tensor in tensors if not name)
    kwargs = {name: tensor for name, tensor in tensors if name}
    return args, kwargs


def exported_inputs(
    exported: ExportedProgram, shapes: Sequence[NamedShape], data: Path | None, seed: int
) -> Arguments:
    """The exported program's own example, with the given inputs in place of its tensors."""
    given = _given(shapes, data)
    if not given:
        return None, None
    placeholders = [node.name for node in user_inputs(exported)]
    leaves = dict(zip(placeholders, tree_leaves(own_example(exported)), strict=True))
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Tensor)]
    unnamed = (name for name in names if name not in dict(given))
    generator = _generator(seed)
    for name, item in given:
        if len(given) == len(names) == 1:
            name = names[0]
        elif not name:
            name = next(unnamed, "")
        if name not in names:
            advice = "Give at most one shape or array for each, by name"
            raise InputError(f"the program's inputs are {names}. {advice}")
        leaves[name] = _tensor(item, leaves[name], generator).to(leaves[name].dtype)
    return cast(Arguments, pytree.tree_unflatten(leaves.values(), exported.call_spec.in_spec))


def own_example(exported: ExportedProgram) -> Any:
    """The (args, kwargs) that it was exported with, or else made-up ones of the same sizes."""
    if exported.example_inputs:
        return exported.example_inputs
    generator = _generator(0)

    def make_up(like: Any) -> Any:
        if isinstance(like, Tensor):
            return _tensor(tuple(map(make_up, like.shape)), like, generator)
        return like.node.hint if isinstance(like, torch.SymInt) else like

    leaves = [make_up(node.meta["val"]) for node in user_inputs(exported)]
    return pytree.tree_unflatten(leaves, exported.call_spec.in_spec)


def made_up_like(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, type and layout, with none of its values."""
    return torch.empty_like(tensor).copy_(_tensor(tuple(tensor.shape), tensor, _generator(0)))


def user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    """The placeholders that stand for the caller's arguments, and not for weights."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, exported.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _given(shapes: Sequence[NamedShape], data: Path | None) -> list[tuple[str, _ShapeOrArray]]:
    """The inputs in the order given, each with its name or with "" if it has none."""
    given: list[tuple[str, _ShapeOrArray]] = []
    if data:
        for name, array in read_arrays(data).items():
            is_unnamed = name.removeprefix("arr_").isdecimal()  # as np.savez(file, a, b) has it
            given.append(("" if is_unnamed else name, array))
    given += shapes
    names = [name for name, _ in given if name]
    if len(set(names)) < len(names):
        raise InputError("an input is given twice. Give each one shape, or one array")
    return given


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


def _tensor(item: _ShapeOrArray, like: Tensor, generator: torch.Generator) -> Tensor:
    """Convert an array or fill a shape, with the device and dtype of `like`. Integers stay so."""
    if isinstance(item, np.ndarray):
        if item.dtype.kind not in "biuf":
            raise InputError(f"--inputs holds an array of {item.dtype}. Save numbers")
        tensor = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
    if math.prod(item) > _MAX_ELEMENTS:
        raise InputError(
            f"the shape {list(item)} has over {_MAX_ELEMENTS:,} elements. Give a smaller one"
        )
    if like.is_floating_point():
        tensor = torch.randn(item, generator=generator)
    else:
        tensor = torch.ones(item)  # valid as indices, lengths and masks alike
    return tensor.to(like.device, like.dtype)
