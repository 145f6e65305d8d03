"""Save a folded module, and rebuild it from its checkpoint."""

from collections.abc import Container, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch.apply.programs import is_inside
from bnfold.torch.eager import architecture
from bnfold.torch.eager.recipe import Recipe, follow
from bnfold.torch.files import exporting
from bnfold.torch.files.checkpoint import damaged, listed, read_checkpoint, write_checkpoint
from bnfold.torch.former import state_for
from bnfold.torch.forwards import FORMATS, OPERATORS
from bnfold.torch.model.copies import check_stored, copy_model, put, rewrap, unwrap
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as, told
from bnfold.torch.model.private import buffers_of, children_of, parameters_of
from bnfold.torch.model.tensors import (
    channels_last,
    is_channels_last,
    is_plain,
    join,
    stored_tensors,
)


def save_module(
    source: nn.Module, folded: nn.Module, recipe: Recipe, example: Example, path: Path
) -> None:
    """Writes the folded module in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        _save_checkpoint(source, folded, recipe, path)
    elif suffix in exporting.WRITERS:
        exporting.WRITERS[suffix](exporting.export(folded, example, path), path)
    else:
        raise InputError(
            f"cannot write {path}: a PyTorch model is saved as .safetensors, .pt2 or .onnx. Choose one"
        )


def _save_checkpoint(source: nn.Module, folded: nn.Module, recipe: Recipe, path: Path) -> None:
    stored = stored_tensors(folded)
    if unusual := _unusual_state(folded, stored):
        raise InputError(
            f"cannot write {path}: safetensors holds dense parameters and buffers only, unlike {listed(unusual)}. "
            "Use torch.save(result.model, ...)"
        )
    first_names: dict[int, str] = {}
    tied = {
        name: first
        for name, tensor in stored.items()
        if (first := first_names.setdefault(id(tensor), name)) != name
    }
    # What release c8871d0 does not know stands apart, or is left out if it can be, so that it still reads the file.
    changes = asdict(recipe)
    optional = {
        name: changes.pop(name)
        for name in ("emptied", "undilated", "identities", "outgrows_class", "saved")
    }
    if not recipe.separated:
        del changes["separated"]
    description = {
        "source": architecture.describe(source),
        "recipe": changes,
        "optional": optional,
        "tied": tied,
        "channels_last": [name for name in first_names.values() if is_channels_last(stored[name])],
        "training": [name for name, module in folded.named_modules() if module.training],
    }
    layout = torch.contiguous_format
    tensors = {
        name: stored[name].detach().to("cpu", memory_format=layout, copy=True)
        for name in first_names.values()
    }
    write_checkpoint(path, tensors, description)


def _unusual_state(model: nn.Module, stored: Mapping[str, Tensor]) -> list[str]:
    known = {id(tensor) for tensor in stored.values() if is_plain(tensor)}
    with state_for("folded"):
        state = model.state_dict(keep_vars=True)
    return [name for name, item in (state | dict(stored)).items() if id(item) not in known]


def load(path: Path, model: Any) -> nn.Module:
    """A folded copy of `model`, with the file's numbers and dtypes on the model's devices."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model is a {type(model).__name__}. Give an unfolded instance, as in load(path, MyModel())"
        )
    check_stored(model, allow_meta=True)
    with torch.inference_mode(False), torch.no_grad():
        tensors, description = read_checkpoint(path)
        with failing_as(lambda error: damaged(path, told(error))):
            if difference := architecture.first_difference(description["source"], unwrap(model)):
                raise InputError(
                    f"{path} was saved from another architecture than this model: {difference}. "
                    "Build the model as it was before folding"
                )
            result = _rebuild(copy_model(unwrap(model)), tensors, description)
    return rewrap(model, result, in_eval_mode=True)


def _rebuild(
    model: nn.Module, tensors: dict[str, Tensor], description: Mapping[str, Any]
) -> nn.Module:
    recipe = Recipe(**description["recipe"], **description.get("optional", {}))
    devices = {
        name: tensor.device for name, tensor in stored_tensors(model).items() if not tensor.is_meta
    }
    # A baked module gains its plain weight and bias only as the recipe is followed.
    _require(
        _members(model).issuperset(recipe.separated), "it separates what is no part of the model"
    )
    parts = _members(model) | {
        join(path, name) for path in recipe.baked for name in ("weight", "bias")
    }
    _require(parts.issuperset(recipe.dropped), "it drops what is no part of the model")
    follow(model.eval(), recipe, {})
    modules, tied = dict(model.named_modules()), description["tied"]
    for name in description["channels_last"]:
        tensors[name] = channels_last(tensors[name])
    if missing := [
        name for name in stored_tensors(model) if name not in tensors and name not in tied
    ]:
        raise ValueError(f"it lacks {listed(missing)}")
    for name in (*tensors, *tied):
        owner, _, attribute = name.rpartition(".")
        module = modules[owner]
        _require(
            attribute in parameters_of(module) or attribute in buffers_of(module),
            f"'{name}' has no place",
        )
        if name in tied:
            first_owner, _, first = tied[name].rpartition(".")
            registry = (
                buffers_of(module) if attribute in buffers_of(module) else parameters_of(module)
            )
            _require(tied[name] in tensors, f"'{name}' is tied to nothing")
            registry[attribute] = getattr(modules[first_owner], first)
        else:
            put(module, attribute, tensors[name].to(_device_near(name, devices)))
    for path, program in recipe.programs.items():
        _check_program(program, _members(modules[path]))
    for path in description["training"]:
        modules[path].training = True
    return model


def _device_near(name: str, devices: Mapping[str, torch.device]) -> torch.device:
    """The device of the tensor of this name or, for a new tensor, of one in the nearest module around it."""
    while name and name not in devices:
        name = name.rpartition(".")[0]
        if found := next(
            (device for other, device in devices.items() if is_inside(other, name)), None
        ):
            return found
    return devices.get(name, torch.device("cpu"))


def _members(model: nn.Module) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        join(path, name)
        for path, owner in modules
        for name in (*children_of(owner), *parameters_of(owner), *buffers_of(owner))
    }


def _check_program(item: object, members: Container[str]) -> None:
    """Checks that a program names only its module's children and tensors, and listed operators. Never a method."""
    if isinstance(item, dict):
        for key, allowed in (
            ("call", members),
            ("tensor", members),
            ("op", OPERATORS),
            ("format", FORMATS),
        ):
            _require(key not in item or item[key] in allowed, f"a program names {item.get(key)!r}")
        item = list(item.values())
    for part in item if isinstance(item, list) else ():
        _check_program(part, members)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
