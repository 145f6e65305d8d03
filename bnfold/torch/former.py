"""Open what earlier releases stored. Their pickles name this file, so it must not move.

| Release | Stored                                   | Opened by                   |
|---------|------------------------------------------|-----------------------------|
| c8871d0 | pickles                                  | `Forwarding`, `RootForward` |
| both    | checkpoints of format 1                  | `upgrade_description`       |
| 8676088 | state dicts with identity BatchNorms     | `upgrade_state`             |
| 8676088 | pickles, with hooks on their state dicts | the rest of this file       |

A checkpoint's *recipe* lists the changes that a fold made to the model's structure. A "program" is
the list of steps from which a rewritten module's `forward` is generated.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.errors import InputError
from bnfold.torch import modules

_ADVICE_KEY = "folded_weights_need_result_save_and_bnfold_load"
"""Release 8676088 added this entry where a strict load into the unfolded class would fail."""
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class Forwarding(modules.Rewritten):
    """A `Rewritten` that only calls one child."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if type(self) is Forwarding:
            self.__class__ = modules.with_forward(Forwarding, self.program, ["input"])


class RootForward:
    """An attribute that stands in for the root's forward method."""

    __name__ = "forward"
    model: nn.Module

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model = state["model"]
        if "program" in state:
            base = type(self.model)
            self.model.__class__ = modules.with_forward(base, state["program"], state["names"])

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return type(self.model).forward.__code__

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Any:
        return type(self.model).forward(self.model, *args, **kwargs)


def upgrade_description(description: dict[str, Any], tensors: Collection[str]) -> None:
    """Turn the description of a checkpoint of format 1 into that of format 2.

    Format 1 does not list the edited tensors. Most belong to a layer that has a new bias, or that
    its "identities" name as having absorbed a BatchNorm.
    """
    optional = description.pop("optional", {})
    recipe = description["recipe"]
    recipe["forwards"] = recipe.pop("programs")
    recipe["emptied"] = optional.get("emptied", [])
    recipe["undilated"] = optional.get("undilated", [])
    layers = {entry["layer"] for entry in optional.get("identities", {}).values()}
    for name in set(tensors).difference(description["source"]["shapes"]):
        if name.endswith(".bias"):
            layers.add(name.removesuffix(".bias"))
    layers -= {None, *recipe["added"]}
    names = (f"{layer}.{part}" for layer in sorted(layers) for part in ("weight", "bias"))
    recipe["edited"] = [name for name in names if name in tensors]


def upgrade_state(model: nn.Module, state: dict[str, Any], prefix: str) -> bool:
    """Take out the entries that release 8676088 added to a state dict. True if it has any.

    It wrote an identity BatchNorm for each removed one, with the layer's new bias as its mean.
    Where that could not be right, it wrote tensors of -1, or gave a tensor one more axis.
    """
    variances = [key for key in state if key.startswith(prefix) and key.endswith("running_var")]
    identities = [key.removesuffix("running_var") for key in variances if _is_identity(state, key)]
    has_advice = state.pop(prefix + _ADVICE_KEY, None) is not None
    if not has_advice and not identities:
        return False
    own: dict[str, Tensor] = dict(
        model.named_parameters(prefix=prefix[:-1], remove_duplicate=False)
    )
    own.update(model.named_buffers(prefix=prefix[:-1], remove_duplicate=False))
    if not has_advice and all(f"{start}running_var" in own for start in identities):
        return False  # they are the model's own BatchNorms

    # A carrier is a layer's bias that an identity's mean repeats, with the other sign.
    added = {key for key in state if key.startswith(prefix) and key not in own}
    biases = [key for key in state if key.endswith("bias")]
    biases = [key for key in biases if key.removesuffix("bias") not in identities]
    for start in identities:
        mean = state[f"{start}running_mean"]
        carriers = [key for key in biases if mean.any() and torch.equal(state[key], -mean)]
        if f"{start}running_var" in own:  # this model has the norm, whose mean adds that bias
            for key in added.intersection(carriers):
                del state[key]
        elif not mean.any() or any(key in own for key in carriers):  # no bias gets lost
            for name in _NORM_PARTS:
                state.pop(start + name, None)
    if has_advice:
        _remove_wrong_shapes(state, prefix, own)
    return True


def _remove_wrong_shapes(state: dict[str, Any], prefix: str, own: Mapping[str, Tensor]) -> None:
    for key, given in list(state.items()):
        shape = own[key].shape if key in own else None
        if key.startswith(prefix) and isinstance(given, Tensor) and given.shape != shape:
            if (given == -1).all():
                del state[key]
            elif shape is not None and given.shape == (1, *shape):
                state[key] = given[0]


def _is_identity(state: Mapping[str, Any], key: str) -> bool:
    """Whether the norm with this variance is an identity that release 8676088 wrote.

    Its variance is 1 - eps, which half precision rounds to 1. That of a fresh BatchNorm is 1.
    """
    variance = state[key]
    start = key.removesuffix("running_var")
    if variance.is_meta or not variance.numel() or f"{start}running_mean" not in state:
        return False
    first = float(variance.flatten()[0])
    is_below_one = 0.9 < first < 1 or (first == 1 and variance.element_size() == 2)
    has_no_scale = bool((state.get(f"{start}weight", torch.ones(1)) == 1).all())
    has_no_shift = not state.get(f"{start}bias", torch.zeros(1)).any()
    return is_below_one and bool((variance == first).all()) and has_no_scale and has_no_shift


class FormerNorm:
    """Described a removed BatchNorm. It now only shows where one was."""


# Release 8676088 put these in place of a library's fuse() and save_pretrained().
WithNorms = modules.AlreadyFused
SavePretrained = modules.CannotSavePretrained


def hide_bias(*_: Any) -> None:
    """A state dict hook that has nothing left to do. Like those below, old pickles name it."""


def write_identity(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A state dict hook. The wrong shape keeps the weights out of the unfolded class."""
    write_marks({"running_mean": (1, 1)}, module, state, prefix, None)


def write_marks(
    marks: Mapping[str, Any], _module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    """A state dict hook, which writes these entries in wrong shapes for the same purpose."""
    for name, shape in marks.items():
        if prefix + name not in state:
            state[prefix + name] = torch.full(shape, -1.0)
        elif state[prefix + name].dim() < len(shape):
            state[prefix + name] = state[prefix + name][None]


def read_state(
    marks: Iterable[str], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook before loading, which takes out what the others wrote and refuses unfolded weights."""
    state[prefix + _ADVICE_KEY] = torch.empty(0)  # so that upgrade_state takes out wrong shapes too
    upgrade_state(model, state, prefix)
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    removed = [name for name in marks if name not in own]
    for path, module in model.named_modules():
        if "_former_norm" in vars(module):
            removed += [f"{path}.{name}".lstrip(".") for name in _NORM_PARTS]
    for name in removed:
        if prefix + name in state and name not in own:
            raise not_folded(prefix + name)


def require_biases(
    layers: Iterable[str], _model: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook before loading, where only these layers' new biases show that weights are folded."""
    for layer in layers:
        if f"{prefix}{layer}.weight" in state and f"{prefix}{layer}.bias" not in state:
            raise not_folded(f"{prefix}{layer}.weight")


def not_folded(key: str) -> InputError:
    return InputError(
        f"these weights are not folded, as '{key}' shows, but the model is. "
        "Load them into the unfolded model, and fold that"
    )
