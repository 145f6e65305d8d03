"""Read a convolution or a matrix product as a `Layer`, whose weights can absorb a BatchNorm.

A `Call` is a recorded aten operator, with its arguments in `named`. Among those, a `Slot` is a
parameter or buffer, and a `Constant` is a slot or is computed from slots alone, as `weight.T` is.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bnfold.core.arrays import along
from bnfold.core.layer import BiasSlot, Layer, Window
from bnfold.torch.model.tensors import to_numpy
from bnfold.torch.trace.calls import Call, Constant, Slot, rank

CONVOLUTIONS = frozenset(
    {"convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
)
MATMULS = {
    "matmul": ("self", "other", ""),
    "mm": ("self", "mat2", ""),
    "addmm": ("mat1", "mat2", "self"),
}
"""These compute `x @ weight + bias`. Each has its own names for the operands, or "" for no bias."""
LAYERS = CONVOLUTIONS | {"linear", *MATMULS}

_TRANSPOSES = frozenset({"t", "numpy_T", "mT", "transpose", "permute"})
"""A trace records a no-op such as `w.permute(0, 1)` as `w` itself, so these always swap axes."""


class Operands(NamedTuple):
    input: Any
    weight: Any
    bias: Any


def layer_operands(call: Call) -> Operands | None:
    """The operands of a convolution, or of a product with a constant matrix. Otherwise None."""
    if call.name not in LAYERS:
        return None
    operands = Operands(*map(call.named.get, MATMULS.get(call.name, ("input", "weight", "bias"))))
    if call.name in MATMULS and not isinstance(operands.weight, Constant):
        return None
    if call.name not in CONVOLUTIONS and rank(operands.weight.shape) != 2:
        return None
    has_factors = call.named.get("alpha", 1) != 1 or call.named.get("beta", 1) != 1  # as in addmm
    return None if has_factors else operands


def weight_slot(weight: object) -> Slot | None:
    """The stored tensor behind a weight `w` or `w.T`. None for any other weight."""
    if not isinstance(weight, Constant):
        return None
    if weight.call is None:  # it is not computed
        return weight.slot
    is_transposed = weight.call.name in _TRANSPOSES and len(weight.shape) == 2
    return weight.call.constants[0].slot if is_transposed else None


def read_layer(call: Call, operands: Operands, bias_slot: BiasSlot) -> Layer | None:
    """Read a layer whose weight and bias are constants. `bias_slot` says if it can get a bias.

    Returns None if its bias is not one number for each channel.
    """
    x, weight, bias = operands
    kernel = weight.shape[2:]
    channel_axis = -1 - len(kernel)  # counted from the end
    is_transposed = "transpose" in call.name or bool(call.named.get("transposed"))
    stored = weight.slot
    layer = Layer(
        read_weight=lambda: to_numpy(stored.tensor) if stored else weight.numbers(),
        weight_shape=weight.shape,
        bias=None,
        precision=x.precision,
        inputs_first=is_transposed or call.name in MATMULS,  # their weight is (in, out, ...)
        groups=call.named.get("groups", 1),
        in_axis=channel_axis,
        out_axis=channel_axis,
        bias_slot=bias_slot,
    )
    if bias is not None and bias.shape != (layer.out_channels,):
        return None
    # Where a module has no bias, its traced copy gets zeros, to show where a new bias would go.
    if bias is not None and not (bias.slot and bias.slot.is_dummy_bias):
        layer.bias = along(bias.numbers(), channel_axis)

    # A shift of the input cannot fold in if some outputs read padding, or the gaps of a stride.
    window = _window(call, kernel)
    layer.reads_zero_padding = any(window.pads_begin + window.pads_end)
    if is_transposed:
        extras = np.broadcast_to(call.named["output_padding"], len(kernel))
        layer.reads_zero_padding = math.prod(window.strides + kernel) > 1 or bool(extras.any())
        # Here the pads crop the output, so output padding counts as that much less cropping.
        window = window._replace(pads_end=tuple((window.pads_end - extras).tolist()))
    layer.window = window
    return layer


def _window(call: Call, kernel: tuple[int, ...]) -> Window:
    """How the kernel slides. A matrix product has no kernel, and gets empty tuples."""

    def per_axis(given: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(given, len(kernel)).tolist())

    strides = per_axis(call.named.get("stride"))
    dilations = per_axis(call.named.get("dilation"))
    padding = call.named.get("padding")
    if padding != "same":
        pads = per_axis(0 if padding == "valid" else padding)
        return Window(strides, dilations, pads_begin=pads, pads_end=pads)
    totals = np.multiply(dilations, np.subtract(kernel, 1))
    begin = totals // 2  # PyTorch puts an odd pixel at the end
    return Window(strides, dilations, pads_begin=per_axis(begin), pads_end=per_axis(totals - begin))
