"""BNF003: tracing or exporting a model in train mode."""

from __future__ import annotations

from collections.abc import Iterator

from bnfold.lint.flow.effects import may_be_model
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Export, Trace
from bnfold.lint.flow.values import Risk, Thing
from bnfold.lint.rules.deliberate import in_unit_test
from bnfold.lint.rules.evidence import callers_doubt, why_train_mode, with_evidence
from bnfold.lint.rules.mistake import Mistake, modes_of, spelled


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.exports:
        if event.withdrawn or event.risk is Risk.NONE or modes_of(event) & {Mode.EVAL, Mode.LOST}:
            continue
        if (
            _is_in_train_mode(event, trace)
            and not _is_for_training(event, trace)
            and not in_unit_test(event)
        ):
            name = spelled(event)
            claim = f"`{event.exporter}` records `{name}` in train mode"
            doubt = (
                "the graph may be only for display"
                if event.result and event.result.displayed
                else ""
            )
            doubt = doubt or callers_doubt(event)
            fix = f"call `{name}.eval()` first"
            mistake = with_evidence("BNF003", event, claim, why_train_mode(event), fix, doubt)
            if modes_of(event) == {Mode.UNSET}:
                mistake.unless_callers_of = event.model.root.argument_of
            yield mistake


def _is_in_train_mode(event: Export, trace: Trace) -> bool:
    root = event.model.root
    if (
        root.cls
        and not root.loaded
        and modes_of(event) == {Mode.FRESH}
        and not _has_risk_of_its_own(root, set())
    ):
        return False  # A wrapper around a caller's model, which keeps the mode that the caller gave it.
    if modes_of(event) != {Mode.UNSET} or event.model.weights_from:
        return True
    if any(thing.unpickled for thing in root.with_owners()):
        return not trace.saved_in_eval
    return root.constructed and may_be_model(root) and not root.parts


def _has_risk_of_its_own(model: Thing, seen: set[Thing]) -> bool:
    if model.argument_of or model in seen:
        return False
    seen.add(model)
    return model.risk is not Risk.NONE or any(
        _has_risk_of_its_own(part, seen) for part in model.parts
    )


def _is_for_training(event: Export, trace: Trace) -> bool:
    if event.result and event.result.learns:
        return True
    return any(forward.backpropagated for forward in trace.forwards_by_root.get(event.result, ()))
