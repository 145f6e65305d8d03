"""The changes that turn a model into its folded form, as plain data.

Both `bnfold.fold` and `bnfold.load` follow a recipe on a copy, which so keeps its class.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from bnfold.torch import state_dicts
from bnfold.torch.blocks.methods import fusing_methods
from bnfold.torch.forwards import Program
from bnfold.torch.model.copies import separate
from bnfold.torch.model.editing import bake, replace_tensor
from bnfold.torch.model.private import Convolution, children_of, load_hooks_of
from bnfold.torch.model.tensors import join, paths_around, saved_tensors
from bnfold.torch.modules import (
    AlreadyFused,
    CannotSavePretrained,
    Emptied,
    Folded,
    Rewritten,
    ScaleShift,
    running,
)

CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED: dict[int, Any] = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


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
    programs: dict[str, Program] = field(default_factory=dict)
    """What these modules run in place of their forward."""
    emptied: list[str] = field(default_factory=list)
    """The modules whose steps a program has taken over, and that still hold some of its parts."""
    undilated: list[str] = field(default_factory=list)
    """The 1×1 convolutions that lose their dilation, which only slows them."""
    edited: list[str] = field(default_factory=list)
    """The tensors of the unfolded model that get new numbers."""


def follow(model: nn.Module, recipe: Recipe, tensors: Mapping[str, Tensor]) -> None:
    """Change a model in place. Modules keep their identity, so every reference sees the change.

    Args:
        model: A copy of the unfolded model.
        recipe: The changes.
        tensors: The new and the edited tensors, by path.
    """
    separate(model, recipe.separated)
    unfolded = saved_tensors(model)
    restructure(model, recipe)
    modules = dict(model.named_modules())
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        replace_tensor(modules[owner], name, tensor)
    guard(model, recipe, unfolded)


def restructure(model: nn.Module, recipe: Recipe) -> None:
    """Add, drop and replace modules. New tensors stay empty."""
    modules = dict(model.named_modules())
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for path in recipe.baked:
        bake(modules[path])
    for path in recipe.dropped:
        owner, _, name = path.rpartition(".")
        if name in children_of(modules[owner]):
            modules[path] = Emptied().eval()
            modules[owner].add_module(name, modules[path])
        elif name == "bias" and isinstance(modules[owner], Convolution):
            modules[owner].register_parameter(name, None)
        else:
            delattr(modules[owner], name)
    for path, spec in recipe.added.items():
        owner, _, name = path.rpartition(".")
        if spec["type"] == "parameter":
            modules[owner].register_parameter(name, None)
        else:
            modules[path] = _build(spec).eval().requires_grad_(trains)
            modules[owner].add_module(name, modules[path])
    for path in recipe.emptied:
        _forget_load_hooks(modules[path])
        modules[path].__class__ = Emptied
    for path in recipe.undilated:
        settings = vars(modules[path])
        settings["dilation"] = (1,) * len(settings["dilation"])
    for path, program in recipe.programs.items():
        _give_program(modules[path], program, is_root=not path)


def _give_program(module: nn.Module, program: Program, is_root: bool) -> None:
    parameters = list(inspect.signature(type(module).forward).parameters)[1:]
    if is_root:
        module.__class__ = running(type(module), program, parameters)
        module.add_module("_folded", Folded().eval())  # it warns if the model starts to train
        return
    _forget_load_hooks(module)
    if program["steps"] or len(parameters) > 1:
        module.__class__ = running(Rewritten, program, parameters)
        vars(module)["program"] = program
    elif "rank" in program or parameters != ["input"]:
        module.__class__ = running(Folded, program, parameters)
    else:
        module.__class__ = Folded


def _forget_load_hooks(module: nn.Module) -> None:
    """They belong to the class that the module is about to lose."""
    if not state_dicts.is_guarded(module):
        load_hooks_of(module).clear()


def guard(model: nn.Module, recipe: Recipe, unfolded: Mapping[str, Tensor]) -> None:
    """Protect a restructured model from weights and methods that are meant for the unfolded one.

    `unfolded` holds the tensors that its state dict had before.
    """
    modules = dict(model.named_modules())
    folded = saved_tensors(model)
    removed: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in unfolded.items():
        hosts = [path for path in paths_around(name) if path in recipe.programs]
        if name not in folded and hosts:
            removed[hosts[-1]][name.removeprefix(hosts[-1]).lstrip(".")] = tensor
    has_own_loader = any(
        type(module).load_state_dict is not nn.Module.load_state_dict for module in modules.values()
    )
    for path, tensors in removed.items():
        state_dicts.mark_removed(modules[path], tensors, spoils=has_own_loader)

    edited: dict[str, list[str]] = defaultdict(list)
    for path in recipe.edited:
        owner, _, name = path.rpartition(".")
        edited[owner].append(name)
    for path, names in edited.items():
        has_new_bias = "bias" in names and join(path, "bias") not in unfolded
        state_dicts.mark_edited(modules[path], names, has_new_bias)
    changed = {*recipe.programs, *edited}
    if changed:
        state_dicts.guard(model)
    for path in {outer for inner in changed for outer in paths_around(inner)}:
        _replace_library_methods(modules[path])


def _replace_library_methods(module: nn.Module) -> None:
    """Replace the methods of a module that holds a fold, where they expect the unfolded model."""
    if hasattr(type(module), "save_pretrained"):
        vars(module)["save_pretrained"] = CannotSavePretrained()
    for name in fusing_methods(module):
        vars(module)[name] = AlreadyFused(module)


def _build(spec: Mapping[str, Any]) -> nn.Module:
    """Build a module on the meta device, so that it takes no memory and draws no random numbers."""
    if spec["type"] == "affine":
        return ScaleShift(spec["outputs"], spec["axis"], device="meta")
    if spec["type"] == "linear":
        return nn.Linear(spec["inputs"], spec["outputs"], spec["bias"], device="meta")
    sizes = spec["inputs"], spec["outputs"], tuple(spec["kernel"])
    window = {key: tuple(spec[key]) for key in ("stride", "padding", "dilation")}
    kind = CONVOLUTIONS[len(spec["kernel"])]
    if spec["type"] == "conv_transpose":
        kind = _TRANSPOSED[len(spec["kernel"])]
        window["output_padding"] = tuple(spec["output_padding"])
    module: nn.Module = kind(
        *sizes, **window, groups=spec["groups"], bias=spec["bias"], device="meta"
    )
    return module
