"""Build instances of the user's classes, and judge whether their own code depends on the mode."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from bnfold.lint.flow import effects
from bnfold.lint.flow.library import call_unseen
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.methods import call_method, call_thing
from bnfold.lint.flow.names import find_method, is_module_class, lineage
from bnfold.lint.flow.values import NONE, Call, Class, Constant, Risk, Thing, Value
from bnfold.lint.source import Site, Source
from bnfold.lint.vocabulary import words


def construct(machine: Machine, cls: Class, call: Call) -> Thing:
    instance = allocate(machine, cls, call.site)
    machine.building.append(instance)
    if initializer := find_method(machine, cls, "__init__"):
        machine.call(initializer, call.after([instance]))
    else:
        initialize_foreign_base(machine, instance, call)
    machine.building.pop()
    if instance.is_module and any(_sets_own_mode(known.node, known.scope.source) for known in cls.lineage):
        instance.risk, instance.parts = Risk.NONE, ()
    elif instance.is_module and find_method(machine, cls, "forward"):
        _drop_unused_layers(instance, cls)
        if _only_drops_at_rate_zero(instance, cls):
            instance.risk = Risk.NONE
    return instance


def _only_drops_at_rate_zero(model: Thing, cls: Class) -> bool:
    """Whether the only dropout has rate 0, as `F.dropout(x, self.rate, self.training)` often does by default."""
    reads = [line for known in cls.lineage for line in _mode_reads(known.node, known.scope.source)]
    rates = [re.search(r"dropout\(.*?, *(?:p *= *)?self\.(\w+) *,", line) for line in reads]
    values = [model.attributes.get(rate[1]) if rate else None for rate in rates]
    return bool(values) and all(isinstance(value, Constant) and value.value == 0 for value in values)


def _drop_unused_layers(model: Thing, cls: Class) -> None:
    """Forget layers that `__init__` builds and nothing uses. Dropout often stays after its use is deleted."""
    layers = {name: part for name, part in model.attributes.items() if part in model.parts}
    risky = {name: part for name, part in layers.items() if isinstance(part, Thing) and part.risk is Risk.KNOWN}
    if not risky or not all(base.endswith("Module") for base in cls.foreign_bases):
        return
    code = re.sub(r"#.*", "", "\n".join(known.scope.source.text_of(known.node) for known in cls.lineage))
    if not re.search(r"getattr|children\(|_modules", code):
        unused = [part for name, part in risky.items() if part.is_layer and code.count(f".{name}") == 1]
        model.parts = [part for part in model.parts if part not in unused]


def allocate(machine: Machine, cls: Class, site: Site) -> Thing:
    if is_module_class(machine, cls):
        instance = effects.new_module(machine, site, _own_risk(machine, cls), [])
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
        return call_thing(machine, instance, call) if instance.is_module else call_unseen(machine, name, call)
    return call_method(machine, instance, name, call)


def _own_risk(machine: Machine, cls: Class) -> Risk:
    if any(_mode_reads(known.node, known.scope.source) for known in lineage(machine, cls)):
        is_rate_layer = words(cls.node.name) & {"drop", "stochastic"}
        return Risk.UNKNOWN if is_rate_layer else Risk.KNOWN
    plain = ("torch.nn.", "torch.jit.", "builtins.", "abc.", "typing.")
    bases = [base for base in cls.foreign_bases if not base.endswith(("Module", "Mixin", "PreTrainedModel"))]
    if any("BatchNorm" in base or "Dropout" in base for base in bases):
        return Risk.NONE if "Frozen" in cls.node.name else Risk.KNOWN
    is_abstract = not find_method(machine, cls, "forward") and not any(_makes_layers(known) for known in cls.lineage)
    return Risk.NONE if all(base.startswith(plain) for base in bases) and not is_abstract else Risk.UNKNOWN


def _makes_layers(cls: Class) -> bool:
    return bool(re.search(r"\bnn\.[A-Z]\w*\(", cls.scope.source.text_of(cls.node)))


@lru_cache(maxsize=1024)
def _mode_reads(node: ast.ClassDef, source: Source) -> list[str]:
    """The reads of the mode that affect results. Saving it, or guarding gradient checkpointing, does not."""
    lines = [line.partition("#")[0] for line in source.text_of(node).split("\n") if "self.training" in line]
    harmless = re.compile(r"checkpoint|^\s*[\w.]+\s*=\s*self\.training\s*$|self\.training\s*=[^=]")
    return [line for line in lines if re.search(r"self\.training\b", line) and not harmless.search(line)]


@lru_cache(maxsize=1024)
def _sets_own_mode(node: ast.ClassDef, source: Source) -> bool:
    forwards = [item for item in node.body if isinstance(item, ast.FunctionDef) and item.name == "forward"]
    return any(re.search(r"^[^#\n]*\.eval\(\)", source.text_of(forward), re.MULTILINE) for forward in forwards)
