"""Drive the linter's abstract interpreter over one file, and return what the file does to models.

The file runs from its top first. Then each entry point runs: a function or class that nothing in
the file has called. It gets an `Object`, a value of which nothing is known yet, for each argument.
The result is a `Trace`, the list of events such as forward calls that the lint rules read.

`interp.mode_table` says for each model which `train()` or `eval()` may be in force. A caller may
run the entry points in any order, so what one does to the modes must not simply carry over to the
next. Only the modes left by a function that sets a model up or trains it are kept as possibilities.
`prefilter` answers questions about code by searching its text, which is faster than running it.
"""

import ast
import re
from collections.abc import Sequence

from bnfold.lint import prefilter
from bnfold.lint.flow import calls, classes, expressions, statements
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import MAYBE_EVAL, NOT_SET_HERE
from bnfold.lint.flow.risk import analyze_forward
from bnfold.lint.flow.trace import Export, Forward, Trace, note_escape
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
    """The interpreter's state, joined to the three functions that act on it."""

    evaluate = expressions.evaluate
    run = statements.run
    call = calls.call_value


def trace_file(source: Source, project: Project, is_quick: bool) -> Trace:
    """Interpret a file. A quick pass finds each model's mode, but not all of its layers.

    The linter makes a full pass only if the quick one skipped code and suggests a mistake.
    """
    scope = Scope(source)
    scope.names["__name__"] = Constant("__main__")
    interp = _Interpreter(project, scope, is_quick)
    with interp.budget(_MAX_STATEMENTS_PER_ENTRY_POINT):
        interp.run(source.tree.body)
    while interp.defined:  # The `def` and `class` statements so far. Running one may add more.
        defined = _worth_running(interp.defined, scope.imported | scope.names, source)
        interp.defined = []
        _run_entry_points(interp, defined, None)
        for item in reversed(defined):  # Subclasses come first, and run inherited methods too.
            if isinstance(item, Class) and item.node not in interp.already_run:
                _run_class(interp, item)
    return interp.trace


def _worth_running(
    definitions: Sequence[Definition], variables: dict[str, Value], source: Source
) -> list[Definition]:
    """The definitions that touch a model, name a variable with one, or name another that does."""
    # A variable that a function declares `global` may be given a model later.
    names = set(prefilter.identifiers_in(" ".join(re.findall(r"global (.*)", source.text))))
    for name, value in variables.items():
        for obj in objects_in([value]):
            # `app = Detector()` with a model inside, `net = ...`, `m.cuda()` or `torch.load(path)`.
            holds_a_model = obj.cls and models_in(obj.attributes.values())
            if holds_a_model or obj.may_be_model or obj.moved_to_device or obj.enclosing_pickle:
                names.add(name)
    # A model zoo has hundreds of factories, which are slow to run and never use their model.
    definitions = [item for item in definitions if not _is_zoo_factory(item.node)]
    chosen: set[Definition] = set()
    found = [item for item in definitions if prefilter.touches_models(item.text)]
    while True:
        chosen.update(found)
        # Merely building a `Net` with untrained weights is no mistake, so its name does not count.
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
    """Get one instance of a class, and run its methods as entry points."""
    interp.already_run.add(cls.node)
    if _others_set_the_mode(interp, cls):
        return
    start = interp.mode_table
    is_module = classes.is_module_class(interp, cls)
    instance = None
    if not is_module:
        # An instance made by the file, or by a class method such as `from_file`, has real models.
        for factory in cls.methods.values():
            is_factory = "classmethod" in factory.decorators and "load_state_dict" in factory.text
            if is_factory and cls not in interp.instances:
                _run_entry_point(interp, factory, self_or_cls=cls)
        instance = interp.instances.get(cls)
    instance = instance or _run_constructor(interp, cls)

    # An imported `BaseTrainer` that has an `eval()` and calls `self.validate()` is taken to set the
    # mode first. So the `validate` of this class is no entry point.
    imported_bases = [base.text for base in cls.mro if base.scope.source is not interp.source]
    switching_text = " ".join(filter(prefilter.switches_modes, imported_bases))
    methods = []
    for name in dict.fromkeys(name for base in cls.mro for name in base.methods):
        if name == "__init__" or (is_module and name == "forward"):
            continue
        method = classes.find_method(interp, cls, name)
        is_called_by_base = f"self.{name}(" in switching_text
        if method and method.scope.source is interp.source and not is_called_by_base:
            methods.append(method)
    variables = cls.scope.top.names | instance.attributes
    _run_entry_points(interp, _worth_running(methods, variables, interp.source), instance)
    interp.mode_table = start


def _others_set_the_mode(interp: Interpreter, cls: Class) -> bool:
    """Whether a class is only a network, whose user sets the mode, or is run by a framework."""
    bases = [last_name(base) for base in cls.node.bases]
    has_module_base = any(base.endswith(("Module", "PreTrainedModel")) for base in bases)
    is_module = has_module_base or (bases and "forward" in cls.methods)
    if is_module and not classes.drives_a_model(cls) and not prefilter.manages_modes(cls.text):
        return True  # `class Net(nn.Module)`, but not a `Pipeline` or a module with its own `fit`.
    names = [name for known in classes.linearize(interp, cls) for name in known.methods]
    has_hooks = any(re.match(_FRAMEWORK_HOOK, name) for name in names)
    if has_hooks and cls.external_bases:  # Those are the bases that come from installed packages.
        return True
    return any("Lightning" in base for base in cls.external_bases)


def _run_constructor(interp: Interpreter, cls: Class) -> Object:
    """Build an instance as an unknown caller would, with unknown arguments."""
    instance = classes.allocate(interp, cls, Site(cls.scope.source, cls.node))
    instance.given_to_entry_point = cls.name
    initializer = classes.find_method(interp, cls, "__init__")
    if initializer:
        interp.constructing.append(instance)
        _run_entry_point(interp, initializer, instance)
        interp.constructing.pop()
    if instance.is_module:
        analyze_forward(instance, cls)  # This notes which of its children `forward` calls.
        # Its user may call `eval()` on it, so it is not known to be in train mode. Children that
        # `__init__` put in eval mode stay so.
        table = interp.mode_table
        kept = {obj: entry for obj, entry in table.entries.items() if table.modes(obj) & MAYBE_EVAL}
        interp.mode_table = table.assign(instance, NOT_SET_HERE).updated(kept)
    return instance


def _run_entry_points(
    interp: Interpreter, definitions: list[Definition], instance: Object | None
) -> None:
    """Run the functions among `definitions`. For methods, `instance` is their `self`."""
    start = interp.mode_table
    text = interp.source.text
    never_sets_a_mode = not prefilter.switches_modes(text) and "backward" not in text
    loaded_model = None
    for function in _in_likely_order([item for item in definitions if isinstance(item, Function)]):
        if function.node in interp.already_run:
            continue
        objects_before = len(interp.allocated)
        events_before = len(interp.trace.events)
        backward_passes_before = interp.trace.backward_passes
        interp.mode_table = start
        result = _run_entry_point(interp, function, instance, loaded_model)

        # A server will pass the result of `load_model()` to `predict(model, x)`, so do the same.
        if never_sets_a_mode and not instance and "load_state_dict" in function.text:
            models = [model for model in models_in([result]) if not model.given_to_entry_point]
            if len(models) == 1:
                loaded_model = models[0]
                loaded_model.returned_by_entry_point = function.name

        events = interp.trace.events[events_before:]
        uses = [event for event in events if isinstance(event, (Forward, Export))]
        trains = interp.trace.backward_passes > backward_passes_before
        # The modes that `setup()` or `fit()` leaves carry over to the next entry point. Those of
        # `predict()` must not, or its `eval()` would hide that `embed()` lacks one.
        is_setup = trains or not any(event.model.root.is_module for event in uses)
        new_objects = set(interp.allocated[objects_before:])
        # If this function made a model, or was the first to set it up, its mode is certain.
        for model, switches in interp.mode_table.changes_since(start).items():
            is_first_set = is_setup and start.switches(model) == NOT_SET_HERE
            if is_first_set or new_objects.intersection(model.ancestry()):
                start = start.updated({model: switches})
        if is_setup:
            start = start.join(interp.mode_table)  # Its other switches are only possible.
    interp.mode_table = start


def _in_likely_order(functions: list[Function]) -> list[Function]:
    """Those that set a model up, then those that use it, and last those that another one calls."""
    called: set[str] = set()
    for function in functions:
        called |= set(re.findall(r"\b(\w+)\(", function.text)) - {function.name}

    def rank(function: Function) -> tuple[bool, bool, bool]:
        is_user = bool(words(function.name) & SERVING)  # Such as `predict` or `evaluate`.
        return function.name in called, is_user, not prefilter.manages_modes(function.text)

    return sorted(functions, key=rank)


def _run_entry_point(
    interp: Interpreter,
    function: Function,
    self_or_cls: Object | Class | None,
    model: Object | None = None,
) -> Value:
    """Call a function with unknown arguments. `model` goes to those that are named like one."""
    spec = function.node.args
    parameters = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg]
    arguments: dict[str, Value] = {}
    for parameter in filter(None, parameters):
        default = function.parameters.get(parameter.arg)
        argument = Object(name=parameter.arg)
        argument.given_to_entry_point = (function.owner or function).name
        if parameter.annotation and last_name(parameter.annotation) == "Module":
            argument.is_module = True
        if isinstance(default, ast.Constant) and default.value is not None:
            argument = Default(default.value)  # The likely value, though a caller may change it.
        elif model and is_model_name(parameter.arg):
            argument = model
        arguments[parameter.arg] = argument
    takes_no_self = function.decorators & {"staticmethod", "classmethod"}
    if self_or_cls and arguments and (isinstance(self_or_cls, Class) or not takes_no_self):
        arguments[next(iter(arguments))] = self_or_cls
    interp.reachable = True
    interp.awaiting_step = []  # This function's optimizer steps are not for earlier losses.
    with interp.budget(_MAX_STATEMENTS_PER_ENTRY_POINT):
        result = calls.run_function(interp, function, arguments, caller=None)
    note_escape(result.tags)  # The unknown caller may call `backward()` on a returned result.
    return result
