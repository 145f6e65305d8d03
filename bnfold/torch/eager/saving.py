"""Save a folded module, and rebuild it from its checkpoint and an unfolded instance.

A checkpoint holds no code. Beside the folded model's tensors, it has a description in JSON:

| Key             | Holds                                                                  |
|-----------------|------------------------------------------------------------------------|
| `source`        | the unfolded architecture, so that a different instance can be refused |
| `recipe`        | the `Recipe`: which modules to add, drop or give a new `forward`       |
| `tied`          | the names that share the tensor of another name                        |
| `channels_last` | the tensors in that memory format                                      |
| `training`      | the modules that `keep` left in training mode                          |
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch.eager.recipe import Recipe, apply_recipe
from bnfold.torch.files.checkpoint import damaged, listed, read_checkpoint, write_checkpoint
from bnfold.torch.model.copies import check_materialized, eval_copy, rewrap, unwrap
from bnfold.torch.model.failures import described, failing_as
from bnfold.torch.model.private import buffers_of, children_of, parameters_of
from bnfold.torch.model.tensors import (
    channels_last,
    is_channels_last,
    is_plain,
    join,
    paths_around,
    stored_tensors,
)

# The settings that change a layer's result but show in no tensor's shape.
_PADDING = ("padding", "output_padding", "padding_mode")
_SETTINGS = ("kernel_size", "stride", *_PADDING, "dilation", "groups", "eps")


def save_checkpoint(unfolded: nn.Module, folded: nn.Module, recipe: Recipe, path: Path) -> None:
    """Write a folded module's tensors, and the recipe that rebuilds it from the unfolded class."""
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
        "source": _architecture(unfolded),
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
    check_materialized(model, allow_meta=True)
    unfolded = unwrap(model)
    with torch.inference_mode(False), torch.no_grad():
        tensors, description = read_checkpoint(path)
        with failing_as(lambda error: damaged(path, described(error))):
            difference = next(_differences(description["source"], unfolded), None)
            if difference:
                raise InputError(
                    f"{path} was saved from another architecture than this model: {difference}. "
                    "Build the model as it was before folding"
                )
            result = eval_copy(unfolded)
            _rebuild(result, tensors, description)
    return rewrap(model, result, in_eval_mode=True)


def _architecture(model: nn.Module) -> dict[str, Any]:
    """Each module's class and settings, and each tensor's shape."""
    modules: dict[str, dict[str, Any]] = {}
    for path, module in model.named_modules():
        modules[path] = {"class": type(module).__name__}
        for name in _SETTINGS:
            setting = vars(module).get(name)
            if isinstance(setting, tuple | list):
                if all(type(item) in (int, float, str) for item in setting):
                    modules[path][name] = list(setting)
            elif type(setting) in (int, float, str):
                modules[path][name] = setting
    shapes = {name: list(tensor.shape) for name, tensor in stored_tensors(model).items()}
    return {"modules": modules, "shapes": shapes}


def _differences(saved: Mapping[str, Any], model: nn.Module) -> Iterator[str]:
    """How `model` differs from a saved architecture. A subclass counts as the same."""
    own = _architecture(model)
    for path, module in model.named_modules():
        where = f"'{path}'" if path else "the model"
        entry = saved["modules"].get(path, own["modules"][path])
        if entry["class"] not in (kind.__name__ for kind in type(module).__mro__):
            yield f"{where} is a {type(module).__name__}, not a {entry['class']}"
        for name, setting in own["modules"][path].items():
            if name != "class" and entry.get(name, setting) != setting:
                yield f"{where} has {name} {setting}, not {entry[name]}"
    for key, noun in ("modules", "module"), ("shapes", "tensor"):
        yield from (f"it has no {noun} '{name}'" for name in saved[key] if name not in own[key])
        yield from (f"it has an extra {noun} '{n}'" for n in own[key] if n not in saved[key])
    for name, shape in own["shapes"].items():
        if shape != saved["shapes"][name]:
            yield f"'{name}' has the shape {shape}, not {saved['shapes'][name]}"


def _rebuild(model: nn.Module, tensors: dict[str, Tensor], description: Mapping[str, Any]) -> None:
    """Fold `model` in place as the file says. Raise if the file does not fit it."""
    recipe = Recipe(**description["recipe"])
    members = _members(model)  # the file may come from anyone, so the names in it are checked
    _require(members.issuperset(recipe.separated), "it separates what is no part of the model")
    # A module under weight_norm or the like ("baked") gains its plain tensors only from the recipe.
    members.update(join(path, name) for path in recipe.baked for name in ("weight", "bias"))
    _require(members.issuperset(recipe.dropped), "it drops what is no part of the model")

    for name in description["channels_last"]:
        tensors[name] = channels_last(tensors[name])
    tensors = _on_devices_of(model, tensors)
    tied = description["tied"]
    tensors |= {name: tensors[first] for name, first in tied.items()}
    missing = apply_recipe(model, recipe, tensors)
    _require(not missing, f"it lacks {listed(missing)}")
    stored = stored_tensors(model)
    unplaced = sorted(tensors.keys() - stored.keys())
    _require(not unplaced, f"there is no place for {listed(unplaced)}")

    modules = dict(model.named_modules())
    for path, first in tied.items():  # make the names of a tied tensor hold one object again
        owner, _, name = path.rpartition(".")
        is_buffer = name in buffers_of(modules[owner])
        registry = buffers_of(modules[owner]) if is_buffer else parameters_of(modules[owner])
        registry[name] = stored[first]
    for path, forward in recipe.forwards.items():
        _check_forward(forward, _members(modules[path]))
    for path in description["training"]:
        modules[path].training = True


def _on_devices_of(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Move each tensor to the device of the model's own or, if it is new, of its neighbour."""
    devices: dict[str, Any] = {}
    for name, tensor in stored_tensors(model).items():
        for path in () if tensor.is_meta else paths_around(name):
            devices.setdefault(path, tensor.device)
    moved = {}
    for name, tensor in tensors.items():
        nearest = (devices[path] for path in reversed(paths_around(name)) if path in devices)
        moved[name] = tensor.to(next(nearest, "cpu"))
    return moved


def _members(model: nn.Module) -> set[str]:
    """The paths of all submodules, parameters and buffers, also of those that are None."""
    return {
        join(path, name)
        for path, owner in model.named_modules(remove_duplicate=False)
        for name in (*children_of(owner), *parameters_of(owner), *buffers_of(owner))
    }


def _check_forward(item: object, members: Container[str]) -> None:
    """Refuse a forward that names anything but a child or tensor of its module, such as a method.

    Its operators are checked as its source code is generated.
    """
    if isinstance(item, dict):
        for key in item.keys() & {"call", "tensor"}:
            _require(item[key] in members, f"a forward names {item[key]!r}")
        item = list(item.values())
    if isinstance(item, list):
        for part in item:
            _check_forward(part, members)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
