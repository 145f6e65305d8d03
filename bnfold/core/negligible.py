"""Find the float32 numbers that are too small to matter.

Training leaves dead channels with weights down to 1e-45. Many processors are slow on subnormal
numbers, and on products that come out subnormal. So bnfold uses these tests on the weights that it
writes, and puts zeros in the place of such numbers.
"""

import numpy as np

from bnfold.core.arrays import Array

SUBNORMAL = float(np.finfo(np.float32).tiny)
"""Float32 numbers under this, about 1.2e-38, are subnormal."""
TINY = 1e-30
"""A weight under this gives subnormal products with small activations."""

_CHUNK = 1 << 16


def has_tiny(array: Array) -> bool:
    """Whether a float32 array holds a number under `TINY` other than zero.

    It compares bit patterns, since arithmetic on such numbers is what is slow.
    """
    bits = array.reshape(-1).view(np.uint32)
    limit = 2 * np.float32(TINY).view(np.uint32) - 1
    for start in range(0, bits.size, _CHUNK):
        doubled = bits[start : start + _CHUNK] << 1  # drops the sign
        doubled -= 1  # zero wraps around to the top
        if doubled.min() < limit:
            return True
    return False


def is_under(array: Array, limit: float) -> Array:
    """A mask of the numbers that are smaller than `limit`, other than zero."""
    return np.asarray((array != 0) & (np.abs(array) < np.float32(limit)))
