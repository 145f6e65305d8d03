"""Rewrite the ONNX BatchNorms that could not be folded, using operators that every accelerator has.

    BatchNormalization    becomes    Mul → Add    or    a depthwise 1×1 Conv

This serves the `leftover` option. The `Plan`, the planner's list of edits, has each such BatchNorm
as `Kept`, with its node in the core's graph and its `Affine`, `scale * x + shift`. The node's
`source` lists the ONNX nodes behind it: a BatchNormalization, or the same written as arithmetic.
"""

from onnx import NodeProto

from bnfold.core.arrays import is_vector, to_vector
from bnfold.core.graph import Node
from bnfold.core.ops import Affine
from bnfold.core.plan import Kept, Plan
from bnfold.core.precision import FLOAT64
from bnfold.onnx.apply import emit
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.model.quantizers import between_quantizers
from bnfold.onnx.model.tensors import onnx_type
from bnfold.options import Leftover

FIRST_OPSET = 7
"""Before it, Mul and Add do not broadcast as they do today."""


def rewrite_leftovers(editor: GraphEditor, plan: Plan, form: Leftover) -> list[Kept]:
    """Rewrite the kept BatchNorms in `form`, and return them. Call it before applying the plan."""
    if form == "keep" or editor.model_editor.model.opset < FIRST_OPSET:
        return []
    between = between_quantizers(editor.scope, editor.model_editor.constants)
    done = []
    for kept in plan.kept:
        node = kept.calls[0]
        op = kept.affine
        if op is None:  # it is no fixed scale and shift, or they do not fit its type
            continue
        done.append(kept)
        channels = _channels_as_conv(node, op)
        # A runtime would round the weight of a Conv between two quantizers.
        if form == "conv" and channels and node.source[0] not in between:
            new = [_depthwise_conv(editor, node, op, channels)]
        elif op.operators is None:  # it is a BatchNormalization node
            new = emit.multiply_add(editor, node, op)
        else:
            continue  # it is plain arithmetic already
        # The old constants are built into the new ones, so a caller may no longer feed others.
        editor.model_editor.forbid_overrides(editor.scope, node.source)
        editor.replace(node.source, new)
        plan.edited.pop(node, None)  # the new nodes include any folds into it
        plan.recomputed[node.outputs[0]] = node.name  # so that verification checks it
    return done


def _channels_as_conv(node: Node, op: Affine) -> int | None:
    """The number of channels, if a depthwise Conv can compute the affine.

    A Conv needs its channels second and an axis after them. ONNX Runtime has none for float64.
    """
    source = node.inputs[0]
    rank = len(source.shape or ())
    if rank < 3 or source.precision is FLOAT64:
        return None
    channels = op.channels[1] if op.channels else source.size_on(1 - rank)  # (axis, count)
    if channels and all(is_vector(part, 1 - rank, channels) for part in (op.scale, op.shift)):
        return channels
    return None


def _depthwise_conv(editor: GraphEditor, node: Node, op: Affine, channels: int) -> NodeProto:
    source = node.inputs[0]
    result = node.outputs[0].name
    dtype = onnx_type(node.outputs[0].precision)
    kernel = [1] * (len(source.shape or ()) - 2)
    weight = to_vector(op.scale, channels).reshape(channels, 1, *kernel)
    inputs = [source.name, editor.array(f"{result}_factor", dtype, weight)]
    inputs.append(editor.array(f"{result}_shift", dtype, to_vector(op.shift, channels)))
    name = node.source[0].proto.name
    return editor.new_node("Conv", inputs, result, name, group=channels, kernel_shape=kernel)
