"""Write an ONNX model and its external data, so that the output is a whole model at every moment.

A model with external data is two files, OUT and OUT.data, which cannot be replaced at once:

1. The new data goes to a hidden scratch file, one tensor at a time.
2. It is given a name that harms no other model: OUT.data, or else OUT.1.data, and so on.
3. If the old OUT reads a file of that name, OUT first becomes a model that reads a hidden copy of
   the new data. So the old graph never meets the new weights, even if the process is killed.
4. The data and then the model take their places.

A `Model` is a `ModelProto` with the data files that it reads. A `Transaction` stages scratch files,
moves them into place, and undoes it all after a failure. The command line marks OUT as *protected*
if the file there may be another model of the user's, which is then kept as a backup.
"""

import os
import shutil
import warnings
from collections.abc import Iterator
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
    has_same_bytes,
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
    """Write the model in the format that the path's suffix names. Raises `InputError`."""
    if path.suffix.lower() in TORCH_SUFFIXES:
        raise InputError(
            f"the model is ONNX, and {path} is named as a PyTorch file. End its name in .onnx"
        )
    if model.data_files:
        _save_with_data(model, path)
    else:
        _write_proto(model.proto, path)


def _save_with_data(model: Model, path: Path) -> None:
    check_unused(path, map(Path, model.data_files))
    model.check_data_files()
    proto = model.copy()
    external = list(filter(tensors.is_external, tensors.all_tensors(proto)))
    with writing(path) as files:
        data = files.stage(path)  # step 1
        with open(data, "wb") as file:
            spans = [model.append_data(tensor, file, data.name) for tensor in external]

        def pointing_at(location: str) -> onnx.ModelProto:
            """The new model, changed in place to read its data from this file."""
            for tensor, span in zip(external, spans, strict=True):
                tensors.set_span(tensor, span._replace(path=location))
            return proto

        def is_there_already(old: Path) -> bool:
            """Whether the old OUT, with this data file, is the new model byte for byte."""
            same_graph = path.read_bytes() == _encode(pointing_at(old.name), path)
            return same_graph and has_same_bytes(old, data)

        files.lock_folder(path)
        old_data = data_files_of(path)
        if path in files.protected and any(map(is_there_already, old_data)):
            files.protected.remove(path)  # nothing is lost, so it needs no backup
        files.back_up(path)  # only if it is protected
        replaceable = set() if path in files.backups else old_data  # a backup needs the old data
        data_path = next(_free_data_names(model, path, data, replaceable))  # step 2
        real_name = utf8_name(Path(os.path.realpath(data_path)))

        staged = files.stage(path)
        staged.write_bytes(_encode(pointing_at(data_path.name), path))
        # The new data is as private as the old data was, or else as the old model.
        copy_permissions(min(filter(Path.exists, old_data), default=path), data)
        if path.exists() and data_path.exists():  # step 3
            _write_proto(pointing_at(_scratch_copy(data, files).name), path)
        files.move(data, data_path)  # step 4
        files.move(staged, path)
        files.data_files.append(data_path)
    # The files that the model was read from may be gone now, so it reads the new ones.
    model.proto = pointing_at(real_name)
    model.path = path.absolute()
    model.pending = {}  # the weights that waited to be computed are written now
    model.data_files = {real_name: fingerprint(real_name)}


def _scratch_copy(data: Path, files: Transaction) -> Path:
    """A hard link will not do: onnx refuses a data file that has two names."""
    copy = files.unused_name(data, ".data")
    copy.touch(0o600, exist_ok=False)
    shutil.copyfile(data, copy)
    copy_permissions(data, copy)
    return copy


def _free_data_names(
    model: Model, path: Path, data: Path, replaceable: set[Path]
) -> Iterator[Path]:
    """The names beside `path` that the file `data` can take without harm to any other file.

    An existing file may go if it is `replaceable`, as the old OUT's data is, or has these bytes.
    """
    for name in numbered(path, "data"):
        if not os.path.lexists(name):
            yield name
        elif name.is_file():
            is_ours = Path(os.path.realpath(name)) in replaceable or has_same_bytes(name, data)
            if is_ours and not _is_read_by_another_model(name, model, path):
                yield name


def _is_read_by_another_model(data: Path, model: Model, path: Path) -> bool:
    """Whether the source, or a model in the folder, will read `data` after `path` is replaced."""
    source_stays = model.path is not None and not _is_replaced_with(model.path, path)
    if source_stays and any(is_same_file(data, Path(read)) for read in model.data_files):
        return True
    real = Path(os.path.realpath(data))
    return any(
        real in data_files_of(other)
        for other in path.parent.iterdir()
        if _could_be_a_model(other) and not _is_replaced_with(other, path)
    )


def _is_replaced_with(other: Path, path: Path) -> bool:
    """Whether `other` is `path` or a symbolic link to it, and so will show the new file too."""
    entry = Path(os.path.realpath(path.parent), path.name)
    other_entry = Path(os.path.realpath(other.parent), other.name)
    return entry in (other_entry, Path(os.path.realpath(other)))


def _could_be_a_model(path: Path) -> bool:
    """A quick test, for large folders. A binary model starts with the tag of its IR version."""
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    if path.name.startswith(SCRATCH_PREFIX) or not is_readable:
        return False
    with open(path, "rb") as file:
        return format_of(path) != "protobuf" or file.read(1) == b"\x08"


def _write_proto(proto: onnx.ModelProto, path: Path) -> None:
    with replacing(path) as staged:
        staged.write_bytes(_encode(proto, path))


def _encode(proto: onnx.ModelProto, path: Path) -> bytes:
    if format_of(path) == "protobuf":
        return serialise(proto)
    with warnings.catch_warnings(action="ignore"):  # onnx calls its text syntax experimental
        return bytes(serialization.registry.get(format_of(path)).serialize_proto(proto))
