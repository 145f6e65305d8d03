"""Measure how far rounding alone can move a region's outputs.

A channel's error is usually a tiny share of its values. It is not where the channel's terms cancel,
as when a bias of 1e5 is added and taken away again, or where a last bit tips a quantizer. To see
that, each piece is run again with its numbers *nudged*: moved at random in their last bits.
"""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT16, FLOAT32, Precision
from bnfold.onnx.model.scope import LAYERS
from bnfold.onnx.verify.cutouts import Change, Runner, constant_value
from bnfold.onnx.verify.graph import Kind, Tensor
from bnfold.onnx.verify.regions import Region, trace_constant

_STEPS_OF_A_SUM = 16  # a long sum is off by several steps of the type that it is computed in
_PERIOD = 4099  # the random factors repeat, since drawing millions is slow


class Nudges:
    """Nudges for both pieces of a region."""

    def __init__(self, region: Region, second: Runner, seed: int) -> None:
        self._arguments = region.arguments
        self._rng = np.random.default_rng(seed)
        # Any other constant, such as the 1 in `(1 - mask) * -1e9`, is meant to be exact.
        self._constants = {*region.first.constants, *region.second.constants}
        self._constants -= region.unchanged_constants
        self.bias_steps = {}
        """The step of each new int32 bias of the second piece. It is rounded to half of that."""
        for tensor in self._constants.intersection(region.second.constants):
            for part in trace_constant(tensor).computed:
                if _dequantizes_int32(part):
                    self.bias_steps[tensor] = np.abs(constant_value(second, part.reads[1]))
        for tensor in (*region.first.computed, *region.second.computed):
            if tensor.node and tensor.node.kind in LAYERS:
                self._constants.update(tensor.reads)

    def pairs(self, computed: Precision, stored: Precision) -> Iterator[tuple[Change, Change]]:
        """An endless series of nudges for the first piece and for the second.

        The first model's weights are exact by definition, so only the type that it is computed in
        counts. The second model's were also rounded to the type that they are stored in.
        """
        while True:
            seed = int(self._rng.integers(1 << 32))
            for sign in (1, -1):  # one of the two crosses any tie that is near
                yield self._nudge(seed, sign, computed), self._nudge(seed, sign, stored)

    def _nudge(self, seed: int, sign: int, precision: Precision) -> Change:
        def change(tensor: Tensor, array: Array) -> Array:
            if array.dtype.kind != "f" or tensor.name in self._arguments:
                return array
            if tensor.kind is Kind.CONSTANT and tensor not in self._constants:
                return array
            rng = np.random.default_rng([seed, tensor.position])
            count = min(array.size, _PERIOD)
            factors = sign * rng.choice([-1, 1], count)
            if tensor not in self.bias_steps:
                factors = factors * rng.uniform(0.5, 1, count)
            moved = np.resize(factors.astype(array.dtype), array.shape)
            moved *= self._last_bits(tensor, array, precision)
            moved += array
            return moved

        return change

    def _last_bits(self, tensor: Tensor, array: Array, precision: Precision) -> Array:
        """How far each element may move."""
        if tensor in self.bias_steps:
            return np.resize(self.bias_steps[tensor] / 2, array.shape)
        in_a_sum = _STEPS_OF_A_SUM * min(precision.eps, FLOAT32.eps)
        if tensor.kind is not Kind.CONSTANT:  # an input. Whole numbers may be a mask
            return np.where(array == np.round(array), 0, array * in_a_sum)
        if precision is FLOAT16:  # small weights are subnormal, and have a fixed step
            return np.asarray(np.maximum(np.abs(array) * precision.eps, precision.smallest))
        return array * max(precision.eps, in_a_sum)


def _dequantizes_int32(tensor: Tensor) -> bool:
    assert tensor.node is not None
    return tensor.node.kind == "DequantizeLinear" and tensor.reads[0].dtype == TensorProto.INT32
