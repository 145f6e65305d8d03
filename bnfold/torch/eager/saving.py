"""Save a folded module, and rebuild it from its checkpoint and an unfolded instance.

The checkpoint holds no code. It holds the tensors, and the `Recipe` that changes the unfolded
model's structure. `files/checkpoint.py` describes the format.
"""

from collections.abc import Container, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch.eager import architecture
from bnfold.torch.eager.recipe import Recipe, guard, restructure
from bnfold.torch.files.checkpoint import damaged, listed, read_checkpoint, write_checkpoint
from bnfold.torch.model.copies import check_stored, copy_model, rewrap, separate, unwrap
from bnfold.torch.model.editing import replace_tensor
from bnfold.torch.model.failures import described, failing_as
from bnfold.torch.model.private import buffers_of, children_of, parameters_of
from bnfold.torch.model.tensors import (
    channels_last,
    is_channels_last,
    is_inside,
    is_plain,
    join,
    paths_around,
    saved_tensors,
    stored_tensors,
)


def save_checkpoint(source: nn.Module, folded: nn.Module, recipe: Recipe, path: Path) -> None:
    """Write a folded module's tensors, and the recipe that rebuilds it from its class."""
    stored = stored_tensors(folded)
    known = {id(tensor) for tensor in stored.values() if is_plain(tensor)}
    state = folded.state_dict(keep_vars=True) | stored
    unusual = [name for name, item in state.items() if id(item) not in known]
    if unusual:
        raise InputError(
            f"cannot write {path}: safetensors holds dense parameters and buffers only, unlike "
            f"{listed(unusual)}. Use torch.save(result.model, ...)"
        )

    first_names: dict[int, str] = {}
    tensors = {}
    tied = {}
    for name, tensor in stored.items():
        first = first_names.setdefault(id(tensor), name)
        if first == name:
            layout = torch.contiguous_format
            tensors[name] = tensor.detach().to("cpu", memory_format=layout, copy=True)
        else:
            tied[name] = first
    description = {
        "source": architecture.describe(source),
        "recipe": asdict(recipe),
        "tied": tied,
        "channels_last": [name for name in tensors if is_channels_last(stored[name])],
        "training": [name for name, module in folded.named_modules() if module.training],
    }
    write_checkpoint(path, tensors, description)


def load(path: Path, model: Any) -> nn.Module:
    """A folded copy of `model`, with the file's numbers and dtypes on the model's devices."""
    if not isinstance(model, nn.Module):
        advice = "Give an unfolded instance, as in load(path, MyModel())"
        raise InputError(f"model is a {type(model).__name__}. {advice}")
    check_stored(model, allow_meta=True)
    source = unwrap(model)
    with torch.inference_mode(False), torch.no_grad():
        tensors, description = read_checkpoint(path)
        with failing_as(lambda error: damaged(path, described(error))):
            difference = next(architecture.differences(description["source"], source), None)
            if difference:
                raise InputError(
                    f"{path} was saved from another architecture than this model: {difference}. "
                    "Build the model as it was before folding"
                )
            result = copy_model(source)
            _rebuild(result, tensors, description)
    return rewrap(model, result, in_eval_mode=True)


def _rebuild(model: nn.Module, tensors: dict[str, Tensor], description: Mapping[str, Any]) -> None:
    """Fold `model` in place as the file says. Raise if the file does not fit it."""
    recipe = Recipe(**description["recipe"])
    tied = description["tied"]
    members = _members(model)
    _require(members.issuperset(recipe.separated), "it separates what is no part of the model")
    # A baked module gains its plain weight and bias only as the recipe is followed.
    members.update(join(path, name) for path in recipe.baked for name in ("weight", "bias"))
    _require(members.issuperset(recipe.dropped), "it drops what is no part of the model")

    for name in description["channels_last"]:
        tensors[name] = channels_last(tensors[name])
    devices = {name: x.device for name, x in stored_tensors(model).items() if not x.is_meta}
    tensors = {name: tensor.to(_device_near(name, devices)) for name, tensor in tensors.items()}

    separate(model, recipe.separated)
    unfolded = saved_tensors(model)
    restructure(model.eval(), recipe)
    missing = [name for name in stored_tensors(model) if name not in tensors and name not in tied]
    _require(not missing, f"it lacks {listed(missing)}")
    _put_all(model, tensors, tied)
    guard(model, recipe, unfolded)
    # What the file has beyond the model's own tensors must be the buffers that `guard` has added.
    unplaced = sorted({*tensors, *tied} - stored_tensors(model).keys())
    _require(not unplaced, f"there is no place for {listed(unplaced)}")

    modules = dict(model.named_modules())
    for path, program in recipe.programs.items():
        _check_program(program, _members(modules[path]))
    for path in description["training"]:
        modules[path].training = True


def _put_all(model: nn.Module, tensors: Mapping[str, Tensor], tied: Mapping[str, str]) -> None:
    """Put in each tensor that the model has a place for."""
    modules = dict(model.named_modules())
    places = _members(model) - modules.keys()
    for name in filter(places.__contains__, tensors):
        owner, _, attribute = name.rpartition(".")
        replace_tensor(modules[owner], attribute, tensors[name])
    for name in filter(places.__contains__, tied):
        _require(tied[name] in tensors, f"'{name}' is tied to nothing")
        owner, _, attribute = name.rpartition(".")
        first_owner, _, first = tied[name].rpartition(".")
        is_buffer = attribute in buffers_of(modules[owner])
        registry = buffers_of(modules[owner]) if is_buffer else parameters_of(modules[owner])
        registry[attribute] = getattr(modules[first_owner], first)


def _device_near(name: str, devices: Mapping[str, torch.device]) -> torch.device:
    """The device of the tensor of this name or, for a new tensor, of its nearest neighbour."""
    if name in devices:
        return devices[name]
    for ancestor in reversed(paths_around(name)[:-1]):
        for other, device in devices.items():
            if is_inside(other, ancestor):
                return device
    return torch.device("cpu")


def _members(model: nn.Module) -> set[str]:
    """The paths of all submodules, parameters and buffers, also of those that are None."""
    return {
        join(path, name)
        for path, owner in model.named_modules(remove_duplicate=False)
        for name in (*children_of(owner), *parameters_of(owner), *buffers_of(owner))
    }


def _check_program(item: object, members: Container[str]) -> None:
    """Refuse a program that names anything but its module's children and tensors, as a method.

    `forwards.py` checks the operators, as it generates the source.
    """
    if isinstance(item, dict):
        for key in item.keys() & {"call", "tensor"}:
            _require(item[key] in members, f"a program names {item[key]!r}")
        item = list(item.values())
    if isinstance(item, list):
        for part in item:
            _check_program(part, members)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
