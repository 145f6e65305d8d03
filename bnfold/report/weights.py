"""The weight ranges that the page draws."""

from dataclasses import dataclass
from typing import NamedTuple


class ChannelRanges(NamedTuple):
    """The range of the output channels' largest absolute weights. Channels of all zeros do not count."""

    smallest: float
    median: float
    largest: float

    @property
    def spread(self) -> float:
        """With one quantization scale for the tensor, the median channel uses this many times fewer levels."""
        return self.largest / self.median


@dataclass(frozen=True)
class WeightRange:
    layer: str
    before: ChannelRanges
    after: ChannelRanges
