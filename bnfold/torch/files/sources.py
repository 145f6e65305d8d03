"""Open the PyTorch MODEL that the command line names.

It is either a file (a .pt2 program or a pickled module), or a factory: `package.module:function`,
whose result gets the weights from --weights. Both functions return the model and notes for the
report. `trust_pickle` is the user's consent to load a pickle, which can run any code.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.torch.files.reading import read_file
from bnfold.torch.files.weights import load_weights
from bnfold.torch.model.failures import described

Model = nn.Module | ExportedProgram


def open_file(path: Path, trust_pickle: bool) -> tuple[Model, list[str]]:
    """Read a whole model, which keeps its saved mode. Raises `InputError`."""
    notes: list[str] = []
    with _running_user_code():
        content = read_file(path, trust_pickle, notes)
    model = content.get("model") if isinstance(content, Mapping) else content
    if not isinstance(model, Model):
        raise InputError(
            f"{path} holds weights but no model. Name the code that builds it: "
            f"bnfold package.module:factory --weights {path} --input-shape 1,3,224,224"
        )
    return model, notes


def open_factory(
    spec: str, weights: Path | None, trust_pickle: bool, seed: int
) -> tuple[Model, list[str]]:
    """Build a model, load its weights, and put it in eval mode. Raises `InputError`."""
    notes: list[str] = []
    with _running_user_code():
        model = _build(spec, seed)
        if isinstance(model, ExportedProgram):
            if weights is not None:
                problem = f"{spec} gives an exported program, which holds its weights"
                raise InputError(f"{problem}. Leave --weights out")
            return model, notes
        if weights is not None:
            notes += load_weights(model, read_file(weights, trust_pickle, notes), weights)
    if any(module.training for module in model.modules()):
        model.eval()
        notes.append(f"{spec} gave a model in training mode. It was put in eval mode.")
    if weights is None:
        notes.append(f"No --weights were given, so the model has the weights that {spec} gave it.")
    return model, notes


@contextmanager
def _running_user_code() -> Iterator[None]:
    """Make the current folder importable, and send what the block prints to stderr."""
    # The folder stays on the path, since a model may import as late as in its forward method.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with redirect_stdout(sys.stderr):  # what the code prints must not end up in a JSON report
        yield


def _build(spec: str, seed: int) -> Model:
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
            model = found if isinstance(found, Model) else found()
        except (Exception, SystemExit) as error:
            advice = "Name a function that needs no arguments, or wrap it in one"
            raise InputError(f"calling {spec} failed: {described(error)}. {advice}") from error
    if not isinstance(model, Model):
        advice = "Name a function that returns a torch.nn.Module"
        raise InputError(f"{spec} returned a {type(model).__name__}. {advice}")
    return model
