"""Write a quantized ONNX layer's new weight and bias, in the form that they had.

`Dequantized` describes the old tensor, `step * (level - zero)`: ONNX calls the step a scale, and a
level is an integer. Folding a BatchNorm multiplies a channel by some `a`, so its step becomes
`|a| * step`. Where `a` is negative the levels are mirrored, which negates `level - zero`. Where it
is 0 they become the zero point. `step_factors` gives each step's `a`. Each tensor gets a new
DequantizeLinear, since the old one may be shared. `reader` is the node that will read the result.
"""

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
    """The name of the edited weight, or None if it is unchanged. It is stored as integers."""
    factors = np.broadcast_to(step_factors(layer), stored.steps.size)
    if (factors == 1).all():
        return None
    # Each level becomes sign * level + offset: mirrored, or the zero point, or the same.
    zeros = stored.zeros.astype(np.int64).ravel()
    signs = np.sign(factors).astype(np.int64)
    # A level q mirrors to `mirror_sum - q`. With one zero point for all, that sum is twice it.
    offsets = np.select([signs < 0, signs == 0], [stored.mirror_sum, zeros], 0)

    def new_levels(dtype: Any) -> Array:
        # `laid_out` shapes one number for each step so that it broadcasts to the levels.
        levels = stored.laid_out(signs) * stored.levels() + stored.laid_out(offsets)
        return np.asarray(levels).astype(dtype)

    writer = _Writer(editor, reader, stored)
    levels = stored.node.inputs[0]
    # Reuse the old levels if none changes and they are an initializer, not computed by a node.
    if not (signs > 0).all() or levels not in editor.scope.initializers:
        levels = writer.levels(new_levels)
    if stored.keeps_clip:  # the old levels went through a Clip that suits the new ones too
        levels = writer.clip(levels)
    steps = stored.steps.astype(np.float64).ravel() * np.where(factors, np.abs(factors), 1)
    return writer.dequantize(levels, steps, signs * zeros + offsets)


def new_bias(
    editor: GraphEditor, reader: OnnxNode, layer: Layer, stored: Dequantized
) -> tuple[str, float]:
    """The name of the edited int32 bias, and the most that rounding it moves a channel."""
    steps = bias_steps(layer, step_factors(layer))
    bias = layer.new_bias(np.float64)
    assert steps is not None and bias is not None
    steps = steps.astype(stored.steps.dtype).astype(np.float64)  # as they will be stored
    levels = np.rint(bias.ravel() / steps)
    writer = _Writer(editor, reader, stored)
    name = writer.dequantize(writer.levels(levels.astype), steps[: stored.steps.size], stored.zeros)
    return name, float(np.abs(levels * steps - bias.ravel()).max())


class _Writer:
    """Adds copies of the nodes of `stored` before `reader`. Each method returns a tensor's name."""

    def __init__(self, editor: GraphEditor, reader: OnnxNode, stored: Dequantized) -> None:
        self._editor = editor
        self._reader = reader
        self._stored = stored
        self._stem = stored.node.outputs[0]

    def levels(self, compute: Callable[[Any], Array]) -> str:
        dtype = helper.np_dtype_to_tensor_dtype(self._stored.dtype)
        return self._editor.constant(f"{self._stem}_levels", dtype, self._stored.shape, compute)

    def clip(self, levels: str) -> str:
        """Repeat the Clip by which an exporter states a narrow range."""
        scalar = np.zeros((), self._stored.dtype)
        bounds = [self._constant("bound", np.array(each), scalar) for each in self._stored.range]
        return self._node("Clip", [levels, *bounds])

    def dequantize(self, levels: str, steps: Array, zeros: Array) -> str:
        stored = self._stored
        operands = [levels, self._constant("step", steps, stored.steps)]
        if stored.node.input(2):
            operands.append(self._constant("zero", zeros, stored.zeros))
        name = self._node("DequantizeLinear", operands, stored.node)
        for node in stored.after:  # any Transpose or Cast between it and the layer
            if node.kind != "Identity":
                name = self._node(node.kind, [name], node)
        return name

    def _constant(self, suffix: str, array: Array, like: Array) -> str:
        dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
        return self._editor.array(f"{self._stem}_{suffix}", dtype, array.reshape(like.shape))

    def _node(self, kind: str, inputs: list[str], like: OnnxNode | None = None) -> str:
        result = self._editor.unique_name(f"{self._stem}_folded")
        node = self._editor.new_node(
            kind, inputs, result, self._editor.unique_name(f"{result}_{kind}")
        )
        self._editor.insert_before(self._reader, node)
        if like:
            node.attribute.extend(like.proto.attribute)
        return result
