"""Call a value, and follow calls into the project's own functions.

Following a call costs time, so there are three shortcuts. A function that has nothing to do with
models is skipped. An imported metric or logger runs once, and a summary then stands for it. A call
past the budget is opaque.
"""

import ast
from collections.abc import Callable, Hashable
from functools import reduce

from bnfold.lint import prefilter
from bnfold.lint.flow import effects, results
from bnfold.lint.flow.classes import find_method
from bnfold.lint.flow.interpreter import Frame, Interpreter
from bnfold.lint.flow.library import call_external
from bnfold.lint.flow.methods import call_object
from bnfold.lint.flow.models.construction import construct
from bnfold.lint.flow.modes import ModeTable
from bnfold.lint.flow.opaque import call_opaque
from bnfold.lint.flow.operations import (
    alternatives,
    as_default,
    derive,
    join,
    models_in,
    name_if_unnamed,
    named_object,
    objects_in,
)
from bnfold.lint.flow.values import (
    NONE,
    SYNTHETIC,
    CallSite,
    Class,
    Constant,
    Container,
    External,
    Function,
    Object,
    OneOf,
    Partial,
    Risk,
    Scope,
    Tags,
    Value,
    tags_of,
)
from bnfold.lint.naming import LOADING, words
from bnfold.lint.source import Site

_MAX_CALL_DEPTH = 12
# These hold for each call from the checked file into another. Constructors of layers go deeper.
_MAX_IMPORTED_DEPTH = 3
_MAX_IMPORTED_STATEMENTS = 600
# In a quick pass, and late in a file, a function that neither trains nor evaluates gets fewer.
_MAX_MINOR_STATEMENTS = 40
_LATE_IN_A_FILE = 1_500  # In statements.
_COPIES_WEIGHTS = ("state_dict", "copy_(", ".data", "torch.load")


class ContextManager(Value):
    """The result of a `@contextmanager` function, with the modes at its `yield` and at its end."""

    def __init__(self, yielded: Value, inside: ModeTable, after: ModeTable) -> None:
        self.yielded = yielded
        self.inside = inside
        self.after = after


def call_value(interp: Interpreter, callee: Value, call: CallSite) -> Value:
    match callee:
        case External():
            return call_external(interp, callee.name, call)
        case Function():
            return _call_function(interp, callee, call)
        case Partial():
            args = callee.args + call.args
            whole = CallSite(call.site, args, callee.kwargs | call.kwargs, call.has_star)
            return call_value(interp, callee.callee, whole)
        case Class():
            return construct(interp, callee, call)
        case OneOf():
            return join([call_value(interp, value, call) for value in callee.values])
        case Object():
            method = callee.cls and find_method(interp, callee.cls, "__call__")
            if method:
                return _call_function(interp, method, call.with_first(callee))
            return call_object(interp, callee, call)
    return Object(tags_of(call.values))


def _call_function(interp: Interpreter, function: Function, call: CallSite) -> Value:
    first = call.get(0)
    if function.name == "forward" and isinstance(first, Object) and first.is_module:
        return call_object(interp, first, call.without_first())
    if any(frame.function and frame.function.node is function.node for frame in interp.frames):
        return Object(tags_of(call.values))  # Recursion.
    if words(function.name) & LOADING and any(sign in function.text for sign in _COPIES_WEIGHTS):
        for model in models_in(call.values):
            model.loaded_at = model.loaded_at or call.site

    is_imported = function.scope.source is not interp.source
    gets_no_model = not interp.constructing and not _may_pass_a_model(call)
    if gets_no_model and function.node in interp.irrelevant:
        return derive(call.values)
    if gets_no_model and is_imported and not prefilter.may_make_a_model(function.text):
        return derive(call.values)
    key = _summary_key(interp, function, call) if is_imported else None
    if key in interp.summaries:
        return interp.summaries[key](tags_of(call.values))
    if interp.over_budget or len(interp.frames) > _MAX_CALL_DEPTH:
        return _give_up(interp, call)
    if is_imported and _exceeds_import_budget(interp, function, call):
        return _skip(interp, function, call)

    before = _activity(interp)
    result = run_function(interp, function, _bind_arguments(interp, function, call), call.site)
    if _activity(interp) == before and _is_plain_data(result):
        if gets_no_model:
            interp.irrelevant.add(function.node)
        elif key and not isinstance(result, Constant):
            interp.summaries[key] = _summarize(tags_of(call.values), result)
    return result


def _activity(interp: Interpreter) -> tuple[object, ...]:
    """A value that changes whenever anything happens that a rule could care about."""
    events = len(interp.trace.forwards) + len(interp.trace.exports)
    return interp.table, events, interp.trace.backward_passes, interp.side_effects


def _passes_code(call: CallSite) -> bool:
    return any(isinstance(value, (Function, Partial, Class)) for value in call.values)


def _may_pass_a_model(call: CallSite) -> bool:
    """Whether an argument may be a model or its result, hold one, or make one."""
    objects = objects_in(call.values)
    if any(obj.tags - {SYNTHETIC} or obj.cls or obj.may_be_model for obj in objects):
        return True
    return _passes_code(call)


def _is_plain_data(result: Value) -> bool:
    if not all(isinstance(value, (Object, Container, Constant)) for value in alternatives(result)):
        return False
    return not any(obj.cls or obj.unpickled or obj.may_be_model for obj in objects_in([result]))


def _summary_key(interp: Interpreter, function: Function, call: CallSite) -> Hashable | None:
    """What two calls must share for the first to stand for the second, or None if it cannot."""
    if function.name == "__init__" or interp.module_being_built or _passes_code(call):
        return None
    flags = [value.value is True for value in call.values if isinstance(value, Constant)]
    kinds_of_tags = frozenset(map(type, tags_of(call.values)))
    return function.node, kinds_of_tags, len(models_in(call.values)), *call.kwargs, *flags


def _summarize(given: Tags, result: Value) -> Callable[[Tags], Value]:
    """What a function that left all models alone did with the results that it was given."""
    if results.forwards_with_gradient(result.tags):
        return results.use
    if all(event.read_out for event in results.forwards_in(given)):
        return results.read_out
    return results.consume


def _exceeds_import_budget(interp: Interpreter, function: Function, call: CallSite) -> bool:
    depth = sum(frame.scope.source is not interp.source for frame in interp.frames)
    if not depth and call.site is not interp.call_into_import:
        interp.call_into_import = call.site
        interp.statements_before_import = interp.statements
    spent = interp.statements - interp.statements_before_import
    if spent > _MAX_IMPORTED_STATEMENTS:
        return True

    is_economical = interp.is_quick or interp.statements > _LATE_IN_A_FILE
    is_long = spent + function.text.count("\n") > _MAX_MINOR_STATEMENTS
    if is_economical and is_long and not prefilter.trains_or_evaluates(function.text):
        interp.trace.is_partial = interp.is_quick
        instances = [obj for obj in objects_in(call.values) if obj.cls]
        held = [value for obj in instances for value in obj.attributes.values()]
        for model in models_in(call.values + held):
            effects.note_skipped_use(interp, model)
        return True

    if not interp.module_being_built:
        return depth >= _MAX_IMPORTED_DEPTH
    # Once one layer of a child is known to depend on the mode, its other layers change nothing.
    modules = [obj for obj in interp.constructing if obj.is_module]
    if depth < 2 or len(modules) < 2:
        return False
    risk, _ = interp.table.riskiest(modules[1], skip_eval=True)
    return risk is Risk.KNOWN


def _skip(interp: Interpreter, function: Function, call: CallSite) -> Value:
    """Treat a function as opaque. Its text still shows whether it switches modes."""
    if prefilter.switches_modes(function.text):
        return _give_up(interp, call)
    _note_opaque_layers(interp)
    if function.name == "__init__":
        return NONE
    return call_opaque(interp, function.name, call)


def _give_up(interp: Interpreter, call: CallSite) -> Value:
    """Assume that a call may have done anything."""
    tags = tags_of(call.values)
    objects = objects_in(call.values)
    effects.forget_modes(interp, [obj for obj in objects if obj.cls or obj.may_be_model])
    results.escape(tags)
    _note_opaque_layers(interp)
    result = Object(tags)
    result.mode_unknown = True
    return result


def _note_opaque_layers(interp: Interpreter) -> None:
    module = interp.module_being_built
    if module:
        module.risk = max(module.risk, Risk.UNKNOWN)


def run_function(
    interp: Interpreter, function: Function, arguments: dict[str, Value], caller: Site | None
) -> Value:
    """Run a function's body in a new frame, and join the paths that leave it."""
    frame = Frame(Scope(function.scope.source, function.scope), function, caller)
    frame.scope.names = arguments
    outer_no_grad = interp.no_grad
    outer_table = interp.table
    if function.decorators & {"no_grad", "inference_mode", "enable_grad"}:
        interp.no_grad = "enable_grad" not in function.decorators
    if any(words(name) & {"eval", "evaluating", "evaluation"} for name in function.decorators):
        effects.forget_modes(interp, objects_in(arguments.values()))

    interp.visited.add(function.node)
    interp.frames.append(frame)
    if isinstance(function.node, ast.Lambda):
        frame.returned.append(interp.evaluate(function.node.body))
    else:
        interp.run(function.node.body)
    if interp.reachable:
        frame.tables_at_return.append(interp.table)
    interp.frames.pop()

    interp.frames[-1].defined += frame.defined
    interp.reachable = True
    interp.table = reduce(ModeTable.join, frame.tables_at_return or [outer_table])
    if frame.table_at_yield and "contextmanager" in function.decorators:
        return ContextManager(join(frame.yielded), frame.table_at_yield, interp.table)
    interp.no_grad = outer_no_grad
    if frame.yielded:
        return Container(frame.yielded, exact=False)
    return _join_returned(frame.returned)


def _join_returned(returned: list[Value]) -> Value:
    """Tuples of one length are joined item by item, so that they can still be unpacked."""
    containers = [value for value in returned if isinstance(value, Container)]
    tuples = [items.values for items in containers if items.exact and not items.keys]
    if len(tuples) == len(returned) > 1 and len(set(map(len, tuples))) == 1:
        return Container([join(column) for column in zip(*tuples, strict=True)])
    return join(returned)


def parameters_of(function: Function) -> list[ast.arg]:
    spec = function.node.args
    return [*spec.posonlyargs, *spec.args, *spec.kwonlyargs]


def _bind_arguments(interp: Interpreter, function: Function, call: CallSite) -> dict[str, Value]:
    spec = function.node.args
    count = len(spec.posonlyargs) + len(spec.args)
    defaults = [None] * (count - len(spec.defaults)) + [*spec.defaults, *spec.kw_defaults]
    kwargs = dict(call.kwargs)
    bound: dict[str, Value] = {}
    for index, parameter in enumerate(parameters_of(function)):
        name = parameter.arg
        if name in kwargs:
            bound[name] = kwargs.pop(name)
        elif index < min(count, len(call.args)):
            bound[name] = call.args[index]
        else:
            bound[name] = _default(interp, function, defaults[index], call) or named_object(name)
        name_if_unnamed(bound[name], name)
    exact = not call.has_star
    if spec.vararg:
        bound[spec.vararg.arg] = Container(call.args[count:], exact=exact)
    if spec.kwarg:
        keys: list[Value] = [Constant(key) for key in kwargs]
        bound[spec.kwarg.arg] = Container(list(kwargs.values()), keys, exact)
    return bound


def _default(
    interp: Interpreter, function: Function, node: ast.expr | None, call: CallSite
) -> Value | None:
    """The value of a parameter that the call leaves out, or None if it is unknown."""
    if isinstance(node, ast.Constant):
        return as_default(Constant(node.value)) if call.has_star else Constant(node.value)
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return None
    value = interp.evaluate_in(function.scope, node)
    # `**kwargs` may replace a default, but seldom a class such as `norm_layer=nn.BatchNorm2d`.
    if call.has_star and not isinstance(value, (Class, External)):
        return None
    return value
