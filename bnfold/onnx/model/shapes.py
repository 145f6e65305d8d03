"""Fill in each scope's `types`, by inference on a copy of the model that has no weights.

Declared inner shapes are not trusted: they go stale when somebody makes an axis dynamic afterwards.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count

import onnx
from onnx import GraphProto, TensorProto
from onnx.numpy_helper import from_array

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope, TensorType, bodies_of, subgraphs

_LARGEST_SHAPE_ARGUMENT = (
    1024  # elements; inference reads nothing longer than a list of split sizes
)
_HIDDEN = "bnfold: hidden bound"
_OPTIONAL_ARGUMENTS = {"Slice": (3, 4), "Split": (1,), "Squeeze": (1,)}
_MAX_SYMBOLIC_PASSES = 4
_SAME_SHAPE = {"BatchNormalization", "Cast", "Dropout", "Identity", "LeakyRelu", "Relu"}
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}
_RUNTIME_QUANTIZERS = {"com.microsoft::DequantizeLinear": 1, "com.microsoft::QuantizeLinear": 2}
"""ONNX Runtime's own quantizers, each with the input that has its result's type."""


def input_symbol(name: str, axis: int) -> str:
    """A symbol of its own for each dynamic input axis. Runtimes let two axes of one name differ in size."""
    return f"s{name.encode().hex()}_{axis}"


def infer_types(
    model: Model, root: Scope, symbolic: bool = False, computed: Mapping[OnnxNode, Array] = {}
) -> None:
    """`symbolic` adds a slower pass that follows sizes through Shape, Gather and arithmetic.

    `computed` holds the results of nodes that are constant. Inference evaluates few operators itself.
    """
    scratch = skeleton(model, root)
    for _, node, proto in _paired_nodes(root, scratch.graph) if computed else ():
        if node in computed:
            proto.CopyFrom(
                onnx.helper.make_node(
                    "Constant", [], node.outputs, value=from_array(computed[node])
                )
            )
    try:
        scratch = onnx.shape_inference.infer_shapes(scratch, data_prop=True)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        RuntimeError,
    ):
        symbolic = True  # a plain pair folds with no shapes at all, so failing here is not final
    if symbolic:
        _collect_symbolically(root, scratch)
    else:
        _collect(root, scratch.graph, {})
    for scope in root.walk():
        _fill_from_layers(scope, model.opset)
        _fill_from_readers(scope)


def skeleton(model: Model, root: Scope) -> onnx.ModelProto:
    """A copy of the model without its large tensors, its outputs and its declared inner shapes."""
    light = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4), opset_import=model.proto.opset_import
    )
    light.functions.extend(model.proto.functions if _calls_functions(model, root) else ())
    _copy_skeleton(model, root, light.graph, count())
    return light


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
            if dim.dim_value <= 0:
                dim.dim_param = (
                    f"inner{next(serial)}" if scope.parent else input_symbol(value.name, axis)
                )
    graph.initializer.extend(_light(model, tensor) for tensor in fixed.values())
    graph.sparse_initializer.extend(scope.graph.sparse_initializer)
    declared = {value.name: value for value in (*scope.graph.value_info, *scope.graph.output)}
    for node in scope.nodes:
        if node.bodies or node.kind == "Constant":
            _copy_heavy_node(model, node, graph.node.add(), serial)
        else:
            graph.node.append(node.proto)
        if "::" in node.kind:  # only the model knows what a custom operator gives
            graph.value_info.extend(declared[name] for name in node.outputs if name in declared)
    _forget_sizes(graph, lambda dim: dim.dim_value <= 0)
    for name in scope.outputs if scope.parent else ():
        graph.output.add(name=name)


def _copy_heavy_node(
    model: Model, node: OnnxNode, copy: onnx.NodeProto, serial: Iterator[int]
) -> None:
    copy.MergeFrom(
        onnx.NodeProto(
            op_type=node.proto.op_type,
            domain=node.proto.domain,
            input=node.inputs,
            output=node.outputs,
        )
    )
    bodies = iter(node.bodies)
    for attribute in node.proto.attribute:
        if attribute.HasField("t"):
            copy.attribute.add(
                name=attribute.name, type=attribute.type, t=_light(model, attribute.t)
            )
        elif attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            target = copy.attribute.add(name=attribute.name, type=attribute.type)
            for _ in subgraphs(attribute):
                _copy_skeleton(
                    model,
                    next(bodies),
                    target.g if attribute.type == attribute.GRAPH else target.graphs.add(),
                    serial,
                )
        else:
            copy.attribute.append(attribute)


def _light(model: Model, tensor: TensorProto) -> TensorProto:
    small = math.prod(tensor.dims) <= _LARGEST_SHAPE_ARGUMENT and tensor.name not in model.pending
    if small and not tensors.is_external(tensor):
        return tensor
    light = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    if small:
        light.raw_data = tensors.read_span(tensors.span_of(tensor)).tobytes()
    else:
        tensors.set_span(light, tensors.Span("", 0, 0))
    return light


def _collect_symbolically(root: Scope, scratch: onnx.ModelProto) -> None:
    """Run the symbolic pass, and hide from it whatever it would guess.

    It takes an argument that it cannot read to be left out, and `x[:16]` to be 16 long though x may be shorter.
    """
    for scope, node, proto in _paired_nodes(root, scratch.graph):
        if not all(
            _is_readable(scope, node, node.input(place))
            for place in _OPTIONAL_ARGUMENTS.get(node.kind, ())
        ):
            proto.op_type = _HIDDEN
    scratch.graph.input.append(
        onnx.helper.make_tensor_value_info(_HIDDEN, TensorProto.INT64, [None])
    )
    for _ in range(_MAX_SYMBOLIC_PASSES):
        _collect(root, _infer_symbolically(scratch).graph, {})
        slices = (
            proto
            for scope, node, proto in _paired_nodes(root, scratch.graph)
            if _is_guessed_slice(scope, node)
        )
        guessed = [proto for proto in slices if proto.input[1] != _HIDDEN]
        if not guessed:
            return
        for proto in guessed:
            proto.input[1] = _HIDDEN
        for scope in root.walk():
            scope.types.clear()
    _collect(root, scratch.graph, {})


def _paired_nodes(
    scope: Scope, graph: GraphProto
) -> Iterator[tuple[Scope, OnnxNode, onnx.NodeProto]]:
    """Each node of the model, with its copy in the skeleton."""
    for node, proto in zip(scope.nodes, graph.node, strict=True):
        yield scope, node, proto
        for inner, body in zip(node.bodies, bodies_of(proto), strict=False):
            yield from _paired_nodes(inner, body)


def _is_readable(scope: Scope, node: OnnxNode, argument: str) -> bool:
    """Whether the symbolic pass can read an argument: a stored constant or, for a Slice, an unsqueezed one."""
    home = scope.home_of(argument)
    source = home.producers.get(argument)
    if source is None:
        return not argument or (argument in home.initializers and argument not in home.overridable)
    if node.kind == "Slice" and source.kind == "Unsqueeze":
        return _is_readable(home, source, source.input(0))
    return source.kind == "Constant"


def _is_guessed_slice(scope: Scope, node: OnnxNode) -> bool:
    if node.kind != "Slice" or len(node.inputs) < 3 or not node.outputs:
        return False
    before, after = (scope.type_of(name).shape or () for name in (node.inputs[0], node.outputs[0]))
    return any(
        isinstance(new, int) and not isinstance(old, int)
        for old, new in zip(before, after, strict=False)
    )


def _infer_symbolically(scratch: onnx.ModelProto) -> onnx.ModelProto:
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes

    for name in ("onnx_ir", "onnx_shape_inference"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    _forget_sizes(
        scratch.graph, lambda dim: dim.dim_param.startswith("unk__")
    )  # symbols that onnx made up
    try:
        lifted = onnx_ir.serde.deserialize_model(scratch)
        with suppress(
            ValueError
        ):  # it works in running order, so what it found before a failure holds
            infer_symbolic_shapes(lifted, warn_on_missing=False, adopt_declared_symbols=False)
        return onnx_ir.serde.serialize_model(lifted)
    except (
        Exception
    ):  # it is only asked for extra reach; without it, BatchNorms stay as unknown-shape
        return scratch


def _forget_sizes(
    graph: GraphProto, which: Callable[[onnx.TensorShapeProto.Dimension], bool]
) -> None:
    for value in graph.value_info:
        for dim in filter(which, value.type.tensor_type.shape.dim):
            dim.Clear()


def _collect(scope: Scope, graph: GraphProto, parsed: dict[bytes, TensorType]) -> None:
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


def tensor_type(declared: onnx.TypeProto) -> TensorType:
    tensor = declared.tensor_type
    dims: Iterator[Dim] = (
        dim.dim_value if dim.dim_value > 0 else str(dim.dim_param) or None
        for dim in tensor.shape.dim
    )
    return TensorType(tensor.elem_type, tuple(dims) if tensor.HasField("shape") else None)


def _fill_from_layers(scope: Scope, opset: int) -> None:
    """Fill in the ranks that inference missed, from the weights of layers."""

    def offer(name: str, found: TensorType) -> None:
        known = scope.type_of(name)
        if known.shape is None and found.shape is not None:
            scope.types[name] = TensorType(known.dtype or found.dtype, found.shape)

    unranked = [
        n
        for n in scope.nodes
        if n.inputs and n.outputs and scope.type_of(n.outputs[0]).shape is None
    ]
    for node in unranked:
        dtype, weight = scope.type_of(node.input(1))
        if (
            node.kind in ("Conv", "ConvTranspose")
            and weight
            and len(weight) > 2
            and isinstance(weight[1], int)
        ):
            channels = (
                weight[0],
                weight[1] * node.attributes["group"].i if "group" in node.attributes else weight[1],
            )
            spatial = (None,) * (len(weight) - 2)
            gives, takes = channels if node.kind == "Conv" else channels[::-1]
            offer(node.outputs[0], TensorType(dtype, (None, gives, *spatial)))
            offer(node.inputs[0], TensorType(dtype, (None, takes, *spatial)))
        elif node.kind == "Gemm" and opset < 29:  # from there on, its input may have any rank
            offer(node.outputs[0], TensorType(dtype, (None, None)))
        elif node.kind in _SAME_SHAPE:
            offer(node.outputs[0], scope.type_of(node.inputs[0]))
        elif node.kind in _RUNTIME_QUANTIZERS:
            typed = scope.type_of(node.input(_RUNTIME_QUANTIZERS[node.kind]))
            offer(node.outputs[0], TensorType(typed.dtype, scope.type_of(node.inputs[0]).shape))
        elif node.kind in _ARITHMETIC:
            offer(
                node.outputs[0],
                _broadcast(scope.type_of(node.inputs[0]), scope.type_of(node.input(1))),
            )
    for node in reversed(unranked):
        if node.kind in _SAME_SHAPE - {"Cast"}:
            offer(node.inputs[0], scope.type_of(node.outputs[0]))


def _fill_from_readers(scope: Scope) -> None:
    """Take a reshaped tensor's channel count from the layer that reads it, as after `view(n * t, -1)`."""
    for node in scope.nodes:
        source = (
            scope.producers.get(node.input(0))
            if node.kind in ("BatchNormalization", "Gemm", "MatMul")
            else None
        )
        if source is None or source.kind not in ("Flatten", "Reshape"):
            continue
        (dtype, shape), weight = scope.type_of(node.inputs[0]), scope.type_of(node.input(1)).shape
        if (
            not shape
            or not weight
            or len(shape) < 2
            or len(weight) != (1 if node.kind == "BatchNormalization" else 2)
        ):
            continue
        flipped = [
            name in node.attributes and bool(node.attributes[name].i)
            for name in ("transA", "transB")
        ]
        axis, size = (
            1 if len(weight) == 1 else len(shape) - 1 - flipped[0],
            weight[-1 if flipped[1] else 0],
        )
        if isinstance(size, int) and not isinstance(shape[axis], int):
            scope.types[node.inputs[0]] = TensorType(
                dtype, (*shape[:axis], size, *shape[axis + 1 :])
            )


def _broadcast(first: TensorType, second: TensorType) -> TensorType:
    if first.shape is None or second.shape is None:
        return TensorType()
    rank = max(len(first.shape), len(second.shape))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first.shape, second.shape)]
    return TensorType(
        first.dtype,
        tuple(b if a == 1 else a if b in (1, a) else None for a, b in zip(*padded, strict=True)),
    )
