"""Open the PyTorch MODEL that the command line names.

It is one of three things: a factory (`package.module:function`), a .pt2 file, or a pickled module.
"""

import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.torch.files.given_inputs import NamedShape, exported_inputs, module_inputs
from bnfold.torch.files.reading import read_file
from bnfold.torch.files.weights import load_weights
from bnfold.torch.model.failures import described


@dataclass
class Source:
    """A model with its example. `args` and `kwargs` are None if the user gave no input."""

    model: nn.Module | ExportedProgram
    args: tuple[Any, ...] | None
    kwargs: dict[str, Any] | None
    notes: Sequence[str]


def open_model(
    spec: str,
    weights: Path | None,
    input_shapes: Sequence[NamedShape],
    inputs: Path | None,
    trust_pickle: bool,
    seed: int,
) -> Source:
    """Open MODEL. A file's model keeps its saved mode, and a factory's is put in eval mode.

    `spec` is MODEL as typed. The other arguments are the command line's options of those names.
    """
    notes: list[str] = []
    is_factory = _is_factory(spec)
    if weights is not None and not is_factory:
        raise InputError(
            f"--weights is for a module:factory MODEL, and {spec} is a file. Leave one of them out"
        )

    # The user's code may import from the current folder, even as late as in its forward method.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with redirect_stdout(sys.stderr):  # what it prints must not end up in a JSON report
        if is_factory:
            model = _build(spec, seed)
        else:
            model = _read_model(Path(spec), trust_pickle, notes)
        if weights is not None:
            if isinstance(model, ExportedProgram):
                problem = f"{spec} gives an exported program, which holds its weights"
                raise InputError(f"{problem}. Leave --weights out")
            notes += load_weights(model, read_file(weights, trust_pickle, notes), weights)

    if isinstance(model, ExportedProgram):
        return Source(model, *exported_inputs(model, input_shapes, inputs, seed), notes)
    if is_factory and any(module.training for module in model.modules()):
        model.eval()
        notes.append(f"{spec} gave a model in training mode. It was put in eval mode.")
    if is_factory and weights is None:
        notes.append(f"No --weights were given, so the model has the weights that {spec} gave it.")
    return Source(model, *module_inputs(model, input_shapes, inputs, seed), notes)


def _is_factory(spec: str) -> bool:
    if spec.count(":") != 1 or os.path.exists(spec):
        return False
    return all(part.isidentifier() for part in spec.replace(":", ".").split("."))


def _build(spec: str, seed: int) -> nn.Module | ExportedProgram:
    """Import the factory and call it. The name of a ready model will do as well."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed % 2**64)
        try:
            found = pkgutil.resolve_name(spec)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"cannot import {spec}: {described(error)}. Write package.module:factory, "
                "for a module that is installed or in the current folder"
            ) from error
        try:
            model = found if isinstance(found, nn.Module | ExportedProgram) else found()
        except (Exception, SystemExit) as error:
            advice = "Name a function that needs no arguments, or wrap it in one"
            raise InputError(f"calling {spec} failed: {described(error)}. {advice}") from error
    if not isinstance(model, nn.Module | ExportedProgram):
        advice = "Name a function that returns a torch.nn.Module"
        raise InputError(f"{spec} returned a {type(model).__name__}. {advice}")
    return model


def _read_model(path: Path, trust_pickle: bool, notes: list[str]) -> nn.Module | ExportedProgram:
    content = read_file(path, trust_pickle, notes)
    model = content.get("model") if isinstance(content, Mapping) else content
    if not isinstance(model, nn.Module | ExportedProgram):
        raise InputError(
            f"{path} holds weights but no model. Name the code that builds it: "
            f"bnfold package.module:factory --weights {path} --input-shape 1,3,224,224"
        )
    return model
