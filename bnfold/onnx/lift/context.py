"""Answer questions about one ONNX graph for the rules that *lift* its nodes.

To lift a node is to translate it to an op of the core's graph, on which the folds are planned.
A `Scope` indexes the graph's nodes and tensor types, and `Constants` knows which tensors have the
same value on every run. A `Context` puts the two together. Where a rule needs a constant or a rank
that the model does not give, its methods raise `Unliftable`, and the node then blocks every fold.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape
from bnfold.core.ops import Op
from bnfold.core.reasons import Reason
from bnfold.onnx.model.blame import Malformed, reading_node
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.quantizers import between_quantizers
from bnfold.onnx.model.scope import OnnxNode, Scope


class Lifted(NamedTuple):
    """A node for the core's graph: its op, its tensors' names, and the ONNX nodes behind it."""

    op: Op
    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]


class Unliftable(Exception):
    """The node must stay as it is, and no fold may cross it. The report gives the reason."""

    def __init__(self, reason: Reason = Reason.NO_RULE) -> None:
        self.reason = reason


@dataclass
class Context:
    scope: Scope
    constants: Constants
    opset: int
    is_kept: Callable[[OnnxNode], bool]
    """Whether the `keep` option protects a node."""
    norm_affine: bool = False
    """The option that also folds the γ and β of a LayerNorm or the like."""

    @cached_property
    def has_exact_sizes(self) -> bool:
        """Whether inferred sizes can be trusted.

        They cannot in a subgraph, nor after a custom operator whose result is only declared, nor
        with `ceil_mode` before opset 22, where runtimes differ.
        """
        rounds_up = self.opset < 22 and any(node.get("ceil_mode") for node in self.scope.nodes)
        return self.scope.parent is None and not self.scope.has_declared_sizes and not rounds_up

    @cached_property
    def between_quantizers(self) -> set[OnnxNode]:
        """The linear nodes between two quantizers, where a runtime would round a folded weight."""
        return between_quantizers(self.scope, self.constants)

    def is_constant(self, name: str) -> bool:
        return self.constants.is_constant(self.scope, name)

    def is_constant_or_quantized(self, name: str) -> bool:
        """Whether it is a constant, or a quantized weight behind a DequantizeLinear."""
        return self.constants.is_constant_or_dequantized(self.scope, name)

    def is_tied_embedding(self, name: str) -> bool:
        """Whether a constant comes from an embedding table that something else needs too."""
        path = self._path(name) if self._tables else []
        is_shared = any(
            len(scope.readers[each]) + (each in scope.outputs) > 1 for scope, each in path
        )
        return is_shared and path[-1] in self._tables

    @cached_property
    def _tables(self) -> set[tuple[Scope, str]]:
        """Where the constants are stored in which a Gather looks up rows at run time."""
        return {
            self._path(node.inputs[0])[-1]
            for node in self.scope.nodes
            if node.kind == "Gather"
            and self.is_constant(node.input(0))
            and not self.is_constant(node.input(1))
        }

    def _path(self, name: str) -> list[tuple[Scope, str]]:
        """The way from a constant back to where it is stored, through outer graphs too."""
        scope = self.scope
        path = []
        while True:
            path.append((scope, name))
            if scope.parent and name in scope.outer_names:
                scope = scope.parent
            elif name in scope.producers and scope.producers[name].input(0):
                name = scope.producers[name].inputs[0]
            else:
                return path

    def optional(self, name: str) -> Array | None:
        """A constant's value, or None for any other name."""
        return self.constants.optional(self.scope, name)

    def reading(self, node: OnnxNode) -> AbstractContextManager[None]:
        """Within this, an error names the node as malformed, if it is."""
        return reading_node(self.scope, node, self.opset, self.optional)

    def require_constants(self, *names: str) -> None:
        """Raise `Unliftable` with the reason why one of these is not constant, if so."""
        reason = self.constants.obstacle(self.scope, names)
        if reason:
            raise Unliftable(reason)

    def constant(self, name: str) -> Array:
        self.require_constants(name)
        return self.constants.value(self.scope, name)

    def constant_inputs(self, node: OnnxNode) -> list[Array]:
        return [array for array in map(self.optional, node.inputs) if array is not None]

    def integers(self, node: OnnxNode, attribute: str, position: int) -> list[int] | None:
        """An argument that older opsets give as an attribute and newer ones as an input."""
        if attribute in node.attributes:
            return list(node.attributes[attribute].ints)
        if not node.input(position):
            return None
        if not self.is_constant(node.inputs[position]):
            raise Unliftable(Reason.UNKNOWN_SHAPE)
        return [int(number) for number in self.constant(node.inputs[position]).ravel()]

    def shape(self, name: str) -> Shape | None:
        return self.scope.type_of(name).shape

    def size(self, name: str, axis: int) -> int | None:
        """The size of one axis, if it is a known number."""
        shape = self.shape(name)
        size = shape[axis] if shape else None
        return size if isinstance(size, int) else None

    def exact_sizes(self, name: str, count: int) -> list[int | None]:
        """The sizes of the last `count` axes, where they are known and can be trusted."""
        if not self.has_exact_sizes:
            return [None] * count
        return [self.size(name, axis) for axis in range(-count, 0)]

    def rank(self, name: str) -> int:
        shape = self.shape(name)
        if shape is None:
            raise Unliftable(Reason.UNKNOWN_SHAPE)
        return len(shape)

    def from_end(self, axis: int, name: str) -> int:
        """An axis of the named value, counted from the end."""
        if axis < 0 and self.shape(name) is None:
            return axis
        if not -self.rank(name) <= axis < self.rank(name):
            raise Malformed(f"axis {axis} is out of range")
        return axis if axis < 0 else axis - self.rank(name)
