"""Lift the layers with weights: convolutions, matrix products, recurrent layers and embedding tables."""

from functools import partial
from typing import Any

import numpy as np

from bnfold.core.arrays import Array, along, is_vector, size_on
from bnfold.core.layer import BiasSlot, Form, Layer, Window
from bnfold.core.reasons import Reason
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.quantized import WEIGHT_TYPES, read_quantized, with_grid
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode, added_after
from bnfold.onnx.model.tensors import PRECISIONS


def _weight(context: Context, name: str) -> dict[str, Any]:
    """The fields of a `Layer` that describe its weight, which is not read here if its type is known."""
    dtype, shape = context.scope.type_of(name)
    if (stored := read_quantized(context, name, WEIGHT_TYPES)) and dtype in PRECISIONS:
        shape = tuple(stored.shape[axis] for axis in stored.order)
        return {"read_weight": stored.floats, "weight_shape": shape, "precision": PRECISIONS[dtype]}
    context.require_constants(name)
    if shape is None or not all(isinstance(size, int) for size in shape):
        shape = context.constant(name).shape
    if dtype not in PRECISIONS or 0 in shape:
        raise Unliftable(Reason.NO_RULE if dtype else Reason.UNKNOWN_SHAPE)
    if context.is_tied(
        name
    ):  # a fold would need its own copy of what is often the model's largest tensor
        raise Unliftable(Reason.SHARED)
    return {
        "read_weight": partial(context.constant, name),
        "weight_shape": shape,
        "precision": PRECISIONS[dtype],
    }


def _bias(context: Context, name: str) -> Array | None:
    if stored := read_quantized(context, name, ("int32",)):
        return stored.floats()
    return context.constant(name).astype(np.float64) if name else None


def lift_conv(context: Context, node: OnnxNode) -> Lifted:
    weight = _weight(context, node.inputs[1])
    bias = _bias(context, node.input(2))
    shape = weight["weight_shape"]
    groups = node.get("group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        raise Malformed(f"a weight of shape {list(shape)} does not suit {groups} group(s)")
    axis = 1 - len(shape)
    transposed = node.kind == "ConvTranspose"
    kernel = shape[2:]
    window = (
        _transposed_window(node, kernel) if transposed else sliding_window(context, node, kernel)
    )
    layer = Layer(
        **weight,
        bias=None if bias is None else along(bias, axis),
        inputs_first=transposed,
        groups=groups,
        in_axis=axis,
        out_axis=axis,
        sees_zeros=_leaves_gaps(node, shape[2:])
        if transposed
        else window is None or any(window.pads_begin + window.pads_end),
        window=window,
    )
    if bias is not None and bias.shape != (layer.out_channels,):
        raise Malformed(f"its bias has shape {list(bias.shape)}, not [{layer.out_channels}]")
    layer = with_grid(context, layer, node.inputs[0], node.inputs[1], node.input(2))
    return Lifted(layer, node.inputs[:1], node.outputs, [node])


def _leaves_gaps(node: OnnxNode, kernel: tuple[int, ...]) -> bool:
    """Whether a ConvTranspose's outputs sum different weights from place to place. Only a pointwise one's do not."""
    sized_by_hand = any(node.get("output_padding", ())) or "output_shape" in node.attributes
    return sized_by_hand or any(size != 1 for size in (*kernel, *node.get("strides", ())))


def _transposed_window(node: OnnxNode, kernel: tuple[int, ...]) -> Window | None:
    """How a ConvTranspose slides and crops. None if the runtime works that out from sizes."""
    rank = len(kernel)
    if "output_shape" in node.attributes or node.get("auto_pad", "NOTSET") not in ("NOTSET", ""):
        return None
    strides = tuple(node.get("strides") or (1,) * rank)
    dilations = tuple(node.get("dilations") or (1,) * rank)
    pads = node.get("pads") or [0] * 2 * rank
    extra = node.get("output_padding") or [0] * rank
    if (len(strides), len(dilations), len(pads), len(extra)) != (rank, rank, 2 * rank, rank):
        return None
    if min(*strides, *dilations) < 1 or min(*pads, *extra) < 0:
        return None
    ends = tuple(end - more for end, more in zip(pads[rank:], extra, strict=True))
    return Window(strides, dilations, tuple(pads[:rank]), ends)


def sliding_window(context: Context, node: OnnxNode, kernel: tuple[int, ...]) -> Window | None:
    """How a Conv or pool slides and pads. None if the padding is negative or depends on an unknown size."""
    rank = len(kernel)
    mode = node.get("auto_pad", "NOTSET")
    strides, dilations = (tuple(node.get(name) or (1,) * rank) for name in ("strides", "dilations"))
    pads = (node.get("pads") if mode in ("NOTSET", "") else None) or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank) or min(
        *strides, *dilations
    ) < 1:
        raise Malformed("its strides, dilations or pads do not suit its weight")
    if mode.startswith("SAME"):
        sizes = ((context.has_exact_sizes and context.shape(node.inputs[0])) or (None,) * rank)[
            -rank:
        ]
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            reach = (kernel[axis] - 1) * dilations[axis]
            # With a stride far over the kernel, ONNX Runtime pads by a negative amount where the spec says none.
            if stride > reach + 2 or (reach and stride > 1 and not isinstance(size, int)):
                return None
            total = max(reach - ((size - 1) % stride if isinstance(size, int) else 0), 0)
            pads[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads[axis + rank] = total - pads[axis]
    return (
        None
        if min(pads) < 0
        else Window(strides, dilations, tuple(pads[:rank]), tuple(pads[rank:]))
    )


_POINTWISE = Window((), (), (), ())


def _weight_side(context: Context, node: OnnxNode) -> int:
    """Which of a product's two inputs is the weight."""
    return 0 if context.is_fixed(node.inputs[0]) and not context.is_fixed(node.inputs[1]) else 1


def lift_gemm(context: Context, node: OnnxNode) -> Lifted:
    side = _weight_side(context, node)
    weight = _weight(context, node.inputs[side])
    bias = _bias(context, node.input(2))
    transposed = [bool(node.get(name, 0)) for name in ("transA", "transB")]
    if len(weight["weight_shape"]) != 2 or (
        transposed[0] and context.opset >= 29 and context.rank(node.inputs[0]) < 2
    ):
        raise Unliftable
    beta = node.get("beta", 1.0)
    out_axis = -1 if side else -2
    if beta != 1 and bias is not None and not context.is_constant(node.inputs[2]):
        raise Unliftable(
            Reason.QUANTIZED_FORM
        )  # an int32 bias's step may hold beta, which a fold drops
    layer = Layer(
        **weight,
        bias=None if bias is None else beta * bias if beta else np.zeros(()),
        inputs_first=transposed[side] != bool(side),
        in_axis=-1 if transposed[1 - side] != bool(side) else -2,
        out_axis=out_axis,
        gain=node.get("alpha", 1.0),
        window=_POINTWISE if side and not transposed[0] else None,
    )
    if bias is not None and size_on(bias, out_axis) not in (1, layer.out_channels):
        raise Malformed(f"its bias has shape {list(bias.shape)}, for {layer.out_channels} outputs")
    layer = with_grid(context, layer, node.inputs[1 - side], node.inputs[side], node.input(2))
    return Lifted(layer, [node.inputs[1 - side]], node.outputs, [node])


def lift_matmul(context: Context, node: OnnxNode) -> Lifted:
    """Lift a MatMul, together with the Add after it if that is a bias."""
    side = _weight_side(context, node)
    weight = _weight(context, node.inputs[side])
    source = node.inputs[1 - side]
    axis = -1 if side else -2
    if len(weight["weight_shape"]) != 2 or (not side and context.rank(source) < 2):
        raise Unliftable
    layer = Layer(
        **weight,
        bias=None,
        inputs_first=bool(side),
        in_axis=axis,
        out_axis=axis,
        bias_slot=BiasSlot.OPERATOR,
        window=_POINTWISE if side else None,
    )
    if (after := added_after(context.scope, node)) and not any(map(context.is_kept, after)):
        *_, product, add = nodes = [node, *after]
        name = add.inputs[add.inputs[0] == product.outputs[0]]
        is_quantized = not context.is_constant(node.inputs[side])
        bias = (
            _bias(context, name)
            if context.is_fixed(name) and is_quantized
            else context.optional(name)
        )
        rank = len(context.shape(node.outputs[0]) or (None,))
        if bias is not None and bias.ndim <= rank and is_vector(bias, axis, layer.out_channels):
            layer.bias = along(bias.astype(np.float64), axis)
            return Lifted(
                with_grid(context, layer, source, node.inputs[side], name),
                [source],
                add.outputs,
                nodes,
            )
    return Lifted(
        with_grid(context, layer, source, node.inputs[side], ""), [source], node.outputs, [node]
    )


def lift_recurrent(context: Context, node: OnnxNode) -> Lifted:
    """Every gate starts from `X @ W.T + Wb`, whatever the attributes say. B holds Wb, and then the state's bias."""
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
    layer = Layer(
        **weight, bias=None if bias is None else bias[:, : shape[1]].ravel(), form=Form.RECURRENT
    )
    return Lifted(layer, node.inputs[:1], list(filter(None, node.outputs)), [node])


def lift_table(context: Context, node: OnnxNode) -> Lifted:
    """Lift a Gather from a constant."""
    context.require_constants(node.inputs[0])
    weight = _weight(context, node.inputs[0])
    if len(weight["weight_shape"]) != 2 or node.get("axis", 0) not in (0, -2):
        raise Unliftable
    return Lifted(
        Layer(**weight, bias=None, inputs_first=True, form=Form.TABLE),
        node.inputs[1:],
        node.outputs,
        [node],
    )
