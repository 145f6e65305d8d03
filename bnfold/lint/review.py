"""Find a file's mistakes, and look in the project's other files for the evidence that they lack.

Three kinds of evidence lie elsewhere: the callers of a helper, the code that saved a pickled model,
and the models that a registry could pick from.
"""

from collections.abc import Iterator
from copy import copy
from functools import cache
from itertools import islice

from bnfold.lint import prefilter
from bnfold.lint.flow.entry_points import trace_file
from bnfold.lint.flow.modes import MAYBE_EVAL, TRAIN_MODES, Mode
from bnfold.lint.flow.trace import Save, Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.project import Project
from bnfold.lint.rules import dropout, export, inference, switching, training
from bnfold.lint.rules.evidence import layer_of
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source

_SYNTAX_RULES = (dropout.check,)
_TRACE_RULES = (switching.check, inference.check, training.check, export.check)
_MAX_OTHER_FILES = 5
_MAX_CALLER_DEPTH = 2


class _FileResult:
    """What is kept of a file's trace."""

    def __init__(self, trace: Trace) -> None:
        self.mistakes = [mistake for rule in _TRACE_RULES for mistake in rule(trace)]
        self.saves = trace.saves
        in_eval = [event for event in trace.forwards if event.modes == {Mode.EVAL}]
        self.places_in_eval = {_place(event.site, "BNF001") for event in in_eval}
        self.by_place: dict[object, list[Mistake]] = {}
        for mistake in self.mistakes:
            self.by_place.setdefault(_place(mistake.site, mistake.code), []).append(mistake)


class Review:
    """One run of the linter. Many mistakes share their callers, so each file's result is kept."""

    def __init__(self) -> None:
        self.project = Project()
        self._result = cache(self._run_quick_pass_first)
        self._full_result = cache(self._run_full_pass)

    def mistakes(self, source: Source, wants_guesses: bool) -> Iterator[Mistake]:
        if not prefilter.may_use_pytorch(source):
            return
        for rule in _SYNTAX_RULES:
            yield from rule(source)
        # In a unit test, everything is a guess except an uncalled `model.eval`.
        is_skipped_test = not wants_guesses and prefilter.is_test_file(source)
        if is_skipped_test and not source.mentions(r"(?m)\.(?:eval|train) *$"):
            return
        for original in self._result(source.path).mistakes:
            mistake = self._with_other_files(original, source.path, _MAX_CALLER_DEPTH)
            if not mistake:
                continue
            if _lacks_only_a_layer(mistake) and self.project.has_mode_dependent_models(source.path):
                mistake = copy(mistake)
                mistake.layer = ["most models of this project"]
                mistake.layer_doubt = ""
            yield mistake

    def _run_quick_pass_first(self, path: str) -> _FileResult:
        source = self.project.try_read(path)
        if source is None or not prefilter.touches_models(source.text):
            return _FileResult(Trace())
        trace = trace_file(source, self.project, is_quick=True)
        if trace.is_partial and _needs_full_pass(trace):
            return self._full_result(path)
        return _FileResult(trace)

    def _run_full_pass(self, path: str) -> _FileResult:
        source = self.project.try_read(path)
        if source is None:
            return _FileResult(Trace())
        return _FileResult(trace_file(source, self.project, is_quick=False))

    def _with_other_files(self, mistake: Mistake, path: str, depth: int) -> Mistake | None:
        """The mistake with the evidence from other files, or None if that speaks against it."""
        if mistake.pickle and mistake.layer_doubt:
            return _with_saves(mistake, mistake.pickle.file, self._saves_near(path))
        if not mistake.entry_point or not depth:
            return mistake

        # Interpret the callers, and see whether they lead to the same mistake.
        callers = self.project.importers(path, mistake.entry_point)
        place = _place(mistake.site, mistake.code)
        guess_from_caller = None
        a_caller_sets_eval = False
        for caller in islice(callers, _MAX_OTHER_FILES):
            result = self._full_result(caller)
            a_caller_sets_eval |= place in result.places_in_eval
            for original in result.by_place.get(place, ()):
                other = self._with_other_files(original, caller, depth - 1)
                if other and (not other.guess or _lacks_only_a_layer(other)):
                    return other if mistake.guess or mistake.callers_may_set_mode else mistake
                if other and not other.callers_may_set_mode:
                    guess_from_caller = guess_from_caller or other

        # A helper that is given a model is at fault only if a caller gives it one in train mode.
        if mistake.callers_may_set_mode and any(map(prefilter.switches_modes, callers.values())):
            return guess_from_caller
        if a_caller_sets_eval and not guess_from_caller and not mistake.mode_doubt:
            mistake = copy(mistake)
            mistake.mode_doubt = "the callers in view set the mode first"
        return mistake

    def _saves_near(self, path: str) -> list[Save]:
        if self._result(path).saves:
            return self._result(path).saves
        others = self.project.savers(path)[:_MAX_OTHER_FILES]
        return [save for other in others for save in self._full_result(other).saves]


def _with_saves(mistake: Mistake, file: str, saves: list[Save]) -> Mistake | None:
    """Take the layers and mode of the model in `file` from the code that saves it."""
    same_file = [save for save in saves if file and save.file == file]
    if same_file and all(save.risk is Risk.NONE for save in same_file):
        return None
    saves = same_file or [save for save in saves if not (file and save.file)]
    if not saves or any(save.risk is not Risk.KNOWN for save in saves):
        return mistake
    if mistake.mode_is_from_pickle and not all(save.modes <= TRAIN_MODES for save in saves):
        return mistake
    mistake = copy(mistake)
    mistake.layer_doubt = ""
    mistake.layer = ["each model that is saved"]
    if len({save.model.root for save in saves}) == 1:
        mistake.layer = layer_of(saves[0])
        if mistake.mode_is_from_pickle:
            mistake.cause = [*mistake.cause, " at ", saves[0].site]
    return mistake


def _lacks_only_a_layer(mistake: Mistake) -> bool:
    return mistake.is_project_model and not mistake.mode_doubt


def _needs_full_pass(trace: Trace) -> bool:
    """Whether the layers that a quick pass left out could matter. In most files they cannot."""
    forwards = [
        event for event in trace.forwards if not inference.is_part_of_training(event, trace)
    ]
    if any(event.risk and not event.modes & MAYBE_EVAL for event in (*forwards, *trace.exports)):
        return True
    return trace.lost_train_mode or bool(trace.flag_writes) or any(training.check(trace))


def _place(site: Site, code: str) -> tuple[str, int, int, str]:
    """A key that stays the same when a file is parsed again."""
    return site.source.path, site.node.lineno, site.node.col_offset, code
