"""Call a value in the linter's interpreter, and follow calls into the project's own functions.

A `CallSite` holds a call's evaluated arguments. An `External` is a library's function, known by its
dotted name. Following a call costs time, so an imported function that has nothing to do with models
is not followed, and nor is any past the budget. Its effect is then guessed from its name and text.
"""

import ast
from functools import reduce

from bnfold.lint import prefilter
from bnfold.lint.flow import effects, trace
from bnfold.lint.flow.access import attribute, name_if_unnamed
from bnfold.lint.flow.classes import construct, find_method, initialize_external_base
from bnfold.lint.flow.interpreter import Frame, Interpreter
from bnfold.lint.flow.library import call_external
from bnfold.lint.flow.methods import call_container_method, call_method, call_object
from bnfold.lint.flow.modes import ModeTable
from bnfold.lint.flow.opaque import call_opaque
from bnfold.lint.flow.risk import riskiest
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
    Value,
    as_default,
    derive,
    join,
    models_in,
    objects_in,
)
from bnfold.lint.naming import LOADING, is_model_name, words
from bnfold.lint.source import Site

_MAX_CALL_DEPTH = 12
# These hold for each call from the checked file into another. Constructors of layers go deeper.
_MAX_IMPORTED_DEPTH = 3
_MAX_IMPORTED_STATEMENTS = 600
# In a quick pass, and late in a file, a longer function is followed only if it trains or evaluates.
_MAX_MINOR_LINES = 40
_LATE_IN_A_FILE = 1_500  # In statements.
_COPIES_WEIGHTS = ("state_dict", "copy_(", ".data", "torch.load")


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
                return _call_function(interp, method, call.with_args([callee, *call.args]))
            return call_object(interp, callee, call)
    return Object(call.tags)


def call_attribute(interp: Interpreter, owner: Value, name: str, call: CallSite) -> Value:
    """The result of `owner.name(...)`."""
    match owner:
        case Object() if not _has_own_attribute(interp, owner, name):
            return call_method(interp, owner, name, call)
        case OneOf():
            return join([call_attribute(interp, value, name, call) for value in owner.values])
        case Container():
            return call_container_method(interp, owner, name, call)
        case External() if name == "__init__" or owner.name.endswith("nn.Module"):
            instance = call.get(0)  # As in `nn.Module.train(self)`.
            if isinstance(instance, Object):
                return _call_external_base(interp, instance, name, call.with_args(call.args[1:]))
    return call_value(interp, attribute(interp, owner, name, call.site.node), call)


def _has_own_attribute(interp: Interpreter, obj: Object, name: str) -> bool:
    """Whether `obj.name` is a value that can be called, rather than a library's method."""
    value = obj.attributes.get(name)
    if obj.cls is None:
        is_placeholder = isinstance(value, Object) and value.parent is obj and not value.is_module
        return value is not None and not is_placeholder
    if value or find_method(interp, obj.cls, name):
        return True
    return not obj.is_module and is_model_name(name)


def call_super(interp: Interpreter, name: str, call: CallSite) -> Value:
    """The result of `super().name(...)`."""
    function = interp.frames[-1].function
    instance = next(iter(interp.scope.names.values()), None)  # The first argument.
    if not (function and function.owner and isinstance(instance, Object)):
        return call_opaque(interp, name, call)
    method = find_method(interp, instance.cls or function.owner, name, after=function.owner)
    if method:
        return _call_function(interp, method, call.with_args([instance, *call.args]))
    return _call_external_base(interp, instance, name, call)


def _call_external_base(interp: Interpreter, instance: Object, name: str, call: CallSite) -> Value:
    if name == "__init__":
        initialize_external_base(interp, instance, call)
        return NONE
    return call_method(interp, instance, "forward" if name == "__call__" else name, call)


def _call_function(interp: Interpreter, function: Function, call: CallSite) -> Value:
    first = call.get(0)
    if function.name == "forward" and isinstance(first, Object) and first.is_module:
        return call_object(interp, first, call.with_args(call.args[1:]))
    if any(frame.function and frame.function.node is function.node for frame in interp.frames):
        return Object(call.tags)  # Recursion.
    if words(function.name) & LOADING and any(sign in function.text for sign in _COPIES_WEIGHTS):
        for model in models_in(call.values):
            model.loaded_at = model.loaded_at or call.site

    if function.scope.source is not interp.source:
        return _call_imported(interp, function, call)
    if interp.over_budget or len(interp.frames) > _MAX_CALL_DEPTH:
        return _give_up(interp, call)
    return run_function(interp, function, _bind_arguments(interp, function, call), call.site)


def _call_imported(interp: Interpreter, function: Function, call: CallSite) -> Value:
    """A function that was seen only to compute, such as a metric or a logger, is not run again."""
    instances = [obj for obj in objects_in(call.values) if obj.cls]
    held = [value for obj in instances for value in obj.attributes.values()]
    objects = objects_in(call.values + held)
    models = [obj for obj in objects if obj.may_be_model]
    gets_optimizer = any(obj.is_optimizer for obj in objects)
    gets_code = any(isinstance(value, (Function, Partial, Class)) for value in call.values)
    is_plain = not (models or gets_optimizer or gets_code or interp.constructing)
    gets_results = bool(call.tags - {SYNTHETIC})
    if is_plain and not (gets_results or instances or prefilter.may_make_a_model(function.text)):
        return derive(call.values)
    key = function.node, gets_results
    if is_plain and key in interp.is_metric:
        trace.use(call.tags)
        return trace.read_out(call.tags) if interp.is_metric[key] else derive(call.values)
    if not _is_worth_following(interp, function):
        for model in models:
            interp.record(trace.LostModel, call.site, model, effects.receiver(call.site))
        return _skip(interp, function, call)

    before = len(interp.trace.events), interp.trace.backward_passes, interp.trace.optimizers
    with interp.budget(_MAX_IMPORTED_STATEMENTS):
        arguments = _bind_arguments(interp, function, call)
        result = run_function(interp, function, arguments, call.site)
    after = len(interp.trace.events), interp.trace.backward_passes, interp.trace.optimizers
    if is_plain and before == after and not prefilter.may_make_a_model(function.text):
        reads_out = all(event.read_out for event in trace.forwards_in(call.tags))
        interp.is_metric[key] = reads_out and not trace.forwards_with_gradient(result.tags)
    return result


def _is_worth_following(interp: Interpreter, function: Function) -> bool:
    if interp.over_budget or len(interp.frames) > _MAX_CALL_DEPTH:
        return False
    is_economical = interp.is_quick or interp.statements > _LATE_IN_A_FILE
    is_long = function.text.count("\n") > _MAX_MINOR_LINES
    if is_economical and is_long and not prefilter.trains_or_evaluates(function.text):
        interp.trace.is_partial = interp.is_quick
        return False
    depth = sum(frame.scope.source is not interp.source for frame in interp.frames)
    if not interp.module_being_built:
        return depth < _MAX_IMPORTED_DEPTH
    # Once one layer of a child is known to depend on the mode, its other layers change nothing.
    modules = [obj for obj in interp.constructing if obj.is_module]
    return depth < 2 or len(modules) < 2 or riskiest(interp.table, modules[1])[0] < Risk.KNOWN


def _skip(interp: Interpreter, function: Function, call: CallSite) -> Value:
    """Guess what a function does from its name. Its text still shows whether it switches modes."""
    if prefilter.switches_modes(function.text):
        return _give_up(interp, call)
    _note_unread_layers(interp)
    return NONE if function.name == "__init__" else call_opaque(interp, function.name, call)


def _give_up(interp: Interpreter, call: CallSite) -> Value:
    """Assume that a call may have done anything."""
    interp.forget_modes([obj for obj in objects_in(call.values) if obj.cls or obj.may_be_model])
    trace.escape(call.tags)
    _note_unread_layers(interp)
    result = Object(call.tags)
    result.mode_unknown = True
    return result


def _note_unread_layers(interp: Interpreter) -> None:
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
        interp.forget_modes(objects_in(arguments.values()))

    interp.visited.add(function.node)
    interp.frames.append(frame)
    body = function.node.body
    interp.run(body if isinstance(body, list) else [ast.Return(body)])
    if interp.reachable:
        frame.tables_at_return.append(interp.table)
    interp.frames.pop()

    interp.reachable = True
    interp.no_grad = outer_no_grad
    interp.table = reduce(ModeTable.join, frame.tables_at_return or [outer_table])
    if not frame.yielded:
        return join(frame.returned)
    # The caller's code runs at the `yield`, in a mode that a context manager has since put back.
    interp.forget_modes(list(interp.table.changes_since(outer_table)))
    if "contextmanager" in function.decorators:
        return join(frame.yielded)
    return Container(frame.yielded, exact=False)


def _bind_arguments(interp: Interpreter, function: Function, call: CallSite) -> dict[str, Value]:
    spec = function.node.args
    count = len(spec.posonlyargs) + len(spec.args)
    kwargs = dict(call.kwargs)
    bound: dict[str, Value] = {}
    for index, (name, default) in enumerate(function.parameters.items()):
        if name in kwargs:
            bound[name] = kwargs.pop(name)
        elif index < min(count, len(call.args)):
            bound[name] = call.args[index]
        elif isinstance(default, (ast.Constant, ast.Name, ast.Attribute)):
            value = interp.evaluate_in(function.scope, default)
            bound[name] = as_default(value) if call.has_star else value
        else:
            bound[name] = Object()
        name_if_unnamed(bound[name], name)
    if spec.vararg:
        bound[spec.vararg.arg] = Container(call.args[count:], exact=not call.has_star)
    if spec.kwarg:
        keys: list[Value] = [Constant(key) for key in kwargs]
        bound[spec.kwarg.arg] = Container(list(kwargs.values()), keys, not call.has_star)
    return bound
