"""Find the type and shape of every tensor in a model, and which tensors are constants.

One pass visits the nodes in running order, since each answer needs the other: a constant can set a
shape (a Pad's amounts), and a shape can be a constant (the result of a Shape node). onnx's own
inference does most of the work, one node at a time, so it never sees the weights. This module adds
what it misses, and `sizes.py` follows the arithmetic on shapes.

Each size is a number, or a symbol that stands for the same size wherever it appears. A fold relies
on both, so nothing is guessed. Declared inner shapes are not trusted either: they go stale when
somebody makes an axis dynamic afterwards.

A `Scope` is the index of one graph, and receives the results in its `types`. An `OnnxNode` wraps a
`NodeProto`; its `kind` is the operator, as `domain::name` if that is not ONNX's own.
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim, Shape
from bnfold.onnx.model import sizes, tensors
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, UNKNOWN_TYPE, OnnxNode, Scope, TensorType

_LONGEST_ARGUMENT = 1024  # inference reads no tensor that is longer than a list of split sizes
_SIZE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_LARGE_PRIME = 1_000_003
# fmt: off
_READS_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}
"""The operators whose result's shape depends on the values of a float input."""
_SAME_TYPE = {
    "BatchNormalization", "GroupNormalization", "Identity", "LeakyRelu", "Relu",
    "SimplifiedLayerNormalization", "com.microsoft::FastGelu", "com.microsoft::Gelu",
    "com.microsoft::QuickGelu",
}
_AXIS_BY_AXIS = {
    "AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "MaxPool", "Pad", "Resize", "Upsample",
}
"""The operators that turn each size d into (a·d + b) // c, whatever the other sizes are."""
# fmt: on
_RUNTIME_QUANTIZERS = {"com.microsoft::DequantizeLinear": 1, "com.microsoft::QuantizeLinear": 2}
"""ONNX Runtime's own quantizers, each with the input that has its result's type."""

_Type = TensorType | bytes
"""The type of a tensor, or the serialised `TypeProto` of anything else, such as a sequence."""


def infer_types(model: Model, root: Scope) -> Constants:
    """Fill in `types` in the main graph `root` and in its subgraphs, and return the constants."""
    inference = _Inference(model)
    inference.visit_graph(root)
    return inference.constants


def input_symbol(name: str, axis: int) -> str:
    """A symbol for one dynamic input axis alone. Runtimes let two axes of one name differ."""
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
        self._imports = {entry.domain: entry.version for entry in model.proto.opset_import}
        self._symbols = (f"?{number}" for number in count())
        self._not_tensors: dict[tuple[Scope, str], bytes] = {}
        """The types of sequences and the like, which only onnx needs."""
        self._sizes: dict[tuple[Scope, str], sizes.Sizes] = {}
        """What is known of the integer vectors that are not constant."""
        self._answers: dict[object, list[_Type]] = {}
        """onnx's answers. Most models repeat a few nodes, and asking is the slow part."""

    def visit_graph(self, scope: Scope, given: Sequence[TensorType] = ()) -> None:
        """`given` has the types of the inputs of the Loop or Scan whose body this is."""
        self.constants.add_initializers(scope)
        for value in scope.graph.input:
            if value.name not in scope.initializers or value.name in scope.overridable:
                self._set(scope, value.name, _input_type(value, is_main=scope.parent is None))
        for name, outer in zip(reversed(scope.inputs), reversed(given), strict=False):
            if not scope.type_of(name).dtype:  # a body need not declare its inputs' types
                scope.types[name] = TensorType(outer.dtype)

        declared = {value.name: value for value in (*scope.graph.value_info, *scope.graph.output)}
        for node in scope.nodes:
            for body in node.bodies:
                self.visit_graph(body, [scope.type_of(name) for name in node.inputs])
            with suppress(Exception):  # a malformed node is reported where a fold needs it
                self._visit_node(scope, node)
            if "::" in node.kind:  # only the model knows what a custom operator gives
                for name in node.outputs:
                    if name in declared and scope.type_of(name).shape is None:
                        self._set(scope, name, _parsed(declared[name].type))
            self.constants.add_node(scope, node)

    def _set(self, scope: Scope, name: str, found: _Type) -> None:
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
        if dtype in _SIZE_TYPES and _length(shape) is not None:
            self._follow_sizes(scope, node)

    def _result_types(self, scope: Scope, node: OnnxNode) -> Sequence[_Type]:
        """The types of the node's results, or of the first few. None stands for unknown sizes."""
        if node.bodies:
            return _control_flow_types(node, self._opset)
        if node.kind == "Constant" and "value" in node.attributes:
            tensor = node.attributes["value"].t
            return [TensorType(tensor.data_type, tuple(tensor.dims))]
        types = [self._type_of(scope, name) for name in node.inputs]
        if node.kind in (*LAYERS, "BatchNormalization"):
            types[0] = self._layer_input(scope, node)
        if node.kind in _SAME_TYPE:
            return types[:1]
        shape = scope.type_of(node.input(0)).shape
        if node.kind in _RUNTIME_QUANTIZERS:
            typed = scope.type_of(node.input(_RUNTIME_QUANTIZERS[node.kind]))
            return [TensorType(typed.dtype, shape)]

        first, *others = self._ask_onnx(scope, node, types, self._opset)
        if node.kind.endswith("Pool") and node.get("ceil_mode") and self._opset < 22:
            # Runtimes drop a last window that starts past the input. Older inference counts it.
            return [_common(first, self._ask_onnx(scope, node, types, 22)[0])]
        if isinstance(first, TensorType) and (first.shape is None or None in first.shape):
            more = sizes.shape_from_sizes(node, shape, self._operands(scope, node))
            if more is None and node.kind in _AXIS_BY_AXIS:
                more = self._multiples(scope, node, types)
            first = TensorType(first.dtype, _completed(first.shape, more))
        return [first, *others]

    def _type_of(self, scope: Scope, name: str) -> _Type:
        if self._not_tensors:
            return self._not_tensors.get((scope.home_of(name), name)) or scope.type_of(name)
        return scope.type_of(name)

    def _multiples(self, scope: Scope, node: OnnxNode, types: list[_Type]) -> Shape | None:
        """Find the dynamic sizes that a node keeps or multiplies, by trying a prime for them.

        onnx computes only with numbers. A Resize that turns the prime p into 2·p turns h into 2·h.
        """
        dtype, shape = scope.type_of(node.inputs[0])
        if shape is None:
            return None
        trial = tuple(_LARGE_PRIME if isinstance(size, str) else size for size in shape)
        found = self._ask_onnx(scope, node, [TensorType(dtype, trial), *types[1:]], self._opset)[0]
        if isinstance(found, bytes) or found.shape is None:
            return None
        return tuple(
            sizes.product([size, tried], [_LARGE_PRIME]) if isinstance(size, str) else None
            for size, tried in zip(shape, found.shape, strict=True)
        )

    def _ask_onnx(
        self, scope: Scope, node: OnnxNode, types: list[_Type], opset: int
    ) -> list[_Type]:
        """Run onnx's shape inference on a model of this one node."""
        values = {
            name: self.constants.value(scope, name)
            for name in node.inputs
            if self._may_set_shape(scope, node, name)
        }
        question = (
            (node.kind, opset, *types),
            tuple(attribute.SerializeToString() for attribute in node.attributes.values()),
            tuple(values[name].tobytes() if name in values else bool(name) for name in node.inputs),
            tuple(map(bool, node.outputs)),
        )
        if question not in self._answers:
            imports = self._imports | {"": opset}
            self._answers[question] = _infer_alone(node, types, values, imports)
        return self._answers[question]

    def _may_set_shape(self, scope: Scope, node: OnnxNode, name: str) -> bool:
        dtype, shape = scope.type_of(name)
        is_argument = dtype in _SIZE_TYPES or node.kind in _READS_FLOATS
        return is_argument and _length(shape) is not None and self.constants.has(scope, name)

    def _operands(self, scope: Scope, node: OnnxNode) -> sizes.Operands:
        names = enumerate(node.inputs)
        return {position: self._elements(scope, name) for position, name in names if name}

    def _elements(self, scope: Scope, name: str) -> sizes.Sizes | None:
        """What is known of an integer scalar or vector. None for any other tensor."""
        dtype, shape = scope.type_of(name)
        length = _length(shape)
        if dtype not in _SIZE_TYPES or length is None:
            return None
        if self.constants.has(scope, name):
            return [int(number) for number in self.constants.value(scope, name).flat]
        return self._sizes.get((scope.home_of(name), name), [None] * length)

    def _follow_sizes(self, scope: Scope, node: OnnxNode) -> None:
        """Work out an integer vector. It is a constant if all of it turns out to be numbers."""
        if node.kind == "Shape":
            shape = scope.type_of(node.inputs[0]).shape or ()
            found: sizes.Sizes | None = shape[node.get("start") : node.get("end")]
        elif all(self.constants.has(scope, name) for name in node.inputs if name):
            return  # `Constants` computes it
        else:
            found = sizes.computed_sizes(node, self._operands(scope, node))
        result = node.outputs[0]
        dtype, shape = scope.type_of(result)
        if found is None or (dtype == TensorProto.BOOL and node.kind != "Equal"):
            return  # a Cast to bool would change the numbers
        if all(isinstance(size, int) for size in found):
            array = np.array(found, tensors.numpy_type(dtype)).reshape([-1] * len(shape or ()))
            self.constants.add_sizes(scope, result, array)
        else:
            self._sizes[scope, result] = found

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
        while shape and scope.home_of(name) is scope:  # a subgraph tells nothing: it may never run
            self._set(scope, name, found)
            found = scope.types[name]  # with symbols, which the tensors before it share
            producer = scope.producers.get(name)
            if producer is None or producer.kind not in _SAME_TYPE:
                break
            name = producer.inputs[0]
        return found


def _input_type(value: onnx.ValueInfoProto, is_main: bool) -> _Type:
    """An input's declared type, without its own names for dynamic sizes."""
    dtype, shape = tensor_type(value.type)
    if not dtype or shape is None:
        return _parsed(value.type)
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
        channels = weight[-1] if node.get("transB") else weight[-2:][0]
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
    # The first results are carried from turn to turn, and may change shape. The rest are stacked.
    carried = len(node.inputs) - node.get("num_scan_inputs", 2)
    stacks_first = "scan_output_axes" not in node.attributes and opset >= 9
    found = []
    for position, (dtype, shape) in enumerate(results[0][-len(node.outputs) :]):
        if position >= carried and stacks_first and shape is not None:
            found.append(TensorType(dtype, (None, *shape)))
        else:
            found.append(TensorType(dtype))
    return found


def _infer_alone(
    node: OnnxNode, types: list[_Type], values: dict[str, Array], imports: dict[str, int]
) -> list[_Type]:
    """The types of a node's results, from those of its inputs and the `values` of some."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports.items())
    graph = model.graph
    graph.node.append(node.proto if "::" in node.kind else node.standalone())
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in values.items())
    symbols: set[Dim] = set()
    for name, given in zip(node.inputs, types, strict=True):
        if isinstance(given, bytes):
            graph.input.add(name=name).type.ParseFromString(given)
        elif given.dtype and name not in values:
            graph.input.append(helper.make_tensor_value_info(name, *given))
            symbols.update(given.shape or ())
    if node.kind == "Einsum":  # onnx gives it the symbols of its first operand, which may be 1
        symbols.clear()
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    found = {value.name: _parsed(value.type, symbols) for value in inferred}
    return [found.get(name, UNKNOWN_TYPE) for name in node.outputs]


def _parsed(declared: onnx.TypeProto, symbols: Container[Dim] = ()) -> _Type:
    """A type with only its numbers and the given symbols. Only integer vectors may be empty."""
    if not declared.HasField("tensor_type"):
        return bytes(declared.SerializeToString()) or UNKNOWN_TYPE
    dtype, shape = tensor_type(declared)
    if shape is None:
        return TensorType(dtype)
    if shape == (None,) and dtype in _SIZE_TYPES:
        (dim,) = declared.tensor_type.shape.dim
        if dim.HasField("dim_value") and dim.dim_value == 0:
            return TensorType(dtype, (0,))
    known = (size if isinstance(size, int) or size in symbols else None for size in shape)
    return TensorType(dtype, tuple(known))


def _common(first: _Type, second: _Type) -> TensorType:
    """What holds of a tensor that has one of two types."""
    if isinstance(first, bytes) or isinstance(second, bytes):
        return UNKNOWN_TYPE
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


def _length(shape: Shape | None) -> int | None:
    """The number of elements in a scalar or a short vector. None for any other tensor."""
    if shape is None or len(shape) > 1:
        return None
    length = shape[0] if shape else 1
    return length if isinstance(length, int) and length <= _LONGEST_ARGUMENT else None
