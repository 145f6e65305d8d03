"""The trace: a record of the aten operators that a model ran on its examples.

A module and an exported program are recorded in this one form. bnfold reads from it which layer
each BatchNorm can be folded into, and whether it is safe to edit that. For `y = norm(conv(x))`:

    Frame "conv"    Call conv2d(Activation x, Constant conv.weight, ...)  → Activation
    Frame "norm"    Call batch_norm(Activation, Constant norm.weight, ...) → Activation y

A `Slot` is a parameter or buffer. A `Constant` is a slot, or a tensor that is computed from slots
alone, as a frozen BatchNorm's scale is. Every other tensor is an `Activation`. Calls on constants
are not listed in the trace: each `Constant` keeps its own, and can run them again in float64.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape, Value
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.model.private import tree_leaves, tree_map_only
from bnfold.torch.model.tensors import to_numpy


@dataclass(eq=False)
class Frame:
    """One call of a module's forward."""

    path: str | None
    """The module's path. None for the outermost frame, which is the example call itself."""
    parent: "Frame | None" = None
    items: "list[Call | Frame]" = field(default_factory=list)
    """The operators that the forward ran itself and the submodules that it called, in order."""
    arguments: dict[int | str, Any] = field(default_factory=dict)
    """By position or keyword: each bool or enum, the class `Tensor` for a tensor, or else None."""
    inputs: "list[Activation]" = field(default_factory=list)
    outputs: "list[Activation]" = field(default_factory=list)
    returns_tensor: bool = False
    """Whether the result is one tensor, and not a tuple or the like."""
    reads_values: bool = False
    """Whether a tensor's value reached Python, as with `item()`. The trace cannot follow it."""

    def count_tensor_arguments(self) -> int:
        return sum(argument is Tensor for argument in self.arguments.values())

    def lineage(self) -> Iterator["Frame"]:
        """This frame, and then those around it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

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
    is_dummy_bias: bool = False
    """It holds zeros in place of a missing bias, so that the trace shows where a new one goes."""
    is_volatile: bool = False
    """No fold may rely on it or edit it: a call writes to it, or unrecorded code may use it."""
    direct_calls: "list[Call]" = field(default_factory=list)
    """The operators that were given it as it is."""
    dependent_calls: "dict[Call, None]" = field(default_factory=dict)
    """The operators whose result is an activation or a Python number, and that read this slot or a
    constant computed from it. The dict serves as an ordered set."""
    accessed_in: set[Frame] = field(default_factory=set)
    """The module calls in which Python touched it, if only for its dtype. Such code needs it."""

    @property
    def owner(self) -> str:
        """The path of the module that holds it."""
        return self.name.rpartition(".")[0]

    def serves_only(self, calls: "Collection[Call]") -> bool:
        """Whether new numbers in it would change these calls and nothing else."""
        allowed = set(calls).union(*(each.computed_by for call in calls for each in call.constants))
        return not self.is_volatile and allowed.issuperset(
            [*self.direct_calls, *self.dependent_calls]
        )


@dataclass(eq=False)
class Constant:
    """A slot, or a tensor that `call` computed from slots alone."""

    shape: tuple[int, ...]
    slots: frozenset[Slot]
    call: "Call | None" = None
    position: int = 0
    """Its index among the results of `call`."""
    computed_by: "frozenset[Call]" = frozenset()
    """All the calls that lead from the slots to it."""
    depth: int = 0
    """The length of the longest chain among those calls."""
    coarsest_epsilon: float = 0.0
    """The machine epsilon of the least precise type that it was computed in. 0 for a slot."""

    @property
    def slot(self) -> Slot | None:
        """The slot that it is, unless it is computed."""
        return None if self.call else next(iter(self.slots))

    @property
    def is_same_on_every_call(self) -> bool:
        return not any(slot.is_volatile for slot in self.slots)

    @property
    def has_square_root(self) -> bool:
        """Whether a square root went into it, as into a frozen BatchNorm's scale."""
        return any(
            call.name in ("sqrt", "rsqrt") or call.named.get("exponent") in (0.5, -0.5)
            for call in self.computed_by
        )

    def numbers(self, fills: Mapping[Slot, float] | None = None) -> Array:
        """Compute it again in float64. A slot in `fills` is taken to be full of that number."""
        return to_numpy(self._compute(fills or {}))

    def _compute(self, fills: Mapping[Slot, float]) -> Tensor:
        if self.call is None:
            (slot,) = self.slots
            tensor = slot.tensor.detach()
            if slot in fills:
                tensor = torch.full_like(tensor, fills[slot])
            return tensor.to("cpu", widened(tensor.dtype), copy=True)
        arguments = self.call.args, self.call.kwargs
        arguments = tree_map_only(Constant, lambda part: part._compute(fills), arguments)
        arguments = tree_map_only(torch.dtype, widened, arguments)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        result: Tensor = tree_leaves(self.call.func(*args, **kwargs))[self.position]
        return result


@dataclass(eq=False)
class Memory:
    """One storage, which all views of it share. A time is a position in `Trace.calls`.

    Once an operator is removed, its input and output are one tensor. These fields tell whether an
    in-place write would then destroy numbers that are still needed.
    """

    write_times: list[int] = field(default_factory=list)
    """The times of the calls that wrote to it in place."""
    last_read: int = -1
    """The time of the last read."""
    is_external: bool = False
    """Code outside the traced call can see it."""
    may_be_written: bool = False
    """Code that the examples did not run can get at it."""


@dataclass(eq=False, kw_only=True, repr=False)
class Activation(Value):
    """A tensor between two operators. An in-place write makes a new one, in the same memory.

    It is also a `Value` of the graph on which folds are planned. From there it has `shape`,
    `precision`, and `pinned`, which holds the reason if it must not change, as for an output.
    """

    memory: Memory
    dtype: torch.dtype
    time: int
    maker: "Call | None"
    """None if no recorded operator made it, as for an input of the model."""
    users: "list[Call]" = field(default_factory=list)
    example_shape: tuple[int, ...] | None = None
    """The sizes that it had in the example. In `shape`, some may be symbols or unknown."""
    strides: tuple[int, ...] = ()
    depends_on_input: bool = False
    """Whether it depends on an input of the model, unlike the result of `torch.ones`."""
    varies_with_path: bool = False
    """A path through the code that the examples did not take may make or use it in another way."""
    fixed_axes: set[int] | None = None
    """The axes whose length in `shape` holds on every call, or None if all do."""
    fx_node: Any = None
    """In an exported program, the node that gives it."""

    def size_on_every_call(self, axis: int) -> int | None:
        """The length of an axis, counted from the end, if that is the same on every call."""
        if self.fixed_axes is None or axis in self.fixed_axes:
            return self.size_on(axis)  # the entry of `shape`, if that is a number
        return None


@dataclass(eq=False)
class Call:
    """One operator. Its arguments hold an `Activation` or a `Constant` wherever a tensor was."""

    func: Any
    name: str
    """`add` for both aten.add.Tensor and aten.add_.Scalar. Other namespaces keep their prefix."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    """Every argument by its name in the schema, with defaults filled in."""
    frame: Frame
    time: int
    inputs: list[Activation]
    constants: list[Constant]
    outputs: list[Activation] = field(default_factory=list)
    is_in_place: bool = False
    is_outside_python: bool = False
    """It is called from TorchScript or C++, where other things may go on unseen."""
    dynamic_arguments: frozenset[str] = frozenset()
    """In an exported program, the arguments that are computed from dynamic sizes or values."""
    fx_node: Any = None
    """In an exported program, the node."""

    @property
    def is_custom_operator(self) -> bool:
        """Whether it is from outside aten, as `torchvision::nms` and `torch.cond` are."""
        return "::" in self.name

    @property
    def is_copy(self) -> bool:
        """Whether it is a copy, a cast, or a dropout that is switched off."""
        if self.name in DROPOUTS:
            is_off = self.named["train"] == 0 or self.named["p"] == 0
            return is_off and not self.dynamic_arguments
        return self.name in COPIES

    @property
    def has_reproducible_constants(self) -> bool:
        """Whether `Constant.numbers` gives the values that this call gets on every run.

        That is not so if a constant was computed in a less precise type than the call's input.
        The model then relies on a rounding that the float64 computation would leave out.
        """
        epsilon = self.inputs[0].precision.eps
        return all(
            each.is_same_on_every_call and each.coarsest_epsilon <= epsilon
            for each in self.constants
        )


@dataclass(eq=False)
class Trace:
    """All that was recorded of one model."""

    slots: dict[str, Slot] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """The calls that read or make activations, in order, over all examples."""
    activations: list[Activation] = field(default_factory=list)
    runs: list[Frame] = field(default_factory=list)
    """The outermost frame of each example."""
    frames: dict[str, list[Frame]] = field(default_factory=lambda: defaultdict(list))
    """The calls of each module, by its path."""
    tied: set[str] = field(default_factory=set)
    """The slots whose memory the model also holds under another name."""
    has_exact_sizes: bool = False
    """Whether each number in a shape holds on every call, as it does in an exported program."""


def slot_of(operand: object) -> Slot | None:
    return operand.slot if isinstance(operand, Constant) else None


def slots_of(calls: Iterable[Call]) -> frozenset[Slot]:
    return frozenset().union(*(constant.slots for call in calls for constant in call.constants))


def rank(shape: Shape | None) -> int:
    return len(shape or ())


def widened(dtype: torch.dtype) -> torch.dtype:
    """float64 for any floating-point type. Others stay."""
    return torch.float64 if dtype.is_floating_point else dtype
