"""Pure operations on abstract values: join them, compute with them, and look inside them."""

import ast
import operator
from collections.abc import Iterable, Sequence

from bnfold.lint.flow.values import (
    MAX_ITEMS,
    SYNTHETIC,
    Constant,
    Container,
    Default,
    Known,
    Object,
    OneOf,
    Value,
    tags_of,
)

_MAX_ALTERNATIVES = 8
_ORDERINGS = {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le}


def named_object(name: str) -> Object:
    obj = Object()
    obj.name = name
    return obj


def name_if_unnamed(value: Value, name: str) -> None:
    for obj in alternatives(value):
        if isinstance(obj, Object) and not obj.name:
            obj.name = name


def derive(values: Sequence[Value]) -> Object:
    """The result of computing with `values`. `image + noise` is not synthetic; `noise * 2` is."""
    tags = tags_of(values)
    if SYNTHETIC in tags:
        leading = next(value for value in values if not isinstance(value, Constant))
        if SYNTHETIC not in leading.tags:
            tags -= {SYNTHETIC}
    return Object(tags)


def alternatives(value: Value) -> list[Value]:
    return value.values if isinstance(value, OneOf) else [value]


def join(values: Sequence[Value]) -> Value:
    """A value that may be any of `values`."""
    if len(values) == 1:
        return values[0]
    distinct = list(dict.fromkeys(one for value in values for one in alternatives(value)))
    if not distinct:
        return Object()
    if len(distinct) == 1:
        return distinct[0]
    if len(distinct) > _MAX_ALTERNATIVES:
        # Keep the modules, and let one unknown object stand for the rest.
        distinct.sort(key=lambda value: not getattr(value, "is_module", False))
        rest = derive(distinct[_MAX_ALTERNATIVES - 1 :])
        rest.mode_unknown = True
        distinct[_MAX_ALTERNATIVES - 1 :] = [rest]
    return OneOf(distinct, tags_of(values))


def objects_in(values: Iterable[Value], depth: int = 3) -> list[Object]:
    """The objects among `values`, and inside their containers and alternatives."""
    found: list[Object] = []
    for value in values:
        if isinstance(value, Object):
            found.append(value)
        elif depth and isinstance(value, (OneOf, Container)):
            found += objects_in(value.values, depth - 1)
            if len(found) > MAX_ITEMS:
                break
    return found


def models_in(values: Iterable[Value]) -> list[Object]:
    return [obj for obj in objects_in(values) if obj.may_be_model]


def items_of(value: Value) -> list[Value]:
    """The items of a container. Any other value stands for its own items."""
    return value.values if isinstance(value, Container) else [value]


def truth(value: Value | None) -> bool | None:
    """`bool(value)`, or None if that is not certain."""
    if isinstance(value, Constant):
        return bool(value.value)
    if isinstance(value, Object) and value.is_optimizer:
        return True
    return None


def string_in(value: Value | None) -> str:
    """The string that a constant or a default holds, or else ""."""
    if isinstance(value, Known) and isinstance(value.value, str):
        return value.value
    return ""


def as_default(value: Value) -> Value:
    """Turn a constant into a default, since code that is not in view may have changed it."""
    return Default(value.value) if isinstance(value, Constant) else value


def compare(op: ast.cmpop, left: Value, right: Value) -> Known | None:
    """The outcome of a comparison, or None if it is not known."""
    is_equality = isinstance(op, (ast.Eq, ast.Is, ast.NotEq, ast.IsNot))
    wants_same = isinstance(op, (ast.Eq, ast.Is))
    if isinstance(left, Known) and isinstance(right, Known):
        kind = Constant if type(left) is type(right) is Constant else Default
        if is_equality:
            return kind((left.value == right.value) == wants_same)
        ordering = _ORDERINGS.get(type(op))
        numbers = (int, float)
        if ordering and isinstance(left.value, numbers) and isinstance(right.value, numbers):
            return kind(ordering(left.value, right.value))
    is_none_test = is_equality and isinstance(right, Constant) and right.value is None
    if is_none_test and isinstance(left, Object) and (left.is_module or left.is_optimizer):
        return Constant(not wants_same)
    return None
