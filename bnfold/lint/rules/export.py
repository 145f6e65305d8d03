"""BNF003: a model is traced or exported in train mode, which no later `eval()` can undo.

The trace lists what a file does to models. Each `Export` event has the `modes` that its model may
be in, and a `risk` that is NONE if no layer depends on the mode. Its `root` is the whole model,
which has a `cls` if the linted project defines its class. `load_site` is where a model's weights
were loaded. `mode_not_set_here` means that the model came from elsewhere, and that no code seen
sets its mode. For an argument of a function that no code seen calls, `given_to_entry_point` is that
function's name. A doubt is a reason why the mode may be right, and only `--strict` reports those.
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
        calls_to_result = trace.calls_by_root.get(event.result, [])
        if event.result.updated_by_optimizer or any(call.is_trained for call in calls_to_result):
            continue  # `net = torch.jit.trace(net, x)`, which is then trained.
        name = model_name(event)
        claim = f"`{event.exporter}` records `{name}` in train mode"
        fix = f"call `{name}.eval()` first"
        doubt = callers_doubt(event)
        if event.site.source.mentions(r"add_graph\("):
            doubt = "the graph may be only for display"  # TensorBoard's `add_graph`.
        mistake = with_evidence("BNF003", event, claim, cause_of_train_mode(event), fix, doubt)
        if event.mode_not_set_here:
            # The files that call this function are read later, and may clear the mistake.
            mistake.depends_on_callers_of = event.root.given_to_entry_point
        yield mistake


def _is_in_train_mode(event: Export) -> bool:
    root = event.root
    if event.modes & MAYBE_EVAL:  # Some path calls `eval()`, or unread code may have.
        return False
    if event.modes == {Mode.TRAIN_BY_DEFAULT} and root.cls and not root.own_load_site:
        # `def export(net): torch.jit.trace(Wrapper(net), x)`. The new wrapper is in train mode, but
        # `net` keeps its caller's mode, so only the wrapper's own layers count.
        return _has_risk_of_its_own(root, set())
    if not event.mode_not_set_here or event.model.load_site:
        return True  # The code built it, called `train()` on it, or loaded its weights.
    # `torch.load` restores the saved mode. Assume train, unless this file saves a model in eval.
    if root.enclosing_pickle:
        return not event.trace.pickles_in_eval_mode
    # `model = library.Net()` gives train mode. `library.Wrapper(net)` keeps the mode of its child.
    return root.from_constructor and root.may_be_model and not root.children


def _has_risk_of_its_own(model: Object, seen: set[Object]) -> bool:
    """Whether a model has any risk apart from the modules that a caller passed in."""
    if model.given_to_entry_point or model in seen:
        return False
    seen.add(model)
    return bool(model.risk) or any(_has_risk_of_its_own(child, seen) for child in model.children)
