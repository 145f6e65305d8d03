"""The project's classes in the linter's abstract interpreter: their bases, methods and instances.

An instance is an `Object` whose `__init__` has been interpreted. If it is an `nn.Module`, then each
module that is made meanwhile becomes one of its children. Its `risk` says how surely its own code
depends on the train/eval mode: NONE, POSSIBLE, CERTAIN, or UNKNOWN if that code was not read. The
rules report no wrong mode for a model whose modules all have NONE.

`cls.mro` holds the class and its bases from the project, and `cls.external_bases` the dotted names
of the other bases. A `Partial` is a function with some arguments filled in, and a `CallSite` holds
the evaluated arguments of a call.
"""

import ast
import re

from bnfold.lint.flow import effects
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.layers import is_batch_norm_family
from bnfold.lint.flow.risk import analyze_forward
from bnfold.lint.flow.values import (
    CallSite,
    Class,
    Function,
    Object,
    Partial,
    Risk,
    Text,
    Value,
    alternatives,
    models_in,
)
from bnfold.lint.naming import DRIVERS, last_name, words
from bnfold.lint.source import Site

STANDARD_BASES = ("builtins.", "abc.", "typing.")
_ZOO_PACKAGES = ("torchvision.models.", "timm.models.")
_MODULE_BASES = ("Module", "ModuleClass", "PreTrainedModel")


def linearize(interp: Interpreter, cls: Class) -> list[Class]:
    """The class and those of its bases that the project defines, nearest first."""
    if cls.mro:
        return cls.mro
    cls.mro = [cls]
    for node in cls.node.bases:
        for base in alternatives(interp.evaluate_in(cls.scope, node)):
            if isinstance(base, Class):
                inherited = linearize(interp, base)
                cls.mro = [known for known in cls.mro if known not in inherited] + inherited
                cls.external_bases = list(dict.fromkeys(cls.external_bases + base.external_bases))
            else:
                cls.external_bases.append(getattr(base, "name", ""))
    return cls.mro


def find_method(
    interp: Interpreter, cls: Class, name: str, after: Class | None = None
) -> Function | None:
    """Look a method up. With `after`, start behind that class, as `super()` does."""
    classes = linearize(interp, cls)
    if after:
        classes = classes[classes.index(after) + 1 :] if after in classes else []
    return next((known.methods[name] for known in classes if name in known.methods), None)


def class_attribute(
    interp: Interpreter, owner: Object | Class, name: str, node: ast.expr | ast.stmt
) -> Value | None:
    """The bound method, property or constant that a class or its instance has under this name."""
    cls = owner if isinstance(owner, Class) else owner.cls
    assert cls
    method = find_method(interp, cls, name)
    if method is None:
        return next((known.constants[name] for known in cls.mro if name in known.constants), None)
    if "classmethod" in method.decorators:
        return Partial(method, [cls], {})
    if "staticmethod" in method.decorators or owner is cls:
        return method
    if any(decorator.endswith("property") for decorator in method.decorators):
        return interp.call(method, CallSite(interp.site(node), [owner], {}))
    return Partial(method, [owner], {})


def is_module_class(interp: Interpreter, cls: Class) -> bool:
    has_forward = find_method(interp, cls, "forward") is not None
    bases = [base for base in cls.external_bases if not base.startswith(STANDARD_BASES)]
    if any(base.endswith("Function") for base in bases):
        return False  # An autograd function has a `forward` too.
    for base in bases:
        if base.startswith(("torch.nn.", *_ZOO_PACKAGES)) or base.endswith(_MODULE_BASES):
            return True
    return bool(bases) and has_forward and not drives_a_model(cls)  # `class Net(library.Base)`


def drives_a_model(cls: Class) -> bool:
    """Whether a class runs a model without being one, as a pipeline does."""
    bases = [last_name(base) for base in cls.node.bases]
    return "Module" not in bases and any(words(name) & DRIVERS for name in (cls.name, *bases))


def construct(interp: Interpreter, cls: Class, call: CallSite) -> Object:
    """The result of `cls(...)`.

    The quick first pass over a file skips the `__init__` of an imported module, or of one that is
    built inside another. It sets `skipped_something`, so that a full pass can follow if needed.
    """
    instance = allocate(interp, cls, call.site)
    initializer = find_method(interp, cls, "__init__")
    if instance.is_module:
        # With a library's base class, or models as arguments, its layers may come from outside the
        # project. The project's other models are then no evidence about them.
        instance.third_party = instance.risk is Risk.UNKNOWN or bool(models_in(call.values))
        if interp.is_quick and (cls.scope.source is not interp.source or interp.module_being_built):
            interp.trace.skipped_something = True
            instance.risk = Risk.UNKNOWN
            initialize_external_base(interp, instance, call)
            return instance

    interp.constructing.append(instance)
    if initializer:
        interp.call(initializer, call.with_args([instance, *call.args]))
    else:
        initialize_external_base(interp, instance, call)
    interp.constructing.pop()
    forward = find_method(interp, cls, "forward")
    if instance.is_module and forward and re.search(r"(?m)^[^#\n]*\.eval\(\)", forward.text):
        instance.risk = Risk.NONE  # Its `forward` calls `eval()`, so it sets the mode itself.
        instance.children = ()
    elif instance.is_module:
        analyze_forward(instance, cls)  # This notes which of its children `forward` calls.
    return instance


def allocate(interp: Interpreter, cls: Class, site: Site) -> Object:
    """Make an instance, without running `__init__`."""
    if is_module_class(interp, cls):
        # This is how a message names the layer, if it is the class that depends on the mode.
        layer: Text = [f"`{cls.name}` at ", site]
        if any(base.startswith(_ZOO_PACKAGES) for base in cls.external_bases):
            layer = ["the BatchNorm of ", *layer]
        risk = _inherited_risk(interp, cls)
        instance = effects.new_module(interp, site, risk, children=[], layer=layer)
    else:
        instance = interp.allocate(site)
    instance.cls = cls
    interp.instances[cls] = instance
    return instance


def _inherited_risk(interp: Interpreter, cls: Class) -> Risk:
    """The risk that a module class gets from its external bases, judged by their names."""
    bases = [base for base in cls.external_bases if not base.endswith((*_MODULE_BASES, "Mixin"))]
    if any("BatchNorm" in base or "Dropout" in base for base in bases):
        return Risk.NONE if "Frozen" in cls.name else Risk.CERTAIN  # As in `FrozenBatchNorm2d`.
    if any(base.startswith(_ZOO_PACKAGES) and is_batch_norm_family(base) for base in bases):
        return Risk.CERTAIN
    if not all(base.startswith(("torch.nn.", "torch.jit.", *STANDARD_BASES)) for base in bases):
        return Risk.UNKNOWN
    if find_method(interp, cls, "forward"):
        return Risk.NONE
    # An abstract class with neither `forward` nor layers gets them from a subclass not seen here.
    makes_layers = any(re.search(r"\bnn\.[A-Z]\w*\(", known.text) for known in cls.mro)
    return Risk.NONE if makes_layers else Risk.UNKNOWN


def initialize_external_base(interp: Interpreter, instance: Object, call: CallSite) -> None:
    """Stand in for an `__init__` that is not run.

    A module keeps the models that it is given. Any other class may set their modes.
    """
    models = models_in(call.values)
    if instance.is_module:
        for model in models:
            effects.add_child(interp, instance, model)
        return
    interp.forget_modes(models)  # Their modes are now unknown, which silences the rules.
    if instance.cls and "__init__" not in instance.cls.methods:
        instance.attributes.update(call.kwargs)  # A dataclass.
