"""Items and methods of the lists, tuples and dicts whose contents are in view."""

from contextlib import suppress

from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.operations import as_default, derive, items_of, join, truth
from bnfold.lint.flow.values import ANY_ITEM, NONE, CallSite, Constant, Container, Object, Value


def call_method(interp: Interpreter, items: Container, name: str, call: CallSite) -> Value:
    if name in ("append", "add", "insert") and call.args:
        items.add(_narrow_by_type(interp, call.args[-1]))
        return NONE
    if name in ("extend", "update"):
        for value in [value for argument in call.values for value in items_of(argument)]:
            items.add(value)
        return NONE
    if name == "items" and items.keys is not None:
        pairs = zip(items.keys, items.values, strict=True)
        return Container([Container(pair) for pair in pairs], exact=items.exact)
    if name == "values":
        return Container(items.values, exact=items.exact)
    if name in ("get", "pop"):
        return item(items, call.get(0) or Object())
    if name not in ("keys", "index", "count"):
        items.exact = False
    return derive([items])


def _narrow_by_type(interp: Interpreter, value: Value) -> Value:
    """A layer that is collected under `if isinstance(...)` no longer stands for all the layers."""
    if not isinstance(value, Object) or value.name != ANY_ITEM or not value.root.is_module:
        return value
    if any(holds and text.startswith(("isinstance(", "type(")) for text, holds in interp.guards):
        return value.member(ANY_ITEM)  # A part of a layer, whose risk is not known.
    return value


def item(items: Container, index: Value) -> Value:
    """The value of `items[index]`."""
    if not isinstance(index, Constant):
        return any_item(items)
    if items.keys is not None:
        for key, value in zip(reversed(items.keys), reversed(items.values), strict=True):
            if isinstance(key, Constant) and key.value == index.value:
                return as_default(value)
    elif items.exact and isinstance(index.value, int):
        with suppress(IndexError):
            return items.values[index.value]
    return any_item(items)


def any_item(items: Container) -> Value:
    """A value for all the items. Constants are left out: they are seldom all that it will hold."""
    found = [value for value in items.values if not isinstance(value, Constant)]
    if found:
        return join(found)
    if items.exact and items.values and not any(map(truth, items.values)):
        return as_default(items.values[0])  # Dropout rates that are all zero.
    return Object(items.tags)
