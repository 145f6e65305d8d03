"""Set the float32 weights that are too small to matter to zero, by a fixed rule.

Training leaves dead channels with weights down to 1e-45, and some processors are slow on those.
This runs last, after the BatchNorms have been folded into their layers.

- A number under 1.2e-38 (`SUBNORMAL`) becomes zero in the parameters of every layer and norm.
- So does one under 1e-30 (`TINY`) in a Conv, Gemm or the like (`LAYERS`) that has another layer
  before it. Raw inputs can have any size: 2e-23 is a fair weight for a count of molecules.

A tensor that is tiny throughout is a scale or an epsilon, not a few dead channels. So it loses only
its subnormals in a layer, and nothing in a Mul, an Add or a Gather.

A `Workspace` is the model being edited. A `Context` gives the constants of one of its graphs, whose
`Scope` says which node makes which name. An `OnnxNode` wraps a `NodeProto`.
"""

from collections import defaultdict

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.negligible import SUBNORMAL, TINY, has_tiny, is_under
from bnfold.errors import InputError
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.steps import NORMS
from bnfold.onnx.model.scope import LAYERS, RECURRENT, OnnxNode, Scope

_ORDINARY = 1e-20
"""A tensor with no number over this is tiny throughout."""

_Place = tuple[OnnxNode, int]
"""A node, and the position of one of its inputs."""


def zero_negligible(work: Workspace) -> tuple[int, int]:
    """Apply the rule. Returns how many weights became zero, and how many nodes read them."""
    found = [
        (context, name, places)
        for context in work.contexts
        for name, places in _parameters(context).items()
        if _holds_tiny(context, name)
    ]
    # `fold` refuses a model with training_info if anything changed. Tiny weights are not worth it.
    if not found or work.model.proto.training_info:
        return 0, 0
    reads_raw_input = _before_first_layers(work)
    weights = 0
    layers: set[OnnxNode] = set()
    with work.editing() as editor:
        for context, name, places in found:
            array = context.constant(name)
            readers = [node for node, _ in places]
            limit = min(_limit(node, array, node in reads_raw_input) for node in readers)
            count = int(np.count_nonzero(is_under(array, limit)))
            if count:
                _replace(editor.graphs[context.scope], context, name, places, limit)
                weights += count
                layers.update(readers)
    return weights, len(layers)


def _holds_tiny(context: Context, name: str) -> bool:
    try:
        return any(map(has_tiny, context.constants.pieces(context.scope, name)))
    except InputError:  # a constant that cannot be read is reported only where a fold needs it
        return False


def _before_first_layers(work: Workspace) -> set[OnnxNode]:
    """The nodes that read raw input, which has passed no layer. They include the first layers."""
    found = set()
    raw: set[tuple[Scope, str]] = set()
    for context in work.contexts:
        scope = context.scope
        raw.update((scope, name) for name in scope.inputs if not context.is_constant(name))
        for node in scope.nodes:
            if raw.isdisjoint((scope.home_of(name), name) for name in node.reads()):
                continue
            found.add(node)
            has_weight = any(map(context.is_constant_or_quantized, node.inputs))
            is_layer = has_weight and node.kind in (*LAYERS, *RECURRENT)
            if not is_layer and node.kind not in ("Shape", "Size"):
                raw.update((scope, name) for name in node.outputs)
    return found


def _parameters(context: Context) -> dict[str, list[_Place]]:
    """The float32 constants that may lose numbers, each with the places where it is read."""
    found = defaultdict(list)
    for node in context.scope.nodes:
        only_makes_constants = not node.outputs or context.is_constant_or_quantized(node.outputs[0])
        if only_makes_constants or context.is_kept(node):  # --keep protects it
            continue
        for position in _parameter_positions(node):
            name = node.input(position)
            is_float32 = name and context.scope.type_of(name).dtype == TensorProto.FLOAT
            # An embedding that something else reads too stays shared, so it gets no zeroed copy.
            if is_float32 and context.is_constant(name) and not context.is_tied_embedding(name):
                found[name].append((node, position))
    return found


def _parameter_positions(node: OnnxNode) -> tuple[int, ...]:
    """The inputs that are learnt. Divisors and bounds are left out, since a zero there matters."""
    if node.kind in (*LAYERS, *RECURRENT, "Add", "Mul", "PRelu"):
        return tuple(range(len(node.inputs)))
    if node.kind == "BatchNormalization":
        # A tiny variance can become zero only if an ordinary epsilon is added to it.
        epsilon = node.attributes.get("epsilon")
        has_ordinary_epsilon = epsilon is None or epsilon.f >= _ORDINARY
        return (1, 2, 3, 4) if has_ordinary_epsilon else ()
    if node.kind in NORMS:
        return NORMS[node.kind][1]  # the positions of γ and β
    return (0,) if node.kind == "Gather" else ()


def _limit(node: OnnxNode, array: Array, reads_raw_input: bool) -> float:
    """The size under which the numbers of one of the node's parameters become zero."""
    is_ordinary = max(array.max(), -array.min()) >= _ORDINARY
    if node.kind in ("Add", "Mul", "Gather") and not is_ordinary:
        return 0
    if node.kind in LAYERS and is_ordinary and not reads_raw_input:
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
        # The old constants must stop being inputs of the model, if the exporter listed them there.
        editor.model_editor.forbid_overrides(context.scope, [node])
        editor.set_input(node, position, new)
