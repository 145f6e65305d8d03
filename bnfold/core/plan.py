"""The changes that the planner chose, which the ONNX or PyTorch code then makes and reports.

The planner works on the core's neutral graph of `Node`s and `Value`s, where each node's `op` says
what it computes and its `source` leads back to the real model. It makes two kinds of change:

- A *fold* removes an affine `a * x + c`, such as a BatchNorm, and edits the nodes that absorb it.
- A *merge* replaces linear operators, such as parallel Convs, by fewer or cheaper new ones.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from bnfold.core.graph import Node, Value
from bnfold.core.layer import Layer
from bnfold.core.numerics import affine_fits
from bnfold.core.ops import Affine, Role, Sum
from bnfold.core.reasons import Blocked


@dataclass(slots=True)
class Fold:
    """The record of one removed `Affine`."""

    calls: list[Node]
    """Its node, or a node for each time that its PyTorch module ran."""
    role: Role
    """What it was: a BatchNorm, another norm's γ and β, or other constant arithmetic."""
    method: str
    """Where it went: "backward", "forward", "split" (scale and shift to opposite sides) or "merge".

    "scale" means that only its scale was absorbed, and an Add stays. "cancelled" means that `calls`
    is a layer, whose bias was dropped because the next norm subtracts it again.
    """
    into: list[Node]
    """The nodes that absorbed it."""


@dataclass(slots=True, eq=False)
class Kept:
    """A norm that stays."""

    calls: list[Node]
    role: Role
    blockers: dict[str, Blocked]
    """What stopped a fold "backward" and "forward". The key is "itself" if the norm is at fault."""

    @property
    def blocker(self) -> Blocked:
        """The one whose reason helps the user most."""
        return min(self.blockers.values(), key=lambda blocked: blocked.reason.rank)

    @property
    def affine(self) -> Affine | None:
        """A BatchNorm's scale and shift, if the `leftover` option can write them as Mul and Add."""
        affines = [node.op for node in self.calls if isinstance(node.op, Affine)]
        if self.role is not Role.BATCH_NORM or len(affines) < len(self.calls):
            return None
        return affines[0] if all(map(affine_fits, self.calls, affines)) else None


MERGED = "merged"
"""The kind of the nodes that a merge creates."""


class MovedStep(NamedTuple):
    """The `source` of a resize, pool, transpose or reshape that a merge repeats or moves."""

    original: Node
    axis: int
    """The channel axis of its output."""
    channels: int
    """How many channels it has now."""


@dataclass(slots=True)
class Merge:
    """Linear operators, in series or side by side, and the cheaper ones that take their place."""

    replaced: list[Node]
    """Every node that goes, in running order. The last one gave the result."""
    added: list[Node]
    """The new nodes, in running order: layers, moved steps and perhaps a last `Sum`.

    A new layer has the `source` of an old one. Later folds may edit its op.
    """
    kept_for_other_readers: list[Node]
    """Operators without weights, such as a Pad, that the new layers include and others read too."""
    shape_sources: dict[Node, Value]
    """For each node that reads the shape of a value that goes, a value with the same sizes."""
    is_trivial: bool
    """Whether one layer only takes in a Pad or the like. If that fails, the report is silent."""
    at_other_calls: "list[Merge]" = field(default_factory=list)
    """The same merge in the other calls of the same modules. One layer serves them all."""

    @property
    def at_each_call(self) -> "list[Merge]":
        return [self, *self.at_other_calls]

    @property
    def inputs(self) -> list[Value]:
        """The old values that the new nodes read."""
        made = {node.outputs[0] for node in self.added}
        return [value for node in self.added for value in node.inputs if value not in made]

    @property
    def layers(self) -> list[Node]:
        """The new layers, the largest first."""
        return [node for node in self.added if isinstance(node.op, Layer)]

    @property
    def layer(self) -> Node:
        return self.layers[0]

    @property
    def final_sum(self) -> Node | None:
        """The new `Sum`, if there are several layers, or other operands were summed too."""
        return self.added[-1] if isinstance(self.added[-1].op, Sum) else None

    @property
    def is_one_layer(self) -> bool:
        """Whether one new layer, and at most a `final_sum`, does all that `replaced` did."""
        has_one = len(self.added) == 1 + (self.final_sum is not None)
        return has_one and not self.kept_for_other_readers and not self.shape_sources


class NotMerged(Exception):
    """A merge was found and cannot be made. The message completes "not merged, since ..."."""


@dataclass(slots=True)
class Plan:
    """Every change to make to one graph. The old and new nodes of a merge are only in `merges`.

    A `dict[Node, None]` is an ordered set. Verification compares the two models at the values that
    are `recomputed` and not `changed`, such as the result of a BatchNorm that folded backward.
    """

    removed: dict[Node, None] = field(default_factory=dict)
    """Affines to remove: their readers get their input instead."""
    edited: dict[Node, None] = field(default_factory=dict)
    """Layers and affines whose `op` holds new numbers."""
    merges: list[Merge] = field(default_factory=list)
    unmerged: dict[Node, str] = field(default_factory=dict)
    """The nodes at which a merge was found and not made, each with the cause."""
    multiplications: tuple[int, int] | None = None
    """The graph's count before and after the changes, for the report. None if it is not known."""
    changed: set[Value] = field(default_factory=set)
    """Values that hold other numbers after the folds. All others are the same as before."""
    folds: list[Fold] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    recomputed: dict[Value, str] = field(default_factory=dict)
    """For each value that is computed differently now, the name of the fold responsible."""

    @property
    def is_empty(self) -> bool:
        return not (self.removed or self.edited or self.merges)
