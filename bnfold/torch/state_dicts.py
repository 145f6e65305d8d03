"""Keep weights from crossing silently between a folded and an unfolded model.

Pickles name this file, so it must not move. For `Sequential(Conv2d(bias=False), BatchNorm2d)`:

    unfolded:  0.weight          1.weight  1.bias  1.running_mean  1.running_var
    folded:    0.weight  0.bias                    1.running_mean, with the shape (1, 1)

Into the unfolded class: each removed norm keeps one real buffer, its *mark*, under an old name and
in a wrong shape. PyTorch refuses that even in a load that is not strict.

Into the folded model: a hook refuses any tensor that the fold removed, and a changed tensor that
comes without its layer's *proof*. That is the layer's new bias, or else a buffer named `folded`.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch import former
from bnfold.torch.model.tensors import first_float_tensor, join, paths_around, saved_tensors
from bnfold.torch.modules import Emptied

_ATTRIBUTE = "_bnfold_changes"
_PROOF = "folded"


@dataclass
class Changes:
    """What folds did to one module's tensors. The names start at that module."""

    removed: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)
    proof: str = _PROOF


def guard(
    model: nn.Module,
    unfolded: Mapping[str, Tensor],
    rewritten: Container[str],
    edited: Set[str],
) -> None:
    """Give a model that has just been folded its marks, proofs and hooks.

    Args:
        model: The folded model.
        unfolded: The tensors that its state dict had before.
        rewritten: The paths of the removed norms, and of the blocks whose branches were merged.
        edited: The paths of the tensors that got new numbers.
    """
    modules = dict(model.named_modules())
    folded = saved_tensors(model)
    like = first_float_tensor(folded)
    removed: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in unfolded.items():
        owners = [path for path in paths_around(name) if path in rewritten]
        if name not in folded and owners:
            removed[owners[-1]][name.removeprefix(owners[-1]).lstrip(".")] = tensor
    # A class with a loader of its own may skip wrong shapes. It gets a second mark, a variance of
    # -1 in the right shape, so that the unfolded class gives NaN instead of plausible numbers.
    loaders = {type(module).load_state_dict for module in modules.values()}
    for path, tensors in removed.items():
        # The mark takes the name of a running mean if there is one, or else of the first tensor.
        name = min(tensors, key=lambda name: not name.endswith("running_mean"))
        shape = [1] * max(tensors[name].dim() + 1, 2)
        _add_mark(modules[path], name, shape, like)
        variance = name.replace("running_mean", "running_var")
        if loaders != {nn.Module.load_state_dict} and variance != name and variance in tensors:
            _add_mark(modules[path], variance, tensors[variance].shape, like)
        _changes_of(modules[path]).removed.update(tensors)

    for name in sorted(edited):
        path, _, attribute = name.rpartition(".")
        layer = modules[path]
        bias = join(path, "bias")
        if not is_guarded(layer) and bias in edited and bias not in unfolded:
            _changes_of(layer).proof = "bias"
        elif _changes_of(layer).proof == _PROOF and not hasattr(layer, _PROOF):
            layer.register_buffer(_PROOF, getattr(layer, attribute).new_zeros(1))
        _changes_of(layer).edited.add(attribute)
    _changes_of(model)  # its hook checks all parts before any loads, so a refusal changes nothing


def is_guarded(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def _changes_of(module: Any) -> Changes:
    """The first call for a module also registers its hook."""
    if not is_guarded(module):
        vars(module)[_ATTRIBUTE] = Changes()
        module.register_load_state_dict_pre_hook(refuse_unfolded)
    changes: Changes = vars(module)[_ATTRIBUTE]
    return changes


def _add_mark(module: nn.Module, path: str, shape: Sequence[int], like: Tensor) -> None:
    *owners, name = path.split(".")
    for owner in owners:
        if not hasattr(module, owner):
            module.add_module(owner, Emptied().eval())
        module = getattr(module, owner)
    module.register_buffer(name, torch.full(shape, -1, dtype=like.dtype, device=like.device))


def refuse_unfolded(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading. Raises `InputError`."""
    # This is True for a state dict of an earlier release, and converts it. Those had no proofs.
    lacks_proofs = former.upgrade_state(model, state, prefix)
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        changes = vars(module).get(_ATTRIBUTE)
        if changes is None or not (changes.removed or changes.edited):
            continue
        start = f"{path}." if path else ""
        buffers = dict(module.named_buffers())
        for name in sorted(changes.removed):
            if name in buffers:  # it is a mark, which a folded state dict may leave out
                state.setdefault(start + name, buffers[name])
            if start + name in state and not _is_mark(state[start + name], buffers.get(name)):
                raise former.not_folded(start + name)
        if lacks_proofs and _PROOF in buffers:
            state.setdefault(start + _PROOF, buffers[_PROOF].clone())
        for name in sorted(changes.edited):
            if start + name in state and not _has_proof(module, name, changes.proof, state, start):
                raise former.not_folded(start + name)


def _has_proof(module: Any, name: str, proof: str, state: Mapping[str, Any], start: str) -> bool:
    """Whether the tensor `name` comes with its layer's proof.

    After `state = model.state_dict(); state.update(unfolded)` the proof is still the model's own,
    while the tensor is not. That does not count.
    """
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
