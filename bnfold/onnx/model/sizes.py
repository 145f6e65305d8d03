"""Follow tensor sizes through the nodes that compute with them, where some sizes are dynamic.

Exporters write `x.reshape(x.size(0), -1, h * w)` as Shape, Gather, Mul, Concat and Reshape. To know
the result's shape, shape inference (`shapes.py`) needs the values of those small integer tensors.
That shape tells a fold where a BatchNorm's channels lie on the other side of the Reshape.

A `Dim` is a number, a symbol that stands for one dynamic size, or None if nothing is known. A
product is a symbol too, spelled with its factors in order, so equal products are equal strings:

    Shape([n, 8, h, w]) → Gather → Mul        "h*w"
    Reshape([n, 8, h, w], [n, -1, "h*w"])     [n, 8, "h*w"]

Nothing is guessed: any other arithmetic on a symbol gives None. An `OnnxNode` wraps a `NodeProto`.
"""

import math
from collections.abc import Mapping, Sequence

from bnfold.core.graph import Dim, Shape
from bnfold.onnx.model.evaluation import python_slice
from bnfold.onnx.model.scope import OnnxNode

_MAX_LENGTH = 1024  # of a vector that is followed. A Split's list of sizes can be long.
_TO_THE_END = 2**63 - 1  # the end that exporters give a Slice for `x[start:]`
_MOST_SYMBOLS = 8  # in one product. Squaring a size again and again must not fill the memory.

Sizes = Sequence[Dim]
"""The elements of an integer scalar or vector."""
Operands = Mapping[int, Sizes | None]
"""The elements of a node's inputs, by position. An input that is left out has no entry.

The entry is None if the input is not an integer scalar or vector of known length.
"""


def length(shape: Shape | None) -> int | None:
    """The number of elements in a scalar or a short vector. None for any other tensor."""
    if shape is None or len(shape) > 1:
        return None
    size = shape[0] if shape else 1
    return size if isinstance(size, int) and size <= _MAX_LENGTH else None


def product(sizes: Sizes, divisors: Sizes = ()) -> Dim:
    """The product of `sizes`, divided by that of `divisors`. None if it is not known.

    Numbers alone are rounded down, as by ONNX's Div. With symbols the division must be exact.
    """
    if None in sizes or None in divisors:
        return None
    number, symbols = _factors(sizes)
    divisor, divisor_symbols = _factors(divisors)
    if not 0 <= number < 2**63 or divisor <= 0 or len(symbols) > _MOST_SYMBOLS:
        return None
    if symbols and (not number or number % divisor):
        return None
    for symbol in divisor_symbols:
        if symbol not in symbols:
            return None
        symbols.remove(symbol)
    number //= divisor
    if not symbols:
        return number
    return "*".join(symbols if number == 1 else [str(number), *symbols])


def _factors(sizes: Sizes) -> tuple[int, list[str]]:
    """A product as one number and a sorted list of plain symbols."""
    parts = [part for size in sizes for part in str(size).split("*")]
    numbers = [part for part in parts if part.lstrip("-").isdecimal()]
    return math.prod(map(int, numbers)), sorted(part for part in parts if part not in numbers)


def computed_sizes(node: OnnxNode, operands: Operands) -> Sizes | None:
    """The elements of a node's results, one result after the other. None if they are not known."""
    known = [operand for operand in operands.values() if operand is not None]
    if not known or len(known) < len(operands):
        return None
    match node.kind:
        case "Cast" | "Identity" | "Reshape" | "Split" | "Squeeze" | "Unsqueeze":
            return known[0]  # the same elements, in the same order
        case "Concat":
            return [size for operand in known for size in operand]
        case "Gather":
            return [known[0][index] if isinstance(index, int) else None for index in known[1]]
        case "Slice":  # before opset 10, its bounds are attributes
            starts = operands.get(1) or node.get("starts")
            ends = operands.get(2) or node.get("ends")
            steps = operands.get(4, [1])
            match starts, ends, steps:
                case [int(start)], [int(end)], [int(step)]:
                    return known[0][python_slice(start, end, step, len(known[0]))]
        case "Add" | "Div" | "Equal" | "Mul" | "Sub" | "Where":
            longest = max(map(len, known))
            spread = [list(operand) * (longest // len(operand)) for operand in known]
            return [_elementwise(node.kind, *each) for each in zip(*spread, strict=True)]
    return None


def _elementwise(kind: str, first: Dim, second: Dim, third: Dim = None) -> Dim:
    """One element of a node's result. PyTorch exports `expand(n, -1)` with Equal and Where."""
    match kind, first, second:
        case "Mul", _, _:
            return product([first, second])
        case "Div", _, _:
            return product([first], [second])
        case "Add", int(left), int(right):
            return left + right
        case "Sub", int(left), int(right):
            return left - right
        case "Equal", int(left), int(right):
            return int(left == right)
        case "Equal", str(), -1:  # a symbol is a size, so it is never -1
            return 0
        case "Where", int(condition), _:
            return second if condition else third
    return None


def shape_from_sizes(node: OnnxNode, shape: Shape | None, operands: Operands) -> Shape | None:
    """The result's shape, for the operators that onnx infers only from plain numbers.

    `shape` is that of the node's first input.
    """
    if node.kind == "Reshape":
        return _reshaped(shape, _as_shape(operands.get(1)), bool(node.get("allowzero")))
    if node.kind == "ConstantOfShape":
        return _as_shape(operands.get(0))
    if node.kind == "Resize" and "axes" not in node.attributes:
        is_exact = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        target = operands.get(3)  # empty or left out, if it resizes by scales
        return _as_shape(target) if target and is_exact else None
    if shape is None:
        return None
    if node.kind == "Flatten":
        axis = node.get("axis", 1)
        return product(shape[:axis]), product(shape[axis:])
    if node.kind == "Expand":
        return _broadcast(shape, _as_shape(operands.get(1)))
    if node.kind == "Tile":
        repeats = operands.get(1) or [None] * len(shape)
        return tuple(product(pair) for pair in zip(shape, repeats, strict=True))
    if node.kind == "Slice":
        return _sliced(shape, operands)
    return None


def _as_shape(sizes: Sizes | None) -> Shape | None:
    """The sizes as a shape, in which a negative number becomes None."""
    if sizes is None:
        return None
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)


def _reshaped(shape: Shape | None, target: Shape | None, allows_zero: bool) -> Shape | None:
    """A 0 copies the input's size, and one unknown size, such as a -1, follows from the others."""
    if target is None:
        return None
    result = list(target)
    for axis, size in enumerate(target):
        if size == 0 and not allows_zero:
            result[axis] = shape[axis] if shape else None
    if shape is not None and result.count(None) == 1:
        result[result.index(None)] = product(shape, [size for size in result if size is not None])
    return tuple(result)


def _broadcast(first: Shape, second: Shape | None) -> Shape | None:
    """Where two different symbols meet, either may be 1, so the result is not known."""
    if second is None:
        return None
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    result: list[Dim] = []
    for pair in zip(*padded, strict=True):
        not_one = set(pair) - {1}
        numbers = {size for size in not_one if isinstance(size, int)}
        candidates = numbers or not_one or {1}  # a symbol that meets a number is that number, or 1
        result.append(candidates.pop() if len(candidates) == 1 else None)
    return tuple(result)


def _sliced(shape: Shape, operands: Operands) -> Shape | None:
    """Whatever its bounds, a Slice keeps the axes that it does not name, or takes whole."""
    axes = operands.get(3)
    if not axes:
        return None
    unknown = [None] * len(axes)
    steps = operands.get(4, [1] * len(axes))
    bounds = (each or unknown for each in (operands[1], operands[2], steps))
    result = list(shape)
    for axis, start, end, step in zip(axes, *bounds, strict=True):
        if not isinstance(axis, int):
            return None
        if (start, end, step) != (0, _TO_THE_END, 1):
            result[axis] = None
    return tuple(result)
