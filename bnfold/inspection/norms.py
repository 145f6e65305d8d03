"""The description of one normalisation layer, which `bnfold inspect` lists and judges.

Every norm computes γ · (x − μ) / √(σ² + ε) + β. The kinds differ in the axes over which μ and σ²
are averaged, and in whether they are stored or measured on each input. The code that reads ONNX and
PyTorch models fills in these types, so the code that judges them needs no framework.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from bnfold.core.arrays import Array
from bnfold.report.types import NormKind

WRITTEN_OUT = "written out"
"""The `spelling` of a norm that is made of plain operators, such as a mean and a division."""


@dataclass
class Moments:
    """Each channel's mean and variance over all the data seen, however it was cut into batches."""

    samples: int = 0
    count: int = 0
    """How many values each channel has had."""
    mean: Array = field(default_factory=lambda: np.zeros(()))
    variance: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.mean, self.variance]).all())

    def add(
        self, samples: int, count: int, mean: Array, variance: Array, pooled: bool = True
    ) -> None:
        """Add a batch with `count` values for each channel. `variance` has no Bessel's correction.

        With `pooled`, the variance is that of all values together, which includes the gap between
        the batches' means. Without it, the variances are only averaged, as for an InstanceNorm.
        """
        share = count / (self.count + count)
        gap = mean.astype(np.float64) - self.mean
        with np.errstate(all="ignore"):
            earlier = self.variance + pooled * share * gap**2
            self.variance = (1 - share) * earlier + share * variance.astype(np.float64)
            self.mean = self.mean + share * gap
        self.samples += samples
        self.count += count


@dataclass
class RunningStatistics:
    """What a BatchNorm has stored: a float64 mean and variance for each channel."""

    mean: Array
    variance: Array
    epsilon: float
    momentum: float | None = None
    """The weight of each new batch, as PyTorch counts it."""
    set_in_pytorch: bool = False
    """Whether the momentum was chosen in PyTorch. A 0.9 there suggests a mix-up with Keras, whose
    momentum weighs the old value."""
    batches: int | None = None
    """How many batches updated them, where that is recorded."""
    mean_path: str = ""
    """In PyTorch, the name of the buffer that holds the mean."""
    measured: Moments = field(default_factory=Moments)
    """The mean and variance of the norm's input on the user's data, to compare with these."""


@dataclass(eq=False)
class Norm:
    """One normalisation layer."""

    name: str
    kind: NormKind
    spelling: str = WRITTEN_OUT
    """Its operator or class, or `WRITTEN_OUT`."""
    axes: tuple[int, ...] | None = None
    """The axes that it averages over, if they are known."""
    groups: int | None = None
    frozen: bool = False
    """Whether it normalises with stored numbers, and not with those of its input."""
    parameters: list[Array] = field(default_factory=list)
    """γ and then β, as far as it has them and they are constant."""
    statistics: RunningStatistics | None = None
    trainable: int = 0
    """How many numbers it holds in parameters."""
    stored: int = 0
    """How many numbers it holds in buffers."""
    is_training: bool = False
    is_arithmetic: bool = False
    """Whether it is a frozen BatchNorm that runs as Mul and Add. Its input is not measured."""
    is_flattened: bool = False
    """Whether it is a LayerNorm that tf2onnx wrote as reshape, BatchNorm, reshape back, γ and β."""
    input: Hashable = None
    """The tensor that it normalises, as the adapter identifies it."""
    aliases: list[str] = field(default_factory=list)
    """Other names that a fold's report may use for it."""
    redundant_bias: str | None = None
    """The layer before it, if the norm cancels that layer's bias."""


def averaged_axes(kind: NormKind, rank: int | None, axis: int = 1) -> tuple[int, ...] | None:
    """The axes that a norm averages over. None if that needs the input's rank, which is unknown.

    `axis` is a BatchNorm's channel axis, or else the first axis that is averaged.
    """
    if kind == "InstanceNorm":
        axis = 2
    if kind == "GroupNorm":
        axis = 1
    if not rank:
        # Axes that are counted from the end, as a LayerNorm's are, need no rank.
        return tuple(range(axis, 0)) if axis < 0 and kind != "BatchNorm" else None
    if kind == "BatchNorm":
        return tuple(other for other in range(rank) if other != axis % rank)
    return tuple(range(axis % rank, rank))
