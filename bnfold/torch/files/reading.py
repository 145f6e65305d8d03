"""Read a file that PyTorch or safetensors wrote, without letting it run code.

`read_file` serves both MODEL and --weights on the command line. Unless the user passes
--trust-pickle, a file from `torch.save` is read with `weights_only`, and a .pt2 file from
`torch.export.save` must first pass `audit`, which raises `RunsCode` if it is more than plain data.
"""

import json
import pickle
import re
import zipfile
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from bnfold.errors import InputError, first_line
from bnfold.torch.files.checkpoint import KEY, read_safetensors
from bnfold.torch.files.pt2_audit import RunsCode, audit
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import pt2_loaders
from bnfold.torch.model.running import quiet

_MAX_SYMBOL_LENGTH = 8
# Finds, in a graph's JSON, the modules that must be imported before it can load: torchvision for
# its operators, and those of transformers for their result classes. No other module is imported.
_KNOWN_MODULES = re.compile(
    r"(?<=torch\.ops\.)torchvision(?=\.)"
    r"|(?<=\\\")transformers\.(?:modeling_outputs|models\.\w+\.modeling_\w+)(?=\.)"
)


class _Ignored:
    """Is built in place of an object that a training script has stored beside the weights."""

    def __init__(self, *_args: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


_IGNORED_CLASSES = """
    argparse.Namespace numpy.dtype numpy.ndarray
    numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct
    numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct
    pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath pathlib._local.WindowsPath
"""
# Each pair tells `weights_only` to build the first item where a pickle names the second.
_SAFE_GLOBALS: list[Any] = [
    *((_Ignored, name) for name in _IGNORED_CLASSES.split()),
    (dict, "lightning.fabric.utilities.data.AttributeDict"),
    (dict, "lightning_fabric.utilities.data.AttributeDict"),
]


def read_file(path: Path, trust_pickle: bool, notes: list[str]) -> Any:
    """Return what was saved, such as a state dict, a module or an `ExportedProgram`.

    Args:
        path: The file. Tensors from `torch.save` come onto the CPU, whatever their device was.
        trust_pickle: Whether the file may run code.
        notes: Gets what the report should say of the file.

    Raises:
        InputError: The file is missing or damaged, or needs `trust_pickle`.
    """
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = read_safetensors(path)
        if KEY in metadata:  # bnfold wrote it
            raise InputError(
                f"{path} is folded already. Open it in Python, with bnfold.load(path, model), "
                f"or compare it with its source: bnfold verify package.module:factory {path}"
            )
        return tensors

    with failing_as(partial(_unreadable, path, trust_pickle)), quiet(), path.open("rb") as file:
        entries = _checked_entries(path)  # PyTorch's formats are zip files that differ in these
        if "constants.pkl" in entries:
            advice = "Fold the Python model that it came from"
            raise InputError(f"{path} is TorchScript, which cannot be edited. {advice}")
        if "serialized_exported_program.json" in entries:
            if not trust_pickle:
                raise RunsCode("the pickled weights of PyTorch 2.7 and older")
            return torch.export.load(file)
        if "archive_format" in entries or path.suffix.lower() == ".pt2":
            return _read_program(path, file, trust_pickle, notes)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(file, "cpu", weights_only=not trust_pickle)


def _checked_entries(path: Path) -> list[str]:
    """Check a zip archive's checksums, and list its entries without their top folder.

    The list is empty for any other file.
    """
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        return []
    with archive:
        # PyTorch compares no checksums, and writes none after set_crc32_options(False).
        has_checksums = any(entry.CRC for entry in archive.infolist())
        broken = archive.testzip() if has_checksums else None
        if broken:
            problem = f"{broken[:80]!r} does not match its checksum"
            raise InputError(f"{path} is damaged: {problem}. Copy or save it again")
        return [name.split("/", 1)[-1] for name in archive.namelist()]


def _read_program(
    path: Path, file: BinaryIO, trust_pickle: bool, notes: list[str]
) -> ExportedProgram:
    # torch.export.load would hide the real error, and try the older, pickled format.
    open_archive, load_pt2 = pt2_loaders()
    reader = open_archive(file)
    for name in reader.get_file_names():
        if name.startswith("models/"):
            _prepare_for(reader.read_string(name))
    if not trust_pickle:
        audit(reader)
    file.seek(0)
    contents = load_pt2(file)

    programs: list[ExportedProgram] = list(contents.exported_programs.values())
    if len(programs) != 1:
        advice = "Give a file that torch.export.save wrote"
        raise InputError(f"{path} holds {len(programs)} exported programs. {advice}")
    if contents.extra_files:
        notes.append(
            f"The extra files in {path} are not part of the program, and are not written with it."
        )
    return programs[0]


def _prepare_for(graph: str) -> None:
    """Import the known modules that a graph's JSON names, and check that it will load quickly."""
    for symbol in json.loads(graph).get("range_constraints", ()):
        # "u" and "zuf" start the names of data-dependent integers and floats. The loader counts up
        # to the number that follows, so u99999999999 would make it hang.
        if symbol.startswith(("u", "zuf")) and len(symbol) > _MAX_SYMBOL_LENGTH:
            raise ValueError(f"the symbol {symbol[:80]!r} has an absurd number")
    for module in set(_KNOWN_MODULES.findall(graph)):
        with suppress(ImportError):  # the loader will name what is missing
            import_module(module)


def _unreadable(path: Path, trust_pickle: bool, error: BaseException) -> InputError:
    """Turn whatever reading the file raised into a message that names the fix."""
    trust = "If you trust the file, add --trust-pickle"
    if isinstance(error, RunsCode):
        return InputError(f"{path} holds {error}, which can run code. {trust}")
    if isinstance(error, OSError) and error.filename:
        return InputError(f"cannot read {path}: {error.strerror}. Check the path")
    if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = f"holds a pickled {name[1]}" if name else "is damaged, or holds more than tensors"
        return InputError(f"{path} {problem}, and unpickling can run any code. {trust}")

    while error.__cause__:
        error = error.__cause__
    cause = first_line(error)
    if isinstance(error, ImportError | AttributeError) and trust_pickle:
        advice = "Run bnfold where its classes are"
        return InputError(f"{path} needs code that cannot be imported: {cause}. {advice}")
    if "not registered" in cause or "serialized name" in cause:
        return InputError(
            f"{path} uses an operator or a class of another package ({cause[:120]}). "
            "In Python, import that package and call bnfold.fold(torch.export.load(path))"
        )
    if "CUDA" in cause or "NVIDIA" in cause:
        advice = "Export it on the CPU, or fold it where one is"
        return InputError(f"{path} was exported on a GPU, and there is none here. {advice}")
    return InputError(f"{path} is damaged, or was not written by PyTorch ({cause}). Save it again")
