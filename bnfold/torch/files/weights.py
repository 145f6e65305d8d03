"""Read a checkpoint as people save it, and load a model's weights from it.

Training scripts nest the state dict in others, beside an optimizer and settings, and wrappers add
to its keys. So the file is flattened into dotted names, and the weights are taken from under the
prefix at which most of the model's names appear:

    {"epoch": 9, "state_dict": {"module.conv.weight": ...}}
    state_dict.module.conv.weight  ->  conv.weight
"""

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

_WRAPPERS = ("module", COMPILED_MODULE)  # what DataParallel and torch.compile add to a key
_USUAL_KEYS = ("state_dict", "model", "model_state_dict")
_MAX_DEPTH = 4
_NAME_THE_FACTORY = "Name the factory that it was saved from"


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
_SAFE_GLOBALS: list[Any] = [
    *((_Ignored, name) for name in _IGNORED_CLASSES.split()),
    (dict, "lightning.fabric.utilities.data.AttributeDict"),
    (dict, "lightning_fabric.utilities.data.AttributeDict"),
]


def read_weights(path: Path, trust_pickle: bool) -> Any:
    """Read a checkpoint onto the CPU, whatever device it was saved from."""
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
            advice = "Fold the Python model that it came from"
            raise InputError(f"{path} is TorchScript, which cannot be edited. {advice}")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if trust_pickle:
                return torch.load(file, "cpu", weights_only=False)
            with torch.serialization.safe_globals(_SAFE_GLOBALS):
                return torch.load(file, "cpu", weights_only=True)


def _why_unreadable(path: Path, error: Exception, trust_pickle: bool) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {path}: {error.strerror}. Check the path"
    if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = f"holds a pickled {name[1]}" if name else "is damaged, or holds more than tensors"
        advice = "If you trust the file, add --trust-pickle"
        return f"{path} {problem}, and unpickling can run any code. {advice}"
    cause = first_line(error)
    if isinstance(error, ImportError | AttributeError):
        advice = "Run bnfold where its classes are"
        return f"{path} needs code that cannot be imported: {cause}. {advice}"
    return f"{path} is damaged, or was not written by torch.save ({cause}). Save it again"


def load_weights(model: nn.Module, path: Path, trust_pickle: bool) -> list[str]:
    """Load the file into the model, and return notes for the report.

    Raises:
        InputError: A weight is missing from the file, or has no place in the model.
    """
    wanted = model.state_dict(keep_vars=True)
    metadata: dict[str, Any] = {}
    found = dict(_flattened(read_weights(path, trust_pickle), "", metadata))
    prefix = _prefix(path, found, wanted)
    notes = [f"The weights are those under '{prefix[:-1]}' in {path}."] if prefix else []

    by_bare_name = {_without_wrappers(name): name for name in wanted}
    state = {}
    is_renamed = False
    for full_name, item in found.items():
        if not full_name.startswith(prefix):
            continue
        name = full_name.removeprefix(prefix)
        if name not in wanted and _without_wrappers(name) in by_bare_name:
            name = by_bare_name[_without_wrappers(name)]
            is_renamed = True
        if name in wanted or isinstance(item, Tensor):
            state[name] = item

    versions = _module_versions(model, metadata, prefix, is_renamed)
    try:
        missing, extra = _load(path, model, state, versions)
    except InputError:
        # Safetensors and plain dicts hold no versions, and some modules insist on one.
        if versions or state.keys() != wanted.keys():
            raise
        missing, extra = _load(path, model, state, getattr(wanted, VERSIONS, {}))
        notes.append(
            f"{path} does not say which versions of the modules saved it. "
            "They were taken to be the model's."
        )

    # Safetensors stores tied weights under one of their names only.
    loaded = {id(wanted[name]) for name in state if name in wanted}
    missing = [name for name in missing if id(wanted.get(name)) not in loaded]
    if missing:
        raise InputError(f"{path} lacks the model's {listed(missing)}. {_NAME_THE_FACTORY}")
    if extra:
        problem = f"the model has no place for {listed(extra)} in {path}"
        raise InputError(f"{problem}. {_NAME_THE_FACTORY}")
    return notes


def _load(
    path: Path, model: nn.Module, state: Mapping[str, Any], versions: Mapping[str, Any]
) -> Any:
    """Call `load_state_dict`, and return its missing and unexpected keys."""
    versioned = OrderedDict(state)
    vars(versioned)[VERSIONS] = versions
    problem = f"{path} does not fit the model"  # a module's own loading code can raise anything
    with failing_as(
        lambda cause: InputError(f"{problem}: {first_line(cause)} {_NAME_THE_FACTORY}")
    ):
        return model.load_state_dict(versioned, strict=False)


def _module_versions(
    model: nn.Module, metadata: Mapping[str, Any], prefix: str, is_renamed: bool
) -> dict[str, Any]:
    """The state dict's `_metadata` by the model's paths. With it, modules convert older weights."""
    key = _without_wrappers if is_renamed else str
    saved = {}
    for name, entry in metadata.items():
        # A wrapper and the module in it can get the same key. The module comes later, and wins.
        if f"{name}.".startswith(prefix):
            saved[key(name[len(prefix) :])] = entry
    versions = {}
    for name, _ in model.named_modules(remove_duplicate=False):
        entry = saved.get(key(name))
        if isinstance(entry, Mapping):
            versions[name] = dict(entry)
            # `load_state_dict(assign=True)` leaves this mark, which would replace the tensors.
            versions[name].pop("assign_to_params_buffers", None)
    return versions


def _flattened(
    item: Any, name: str, metadata: dict[str, Any], depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into dotted names, and collect their `_metadata` under such names."""
    if isinstance(item, nn.Module):
        item = item.state_dict()
    if not isinstance(item, Mapping) or depth == _MAX_DEPTH or name.endswith("_extra_state"):
        yield name, item
        return
    versions = getattr(item, VERSIONS, None)
    if isinstance(versions, Mapping):
        metadata.update((join(name, str(key)), entry) for key, entry in versions.items())
    for key, part in item.items():
        yield from _flattened(part, join(name, str(key)), metadata, depth + 1)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _prefix(path: Path, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The prefix in the file under which most of the model's names appear."""
    names = set(map(_without_wrappers, wanted))
    counts = Counter[str]()
    for name in found:
        parts = name.split(".")
        for cut in range(len(parts)):
            if parts[cut] not in _WRAPPERS and _without_wrappers(".".join(parts[cut:])) in names:
                counts["".join(f"{part}." for part in parts[:cut])] += 1
    if not counts:
        problem = f"{path} holds none of the model's weights, such as {listed(list(wanted)[:1])}"
        raise InputError(f"{problem}. {_NAME_THE_FACTORY}")
    most = max(counts.values())
    best = [prefix for prefix, count in counts.items() if count == most]
    usual = [prefix for prefix in best if not prefix or prefix.partition(".")[0] in _USUAL_KEYS]
    best = usual or best
    if len(best) > 1:
        choices = listed([prefix[:-1] for prefix in best])
        raise InputError(
            f"{path} holds several sets of weights that fit: {choices}. "
            "Save the one you mean in a file of its own"
        )
    return best[0]
