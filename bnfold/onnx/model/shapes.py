"""Fill in each scope's `types`, by inference on a skeleton: a copy of the model without weights.

Declared inner shapes are not trusted. They go stale when somebody makes an axis dynamic afterwards.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import count

import onnx
from onnx import GraphProto, TensorProto, helper
from onnx.numpy_helper import from_array

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope, TensorType, bodies_of, subgraphs

# In elements. Inference reads no tensor that is longer than a list of split sizes.
_LARGEST_SHAPE_ARGUMENT = 1024
_OPTIONAL_ARGUMENTS = {"Slice": (3, 4), "Split": (1,), "Squeeze": (1,)}
_SAME_SHAPE = {"BatchNormalization", "Cast", "Dropout", "Identity", "LeakyRelu", "Relu"}
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}
_RUNTIME_QUANTIZERS = {"com.microsoft::DequantizeLinear": 1, "com.microsoft::QuantizeLinear": 2}
"""ONNX Runtime's own quantizers, each with the input that has its result's type."""
_UNKNOWN_OPERATOR = "Unknown"
_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
)


def input_symbol(name: str, axis: int) -> str:
    """A symbol for one dynamic input axis alone. Runtimes let two axes of one name differ."""
    return f"s{name.encode().hex()}_{axis}"


def infer_types(
    model: Model, root: Scope, symbolic: bool = False, computed: Mapping[OnnxNode, Array] = {}
) -> None:
    """Fill in `types` in `root` and every scope under it.

    Args:
        symbolic: Add a slower pass that follows sizes through Shape, Gather and arithmetic.
        computed: The results of constant nodes. Inference evaluates few operators itself.
    """
    light = skeleton(model, root)
    if computed:
        for _, node, proto in _paired_nodes(root, light.graph):
            if node in computed:
                value = from_array(computed[node])
                proto.CopyFrom(helper.make_node("Constant", [], node.outputs, value=value))
    try:
        light = _with_inferred_shapes(light)
    except _INFERENCE_ERRORS:
        symbolic = True  # a plain pair folds with no shapes at all, so failing here is not final
    if symbolic:
        light = _with_symbolic_shapes(root, light)
    _collect(root, light.graph, {})
    for scope in root.walk():
        _fill_from_layers(scope, model.opset)
        _fill_from_readers(scope)


def skeleton(model: Model, root: Scope) -> onnx.ModelProto:
    """A copy of the model without its large tensors, its outputs and its declared inner shapes."""
    light = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4), opset_import=model.proto.opset_import
    )
    if _calls_functions(model, root):
        light.functions.extend(model.proto.functions)
    _copy_skeleton(model, root, light.graph, count())
    return light


def tensor_type(declared: onnx.TypeProto) -> TensorType:
    """A declared type, with each size as a number, a symbol or None."""
    tensor = declared.tensor_type
    if not tensor.HasField("shape"):
        return TensorType(tensor.elem_type, None)
    return TensorType(tensor.elem_type, tuple(map(_size, tensor.shape.dim)))


def _size(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.dim_value > 0:
        return int(dim.dim_value)
    if dim.dim_param.isdecimal():  # the symbolic pass writes a size that it worked out as text
        return int(dim.dim_param) or None
    return str(dim.dim_param) or None


def _calls_functions(model: Model, root: Scope) -> bool:
    kinds = {f"{function.domain}::{function.name}" for function in model.proto.functions}
    return bool(kinds) and any(node.kind in kinds for scope in root.walk() for node in scope.nodes)


def _copy_skeleton(model: Model, scope: Scope, graph: GraphProto, serial: Iterator[int]) -> None:
    fixed = {
        name: tensor for name, tensor in scope.initializers.items() if name not in scope.overridable
    }
    graph.input.extend(value for value in scope.graph.input if value.name not in fixed)
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value > 0:
                continue
            if scope.parent:
                dim.dim_param = f"inner{next(serial)}"
            else:
                dim.dim_param = input_symbol(value.name, axis)
    graph.initializer.extend(_light_tensor(model, tensor) for tensor in fixed.values())
    graph.sparse_initializer.extend(scope.graph.sparse_initializer)
    declared = {value.name: value for value in (*scope.graph.value_info, *scope.graph.output)}
    for node in scope.nodes:
        if node.bodies or node.kind == "Constant":
            _copy_without_weights(model, node, graph.node.add(), serial)
        else:
            graph.node.append(node.proto)
        if "::" in node.kind:  # only the model knows what a custom operator gives
            graph.value_info.extend(declared[name] for name in node.outputs if name in declared)
    _forget_sizes(graph, lambda dim: dim.dim_value <= 0)
    if scope.parent:
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in scope.outputs)


def _copy_without_weights(
    model: Model, node: OnnxNode, copy: onnx.NodeProto, serial: Iterator[int]
) -> None:
    """Copy a node that holds a tensor or subgraphs."""
    copy.op_type = node.proto.op_type
    copy.domain = node.proto.domain
    copy.input.extend(node.inputs)
    copy.output.extend(node.outputs)
    bodies = iter(node.bodies)
    for attribute in node.proto.attribute:
        if attribute.HasField("t"):
            tensor = _light_tensor(model, attribute.t)
            copy.attribute.add(name=attribute.name, type=attribute.type, t=tensor)
        elif attribute.type == attribute.GRAPH:
            target = copy.attribute.add(name=attribute.name, type=attribute.type)
            _copy_skeleton(model, next(bodies), target.g, serial)
        elif attribute.type == attribute.GRAPHS:
            target = copy.attribute.add(name=attribute.name, type=attribute.type)
            for _ in subgraphs(attribute):
                _copy_skeleton(model, next(bodies), target.graphs.add(), serial)
        else:
            copy.attribute.append(attribute)


def _light_tensor(model: Model, tensor: TensorProto) -> TensorProto:
    """The tensor with its data if inference may read that, and otherwise only with its type."""
    small = math.prod(tensor.dims) <= _LARGEST_SHAPE_ARGUMENT and tensor.name not in model.pending
    if small and not tensors.is_external(tensor):
        return tensor
    light = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    if small:
        light.raw_data = tensors.read_span(tensors.span_of(tensor)).tobytes()
    else:
        tensors.set_span(light, tensors.Span("", 0, 0))
    return light


def _with_inferred_shapes(light: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's own inference. It gives an Einsum the symbols of its first operand, which may be 1."""
    inferred = onnx.shape_inference.infer_shapes(light, data_prop=True)
    if _hide_einsums(light.graph, inferred.graph):
        return onnx.shape_inference.infer_shapes(light, data_prop=True)
    return inferred


def _hide_einsums(graph: GraphProto, inferred: GraphProto) -> int:
    """Declare each Einsum's result without its symbols, and hide the node. Returns their number."""
    results: set[str] = set()
    inner = 0
    for node, twin in zip(graph.node, inferred.node, strict=True):
        if node.op_type == "Einsum":
            node.op_type = _UNKNOWN_OPERATOR
            results.update(node.output)
        elif node.op_type in ("If", "Loop", "Scan"):
            inner += sum(map(_hide_einsums, bodies_of(node), bodies_of(twin)))
    if results:
        graph.value_info.extend(value for value in inferred.value_info if value.name in results)
        _forget_sizes(graph, lambda dim: dim.dim_value <= 0)
    return len(results) + inner


def _with_symbolic_shapes(root: Scope, light: onnx.ModelProto) -> onnx.ModelProto:
    from bnfold.onnx.model.symbolic import infer_symbolically  # slow to import

    # The pass takes an optional argument that it cannot read to be left out. So hide such nodes.
    for scope, node, proto in _paired_nodes(root, light.graph):
        arguments = map(node.input, _OPTIONAL_ARGUMENTS.get(node.kind, ()))
        if not all(_is_readable(scope, node, argument) for argument in arguments):
            proto.op_type = _UNKNOWN_OPERATOR
    _forget_sizes(light.graph, lambda dim: dim.dim_param.startswith("unk__"))  # onnx's own symbols
    return infer_symbolically(light)


def _paired_nodes(
    scope: Scope, graph: GraphProto
) -> Iterator[tuple[Scope, OnnxNode, onnx.NodeProto]]:
    """Each node of the model, with its copy in the skeleton."""
    for node, proto in zip(scope.nodes, graph.node, strict=True):
        yield scope, node, proto
        for inner, body in zip(node.bodies, bodies_of(proto), strict=False):
            yield from _paired_nodes(inner, body)


def _is_readable(scope: Scope, node: OnnxNode, argument: str) -> bool:
    """Whether the symbolic pass can read an argument: it is stored, or a Slice's is unsqueezed."""
    if not argument:
        return True
    home = scope.home_of(argument)
    source = home.producers.get(argument)
    if source is None:
        return argument in home.initializers and argument not in home.overridable
    if node.kind == "Slice" and source.kind == "Unsqueeze":
        return _is_readable(home, source, source.input(0))
    return source.kind == "Constant"


def _forget_sizes(
    graph: GraphProto, which: Callable[[onnx.TensorShapeProto.Dimension], bool]
) -> None:
    for value in graph.value_info:
        for dim in filter(which, value.type.tensor_type.shape.dim):
            dim.Clear()


def _collect(scope: Scope, graph: GraphProto, parsed: dict[bytes, TensorType]) -> None:
    """Copy the inferred types into the scopes. `parsed` is a cache: most types occur many times."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        key = value.type.SerializeToString()
        if key not in parsed:
            parsed[key] = tensor_type(value.type)
        if key:
            scope.types[value.name] = parsed[key]
    for position, node in enumerate(scope.nodes):
        if node.bodies:
            for inner, body in zip(node.bodies, bodies_of(graph.node[position]), strict=True):
                _collect(inner, body, parsed)


def _fill_from_layers(scope: Scope, opset: int) -> None:
    """Fill in the ranks that inference missed, from the weights of layers."""

    def fill(name: str, found: TensorType) -> None:
        known = scope.type_of(name)
        if known.shape is None and found.shape is not None:
            scope.types[name] = TensorType(known.dtype or found.dtype, found.shape)

    unranked = [
        node
        for node in scope.nodes
        if node.inputs and node.outputs and scope.type_of(node.outputs[0]).shape is None
    ]
    for node in unranked:
        source = node.inputs[0]
        result = node.outputs[0]
        dtype, weight = scope.type_of(node.input(1))
        is_conv = node.kind in ("Conv", "ConvTranspose")
        if is_conv and weight and len(weight) > 2 and isinstance(weight[1], int):
            groups = node.attributes["group"].i if "group" in node.attributes else 1
            channels = (weight[0], weight[1] * groups)
            out_channels, in_channels = channels if node.kind == "Conv" else channels[::-1]
            spatial = (None,) * (len(weight) - 2)
            fill(result, TensorType(dtype, (None, out_channels, *spatial)))
            fill(source, TensorType(dtype, (None, in_channels, *spatial)))
        elif node.kind == "Gemm" and opset < 29:  # from there on, its input may have any rank
            fill(result, TensorType(dtype, (None, None)))
        elif node.kind in _SAME_SHAPE:
            fill(result, scope.type_of(source))
        elif node.kind in _RUNTIME_QUANTIZERS:
            typed = scope.type_of(node.input(_RUNTIME_QUANTIZERS[node.kind]))
            fill(result, TensorType(typed.dtype, scope.type_of(source).shape))
        elif node.kind in _ARITHMETIC:
            fill(result, _broadcast(scope.type_of(source), scope.type_of(node.input(1))))
    for node in reversed(unranked):
        if node.kind in _SAME_SHAPE and node.kind != "Cast":
            fill(node.inputs[0], scope.type_of(node.outputs[0]))


def _fill_from_readers(scope: Scope) -> None:
    """Take a reshaped tensor's channel count from the layer that reads it, as for `view(n, -1)`."""
    for node in scope.nodes:
        if node.kind not in ("BatchNormalization", "Gemm", "MatMul"):
            continue
        source = scope.producers.get(node.input(0))
        if source is None or source.kind not in ("Flatten", "Reshape"):
            continue
        dtype, shape = scope.type_of(node.inputs[0])
        weight = scope.type_of(node.input(1)).shape
        is_norm = node.kind == "BatchNormalization"
        if not shape or len(shape) < 2 or not weight or len(weight) != (1 if is_norm else 2):
            continue
        axis = 1 if is_norm else len(shape) - 1 - _is_set(node, "transA")
        size = weight[-1] if _is_set(node, "transB") else weight[0]
        if isinstance(size, int) and not isinstance(shape[axis], int):
            filled = (*shape[:axis], size, *shape[axis + 1 :])
            scope.types[node.inputs[0]] = TensorType(dtype, filled)


def _is_set(node: OnnxNode, flag: str) -> bool:
    return flag in node.attributes and bool(node.attributes[flag].i)


def _broadcast(first: TensorType, second: TensorType) -> TensorType:
    if first.shape is None or second.shape is None:
        return TensorType()
    rank = max(len(first.shape), len(second.shape))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first.shape, second.shape)]
    return TensorType(first.dtype, tuple(map(_broadcast_size, *padded)))


def _broadcast_size(first: Dim, second: Dim) -> Dim:
    if first == 1:
        return second
    return first if second in (1, first) else None
