"""What a finding rests on: the layer that depends on the mode, and the place that set the mode."""

from __future__ import annotations

from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Event, Forward, Save
from bnfold.lint.flow.values import Risk, Thing
from bnfold.lint.rules.deliberate import in_test_code
from bnfold.lint.rules.mistake import Mistake, Text, modes_of, spelled


def with_evidence(
    code: str, event: Event, claim: str, why: Text, fix: str, doubt: str = ""
) -> Mistake:
    """Make the mistake, and say what about it is only a guess. `doubt` is the rule's own reason to think so."""
    mistake = Mistake(code, event.site, claim, fix, event.callers)
    mistake.why, mistake.layer, mistake.doubt, mistake.model = (
        why,
        layer_of(event),
        doubt,
        event.model,
    )
    mistake.rests_on_pickle = modes_of(event) == {Mode.UNSET} and pickle_of(event.model) is not None
    if len(event.functions) > len(event.callers):
        first = event.functions[0]
        mistake.entry = first.owner.node.name if first.owner else first.name
    if in_test_code(event):
        mistake.doubt = "a test may mean to use this mode"
    if event.risk is Risk.POSSIBLE:
        mistake.layer_doubt = (
            "that layer may be off, or make no difference, with the settings in view"
        )
    elif event.risk is not Risk.KNOWN:
        mistake.layer_doubt = f"the layers of `{spelled(event)}` are not in view"
        part = event.hazard.part
        # Code that never sets the mode of a caller's model may be written for one that has no use for it.
        minds_mode = not callers_doubt(event) or (
            isinstance(event, Forward) and event.train_follows
        )
        mistake.any_model = part.is_module and not part.is_foreign and minds_mode
    return mistake


def callers_doubt(event: Event) -> str:
    is_given = any(thing.argument_of for thing in (event.model, event.model.root))
    return "a caller may set the mode" if is_given and modes_of(event) == {Mode.UNSET} else ""


def layer_of(event: Event) -> Text:
    part = event.hazard.part
    if event.risk < Risk.POSSIBLE or not part.layer_at:
        return []
    if part.layer_at is part.origin and part.family:
        return [part.layer]
    return [f"{part.layer} at ", part.layer_at]


def pickle_of(model: Thing) -> Thing | None:
    return next((thing for thing in model.with_owners() if thing.unpickled), None)


def settle_pickle(mistake: Mistake, pickle: Thing, saves: list[Save]) -> bool:
    """Take a pickled model's layers and mode from the code that saves it. False if that shows there is no mistake."""
    same_file = [save for save in saves if save.file and save.file == pickle.file]
    saves = same_file or [save for save in saves if not (save.file and pickle.file)]
    if same_file and all(save.risk is Risk.NONE for save in saves):
        return False
    in_train_mode = all(modes_of(save) <= {Mode.TRAIN, Mode.FRESH} for save in saves)
    if (
        saves
        and all(save.risk is Risk.KNOWN for save in saves)
        and (in_train_mode or not mistake.rests_on_pickle)
    ):
        is_this_model = len({save.model.root for save in saves}) == 1
        mistake.layer = layer_of(saves[0]) if is_this_model else ["each model that is saved"]
        mistake.layer_doubt = ""
        if mistake.rests_on_pickle and is_this_model:
            mistake.why = [*mistake.why, " at ", saves[0].site]
    return True


def why_train_mode(event: Event) -> Text:
    if isinstance(event, Forward) and event.late_part and event.late_part.origin:
        return ["a part built at ", event.late_part.origin, " was added in train mode"]
    for setting in event.modes:
        if setting.mode is Mode.TRAIN and setting.site:
            return ["set at ", setting.site]
    pickle = pickle_of(event.model)
    if pickle and modes_of(event) == {Mode.UNSET}:
        return ["as it was saved"]
    if event.model.root.origin:
        return ["built at ", event.model.root.origin]
    return ["nothing sets its mode"]
