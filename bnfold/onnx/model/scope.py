"""An index over one ONNX graph: which node makes and which read each name, and its subgraphs.

Every other ONNX module reads a graph through a `Scope`, since protobuf is slow to walk and has no
lookup by name. The subgraph of an If, Loop or Scan may read the names of the graphs around it, so
scopes nest as those of a program do. A scope is a snapshot: after an edit, make a new one.

`invalid` and the helpers for editing protobuf fields are here too. A `Shape` is a tuple of sizes,
each a number, a symbol or None.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto

from bnfold.core.graph import Shape
from bnfold.errors import InputError

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


class TensorType(NamedTuple):
    """What is known of a tensor. The shape is None if even its rank is not."""

    dtype: int = onnx.TensorProto.UNDEFINED
    shape: Shape | None = None


UNKNOWN_TYPE = TensorType()


def invalid(problem: str) -> InputError:
    """The error for a model that breaks the ONNX specification."""
    return InputError(f"the model is not valid ONNX: {problem}. Export it again")


def subgraphs(attribute: AttributeProto) -> Sequence[onnx.GraphProto]:
    """The graphs that an attribute holds, if any."""
    return [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The subgraphs of a node, such as the branches of an If."""
    return [body for attribute in node.attribute for body in subgraphs(attribute)]


def keep_in_order(field: Any, items: Sequence[Any]) -> None:
    """Reorder a repeated protobuf field to match `items`, and drop its other members.

    `items` must be members of the field. It sorts in place, since adding them to the field again
    would copy every weight.
    """
    position = {id(item): index for index, item in enumerate(items)}
    field.sort(key=lambda item: position.get(id(item), len(items)))
    del field[len(items) :]


def update_sharding_specs(
    node: onnx.NodeProto, old_inputs: Sequence[str], old_outputs: Sequence[str]
) -> None:
    """Call this after a node's inputs or outputs were renamed, with the names that they had.

    A sharding spec says how a tensor is split over devices, and refers to it by name.
    """
    new = dict(zip(old_inputs, node.input, strict=False))
    new.update(zip(old_outputs, node.output, strict=False))
    for setup in node.device_configurations:
        specs = setup.sharding_spec
        keep_in_order(specs, [spec for spec in specs if new.get(spec.tensor_name)])
        for spec in setup.sharding_spec:
            spec.tensor_name = new[spec.tensor_name]


@dataclass(eq=False, slots=True)
class OnnxNode:
    """A node as it was when its graph was indexed, in Python objects, which are faster to read."""

    proto: onnx.NodeProto
    kind: str
    """The operator: "Conv" if it is ONNX's own, and otherwise "domain::Name"."""
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, AttributeProto]
    bodies: "Sequence[Scope]" = ()
    """Its subgraphs."""

    @property
    def name(self) -> str:
        return str(self.proto.name or next(iter(self.outputs), self.kind))

    @property
    def is_custom(self) -> bool:
        """Whether the operator is from another domain than ONNX's own."""
        return "::" in self.kind

    def input(self, index: int) -> str:
        """Empty for an optional input that is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute's value, with strings decoded."""
        found = self.attributes.get(attribute)
        if found is None:
            return default
        value = onnx.helper.get_attribute_value(found)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def standalone(self) -> onnx.NodeProto:
        """A copy without name or domain, for onnx's tools, which reject the spelling "ai.onnx"."""
        return onnx.NodeProto(
            op_type=self.kind,
            input=self.inputs,
            output=self.outputs,
            attribute=self.proto.attribute,
        )

    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        captured = [name for body in self.bodies for name in body.outer_names]
        return [name for name in self.inputs if name] + captured


class Scope:
    """One graph. Indexing checks its names, and sorts its nodes into running order."""

    def __init__(self, graph: onnx.GraphProto, parent: "Scope | None" = None) -> None:
        self.graph = graph
        self.parent = parent
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.inputs_and_initializers = {
            *self.inputs,
            *self.initializers,
            *(sparse.values.name for sparse in graph.sparse_initializer),
        }
        self.overridable = (self.initializers.keys() & self.inputs) if parent else set()
        """The initializers that a caller may replace.

        For the main graph that depends on the exporter, so `Workspace` sets it afterwards.
        """
        self.quantization_annotated = {note.tensor_name for note in graph.quantization_annotation}
        """The tensors with quantization parameters, which a change of value would make wrong."""
        self.nodes = [self._index(proto) for proto in graph.node]
        self.producers: dict[str, OnnxNode] = {}
        self.readers: dict[str, list[OnnxNode]] = defaultdict(list)
        self.outer_names: dict[str, None] = {}
        """The names that it reads from enclosing graphs, as an ordered set."""
        self.read_by_subgraphs = {
            name for node in self.nodes for body in node.bodies for name in body.outer_names
        }
        self.types = {
            name: TensorType(tensor.data_type, tuple(tensor.dims[:]))
            for name, tensor in self.initializers.items()
        }
        """Shape inference (`shapes.py`) adds those of the inputs and of the nodes' results."""
        self.has_declared_sizes = False
        """Whether some of those sizes are only declared. They may be stale, so none is trusted."""
        self._link()

    def _index(self, proto: onnx.NodeProto) -> OnnxNode:
        kind = proto.op_type
        if proto.domain not in ("", "ai.onnx"):
            kind = f"{proto.domain}::{kind}"
        # Protobuf hands out bytes for a string that is not UTF-8.
        if type(kind) is not str:
            raise invalid("the name of an operator is not UTF-8")
        label: str | bytes = proto.name
        if isinstance(label, bytes):  # nothing refers to a node by its name, so it can be respelled
            proto.name = label.decode(errors="backslashreplace")
        node = OnnxNode(proto, kind, inputs=proto.input[:], outputs=proto.output[:], attributes={})
        for attribute in proto.attribute:
            node.attributes[attribute.name] = attribute
            if attribute.type in _GRAPH_TYPES:
                node.bodies = [*node.bodies, *(Scope(body, self) for body in subgraphs(attribute))]
        return node

    def _link(self) -> None:
        """Fill in `producers`, `readers` and `outer_names`, and check the names."""
        for node in self.nodes:
            for name in node.reads():
                self.readers[name].append(node)
                if name not in self.producers and name not in self.inputs_and_initializers:
                    self.outer_names[name] = None
            for name in filter(None, node.outputs):
                if name in self.producers or name in self.inputs_and_initializers:
                    raise invalid(f"the tensor '{name}' is defined twice")
                self.producers[name] = node
        for name in self.outputs:
            if name not in self.producers and name not in self.inputs_and_initializers:
                self.outer_names[name] = None
        if not all(
            type(name) is str
            for name in (*self.producers, *self.inputs_and_initializers, *self.outer_names)
        ):
            raise invalid("a tensor's name is not UTF-8")
        if any(name in self.producers for name in self.outer_names):
            self._sort()  # a name was read before the node that makes it
        if self.parent is None and self.outer_names:
            raise invalid(f"nothing defines the tensor '{next(iter(self.outer_names))}'")

    def _sort(self) -> None:
        """Graph editors leave nodes unsorted, and ONNX Runtime accepts that."""
        needs = {
            node: [self.producers[n] for n in node.reads() if n in self.producers]
            for node in self.nodes
        }
        try:
            self.nodes = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise invalid(f"the node '{error.args[1][0].name}' depends on its own output") from None
        keep_in_order(self.graph.node, [node.proto for node in self.nodes])
        self.outer_names = {name: None for name in self.outer_names if name not in self.producers}

    def walk(self) -> Iterator["Scope"]:
        """This scope and all under it, parents first."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()

    def home_of(self, name: str) -> "Scope":
        """The graph that defines a name: this one, or one that encloses it."""
        scope = self
        while (
            scope.parent is not None
            and name not in scope.producers
            and name not in scope.inputs_and_initializers
        ):
            scope = scope.parent
        return scope

    def type_of(self, name: str) -> TensorType:
        """What is known of a tensor of this graph, or of one that encloses it."""
        return self.home_of(name).types.get(name, UNKNOWN_TYPE)

    def only_reader(self, name: str) -> OnnxNode | None:
        """The one node that reads a tensor, if nothing else needs it. Otherwise None."""
        readers = self.readers.get(name, ())
        is_needed = (
            name in self.outputs
            or name in self.read_by_subgraphs
            or name in self.quantization_annotated
        )
        return readers[0] if len(readers) == 1 and not is_needed else None


class Names:
    """Makes up tensor and node names that are unique in a model and its subgraphs."""

    def __init__(self, root: Scope) -> None:
        self._taken: set[str] = set()
        self._last: dict[str, int] = {}  # the highest suffix tried for each wanted name
        for scope in root.walk():
            self._taken.update(scope.inputs_and_initializers, scope.producers)
            self._taken.update(node.proto.name for node in scope.nodes)
            self._taken.update(value.name for value in scope.graph.value_info)

    def fresh(self, wanted: str) -> str:
        """`wanted` if it is free, or else the first free one of wanted_2, wanted_3 and so on."""
        name = wanted
        while name in self._taken:
            self._last[wanted] = self._last.get(wanted, 1) + 1
            name = f"{wanted}_{self._last[wanted]}"
        self._taken.add(name)
        return name


def added_after(scope: Scope, node: OnnxNode) -> list[OnnxNode]:
    """Find a MatMul's bias: the Add that alone reads its result, after any Identity nodes.

    Returns those nodes in order, or none if there is no such Add.
    """
    path = []
    reader = scope.only_reader(node.outputs[0])
    while reader and reader.kind == "Identity":
        path.append(reader)
        reader = scope.only_reader(reader.outputs[0])
    if reader and reader.kind == "Add" and len(reader.inputs) == 2:
        return [*path, reader]
    return []
