"""Edit the graphs of an ONNX model, and clear away the constants that the edits leave unused.

A `Scope` is an index of one graph, and an `OnnxNode` a node as it was when it was indexed, with its
`proto`, its operator (`kind`) and its subgraphs (`bodies`). They go on describing the old model
while a `GraphEditor` collects new nodes, tensors and names. Then `ModelEditor.finish` puts the
nodes in order, renames tensors and removes what nothing reads.

`Constants` knows which tensors have the same value on every run. `keep_in_order(field, items)`
makes a repeated protobuf field hold just those of its items, in that order, without copying any.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.overridable import tensors_that_set_shapes, weights_of
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Names, OnnxNode, Scope, keep_in_order, update_sharding_specs


class ModelEditor:
    """The editors of all a model's graphs.

    Some exporters list each initializer as an input too, so that a caller could feed another value.
    An edit would be wrong for another value, so those that it relies on stop being inputs.
    """

    def __init__(self, model: Model, root: Scope, constants: Constants, names: Names) -> None:
        self.model = model
        self.constants = constants
        self.names = names
        self.graphs = {scope: GraphEditor(self, scope) for scope in root.walk()}
        self.bias_roundings: dict[str, float] = {}
        """For each layer with an int32 bias, the most that rounding it moves the output."""
        self._root = root
        self._relied_on: set[str] = set()  # the initializers that must stop being inputs
        self._walked: set[OnnxNode] = set()  # the nodes whose sizes were traced back already
        self._has_constant_inputs = any(constants.is_constant(root, name) for name in root.inputs)

    def forbid_overrides(self, scope: Scope, nodes: Sequence[OnnxNode]) -> None:
        """Mark the initializers behind these nodes' constants and shapes, to stop being inputs."""
        if not self._has_constant_inputs:
            return
        for node in nodes:
            self._relied_on |= self.constants.initializers_behind(scope, node.inputs)
        for home, name in tensors_that_set_shapes(scope, nodes, self._walked):
            self._relied_on |= self.constants.initializers_behind(home, [name])

    def remove_weights_from_inputs(self) -> None:
        """Take every layer's weights out of the inputs.

        A runtime cannot optimise a layer whose weights a caller may replace. IR version 3 needs
        no change: it demands that initializers are inputs, so runtimes take them for constants.
        """
        if self._has_constant_inputs and self.model.proto.ir_version >= 4:
            for scope in self.graphs:
                self._relied_on |= self.constants.initializers_behind(scope, weights_of(scope))

    def finish(self) -> None:
        """Write the edits into the protobuf."""
        root = self._root
        if self.model.proto.ir_version < 4:
            # There each initializer must be an input, so these become Constant nodes instead.
            for name in root.inputs:
                # Before opset 9 a Constant node holds floats only, and the other types must stay.
                fits_node = self.model.opset >= 9 or root.type_of(name).dtype in tensors.PRECISIONS
                if name in self._relied_on and fits_node:
                    self.graphs[root].move_to_node(name)
            self._relied_on.clear()
        for editor in reversed(self.graphs.values()):  # subgraphs first
            editor.commit()
        gone = self._relied_on | self.graphs[root].dropped
        if not gone.isdisjoint(root.inputs):
            keep_in_order(
                root.graph.input, [each for each in root.graph.input if each.name not in gone]
            )


class GraphEditor:
    """Collects the edits to one graph."""

    def __init__(self, model_editor: ModelEditor, scope: Scope) -> None:
        self.model_editor = model_editor
        self.scope = scope
        self.unique_name = model_editor.names.fresh
        """Gives a name like this one that the model does not have yet."""
        self.dropped: set[str] = set()
        """The initializers that go."""
        self._is_edited = False
        self._removed: set[OnnxNode] = set()
        self._leading: list[NodeProto] = []  # new Constant nodes, which go first
        self._before: dict[OnnxNode, list[NodeProto]] = defaultdict(list)
        self._after: dict[OnnxNode, list[NodeProto]] = defaultdict(list)
        self._renames: dict[str, str] = {}
        self._from_outside = set(scope.outer_names)  # what it still reads from enclosing graphs

    def constant(
        self, name: str, dtype: int, shape: Sequence[int], compute: Callable[[Any], Array | None]
    ) -> str:
        """Add a tensor named after `name`, and return its name.

        `compute` takes the numpy type. If the model keeps its large tensors in data files, a large
        one is computed only when it is saved, so that they need not all be in memory at once.
        """
        model = self.model_editor.model
        name = self.unique_name(name)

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

    def array(self, name: str, dtype: int, array: Array) -> str:
        """Add a tensor as `constant` does, from a small array that is computed already."""
        return self.constant(name, dtype, array.shape, array.astype)

    def _new_tensor(self, name: str) -> TensorProto:
        tensor: TensorProto
        if self.model_editor.model.proto.ir_version >= 4:
            tensor = self.scope.graph.initializer.add(name=name)
            return tensor
        # IR 3 would list an initializer as an input of the model.
        node = self.scope.graph.node.add(op_type="Constant", output=[name])
        self._leading.append(node)
        tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
        tensor.name = name
        return tensor

    def move_to_node(self, name: str) -> None:
        """Make a Constant node of an initializer, in IR 3."""
        self._new_tensor(name).CopyFrom(self.scope.initializers[name])
        self.dropped.add(name)

    def new_node(
        self, kind: str, inputs: Sequence[str], output: str, name: str, **attributes: Any
    ) -> NodeProto:
        """Make a node. It must then be placed with `replace`, `insert_before` or `insert_after`."""
        node: NodeProto = self.scope.graph.node.add(
            op_type=kind, input=inputs, output=[output], name=name or None
        )
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return node

    def replace(self, nodes: Sequence[OnnxNode], new: Sequence[NodeProto] = ()) -> None:
        """Remove `nodes`, and put `new` where the last of them was."""
        self._removed.update(nodes)
        self._after[nodes[-1]][:0] = new

    def insert_before(self, node: OnnxNode, new: NodeProto) -> None:
        self._before[node].append(new)

    def insert_after(self, node: OnnxNode, new: NodeProto) -> None:
        self._after[node].append(new)

    def set_input(self, node: OnnxNode, position: int, name: str) -> None:
        """Set one input of a node. An empty name removes the last input."""
        self._is_edited = True
        inputs = node.proto.input
        inputs.extend([""] * (position + 1 - len(inputs)))
        inputs[position] = name
        while not inputs[-1]:
            del inputs[-1]

    def set_attributes(self, node: OnnxNode, **attributes: Any) -> None:
        """Set attributes of a node. A value of None removes the attribute."""
        stored = node.proto.attribute
        keep_in_order(
            stored, [attribute for attribute in stored if attribute.name not in attributes]
        )
        stored.extend(helper.make_attribute(k, v) for k, v in attributes.items() if v is not None)

    def rename(self, names: Mapping[str, str]) -> None:
        """Applies to all nodes of this graph, new ones too, when the edits are committed."""
        self._renames.update(names)

    def commit(self) -> None:
        """Write this graph's edits. Those of its subgraphs must be written first."""
        scope = self.scope
        for node in scope.nodes:
            self._is_edited |= any(
                self.model_editor.graphs[body]._is_edited for body in node.bodies
            )
        # An edit of a subgraph counts, since it may leave a constant of this graph unread.
        self._is_edited |= bool(self._after or self._leading or self._renames)
        if self._is_edited:
            nodes = self._without_unread(self._renamed_nodes())
            keep_in_order(scope.graph.node, nodes)
            self._update_value_info(nodes)
        for node in scope.nodes:  # a node's sharding specs name its tensors, and must follow them
            if node not in self._removed and node.proto.device_configurations:
                update_sharding_specs(node.proto, node.inputs, node.outputs)

    def _renamed_nodes(self) -> list[NodeProto]:
        """The old nodes that stay and the new ones, in running order."""
        nodes = list(self._leading)
        for node in self.scope.nodes:
            nodes += self._before.get(node, ())
            if node not in self._removed:
                nodes.append(node.proto)
            nodes += self._after.get(node, ())
        for names in (names for proto in nodes for names in (proto.input, proto.output)):
            if not self._renames.keys().isdisjoint(names):
                names[:] = [self._renames.get(name, name) for name in names]
        return nodes

    def _without_unread(self, nodes: list[NodeProto]) -> list[NodeProto]:
        """Drop the nodes and initializers that the edits left without a reader."""
        scope = self.scope
        graph = scope.graph
        # Outputs count as read, and so does whatever a quantization annotation or a subgraph names.
        read = {*scope.outputs, *scope.quantization_annotated}
        for note in graph.quantization_annotation:
            read.update(entry.value for entry in note.quant_parameter_tensor_names)
        for body in (body for node in scope.nodes for body in node.bodies):
            read |= self.model_editor.graphs[body]._from_outside
        kept = []
        for node in reversed(nodes):
            is_read = not read.isdisjoint(node.output)
            if is_read or not any(map(self._may_go, node.output)):
                kept.append(node)
                read.update(filter(None, node.input))
        unread = (tensor.name for tensor in graph.initializer if tensor.name not in read)
        self.dropped.update(filter(self._may_go, unread))
        keep_in_order(
            graph.initializer, [t for t in graph.initializer if t.name not in self.dropped]
        )
        self._from_outside &= read
        return kept[::-1]

    def _may_go(self, name: str) -> bool:
        """Whether to delete a tensor that nothing reads: only if the edits added or orphaned it."""
        scope = self.scope
        is_new = name not in scope.producers and name not in scope.inputs_and_initializers
        if is_new:
            is_old_tensor_renamed = name in self._renames.values()
            return bool(name) and not is_old_tensor_renamed
        if not scope.readers.get(name):  # it was unread before too
            return False
        # An orphaned weight, quantized or not, is deleted, and so is a computed size. An activation
        # stays, since the caller removes such nodes itself, with `replace`.
        constants = self.model_editor.constants
        return constants.is_constant_or_dequantized(scope, name) or name in self._from_sizes

    @cached_property
    def _from_sizes(self) -> set[str]:
        """The tensors that are computed from shapes and constants alone."""
        constants = self.model_editor.constants
        found: set[str] = set()
        for node in self.scope.nodes:
            unknown = (name for name in node.reads() if name not in found)
            is_derived = all(constants.is_constant(self.scope, name) for name in unknown)
            if node.kind == "Shape" or (is_derived and not node.is_custom):
                found.update(node.outputs)
        return found

    def _update_value_info(self, nodes: Sequence[NodeProto]) -> None:
        """Carry the stated types over to renamed tensors, and drop those of tensors that went."""
        scope = self.scope
        infos = scope.graph.value_info
        if not infos:
            return
        alive = {name for node in nodes for name in node.output} | (
            scope.inputs_and_initializers - self.dropped
        )
        described = {info.name for info in infos if info.name in alive}
        described.update(scope.outputs, scope.inputs_and_initializers)
        kept = []
        for info in infos:
            old = info.name
            if old not in alive and old in self._renames and self._renames[old] not in described:
                info.name = self._renames[old]
                info.ClearField("doc_string")  # it described the old values
                info.ClearField("metadata_props")
                described.add(info.name)
            # An entry for a name that this graph never defined is left alone.
            was_defined_here = old in scope.producers or old in self.dropped
            if info.name in alive or not was_defined_here:
                kept.append(info)
        keep_in_order(infos, kept)
