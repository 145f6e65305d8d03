"""A model as verification sees it: its tensors, and what each one is computed from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape
from bnfold.onnx.model import tensors
from bnfold.onnx.model.functions import Inlining
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, Names, OnnxNode, Scope, subgraphs
from bnfold.onnx.model.shapes import infer_types
from bnfold.onnx.run.runtime import is_random

READS_ONLY_SIZES = ("Shape", "Size")
_MAPPED_BYTES = 1 << 20


class Kind(IntEnum):
    """What a tensor depends on. A node's result has the highest kind of its inputs."""

    CONSTANT = 0
    SIZE = 1
    """It depends on the sizes of the model's inputs, but not on their values."""
    DATA = 2


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    scope: Scope
    kind: Kind
    position: int
    """Its place in the order of computation."""
    dtype: int
    """Zero if it is not known."""
    shape: Shape | None
    stored: TensorProto | None = None
    """Its value, for an initializer or the result of a Constant node."""
    node: OnnxNode | None = None
    """The node that computes it. None for an input and for a stored tensor."""
    reads: list["Tensor"] = field(default_factory=list)
    """That node's inputs, and what its subgraphs take from outside."""


class Graph:
    """The tensors of a model, with those inside its If, Loop and Scan nodes."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.root = Scope(model.proto.graph)
        self.tensors: dict[Scope, dict[str, Tensor]] = {}
        """By scope and name, in the order of computation."""
        self._count = 0
        infer_types(model, self.root)
        self._add_scope(self.root)

    def find(self, scope: Scope, name: str) -> Tensor:
        """The tensor that a name stands for in this scope."""
        return self.tensors[scope.home_of(name)][name]

    def all_tensors(self) -> Iterator[Tensor]:
        for in_scope in self.tensors.values():
            yield from in_scope.values()

    def _add_scope(self, scope: Scope) -> None:
        self.tensors[scope] = {}
        for name, stored in scope.initializers.items():
            if name not in scope.overridable:
                self._add(scope, name, Kind.CONSTANT).stored = stored
        for name in sorted(scope.given - self.tensors[scope].keys()):
            self._add(scope, name, Kind.DATA)
        for node in scope.nodes:
            for body in node.bodies:
                self._add_scope(body)
            self._add_node(scope, node)

    def _add_node(self, scope: Scope, node: OnnxNode) -> None:
        reads = [self.find(scope, name) for name in node.reads()]
        kind = max((tensor.kind for tensor in reads), default=Kind.CONSTANT)
        if node.kind in READS_ONLY_SIZES:
            kind = min(kind, Kind.SIZE)
        elif node.bodies or is_random(node.proto):
            kind = Kind.DATA
        if node.kind in (*LAYERS, "BatchNormalization"):
            _take_type_from_weights(reads)
        for name in filter(None, node.outputs):
            tensor = self._add(scope, name, kind)
            if node.kind == "Constant" and "value" in node.attributes:
                tensor.stored = node.attributes["value"].t
            else:
                tensor.node = node
                tensor.reads = reads

    def _add(self, scope: Scope, name: str, kind: Kind) -> Tensor:
        self._count += 1
        tensor = Tensor(name, scope, kind, self._count, *scope.type_of(name))
        self.tensors[scope][name] = tensor
        return tensor


def _take_type_from_weights(reads: list[Tensor]) -> None:
    """Inference may not know what a custom operator gives. A layer's weight says what it takes."""
    weights = [tensor for tensor in reads if tensor.kind is Kind.CONSTANT]
    if weights and weights[0].dtype in tensors.PRECISIONS:
        for tensor in reads:
            if tensor.dtype not in tensors.PRECISIONS:
                tensor.dtype = weights[0].dtype


def bodies_by_attribute(node: OnnxNode) -> dict[tuple[str, int], Scope]:
    """A node's subgraphs, by their attribute's name and their index in it."""
    if not node.bodies:
        return {}
    places = [
        (attribute.name, index)
        for attribute in node.proto.attribute
        for index in range(len(subgraphs(attribute)))
    ]
    return dict(zip(places, node.bodies, strict=True))


def read_stored(stored: TensorProto) -> Array:
    """A stored tensor's value. A large one in a data file is mapped, which saves a copy."""
    if tensors.is_external(stored):
        path, offset, length = tensors.span_of(stored)
        dtype = tensors.numpy_type(stored.data_type)
        shape = tuple(stored.dims)
        is_packed = length != dtype.itemsize * math.prod(shape)
        if is_packed:
            data = tensors.read_span(tensors.span_of(stored)).tobytes()
            stored = TensorProto(data_type=stored.data_type, dims=shape, raw_data=data)
        elif length >= _MAPPED_BYTES and offset % dtype.itemsize == 0:
            return np.asarray(np.memmap(path, dtype, "r", offset, shape))
    return tensors.read_tensor(stored)


def graphs_of(first: Model, second: Model) -> tuple[Graph, Graph]:
    """Index two models, with the calls of their local functions expanded.

    The tensors inside a call are named after it. A call without a name gets the same one in both
    models, the one that a fold of `first` gave it.
    """
    call_names: dict[tuple[str, ...], str] = {}
    return Graph(_expanded(first, call_names)), Graph(_expanded(second, call_names))


def _expanded(model: Model, call_names: dict[tuple[str, ...], str]) -> Model:
    model.spill()  # compute each new weight of a fold only once
    if not model.proto.functions:
        return model
    proto = model.copy()
    root = Scope(proto.graph)
    names = Names(root)
    functions = {(function.domain, function.name) for function in proto.functions}
    for scope in root.walk():
        for node in scope.nodes:
            if (node.proto.domain, node.proto.op_type) in functions and not node.proto.name:
                fresh = names.fresh(node.proto.op_type)
                node.proto.name = call_names.setdefault(tuple(node.outputs), fresh)
    Inlining(proto, root)
    del proto.functions[:]
    return Model(proto, model.path, model.data_files)
