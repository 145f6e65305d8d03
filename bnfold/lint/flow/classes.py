"""The project's classes: their bases, their methods, and whether they are modules."""

from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.operations import alternatives
from bnfold.lint.flow.values import Class, Default, Function, Object, Partial, Value
from bnfold.lint.naming import last_name, word_set, words

STANDARD_BASES = ("builtins.", "abc.", "typing.")
_MODULE_PACKAGES = ("torch.nn.", "torchvision.models.", "timm.models.")
_MODULE_BASES = ("Module", "ModuleClass", "PreTrainedModel")
_DRIVERS = word_set(
    "pipeline predictor trainer tester evaluator runner solver engine handler service inferencer"
)


def linearize(interp: Interpreter, cls: Class) -> list[Class]:
    """The class and those of its bases that are on disk, nearest first."""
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
    for known in classes:
        if name in known.methods:
            return known.methods[name]
    return None


def bind_method(method: Function, owner: Object | Class) -> Value:
    """`owner.method`, with the first argument that Python would supply."""
    if "classmethod" in method.decorators:
        return Partial(method, [getattr(owner, "cls", None) or owner], {})
    if "staticmethod" in method.decorators or isinstance(owner, Class):
        return method
    return Partial(method, [owner], {})


def class_constant(cls: Class, name: str) -> Default | None:
    """A constant in the body of a class, such as the default of a dataclass's field."""
    for known in cls.mro:
        if name in known.constants:
            return Default(known.constants[name])
    return None


def is_module_class(interp: Interpreter, cls: Class) -> bool:
    has_forward = find_method(interp, cls, "forward") is not None
    bases = [base for base in cls.external_bases if not base.startswith(STANDARD_BASES)]
    if any(base.endswith("Function") for base in bases):
        return False  # An autograd function has a `forward` too.
    if any(base.startswith(_MODULE_PACKAGES) or base.endswith(_MODULE_BASES) for base in bases):
        return True
    return bool(bases) and has_forward and not drives_a_model(cls)


def drives_a_model(cls: Class) -> bool:
    """Whether a class runs a model without being one, as a pipeline does."""
    bases = [last_name(base) for base in cls.node.bases]
    return "Module" not in bases and any(words(name) & _DRIVERS for name in (cls.name, *bases))
