"""Turn --input-shape and --inputs into a PyTorch model's example arguments.

    --input-shape 1,3,8,8 --input-shape mask:1,8   ->   (randn(1, 3, 8, 8),), {"mask": randn(1, 8)}

The model is run on them to be traced and verified. A shape is filled with seeded noise. Floats get
the device and dtype of the module's weights, or of the example that an exported program carries.
Noise also replaces that example if it is missing, and in a saved .pt2, since it may be private.
"""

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
from bnfold.torch.model.private import pytree
from bnfold.torch.model.tensors import first_float_tensor, stored_tensors
from bnfold.verification.data import read_arrays

_Arguments = tuple[tuple[Any, ...] | None, dict[str, Any] | None]
_ShapeOrArray = tuple[int, ...] | Array
_Given = list[tuple[str, _ShapeOrArray]]  # in the order given, each with its name or with ""
_MAX_ELEMENTS = 1 << 28


def arguments_for(
    model: nn.Module | ExportedProgram,
    shapes: Sequence[tuple[str, tuple[int, ...]]],
    data: Path | None,
    seed: int,
) -> _Arguments:
    """The args and kwargs for these shapes and this .npy or .npz file, or else (None, None)."""
    given: _Given = []
    if data:
        for name, array in read_arrays(data).items():
            is_unnamed = name.removeprefix("arr_").isdecimal()  # as np.savez(file, a, b) has it
            given.append(("" if is_unnamed else name, array))
    given += shapes
    if not given:
        return None, None
    names = [name for name, _ in given if name]
    if len(set(names)) < len(names):
        raise InputError("an input is given twice. Give each one shape, or one array")
    generator = torch.Generator().manual_seed(seed % 2**64)
    if isinstance(model, ExportedProgram):
        return _for_program(model, given, generator)
    return _for_module(model, given, generator)


def _for_module(model: nn.Module, given: _Given, generator: torch.Generator) -> _Arguments:
    """Unnamed inputs go by position, and named ones by keyword."""
    like = first_float_tensor(stored_tensors(model))
    tensors = [(name, _tensor(item, like, generator)) for name, item in given]
    try:
        parameters = list(inspect.signature(unwrap(model).forward).parameters)
    except ValueError:  # TorchScript has no signature
        parameters = []
    first_name, first = tensors[0]
    if len(tensors) == 1 and first_name not in parameters[1:]:
        return (first,), {}  # a lone input goes first, unless it is named after a later parameter
    args = tuple(tensor for name, tensor in tensors if not name)
    kwargs = {name: tensor for name, tensor in tensors if name}
    return args, kwargs


def _for_program(program: ExportedProgram, given: _Given, generator: torch.Generator) -> _Arguments:
    """The program's own example, with the given inputs in place of its tensors."""
    placeholders = [node.name for node in user_inputs(program)]
    leaves = dict(zip(placeholders, pytree.tree_leaves(own_example(program)), strict=True))
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Tensor)]
    unnamed = (name for name in names if name not in dict(given))
    for name, item in given:
        if len(given) == len(names) == 1:
            name = names[0]  # a lone input fits a program of one input, whatever it is called
        elif not name:
            name = next(unnamed, "")
        if name not in names:
            advice = "Give at most one shape or array for each, by name"
            raise InputError(f"the program's inputs are {names}. {advice}")
        leaves[name] = _tensor(item, leaves[name], generator).to(leaves[name].dtype)
    return cast(_Arguments, pytree.tree_unflatten(leaves.values(), program.call_spec.in_spec))


def own_example(exported: ExportedProgram) -> Any:
    """The (args, kwargs) that it was exported with, or else made-up ones of the same sizes."""
    if exported.example_inputs:
        return exported.example_inputs
    generator = torch.Generator().manual_seed(0)

    def make_up(like: Any) -> Any:
        if isinstance(like, Tensor):
            return _tensor(tuple(map(make_up, like.shape)), like, generator)
        if isinstance(like, torch.SymInt):
            return like.node.hint  # the size that it had at export
        return like

    leaves = [make_up(node.meta["val"]) for node in user_inputs(exported)]
    return pytree.tree_unflatten(leaves, exported.call_spec.in_spec)


def made_up_like(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, type and layout, with none of its values."""
    values = _tensor(tuple(tensor.shape), tensor, torch.Generator().manual_seed(0))
    return torch.empty_like(tensor).copy_(values)


def user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    """The placeholders that stand for the caller's arguments, and not for weights."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, exported.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _tensor(item: _ShapeOrArray, like: Tensor, generator: torch.Generator) -> Tensor:
    """Convert an array or fill a shape, on the device of `like`.

    The result has the dtype of `like` too, except that an array of integers or bools keeps its own.
    """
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
