"""Set the float32 weights that are too small to matter to zero, by a fixed rule.

- A subnormal number goes from the parameters of every layer and norm.
- A number under 1e-30 goes from a layer that has another layer before it. A first layer keeps it,
  since raw inputs can have any size: 2e-23 is a fair weight for a count of molecules.

A tensor that is tiny throughout is a scale or an epsilon, not a few dead channels. So it loses only
its subnormals in a layer, and nothing in a Mul or an Add.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.negligible import SUBNORMAL, TINY, has_tiny, is_under
from bnfold.errors import InputError
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.steps import NORMS
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, RECURRENT, OnnxNode, Scope
from bnfold.report.types import counted

_SCAN_BYTES = 1 << 20
_ORDINARY = 1e-20
"""A tensor with no number over this is tiny throughout."""

_Place = tuple[OnnxNode, int]
"""A node, and the position of one of its inputs."""


@dataclass
class Zeroed:
    """How many weights became zero, and the nodes that read them."""

    weights: int = 0
    layers: set[OnnxNode] = field(default_factory=set)

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.weights:
            return ()
        weights = counted(self.weights, "negligible weight")
        layers = counted(len(self.layers), "layer")
        return (f"{weights} in {layers} became zero. Some processors are slow on tiny numbers.",)


def zero_negligible(work: Workspace) -> Zeroed:
    """Apply the rule to the workspace's model. Call it after the last editor has finished."""
    zeroed = Zeroed()
    if work.model.proto.training_info or not _holds_tiny(work.model):
        return zeroed
    work.refresh()
    editor = work.editor()
    raw: set[tuple[Scope, str]] = set()
    for context in work.contexts:
        _add_raw_tensors(context, raw)
        for name, places in _parameters(context).items():
            readers = [node for node, _ in places]
            array = context.constant(name)
            if not has_tiny(array):
                continue
            limit = min(_limit(context, node, array, raw) for node in readers)
            count = np.count_nonzero(is_under(array, limit))
            if count:
                _replace(editor.graphs[context.scope], context, name, places, limit)
                zeroed.weights += int(count)
                zeroed.layers.update(readers)
    editor.finish()
    return zeroed


def _holds_tiny(model: Model) -> bool:
    """A quick look at the stored tensors, which spares most models the rest."""
    for tensor in tensors.all_tensors(model.proto):
        if tensor.data_type == TensorProto.FLOAT:
            with suppress(InputError):  # a faulty tensor is reported where it is needed
                if any(map(has_tiny, _pieces(model, tensor))):
                    return True
    return False


def _pieces(model: Model, tensor: TensorProto) -> Iterator[Array]:
    """A tensor's numbers. Those of an external tensor come a little at a time."""
    if not tensors.is_external(tensor) or tensor.name in model.pending:
        yield model.read(tensor)
        return
    for piece in tensors.span_of(tensor).pieces(_SCAN_BYTES):
        yield tensors.read_span(piece).view("<f4")


def _add_raw_tensors(context: Context, raw: set[tuple[Scope, str]]) -> None:
    """Add the tensors of one graph that an input reaches without passing a layer."""
    scope = context.scope
    raw.update((scope, name) for name in scope.inputs if not context.is_constant(name))
    for node in scope.nodes:
        is_layer = node.kind in (*LAYERS, *RECURRENT) and any(map(context.is_fixed, node.inputs))
        if not is_layer and node.kind not in ("Shape", "Size") and _reads_raw(scope, node, raw):
            raw.update((scope, name) for name in node.outputs)


def _reads_raw(scope: Scope, node: OnnxNode, raw: Container[tuple[Scope, str]]) -> bool:
    return any((scope.home_of(name), name) in raw for name in node.reads())


def _parameters(context: Context) -> dict[str, list[_Place]]:
    """The float32 constants that may lose numbers, each with the places where it is read."""
    found = defaultdict(list)
    for node in context.scope.nodes:
        if not node.outputs or context.is_fixed(node.outputs[0]) or context.is_kept(node):
            continue
        for position in _parameter_positions(node):
            name = node.input(position)
            is_float32 = name and context.scope.type_of(name).dtype == TensorProto.FLOAT
            if is_float32 and context.is_constant(name) and not context.is_tied(name):
                found[name].append((node, position))
    return found


def _parameter_positions(node: OnnxNode) -> tuple[int, ...]:
    """Which inputs are learnt numbers. A divisor or a bound is none: there zero is not small."""
    if node.kind in (*LAYERS, *RECURRENT, "Add", "Mul", "PRelu"):
        return tuple(range(len(node.inputs)))
    if node.kind == "BatchNormalization":
        epsilon = node.attributes.get("epsilon")
        hides_variance = epsilon is None or epsilon.f >= _ORDINARY
        return (1, 2, 3, 4) if hides_variance else ()
    if node.kind in NORMS:
        return NORMS[node.kind][1]
    return (0,) if node.kind == "Gather" else ()


def _limit(
    context: Context, node: OnnxNode, array: Array, raw: Container[tuple[Scope, str]]
) -> float:
    """The size under which the numbers of one of the node's parameters become zero."""
    is_ordinary = max(array.max(), -array.min()) >= _ORDINARY
    if node.kind in ("Add", "Mul", "Gather") and not is_ordinary:
        return 0
    if node.kind in LAYERS and is_ordinary and not _reads_raw(context.scope, node, raw):
        return TINY
    return SUBNORMAL


def _replace(
    editor: GraphEditor, context: Context, name: str, places: list[_Place], limit: float
) -> None:
    """Give the readers a copy of a constant, with zeros for its numbers under `limit`."""

    def compute(_dtype: object) -> Array:
        array = context.constant(name)
        return np.where(is_under(array, limit), np.float32(0), array)

    shape = context.constant(name).shape
    new = editor.constant(f"{name}_zeroed", TensorProto.FLOAT, shape, compute)
    for node, position in places:
        editor.owner.rely_on(context.scope, [node])
        editor.set_input(node, position, new)
