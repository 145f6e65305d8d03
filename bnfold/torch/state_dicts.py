"""Keep weights from crossing silently between a folded and an unfolded model.

Pickles name this file, so it must not move.

Into the unfolded class: each removed norm keeps one real buffer, under an old name and in a wrong
shape. PyTorch refuses that even in a load that is not strict.

Into the folded model: a hook refuses any tensor that the fold removed, and a changed tensor that
comes without its layer's *proof*. That is the layer's new bias, or else a buffer named `folded`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch import former
from bnfold.torch.modules import Emptied

_ATTRIBUTE = "_bnfold_changes"
_PROOF = "folded"


@dataclass
class Changes:
    """What folds did to one module's tensors. The names start at that module."""

    removed: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)
    proof: str = _PROOF


def mark_removed(module: nn.Module, removed: Mapping[str, Tensor], spoils: bool) -> None:
    """Leave a wrong-shaped buffer for the tensors that a module lost.

    Args:
        module: The removed norm, or the block whose branches were merged.
        removed: Its former tensors.
        spoils: Also leave a negative variance. A class with a `load_state_dict` of its own may skip
            wrong shapes, and then gives NaN instead of wrong numbers.
    """
    name = min(removed, key=lambda name: not name.endswith("running_mean"))
    old = removed[name]
    _add_buffer(module, name, old.new_full([1] * max(old.dim() + 1, 2), -1))
    variance = name.replace("running_mean", "running_var")
    if spoils and variance != name and variance in removed:
        _add_buffer(module, variance, torch.full_like(removed[variance], -1))
    _changes_of(module).removed.update(removed)


def mark_edited(module: nn.Module, edited: Collection[str], has_new_bias: bool) -> None:
    """Give a layer whose tensors changed its proof."""
    is_first_fold = not is_guarded(module)
    changes = _changes_of(module)
    changes.edited.update(edited)
    if has_new_bias and is_first_fold:
        changes.proof = "bias"
    elif changes.proof == _PROOF and not hasattr(module, _PROOF):
        like = getattr(module, min(edited))
        module.register_buffer(_PROOF, like.new_zeros(1))


def guard(model: nn.Module) -> None:
    """Let the model check all its parts before it loads any, so that a refusal changes nothing."""
    _changes_of(model)


def is_guarded(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def _changes_of(module: Any) -> Changes:
    if not is_guarded(module):
        vars(module)[_ATTRIBUTE] = Changes()
        module.register_load_state_dict_pre_hook(refuse_unfolded)
    changes: Changes = vars(module)[_ATTRIBUTE]
    return changes


def _add_buffer(module: nn.Module, path: str, tensor: Tensor) -> None:
    *owners, name = path.split(".")
    for owner in owners:
        if not hasattr(module, owner):
            module.add_module(owner, Emptied().eval())
        module = getattr(module, owner)
    module.register_buffer(name, tensor)


def refuse_unfolded(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading. Raises `InputError`."""
    is_from_release = former.upgrade_state(model, state, prefix)
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        changes = vars(module).get(_ATTRIBUTE)
        if changes is None or not (changes.removed or changes.edited):
            continue
        start = f"{path}." if path else ""
        buffers = dict(module.named_buffers())
        for name in sorted(changes.removed):
            if name in buffers:
                state.setdefault(start + name, buffers[name])
            if start + name in state and not _is_mark(state[start + name], buffers.get(name)):
                raise former.not_folded(start + name)
        if is_from_release and _PROOF in buffers:
            state.setdefault(start + _PROOF, buffers[_PROOF].clone())
        for name in sorted(changes.edited):
            if start + name in state and not _has_proof(module, name, changes.proof, state, start):
                raise former.not_folded(start + name)


def _has_proof(module: Any, name: str, proof: str, state: Mapping[str, Any], start: str) -> bool:
    """The model's own proof does not count for another tensor, as after `state.update(others)`."""
    if start + proof not in state:
        return False
    is_own_proof = _is_same_memory(state[start + proof], getattr(module, proof))
    return not is_own_proof or _is_same_memory(state[start + name], getattr(module, name))


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.data_ptr() == second.data_ptr()


def _is_mark(given: Tensor, mark: Tensor | None) -> bool:
    if mark is None or given.shape != mark.shape:
        return False
    return given.is_meta or bool((given == -1).all())
