"""Command-line options and class-level settings. Their defaults say which layers a usual run builds."""

from __future__ import annotations

import ast

from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.values import Class, Risk, Thing, Usual, Value


def note_option(machine: Machine, call: ast.Call) -> None:
    """Keep the default that an `add_argument` call gives."""
    flags = [
        arg.value
        for arg in call.args
        if isinstance(arg, ast.Constant) and isinstance(arg.value, str)
    ]
    named = {k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)}
    name = named.get("dest") or max(flags, key=len, default="").lstrip("-").replace("-", "_")
    if named.get("default") is not None:
        machine.option_defaults[str(name)] = named["default"]
    elif named.get("action") in ("store_true", "store_false"):
        machine.option_defaults[str(name)] = named["action"] == "store_false"
    # A `store_true` flag whose default is True gives the same value whether it is passed or not.
    if (named.get("action"), named.get("default")) not in (
        ("store_true", True),
        ("store_false", False),
    ):
        machine.changeable_options.add(str(name))


def parsed_options(machine: Machine) -> Thing:
    parsed = Thing()
    for name, default in machine.option_defaults.items():
        option = parsed.attributes[name] = Usual(default)
        option.name, option.parent = name, parsed
        option.is_fixed = name not in machine.changeable_options
    return parsed


def class_setting(classes: list[Class], name: str) -> Value | None:
    """A constant in the body of a class, such as the default of a dataclass's field."""
    return next((Usual(known.settings[name]) for known in classes if name in known.settings), None)


def mark_unusual(machine: Machine, born: list[Thing]) -> None:
    """These were built on a path that the defaults do not take. A whole model that an option selects still counts."""
    for thing in born:
        if machine.module_being_built or (thing.is_layer and thing.parent is None):
            thing.risk = min(thing.risk, Risk.POSSIBLE)
