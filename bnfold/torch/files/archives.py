"""Open a .pt2 file, which `torch.export.save` writes, without letting it run code."""

import json
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from torch.export import ExportedProgram

from bnfold.errors import InputError, first_line
from bnfold.torch.files.archive_audit import RunsCode, audit
from bnfold.torch.files.zip_files import check_checksums, entries
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import pt2_loaders
from bnfold.torch.model.running import quiet

_MAX_SYMBOL_LENGTH = 8
_OLD_FORMAT = "serialized_exported_program.json"
_KNOWN_PACKAGES = re.compile(
    r"(?<=torch\.ops\.)torchvision(?=\.)"
    r"|(?<=\\\")transformers\.(?:modeling_outputs|models\.\w+\.modeling_\w+)(?=\.)"
)


def is_exported_file(path: Path) -> bool:
    if path.suffix.lower() == ".pt2":
        return True
    return any(name.endswith("/archive_format") for name in entries(path))


def read_exported(path: Path, trust_pickle: bool, notes: list[str]) -> ExportedProgram:
    """Read the file's one program, and add to `notes` what the report should say of the file."""
    # torch.export.load would hide the real error, and try the older, pickled format.
    open_archive, load_pt2 = pt2_loaders()
    explained = failing_as(lambda error: InputError(_why_unreadable(path, error)))
    with explained, path.open("rb") as file, quiet():
        check_checksums(path)
        if _OLD_FORMAT in entries(path):
            if not trust_pickle:
                raise RunsCode("the pickled weights of PyTorch 2.7 and older")
            return torch.export.load(file)
        reader = open_archive(file)
        for name in reader.get_file_names():
            if name.startswith("models/"):
                graph = reader.read_string(name)
                _check_symbols(graph)
                _import_known_packages(graph)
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


def _check_symbols(graph: str) -> None:
    """Refuse a symbol such as `u99999999999`, since PyTorch's loader counts up to its number."""
    for name in json.loads(graph).get("range_constraints", ()):
        if name.startswith(("u", "zuf")) and len(name) > _MAX_SYMBOL_LENGTH:
            raise ValueError(f"the symbol {name[:80]!r} has an absurd number")


def _import_known_packages(graph: str) -> None:
    """Import what the graph names of torchvision and transformers, which registers their types."""
    for name in set(_KNOWN_PACKAGES.findall(graph)):
        with suppress(ImportError):  # the loader will name what is missing
            import_module(name)


def _why_unreadable(path: Path, error: BaseException) -> str:
    if isinstance(error, RunsCode):
        return f"{path} holds {error}, which can run code. If you trust it, add --trust-pickle"
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {path}: {error.strerror}. Check the path"
    while error.__cause__:
        error = error.__cause__
    problem = first_line(error)
    if "not registered" in problem or "serialized name" in problem:
        return (
            f"{path} uses an operator or a class of another package ({problem[:120]}). "
            "In Python, import that package and call bnfold.fold(torch.export.load(path))"
        )
    if "CUDA" in problem or "NVIDIA" in problem:
        advice = "Export it on the CPU, or fold it where one is"
        return f"{path} was exported on a GPU, and there is none here. {advice}"
    return (
        f"{path} is damaged, or was not written by torch.export.save ({problem}). Export it again"
    )
