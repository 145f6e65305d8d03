"""Find the type and shape of every tensor in a model, and which tensors are constants.

One pass visits the nodes in running order, since each answer needs the other: a constant can set a
shape (a Pad's amounts), and a shape can be a constant (the result of a Shape node). onnx's own
inference does most of the work, one node at a time (`node_shapes.py`), and `sizes.py` follows the
arithmetic on shapes. This module adds subgraphs, and what layers' weights say about their inputs.

Each size is a number, or a symbol that stands for the same size wherever it appears. bnfold relies
on both when it rewrites the model, so nothing is guessed. The inner shapes that a file declares go
stale when somebody changes its input shape. So they are read only where nothing else can tell,
after a custom operator and in a Loop. That sets `Scope.has_declared_sizes`, and from there on no
size counts as a constant.

A `Scope` is the index of one graph, and receives the results in its `types`. An `OnnxNode` wraps a
`NodeProto`; its `kind` is the operator, as `domain::name` if that is not ONNX's own.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto

from bnfold.core.graph import Dim, Shape
from bnfold.onnx.model import sizes, tensors
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.node_shapes import SIZE_TYPES, AnyType, NodeInference, parse_type
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope, TensorType

# fmt: off
_SAME_TYPE = {
    "BatchNormalization", "GroupNormalization", "Identity", "LeakyRelu", "Relu",
    "SimplifiedLayerNormalization", "com.microsoft::BiasGelu", "com.microsoft::FastGelu",
    "com.microsoft::Gelu", "com.microsoft::QuickGelu", "com.microsoft::SkipLayerNormalization",
    "com.microsoft::SkipSimplifiedLayerNormalization",
}
"""Their first result has their first input's type. onnx lacks a rule for some of them."""
# fmt: on
_RUNTIME_QUANTIZERS = {"com.microsoft::DequantizeLinear": 1, "com.microsoft::QuantizeLinear": 2}
"""ONNX Runtime's own quantizers, each with the input that has its result's type."""


def infer_types(model: Model, root: Scope) -> Constants:
    """Fill in `types` in the main graph `root` and in its subgraphs, and return the constants."""
    inference = _Inference(model)
    inference.visit_graph(root)
    return inference.constants


def input_symbol(name: str, axis: int) -> str:
    """A unique symbol for a dynamic input axis. Axes that share a name may differ at run time."""
    return f"s{name.encode().hex()}_{axis}"


def tensor_type(declared: onnx.TypeProto) -> TensorType:
    """A declared type, with each size as a number, a symbol or None."""
    tensor = declared.tensor_type
    if not tensor.HasField("shape"):
        return TensorType(tensor.elem_type, None)
    shape = (max(dim.dim_value, 0) or str(dim.dim_param) or None for dim in tensor.shape.dim)
    return TensorType(tensor.elem_type, tuple(shape))


class _Inference:
    """The state of the pass."""

    def __init__(self, model: Model) -> None:
        self.constants = Constants(model)
        self._opset = model.opset
        self._onnx = NodeInference(model, self.constants)
        self._symbols = (f"?{number}" for number in count())
        self._not_tensors: dict[tuple[Scope, str], bytes] = {}
        """The types of sequences and the like, which only onnx needs."""
        self._size_vectors: dict[tuple[Scope, str], sizes.Sizes] = {}
        """The elements, each a number, a symbol or None, of the vectors computed from shapes."""

    def visit_graph(self, scope: Scope, outer_types: Sequence[TensorType] = ()) -> None:
        """Visit a graph. `outer_types` are those of the inputs of the node whose body it is."""
        self.constants.add_initializers(scope)
        for value in scope.graph.input:
            # An initializer that no caller can replace has its type already.
            if value.name not in scope.initializers or value.name in scope.overridable:
                self._set(scope, value.name, _input_type(value, is_main=scope.parent is None))
        # A body need not declare its inputs' types. They match the last inputs of its Loop or Scan.
        for name, outer in zip(reversed(scope.inputs), reversed(outer_types), strict=False):
            if not scope.type_of(name).dtype:
                scope.types[name] = TensorType(outer.dtype)
        if scope.parent:
            has_shapes = any(scope.type_of(name).shape for name in scope.inputs)
            scope.has_declared_sizes = has_shapes or scope.parent.has_declared_sizes

        declared = {value.name: value for value in (*scope.graph.value_info, *scope.graph.output)}
        for node in scope.nodes:
            for body in node.bodies:
                self.visit_graph(body, [scope.type_of(name) for name in node.inputs])
            with suppress(Exception):  # a malformed node is reported where a fold needs it
                self._visit_node(scope, node)
            if node.is_custom:  # only the model knows what a custom operator gives
                for name in node.outputs:
                    if name in declared and scope.type_of(name).shape is None:
                        self._set(scope, name, parse_type(declared[name].type))
                        scope.has_declared_sizes |= name in scope.readers
            if any(body.has_declared_sizes for body in node.bodies):  # its results may rest on them
                scope.has_declared_sizes |= any(scope.type_of(name).shape for name in node.outputs)
            self.constants.add_node(scope, node)

    def _set(self, scope: Scope, name: str, found: AnyType) -> None:
        """Record a type, with a new symbol for each size that is not known."""
        if isinstance(found, bytes):
            self._not_tensors[scope, name] = found
        elif found.shape and None in found.shape:
            shape = (next(self._symbols) if size is None else size for size in found.shape)
            scope.types[name] = TensorType(found.dtype, tuple(shape))
        else:
            scope.types[name] = found

    def _visit_node(self, scope: Scope, node: OnnxNode) -> None:
        for name, found in zip(node.outputs, self._result_types(scope, node), strict=False):
            if name:
                self._set(scope, name, found)
        dtype, shape = scope.type_of(node.outputs[0])
        # tf2onnx casts a shape to float, slices it and casts it back.
        is_moved_float = dtype == TensorProto.FLOAT and node.kind in ("Cast", "Slice")
        if (dtype in SIZE_TYPES or is_moved_float) and sizes.length(shape) is not None:
            self._follow_sizes(scope, node)

    def _result_types(self, scope: Scope, node: OnnxNode) -> Sequence[AnyType]:
        """The types of the node's results, or of the first few. An unknown size is None."""
        if node.bodies:
            return _control_flow_types(node, self._opset)
        if node.kind == "Constant" and "value" in node.attributes:
            tensor = node.attributes["value"].t
            return [TensorType(tensor.data_type, tuple(tensor.dims))]
        types = [self._any_type_of(scope, name) for name in node.inputs]
        if node.kind in (*LAYERS, "BatchNormalization"):
            types[0] = self._layer_input(scope, node)
        if node.kind in _SAME_TYPE:
            return types[:1]
        shape = scope.type_of(node.input(0)).shape
        if node.kind in _RUNTIME_QUANTIZERS:
            typed = scope.type_of(node.input(_RUNTIME_QUANTIZERS[node.kind]))
            return [TensorType(typed.dtype, shape)]

        first, *others = self._onnx.result_types(scope, node, types)
        if isinstance(first, TensorType) and (first.shape is None or None in first.shape):
            # onnx cannot read a Reshape's target, or the like, if it holds symbols. `sizes` can.
            more = sizes.shape_from_sizes(node, shape, self._operands(scope, node))
            first = TensorType(first.dtype, _completed(first.shape, more))
        return [first, *others]

    def _any_type_of(self, scope: Scope, name: str) -> AnyType:
        """Like `Scope.type_of`, but also for a sequence or the like, whose type comes as bytes."""
        if self._not_tensors:
            return self._not_tensors.get((scope.home_of(name), name)) or scope.type_of(name)
        return scope.type_of(name)

    def _operands(self, scope: Scope, node: OnnxNode) -> sizes.Operands:
        names = enumerate(node.inputs)
        return {position: self._elements(scope, name) for position, name in names if name}

    def _elements(self, scope: Scope, name: str) -> sizes.Sizes | None:
        """What is known of an integer scalar or vector. None for any other tensor."""
        home = scope.home_of(name)
        if (home, name) in self._size_vectors:
            return self._size_vectors[home, name]
        dtype, shape = scope.type_of(name)
        length = sizes.length(shape)
        if dtype not in SIZE_TYPES or length is None:
            return None
        if self.constants.is_constant(scope, name):
            return [int(number) for number in self.constants.value(scope, name).flat]
        return [None] * length

    def _follow_sizes(self, scope: Scope, node: OnnxNode) -> None:
        """Work out a node's vectors of sizes. One that is all numbers is a constant."""
        if node.kind == "Shape":
            whole = scope.type_of(node.inputs[0]).shape or ()
            found: sizes.Sizes | None = whole[node.get("start") : node.get("end")]
        elif all(self.constants.is_constant(scope, name) for name in node.inputs if name):
            return  # `Constants` computes it
        else:
            found = sizes.computed_sizes(node, self._operands(scope, node))
        for name in node.outputs:
            dtype, shape = scope.type_of(name)
            length = sizes.length(shape)
            changes_numbers = dtype == TensorProto.BOOL and node.kind != "Equal"  # a Cast to bool
            if found is None or length is None or changes_numbers:
                return
            part = found[:length]  # each result of a Split takes the next elements
            found = found[length:]
            self._size_vectors[scope, name] = part
            if all(isinstance(size, int) for size in part) and not scope.has_declared_sizes:
                array = np.array(part, tensors.numpy_type(dtype)).reshape([-1] * len(shape or ()))
                self.constants.add_sizes(scope, name, array)

    def _layer_input(self, scope: Scope, node: OnnxNode) -> TensorType:
        """A layer's weight tells its input's rank, and its channels, as after `view(n, -1)`."""
        name = node.inputs[0]
        producer = scope.producers.get(name)
        found = scope.type_of(name)
        is_reshaped = producer is not None and producer.kind in ("Flatten", "Reshape")
        if found.shape is not None and not is_reshaped:
            return found
        weight = scope.type_of(node.input(1))
        shape = shape_for_weight(node, found.shape, weight.shape, self._opset)
        found = TensorType(found.dtype or weight.dtype, shape)
        # Pass it back through the nodes that keep a type. Stop at the edge of a subgraph: that may
        # never run, so it proves nothing about the tensors outside.
        while shape and scope.home_of(name) is scope:
            self._set(scope, name, found)
            found = scope.types[name]  # with symbols, which the tensors before it share
            producer = scope.producers.get(name)
            if producer is None or producer.kind not in _SAME_TYPE:
                break
            name = producer.inputs[0]
        return found


def _input_type(value: onnx.ValueInfoProto, is_main: bool) -> AnyType:
    """An input's declared type, without its own names for dynamic sizes."""
    dtype, shape = tensor_type(value.type)
    if not dtype or shape is None:
        return parse_type(value.type)
    found: list[Dim] = [size if isinstance(size, int) else None for size in shape]
    if is_main:
        found = [size or input_symbol(value.name, axis) for axis, size in enumerate(found)]
    return TensorType(dtype, tuple(found))


def shape_for_weight(
    node: OnnxNode, shape: Shape | None, weight: Shape | None, opset: int
) -> Shape | None:
    """The shape of a layer's input, with what follows from the shape of its weight."""
    if not weight:
        return shape
    axis = 1
    channels = weight[0]
    if node.kind in ("Conv", "ConvTranspose"):
        shape = shape or (None,) * len(weight)
    if node.kind == "Conv":
        channels = sizes.product([weight[1], node.get("group", 1)])
    if node.kind == "Gemm" and opset < 29:  # from there on, its input may have any rank
        shape = shape or (None, None)
    if node.kind in ("Gemm", "MatMul"):
        axis = -2 if node.get("transA") else -1
        channels = weight[-1] if node.get("transB") or len(weight) == 1 else weight[-2]
    if not shape or len(shape) < 2 or not isinstance(channels, int):
        return shape
    known = list(shape)
    if not isinstance(known[axis], int):
        known[axis] = channels
    return tuple(known)


def _control_flow_types(node: OnnxNode, opset: int) -> list[TensorType]:
    """The results of an If, Loop or Scan, whose subgraphs have been visited."""
    results = [list(map(body.type_of, body.outputs)) for body in node.bodies]
    if node.kind == "If":
        return list(map(_common, *results))
    if node.kind not in ("Loop", "Scan"):
        return []
    # The first results are carried between iterations, and may change shape. The rest are stacked.
    # Not carried are a Loop's trip count and condition, and the inputs that a Scan slices.
    carried = len(node.inputs) - node.get("num_scan_inputs", 2)
    stacks_first = "scan_output_axes" not in node.attributes and opset >= 9  # as a new first axis
    found = []
    body_results = results[0][-len(node.outputs) :]  # without a Loop's condition, which is first
    for position, (dtype, shape) in enumerate(body_results):
        if position >= carried and stacks_first and shape is not None:
            found.append(TensorType(dtype, (None, *shape)))
        else:
            found.append(TensorType(dtype))
    return found


def _common(first: TensorType, second: TensorType) -> TensorType:
    """What holds of a tensor that has one of two types."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(first.dtype, tuple(one if one == other else None for one, other in pairs))


def _completed(shape: Shape | None, more: Shape | None) -> Shape | None:
    """`shape`, with the sizes that only `more` knows."""
    if more is None:
        return shape
    pairs = zip(shape or [None] * len(more), more, strict=True)
    return tuple(size or other or None for size, other in pairs)
