"""Describe an ONNX model's inputs, so that feeds.py can make up suitable values to run it on.

An `Input` holds the declared type and shape, the user's own data or shape, and what the first nodes
show about the values. Plain noise is a poor input for many models: an index must lie inside its
table, a mask is zeros and ones, and a model that computes `(x - 128) / 64` expects values near 128.

`root` is the index of the main graph, with its types inferred. A node's `kind` is its operator.
`constants` gives the value of each tensor that is the same on every run. A shape holds numbers,
names of dynamic axes, and None. The keys of `PRECISIONS` are the float types.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bnfold.core.arrays import ONE, ZERO, Array, along
from bnfold.core.graph import Dim, Shape
from bnfold.errors import InputError
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope
from bnfold.onnx.model.shapes import input_symbol, shape_for_weight, tensor_type
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.runtime import CannotRun, Feed
from bnfold.options import RunOptions
from bnfold.verification.data import read_arrays

_NEW_LAYOUT = {"Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SAME_VALUES = {"Cast", "Identity", *_NEW_LAYOUT}
_UNNAMED = ("?", "-1", "None")  # Paddle gives every dynamic axis such a name, whatever its size
_PIXEL_VALUES = 256
_SMALLEST_MASK_FACTOR = 1e4


@dataclass
class Input:
    """A tensor that a run must be fed."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    """What the model says of it. None if even the rank is not known."""
    given_shape: tuple[int, ...] | None = None
    """The user's shape, or that of one batch of their data."""
    batches: Sequence[Array] = ()
    """Real data, one array for each run. With none, the values are made up."""
    value_count: int | None = None
    """For indices and pixels: the values must lie in `range(value_count)`."""
    is_mask: bool = False
    normalisation: Sequence[tuple[Array, Array]] = ()
    """The mean and deviation of each step `(x - mean) / deviation` that the model starts with."""


def describe_inputs(root: Scope, options: RunOptions, constants: Constants) -> list[Input]:
    """The inputs that a caller must feed, with the data and shapes from the user's `options`.

    Raises:
        InputError: If those do not fit the model.
        CannotRun: If an input is no tensor.
    """
    inputs = _declared_inputs(root)
    for name, shape in options.input_shapes.items():
        if not name and len(inputs) == 1:  # the user need not name the only input
            (name,) = inputs
        if name not in inputs:
            raise InputError(
                f"the shape {list(shape)} names no input of the model. "
                f"Give NAME:SHAPE, with one of {list(inputs)}"
            )
        _give_shape(inputs[name], tuple(shape))
    if options.inputs is not None:
        _give_data(inputs, options.inputs)
    for item in inputs.values():
        is_mask = _is_mask(root, constants, item.name)
        if item.dtype.kind == "f":
            item.is_mask = is_mask
            item.normalisation = list(_normalisation(root, constants, item.name))
        elif not is_mask:
            item.value_count = _count_values(root, item)
    return list(inputs.values())


def given_feeds(root: Scope, data: Any, elements: int) -> list[Feed]:
    """The user's data, in batches of about that many elements. Raises as `describe_inputs` does."""
    return _give_data(_declared_inputs(root), data, elements)


def _declared_inputs(root: Scope) -> dict[str, Input]:
    demanded = dict(_sizes_that_weights_demand(root))
    inputs = {}
    for value in root.graph.input:
        if value.name not in root.initializers:
            dtype = tensor_type(value.type).dtype
            if not dtype:
                raise CannotRun(f"its input '{value.name}' is not a plain tensor")
            shape = _shape(root, value, demanded)
            inputs[value.name] = Input(value.name, dtype=numpy_type(dtype), shape=shape)
    return inputs


def _shape(root: Scope, value: onnx.ValueInfoProto, demanded: dict[Dim, int]) -> Shape | None:
    """An input's shape. `demanded` holds sizes by the symbols that inference gave dynamic axes."""
    declared = tensor_type(value.type).shape
    if declared is None:  # inference may have taken the rank from a layer's weight
        return root.type_of(value.name).shape
    dims = [None if dim in _UNNAMED else dim for dim in declared]
    return tuple(demanded.get(input_symbol(value.name, axis), dim) for axis, dim in enumerate(dims))


def _sizes_that_weights_demand(root: Scope) -> Iterator[tuple[Dim, int]]:
    """The sizes that weights force on dynamic axes. Exporters often mark channels as dynamic."""
    for node in root.nodes:
        shape = root.type_of(node.input(0)).shape
        if shape and node.kind in (*LAYERS, "BatchNormalization"):
            # `shape_for_weight` puts the weight's number of channels into the input's shape.
            weight = root.type_of(node.input(1)).shape
            with suppress(IndexError):  # the runtime will say what is wrong with this weight
                # The opset matters only where the rank is not known.
                fitting = shape_for_weight(node, shape, weight, opset=0) or ()
                pairs = zip(shape, fitting, strict=True)
                yield from ((dim, size) for dim, size in pairs if isinstance(size, int))


def _give_shape(item: Input, shape: tuple[int, ...]) -> None:
    """Record the user's shape, if it fits the declared one and any that was given before."""
    declared = item.given_shape or item.shape
    if declared is not None:
        pairs = zip(declared, shape, strict=False)
        has_other_size = any(isinstance(dim, int) and dim != size for dim, size in pairs)
        if len(declared) != len(shape) or has_other_size:
            wanted = ["?" if dim is None else dim for dim in declared]
            raise InputError(
                f"the input '{item.name}' takes the shape {wanted}, not {list(shape)}. "
                "Give one that fits"
            )
    item.given_shape = shape


def _give_data(inputs: dict[str, Input], given: Any, elements: int | None = None) -> list[Feed]:
    """Read the user's data, and hand each input its batches."""
    data = read_arrays(given, list(inputs))
    data = {name: _converted(array, inputs[name]) for name, array in data.items()}
    feeds = list(_batches(data, inputs, elements))
    for name, array in feeds[0].items():
        _give_shape(inputs[name], array.shape)
        inputs[name].batches = [feed[name] for feed in feeds]
    return feeds


def _converted(array: Array, item: Input) -> Array:
    """The user's data in the input's type. Only floats may be rounded."""
    if item.dtype.kind == "O":  # strings
        return array.astype(object)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(item.dtype, copy=False)
        if item.dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise InputError(
        f"the data for '{item.name}' does not fit its type, {item.dtype}. Save it in that type"
    )


def _batches(data: Feed, inputs: dict[str, Input], elements: int | None) -> Iterator[Feed]:
    """Cut data into batches of the size that the model demands, or of about that many elements."""
    lengths = {len(array) if array.ndim else 0 for array in data.values()}
    length = min(lengths)
    first_axes = {(inputs[name].shape or (None,))[0] for name in data}
    demanded = {size for size in first_axes if isinstance(size, int)}
    if len(lengths) > 1 or len(demanded) > 1 or length < max(demanded, default=1):
        yield data  # the first axis cannot be cut into batches
        return
    size = length
    if demanded:
        size = max(1, *demanded)
        length -= length % size  # the model could not run on a last, shorter batch
    elif elements:
        total = sum(array.size for array in data.values())
        size = max(1, elements * length // max(1, total))
    for start in range(0, length, size):
        yield {name: array[start : start + size] for name, array in data.items()}


def _readers(root: Scope, name: str) -> Iterator[tuple[OnnxNode, str]]:
    """Each node that reads a tensor, or a cast or rearranged copy of it, and the name it reads."""
    names = [name]
    while names:
        name = names.pop()
        for node in dict.fromkeys(root.readers.get(name, ())):
            yield node, name
            if node.kind in _SAME_VALUES and node.input(0) == name:
                names += node.outputs


def _count_values(root: Scope, item: Input) -> int | None:
    """How many values an integer input has: the length of a table that it indexes, or a pixel's."""
    counts = []
    is_image = len(item.shape or ()) > 2
    for node, name in _readers(root, item.name):
        if node.kind == "Gather" and node.input(1) == name:
            table = root.type_of(node.inputs[0]).shape or ()
            from_axis = table[node.get("axis", 0) :]  # empty if the table's shape is not known
            if from_axis and isinstance(from_axis[0], int):
                counts.append(from_axis[0])
        elif is_image and node.kind == "Cast" and node.get("to") in PRECISIONS:
            counts.append(_PIXEL_VALUES)
    return min(counts, default=None)


def _is_mask(root: Scope, constants: Constants, name: str) -> bool:
    """Whether the model computes `(1 - input) * -1e9`. Noise in that input would drown all else."""

    def scalar_of(node: OnnxNode) -> float:
        """The magnitude of the node's constant scalar operand, or zero if it has none."""
        for operand in node.inputs:
            if constants.is_constant(root, operand) and root.type_of(operand).shape in ((), (1,)):
                return abs(float(constants.value(root, operand).item()))
        return 0.0

    for node, _ in _readers(root, name):
        if node.kind == "Sub" and scalar_of(node) == 1:
            for product, _ in _readers(root, node.outputs[0]):
                if product.kind == "Mul" and scalar_of(product) >= _SMALLEST_MASK_FACTOR:
                    return True
    return False


def _normalisation(root: Scope, constants: Constants, name: str) -> Iterator[tuple[Array, Array]]:
    """The means and deviations of the nodes that shift and scale an input before all else."""
    has_new_layout = False
    while True:
        node = root.only_reader(name)
        if node is None or node.input(0) != name or not node.outputs:
            return
        name = node.outputs[0]
        has_new_layout |= node.kind in _NEW_LAYOUT
        if node.kind in _SAME_VALUES:
            continue
        with np.errstate(all="ignore"):
            step = _mean_and_deviation(root, constants, node)
        if step is None or not all(part.size and np.isfinite(part).all() for part in step):
            return
        if has_new_layout:  # the channels are no longer where they were in the input
            step = np.median(step[0]), np.median(step[1])
        yield step
        if node.kind == "BatchNormalization":  # it ends the normalisation
            return


def _mean_and_deviation(
    root: Scope, constants: Constants, node: OnnxNode
) -> tuple[Array, Array] | None:
    """What a node subtracts from its first input and divides it by, if that is all it does."""
    if node.kind == "BatchNormalization" and len(node.inputs) == 5:
        names = node.inputs[3:]
    elif node.kind in ("Add", "Sub", "Mul", "Div") and len(node.inputs) == 2:
        names = node.inputs[1:]
    else:
        return None
    for name in names:
        is_constant = name and constants.is_constant(root, name)
        if not is_constant or root.type_of(name).dtype not in PRECISIONS:
            return None
    values = [constants.value(root, name).astype(np.float64) for name in names]
    if node.kind == "BatchNormalization":
        mean, variance = values
        rank = len(root.type_of(node.inputs[0]).shape or ())
        channel_axis = min(1 - rank, -1)  # axis 1, counted from the end, as broadcasting does
        return along(mean, channel_axis), along(np.sqrt(variance + 1e-5), channel_axis)
    (operand,) = values
    by_operator = {
        "Add": (-operand, ONE),
        "Sub": (operand, ONE),
        "Mul": (ZERO, 1 / operand),
        "Div": (ZERO, operand),
    }
    return by_operator[node.kind]
