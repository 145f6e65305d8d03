"""Put a copy of a model in eval mode, where its stored statistics make that meaningful."""

from collections.abc import Container

from torch import nn

from bnfold.errors import InputError
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.training import training_effect


def in_eval_form(model: nn.Module, kept: Container[str]) -> tuple[nn.Module, int]:
    """The copy, and how many of its layers now behave otherwise. Kept modules stay in the mode that they have."""
    result = copy_model(model)
    modules = dict(result.named_modules())
    training = {path: module for path, module in modules.items() if getattr(module, "training", False)}
    for path, module in training.items():
        if path not in kept and not _has_real_statistics(module):
            raise InputError(
                f"force_eval cannot convert '{path or type(module).__name__}': it holds no measured running "
                "statistics. Load the trained weights, measure them with bnfold.recalibrate, or name it in keep"
            )
    changed = sum(path not in kept and training_effect(module) is not None for path, module in training.items())
    if training:
        result.eval()  # its overrides may do more than set flags
    for path, module in modules.items():
        module.training = path in training and path in kept
    return result, changed


def _has_real_statistics(module: nn.Module) -> bool:
    if not isinstance(module, nn.modules.batchnorm._NormBase):
        return True
    if module.running_mean is None or module.running_var is None:
        return not isinstance(module, nn.modules.batchnorm._BatchNorm)
    return bool(module.running_mean.any() or (module.running_var != 1).any())
