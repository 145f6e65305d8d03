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
from bnfold.torch.model.tensors import stored_tensors
from bnfold.verification.data import read_arrays

NamedShape = tuple[str, tuple[int, ...]]
Arguments = tuple[tuple[Any, ...] | None, dict[str, Any] | None]
MAX_ELEMENTS = 1 << 28


def module_inputs(
    model: nn.Module, shapes: Sequence[NamedShape], data: Path | None, seed: int
) -> Arguments:
    """A module's arguments: unnamed inputs by position, named ones by keyword. Floats take the model's dtype."""
    given = _given(shapes, data)
    if not given:
        return None, None
    like = next(
        (tensor for tensor in stored_tensors(model).values() if tensor.is_floating_point()),
        torch.empty(0),
    )
    generator = _generator(seed)
    tensors = [(name, _tensor(item, like.dtype, like.device, generator)) for name, item in given]
    try:
        keywords = list(inspect.signature(unwrap(model).forward).parameters)
    except ValueError:  # TorchScript
        keywords = []
    if len(tensors) == 1 and tensors[0][0] not in keywords[1:]:
        return (tensors[0][1],), {}
    return tuple(tensor for name, tensor in tensors if not name), {
        name: tensor for name, tensor in tensors if name
    }


def exported_inputs(
    exported: ExportedProgram, shapes: Sequence[NamedShape], data: Path | None, seed: int
) -> Arguments:
    """The exported program's own example, with the given inputs in place of its tensors."""
    given = _given(shapes, data)
    if not given:
        return None, None
    nodes, generator = user_inputs(exported), _generator(seed)
    leaves = dict(
        zip((node.name for node in nodes), tree_leaves(own_example(exported)), strict=True)
    )
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Tensor)]
    unnamed = (name for name in names if name not in dict(given))
    for name, item in given:
        name = names[0] if len(given) == len(names) == 1 else name or next(unnamed, "")
        if name not in names:
            raise InputError(
                f"the program's inputs are {names}. Give at most one shape or array for each, by name"
            )
        old = leaves[name]
        leaves[name] = _tensor(item, old.dtype, old.device, generator).to(old.dtype)
    return cast(Arguments, pytree.tree_unflatten(leaves.values(), exported.call_spec.in_spec))


def own_example(exported: ExportedProgram) -> Any:
    """The (args, kwargs) that it was exported with, or else made-up ones of the same sizes."""
    if exported.example_inputs:
        return exported.example_inputs
    generator = _generator(0)

    def make_up(like: Any) -> Any:
        if isinstance(like, Tensor):
            return _tensor(tuple(map(make_up, like.shape)), like.dtype, like.device, generator)
        return like.node.hint if isinstance(like, torch.SymInt) else like

    leaves = [make_up(node.meta["val"]) for node in user_inputs(exported)]
    return pytree.tree_unflatten(leaves, exported.call_spec.in_spec)


def made_up_like(tensor: Tensor) -> Tensor:
    """A tensor of the same shape, type and layout, with none of its values."""
    values = _tensor(tuple(tensor.shape), tensor.dtype, tensor.device, _generator(0))
    return torch.empty_like(tensor).copy_(values)


def user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    pairs = zip(
        exported.graph.find_nodes(op="placeholder"),
        exported.graph_signature.input_specs,
        strict=True,
    )
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _given(
    shapes: Sequence[NamedShape], data: Path | None
) -> list[tuple[str, tuple[int, ...] | Array]]:
    arrays = read_arrays(data) if data else {}
    given: list[tuple[str, tuple[int, ...] | Array]] = [
        ("" if name.removeprefix("arr_").isdecimal() else name, array)
        for name, array in arrays.items()
    ]
    given += shapes
    names = [name for name, _ in given if name]
    if len(set(names)) < len(names):
        raise InputError("an input is given twice. Give each one shape, or one array")
    return given


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


def _tensor(
    item: tuple[int, ...] | Array,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
) -> Tensor:
    if isinstance(item, np.ndarray):
        if item.dtype.kind not in "biuf":
            raise InputError(f"--inputs holds an array of {item.dtype}. Save numbers")
        tensor = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
        return tensor.to(device, dtype if tensor.is_floating_point() else None)
    if math.prod(item) > MAX_ELEMENTS:
        raise InputError(
            f"the shape {list(item)} has over {MAX_ELEMENTS:,} elements. Give a smaller one"
        )
    # Ones are valid as indices, lengths and masks alike.
    return (
        torch.randn(item, generator=generator) if dtype.is_floating_point else torch.ones(item)
    ).to(device, dtype)
