"""The neutral ops: what a node of the core's graph does, as far as folds and merges need to know.

The ONNX and PyTorch adapters translate their operators to these. A fold removes an `Affine`, which
is a BatchNorm or other constant arithmetic, by sending its scale and shift through the graph. A
`Layer` (a Conv, Linear or the like) or another `Affine` absorbs them, an `Opaque` blocks them, and
the other ops pass them on. A merge replaces linear operators, such as parallel Convs, by cheaper
ones. Axes count from the end, so the channels of an image are on axis -3.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.layer import Layer, Window
from bnfold.core.reasons import Reason


class Role(Enum):
    """How hard the planner tries to remove an `Affine`."""

    BATCH_NORM = auto()
    """Try every exact route, and report a reason if it stays."""
    NORM_AFFINE = auto()
    """The γ and β of a LayerNorm or the like. They fold on request, and only forward."""
    SCALE_AND_SHIFT = auto()
    """An `a * x + c` not known to be a BatchNorm. Like one, but with no report if it stays."""
    CONSTANT = auto()
    """A scale or a shift alone. It folds only if no other node would have to undo the change."""
    PASSIVE = auto()
    """Never removed. Other folds may pass through it or edit it."""


class Rewritable(Enum):
    """Which of an `Affine`'s numbers its adapter can rewrite, so that it absorbs another fold."""

    SCALE_AND_SHIFT = auto()
    SHIFT = auto()
    NOTHING = auto()


class Statistics(NamedTuple):
    """A BatchNorm's running mean and sqrt(variance + ε). They tell how large its input is."""

    mean: Array
    deviation: Array


@dataclass(frozen=True, slots=True)
class Affine:
    """`scale * x + shift`, in float64. Neither array may broadcast x to a larger shape."""

    scale: Array
    shift: Array
    role: Role
    rewritable: Rewritable = Rewritable.SCALE_AND_SHIFT
    channels: tuple[int, int] | None = None
    """(axis, count) if it can store only one number for each channel, as a BatchNorm can."""
    statistics: Statistics | None = None
    """Known for a BatchNorm operator. The checks of a fold's precision use them."""
    operators: int | None = None
    """How many Mul, Add, Sub and Div it stands for, or None for a norm's own operator."""
    from_statistics: bool | None = None
    """For one Mul or the like: whether its constant was computed with a square root, as γ / σ is.

    That marks a written-out BatchNorm. None means that an exporter may have precomputed it.
    """

    def followed_by(self, scale: Array, shift: Array) -> "Affine":
        """The affine that computes `scale * self(x) + shift`."""
        return replace(self, scale=scale * self.scale, shift=scale * self.shift + shift)

    def preceded_by(self, scale: Array, shift: Array) -> "Affine":
        """The affine that computes `self(scale * x + shift)`, with the statistics of that x."""
        statistics = None
        if self.statistics and scale.all():
            mean, deviation = self.statistics
            statistics = Statistics((mean - shift) / scale, deviation / abs(scale))
        new_shift = self.scale * shift + self.shift
        return replace(self, scale=self.scale * scale, shift=new_shift, statistics=statistics)


class BadStatistics(Exception):
    """A BatchNorm's numbers give no finite map. The message completes "the BatchNorm ..."."""


def batch_norm(
    gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float, axis: int
) -> Affine:
    """The affine of a BatchNorm on `axis`. Raises `BadStatistics`."""
    stacked = np.array([gamma, beta, mean, variance], np.float64)
    if not (np.isfinite(stacked).all() and math.isfinite(epsilon)):
        raise BadStatistics("has NaN or infinite statistics")
    least_variance = stacked[3].min()
    if least_variance + epsilon <= 0:  # rounding can leave a sound variance just below zero
        if least_variance < 0:
            raise BadStatistics("has a negative variance")
        raise BadStatistics("has a zero variance and no epsilon")
    gamma, beta, mean, variance = (along(row, axis) for row in stacked)
    deviation = np.sqrt(variance + epsilon)
    scale = gamma / deviation
    statistics = Statistics(mean, deviation)
    channels = axis, len(gamma)
    shift = beta - scale * mean
    return Affine(scale, shift, Role.BATCH_NORM, channels=channels, statistics=statistics)


def batch_norm_parameters(
    op: Affine, epsilon: float, store: Callable[[Array], Array]
) -> list[Array]:
    """γ, β, mean and variance for an edited BatchNorm. `store` rounds to the statistics' type.

    The statistics match the new input. Otherwise β would have to cancel a large, outdated mean.
    """
    assert op.channels is not None
    count = op.channels[1]
    statistics = op.statistics or Statistics(np.zeros(()), np.ones(()))
    mean = to_vector(statistics.mean, count)
    deviation = to_vector(statistics.deviation, count)
    with np.errstate(over="ignore"):
        mean = store(mean).astype(np.float64)
        variance = store(np.maximum(deviation**2 - epsilon, 0)).astype(np.float64)
    # Where a statistic does not fit its type, use 0 or 1. γ and β then make up for it.
    mean = np.where(np.isfinite(mean), mean, 0)
    variance = np.where(np.isfinite(variance) & (variance + epsilon > 0), variance, 1)
    scale = to_vector(op.scale, count)
    return [
        scale * np.sqrt(variance + epsilon),
        to_vector(op.shift, count) + scale * mean,
        mean,
        variance,
    ]


class Filter(NamedTuple):
    """An operator as the mean of each channel over a sliding window, with zeros outside the input.

    That describes an average pool and, with a window of one pixel, a pad or a strided slice. It
    covers the last `len(shape)` axes. Negative pads crop.
    """

    shape: tuple[int, ...]
    window: Window
    why_inexact: str | None = None
    """How the operator differs from this at the borders. It completes "not merged, since ..."."""
    accepts_small_input: bool = False
    """Whether it gives a result for an input smaller than its window, where a layer would fail."""


def pad_filter(amounts: Mapping[int, tuple[int, int]]) -> Filter:
    """The filter that pads these axes with so many zeros before and after."""
    axes = range(min(amounts, default=0), 0)
    ones = (1,) * len(axes)
    begins = tuple(amounts.get(axis, (0, 0))[0] for axis in axes)
    ends = tuple(amounts.get(axis, (0, 0))[1] for axis in axes)
    return Filter(ones, Window(strides=ones, dilations=ones, pads_begin=begins, pads_end=ends))


TO_THE_END = 2**31 - 1
"""A slice that ends here or later takes all that there is. Exporters write the largest integer."""


def slice_filter(bounds: Mapping[int, tuple[int, int, int]]) -> Filter | None:
    """The filter for `x[start:end:step]` on these axes, if it crops the same at every size."""
    crops = {}
    strides = []
    for axis in range(min(bounds, default=0), 0):
        start, end, step = bounds.get(axis, (0, TO_THE_END, 1))
        if start < 0 or step < 1 or 0 <= end < TO_THE_END:
            return None
        crops[axis] = -start, min(end, 0)
        strides.append(step)
    cropping = pad_filter(crops)
    return cropping._replace(window=cropping.window._replace(strides=tuple(strides)))


NOT_ZERO_PADDING = "one of them pads with something other than zeros"
UNCOUNTED_PADDING = "their average pool divides by fewer pixels at the borders"


class Resampling(NamedTuple):
    """Marks a resize or an average pool: it is linear, and treats all channels alike."""

    growth: float | None = None
    """Output pixels for each input pixel, or None. It prices a merge where shapes are unknown."""


GLOBAL_POOLING = Resampling(1 / 49)
"""Where the size is dynamic, the pool is taken to read a typical last map of 7×7."""


@dataclass(frozen=True, slots=True)
class Pass:
    """An operator, such as a pool, that a scale or shift passes through within the limits below."""

    mixes: tuple[int, ...] | None = ()
    """Input axes along which values move or combine, such as a pool's height and width.

    A scale or shift passes only if it is constant along them. () means that there are none, and
    None that any axis may be one.
    """
    positive_only: bool = False
    """Whether only a scale that is not negative passes, as through a maximum."""
    stops_shift: Reason | None = None
    """The reason to report when a shift is blocked here, or None if a shift passes."""
    drops: tuple[int, ...] = ()
    """Input axes that the output lacks, as after a squeeze."""
    adds: tuple[int, ...] = ()
    """Output axes that the input lacks."""
    filter: Filter | None = None
    """The same operator as a kernel, which can merge with a layer's."""
    resamples: Resampling | None = None
    """Set for a resize or an average pool, which a merge can move a 1×1 Conv past."""


IDENTITY = Pass()
RECTIFIER = Pass(positive_only=True, stops_shift=Reason.NONLINEAR)
"""ReLU, LeakyReLU, PReLU, Abs: f(s * x) = s * f(x) for s >= 0."""


def reduction(kind: str, axes: tuple[int, ...], keeps_axes: bool) -> Pass:
    """The op for a "mean", "sum", "max" or "min" over these axes."""
    if kind == "mean" and keeps_axes:
        return Pass(axes, resamples=GLOBAL_POOLING)
    return Pass(
        axes,
        positive_only=kind in ("max", "min"),
        stops_shift=Reason.ONLY_SCALES_PASS if kind == "sum" else None,
        drops=() if keeps_axes else axes,
    )


@dataclass(frozen=True, slots=True)
class Take:
    """Picks known positions along one axis, as a slice does. `then` is what it does after that."""

    axis: int
    indices: Array
    then: Pass = IDENTITY


@dataclass(frozen=True, slots=True)
class Permute:
    order: tuple[int, ...]
    """As numpy's transpose takes it."""


@dataclass(frozen=True, slots=True)
class Reshape:
    """The same elements in the same order. The two values' shapes say the rest."""


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Pixel shuffle or unshuffle: trades `block`² channels (axis -3) for a square of pixels."""

    block: int
    to_space: bool
    adjacent: bool = True
    """Whether the channels of one square are neighbours, and not spread over the whole axis."""


@dataclass(frozen=True, slots=True)
class Concat:
    axis: int


@dataclass(frozen=True, slots=True)
class Split:
    axis: int


@dataclass(frozen=True, slots=True)
class Sum:
    weights: tuple[float, ...]
    """A factor for each input: (1, -1) is a subtraction."""


@dataclass(frozen=True, slots=True)
class Normalize:
    """Subtracts the input's own mean over `axes`, which cancels a bias that is constant there."""

    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ShapeOnly:
    """Reads the size of its inputs, not their values. Its outputs cannot be changed."""


@dataclass(frozen=True, slots=True)
class Opaque:
    """An operator that blocks every fold: its inputs and outputs must not change."""

    reason: Reason = Reason.NO_RULE
    is_batch_norm: bool = False
    """A BatchNorm that the adapter already knows must stay, for `reason`."""
    filter: Filter | None = None
    """Set for a pad with other numbers than zero, only to tell the user why it did not merge."""


Op = (
    Layer
    | Affine
    | Pass
    | Take
    | Permute
    | Reshape
    | Shuffle
    | Concat
    | Split
    | Sum
    | Normalize
    | ShapeOnly
    | Opaque
)
