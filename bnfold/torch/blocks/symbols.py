"""Symbols, which stand for any value, and the record of one run of a method on them.

A fold must also hold for calls that no example made. To see those, the model's methods are run on
symbols. As with the proxies of `torch.fx`, an operation on a `Symbol` computes nothing. It is
written down in the `Run`, and gives a new symbol:

    y = self.conv(x)        CALL "conv" of the ARGUMENT "x"
    if y.shape[0] > 1:      METADATA, and then a choice between True and False
        y = y.relu()        OPERATOR "relu"

Where Python needs a real answer, the run makes a *choice*. Its caller then repeats the run with
the other answers. Where a choice cannot cover what might happen, the run has a *gap*.
"""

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
_MAX_GAPS = 20
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "len"}
    | {"dtype", "device", "is_cuda", "is_floating_point", "is_contiguous", "requires_grad"}
)
"""These read no value of a tensor."""
_SHAPED_LIKE = frozenset({"zeros_like", "ones_like", "new_zeros", "new_ones"})
"""These make a new tensor, and read no value of the one that they are given."""
_TENSOR_ALIASES = frozenset({"T", "data", "float", "double", "half", "bfloat16", "long", "cpu"})
"""These give a tensor, but no aten operator has their name."""


class Stop(BaseException):
    """Ends a run early. It is no `Exception`, which the model's code might catch."""


class Kind(Enum):
    ARGUMENT = auto()
    STORED = auto()  # a parameter or buffer, named by its path
    MODULE = auto()  # a submodule that is passed to other code, named by its path
    STATE_DICT = auto()  # any of a module's tensors, named by that module's path
    CALL = auto()  # a call of a submodule, named by its path
    OPERATOR = auto()  # a PyTorch operator or an arithmetic one, with a tensor for its result
    METADATA = auto()  # a size, a dtype, or whatever else depends on no tensor's values
    OPAQUE = auto()  # code that is not followed, and may do anything with its operands
    RETURN = auto()


@dataclass(eq=False)
class Operation:
    kind: Kind
    name: str
    operands: list["Operation"]
    literals: str
    """The text of all arguments, with `_` in place of each operand."""
    is_tensor: bool
    origins: set[Kind]
    """The kinds of this operation and of all that it is computed from."""

    @property
    def is_constant(self) -> bool:
        """Whether it is a stored tensor, or is computed from those and from sizes alone."""
        return self.origins - {Kind.OPERATOR, Kind.METADATA} == {Kind.STORED}


class Choice(NamedTuple):
    question: Hashable
    """The same for the same place in the code, in any run."""
    answer: int
    answer_count: int
    combined_count: int
    """How many of the first answers are worth trying in every combination with other choices."""


@dataclass(eq=False)
class Run:
    """One path through a method of the module at `path`."""

    path: str
    method: str
    given_answers: Sequence[int]
    """For the first choices. Later ones get their `usual_answers`, or else the answer 0."""
    usual_answers: Mapping[Hashable, int]
    max_length: int
    """The largest length or index to try."""
    max_operations: int
    operations: list[Operation] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    called_modules: list[str] = field(default_factory=list)
    """The paths of the submodules that it has called."""
    may_choose: bool = True
    """False inside a helper that is only followed until its first choice or gap."""
    gaps: int = 0
    opaque_code: list[Any] = field(default_factory=list)
    """The real functions, classes and objects that it has called or passed on, but not followed."""
    texts: list[str] = field(default_factory=list)
    """The strings that were made of symbols, as by `str(x)` or an f-string."""
    _truths: dict[Operation, bool] = field(default_factory=dict)
    _asked: Counter[Hashable] = field(default_factory=Counter)

    def add(self, kind: Kind, name: str, arguments: Any = (), is_tensor: bool = False) -> "Symbol":
        """Write down an operation. `arguments` may hold symbols at any depth."""
        if len(self.operations) > self.max_operations:
            self.stop()
        operands: list[Operation] = []
        literals = self.describe(arguments, operands)
        origins = {kind}.union(*(operand.origins for operand in operands))
        self.operations.append(Operation(kind, name, operands, literals, is_tensor, origins))
        if kind is Kind.CALL:
            self.called_modules.append(name)
        return Symbol(self, self.operations[-1])

    def describe(self, item: Any, operands: list[Operation]) -> str:
        """The text of an argument. Its symbols are left out, and appended to `operands`."""
        if type(item) is Symbol:
            operands.append(item.operation)
            return "_"
        if hasattr(type(item), "as_operand"):  # the sandbox's stand-in for a real object
            return self.describe(item.as_operand(), operands)
        if type(item) is slice:
            return "slice" + self.describe((item.start, item.stop, item.step), operands)
        if isinstance(item, dict):
            return "dict" + self.describe(list(item.items()), operands)
        if isinstance(item, tuple | list | set):
            return f"({', '.join(self.describe(part, operands) for part in item)})"
        if callable(item) or isinstance(item, Iterator):
            self.add_gap()  # other code would run it, and it may call any submodule
        return repr(item)

    def add_gap(self) -> None:
        """Note a gap. The run goes on if it may, to show which submodules it calls later."""
        if not self.may_choose or self.gaps > _MAX_GAPS:
            self.stop()
        self.gaps += 1

    def stop(self) -> NoReturn:
        """End the run with a gap."""
        self.gaps += 1
        if self.gaps > _MAX_CHOICES:  # the code keeps catching Stop
            _break_out_of_loop()
        raise Stop

    def choose(self, about: Hashable, answer_count: int, combined_count: int | None = None) -> int:
        """Pick one of `range(answer_count)`. `Choice` explains `combined_count`."""
        if not self.may_choose or len(self.choices) > _MAX_CHOICES:
            self.stop()
        # A question is known by its subject, the last submodule that was called, and how often it
        # has come up there. That count stops at 3, or a while loop would ask new ones forever.
        place = about, *self.called_modules[-1:]
        self._asked[place] += 1
        question = place, min(self._asked[place], 3)
        if len(self.choices) < len(self.given_answers):
            answer = self.given_answers[len(self.choices)]
        else:
            answer = self.usual_answers.get(question, 0)
        self.choices.append(Choice(question, answer, answer_count, combined_count or answer_count))
        return answer

    def choose_number(self, symbol: "Symbol", purpose: str, answer_count: int) -> int:
        """Choose a value for a symbol. If that is a tensor, Python has read its values."""
        asked = symbol.operation
        if asked.is_tensor:
            self.add(Kind.OPAQUE, purpose, symbol)
        return self.choose((purpose, asked.name, asked.literals), answer_count)

    def choose_truth(self, symbol: "Symbol") -> bool:
        """Choose whether a symbol is true. The same symbol gets the same answer again."""
        if symbol.operation not in self._truths:
            self._truths[symbol.operation] = bool(self.choose_number(symbol, "bool", 2))
        return self._truths[symbol.operation]

    def opaque(self, name: str, *arguments: Any) -> "Symbol | None":
        """The result of code that is not followed: a symbol or, for `is None` tests, None."""
        result = self.add(Kind.OPAQUE, name, arguments)
        if self.may_choose and self.choose(("None", name), 2, combined_count=1):
            return None
        return result

    def call_torch(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a PyTorch function or a tensor's method."""
        if args and args[0] is None:  # PyTorch would raise too, which ends this path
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
        if name == "getitem":  # the result is of the sort of what is indexed, whatever the index
            symbols = symbols[:1]
        if any(symbol.operation.is_tensor for symbol in symbols):
            return self.add(Kind.OPERATOR, name, operands, is_tensor=True)
        is_number = all(symbol.operation.kind is Kind.METADATA for symbol in symbols)
        return self.add(Kind.METADATA if is_number else Kind.OPAQUE, name, operands)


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
            return partial(self.run.call_torch, name, self)
        return self.run.call_torch(name, self)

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
        return self.run.choose_truth(self)

    def __contains__(self, item: Any) -> bool:
        return self.run.choose_truth(self.run.add(Kind.OPAQUE, "in", (item, self)))

    def __index__(self) -> int:
        return self.run.choose_number(self, "index", self.run.max_length + 1)

    def __iter__(self) -> Iterator[Any]:
        about = "length", self.operation.name, self.operation.literals
        length = self.run.choose(about, self.run.max_length + 1)
        return iter([self.run.compute("getitem", self, index) for index in range(length)])

    __reversed__ = __iter__

    def __enter__(self) -> "Symbol":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def __format__(self, _specification: str = "") -> str:
        """Give a unique text. Code could branch on it unseen, so the sandbox checks its use."""
        self.run.texts.append(f"<Symbol {len(self.run.texts)}>")
        return self.run.texts[-1]

    __repr__ = __format__

    def __hash__(self) -> int:
        self.run.add_gap()  # a set or dict would answer without a choice
        return id(self)

    def __float__(self) -> float:
        self.run.add_gap()  # as in "%.2f" % loss
        return 1.0

    def __int__(self) -> int:
        return int(float(self))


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
    """End a loop that catches even `Stop`, by raising at the next line of its `except` clause."""

    def stop(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line":
            raise Stop
        return stop

    sys.settrace(lambda *_: None)
    for frame, _ in traceback.walk_stack(None):
        if SANDBOXED in frame.f_globals:
            frame.f_trace = stop
