"""Read a stored tensor that a DequantizeLinear turns into floats: `step * (level - zero)`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper

from bnfold.core.arrays import Array
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.constants import AFTER_DEQUANTIZING, Constants
from bnfold.onnx.model.scope import OnnxNode, Scope


@dataclass
class Dequantized:
    constants: Constants
    scope: Scope
    """The graph that holds `node`."""
    node: OnnxNode
    after: list[OnnxNode]
    """The Transpose, Cast and Identity nodes between it and its reader."""

    def _input(self, position: int) -> Array:
        return self.constants.value(self.scope, self.node.inputs[position])

    def levels(self) -> Array:
        """Floats that are rounded on load come back rounded. Not cached: one weight at a time is in memory."""
        return self._input(0)

    @cached_property
    def _type(self) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
        levels = self.levels()
        return levels.dtype, levels.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self._type[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type[1]

    @cached_property
    def steps(self) -> Array:
        return self._input(1)

    @cached_property
    def zeros(self) -> Array:
        zeros = self._input(2) if self.node.input(2) else np.zeros(self.steps.shape, self.dtype)
        if zeros.size != self.steps.size:
            raise Malformed(f"the scale and the zero point of '{self.node.name}' differ in size")
        return zeros

    @cached_property
    def axis(self) -> int | None:
        """The axis along which the steps differ. None for one step."""
        if self.steps.size == 1:
            return None
        axis, rank = int(self.node.get("axis", 1)), len(self.shape)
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
        """A Clip on the levels, by which Brevitas states a narrow range or fewer bits."""
        scope, name = self.scope, self.node.inputs[0]
        while (
            node := (scope := scope.home_of(name)).producers.get(name)
        ) and node.kind in AFTER_DEQUANTIZING:
            name = node.inputs[0]
        return (scope, node) if node and node.kind == "Clip" else None

    @cached_property
    def range(self) -> tuple[int, int]:
        whole = np.iinfo(self.dtype.name)
        if self._clip is None:
            return whole.min, whole.max
        scope, node = self._clip
        bounds = [self.constants.optional(scope, node.input(n)) for n in (1, 2)]
        low, high = (
            default if bound is None else int(np.clip(bound.item(), whole.min, whole.max))
            for bound, default in zip(bounds, (whole.min, whole.max), strict=True)
        )
        return low, high

    @property
    def keeps_clip(self) -> bool:
        """Whether new levels get the Clip too. It must work on their own type, and let the zero points through."""
        if self._clip is None:
            return False
        (scope, node), (low, high) = self._clip, self.range
        is_on_levels = scope.type_of(node.outputs[0]).dtype == helper.np_dtype_to_tensor_dtype(
            self.dtype
        )
        return is_on_levels and bool(low <= self.zeros.min() and self.zeros.max() <= high)

    def laid_out(self, per_step: Array) -> Array:
        """One number for each step, or one for all, shaped to broadcast to the levels."""
        return per_step.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])

    def floats(self) -> Array:
        """The tensor as its reader sees it, in float64."""
        centred = self.levels().astype(np.float64) - self.laid_out(self.zeros)
        return np.asarray(centred * self.laid_out(self.steps.astype(np.float64))).transpose(
            self.order
        )

    @cached_property
    def mirror_sum(self) -> int:
        """Mirroring turns each level and zero point q into this less q.

        One zero point for all channels stays: runtimes need that. Zero points that differ move with the whole range.
        """
        return (
            2 * int(self.zeros.flat[0])
            if (self.zeros == self.zeros.flat[0]).all()
            else sum(self.range)
        )

    def can_mirror(self) -> Array:
        """For each step, whether its levels and its zero point stay in range."""
        levels, (low, high) = self.levels(), self.range
        others = tuple(axis for axis in range(levels.ndim) if axis != self.axis)
        ends = np.array(
            [levels.min(others).ravel(), levels.max(others).ravel(), self.zeros.ravel()], np.int64
        )
        return np.asarray(
            ((self.mirror_sum - ends >= low) & (self.mirror_sum - ends <= high)).all(0)
        )


def dequantized(constants: Constants, scope: Scope, name: str) -> Dequantized | None:
    """None unless the tensor comes from a DequantizeLinear of constants."""
    if not name or constants.has(scope, name) or not constants.is_fixed(scope, name):
        return None
    after: list[OnnxNode] = []
    while (node := (scope := scope.home_of(name)).producers[name]).kind != "DequantizeLinear":
        after, name = [node, *after], node.inputs[0]
    return Dequantized(constants, scope, node, after)
