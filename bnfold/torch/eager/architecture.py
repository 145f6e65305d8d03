"""Describe an unfolded model, so that `bnfold.load` can refuse an instance that differs from it."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from bnfold.torch.model.tensors import stored_tensors

# The settings that change a layer's result but show in no tensor's shape.
_PADDING = ("padding", "output_padding", "padding_mode")
_SETTINGS = ("kernel_size", "stride", *_PADDING, "dilation", "groups", "eps")


def describe(model: nn.Module) -> dict[str, Any]:
    """Each module's class and settings, and each tensor's shape, as JSON data."""
    modules = {
        path: {"class": type(module).__name__, **_settings(module)}
        for path, module in model.named_modules()
    }
    shapes = {name: list(tensor.shape) for name, tensor in stored_tensors(model).items()}
    return {"modules": modules, "shapes": shapes}


def _settings(module: nn.Module) -> dict[str, Any]:
    settings = {}
    for name in _SETTINGS:
        item = vars(module).get(name)
        if isinstance(item, tuple | list):
            item = list(item)
        if _is_json(item):
            settings[name] = item
    return settings


def _is_json(item: object) -> bool:
    return all(map(_is_json, item)) if isinstance(item, list) else type(item) in (int, float, str)


def differences(saved: Mapping[str, Any], model: nn.Module) -> Iterator[str]:
    """How `model` differs from the one that `saved` describes. A subclass counts as the same."""
    modules = dict(model.named_modules())
    for path, entry in saved["modules"].items():
        where = f"'{path}'" if path else "the model"
        if path not in modules:
            yield f"it has no module {where}"
            continue
        if entry["class"] not in (cls.__name__ for cls in type(modules[path]).__mro__):
            yield f"{where} is a {type(modules[path]).__name__}, not a {entry['class']}"
        for name, item in _settings(modules[path]).items():
            if entry.get(name, item) != item:
                yield f"{where} has {name} {item}, not {entry[name]}"
    yield from (f"it has an extra module '{p}'" for p in modules if p not in saved["modules"])

    tensors = stored_tensors(model)
    for name, shape in saved["shapes"].items():
        if name not in tensors:
            yield f"it has no tensor '{name}'"
        elif list(tensors[name].shape) != shape:
            yield f"'{name}' has the shape {list(tensors[name].shape)}, not {shape}"
    yield from (f"it has an extra tensor '{n}'" for n in tensors if n not in saved["shapes"])
