"""The weight ranges that `inspect` judges and the web page draws."""

from dataclasses import dataclass
from typing import NamedTuple


class ChannelRanges(NamedTuple):
    """The range of the output channels' largest absolute weights, without all-zero channels."""

    smallest: float
    median: float
    largest: float

    @property
    def spread(self) -> float:
        """How many times fewer levels the median channel gets under one quantization scale."""
        return self.largest / self.median


@dataclass(frozen=True)
class WeightRange:
    """One layer's ranges before and after a fold."""

    layer: str
    before: ChannelRanges
    after: ChannelRanges
