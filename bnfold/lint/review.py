"""Find a file's mistakes, and look in the project's other files for the evidence that they lack.

The interpreter gives a trace of what a file does to models, and the rules turn its events into
mistakes. One with a `layer_doubt` or a `mode_doubt` is a guess. Three kinds of evidence lie
elsewhere: a helper's callers, the code that pickled a model, and the models in a registry.
"""

from collections.abc import Iterator
from copy import copy
from functools import cache
from itertools import islice

from bnfold.lint import prefilter
from bnfold.lint.flow.entry_points import trace_file
from bnfold.lint.flow.modes import MAYBE_EVAL, TRAIN_MODES, Mode
from bnfold.lint.flow.trace import Event, Export, Forward, LostModel, Save, Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.project import Project
from bnfold.lint.rules import CHECKS, inference
from bnfold.lint.rules.mistake import Mistake, callers_doubt
from bnfold.lint.source import Site, Source

_MAX_OTHER_FILES = 5
_MAX_CALLER_DEPTH = 2

Place = tuple[str, int, int]  # A site's key, which stays the same when a file is parsed again.


class _Result:
    """What is kept of a file's trace."""

    def __init__(self, trace: Trace, project: Project) -> None:
        self.mistakes = [mistake for check in CHECKS for mistake in check(trace)]
        self.pickles = trace.pickles
        self.in_eval = {
            _place(call.site) for call in trace.of(Forward) if call.modes == {Mode.EVAL}
        }
        self.by_place: dict[tuple[Place, str], list[Mistake]] = {}
        for mistake in self.mistakes:
            self.by_place.setdefault((_place(mistake.site), mistake.code), []).append(mistake)
            if trace.is_partial or not _lacks_only_a_layer(mistake):
                continue
            if project.has_mode_dependent_models(trace.source.path):
                mistake.layer = ["most models of this project"]
                mistake.layer_doubt = ""


class Review:
    """One run of the linter. Many mistakes share their callers, so each file's result is kept."""

    def __init__(self) -> None:
        self.project = Project()
        self._full_result = cache(self._run_full_pass)

    def mistakes(self, source: Source, wants_guesses: bool) -> Iterator[Mistake]:
        if not prefilter.may_use_pytorch(source):
            return
        trace = Trace(source)
        # In a unit test, everything is a guess except an uncalled `model.eval`.
        is_test = not wants_guesses and prefilter.is_test_file(source)
        is_skipped = is_test and not source.mentions(r"(?m)\.(?:eval|train) *$")
        if not is_skipped and prefilter.touches_models(source.text):
            trace = trace_file(source, self.project, is_quick=True)
        result = _Result(trace, self.project)
        # The layers that a quick pass left out take most of the time, and seldom matter.
        if trace.is_partial:
            has_mistakes = any(mistake.event for mistake in result.mistakes)
            if has_mistakes or any(map(_may_lack_eval, trace.events)):
                result = self._full_result(source.path)
        for mistake in result.mistakes:
            confirmed = self._with_other_files(mistake, result, source.path, _MAX_CALLER_DEPTH)
            if confirmed:
                yield confirmed

    def _run_full_pass(self, path: str) -> _Result:
        source = self.project.try_read(path) or Source(path, "")
        return _Result(trace_file(source, self.project, is_quick=False), self.project)

    def _with_other_files(
        self, mistake: Mistake, result: _Result, path: str, depth: int
    ) -> Mistake | None:
        """The mistake with the evidence from other files, or None if that speaks against it."""
        event = mistake.event
        if event and event.model.pickle and mistake.layer_doubt:
            savers = [] if result.pickles else self.project.savers(path)[:_MAX_OTHER_FILES]
            saves = [save for saver in savers for save in self._full_result(saver).pickles]
            return _with_saves(mistake, event, result.pickles or saves)
        name = mistake.passed_to
        if event and not name and len(event.functions) > len(event.callers):
            outermost = event.functions[0]  # Nothing in its own file calls it.
            name = (outermost.owner or outermost).name
        if not name or not depth:
            return mistake

        # Interpret the callers, and see whether they lead to the same mistake.
        callers = self.project.importers(path, name)
        place = _place(mistake.site)
        guess_from_caller = None
        a_caller_sets_eval = False
        for caller in islice(callers, _MAX_OTHER_FILES):
            theirs = self._full_result(caller)
            a_caller_sets_eval |= mistake.code == "BNF001" and place in theirs.in_eval
            for same in theirs.by_place.get((place, mistake.code), ()):
                other = self._with_other_files(same, theirs, caller, depth - 1)
                if other and (not other.guess or _lacks_only_a_layer(other)):
                    return other if mistake.guess or mistake.passed_to else mistake
                if other and not other.passed_to:
                    guess_from_caller = guess_from_caller or other

        # A helper that is given a model is at fault only if a caller gives it one in train mode.
        if mistake.passed_to and any(map(prefilter.switches_modes, callers.values())):
            return guess_from_caller
        if a_caller_sets_eval and not guess_from_caller and not mistake.mode_doubt:
            mistake = copy(mistake)
            mistake.mode_doubt = "the callers in view set the mode first"
        return mistake


def _may_lack_eval(event: Event) -> bool:
    """Whether a model may be used in train mode, here or in code that a quick pass lost it in."""
    if isinstance(event, LostModel):
        return event.modes <= TRAIN_MODES and bool(event.model.weights_from or event.root.learns)
    is_inference = isinstance(event, Forward) and not inference.is_part_of_training(event)
    is_use = is_inference or isinstance(event, Export)
    return is_use and event.risk is not Risk.NONE and not event.modes & MAYBE_EVAL


def _lacks_only_a_layer(mistake: Mistake) -> bool:
    """Whether the mode is surely wrong for one of the project's models, but it is unknown which."""
    event = mistake.event
    if event is None or event.risk is not Risk.UNKNOWN or mistake.mode_doubt:
        return False
    # Code that never sets the mode of a caller's model may be meant for one without dropout.
    is_restored = isinstance(event, Forward) and inference.train_mode_is_restored(event)
    if callers_doubt(event) and not is_restored:
        return False
    return event.risky_module.is_module and not event.risky_module.has_third_party_code


def _with_saves(mistake: Mistake, event: Event, saves: list[Save]) -> Mistake | None:
    """Take the layers and mode of an unpickled model from the code that saves it."""
    assert event.model.pickle
    file = event.model.pickle.unpickled_from
    same_file = [save for save in saves if file and save.pickled_to == file]
    if same_file and all(save.risk is Risk.NONE for save in same_file):
        return None
    saves = same_file or [save for save in saves if not (file and save.pickled_to)]
    if not saves or any(save.risk is not Risk.KNOWN for save in saves):
        return mistake
    if event.mode_is_unset and not all(save.modes <= TRAIN_MODES for save in saves):
        return mistake
    mistake = copy(mistake)
    mistake.layer_doubt = ""
    mistake.layer = ["each model that is saved"]
    if len({save.root for save in saves}) == 1:
        mistake.layer = saves[0].risky_module.layer
        if event.mode_is_unset:
            mistake.cause = [*mistake.cause, " at ", saves[0].site]
    return mistake


def _place(site: Site) -> Place:
    return site.source.path, site.node.lineno, site.node.col_offset
