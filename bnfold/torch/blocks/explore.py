"""Find the paths through one method, by running it on symbols with every answer to its choices.

The choices are those of `symbols.py`, and one for each argument, since `skip is None` asks the
symbol nothing. Each answer to each question is tried. Their combinations are tried up to a budget.
"""

import inspect
import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor, nn

from bnfold.torch.blocks.methods import names_in
from bnfold.torch.blocks.ports import called_modules
from bnfold.torch.blocks.sandbox import Effects, ModelIndex, Sandbox
from bnfold.torch.blocks.symbols import CannotFollow, Kind, Operation, Run
from bnfold.torch.model.private import children_of
from bnfold.torch.trace.calls import Frame

_MAX_RUNS = 500
_MAX_RANK = 5  # so that `n, c, d, h, w = x.shape` finds its length
_MAX_OPERATIONS = 5000


@dataclass
class Paths:
    """What a method can do."""

    returning: list[list[Operation]] = field(default_factory=list)
    """The operations of each path that returns. A path that raises gives no wrong result."""
    unfinished: list[list[Operation]] = field(default_factory=list)
    """The paths that could not be followed to their end."""
    has_every_combination: bool = True
    effects: Effects = field(default_factory=Effects)


def explore(
    index: ModelIndex, module: nn.Module, method: str, seen: Sequence[Frame], budget: int
) -> Paths:
    """Follow a method along its paths.

    Args:
        index: The model that the module is a part of.
        module: The module whose method it is.
        method: The method's name.
        seen: The recorded calls of this method. They show which arguments are tensors.
        budget: The number of runs after which no further combination of answers is tried.
    """
    paths = Paths()
    function = getattr(module, method)
    sizes = [len(children_of(part)) for part in (module, *module.children())]
    longest = max(_MAX_RANK, *sizes)
    parameters = list(inspect.signature(function).parameters.values())

    usual_answers: dict[Hashable, int] = {}
    tried: set[tuple[Hashable, int]] = set()
    new_answers: deque[list[int]] = deque([[]])
    combinations: deque[list[int]] = deque()
    raising: list[list[Operation]] = []
    runs = 0
    while (new_answers or (combinations and runs < budget)) and not paths.unfinished:
        runs += 1
        given = (new_answers or combinations).popleft()
        run = Run(given, usual_answers, longest, _MAX_OPERATIONS + 10 * sum(sizes))
        sandbox = Sandbox(index, run)
        sandbox.effects = paths.effects
        error = _run_once(sandbox, function, parameters, seen)
        if run.failures or _is_caused_by_symbols(error):
            paths.unfinished.append(run.operations)
        elif error is None:
            paths.returning.append(run.operations)
            for choice in run.choices:
                usual_answers.setdefault(choice.question, choice.answer)
        else:
            raising.append(run.operations)
        if runs > _MAX_RUNS:
            paths.unfinished.append(run.operations)

        answers = [choice.answer for choice in run.choices]
        tried.update((choice.question, choice.answer) for choice in run.choices)
        for position, choice in enumerate(run.choices[len(given) :], len(given)):
            for answer in range(choice.answers):
                if (choice.question, answer) not in tried:
                    tried.add((choice.question, answer))
                    new_answers.append([*answers[:position], answer])
                elif answer != choice.answer and answer < choice.combined:
                    combinations.append([*answers[:position], answer])
    paths.has_every_combination = not combinations
    if not paths.returning:  # a method that runs layers and never returns was misunderstood
        paths.unfinished += [run for run in raising if called_modules(run)]
    return paths


def _run_once(
    sandbox: Sandbox, function: Any, parameters: Sequence[inspect.Parameter], seen: Sequence[Frame]
) -> BaseException | None:
    """Run a method on symbols, and return what it raises."""
    tracer = sys.gettrace()
    try:
        args, kwargs = _arguments(sandbox, function, parameters, seen)
        sandbox.finish(sandbox.view(function)(*args, **kwargs))
    except (CannotFollow, Exception) as error:
        return error
    finally:
        if sys.gettrace() is not tracer:  # an endless loop was stopped
            sys.settrace(tracer)
    return None


def _is_caused_by_symbols(error: BaseException | None) -> bool:
    """Whether only the symbols caused an error. Python's own errors name the type at fault."""
    if isinstance(error, CannotFollow | RecursionError | NameError):
        return True
    is_pythons = isinstance(error, TypeError | AttributeError | KeyError)
    return is_pythons and ("Symbol" in str(error) or "View" in str(error))


def _arguments(
    sandbox: Sandbox, function: Any, parameters: Sequence[inspect.Parameter], seen: Sequence[Frame]
) -> tuple[list[Any], dict[str, Any]]:
    """Choose a symbol, None or another special value for each parameter."""
    run = sandbox.run
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for position, parameter in enumerate(parameters):
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            for extra in range(position, position + run.choose(name, 4)):
                examples = [frame.arguments.get(extra) for frame in seen]
                args.append(run.add(Kind.ARGUMENT, name, (), Tensor in examples))
        elif parameter.kind is parameter.VAR_KEYWORD:
            keys = [None, *_keywords(function, parameters)]
            key = keys[run.choose(name, len(keys), combined=1)]
            if key is not None:
                kwargs[key] = run.add(Kind.ARGUMENT, key)
        else:
            examples = [frame.arguments.get(key) for frame in seen for key in (position, name)]
            value = _argument(sandbox, parameter, position, examples)
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
    return args, kwargs


def _argument(
    sandbox: Sandbox, parameter: inspect.Parameter, position: int, examples: Sequence[Any]
) -> Any:
    # A test with `is` cannot be seen, so each value that it may be looking for is tried.
    special: list[Any] = []
    if position > 0 or parameter.default is None:
        special.append(None)
    for known in (parameter.default, *examples):
        if isinstance(known, bool):
            special += [True, False]
        elif isinstance(known, Enum):
            special += type(known)
    if parameter.default is not parameter.empty:
        special.append(parameter.default)
    special = list({id(value): value for value in special}.values())

    answer = sandbox.run.choose(parameter.name, len(special) + 1, combined=2) if special else 0
    if answer:
        return sandbox.view(special[answer - 1])
    is_tensor = Tensor in examples or (position == 0 and not examples)
    return sandbox.run.add(Kind.ARGUMENT, parameter.name, (), is_tensor)


def _keywords(function: Any, parameters: Sequence[inspect.Parameter]) -> list[str]:
    """The strings in a function that may be keys of its `**kwargs`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    strings = names_in(code).difference(code.co_names) if code else frozenset()
    return sorted(filter(str.isidentifier, strings - {each.name for each in parameters}))
