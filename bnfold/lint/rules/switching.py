"""BNF004 and BNF005: attempts to switch the mode that do not switch it.

    model.eval               # BNF004: the method is never called.
    model.training = False   # BNF005: each layer has a flag of its own.

The `Trace` lists what a file does to its models, as events. An event's `risk` is NONE if no layer
of its model depends on the mode, and `next_events` holds the next events of the same model.

A BNF005 mistake from `with_evidence` names such a layer. It is only a guess, reported under
`--strict`, if none is known, or if the model comes from an unseen caller (`callers_doubt`).
"""

from collections.abc import Iterator

from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import FlagWrite, ModeChange, Trace, UncalledMethod
from bnfold.lint.flow.values import Risk
from bnfold.lint.naming import last_name
from bnfold.lint.rules.mistake import Mistake, callers_doubt, model_name, with_evidence


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.of(UncalledMethod):
        if event.model.may_be_model:  # A bare `data.train` is how a notebook shows a split.
            method = f"{model_name(event)}.{last_name(event.site.node)}"
            claim = f"`{method}` is never called, so the mode stays as it was"
            yield Mistake("BNF004", event.site, claim, f"write `{method}()`")
    for write in trace.of(FlagWrite):
        # The write is harmless if `model.eval()` follows it.
        changes = [event for event in write.next_events if isinstance(event, ModeChange)]
        if write.risk is not Risk.NONE and not any(Mode.EVAL in one.modes for one in changes):
            name = model_name(write)
            claim = f"setting `{name}.training` does not reach the layers inside it"
            fix = f"call `{name}.eval()` instead"
            yield with_evidence("BNF005", write, claim, (), fix, callers_doubt(write))
