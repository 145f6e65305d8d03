"""Estimate whether a merge makes a model faster. One that does not pay is not made.

A *merge* replaces linear operators, such as parallel 3×3 and 1×1 Convs, by fewer or cheaper ones.

Time is counted in units of one multiplication in a large layer: an operator's multiplications, plus
a price for each number that it reads or writes. The constants are fitted to ONNX Runtime and
OpenVINO on a CPU, and `benchmarks/merge_costs.py` checks them against measured times.

A `Kernel` is a convolution or a matrix, with a weight for each of its *taps* (9 in a 3×3). A *step*
is an operator without weights. In a `Shape`, each size is a number, a symbol, or None if unknown.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from bnfold.core.graph import Graph, Shape
from bnfold.core.kernels import Kernel
from bnfold.core.layer import Form, Layer
from bnfold.core.reshape import known_product

# The time for each number that an operator reads or writes.
_IN_LAYER_OR_SUM = 8
_IN_STEP = 32  # a resize, pool, slice or transpose
_IN_CHEAP_STEP = 0.1  # a Pad, Concat or Reshape, which runtimes often fuse or do in place
_SCATTERED = 80  # each tap's product in a transposed convolution

_CHANNEL_BLOCK = 16  # a wide convolution is padded to a multiple of this many input channels
_LOSS_PER_TAP = 0.002  # a large kernel is a little slower for each multiplication
_OPERATOR_START = 2e4  # the time to start one more operator
_ASSUMED_SIZE = 64  # for a dynamic size other than the batch

# What a merge may need, as a multiple of what it replaces.
_MAX_MULTIPLICATIONS = 1.05  # this keeps low-rank and separable pairs apart
MAX_WEIGHTS = 2
# A merge that removes no operator must save a tenth, since moved operators may no longer be fused.
_MAX_TIME = 0.9


class Cost(NamedTuple):
    """What some operators take to run."""

    time: float = 0
    multiplications: float = 0
    weights: int = 0
    operators: int = 0


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def pays(old: Cost, new: Cost) -> bool:
    """Whether operators that cost `new` should take the place of ones that cost `old`."""
    if new.multiplications > _MAX_MULTIPLICATIONS * old.multiplications:
        return False
    if new.weights > MAX_WEIGHTS * old.weights:
        return False
    added = new.operators - old.operators
    if added >= 0:
        return new.time + added * _OPERATOR_START <= _MAX_TIME * old.time
    return is_less(new.time, old.time)


def is_less(first: float, second: float) -> bool:
    """Compare two times, allowing for rounding."""
    return first < second - 1e-9 * abs(first)


def of_layer(kernel: Kernel, in_pixels: float, out_pixels: float) -> Cost:
    """A Conv or Linear. The pixels are the numbers of elements in one channel."""
    taps = math.prod(kernel.shape)
    multiplications = kernel.weight_count * (in_pixels if kernel.transposed else out_pixels)
    time = multiplications * (1 + _LOSS_PER_TAP * taps)
    # `rank` counts the spatial axes, so it is 0 for a Linear.
    if kernel.rank and kernel.groups == 1 and kernel.in_channels > _CHANNEL_BLOCK:
        time *= math.ceil(kernel.in_channels / _CHANNEL_BLOCK) * _CHANNEL_BLOCK / kernel.in_channels
    numbers = (
        in_pixels * kernel.in_channels + out_pixels * kernel.out_channels + kernel.weight_count
    )
    time += _IN_LAYER_OR_SUM * numbers
    if kernel.transposed:
        time += _SCATTERED * in_pixels * kernel.out_channels * taps
    return Cost(time, multiplications, kernel.weight_count, operators=1)


def of_step(read: float, written: float, taps: int = 0) -> Cost:
    """An operator without weights. A pool counts a multiplication for each of its `taps`."""
    multiplications = written * taps
    return Cost(multiplications + _IN_STEP * (read + written), multiplications, operators=1)


def of_cheap_step(size: float) -> Cost:
    return Cost(_IN_CHEAP_STEP * size, operators=1)


def of_sum(size: float, operands: int) -> Cost:
    additions = operands - 1  # each reads two tensors and writes one
    return Cost(_IN_LAYER_OR_SUM * 3 * size * additions, operators=additions)


def assumed_size(shape: Shape | None) -> float:
    """A tensor's number of elements, with a batch of 1 and typical sizes where they are dynamic."""
    if shape is None:
        return _ASSUMED_SIZE**2
    sizes = [size if isinstance(size, int) else _ASSUMED_SIZE for size in shape]
    if shape and not isinstance(shape[0], int):
        sizes[0] = 1
    return max(math.prod(sizes), 1)


def size_ratio(first: Shape | None, second: Shape | None) -> float | None:
    """The number of elements in `first` divided by that in `second`, if the shapes tell.

    Dynamic sizes must be the same symbols on both sides. A dynamic batch is taken to be equal.
    """
    if not first or not second:
        return None
    if not isinstance(first[0], int) and not isinstance(second[0], int):
        first = first[1:]
        second = second[1:]
    symbols = [[size for size in shape if not isinstance(size, int)] for shape in (first, second)]
    if symbols[0] != symbols[1] or None in symbols[0]:
        return None
    counts = known_product(first), known_product(second)
    return counts[0] / counts[1] if all(counts) else None


def count_multiplications(graph: Graph) -> int | None:
    """The multiplications in the layers with stored weights, with a dynamic batch taken as 1.

    The report shows this count before and after. None if it depends on another dynamic size.
    """
    count = 0
    for node in graph.nodes:
        layer = node.op
        if not isinstance(layer, Layer) or layer.form is not Form.CONV_OR_LINEAR:
            continue
        if layer.inputs_first and len(layer.weight_shape) > 2:  # a transposed convolution
            shape = node.inputs[0].shape
            axis = layer.in_axis
        else:
            shape = node.outputs[0].shape
            axis = layer.out_axis
        if shape is None or len(shape) < -axis:
            return None
        pixels = list(shape)
        pixels[axis] = 1
        if not all(isinstance(size, int) for size in pixels[1:]):
            return None
        count += int(assumed_size(tuple(pixels))) * math.prod(layer.weight_shape)
    return count
