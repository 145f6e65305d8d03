"""Read a checkpoint as people save it, and find a model's weights in it."""

import pickle
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError, first_line
from bnfold.torch.files.checkpoint import KEY, listed, read_safetensors
from bnfold.torch.files.zip_files import check_checksums, entries
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import COMPILED_MODULE, VERSIONS
from bnfold.torch.model.tensors import join

_WRAPPERS = ("module", COMPILED_MODULE)
_USUAL_KEYS = ("state_dict", "model", "model_state_dict")


class _Ignored:
    """Takes the place of an object that training scripts store beside the weights, so that none is built."""

    def __init__(self, *_args: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


_NUMPY = [
    f"numpy.{core}.multiarray.{name}"
    for core in ("core", "_core")
    for name in ("scalar", "_reconstruct")
]
_PATHS = [
    f"{module}.{kind}Path"
    for module in ("pathlib", "pathlib._local")
    for kind in ("Posix", "Windows")
]
_STAND_INS: list[Any] = [
    *(
        (_Ignored, name)
        for name in ("argparse.Namespace", "numpy.dtype", "numpy.ndarray", *_NUMPY, *_PATHS)
    ),
    *(
        (dict, f"{package}.utilities.data.AttributeDict")
        for package in ("lightning.fabric", "lightning_fabric")
    ),
]


def read_weights(path: Path, trust_pickle: bool) -> Any:
    """Reads a checkpoint onto the CPU, whatever device it was saved from."""
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = read_safetensors(path)
        if KEY in metadata:
            raise InputError(
                f"{path} is folded already. Open it in Python, with bnfold.load(path, model), "
                f"or compare it with its source: bnfold verify package.module:factory {path}"
            )
        return tensors
    with failing_as(lambda error: InputError(_why_unreadable(path, error, trust_pickle))):
        check_checksums(path)
        if any(name.partition("/")[2] == "constants.pkl" for name in entries(path)):
            raise InputError(
                f"{path} is TorchScript, which cannot be edited. Fold the Python model that it came from"
            )
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if trust_pickle:
                return torch.load(file, "cpu", weights_only=False)
            with torch.serialization.safe_globals(_STAND_INS):
                return torch.load(file, "cpu", weights_only=True)


def _why_unreadable(path: Path, error: Exception, trust_pickle: bool) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {path}: {error.strerror}. Check the path"
    if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        content = (
            f"holds a pickled {named[1]}" if named else "is damaged, or holds more than tensors"
        )
        return f"{path} {content}, and unpickling can run any code. If you trust the file, add --trust-pickle"
    if isinstance(error, ImportError | AttributeError):
        return f"{path} needs code that cannot be imported: {first_line(error)}. Run bnfold where its classes are"
    return (
        f"{path} is damaged, or was not written by torch.save ({first_line(error)}). Save it again"
    )


def load_weights(model: nn.Module, path: Path, trust_pickle: bool) -> list[str]:
    """Loads the file into the model, and fails if any weight is missing. Returns notes for the report."""
    wanted = model.state_dict(keep_vars=True)
    metadata: dict[str, Any] = {}
    found = dict(_flattened(read_weights(path, trust_pickle), "", metadata))
    prefix = _prefix(path, found, wanted)
    notes = [f"The weights are those under '{prefix[:-1]}' in {path}."] if prefix else []
    by_bare_name = {_bare(name): name for name in wanted}
    inside = {
        name.removeprefix(prefix): item for name, item in found.items() if name.startswith(prefix)
    }
    named = {
        name if name in wanted else by_bare_name.get(_bare(name), name): item
        for name, item in inside.items()
    }
    state = {
        name: item for name, item in named.items() if name in wanted or isinstance(item, Tensor)
    }
    versions = _module_versions(model, metadata, prefix, is_renamed=named.keys() != inside.keys())
    try:
        missing, extra = _load(path, model, state, versions)
    except InputError:
        # Safetensors and plain dicts hold no versions, and some modules insist on one.
        if versions or state.keys() != wanted.keys():
            raise
        missing, extra = _load(path, model, state, getattr(wanted, VERSIONS, {}))
        notes.append(
            f"{path} does not say which versions of the modules saved it. They were taken to be the model's."
        )
    loaded = {
        id(wanted[name]) for name in state if name in wanted
    }  # safetensors stores tied weights once
    if missing := [name for name in missing if id(wanted.get(name)) not in loaded]:
        raise InputError(
            f"{path} lacks the model's {listed(missing)}. Name the factory that it was saved from"
        )
    if extra:
        raise InputError(
            f"the model has no place for {listed(extra)} in {path}. Name the factory it was saved from"
        )
    return notes


def _load(
    path: Path, model: nn.Module, state: Mapping[str, Any], versions: Mapping[str, Any]
) -> Any:
    versioned = OrderedDict(state)
    vars(versioned)[VERSIONS] = versions
    advice = "Name the factory it is for"  # a module's own loading code can raise anything
    with failing_as(
        lambda error: InputError(f"{path} does not fit the model: {first_line(error)} {advice}")
    ):
        return model.load_state_dict(versioned, strict=False)


def _module_versions(
    model: nn.Module, metadata: Mapping[str, Any], prefix: str, is_renamed: bool
) -> dict[str, Any]:
    """The state dict's `_metadata`, by the model's paths. With it a module converts an older version's weights."""
    key = _bare if is_renamed else str
    # A wrapper and the module in it can get the same key. The module comes later, and wins.
    saved = {
        key(name[len(prefix) :]): item
        for name, item in metadata.items()
        if f"{name}.".startswith(prefix)
    }
    return {
        # Drop the mark that `load_state_dict(assign=True)` leaves, which would replace the model's tensors.
        name: {
            field: item
            for field, item in saved[key(name)].items()
            if field != "assign_to_params_buffers"
        }
        for name, _ in model.named_modules(remove_duplicate=False)
        if isinstance(saved.get(key(name)), Mapping)
    }


def _flattened(
    item: Any, name: str, metadata: dict[str, Any], depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Flattens nested dicts into dotted names. Their module versions go into `metadata`, named in the same way."""
    if isinstance(item, nn.Module):
        item = item.state_dict()
    if isinstance(item, Mapping) and depth < 4 and not name.endswith("_extra_state"):
        if isinstance(own := getattr(item, VERSIONS, None), Mapping):
            metadata.update(
                {join(name, str(key)) if key else name: part for key, part in own.items()}
            )
        for key, part in item.items():
            yield from _flattened(part, join(name, str(key)), metadata, depth + 1)
    else:
        yield name, item


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _prefix(path: Path, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The prefix in the file under which most of the model's names appear."""
    names, counts = set(map(_bare, wanted)), Counter[str]()
    for name in found:
        parts = name.split(".")
        for cut in range(len(parts)):
            if parts[cut] not in _WRAPPERS and _bare(".".join(parts[cut:])) in names:
                counts["".join(f"{part}." for part in parts[:cut])] += 1
    if not counts:
        raise InputError(
            f"{path} holds none of the model's weights, such as {listed(list(wanted)[:1])}. "
            "Name the factory that it was saved from"
        )
    most = max(counts.values())
    best = [prefix for prefix, count in counts.items() if count == most]
    usual = [prefix for prefix in best if not prefix or prefix.partition(".")[0] in _USUAL_KEYS]
    if len(usual or best) > 1:
        raise InputError(
            f"{path} holds several sets of weights that fit: {listed([prefix[:-1] for prefix in usual or best])}. "
            "Save the one you mean in a file of its own"
        )
    return (usual or best)[0]
