"""Read a BatchNorm, or arithmetic with a constant, as `scale * x + shift` for each channel.

In that form the planner can fold it into a neighbouring layer's weight and bias.

A `Call` is a recorded aten operator, with its arguments in `named`. Each tensor among those is an
`Activation` or a `Constant`. A constant is a parameter or buffer (a `Slot`), or is computed from
those alone. Its `numbers()` gives its values in float64. Axes count from the end.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bnfold.core import ops
from bnfold.core.arrays import ONE, ZERO, Array, compact
from bnfold.torch.trace.calls import Activation, Call, Constant, Slot, rank

NORMS = {"batch_norm", "native_batch_norm", "cudnn_batch_norm", "_batch_norm_no_update"}
NORMS |= {f"_native_batch_norm_legit{ending}" for ending in ("", "_no_training", "_functional")}
NORMS |= {"instance_norm"}
"""The operators that can normalise with running statistics."""
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "true_divide", "neg", "addcmul"})

_VECTOR_VIEWS = ("view", "reshape", "unsqueeze", "squeeze", "slice", "flatten", "unflatten")


def read_norm(call: Call) -> ops.Affine:
    """Read a BatchNorm whose tensors are constants, and whose γ and β may be None.

    Raises `BadStatistics` if they give no finite scale and shift.
    """
    named = call.named
    mean = named["running_mean"].numbers()
    variance = named["running_var"].numbers()
    gamma = named["weight"].numbers() if named["weight"] else np.ones_like(mean)
    beta = named["bias"].numbers() if named["bias"] else np.zeros_like(mean)
    channel_axis = 1 - rank(call.inputs[0].shape)
    return ops.batch_norm(gamma, beta, mean, variance, epsilon_of(call), channel_axis)


def epsilon_of(call: Call) -> float:
    return float(call.named["eps" if "eps" in call.named else "epsilon"])


def read_arithmetic(
    call: Call, fills: Mapping[Slot, float] | None = None
) -> tuple[Array, Array] | None:
    """The scale and shift of a call that combines one activation with a number for each channel.

    Any other call gives None. So does one whose constants may change between runs, or were rounded
    in a coarser type than the activation's (`has_reproducible_constants`). Each slot in `fills` is
    taken to hold that one number throughout, to find values at which the call would do nothing.
    """
    if call.name not in ARITHMETIC or len(call.inputs) != 1 or call.named.get("rounding_mode"):
        return None
    is_per_channel = all(map(_is_per_channel, call.constants)) and call.has_reproducible_constants
    if not is_per_channel or call.inputs[0].shape != call.outputs[0].shape:
        return None
    operands = {
        name: item.numbers(fills) if isinstance(item, Constant) else item
        for name, item in call.named.items()
    }
    with np.errstate(all="ignore"):
        scale, shift = _scale_and_shift(call.name, operands)
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        return None
    # `compact` shrinks each axis along which an array does not vary.
    return compact(np.asarray(scale, np.float64)), compact(np.asarray(shift, np.float64))


def _scale_and_shift(name: str, operands: dict[str, Any]) -> tuple[Any, Any]:
    first = operands["self"]
    second = operands.get("other", ZERO)
    x_is_first = isinstance(first, Activation)
    if name == "neg":
        return -ONE, ZERO
    if name == "addcmul":  # self + value * tensor1 * tensor2
        factors = [operands[key] for key in ("value", "tensor1", "tensor2")]
        product = math.prod(factor for factor in factors if not isinstance(factor, Activation))
        return (ONE, product) if x_is_first else (product, first)
    if name == "mul":
        scale = second if x_is_first else first
        return scale, ZERO
    if name in ("div", "true_divide"):
        scale = ONE / second if x_is_first else np.nan  # NaN makes the caller refuse `c / x`
        return scale, ZERO
    of_first, of_second = sum_weights(name, operands["alpha"])
    if x_is_first:
        return of_first, of_second * np.asarray(second)
    return of_second, of_first * np.asarray(first)


def sum_weights(name: str, alpha: float) -> tuple[float, float]:
    """The factors that add, sub or rsub gives its two operands."""
    return {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}[name]


def vector_slot(vector: object) -> Slot | None:
    """The stored tensor behind a per-channel constant, as `b` is behind `b.view(1, -1, 1, 1)`."""
    if not isinstance(vector, Constant):
        return None
    if not _is_per_channel(vector) or not vector.is_same_on_every_call:
        return None
    if vector.call is None:  # it is not computed
        return vector.slot
    slot = vector_slot(vector.call.args[0]) if vector.call.name in _VECTOR_VIEWS else None
    return slot if slot and slot.tensor.numel() == math.prod(vector.shape) else None


def _is_per_channel(constant: Constant) -> bool:
    """Whether it holds numbers, and at most one of its axes is longer than one."""
    # A dummy bias is zeros that tracing put in place of a missing bias. The real model lacks it.
    if any(slot.is_dummy_bias for slot in constant.slots):
        return False
    return math.prod(constant.shape) == max(constant.shape, default=1) > 0
