"""Index an ONNX model's tensors, so that verification can find and run the parts that changed.

A `Graph` turns the names of a model into linked `Tensor` objects, also inside the subgraphs of If,
Loop and Scan nodes. `trace_back` cuts out a `Piece`: all that lies between some tensors and those
that they are computed from. Verification compares and runs such pieces.

A `Model` is a `ModelProto` with its external data files. A `Scope` is the index of its main graph
or of a subgraph. An `OnnxNode` wraps a node: `kind` is its operator, and `bodies` its subgraphs.
`LAYERS` are the Convs, Gemm and MatMul, and the keys of `PRECISIONS` are the float types.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from onnx import GraphProto, TensorProto, helper

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape
from bnfold.onnx.model import tensors
from bnfold.onnx.model.functions import Inlining
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, Names, OnnxNode, Scope
from bnfold.onnx.model.shapes import infer_types
from bnfold.onnx.run.runtime import is_random

READS_ONLY_SIZES = ("Shape", "Size")
_MIN_MAPPED_BYTES = 1 << 20


class DependsOn(IntEnum):
    """What a tensor's value can change with. A node's result takes the highest of its inputs.

    When a piece is run alone, noise may stand in for DATA, but never for SIZES.
    """

    NOTHING = 0
    SIZES = 1
    """The sizes of the model's inputs, but not their values."""
    DATA = 2


@dataclass(eq=False, slots=True)
class Tensor:
    """One named value of the model."""

    name: str
    scope: Scope
    depends_on: DependsOn
    position: int
    """Its place in the order of computation."""
    dtype: int
    """Its ONNX element type, or zero if that is not known."""
    shape: Shape | None
    stored: TensorProto | None = None
    """Its value, for an initializer or the result of a Constant node."""
    node: OnnxNode | None = None
    """The node that computes it. None for an input and for a stored tensor."""
    reads: list["Tensor"] = field(default_factory=list)
    """That node's inputs, and what its subgraphs take from outside."""

    @property
    def operator(self) -> str:
        """That node's operator, such as "Conv". A custom one is written `domain::name`."""
        return self.node.kind if self.node else ""

    @property
    def has_custom_operator(self) -> bool:
        return self.node is not None and self.node.is_custom

    @property
    def is_constant(self) -> bool:
        return self.depends_on is DependsOn.NOTHING


class Graph:
    """The tensors of a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.root = Scope(model.proto.graph)
        self.tensors: dict[tuple[Scope, str], Tensor] = {}
        """By scope and name, in the order of computation."""
        self.constants = infer_types(model, self.root)
        """The values of the constant tensors. That call also records each scope's tensor types."""
        self._add_scope(self.root)

    def find(self, scope: Scope, name: str) -> Tensor:
        """The tensor that a name stands for in this scope. An enclosing one may define it."""
        return self.tensors[scope.home_of(name), name]

    def _add_scope(self, scope: Scope) -> None:
        for name, stored in scope.initializers.items():
            if name not in scope.overridable:  # an overridable one is only the default of an input
                self._add(scope, name, DependsOn.NOTHING).stored = stored
        for name in scope.inputs:
            if (scope, name) not in self.tensors:
                self._add(scope, name, DependsOn.DATA)
        # ONNX Runtime can expand a sparse initializer, if it is given as a Constant node.
        sparse = [
            helper.make_node("Constant", [], [each.values.name], sparse_value=each)
            for each in scope.graph.sparse_initializer
        ]
        for node in (*Scope(GraphProto(node=sparse)).nodes, *scope.nodes):
            for body in node.bodies:
                self._add_scope(body)
            self._add_node(scope, node)

    def _add_node(self, scope: Scope, node: OnnxNode) -> None:
        reads = [self.find(scope, name) for name in node.reads()]
        depends_on = max((tensor.depends_on for tensor in reads), default=DependsOn.NOTHING)
        if node.kind in READS_ONLY_SIZES:
            depends_on = min(depends_on, DependsOn.SIZES)
        elif node.bodies or is_random(node.proto):
            depends_on = DependsOn.DATA  # never computed ahead of time, even from constants
        elif node.kind == "SequenceEmpty":  # not a constant, since those must be arrays
            depends_on = DependsOn.SIZES
        if node.kind in (*LAYERS, "BatchNormalization"):
            _take_type_from_weights(reads)
        for name in filter(None, node.outputs):
            tensor = self._add(scope, name, depends_on)
            if node.kind == "Constant" and "value" in node.attributes:
                tensor.stored = node.attributes["value"].t
            else:
                tensor.node = node
                tensor.reads = reads

    def _add(self, scope: Scope, name: str, depends_on: DependsOn) -> Tensor:
        dtype, shape = scope.type_of(name)
        tensor = Tensor(name, scope, depends_on, len(self.tensors), dtype=dtype, shape=shape)
        self.tensors[scope, name] = tensor
        return tensor


def _take_type_from_weights(reads: list[Tensor]) -> None:
    """Give a layer's inputs its weight's float type, where shape inference found no float type."""
    weights = [tensor for tensor in reads if tensor.is_constant]
    if weights and weights[0].dtype in tensors.PRECISIONS:
        for tensor in reads:
            if tensor.dtype not in tensors.PRECISIONS:
                tensor.dtype = weights[0].dtype


@dataclass
class Piece:
    """A part of one model. `computed` holds the results of its nodes, in their order."""

    outputs: list[Tensor]
    inputs: list[Tensor]
    constants: list[Tensor]
    computed: list[Tensor]

    @property
    def nodes(self) -> list[OnnxNode]:
        return list(dict.fromkeys(tensor.node for tensor in self.computed if tensor.node))


def trace_back(
    outputs: Iterable[Tensor],
    is_input: Callable[[Tensor], bool] = lambda _: False,
    is_constant: Callable[[Tensor], bool] = lambda tensor: tensor.is_constant,
) -> Piece:
    """The piece that computes these tensors, back to constants, graph inputs and any `is_input`."""
    piece = Piece(list(outputs), inputs=[], constants=[], computed=[])
    seen = set(piece.outputs)
    stack = list(seen)
    while stack:
        tensor = stack.pop()
        if is_constant(tensor):
            piece.constants.append(tensor)
        elif tensor.node is None or is_input(tensor):
            piece.inputs.append(tensor)
        else:
            piece.computed.append(tensor)
            stack += set(tensor.reads) - seen
            seen.update(tensor.reads)
    for found in (piece.inputs, piece.constants, piece.computed):
        found.sort(key=lambda tensor: tensor.position)
    return piece


def trace_constant(constant: Tensor) -> Piece:
    """The piece that computes a constant from stored tensors."""
    return trace_back([constant], is_constant=lambda tensor: tensor.stored is not None)


def read_stored(stored: TensorProto) -> Array:
    """A stored tensor's value. A large one in a data file is mapped, which saves a copy."""
    if tensors.is_external(stored):
        span = tensors.span_of(stored)  # the path, offset and length of its bytes
        dtype = tensors.numpy_type(stored.data_type)
        shape = tuple(stored.dims)
        is_packed = span.length != dtype.itemsize * math.prod(shape)
        if is_packed:  # a type of under 8 bits, which onnx must unpack
            data = tensors.read_span(span).tobytes()
            stored = TensorProto(data_type=stored.data_type, dims=shape, raw_data=data)
        elif span.length >= _MIN_MAPPED_BYTES and span.offset % dtype.itemsize == 0:
            return np.asarray(np.memmap(span.path, dtype, "r", span.offset, shape))
    return tensors.read_tensor(stored)


def graphs_of(first: Model, second: Model) -> tuple[Graph, Graph]:
    """Index two models, with the calls of their local functions expanded.

    The tensors inside a call are named after the call, and their names must agree in both models.
    So an unnamed call gets the same name in both: the one that folding `first` would give it.
    """
    call_names: dict[tuple[str, ...], str] = {}  # by the names of the call's outputs
    return Graph(_expanded(first, call_names)), Graph(_expanded(second, call_names))


def _expanded(model: Model, call_names: dict[tuple[str, ...], str]) -> Model:
    model.spill()  # write a fold's new weights to a temporary file, to compute each only once
    if not model.proto.functions:
        return model
    proto = model.copy()
    root = Scope(proto.graph)
    names = Names(root)
    functions = {(function.domain, function.name) for function in proto.functions}
    for scope in root.walk():
        for node in scope.nodes:
            if (node.proto.domain, node.proto.op_type) in functions and not node.proto.name:
                unused_name = names.fresh(node.proto.op_type)
                node.proto.name = call_names.setdefault(tuple(node.outputs), unused_name)
    Inlining(proto, root)  # expands the calls in place
    del proto.functions[:]
    return Model(proto, model.path, model.data_files)
