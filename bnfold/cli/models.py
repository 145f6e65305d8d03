"""Turn a MODEL argument into something that `api` takes.

An ONNX file stays a path. A PyTorch file or a `package.module:factory` is loaded here, and the
flags `--inputs` and `--input-shape` become its example arguments.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bnfold.cli.flags import Flags
from bnfold.errors import InputError, needs_extra
from bnfold.files import TORCH_SUFFIXES
from bnfold.options import GivenCalls

_FACTORY = re.compile(r"[\w.]+:[\w.]+")


@dataclass
class Opened:
    """A model, its example arguments if it is a PyTorch one, and notes on how it was opened."""

    model: Any
    args: Any = None
    kwargs: Any = None
    notes: Sequence[str] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """`inputs` and `input_shapes`, where they have not become example arguments."""

    @property
    def calls(self) -> GivenCalls:
        return GivenCalls(self.args, self.kwargs)

    @property
    def has_example(self) -> bool:
        """Whether there is an example input, or none is needed. Only a PyTorch module needs one."""
        is_module = hasattr(self.model, "forward")
        return not is_module or self.args is not None or self.kwargs is not None

    def require_example(self) -> None:
        if not self.has_example:
            raise InputError(
                "a PyTorch model needs an example input, to see what it computes. "
                "Give --input-shape 1,3,224,224 or --inputs data.npz"
            )


def open_model(spec: str, given: Flags) -> Opened:
    """Open the model that `spec` names. Raises `InputError`."""
    weights = given["weights"]
    input_shapes = given["input_shapes"]
    inputs = given["inputs"]
    if weights is not None and not _is_factory(spec):
        raise InputError(
            f"--weights is for a module:factory MODEL, and {spec} is a file. Leave one of them out"
        )
    if _is_factory(spec) or spec.lower().endswith(TORCH_SUFFIXES):
        with needs_extra("torch", "a PyTorch model"):
            from bnfold.torch.files import given_inputs, sources
        if _is_factory(spec):
            model, notes = sources.open_factory(spec, weights, given["trust_pickle"], given["seed"])
        else:
            model, notes = sources.open_file(Path(spec), given["trust_pickle"])
        args, kwargs = given_inputs.arguments_for(model, input_shapes, inputs, given["seed"])
        return Opened(model, args, kwargs, notes)
    if len(dict(input_shapes)) < len(input_shapes):
        raise InputError(
            "two shapes are given for one input. Name each, as in --input-shape NAME:1,3,224,224"
        )
    return Opened(spec, data={"inputs": inputs, "input_shapes": dict(input_shapes)})


def open_pair(first: str, second: str, given: Flags) -> tuple[Opened, Opened]:
    """Open two models. A folded checkpoint holds no code, so it is rebuilt on the other model."""
    if given["weights"] is not None and not (_is_factory(first) or _is_factory(second)):
        raise InputError(
            "--weights is for a module:factory, and both models are files. Leave it out"
        )
    if _is_checkpoint(second):
        return _open_with_checkpoint(first, second, given)
    if _is_checkpoint(first):
        source, folded = _open_with_checkpoint(second, first, given)
        return folded, source
    return _open_one_of_two(first, given), _open_one_of_two(second, given)


def _open_one_of_two(spec: str, given: Flags) -> Opened:
    if not _is_factory(spec):
        given = {**given, "weights": None}  # they are for the other model
    return open_model(spec, given)


def _open_with_checkpoint(spec: str, checkpoint: str, given: Flags) -> tuple[Opened, Opened]:
    from bnfold import api

    source = None if _is_checkpoint(spec) else _open_one_of_two(spec, given)
    if source is None or not hasattr(source.model, "forward"):
        raise InputError(
            f"{checkpoint} is a folded checkpoint, which needs the code of the model that it came "
            "from. Give that package.module:factory as the other model"
        )
    return source, Opened(api.load(checkpoint, source.model), source.args, source.kwargs)


def _is_factory(spec: str) -> bool:
    is_file = os.path.exists(spec) or spec.lower().endswith(".onnx")
    return not is_file and bool(_FACTORY.fullmatch(spec))


def _is_checkpoint(spec: str) -> bool:
    if not spec.lower().endswith(".safetensors"):
        return False
    with needs_extra("torch", "a PyTorch model"):
        from bnfold.torch.files.checkpoint import is_checkpoint
    return is_checkpoint(Path(spec))
