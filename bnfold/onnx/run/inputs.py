"""Work out what a model's inputs hold, from the first nodes that read them.

Plain noise is a poor input for many models. An index must lie inside its table, a mask must be
zeros and ones, and a model that computes `(x - 128) / 64` expects values around 128.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from bnfold.core.arrays import ONE, ZERO, Array, along
from bnfold.core.graph import Dim, Shape
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.onnx.model.shapes import input_symbol, tensor_type
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.runtime import CannotRun

_NEW_LAYOUT = {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SAME_VALUES = {"Cast", "Identity", *_NEW_LAYOUT}
_UNNAMED = ("?", "-1", "None")  # Paddle gives every dynamic axis such a name, whatever its size
_PIXEL_VALUES = 256
_SMALLEST_MASK_FACTOR = 1e4


@dataclass
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    choices: int | None = None
    """For indices and pixels: how many values there are."""
    is_mask: bool = False
    mean: Array = field(default_factory=lambda: ZERO)
    deviation: Array = field(default_factory=lambda: ONE)


def describe_inputs(root: Scope, constants: Constants | None) -> Iterator[Input]:
    """The inputs that a caller must feed. Without `constants`, floats are taken as plain noise."""
    demanded = dict(_sizes_that_weights_demand(root))
    for value in root.graph.input:
        if value.name in root.initializers:
            continue
        dtype = tensor_type(value.type).dtype
        if not dtype:
            raise CannotRun(f"its input '{value.name}' is not a plain tensor")
        item = Input(value.name, numpy_type(dtype), _shape(root, value, demanded))
        item.choices = _PIXEL_VALUES if _is_image(root, item.name) else _table_size(root, item.name)
        if constants is not None:
            item.mean, item.deviation = _statistics(root, constants, item.name)
            item.is_mask = item.dtype.kind == "f" and _is_mask(root, constants, item.name)
        yield item


def _shape(root: Scope, value: onnx.ValueInfoProto, demanded: dict[Dim, int]) -> Shape | None:
    declared = tensor_type(value.type).shape
    if declared is None:
        return root.type_of(value.name).shape
    shape = []
    for axis, dim in enumerate(declared):
        if dim in _UNNAMED:
            dim = None
        shape.append(demanded.get(input_symbol(value.name, axis), dim))
    return tuple(shape)


def _sizes_that_weights_demand(root: Scope) -> Iterator[tuple[Dim, int]]:
    """The sizes that weights force on dynamic axes. Exporters often mark channels as dynamic."""
    for node in root.nodes:
        if node.kind not in ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul"):
            continue
        data = root.type_of(node.input(0)).shape or ()
        weight = root.type_of(node.input(1)).shape or ()
        if len(data) < 2 or not weight:
            continue
        dim = data[1]
        size = weight[0]
        if node.kind == "Conv":
            if len(weight) < 2 or not isinstance(weight[1], int):
                continue
            size = weight[1] * node.get("group", 1)
        elif node.kind == "Gemm":
            dim = data[-2 if node.get("transA") else -1]
            size = weight[-1 if node.get("transB") else 0]
        elif node.kind == "MatMul":
            dim = data[-1]
            size = weight[-2:][0]
        if isinstance(dim, str) and isinstance(size, int):
            yield dim, size


def _table_size(root: Scope, name: str) -> int | None:
    """The length of the shortest table that a Gather picks from with this input."""
    sizes = []
    stack = [name]
    while stack:
        current = stack.pop()
        for node in root.readers.get(current, ()):
            if node.kind in _SAME_VALUES and node.inputs[0] == current:
                stack += node.outputs
            elif node.kind == "Gather" and node.input(1) == current:
                table = root.type_of(node.inputs[0]).shape or ()
                picked = table[node.get("axis", 0) :][:1]
                sizes += [size for size in picked if isinstance(size, int)]
    return min(sizes, default=None)


def _first_steps(root: Scope, name: str) -> Iterator[OnnxNode]:
    """The chain of nodes from a tensor on, as long as each is the only reader of the one before."""
    node = root.only_reader(name)
    while node is not None and node.inputs[0] == name and node.outputs:
        yield node
        name = node.outputs[0]
        node = root.only_reader(name)


def _is_image(root: Scope, name: str) -> bool:
    """Whether an integer input holds pixels, which become floats, and not indices or a mask."""
    if len(root.type_of(name).shape or ()) <= 2:
        return False
    for node in _first_steps(root, name):
        if node.kind not in _NEW_LAYOUT:
            return node.kind == "Cast" and node.get("to") in PRECISIONS
    return False


def _is_mask(root: Scope, constants: Constants, name: str) -> bool:
    """Whether the model computes `(1 - input) * -1e9`. Noise in that input would drown all else."""

    def scalars(node: OnnxNode) -> Iterator[float]:
        for operand in node.inputs:
            if constants.has(root, operand) and root.type_of(operand).shape in ((), (1,)):
                yield abs(float(constants.value(root, operand).item()))

    stack = [(name, False)]
    while stack:
        name, is_inverted = stack.pop()
        for node in root.readers.get(name, ()):
            if node.kind == "Mul" and is_inverted:
                if max(scalars(node), default=0) >= _SMALLEST_MASK_FACTOR:
                    return True
            elif node.kind in (*_SAME_VALUES, "Expand") and node.inputs[0] == name:
                stack += [(output, is_inverted) for output in node.outputs]
            elif node.kind == "Sub" and list(scalars(node)) == [1]:
                stack += [(output, True) for output in node.outputs]
    return False


def _statistics(root: Scope, constants: Constants, name: str) -> tuple[Array, Array]:
    """The mean and deviation that an input should have, judging by how the model normalises it."""
    mean = ZERO
    deviation = ONE
    has_new_layout = False
    for node in _first_steps(root, name):
        has_new_layout |= node.kind in _NEW_LAYOUT
        if node.kind in _SAME_VALUES:
            continue
        with np.errstate(all="ignore"):
            inverse = _inverse(root, constants, node)
            if inverse is None or not all(
                np.isfinite(part).all() and part.size for part in inverse
            ):
                break
            offset, factor = inverse
            if has_new_layout:  # the channels are no longer where they were in the input
                offset = np.median(offset)
                factor = np.median(factor)
            try:
                mean = mean + deviation * offset
                deviation = deviation * factor
            except ValueError:  # the runtime will say what is wrong with these shapes
                break
        if node.kind == "BatchNormalization":
            break
    return mean, np.abs(deviation)


def _inverse(root: Scope, constants: Constants, node: OnnxNode) -> tuple[Array, Array] | None:
    """The offset and factor that undo a normalising node: `input = offset + factor * output`."""
    if node.kind == "BatchNormalization" and len(node.inputs) == 5:
        names = node.inputs[3:]
    elif node.kind in ("Add", "Sub", "Mul", "Div") and len(node.inputs) == 2:
        names = node.inputs[1:]
    else:
        return None
    for name in names:
        if not name or not constants.has(root, name) or root.type_of(name).dtype not in PRECISIONS:
            return None
    values = [constants.value(root, name).astype(np.float64) for name in names]
    if node.kind == "BatchNormalization":
        mean, variance = values
        channel_axis = min(1 - len(root.type_of(node.inputs[0]).shape or ()), -1)
        return along(mean, channel_axis), along(np.sqrt(variance + 1e-5), channel_axis)
    (operand,) = values
    inverses = {
        "Add": (-operand, ONE),
        "Sub": (operand, ONE),
        "Mul": (ZERO, 1 / operand),
        "Div": (ZERO, operand),
    }
    return inverses[node.kind]
