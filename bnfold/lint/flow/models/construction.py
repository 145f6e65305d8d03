"""Build instances of the user's classes, and judge whether their own code depends on the mode."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from bnfold.lint.flow import effects
from bnfold.lint.flow.library import call_unseen
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.methods import call_method, call_thing
from bnfold.lint.flow.models.layers import is_batch_norm_family
from bnfold.lint.flow.models.reach import survey
from bnfold.lint.flow.names import find_method, is_module_class
from bnfold.lint.flow.operations import things_in
from bnfold.lint.flow.relevance import speaks_of_models
from bnfold.lint.flow.values import NONE, Call, Class, Risk, Thing, Value
from bnfold.lint.source import Site, Source


def construct(machine: Machine, cls: Class, call: Call) -> Thing:
    instance = allocate(machine, cls, call.site)
    instance.foreign = instance.is_module and (
        instance.risk is Risk.UNKNOWN or bool(effects.models_in(call.values))
    )
    if (
        machine.outline
        and instance.is_module
        and (machine.module_being_built or _is_imported(machine, cls))
    ):
        machine.trace.is_outline, instance.risk = True, Risk.UNKNOWN
        initialize_foreign_base(machine, instance, call)
        return instance
    if _is_bookkeeping(machine, instance, cls, call):
        return instance
    machine.building.append(instance)
    if initializer := find_method(machine, cls, "__init__"):
        machine.call(initializer, call.after([instance]))
    else:
        initialize_foreign_base(machine, instance, call)
    machine.building.pop()
    if instance.is_module and any(
        _sets_own_mode(known.node, known.scope.source) for known in cls.lineage
    ):
        instance.risk, instance.parts = Risk.NONE, ()
    elif instance.is_module:
        survey(machine, instance, cls)
    return instance


def _is_bookkeeping(machine: Machine, instance: Thing, cls: Class, call: Call) -> bool:
    """Whether this is a meter, a timer or the like: imported, made in a loop, and with no model in or near it."""
    if (
        instance.is_module
        or not machine.loops
        or machine.building
        or not _is_imported(machine, cls)
    ):
        return False
    if any(
        thing.cls or thing.tags or effects.may_be_model(thing)
        for thing in things_in(call.values, depth=0)
    ):
        return False
    return not effects.models_in(call.values) and not any(
        speaks_of_models(known.node, known.scope.source) for known in cls.lineage
    )


def _is_imported(machine: Machine, cls: Class) -> bool:
    return cls.scope.source is not machine.frames[0].scope.source


def allocate(machine: Machine, cls: Class, site: Site) -> Thing:
    if is_module_class(machine, cls):
        is_architecture = any(
            base.startswith(("torchvision.", "timm.")) for base in cls.foreign_bases
        )
        layer = f"the BatchNorm of `{cls.node.name}`" if is_architecture else f"`{cls.node.name}`"
        instance = effects.new_module(machine, site, _own_risk(machine, cls), [], layer)
    else:
        instance = Thing()
        instance.origin = site
        machine.born.append(instance)
    instance.cls = cls
    machine.instances[cls] = instance
    return instance


def initialize_foreign_base(machine: Machine, instance: Thing, call: Call) -> None:
    """`super().__init__(...)` where the base is not on disk. It may keep the arguments, and may set their modes."""
    models = effects.models_in(call.values)
    if instance.is_module:
        for model in models:
            effects.adopt(machine, instance, model)
        return
    effects.lose_track(machine, models)
    if instance.cls and not instance.cls.methods.get("__init__"):
        instance.attributes.update(call.named)  # A dataclass.


def call_inherited(machine: Machine, instance: Thing, name: str, call: Call) -> Value:
    if name == "__init__":
        initialize_foreign_base(machine, instance, call)
        return NONE
    if name == "__call__":
        return (
            call_thing(machine, instance, call)
            if instance.is_module
            else call_unseen(machine, name, call)
        )
    return call_method(machine, instance, name, call)


def _own_risk(machine: Machine, cls: Class) -> Risk:
    plain = ("torch.nn.", "torch.jit.", "builtins.", "abc.", "typing.")
    bases = [
        base
        for base in cls.foreign_bases
        if not base.endswith(("Module", "Mixin", "PreTrainedModel"))
    ]
    if any("BatchNorm" in base or "Dropout" in base for base in bases):
        return Risk.NONE if "Frozen" in cls.node.name else Risk.KNOWN
    if any(
        base.startswith(("torchvision.", "timm.")) and is_batch_norm_family(base) for base in bases
    ):
        return Risk.KNOWN
    is_abstract = not find_method(machine, cls, "forward") and not any(
        _makes_layers(known) for known in cls.lineage
    )
    return (
        Risk.NONE
        if all(base.startswith(plain) for base in bases) and not is_abstract
        else Risk.UNKNOWN
    )


def _makes_layers(cls: Class) -> bool:
    return bool(re.search(r"\bnn\.[A-Z]\w*\(", cls.scope.source.text_of(cls.node)))


@lru_cache(maxsize=1024)
def _sets_own_mode(node: ast.ClassDef, source: Source) -> bool:
    forwards = [
        item for item in node.body if isinstance(item, ast.FunctionDef) and item.name == "forward"
    ]
    return any(
        re.search(r"^[^#\n]*\.eval\(\)", source.text_of(forward), re.MULTILINE)
        for forward in forwards
    )
