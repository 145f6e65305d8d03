"""Spread a scale or shift from value to value, in both directions, until layers absorb it.

This is a flood fill. Each node that it reaches absorbs the change, passes it on by its rule in
`rules.py`, or blocks it. A value that is reached twice must get the same change both times.
"""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from bnfold.core import rules
from bnfold.core.arrays import Array, same, varying_axes
from bnfold.core.graph import Node, Value
from bnfold.core.reasons import Blocked, Reason
from bnfold.core.rules import Changes, Option

MAX_RETRIES = 32


@dataclass(slots=True)
class _Choice:
    """A point to backtrack to: the untried options at one node, and the flood's state there."""

    options: list[Option]
    values: int
    crossed: int
    absorbed: int
    waiting: list[Node]


class Flood:
    def __init__(
        self, changes: Changes, sources: Container[Node], dead_ends: Mapping[Node, Blocked]
    ) -> None:
        """`sources` are the nodes being folded away; the flood stops at `dead_ends`."""
        self.changes = changes
        self.absorbed: list[tuple[Node, Value]] = []
        self.crossed: dict[Node, None] = {}
        self._sources = sources
        self._dead_ends = dead_ends
        self._queue: deque[tuple[Value, Iterator[Node]]] = deque()
        """Each changed value, with its neighbours that have not been visited yet."""
        self._waiting: list[Node] = []
        self._choices: list[_Choice] = []

    def run(self, seeds: Option) -> None:
        """Spread the seeds, with backtracking. If every choice fails, raise the first `Blocked`."""
        first: Blocked | None = None
        option = seeds
        for _ in range(MAX_RETRIES):
            try:
                self._spread(option)
                return
            except Blocked as blocked:
                first = first or blocked
                if not self._choices:
                    break
                option = self._back_up()
        assert first is not None
        raise first

    def changed_values(self) -> Iterable[Value]:
        neutral = self.changes.neutral
        return (value for value, change in self.changes.of.items() if change is not neutral)

    def _spread(self, option: Option) -> None:
        self._assign(option)
        while self._queue or self._waiting:
            if not self._queue:
                self._cross(self._next_waiting())
                continue
            value, neighbours = self._queue.popleft()
            for node in neighbours:
                if node not in self._sources:
                    self._visit(node, value)

    def _visit(self, node: Node, value: Value) -> None:
        if node in self._dead_ends and node not in self.crossed:
            raise self._dead_ends[node].with_traceback(None)
        if rules.absorbs(node, self.changes):
            rules.check_absorber(node, value, self.changes)
            self.absorbed.append((node, value))
        elif node not in self.crossed:
            self.crossed[node] = None
            if rules.has_choice(node, self.changes):
                self._waiting.append(node)
            else:
                self._cross(node)

    def _next_waiting(self) -> Node:
        known = self.changes.of

        # Take the node with the most neighbours settled: the last when going backward, and the
        # first when going forward.
        def turn(node: Node) -> int:
            return -node.order - 1 if node.outputs[0] in known else node.order

        node = min(self._waiting, key=turn)
        self._waiting.remove(node)
        return node

    def _cross(self, node: Node) -> None:
        best, *others = rules.options(node, self.changes)
        if others:
            sizes = len(self.changes.of), len(self.crossed), len(self.absorbed)
            self._choices.append(_Choice(others, *sizes, list(self._waiting)))
        self._assign(best)

    def _back_up(self) -> Option:
        choice = self._choices[-1]
        while len(self.changes.of) > choice.values:
            self.changes.of.popitem()
        while len(self.crossed) > choice.crossed:
            self.crossed.popitem()
        del self.absorbed[choice.absorbed :]
        self._queue.clear()
        self._waiting = list(choice.waiting)
        if len(choice.options) == 1:
            self._choices.pop()
        return choice.options.pop(0)

    def _assign(self, option: Option) -> None:
        known = self.changes.of
        neutral = self.changes.neutral
        for value, change in option:
            if value in known:
                if not same(known[value], change):
                    raise Blocked(Reason.CONFLICT, value.name, "tensor")
            elif change is neutral or (change.size == 1 and change.item() == neutral.item()):
                known[value] = neutral
            else:
                _check_changeable(value, change)
                known[value] = change
                assert value.producer is not None
                self._queue.append((value, chain([value.producer], value.readers)))


def _check_changeable(value: Value, change: Array) -> None:
    if value.pinned or value.fixed or value.producer is None:
        raise Blocked(value.pinned or value.fixed or Reason.BOUNDARY, value.name, "tensor")
    for axis in varying_axes(change):
        if value.size_on(axis) not in (None, change.shape[axis]):
            raise Blocked(Reason.OTHER_AXIS, value.name, "tensor")
