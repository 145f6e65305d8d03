"""Refuse a module whose layers run in training mode, or put a copy of it in eval mode."""

from collections.abc import Container

from torch import nn

from bnfold.errors import InputError, TrainingModeError
from bnfold.report.types import Finding
from bnfold.torch.blocks.methods import names_from
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.private import BatchNorm, NormBase
from bnfold.torch.model.training import (
    CALL_EVAL,
    flag_findings,
    operator_effect,
    operator_finding,
    training_effect,
)
from bnfold.torch.trace.record import Recording

_BEFORE_FOLDING = f"{CALL_EVAL}, or name the layer in keep if that is deliberate"


def refuse_training_flags(model: nn.Module, kept: Container[str] = ()) -> None:
    if findings := [
        finding for finding in flag_findings(model, _BEFORE_FOLDING) if finding.layer not in kept
    ]:
        raise TrainingModeError(findings)


def call_findings(
    recording: Recording, remedy: str = CALL_EVAL, kept: Container[str] = ()
) -> list[Finding]:
    """One finding for each module that ran an operator in its training form."""
    findings = {}
    for call in recording.trace.calls:
        path = call.frame.path or ""
        if path not in kept and (effect := operator_effect(call.func, call.name, call.named)):
            findings[path] = operator_finding(
                path, recording.modules[path], call.name, effect, remedy
            )
    return list(findings.values())


def refuse_training_calls(recording: Recording, kept: Container[str]) -> list[str]:
    """Raises for what `eval()` would mend, and returns warnings for the rest."""
    findings = call_findings(recording, _BEFORE_FOLDING, kept)
    if training := [finding for finding in findings if finding.code == "training-mode"]:
        raise TrainingModeError(training)
    warnings = [f"In '{each.layer}', {each.message}. {each.remedy}." for each in findings]
    for path, module in recording.modules.items():
        is_training = module.training and path not in kept and recording.trace.frames.get(path)
        if is_training and "training" in names_from(module, "forward"):
            place = f"'{path}'" if path else "The model"
            return [*warnings, f"{place} is in training mode. Call model.eval(), and fold again."]
    return warnings


def in_eval_form(model: nn.Module, kept: Container[str]) -> tuple[nn.Module, int]:
    """A copy in eval mode, and how many layers that changed. Kept modules stay in the mode that they have."""
    result = copy_model(model)
    modules = dict(result.named_modules())
    training = {
        path: module for path, module in modules.items() if getattr(module, "training", False)
    }
    for path, module in training.items():
        if path not in kept and not _has_real_statistics(module):
            raise InputError(
                f"force_eval cannot convert '{path or type(module).__name__}': it holds no measured running "
                "statistics. Load the trained weights, measure them with bnfold.recalibrate, or name it in keep"
            )
    changed = sum(
        path not in kept and training_effect(module) is not None
        for path, module in training.items()
    )
    if training:
        result.eval()  # call it, since a model's own `train` may do more than set flags
    for path, module in modules.items():
        module.training = path in training and path in kept
    return result, changed


def _has_real_statistics(module: nn.Module) -> bool:
    if not isinstance(module, NormBase):
        return True
    if module.running_mean is None or module.running_var is None:
        return not isinstance(module, BatchNorm)
    return bool(module.running_mean.any() or (module.running_var != 1).any())
