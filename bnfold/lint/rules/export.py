"""BNF003: a model is traced or exported in train mode, which no later `eval()` can undo."""

from collections.abc import Iterator

from bnfold.lint.flow.modes import MAYBE_EVAL, Mode
from bnfold.lint.flow.trace import Export, Trace
from bnfold.lint.flow.values import Object, Risk
from bnfold.lint.rules import evidence
from bnfold.lint.rules.mistake import Mistake


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.exports:
        if event.superseded or event.risk is Risk.NONE or not _is_in_train_mode(event, trace):
            continue
        is_trained_later = event.result.learns or trace.training_steps(event.result)
        if is_trained_later or evidence.in_unit_test(event):
            continue
        name = evidence.model_name(event)
        claim = f"`{event.exporter}` records `{name}` in train mode"
        cause = evidence.cause_of_train_mode(event)
        fix = f"call `{name}.eval()` first"
        doubt = evidence.callers_doubt(event)
        if event.result.displayed:
            doubt = "the graph may be only for display"
        mistake = evidence.with_evidence("BNF003", event, claim, cause, fix, doubt)
        if event.modes == {Mode.UNSET}:
            evidence.blame_callers(mistake, event.model.root.argument_of)
        yield mistake


def _is_in_train_mode(event: Export, trace: Trace) -> bool:
    root = event.model.root
    if event.modes & MAYBE_EVAL:
        return False
    if event.modes == {Mode.INITIAL} and root.cls and not root.loaded_at:
        # A new wrapper around a caller's model leaves that model in the caller's mode.
        return _has_risk_of_its_own(root, set())
    if event.modes != {Mode.UNSET} or event.model.weights_from:
        return True
    if root.pickle:
        return not trace.saved_in_eval
    return root.constructed and root.may_be_model and not root.children


def _has_risk_of_its_own(model: Object, seen: set[Object]) -> bool:
    """Whether a model has any risk apart from the modules that a caller passed in."""
    if model.argument_of or model in seen:
        return False
    seen.add(model)
    return bool(model.risk) or any(_has_risk_of_its_own(child, seen) for child in model.children)
