"""The floating-point types that bnfold folds, and how much rounding each can bear.

Folding a BatchNorm into a layer is exact in real numbers, but may lose digits in floats. So
`numerics.py` refuses a fold that exceeds these bounds. Verification takes its tolerance from here.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Precision:
    name: str
    eps: float
    largest: float
    smallest: float
    """The smallest subnormal."""
    max_cancellation: float
    """The largest shift, as a multiple of a tensor's size, that may be added and taken out."""
    max_divisor: float
    """The largest factor by which a tensor may be scaled up or down and later scaled back."""
    rtol: float
    """Verification's default tolerance, as a share of a tensor's largest value."""

    @property
    def smallest_normal(self) -> float:
        """Numbers under this are subnormal, and have fewer digits."""
        return self.smallest / self.eps


# The columns are name, eps, largest, smallest, max_cancellation, max_divisor and rtol.
FLOAT64 = Precision("float64", 2.0**-52, 1.79e308, 5e-324, 1e4, 1e12, 1e-9)
FLOAT32 = Precision("float32", 2.0**-23, 3.4e38, 2.0**-149, 100, 1e6, 1e-4)
FLOAT16 = Precision("float16", 2.0**-10, 65504, 2.0**-24, 8, 32, 2e-2)
BFLOAT16 = Precision("bfloat16", 2.0**-7, 3.38e38, 2.0**-133, 8, 1e6, 1e-1)

PRECISIONS = {precision.name: precision for precision in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: precision.eps)
