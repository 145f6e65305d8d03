"""Write and read the folded checkpoint, which `result.save` makes and `bnfold.load` opens.

Folding removes BatchNorms and changes other layers, so the weights alone no longer fit the model's
class. The checkpoint is a safetensors file whose metadata describes those changes in JSON. This
module handles the file and its checksum. `eager/saving.py` writes and replays the description.

The tensors are the folded model's parameters and buffers, also those that are not persistent. The
metadata has `bnfold_version`, `bnfold` (the description) and `bnfold_crc32`, which covers the
description and then each tensor's name, dtype, shape and bytes, in order of name.

This is format 2. A file of format 1 is upgraded as it is read.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bnfold.errors import InputError, first_line, needs_extra
from bnfold.files import replacing, utf8_name
from bnfold.report.types import some
from bnfold.torch.former import upgrade_description

KEY = "bnfold"
VERSION = 2


def write_checkpoint(
    path: Path, tensors: dict[str, Tensor], description: Mapping[str, Any]
) -> None:
    """Write the file whole or not at all. `tensors` are contiguous, unshared and on the CPU."""
    safetensors = _import_safetensors()
    text = json.dumps(description, separators=(",", ":"))
    metadata = {
        "format": "pt",
        KEY: text,
        f"{KEY}_version": str(VERSION),
        f"{KEY}_crc32": _checksum(text, tensors),
    }
    with replacing(path) as staged:  # a temporary file, which becomes `path` if all goes well
        mode = staged.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, staged, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error
        staged.chmod(mode)  # safetensors leaves the file readable by its owner alone


def is_checkpoint(path: Path) -> bool:
    """Whether bnfold wrote this file, by its header alone. False if it cannot be read."""
    safetensors = _import_safetensors()
    try:
        with safetensors.safe_open(path, "pt") as file:
            return KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError, RuntimeError, ValueError):
        return False


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the description, in the present format. Raises `InputError`."""
    tensors, metadata = read_safetensors(path)
    version = metadata.get(f"{KEY}_version")
    if version is None:
        raise InputError(
            f"{path} holds plain weights, not a folded model. Load it with safetensors, then fold"
        )
    if version not in ("1", str(VERSION)):
        raise InputError(
            f"{path} has format version {version[:20]!r}, and this bnfold reads up to {VERSION}. "
            "Upgrade bnfold"
        )
    if metadata.get(f"{KEY}_crc32") != _checksum(metadata.get(KEY, ""), tensors):
        raise damaged(path, "its checksum is wrong")
    try:
        description = json.loads(metadata[KEY])
        if version == "1":
            upgrade_description(description, tensors)
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        raise damaged(path, "its description cannot be read") from None
    return tensors, description


def damaged(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is damaged: {problem}. Fold and save the model again")


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of any safetensors file. Raises `InputError`."""
    safetensors = _import_safetensors()
    try:
        path.open("rb").close()  # if this fails, Python's error is clearer than safetensors'
        with safetensors.safe_open(utf8_name(path), "pt") as file:
            names = file.keys()
            # Copies, since the file is mapped into memory and may be overwritten later.
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or first_line(error)}. Check the path"
        ) from None
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not a .safetensors file ({first_line(error)}). Save it again"
        ) from None


def listed(names: Sequence[str]) -> str:
    """The first few names in quotes, for an error message."""
    return some([f"'{name}'" for name in names], most=3)


def _import_safetensors() -> ModuleType:
    with needs_extra("torch", "a .safetensors file"):
        import safetensors.torch
    return safetensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
