"""Decide whether a failure to read a node is the model's fault or bnfold's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx

from bnfold.core.arrays import Array
from bnfold.errors import BnfoldError, first_line
from bnfold.onnx.model.scope import OnnxNode, Scope, invalid

Values = Callable[[str], Array | None]
"""Gives the value of a constant input by its name, and None for any other input."""


class Malformed(Exception):
    """An explicit check found that a node breaks the ONNX specification. The message says how."""


@contextmanager
def reading_node(scope: Scope, node: OnnxNode, opset: int, values: Values) -> Iterator[None]:
    """Report an error as the model's if it is `Malformed` or onnx refuses the node too. Any other is bnfold's bug."""
    try:
        yield
    except (BnfoldError, MemoryError):
        raise
    except Exception as error:
        if (
            problem := str(error)
            if isinstance(error, Malformed)
            else _refusal(scope, node, opset, values)
        ):
            raise invalid(f"the {node.kind} node '{node.name}' is malformed ({problem})") from None
        raise


def infer_outputs(
    scope: Scope, node: OnnxNode, opset: int, values: Values
) -> dict[str, onnx.TypeProto]:
    """Run onnx's shape inference on one node. It raises if the node does not suit its inputs."""
    types, small = {}, dict[str, onnx.TensorProto]()
    for name in filter(None, node.inputs):
        dtype, shape = scope.type_of(name)
        if (array := values(name)) is not None:
            dtype, shape = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            small |= {name: onnx.numpy_helper.from_array(array)} if array.size <= 64 else {}
        types[name] = onnx.helper.make_tensor_type_proto(dtype, shape)
    schema = onnx.defs.get_schema(node.kind, opset)
    return onnx.shape_inference.infer_node_outputs(schema, node.standalone(), types, small)


def _refusal(scope: Scope, node: OnnxNode, opset: int, values: Values) -> str | None:
    """What onnx finds wrong with a node. It cannot judge a subgraph alone, or an operator that it does not define."""
    if (
        node.bodies
        or not onnx.defs.has(node.kind, opset)
        or onnx.defs.get_schema(node.kind, opset).deprecated
    ):
        return None
    checking = onnx.checker.C.CheckerContext()
    checking.ir_version, checking.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(node.standalone(), checking)
        if all(
            scope.type_of(name).dtype or values(name) is not None for name in node.inputs if name
        ):
            infer_outputs(scope, node, opset, values)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        UnicodeDecodeError,
    ) as error:
        return first_line(error)
    return None
