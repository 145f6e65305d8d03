"""Set the negligible weights of every layer to zero. `core/negligible.py` has the rule."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.graph import Node, Value
from bnfold.core.negligible import INPUT_SIZE, Analysis, Negligible, has_tiny
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.curves import behaviour, largest_of, standardised
from bnfold.onnx.lift.graph import lift
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope

_SCAN_BYTES = 1 << 20


@dataclass
class Zeroed:
    weights: int = 0
    layers: set[Node] = field(default_factory=set)

    def edges(self, given: Container[str]) -> dict[str, str]:
        """The layers' outputs that are among the `given` tensors. Any other is checked further on."""
        return {
            node.outputs[0].name: node.name for node in self.layers if node.outputs[0].name in given
        }

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"{self.weights:,} negligible weight(s) in {len(self.layers)} layer(s) became zero."
        return (f"{note} Some processors are slow on such tiny numbers.",) if self.weights else ()


class _Use(NamedTuple):
    """One layer's use of a tensor as its weight or bias."""

    layer: Node
    reader: OnnxNode
    position: int
    mask: Callable[[Array], Array]


def zero_negligible(work: Workspace) -> Zeroed:
    """Call it after the last editor has finished."""
    zeroed = Zeroed()
    if work.model.proto.training_info or not _holds_tiny(work.model):
        return zeroed
    work.refresh()
    editor = work.editor()
    sizes: dict[tuple[Scope, str], float] = {}
    for context in work.contexts:
        uses: dict[str, list[_Use]] = defaultdict(list)
        for node, negligible in _analyse(context, sizes).negligible():
            for use in (
                ()
                if negligible.layer.grid or any(map(context.is_kept, node.source))
                else _uses(node, negligible)
            ):
                uses[use.reader.inputs[use.position]].append(use)
        for name, shared in uses.items():
            if count := _zero(editor.graphs[context.scope], context, name, shared):
                zeroed.weights += count
                zeroed.layers |= {use.layer for use in shared}
    if zeroed.weights:
        for (
            context
        ) in work.contexts:  # the rule relied on the constants before and after each layer
            editor.rely_on(context.scope, context.scope.nodes)
        editor.finish()
    return zeroed


def _holds_tiny(model: Model) -> bool:
    """A quick look at the stored tensors, which spares most models the analysis."""
    for tensor in tensors.all_tensors(model.proto):
        if tensor.data_type == TensorProto.FLOAT:
            with suppress(InputError):  # a faulty tensor is reported where it is needed
                if any(map(has_tiny, _pieces(model, tensor))):
                    return True
    return False


def _pieces(model: Model, tensor: TensorProto) -> Iterator[Array]:
    if not tensors.is_external(tensor) or tensor.name in model.pending:
        yield model.read(tensor)
        return
    path, offset, length = tensors.span_of(tensor)
    for start in range(0, length, _SCAN_BYTES):
        yield tensors.read_span(
            tensors.Span(path, offset + start, min(_SCAN_BYTES, length - start))
        ).view("<f4")


def _given_size(context: Context, sizes: dict[tuple[Scope, str], float], value: Value) -> float:
    home = context.scope.home_of(value.name)
    if context.is_constant(value.name):
        return largest_of(context.constant(value.name))
    if home.parent is None and value.name in home.inputs and value.name not in home.initializers:
        return INPUT_SIZE
    return sizes.get((home, value.name), math.inf)


def _analyse(context: Context, sizes: dict[tuple[Scope, str], float]) -> Analysis:
    """`sizes` holds those of the enclosing graphs' tensors, and gets this graph's."""
    scope, graph = (
        context.scope,
        lift(replace(context, is_kept=lambda _node: False, norm_affine=False)),
    )
    for value in (
        value for node in graph.nodes for value in node.outputs if value.name in scope.captured
    ):
        value.pinned = Reason.CAPTURED  # even if it is an output too
    analysis = Analysis(
        graph,
        partial(behaviour, context, standardised(context)),
        partial(_given_size, context, sizes),
    )
    sizes |= {(scope, value.name): float(size.max()) for value, size in analysis.sizes.items()}
    return analysis


def _uses(node: Node, negligible: Negligible) -> Iterator[_Use]:
    main, last = node.source[0], node.source[-1]
    yield _Use(node, main, int(main.inputs[0] == node.inputs[0].name), negligible.in_weight)
    if (in_bias := negligible.in_bias()).any():
        position = 2 if last is main else int(last.inputs[0] == node.source[-2].outputs[0])
        yield _Use(node, last, position, lambda bias: in_bias.reshape(bias.shape))


def _zero(editor: GraphEditor, context: Context, name: str, uses: list[_Use]) -> int:
    """Give the layers a copy of the tensor without what all of them can lose. Returns how many numbers that is."""

    def mask(array: Array) -> Array:
        return reduce(np.logical_and, (use.mask(array) for use in uses))

    def compute(_dtype: object) -> Array:
        array = context.constant(name)
        return np.where(mask(array), np.float32(0), array)

    stored = context.constant(name)
    count, shape = int(np.count_nonzero(mask(stored))) if has_tiny(stored) else 0, stored.shape
    del stored
    if count:
        new = editor.constant(f"{name}_zeroed", TensorProto.FLOAT, shape, compute)
        for use in uses:
            editor.set_input(use.reader, use.position, new)
    return count
