"""What a rule reports."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Event
from bnfold.lint.source import Site

Text = Sequence[str | Site]


class Mistake:
    """A rule's result, before it becomes a finding. A `Site` in `text` is later written as a line number."""

    def __init__(self, code: str, site: Site, text: Text, callers: Sequence[Site] = ()) -> None:
        self.code = code
        self.site = site
        self.text = text
        self.callers = callers
        self.unless_callers_of: str | None = None  # The function or class whose callers could have set the mode.


def spelled(event: Event) -> str:
    subject = event.subject
    while isinstance(subject, ast.Call) and isinstance(subject.func, ast.Attribute) and subject.func.attr == "train":
        subject = subject.func.value
    if subject.end_lineno != subject.lineno:
        return "model"
    # Not `ast.get_source_segment`, which splits the whole file each time.
    line = event.site.source.lines[subject.lineno - 1].encode()
    text = line[subject.col_offset : subject.end_col_offset].decode(errors="ignore")
    return text if 0 < len(text) <= 60 else "model"


def modes_of(event: Event) -> set[Mode]:
    return {setting.mode for setting in event.modes}


def why_train_mode(event: Event) -> Text:
    for setting in event.modes:
        if setting.mode is Mode.TRAIN and setting.site:
            return ["set at ", setting.site]
    owners = event.model.with_owners()
    pickle = next((thing.origin for thing in owners if thing.unpickled), None)
    if pickle and modes_of(event) == {Mode.UNSET}:
        return ["`torch.load` at ", pickle, " keeps the mode that it was saved in"]
    origin, loaded = event.model.root.origin, event.model.weights_from
    if origin and loaded and origin.node is not loaded.node:
        return ["built at ", origin, "; loading weights at ", loaded, " does not change the mode"]
    if origin:
        return ["built at ", origin, ", and modules start in train mode"]
    if loaded:
        return ["loading weights at ", loaded, " does not change the mode"]
    return ["nothing sets its mode, and modules start in train mode"]
