"""Run a file from its top, then from each function and method that nothing in it calls."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from bnfold.lint.flow import effects
from bnfold.lint.flow.calls import call_value, enter
from bnfold.lint.flow.expressions import evaluate
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.models.construction import allocate
from bnfold.lint.flow.models.reach import survey
from bnfold.lint.flow.modes import Mode, Modes
from bnfold.lint.flow.names import drives_a_model, find_method, is_module_class, lineage
from bnfold.lint.flow.operations import named, things_in
from bnfold.lint.flow.project import Project
from bnfold.lint.flow.relevance import manages_modes, switches_modes, worth_running
from bnfold.lint.flow.statements import run
from bnfold.lint.flow.trace import Event, Trace
from bnfold.lint.flow.values import Call, Class, Constant, Function, Scope, Thing, Usual, Value
from bnfold.lint.source import Site, Source
from bnfold.lint.vocabulary import is_model_name, last_name

# Lightning and its like set the mode before they call these.
_FRAMEWORK_HOOK = re.compile(
    r"(?:training|validation|test|predict)_step|on_(?:validation|test|predict|train)_\w+"
)


class Interpreter(Machine):
    def evaluate(self, node: ast.expr) -> Value:
        return evaluate(self, node)

    def run(self, body: list[ast.stmt]) -> None:
        run(self, body)

    def call(self, callee: Value, call: Call) -> Value:
        return call_value(self, callee, call)


def trace_file(source: Source, project: Project, outline: bool) -> Trace:
    """An `outline` is quicker, and shows which mode each model is in but not which layers it has."""
    scope = Scope(source)
    scope.names["__name__"] = Constant("__main__")
    machine = Interpreter(project, scope, outline)
    machine.modules[source.path] = scope
    machine.run(source.tree.body)
    top = machine.frames[0]
    while top.defined:
        defined, top.defined = [item for item in top.defined if item.scope.source is source], []
        defined = worth_running(defined, _model_names(scope.names) | _globals_of(source))
        functions = [item for item in defined if isinstance(item, Function)]
        _run_loader_and_users(machine, functions, source)
        _run_entries(machine, functions, None)
        for cls in reversed(
            [item for item in defined if isinstance(item, Class)]
        ):  # Subclasses first.
            _run_class(machine, cls)
    return machine.trace


def _run_loader_and_users(machine: Machine, functions: list[Function], source: Source) -> None:
    """One function loads a model, others take one, and none sets a mode or trains: a caller will join them up."""
    if switches_modes(source.text) or "backward" in source.text:
        return
    idle = [
        function for function in _callers_first(functions) if function.node not in machine.visited
    ]
    users = [function for function in idle if any(map(is_model_name, _parameters(function)))]
    loaders = [function for function in idle if function not in users and _loads_weights(function)]
    if len(loaders) != 1 or not users:
        return
    start = machine.modes
    models = effects.models_in([_run_entry(machine, loaders[0], None)])
    loaded = machine.modes
    for user in users if len(models) == 1 else ():
        if user.node not in machine.visited:
            models[0].returned_by, machine.modes = loaders[0].name, loaded
            _run_entry(machine, user, None, models[0])
    machine.modes = start.with_newcomers(loaded, set(machine.born))


def _loads_weights(function: Function) -> bool:
    return "load_state_dict" in function.scope.source.text_of(function.node)


def _parameters(function: Function) -> list[str]:
    spec = function.node.args
    return [p.arg for p in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs)]


def _model_names(variables: dict[str, Value]) -> set[str]:
    def may_hold_model(thing: Thing) -> bool:
        holds_one = thing.cls is not None and bool(effects.models_in([*thing.attributes.values()]))
        return holds_one or effects.may_be_model(thing) or thing.unpickled or thing.moved

    return {
        name for name, value in variables.items() if any(map(may_hold_model, things_in([value])))
    }


def _globals_of(source: Source) -> set[str]:
    return {
        name
        for names in re.findall(r"global (.*)", source.text)
        for name in re.findall(r"\w+", names)
    }


def _run_class(machine: Machine, cls: Class) -> None:
    if not cls.methods or cls.node in machine.visited:
        return
    machine.visited.add(cls.node)
    machine.alive = True
    machine.renew_budget()
    if _leaves_the_mode_to_its_owner(cls):
        return
    classes = lineage(machine, cls)
    has_hooks = any(_FRAMEWORK_HOOK.fullmatch(name) for known in classes for name in known.methods)
    if any(has_hooks or "Lightning" in base for base in cls.foreign_bases):
        return
    start = machine.modes
    built = (
        None
        if is_module_class(machine, cls)
        else machine.instances.get(cls) or _from_factory(machine, cls)
    )
    instance = built or _build_for_unseen_caller(machine, cls)
    own = [known for known in classes if known.scope.source is cls.scope.source]
    names = dict.fromkeys(name for known in own for name in known.methods if name != "__init__")
    if is_module_class(machine, cls):
        names.pop("forward", None)
    methods: list[Function | Class] = [
        method for name in names if (method := find_method(machine, cls, name))
    ]
    methods = worth_running(
        methods, _model_names(instance.attributes) | _model_names(cls.scope.top.names)
    )
    entries = [
        method
        for method in methods
        if isinstance(method, Function) and not _is_hook(method, classes)
    ]
    _run_entries(machine, entries, instance)
    machine.modes = start


def _leaves_the_mode_to_its_owner(cls: Class) -> bool:
    """Whether others set this class's mode. So for a module, unless it switches modes, loads, trains or exports."""
    bases = [last_name(base) for base in cls.node.bases]
    is_module = "forward" in cls.methods or any(
        base.endswith(("Module", "PreTrainedModel")) for base in bases
    )
    if not bases or not is_module or drives_a_model(cls.node):
        return False
    return not manages_modes(cls.scope.source.text_of(cls.node))


def _is_hook(method: Function, classes: list[Class]) -> bool:
    """Whether a base class in another file calls this method, and switches modes itself."""
    bases = [base for base in classes if base.scope.source is not method.scope.source]
    texts = [base.scope.source.text_of(base.node) for base in bases]
    return any(f"self.{method.name}(" in text and switches_modes(text) for text in texts)


def _from_factory(machine: Machine, cls: Class) -> Thing | None:
    """The instance that a class method such as `from_pretrained` makes."""
    for method in cls.methods.values():
        is_factory = "classmethod" in method.decorators and _loads_weights(method)
        if is_factory and method.node not in machine.visited:
            _run_entry(machine, method, None)
    return machine.instances.get(cls)


def _build_for_unseen_caller(machine: Machine, cls: Class) -> Thing:
    instance = allocate(machine, cls, Site(cls.scope.source, cls.node))
    instance.argument_of = cls.node.name
    if initializer := find_method(machine, cls, "__init__"):
        machine.building.append(instance)
        _run_entry(machine, initializer, instance)
        machine.building.pop()
    if instance.is_module:
        survey(machine, instance, cls)
        # Its owner may call `eval()` on it, and then its `forward` may be one of its many methods.
        machine.modes = machine.modes.unset(instance)
    return instance


def _run_entries(machine: Machine, functions: list[Function], instance: Thing | None) -> None:
    """Callers may run these in any order, so each starts from the same state, after whatever sets the models up."""
    start = machine.modes
    users: dict[Function, list[Event]] = {}
    if all(function.node in machine.visited for function in functions):
        return
    for function in _callers_first(functions):
        if function.node in machine.visited:
            continue
        born, passes = len(machine.born), machine.trace.backward_passes
        events = _events_of(machine, function, instance, start)
        trains = machine.trace.backward_passes > passes
        if trains:
            machine.mark_optional(start)
        is_setup = trains or not any(event.model.root.is_module for event in events)
        if is_setup and (prepared := _after_setup(start, machine.modes, machine.born[born:])):
            start = prepared
            for user, stale in users.items():
                for event in stale:
                    event.withdrawn = True
                users[user] = [] if machine.tired else _events_of(machine, user, instance, start)
        else:
            start = start.with_newcomers(
                machine.modes, set(machine.born[born:])
            )  # They may be kept on `self`.
        if events and not trains:
            users[function] = events
    machine.modes = start


def _events_of(
    machine: Machine, function: Function, instance: Thing | None, start: Modes
) -> list[Event]:
    trace = machine.trace
    machine.modes, forwards, exports = start, len(trace.forwards), len(trace.exports)
    _run_entry(machine, function, instance)
    return [*trace.forwards[forwards:], *trace.exports[exports:]]


def _after_setup(before: Modes, after: Modes, born: list[Thing]) -> Modes | None:
    """The state if a setup function may or may not have run, or None if it touched no model."""
    changed = after.changed_since(before)
    if not changed and not any(thing.is_module for thing in born):
        return None
    unset = {model for model in changed if before.kinds(model) == {Mode.UNSET}}
    return before.join(after, None, (set(), set(born) | unset))


def _callers_first(functions: Sequence[Function]) -> list[Function]:
    called: set[str] = set()
    for function in functions:
        if not isinstance(function.node, ast.Lambda):
            called |= set(
                re.findall(r"\b(\w+)\(", function.scope.source.text_of(function.node))
            ) - {function.name}
    return sorted(functions, key=lambda function: function.name in called)


def _run_entry(
    machine: Machine, function: Function, instance: Thing | None, model: Thing | None = None
) -> Value:
    """`model` is given for the first parameter that is named as one."""
    spec = function.node.args
    owner = function.owner.node.name if function.owner else function.name
    parameters = [
        *spec.posonlyargs,
        *spec.args,
        *spec.kwonlyargs,
        *filter(None, (spec.vararg, spec.kwarg)),
    ]
    names: dict[str, Value] = {}
    for parameter in parameters:
        argument = names[parameter.arg] = named(parameter.arg, owner)
        argument.is_module = (
            parameter.annotation is not None and last_name(parameter.annotation) == "Module"
        )
    for parameter, default in zip(
        reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False
    ):
        if isinstance(default, ast.Constant) and default.value is not None:
            names[parameter.arg] = Usual(default.value)
    if instance and parameters and not function.decorators & {"staticmethod", "classmethod"}:
        names[parameters[0].arg] = instance
    elif (
        function.owner
        and parameters
        and "classmethod" in function.decorators
        and _loads_weights(function)
    ):
        names[parameters[0].arg] = function.owner
    if model:
        names[next(filter(is_model_name, names))] = model
    machine.renew_budget()
    machine.alive, machine.awaiting_step = True, []
    result = enter(machine, function, names, None)
    effects.let_out(result.tags)
    return result
