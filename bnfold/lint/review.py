"""Find a file's mistakes, and look in the project's other files for the evidence that they lack."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import copy
from functools import cache, partial
from itertools import islice

from bnfold.lint.flow.interpreter import trace_file
from bnfold.lint.flow.models.catalogue import typical_layer
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.project import Project
from bnfold.lint.flow.relevance import is_test_file, may_use_pytorch, switches_modes, touches_models
from bnfold.lint.flow.trace import Save, Trace
from bnfold.lint.rules import dropout, export, inference, switching, training
from bnfold.lint.rules.evidence import pickle_of, settle_pickle
from bnfold.lint.rules.mistake import Mistake, modes_of
from bnfold.lint.source import Site, Source

_TRACE_RULES = (switching.check, inference.check, training.check, export.check)
_MAX_OTHER_FILES = 5
_MAX_CALLER_DEPTH = 2

Place = tuple[str, int, int, str]


class _Result:
    """What is kept of a file's trace."""

    def __init__(self, trace: Trace) -> None:
        self.mistakes = [mistake for rule in _TRACE_RULES for mistake in rule(trace)]
        self.saves = trace.saves
        self.run_in_eval = {
            _place(event.site, "BNF001")
            for event in trace.forwards
            if modes_of(event) == {Mode.EVAL}
        }
        self.by_place: dict[Place, list[Mistake]] = {}
        for mistake in self.mistakes:
            self.by_place.setdefault(_place(mistake.site, mistake.code), []).append(mistake)


class Review:
    def __init__(self) -> None:
        self.project = Project()
        # Many mistakes share their callers, so each file is followed once.
        self._result = cache(self._follow_if_needed)
        self._full_result = cache(self._follow_in_full)
        self._typical_layer = cache(partial(typical_layer, self.project))
        self._sets_a_mode = cache(switches_modes)

    def mistakes(self, source: Source, with_guesses: bool) -> Iterator[Mistake]:
        if not may_use_pytorch(source.text):
            return
        yield from dropout.check(source)
        if (
            is_test_file(source)
            and not with_guesses
            and not re.search(r"(?m)\.(?:eval|train) *$", source.text)
        ):
            return
        for mistake in self._result(source.path).mistakes:
            if settled := self._settle(mistake, source.path, _MAX_CALLER_DEPTH):
                yield (
                    self._with_typical_layer(settled, source.path) if settled.any_model else settled
                )

    def _follow_if_needed(self, path: str) -> _Result:
        source = self.project.try_read(path)
        if source is None or not touches_models(source.text):
            return _Result(Trace())
        trace = trace_file(source, self.project, outline=True)
        return (
            self._full_result(path)
            if trace.is_outline and _may_hold_a_mistake(trace)
            else _Result(trace)
        )

    def _follow_in_full(self, path: str) -> _Result:
        source = self.project.try_read(path)
        return _Result(trace_file(source, self.project, outline=False) if source else Trace())

    def _settle(self, mistake: Mistake, path: str, depth: int) -> Mistake | None:
        """The mistake with all the evidence that the project has for it, or None if that speaks against it."""
        model = mistake.model
        if model and mistake.layer_doubt and (pickle := pickle_of(model)):
            mistake = copy(mistake)
            return mistake if settle_pickle(mistake, pickle, self._saves(path)) else None
        entry = mistake.unless_callers_of or mistake.entry
        if entry is None or not depth:
            return mistake
        callers, place = self.project.importers(path, entry), _place(mistake.site, mistake.code)
        guessed, set_by_a_caller = None, False
        for caller in islice(callers, _MAX_OTHER_FILES):
            result = self._full_result(caller)
            set_by_a_caller |= place in result.run_in_eval
            others = (
                self._settle(other, caller, depth - 1) for other in result.by_place.get(place, ())
            )
            for other in filter(None, others):
                if not other.guess or (other.any_model and not other.doubt):
                    return other if mistake.guess or mistake.unless_callers_of else mistake
                guessed = guessed or (None if other.unless_callers_of else other)
        # A helper that is handed a model is at fault only if some caller hands it one in train mode.
        if mistake.unless_callers_of and any(map(self._sets_a_mode, callers.values())):
            return guessed
        if set_by_a_caller and not guessed:
            mistake = copy(mistake)
            mistake.doubt = mistake.doubt or "the callers in view set the mode first"
        return mistake

    def _with_typical_layer(self, mistake: Mistake, path: str) -> Mistake:
        if not mistake.doubt and self._typical_layer(path):
            mistake = copy(mistake)
            mistake.layer = ["most models of this project"]
            mistake.layer_doubt = ""
        return mistake

    def _saves(self, path: str) -> list[Save]:
        others = islice(self.project.savers(path), _MAX_OTHER_FILES)
        return self._result(path).saves or [
            save for other in others for save in self._full_result(other).saves
        ]


def _may_hold_a_mistake(outline: Trace) -> bool:
    """Whether the layers of a file's models could matter. In most files they cannot, and they take long to find."""
    events = [
        event for event in outline.forwards if not inference.is_part_of_training(event, outline)
    ]
    unsafe = (
        not modes_of(event) & {Mode.EVAL, Mode.LOST}
        for event in [*events, *outline.exports]
        if event.risk
    )
    return (
        any(unsafe)
        or outline.lost_train_mode
        or bool(outline.flag_writes)
        or any(training.check(outline))
    )


def _place(site: Site, code: str) -> Place:
    return site.source.path, site.node.lineno, site.node.col_offset, code
