"""Read and write variables, attributes and items in the linter's abstract interpreter.

The values are abstract. A `Constant` is certain, and a `Default` is a constant that a user may
change. A `Container` is a list or dict whose contents are known, and `OneOf` holds the values of
several paths. `External` is a dotted name from a library, and `LocalFile` a module of the project.
Anything else is an `Object`, whose `tags` say which forward calls it was computed from. It has a
`cls` only if the project defines its class. Its member named `ANY_ITEM` stands for all its items.

Storing a model on a module makes it a child. A child's `call_chance`, from `Risk.NONE` up to
`Risk.CERTAIN`, says how surely the module calls it. That decides whether its BatchNorm or dropout
counts when the module runs in the wrong mode.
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
    DUMMY_DATA,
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
    known_truth,
    models_in,
    one_of,
    string_in,
)


def attribute(interp: Interpreter, owner: Value, name: str, node: ast.expr | ast.stmt) -> Value:
    """The value of `owner.name`, which the code reads at `node`."""
    if isinstance(owner, Object):
        return _attribute_of_object(interp, owner, name, node)
    if name == "__dict__":
        return owner  # `models.__dict__[name]` is then treated as `models[name]`.
    if isinstance(owner, External):
        return External(f"{owner.name}.{name}")
    if isinstance(owner, LocalFile):
        return file_attribute(interp, owner, name)
    if isinstance(owner, OneOf):
        return one_of([attribute(interp, value, name, node) for value in owner.values])
    if isinstance(owner, Class):  # "local." marks a name of the project whose code was not found.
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
        if obj in interp.constructing:  # Its `__init__` is running, so a constant is still certain.
            return value
        if interp.module_being_built and value in obj.children:
            # After `self.body = vgg.features`, the module calls only that part, and not all `vgg`.
            obj.call_chance = Risk.NONE
        return as_default(value)  # Once it is built, code out of view may change its settings.
    found = class_attribute(interp, obj, name, node) if obj.cls else None
    if found:
        return found
    if name in ("module", "_orig_mod", "_modules") and may_be_module:
        return obj  # One object stands for a model, its wrappers and its dict of children.
    # Note how a model's result is used. A call that only shows a shape may run in either mode.
    if obj.tags and name in ("shape", "dtype", "device", "ndim"):
        return trace.note_shape_read(obj.tags)
    if obj.tags and name == "data":
        return trace.note_became_numbers(obj.tags)
    return obj.member(name)


def _training_flag(interp: Interpreter, model: Object) -> Value:
    """The value of `model.training`.

    For a model whose mode is not known it is True, so that the usual `was = model.training`, then
    `model.eval()`, then `model.train(was)` does not seem to leave eval mode behind.
    """
    modes = interp.mode_table.modes(model)
    if modes == {Mode.EVAL}:
        return Constant(False)
    if modes <= TRAIN_MODES or (model.may_be_model and Mode.EVAL not in modes):
        return Constant(True)
    return Object()


def item(interp: Interpreter, owner: Value, index: Value) -> Value:
    """The value of `owner[index]`, or of `getattr(owner, index)` for a Python module."""
    if isinstance(owner, OneOf):
        return one_of([item(interp, value, index) for value in owner.values])
    if isinstance(owner, External):
        return External(f"{owner.name}.*")  # "*" is any name, as in `models.__dict__[name]`.
    if isinstance(owner, LocalFile):
        return _pick_from_file(interp, owner, index)
    if isinstance(owner, Container):
        return _item_of_container(owner, index)
    if isinstance(owner, Object) and owner.ordered_children and isinstance(index, Constant):
        return _item_of_container(owner.ordered_children, index)
    if isinstance(owner, Object) and owner.unpickled_from is not None and not owner.is_module:
        return _unnamed_part(owner)  # `torch.load(path)["model"]`
    return loop_item(owner)


def _pick_from_file(interp: Interpreter, file: LocalFile, name: Value) -> Value:
    """`models.__dict__[args.arch]`, where `models` is a file of the project."""
    picked = file_attribute(interp, file, string_in(name)) if string_in(name) else None
    if picked is None or (isinstance(picked, External) and picked.name.startswith("local.")):
        return External("local.*")  # Some model of the project, but it is not known which.
    if isinstance(name, Constant):
        return picked
    return one_of([picked, External("others.*")])  # The default, or any other, unknown model.


def _item_of_container(items: Container, index: Value) -> Value:
    if isinstance(index, Constant) and items.keys is not None:
        for key, value in zip(reversed(items.keys), reversed(items.values), strict=True):
            if isinstance(key, Constant) and key.value == index.value:
                return as_default(value)
    elif isinstance(index, Constant) and items.is_complete and isinstance(index.value, int):
        with suppress(IndexError):
            return items.values[index.value]
    # The index is unknown, so any item may be meant. Constants such as a placeholder None are left
    # out, since they would make tests of the item seem decided.
    found = [value for value in items.values if not isinstance(value, Constant)]
    if items.is_complete and items.values and not found and not any(map(known_truth, items.values)):
        return as_default(items.values[0])  # `[0.0, 0.0][i]`: the dropout rates are all zero.
    return one_of(found)


def loop_item(owner: Value) -> Value:
    """What iterating over `owner` yields."""
    if isinstance(owner, Container):
        return _item_of_container(owner, Object()) if owner.keys is None else Object()
    if isinstance(owner, OneOf):
        return one_of([loop_item(value) for value in owner.values])
    if isinstance(owner, Default) and isinstance(owner.value, (int, float)):
        return owner  # `linspace(0, rate)` is kept as just its largest dropout rate.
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
    """Name an object after its first variable, since a name like `net` suggests a model."""
    for obj in alternatives(value):
        if isinstance(obj, Object) and not obj.name:
            obj.name = name


def bind(interp: Interpreter, name: str, value: Value) -> None:
    name_if_unnamed(value, name)
    scope = interp.scope
    home = scope.declared.get(name, scope)  # Another scope, after `global` or `nonlocal`.
    home.names[name] = value


def assign(interp: Interpreter, target: ast.expr, value: Value) -> None:
    match target:
        case ast.Name():
            bind(interp, target.id, value)
        case ast.Attribute():
            for owner in alternatives(interp.evaluate(target.value)):
                if isinstance(owner, Object):
                    if target.attr == "training" and known_truth(value) is False:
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
        return one_of([_unpacked(one, index, count) for one in value.values])
    if isinstance(value, Container) and value.is_complete and len(value.values) == count:
        return (value.keys or value.values)[index]
    if not isinstance(value, Object) or value.tags:
        return loop_item(value)
    if value.is_module or (value.own_load_site and index == 0):
        return value  # `model, optimizer = load(model)`: an unread loader gives the model back.
    return _unnamed_part(value)


def set_attribute(interp: Interpreter, owner: Object, name: str, value: Value) -> None:
    name_if_unnamed(value, name)
    trace.note_escape(value.tags)  # Other code may call `backward()` on a stored result.
    old = owner.attributes.get(name)
    children = models_in([value]) if owner.is_module else []
    for child in children:
        effects.add_child(interp, owner, child)
    # `net.fc = nn.Linear(...)` on a finished model.
    if children and owner not in interp.constructing:
        owner.root.child_edits += 1  # A rule looks for outputs compared before and after this.
        if isinstance(old, Object) and old not in children:
            # The old child is gone, but the new one may wrap it, so its layers may still run.
            for replaced in (old, *old.children):
                replaced.call_chance = min(replaced.call_chance, Risk.POSSIBLE)
        elif old is None and owner.cls:
            for child in children:  # The class's `forward` does not know this name.
                child.call_chance = Risk.POSSIBLE
    if owner.is_module and isinstance(value, Object) and value.created_at and not value.cls:
        effects.set_parent(value, owner)  # `self.act = make_act()` may yet prove to be a layer.
    # All paths share the attributes. So a write under a condition, of which `interp.guards` holds
    # those in force, adds a possible value and does not replace the old one.
    owner.attributes[name] = one_of([old, value]) if old and interp.guards else value


def _set_item(interp: Interpreter, owner: Value, key: Value, value: Value) -> None:
    if isinstance(owner, Container):
        owner.add(value, key)
    if not isinstance(owner, Object):
        return
    trace.note_opaque_use(value.tags)
    if owner.is_module:
        owner.ordered_children = None  # `net[0] = layer`, after which the order is not known.
        owner.root.child_edits += 1
    else:  # A buffer from `torch.zeros` is no longer dummy data once it is filled.
        owner.tags = (owner.tags - {DUMMY_DATA}) | value.tags
    for child in models_in([value]):
        owner.attributes[ANY_ITEM] = one_of([owner.attributes.get(ANY_ITEM, child), child])
        if owner.is_module:
            effects.add_child(interp, owner, child)
        elif owner.root.architecture:  # A part of a library's model: `net.classifier[1] = head`.
            effects.add_child(interp, owner.root, child)
