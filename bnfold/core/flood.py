"""Spread a scale or a shift from value to value, in both directions, until layers absorb it.

    Conv ─┬─ ReLU ── Conv          Scaling the first Conv's result scales what the ReLU gives.
          └─ BatchNorm             So that Conv must make the scale, and the second must undo it.

This is a flood fill over the core's graph, whose `Value`s are activations and whose `Node`s are
operators. To remove a BatchNorm, `folding.py` starts one flood for its scale and one for its shift,
and then edits the nodes that absorbed them. A value's *change* is the scale, or the shift, that it
gets. `Blocked` means that the BatchNorm cannot be removed this way, and holds the reason to report.

Each node that the flood reaches absorbs the change into its weights, passes it on by its rule in
`rules.py`, or raises `Blocked`. A rule returns *options*: each is a list of (value, change) pairs
that would keep the node right. A sum has several for a shift, since any operand can take it. The
flood takes the first, and backtracks if that is blocked later. A value that is reached twice must
get the same change both times.
"""

from collections import deque
from collections.abc import Container, Mapping
from typing import NamedTuple

from bnfold.core import rules
from bnfold.core.arrays import Array, same, varying_axes
from bnfold.core.graph import Node, Value
from bnfold.core.reasons import Blocked, Reason
from bnfold.core.rules import Changes, Option

MAX_RETRIES = 32


class _Choice(NamedTuple):
    """A point to backtrack to: an untried option, and how long the flood's records were then."""

    option: Option
    value_count: int
    crossed_count: int
    absorbed_count: int
    waiting: list[Node]


class Flood:
    """One search. It edits nothing, and only fills in `changes.of`, a dict from value to change."""

    def __init__(
        self, changes: Changes, folded: Container[Node], dead_ends: Mapping[Node, Blocked]
    ) -> None:
        """`folded` are the nodes of the BatchNorm that is being removed. The flood stops at them.

        `dead_ends` are the nodes that the caller has closed to save time, because several long
        floods crossed them already. Each comes with the error to raise there.
        """
        self.changes = changes
        self.absorbed: list[tuple[Node, Value]] = []
        """The nodes that take a change into their weights, each with the value that changed."""
        self.crossed: dict[Node, None] = {}
        """The nodes that pass a change on, as an ordered set."""
        self._folded = folded
        self._dead_ends = dead_ends
        self._queue: deque[Value] = deque()  # changed values whose nodes are still to visit
        self._waiting: list[Node] = []  # nodes with several options, left until the queue is empty
        self._choices: list[_Choice] = []

    def run(self, seeds: Option) -> None:
        """Spread these first changes. If every choice fails, raise the first `Blocked`."""
        blockers = []
        option = seeds
        while True:
            try:
                return self._spread(option)
            except Blocked as blocked:
                blockers.append(blocked)
            if not self._choices or len(blockers) == MAX_RETRIES:
                raise blockers[0]
            option = self._backtrack()

    def changed_values(self) -> list[Value]:
        neutral = self.changes.neutral  # a scale of 1, or a shift of 0
        return [value for value, change in self.changes.of.items() if change is not neutral]

    def _spread(self, option: Option) -> None:
        self._assign(option)
        while self._queue or self._waiting:
            if not self._queue:
                self._cross(self._next_waiting())
                continue
            value = self._queue.popleft()
            assert value.producer is not None
            self._visit(value.producer, value)
            for reader in value.readers:
                self._visit(reader, value)

    def _visit(self, node: Node, value: Value) -> None:
        if node in self._folded or node in self.crossed:
            return
        if node in self._dead_ends:
            raise self._dead_ends[node].with_traceback(None)
        if rules.absorbs(node, value, self.changes):
            self.absorbed.append((node, value))
            return
        self.crossed[node] = None
        if rules.has_choice(node, self.changes):
            self._waiting.append(node)
        else:
            self._cross(node)

    def _next_waiting(self) -> Node:
        """Take the waiting node whose neighbours are most likely to have their changes by now.

        That is the last to run of those whose output was reached, or else the first to run of all.
        """
        backward = [node for node in self._waiting if node.outputs[0] in self.changes.of]
        if backward:
            chosen = max(backward, key=lambda node: node.order)
        else:
            chosen = min(self._waiting, key=lambda node: node.order)
        self._waiting.remove(chosen)
        return chosen

    def _cross(self, node: Node) -> None:
        best, *others = rules.options(node, self.changes)
        progress = len(self.changes.of), len(self.crossed), len(self.absorbed)
        for option in reversed(others):
            self._choices.append(_Choice(option, *progress, list(self._waiting)))
        self._assign(best)

    def _backtrack(self) -> Option:
        """Undo all that happened since the latest choice, and return its option."""
        choice = self._choices.pop()
        while len(self.changes.of) > choice.value_count:
            self.changes.of.popitem()
        while len(self.crossed) > choice.crossed_count:
            self.crossed.popitem()
        del self.absorbed[choice.absorbed_count :]
        self._queue.clear()
        self._waiting = choice.waiting
        return choice.option

    def _assign(self, option: Option) -> None:
        """Record an option's changes, and queue the values that they really alter."""
        known = self.changes.of
        neutral = self.changes.neutral
        for value, change in option:
            if value in known:
                if not same(known[value], change):
                    raise Blocked(Reason.CONFLICT, value.name, "tensor")
            elif change.size == 1 and change.item() == neutral.item():
                known[value] = neutral
            else:
                _check_changeable(value, change)
                known[value] = change
                self._queue.append(value)


def _check_changeable(value: Value, change: Array) -> None:
    """Block a change of a value that must keep its numbers, or that has other sizes."""
    # Either field is set on a value that must not change, such as a model output, and holds the
    # reason to report. A value with no producer is an input of the model.
    reason = value.pinned or value.pinned_for_folds
    if reason or value.producer is None:
        raise Blocked(reason or Reason.BOUNDARY, value.name, "tensor")
    for axis in varying_axes(change):
        if value.size_on(axis) not in (None, change.shape[axis]):
            raise Blocked(Reason.OTHER_AXIS, value.name, "tensor")
