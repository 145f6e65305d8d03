"""The builtins that pass models along."""

from __future__ import annotations

from bnfold.lint.flow import effects
from bnfold.lint.flow.access import attribute, element, item, set_attribute
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.names import pick_from_module
from bnfold.lint.flow.operations import either, things_in
from bnfold.lint.flow.values import (
    NONE,
    Call,
    Constant,
    External,
    Items,
    LocalModule,
    Super,
    Thing,
    Value,
)


def call_builtin(machine: Machine, name: str, call: Call) -> Value | None:
    first, second = call.get(0), call.get(1)
    if name == "super":
        return _super(machine)
    if name in ("dict", "OrderedDict") and first is None:
        return Items([*call.named.values()], [Constant(key) for key in call.named])
    if first is None:
        return Items([]) if name == "list" else None
    if name in ("list", "tuple", "reversed", "sorted", "iter", "OrderedDict") and isinstance(
        first, Items
    ):
        return Items(
            first.values,
            first.keys if name == "OrderedDict" else None,
            first.exact and not first.keys,
        )
    if name in ("enumerate", "zip"):
        columns = (
            [Thing(), element(first)]
            if name == "enumerate"
            else [element(value) for value in call.positional]
        )
        return Items([Items(columns)], exact=False)
    if name == "map" and second:
        return Items([machine.call(first, Call(call.site, [element(second)], {}))], exact=False)
    if name == "isinstance" and isinstance(second, External) and second.name == "torch.nn.Module":
        return Constant(True) if isinstance(first, Thing) and first.is_module else None
    if name == "getattr" and second:
        return _getattr(machine, first, second, call)
    if name == "setattr" and isinstance(first, Thing) and len(call.positional) == 3:
        set_attribute(machine, first, str(getattr(second, "value", "[]")), call.positional[2])
        return NONE
    return None


def _getattr(machine: Machine, owner: Value, name: Value, call: Call) -> Value:
    if isinstance(name, Constant) and name.value in ("train", "eval"):
        effects.lose_track(machine, effects.models_in([owner]))
    if isinstance(name, Constant) and isinstance(name.value, str):
        return attribute(machine, owner, name.value, call.site)
    if isinstance(owner, LocalModule):
        return pick_from_module(machine, owner, name)
    if isinstance(owner, Thing) and owner.cls:
        return either(
            [thing for thing in things_in(owner.attributes.values()) if effects.may_be_model(thing)]
        )
    return item(owner, name)


def _super(machine: Machine) -> Value:
    function = machine.frames[-1].function
    if function and function.owner and function.node.args.args:
        instance = machine.scope.names.get(function.node.args.args[0].arg)
        if isinstance(instance, Thing):
            return Super(instance, function.owner)
    return Thing()
