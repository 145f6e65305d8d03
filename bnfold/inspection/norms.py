"""What an adapter finds out about one normalisation layer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bnfold.core.arrays import Array
from bnfold.report.types import NormKind


@dataclass
class Moments:
    """Each channel's mean and variance over all the data seen, however it was cut into batches."""

    samples: int = 0
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    variance: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.mean, self.variance]).all())

    def add(
        self, samples: int, count: int, mean: Array, variance: Array, pooled: bool = True
    ) -> None:
        """Add a batch with `count` values for each channel. `variance` has no Bessel's correction.

        Without `pooled`, the variances are only averaged, and the gap between the means is ignored.
        """
        if not count:
            return
        share = count / (self.count + count)
        gap = mean.astype(np.float64) - self.mean
        with np.errstate(all="ignore"):
            earlier = self.variance + pooled * share * gap**2
            self.variance = (1 - share) * earlier + share * variance.astype(np.float64)
            self.mean = self.mean + share * gap
        self.samples += samples
        self.count += count


@dataclass
class Stored:
    """A BatchNorm's running statistics: one float64 for each channel."""

    mean: Array
    variance: Array
    epsilon: float
    momentum: float | None = None
    """The weight of each new batch, as PyTorch counts it."""
    set_in_pytorch: bool = False
    batches: int | None = None
    """How many batches updated them, where that is recorded."""
    measured: Moments = field(default_factory=Moments)


@dataclass(eq=False)
class Norm:
    """One normalisation layer. `axes` are those that it averages over."""

    name: str
    kind: NormKind
    spelling: str
    """The operator or class, or the operators that it is written out in."""
    axes: tuple[int, ...] | None
    frozen: bool
    """Whether it normalises with stored numbers, and not with those of its input."""
    trainable: int = 0
    stored_numbers: int = 0
    groups: int | None = None
    parameters: Sequence[Array] = ()
    """γ and then β, as far as it has them and they are constant."""
    stored: Stored | None = None
    is_training: bool = False
    is_arithmetic: bool = False
    """Whether it is a frozen BatchNorm that runs as Mul and Add. Its input is not measured."""
    is_flattened: bool = False
    """Whether it runs on a flattened tensor, so that its γ and β follow the reshape back."""
    source: Hashable = None
    """The value that it normalises."""
    aliases: Sequence[str] = ()
    """Other names that a fold's report may use for it."""
    redundant_bias: str | None = None
    """The layer before it, if the norm cancels that layer's bias."""


def batch_axes(rank: int | None, channel_axis: int = 1) -> tuple[int, ...] | None:
    """The axes that a BatchNorm averages over. None if the rank is unknown."""
    if not rank:
        return None
    return tuple(axis for axis in range(rank) if axis != channel_axis % rank)


def axes_from(first: int, rank: int | None) -> tuple[int, ...] | None:
    """The axes from `first` on. None if that needs the rank, and the rank is unknown."""
    if not rank:
        return tuple(range(first, 0)) if first < 0 else None
    return tuple(range(first % rank, rank))
