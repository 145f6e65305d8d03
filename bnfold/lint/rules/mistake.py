"""What a rule reports, and how its message is put together."""

from collections.abc import Sequence

from bnfold.lint.flow.values import Object
from bnfold.lint.source import Site

Text = Sequence[str | Site]  # A site is later written as a line number.


class Mistake:
    """A rule's result. The message reads "CLAIM (CAUSE), which affects LAYER; FIX"."""

    cause: Text = ()  # Where the mode came from.
    layer: Text = ()
    mode_doubt = ""  # Why the mode may be right after all.
    layer_doubt = ""  # Why the mode may not matter.

    # What review.py needs to look for evidence in other files.
    pickle: Object | None = None  # The result of `torch.load` that holds the model.
    mode_is_from_pickle = False
    is_project_model = False  # The model is the project's own, but it is not known which.
    entry_point: str | None = None  # The function or class whose callers may know more.
    callers_may_set_mode = False

    def __init__(
        self, code: str, site: Site, claim: str, fix: str, callers: Sequence[Site] = ()
    ) -> None:
        self.code = code
        self.site = site
        self.claim = claim
        self.fix = fix
        self.callers = callers

    @property
    def guess(self) -> str:
        """What could not be shown. Only `--strict` reports a mistake for which this is not ""."""
        return ", and ".join(filter(None, (self.layer_doubt, self.mode_doubt)))

    @property
    def text(self) -> Text:
        text: list[str | Site] = [self.claim]
        if self.cause:
            text += [" (", *self.cause, ")"]
        if self.layer:
            text += [", which affects ", *self.layer]
        text.append(f"; {self.fix}")
        if self.guess:
            text.append(f" [a guess: {self.guess}]")
        return text
