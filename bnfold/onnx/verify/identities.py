"""Number the tensors of two models, so that those computed in the same way get the same number.

A stored tensor is numbered by its content. A node's result is numbered by the operator, the
attributes and the numbers of the inputs. An input that both models share counts by its name alone,
so a change does not spread to what follows it:

    first:   y = BatchNormalization(Conv(x, w), ...)     z = Relu(y)
    second:  y = Conv(x, w2, b2)                         z = Relu(y)

Here y gets two numbers, and z gets one.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
from onnx import TensorProto

from bnfold.onnx.model import tensors
from bnfold.onnx.model.scope import OnnxNode, Scope, subgraphs
from bnfold.onnx.verify.graph import Graph, Tensor, bodies_by_attribute, read_stored

_SAMPLED_ELEMENTS = 256
# The opsets in which an operator's meaning changed although a node may be spelled as before.
_REDEFINED_IN = {
    "DFT": 20,
    "GroupNormalization": 21,
    "Hardmax": 13,
    "LogSoftmax": 13,
    "Resize": 11,
    "RoiAlign": 16,
    "Softmax": 13,
}


class Identities:
    def __init__(self, first: Graph, second: Graph) -> None:
        self._graphs = first, second
        self._numbers: dict[Hashable, int] = {}
        self._similar: dict[Hashable, list[TensorProto]] = defaultdict(list)
        self._shared: Mapping[Tensor, Tensor] = {}
        self.of: dict[Tensor, int] = {}
        """The number of each tensor of both models."""

    def assign(self, shared: Mapping[Tensor, Tensor]) -> None:
        """Number all tensors. `shared` maps each shared tensor to its twin, in both directions."""
        self._shared = shared
        for graph in self._graphs:
            self._assign_in(graph, graph.root, depth=0)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _assign_in(self, graph: Graph, scope: Scope, depth: int) -> None:
        in_scope = graph.tensors[scope]
        for tensor in in_scope.values():
            if tensor.node is None and tensor not in self.of:
                self.of[tensor] = self._number(self._source(tensor, depth))
        for node in scope.nodes:
            for body in node.bodies:
                self._assign_in(graph, body, depth + 1)
            results = [in_scope[name] for name in node.outputs if name and in_scope[name].node]
            if results:
                recipe = self._number(self._recipe(graph, scope, node))
                for tensor in results:
                    self.of[tensor] = self._number((recipe, node.outputs.index(tensor.name)))

    def _source(self, tensor: Tensor, depth: int) -> Hashable:
        """What a tensor that no node computes is."""
        scope = tensor.scope
        if tensor.stored is not None:
            return self._content(tensor.stored)
        if tensor.name not in scope.inputs:
            sparse = {each.values.name: each for each in scope.graph.sparse_initializer}
            return bytes(sparse[tensor.name].SerializeToString())
        if scope.parent is None:
            return tensor.name
        return "subgraph input", depth, scope.inputs.index(tensor.name)

    def _recipe(self, graph: Graph, scope: Scope, node: OnnxNode) -> Hashable:
        """All that decides a node's results."""
        inputs = tuple(self._as_input(graph, scope, name) for name in node.inputs)
        attributes = frozenset(
            attribute.SerializeToString()
            for attribute in node.attributes.values()
            if not subgraphs(attribute)
        )
        bodies = frozenset(
            (place, tuple(self._as_input(graph, body, name) for name in body.outputs))
            for place, body in bodies_by_attribute(node).items()
        )
        is_redefined = graph.model.opset >= _REDEFINED_IN.get(node.kind, 0)
        return node.kind, is_redefined, inputs, len(node.outputs), attributes, bodies

    def _as_input(self, graph: Graph, scope: Scope, name: str) -> int | None:
        if not name:
            return None
        tensor = graph.find(scope, name)
        if tensor in self._shared:
            return self._number(frozenset((tensor, self._shared[tensor])))
        return self.of[tensor]

    def _content(self, stored: TensorProto) -> Hashable:
        """A key that is equal for equal tensors. Large ones are compared, which beats hashing."""
        header = stored.data_type, tuple(stored.dims)
        if stored.data_type == TensorProto.STRING:
            return header, tuple(stored.string_data)
        values = read_stored(stored).ravel()
        step = math.ceil(values.size / _SAMPLED_ELEMENTS)
        if step <= 1:
            return header, values.tobytes()
        sample = header, values[::step].tobytes()
        similar = self._similar[sample]
        for index, other in enumerate(similar):
            if tensors.is_external(stored) and stored.external_data == other.external_data:
                return sample, index
            if np.array_equal(values.view(np.uint8), read_stored(other).ravel().view(np.uint8)):
                return sample, index
        similar.append(stored)
        return sample, len(similar) - 1
