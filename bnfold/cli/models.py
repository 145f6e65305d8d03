"""Turn a MODEL argument into something that `api` takes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bnfold.errors import InputError, needs_extra
from bnfold.files import TORCH_SUFFIXES
from bnfold.options import GivenCalls

_FACTORY = re.compile(r"[\w.]+:[\w.]+")


@dataclass
class Opened:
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
        return (
            self.args is not None or self.kwargs is not None or not hasattr(self.model, "forward")
        )

    def require_example(self) -> None:
        if not self.has_example:
            raise InputError(
                "a PyTorch model needs an example input, to see what it computes. "
                "Give --input-shape 1,3,224,224 or --inputs data.npz"
            )


def open_model(spec: str, given: Mapping[str, Any]) -> Opened:
    """`given` holds the values of the command's flags."""
    weights, input_shapes, inputs = given["weights"], given["input_shapes"], given["inputs"]
    if _is_factory(spec) or spec.lower().endswith(TORCH_SUFFIXES):
        with needs_extra("torch", "a PyTorch model"):
            from bnfold.torch.files import sources
        source = sources.open_model(
            spec, weights, input_shapes, inputs, given["trust_pickle"], given["seed"]
        )
        return Opened(source.model, source.args, source.kwargs, source.notes)
    if weights is not None:
        raise InputError(
            "--weights is for a module:factory MODEL, and an ONNX file holds its own. Leave it out"
        )
    if len(dict(input_shapes)) < len(input_shapes):
        raise InputError(
            "two shapes are given for one input. Name each, as in --input-shape NAME:1,3,224,224"
        )
    return Opened(spec, data={"inputs": inputs, "input_shapes": dict(input_shapes)})


def open_pair(specs: tuple[str, str], given: Mapping[str, Any]) -> tuple[Opened, Opened]:
    """`weights` go to each factory. A folded checkpoint holds no code, so it is rebuilt on the other model."""
    if given["weights"] is not None and not any(map(_is_factory, specs)):
        raise InputError(
            "--weights is for a module:factory, and both models are files. Leave it out"
        )

    def opened(spec: str) -> Opened:
        return open_model(spec, given if _is_factory(spec) else {**given, "weights": None})

    first, second = specs
    if _is_checkpoint(second):
        source = None if _is_checkpoint(first) else opened(first)
        return _with_checkpoint(source, second)
    if _is_checkpoint(first):
        return _with_checkpoint(opened(second), first)[::-1]
    return opened(first), opened(second)


def _with_checkpoint(source: Opened | None, path: str) -> tuple[Opened, Opened]:
    from bnfold import api

    if source is None or not hasattr(source.model, "forward"):
        raise InputError(
            f"{path} is a folded checkpoint, which needs the code of the model that it came from. "
            "Give that package.module:factory as the other model"
        )
    return source, Opened(api.load(path, source.model), source.args, source.kwargs)


def _is_factory(spec: str) -> bool:
    return (
        bool(_FACTORY.fullmatch(spec))
        and not os.path.exists(spec)
        and not spec.lower().endswith(".onnx")
    )


def _is_checkpoint(spec: str) -> bool:
    if not spec.lower().endswith(".safetensors"):
        return False
    with needs_extra("torch", "a PyTorch model"):
        from bnfold.torch.files.checkpoint import is_checkpoint
    return is_checkpoint(Path(spec))
