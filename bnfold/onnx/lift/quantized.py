"""Tell the planner how an ONNX layer's weight and bias are quantized, or why it can take no fold.

Such a tensor is a DequantizeLinear of constants, read as `Dequantized`: `step * (level - zero)`,
where ONNX calls the step a scale, and a level is an integer. A fold multiplies the step of each
output channel, so the planner needs to know which step each channel has, and the steps of an int32
bias. A negative factor *mirrors* the levels around the zero point, if they then stay in range. For
any form that a fold could not write back, these functions raise `Unliftable`, and the layer stays.
"""

import math
from functools import cache

import numpy as np
from onnx import helper

from bnfold.core.arrays import Array, is_vector
from bnfold.core.layer import Layer, Quantization
from bnfold.core.precision import Precision
from bnfold.core.reasons import Reason
from bnfold.onnx.lift.context import Context, Unliftable
from bnfold.onnx.model.dequantized import Dequantized, dequantized
from bnfold.onnx.model.quantizers import KEEPS_LEVELS
from bnfold.onnx.model.tensors import PRECISIONS

WEIGHT_TYPES = ("int8", "uint8", "int16", "uint16")


def read_quantized(context: Context, name: str, types: tuple[str, ...]) -> Dequantized | None:
    """None if the tensor is not quantized. Raises `Unliftable` if no fold can write it back."""
    stored = dequantized(context.constants, context.scope, name)
    if stored is None:
        return None
    if stored.node.get("block_size"):
        raise Unliftable(Reason.BLOCKED_STEPS)
    if stored.dtype.name not in types or _step_type(stored) not in PRECISIONS:
        raise Unliftable(Reason.QUANTIZED_FORM)
    steps = stored.steps.astype(np.float64)
    is_empty = not steps.size or not math.prod(stored.shape)
    if is_empty or not np.isfinite(steps).all() or not (steps > 0).all():
        raise Unliftable(Reason.QUANTIZED_FORM)
    # The `keep` option may protect the DequantizeLinear, or a Transpose or Cast after it.
    if any(map(context.is_kept, (stored.node, *stored.after))):
        raise Unliftable(Reason.KEPT)
    return stored


def add_quantization(
    context: Context, layer: Layer, source: str, weight_name: str, bias_name: str
) -> None:
    """Set the layer's `quantization`, if its weight is quantized. `source` is its input."""
    weight = read_quantized(context, weight_name, WEIGHT_TYPES)
    bias = read_quantized(context, bias_name, ("int32",))
    if weight is None:
        if bias is not None:
            raise Unliftable(Reason.QUANTIZED_FORM)
        return
    # Float16 steps in a float32 layer, for example, would round the folded scale too coarsely.
    for stored in filter(None, (weight, bias)):
        if any(precision.eps > layer.precision.eps for precision in _precisions(stored)):
            raise Unliftable(Reason.COARSE_STEPS)

    steps = weight.steps.astype(np.float64).ravel()
    step_of = _step_of_channel(layer, weight)
    can_mirror = cache(weight.can_mirror)
    input_step, largest_input = _input_quantizer(context, source)
    bias_steps = None
    if step_of is None:
        # The steps differ along another axis than the output channels, so a fold can only multiply
        # them all by one factor, and the planner sees them as one step. With a quantized input even
        # that is unsafe: ONNX Runtime would take them for the steps of the output channels.
        if input_step:
            raise Unliftable(Reason.SHARED_STEP)
        steps = steps.min(keepdims=True)
        step_of = np.zeros(layer.out_channels, int)
        can_mirror = cache(lambda: np.array([weight.can_mirror().all()]))
    elif input_step:
        bias_steps = input_step * steps[step_of]  # what a runtime rounds a float bias to
    if bias is not None:
        bias_steps = _stored_bias_steps(layer, bias, len(steps))
    precision = PRECISIONS[_step_type(weight)]
    layer.quantization = Quantization(
        steps, step_of, precision, can_mirror, bias_steps, largest_input
    )
    layer.window = None  # it takes no part in merges


def _stored_bias_steps(layer: Layer, bias: Dequantized, weight_steps: int) -> Array:
    """Each channel's bias step. A fold rescales it with the weight's, so it needs as many."""
    assert layer.bias is not None
    channels = layer.out_channels
    is_by_channel = bias.shape == (channels,) and is_vector(layer.bias, layer.out_axis, channels)
    has_fewer_steps = bias.steps.size == 1 and weight_steps > 1
    if not is_by_channel or bias.zeros.any() or has_fewer_steps:
        raise Unliftable(Reason.QUANTIZED_FORM)
    return np.broadcast_to(bias.steps.astype(np.float64).ravel(), channels)


def _step_type(stored: Dequantized) -> int:
    return int(helper.np_dtype_to_tensor_dtype(stored.steps.dtype))


def _precisions(stored: Dequantized) -> list[Precision]:
    """The number type of the steps, and each type that the dequantized floats pass through."""
    dtypes = [_step_type(stored), stored.node.get("output_dtype")]
    dtypes += [node.get("to") for node in stored.after]
    return [PRECISIONS[dtype] for dtype in dtypes if dtype in PRECISIONS]


def _step_of_channel(layer: Layer, weight: Dequantized) -> Array | None:
    """Which step each output channel uses. None if a channel uses several."""
    channels = np.arange(layer.out_channels)
    if weight.axis is None:
        return np.zeros_like(channels)
    axis = weight.order.index(weight.axis)  # the axis of the steps, after any Transpose
    output_axis = 1 if layer.inputs_first else 0  # (in, out, ...) as in ConvTranspose, or (out, in)
    if axis == output_axis:
        # The groups of a ConvTranspose share their columns.
        return channels % layer.weight_shape[axis]
    # In a depthwise ConvTranspose, each output channel has one input channel, and takes its step.
    is_depthwise = layer.inputs_first and axis == 0 and layer.groups == layer.in_channels
    return channels // layer.weight_shape[1] if is_depthwise else None


def _input_quantizer(context: Context, source: str) -> tuple[float | None, float]:
    """The input's step and a bound on its values, or (None, inf) unless it has one known step."""
    node = context.scope.producers.get(source)
    while node is not None and node.kind in KEEPS_LEVELS:  # such as Reshape or MaxPool
        node = context.scope.producers.get(node.input(0))
    if node is None or node.kind != "DequantizeLinear":
        return None, math.inf
    steps = context.optional(node.input(1))
    if steps is None or steps.size != 1:
        return None, math.inf
    step = abs(float(steps.item()))
    dtype = context.scope.type_of(node.inputs[0]).dtype
    bits = 8 * helper.tensor_dtype_to_np_dtype(dtype).itemsize if dtype else 32
    return step, step * 2**bits
