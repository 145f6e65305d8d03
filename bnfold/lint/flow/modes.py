"""The mode table: which `train()` or `eval()` may be in force for each model at one point.

Each switch keeps the conditions under which it was made, so that later branches can rule it out:

    if validate: net.eval()     # net: {initial if not validate, eval if validate}
    if validate: net.train()    # net: {initial if not validate, train if validate}
"""

from __future__ import annotations

import ast
import re
from enum import StrEnum
from functools import cached_property

from bnfold.lint.flow.operations import objects_in
from bnfold.lint.flow.values import ANY_ITEM, Object, Risk
from bnfold.lint.source import Site

_TRUNK = re.compile(r"features|backbone|body|encoder|blocks|base_model|layer\d|bn\d")


class Mode(StrEnum):
    UNSET = "nothing in view has set it"
    INITIAL = "train mode, as every module starts"
    TRAIN = "train mode, by a call"
    EVAL = "eval mode"
    UNKNOWN = "opaque code may have set it to either"


TRAIN_MODES = frozenset({Mode.INITIAL, Mode.TRAIN})
MAYBE_EVAL = frozenset({Mode.EVAL, Mode.UNKNOWN})


class Switch:
    """A mode, and the place that set it."""

    by_library = False  # A library's choice, as with `from_pretrained`, and not the user's.
    ran_inference = False  # The model ran without gradients in this mode.
    skippable = False  # Left behind by the evaluation of a training run that may not happen.
    loop: ast.AST | None = None  # The innermost loop around it.
    periodic_in: ast.AST | None = None  # The loop that makes it only on every nth pass.

    def __init__(self, mode: Mode, site: Site | None) -> None:
        self.mode = mode
        self.site = site


Guard = tuple[str, bool]  # The text of a condition, and its outcome.
Guards = frozenset[Guard]
Switches = dict[Switch, Guards]
NO_GUARDS: Guards = frozenset()

UNSET = Switch(Mode.UNSET, None)
INITIAL = Switch(Mode.INITIAL, None)
UNKNOWN = Switch(Mode.UNKNOWN, None)


class ModeTable:
    """Immutable, so that branches can share it. A model without an entry has its parent's."""

    def __init__(self, entries: dict[Object, Switches]) -> None:
        self._entries = entries

    def switches(self, model: Object) -> Switches:
        default = UNSET
        obj: Object | None = model
        while obj:
            if obj in self._entries:
                return self._entries[obj]
            if obj.mode_unknown:
                default = UNKNOWN
            elif default is UNSET and obj.constructed and obj.is_module:
                default = INITIAL
            obj = obj.parent
        return {default: NO_GUARDS}

    def modes(self, model: Object) -> set[Mode]:
        return {switch.mode for switch in self.switches(model)}

    def switch(self, model: Object, switch: Switch) -> ModeTable:
        return self.assign(model, {switch: NO_GUARDS})

    def assign(self, model: Object, switches: Switches) -> ModeTable:
        """Set a model and, as `Module.train` does, all its children."""
        entries = {**self._entries, model: switches}
        pending = [model]
        seen = {model}
        while pending:
            parent = pending.pop()
            for child in (*parent.children, *objects_in(parent.attributes.values())):
                # `train()` does not reach a model inside a plain object that a module keeps.
                if child in seen or (parent.is_module and child.cls and not child.is_module):
                    continue
                seen.add(child)
                pending.append(child)
                if child in entries or (child.is_module and child.parent is not parent):
                    entries[child] = switches
        return ModeTable(entries)

    def updated(self, entries: dict[Object, Switches]) -> ModeTable:
        """Set exactly these entries, and no children."""
        return ModeTable({**self._entries, **entries}) if entries else self

    def unset(self, model: Object) -> ModeTable:
        """Leave a model's mode to a caller. Children that are in eval mode stay so."""
        kept = {obj: entry for obj, entry in self._entries.items() if self.modes(obj) & MAYBE_EVAL}
        return self.switch(model, UNSET).updated(kept)

    def children_never_switched(self, model: Object) -> list[Object]:
        """The children that were added to a model after its last switch."""
        initial = [obj for obj, entry in self._entries.items() if entry.keys() == {INITIAL}]
        return [obj for obj in initial if model in obj.ancestry()]

    def riskiest(self, model: Object, skip_eval: bool) -> tuple[Risk, Object]:
        """The risk of calling a model, and the module in it that has this risk.

        `skip_eval` leaves out the children that may be in eval mode.
        """
        worst = (Risk.NONE, model)
        pending = [(model, Risk.KNOWN)]
        seen = {model}
        while pending:
            module, limit = pending.pop()
            if skip_eval and module is not model and self.modes(module) & MAYBE_EVAL:
                continue
            whole = _model_with_the_same_layers(module)
            if whole and whole not in seen:
                seen.add(whole)
                pending.append((whole, limit))
            risk = min(module.risk, limit)
            if risk is Risk.KNOWN and not module.cls and (risk > worst[0] or module.is_layer):
                return risk, module  # A layer makes a plainer message than `self.training` does.
            if risk > worst[0]:
                worst = (risk, module)
            for child in reversed(module.children):
                child_limit = min(limit, module.risk_limits.get(child, Risk.KNOWN))
                if child_limit and child not in seen:
                    seen.add(child)
                    pending.append((child, child_limit))
        return worst

    @cached_property
    def _guards(self) -> Guards:
        found = [guards for entry in self._entries.values() for guards in entry.values()]
        return NO_GUARDS.union(*found)

    def assuming(self, guard: Guard) -> ModeTable:
        """Drop the switches that were made on paths which contradict `guard`."""
        opposite = (guard[0], not guard[1])
        if opposite not in self._guards:
            return self
        narrowed = {}
        for model, entry in self._entries.items():
            kept = {switch: guards for switch, guards in entry.items() if opposite not in guards}
            if kept and len(kept) < len(entry):
                narrowed[model] = kept
        return self.updated(narrowed)

    def without_guards(self) -> ModeTable:
        """Forget the conditions, since they may come out differently on a loop's next pass."""
        if not self._guards:
            return self
        entries = self._entries.items()
        return ModeTable({model: dict.fromkeys(entry, NO_GUARDS) for model, entry in entries})

    def join(
        self,
        other: ModeTable,
        guard: Guard | None = None,
        only_here: frozenset[Object] = frozenset(),
        only_there: frozenset[Object] = frozenset(),
    ) -> ModeTable:
        """Merge with another path's table. `guard` holds on this path, and not on the other.

        The objects in `only_here` and `only_there` exist on one path, and keep its entry.
        """
        if other is self:
            return self
        entries = {}
        for model in {**self._entries, **other._entries}:
            here = self.switches(model)
            there = other.switches(model)
            if here == there or only_here.intersection(model.ancestry()):
                entries[model] = here
            elif only_there.intersection(model.ancestry()):
                entries[model] = there
            else:
                entries[model] = _merge(here, there, guard)
        return ModeTable(entries)

    def with_new_models(self, later: ModeTable, new: frozenset[Object]) -> ModeTable:
        """This table, plus the entries in `later` for the objects that were made in between."""
        entries = later._entries.items()
        return self.updated({obj: e for obj, e in entries if new.intersection(obj.ancestry())})

    def changed_since(self, before: ModeTable) -> list[Object]:
        if before is self:
            return []
        entries = self._entries.items()
        return [obj for obj, entry in entries if entry.keys() != before.switches(obj).keys()]


def _model_with_the_same_layers(piece: Object) -> Object | None:
    """The model whose risk a piece shares, as `net.features` and `net.children()` share `net`'s."""
    whole = piece.parent
    if piece.origin or whole is None or whole.origin is None:
        return None
    if piece.name == ANY_ITEM or (whole.architecture and _TRUNK.fullmatch(piece.name)):
        return whole
    return None


def _merge(here: Switches, there: Switches, guard: Guard | None) -> Switches:
    guards_here = guards_there = NO_GUARDS
    if guard:
        guards_here = frozenset({guard})
        guards_there = frozenset({(guard[0], not guard[1])})
    merged = {switch: guards | guards_here for switch, guards in here.items()}
    for switch, guards in there.items():
        if switch in here:
            merged[switch] = guards & here[switch]
        else:
            merged[switch] = guards | guards_there
    return merged
