"""Recognise norms that are written out in plain operators, by following what each value means.

Exporters and authors order the same arithmetic in many ways, so no fixed pattern is matched. The
ONNX or PyTorch code (the *adapter*) makes a `Step` of each operator, and each value then gets a
`Meaning`:

    m = mean(x)          the mean of x
    d = x - m            x, centred
    v = mean(d ** 2)     a spread of x, to the power 2
    s = sqrt(v + ε)      a spread of x, to the power 1
    y = d / s            x divided by its own spread: a norm

`bnfold inspect` lists the norms that are found. A fold uses them to tell a norm's γ and β, which
runtimes fuse with it, from other arithmetic. A *value* is any key by which the adapter knows a
tensor, such as its name in ONNX.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape


class Does(Enum):
    """What a step does, in the same words for every framework."""

    MEAN = auto()
    SUM = auto()
    VARIANCE = auto()
    LENGTH = auto()
    """The root of the sum of squares."""
    NORM = auto()
    """A Layer, Instance, Group or RMS norm in one operator, with the statistics of its input."""
    STANDARDISE = auto()
    """Subtracts the mean over `axes` and divides by the deviation, in one operator."""
    POWER = auto()
    ADD = auto()
    """An addition or a subtraction."""
    MULTIPLY = auto()
    DIVIDE = auto()
    MATRIX_PRODUCT = auto()
    """A constant factor before one may be attention's scale, which runtimes fuse."""
    FLOOR = auto()
    """A lower bound, which some write in place of adding ε."""
    ROUND = auto()
    """A scale and shift before it belong to a quantizer, and are no BatchNorm."""
    COPY = auto()
    """The same numbers, perhaps in another type or repeated."""
    RESHAPE = auto()
    BIASED_LAYER = auto()
    """A Conv or Linear with a bias along `axes`. `inspect` reports a bias that a norm cancels."""
    SHAPE_ONLY = auto()
    """It reads only the shape or type of its input, so it does not count as a reader."""
    OTHER = auto()


# After these, a normalised value may still get its γ and β, and a mean or spread is still one.
_KEEP_NORMALISED = (Does.COPY, Does.RESHAPE, Does.MULTIPLY)
_KEEP_STATISTIC = (Does.RESHAPE, Does.FLOOR, Does.ADD, Does.DIVIDE)  # such as adding ε


@dataclass(eq=False)
class Step:
    """One operator of a model."""

    name: str
    does: Does
    inputs: Sequence[Hashable]
    """Activations only, in operand order."""
    output: Hashable
    constants: Callable[[], Sequence[Array]] = tuple
    axes: tuple[int, ...] = ()
    """The axes that it reduces, as the model writes them."""
    exponent: float = 1
    """The exponent of a POWER. For a VARIANCE it is 2, or 1 if the step gives the deviation."""
    source: Any = None
    """Whatever the adapter needs to find the operator again."""

    def vectors(self) -> tuple[Array, ...]:
        """Its constants of more than one number, which may be a γ or a β."""
        return tuple(array for array in self.constants() if array.size > 1)


class Is(Enum):
    """Whether a value holds some data, its mean, or its spread: a deviation or a variance."""

    DATA = auto()
    MEAN = auto()
    SPREAD = auto()


@dataclass(frozen=True)
class Meaning:
    """What a value holds: the earlier value `source`, its mean or its spread, to a power."""

    what: Is
    source: Hashable
    degree: float = 1
    """That power. A deviation is the spread to the power 1, and a variance to the power 2."""
    centred: bool = False
    """Whether the mean has been subtracted."""
    axes: tuple[int, ...] = ()
    parameters: tuple[Array, ...] = ()
    """The constant vectors that it was multiplied by on the way, which are the norm's γ."""
    is_length: bool = False
    """Whether the spread is a sum of squares, not a mean. Dividing by it makes unit vectors."""


class Steps:
    """One graph's steps, in running order."""

    def __init__(self, steps: Sequence[Step], shape_of: Callable[[Hashable], Shape | None]) -> None:
        self.all = steps
        self.shape_of = shape_of
        self.producers = {step.output: step for step in steps}
        self.readers: dict[Hashable, list[Step]] = defaultdict(list)
        for step in steps:
            if step.does is not Does.SHAPE_ONLY:
                for value in dict.fromkeys(step.inputs):
                    self.readers[value].append(step)
        self._meanings: dict[Hashable, Meaning] = {}
        self.spreads: dict[Step, Meaning] = {}
        """The steps that finish a written-out norm, each with the spread that it divides by."""
        self.normalised: dict[Hashable, Step] = {}
        """The values that a norm's γ or β would apply to, each with the step that normalised it."""
        for step in steps:
            self._read(step)
            passes_on = step.does in _KEEP_NORMALISED and len(step.inputs) == 1
            if step in self.spreads or step.does is Does.NORM:
                self.normalised[step.output] = step
            elif passes_on and step.inputs[0] in self.normalised:
                self.normalised[step.output] = self.normalised[step.inputs[0]]

    def only_reader(self, value: Hashable) -> Step | None:
        readers = self.readers.get(value, ())
        return readers[0] if len(readers) == 1 else None

    def rank(self, value: Hashable) -> int | None:
        shape = self.shape_of(value)
        return None if shape is None else len(shape)

    def meaning(self, value: Hashable) -> Meaning:
        return self._meanings.get(value) or Meaning(Is.DATA, value)

    def _read(self, step: Step) -> None:
        """Record what the step's output means, or that the step finishes a norm."""
        operands = [self.meaning(value) for value in step.inputs]
        found = None
        if step.does is Does.STANDARDISE:
            source = operands[0].source
            self.spreads[step] = Meaning(Is.SPREAD, source, centred=True, axes=step.axes)
        elif len(operands) == 1:
            found = _unary(step, operands[0])
        elif len(operands) == 2 and operands[0].source == operands[1].source:
            found = self._binary(step, *operands)
        if found is not None:
            self._meanings[step.output] = found

    def _binary(self, step: Step, first: Meaning, second: Meaning) -> Meaning | None:
        """What a step makes of two operands that come from one value. Records a finished norm."""
        if step.does is Does.DIVIDE:
            second = replace(second, degree=-second.degree)
        # Sort the operands as data, mean, spread, so that each case is written only once.
        first, second = sorted((first, second), key=lambda meaning: meaning.what.value)
        if step.does is Does.ADD:
            return _sum(first, second)
        if step.does not in (Does.MULTIPLY, Does.DIVIDE):
            return None
        is_divisor = second.what is Is.SPREAD and second.degree == -1
        if (first.what, first.degree) == (Is.DATA, 1) and is_divisor:
            centred = first.centred or self._mean_is_subtracted_later(step, second)
            parameters = (*first.parameters, *second.parameters)
            self.spreads[step] = replace(second, centred=centred, parameters=parameters)
        elif (first.what, first.centred) == (second.what, second.centred):
            return replace(first, degree=first.degree + second.degree)  # such as d * d
        return None

    def _mean_is_subtracted_later(self, step: Step, spread: Meaning) -> bool:
        """Whether a sum follows, as in Keras's `x * scale + (β - mean * scale)`."""
        after = self.only_reader(step.output)
        is_sum = after is not None and after.does is Does.ADD and len(after.inputs) == 2
        return spread.centred and is_sum


def _unary(step: Step, operand: Meaning) -> Meaning | None:
    """What a step with one activation makes of it. None if the result is simply new data."""
    does = step.does
    if does is Does.COPY:
        return operand
    if does is Does.POWER:
        return replace(operand, degree=operand.degree * step.exponent)
    # A constant factor on a spread, or on x - mean, is γ or Bessel's correction.
    takes_gamma = operand.what is Is.SPREAD or (operand.centred and operand.degree == 1)
    if does is Does.MULTIPLY and takes_gamma:
        return replace(operand, parameters=(*operand.parameters, *step.vectors()))
    if operand.what is not Is.DATA:
        return operand if does in _KEEP_STATISTIC else None
    match does, operand.degree:
        case Does.MEAN, 1:
            return replace(operand, what=Is.MEAN, axes=step.axes)
        case Does.MEAN, 2:
            return replace(operand, what=Is.SPREAD, axes=step.axes)
        case (Does.SUM, 2) | (Does.LENGTH, 1):
            return replace(operand, what=Is.SPREAD, axes=step.axes, is_length=True)
        case Does.VARIANCE, 1:
            spread = replace(operand, what=Is.SPREAD, centred=True, axes=step.axes)
            return replace(spread, degree=step.exponent)
    return None


def _sum(first: Meaning, second: Meaning) -> Meaning | None:
    kinds = first.what, first.degree, second.what, second.degree
    if kinds == (Is.DATA, 1, Is.MEAN, 1):  # x - E[x]
        return replace(first, centred=True)
    if kinds == (Is.MEAN, 2, Is.SPREAD, 2):  # E[x²] - E[x]²
        return replace(second, centred=True)
    return None
