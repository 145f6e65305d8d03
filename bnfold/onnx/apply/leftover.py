"""Spell the BatchNorms that stay with operators that every accelerator has."""

from bnfold.core.arrays import is_vector
from bnfold.core.numerics import check_range
from bnfold.core.ops import Affine, Role
from bnfold.core.plan import Kept, Plan
from bnfold.core.precision import FLOAT64
from bnfold.core.reasons import Blocked
from bnfold.onnx.apply import emit
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.model.quantizers import between_quantizers
from bnfold.options import Leftover


def rewrite_leftovers(editor: GraphEditor, plan: Plan, form: Leftover) -> list[Kept]:
    """Rewrite the kept BatchNorms in `form`, and return those rewritten. Call it before applying the plan."""
    done = []
    between = between_quantizers(editor.scope, editor.owner.constants) if form == "conv" else ()
    for kept in plan.kept if form != "keep" and editor.owner.model.opset >= 7 else ():
        node = kept.calls[0]
        op = node.op
        shape = node.inputs[0].shape or ()
        if kept.role is not Role.BATCH_NORM or not isinstance(op, Affine):
            continue
        try:
            check_range(node, op)
        except Blocked:
            continue
        done.append(kept)
        channels = op.channels[1] if op.channels else shape[1] if len(shape) > 2 else None
        spatial = len(shape) - 2
        # Conv needs its channels second and an axis after them, and has no float64 kernel. The rest become Mul and Add.
        as_conv = form == "conv" and spatial > 0 and node.inputs[0].precision is not FLOAT64
        # A runtime would round the weight of a Conv between two quantizers.
        as_conv = as_conv and node.source[0] not in between
        if as_conv and isinstance(channels, int) and _is_per_channel(op, -1 - spatial, channels):
            new = [emit.depthwise_conv(editor, node, op, channels, spatial)]
        elif op.operators is None:
            new = emit.multiply_add(editor, node, op)
        else:
            continue
        editor.owner.rely_on(editor.scope, node.source)
        editor.replace(node.source, new)
        plan.edited.pop(node, None)
        plan.blame[node.outputs[0]] = node.name
    return done


def _is_per_channel(op: Affine, axis: int, channels: int) -> bool:
    return is_vector(op.scale, axis, channels) and is_vector(op.shift, axis, channels)
