"""Stored tensors (`TensorProto`): their types, where their bytes lie, and how to read them.

onnx's own helpers load a model's external data whole, and relative to a folder. Inside bnfold an
external tensor's location is an absolute path, checked when the model was read, and its bytes are
read only when they are needed. A `Precision` describes a float type's range and rounding, and
`invalid` makes the error for a model that breaks the ONNX specification.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from bnfold.core import precision
from bnfold.core.arrays import Array
from bnfold.errors import first_line
from bnfold.onnx.model.scope import invalid, subgraphs

PRECISIONS: dict[int, precision.Precision] = {
    TensorProto.FLOAT: precision.FLOAT32,
    TensorProto.DOUBLE: precision.FLOAT64,
    TensorProto.FLOAT16: precision.FLOAT16,
    TensorProto.BFLOAT16: precision.BFLOAT16,
}
SMALL_BYTES = 1024
"""Tensors under this size are better off inside the model than in its data file."""

_PIECE_BYTES = 1 << 22
_DTYPES = {found: dtype for dtype, found in PRECISIONS.items()}
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
# The usual attributes, which hold no tensor. Skipping them makes the walk over a model faster.
_PLAIN_ATTRIBUTES = {
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.FLOAT,
    AttributeProto.STRING,
}


class Span(NamedTuple):
    """Where the bytes of an external tensor lie."""

    path: str
    offset: int
    length: int

    def pieces(self) -> Iterator["Span"]:
        """The same bytes, a few megabytes at a time."""
        for start in range(0, self.length, _PIECE_BYTES):
            yield Span(self.path, self.offset + start, min(_PIECE_BYTES, self.length - start))


def numpy_type(dtype: int) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(dtype)
    except KeyError:
        raise invalid(f"{dtype} is not a tensor type") from None


def onnx_type(number_type: precision.Precision) -> int:
    return _DTYPES[number_type]


def byte_size(dtype: int, dims: Iterable[int]) -> int:
    """The size of a tensor's data. Types of under 8 bits are packed."""
    bits = 8 * numpy_type(dtype).itemsize
    if bits == 8:  # NumPy gives a packed type a whole byte, so look at the type's name
        name = TensorProto.DataType.Name(dtype)
        bits = next((packed for part, packed in _PACKED_BITS.items() if part in name), 8)
    return (math.prod(dims) * bits + 7) // 8


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def span_of(tensor: TensorProto) -> Span:
    """Where an external tensor's bytes lie. Raises `InputError` for a malformed entry."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    size = byte_size(tensor.data_type, tensor.dims)
    try:
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", size))
        span = Span(fields["location"], offset, length)
    except (KeyError, ValueError):
        raise invalid(f"the external data entry of '{tensor.name}' is malformed") from None
    if span.offset < 0 or span.length != size or not isinstance(span.path, str):
        raise invalid(f"the external data entry of '{tensor.name}' does not fit its shape")
    return span


def set_span(tensor: TensorProto, span: Span) -> None:
    """Make a tensor external, with its bytes at this place."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in zip(("location", "offset", "length"), span, strict=True):
        tensor.external_data.add(key=key, value=str(value))


def set_bytes(tensor: TensorProto, data: bytes) -> None:
    """Make a tensor hold its bytes itself."""
    tensor.ClearField("data_location")
    del tensor.external_data[:]
    tensor.raw_data = data


def read_span(span: Span) -> Array:
    # Read rather than map the file: mapped pages would count as the process's memory until it ends.
    return np.fromfile(span.path, np.uint8, span.length, offset=span.offset)


def read_tensor(tensor: TensorProto) -> Array:
    try:
        if is_external(tensor):
            data = read_span(span_of(tensor))
            return data.view(numpy_type(tensor.data_type)).reshape(tensor.dims[:])
        if tensor.data_type == TensorProto.FLOAT:
            raw = tensor.raw_data
            if raw:  # the usual case, at a third of the cost
                return np.frombuffer(raw, "<f4").reshape(tensor.dims[:])
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise invalid(
            f"the data of '{tensor.name}' does not fit its shape or type ({first_line(error)})"
        ) from None


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor: in graphs, attributes, functions and training information."""
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_nodes(function.node)
        yield from _in_attributes(function.attribute_proto)
    for info in model.training_info:
        yield from _in_graph(info.initialization)
        yield from _in_graph(info.algorithm)


def _in_graph(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[TensorProto]:
    return _in_attributes(
        a for node in nodes for a in node.attribute if a.type not in _PLAIN_ATTRIBUTES
    )


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        for sparse in attribute.sparse_tensors:
            yield from (sparse.values, sparse.indices)
        for graph in subgraphs(attribute):
            yield from _in_graph(graph)
