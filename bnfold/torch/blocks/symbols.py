"""Symbols, which stand for any value, and the record of what one run of a method did with them.

As with the proxies of `torch.fx`, an operation on a `Symbol` computes nothing. It is written down,
and gives a new symbol. Where Python needs a real answer, as in `if x.shape[0] > 1`, the run makes a
choice. `explore.py` repeats the run with the other answers.
"""

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from bnfold.torch.model.private import signature_of

SANDBOXED = "__bnfold_sandbox__"
"""A key in the globals of the code that runs on symbols."""
_MAX_CHOICES = 500
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "len"}
    | {"dtype", "device", "is_cuda", "is_floating_point", "is_contiguous", "requires_grad"}
)
"""These read no value of a tensor."""
_SHAPED_LIKE = frozenset({"zeros_like", "ones_like", "new_zeros", "new_ones"})
"""These make a new tensor, and read no value of the one that they are given."""
_TENSOR_ALIASES = frozenset({"T", "data", "float", "double", "half", "bfloat16", "long", "cpu"})
"""These give a tensor, but no aten operator has their name."""


class CannotFollow(BaseException):
    """The code needs a symbol's real value. This is no `Exception`, which that code might catch."""


class Kind(Enum):
    ARGUMENT = auto()
    STORED = auto()
    """A parameter or buffer. The name is its path."""
    MODULE = auto()
    """A submodule that is passed to other code. The name is its path."""
    CALL = auto()
    """A call of a submodule. The name is its path."""
    OPERATOR = auto()
    """A PyTorch operator or an arithmetic one, with a tensor for its result."""
    METADATA = auto()
    """A size, a dtype or the like, or a number that is computed without any tensor's values."""
    OPAQUE = auto()
    """Code that is not followed. It may do anything with its operands."""
    RETURN = auto()


@dataclass(eq=False)
class Operation:
    kind: Kind
    name: str
    operands: list["Operation"] = field(default_factory=list)
    literals: str = ""
    """The text of all arguments, with `_` in place of each operand."""
    is_tensor: bool = False


class Choice(NamedTuple):
    question: Hashable
    """The same for the same place in the code, in any run."""
    answer: int
    answers: int
    combined: int
    """How many of the first answers are worth trying in every combination with other choices."""


@dataclass(eq=False)
class Run:
    """One path through a method."""

    given_answers: Sequence[int]
    """For the first choices. Later ones get their `usual_answers`, or else the first."""
    usual_answers: Mapping[Hashable, int]
    longest: int
    """The largest length or index to try."""
    max_operations: int
    operations: list[Operation] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    may_choose: bool = True
    failures: int = 0
    """How often it could not be followed. A bare `except` may hide that."""
    _texts: list[str] = field(default_factory=list)
    _truths: dict[Operation, bool] = field(default_factory=dict)
    _asked: Counter[Hashable] = field(default_factory=Counter)
    _last_call: str = ""

    def add(self, kind: Kind, name: str, arguments: Any = (), is_tensor: bool = False) -> "Symbol":
        """Write down an operation. `arguments` may hold symbols at any depth."""
        if len(self.operations) > self.max_operations:
            self.give_up()
        operands: list[Operation] = []
        literals = self.describe(arguments, operands)
        if kind is Kind.CALL:
            self._last_call = name
        self.operations.append(Operation(kind, name, operands, literals, is_tensor))
        return Symbol(self, self.operations[-1])

    def describe(self, item: Any, operands: list[Operation]) -> str:
        """The text of an argument. Its symbols are left out, and appended to `operands`."""
        kind = type(item)
        if kind is Symbol:
            operands.append(item.operation)
            return "_"
        if hasattr(kind, "as_operand"):
            return self.describe(item.as_operand(), operands)
        if kind is slice:
            return "slice" + self.describe((item.start, item.stop, item.step), operands)
        if isinstance(item, dict):
            return "dict" + self.describe(list(item.items()), operands)
        if isinstance(item, tuple | list | set):
            return f"({', '.join(self.describe(part, operands) for part in item)})"
        if callable(item) or isinstance(item, Iterator):
            self.give_up()  # other code would run it, and it may call any submodule
        return repr(item)

    def give_up(self) -> NoReturn:
        self.failures += 1
        if self.failures > _MAX_CHOICES:
            _break_out_of_loop()
        raise CannotFollow

    def text(self) -> str:
        """What a symbol gives in a string. Each is different, so that it can be found again."""
        self._texts.append(f"<Symbol {len(self._texts)}>")
        return self._texts[-1]

    def check_texts(self) -> None:
        """Such a string may go into a message. Compared or looked up, it would hide a branch."""
        passed_on = " ".join(operation.literals for operation in self.operations)
        if not all(text in passed_on for text in self._texts):
            self.give_up()

    def choose(self, about: Hashable, answers: int, combined: int | None = None) -> int:
        """Pick one of `range(answers)`."""
        if not self.may_choose or len(self.choices) > _MAX_CHOICES:
            self.give_up()
        place = about, self._last_call
        self._asked[place] += 1
        question = place, min(self._asked[place], 3)  # or a while loop would ask new ones forever
        if len(self.choices) < len(self.given_answers):
            answer = self.given_answers[len(self.choices)]
        else:
            answer = self.usual_answers.get(question, 0)
        self.choices.append(Choice(question, answer, answers, combined or answers))
        return answer

    def opaque(self, name: str, *arguments: Any) -> "Symbol | None":
        """The result of code that is not followed. It may be None, which `is None` would hide."""
        result = self.add(Kind.OPAQUE, name, arguments)
        if self.may_choose and self.choose(("None", name), 2, combined=1):
            return None
        return result

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a PyTorch function or a tensor's method."""
        if args and args[0] is None:
            raise TypeError(f"{name} needs a tensor")
        if name in _METADATA or name in _SHAPED_LIKE:
            return self.add(Kind.METADATA, name, is_tensor=name in _SHAPED_LIKE)
        if not _gives_tensor(name):
            return self.add(Kind.OPAQUE, name, (args, kwargs))
        if name.endswith("_as") and len(args) == 2:
            args = args[0], self.add(Kind.METADATA, "shape")  # view_as reads only a shape
        result = self.add(Kind.OPERATOR, name, (args, kwargs), is_tensor=True)
        if name.endswith("_") and args and type(args[0]) is Symbol:
            args[0].operation = result.operation  # it was written in place
        return result

    def compute(self, name: str, *operands: Any) -> "Symbol":
        """Apply one of Python's operators."""
        symbols = [operand for operand in operands if type(operand) is Symbol]
        if name not in ("eq", "ne", "getitem") and any(each is None for each in operands):
            raise TypeError(f"{name} does not take None")
        if name == "getitem":
            symbols = symbols[:1]
        if any(symbol.operation.is_tensor for symbol in symbols):
            return self.add(Kind.OPERATOR, name, operands, is_tensor=True)
        is_number = all(symbol.operation.kind is Kind.METADATA for symbol in symbols)
        return self.add(Kind.METADATA if is_number else Kind.OPAQUE, name, operands)

    def truth(self, symbol: "Symbol") -> bool:
        asked = symbol.operation
        if asked not in self._truths:
            self._truths[asked] = bool(self.number(symbol, "bool", 2))
        return self._truths[asked]

    def number(self, symbol: "Symbol", purpose: str, answers: int) -> int:
        """Choose a value for a symbol."""
        asked = symbol.operation
        if asked.is_tensor:
            self.add(Kind.OPAQUE, purpose, symbol)
        return self.choose((purpose, asked.name, asked.literals), answers)


class Symbol:
    """Any value: a tensor, a size, or whatever else an argument may be."""

    __slots__ = "operation", "run"
    operation: Operation
    run: Run

    def __init__(self, run: Run, operation: Operation) -> None:
        self.run = run
        self.operation = operation

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"a Symbol has no {name}")
        if not self.operation.is_tensor or not hasattr(Tensor, name):
            return self.run.opaque(f".{name}", self)
        if callable(getattr(Tensor, name)):
            return partial(self.run.apply, name, self)
        return self.run.apply(name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.run.add(Kind.OPAQUE, "setattr", (self, value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run.opaque(self.operation.name, self, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        if self.operation.is_tensor or self.operation.kind is Kind.METADATA:
            return self.run.compute("getitem", self, index)
        return self.run.opaque("getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.run.add(Kind.OPAQUE, "setitem", (self, index, value))

    def __bool__(self) -> bool:
        return self.run.truth(self)

    def __contains__(self, item: Any) -> bool:
        return self.run.truth(self.run.add(Kind.OPAQUE, "in", (item, self)))

    def __index__(self) -> int:
        return self.run.number(self, "index", self.run.longest + 1)

    def __iter__(self) -> Iterator[Any]:
        about = "length", self.operation.name, self.operation.literals
        length = self.run.choose(about, self.run.longest + 1)
        return iter([self.run.compute("getitem", self, index) for index in range(length)])

    __reversed__ = __iter__

    def __enter__(self) -> "Symbol":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def __repr__(self) -> str:
        return self.run.text()

    def __format__(self, _specification: str) -> str:
        return self.run.text()

    def _cannot_follow(self) -> Any:
        self.run.give_up()

    __hash__ = __int__ = __float__ = _cannot_follow


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Symbol]:
    def method(symbol: Symbol, *others: Any) -> Symbol:
        operands = (*others, symbol) if is_reflected else (symbol, *others)
        return symbol.run.compute(name, *operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in ("neg", "abs", "invert", "round", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Symbol, f"__{_name}__", _operator(_name))


@cache
def _gives_tensor(name: str) -> bool:
    """Whether PyTorch's function or method of this name returns one or more tensors."""
    if name in _TENSOR_ALIASES or hasattr(torch.nn.functional, name):
        return True
    operator: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(operator, "overloads"):
        return False
    signatures = [signature_of(getattr(operator, overload)) for overload in operator.overloads()]
    return any("Tensor" in str(result.type) for each in signatures for result in each.returns)


def _break_out_of_loop() -> None:
    """End a loop that catches everything, by raising at the next line of its `except` clause."""

    def stop(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line":
            raise CannotFollow
        return stop

    sys.settrace(lambda *_: None)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if SANDBOXED in frame.f_globals:
            frame.f_trace = stop
