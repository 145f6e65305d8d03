"""A `ModelProto` that bnfold owns, with weights that may still lie on disk or wait to be computed."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.files import utf8_name
from bnfold.onnx.model import tensors
from bnfold.onnx.model.tensors import Span

_COPY_CHUNK = 1 << 24
_ALIGNMENT = 4096  # lets a runtime map large tensors straight from the file
_ALIGN_FROM = 1 << 20

Fingerprint = tuple[int, int, int]


def fingerprint(path: str) -> Fingerprint | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def serialise(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError):
        raise InputError(
            "the model is over protobuf's 2 GB limit. Save it with external data, and give its path"
        ) from None


@dataclass(eq=False)
class Model:
    proto: onnx.ModelProto
    path: Path | None = None
    data_files: dict[str, Fingerprint | None] = field(default_factory=dict)
    """The external data files that it reads, as they were when it was opened."""
    pending: dict[str, Callable[[], Array]] = field(default_factory=dict)
    """New external tensors by name. They are computed as they are written, one at a time."""
    _scratch: "tempfile.TemporaryDirectory[str] | None" = None

    @property
    def opset(self) -> int:
        return max(
            (entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")),
            default=0,
        )

    def copy(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    def read(self, tensor: onnx.TensorProto) -> Array:
        compute = (
            self.pending.get(tensor.name) if self.pending and tensors.is_external(tensor) else None
        )
        return compute() if compute else tensors.read_tensor(tensor)

    def in_memory(self) -> onnx.ModelProto:
        """A copy that needs no other file."""
        self.check_data_files()
        proto = self.copy()
        for tensor in filter(tensors.is_external, tensors.all_tensors(proto)):
            compute = self.pending.get(tensor.name)
            tensors.set_bytes(
                tensor,
                (compute() if compute else tensors.read_span(tensors.span_of(tensor))).tobytes(),
            )
        return proto

    def check_data_files(self) -> None:
        for path, seen in self.data_files.items():
            if fingerprint(path) != seen:
                raise InputError(f"{path} has changed since the model was read. Fold it again")

    def append_data(self, tensor: onnx.TensorProto, file: BinaryIO, location: str) -> Span:
        """Write an external tensor's bytes at the end of `file`, which goes by `location`."""
        length = tensors.byte_size(tensor.data_type, tensor.dims)
        if length >= _ALIGN_FROM:
            file.write(bytes(-file.tell() % _ALIGNMENT))
        written = Span(location, file.tell(), length)
        if compute := self.pending.get(tensor.name):
            file.write(np.ascontiguousarray(compute()).reshape(-1).view(np.uint8).data)
        else:
            path, offset, _ = tensors.span_of(tensor)
            for start in range(0, length, _COPY_CHUNK):
                file.write(
                    tensors.read_span(
                        Span(path, offset + start, min(_COPY_CHUNK, length - start))
                    ).data
                )
        return written

    def spill(self) -> None:
        """Write the pending tensors to a temporary file for a runtime to load. It is removed with this object."""
        if not self.pending:
            return
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="bnfold-")
            location = utf8_name(Path(os.path.realpath(self._scratch.name), "data"))
            waiting = [
                tensor for tensor in tensors.all_tensors(self.proto) if tensor.name in self.pending
            ]
            with open(location, "wb") as file:
                spans = [self.append_data(tensor, file, location) for tensor in waiting]
        except OSError as error:
            raise InputError(
                f"cannot write the new weights to a temporary file: {error.strerror}. Set TMPDIR"
            ) from None
        for tensor, span in zip(waiting, spans, strict=True):
            tensors.set_span(tensor, span)
        self.pending.clear()
        self.data_files[location] = fingerprint(location)
