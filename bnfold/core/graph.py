"""The neutral graph, on which folds and merges are planned for ONNX and PyTorch alike.

A fold moves a BatchNorm's scale and shift into other layers' weights, which may change the values
in between. A merge replaces several linear layers by cheaper ones.

Each framework's adapter translates its model to this graph. A `Value` is an activation. A `Node` is
one operator or a few, and its `op` says what it computes and holds its constants. The planner then
edits the graph, and the adapter follows each node's `source` back to make the same edits for real.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bnfold.core.ops import Op
from bnfold.core.precision import FLOAT32, Precision
from bnfold.core.reasons import Blocked, Reason

Dim = int | str | None
"""A size, a symbol that stands for the same size wherever it appears, or unknown."""
Shape = tuple[Dim, ...]


@dataclass(eq=False, slots=True)
class Value:
    name: str
    shape: Shape | None = None
    precision: Precision = FLOAT32
    pinned: Reason | None = None
    """Why the value must keep its numbers, as a model's output must, or None if it need not.

    A value without a producer cannot change either.
    """
    producer: "Node | None" = field(default=None, repr=False)
    readers: "list[Node]" = field(default_factory=list, repr=False)
    pinned_for_folds: Reason | None = None
    """Why no fold may change the value, if so. Unlike `pinned`, this lets a merge remove it."""

    def size_on(self, axis: int) -> int | None:
        """The size, if known, on an axis counted from the end. A missing axis has size 1."""
        if self.shape is None:
            return None
        size = self.shape[axis] if -axis <= len(self.shape) else 1
        return size if isinstance(size, int) else None


@dataclass(eq=False, slots=True)
class Node:
    name: str
    kind: str
    """The operator's name in the framework, for messages."""
    op: Op
    inputs: list[Value]
    outputs: list[Value]
    source: Any = None
    """Whatever the adapter needs to find the node again."""
    owner: Hashable | None = None
    """Nodes with one owner are calls of one module: all get the same edit, or none does."""
    order: int = 0
    """Its place in the running order."""
    calls: "list[Node]" = field(init=False, repr=False)
    """The nodes with the same owner, this one included, once `Graph.link_calls` has run."""

    def __post_init__(self) -> None:
        self.calls = [self]

    def blocked(self, reason: Reason) -> Blocked:
        """The exception that names this node as what stops a fold."""
        return Blocked(reason, self.name, self.kind)


class Graph:
    """Nodes in the order they run."""

    def __init__(self, has_exact_sizes: bool = False) -> None:
        self.nodes: list[Node] = []
        self.has_exact_sizes = has_exact_sizes
        """Whether each number in a shape holds on every run, and is not just an example's."""

    def add(self, node: Node) -> Node:
        node.order = len(self.nodes)
        self.nodes.append(node)
        _link(node)
        return node

    def link_calls(self) -> None:
        """Give the nodes of each owner one list of `calls`."""
        by_owner: dict[Hashable, list[Node]] = {}
        for node in self.nodes:
            if node.owner is not None:
                node.calls = by_owner.setdefault(node.owner, [])
                node.calls.append(node)

    def replace(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        """Put `new` where the last of `old` ran. `nodes` is out of date until `refresh`."""
        gone = set(old)
        for value in {value for node in old for value in node.inputs}:
            value.readers = [reader for reader in value.readers if reader not in gone]
        for node in old:
            for value in node.outputs:
                value.producer = None
        order = max(node.order for node in old)
        for node in new:
            node.order = order
            _link(node)
        self.nodes += new

    def refresh(self) -> None:
        """Drop the replaced nodes from `nodes`, and put the rest in running order."""
        # `replace` has taken their outputs from the old nodes.
        linked = [
            node for node in self.nodes if all(value.producer is node for value in node.outputs)
        ]
        self.nodes = sorted(linked, key=lambda node: node.order)
        for order, node in enumerate(self.nodes):
            node.order = order


def _link(node: Node) -> None:
    for value in node.inputs:
        if not value.readers or value.readers[-1] is not node:
            value.readers.append(node)
    for value in node.outputs:
        value.producer = node
