"""Call a value in the linter's abstract interpreter, and follow calls into the project's functions.

A `CallSite` holds a call's evaluated arguments. Its `tags` say which forward calls they came from,
and pass on to the result. An `External` is a library's function, known by its dotted name. An
`Object` is any value of unknown type, and has a `cls` if it is an instance of a project's class.
`OneOf` holds the values of several paths, and a `Partial` is a function with some arguments bound.
`interp.mode_table` says which `train()` or `eval()` may be in force for each model, and
`forget_modes` marks a model's mode as unknown, which silences the rules for it.

Following a call costs time. So an imported function that has nothing to do with models is not
followed, and nor is any function once the budget of statements is spent. Such a call is opaque: its
effect is guessed from the function's name and text. A file first gets a quick pass, which follows
less, and a full pass only if that skipped something that may matter.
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
    DUMMY_DATA,
    NONE,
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
    computed_from,
    models_in,
    objects_in,
    one_of,
)
from bnfold.lint.naming import LOADING, is_model_name, words
from bnfold.lint.source import Site

_MAX_CALL_DEPTH = 12
# These hold for each call from the checked file into another. Constructors of layers go deeper.
_MAX_IMPORTED_DEPTH = 3
_MAX_IMPORTED_STATEMENTS = 600
# A long function that neither trains nor evaluates is skipped in a quick pass, and also in a full
# pass that has already run many statements.
_LINES_OF_A_LONG_FUNCTION = 40
_MANY_STATEMENTS = 1_500
_COPIES_WEIGHTS = ("state_dict", "copy_(", ".data", "torch.load")


def call_value(interp: Interpreter, callee: Value, call: CallSite) -> Value:
    match callee:
        case External():
            return call_external(interp, callee.name, call)
        case Function():
            return _call_function(interp, callee, call)
        case Partial():
            args = callee.args + call.args
            whole = CallSite(call.site, args, callee.kwargs | call.kwargs, call.has_unknown_args)
            return call_value(interp, callee.callee, whole)
        case Class():
            return construct(interp, callee, call)
        case OneOf():
            return one_of([call_value(interp, value, call) for value in callee.values])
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
            return one_of([call_attribute(interp, value, name, call) for value in owner.values])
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
        # An earlier read of an unknown attribute left a blank object there, which does not count.
        is_placeholder = isinstance(value, Object) and value.parent is obj and not value.is_module
        return value is not None and not is_placeholder
    if value or find_method(interp, obj.cls, name):
        return True
    # `self.model(x)` calls a model that a base class from an installed package may have stored.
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
    """Call a method that an instance inherits from a class of an installed package."""
    if name == "__init__":
        initialize_external_base(interp, instance, call)
        return NONE
    return call_method(interp, instance, "forward" if name == "__call__" else name, call)


def _call_function(interp: Interpreter, function: Function, call: CallSite) -> Value:
    first = call.get(0)
    if function.name == "forward" and isinstance(first, Object) and first.is_module:
        # A module's `forward` is never run. The call is recorded, just as `module(x)` is.
        return call_object(interp, first, call.with_args(call.args[1:]))
    if any(frame.function and frame.function.node is function.node for frame in interp.frames):
        return Object(call.tags)  # Recursion.
    # A helper such as `load_pretrained(model)` may copy weights without `load_state_dict`.
    # `own_load_site` tells the rules that the model has trained weights.
    if words(function.name) & LOADING and any(sign in function.text for sign in _COPIES_WEIGHTS):
        for model in models_in(call.values):
            model.own_load_site = model.own_load_site or call.site

    if function.scope.source is not interp.source:  # It is not in the file being checked.
        return _call_imported(interp, function, call)
    if interp.over_budget or len(interp.frames) > _MAX_CALL_DEPTH:
        return _give_up(interp, call)
    return run_function(interp, function, _bind_arguments(interp, function, call), call.site)


def _call_imported(interp: Interpreter, function: Function, call: CallSite) -> Value:
    """Call a function in another of the project's files, with as little work as will do."""
    instances = [obj for obj in objects_in(call.values) if obj.cls]
    held = [value for obj in instances for value in obj.attributes.values()]
    objects = objects_in(call.values + held)
    models = [obj for obj in objects if obj.may_be_model]
    gets_optimizer = any(obj.is_optimizer for obj in objects)
    gets_code = any(isinstance(value, (Function, Partial, Class)) for value in call.values)
    gets_results = bool(call.tags - {DUMMY_DATA})  # A model's output or weights, or test data.
    # `constructing` lists the objects whose `__init__` is running, which may be given a layer.
    may_touch_a_model = models or gets_optimizer or gets_code or interp.constructing
    only_computes = not may_touch_a_model and not prefilter.may_make_a_model(function.text)
    if only_computes and not (gets_results or instances):
        return computed_from(call.values)

    # A helper such as `accuracy(out, y)` is interpreted once, provided that it does nothing to a
    # model. `only_returns_numbers` caches whether it turned `out` into numbers without a gradient,
    # which is a sign of evaluation. Later calls just repeat that effect.
    key = function.node, gets_results
    if only_computes and key in interp.only_returns_numbers:
        if interp.only_returns_numbers[key]:
            return trace.note_became_numbers(call.tags)
        trace.note_use(call.tags)
        return computed_from(call.values)

    if not _is_worth_following(interp, function):
        for model in models:  # These events help to decide whether the file needs a full pass.
            interp.record(trace.UnfollowedCall, call.site, model, effects.receiver(call.site))
        return _skip(interp, function, call)
    before = len(interp.trace.events), interp.trace.backward_passes, interp.trace.optimizers
    with interp.budget(_MAX_IMPORTED_STATEMENTS):
        arguments = _bind_arguments(interp, function, call)
        result = run_function(interp, function, arguments, call.site)
    after = len(interp.trace.events), interp.trace.backward_passes, interp.trace.optimizers
    if only_computes and before == after:
        made_numbers = all(event.became_numbers for event in trace.forwards_in(call.tags))
        keeps_gradient = trace.forwards_with_gradient(result.tags)
        interp.only_returns_numbers[key] = made_numbers and not keeps_gradient
    return result


def _is_worth_following(interp: Interpreter, function: Function) -> bool:
    if interp.over_budget or len(interp.frames) > _MAX_CALL_DEPTH:
        return False
    saves_time = interp.is_quick or interp.statements_run > _MANY_STATEMENTS
    is_long = function.text.count("\n") > _LINES_OF_A_LONG_FUNCTION
    if saves_time and is_long and not prefilter.trains_or_evaluates(function.text):
        interp.trace.skipped_something = interp.is_quick  # This may lead to a full pass.
        return False
    depth = sum(frame.scope.source is not interp.source for frame in interp.frames)
    if not interp.module_being_built:
        return depth < _MAX_IMPORTED_DEPTH
    nested_modules = [obj for obj in interp.constructing if obj.is_module]  # Outermost first.
    if depth < 2 or len(nested_modules) < 2:
        return True
    # Say that `Net` is building `backbone`, which is building a block. Once `backbone` surely runs
    # a layer that depends on the mode, its other blocks change nothing.
    risk, _ = riskiest(interp.mode_table, nested_modules[1])
    return risk is not Risk.CERTAIN


def _skip(interp: Interpreter, function: Function, call: CallSite) -> Value:
    """Guess what a function does from its name, unless its text shows that it switches modes."""
    if prefilter.switches_modes(function.text):
        return _give_up(interp, call)
    _note_opaque_layers(interp)
    return NONE if function.name == "__init__" else call_opaque(interp, function.name, call)


def _give_up(interp: Interpreter, call: CallSite) -> Value:
    """Assume that a call may have switched its models, and trained on the results it got."""
    interp.forget_modes([obj for obj in objects_in(call.values) if obj.cls or obj.may_be_model])
    trace.note_escape(call.tags)
    _note_opaque_layers(interp)
    result = Object(call.tags)
    result.mode_unknown = True
    return result


def _note_opaque_layers(interp: Interpreter) -> None:
    """A skipped call in a module's `__init__` may have built any layer, such as a dropout.

    So the module's `risk`, how surely the mode matters to it, rises from NONE to UNKNOWN.
    """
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
    outer_table = interp.mode_table
    if function.decorators & {"no_grad", "inference_mode", "enable_grad"}:
        interp.no_grad = "enable_grad" not in function.decorators
    # A decorator such as `@eval_mode` is not run, and may switch the models that the function gets.
    if any(words(name) & {"eval", "evaluating", "evaluation"} for name in function.decorators):
        interp.forget_modes(objects_in(arguments.values()))

    interp.already_run.add(function.node)
    interp.frames.append(frame)
    body = function.node.body
    interp.run(body if isinstance(body, list) else [ast.Return(body)])  # A lambda returns its body.
    if interp.reachable:
        frame.tables_at_return.append(interp.mode_table)
    interp.frames.pop()

    interp.reachable = True
    interp.no_grad = outer_no_grad
    interp.mode_table = reduce(ModeTable.join, frame.tables_at_return or [outer_table])
    if not frame.yielded:
        return one_of(frame.returned)
    # A generator was run to its end here. But the caller's code runs at the `yield`, perhaps
    # between an `eval()` and a `train()`, so the modes that the generator changed are not known.
    interp.forget_modes(list(interp.mode_table.changes_since(outer_table)))
    if "contextmanager" in function.decorators:
        return one_of(frame.yielded)
    return Container(frame.yielded, is_complete=False)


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
            # With `**kwargs` in the call, the default is only the likely value.
            bound[name] = as_default(value) if call.has_unknown_args else value
        else:
            bound[name] = Object()
        name_if_unnamed(bound[name], name)
    is_complete = not call.has_unknown_args
    if spec.vararg:
        bound[spec.vararg.arg] = Container(call.args[count:], is_complete=is_complete)
    if spec.kwarg:
        keys: list[Value] = [Constant(key) for key in kwargs]
        bound[spec.kwarg.arg] = Container(list(kwargs.values()), keys, is_complete=is_complete)
    return bound
