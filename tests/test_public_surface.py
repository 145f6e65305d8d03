"""Everything in public_surface.txt is a promise to users: lines may be added, but never changed or removed."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click

import bnfold
from bnfold.cli import commands
from bnfold.core.reasons import Reason
from bnfold.lint import cli as lint_cli
from bnfold.watch import cli as watch_cli


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}: {place} {parameter.name}{default}"


def fields(path, annotation):
    if dataclasses.is_dataclass(annotation):
        for name, inner in typing.get_type_hints(annotation).items():
            yield f"{path}.{name}"
            yield from fields(f"{path}.{name}", inner)
    elif typing.get_origin(annotation) is typing.Literal:
        yield from (f"{path} = {value}" for value in typing.get_args(annotation))
    else:
        for inner in typing.get_args(annotation):
            if (
                getattr(inner, "__name__", "") not in bnfold.__all__
            ):  # those are listed under their own name
                yield from fields(path, inner)


def surface():
    for name in bnfold.__all__:
        item = getattr(bnfold, name)
        yield name
        if inspect.isfunction(item):
            yield from parameters(name, item)
        elif issubclass(item, Exception):
            yield f"{name}: is a BnfoldError" if issubclass(item, bnfold.BnfoldError) else name
        else:
            yield from fields(name, item)
            yield from (f"{name}.{member}" for member in dir(item) if not member.startswith("_"))
    for name, command in commands.bnfold.commands.items():
        for option in (p for p in command.params if isinstance(p, click.Option)):
            yield from (f"bnfold {name} {flag}" for flag in option.opts)
            yield from (
                f"bnfold {name} {option.opts[0]} {choice}"
                for choice in getattr(option.type, "choices", ())
            )
    for parser in lint_cli._parser(), watch_cli._parser():
        for action in parser._actions[1:]:
            yield from (f"{parser.prog} {flag}" for flag in action.option_strings)
            yield from (
                f"{parser.prog} {action.option_strings[0]} {choice}"
                for choice in action.choices or ()
            )
    yield from (f"reason {reason.code}" for reason in Reason)


def test_the_public_surface_is_the_listed_one():
    assert (
        sorted(set(surface()))
        == Path(__file__).with_name("public_surface.txt").read_text("utf-8").splitlines()
    )
