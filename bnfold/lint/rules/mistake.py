"""What a lint rule reports, and the evidence for it: where the mode was set, and for which layer.

An `Event` is something that the code does to a model, such as a forward call. Its `risk` says how
surely a layer that depends on the mode runs: UNKNOWN if the layers are not in view, and POSSIBLE if
a default switches that layer off. `root` is the whole model, and `callers` are the call sites that
lead to the event. `Text` is a list of strings and `Site`s, which are later written as line numbers.
A *doubt* is a phrase that says why the code may be right, or "" if there is none. A mistake that
has a doubt is a *guess*, which only `--strict` reports.
"""

import ast

from bnfold.lint.flow.methods import DEVICE_AND_TYPE_METHODS
from bnfold.lint.flow.trace import Event
from bnfold.lint.flow.values import Risk, Text
from bnfold.lint.prefilter import is_test_file
from bnfold.lint.source import Site

_MAX_NAME_LENGTH = 60


class Mistake:
    """The message reads "CLAIM (CAUSE), which affects LAYER; FIX"."""

    event: Event | None = None
    cause: Text = ()  # Where the mode came from.
    layer_text: Text = ()
    mode_doubt = ""  # Why the mode may be right after all.
    layer_doubt = ""  # Why the mode may not matter.
    # The name of a function whose callers, in other files, may set the model's mode. The linter
    # reads those files later, to confirm or drop the mistake.
    depends_on_callers_of: str | None = None

    def __init__(self, code: str, site: Site, claim: str, fix: str) -> None:
        self.code = code
        self.site = site
        self.claim = claim
        self.fix = fix

    @property
    def guess(self) -> str:
        """Why this is only a guess, or "" if it is certain."""
        return ", and ".join(filter(None, (self.layer_doubt, self.mode_doubt)))

    @property
    def text(self) -> Text:
        text: list[str | Site] = [self.claim]
        if self.cause:
            text += [" (", *self.cause, ")"]
        if self.layer_text:
            text += [", which affects ", *self.layer_text]
        text.append(f"; {self.fix}")
        if self.guess:
            text.append(f" [a guess: {self.guess}]")
        return text


def with_evidence(
    code: str, event: Event, claim: str, cause: Text, fix: str, doubt: str = ""
) -> Mistake:
    """Make a mistake that names its layer, or else says why it is a guess.

    `code` names the rule, as "BNF003" does for an export in train mode. `doubt` is the rule's own
    reason to think that the mode may be right.
    """
    mistake = Mistake(code, event.site, claim, fix)
    mistake.event = event
    mistake.cause = cause
    mistake.mode_doubt = doubt
    # The outermost call site tells which file the event started in.
    if in_unit_test(event) or is_test_file([*event.callers, event.site][0].source):
        mistake.mode_doubt = "a test may mean to use this mode"
    if event.risk is Risk.UNKNOWN:
        mistake.layer_doubt = f"the layers of `{model_name(event)}` are not in view"
    else:
        mistake.layer_text = event.risky_module.layer_text
    if event.risk is Risk.POSSIBLE:
        mistake.layer_doubt = "that layer may have no effect with the settings in view"
    return mistake


def callers_doubt(event: Event) -> str:
    """The doubt for `def predict(model, x)` if nothing in view calls it or sets `model`'s mode."""
    is_given = event.model.given_to_entry_point or event.root.given_to_entry_point
    return "a caller may set the mode" if is_given and event.mode_not_set_here else ""


def in_unit_test(event: Event) -> bool:
    """Whether the event is in a `def test_...` of a test suite, and not of a scoring script."""
    if not event.functions or not event.functions[0].name.startswith("test_"):
        return False
    source = event.functions[0].scope.source
    is_method = event.functions[0].owner is not None
    return source.mentions("assert") and (is_method or not source.mentions("__main__"))


def cause_of_train_mode(event: Event) -> Text:
    for switch in event.train_calls:
        if switch.site:
            return ["set at ", switch.site]
    if event.model.enclosing_pickle and event.mode_not_set_here:  # It came from `torch.load`.
        return ["as it was saved"]
    if event.root.created_at:
        return ["built at ", event.root.created_at]
    return ["nothing sets its mode"]


def model_name(event: Event) -> str:
    """The model as the code spells it: `net` for `net.cpu()(x)`."""
    node = event.model_syntax
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in DEVICE_AND_TYPE_METHODS and node.func.attr != "train":
            break
        node = node.func.value
    text = event.site.source.segment(node)
    return text if len(text) <= _MAX_NAME_LENGTH and "\n" not in text else "model"
