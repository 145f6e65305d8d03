"""Read and write attributes, items and assignment targets."""

from __future__ import annotations

import ast

from bnfold.lint.flow import effects
from bnfold.lint.flow.calls import bound
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.methods import any_of, call_items_method, call_method, pick
from bnfold.lint.flow.models import layers
from bnfold.lint.flow.models.construction import call_inherited
from bnfold.lint.flow.models.selection import narrowed_by_type
from bnfold.lint.flow.modes import Hazard, Mode
from bnfold.lint.flow.names import bind, find_method, module_attribute
from bnfold.lint.flow.operations import christen, either, options, soften, things_in
from bnfold.lint.flow.options import class_setting
from bnfold.lint.flow.trace import FlagWrite
from bnfold.lint.flow.values import (
    MADE_UP,
    Call,
    Choice,
    Class,
    Constant,
    External,
    Items,
    LocalModule,
    Risk,
    Super,
    Thing,
    Usual,
    Value,
)
from bnfold.lint.source import Site
from bnfold.lint.vocabulary import is_model_name


def attribute(machine: Machine, owner: Value, name: str, site: Site) -> Value:
    if isinstance(owner, Thing):
        return _attribute_of_thing(machine, owner, name, site)
    if isinstance(owner, External):
        return owner if name == "__dict__" else External(f"{owner.name}.{name}")
    if isinstance(owner, LocalModule):
        return module_attribute(machine, owner, name)
    if isinstance(owner, Choice):
        return either([attribute(machine, option, name, site) for option in owner.options])
    if isinstance(owner, Class) and (method := find_method(machine, owner, name)):
        return bound(method, owner)
    if isinstance(owner, Class) and (setting := class_setting(owner.lineage, name)):
        return setting
    return Thing(owner.tags)


def _attribute_of_thing(machine: Machine, thing: Thing, name: str, site: Site) -> Value:
    if name == "training" and (thing.is_module or thing.cls is None):
        return _training_flag(machine, thing)
    if name in thing.attributes:
        value = thing.attributes[name]
        # Once the object is built, code that is not in view may change its settings.
        return value if thing in machine.building else soften(value)
    if thing.cls and (method := find_method(machine, thing.cls, name)):
        if any(decorator.endswith("property") for decorator in method.decorators):
            return machine.call(method, Call(site, [thing], {}))
        return bound(method, thing)
    if thing.cls and (setting := class_setting(thing.cls.lineage, name)):
        return setting
    if name in ("module", "_orig_mod", "_modules") and (thing.cls is None or thing.is_module):
        return thing
    if thing.tags and name in ("shape", "dtype", "device", "ndim"):
        return effects.read_shape(thing.tags)
    if thing.tags and name == "data":
        return effects.read_out(thing.tags)
    if name == "features" and layers.has_plain_features(thing.family):
        if machine.module_being_built:
            thing.risk = Risk.NONE  # The classifier is left behind.
        return effects.new_module(machine, site, Risk.NONE, [])
    return thing.member(name)


def _training_flag(machine: Machine, model: Thing) -> Value:
    """The value of `model.training`: True unless eval mode is certain, so that restoring it restores train mode."""
    kinds = machine.modes.kinds(model)
    if Mode.EVAL in kinds and len(kinds) > 1:
        effects.lose_track(machine, [model])
    if kinds == {Mode.EVAL} or kinds <= {Mode.TRAIN, Mode.FRESH}:
        return Constant(kinds != {Mode.EVAL})
    return Constant(True) if effects.may_be_model(model) else Thing()


def call_attribute(machine: Machine, owner: Value, name: str, call: Call) -> Value:
    if isinstance(owner, Choice):
        return either([call_attribute(machine, option, name, call) for option in owner.options])
    if isinstance(owner, Items):
        return call_items_method(owner, name, narrowed_by_type(call))
    if isinstance(owner, Super):
        method = find_method(machine, owner.instance.cls or owner.after, name, owner.after)
        if method:
            return machine.call(bound(method, owner.instance), call)
        return call_inherited(machine, owner.instance, name, call)
    if (
        isinstance(owner, External)
        and name in ("train", "eval", "__init__")
        and isinstance(call.get(0), Thing)
    ):
        first, rest = (
            things_in(call.positional)[0],
            Call(call.site, call.positional[1:], call.named),
        )
        if owner.name.endswith("Module") or name == "__init__":
            return call_inherited(machine, first, name, rest)
    if isinstance(owner, Class) and not find_method(machine, owner, name):
        return machine.call(External(f"local.{name}"), call)
    if isinstance(owner, Thing) and not _defines(machine, owner, name):
        return call_method(machine, owner, name, call)
    return machine.call(attribute(machine, owner, name, call.site), call)


def _defines(machine: Machine, thing: Thing, name: str) -> bool:
    if thing.cls is None:
        value = thing.attributes.get(name)
        return value is not None and not (
            isinstance(value, Thing) and value.parent is thing and not value.is_module
        )
    if name in thing.attributes or find_method(machine, thing.cls, name):
        return True
    return not thing.is_module and is_model_name(name)


def item(owner: Value, index: Value) -> Value:
    if isinstance(owner, Items):
        return pick(owner, index)
    if isinstance(owner, Choice):
        return either([item(option, index) for option in owner.options])
    if isinstance(owner, External):
        return External(f"{owner.name}.*")
    if isinstance(owner, Thing) and owner.sequence and isinstance(index, Constant):
        return pick(Items(owner.sequence), index)
    if isinstance(owner, Thing) and owner.unpickled and not owner.is_module:
        entry = Thing()  # Nameless, so that it takes the name of its variable.
        entry.belong_to(owner)
        return entry
    return element(owner)


def element(owner: Value) -> Value:
    """What iterating over `owner` yields."""
    if isinstance(owner, Items):
        return Thing() if owner.keys is not None else any_of(owner)
    if isinstance(owner, Choice):
        return either([element(option) for option in owner.options])
    if isinstance(owner, Usual) and isinstance(owner.value, int | float):
        return owner
    if isinstance(owner, Thing) and not owner.tags:
        return owner.member("[]")
    return Thing(owner.tags)


def assign(machine: Machine, target: ast.expr, value: Value) -> None:
    if isinstance(target, ast.Name):
        christen(value, target.id)
        bind(machine, target.id, value)
    elif isinstance(target, ast.Attribute):
        for owner in options(machine.evaluate(target.value)):
            if isinstance(owner, Thing) and target.attr == "training":
                _write_flag(machine, owner, target, value)
            if isinstance(owner, Thing):
                set_attribute(machine, owner, target.attr, value)
    elif isinstance(target, ast.Subscript):
        _set_item(machine, machine.evaluate(target.value), machine.evaluate(target.slice), value)
    elif isinstance(target, ast.Tuple | ast.List):
        fits = (
            isinstance(value, Items)
            and value.exact
            and value.keys is None
            and len(value.values) == len(target.elts)
        )
        for index, part in enumerate(target.elts):
            assign(
                machine,
                part,
                value.values[index]
                if fits and isinstance(value, Items)
                else _unpacked(value, index),
            )
    elif isinstance(target, ast.Starred):
        assign(machine, target.value, value)


def _unpacked(value: Value, index: int) -> Value:
    if not isinstance(value, Thing) or value.tags:
        return element(value)
    if value.is_module or (value.loaded and index == 0):
        return value
    part = Thing()
    part.foreign = value.is_foreign
    if value.unpickled:
        part.belong_to(value)
    return part


def set_attribute(machine: Machine, owner: Thing, name: str, value: Value) -> None:
    christen(value, name)
    effects.let_out(value.tags)
    old = owner.attributes.get(name)
    if isinstance(value, Thing) and (value.is_module or value.cls) and value is not old:
        machine.trace.other_effects += 1
    if owner.is_module:
        if owner not in machine.building and effects.models_in([value]):
            _replace_part(machine, owner, name)
        for part in effects.models_in([value]):
            effects.adopt(machine, owner, part)
            part.may_be_unused = owner.cls is not None and old is None
        if isinstance(value, Thing) and value.origin and not (value.cls or value.is_module):
            value.belong_to(owner)  # It may yet turn out to be a layer.
    # Attributes are not split at branches, so a write that may be skipped adds to what was there.
    if old is not None and not machine.guards <= machine.written_under.get(
        (owner, name), machine.guards
    ):
        value = either([old, value])
    owner.attributes[name] = value
    machine.written_under[owner, name] = machine.guards


def _replace_part(machine: Machine, owner: Thing, name: str) -> None:
    owner.root.rewrites += 1
    if name == "classifier" and layers.has_plain_features(owner.family):
        # The new head may be made from the old one's layers.
        owner.risk = min(owner.risk, Risk.POSSIBLE)
    if isinstance(old := owner.attributes.get(name), Thing) and old.is_module:
        owner.limits = {**owner.limits, **dict.fromkeys([old, *old.parts], Risk.POSSIBLE)}


def _set_item(machine: Machine, owner: Value, key: Value, value: Value) -> None:
    if isinstance(owner, Items):
        owner.add(value, key)
    elif isinstance(owner, Thing):
        owner.tags = (owner.tags - {MADE_UP}) | value.tags if not owner.is_module else owner.tags
        effects.hand_over(value.tags)
        if owner.is_module:
            owner.sequence = None
            owner.root.rewrites += 1
        for part in effects.models_in([value]):
            owner.attributes["[]"] = either([owner.attributes.get("[]", part), part])
            if owner.is_module:
                effects.adopt(machine, owner, part)
            elif owner.root.family:
                effects.adopt(machine, owner.root, part)


def _write_flag(machine: Machine, model: Thing, target: ast.Attribute, value: Value) -> None:
    function = machine.frames[-1].function
    if (
        not isinstance(value, Constant)
        or model in machine.building
        or (function and function.name in ("train", "eval"))
    ):
        return
    event = FlagWrite(
        machine.site(target), model, target.value, machine.stack, machine.modes.of(model)
    )
    event.value = bool(value.value)
    hazards = [Hazard(Risk.NONE, model), *(machine.modes.risk(part, False) for part in model.parts)]
    if model.cls is None and not model.is_layer and model.name != "[]":
        hazards.append(Hazard(model.risk, model))
    event.hazard = max(hazards, key=lambda hazard: hazard.risk)
    machine.trace.flag_writes.append(event)
    if (
        not event.value
        and (model.is_module or model.cls is None)
        and Mode.EVAL not in machine.modes.kinds(model)
    ):
        effects.lose_track(machine, [model])  # What follows from it is the same mistake.
