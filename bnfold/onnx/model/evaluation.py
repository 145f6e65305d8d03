"""Compute one ONNX node on NumPy arrays, for the constants that a model computes.

Exporters often leave a weight as, say, the Transpose of an initializer, and bnfold needs its
numbers to fold a BatchNorm into it. onnx's reference evaluator computes the node, except for the
few operators in `_OWN_RULES`. An `OnnxNode` wraps a `NodeProto`, and its `kind` is the operator.
`Malformed` says that a node breaks the ONNX specification.
"""

import numpy as np
import onnx
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.errors import first_line
from bnfold.onnx.model import tensors
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode

Operands = dict[str, Array]


def evaluate(node: OnnxNode, opset: int, operands: Operands) -> list[Array]:
    """The node's results. `operands` holds its inputs by name. Raises `Malformed`."""
    if node.kind in _OWN_RULES:
        return [_OWN_RULES[node.kind](node, operands)]
    from onnx.reference import ReferenceEvaluator  # slow to import

    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs]
    graph = onnx.helper.make_graph([node.standalone()], "one", [], outputs)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, operands)
            return [np.asarray(result) for result in results]
    except Exception as error:  # only onnx's code runs here, and it raises errors of any type
        raise Malformed(f"onnx cannot compute it: {first_line(error)}") from None


def python_slice(start: int, end: int, step: int, size: int) -> slice:
    """ONNX's Slice along one axis. Going backward, it clamps a start before the first element."""
    return slice(max(start, -size), end, step)


def _integers(node: OnnxNode, operands: Operands, attribute: str, position: int) -> list[int]:
    """An argument that older opsets give as an attribute, and newer ones as an input."""
    name = node.input(position)
    numbers = operands[name].ravel() if name else node.get(attribute, ())
    return [int(number) for number in numbers]


def _identity(node: OnnxNode, operands: Operands) -> Array:
    return operands[node.inputs[0]]


def _squeeze(node: OnnxNode, operands: Operands) -> Array:
    axes = tuple(_integers(node, operands, "axes", 1))
    return np.squeeze(operands[node.inputs[0]], axes or None)


def _unsqueeze(node: OnnxNode, operands: Operands) -> Array:
    axes = tuple(_integers(node, operands, "axes", 1))
    return np.expand_dims(operands[node.inputs[0]], axes)


def _slice(node: OnnxNode, operands: Operands) -> Array:
    data = operands[node.inputs[0]]
    starts = _integers(node, operands, "starts", 1)
    ends = _integers(node, operands, "ends", 2)
    axes = _integers(node, operands, "axes", 3) or range(len(starts))
    steps = _integers(node, operands, "steps", 4) or [1] * len(starts)
    cuts = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = python_slice(start, end, step, data.shape[axis])
    return np.asarray(data[tuple(cuts)])


def _quantize(node: OnnxNode, operands: Operands) -> Array:
    """Divide in float32, as ONNX Runtime does. In float64, ties would round another way."""
    data, step = (operands[name].astype(np.float32) for name in node.inputs[:2])
    if node.input(2):
        zero = operands[node.inputs[2]]
    else:
        zero = np.zeros((), tensors.numpy_type(node.get("output_dtype") or TensorProto.UINT8))
    shape = []
    if step.size > 1:
        axis = node.get("axis", 1) % data.ndim
        shape = [-1] + [1] * (data.ndim - 1 - axis)
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        levels = np.rint(data / step.reshape(shape)) + zero.reshape(shape if zero.size > 1 else [])
        return np.asarray(np.clip(levels, limits.min, limits.max)).astype(zero.dtype)


# The reference evaluator gets unsorted axes, an empty list of axes and a backward start out of
# range wrong. Identity is here only because it is common, and the evaluator is slow to set up.
_OWN_RULES = {
    "Identity": _identity,
    "QuantizeLinear": _quantize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
