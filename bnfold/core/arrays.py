"""Helpers for scales and shifts, which are small arrays that broadcast to a tensor.

Axes count from the end (-1 is the last), as broadcasting does, so most rules need no rank.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ONE = np.ones(())
ZERO = np.zeros(())


def size_on(array: Array, axis: int) -> int:
    """The array's size on `axis`. As in broadcasting, a missing axis has size 1."""
    return int(array.shape[axis]) if -axis <= array.ndim else 1


def varying_axes(array: Array) -> list[int]:
    return [axis for axis, size in enumerate(array.shape, -array.ndim) if size > 1]


def with_rank(array: Array, rank: int) -> Array:
    """Add leading axes until the array has at least `rank`."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def along(vector: Array, axis: int) -> Array:
    """Lay a vector along `axis`: with -3, shape (8,) becomes (8, 1, 1)."""
    return vector.reshape((-1,) + (1,) * (-axis - 1))


def compact(array: Array) -> Array:
    """The smallest array that broadcasts to the same numbers: [[2, 3], [2, 3]] becomes [2, 3]."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if (array == first).all():
                array = first
    shape = array.shape
    while shape and shape[0] == 1:
        shape = shape[1:]
    return array.reshape(shape)


def is_vector(array: Array, axis: int, length: int) -> bool:
    """Whether the array is one number, or `length` numbers along `axis`."""
    return array.size == 1 or array.size == length == size_on(array, axis)


def to_vector(array: Array, length: int) -> Array:
    """Flatten `length` numbers, or repeat one number that often."""
    return array.reshape(length) if array.size == length else np.full(length, array.item())


def move_axes(array: Array, drop: Collection[int], add: Collection[int]) -> Array:
    """Remove the size-one axes `drop`, then insert size-one axes at `add`."""
    if not drop and not add:
        return array
    array = with_rank(array, max((-axis for axis in drop), default=0)).squeeze(tuple(drop))
    array = with_rank(array, max((-axis for axis in add), default=0))
    return compact(np.expand_dims(array, tuple(add)))


def same(first: Array, second: Array) -> bool:
    """Whether two arrays are equal after broadcasting, allowing for float64 rounding."""
    if first is second:
        return True
    if any(
        a != b and 1 not in (a, b)
        for a, b in zip(first.shape[::-1], second.shape[::-1], strict=False)
    ):
        return False
    return bool((np.abs(first - second) <= 1e-14 * np.abs(first)).all())
