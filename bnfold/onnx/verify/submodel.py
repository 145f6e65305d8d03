"""Run a piece of a model on its own in ONNX Runtime.

Verification uses this to run each changed part of two models on the same inputs, and compare them.

A `Piece` lists the inputs, constants, computed tensors and outputs of some part of a `Graph`. It
becomes a small model with numbered tensors, which takes its weights as inputs. So pieces with the
same operators share one session, and only one piece's weights are in memory at a time. A `Tensor`
is `stored` in the file, is computed by a `node`, or is an input. Its `dtype` is an ONNX type, or
zero if that is not known. The keys of `PRECISIONS` are the float types.

float16 and bfloat16 pieces run in float32: the check is of the stored numbers, and would drown in
the rounding of each step. float64 pieces run in float32 if ONNX Runtime lacks their kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, FLOAT64, Precision
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.runtime import (
    CannotRun,
    Feed,
    Outputs,
    Session,
    has_random_nodes,
    with_fixed_seeds,
)
from bnfold.onnx.verify.graph import DependsOn, Graph, Piece, Tensor, read_stored, trace_constant

_CACHED_SESSIONS = 32
_ONE_THREAD_ELEMENTS = 1 << 17  # under this, starting threads takes longer than the run
_MAX_RANK = 8
_HALF_TYPES = frozenset([TensorProto.FLOAT16, TensorProto.BFLOAT16])
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")

Nudge = Callable[[Tensor, Array], Array]
"""Takes an input or a constant with its value, and returns a slightly moved value to run with.

How far the outputs then move shows how large a difference rounding alone can explain.
"""


class Runner:
    """Opens sessions for the pieces of one model, and keeps the latest ones."""

    def __init__(self, graph: Graph, provider: str | None) -> None:
        def open_session(content: bytes, threads: int) -> Session:
            model = Model(onnx.ModelProto.FromString(content), data_files=graph.model.data_files)
            outputs = [value.name for value in model.proto.graph.output]
            return Session(with_fixed_seeds(model), provider, expose=outputs, threads=threads)

        self.graph = graph
        self.new_session = open_session
        self.cached_session = lru_cache(_CACHED_SESSIONS)(open_session)

    def constant(self, tensor: Tensor) -> Array:
        """Read a constant, or have ONNX Runtime compute it."""
        if tensor.stored is not None:
            return read_stored(tensor.stored)
        return Submodel(self, trace_constant(tensor)).run({})[tensor.name]


class Submodel:
    """A piece that is ready to run. Making or running it raises `CannotRun` if that fails.

    With `with_sum_factors`, `a + b` becomes `a + b * factor` wherever both depend on the model's
    input values, and `a - b` likewise. Each factor is a constant 1 for a `Nudge` to move. Without
    it, `x - x` would stay zero under every nudge, and seem to be free of rounding error.
    """

    def __init__(self, runner: Runner, piece: Piece, with_sum_factors: bool = False) -> None:
        self._runner = runner
        self._piece = piece
        self._nodes = {tensor.node: tensor.scope for tensor in piece.computed if tensor.node}
        self._constants = {tensor: runner.constant(tensor) for tensor in piece.constants}
        self._factors = {}
        if with_sum_factors:
            for total in filter(_is_sum_of_data, piece.computed):
                factor = replace(total, depends_on=DependsOn.NOTHING)  # a constant of its type
                self._factors[total.node] = factor
                self._constants[factor] = np.ones((), np.float32)
        self._is_random = has_random_nodes(node.proto for node in self._nodes)
        self._names: dict[Tensor, str] = {}
        self._session: Session | None = None

        # A choice is a set of types to replace by float32. `run` keeps the first one that works.
        types = {tensor.dtype for tensor in (*piece.inputs, *piece.computed)}
        types.update(_onnx_type(self._constants[tensor]) for tensor in piece.constants)
        self._float_types = frozenset(types & PRECISIONS.keys())
        replace_all = self._float_types - {TensorProto.FLOAT}
        replace_none: frozenset[int] = frozenset()
        if all(tensor.is_constant for tensor in piece.computed):
            # A weight that is cast to float16 is rounded by that, so its own types come first.
            choices = [replace_none, replace_all]
        else:
            # The types inside a subgraph are not replaced, so a piece with one may need its own.
            choices = [replace_all & _HALF_TYPES, replace_all, replace_none]
        self._as_float32_choices = list(dict.fromkeys(choices))

    @property
    def precision(self) -> Precision:
        """The type that it computed in. Ask after a run, which settles the types to replace."""
        replaced_types = self._as_float32_choices[0]
        if self._float_types == {TensorProto.DOUBLE} and not replaced_types:
            return FLOAT64
        return FLOAT32

    def run(self, feed: Feed, nudge: Nudge | None = None) -> Outputs:
        """Run the piece. The feed and the outputs are arrays by the tensors' original names."""
        errors = []
        for as_float32 in self._as_float32_choices:
            given = self._constants | {tensor: feed[tensor.name] for tensor in self._piece.inputs}
            values = {
                each: self._converted(each, array, as_float32) for each, array in given.items()
            }
            constants = {tensor: values[tensor] for tensor in self._constants}
            if nudge:
                values = {tensor: nudge(tensor, array) for tensor, array in values.items()}
            try:
                session = self._session or self._open(values, as_float32)
                fed = (tensor for tensor in values if _is_fed(tensor, values[tensor]))
                found = session.run({self._names[tensor]: values[tensor] for tensor in fed})
            except CannotRun as error:
                errors.append(error)
                continue
            self._as_float32_choices = [as_float32]
            self._constants = constants  # convert each weight only once
            if not self._is_random:  # only a new session draws the same numbers again
                self._session = session
            return {tensor.name: found[self._names[tensor]] for tensor in self._piece.outputs}
        raise errors[0]

    def run_all(self, feeds: Sequence[Feed], nudge: Nudge | None = None) -> Outputs:
        """Each output for all these feeds: joined on axis 0, or flat if its shape varies."""
        results = [self.run(feed, nudge) for feed in feeds]
        if len(results) == 1:
            return results[0]
        joined = {}
        for name in results[0]:
            arrays = [np.atleast_2d(outputs[name]) for outputs in results]
            has_one_shape = len({array.shape for array in arrays}) == 1
            joined[name] = np.concatenate(arrays, axis=0 if has_one_shape else None)
        return joined

    def _converted(self, tensor: Tensor, array: Array, as_float32: frozenset[int]) -> Array:
        """A float array in the type that the piece computes this tensor in."""
        dtype = _onnx_type(array)
        if dtype not in PRECISIONS:
            return array
        if tensor.dtype:
            dtype = tensor.dtype
        elif not tensor.is_constant:  # its type is not known, so take one that the piece uses
            dtype = max(self._float_types, default=TensorProto.FLOAT)
        if dtype in as_float32:
            dtype = TensorProto.FLOAT
        with np.errstate(over="ignore"):
            return array.astype(numpy_type(dtype), copy=False)

    def _open(self, values: Mapping[Tensor, Array], as_float32: frozenset[int]) -> Session:
        whole = self._runner.graph.model.proto
        ir_version = max(whole.ir_version, 4)  # before 4, every initializer had to be an input too
        model = onnx.ModelProto(ir_version=ir_version, opset_import=whole.opset_import)
        for tensor, array in values.items():
            if _is_fed(tensor, array):
                declared = model.graph.input.add(name=self._numbered(tensor))
                declared.type.tensor_type.elem_type = _onnx_type(array)
            else:
                stored = numpy_helper.from_array(array, self._numbered(tensor))
                model.graph.initializer.append(stored)
        self._add_nodes(model.graph, as_float32)
        for name in dict.fromkeys(map(self._numbered, self._piece.outputs)):
            model.graph.output.add(name=name)

        is_small = sum(array.size for array in values.values()) < _ONE_THREAD_ELEMENTS
        threads = 1 if is_small else 0  # zero means one for each core
        # A subgraph stores its weights in the model, and a cached session would hold on to them.
        has_subgraphs = any(node.bodies for node in self._nodes)
        if self._is_random or has_subgraphs:
            return self._runner.new_session(model.SerializeToString(), threads)
        return self._runner.cached_session(model.SerializeToString(), threads)

    def _add_nodes(self, graph: onnx.GraphProto, as_float32: frozenset[int]) -> None:
        find = self._runner.graph.find
        fed = {*self._piece.inputs, *self._piece.constants}
        captured: set[str] = set()
        for node, scope in self._nodes.items():
            # A subgraph is copied as it is, so what it reads from outside needs its old name.
            for name in (name for body in node.bodies for name in body.outer_names):
                if name not in captured:
                    numbered = self._numbered(find(scope, name))
                    graph.node.append(helper.make_node("Identity", [numbered], [name]))
                    captured.add(name)
            copy = _copy_node(node, as_float32)
            copy.input.extend(name and self._numbered(find(scope, name)) for name in node.inputs)
            for name in node.outputs:
                copy.output.append(name and self._numbered(find(scope, name)))
                if name and find(scope, name) in fed:  # the node runs for another of its results
                    copy.output[-1] += " unused"  # it must not define an input a second time
            if node in self._factors:
                operands = [copy.input[1], self._numbered(self._factors[node])]
                copy.input[1] = f"{copy.output[0]} term"
                graph.node.append(helper.make_node("Mul", operands, [copy.input[1]]))
            if "sparse_value" in node.attributes:  # ONNX Runtime expands it only if a node reads it
                sparse = f"{copy.output[0]} sparse"
                graph.node.append(helper.make_node("Identity", [sparse], copy.output))
                copy.output[0] = sparse
            graph.node.append(copy)

    def _numbered(self, tensor: Tensor) -> str:
        return self._names.setdefault(tensor, f"bnfold:{len(self._names)}")


def _copy_node(node: OnnxNode, as_float32: frozenset[int]) -> NodeProto:
    """A node without its name, inputs and outputs, that makes float32 in place of these types."""
    copy = NodeProto(op_type=node.proto.op_type, attribute=node.proto.attribute)
    if node.is_custom:
        copy.domain = node.proto.domain
    for attribute in copy.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in as_float32:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t"):
            value = read_stored(attribute.t)
            if attribute.t.data_type in as_float32:
                value = value.astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(value))
    return copy


def _is_sum_of_data(tensor: Tensor) -> bool:
    reads_data = all(operand.depends_on is DependsOn.DATA for operand in tensor.reads)
    return tensor.operator in ("Add", "Sub") and tensor.dtype in PRECISIONS and reads_data


def _onnx_type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _is_fed(tensor: Tensor, array: Array) -> bool:
    """Whether a value is an input of the small model. Otherwise it is an initializer."""
    # Short lists of sizes are stored, since shape inference can reject a Resize to unknown sizes.
    if tensor.is_constant and array.dtype == np.int64 and array.size <= _MAX_RANK:
        return False
    # ONNX Runtime takes no input of a type that is foreign to NumPy: bfloat16, float8 or int4.
    is_foreign = array.dtype.isbuiltin == 2
    return not is_foreign
