"""Combine values, and look inside them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterable, Sequence

from bnfold.lint.flow.values import (
    MADE_UP,
    MAX_ITEMS,
    MAX_OPTIONS,
    Choice,
    Constant,
    Items,
    Thing,
    Usual,
    Value,
    tags_of,
)

_ORDERINGS = {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le}


def named(name: str, argument_of: str | None = None) -> Thing:
    thing = Thing()
    thing.name, thing.argument_of = name, argument_of
    return thing


def christen(value: Value, name: str) -> None:
    if isinstance(value, Thing):
        value.name = value.name or name
    elif isinstance(value, Choice):
        for option in value.options:
            christen(option, name)


def derive(values: Sequence[Value]) -> Thing:
    """The result of computing with `values`. It is made up only if the leading operand is."""
    tags = tags_of(values)
    if (
        MADE_UP in tags
        and MADE_UP not in next(value for value in values if not isinstance(value, Constant)).tags
    ):
        tags -= {MADE_UP}
    return Thing(tags)


def options(value: Value) -> list[Value]:
    return value.options if isinstance(value, Choice) else [value]


def either(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    distinct = list(dict.fromkeys(option for value in values for option in options(value)))
    if len(distinct) <= 1:
        return distinct[0] if distinct else Thing()
    if len(distinct) > MAX_OPTIONS:
        distinct.sort(key=lambda option: not getattr(option, "is_module", False))
        rest = derive(distinct[MAX_OPTIONS - 1 :])
        rest.untraceable = True  # It may stand for models whose mode was set.
        distinct[MAX_OPTIONS - 1 :] = [rest]
    return Choice(distinct, tags_of(values))


def things_in(values: Iterable[Value], depth: int = 3) -> list[Thing]:
    found: list[Thing] = []
    for value in values:
        if isinstance(value, Thing):
            found.append(value)
        elif depth and isinstance(value, Choice | Items):
            found += things_in(
                value.options if isinstance(value, Choice) else value.values, depth - 1
            )
            if len(found) > MAX_ITEMS:
                break
    return found


def truth(value: Value | None) -> bool | None:
    if isinstance(value, Constant):
        return bool(value.value)
    if isinstance(value, Thing) and value.is_optimizer:
        return True
    return None


def soften(value: Value) -> Value:
    """A constant that code which is not in view may have changed."""
    return Usual(value.value) if isinstance(value, Constant) else value


def compare(op: ast.cmpop, left: Value, right: Value) -> Constant | Usual | None:
    wants_same, is_equality = (
        isinstance(op, ast.Eq | ast.Is),
        isinstance(op, ast.Eq | ast.Is | ast.NotEq | ast.IsNot),
    )
    if not (isinstance(left, Constant | Usual) and isinstance(right, Constant | Usual)):
        is_something = isinstance(left, Thing) and (left.is_module or left.is_optimizer)
        is_none_test = is_equality and isinstance(right, Constant) and right.value is None
        return Constant(not wants_same) if is_something and is_none_test else None
    kind = Constant if isinstance(left, Constant) and isinstance(right, Constant) else Usual
    if is_equality:
        return kind((left.value == right.value) == wants_same)
    if (
        type(op) in _ORDERINGS
        and isinstance(left.value, int | float)
        and isinstance(right.value, int | float)
    ):
        return kind(_ORDERINGS[type(op)](left.value, right.value))
    return None
