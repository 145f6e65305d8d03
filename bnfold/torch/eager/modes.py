"""Refuse a module whose layers run in training mode, or put a copy of it in eval mode.

A fold checks twice. Before the model runs, it looks at each layer's `training` flag. Afterwards it
looks at the operators in the `Recording` of the examples, which also shows a functional call such
as `F.dropout(x)`. `kept` holds the paths that the `keep` option protects, whose mode is deliberate.
"""

from collections.abc import Container

from torch import nn

from bnfold.errors import InputError, TrainingModeError
from bnfold.report.types import Finding
from bnfold.torch.blocks.names import names_in_method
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
    """Raise `TrainingModeError` for the layers in training mode, other than the `kept` paths."""
    findings = [each for each in flag_findings(model, _BEFORE_FOLDING) if each.layer not in kept]
    if findings:
        raise TrainingModeError(findings)


def call_findings(
    recording: Recording, remedy: str = CALL_EVAL, kept: Container[str] = ()
) -> list[Finding]:
    """One finding for each module that ran an operator as in training."""
    findings = {}
    for call in recording.trace.calls:
        path = call.frame.path or ""
        effect = operator_effect(call.func, call.name, call.named)  # as "drops random values"
        if effect and path not in kept:
            module = recording.modules[path]
            findings[path] = operator_finding(path, module, call.name, effect, remedy)
    return list(findings.values())


def refuse_training_calls(recording: Recording, kept: Container[str]) -> list[str]:
    """Raise for the operators that `eval()` would switch off, and return warnings for the rest."""
    findings = call_findings(recording, _BEFORE_FOLDING, kept)
    # The other findings are for operators that ignore the mode, as a plain `F.dropout(x)` does.
    errors = [finding for finding in findings if finding.code == "training-mode"]
    if errors:
        raise TrainingModeError(errors)
    warnings = [f"In '{each.layer}', {each.message}. {each.remedy}." for each in findings]
    for path, module in recording.modules.items():
        was_called = bool(recording.trace.frames.get(path))
        ran_in_training = was_called and module.training and path not in kept
        # Its forward reads `self.training`, so eval() may change it in ways that no operator shows.
        if ran_in_training and "training" in names_in_method(module, "forward"):
            place = f"'{path}'" if path else "The model"  # one eval() mends all, so name the first
            return [*warnings, f"{place} is in training mode. Call model.eval(), and fold again."]
    return warnings


def in_eval_form(model: nn.Module, kept: Container[str]) -> tuple[nn.Module, int]:
    """A copy in eval mode, and how many layers that changed. `kept` modules keep their mode."""
    result = copy_model(model)
    modules = dict(result.named_modules())
    training = [path for path, module in modules.items() if getattr(module, "training", False)]
    forced = {path: modules[path] for path in training if path not in kept}
    for path, module in forced.items():
        if _lacks_statistics(module):
            raise InputError(
                f"force_eval cannot convert '{path or type(module).__name__}': it holds no "
                "measured running statistics. Load the trained weights, measure them with "
                "bnfold.recalibrate, or name it in keep"
            )
    # Count only the layers whose result depends on the mode, such as a Dropout or a BatchNorm.
    changed = sum(bool(training_effect(module)) for module in forced.values())
    if training:
        result.eval()  # a model's own `train` method may do more than set flags
    for path, module in modules.items():
        module.training = path in kept and path in training
    return result, changed


def _lacks_statistics(module: nn.Module) -> bool:
    """Whether it is a norm whose running statistics are missing, or still 0 and 1."""
    if not isinstance(module, NormBase):
        return False
    if module.running_mean is None or module.running_var is None:
        return isinstance(module, BatchNorm)  # an InstanceNorm needs none
    return not module.running_mean.any() and bool((module.running_var == 1).all())
