"""A layer with weights, such as a Conv or Linear, and the algebra of folding into it.

To *fold* a BatchNorm is to move its scale and shift into a neighbour's weight and bias. With those
from before the layer and those from after it, the new layer must compute
`out_scale * layer(in_scale * x + in_shift) + out_shift`, so:

    W' = out_scale * W * in_scale
    b' = out_scale * (b + W @ in_shift) + out_shift

Planning only composes these four vectors, in float64. The weights are read when the plan is
applied, and rounded once. Axes count from the end, so the channels of an image are on axis -3.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bnfold.core.arrays import ONE, ZERO, Array, along, to_vector
from bnfold.core.precision import FLOAT32, Precision

_CHUNK = 1 << 16  # weights handled at once: the float64 products stay in cache


class Edit(NamedTuple):
    """The scales and shifts folded into a layer so far. Each is one number, or one per channel."""

    in_scale: Array = ONE
    in_shift: Array = ZERO
    out_scale: Array = ONE
    out_shift: Array = ZERO


class BiasSlot(Enum):
    """What it takes to give a layer a bias."""

    FREE = auto()
    """The layer has a bias, or can get one at no cost."""
    NEEDS_ADD = auto()
    """A bias needs an extra operator, as the Add after a MatMul."""
    NONE = auto()
    """The layer cannot get a bias, so it absorbs no shift."""


class Form(Enum):
    """The kind of a layer, which decides on which side it can absorb a fold."""

    CONV_OR_LINEAR = auto()
    """A Conv or Linear. Its input and its output can both change."""
    RECURRENT = auto()
    """The first product of an LSTM, GRU or RNN, all directions stacked. Only its input changes."""
    EMBEDDING = auto()
    """An embedding, stored as (rows, out). Only its output changes: a shift goes into every row."""


class Window(NamedTuple):
    """How a zero-padded convolution slides, per spatial axis.

    In a transposed one the pads crop the output, and its output padding is taken off `pads_end`.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_begin: tuple[int, ...]
    pads_end: tuple[int, ...]


class Quantization(NamedTuple):
    """A weight stored as `step * (integer level - zero point)`. ONNX calls the step a scale.

    A fold multiplies the steps. These fields tell whether the new steps and bias can be stored.
    """

    steps: Array
    step_of: Array
    """For each output channel, the index of its step."""
    precision: Precision
    """The number type in which the steps are stored."""
    can_mirror: Callable[[], Array]
    """For each step, whether its levels stay in range if a negative scale flips their sign."""
    bias_steps: Array | None
    """For each output, the step of an int32 bias, as stored or as a runtime will make it."""
    largest_input: float
    """The most that the layer's input can hold if it is quantized too, and otherwise infinity."""


@dataclass(slots=True)
class Layer:
    """A stored weight and a bias, with the folds that are planned into them."""

    read_weight: Callable[[], Array]
    weight_shape: tuple[int, ...]
    """(out, in/groups, *kernel), or (in, out/groups, *kernel) when `inputs_first`."""
    bias: Array | None
    """In float64, shaped to broadcast to the output."""
    precision: Precision = FLOAT32
    inputs_first: bool = False
    groups: int = 1
    in_axis: int = -1
    out_axis: int = -1
    gain: float = 1.0
    """A factor on the product that is stored apart from the weight, as Gemm's alpha is."""
    reads_zero_padding: bool = False
    """Whether some outputs read padding or gaps. If so, no shift of the input can fold in."""
    bias_slot: BiasSlot = BiasSlot.FREE
    window: Window | None = None
    """Its tuples are empty for a Linear. None keeps the layer from merging with other layers."""
    form: Form = Form.CONV_OR_LINEAR
    quantization: Quantization | None = None
    edit: Edit = Edit()  # noqa: RUF009 (immutable)

    @property
    def in_channels(self) -> int:
        return self.weight_shape[0] if self.inputs_first else self.weight_shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight_shape[1] * self.groups if self.inputs_first else self.weight_shape[0]

    @property
    def weight_changes(self) -> bool:
        """Whether the weight changes, and not only the bias."""
        if self.form is Form.EMBEDDING and self.edit.out_shift.any():
            return True
        return bool((self.edit.in_scale != 1).any() or (self.edit.out_scale != 1).any())

    @property
    def has_bias(self) -> bool:
        """Whether the edited layer needs a bias."""
        if self.bias is not None:
            return True
        is_shifted = self.edit.in_shift.any() or self.edit.out_shift.any()
        return bool(is_shifted) and self.form is not Form.EMBEDDING

    def followed_by(self, scale: Array, shift: Array) -> "Layer":
        """The layer that computes `scale * self(x) + shift`."""
        out_scale = scale * self.edit.out_scale
        out_shift = scale * self.edit.out_shift + shift
        return replace(self, edit=self.edit._replace(out_scale=out_scale, out_shift=out_shift))

    def preceded_by(self, scale: Array, shift: Array) -> "Layer":
        """The layer that computes `self(scale * x + shift)`."""
        in_scale = self.edit.in_scale * scale
        in_shift = self.edit.in_scale * shift + self.edit.in_shift
        return replace(self, edit=self.edit._replace(in_scale=in_scale, in_shift=in_shift))

    def new_weight(self, dtype: DTypeLike) -> Array:
        """The edited weight, in the stored layout. Rows and columns are its first two axes."""
        rows, columns = self.weight_shape[:2]
        edit = self.edit
        by_row = edit.out_scale
        by_column = edit.in_scale
        if self.inputs_first:
            by_row, by_column = by_column, by_row
        row_scale = to_vector(by_row, rows).reshape(rows, 1, 1)
        weight = self.read_weight().reshape(rows, columns, -1)
        result = np.empty(weight.shape, dtype)
        scales_columns = (by_column != 1).any()
        step = max(1, _CHUNK // math.prod(weight.shape[1:]))
        for start in range(0, rows, step):
            chunk = slice(start, start + step)
            scale = row_scale[chunk]
            if scales_columns:  # each group of rows has its own channels in the columns
                group_of_row = np.arange(rows)[chunk] // (rows // self.groups)
                by_group = to_vector(by_column, columns * self.groups).reshape(-1, columns, 1)
                scale = scale * by_group[group_of_row]
            scaled = weight[chunk] * scale
            if self.form is Form.EMBEDDING:
                scaled += edit.out_shift.reshape(-1, 1)
            result[chunk] = scaled
        return result.reshape(self.weight_shape)

    def new_bias(self, dtype: DTypeLike) -> Array | None:
        """The edited bias with an entry for each channel, shaped to broadcast to the output."""
        if not self.has_bias:
            return None
        bias = along(np.zeros(self.out_channels), self.out_axis)
        if self.bias is not None:
            bias = bias + self.bias
        if self.edit.in_shift.any():
            bias = bias + self.gain * along(self.response_to(self.edit.in_shift), self.out_axis)
        return np.array(self.edit.out_scale * bias + self.edit.out_shift, dtype)

    def response_to(self, shift: Array) -> Array:
        """`W @ shift`: the stored weight's output for an input that is constant in each channel."""
        rows, columns = self.weight_shape[:2]
        weight = self.read_weight().reshape(self.groups, rows // self.groups, columns, -1)
        by_group = to_vector(shift, self.in_channels).reshape(self.groups, -1)
        formula = "giok,gi->go" if self.inputs_first else "goik,gi->go"
        response = np.einsum(formula, weight, by_group, dtype=np.float64, casting="unsafe")
        return np.asarray(response).ravel()
