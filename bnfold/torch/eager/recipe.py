"""The changes that turn a model into its folded form, as plain data. Folding and loading both follow one."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from bnfold.torch.eager.unfolded_code import Unfolded
from bnfold.torch.forwards import Program
from bnfold.torch.model.copies import bake, put, separate
from bnfold.torch.model.private import Convolution, load_hooks_of, unsaved_buffers_of
from bnfold.torch.modules import Emptied, Folded, Rewritten, ScaleShift, running

CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclass
class Recipe:
    """What to do to a model's modules. Each name in it is a path from the root."""

    separated: list[str] = field(default_factory=list)
    """Places that get a module of their own, where several held one layer."""
    baked: list[str] = field(default_factory=list)
    """Modules that store their weights from now on, if a parametrization computed them."""
    dropped: list[str] = field(default_factory=list)
    """The modules and tensors to delete."""
    added: dict[str, dict[str, Any]] = field(default_factory=dict)
    programs: dict[str, Program] = field(default_factory=dict)
    emptied: list[str] = field(default_factory=list)
    """Modules whose forward a program has taken over, and that still hold some of its parts."""
    undilated: list[str] = field(default_factory=list)
    """1×1 convolutions that lose their dilation, which only slows them."""
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The removed norms that `FormerNorm` can describe, each with its `variance`, `layer` and `carries_bias`."""
    outgrows_class: bool = False
    """The unfolded class has no place for some new tensor: a bias, or a weight that was tied or not saved."""
    saved: list[str] = field(default_factory=list)
    """Buffers that state dicts left out, and must hold now that a fold has changed them."""


def follow(model: nn.Module, recipe: Recipe, tensors: Mapping[str, Tensor]) -> None:
    """Change `model` in place. Modules keep their identity, so every reference to one sees the change."""
    separate(model, recipe.separated)
    modules, unfolded = dict(model.named_modules()), Unfolded(model, recipe.identities)
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for path in recipe.baked:
        bake(modules[path])
    for path in recipe.dropped:
        owner, _, name = path.rpartition(".")
        if name == "bias" and isinstance(modules[owner], Convolution):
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
        load_hooks_of(modules[path]).clear()
        modules[path].__class__ = Emptied
    for path in recipe.undilated:
        vars(modules[path])["dilation"] = (1,) * len(vars(modules[path])["dilation"])
    for path, program in recipe.programs.items():
        (_rewrite if path else _rewrite_root)(modules[path], program)
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        put(modules[owner], name, tensor)
    for path in recipe.saved:
        owner, _, name = path.rpartition(".")
        unsaved_buffers_of(modules[owner]).discard(name)
    unfolded.prepare(recipe.outgrows_class)


def _rewrite(module: nn.Module, program: Program) -> None:
    load_hooks_of(module).clear()  # they belong to the old class
    if program == {"steps": [], "result": 0}:
        module.__class__ = Folded
    else:
        module.__class__ = running(Rewritten, program, _parameters(module))
        vars(module)["program"] = program


def _rewrite_root(model: nn.Module, program: Program) -> None:
    model.__class__ = running(type(model), program, _parameters(model))
    model.add_module("_folded", Folded().eval())  # it warns when the model is put in training mode


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _build(spec: Mapping[str, Any]) -> nn.Module:
    """Builds the module on the meta device, so that it takes no memory and draws no random numbers."""
    if spec["type"] == "affine":
        return ScaleShift(spec["outputs"], spec["axis"], device="meta")
    if spec["type"] == "linear":
        return nn.Linear(spec["inputs"], spec["outputs"], spec["bias"], device="meta")
    kernel, stride, padding, dilation = (
        tuple(spec[key]) for key in ("kernel", "stride", "padding", "dilation")
    )
    module: nn.Module = CONVOLUTIONS[len(kernel)](
        spec["inputs"],
        spec["outputs"],
        kernel,
        stride,
        padding,
        dilation,
        spec["groups"],
        spec["bias"],
        device="meta",
    )
    return module
