"""Build an instance of one of the project's classes, by running its `__init__`.

Each module that is made while a module's `__init__` runs becomes one of its children.
"""

import re

from bnfold.lint import prefilter
from bnfold.lint.flow import effects
from bnfold.lint.flow.classes import STANDARD_BASES, find_method, is_module_class
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.methods import call_method, call_object
from bnfold.lint.flow.models.forward import analyze_forward
from bnfold.lint.flow.models.layers import is_batch_norm_family
from bnfold.lint.flow.operations import models_in, objects_in
from bnfold.lint.flow.values import NONE, CallSite, Class, Object, Risk, Value
from bnfold.lint.source import Site

_ZOO_PACKAGES = ("torchvision.", "timm.")
_BASES_WITHOUT_LAYERS = ("Module", "Mixin", "PreTrainedModel")


def construct(interp: Interpreter, cls: Class, call: CallSite) -> Object:
    instance = allocate(interp, cls, call.site)
    is_imported = cls.scope.source is not interp.source
    if instance.is_module:
        instance.third_party = instance.risk is Risk.UNKNOWN or bool(models_in(call.values))
        if interp.is_quick and (is_imported or interp.module_being_built):
            interp.trace.is_partial = True
            instance.risk = Risk.UNKNOWN
            _initialize_external_base(interp, instance, call)
            return instance
    elif is_imported and _is_bookkeeping(interp, cls, call):
        return instance

    interp.constructing.append(instance)
    initializer = find_method(interp, cls, "__init__")
    if initializer:
        interp.call(initializer, call.with_first(instance))
    else:
        _initialize_external_base(interp, instance, call)
    interp.constructing.pop()
    if instance.is_module and _forward_calls_eval(cls):
        instance.risk = Risk.NONE
        instance.children = ()
    elif instance.is_module:
        analyze_forward(instance, cls)
    return instance


def _is_bookkeeping(interp: Interpreter, cls: Class, call: CallSite) -> bool:
    """Whether this is a meter or a timer that is made in a loop, and not worth following."""
    if not interp.loops or interp.constructing:
        return False
    if any(obj.cls or obj.tags or obj.may_be_model for obj in objects_in(call.values)):
        return False
    return not any(prefilter.may_make_a_model(known.text) for known in cls.mro)


def _forward_calls_eval(cls: Class) -> bool:
    texts = [known.methods["forward"].text for known in cls.mro if "forward" in known.methods]
    return any(re.search(r"(?m)^[^#\n]*\.eval\(\)", text) for text in texts if ".eval(" in text)


def allocate(interp: Interpreter, cls: Class, site: Site) -> Object:
    """Make an instance, without running `__init__`."""
    if is_module_class(interp, cls):
        layer = f"`{cls.name}`"
        if any(base.startswith(_ZOO_PACKAGES) for base in cls.external_bases):
            layer = f"the BatchNorm of {layer}"
        instance = effects.new_module(interp, site, _inherited_risk(interp, cls), [], layer)
    else:
        instance = Object()
        instance.origin = site
        interp.allocated.append(instance)
    instance.cls = cls
    interp.instances[cls] = instance
    return instance


def _inherited_risk(interp: Interpreter, cls: Class) -> Risk:
    """The risk that a module class gets from those of its bases that are not on disk."""
    bases = [base for base in cls.external_bases if not base.endswith(_BASES_WITHOUT_LAYERS)]
    if any("BatchNorm" in base or "Dropout" in base for base in bases):
        return Risk.NONE if "Frozen" in cls.name else Risk.KNOWN
    if any(base.startswith(_ZOO_PACKAGES) and is_batch_norm_family(base) for base in bases):
        return Risk.KNOWN
    if not all(base.startswith(("torch.nn.", "torch.jit.", *STANDARD_BASES)) for base in bases):
        return Risk.UNKNOWN
    if find_method(interp, cls, "forward"):
        return Risk.NONE
    makes_layers = any(re.search(r"\bnn\.[A-Z]\w*\(", known.text) for known in cls.mro)
    return Risk.NONE if makes_layers else Risk.UNKNOWN  # Else a subclass will add the layers.


def call_external_base(interp: Interpreter, instance: Object, name: str, call: CallSite) -> Value:
    """`super().name(...)`, where the base class is not on disk."""
    if name == "__init__":
        _initialize_external_base(interp, instance, call)
        return NONE
    if name == "__call__" and instance.is_module:
        return call_object(interp, instance, call)
    return call_method(interp, instance, name, call)


def _initialize_external_base(interp: Interpreter, instance: Object, call: CallSite) -> None:
    """A module keeps the models that it is given. Any other class may set their modes."""
    models = models_in(call.values)
    if instance.is_module:
        for model in models:
            effects.add_child(interp, instance, model)
        return
    effects.forget_modes(interp, models)
    if instance.cls and "__init__" not in instance.cls.methods:
        instance.attributes.update(call.kwargs)  # A dataclass.
