"""The cost rule, which decides every merge.

An operator's time is estimated as its multiplications, plus a fixed number of multiplications for
each number that it reads or writes. `benchmarks/merge_costs.py` checks the rule against the clock.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from bnfold.core.graph import Graph, Shape
from bnfold.core.kernels import Kernel
from bnfold.core.layer import Form, Layer

_PER_NUMBER = 8
"""Reading or writing one number takes about as long as this many multiplications in a layer."""
_NEARLY_FREE = 0.01
"""The share of its traffic that counts for an operator that runtimes often fuse or do in place."""
_MAX_MULTIPLICATIONS = 1.05
"""Over 1, since a merge also saves additions. It keeps low-rank and separable pairs apart."""
_MAX_WEIGHTS = 2
_MAX_TIME_WITH_MORE_OPERATORS = 0.9
_CALL = 2e4
"""Starting an operator takes about as long as this many multiplications."""
_ASSUMED_SIZE = 64
"""Stands in for a dynamic size, other than the batch."""


class Cost(NamedTuple):
    """What some operators take to run."""

    multiplications: float = 0
    traffic: float = 0
    """The numbers that are read and written, weights included."""
    weights: int = 0
    operators: int = 0

    @property
    def time(self) -> float:
        return self.multiplications + _PER_NUMBER * self.traffic


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def pays(old: Cost, new: Cost) -> bool:
    """Whether operators that cost `new` should take the place of ones that cost `old`."""
    if new.multiplications > _MAX_MULTIPLICATIONS * old.multiplications:
        return False
    if new.weights > _MAX_WEIGHTS * old.weights:
        return False
    added = new.operators - old.operators
    if added > 0:  # the gain must be clear, since more operators give a runtime less to fuse
        return new.time + added * _CALL <= _MAX_TIME_WITH_MORE_OPERATORS * old.time
    return is_less(new.time, old.time)


def is_less(first: float, second: float) -> bool:
    """Compare two times, allowing for rounding."""
    return first < second - 1e-9 * abs(first)


def of_layer(kernel: Kernel, in_pixels: float, out_pixels: float) -> Cost:
    pixels = in_pixels if kernel.transposed else out_pixels
    traffic = in_pixels * kernel.inputs + out_pixels * kernel.outputs + kernel.weight_count
    return Cost(pixels * kernel.weight_count, traffic, kernel.weight_count, 1)


def of_step(read: float, written: float, taps: int = 0) -> Cost:
    """An operator without weights. A pool counts a multiplication for each of its `taps`."""
    return Cost(written * taps, read + written, 0, 1)


def of_cheap_step(size: float) -> Cost:
    """A Pad, Concat or Reshape. Removing one is worth only as much as to break a tie."""
    return Cost(0, _NEARLY_FREE * size, 0, 1)


def of_sum(size: float, operands: int) -> Cost:
    return Cost(0, 3 * size * (operands - 1), 0, operands - 1)


def assumed_size(shape: Shape | None) -> float:
    """A tensor's number of elements, with a batch of 1 and typical sizes where they are dynamic."""
    if shape is None:
        return _ASSUMED_SIZE**2
    sizes = [size if isinstance(size, int) else _ASSUMED_SIZE for size in shape]
    if shape and not isinstance(shape[0], int):
        sizes[0] = 1
    return max(math.prod(sizes), 1)


def size_ratio(first: Shape | None, second: Shape | None) -> float | None:
    """How many times the elements of `second` those of `first` are, if the shapes tell.

    Dynamic sizes must be the same symbols on both sides. A dynamic batch is taken to be equal.
    """
    if not first or not second:
        return None
    if not isinstance(first[0], int) and not isinstance(second[0], int):
        first, second = first[1:], second[1:]
    symbols = [[size for size in shape if not isinstance(size, int)] for shape in (first, second)]
    if symbols[0] != symbols[1] or None in symbols[0]:
        return None
    counts = [
        math.prod(size for size in shape if isinstance(size, int)) for shape in (first, second)
    ]
    return counts[0] / counts[1] if all(counts) else None


def count_multiplications(graph: Graph) -> int | None:
    """The multiplications in the layers with stored weights, with a dynamic batch taken as 1.

    None if they depend on another dynamic size.
    """
    count = 0
    for node in graph.nodes:
        layer = node.op
        if not isinstance(layer, Layer) or layer.form is not Form.PRODUCT:
            continue
        if layer.inputs_first and len(layer.weight_shape) > 2:  # a transposed convolution
            shape, axis = node.inputs[0].shape, layer.in_axis
        else:
            shape, axis = node.outputs[0].shape, layer.out_axis
        if shape is None or len(shape) < -axis:
            return None
        pixels = list(shape)
        pixels[axis] = 1
        if not all(isinstance(size, int) for size in pixels[1:]):
            return None
        count += int(assumed_size(tuple(pixels))) * math.prod(layer.weight_shape)
    return count
