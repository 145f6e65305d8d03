"""What the planner decided, for an adapter to apply and a report to tell."""

from dataclasses import dataclass, field

from bnfold.core.graph import Node, Value
from bnfold.core.ops import Role
from bnfold.core.reasons import Blocked


@dataclass(slots=True)
class Fold:
    """The record of one removed `Affine`."""

    calls: list[Node]
    role: Role
    method: str
    """backward, forward, split or merge; scale, if an Add stays; cancelled, for the bias of the layer in `calls`."""
    into: list[Node]


@dataclass(slots=True, eq=False)
class Kept:
    """A norm that stays."""

    calls: list[Node]
    role: Role
    blockers: dict[str, Blocked]
    """By direction: "backward" and "forward", or "itself"."""

    @property
    def blocker(self) -> Blocked:
        return min(self.blockers.values(), key=lambda blocked: blocked.reason.rank)


@dataclass(slots=True)
class Merge:
    """Parallel branches that became one layer."""

    replaced: list[Node]
    """Every node that goes, in running order. The last one gave the result."""
    layer: Node
    """The new layer, with the `source` of the largest branch. Later folds may have edited its op."""
    remainder: Node | None
    """Where other operands were summed too: a new `Sum` of the layer's output and those."""
    repeats: "list[Merge]" = field(default_factory=list)
    """The same merge in the other calls of the same modules. One layer serves them all."""

    @property
    def sites(self) -> "list[Merge]":
        return [self, *self.repeats]


class NotMerged(Exception):
    """Parallel branches were found, and cannot become one layer. The message finishes "not merged, since ..."."""


@dataclass(slots=True)
class Plan:
    """Every change to make to one graph. Nodes that a merge replaces or creates are listed only in `merges`."""

    removed: dict[Node, None] = field(default_factory=dict)
    """Affines to remove: their readers get their input instead."""
    edited: dict[Node, None] = field(default_factory=dict)
    """Layers and affines whose `op` holds new numbers."""
    merges: list[Merge] = field(default_factory=list)
    unmerged: dict[Node, str] = field(default_factory=dict)
    """The sums whose branches were found and not merged, each with the cause."""
    changed: set[Value] = field(default_factory=set)
    """Values that hold other numbers after the folds. All others are the same as before."""
    folds: list[Fold] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    blame: dict[Value, str] = field(default_factory=dict)
    """For each value that is computed differently now, the name of the fold responsible."""

    @property
    def edges(self) -> dict[Value, str]:
        """The values just after each fold, which must be unchanged, each with the fold to blame if it is not."""
        return {value: name for value, name in self.blame.items() if value not in self.changed}

    @property
    def is_empty(self) -> bool:
        return not (self.removed or self.edited or self.merges)
