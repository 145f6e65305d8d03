"""Write a quantized layer's new weight and bias, in the form that they had."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from bnfold.core.arrays import Array
from bnfold.core.layer import Layer
from bnfold.core.quantized import bias_steps, step_factors
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.model.dequantized import Dequantized
from bnfold.onnx.model.scope import OnnxNode


def new_weight(
    editor: GraphEditor, reader: OnnxNode, layer: Layer, stored: Dequantized
) -> str | None:
    """The name of the edited weight, or None if it stays as it is. It is stored as integers, whatever it was."""
    factors = np.broadcast_to(step_factors(layer), stored.steps.size)
    if (factors == 1).all():
        return None
    zeros = stored.zeros.astype(np.int64).ravel()
    signs = np.sign(factors).astype(np.int64)
    # Each level becomes sign * level + offset.
    offsets = np.select([signs < 0, signs == 0], [stored.mirror_sum, zeros], 0)

    def levels(dtype: Any) -> Array:
        return np.asarray(
            stored.laid_out(signs) * stored.levels() + stored.laid_out(offsets)
        ).astype(dtype)

    steps = stored.steps.astype(np.float64).ravel() * np.where(factors, np.abs(factors), 1)
    is_reused = (signs > 0).all() and stored.node.inputs[0] in editor.scope.initializers
    return _dequantize(
        editor, reader, stored, None if is_reused else levels, steps, signs * zeros + offsets
    )


def new_bias(
    editor: GraphEditor, reader: OnnxNode, layer: Layer, stored: Dequantized
) -> tuple[str, float]:
    """The name of the edited int32 bias, and the most that rounding it moves a channel."""
    steps, bias = bias_steps(layer, step_factors(layer)), layer.new_bias(np.float64)
    assert steps is not None and bias is not None
    steps, bias = steps.astype(stored.steps.dtype).astype(np.float64), bias.ravel()
    levels = np.rint(bias / steps)
    name = _dequantize(
        editor, reader, stored, levels.astype, steps[: stored.steps.size], stored.zeros, clip=False
    )
    return name, float(np.abs(levels * steps - bias).max())


def _dequantize(
    editor: GraphEditor,
    reader: OnnxNode,
    stored: Dequantized,
    levels: Callable[[Any], Array] | None,
    steps: Array,
    zeros: Array,
    clip: bool = True,
) -> str:
    """Add a copy of `stored`'s nodes before `reader`, with new numbers. Without `levels`, the old ones serve."""
    stem, dtype = stored.node.outputs[0], helper.np_dtype_to_tensor_dtype(stored.dtype)

    def small(name: str, array: Array, like: Array) -> str:
        kind = helper.np_dtype_to_tensor_dtype(like.dtype)
        return editor.constant(f"{stem}_{name}", kind, like.shape, array.astype)

    def node(kind: str, inputs: list[str], like: OnnxNode | None = None) -> str:
        result = editor.fresh(f"{stem}_folded")
        editor.insert_weight_node(reader, kind, inputs, result).attribute.extend(
            like.proto.attribute if like else ()
        )
        return result

    name = (
        editor.constant(f"{stem}_levels", dtype, stored.shape, levels)
        if levels
        else stored.node.inputs[0]
    )
    if clip and stored.keeps_clip:
        scalar = np.zeros((), stored.dtype)
        name = node(
            "Clip", [name, *(small("bound", np.array(bound), scalar) for bound in stored.range)]
        )
    operands = [name, small("step", steps, stored.steps)]
    operands += [small("zero", zeros, stored.zeros)] if stored.node.input(2) else []
    name = node("DequantizeLinear", operands, stored.node)
    for step in (step for step in stored.after if step.kind != "Identity"):
        name = node(step.kind, [name], step)
    return name
