"""The modes that each model may be in at one point of the program."""

from __future__ import annotations

import ast
import re
from enum import Enum
from functools import cached_property

from bnfold.lint.flow.operations import things_in
from bnfold.lint.flow.values import Risk, Thing
from bnfold.lint.source import Site

_TRUNK = re.compile(r"features|backbone|body|encoder|blocks|base_model|layer\d|bn\d")


class Mode(Enum):
    UNSET = "nothing in view has set it"
    FRESH = "train mode, as every module starts"
    TRAIN = "train mode, by a call"
    EVAL = "eval mode"
    LOST = "something may have set it to either"


class Setting:
    """A mode, and the place that set it."""

    def __init__(self, mode: Mode, site: Site | None) -> None:
        self.mode = mode
        self.site = site
        self.served_inference = False
        self.by_default = (
            False  # A library's choice, as with `from_pretrained`, rather than the user's.
        )
        self.optional = False  # Left behind by a training run that may have been skipped.
        self.repeated_in: ast.AST | None = None  # The innermost loop around it.
        self.now_and_then_in: ast.AST | None = (
            None  # The loop that makes this setting only on every nth pass.
        )


# A condition's text and its outcome. `if a: net.eval()` ... `if a: net.train()` leaves no path in eval mode.
Guards = frozenset[tuple[str, bool]]
Possible = dict[Setting, Guards]
NO_GUARDS: Guards = frozenset()

UNSET = Setting(Mode.UNSET, None)
FRESH = Setting(Mode.FRESH, None)
LOST = Setting(Mode.LOST, None)


class Hazard:
    """How surely a model depends on the mode, and the part that makes it so."""

    def __init__(self, risk: Risk, part: Thing) -> None:
        self.risk = risk
        self.part = part


class Modes:
    """The possible modes of each model. Immutable, so branches can share it. One with no entry has its owner's."""

    def __init__(self, table: dict[Thing, Possible]) -> None:
        self._table = table

    @cached_property
    def _guards(self) -> Guards:
        return NO_GUARDS.union(
            *(held for possible in self._table.values() for held in possible.values() if held)
        )

    def of(self, model: Thing) -> Possible:
        if model in self._table:
            return self._table[model]
        owners = model.with_owners()
        for thing in owners:
            if thing in self._table:
                return self._table[thing]
        if any(thing.untraceable for thing in owners):
            return {LOST: NO_GUARDS}
        return {
            FRESH
            if any(thing.constructed and thing.is_module for thing in owners)
            else UNSET: NO_GUARDS
        }

    def kinds(self, model: Thing) -> set[Mode]:
        return {setting.mode for setting in self.of(model)}

    def switch(self, model: Thing, setting: Setting) -> Modes:
        return self.assign(model, {setting: NO_GUARDS})

    def assign(self, model: Thing, possible: Possible) -> Modes:
        """Like `Module.train`, this reaches every part, but no model inside a plain object that a module keeps."""
        table = {**self._table, model: possible}
        pending, seen = [model], {model}
        while pending:
            owner = pending.pop()
            for part in [*owner.parts, *things_in(owner.attributes.values())]:
                is_plain_holder = owner.is_module and part.cls and not part.is_module
                if part not in seen and not is_plain_holder:
                    seen.add(part)
                    pending.append(part)
                    if part in table or (part.is_module and part.parent is not owner):
                        table[part] = possible
        return Modes(table)

    def keep(self, part: Thing, possible: Possible) -> Modes:
        return Modes({**self._table, part: possible})

    def fresh_parts(self, model: Thing) -> list[Thing]:
        return [
            part
            for part, possible in self._table.items()
            if FRESH in possible and len(possible) == 1 and model in part.with_owners()
        ]

    def unset(self, model: Thing) -> Modes:
        """Leave the mode to a caller that is not in view. Parts that are already switched off stay so."""
        kept = {
            part: possible
            for part, possible in self._table.items()
            if self.kinds(part) & {Mode.EVAL, Mode.LOST}
        }
        return Modes({**self.switch(model, UNSET)._table, **kept})

    def risk(self, model: Thing, skip_eval_parts: bool) -> Hazard:
        """The part that depends most surely on the mode, of those that a call to the model runs."""
        worst, pending, seen = Hazard(Risk.NONE, model), [(model, Risk.KNOWN)], {model}
        while pending:
            thing, limit = pending.pop()
            if (
                thing is not model
                and skip_eval_parts
                and self.kinds(thing) & {Mode.EVAL, Mode.LOST}
            ):
                continue
            if thing.origin is None and (whole := _whole_of(thing)) and whole not in seen:
                seen.add(whole)
                pending.append((whole, limit))
            risk = min(thing.risk, limit)
            if risk > worst.risk or (risk is Risk.KNOWN and thing.is_layer):
                worst = Hazard(risk, thing)
                if risk is Risk.KNOWN and not thing.cls:
                    break  # A layer is a plainer thing to name than a read of `self.training`.
            for part in reversed(thing.parts):
                if part not in seen and (most := min(limit, thing.limits.get(part, Risk.KNOWN))):
                    seen.add(part)
                    pending.append((part, most))
        return worst

    def assuming(self, guard: tuple[str, bool]) -> Modes:
        """Drop the settings made on paths that contradict `guard`."""
        opposite, narrowed = (guard[0], not guard[1]), {}
        if opposite not in self._guards:
            return self
        for model, possible in self._table.items():
            kept = {setting: held for setting, held in possible.items() if opposite not in held}
            if kept and len(kept) < len(possible):
                narrowed[model] = kept
        return Modes({**self._table, **narrowed}) if narrowed else self

    def without_guards(self) -> Modes:
        """Forget which conditions led to each mode, since they may differ on a loop's next pass."""
        if not self._guards:
            return self
        return Modes(
            {model: dict.fromkeys(possible, NO_GUARDS) for model, possible in self._table.items()}
        )

    def join(
        self,
        other: Modes,
        condition: str | None = None,
        born: tuple[set[Thing], set[Thing]] | None = None,
    ) -> Modes:
        """Join two states. This one holds where `condition` is true. `born` has the models new on each side."""
        if other is self:
            return self
        table = {}
        for model in {**self._table, **other._table}:
            mine, theirs = self.of(model), other.of(model)
            if mine == theirs or (born and not born[0].isdisjoint(model.with_owners())):
                table[model] = mine
            elif born and not born[1].isdisjoint(model.with_owners()):
                table[model] = theirs
            else:
                table[model] = _union(mine, theirs, condition)
        return Modes(table)

    def with_newcomers(self, other: Modes, born: set[Thing]) -> Modes:
        """This state, and the modes in `other` of the models that were made on the way there."""
        new = {
            model: possible
            for model, possible in other._table.items()
            if not born.isdisjoint(model.with_owners())
        }
        return Modes({**self._table, **new}) if new else self

    def changed_since(self, before: Modes) -> list[Thing]:
        if before is self:
            return []
        return [
            model
            for model, possible in self._table.items()
            if possible.keys() != before.of(model).keys()
        ]


def _whole_of(piece: Thing) -> Thing | None:
    """The model that this is the trunk or most layers of, as `net.features` and `net.children()` are."""
    whole = None if piece.is_chosen_by_type else piece.parent
    if (
        whole
        and whole.origin
        and (piece.name == "[]" or (whole.family and _TRUNK.fullmatch(piece.name)))
    ):
        return whole
    return None


def _union(mine: Possible, theirs: Possible, condition: str | None) -> Possible:
    merged = {}
    for possible, outcome in ((mine, True), (theirs, False)):
        for setting, guards in possible.items():
            if setting in mine and setting in theirs:
                merged[setting] = mine[setting] & theirs[setting]
            else:
                merged[setting] = guards if condition is None else guards | {(condition, outcome)}
    return merged
