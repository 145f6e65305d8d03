"""Open an ONNX model from a path or a `ModelProto`, or say in one line why not.

Every command on an ONNX model starts here. The result is a `Model`: a `ModelProto` that bnfold may
edit, with the data files that it reads. External data is not loaded. Its files are checked, must
lie in the model's folder, and are from then on named by their real paths. A `Span` is the path,
offset and length of one tensor's bytes, and a fingerprint tells later whether its file has changed.
"""

import math
import mmap
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import serialization

from bnfold.errors import InputError
from bnfold.files import utf8_name
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model, fingerprint
from bnfold.onnx.model.scope import Scope, invalid

MAX_FILE_BYTES = 2**31
_PARSE_ERRORS = (
    DecodeError,
    text_format.Error,
    json_format.Error,
    onnx.parser.ParseError,
    ValueError,
    RuntimeError,
)


def format_of(path: Path) -> str:
    """onnx's name for the format that a path's suffix stands for."""
    return serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


class Source:
    """What the user gave. Each `open` makes a fresh model to work on, so theirs never changes."""

    def __init__(self, given: Any) -> None:
        self._proto = given if isinstance(given, onnx.ModelProto) else None
        self._path: Path | None = None
        if isinstance(given, str | os.PathLike):
            self._path = Path(given)
            self._content = _read(self._path)
        elif self._proto is None:
            raise InputError(
                f"cannot work on a {type(given).__name__}. "
                "Give the path of an ONNX file, an onnx.ModelProto, a torch.nn.Module "
                "or an ExportedProgram"
            )

    def open(self) -> Model:
        """A copy that is mended so that it can run. Raises `InputError` for a broken model."""
        model = self.open_unchanged()
        if model.opset < 9:
            _mend_spatial_flags(Scope(model.proto.graph))
        return model

    def open_unchanged(self) -> Model:
        """A copy with nothing mended. Raises `InputError` for a broken model."""
        if self._path is None:
            assert self._proto is not None
            model = Model(proto=Model(self._proto).copy())
            size = MAX_FILE_BYTES  # an upper bound, since measuring would serialise the model
        else:
            model = Model(parse(self._content, self._path), self._path)
            size = len(self._content)
        proto = model.proto
        if not (proto.HasField("graph") and proto.ir_version and proto.opset_import):
            raise _not_onnx(self._path or "the ModelProto")
        for tensor in tensors.all_tensors(model.proto):
            dims = tensor.dims[:]
            if dims and min(dims) < 0:
                raise invalid(f"the tensor '{tensor.name}' has a negative size")
            if tensors.is_external(tensor):
                _locate(tensor, model)
            elif math.prod(dims) > 4 * size:  # the smallest types pack four to a byte
                raise invalid(
                    f"the tensor '{tensor.name}' is declared larger than the file that holds it"
                )
        return model


def _mend_spatial_flags(root: Scope) -> None:
    """MXNet sets `spatial=0` on ordinary BatchNorms, which ONNX Runtime then cannot run."""
    for scope in root.walk():
        for node in scope.nodes:
            if node.kind != "BatchNormalization" or node.get("spatial") != 0:
                continue
            home = scope.home_of(node.input(1))  # the graph that defines its scale
            producer = home.producers.get(node.input(1))
            scale = producer.get("value") if producer else home.initializers.get(node.input(1))
            # A true `spatial=0` has a scale for each position too, and so more than one axis.
            if isinstance(scale, onnx.TensorProto) and len(scale.dims) == 1:
                node.attributes["spatial"].i = 1


def data_files_of(path: Path) -> set[Path]:
    """The real paths of the external data that a model names. Empty for any other file."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return set()
        with (
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if content.find(b"location") < 0:  # no external data, so skip the parse
                return set()
            external = filter(tensors.is_external, tensors.all_tensors(parse(content[:], path)))
        locations = {
            entry.value
            for tensor in external
            for entry in tensor.external_data
            if entry.key == "location"
        }
        return {
            Path(os.path.realpath(_data_path(os.fsdecode(location), path)))
            for location in locations
        }
    except (OSError, ValueError, InputError):
        return set()


def _not_onnx(path: object) -> InputError:
    return InputError(
        f"{path} is not an ONNX model, or is cut short or damaged. Export or download it again"
    )


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over the 2 GB that an ONNX file can hold. "
                "Give the .onnx file, not its data"
            )
        with open(path, "rb") as file:
            # A pipe states no size, and may never end.
            content = file.read() if path.is_file() else file.read(MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot read {path}: {cause}. Give the path of a model file") from None
    if not content:
        raise InputError(f"{path} is empty. Export or download it again")
    _refuse_lfs_pointer(content, path)
    return content


def _refuse_lfs_pointer(start: bytes, path: Path) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")


def parse(content: bytes, path: Path) -> onnx.ModelProto:
    """Parse a model in the format that `path` names. Raises `InputError`."""
    file_format = format_of(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its text syntax experimental
            text = content if file_format == "protobuf" else content.decode("utf-8-sig")
            return onnx.load_model_from_string(text, file_format)
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is named as a text format, but is not UTF-8. "
            "Save it as UTF-8, or name it .onnx"
        ) from None
    except _PARSE_ERRORS as error:
        if "MaxDepth" in str(error):
            raise InputError(
                f"{path} nests subgraphs past protobuf's limit of about 30. Flatten them"
            ) from None
        raise _not_onnx(path) from None


def _locate(tensor: onnx.TensorProto, model: Model) -> None:
    """Check an external tensor's file, and point the tensor at it by its real path."""
    if model.path is None:
        raise InputError(
            f"the data of '{tensor.name}' is in a file that was not loaded. "
            "Give the model's path instead"
        )
    span = tensors.span_of(tensor)
    if "\0" in span.path:
        raise invalid(f"the external data entry of '{tensor.name}' is malformed")
    folders = _folders(model.path)
    named = _data_path(span.path, model.path)
    real = Path(os.path.realpath(named))
    if os.path.isabs(span.path) or not any(real.is_relative_to(folder) for folder in folders):
        raise InputError(
            f"the external data '{span.path}' lies outside the model's folder. "
            "Move it next to the model"
        )
    if not os.path.isfile(real):
        raise InputError(f"the external data file {named} is missing. Copy it along with the model")
    if not os.access(real, os.R_OK):
        raise InputError(f"cannot read the external data file {named}. Check its permissions")
    if real.stat().st_size < span.offset + span.length:
        _refuse_lfs_pointer(tensors.read_span(tensors.Span(str(real), 0, 64)).tobytes(), named)
        raise InputError(
            f"the external data file {named} is too short for '{tensor.name}'. "
            "Copy or download it again"
        )
    name = utf8_name(real)
    tensors.set_span(tensor, span._replace(path=name))
    model.data_files.setdefault(name, fingerprint(name))


def _folders(model: Path) -> list[Path]:
    """Where external data may lie: beside the model, and beside its target if it is a link."""
    return [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]


def _data_path(location: str, model: Path) -> Path:
    """The path of a data file that the model names: the first place where it exists."""
    places = [folder / location for folder in _folders(model)]
    return next(filter(os.path.lexists, places), places[0])
