"""The mode table: which `train()` or `eval()` may be in force for each model at one point.

The linter's interpreter keeps one table for each path through the code, and looks in it at each
forward call or export to learn the model's mode. A model is an `Object` with a `parent` and
`children`. Each switch is stored with its guards, the conditions under which it was made, so that
later branches can rule it out:

    if validate: net.eval()     # net: {initial if not validate, eval if validate}
    if validate: net.train()    # net: {initial if not validate, train if validate}
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from itertools import chain

from bnfold.lint.flow.values import Object, objects_in
from bnfold.lint.source import Site


class Mode(StrEnum):
    NOT_SET_HERE = "the model came from elsewhere, and nothing in view has set it"
    TRAIN_BY_DEFAULT = "train mode, as every module starts"
    TRAIN = "train mode, by a call"
    EVAL = "eval mode"
    MAYBE_SWITCHED = "opaque code may have set it to either"


TRAIN_MODES = frozenset({Mode.TRAIN_BY_DEFAULT, Mode.TRAIN})
MAYBE_EVAL = frozenset({Mode.EVAL, Mode.MAYBE_SWITCHED})


class Switch:
    """A mode, and the place that set it."""

    by_library = False  # A library's choice, as with `from_pretrained`, and not the user's.
    ran_inference = False  # The model ran without gradients in this mode.
    loop: ast.AST | None = None  # The innermost loop around it.

    def __init__(self, mode: Mode, site: Site | None) -> None:
        self.mode = mode
        self.site = site


Guard = tuple[str, bool]  # The text of a condition, and its outcome.
Guards = frozenset[Guard]
Switches = dict[Switch, Guards]
NO_GUARDS: Guards = frozenset()

NOT_SET_HERE = {Switch(Mode.NOT_SET_HERE, None): NO_GUARDS}
TRAIN_BY_DEFAULT = {Switch(Mode.TRAIN_BY_DEFAULT, None): NO_GUARDS}
MAYBE_SWITCHED = {Switch(Mode.MAYBE_SWITCHED, None): NO_GUARDS}


def opposite(guard: Guard) -> Guard:
    return guard[0], not guard[1]


class ModeTable:
    """The possible switches of each model. A model without an entry has its parent's.

    A table is immutable, so that branches can share it.
    """

    def __init__(self, entries: dict[Object, Switches]) -> None:
        self.entries = entries

    def switches(self, model: Object) -> Switches:
        """The nearest entry up the model's parents, or else the mode that it was made in."""
        default = NOT_SET_HERE
        obj: Object | None = model
        while obj:
            if obj in self.entries:
                return self.entries[obj]
            if obj.mode_unknown:  # Unread code made it, and may have called `eval()`.
                default = MAYBE_SWITCHED
            elif default is NOT_SET_HERE and obj.from_constructor and obj.is_module:
                default = TRAIN_BY_DEFAULT
            obj = obj.parent
        return default

    def modes(self, model: Object) -> set[Mode]:
        return {switch.mode for switch in self.switches(model)}

    def assign(self, model: Object, switches: Switches) -> ModeTable:
        """Set a model and, as `Module.train` does, all its children."""
        entries = {**self.entries, model: switches}
        pending = [model]
        seen = {model}
        while pending:
            parent = pending.pop()
            for child in (*parent.children, *objects_in(parent.attributes.values())):
                # `train()` does not reach a model inside an attribute that is no `nn.Module`.
                if child in seen or (parent.is_module and child.cls and not child.is_module):
                    continue  # `cls` says that the project defines its class.
                seen.add(child)
                pending.append(child)
                # Other children need no entry, since they inherit it through `parent`.
                if child in entries or (child.is_module and child.parent is not parent):
                    entries[child] = switches
        return ModeTable(entries)

    def updated(self, entries: dict[Object, Switches]) -> ModeTable:
        """Set exactly these entries, and no children."""
        return ModeTable(self.entries | entries) if entries else self

    def changes_since(self, before: ModeTable) -> dict[Object, Switches]:
        """The entries whose switches differ from those in `before`, whatever their guards."""
        entries = self._not_shared_with(before).items()
        return {obj: entry for obj, entry in entries if entry.keys() != before.switches(obj).keys()}

    def _not_shared_with(self, other: ModeTable) -> dict[Object, Switches]:
        entries = self.entries.items() if self is not other else ()
        return {obj: entry for obj, entry in entries if other.entries.get(obj) is not entry}

    @cached_property
    def guards(self) -> Guards:
        """All the guards of all the switches."""
        return NO_GUARDS.union(*chain.from_iterable(map(dict.values, self.entries.values())))

    def _guarded(self) -> dict[Object, Switches]:
        return {obj: entry for obj, entry in self.entries.items() if any(entry.values())}

    def without_switches_under(self, guard: Guard) -> ModeTable:
        """Drop the switches that were made where `guard` held."""
        if guard not in self.guards:
            return self
        entries = {}
        for model, entry in self._guarded().items():
            kept = {switch: guards for switch, guards in entry.items() if guard not in guards}
            entries[model] = kept or entry  # A model must keep some mode.
        return self.updated(entries)

    def keeping_guards(self, kept: Guards) -> ModeTable:
        """Forget all guards but these. The switches stay, and can no longer be ruled out."""
        if self.guards <= kept:
            return self
        entries = {}
        for model, entry in self._guarded().items():
            entries[model] = {switch: guards & kept for switch, guards in entry.items()}
        return self.updated(entries)

    def join(
        self, other: ModeTable, guard: Guard | None = None, new: Sequence[Object] = ()
    ) -> ModeTable:
        """Merge with another path's table. `guard` holds on this path, and not on the other.

        The objects in `new` were made on just one of the paths, and keep its entry.
        """
        entries = self._not_shared_with(other) | other._not_shared_with(self)
        guards_here = frozenset({guard} if guard else ())
        guards_there = frozenset(map(opposite, guards_here))
        new_objects = set(new)
        for model in entries:
            here = self.switches(model)
            there = other.switches(model)
            if new_objects.isdisjoint(model.ancestry()):
                # A switch from one path gains its guard. One from both keeps the guards they share.
                merged = {one: guards | guards_here for one, guards in here.items()}
                merged |= {one: guards | guards_there for one, guards in there.items()}
                merged |= {one: here[one] & there[one] for one in here if one in there}
                entries[model] = merged
        return self.updated(entries)
