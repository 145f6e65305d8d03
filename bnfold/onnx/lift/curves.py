"""How far operators that block a fold can magnify a value, or a small change in it."""

import math
from collections.abc import Container, Hashable

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.graph import Node
from bnfold.core.negligible import Behaviour, Curve, Product, bounded
from bnfold.core.ops import Opaque, Sum
from bnfold.core.steps import Does, Step, Steps
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.steps import read_steps
from bnfold.onnx.model.scope import OnnxNode

_CURVES = {
    **dict.fromkeys(("Tanh", "Sin", "Softsign"), Curve(bound=1)),
    **dict.fromkeys(("Gelu", "HardSwish", "Mish", "Swish"), Curve(slope=1.5)),
    "Erf": Curve(slope=1.2, bound=1),
    "Neg": Curve(),
    "Sigmoid": Curve(offset=1, bound=1, beside=1),
    "Softmax": Curve(offset=1, bound=1, beside=1, by_element=False),
    "Softplus": Curve(offset=1, beside=1),
}
_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization")
_STANDARD_SCORE = 10


def largest_of(array: Array) -> float:
    """The largest magnitude, found without a copy of the array. Infinite unless it holds numbers, and no NaN."""
    if array.dtype.kind not in "fiu" or np.isnan(top := array.max(initial=0)):
        return math.inf
    return max(float(top), -float(array.min(initial=0)))


def standardised(context: Context) -> set[Hashable]:
    """The results of written-out norms that hold no constant factor."""
    steps = read_steps(context)
    return {
        step.output
        for step, spread in steps.spreads.items()
        if not _has_factor(steps, step, spread.source)
    }


def _has_factor(steps: Steps, last: Step, source: Hashable) -> bool:
    waiting, seen = [last], {source}
    while waiting:
        step = waiting.pop()
        is_scaling = step.does in (Does.MULTIPLY, Does.DIVIDE) or step.source.kind == "Div"
        if (
            is_scaling
            and len(step.inputs) == 1
            and any((array != 1).any() for array in step.constants())
        ):
            return True
        waiting += [
            steps.producers[value]
            for value in step.inputs
            if value not in seen and value in steps.producers
        ]
        seen.update(step.inputs)
    return False


def behaviour(context: Context, norms: Container[Hashable], lifted: Node) -> Behaviour:
    """`norms` is what `standardised` returns."""
    node: OnnxNode = lifted.source[0]
    is_opaque = isinstance(lifted.op, Opaque)
    if not lifted.outputs or context.opset < 7:
        return lifted.op
    if lifted.outputs[0].name in norms:
        return bounded(_STANDARD_SCORE)

    def largest(position: int, default: float) -> float:
        if not node.input(position):
            return abs(default)
        array = context.optional(node.inputs[position])
        return math.inf if array is None else largest_of(array)

    match node.kind:
        case "PRelu" | "LeakyRelu" | "Elu":
            return Curve(slope=max(1, largest(1, node.get("alpha", 1))))
        case "ReduceSum" | "LSTM" | "GRU" | "RNN":
            return Opaque()
        case "Clip" if is_opaque:
            ends = largest(1, node.get("min", math.inf)), largest(2, node.get("max", math.inf))
            if all(context.is_constant(name) for name in node.inputs[1:] if name):
                return Curve(
                    offset=max((end for end in ends if end < math.inf), default=0), bound=max(ends)
                )
        case "HardSigmoid" if alpha := abs(node.get("alpha", 0.2)):
            return Curve(slope=alpha, offset=1, bound=1, beside=abs(node.get("beta", 0.5)) / alpha)
        case "Mul" if is_opaque:
            return Product()
        case "Add" | "Sub" if is_opaque:
            return Sum((1.0, 1.0))
        case "Gather" if context.is_constant(node.inputs[0]):
            return bounded(largest(0, 0))
        case "Cast" if (
            is_opaque and node.inputs[0] in context.scope.inputs
        ):  # as from an image's bytes
            return Curve()
        case kind if kind in _NORMS:
            return bounded(_STANDARD_SCORE * largest(1, 1) + largest(2, 0))
    return _CURVES.get(node.kind, lifted.op) if is_opaque else lifted.op
