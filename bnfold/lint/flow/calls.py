"""Calls to the user's own functions and classes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from functools import lru_cache

from bnfold.lint.flow import effects
from bnfold.lint.flow.library import call_external, call_unseen
from bnfold.lint.flow.machine import (
    MAX_CALL_DEPTH,
    MAX_HURRIED_STATEMENTS,
    MAX_IMPORTED_DEPTH,
    MAX_IMPORTED_STATEMENTS,
    MAX_UNHURRIED_STATEMENTS,
    Frame,
    Machine,
)
from bnfold.lint.flow.methods import call_thing
from bnfold.lint.flow.models.construction import construct
from bnfold.lint.flow.modes import Modes
from bnfold.lint.flow.names import find_method
from bnfold.lint.flow.operations import christen, derive, either, named, options, soften, things_in
from bnfold.lint.flow.relevance import runs_models, speaks_of_models, switches_modes
from bnfold.lint.flow.trace import forwards_in, graphs_in
from bnfold.lint.flow.values import (
    MADE_UP,
    NONE,
    Call,
    Choice,
    Class,
    Constant,
    External,
    Function,
    Items,
    Partial,
    Risk,
    Scope,
    Tags,
    Thing,
    Value,
    tags_of,
)
from bnfold.lint.source import Site, Source
from bnfold.lint.vocabulary import LOADING, words


class Context(Value):
    """What a `@contextmanager` function gives: a value for `as`, and the modes in force after its `yield`."""

    def __init__(self, value: Value, inside: Modes, after: Modes) -> None:
        self.value = value
        self.inside = inside
        self.after = after


def call_value(machine: Machine, callee: Value, call: Call) -> Value:
    if isinstance(callee, External):
        return call_external(machine, callee.name, call)
    if isinstance(callee, Function):
        return call_function(machine, callee, call)
    if isinstance(callee, Partial):
        return call_value(machine, callee.callee, call.after(callee.positional, callee.named))
    if isinstance(callee, Class):
        return construct(machine, callee, call)
    if isinstance(callee, Choice):
        return either([call_value(machine, option, call) for option in callee.options])
    if isinstance(callee, Thing):
        method = find_method(machine, callee.cls, "__call__") if callee.cls else None
        return (
            call_function(machine, method, call.after([callee]))
            if method
            else call_thing(machine, callee, call)
        )
    return Thing(tags_of(call.values))


def bound(method: Function, instance: Value) -> Value:
    if "staticmethod" in method.decorators:
        return method
    if "classmethod" in method.decorators:
        return Partial(method, [getattr(instance, "cls", None) or instance])
    return method if isinstance(instance, Class) else Partial(method, [instance])


def call_function(machine: Machine, function: Function, call: Call) -> Value:
    first = call.get(0)
    if (
        function.name == "forward"
        and function.owner
        and isinstance(first, Thing)
        and first.is_module
    ):
        return call_thing(machine, first, Call(call.site, call.positional[1:], call.named))
    if any(frame.function and frame.function.node is function.node for frame in machine.frames):
        return Thing(tags_of(call.values))
    if (
        words(function.name) & LOADING
        and not machine.module_being_built
        and _copies_weights(function)
    ):
        for model in effects.models_in(call.values):
            model.loaded = model.loaded or call.site
    is_plain = not (machine.building or _carries_models(call))
    if is_plain and (function.node in machine.inert or _is_unrelated_import(machine, function)):
        return derive(call.values)
    kind = _kind_of(machine, function, call)
    if kind in machine.summaries:
        return machine.summaries[kind](tags_of(call.values))
    if machine.tired or len(machine.frames) > MAX_CALL_DEPTH:
        return _give_up(machine, call)
    if _is_too_far(machine, function, call):
        return _skim(machine, function, call)
    before = machine.activity
    result = enter(machine, function, _arguments(machine, function, call), call.site)
    if machine.activity == before and _is_plain_data(result):
        if is_plain:
            machine.inert.add(function.node)
        elif kind and not isinstance(result, Constant):
            machine.summaries[kind] = _summary(tags_of(call.values), result)
    return result


def _kind_of(machine: Machine, function: Function, call: Call) -> Hashable | None:
    """What two calls to an imported function must share for the first to stand for the second."""
    if function.scope.source is machine.frames[0].scope.source or function.name == "__init__":
        return None
    if machine.module_being_built or any(
        isinstance(value, Function | Partial | Class) for value in call.values
    ):
        return None
    flags = [value.value is True for value in call.values if isinstance(value, Constant)]
    tags = frozenset(map(type, tags_of(call.values)))
    return function.node, tags, len(effects.models_in(call.values)), *call.named, *flags


def _summary(given: Tags, result: Value) -> Callable[[Tags], Value]:
    """What a function that did nothing to a model, such as a metric or a logger, does to the results it is given."""
    if any(graphs_in(result.tags)):
        return effects.compute
    if all(event.read_out for event in forwards_in(given)):
        return effects.read_out
    return effects.store


def _copies_weights(function: Function) -> bool:
    text = (
        ""
        if isinstance(function.node, ast.Lambda)
        else function.scope.source.text_of(function.node)
    )
    return any(sign in text for sign in ("state_dict", "copy_(", ".data", "torch.load"))


def _carries_models(call: Call) -> bool:
    if any(isinstance(value, Function | Partial | Class) for value in call.values):
        return True
    things = things_in(call.values)
    return any(
        thing.tags - {MADE_UP} or thing.cls or effects.may_be_model(thing) for thing in things
    )


def _is_plain_data(value: Value) -> bool:
    if any(not isinstance(option, Thing | Items | Constant) for option in options(value)):
        return False
    return not any(
        thing.cls or thing.unpickled or effects.may_be_model(thing) for thing in things_in([value])
    )


def _is_unrelated_import(machine: Machine, function: Function) -> bool:
    """A function in another file that is given no model, and does not speak of one."""
    source = function.scope.source
    if source is machine.frames[0].scope.source or isinstance(function.node, ast.Lambda):
        return False
    return not speaks_of_models(function.node, source)


def _is_too_far(machine: Machine, function: Function, call: Call) -> bool:
    if function.scope.source is machine.frames[0].scope.source:
        return False
    depth = machine.imported_depth
    if not depth and call.site is not machine.left_file_by:
        machine.left_file_at, machine.left_file_by = machine.steps, call.site
    spent = machine.steps - machine.left_file_at
    if spent > MAX_IMPORTED_STATEMENTS:
        return True
    node = function.node
    lines = (node.end_lineno or node.lineno) - node.lineno
    hurried = machine.outline or machine.steps > MAX_UNHURRIED_STATEMENTS
    if (
        hurried
        and spent + lines > MAX_HURRIED_STATEMENTS
        and not runs_models(node, function.scope.source)
    ):
        machine.trace.is_outline = machine.outline
        held = [
            value
            for thing in things_in(call.values)
            if thing.cls
            for value in thing.attributes.values()
        ]
        for model in effects.models_in([*call.values, *held]):
            effects.note_unfollowed(machine, model)
        return True
    if not machine.module_being_built:
        return depth >= MAX_IMPORTED_DEPTH
    # Once one layer of a part is known to depend on the mode, the insides of its others change nothing.
    nested = [thing for thing in machine.building if thing.is_module][1:]
    return (
        bool(depth >= 2 and nested)
        and machine.modes.risk(nested[0], skip_eval_parts=True).risk is Risk.KNOWN
    )


def _skim(machine: Machine, function: Function, call: Call) -> Value:
    """A function that is not followed counts as unseen code, unless its text shows that it switches modes."""
    if isinstance(function.node, ast.Lambda) or _switches_modes(
        function.node, function.scope.source
    ):
        return _give_up(machine, call)
    if owner := machine.module_being_built:
        owner.risk = max(owner.risk, Risk.UNKNOWN)
    return NONE if function.name == "__init__" else call_unseen(machine, function.name, call)


@lru_cache(maxsize=4096)
def _switches_modes(node: ast.stmt, source: Source) -> bool:
    return switches_modes(source.text_of(node))


def _give_up(machine: Machine, call: Call) -> Value:
    effects.lose_track(
        machine,
        [thing for thing in things_in(call.values) if thing.cls or effects.may_be_model(thing)],
    )
    effects.let_out(tags_of(call.values))
    if owner := machine.module_being_built:
        owner.risk = max(owner.risk, Risk.UNKNOWN)
    result = Thing(tags_of(call.values))
    result.untraceable = True
    return result


def enter(
    machine: Machine, function: Function, names: dict[str, Value], caller: Site | None
) -> Value:
    scope = Scope(function.scope.source, function.scope)
    scope.names = names
    frame = Frame(scope, function, caller)
    grad_off, guards, before = machine.grad_off, machine.guards, machine.modes
    decorators = function.decorators
    turns_grad_off = not decorators.isdisjoint({"no_grad", "inference_mode"})
    machine.grad_off = (grad_off or turns_grad_off) and "enable_grad" not in decorators
    if any(words(name) & {"eval", "evaluating", "evaluation"} for name in decorators):
        effects.lose_track(machine, things_in(names.values()))
    machine.visited.add(function.node)
    machine.frames.append(frame)
    _run_body(machine, function, frame)
    machine.frames.pop()
    machine.frames[-1].defined += frame.defined
    inside_grad_off, machine.grad_off, machine.guards, machine.alive = (
        machine.grad_off,
        grad_off,
        guards,
        True,
    )
    machine.modes = frame.exits[0] if frame.exits else before
    for modes in frame.exits[1:]:
        machine.modes = machine.modes.join(modes)
    if frame.modes_at_yield and "contextmanager" in decorators:
        machine.grad_off = inside_grad_off
        return Context(either(frame.yielded), frame.modes_at_yield, machine.modes)
    return Items(frame.yielded, exact=False) if frame.yielded else _result(frame.results)


def _run_body(machine: Machine, function: Function, frame: Frame) -> None:
    if isinstance(function.node, ast.Lambda):
        frame.results.append(machine.evaluate(function.node.body))
    else:
        machine.run(function.node.body)
    if machine.alive:
        frame.exits.append(machine.modes)


def _result(results: list[Value]) -> Value:
    """Tuples of one length are joined item by item, so that they can still be unpacked."""
    tuples = [
        result.values
        for result in results
        if isinstance(result, Items) and result.exact and not result.keys
    ]
    if len(tuples) == len(results) > 1 and len({len(values) for values in tuples}) == 1:
        return Items([either(column) for column in zip(*tuples, strict=True)])
    return either(results)


def _arguments(machine: Machine, function: Function, call: Call) -> dict[str, Value]:
    spec = function.node.args
    positional = [*spec.posonlyargs, *spec.args]
    names = {
        parameter.arg: value for parameter, value in zip(positional, call.positional, strict=False)
    }
    extra = dict(call.named)
    defaults = [None] * (len(positional) - len(spec.defaults)) + [*spec.defaults, *spec.kw_defaults]
    for parameter, default in zip([*positional, *spec.kwonlyargs], defaults, strict=True):
        name = parameter.arg
        if name in extra:
            names[name] = extra.pop(name)
        elif name not in names:
            names[name] = named(name) if default is None else _default(machine, function, default)
            if call.is_open:
                names[name] = (
                    soften(names[name])
                    if isinstance(default, ast.Constant)
                    else _open(names[name], name)
                )
        christen(names[name], name)
    if spec.vararg:
        names[spec.vararg.arg] = Items(call.positional[len(positional) :], exact=not call.is_open)
    if spec.kwarg:
        names[spec.kwarg.arg] = Items(
            [*extra.values()], [Constant(key) for key in extra], exact=not call.is_open
        )
    return names


def _open(default: Value, name: str) -> Value:
    """A default that `**kwargs` may replace. A class, as in `norm_layer=nn.BatchNorm2d`, seldom is."""
    return default if isinstance(default, Class | External) else named(name)


def _default(machine: Machine, function: Function, node: ast.expr) -> Value:
    if isinstance(node, ast.Constant):
        return Constant(node.value)
    if not isinstance(node, ast.Name | ast.Attribute):
        return Thing()
    machine.frames.append(Frame(function.scope))
    value = machine.evaluate(node)
    machine.frames.pop()
    return value
