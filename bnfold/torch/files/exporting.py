"""Write a folded model through PyTorch's exporters, as .pt2 or .onnx."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.errors import InputError, needs_extra
from bnfold.files import (
    SCRATCH_PREFIX,
    check_writable,
    copy_permissions,
    numbered,
    replacing,
    writing,
)
from bnfold.torch.files.archives import quiet
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as, told

MAX_INLINE_BYTES = 1536 << 20
"""Larger weights go in a data file of their own, since protobuf stops at 2 GiB."""


def export(model: nn.Module, example: Example, path: Path) -> ExportedProgram:
    """Exports a copy of the model, with the example's shapes fixed."""
    check_writable(path)
    if example.method != "forward":
        raise InputError(
            f"cannot write {path}: exporting needs an example call of forward. Give one as args"
        )
    given = example.fresh()
    with failing_quietly("torch.export", path), torch.no_grad():
        return torch.export.export(copy_model(model), given.args, dict(given.kwargs))


def write_pt2(exported: ExportedProgram, path: Path) -> None:
    # Write to memory first: torch's zip writer ends the whole process when the disk is full.
    buffer = io.BytesIO()
    with failing_quietly("torch.export.save", path):
        torch.export.save(exported, buffer)
    with replacing(path) as staged:
        staged.write_bytes(buffer.getbuffer())


def write_onnx(exported: ExportedProgram, path: Path) -> None:
    check_writable(path)
    with needs_extra("torch", "exporting to ONNX"):
        import onnx_ir
        import onnxscript  # noqa: F401 (torch.onnx.export would ask for it less clearly)
    with failing_quietly("torch.onnx.export", path):
        converted = torch.onnx.export(exported, verbose=False)
    assert converted is not None
    weights = (value.const_value for value in converted.model.graph.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > MAX_INLINE_BYTES
    # Give the data file an unused name, so that an earlier model at this path never reads the new data.
    data = (
        next(name for name in numbered(path, "data") if not os.path.lexists(name))
        if is_large
        else None
    )
    with (
        writing(path) as files,
        TemporaryDirectory(".partial", SCRATCH_PREFIX, path.parent) as folder,
    ):
        onnx_ir.save(
            converted.model,
            Path(folder, "model"),
            format="protobuf",
            external_data=data and data.name,
        )
        for name, target in ([(data.name, data)] if data else []) + [("model", path)]:
            staged = files.unused_name(path)
            copy_permissions(path, Path(folder, name))
            os.replace(Path(folder, name), staged)
            files.move(staged, target)
        files.data_files += [data] if data else []


WRITERS: dict[str, Callable[[ExportedProgram, Path], None]] = {
    ".pt2": write_pt2,
    ".onnx": write_onnx,
}


@contextmanager
def failing_quietly(tool: str, path: Path) -> Iterator[None]:
    def explain(error: Exception) -> InputError:
        cause = told(error.__cause__ or error)[:200]
        return InputError(
            f"cannot write {path}: {tool} fails on this model ({cause}). Choose another format"
        )

    chatter = io.StringIO()  # a failed export prints the graph so far
    with failing_as(explain), quiet(), redirect_stdout(chatter), redirect_stderr(chatter):  # noqa: SIM117
        with torch.inference_mode(False), torch.random.fork_rng([]):
            yield
