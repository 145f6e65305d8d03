"""BNF003: a model is traced or exported in train mode, which no later `eval()` can undo.

Each `Export` event of the trace has the `modes` that its model may be in: INITIAL if it was just
built, and UNSET if it came from elsewhere. `root` is the whole model of which it is a part. That is
the `argument_of` a function if nothing in view calls the function.
"""

from collections.abc import Iterator

from bnfold.lint.flow.modes import MAYBE_EVAL, Mode
from bnfold.lint.flow.trace import Export, Trace
from bnfold.lint.flow.values import Object, Risk
from bnfold.lint.rules.mistake import (
    Mistake,
    callers_doubt,
    cause_of_train_mode,
    in_unit_test,
    model_name,
    with_evidence,
)


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.of(Export):
        if event.risk is Risk.NONE or not _is_in_train_mode(event) or in_unit_test(event):
            continue
        if event.result.learns or any(
            call.is_trained for call in trace.calls.get(event.result, ())
        ):
            continue  # The traced model is trained afterwards.
        name = model_name(event)
        claim = f"`{event.exporter}` records `{name}` in train mode"
        fix = f"call `{name}.eval()` first"
        doubt = callers_doubt(event)
        if event.site.source.mentions(r"add_graph\("):
            doubt = "the graph may be only for display"
        mistake = with_evidence("BNF003", event, claim, cause_of_train_mode(event), fix, doubt)
        if event.mode_is_unset:
            mistake.passed_to = event.root.argument_of
        yield mistake


def _is_in_train_mode(event: Export) -> bool:
    root = event.root
    if event.modes & MAYBE_EVAL:
        return False
    if event.modes == {Mode.INITIAL} and root.cls and not root.loaded_at:
        # A new wrapper around a caller's model leaves that model in the caller's mode.
        return _has_risk_of_its_own(root, set())
    if not event.mode_is_unset or event.model.weights_from:
        return True
    if root.pickle:
        return not event.trace.pickles_in_eval_mode
    return root.constructed and root.may_be_model and not root.children


def _has_risk_of_its_own(model: Object, seen: set[Object]) -> bool:
    """Whether a model has any risk apart from the modules that a caller passed in."""
    if model.argument_of or model in seen:
        return False
    seen.add(model)
    return bool(model.risk) or any(_has_risk_of_its_own(child, seen) for child in model.children)
