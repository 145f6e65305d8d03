"""The changes that turn a model into its folded form, as plain data, and how to make them.

Both `bnfold.fold` and `bnfold.load` apply a recipe to a copy, which so keeps its class. For
`Sequential(Conv2d, BatchNorm2d)` it says: module "1" only returns its input, its tensors are
dropped, and "0.weight" and "0.bias" are edited. A `ForwardSpec` lists the steps of a new `forward`.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from bnfold.torch import state_dicts
from bnfold.torch.blocks.names import fusing_methods
from bnfold.torch.forwards import ForwardSpec
from bnfold.torch.model.copies import separate
from bnfold.torch.model.editing import bake, replace_tensor
from bnfold.torch.model.private import (
    Convolution,
    buffers_of,
    children_of,
    load_hooks_of,
    parameters_of,
)
from bnfold.torch.model.tensors import join, paths_around, saved_tensors
from bnfold.torch.modules import (
    AlreadyFused,
    CannotSavePretrained,
    Emptied,
    Folded,
    Rewritten,
    ScaleShift,
    with_forward,
)

_CONVOLUTIONS: dict[str, list[Any]] = {
    "conv": [nn.Conv1d, nn.Conv2d, nn.Conv3d],
    "conv_transpose": [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d],
}


@dataclass
class Recipe:
    """What to do to a model's modules. Each name in it is a path from the root."""

    separated: list[str] = field(default_factory=list)
    """The places that get a module of their own, where several held one layer."""
    baked: list[str] = field(default_factory=list)
    """The modules that store their weights from now on, if a parametrization computed them."""
    dropped: list[str] = field(default_factory=list)
    """The modules and tensors to delete."""
    added: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The new modules and parameters, each with its type and sizes."""
    forwards: dict[str, ForwardSpec] = field(default_factory=dict)
    """The modules that get a new forward."""
    emptied: list[str] = field(default_factory=list)
    """The modules whose steps a new forward has taken over, and that still hold its parts."""
    undilated: list[str] = field(default_factory=list)
    """The 1×1 convolutions that lose their dilation, which only slows them."""
    edited: list[str] = field(default_factory=list)
    """The tensors of the unfolded model that get new numbers."""


def apply_recipe(model: nn.Module, recipe: Recipe, tensors: Mapping[str, Tensor]) -> list[str]:
    """Change a model in place. Modules keep their identity, so every reference sees the change.

    Args:
        model: A copy of the unfolded model.
        recipe: The changes.
        tensors: The new and the edited tensors, by path. One that has no place is left out.

    Returns:
        The paths of the tensors that keep their numbers.
    """
    separate(model, recipe.separated)
    unfolded = saved_tensors(model)
    _restructure(model, recipe)
    modules = dict(model.named_modules())
    unchanged = []
    for path, module in modules.items():
        for name, old in (*parameters_of(module).items(), *buffers_of(module).items()):
            if join(path, name) in tensors:
                replace_tensor(module, name, tensors[join(path, name)])
            elif old is not None:
                unchanged.append(join(path, name))

    changed = {*recipe.forwards, *(name.rpartition(".")[0] for name in recipe.edited)}
    if changed:
        # Make a load of unfolded weights into this model fail, and the reverse too.
        state_dicts.guard(model, unfolded, recipe.forwards, set(recipe.edited))
    # These methods of model libraries expect the unfolded model.
    for module in {modules[outer] for inner in changed for outer in paths_around(inner)}:
        vars(module).update(dict.fromkeys(fusing_methods(module), AlreadyFused(module)))
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = CannotSavePretrained()
    return unchanged


def _restructure(model: nn.Module, recipe: Recipe) -> None:
    """Add, drop and replace modules. New tensors stay empty."""
    modules = dict(model.named_modules())
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for path in recipe.baked:
        bake(modules[path])
    for path in recipe.dropped:
        owner, _, name = path.rpartition(".")
        if name in children_of(modules[owner]):
            modules[owner].add_module(name, Emptied().eval())  # a placeholder that raises if called
        elif name == "bias" and isinstance(modules[owner], Convolution):
            modules[owner].register_parameter(name, None)
        else:
            delattr(modules[owner], name)
    for path, spec in recipe.added.items():
        owner, _, name = path.rpartition(".")
        if spec["type"] == "parameter":
            modules[owner].register_parameter(name, None)
        else:
            modules[owner].add_module(name, _build(spec).eval().requires_grad_(trains))
    for path in recipe.undilated:
        settings = vars(modules[path])
        settings["dilation"] = (1,) * len(settings["dilation"])
    for path in recipe.emptied:
        _change_class(modules[path], Emptied)
    for path, forward in recipe.forwards.items():
        _replace_forward(modules[path], forward, is_root=not path)


def _replace_forward(module: nn.Module, spec: ForwardSpec, is_root: bool) -> None:
    """Give the module a class with this forward, and with the parameter names of its old one.

    The root gets a subclass of its own class. Any other becomes `Rewritten` or, if it only returns
    its input, `Folded`. A "rank" in the spec adds a check of the input's number of axes.
    """
    parameters = list(inspect.signature(type(module).forward).parameters)[1:]
    if is_root:
        module.__class__ = with_forward(type(module), spec, parameters)
        module.add_module("_folded", Folded().eval())  # it warns if the model starts to train
    elif spec["steps"] or len(parameters) > 1:
        _change_class(module, with_forward(Rewritten, spec, parameters))
        vars(module)["program"] = spec
    elif "rank" in spec or parameters != ["input"]:
        _change_class(module, with_forward(Folded, spec, parameters))
    else:
        _change_class(module, Folded)


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if not state_dicts.is_guarded(module):
        load_hooks_of(module).clear()  # they belong to the old class
    module.__class__ = kind


def _build(spec: Mapping[str, Any]) -> nn.Module:
    """Build a module on the meta device, so that it takes no memory and draws no random numbers."""
    if spec["type"] == "affine":
        return ScaleShift(spec["outputs"], spec["axis"], device="meta")
    if spec["type"] == "linear":
        return nn.Linear(spec["inputs"], spec["outputs"], spec["bias"], device="meta")
    kind = _CONVOLUTIONS[spec["type"]][len(spec["kernel"]) - 1]
    sizes = spec["inputs"], spec["outputs"], tuple(spec["kernel"])
    keys = spec.keys() & {"stride", "padding", "dilation", "output_padding"}
    window = {key: tuple(spec[key]) for key in keys}
    module: nn.Module = kind(
        *sizes, **window, groups=spec["groups"], bias=spec["bias"], device="meta"
    )
    return module
