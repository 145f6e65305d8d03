"""Run a piece of a model on its own in ONNX Runtime.

The piece becomes a small model with numbered tensors, which takes its weights as inputs. So pieces
with the same operators share one session, and only one piece's weights are in memory at a time.

float16 and bfloat16 pieces run in float32: the check is of the stored numbers, and would drown in
the rounding of each step. float64 pieces run in float32 if ONNX Runtime lacks their kernels.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, FLOAT64, Precision
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.runtime import CannotRun, Session, is_random, seeded
from bnfold.onnx.verify.graph import Graph, Kind, Tensor, read_stored
from bnfold.onnx.verify.regions import Piece, trace_constant

_CACHED_SESSIONS = 32
_ONE_THREAD_ELEMENTS = 1 << 17  # under this, starting threads takes longer than the run
_MAX_RANK = 8
_HALF_TYPES = frozenset([TensorProto.FLOAT16, TensorProto.BFLOAT16])
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")

Values = Mapping[str, Array]
"""Arrays by the names of their tensors."""
Change = Callable[[Tensor, Array], Array]


class Runner:
    """Opens sessions for the pieces of one model, and keeps the latest ones."""

    def __init__(self, graph: Graph, provider: str | None) -> None:
        self.graph = graph
        self._provider = provider
        self._cached = lru_cache(_CACHED_SESSIONS)(self._from_bytes)

    def session(self, proto: onnx.ModelProto, threads: int, is_reusable: bool) -> Session:
        if is_reusable:
            return self._cached(proto.SerializeToString(), threads)
        model = Model(proto, data_files=self.graph.model.data_files)
        return self._open(seeded(model), threads)

    def _from_bytes(self, content: bytes, threads: int) -> Session:
        return self._open(Model(onnx.ModelProto.FromString(content)), threads)

    def _open(self, model: Model, threads: int) -> Session:
        outputs = [value.name for value in model.proto.graph.output]
        return Session(model, self._provider, expose=outputs, threads=threads)


class Cutout:
    """A piece that is ready to run. Making or running it raises `CannotRun` if that fails."""

    def __init__(self, runner: Runner, piece: Piece) -> None:
        self._runner = runner
        self._piece = piece
        self._nodes = {tensor.node: tensor.scope for tensor in piece.computed if tensor.node}
        self._constants = {tensor: constant_value(runner, tensor) for tensor in piece.constants}
        types = {tensor.dtype for tensor in (*piece.inputs, *piece.computed)}
        types.update(map(_onnx_type, self._constants.values()))
        self._float_types = frozenset(types & PRECISIONS.keys())
        self._attempts = self._types_to_replace()
        self._names: dict[Tensor, str] = {}
        self._sessions: dict[frozenset[int], Session] = {}

    def _types_to_replace(self) -> list[frozenset[int]]:
        """The ways to run it, the best first. Each is a set of types that become float32."""
        half = self._float_types & _HALF_TYPES
        every = self._float_types - {TensorProto.FLOAT}
        if all(tensor.kind is Kind.CONSTANT for tensor in self._piece.computed):
            attempts = [frozenset(), every]  # the types that a weight goes through round it
        else:
            attempts = [half, every, frozenset()]  # a subgraph's types cannot be replaced
        return list(dict.fromkeys(attempts))

    @property
    def precision(self) -> Precision:
        """The type that it has computed in."""
        if self._float_types == {TensorProto.DOUBLE} and not self._attempts[0]:
            return FLOAT64
        return FLOAT32

    def run(self, feed: Values, change: Change | None = None) -> list[Array]:
        """The piece's outputs. `change` may alter each input and constant first."""
        errors = []
        for replaced in self._attempts:
            values = {
                tensor: self._typed(tensor, array, replaced)
                for tensor, array in self._constants.items()
            }
            for tensor in self._piece.inputs:
                values[tensor] = self._typed(tensor, feed[tensor.name], replaced)
            if change:
                values = {tensor: change(tensor, array) for tensor, array in values.items()}
            try:
                outputs = self._run(values, replaced)
            except CannotRun as error:
                errors.append(error)
                continue
            self._attempts = [replaced]
            if not change:  # convert each weight only once
                self._constants = {tensor: values[tensor] for tensor in self._constants}
            return outputs
        raise errors[0]

    def _typed(self, tensor: Tensor, array: Array, replaced: frozenset[int]) -> Array:
        dtype = own = _onnx_type(array)
        if own not in PRECISIONS:
            return array
        if tensor.dtype:
            dtype = tensor.dtype
        elif tensor.kind is not Kind.CONSTANT:
            dtype = max(self._float_types, default=TensorProto.FLOAT)
        if dtype in replaced:
            dtype = TensorProto.FLOAT
        if dtype == own:
            return array
        with np.errstate(over="ignore"):
            return array.astype(numpy_type(dtype))

    def _run(self, values: Mapping[Tensor, Array], replaced: frozenset[int]) -> list[Array]:
        session = self._sessions.get(replaced)
        if session is None:
            # Only a new session draws the same random numbers again.
            is_reusable = not any(node.bodies or is_random(node.proto) for node in self._nodes)
            is_small = sum(array.size for array in values.values()) < _ONE_THREAD_ELEMENTS
            threads = 1 if is_small else 0
            session = self._runner.session(self._model(values, replaced), threads, is_reusable)
            if is_reusable:
                self._sessions[replaced] = session
        feed = {self._names[each]: array for each, array in values.items() if _is_fed(each, array)}
        found = session.tensors(feed)
        return [found[self._names[tensor]] for tensor in self._piece.outputs]

    def _name(self, tensor: Tensor) -> str:
        return self._names.setdefault(tensor, f"bnfold:{len(self._names)}")

    def _model(self, values: Mapping[Tensor, Array], replaced: frozenset[int]) -> onnx.ModelProto:
        source = self._runner.graph
        model = onnx.ModelProto(
            ir_version=max(source.model.proto.ir_version, 4),
            opset_import=source.model.proto.opset_import,
        )
        graph = model.graph
        for tensor, array in values.items():
            if _is_fed(tensor, array):
                declared = graph.input.add(name=self._name(tensor))
                declared.type.tensor_type.elem_type = _onnx_type(array)
            else:
                graph.initializer.append(numpy_helper.from_array(array, self._name(tensor)))

        captured: set[str] = set()
        for node, scope in self._nodes.items():
            # A subgraph reads the tensors around it by their own names.
            for name in (name for body in node.bodies for name in body.free):
                if name not in captured:
                    numbered = self._name(source.find(scope, name))
                    graph.node.append(helper.make_node("Identity", [numbered], [name]))
                    captured.add(name)
            copy = _copy_node(node, replaced)
            for name in node.inputs:
                copy.input.append(name and self._name(source.find(scope, name)))
            for name in node.outputs:
                copy.output.append(name and self._name(source.find(scope, name)))
                if name and source.find(scope, name) in values:
                    copy.output[-1] += " unused"  # another result of this node is fed
            graph.node.append(copy)
        for name in dict.fromkeys(map(self._name, self._piece.outputs)):
            graph.output.add(name=name)
        return model


def constant_value(runner: Runner, tensor: Tensor) -> Array:
    """Read a constant, or have ONNX Runtime compute it."""
    if tensor.stored is not None:
        return read_stored(tensor.stored)
    (value,) = Cutout(runner, trace_constant(tensor)).run({})
    return value


def _copy_node(node: OnnxNode, replaced: frozenset[int]) -> NodeProto:
    """A node without its name, inputs and outputs, that makes float32 in place of these types."""
    copy = NodeProto(op_type=node.proto.op_type, attribute=node.proto.attribute)
    if "::" in node.kind:
        copy.domain = node.proto.domain
    for attribute in copy.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in replaced:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t"):
            value = read_stored(attribute.t)
            if attribute.t.data_type in replaced:
                value = value.astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(value))
    return copy


def _onnx_type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _is_fed(tensor: Tensor, array: Array) -> bool:
    """Whether a value is an input of the small model. Otherwise it is an initializer."""
    # Shape inference rejects a Resize whose input has a known rank, and whose sizes are unknown.
    if tensor.kind is Kind.CONSTANT and array.dtype == np.int64 and array.size <= _MAX_RANK:
        return False
    return array.dtype.isbuiltin != 2  # ONNX Runtime takes no bfloat16, float8 or int4 as an input
