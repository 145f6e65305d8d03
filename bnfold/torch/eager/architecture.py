"""Describe an unfolded model well enough to notice that another one is not the same."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from bnfold.torch.model.tensors import stored_tensors

# The settings that change a layer's result but show in no tensor's shape.
_SETTINGS = (
    "kernel_size",
    "stride",
    "padding",
    "output_padding",
    "padding_mode",
    "dilation",
    "groups",
    "eps",
)


def describe(model: nn.Module) -> dict[str, Any]:
    return {
        "modules": {
            path: {"class": type(module).__name__, **_settings(module)}
            for path, module in model.named_modules()
        },
        "shapes": {name: list(tensor.shape) for name, tensor in stored_tensors(model).items()},
    }


def _settings(module: nn.Module) -> dict[str, Any]:
    found = {name: vars(module)[name] for name in _SETTINGS if name in vars(module)}
    plain = {
        name: list(item) if isinstance(item, tuple | list) else item for name, item in found.items()
    }
    return {name: item for name, item in plain.items() if _is_plain(item)}


def _is_plain(item: object) -> bool:
    return all(map(_is_plain, item)) if isinstance(item, list) else type(item) in (int, float, str)


def first_difference(saved: Mapping[str, Any], model: nn.Module) -> str | None:
    """How `model` differs from the one that `saved` describes. A subclass counts as the same."""
    modules = dict(model.named_modules())
    for path, entry in saved["modules"].items():
        where = f"'{path}'" if path else "the model"
        if path not in modules:
            return f"it has no module {where}"
        if entry["class"] not in (cls.__name__ for cls in type(modules[path]).__mro__):
            return f"{where} is a {type(modules[path]).__name__}, not a {entry['class']}"
        for name, item in _settings(modules[path]).items():
            if entry.get(name, item) != item:
                return f"{where} has {name} {item}, not {entry[name]}"
    if extra := next((path for path in modules if path not in saved["modules"]), None):
        return f"it has an extra module '{extra}'"
    tensors = stored_tensors(model)
    for name, shape in saved["shapes"].items():
        if name not in tensors:
            return f"it has no tensor '{name}'"
        if list(tensors[name].shape) != shape:
            return f"'{name}' has the shape {list(tensors[name].shape)}, not {shape}"
    return next(
        (f"it has an extra tensor '{name}'" for name in tensors if name not in saved["shapes"]),
        None,
    )
