"""Find the paths through one method, by running it on symbols with every answer to its choices.

A symbol stands for any value, and a `Run` writes down one path: what the code did with symbols,
and each *choice*, where Python needed a real answer (`symbols.py`). The sandbox keeps that code
from touching anything real. This method has four paths:

    def forward(self, x, skip=None):
        y = self.conv(x) if len(x) > 1 else x     # a choice between True and False
        return y if skip is None else y + skip    # a choice between a symbol and None for `skip`

A choice's `question` is its place in the code, and its `answer` is a number from 0. A run is given
the answers to its first choices. After those it repeats an answer that let an earlier run return,
or else takes 0. Each answer to each question is tried. Their combinations are tried up to a budget.
"""

import inspect
import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, EnumType
from typing import Any

from torch import Tensor, nn

from bnfold.torch.blocks.names import (
    bound_method,
    names_in,
    names_in_function,
    names_in_method,
    parameters_of_callees,
)
from bnfold.torch.blocks.opaque import within_reach
from bnfold.torch.blocks.sandbox import Attribute, ModelIndex, Sandbox
from bnfold.torch.blocks.symbols import Kind, Run, Stop
from bnfold.torch.model.private import children_of

Arguments = dict[int | str, Any]
"""Those of a recorded call, by position or keyword. The class `Tensor` stands for each tensor."""

_MAX_RUNS = 500
_MAX_RANK = 5  # so that `n, c, d, h, w = x.shape` finds its length
_MAX_OPERATIONS = 5000
_BRIEF_SEARCH = 1000  # a brief search ends after this many operations and choices in all


@dataclass
class Exploration:
    """What a method can do. A path that raises is left out, since it gives no wrong result."""

    returning: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)
    """The runs that may not show all that the real code would do."""
    has_every_combination: bool = True
    looks_up_symbol: bool = False
    """Whether a run ended at a key that could be any, as in `dict(self.named_modules())[name]`."""
    assigned: set[Attribute] = field(default_factory=set)
    """The attributes that it may set."""
    tested_classes: set[str] = field(default_factory=set)
    """The modules whose class it asks for."""
    exposed: set[nn.Module] = field(default_factory=set)
    """The modules that a hook of its own, or other code that is not followed, may use."""


def explore(
    index: ModelIndex,
    module: nn.Module,
    method: str,
    recorded: Sequence[Arguments],
    budget: int,
    is_brief: bool,
) -> Exploration:
    """Follow a method along its paths.

    Args:
        index: The model that the module is a part of.
        module: The module whose method it is.
        method: The method's name.
        recorded: The recorded calls of this method. They show which arguments are tensors.
        budget: The number of runs after which no further combination of answers is tried.
        is_brief: Whether to give up early. Any search does so once it has an unfinished run.
    """
    found = Exploration()
    function = bound_method(module, method)
    parameters = list(inspect.signature(function).parameters.values())
    # Lengths and indices are tried up to the size of the module's longest container.
    sizes = [len(children_of(part)) for part in (module, *module.children())]
    max_length = max(_MAX_RANK, *sizes)
    max_operations = _MAX_OPERATIONS + 10 * sum(sizes)

    usual_answers: dict[Hashable, int] = {}  # those that let a run return
    tried: set[tuple[Hashable, int]] = set()
    # The runs still to make, each as its first answers. Those with an untried answer go first.
    new_answers: deque[list[int]] = deque([[]])
    combinations: deque[list[int]] = deque()
    raising = []
    work = 0
    for count in range(1, _MAX_RUNS + 1):
        given = (new_answers or combinations).popleft()
        run = Run(
            path=index.path_by_id[id(module)],
            method=method,
            given_answers=given,
            usual_answers=usual_answers,
            max_length=max_length,
            max_operations=max_operations,
        )
        sandbox = Sandbox(index, run)
        error = _run_once(sandbox, function, parameters, recorded)
        exposed, settings = within_reach(run, index.modules)
        found.exposed |= exposed
        found.assigned.update(sandbox.assigned, settings)
        found.tested_classes |= sandbox.tested_classes
        # A run has a gap where the code did something with a symbol that no choice covers.
        if run.gaps or _is_caused_by_symbols(error):
            found.unfinished.append(run)
            found.looks_up_symbol |= isinstance(error, KeyError) and "Symbol" in str(error)
        elif error is None:
            found.returning.append(run)
            for choice in run.choices:
                usual_answers.setdefault(choice.question, choice.answer)
        elif run.called_modules or (method != "forward" and not isinstance(error, AttributeError)):
            raising.append(run)

        # Queue the runs that start as this one did, and then give another answer. Only the first
        # `combined_count` answers of a choice are tried again in other combinations.
        answers = [choice.answer for choice in run.choices]
        tried.update((choice.question, choice.answer) for choice in run.choices)
        for position, choice in enumerate(run.choices[len(given) :], len(given)):
            for answer in range(choice.answer_count):
                if (choice.question, answer) not in tried:
                    tried.add((choice.question, answer))
                    new_answers.append([*answers[:position], answer])
                elif answer != choice.answer and answer < choice.combined_count:
                    combinations.append([*answers[:position], answer])
        if not new_answers and not (combinations and count < budget):
            break
        work += len(run.operations) + len(run.choices)
        if count == _MAX_RUNS or ((is_brief or found.unfinished) and work > _BRIEF_SEARCH):
            found.unfinished.append(run)  # this shows that the search gave up
            break
    found.has_every_combination = not combinations
    # A method that never returns was misunderstood. That is not so for a forward that only raises,
    # or for a method that needs an attribute which the module does not have yet.
    if not found.returning:
        found.unfinished += raising
    return found


def _run_once(
    sandbox: Sandbox,
    function: Any,
    parameters: Sequence[inspect.Parameter],
    recorded: Sequence[Arguments],
) -> BaseException | None:
    """Run a method on symbols, and return what it raises."""
    tracer = sys.gettrace()
    try:
        args, kwargs = _arguments(sandbox, function, parameters, recorded)
        sandbox.record_result(sandbox.wrap(function)(*args, **kwargs))
    except (Stop, Exception) as error:
        return error
    finally:
        if sys.gettrace() is not tracer:  # the run has set its own, to stop an endless loop
            sys.settrace(tracer)
    return None


def _is_caused_by_symbols(error: BaseException | None) -> bool:
    """Whether the error may come from running on symbols, so that real values would go on."""
    if isinstance(error, Stop | RecursionError | NameError):
        return True
    # The message of such an error names the class of the stand-in that Python could not use.
    is_builtin_error = isinstance(error, TypeError | AttributeError | KeyError)
    return is_builtin_error and ("Symbol" in str(error) or "ReadOnly" in str(error))


def _arguments(
    sandbox: Sandbox,
    function: Any,
    parameters: Sequence[inspect.Parameter],
    recorded: Sequence[Arguments],
) -> tuple[list[Any], dict[str, Any]]:
    """Choose the arguments for one run. `*args` gets up to three, `**kwargs` none, one or all."""
    run = sandbox.run
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for position, parameter in enumerate(parameters):
        name = parameter.name
        examples = [call.get(key) for call in recorded for key in (position, name)]
        if parameter.kind is parameter.VAR_POSITIONAL:
            for extra in range(position, position + run.choose(name, answer_count=4)):
                is_tensor = any(call.get(extra) is Tensor for call in recorded)
                args.append(run.add(Kind.ARGUMENT, name, is_tensor=is_tensor))
        elif parameter.kind is parameter.VAR_KEYWORD:
            keys = _keywords(function, parameters)
            options = [[], *([key] for key in keys), keys]
            for key in options[run.choose(name, len(options), combined_count=1)]:
                optional = inspect.Parameter(key, parameter.KEYWORD_ONLY, default=None)
                kwargs[key] = _argument(sandbox, function, optional, position + 1, ())
        elif parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = _argument(sandbox, function, parameter, position, examples)
        else:
            args.append(_argument(sandbox, function, parameter, position, examples))
    return args, kwargs


def _argument(
    sandbox: Sandbox,
    function: Any,
    parameter: inspect.Parameter,
    position: int,
    examples: Sequence[Any],
) -> Any:
    """Choose a symbol, or a real None, bool, enum member or default.

    A symbol cannot intercept a test such as `mask is None`, so those values are passed for real.
    """
    special: list[Any] = [None] if position > 0 else []
    for known in (parameter.default, *examples):
        if isinstance(known, bool):
            special += [True, False]
        elif isinstance(known, Enum):
            special += type(known)
    if parameter.default is None:  # that tells nothing of the values that it stands in for
        special += [True, False, *_enum_members(function)]
    if parameter.default is not parameter.empty:
        special.append(parameter.default)
    special = list({id(value): value for value in special}.values())  # each value once

    answer = 0
    if special:
        answer = sandbox.run.choose(parameter.name, len(special) + 1, combined_count=2)
    if answer:  # the answer 0 stands for a symbol
        return sandbox.wrap(special[answer - 1])
    is_tensor = Tensor in examples or (position == 0 and not examples)
    return sandbox.run.add(Kind.ARGUMENT, parameter.name, is_tensor=is_tensor)


def _enum_members(function: Any) -> list[Enum]:
    """The members of each enum that a function names."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    named = [namespace.get(name) for name in sorted(names_in_function(function))]
    enums: list[Any] = [each for each in named if isinstance(each, EnumType)]
    return [member for enum in enums for member in enum]


def _keywords(function: Any, parameters: Sequence[inspect.Parameter]) -> list[str]:
    """The possible keys of a method's `**kwargs`: its strings, and its callees' parameters."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return []
    keys = set(names_in(code).difference(code.co_names))
    if isinstance(getattr(function, "__self__", None), nn.Module):
        module = function.__self__
        keys |= parameters_of_callees(module, names_in_method(module, function.__name__))
    return sorted(filter(str.isidentifier, keys - {each.name for each in parameters}))
