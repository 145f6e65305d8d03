"""Read and write variables, attributes and items in the linter's interpreter: `a.b`, `a[i]`.

The values are those of values.py. A `Container` is a list or dict whose contents are in view, and
a `OneOf` holds the values of several paths. For an `Object`, whose contents are not in view, one
member named `ANY_ITEM` stands for all items. Storing a model on a module makes it a child.
"""

import ast
from contextlib import suppress

from bnfold.lint.flow import effects, trace
from bnfold.lint.flow.classes import class_attribute
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import TRAIN_MODES, Mode
from bnfold.lint.flow.names import file_attribute
from bnfold.lint.flow.values import (
    ANY_ITEM,
    SYNTHETIC,
    Class,
    Constant,
    Container,
    Default,
    External,
    LocalFile,
    Object,
    OneOf,
    Risk,
    Value,
    alternatives,
    as_default,
    join,
    models_in,
    string_in,
    truth,
)


def attribute(interp: Interpreter, owner: Value, name: str, node: ast.expr | ast.stmt) -> Value:
    """The value of `owner.name`, which the code reads at `node`."""
    if isinstance(owner, Object):
        return _attribute_of_object(interp, owner, name, node)
    if name == "__dict__":
        return owner
    if isinstance(owner, External):
        return External(f"{owner.name}.{name}")
    if isinstance(owner, LocalFile):
        return file_attribute(interp, owner, name)
    if isinstance(owner, OneOf):
        return join([attribute(interp, value, name, node) for value in owner.values])
    if isinstance(owner, Class):
        return class_attribute(interp, owner, name, node) or External(f"local.{name}")
    return Object(owner.tags)


def _attribute_of_object(
    interp: Interpreter, obj: Object, name: str, node: ast.expr | ast.stmt
) -> Value:
    may_be_module = obj.is_module or obj.cls is None
    if name == "training" and may_be_module:
        return _training_flag(interp, obj)
    if name in obj.attributes:
        value = obj.attributes[name]
        if obj in interp.constructing:
            return value
        if interp.module_being_built and value in obj.children:
            obj.reach = Risk.NONE  # As in `self.body = vgg.features`: the rest is left behind.
        return as_default(value)  # Once it is built, code out of view may change its settings.
    found = class_attribute(interp, obj, name, node) if obj.cls else None
    if found:
        return found
    if name in ("module", "_orig_mod", "_modules") and may_be_module:
        return obj  # One object stands for a model, its wrappers and its dict of children.
    if obj.tags and name in ("shape", "dtype", "device", "ndim"):
        return trace.read_shape(obj.tags)
    if obj.tags and name == "data":
        return trace.read_out(obj.tags)
    return obj.member(name)


def _training_flag(interp: Interpreter, model: Object) -> Value:
    """`model.training`. An unset mode reads as True, so that restoring it gives train mode."""
    modes = interp.table.modes(model)
    if modes == {Mode.EVAL}:
        return Constant(False)
    if modes <= TRAIN_MODES or (model.may_be_model and Mode.EVAL not in modes):
        return Constant(True)
    return Object()


def item(interp: Interpreter, owner: Value, index: Value) -> Value:
    """The value of `owner[index]`, or of `getattr(owner, index)` for a Python module."""
    if isinstance(owner, OneOf):
        return join([item(interp, value, index) for value in owner.values])
    if isinstance(owner, External):
        return External(f"{owner.name}.*")  # As in `models.__dict__[name]`.
    if isinstance(owner, LocalFile):
        return _pick_from_file(interp, owner, index)
    if isinstance(owner, Container):
        return _item_of_container(owner, index)
    if isinstance(owner, Object) and owner.sequence and isinstance(index, Constant):
        return _item_of_container(owner.sequence, index)
    if isinstance(owner, Object) and owner.unpickled_from is not None and not owner.is_module:
        return _unnamed_part(owner)
    return element(owner)


def _pick_from_file(interp: Interpreter, file: LocalFile, name: Value) -> Value:
    """`models.__dict__[args.arch]`. The option's default is in view, and other choices are not."""
    picked = file_attribute(interp, file, string_in(name)) if string_in(name) else None
    if picked is None or (isinstance(picked, External) and picked.name.startswith("local.")):
        return External("local.*")
    return picked if isinstance(name, Constant) else join([picked, External("others.*")])


def _item_of_container(items: Container, index: Value) -> Value:
    if isinstance(index, Constant) and items.keys is not None:
        for key, value in zip(reversed(items.keys), reversed(items.values), strict=True):
            if isinstance(key, Constant) and key.value == index.value:
                return as_default(value)
    elif isinstance(index, Constant) and items.exact and isinstance(index.value, int):
        with suppress(IndexError):
            return items.values[index.value]
    # Any item may be meant. Constants are left out: they are seldom all that it will hold.
    found = [value for value in items.values if not isinstance(value, Constant)]
    if items.exact and items.values and not found and not any(map(truth, items.values)):
        return as_default(items.values[0])  # Dropout rates that are all zero.
    return join(found)


def element(owner: Value) -> Value:
    """What iterating over `owner` yields."""
    if isinstance(owner, Container):
        return _item_of_container(owner, Object()) if owner.keys is None else Object()
    if isinstance(owner, OneOf):
        return join([element(value) for value in owner.values])
    if isinstance(owner, Default) and isinstance(owner.value, (int, float)):
        return owner  # A list of rates, known by its largest.
    if isinstance(owner, Object) and not owner.tags:
        return owner.member(ANY_ITEM)
    return Object(owner.tags)


def _unnamed_part(whole: Object) -> Object:
    """An entry of a checkpoint or an unknown tuple. It will take the name of its variable."""
    part = Object()
    part.third_party = whole.has_third_party_code
    if whole.unpickled_from is not None:
        part.parent = whole
    return part


def name_if_unnamed(value: Value, name: str) -> None:
    for obj in alternatives(value):
        if isinstance(obj, Object) and not obj.name:
            obj.name = name


def bind(interp: Interpreter, name: str, value: Value) -> None:
    name_if_unnamed(value, name)
    scope = interp.scope
    scope.declared.get(name, scope).names[name] = value


def assign(interp: Interpreter, target: ast.expr, value: Value) -> None:
    match target:
        case ast.Name():
            bind(interp, target.id, value)
        case ast.Attribute():
            for owner in alternatives(interp.evaluate(target.value)):
                if isinstance(owner, Object):
                    if target.attr == "training" and truth(value) is False:
                        effects.clear_training_flag(interp, owner, target)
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
    if isinstance(value, OneOf):
        return join([_unpacked(one, index, count) for one in value.values])
    if isinstance(value, Container) and value.exact and len(value.values) == count:
        return (value.keys or value.values)[index]
    if not isinstance(value, Object) or value.tags:
        return element(value)
    if value.is_module or (value.loaded_at and index == 0):
        return value  # As in `model, optimizer = load(...)`.
    return _unnamed_part(value)


def set_attribute(interp: Interpreter, owner: Object, name: str, value: Value) -> None:
    name_if_unnamed(value, name)
    trace.escape(value.tags)
    old = owner.attributes.get(name)
    children = models_in([value]) if owner.is_module else []
    for child in children:
        effects.add_child(interp, owner, child)
    if children and owner not in interp.constructing:
        owner.root.edits += 1
        if isinstance(old, Object) and old not in children:
            for replaced in (old, *old.children):  # The new child may reuse its layers.
                replaced.reach = min(replaced.reach, Risk.POSSIBLE)
        elif old is None and owner.cls:
            for child in children:  # The class's `forward` does not know this name.
                child.reach = Risk.POSSIBLE
    if owner.is_module and isinstance(value, Object) and value.origin and not value.cls:
        effects.set_parent(value, owner)  # It may yet turn out to be a layer.
    # All paths share the attributes, so a write that may be skipped adds to what was there.
    owner.attributes[name] = join([old, value]) if old and interp.guards else value


def _set_item(interp: Interpreter, owner: Value, key: Value, value: Value) -> None:
    if isinstance(owner, Container):
        owner.add(value, key)
    if not isinstance(owner, Object):
        return
    trace.pass_to_unread_code(value.tags)
    if owner.is_module:
        owner.sequence = None
        owner.root.edits += 1
    else:
        owner.tags = (owner.tags - {SYNTHETIC}) | value.tags
    for child in models_in([value]):
        owner.attributes[ANY_ITEM] = join([owner.attributes.get(ANY_ITEM, child), child])
        if owner.is_module:
            effects.add_child(interp, owner, child)
        elif owner.root.architecture:  # As in `mobilenet.classifier[1] = head`.
            effects.add_child(interp, owner.root, child)
