"""Lift the layers with weights: convolutions, products, recurrent layers and embedding tables."""

from functools import partial
from typing import Any

import numpy as np

from bnfold.core.arrays import Array, along, is_vector, size_on
from bnfold.core.layer import BiasSlot, Form, Layer, Window
from bnfold.core.reasons import Reason
from bnfold.onnx.lift import windows
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.quantized import WEIGHT_TYPES, read_quantized, with_grid
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode, added_after
from bnfold.onnx.model.tensors import PRECISIONS

_NO_SPATIAL_AXES = Window((), (), (), ())


def _weight(context: Context, name: str) -> dict[str, Any]:
    """The fields of a `Layer` that describe its weight. That is not read if its type is known."""
    dtype, shape = context.scope.type_of(name)
    stored = read_quantized(context, name, WEIGHT_TYPES)
    if stored and dtype in PRECISIONS:
        shape = tuple(stored.shape[axis] for axis in stored.order)
        return {"read_weight": stored.floats, "weight_shape": shape, "precision": PRECISIONS[dtype]}
    context.require_constants(name)
    if shape is None or not all(isinstance(size, int) for size in shape):
        shape = context.constant(name).shape
    if dtype not in PRECISIONS or 0 in shape:
        raise Unliftable(Reason.NO_RULE if dtype else Reason.UNKNOWN_SHAPE)
    if context.is_tied(name):  # a fold would have to copy what is often the largest tensor
        raise Unliftable(Reason.SHARED)
    return {
        "read_weight": partial(context.constant, name),
        "weight_shape": shape,
        "precision": PRECISIONS[dtype],
    }


def _bias(context: Context, name: str) -> Array | None:
    if not name:
        return None
    stored = read_quantized(context, name, ("int32",))
    if stored:
        return stored.floats()
    return context.constant(name).astype(np.float64)


def lift_conv(context: Context, node: OnnxNode) -> Lifted:
    """Lift a Conv or a ConvTranspose."""
    weight = _weight(context, node.inputs[1])
    bias = _bias(context, node.input(2))
    shape = weight["weight_shape"]
    groups = node.get("group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        raise Malformed(f"a weight of shape {list(shape)} does not suit group={groups}")
    axis = 1 - len(shape)
    layer = Layer(**weight, bias=None, groups=groups, in_axis=axis, out_axis=axis)
    if node.kind == "ConvTranspose":
        layer.inputs_first = True
        layer.window = windows.transposed_window(node, shape[2:])
        layer.sees_zeros = windows.leaves_gaps(node, shape[2:])
    else:
        window = windows.sliding_window(context, node, shape[2:])
        layer.window = window
        layer.sees_zeros = window is None or any(window.pads_begin + window.pads_end)
    if bias is not None:
        if bias.shape != (layer.out_channels,):
            raise Malformed(f"its bias has shape {list(bias.shape)}, not [{layer.out_channels}]")
        layer.bias = along(bias, axis)
    layer = with_grid(context, layer, node.inputs[0], node.inputs[1], node.input(2))
    return Lifted(layer, node.inputs[:1], node.outputs, [node])


def _is_weight_on_left(context: Context, node: OnnxNode) -> bool:
    return context.is_fixed(node.inputs[0]) and not context.is_fixed(node.inputs[1])


def lift_gemm(context: Context, node: OnnxNode) -> Lifted:
    """Lift `alpha * A @ B + beta * C`, where A or B is the weight and each may be transposed."""
    flips_a = bool(node.get("transA", 0))
    flips_b = bool(node.get("transB", 0))
    if _is_weight_on_left(context, node):
        weight_name, source = node.inputs[:2]
        layer = Layer(**_weight(context, weight_name), bias=None, inputs_first=flips_a, out_axis=-2)
        layer.in_axis = -1 if flips_b else -2
    else:
        source, weight_name = node.inputs[:2]
        layer = Layer(**_weight(context, weight_name), bias=None, inputs_first=not flips_b)
        if flips_a:
            layer.in_axis = -2
        else:
            layer.window = _NO_SPATIAL_AXES
    layer.gain = node.get("alpha", 1.0)
    bias = _bias(context, node.input(2))
    may_be_vector = flips_a and context.opset >= 29 and context.rank(node.inputs[0]) < 2
    if len(layer.weight_shape) != 2 or may_be_vector:
        raise Unliftable
    if bias is not None:
        beta = node.get("beta", 1.0)
        # The step of an int32 bias may hold beta, which a fold drops.
        if beta != 1 and not context.is_constant(node.inputs[2]):
            raise Unliftable(Reason.QUANTIZED_FORM)
        outputs = layer.out_channels
        if size_on(bias, layer.out_axis) not in (1, outputs):
            raise Malformed(f"its bias has shape {list(bias.shape)}, for {outputs} outputs")
        layer.bias = beta * bias if beta else np.zeros(())
    layer = with_grid(context, layer, source, weight_name, node.input(2))
    return Lifted(layer, [source], node.outputs, [node])


def lift_matmul(context: Context, node: OnnxNode) -> Lifted:
    """Lift a MatMul, together with the Add after it if that is a bias."""
    is_on_left = _is_weight_on_left(context, node)
    source, weight_name = node.inputs[::-1] if is_on_left else node.inputs
    layer = Layer(**_weight(context, weight_name), bias=None, bias_slot=BiasSlot.OPERATOR)
    if len(layer.weight_shape) != 2 or (is_on_left and context.rank(source) < 2):
        raise Unliftable
    if is_on_left:
        layer.in_axis = layer.out_axis = -2
    else:
        layer.inputs_first = True
        layer.window = _NO_SPATIAL_AXES
    nodes = [node]
    bias_name = ""
    after = added_after(context.scope, node)
    if after and not any(map(context.is_kept, after)):
        *_, product, add = node, *after
        operand = add.inputs[add.inputs[0] == product.outputs[0]]
        if context.is_fixed(operand) and not context.is_constant(weight_name):  # quantized
            bias = _bias(context, operand)
        else:
            bias = context.optional(operand)
        rank = len(context.shape(node.outputs[0]) or (None,))
        axis = layer.out_axis
        if bias is not None and bias.ndim <= rank and is_vector(bias, axis, layer.out_channels):
            layer.bias = along(bias.astype(np.float64), axis)
            bias_name = operand
            nodes += after
    layer = with_grid(context, layer, source, weight_name, bias_name)
    return Lifted(layer, [source], nodes[-1].outputs, nodes)


def lift_recurrent(context: Context, node: OnnxNode) -> Lifted:
    """Lift an LSTM, GRU or RNN as the product `X @ W.T + Wb`, from which every gate starts.

    The input B holds Wb, and then the bias of the state.
    """
    context.require_constants(node.inputs[1], node.input(3))
    weight = _weight(context, node.inputs[1])
    bias = _bias(context, node.input(3))
    shape = weight["weight_shape"]
    if len(shape) != 3 or shape[0] != 1 + (node.get("direction") == "bidirectional"):
        raise Malformed(f"a weight of shape {list(shape)} does not suit its direction")
    if bias is not None and bias.shape != (shape[0], 2 * shape[1]):
        raise Malformed(f"its bias has shape {list(bias.shape)}, not {[shape[0], 2 * shape[1]]}")
    weight["weight_shape"] = shape[0] * shape[1], shape[2]
    weight["read_weight"] = lambda: context.constant(node.inputs[1]).reshape(-1, shape[2])
    layer = Layer(**weight, bias=None, form=Form.RECURRENT)
    if bias is not None:
        layer.bias = bias[:, : shape[1]].ravel()
    return Lifted(layer, node.inputs[:1], list(filter(None, node.outputs)), [node])


def lift_table(context: Context, node: OnnxNode) -> Lifted:
    """Lift a Gather from a constant."""
    context.require_constants(node.inputs[0])
    weight = _weight(context, node.inputs[0])
    if len(weight["weight_shape"]) != 2 or node.get("axis", 0) not in (0, -2):
        raise Unliftable
    layer = Layer(**weight, bias=None, inputs_first=True, form=Form.TABLE)
    return Lifted(layer, node.inputs[1:], node.outputs, [node])
