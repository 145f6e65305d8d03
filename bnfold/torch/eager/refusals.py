"""Refuse to fold a module whose layers run in training mode."""

from collections.abc import Container

from torch import nn

from bnfold.errors import TrainingModeError
from bnfold.torch.model.training import CALL_EVAL, flag_findings, operator_effect, operator_finding
from bnfold.torch.trace.record import Recorder

_BEFORE_FOLDING = f"{CALL_EVAL}, or name the layer in keep if that is deliberate"


def refuse_training_flags(model: nn.Module, kept: Container[str] = ()) -> None:
    if findings := [finding for finding in flag_findings(model, _BEFORE_FOLDING) if finding.layer not in kept]:
        raise TrainingModeError(findings)


def refuse_training_calls(recorder: Recorder, kept: Container[str]) -> list[str]:
    """Returns warnings for what `eval()` would not mend."""
    findings = {}
    for call in recorder.trace.calls:
        path = call.frame.path or ""
        if path not in kept and (effect := operator_effect(call.func, call.name, call.named)):
            findings[path] = operator_finding(path, recorder.modules[path], call.name, effect, _BEFORE_FOLDING)
    if training := [finding for finding in findings.values() if finding.code == "training-mode"]:
        raise TrainingModeError(training)
    return [f"In '{finding.layer}', {finding.message}. {finding.remedy}." for finding in findings.values()]
