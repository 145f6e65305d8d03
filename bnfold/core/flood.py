"""Spread a scale or a shift from value to value, in both directions, until layers absorb it.

    Conv ─┬─ ReLU ── Conv          Scaling the first Conv's result scales what the ReLU gives.
          └─ BatchNorm             So that Conv must make the scale, and the second must undo it.

This is a flood fill over the core's graph. `folding.py` starts it beside the BatchNorm that is to
go. Each node that it reaches absorbs the change, passes it on by its rule in `rules.py`, or blocks
it. A value that is reached twice must get the same change both times. Where a rule offers several
options, as a sum does for a shift, the flood takes the first and backtracks if that is blocked.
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
    """A point to backtrack to: an untried option, and how far the flood had come."""

    option: Option
    values: int
    crossed: int
    absorbed: int
    waiting: list[Node]


class Flood:
    """One search. It fills in `changes`, and edits nothing."""

    def __init__(
        self, changes: Changes, sources: Container[Node], dead_ends: Mapping[Node, Blocked]
    ) -> None:
        """`sources` are the nodes being folded away. Each of `dead_ends` blocks the flood."""
        self.changes = changes
        self.absorbed: list[tuple[Node, Value]] = []
        """The nodes that take a change into their weights, each with the value that changed."""
        self.crossed: dict[Node, None] = {}
        """The nodes that pass a change on."""
        self._sources = sources
        self._dead_ends = dead_ends
        self._queue: deque[Value] = deque()
        self._waiting: list[Node] = []  # nodes with a choice, which wait until more is known
        self._choices: list[_Choice] = []

    def run(self, seeds: Option) -> None:
        """Spread the seeds, with backtracking. If every choice fails, raise the first `Blocked`."""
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
        neutral = self.changes.neutral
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
        if node in self._sources or node in self.crossed:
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
        """The node with the most neighbours settled: the last going backward, or else the first."""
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
        while len(self.changes.of) > choice.values:
            self.changes.of.popitem()
        while len(self.crossed) > choice.crossed:
            self.crossed.popitem()
        del self.absorbed[choice.absorbed :]
        self._queue.clear()
        self._waiting = choice.waiting
        return choice.option

    def _assign(self, option: Option) -> None:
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
    """Adapters mark values that must not change, such as outputs, as `pinned` or `fixed`."""
    if value.pinned or value.pinned_for_folds or value.producer is None:
        raise Blocked(
            value.pinned or value.pinned_for_folds or Reason.BOUNDARY, value.name, "tensor"
        )
    for axis in varying_axes(change):
        if value.size_on(axis) not in (None, change.shape[axis]):
            raise Blocked(Reason.OTHER_AXIS, value.name, "tensor")
