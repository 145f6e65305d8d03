"""BNF004 and BNF005: attempts to switch the mode that do not switch it.

model.eval               # BNF004: the method is never called.
model.training = False   # BNF005: each layer has a flag of its own.
"""

from collections.abc import Iterator

from bnfold.lint.flow.trace import Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.naming import last_name
from bnfold.lint.rules.evidence import callers_doubt, model_name, with_evidence
from bnfold.lint.rules.mistake import Mistake


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.uncalled:
        if event.model.may_be_model:  # A bare `data.train` is how a notebook shows a split.
            method = f"{model_name(event)}.{last_name(event.site.node)}"
            claim = f"`{method}` is never called, so the mode stays as it was"
            yield Mistake("BNF004", event.site, claim, f"write `{method}()`")
    for write in trace.flag_writes:
        if write.risk is not Risk.NONE and not write.eval_follows:
            name = model_name(write)
            claim = f"setting `{name}.training` does not reach the layers inside it"
            fix = f"call `{name}.eval()` instead"
            yield with_evidence("BNF005", write, claim, (), fix, callers_doubt(write))
