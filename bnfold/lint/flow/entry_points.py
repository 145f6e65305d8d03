"""Interpret a file from its top, then from each function and method that nothing in it calls.

The result is the trace: what the file does to models. Such an entry point gets unknown objects as
its arguments. Its callers may run the entry points in any order, so each starts from the same mode
table (`interp.table`), plus the modes that those which set a model up may have left.
"""

import ast
import re
from collections.abc import Sequence

from bnfold.lint import prefilter
from bnfold.lint.flow import calls, classes, expressions, statements
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import MAYBE_EVAL, UNSET
from bnfold.lint.flow.risk import analyze_forward
from bnfold.lint.flow.trace import Export, Forward, Trace, escape
from bnfold.lint.flow.values import (
    Class,
    Constant,
    Default,
    Function,
    Object,
    Scope,
    Value,
    models_in,
    objects_in,
)
from bnfold.lint.naming import SERVING, is_model_name, last_name, words
from bnfold.lint.project import Project
from bnfold.lint.source import Site, Source

_MAX_STATEMENTS_PER_ENTRY_POINT = 5_000
# Lightning and its like set the mode before they call these.
_FRAMEWORK_HOOK = r"(?:training|validation|test|predict)_step|on_(?:validation|test|predict|train)_"

Definition = Function | Class


class _Interpreter(Interpreter):
    evaluate = expressions.evaluate
    run = statements.run
    call = calls.call_value


def trace_file(source: Source, project: Project, is_quick: bool) -> Trace:
    """Interpret a file. A quick pass finds each model's mode, but not all of its layers."""
    scope = Scope(source)
    scope.names["__name__"] = Constant("__main__")
    interp = _Interpreter(project, scope, is_quick)
    with interp.budget(_MAX_STATEMENTS_PER_ENTRY_POINT):
        interp.run(source.tree.body)
    while interp.defined:  # Running a function may define more.
        defined = _worth_running(interp.defined, scope.imported | scope.names, source)
        interp.defined = []
        _run_entry_points(interp, defined, None)
        for item in reversed(defined):  # Subclasses come first.
            if isinstance(item, Class) and item.node not in interp.visited:
                _run_class(interp, item)
    return interp.trace


def _worth_running(
    definitions: Sequence[Definition], variables: dict[str, Value], source: Source
) -> list[Definition]:
    """The definitions that touch a model, name a variable with one, or name another that does."""
    names = set(re.findall(r"\w+", " ".join(re.findall(r"global (.*)", source.text))))
    for name, value in variables.items():
        for obj in objects_in([value]):
            holds_one = obj.cls and models_in(obj.attributes.values())
            if holds_one or obj.may_be_model or obj.moved or obj.pickle:
                names.add(name)
    definitions = [item for item in definitions if not _is_zoo_factory(item.node)]
    chosen: set[Definition] = set()
    found = [item for item in definitions if prefilter.touches_models(item.text)]
    while True:
        chosen.update(found)
        names.update(item.name for item in found if not prefilter.is_untrained_module(item.text))
        rest = [item for item in definitions if item not in chosen]
        found = [item for item in rest if names & prefilter.identifiers_in(item.text)]
        if not found:
            return [item for item in definitions if item in chosen]


def _is_zoo_factory(node: ast.AST) -> bool:
    """Whether a function only builds a model, like `resnet50(pretrained=False, **kwargs)`."""
    if not isinstance(node, ast.FunctionDef) or not node.args.kwarg:
        return False
    names = {parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)}
    return bool(names & {"pretrained", "weights"}) and isinstance(node.body[-1], ast.Return)


def _run_class(interp: Interpreter, cls: Class) -> None:
    """Make one instance of a class, and run its methods as entry points."""
    interp.visited.add(cls.node)
    if _others_set_the_mode(interp, cls):
        return
    start = interp.table
    is_module = classes.is_module_class(interp, cls)
    for factory in cls.methods.values():  # Such as `from_pretrained`.
        is_factory = "classmethod" in factory.decorators and "load_state_dict" in factory.text
        if is_factory and not is_module and cls not in interp.instances:
            _run_entry_point(interp, factory, cls)
    instance = None if is_module else interp.instances.get(cls)
    instance = instance or _run_constructor(interp, cls)

    methods = []
    inherited = [base.text for base in cls.mro if base.scope.source is not interp.source]
    switching_bases = " ".join(filter(prefilter.switches_modes, inherited))
    for name in dict.fromkeys(name for known in cls.mro for name in known.methods):
        method = classes.find_method(interp, cls, name)
        is_hook = f"self.{name}(" in switching_bases or (is_module and name == "forward")
        if method and method.scope.source is interp.source and name != "__init__" and not is_hook:
            methods.append(method)
    variables = cls.scope.top.names | instance.attributes
    _run_entry_points(interp, _worth_running(methods, variables, interp.source), instance)
    interp.table = start


def _others_set_the_mode(interp: Interpreter, cls: Class) -> bool:
    """Whether a class is a plain module, which leaves the mode to its user, or a framework's."""
    bases = [last_name(base) for base in cls.node.bases]
    has_module_base = any(base.endswith(("Module", "PreTrainedModel")) for base in bases)
    is_module = has_module_base or (bases and "forward" in cls.methods)
    if is_module and not classes.drives_a_model(cls) and not prefilter.manages_modes(cls.text):
        return True
    names = [name for known in classes.linearize(interp, cls) for name in known.methods]
    has_hooks = any(re.match(_FRAMEWORK_HOOK, name) for name in names)
    return any(has_hooks or "Lightning" in base for base in cls.external_bases)


def _run_constructor(interp: Interpreter, cls: Class) -> Object:
    instance = classes.allocate(interp, cls, Site(cls.scope.source, cls.node))
    instance.argument_of = cls.name
    initializer = classes.find_method(interp, cls, "__init__")
    if initializer:
        interp.constructing.append(instance)
        _run_entry_point(interp, initializer, instance)
        interp.constructing.pop()
    if instance.is_module:
        analyze_forward(instance, cls)
        # Its user may call `eval()` on it. Children that are in eval mode stay so.
        table = interp.table
        kept = {obj: entry for obj, entry in table.entries.items() if table.modes(obj) & MAYBE_EVAL}
        interp.table = table.assign(instance, UNSET).updated(kept)
    return instance


def _run_entry_points(
    interp: Interpreter, definitions: list[Definition], instance: Object | None
) -> None:
    start = interp.table
    text = interp.source.text
    leaves_mode_to_caller = not prefilter.switches_modes(text) and "backward" not in text
    loaded = None
    for function in _in_likely_order([item for item in definitions if isinstance(item, Function)]):
        if function.node in interp.visited:
            continue
        allocated = len(interp.allocated)
        events = len(interp.trace.events)
        backward_passes = interp.trace.backward_passes
        interp.table = start
        result = _run_entry_point(interp, function, instance, loaded)

        # A caller will pass the result of `load_model()` to `predict(model, x)`.
        if leaves_mode_to_caller and not instance and "load_state_dict" in function.text:
            models = [model for model in models_in([result]) if not model.argument_of]
            if len(models) == 1:
                loaded = models[0]
                loaded.returned_by = function.name

        uses = [one for one in interp.trace.events[events:] if isinstance(one, (Forward, Export))]
        runs_a_model = any(event.model.root.is_module for event in uses)
        sets_up = interp.trace.backward_passes > backward_passes or not runs_a_model
        new = set(interp.allocated[allocated:])
        changes = interp.table.changes_since(start)
        for model, switches in changes.items():
            if new.intersection(model.ancestry()) or (sets_up and start.switches(model) == UNSET):
                start = start.updated({model: switches})
        if sets_up:
            start = start.join(interp.table)
    interp.table = start


def _in_likely_order(functions: list[Function]) -> list[Function]:
    """Those that set a model up, then those that use it, and last those that another one calls."""
    called: set[str] = set()
    for function in functions:
        called |= set(re.findall(r"\b(\w+)\(", function.text)) - {function.name}

    def rank(function: Function) -> tuple[bool, bool, bool]:
        is_user = bool(words(function.name) & SERVING)
        return function.name in called, is_user, not prefilter.manages_modes(function.text)

    return sorted(functions, key=rank)


def _run_entry_point(
    interp: Interpreter,
    function: Function,
    first: Object | Class | None,
    model: Object | None = None,
) -> Value:
    """Call a function with unknown arguments, but for `self` and for one with a model's name."""
    spec = function.node.args
    arguments: dict[str, Value] = {}
    for parameter in filter(
        None, (*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg)
    ):
        default = function.parameters.get(parameter.arg)
        argument = Object(name=parameter.arg)
        argument.argument_of = (function.owner or function).name
        argument.is_module = last_name(parameter.annotation or parameter) == "Module"
        if isinstance(default, ast.Constant) and default.value is not None:
            argument = Default(default.value)
        elif model and is_model_name(parameter.arg):
            argument = model
        arguments[parameter.arg] = argument
    is_static = isinstance(first, Object) and function.decorators & {"staticmethod", "classmethod"}
    if first and arguments and not is_static:
        arguments[next(iter(arguments))] = first
    interp.reachable = True
    interp.awaiting_step = []
    with interp.budget(_MAX_STATEMENTS_PER_ENTRY_POINT):
        result = calls.run_function(interp, function, arguments, None)
    escape(result.tags)
    return result
