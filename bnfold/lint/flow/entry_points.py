"""Run a file from its top, then from each function and method that nothing in it calls.

Such an entry point gets unknown objects as its arguments. Its callers may run the entry points in
any order, so each starts from the same mode table, after those that only set a model up.
"""

import ast
import re

from bnfold.lint import prefilter
from bnfold.lint.flow import calls, expressions, results, statements
from bnfold.lint.flow.classes import drives_a_model, find_method, is_module_class, linearize
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.models.construction import allocate
from bnfold.lint.flow.models.forward import analyze_forward
from bnfold.lint.flow.modes import Mode, ModeTable
from bnfold.lint.flow.operations import models_in, named_object, objects_in
from bnfold.lint.flow.trace import Event, Trace
from bnfold.lint.flow.values import Class, Constant, Default, Function, Object, Scope, Value
from bnfold.lint.naming import is_model_name, last_name
from bnfold.lint.project import Project
from bnfold.lint.source import Site, Source

# Lightning and its like set the mode before they call these.
_FRAMEWORK_HOOK = r"(?:training|validation|test|predict)_step|on_(?:validation|test|predict|train)_"


class _Interpreter(Interpreter):
    evaluate = expressions.evaluate
    run = statements.run
    call = calls.call_value


def trace_file(source: Source, project: Project, is_quick: bool) -> Trace:
    """Interpret a file. A quick pass finds each model's mode, but not all of its layers."""
    scope = Scope(source)
    scope.names["__name__"] = Constant("__main__")
    interp = _Interpreter(project, scope, is_quick)
    interp.run(source.tree.body)
    declared = prefilter.identifiers_in(" ".join(re.findall(r"global (.*)", source.text)))
    top = interp.frames[0]
    while top.defined:  # Running a function may define more.
        defined = [item for item in top.defined if item.scope.source is source]
        top.defined = []
        defined = prefilter.worth_running(defined, _names_of_models(scope.names) | declared)
        functions = [item for item in defined if isinstance(item, Function)]
        _connect_loader_to_users(interp, functions)
        _run_entry_points(interp, functions, None)
        for item in reversed(defined):  # Subclasses come first.
            if isinstance(item, Class) and item.methods and item.node not in interp.visited:
                _run_class(interp, item)
    return interp.trace


def _names_of_models(variables: dict[str, Value]) -> set[str]:
    """The variables that may hold a model, or an instance with a model in it."""
    names = set()
    for name, value in variables.items():
        for obj in objects_in([value]):
            holds_one = obj.cls and models_in(obj.attributes.values())
            if holds_one or obj.may_be_model or obj.unpickled or obj.moved:
                names.add(name)
    return names


def _connect_loader_to_users(interp: Interpreter, functions: list[Function]) -> None:
    """Pass the result of a file's one `load_model()` to its `predict(model, x)`, as a caller will.

    This is done only if nothing in the file sets a mode or trains.
    """
    if prefilter.switches_modes(interp.source.text) or "backward" in interp.source.text:
        return
    users = []
    loaders = []
    for function in _callers_first(interp, functions):
        if any(is_model_name(parameter.arg) for parameter in calls.parameters_of(function)):
            users.append(function)
        elif "load_state_dict" in function.text:
            loaders.append(function)
    if len(loaders) != 1 or not users:
        return
    start = interp.table
    models = models_in([_run_entry_point(interp, loaders[0], None)])
    loaded = interp.table
    for user in users:
        if len(models) == 1 and user.node not in interp.visited:
            models[0].returned_by = loaders[0].name
            interp.table = loaded
            _run_entry_point(interp, user, None, models[0])
    interp.table = start.with_new_models(loaded, interp.allocated_since(0))


def _run_class(interp: Interpreter, cls: Class) -> None:
    """Make one instance of a class, and run its methods as entry points."""
    interp.visited.add(cls.node)
    interp.start_entry_point()
    if _others_set_the_mode(interp, cls):
        return
    start = interp.table
    is_module = is_module_class(interp, cls)
    instance = None
    if not is_module:
        instance = interp.instances.get(cls) or _run_factories(interp, cls)
    instance = instance or _run_constructor(interp, cls)

    methods: dict[str, Function] = {}
    for known in cls.mro:
        for name in known.methods:
            is_entry_point = name != "__init__" and not (is_module and name == "forward")
            if is_entry_point and known.scope.source is cls.scope.source:
                methods[name] = find_method(interp, cls, name) or known.methods[name]
    names = _names_of_models(instance.attributes) | _names_of_models(cls.scope.top.names)
    relevant = prefilter.worth_running(list(methods.values()), names)
    entry_points = [one for one in methods.values() if one in relevant and not _is_hook(one, cls)]
    _run_entry_points(interp, entry_points, instance)
    interp.table = start


def _others_set_the_mode(interp: Interpreter, cls: Class) -> bool:
    """Whether a class is a plain module, which leaves the mode to its user, or a framework's."""
    bases = [last_name(base) for base in cls.node.bases]
    is_module = any(base.endswith(("Module", "PreTrainedModel")) for base in bases)
    if bases and "forward" in cls.methods:
        is_module = True
    if is_module and not drives_a_model(cls) and not prefilter.manages_modes(cls.text):
        return True
    names = [name for known in linearize(interp, cls) for name in known.methods]
    has_hooks = any(re.match(_FRAMEWORK_HOOK, name) for name in names)
    return any(has_hooks or "Lightning" in base for base in cls.external_bases)


def _is_hook(method: Function, cls: Class) -> bool:
    """Whether a base class in another file calls this method, and switches modes itself."""
    texts = [base.text for base in cls.mro if base.scope.source is not method.scope.source]
    return any(f"self.{method.name}(" in text and prefilter.switches_modes(text) for text in texts)


def _is_factory(method: Function) -> bool:
    """Whether this is a class method that makes an instance, such as `from_pretrained`."""
    return "classmethod" in method.decorators and "load_state_dict" in method.text


def _run_factories(interp: Interpreter, cls: Class) -> Object | None:
    for method in cls.methods.values():
        if _is_factory(method) and method.node not in interp.visited:
            _run_entry_point(interp, method, None)
    return interp.instances.get(cls)


def _run_constructor(interp: Interpreter, cls: Class) -> Object:
    instance = allocate(interp, cls, Site(cls.scope.source, cls.node))
    instance.argument_of = cls.name
    initializer = find_method(interp, cls, "__init__")
    if initializer:
        interp.constructing.append(instance)
        _run_entry_point(interp, initializer, instance)
        interp.constructing.pop()
    if instance.is_module:
        analyze_forward(instance, cls)
        interp.table = interp.table.unset(instance)  # Its user may call `eval()` on it.
    return instance


def _run_entry_points(
    interp: Interpreter, functions: list[Function], instance: Object | None
) -> None:
    start = interp.table
    users: dict[Function, list[Event]] = {}  # The functions that ran a model, without training it.
    for function in _callers_first(interp, functions):
        if function.node in interp.visited:
            continue
        allocated = len(interp.allocated)
        backward_passes = interp.trace.backward_passes
        events = _collect_events(interp, function, instance, start)
        new = interp.allocated_since(allocated)
        trains = interp.trace.backward_passes > backward_passes
        if trains:
            interp.mark_skippable(start)
        changed = interp.table.changed_since(start)
        touches_a_model = changed or any(obj.is_module for obj in new)
        runs_a_model = any(event.model.root.is_module for event in events)
        if touches_a_model and (trains or not runs_a_model):
            # This one sets models up, and may come first. So the earlier users run again after it.
            first_set = {model for model in changed if start.modes(model) == {Mode.UNSET}}
            start = start.join(interp.table, only_there=new | first_set)
            for user, stale in users.items():
                for event in stale:
                    event.superseded = True
                if not interp.over_budget:
                    users[user] = _collect_events(interp, user, instance, start)
        else:
            start = start.with_new_models(interp.table, new)  # They may be kept on `self`.
        if events and not trains:
            users[function] = events
    interp.table = start


def _collect_events(
    interp: Interpreter, function: Function, instance: Object | None, start: ModeTable
) -> list[Event]:
    forwards = len(interp.trace.forwards)
    exports = len(interp.trace.exports)
    interp.table = start
    _run_entry_point(interp, function, instance)
    return [*interp.trace.forwards[forwards:], *interp.trace.exports[exports:]]


def _callers_first(interp: Interpreter, functions: list[Function]) -> list[Function]:
    """The functions that have not run yet. Those that another one calls come last."""
    waiting = [function for function in functions if function.node not in interp.visited]
    if len(waiting) < 2:
        return waiting
    called: set[str] = set()
    for function in functions:
        called |= set(re.findall(r"\b(\w+)\(", function.text)) - {function.name}
    return sorted(waiting, key=lambda function: function.name in called)


def _run_entry_point(
    interp: Interpreter, function: Function, instance: Object | None, model: Object | None = None
) -> Value:
    """Call a function with unknown arguments. `model` goes to the first one with a model's name."""
    spec = function.node.args
    parameters = [*calls.parameters_of(function), *filter(None, (spec.vararg, spec.kwarg))]
    arguments: dict[str, Value] = {}
    for parameter in parameters:
        argument = arguments[parameter.arg] = named_object(parameter.arg)
        argument.argument_of = (function.owner or function).name
        if parameter.annotation and last_name(parameter.annotation) == "Module":
            argument.is_module = True
    positional = [*spec.posonlyargs, *spec.args]
    for parameter, default in zip(reversed(positional), reversed(spec.defaults), strict=False):
        if isinstance(default, ast.Constant) and default.value is not None:
            arguments[parameter.arg] = Default(default.value)
    if parameters and function.owner and _is_factory(function):
        arguments[parameters[0].arg] = function.owner
    elif parameters and instance and not function.decorators & {"staticmethod", "classmethod"}:
        arguments[parameters[0].arg] = instance
    if model:
        arguments[next(filter(is_model_name, arguments))] = model
    interp.start_entry_point()
    result = calls.run_function(interp, function, arguments, None)
    results.escape(result.tags)
    return result
