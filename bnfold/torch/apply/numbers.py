"""Turn the numbers in a plan's ops into tensors, of the type and layout that the model has.

The planner works in NumPy: a `Layer` gives a layer's new weight and bias, and an `Affine` holds
the scale and shift that a norm now has.

A `Call` is one recorded operator, with its arguments in `named`. A `Slot` is a parameter or buffer
of the model, and a `Constant` is an argument that is a slot or is computed from slots alone.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from bnfold.core.arrays import Array, to_vector
from bnfold.core.layer import Layer
from bnfold.core.negligible import has_tiny
from bnfold.core.ops import Affine, Role, batch_norm_parameters
from bnfold.torch.lift import affines, layers, one_sided
from bnfold.torch.model.tensors import channels_last, is_channels_last, to_numpy
from bnfold.torch.trace.calls import Call, Constant, Slot


def stored_tensor(call: Call) -> Tensor:
    """The call's largest stored tensor. New tensors take their device and memory format from it."""
    operands = layers.layer_operands(call)
    constant: Constant = operands.weight if operands else call.constants[0]
    return min(constant.slots, key=lambda slot: (-slot.tensor.numel(), slot.name)).tensor


def has_idle_dilation(call: Call) -> bool:
    """Whether it is a dilated 1×1 convolution, to which PyTorch may add a bias very slowly."""
    is_transposed = "transpose" in call.name or call.named.get("transposed")
    if call.name not in layers.CONVOLUTIONS or is_transposed:
        return False
    is_pointwise = set(call.named["weight"].shape[2:]) == {1}
    return is_pointwise and bool(np.any(np.array(call.named["dilation"]) != 1))


def _working_type(dtype: torch.dtype) -> type[np.floating]:
    return np.float32 if dtype is torch.float32 else np.float64


def as_tensor(array: Array, dtype: torch.dtype, template: Tensor) -> Tensor:
    """A copy of `array` in `dtype`, with the device and memory format of `template`."""
    if array.dtype != np.float32:
        array = np.array(array, _working_type(dtype))
    # Some processors are slow on subnormal numbers.
    if array.dtype == np.float32 and has_tiny(array):
        array = np.where(np.abs(array) < np.finfo(np.float32).tiny, np.float32(0), array)
    # Copy into PyTorch's own memory, which is aligned as the fastest kernels want.
    tensor = torch.from_numpy(array).to(
        template.device, dtype, copy=True, memory_format=torch.contiguous_format
    )
    return channels_last(tensor) if is_channels_last(template) else tensor


def layer_weight(layer: Layer, dtype: torch.dtype, template: Tensor) -> Tensor:
    return as_tensor(layer.new_weight(_working_type(dtype)), dtype, template)


def layer_bias(layer: Layer, dtype: torch.dtype, template: Tensor) -> Tensor | None:
    bias = layer.new_bias(np.float64)
    return None if bias is None else as_tensor(bias.ravel(), dtype, template)


def one_sided_slots(layer: Layer, call: Call) -> dict[str, Tensor]:
    """The new tensors of an embedding or a recurrent layer, by slot name.

    These are "one-sided": an embedding absorbs only what follows, and a recurrent layer only what
    precedes it. The `Layer` stacks the weights of the directions, so they are split again here.
    """
    weights, biases = one_sided.edited_slots(call)
    template = weights[0].tensor
    arrays = [*np.split(layer.new_weight(_working_type(template.dtype)), len(weights))]
    bias = layer.new_bias(np.float64)
    if bias is not None:
        arrays += np.split(bias, len(biases))
    return {
        slot.name: as_tensor(array, template.dtype, template)
        for slot, array in zip(weights + biases, arrays, strict=True)
    }


def norm_parts(op: Affine, call: Call) -> dict[str, Tensor]:
    """γ, β and the statistics of a norm that stays and has absorbed a change, by argument name."""

    def round_statistic(array: Array) -> Array:
        """The numbers as the buffer's dtype stores them, so that γ and β can make up for that."""
        return to_numpy(as_vector(array, call.named["running_var"].slot)).ravel()

    arrays = [op.scale, op.shift]  # a LayerNorm or the like stores no statistics
    if op.role is Role.BATCH_NORM:
        arrays = batch_norm_parameters(op, affines.epsilon_of(call), round_statistic)
    parts = zip(("weight", "bias", "running_mean", "running_var"), arrays, strict=False)
    return {part: as_vector(array, call.named[part].slot) for part, array in parts}


def as_vector(array: Array, slot: Slot) -> Tensor:
    """A number for each channel, or one for all, as a tensor that can replace the slot's."""
    shaped = to_vector(array, slot.tensor.numel()).reshape(slot.tensor.shape)
    return as_tensor(shaped, slot.tensor.dtype, slot.tensor)


def filled(fills: Mapping[Slot, float]) -> dict[str, Tensor]:
    """For each slot, by name, a tensor like its own that holds one number throughout."""
    return {
        slot.name: torch.full_like(slot.tensor.detach(), number) for slot, number in fills.items()
    }
