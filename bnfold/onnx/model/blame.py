"""Decide whether a failure to read a node is the model's fault or bnfold's.

Code that reads a node does not check every input and attribute first. It runs inside
`reading_node`, and if it raises, onnx's checker is asked about that node. If onnx refuses it too,
the user is told that the node is malformed. Otherwise the error goes on, as a bug of bnfold's.

A `Scope` is the index of the node's graph, with its tensors' types. An `OnnxNode` wraps a
`NodeProto`, and its `kind` is the operator.
"""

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
    """Report an error as the model's if it is `Malformed`, or if onnx refuses the node too."""
    try:
        yield
    except (BnfoldError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, Malformed):
            problem: str | None = str(error)
        else:
            problem = _onnx_complaint(scope, node, opset, values)
        if not problem:
            raise  # a bug of bnfold's
        raise invalid(f"the {node.kind} node '{node.name}' is malformed ({problem})") from None


def _check_against_inputs(scope: Scope, node: OnnxNode, opset: int, values: Values) -> None:
    """Run onnx's strict inference on one node. It raises if the node does not suit its inputs."""
    types = {}
    small_constants = {}
    for name in filter(None, node.inputs):
        dtype, shape = scope.type_of(name)
        array = values(name)
        if array is not None:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            shape = array.shape
            if array.size <= 64:  # inference reads the values of axes, pads and the like
                small_constants[name] = onnx.numpy_helper.from_array(array)
        if not dtype:
            return  # onnx would blame the node for what is not known
        types[name] = onnx.helper.make_tensor_type_proto(dtype, shape)
    schema = onnx.defs.get_schema(node.kind, opset)
    onnx.shape_inference.infer_node_outputs(schema, node.standalone(), types, small_constants)


def _onnx_complaint(scope: Scope, node: OnnxNode, opset: int, values: Values) -> str | None:
    """What onnx finds wrong with a node. It cannot judge a subgraph or an unknown operator."""
    if node.bodies or not onnx.defs.has(node.kind, opset):
        return None
    if onnx.defs.get_schema(node.kind, opset).deprecated:
        return None
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": opset}
    try:
        onnx.checker.check_node(node.standalone(), context)
        _check_against_inputs(scope, node, opset, values)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        UnicodeDecodeError,
    ) as error:
        return first_line(error)
    return None
