"""Copy a model, run the copy without side effects, and replace its tensors.

bnfold never runs or edits the user's own model. `copy_model` is `copy.deepcopy`, extended to what
real models hold: computed tensors, locks, hooks and closures.
"""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, first_line
from bnfold.torch.model.closures import rebind_functions
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import (
    COMPILED_MODULE,
    children_of,
    forward_hooks_of,
)
from bnfold.torch.model.tensors import stored_tensors
from bnfold.torch.model.uncopied import first_uncopyable, shareable


class _DetachWhenCopied(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that autograd computed, such as weight_norm's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Make a deep copy, or raise an `InputError` that names the attribute in the way.

    Args:
        model: The model, which does not change.
        memo: What the copy holds in place of some objects, by their ids, as for `copy.deepcopy`.
    """
    given = dict(memo or {})
    for module in model.modules():
        # The hooks themselves are shared, so that each still writes to the user's own recorder.
        given.update((id(hooks), copy.copy(hooks)) for hooks in forward_hooks_of(module) if hooks)

    memo = dict(given)
    with failing_as(lambda error: _cannot_copy(model, error)):
        with torch.inference_mode(False), _DetachWhenCopied(), warnings.catch_warnings():
            # Some models call train() as they are copied, of which a folded one warns.
            warnings.filterwarnings("ignore", "This model was folded")
            try:
                result = copy.deepcopy(model, memo)
            except (TypeError, RuntimeError):
                # Searching for locks and the like is slow, and few models hold one.
                memo = shareable(model) | given
                result = copy.deepcopy(model, memo)
        rebind_functions(result, memo)

    # torchvision's feature extractor copies itself into training mode.
    for module in model.modules():
        copied = memo.get(id(module), module)
        is_training = getattr(module, "training", None)
        if id(module) not in given and getattr(copied, "training", None) != is_training:
            copied.train(is_training)
    return result


def _cannot_copy(model: nn.Module, error: Exception) -> InputError:
    problem = f"cannot be copied: {first_line(error)}"
    name = first_uncopyable(model)
    if name:
        return InputError(f"the model's '{name}' {problem}. Remove it while you fold")
    return InputError(f"the model {problem}. Remove the attribute that copy.deepcopy fails on")


def separate(model: nn.Module, paths: Iterable[str]) -> None:
    """Replace the module at each path with a copy of it that shares its tensors."""
    for path in paths:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(path)
        shared = {id(tensor): tensor for tensor in stored_tensors(module).values()}
        children_of(model.get_submodule(owner))[name] = copy_model(module, shared)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get(COMPILED_MODULE)
    return model if compiled is None else unwrap(compiled)


def rewrap(model: nn.Module, inner: nn.Module, in_eval_mode: bool = False) -> nn.Module:
    """Put `inner` in copies of the wrappers around `model`. `in_eval_mode` is for those alone."""
    result = copy_model(model, {id(unwrap(model)): inner})
    if in_eval_mode:
        for wrapper in set(result.modules()) - set(inner.modules()):
            wrapper.training = False
    return result


def check_stored(model: nn.Module, allow_meta: bool = False) -> None:
    """Raise `InputError` if a parameter or buffer holds no numbers yet."""
    for name, tensor in stored_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"'{name}' belongs to a lazy module that has not run yet. Call the model once first"
            )
        if tensor.is_meta and not allow_meta:
            advice = "Load the weights first"
            if any(hasattr(module, "_hf_hook") for module in model.modules()):
                advice = "Fold before accelerate offloads the model"
            raise InputError(f"'{name}' is on the meta device, so it holds no numbers. {advice}")
