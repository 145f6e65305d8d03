"""Load a model's weights from a checkpoint as people save it, for the --weights option.

Training scripts nest the state dict in others, beside an optimizer and settings, and wrappers add
to its keys. So the checkpoint is flattened into dotted names, and the weights are taken from under
the prefix at which most of the model's names appear:

    {"epoch": 9, "state_dict": {"module.conv.weight": ...}}
    state_dict.module.conv.weight  ->  conv.weight

A state dict also records a version for each module, by which the module converts older weights.
Those are renamed in the same way.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bnfold.errors import InputError, first_line
from bnfold.torch.files.checkpoint import listed
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import COMPILED_MODULE, VERSIONS
from bnfold.torch.model.tensors import join

_WRAPPERS = ("module", COMPILED_MODULE)  # what DataParallel and torch.compile add to a key
_USUAL_KEYS = ("", "state_dict", "model", "model_state_dict")  # these win a tie, as against "ema"
_MAX_DEPTH = 4  # how deep a state dict may lie in other dicts, which may also hold themselves
_ADVICE = "Name the factory that it was saved from"  # the function or class that builds the model


def load_weights(model: nn.Module, checkpoint: Any, path: Path) -> list[str]:
    """Load what was read from `path` into the model, and return notes for the report.

    Raises:
        InputError: A weight is missing from the file, or has no place in the model.
    """
    wanted = model.state_dict(keep_vars=True)
    metadata: dict[str, Any] = {}
    found = dict(_flattened(checkpoint, "", metadata))
    prefix = _best_prefix(found, wanted, path)
    notes = [f"The weights are those under '{prefix[:-1]}' in {path}."] if prefix else []

    # Match names whichever side has a wrapper. An unknown tensor stays, and is reported below.
    by_bare_name = {_bare(name): name for name in wanted}
    state = {}
    is_renamed = False
    for name, item in _under(prefix, found).items():
        if name not in wanted and _bare(name) in by_bare_name:
            name = by_bare_name[_bare(name)]
            is_renamed = True
        if name in wanted or isinstance(item, Tensor):
            state[name] = item

    versions = _module_versions(model, _under(prefix, metadata), is_renamed)
    try:
        missing, extra = _load(model, state, versions, path)
    except InputError:
        # Safetensors and plain dicts hold no versions, and some modules insist on one. If the file
        # has exactly the model's keys, try again with the model's own versions.
        if versions or state.keys() != wanted.keys():
            raise
        missing, extra = _load(model, state, getattr(wanted, VERSIONS, {}), path)
        notes.append(
            f"{path} does not say which versions of the modules saved it. "
            "They were taken to be the model's."
        )

    # Safetensors stores tied weights under one of their names only.
    loaded = {id(wanted[name]) for name in state if name in wanted}
    missing = [name for name in missing if id(wanted.get(name)) not in loaded]
    if missing:
        raise InputError(f"{path} lacks the model's {listed(missing)}. {_ADVICE}")
    if extra:
        raise InputError(f"the model has no place for {listed(extra)} in {path}. {_ADVICE}")
    return notes


def _flattened(
    item: Any, name: str, metadata: dict[str, Any], depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into dotted names, and collect their versions in `metadata`."""
    if isinstance(item, nn.Module):
        item = item.state_dict()
    # A module's `_extra_state` may be a dict, which it wants back whole.
    if not isinstance(item, Mapping) or depth == _MAX_DEPTH or name.endswith("_extra_state"):
        yield name, item
        return
    versions = getattr(item, VERSIONS, None)
    if isinstance(versions, Mapping):
        metadata.update((join(name, str(key)), entry) for key, entry in versions.items())
    for key, part in item.items():
        yield from _flattened(part, join(name, str(key)), metadata, depth + 1)


def _bare(name: str) -> str:
    """The name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _under(prefix: str, items: Mapping[str, Any]) -> dict[str, Any]:
    """The items at or below a prefix such as "model.", without that prefix."""
    inside = [name for name in items if f"{name}.".startswith(prefix)]
    return {name[len(prefix) :]: items[name] for name in inside}


def _best_prefix(found: Mapping[str, Any], wanted: Mapping[str, Any], path: Path) -> str:
    """The prefix in the file under which most of the model's names appear."""
    names = set(map(_bare, wanted))
    counts = Counter[str]()
    for name in found:
        parts = name.split(".")
        for cut in range(len(parts)):
            if parts[cut] not in _WRAPPERS and _bare(".".join(parts[cut:])) in names:
                counts["".join(f"{part}." for part in parts[:cut])] += 1
    if not counts:
        problem = f"{path} holds none of the model's weights, such as {listed(list(wanted)[:1])}"
        raise InputError(f"{problem}. {_ADVICE}")
    most = max(counts.values())
    best = [prefix for prefix, count in counts.items() if count == most]
    best = [prefix for prefix in best if prefix.partition(".")[0] in _USUAL_KEYS] or best
    if len(best) > 1:
        choices = listed([prefix[:-1] for prefix in best])
        raise InputError(
            f"{path} holds several sets of weights that fit: {choices}. "
            "Save the one you mean in a file of its own"
        )
    return best[0]


def _module_versions(model: nn.Module, saved: dict[str, Any], is_renamed: bool) -> dict[str, Any]:
    """The saved versions, by the paths that the modules have in this model."""
    key = _bare if is_renamed else str  # match them in the way that the weights were matched
    # A wrapper and the module in it can get the same key. The module comes later, and wins.
    saved = {key(name): entry for name, entry in saved.items()}
    versions = {}
    for name, _ in model.named_modules(remove_duplicate=False):
        entry = saved.get(key(name))
        if isinstance(entry, Mapping):
            # An earlier `load_state_dict(assign=True)` leaves this flag set in the state dict. The
            # model's tensors would then be replaced, where they should be filled.
            versions[name] = {**entry, "assign_to_params_buffers": False}
    return versions


def _load(model: nn.Module, state: dict[str, Any], versions: dict[str, Any], path: Path) -> Any:
    """Call `load_state_dict`, and return its missing and unexpected keys."""
    versioned = OrderedDict(state)
    setattr(versioned, VERSIONS, versions)
    problem = f"{path} does not fit the model"  # a module's own loading code can raise anything
    with failing_as(lambda cause: InputError(f"{problem}: {first_line(cause)} {_ADVICE}")):
        return model.load_state_dict(versioned, strict=False)
