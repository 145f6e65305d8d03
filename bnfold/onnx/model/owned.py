"""bnfold's own copy of a model, whose weights may still lie on disk or wait to be computed.

A model with external data may be larger than the memory. So its tensors stay in their files, and
each new weight of a fold is only a function (`Model.pending`) until it is written. Memory then
holds one tensor at a time. A `Span` is the path, offset and length of an external tensor's bytes.
"""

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

_ALIGNMENT = 4096  # lets a runtime map large tensors straight from the file
_ALIGN_FROM = 1 << 20  # smaller tensors are not worth the padding

Fingerprint = tuple[int, int, int]


def fingerprint(path: str) -> Fingerprint | None:
    """What changes when a file is replaced or written to. None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def serialise(proto: onnx.ModelProto) -> bytes:
    """Raises `InputError` past the size that protobuf can write."""
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError):
        raise InputError(
            "the model is over protobuf's 2 GB limit. Save it with external data, and give its path"
        ) from None


@dataclass(eq=False)
class Model:
    """A `ModelProto` that may be edited, and what it needs to find its external tensors."""

    proto: onnx.ModelProto
    path: Path | None = None
    """The file that it was read from, or last saved to."""
    data_files: dict[str, Fingerprint | None] = field(default_factory=dict)
    """The external data files that it reads, as they were when it was opened."""
    pending: dict[str, Callable[[], Array]] = field(default_factory=dict)
    """New external tensors by name. They are computed as they are written, one at a time."""
    _scratch: "tempfile.TemporaryDirectory[str] | None" = None

    @property
    def opset(self) -> int:
        """The version of ONNX's own operators, or 0 if the model imports none."""
        entries = (entry for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx"))
        return max((entry.version for entry in entries), default=0)

    def copy(self) -> onnx.ModelProto:
        """A copy of the protobuf, which names the same external data."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    def read(self, tensor: onnx.TensorProto) -> Array:
        """A stored tensor's value, wherever it lies."""
        if self.pending and tensor.name in self.pending and tensors.is_external(tensor):
            return self.pending[tensor.name]()
        return tensors.read_tensor(tensor)

    def in_memory(self) -> onnx.ModelProto:
        """A copy that needs no other file."""
        self.check_data_files()
        proto = self.copy()
        for tensor in filter(tensors.is_external, tensors.all_tensors(proto)):
            compute = self.pending.get(tensor.name)
            data = compute() if compute else tensors.read_span(tensors.span_of(tensor))
            tensors.set_bytes(tensor, data.tobytes())
        return proto

    def check_data_files(self) -> None:
        """Raise `InputError` if external data has changed since the model was read."""
        for path, seen in self.data_files.items():
            if fingerprint(path) != seen:
                raise InputError(f"{path} has changed since the model was read. Fold it again")

    def append_data(self, tensor: onnx.TensorProto, file: BinaryIO, location: str) -> Span:
        """Append an external tensor's bytes to `file`. The result has `location` as its path."""
        length = tensors.byte_size(tensor.data_type, tensor.dims)
        if length >= _ALIGN_FROM:
            file.write(bytes(-file.tell() % _ALIGNMENT))
        written = Span(location, file.tell(), length)
        compute = self.pending.get(tensor.name)
        if compute:
            file.write(np.ascontiguousarray(compute()).reshape(-1).view(np.uint8).data)
        else:
            for piece in tensors.span_of(tensor).pieces():
                file.write(tensors.read_span(piece).data)
        return written

    def spill(self) -> None:
        """Write the pending tensors to a temporary file, so that a runtime can load the model.

        The file is deleted along with this object.
        """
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
