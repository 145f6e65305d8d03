"""BNF004 and BNF005: attempts to switch the mode that do not switch it."""

from __future__ import annotations

from collections.abc import Iterator

from bnfold.lint.flow.effects import may_be_model
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import FlagWrite, Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.rules.evidence import callers_doubt, with_evidence
from bnfold.lint.rules.mistake import Mistake, modes_of, spelled


def check(trace: Trace) -> Iterator[Mistake]:
    for event in trace.uncalled:
        method = getattr(event.site.node, "attr", "eval")
        # A bare `data.train` is how a notebook shows a split.
        if may_be_model(event.model) or (method == "eval" and event.model.moved):
            name = f"{spelled(event)}.{method}"
            claim = f"`{name}` is never called, so the mode stays as it was"
            yield Mistake("BNF004", event.site, claim, f"write `{name}()`")
    for write in trace.flag_writes:
        if _misses_the_layers(write):
            name, method = spelled(write), "train" if write.value else "eval"
            claim = f"setting `{name}.training` does not reach the layers inside it"
            yield with_evidence(
                "BNF005",
                write,
                claim,
                (),
                f"call `{name}.{method}()` instead",
                callers_doubt(write),
            )


def _misses_the_layers(write: FlagWrite) -> bool:
    if write.made_good or write.risk is Risk.NONE or not may_be_model(write.model):
        return False
    if write.value:
        return False  # After `eval()`, this is the usual way to get a detector's losses with BatchNorm frozen.
    return not modes_of(write) & {Mode.EVAL, Mode.LOST}
