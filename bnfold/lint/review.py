"""Find a file's train/eval mistakes, and use the project's other files to confirm or dismiss them.

`trace_file` interprets a file, and lists what it does to models as events. An event has the `modes`
that its `model` may be in, and a `risk`: how surely a BatchNorm, dropout or the like runs. `model`
may be a submodule, and `root` is the whole model. The rules in `CHECKS` turn events into mistakes.

A mistake is a *guess*, which only `--strict` reports, while it has a `layer_doubt` (why the mode
may not matter) or a `mode_doubt` (why the mode may be right). Both are "" in a certain mistake.
Other files give three kinds of evidence: a function's callers, the code that pickled a model, and
the layers of the project's other models. These can drop a mistake, or add or clear a doubt.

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
            # If the layers are unknown, as with `models.__dict__[args.arch]()`, assume that they
            # are like those of the project's other models. Do not assume it after a quick pass
            # that skipped code, since the full pass may find the real layers.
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
        # In a unit test, every mistake with an event is a guess, except an uncalled `model.eval`.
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
        # The model comes from `torch.load("net.pt")`, which shows no layers. The `torch.save` that
        # wrote the file may show them.
        if event and event.model.enclosing_pickle and mistake.layer_doubt:
            saves = list(result.whole_model_saves)
            if not saves:
                for saver in self.project.savers(path)[:_MAX_OTHER_FILES]:
                    saves += self._full_result(saver).whole_model_saves
            return _with_saves(mistake, event, saves)

        # The helper is the function or class that other files may call. `depends_on_callers_of`
        # names it if its callers could set the mode: it takes the model, as `evaluate(model)`
        # does, or returns it.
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
            # BNF001 is inference in train mode. See if this caller makes that call in eval mode.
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
        # Otherwise it stays. It becomes a guess if a caller sets eval mode and none leads to it.
        if a_caller_sets_eval and not guess_from_caller and not mistake.mode_doubt:
            mistake = copy(mistake)  # The original is cached.
            mistake.mode_doubt = "the callers in view set the mode first"
        return mistake


def _may_lack_eval(event: Event) -> bool:
    """Whether a model may be run or exported in train mode, here or in a call that was skipped."""
    if isinstance(event, UnfollowedCall):
        # Skipped code got the model. That counts if the model is surely in train mode, and its
        # weights were loaded (`load_site`) or trained.
        is_trained = event.model.load_site or event.root.updated_by_optimizer
        return event.modes <= TRAIN_MODES and bool(is_trained)
    is_inference = isinstance(event, Forward) and not inference.is_part_of_training(event)
    is_use = is_inference or isinstance(event, Export)
    # MAYBE_EVAL holds eval mode itself, and "unread code may have switched the mode".
    return is_use and event.risk is not Risk.NONE and not event.modes & MAYBE_EVAL


def _lacks_only_a_layer(mistake: Mistake) -> bool:
    """Whether the mode is surely wrong for one of the project's models, but it is unknown which."""
    event = mistake.event
    if event is None or event.risk is not Risk.UNKNOWN or mistake.mode_doubt:
        return False
    # `callers_doubt` holds where a function is given the model and never sets its mode. If it both
    # trains and evaluates, it may be meant only for models without dropout. A `train()` after the
    # evaluation shows that the mode does matter.
    is_restored = isinstance(event, Forward) and inference.train_mode_is_restored(event)
    if callers_doubt(event) and not is_restored:
        return False
    # The project's own models say nothing about one from an installed package. `risky_module` is
    # the part of the model that the risk comes from.
    return event.risky_module.is_module and not event.risky_module.has_third_party_code


def _with_saves(mistake: Mistake, event: Event, saves: list[Save]) -> Mistake | None:
    """Judge an unpickled model by the code that saves it. None means that there is no mistake.

    The layer doubt goes if each save that may have written the file surely has dropout or the like.
    """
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
        return mistake  # It has the mode it was saved in, which may be eval, so it stays a guess.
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
