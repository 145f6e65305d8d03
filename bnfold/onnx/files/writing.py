"""Write a model, and its external data, so that the output is a whole model at every moment."""

import filecmp
import os
import shutil
import warnings
from pathlib import Path

import onnx
from onnx import serialization

from bnfold.errors import InputError
from bnfold.files import (
    SCRATCH_PREFIX,
    TORCH_SUFFIXES,
    Transaction,
    check_unused,
    copy_permissions,
    is_same_file,
    numbered,
    replacing,
    utf8_name,
    writing,
)
from bnfold.onnx.files.reading import data_files_of, format_of
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model, fingerprint, serialise


def save(model: Model, path: Path) -> None:
    if path.suffix.lower() in TORCH_SUFFIXES:
        raise InputError(
            f"the model is ONNX, and {path} is named as a PyTorch file. End its name in .onnx"
        )
    if not model.data_files:
        _write_proto(model.proto, path)
        return
    check_unused(path, map(Path, model.data_files))
    model.check_data_files()
    proto = model.copy()
    external = list(filter(tensors.is_external, tensors.all_tensors(proto)))
    with writing(path) as files:
        earlier_data = data_files_of(path)
        data, staged = files.stage(path), files.stage(path)
        with open(data, "wb") as file:
            spans = [model.append_data(tensor, file, data.name) for tensor in external]

        def point_at(location: str) -> onnx.ModelProto:
            for tensor, span in zip(external, spans, strict=True):
                tensors.set_span(tensor, span._replace(path=location))
            return proto

        staged.write_bytes(_encode(point_at(data.name), path))
        files.keep_if_worth_it(path, staged)  # first, since a model that is kept keeps its data too
        own = set() if path in files.kept else earlier_data
        data_path = next(
            name for name in numbered(path, "data") if _may_hold(name, data, own, model, path)
        )
        staged.write_bytes(_encode(point_at(data_path.name), path))
        copy_permissions(min(filter(Path.exists, earlier_data), default=path), data)
        if path.exists() and data_path.exists():
            # Two files cannot be swapped at once, and the old model must never meet the new data.
            # So first write a temporary model that reads a copy of the new data.
            bridge = _copy(data, files)
            _write_proto(point_at(bridge.name), path)
        files.move(data, data_path)
        files.move(staged, path)
        files.data_files.append(data_path)
        name = utf8_name(Path(os.path.realpath(data_path)))
    # The files that the model was read from may be gone now.
    model.proto, model.path, model.pending = point_at(name), path.absolute(), {}
    model.data_files = {name: fingerprint(name)}


def _copy(data: Path, files: Transaction) -> Path:
    """Copy the data to a scratch file. A hard link will not do: onnx refuses a file that has two names."""
    copy = files.unused_name(data, ".data")
    copy.touch(0o600, exist_ok=False)
    shutil.copyfile(data, copy)
    copy_permissions(data, copy)
    return copy


def _may_hold(name: Path, data: Path, own: set[Path], model: Model, path: Path) -> bool:
    """Whether writing the data to `name` would harm no other model. `own` is the data of the model at `path`."""
    if not os.path.lexists(name):
        return True
    real = Path(os.path.realpath(name))
    if not name.is_file() or not (real in own or filecmp.cmp(name, data, shallow=False)):
        return False
    source_lives_on = model.path is not None and not _goes_with(model.path, path)
    if source_lives_on and any(is_same_file(name, Path(read)) for read in model.data_files):
        return False
    others = (
        other
        for other in path.parent.iterdir()
        if _could_be_a_model(other) and not _goes_with(other, path)
    )
    return not any(real in data_files_of(other) for other in others)


def _goes_with(other: Path, path: Path) -> bool:
    """Whether replacing `path` also replaces `other`. Not so for a hard link, or for a symlink's target."""
    entry = Path(os.path.realpath(path.parent), path.name)
    return entry in (
        Path(os.path.realpath(other.parent), other.name),
        Path(os.path.realpath(other)),
    )


def _could_be_a_model(path: Path) -> bool:
    """A quick test, since a folder can hold many files. A binary model starts with its IR version's tag."""
    if path.name.startswith(SCRATCH_PREFIX) or not (
        os.path.isfile(path) and os.access(path, os.R_OK)
    ):
        return False
    with open(path, "rb") as file:
        return format_of(path) != "protobuf" or file.read(1) == b"\x08"


def _write_proto(proto: onnx.ModelProto, path: Path) -> None:
    with replacing(path) as staged:
        staged.write_bytes(_encode(proto, path))


def _encode(proto: onnx.ModelProto, path: Path) -> bytes:
    if format_of(path) == "protobuf":
        return serialise(proto)
    with warnings.catch_warnings(action="ignore"):
        return bytes(serialization.registry.get(format_of(path)).serialize_proto(proto))
