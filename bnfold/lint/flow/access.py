"""Read, call and write attributes and items: `a.b`, `a.b()`, `a[i]`, and assignment targets."""

import ast

from bnfold.lint.flow import containers, effects, results
from bnfold.lint.flow.classes import bind_method, class_constant, find_method
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.methods import call_method
from bnfold.lint.flow.models.construction import call_external_base
from bnfold.lint.flow.models.layers import has_plain_features
from bnfold.lint.flow.modes import MAYBE_EVAL, TRAIN_MODES, Mode
from bnfold.lint.flow.names import bind, file_attribute
from bnfold.lint.flow.operations import alternatives, as_default, join, models_in, name_if_unnamed
from bnfold.lint.flow.trace import FlagWrite
from bnfold.lint.flow.values import (
    ANY_ITEM,
    SYNTHETIC,
    CallSite,
    Class,
    Constant,
    Container,
    Default,
    External,
    LocalFile,
    Object,
    OneOf,
    Risk,
    Super,
    Value,
)
from bnfold.lint.naming import is_model_name


def attribute(interp: Interpreter, owner: Value, name: str, node: ast.expr | ast.stmt) -> Value:
    """The value of `owner.name`, which the code reads at `node`."""
    if isinstance(owner, Object):
        return _attribute_of_object(interp, owner, name, node)
    if isinstance(owner, External):
        return owner if name == "__dict__" else External(f"{owner.name}.{name}")
    if isinstance(owner, LocalFile):
        return file_attribute(interp, owner, name)
    if isinstance(owner, OneOf):
        return join([attribute(interp, value, name, node) for value in owner.values])
    if isinstance(owner, Class):
        method = find_method(interp, owner, name)
        if method:
            return bind_method(method, owner)
        return class_constant(owner, name) or Object()
    return Object(owner.tags)


def _attribute_of_object(
    interp: Interpreter, obj: Object, name: str, node: ast.expr | ast.stmt
) -> Value:
    may_be_module = obj.is_module or obj.cls is None
    if name == "training" and may_be_module:
        return _training_flag(interp, obj)
    if name in obj.attributes:
        # Once the object is built, code that is not in view may change its settings.
        value = obj.attributes[name]
        return value if obj in interp.constructing else as_default(value)
    if obj.cls:
        method = find_method(interp, obj.cls, name)
        if method and any(decorator.endswith("property") for decorator in method.decorators):
            return interp.call(method, CallSite(interp.site(node), [obj], {}))
        found = bind_method(method, obj) if method else class_constant(obj.cls, name)
        if found:
            return found
    if name in ("module", "_orig_mod", "_modules") and may_be_module:
        return obj  # One object stands for a model, its wrappers and its dict of children.
    if obj.tags and name in ("shape", "dtype", "device", "ndim"):
        return results.read_shape(obj.tags)
    if obj.tags and name == "data":
        return results.read_out(obj.tags)
    if name == "features" and has_plain_features(obj):
        if interp.module_being_built:
            obj.risk = Risk.NONE  # The classifier is left behind.
        return effects.new_module(interp, interp.site(node), Risk.NONE, [])
    return obj.member(name)


def _training_flag(interp: Interpreter, model: Object) -> Value:
    """`model.training`. An unset mode reads as True, so that restoring it gives train mode."""
    modes = interp.table.modes(model)
    if modes == {Mode.EVAL}:
        return Constant(False)
    if modes <= TRAIN_MODES or (model.may_be_model and Mode.EVAL not in modes):
        return Constant(True)
    return Object()


def call_attribute(interp: Interpreter, owner: Value, node: ast.Attribute, call: CallSite) -> Value:
    """The result of `owner.name(...)`."""
    name = node.attr
    match owner:
        case Object() if not _has_own_attribute(interp, owner, name):
            return call_method(interp, owner, name, call)
        case OneOf():
            return join([call_attribute(interp, value, node, call) for value in owner.values])
        case Container():
            return containers.call_method(interp, owner, name, call)
        case Super():
            method = find_method(interp, owner.instance.cls or owner.after, name, owner.after)
            if method:
                return interp.call(bind_method(method, owner.instance), call)
            return call_external_base(interp, owner.instance, name, call)
        case External() if name in ("train", "eval", "__init__"):
            instance = call.get(0)  # As in `nn.Module.train(self)`.
            if isinstance(instance, Object) and (name == "__init__" or "Module" in owner.name):
                return call_external_base(interp, instance, name, call.without_first())
        case Class() if not find_method(interp, owner, name):
            return interp.call(External(f"local.{name}"), call)
    return interp.call(attribute(interp, owner, name, node), call)


def _has_own_attribute(interp: Interpreter, obj: Object, name: str) -> bool:
    """Whether `obj.name` is a value that can be called, rather than a library's method."""
    value = obj.attributes.get(name)
    if obj.cls is None:
        is_placeholder = isinstance(value, Object) and value.parent is obj and not value.is_module
        return value is not None and not is_placeholder
    if value or find_method(interp, obj.cls, name):
        return True
    return not obj.is_module and is_model_name(name)


def item(owner: Value, index: Value) -> Value:
    """The value of `owner[index]`."""
    if isinstance(owner, Container):
        return containers.item(owner, index)
    if isinstance(owner, OneOf):
        return join([item(value, index) for value in owner.values])
    if isinstance(owner, External):
        return External(f"{owner.name}.*")  # As in `models.__dict__[name]`.
    if isinstance(owner, Object) and owner.sequence and isinstance(index, Constant):
        return containers.item(Container(owner.sequence), index)
    if isinstance(owner, Object) and owner.unpickled and not owner.is_module:
        return _unnamed_part(owner)
    return element(owner)


def element(owner: Value) -> Value:
    """What iterating over `owner` yields."""
    if isinstance(owner, Container):
        return containers.any_item(owner) if owner.keys is None else Object()
    if isinstance(owner, OneOf):
        return join([element(value) for value in owner.values])
    if isinstance(owner, Default) and isinstance(owner.value, (int, float)):
        return owner  # A list of rates, known by its largest.
    if isinstance(owner, Object) and not owner.tags:
        return owner.member(ANY_ITEM)
    return Object(owner.tags)


def _unnamed_part(whole: Object) -> Object:
    """An entry of a checkpoint or an opaque tuple. It will take the name of its variable."""
    part = Object()
    part.third_party = whole.has_third_party_code
    if whole.unpickled:
        part.set_parent(whole)
    return part


def assign(interp: Interpreter, target: ast.expr, value: Value) -> None:
    match target:
        case ast.Name():
            name_if_unnamed(value, target.id)
            bind(interp, target.id, value)
        case ast.Attribute():
            for owner in alternatives(interp.evaluate(target.value)):
                if isinstance(owner, Object):
                    if target.attr == "training" and isinstance(value, Constant):
                        _write_training_flag(interp, owner, target, value)
                    set_attribute(interp, owner, target.attr, value)
        case ast.Subscript():
            _set_item(interp, interp.evaluate(target.value), interp.evaluate(target.slice), value)
        case ast.Tuple() | ast.List():
            for index, part in enumerate(target.elts):
                assign(interp, part, _unpacked(value, index, len(target.elts)))
        case ast.Starred():
            assign(interp, target.value, value)


def _unpacked(value: Value, index: int, count: int) -> Value:
    """What the target at `index` gets when `value` is unpacked into `count` targets."""
    if isinstance(value, Container) and value.exact and len(value.values) == count:
        return (value.keys or value.values)[index]
    if not isinstance(value, Object) or value.tags:
        return element(value)
    if value.is_module or (value.loaded_at and index == 0):
        return value  # As in `model, optimizer = load(...)`.
    return _unnamed_part(value)


def set_attribute(interp: Interpreter, owner: Object, name: str, value: Value) -> None:
    name_if_unnamed(value, name)
    results.escape(value.tags)
    old = owner.attributes.get(name)
    if isinstance(value, Object) and (value.is_module or value.cls) and value is not old:
        interp.side_effects += 1
    if owner.is_module:
        children = models_in([value])
        if children and owner not in interp.constructing:
            _retire_child(owner, name)
        for child in children:
            effects.add_child(interp, owner, child)
            child.may_be_unused = owner.cls is not None and old is None
        if isinstance(value, Object) and value.origin and not (value.cls or value.is_module):
            value.set_parent(owner)  # It may yet turn out to be a layer.
    # All paths share the attributes, so a write that may be skipped adds to what was there.
    if old and not interp.guards <= interp.guards_of_write.get((owner, name), interp.guards):
        value = join([old, value])
    owner.attributes[name] = value
    interp.guards_of_write[owner, name] = interp.guards


def _retire_child(model: Object, name: str) -> None:
    """A child is being replaced. The new one may reuse its layers, so they may still run."""
    model.root.edits += 1
    if name == "classifier" and has_plain_features(model):
        model.risk = min(model.risk, Risk.POSSIBLE)
    old = model.attributes.get(name)
    if isinstance(old, Object) and old.is_module:
        limits = dict.fromkeys([old, *old.children], Risk.POSSIBLE)
        model.risk_limits = {**model.risk_limits, **limits}


def _set_item(interp: Interpreter, owner: Value, key: Value, value: Value) -> None:
    if isinstance(owner, Container):
        owner.add(value, key)
    if not isinstance(owner, Object):
        return
    results.pass_to_opaque_code(value.tags)
    if owner.is_module:
        owner.sequence = None
        owner.root.edits += 1
    else:
        owner.tags = (owner.tags - {SYNTHETIC}) | value.tags
    for child in models_in([value]):
        owner.attributes[ANY_ITEM] = join([owner.attributes.get(ANY_ITEM, child), child])
        if owner.is_module:
            effects.add_child(interp, owner, child)
        elif owner.root.architecture:  # As in `vgg.classifier[6] = head`.
            effects.add_child(interp, owner.root, child)


def _write_training_flag(
    interp: Interpreter, model: Object, target: ast.Attribute, value: Constant
) -> None:
    """Record `model.training = False`, unless it is the model's own way to keep its mode."""
    function = interp.frames[-1].function
    if model in interp.constructing or (function and function.name in ("train", "eval")):
        return
    # Setting it to True is the usual way to get a detector's losses with BatchNorm frozen.
    if value.value or not model.may_be_model or interp.table.modes(model) & MAYBE_EVAL:
        return
    switches = interp.table.switches(model)
    event = FlagWrite(interp.site(target), model, target.value, interp.stack, switches)
    # The flag does reach the module's own code. But a library's model has layers out of view.
    risks = [interp.table.riskiest(child, skip_eval=False) for child in model.children]
    if model.cls is None and not model.is_layer and model.name != ANY_ITEM:
        risks.append((model.risk, model))
    if risks:
        event.risk, event.risky_module = max(risks, key=lambda pair: pair[0])
        interp.trace.flag_writes.append(event)
    effects.forget_modes(interp, [model])  # What follows is the same mistake.
