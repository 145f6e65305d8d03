"""Translate each ONNX node with weights to a `Layer`, into which a BatchNorm can be folded.

These are Conv, ConvTranspose, Gemm, MatMul, the recurrent layers, and a Gather from an embedding
table. A `Layer` reads its weight only when it is needed. It records:

- `in_axis` and `out_axis`: the channel axes of its input and output, counted from the end;
- `inputs_first`: whether the weight is stored as (in, out), and not as (out, in);
- `window`: its strides, dilations and pads, or None if it must not merge with other layers;
- `reads_zero_padding`: if set, no shift of its input can go into its bias, as borders would differ;
- `form`: a recurrent layer takes a fold only on its input, and an embedding only on its output.

To *lift* is to translate in this way. A rule returns a `Lifted` where it must also say which
tensors and ONNX nodes the layer covers. It raises `Unliftable` for a node that must stay as it is,
and `Malformed` for one that breaks the ONNX specification. The `Context` knows shapes and
constants. A *quantized* weight is a DequantizeLinear of constants, and does not count as constant.
"""

from functools import partial

import numpy as np

from bnfold.core.arrays import Array, along, is_vector, size_on
from bnfold.core.layer import BiasSlot, Form, Layer, Window
from bnfold.core.reasons import Reason
from bnfold.onnx.lift import windows
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.quantized import WEIGHT_TYPES, add_quantization, read_quantized
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode, added_after
from bnfold.onnx.model.tensors import PRECISIONS

_NO_SPATIAL_AXES = Window((), (), (), ())


def _layer_with(context: Context, weight: str) -> Layer:
    """A layer with the named weight and no bias. The caller fills in the rest."""
    dtype, shape = context.scope.type_of(weight)
    quantized = read_quantized(context, weight, WEIGHT_TYPES)
    if quantized and dtype in PRECISIONS:  # the float types that bnfold folds
        sizes = tuple(quantized.shape[axis] for axis in quantized.order)  # after any Transpose
        return Layer(quantized.floats, weight_shape=sizes, bias=None, precision=PRECISIONS[dtype])
    context.require_constants(weight)
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    if sizes != shape:  # shape inference did not find them all, so read the weight
        sizes = context.constant(weight).shape
    if dtype not in PRECISIONS or 0 in sizes:
        raise Unliftable(Reason.NO_RULE if dtype else Reason.UNKNOWN_SHAPE)
    # A fold into a tied weight would have to copy what is often the model's largest tensor.
    if context.is_tied_embedding(weight):
        raise Unliftable(Reason.SHARED)
    read_weight = partial(context.constant, weight)
    return Layer(read_weight, weight_shape=sizes, bias=None, precision=PRECISIONS[dtype])


def _bias(context: Context, name: str) -> Array | None:
    if not name:  # `node.input` gives "" for an optional input that is left out
        return None
    quantized = read_quantized(context, name, ("int32",))
    return quantized.floats() if quantized else context.constant(name).astype(np.float64)


def lift_conv(context: Context, node: OnnxNode) -> Layer:
    """Lift a Conv or a ConvTranspose."""
    layer = _layer_with(context, node.inputs[1])
    bias = _bias(context, node.input(2))
    shape = layer.weight_shape
    layer.groups = node.get("group", 1)
    if len(shape) < 3 or layer.groups < 1 or shape[0] % layer.groups:
        raise Malformed(f"a weight of shape {list(shape)} does not suit group={layer.groups}")
    layer.in_axis = layer.out_axis = 1 - len(shape)
    if node.kind == "ConvTranspose":
        layer.inputs_first = True
        layer.window = windows.transposed_window(node, shape[2:])
        layer.reads_zero_padding = windows.leaves_gaps(node, shape[2:])
    else:
        window = windows.sliding_window(context, node, shape[2:])  # None if its pads are not known
        layer.window = window
        layer.reads_zero_padding = window is None or any(window.pads_begin + window.pads_end)
    if bias is not None:
        if bias.shape != (layer.out_channels,):
            raise Malformed(f"its bias has shape {list(bias.shape)}, not [{layer.out_channels}]")
        layer.bias = along(bias, layer.out_axis)
    add_quantization(context, layer, node.inputs[0], node.inputs[1], node.input(2))
    return layer


def _product(context: Context, node: OnnxNode) -> tuple[Layer, str, str]:
    """The layer for `A @ B`, with the names of its input and its weight. Either may be first."""
    transposes_a = bool(node.get("transA", 0))
    transposes_b = bool(node.get("transB", 0))
    a_is_stored, b_is_stored = map(context.is_constant_or_quantized, node.inputs[:2])
    if a_is_stored and not b_is_stored:  # W @ x
        weight, source = node.inputs[:2]
        layer = _layer_with(context, weight)
        layer.inputs_first = transposes_a
        layer.in_axis = -1 if transposes_b else -2
        layer.out_axis = -2
    else:  # x @ W
        source, weight = node.inputs[:2]
        layer = _layer_with(context, weight)
        layer.inputs_first = not transposes_b
        layer.in_axis = -2 if transposes_a else -1
        layer.window = None if transposes_a else _NO_SPATIAL_AXES
    # A vector has no axis -2. A MatMul accepts one as its input, and so does a Gemm from opset 29.
    needs_rank = layer.in_axis == -2 and (node.kind == "MatMul" or context.opset >= 29)
    if len(layer.weight_shape) != 2 or (needs_rank and context.rank(source) < 2):
        raise Unliftable
    return layer, source, weight


def lift_gemm(context: Context, node: OnnxNode) -> Lifted:
    """Lift `alpha * A @ B + beta * C`."""
    layer, source, weight = _product(context, node)
    layer.gain = node.get("alpha", 1.0)
    bias = _bias(context, node.input(2))
    if bias is not None:
        beta = node.get("beta", 1.0)
        # A fold multiplies beta into the bias, and removes the attribute. That is unsafe for a
        # quantized bias, since the quantizer may have worked beta into its scale.
        if beta != 1 and not context.is_constant(node.inputs[2]):
            raise Unliftable(Reason.QUANTIZED_FORM)
        outputs = layer.out_channels
        if size_on(bias, layer.out_axis) not in (1, outputs):
            raise Malformed(f"its bias has shape {list(bias.shape)}, for {outputs} outputs")
        layer.bias = beta * bias if beta else np.zeros(())
    add_quantization(context, layer, source, weight, node.input(2))
    return Lifted(layer, inputs=[source], outputs=node.outputs, nodes=[node])


def lift_matmul(context: Context, node: OnnxNode) -> Lifted:
    """Lift a MatMul, together with the Add after it if that is a bias."""
    layer, source, weight = _product(context, node)
    layer.bias_slot = BiasSlot.NEEDS_ADD  # MatMul has no bias input, so a new bias costs an Add
    nodes = [node]
    bias_name = ""
    after = added_after(context.scope, node)  # any Identity nodes, and then the Add
    if after and not any(map(context.is_kept, after)):  # unless `--keep` names one of them
        first, second = after[-1].inputs
        operand = first if context.is_constant_or_quantized(first) else second
        has_quantized_weight = not context.is_constant(weight)
        if has_quantized_weight and context.is_constant_or_quantized(operand):
            bias = _bias(context, operand)
        else:
            bias = context.optional(operand)  # None unless it is a constant
        # A bias has one number, or one for each channel, and adds no axis to the result.
        rank = len(context.shape(node.outputs[0]) or ()) or 1
        axis = layer.out_axis
        if bias is not None and bias.ndim <= rank and is_vector(bias, axis, layer.out_channels):
            layer.bias = along(bias.astype(np.float64), axis)
            bias_name = operand
            nodes += after
    add_quantization(context, layer, source, weight, bias_name)
    return Lifted(layer, inputs=[source], outputs=nodes[-1].outputs, nodes=nodes)


def lift_recurrent(context: Context, node: OnnxNode) -> Lifted:
    """Lift an LSTM, GRU or RNN as the product `X @ W.T + Wb`, from which every gate starts.

    W has a matrix for each direction, and the layer stacks them. The input B holds Wb, and then the
    bias of the state.
    """
    context.require_constants(node.inputs[1], node.input(3))
    layer = _layer_with(context, node.inputs[1])
    bias = _bias(context, node.input(3))
    shape = layer.weight_shape
    directions = 2 if node.get("direction") == "bidirectional" else 1
    if len(shape) != 3 or shape[0] != directions:
        raise Malformed(f"a weight of shape {list(shape)} does not suit its direction")
    if bias is not None and bias.shape != (shape[0], 2 * shape[1]):
        raise Malformed(f"its bias has shape {list(bias.shape)}, not {[shape[0], 2 * shape[1]]}")
    layer.form = Form.RECURRENT
    layer.weight_shape = shape[0] * shape[1], shape[2]
    layer.read_weight = lambda: context.constant(node.inputs[1]).reshape(-1, shape[2])
    if bias is not None:
        layer.bias = bias[:, : shape[1]].ravel()
    outputs = list(filter(None, node.outputs))
    return Lifted(layer, inputs=node.inputs[:1], outputs=outputs, nodes=[node])


def lift_table(context: Context, node: OnnxNode) -> Lifted:
    """Lift a Gather of rows from a constant, which is an embedding. Its input is the indices."""
    layer = _layer_with(context, node.inputs[0])
    if len(layer.weight_shape) != 2 or node.get("axis", 0) not in (0, -2):
        raise Unliftable
    layer.inputs_first = True
    layer.form = Form.EMBEDDING
    return Lifted(layer, inputs=node.inputs[1:], outputs=node.outputs, nodes=[node])
