"""What a mistake rests on: the place that set the mode, and the layer that depends on it."""

import ast

from bnfold.lint.flow.methods import MOVES
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Event, Forward
from bnfold.lint.flow.values import Risk
from bnfold.lint.prefilter import is_test_file
from bnfold.lint.rules.mistake import Mistake, Text

_MAX_NAME_LENGTH = 60


def with_evidence(
    code: str, event: Event, claim: str, cause: Text, fix: str, doubt: str = ""
) -> Mistake:
    """Make a mistake that names its layer, or else says why it is a guess.

    `doubt` is the rule's own reason to think that the mode may be right.
    """
    mistake = Mistake(code, event.site, claim, fix, event.callers)
    mistake.cause = cause
    mistake.layer = layer_of(event)
    mistake.mode_doubt = doubt
    mistake.pickle = event.model.pickle
    mistake.mode_is_from_pickle = event.modes == {Mode.UNSET}
    if len(event.functions) > len(event.callers):  # Nothing in view calls the outermost function.
        outermost = event.functions[0]
        mistake.entry_point = (outermost.owner or outermost).name
    if in_unit_test(event) or is_test_file([*event.callers, event.site][0].source):
        mistake.mode_doubt = "a test may mean to use this mode"

    if event.risk is Risk.POSSIBLE:
        mistake.layer_doubt = "that layer may have no effect with the settings in view"
    elif event.risk is Risk.UNKNOWN:
        mistake.layer_doubt = f"the layers of `{model_name(event)}` are not in view"
        # Code that never sets the mode of a caller's model may be meant for one without dropout.
        minds_mode = not callers_doubt(event) or (
            isinstance(event, Forward) and event.train_follows
        )
        module = event.risky_module
        mistake.is_project_model = (
            minds_mode and module.is_module and not module.has_third_party_code
        )
    return mistake


def blame_callers(mistake: Mistake, entry_point: str | None) -> None:
    """Make a mistake depend on the mode in which the callers of an entry point pass the model."""
    if entry_point:
        mistake.entry_point = entry_point
        mistake.callers_may_set_mode = True


def callers_doubt(event: Event) -> str:
    is_given = event.model.argument_of or event.model.root.argument_of
    return "a caller may set the mode" if is_given and event.modes == {Mode.UNSET} else ""


def in_unit_test(event: Event) -> bool:
    """Whether the event is in a unit test, where new models are run only to check shapes."""
    if not event.functions or not event.functions[0].name.startswith("test_"):
        return False
    source = event.functions[0].scope.source
    is_method = event.functions[0].owner is not None
    return source.mentions("assert") and (is_method or not source.mentions("__main__"))


def layer_of(event: Event) -> Text:
    module = event.risky_module
    if event.risk < Risk.POSSIBLE or not module.layer_site:
        return []
    if module.architecture:
        return [module.layer]  # Its name says more than a line number would.
    return [f"{module.layer} at ", module.layer_site]


def cause_of_train_mode(event: Event) -> Text:
    if isinstance(event, Forward) and event.added_child and event.added_child.origin:
        return ["a layer from ", event.added_child.origin, " was added after eval mode was set"]
    for switch in event.switches:
        if switch.mode is Mode.TRAIN and switch.site:
            return ["set at ", switch.site]
    if event.model.pickle and event.modes == {Mode.UNSET}:
        return ["as it was saved"]
    if event.model.root.origin:
        return ["built at ", event.model.root.origin]
    return ["nothing sets its mode"]


def model_name(event: Event) -> str:
    """The model as the code spells it: `net` for `net.cpu()(x)`."""
    node = event.subject
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in MOVES and node.func.attr != "train":
            break
        node = node.func.value
    text = event.site.source.segment(node)
    return text if len(text) <= _MAX_NAME_LENGTH and "\n" not in text else "model"
