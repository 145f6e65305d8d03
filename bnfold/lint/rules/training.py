"""BNF002: a training step on a model that an evaluation left in eval mode."""

from __future__ import annotations

from collections.abc import Iterator

from bnfold.lint.flow.modes import Mode, Setting
from bnfold.lint.flow.trace import Forward, Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.rules.evidence import with_evidence
from bnfold.lint.rules.mistake import Mistake, modes_of, spelled
from bnfold.lint.source import Site
from bnfold.lint.vocabulary import DELIBERATE, SCORING, last_name, words


def check(trace: Trace) -> Iterator[Mistake]:
    began_outside_eval, reported = set(), set()
    first_used_to_evaluate: dict[Setting, bool] = {}
    for event in trace.forwards:
        if event.withdrawn:
            continue
        if not event.backpropagated:
            if modes_of(event) == {Mode.EVAL} and not event.feeds_loss:
                for setting in event.modes:
                    first_used_to_evaluate.setdefault(setting, True)
            continue
        place = (event.model, event.site.node, *(caller.node for caller in event.callers))
        if Mode.EVAL not in modes_of(event):
            began_outside_eval.add(place)
            continue
        later_pass = place in began_outside_eval and bool(event.loops)
        for setting in event.modes:
            first_used_to_evaluate.setdefault(setting, False)
        site = _leftover_eval(event, later_pass, first_used_to_evaluate)
        if site and _matters(event) and event.model.root not in reported:
            reported.add(event.model.root)
            yield _mistake(event, site, later_pass)


def _leftover_eval(
    event: Forward, later_pass: bool, first_used_to_evaluate: dict[Setting, bool]
) -> Site | None:
    """An `eval()` that comes straight before training freezes BatchNorm on purpose. A leftover one does not."""
    meant_to_train = event.optimizer_known or modes_of(event) != {Mode.EVAL}
    for setting in event.modes:
        is_leftover = later_pass or (first_used_to_evaluate[setting] and meant_to_train)
        if (
            is_leftover
            and setting.mode is Mode.EVAL
            and setting in event.stepped_in
            and not setting.by_default
        ):
            return setting.site
    return None


def _mistake(event: Forward, set_at: Site, later_pass: bool) -> Mistake:
    name = spelled(event)
    when, where = (" on later passes", "inside the loop") if later_pass else ("", "first")
    claim, fix = (
        f"`{name}` is trained in eval mode{when}",
        f"call `{name}.train()` {where}",
    )
    return with_evidence("BNF002", event, claim, ["set at ", set_at], fix)


def _matters(event: Forward) -> bool:
    if event.risk is Risk.NONE or words(last_name(event.subject)) & SCORING:
        return False
    return not any(words(function.name) & DELIBERATE for function in event.functions)
