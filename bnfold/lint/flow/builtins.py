"""The builtin functions through which a model can pass, such as `zip` and `getattr`."""

from bnfold.lint.flow import effects
from bnfold.lint.flow.access import attribute, element, item, set_attribute
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.names import pick_from_file
from bnfold.lint.flow.operations import join, models_in, string_in
from bnfold.lint.flow.values import (
    ANY_ITEM,
    NONE,
    CallSite,
    Constant,
    Container,
    External,
    LocalFile,
    Object,
    Super,
    Value,
)


def call_builtin(interp: Interpreter, name: str, call: CallSite) -> Value | None:
    """The result of a builtin, or None if this call needs no rule of its own."""
    match name, call.args:
        case "super", _:
            return _super(interp)
        case "dict" | "OrderedDict", []:
            return Container(call.values, [Constant(key) for key in call.kwargs])
        case "list", []:
            return Container([])
        case "OrderedDict", [Container() as items]:
            return Container(items.values, items.keys, items.exact and not items.keys)
        case "list" | "tuple" | "reversed" | "sorted" | "iter", [Container() as items]:
            return Container(items.values, exact=items.exact and not items.keys)
        case "enumerate", [items, *_]:
            return Container([Container([Object(), element(items)])], exact=False)
        case "zip", [_, *_]:
            return Container([Container([element(items) for items in call.args])], exact=False)
        case "map", [function, items, *_]:
            result = interp.call(function, CallSite(call.site, [element(items)], {}))
            return Container([result], exact=False)
        case "isinstance", [Object(is_module=True), External(name="torch.nn.Module")]:
            return Constant(True)
        case "getattr", [owner, key, *_]:
            return _getattr(interp, owner, key, call)
        case "setattr", [Object() as owner, key, value]:
            set_attribute(interp, owner, string_in(key) or ANY_ITEM, value)
            return NONE
    return None


def _getattr(interp: Interpreter, owner: Value, key: Value, call: CallSite) -> Value:
    if isinstance(key, Constant) and isinstance(key.value, str):
        if key.value in ("train", "eval"):
            effects.forget_modes(interp, models_in([owner]))
        return attribute(interp, owner, key.value, call.site.node)
    if isinstance(owner, LocalFile):
        return pick_from_file(interp, owner, key)
    if isinstance(owner, Object) and owner.cls:
        return join(models_in(owner.attributes.values()))  # Only these could matter.
    return item(owner, key)


def _super(interp: Interpreter) -> Value:
    function = interp.frames[-1].function
    if function and function.owner and function.node.args.args:
        instance = interp.scope.names.get(function.node.args.args[0].arg)
        if isinstance(instance, Object):
            return Super(instance, function.owner)
    return Object()
