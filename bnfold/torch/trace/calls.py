"""What a model did on its examples: aten operators on activations and constants, in module calls.

An activation is one of the core's `Value`s. A `Constant` is a stored tensor, or a tensor that is
computed from stored ones alone, as a frozen BatchNorm's scale is.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bnfold.core.graph import Shape, Value
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.model.private import tree_leaves, tree_map_only


@dataclass(eq=False)
class Frame:
    """One call of a module's forward."""

    path: str | None
    """The module's path. None for the outermost frame, which is the example call itself."""
    parent: "Frame | None" = None
    items: "list[Call | Frame]" = field(default_factory=list)
    arguments: dict[int | str, Any] = field(default_factory=dict)
    """By position or keyword. The class `Tensor` stands for each tensor."""
    inputs: list[Value] = field(default_factory=list)
    """The activations among the arguments."""
    outputs: list[Value] = field(default_factory=list)
    """The activations in the result."""
    returns_tensor: bool = False
    """Whether the result is one tensor."""
    reads_values: bool = False
    """Whether a tensor's value reached Python, as with `item()`."""

    def count_tensor_arguments(self) -> int:
        return sum(argument is Tensor for argument in self.arguments.values())

    def lineage(self) -> Iterator["Frame"]:
        """This frame, and then those around it."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def calls(self) -> Iterator["Call"]:
        """The operators of this call, with those of the submodules."""
        for item in self.items:
            if isinstance(item, Frame):
                yield from item.calls()
            else:
                yield item


@dataclass(eq=False)
class Slot:
    """A parameter or buffer, as one module holds it."""

    name: str
    tensor: Tensor
    is_placeholder: bool = False
    """It holds zeros in place of a missing bias, so that the trace shows where a new one goes."""
    is_volatile: bool = False
    """It is written during a call, or read by code that cannot be seen."""
    uses: "list[Call]" = field(default_factory=list)
    """The operators that were given it as it is."""
    reaches: "dict[Call, None]" = field(default_factory=dict)
    """The operators that take it, or anything computed from it, to an activation or a number."""
    seen_in: set[Frame] = field(default_factory=set)
    """The module calls in which Python touched it, if only for its dtype."""

    @property
    def owner(self) -> str:
        """The path of the module that holds it."""
        return self.name.rpartition(".")[0]

    def serves_only(self, calls: "Collection[Call]") -> bool:
        """Whether new numbers in it would change these calls and nothing else."""
        allowed = set(calls)
        for call in calls:
            for constant in call.constants:
                allowed.update(constant.makers())
        return not self.is_volatile and allowed.issuperset([*self.uses, *self.reaches])


@dataclass(eq=False)
class Constant:
    """A slot, or a tensor that `call` computed from slots alone."""

    shape: tuple[int, ...]
    slots: frozenset[Slot]
    call: "Call | None" = None
    position: int = 0
    """Which of the call's results it is."""
    depth: int = 0
    has_root: bool = False
    """A square root went into it, as into a frozen BatchNorm's scale."""
    rounding: float = 0.0
    """The epsilon of the coarsest type that it was computed in. `exact` does not round so."""

    @property
    def slot(self) -> Slot | None:
        """The slot that it is, unless it is computed."""
        return None if self.call else next(iter(self.slots))

    @property
    def is_stable(self) -> bool:
        """Whether it holds the same numbers on every call."""
        return not any(slot.is_volatile for slot in self.slots)

    def makers(self) -> "Iterator[Call]":
        """The calls that compute it."""
        if self.call is not None:
            yield self.call
            for constant in self.call.constants:
                yield from constant.makers()

    def exact(self, fills: Mapping[Slot, float] | None = None) -> Tensor:
        """Compute it again in float64, as if each slot in `fills` held that one number."""
        if self.call is None:
            (slot,) = self.slots
            tensor = slot.tensor.detach()
            if fills and slot in fills:
                tensor = torch.full_like(tensor, fills[slot])
            return tensor.to("cpu", widened(tensor.dtype), copy=True)
        arguments = self.call.args, self.call.kwargs
        arguments = tree_map_only(Constant, lambda part: part.exact(fills), arguments)
        arguments = tree_map_only(torch.dtype, widened, arguments)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        result: Tensor = tree_leaves(self.call.func(*args, **kwargs))[self.position]
        return result


@dataclass(eq=False)
class Call:
    """One operator. Its arguments hold a `Value` or a `Constant` wherever a tensor was."""

    func: Any
    name: str
    """`add` for both aten.add.Tensor and aten.add_.Scalar. Other namespaces keep their prefix."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    """Every argument by its name in the schema, with defaults filled in."""
    frame: Frame
    time: int
    inputs: list[Value] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: bool = False
    is_hidden: bool = False
    """It is called from TorchScript or C++, where other things may go on unseen."""
    symbolic: frozenset[str] = frozenset()
    """In an exported program, the arguments that are computed from dynamic sizes or values."""
    source: Any = None
    """In an exported program, the node."""

    def is_fixed(self, *names: str) -> bool:
        """Whether these arguments, as far as the operator has them, are the same on every call."""
        return self.symbolic.isdisjoint(names)

    @property
    def is_copy(self) -> bool:
        """Whether it is a copy or a cast."""
        return self.name in COPIES

    @property
    def is_idle_dropout(self) -> bool:
        """Whether it is a dropout that is switched off."""
        switches = [name for name in ("train", "p") if self.named.get(name) == 0]
        return self.name in DROPOUTS and not self.symbolic.issuperset(switches)


@dataclass(eq=False)
class Memory:
    """One storage, which all views of it share."""

    writes: list[int] = field(default_factory=list)
    """The times of the calls that wrote to it in place."""
    last_read: int = -1
    is_external: bool = False
    """Code outside the traced call can see it."""
    may_be_written: bool = False
    """Code that the examples did not run can get at it."""


@dataclass(eq=False)
class Facts:
    """What the adapter knows about a value, beyond what the core needs."""

    memory: Memory
    dtype: torch.dtype
    strides: tuple[int, ...]
    time: int
    from_input: bool = False
    is_unsteady: bool = False
    """Another call of the model may make it or use it in another way."""
    maker: Call | None = None
    readers: list[Call] = field(default_factory=list)


@dataclass(eq=False)
class Trace:
    slots: dict[str, Slot] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """The calls that read or make activations, in order, over all examples."""
    facts: dict[Value, Facts] = field(default_factory=dict)
    runs: list[Frame] = field(default_factory=list)
    """The outermost frame of each example."""
    frames: dict[str, list[Frame]] = field(default_factory=lambda: defaultdict(list))
    """The calls of each module, by its path."""
    tied: set[str] = field(default_factory=set)
    """The slots whose memory the model also holds under another name."""
    states_sizes: bool = False
    """True for an exported program, where each size that can change is a symbol."""


def slot_of(operand: object) -> Slot | None:
    return operand.slot if isinstance(operand, Constant) else None


def slots_of(calls: Iterable[Call]) -> frozenset[Slot]:
    constants = [constant for call in calls for constant in call.constants]
    return frozenset(slot for constant in constants for slot in constant.slots)


def rank(shape: Shape | None) -> int:
    return len(shape or ())


def widened(dtype: torch.dtype) -> torch.dtype:
    """float64 for any floating-point type. Others stay."""
    return torch.float64 if dtype.is_floating_point else dtype
