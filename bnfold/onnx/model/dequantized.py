"""Read a stored tensor that a DequantizeLinear turns into floats: `step * (level - zero)`.

    levels → [Clip] → DequantizeLinear(steps, zeros) → [Transpose, Cast] → a layer's weight

Folding a BatchNorm into such a weight multiplies the steps (ONNX's scales), and keeps the stored
integers, the *levels*. A step must stay positive, so a negative factor also *mirrors* the levels:

    -step · (level - zero)  =  step · ((m - level) - (m - zero))      for any m, the `mirror_sum`

This module tells the code that plans and writes such a fold what is stored, and what can mirror.

`Constants` gives the values of a model's constants, a `Scope` is the index of one graph, and an
`OnnxNode` wraps a `NodeProto`. `Malformed` says that a node breaks the ONNX specification.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper

from bnfold.core.arrays import Array
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.constants import CASTS_AND_TRANSPOSES, Constants
from bnfold.onnx.model.scope import OnnxNode, Scope


@dataclass
class Dequantized:
    """A DequantizeLinear whose levels, steps and zero points are all constants."""

    constants: Constants
    scope: Scope
    """The graph that holds `node`."""
    node: OnnxNode
    """The DequantizeLinear."""
    after: list[OnnxNode]
    """The Transpose, Cast and Identity nodes between it and its reader."""

    def _input(self, position: int) -> Array:
        return self.constants.value(self.scope, self.node.inputs[position])

    def levels(self) -> Array:
        """The integers. A file may hold floats and a QuantizeLinear, which is then computed.

        They are not cached, to save memory.
        """
        return self._input(0)

    @cached_property
    def _dtype_and_shape(self) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
        levels = self.levels()
        return levels.dtype, levels.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self._dtype_and_shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._dtype_and_shape[1]

    @cached_property
    def steps(self) -> Array:
        """ONNX's scale: one number, or a vector along `axis`."""
        return self._input(1)

    @cached_property
    def zeros(self) -> Array:
        """The zero point of each step."""
        if not self.node.input(2):
            return np.zeros(self.steps.shape, self.dtype)
        zeros = self._input(2)
        if zeros.size != self.steps.size:
            raise Malformed(f"the scale and the zero point of '{self.node.name}' differ in size")
        return zeros

    @cached_property
    def axis(self) -> int | None:
        """The axis along which the steps differ. None for one step."""
        if self.steps.size == 1:
            return None
        axis = int(self.node.get("axis", 1))
        rank = len(self.shape)
        if not -rank <= axis < rank or self.steps.shape != (self.shape[axis],):
            raise Malformed(f"the scale of '{self.node.name}' does not suit its tensor")
        return axis % rank

    @cached_property
    def order(self) -> list[int]:
        """For each axis that the reader sees, the stored axis."""
        order = list(range(len(self.shape)))
        for node in (node for node in self.after if node.kind == "Transpose"):
            perm = node.get("perm") or range(len(order))[::-1]
            if sorted(perm) != sorted(order):
                raise Malformed(f"the perm of '{node.name}' does not suit its tensor")
            order = [order[axis] for axis in perm]
        return order

    @cached_property
    def _clip(self) -> tuple[Scope, OnnxNode] | None:
        """The Clip that the levels pass, if any, with its graph.

        Brevitas writes one to state a narrow range or fewer bits. A Cast may follow it.
        """
        scope = self.scope
        name = self.node.inputs[0]
        while True:
            scope = scope.home_of(name)
            node = scope.producers.get(name)
            if node is not None and node.kind == "Clip":
                return scope, node
            if node is None or node.kind not in CASTS_AND_TRANSPOSES:
                return None
            name = node.inputs[0]

    @cached_property
    def range(self) -> tuple[int, int]:
        """The lowest and the highest level that the integer type and the Clip allow."""
        whole = np.iinfo(self.dtype.name)
        bounds = [whole.min, whole.max]
        if self._clip:
            scope, node = self._clip
            for end in (0, 1):
                bound = self.constants.optional(scope, node.input(1 + end))
                if bound is not None:
                    bounds[end] = int(np.clip(bound.item(), whole.min, whole.max))
        return bounds[0], bounds[1]

    @property
    def keeps_clip(self) -> bool:
        """Whether the folded weight's levels can go through a copy of the Clip.

        The Clip must work in the levels' own type. Its range must also hold the zero points,
        since a fold that multiplies a channel by 0 sets all its levels to the zero point.
        """
        if self._clip is None:
            return False
        scope, node = self._clip
        if scope.type_of(node.outputs[0]).dtype != helper.np_dtype_to_tensor_dtype(self.dtype):
            return False
        low, high = self.range
        return bool(low <= self.zeros.min() and self.zeros.max() <= high)

    def laid_out(self, per_step: Array) -> Array:
        """Reshape an array with one number for each step, so that it broadcasts to the levels."""
        return per_step.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])

    def floats(self) -> Array:
        """The tensor as its reader sees it, in float64."""
        centred = self.levels().astype(np.float64) - self.laid_out(self.zeros)
        floats = np.asarray(centred * self.laid_out(self.steps.astype(np.float64)))
        return floats.transpose(self.order)

    @cached_property
    def mirror_sum(self) -> int:
        """The number m, such that mirroring turns each level or zero point q into m - q.

        If all channels share a zero point, m is twice that, so that it stays where it is, as
        runtimes need. Otherwise m is the sum of the range's ends, which maps the range to itself.
        """
        first = int(self.zeros.flat[0])
        return 2 * first if (self.zeros == first).all() else sum(self.range)

    def can_mirror(self) -> Array:
        """For each step, whether its levels and its zero point are still in range once mirrored."""
        levels = self.levels()
        others = tuple(axis for axis in range(levels.ndim) if axis != self.axis)
        ends = [levels.min(others).ravel(), levels.max(others).ravel(), self.zeros.ravel()]
        mirrored = self.mirror_sum - np.array(ends, np.int64)
        low, high = self.range
        return np.asarray(((low <= mirrored) & (mirrored <= high)).all(0))


def dequantized(constants: Constants, scope: Scope, name: str) -> Dequantized | None:
    """None unless the tensor comes from a DequantizeLinear of constants."""
    if not name or not constants.is_constant_or_dequantized(scope, name):
        return None
    if constants.is_constant(scope, name):
        return None
    after: list[OnnxNode] = []
    while True:
        scope = scope.home_of(name)
        node = scope.producers[name]
        if node.kind == "DequantizeLinear":
            return Dequantized(constants=constants, scope=scope, node=node, after=after)
        after.insert(0, node)
        name = node.inputs[0]
