"""Read the operators that have constants: layers, norms, and plain per-channel arithmetic."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bnfold.core import ops
from bnfold.core.arrays import ONE, ZERO, Array, along, compact
from bnfold.core.graph import Value
from bnfold.core.layer import BiasSlot, Layer, Window
from bnfold.torch.model.tensors import to_numpy
from bnfold.torch.trace.calls import Call, Constant, Slot, rank

CONVOLUTIONS = frozenset(
    {"convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
)
_PRODUCTS = {
    "matmul": ("self", "other", ""),
    "mm": ("self", "mat2", ""),
    "addmm": ("mat1", "mat2", "self"),
}
LAYERS = CONVOLUTIONS | {"linear", *_PRODUCTS}
NORMS = frozenset(
    {
        "batch_norm",
        "instance_norm",
        "native_batch_norm",
        "cudnn_batch_norm",
        "_batch_norm_no_update",
    }
)
NORMS |= {f"_native_batch_norm_legit{ending}" for ending in ("", "_no_training", "_functional")}
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "true_divide", "neg", "addcmul"})

_TRANSPOSES = frozenset({"t", "numpy_T", "mT", "transpose", "permute"})
"""A transpose that changes nothing never shows up: the tracker takes it for the slot itself."""
_VECTOR_VIEWS = frozenset(
    {"view", "reshape", "unsqueeze", "squeeze", "slice", "flatten", "unflatten"}
)


class Operands(NamedTuple):
    source: Any
    weight: Any
    bias: Any


def operand_names(call: Call) -> tuple[str, str, str]:
    return _PRODUCTS.get(call.name, ("input", "weight", "bias"))


def layer_operands(call: Call) -> Operands | None:
    """The operands of a convolution, or of a product with a constant matrix. Otherwise None."""
    if call.name not in LAYERS:
        return None
    operands = Operands(*(call.named.get(name) for name in operand_names(call)))
    if call.name in _PRODUCTS and not isinstance(operands.weight, Constant):
        return None
    if call.name not in CONVOLUTIONS and rank(operands.weight.shape) != 2:
        return None
    return operands if call.named.get("alpha", 1) == call.named.get("beta", 1) == 1 else None


def numbers(constant: Constant, fills: Mapping[Slot, float] | None = None) -> Array:
    return to_numpy(constant.exact(fills))


def weight_slot(weight: object) -> Slot | None:
    """The slot that a layer's weight is, as it stands or transposed."""
    if not isinstance(weight, Constant) or weight.call is None:
        return weight.slot if isinstance(weight, Constant) else None
    slot = weight.call.constants[0].slot
    if slot is None or weight.call.name not in _TRANSPOSES or slot.tensor.dim() != 2:
        return None
    return slot


def vector_slot(vector: object) -> Slot | None:
    """The slot that a per-channel constant is, with or without axes of size one around it."""
    if not isinstance(vector, Constant) or not _is_per_channel(vector):
        return None
    if vector.call is None:
        return vector.slot
    slot = vector_slot(vector.call.args[0]) if vector.call.name in _VECTOR_VIEWS else None
    return slot if slot and slot.tensor.numel() == math.prod(vector.shape) else None


def read_layer(call: Call, operands: Operands, bias_slot: BiasSlot) -> Layer | None:
    """Read a layer. None if its bias is not one number for each channel."""
    source, weight, bias = operands
    spatial = len(weight.shape) - 2
    stored = weight.slot
    layer = Layer(
        lambda: to_numpy(stored.tensor) if stored else numbers(weight),
        weight.shape,
        None,
        source.precision,
        inputs_first=call.name in _PRODUCTS
        or "transpose" in call.name
        or bool(call.named.get("transposed")),
        groups=call.named.get("groups", 1),
        in_axis=-1 - spatial,
        out_axis=-1 - spatial,
        bias_slot=bias_slot,
        window=Window((), (), (), ()),
    )
    if bias is not None and bias.shape != (layer.out_channels,):
        return None
    if bias is not None and not (bias.slot and bias.slot.is_placeholder):
        layer.bias = along(numbers(bias), layer.out_axis)
    if spatial:
        window = _window(call, weight.shape[2:])
        is_pointwise = math.prod(weight.shape[2:]) == 1
        if not call.is_fixed("padding", "stride", "dilation", "output_padding"):
            keeps_clear = not (layer.inputs_first or any(window.pads_end))
            layer.sees_zeros = not (keeps_clear and call.is_fixed("padding"))
            layer.window = None
        elif layer.inputs_first:
            extras = np.broadcast_to(call.named["output_padding"], spatial)
            layer.sees_zeros = max(window.strides) > 1 or bool(extras.any()) or not is_pointwise
            layer.window = window._replace(pads_end=tuple((window.pads_end - extras).tolist()))
        else:
            layer.sees_zeros = any(window.pads_begin + window.pads_end)
            layer.window = window
    return layer


def _window(call: Call, kernel: tuple[int, ...]) -> Window:
    def per_axis(given: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(given, len(kernel)).tolist())

    strides = per_axis(call.named["stride"])
    dilations = per_axis(call.named["dilation"])
    padding = call.named["padding"]
    if padding != "same":
        pads = per_axis(0 if padding == "valid" else padding)
        return Window(strides, dilations, pads, pads)
    totals = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    return Window(
        strides, dilations, tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
    )


def read_norm(call: Call) -> ops.Affine:
    """Reads a BatchNorm whose parts are constants or None. Raises `BadStatistics`."""
    gamma, beta, mean, variance = (
        None if call.named[part] is None else numbers(call.named[part]) for part in NORM_PARTS
    )
    assert mean is not None and variance is not None
    gamma = np.ones_like(mean) if gamma is None else gamma
    beta = np.zeros_like(mean) if beta is None else beta
    return ops.batch_norm(
        gamma, beta, mean, variance, epsilon_of(call), 1 - rank(call.inputs[0].shape)
    )


def epsilon_of(call: Call) -> float:
    return float(call.named["eps" if "eps" in call.named else "epsilon"])


def read_arithmetic(
    call: Call, fills: Mapping[Slot, float] | None = None
) -> tuple[Array, Array] | None:
    """The scale and shift of a call that combines one activation with a number for each channel."""
    if call.name not in ARITHMETIC or len(call.inputs) != 1 or call.named.get("rounding_mode"):
        return None
    if call.inputs[0].shape != call.outputs[0].shape or not all(
        map(_is_per_channel, call.constants)
    ):
        return None
    if any(
        isinstance(argument, complex) for argument in call.named.values()
    ) or not has_exact_constants(call):
        return None
    parts = {
        key: numbers(item, fills) if isinstance(item, Constant) else item
        for key, item in call.named.items()
    }
    with np.errstate(all="ignore"):
        found = _scale_and_shift(call.name, parts)
    if found is None or not all(np.isfinite(part).all() for part in found):
        return None
    return compact(np.asarray(found[0], np.float64)), compact(np.asarray(found[1], np.float64))


def has_exact_constants(call: Call) -> bool:
    """Whether `numbers` gives what the call gets on every run, to the precision of its input.

    A cast through a coarser type rounds on purpose, and recomputed numbers would lack that.
    """
    epsilon = call.inputs[0].precision.eps
    return all(constant.is_stable and constant.rounding <= epsilon for constant in call.constants)


def _is_per_channel(constant: Constant) -> bool:
    plain = constant.is_stable and not any(slot.is_placeholder for slot in constant.slots)
    return plain and math.prod(constant.shape) == max(constant.shape, default=1) > 0


def _scale_and_shift(name: str, parts: dict[str, Any]) -> tuple[Any, Any] | None:
    first = parts["self"]
    second = parts.get("other", ZERO)
    leads = isinstance(first, Value)
    if name == "neg":
        return -ONE, ZERO
    if name == "addcmul":
        factors = [
            parts[key] for key in ("tensor1", "tensor2") if not isinstance(parts[key], Value)
        ]
        product = parts["value"] * math.prod(factors)
        return (ONE, product) if leads else (product, first)
    if name == "mul":
        return second if leads else first, ZERO
    if name in ("div", "true_divide"):
        return (ONE / second, ZERO) if leads else None
    own, other = sum_weights(name, parts["alpha"])
    return (own, other * ONE * second) if leads else (other, own * ONE * first)


def sum_weights(name: str, alpha: float) -> tuple[float, float]:
    return {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}[name]
