"""What a model did on its example calls: aten operators over activations and constants, inside module calls."""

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
    inputs: list[Value] | None = None
    """None unless every argument is a tensor given by position."""
    output: Value | None = None
    """None unless the result is one tensor."""
    items: "list[Call | Frame]" = field(default_factory=list)
    reads_sizes: bool = False
    reads_values: bool = False
    """A tensor's value reached Python."""
    is_given_numbers: bool = False
    """Its arguments, or a child's result, hold plain Python data that may be different on another call."""
    is_given_counts: bool = False
    """Among them are integers that the model's caller chose, or that came from the input's values."""
    is_given_dtype: bool = False
    """The model's caller passed a dtype. Set on the outermost frame only."""
    keeps_numbers: bool = False
    """A plain attribute of its module was set during the call."""
    is_partial: bool = False
    """The trace may be incomplete: on another input, the same code may run more operators."""

    @property
    def has_loose_numbers(self) -> bool:
        return self.reads_sizes or self.reads_values or self.is_given_numbers

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def calls(self) -> Iterator["Call"]:
        for item in self.items:
            yield from item.calls() if isinstance(item, Frame) else [item]


@dataclass(eq=False)
class Slot:
    """A parameter or buffer, as one module holds it."""

    name: str
    tensor: Tensor
    is_placeholder: bool = False
    """It holds zeros in place of a missing bias, so that the trace shows where a new bias would go."""
    is_volatile: bool = False
    """Written during a call, or read by code that cannot be seen."""
    uses: "list[Call]" = field(default_factory=list)
    """The operators that were given it as it is."""
    reaches: "dict[Call, None]" = field(default_factory=dict)
    """The operators that take it, or anything computed from it, to an activation or a Python number."""
    seen_in: set[Frame] = field(default_factory=set)
    """The module calls in which Python touched it, if only for its dtype."""

    def serves_only(self, calls: "Collection[Call]") -> bool:
        """Whether new numbers in it would change these calls and nothing else."""
        makers = {
            maker for call in calls for constant in call.constants for maker in constant.makers()
        }
        return not self.is_volatile and makers.union(calls).issuperset([*self.uses, *self.reaches])


@dataclass(eq=False)
class Constant:
    """A slot, or a tensor that `call` computed from slots alone."""

    shape: tuple[int, ...]
    slots: frozenset[Slot]
    call: "Call | None" = None
    position: int = 0
    depth: int = 0
    has_root: bool = False
    """A square root went into it, as into a frozen BatchNorm's scale."""
    rounding: float = 0.0
    """The epsilon of the coarsest type that it was computed in. `exact` leaves that rounding out."""

    @property
    def slot(self) -> Slot | None:
        return None if self.call else next(iter(self.slots))

    @property
    def is_stable(self) -> bool:
        """Whether it holds the same numbers on every call."""
        return not any(slot.is_volatile for slot in self.slots) and not any(
            m.may_differ for m in self.makers()
        )

    def makers(self) -> "Iterator[Call]":
        if self.call is not None:
            yield self.call
            for constant in self.call.constants:
                yield from constant.makers()

    def exact(self, fills: Mapping[Slot, float] | None = None) -> Tensor:
        """Computed again in float64, as if each slot in `fills` held that one number."""
        if self.call is None:
            (slot,) = self.slots
            tensor = (
                torch.full_like(slot.tensor, fills[slot])
                if fills and slot in fills
                else slot.tensor.detach()
            )
            return tensor.to(
                "cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True
            )
        arguments = tree_map_only(
            Constant, lambda part: part.exact(fills), (self.call.args, self.call.kwargs)
        )
        arguments = tree_map_only(
            torch.dtype, lambda t: torch.float64 if t.is_floating_point else t, arguments
        )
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
    """Called from TorchScript or C++, where other things may go on unseen."""
    is_settled: bool = True
    """Its plain numbers cannot have come from a tensor's size or value."""
    loose: frozenset[str] = frozenset()
    """The plain arguments that may be different on another call."""
    quotient_axes: tuple[int, ...] = ()
    """For a reshape: the result's axes whose sizes Python computed by dividing a spatial size."""
    source: Any = None

    def is_fixed(self, *names: str) -> bool:
        """Whether these arguments, as far as the operator has them, are the same on every call."""
        return self.loose.isdisjoint(names) and not self.frame.keeps_numbers

    @property
    def has_fixed_numbers(self) -> bool:
        return self.is_settled and not self.frame.reads_sizes and not self.loose

    @property
    def has_fixed_order(self) -> bool:
        """Whether a reshape groups its elements alike on every call. Sizes keep that; a caller's counts may not."""
        is_chosen = self.frame.is_given_counts and not self.is_fixed("size", "shape", "sizes")
        return not is_chosen and self.is_fixed("dim", "start_dim", "end_dim")

    @property
    def may_differ(self) -> bool:
        """Whether another call may get other numbers from the same tensors."""
        if self.name in ("view", "reshape", "expand", "unflatten"):
            return not self.has_fixed_order
        return not self.is_copy and (bool(self.loose) or self.frame.keeps_numbers)

    @property
    def is_copy(self) -> bool:
        """Whether it is a copy, or a cast to a type that the model's caller cannot choose."""
        return self.name in COPIES and ("dtype" not in self.loose or self.named["dtype"] is None)

    @property
    def is_idle_dropout(self) -> bool:
        """Whether it is a dropout that is switched off, by an argument that no other call could change."""
        switches = (name for name in ("train", "p") if self.named.get(name) == 0)
        return self.name in DROPOUTS and not self.loose.issuperset(switches)


@dataclass(eq=False)
class Memory:
    """One storage, which all views of it share."""

    writes: list[int] = field(default_factory=list)
    last_read: int = -1
    is_external: bool = False
    """Code outside the traced call can see this memory."""


@dataclass(eq=False)
class Facts:
    """What the adapter knows about a value, beyond what the core needs."""

    memory: Memory
    dtype: torch.dtype
    strides: tuple[int, ...]
    time: int
    from_input: bool = False
    size_was_read: bool = False
    maker: Call | None = None
    readers: list[Call] = field(default_factory=list)


@dataclass(eq=False)
class SizeBranch:
    """A Python branch on an activation's size, with what its arms can reach."""

    frame: Frame
    values: set[Value]
    modules: set[str]
    steers_later_code: bool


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
    decisions: dict[str, None] = field(default_factory=dict)
    """Modules in which a value computed from the input reached Python."""
    size_branches: list[SizeBranch] = field(default_factory=list)
    tied: set[str] = field(default_factory=set)
    """The slots whose memory the model also holds under another name."""
    states_sizes: bool = False
    """True for an exported program, where each size that can change is a symbol."""


def slot_of(operand: object) -> Slot | None:
    return operand.slot if isinstance(operand, Constant) else None


def slots_of(calls: Iterable[Call]) -> frozenset[Slot]:
    return frozenset(
        slot for call in calls for constant in call.constants for slot in constant.slots
    )


def rank(shape: Shape | None) -> int:
    return len(shape or ())
