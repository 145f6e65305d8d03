"""Find a file's mistakes, and look in the project's other files for the evidence that they lack.

`trace_file` interprets a file, and lists what it does to models as events. Each event has the
`modes` that its model may be in, and a `risk`: how surely a layer that depends on the mode runs.
The rules in `CHECKS` turn events into mistakes. One with a `layer_doubt` or a `mode_doubt` is a
guess, which only `--strict` reports. Three kinds of evidence from other files may settle a doubt:
a helper's callers, the code that pickled a model, and the layers of the project's other models.

Finding a model's layers takes most of the time, and seldom matters. So a file gets a quick pass
that skips most of that, and a full pass only if some model may be in the wrong mode.
"""

from collections.abc import Iterator
from copy import copy
from functools import cache
from itertools import islice

from bnfold.lint import prefilter
from bnfold.lint.flow.entry_points import trace_file
from bnfold.lint.flow.modes import MAYBE_EVAL, TRAIN_MODES, Mode
from bnfold.lint.flow.trace import Event, Export, Forward, Save, Trace, UnfollowedCall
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
        self.whole_model_saves = trace.whole_model_saves  # As in `torch.save(net, path)`.
        calls_in_eval = [call for call in trace.of(Forward) if call.modes == {Mode.EVAL}]
        self.places_in_eval = {_place(call.site) for call in calls_in_eval}
        self.by_place: dict[tuple[Place, str], list[Mistake]] = {}
        for mistake in self.mistakes:
            self.by_place.setdefault((_place(mistake.site), mistake.code), []).append(mistake)
            # If only the layer is unknown, as with `models.__dict__[args.arch]()`, the project's
            # models stand in for it. A quick pass waits, since the full pass may find the real one.
            if trace.skipped_something or not _lacks_only_a_layer(mistake):
                continue
            if project.has_mode_dependent_models(trace.source.path):
                mistake.layer_text = ["most models of this project"]
                mistake.layer_doubt = ""


class Review:
    """One run of the linter. Many mistakes share their callers, so each file's result is kept."""

    def __init__(self) -> None:
        self.project = Project()
        self._full_result = cache(self._run_full_pass)

    def mistakes(self, source: Source, wants_guesses: bool) -> Iterator[Mistake]:
        """The mistakes of one file. Guesses may be among them even without `wants_guesses`."""
        if not prefilter.may_use_pytorch(source):
            return
        trace = Trace(source)  # It may stay empty, since the dropout rules need only the syntax.
        # In a unit test, everything is a guess except an uncalled `model.eval`.
        is_test = not wants_guesses and prefilter.is_test_file(source)
        is_skipped = is_test and not source.mentions(r"(?m)\.(?:eval|train) *$")
        if not is_skipped and prefilter.touches_models(source.text):
            trace = trace_file(source, self.project, is_quick=True)
        result = _Result(trace, self.project)
        if trace.skipped_something:
            # A mistake without an event rests on no layer, so a full pass cannot change it.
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
        """The mistake with the evidence from other files, or None if that speaks against it.

        `result` is that of the file at `path`. `depth` is how many levels of callers may be read.
        """
        event = mistake.event
        # `torch.load("net.pt")` shows no layers, but the `torch.save` that wrote the file may.
        if event and event.model.enclosing_pickle and mistake.layer_doubt:
            saves = list(result.whole_model_saves)
            if not saves:
                for saver in self.project.savers(path)[:_MAX_OTHER_FILES]:
                    saves += self._full_result(saver).whole_model_saves
            return _with_saves(mistake, event, saves)

        # The helper is the function or class, such as `evaluate(model)`, that other files may call.
        helper = mistake.depends_on_callers_of
        if event and not helper and len(event.functions) > len(event.callers):
            # One running function has no call site, so nothing in this file calls the outermost.
            outermost = event.functions[0]
            helper = (outermost.owner or outermost).name
        if not helper or not depth:
            return mistake

        # Interpret the files that call the helper, and see whether they lead to the same mistake.
        callers = self.project.importers(path, helper)  # The text of each, by its path.
        place = _place(mistake.site)
        guess_from_caller = None
        a_caller_sets_eval = False
        for caller in islice(callers, _MAX_OTHER_FILES):
            theirs = self._full_result(caller)
            a_caller_sets_eval |= mistake.code == "BNF001" and place in theirs.places_in_eval
            for same in theirs.by_place.get((place, mistake.code), ()):
                repeat = self._with_other_files(same, theirs, caller, depth - 1)
                if repeat and (not repeat.guess or _lacks_only_a_layer(repeat)):
                    # The caller confirms it. Report the caller's version, which has more evidence,
                    # unless this one was already certain by itself.
                    return repeat if mistake.guess or mistake.depends_on_callers_of else mistake
                if repeat and not repeat.depends_on_callers_of:
                    guess_from_caller = guess_from_caller or repeat

        # No caller confirms it. If one of them has any `train()` or `eval()`, trust it to set this
        # model's mode too, and drop the mistake unless a caller led to it as a guess.
        if mistake.depends_on_callers_of and any(map(prefilter.switches_modes, callers.values())):
            return guess_from_caller
        if a_caller_sets_eval and not guess_from_caller and not mistake.mode_doubt:
            mistake = copy(mistake)  # The original is cached.
            mistake.mode_doubt = "the callers in view set the mode first"
        return mistake


def _may_lack_eval(event: Event) -> bool:
    """Whether a model may be run or exported in train mode, here or in a call that was skipped."""
    if isinstance(event, UnfollowedCall):
        is_trained = event.model.load_site or event.root.updated_by_optimizer
        return event.modes <= TRAIN_MODES and bool(is_trained)
    is_inference = isinstance(event, Forward) and not inference.is_part_of_training(event)
    is_use = is_inference or isinstance(event, Export)
    return is_use and event.risk is not Risk.NONE and not event.modes & MAYBE_EVAL


def _lacks_only_a_layer(mistake: Mistake) -> bool:
    """Whether the mode is surely wrong for one of the project's models, but it is unknown which."""
    event = mistake.event
    if event is None or event.risk is not Risk.UNKNOWN or mistake.mode_doubt:
        return False
    # A function that trains and evaluates a caller's model, and never sets its mode, may be meant
    # only for models without dropout. A later `train()` shows that it is not.
    is_restored = isinstance(event, Forward) and inference.train_mode_is_restored(event)
    if callers_doubt(event) and not is_restored:
        return False
    # The project's own models say nothing about one from an installed package.
    return event.risky_module.is_module and not event.risky_module.has_third_party_code


def _with_saves(mistake: Mistake, event: Event, saves: list[Save]) -> Mistake | None:
    """Take the layers and mode of an unpickled model from the code that saves it."""
    assert event.model.enclosing_pickle
    file = event.model.enclosing_pickle.unpickled_from  # "" if the name is not a constant.
    same_file = [save for save in saves if file and save.pickled_to == file]
    if same_file and all(save.risk is Risk.NONE for save in same_file):
        return None  # What was saved there has no layer that depends on the mode.
    # Without a save to the same file, any save may be meant whose file is not known to differ.
    saves = same_file or [save for save in saves if not (file and save.pickled_to)]
    if not saves or any(save.risk is not Risk.CERTAIN for save in saves):
        return mistake
    if event.mode_not_set_here and not all(save.modes <= TRAIN_MODES for save in saves):
        return mistake  # It may have been saved in eval mode, so it stays a guess.
    mistake = copy(mistake)
    mistake.layer_doubt = ""
    mistake.layer_text = ["each model that is saved"]
    if len({save.root for save in saves}) == 1:
        mistake.layer_text = saves[0].risky_module.layer_text
        if event.mode_not_set_here:
            mistake.cause = [*mistake.cause, " at ", saves[0].site]
    return mistake


def _place(site: Site) -> Place:
    return site.source.path, site.node.lineno, site.node.col_offset
