"""What a rule reports."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from bnfold.lint.flow.methods import RETURN_SELF
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Event
from bnfold.lint.flow.values import Thing
from bnfold.lint.source import Site

Text = Sequence[str | Site]


class Mistake:
    """A rule's result, before it becomes a finding. A `Site` in a text is later written as a line number."""

    why: Text = ()  # Where the mode came from.
    layer: Text = ()  # What depends on the mode.
    doubt = ""  # Why the mode may be right after all.
    layer_doubt = ""  # Why it may not matter.
    model: Thing | None = None
    any_model = False  # The model is the project's own, but a registry or a caller picks which.
    entry: str | None = (
        None  # The function or class that the way here starts in, if no caller is in view.
    )
    rests_on_pickle = False  # The mode is the one that the model was saved in.
    unless_callers_of: str | None = (
        None  # The function or class whose callers could have set the mode.
    )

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
        """What could not be shown. Only `--strict` reports a mistake that has one."""
        return ", and ".join(filter(None, (self.layer_doubt, self.doubt)))

    @property
    def text(self) -> Text:
        why = [" (", *self.why, ")"] if self.why else []
        layer = [", which affects ", *self.layer] if self.layer else []
        return [
            self.claim,
            *why,
            *layer,
            f"; {self.fix}",
            f" [a guess: {self.guess}]" if self.guess else "",
        ]


def spelled(event: Event) -> str:
    subject = event.subject
    while (
        isinstance(subject, ast.Call)
        and isinstance(subject.func, ast.Attribute)
        and subject.func.attr in RETURN_SELF | {"train"}
    ):
        subject = subject.func.value
    if subject.end_lineno != subject.lineno:
        return "model"
    # Not `ast.get_source_segment`, which splits the whole file each time.
    line = event.site.source.lines[subject.lineno - 1].encode()
    text = line[subject.col_offset : subject.end_col_offset].decode(errors="ignore")
    return text if 0 < len(text) <= 60 else "model"


def modes_of(event: Event) -> set[Mode]:
    return {setting.mode for setting in event.modes}
