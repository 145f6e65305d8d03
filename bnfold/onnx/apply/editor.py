"""Edit a model's graphs, and clear away the constants that the edits leave unused."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.overridable import size_arguments, weights_of
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Names, OnnxNode, Scope, arrange, rename_shardings


class ModelEditor:
    """Collects edits to a model. The scopes go on describing the old model until `finish`."""

    def __init__(self, model: Model, root: Scope, constants: Constants, names: Names) -> None:
        self.model = model
        self.constants = constants
        self.names = names
        self.graphs = {scope: GraphEditor(self, scope) for scope in root.walk()}
        self.added_operators = 0
        """New nodes less removed ones, leaving out those that compute constants."""
        self.bias_roundings: dict[str, float] = {}
        """For each layer with an int32 bias, the most that rounding it moves the output."""
        self._root = root
        self._baked: set[str] = set()
        self._walked: set[OnnxNode] = set()
        self._has_listed_constants = any(constants.has(root, name) for name in root.inputs)

    def rely_on(self, scope: Scope, nodes: Iterable[OnnxNode]) -> None:
        """Stop callers from overriding these nodes' constants, and those that set their sizes."""
        if self._has_listed_constants:
            nodes = list(nodes)
            self._baked |= self.constants.sources(
                scope, (name for node in nodes for name in node.inputs)
            )
            for home, name in size_arguments(scope, nodes, self._walked):
                self._baked |= self.constants.sources(home, [name])

    def settle_weights(self) -> None:
        """Take every layer's weights out of the inputs.

        A runtime optimises nothing around what a caller may feed, except in IR 3.
        """
        if self._has_listed_constants and self.model.proto.ir_version >= 4:
            for scope in self.graphs:
                self._baked |= self.constants.sources(scope, weights_of(scope))

    def finish(self) -> None:
        """Write the edits into the protobuf."""
        for editor in reversed(self.graphs.values()):
            editor.drop_unused()
        root = self.graphs[self._root]
        if self.model.proto.ir_version < 4 and self.model.opset < 9:
            # There a Constant node holds floats only.
            self._baked = {
                name for name in self._baked if self._root.type_of(name).dtype in tensors.PRECISIONS
            }
        gone = [name for name in self._root.inputs if name in self._baked or name in root.dropped]
        if self.model.proto.ir_version < 4:
            for name in gone:
                root.move_to_node(name)
        if gone:
            inputs = self._root.graph.input
            removed = self._baked | root.dropped
            arrange(inputs, [value for value in inputs if value.name not in removed])
        for editor in self.graphs.values():
            editor.commit()


class GraphEditor:
    """Collects edits to one graph, and counts the readers of each name as they change."""

    def __init__(self, owner: ModelEditor, scope: Scope) -> None:
        self.owner = owner
        self.scope = scope
        self.fresh = owner.names.fresh
        self.dropped: set[str] = set()
        self._uses = scope.count_uses()
        self._released: list[str] = []
        self._replacements: dict[OnnxNode, list[NodeProto]] = {}
        self._if_used: dict[OnnxNode, Callable[[], list[NodeProto]]] = {}
        self._leading: list[NodeProto] = []
        self._after: dict[OnnxNode, list[NodeProto]] = defaultdict(list)
        self._before: dict[OnnxNode, list[NodeProto]] = defaultdict(list)
        self._renames: dict[str, str] = {}

    def constant(
        self, name: str, dtype: int, shape: Sequence[int], compute: Callable[[Any], Array | None]
    ) -> str:
        """Add a tensor named after `name`, and return its name.

        `compute` takes the numpy type. For a large tensor it is called only when saving.
        """
        model = self.owner.model
        name = self.fresh(name)

        def checked() -> Array:
            try:
                with np.errstate(over="raise"):
                    return np.asarray(compute(tensors.numpy_type(dtype))).reshape(shape)
            except FloatingPointError:
                raise InputError(
                    f"the folded tensor '{name}' overflows its type. Protect its layer with --keep"
                ) from None

        tensor = self._new_tensor(name)
        tensor.data_type = dtype
        tensor.dims[:] = shape
        if model.data_files and tensors.byte_size(dtype, shape) >= tensors.SMALL_BYTES:
            tensor.data_location = TensorProto.EXTERNAL
            model.pending[name] = checked
        else:
            tensor.raw_data = checked().tobytes()
        return name

    def _new_tensor(self, name: str) -> TensorProto:
        tensor: TensorProto
        if self.owner.model.proto.ir_version >= 4:
            tensor = self.scope.graph.initializer.add(name=name)
            return tensor
        # IR 3 would list an initializer as an input of the model.
        node = self.scope.graph.node.add(op_type="Constant", output=[name])
        self._leading.append(node)
        tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
        tensor.name = name
        return tensor

    def move_to_node(self, name: str) -> None:
        if name not in self.dropped:
            self._new_tensor(name).CopyFrom(self.scope.initializers[name])
            self.dropped.add(name)

    def new_node(
        self, kind: str, inputs: Sequence[str], output: str, name: str, **attributes: Any
    ) -> NodeProto:
        """Make a node. It must then be placed with `replace` or `insert_after`."""
        self._use(inputs)
        self.owner.added_operators += 1
        node: NodeProto = self.scope.graph.node.add(
            op_type=kind, input=inputs, output=[output], name=name or None
        )
        node.attribute.extend(
            helper.make_attribute(key, value) for key, value in attributes.items()
        )
        return node

    def replace(self, nodes: Sequence[OnnxNode], new: Sequence[NodeProto] = ()) -> None:
        """Remove `nodes`, and put `new` where the last of them was."""
        for node in nodes:
            self._release(node.proto.input)
            self._replacements[node] = []
            self.owner.added_operators -= not self.owner.constants.is_fixed(
                self.scope, node.outputs[0]
            )
        self._replacements[nodes[-1]] = list(new)

    def replace_if_used(self, node: OnnxNode, make: Callable[[], list[NodeProto]]) -> None:
        """Replace a node with those that `make` gives, unless the edits leave its result unused."""
        self._if_used[node] = make

    def insert_after(self, node: OnnxNode, new: NodeProto) -> None:
        self._after[node].append(new)

    def insert_weight_node(
        self, reader: OnnxNode, kind: str, inputs: Sequence[str], output: str
    ) -> NodeProto:
        """Add a node that prepares a weight for `reader`. It does not count as an operator."""
        node = self.new_node(kind, inputs, output, self.fresh(f"{output}_{kind}"))
        self._before[reader].append(node)
        self.owner.added_operators -= 1
        return node

    def set_input(self, node: OnnxNode, position: int, name: str) -> None:
        """Set one input of a node. An empty name removes the last input."""
        inputs = node.proto.input
        inputs.extend([""] * (position + 1 - len(inputs)))
        self._use([name])
        self._release([inputs[position]])
        inputs[position] = name
        while not inputs[-1]:
            del inputs[-1]

    def set_attributes(self, node: OnnxNode, **attributes: Any) -> None:
        """Set attributes of a node. A value of None removes the attribute."""
        kept = [attribute for attribute in node.proto.attribute if attribute.name not in attributes]
        arrange(node.proto.attribute, kept)
        node.proto.attribute.extend(
            helper.make_attribute(k, v) for k, v in attributes.items() if v is not None
        )

    def rename(self, names: Mapping[str, str]) -> None:
        """Applies to all nodes of this graph, new ones too, when the edits are committed."""
        self._renames.update(names)
        self._use(names.values())

    def _enclosing(self, name: str) -> Iterable["GraphEditor"]:
        """The editors whose count of uses includes this graph's reads of `name`."""
        scope = self.scope
        yield self
        while scope.parent is not None and name in scope.free:
            scope = scope.parent
            yield self.owner.graphs[scope]

    def _use(self, names: Iterable[str]) -> None:
        for name in names:
            for editor in self._enclosing(name):
                editor._uses[name] += 1

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            for editor in self._enclosing(name):
                editor._uses[name] -= 1
                editor._released.append(name)

    def drop_unused(self) -> None:
        """Remove the constants and the shape arithmetic that the edits left without a reader."""
        self._drop_released()
        for node, make in self._if_used.items():
            if node not in self._replacements:
                self.replace([node], make())
        self._drop_released()

    def _drop_released(self) -> None:
        scope = self.scope
        while self._released:
            name = self._released.pop()
            if self._uses[name] > 0:
                continue
            if self.owner.constants.is_fixed(scope, name):
                if name in scope.initializers:
                    self.dropped.add(name)
            elif name in self._renames or name not in self._from_sizes:
                continue  # the readers of a renamed tensor are counted under another name
            node = scope.producers.get(name)
            if node is None or node in self._replacements:
                continue
            if not any(self._uses[output] > 0 for output in node.outputs):
                self.replace([node])

    @cached_property
    def _from_sizes(self) -> set[str]:
        """The tensors that are computed from shapes and constants alone."""
        found: set[str] = set()
        for node in self.scope.nodes:
            unknown = (name for name in node.reads() if name not in found)
            is_derived = all(self.owner.constants.has(self.scope, name) for name in unknown)
            if node.kind == "Shape" or (is_derived and "::" not in node.kind):
                found.update(node.outputs)
        return found

    def commit(self) -> None:
        changes = self._replacements or self._before or self._after or self._leading
        if changes or self._renames or self.dropped:
            self._rearrange()
        for node in self.scope.nodes:
            if node not in self._replacements and node.proto.device_configurations:
                rename_shardings(node.proto, node.inputs, node.outputs)

    def _rearrange(self) -> None:
        graph = self.scope.graph
        order = list(self._leading)
        for node in self.scope.nodes:
            order += self._before.get(node, ())
            order += self._replacements.get(node, (node.proto,))
            order += self._after.get(node, ())
        arrange(graph.node, order)
        arrange(
            graph.initializer,
            [tensor for tensor in graph.initializer if tensor.name not in self.dropped],
        )
        renames = self._renames
        for proto in order:
            for names in (proto.input, proto.output):
                if not renames.keys().isdisjoint(names):
                    names[:] = [renames.get(name, name) for name in names]
        self._update_value_info(order)

    def _update_value_info(self, nodes: Sequence[NodeProto]) -> None:
        infos = self.scope.graph.value_info
        if not infos:
            return
        alive = {name for node in nodes for name in node.output} | (self.scope.given - self.dropped)
        described = {value.name for value in infos if value.name in alive}.union(
            self.scope.outputs, self.scope.given
        )
        kept = []
        for value in infos:
            old = value.name
            if old not in alive and old in self._renames and self._renames[old] not in described:
                value.name = self._renames[old]
                value.ClearField("doc_string")  # it described the old values
                value.ClearField("metadata_props")
                described.add(value.name)
            if value.name in alive or not (old in self.scope.producers or old in self.dropped):
                kept.append(value)
        arrange(infos, kept)
