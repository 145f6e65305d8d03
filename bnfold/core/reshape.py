"""Carry a scale or shift across a reshape whose shapes may be partly symbolic.

    (n, 8, 2, 2) → (n, 32)      a scale of shape (8, 1, 1) becomes one of shape (32,)
    (n, 8, h, w) → (n, 8, ?)    it becomes one of shape (8, 1), although h * w is unknown

This lets a BatchNorm fold into a layer on the other side of a Flatten or Reshape. Its scale or
shift, an array that broadcasts to the tensor, is called the *change*.

A size is a number, a symbol that means the same wherever it appears, or None. Both shapes are cut
wherever the sizes before the cut, or after it, provably have the same product. Between two cuts the
axes only trade elements among themselves. So each such group is reshaped alone, and only a group
along which the scale or shift varies needs known sizes.
"""

import math
from itertools import pairwise

import numpy as np

from bnfold.core.arrays import Array, compact, with_rank
from bnfold.core.graph import Shape

MAX_ELEMENTS = 1 << 24
"""The largest scale, shift or list of indices that is ever built."""


def reshape_change(change: Array, source: Shape | None, target: Shape | None) -> Array | None:
    """Reshape a scale or shift to fit the reshaped tensor. None if too few sizes are known."""
    if change.size == 1:
        return change.reshape(())
    if source is None or target is None:
        return None
    change = with_rank(change, len(source))
    spread: list[int] = []  # the change's shape, at full size in each group along which it varies
    result: list[int] = []
    for (source_start, target_start), (source_end, target_end) in pairwise(_cuts(source, target)):
        sizes = change.shape[source_start:source_end]
        if math.prod(sizes) == 1:
            spread += sizes
            result += [1] * (target_end - target_start)
            continue
        group = _joined(source[source_start:source_end], sizes)
        solved = _solve(group, target[target_start:target_end])
        if solved is None:
            return None
        before, after = solved
        if any(size not in (1, full) for size, full in zip(sizes, before, strict=True)):
            return None
        spread += before
        result += after
    if math.prod(spread) > MAX_ELEMENTS or change.ndim != len(spread):
        return None
    return compact(np.broadcast_to(change, spread).reshape(result))


def matching_axis(shape: Shape | None, axis: int, other: Shape | None) -> int | None:
    """The axis of `other` that a reshape turns into `axis` of `shape`, whole and by itself.

    Axes count from the end: -3 of (n, 8, h, w) matches -2 of (n, 8, ?). None if none is sure to.
    """
    if shape is None or other is None or len(shape) < -axis or not isinstance(shape[axis], int):
        return None
    for candidate in range(-len(other), 0):
        if other[candidate] != shape[axis]:
            continue
        same_before = _same_product(shape[:axis], other[:candidate])
        same_after = _same_product(shape[axis:], other[candidate:])
        if same_before or same_after:
            return candidate
    return None


def _cuts(source: Shape, target: Shape) -> list[tuple[int, int]]:
    """The pairs of positions, one in each shape, across which no elements move."""
    cuts = [(0, 0)]
    for i in range(len(source) + 1):
        for j in range(len(target) + 1):
            if j < cuts[-1][1]:
                continue
            if _same_product(source[:i], target[:j]) or _same_product(source[i:], target[j:]):
                cuts.append((i, j))
    return cuts


def _same_product(first: Shape, second: Shape) -> bool:
    """Whether the two surely have the same number of elements, whatever the symbols stand for."""
    if None in first or None in second or 0 in first or 0 in second:
        return False
    symbols = [sorted(size for size in shape if isinstance(size, str)) for shape in (first, second)]
    return symbols[0] == symbols[1] and known_product(first) == known_product(second)


def known_product(shape: Shape) -> int:
    """The product of the sizes that are numbers."""
    return math.prod(size for size in shape if isinstance(size, int))


def _joined(shape: Shape, change_shape: tuple[int, ...]) -> Shape:
    """Treat neighbouring unknown axes as one, if the change is constant along them.

    All but the first of them get size 1, which may leave just one unknown size to solve for.
    """
    joinable = [
        not isinstance(size, int) and change_size == 1
        for size, change_size in zip(shape, change_shape, strict=True)
    ]
    return tuple(
        1 if axis and joinable[axis] and joinable[axis - 1] else size
        for axis, size in enumerate(shape)
    )


def _solve(source: Shape, target: Shape) -> tuple[list[int], list[int]] | None:
    """Fill in two groups of axes that have the same product. At most one size may be unknown."""
    if sum(not isinstance(size, int) for size in source + target) > 1:
        return None
    total = max(known_product(source), known_product(target))
    before = _filled(source, total)
    after = _filled(target, total)
    if math.prod(before) == math.prod(after) > 0:
        return before, after
    return None


def _filled(shape: Shape, total: int) -> list[int]:
    missing = total // max(known_product(shape), 1)
    return [size if isinstance(size, int) else missing for size in shape]
