"""Recognise norms that are written out in plain operators, by following what each value means.

Each adapter translates its operators to the kinds in `Does`. Exporters and authors order the same arithmetic in many
ways, so no fixed pattern is matched. A norm is wherever x, or x less its mean, is divided by a spread of that same x.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape


class Does(Enum):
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
    FLOOR = auto()
    """A lower bound, which some write in place of adding ε."""
    ROUND = auto()
    COPY = auto()
    """The same numbers, perhaps in another type or repeated."""
    RESHAPE = auto()
    BIASED_LAYER = auto()
    """A Conv or Linear that adds a bias along `axes`."""
    SHAPE_ONLY = auto()
    OTHER = auto()


_KEEP_NORMALISED = (Does.COPY, Does.RESHAPE, Does.MULTIPLY)


@dataclass(eq=False)
class Step:
    name: str
    does: Does
    inputs: Sequence[Hashable]
    """Activations only, in operand order."""
    output: Hashable
    constants: Callable[[], Sequence[Array]] = tuple
    axes: tuple[int, ...] = ()
    exponent: float = 1
    """The exponent, if the step is a POWER."""
    source: Any = None
    """Whatever the adapter needs to find the operator again."""

    def vectors(self) -> tuple[Array, ...]:
        return tuple(array for array in self.constants() if array.size > 1)


class Is(Enum):
    DATA = auto()
    MEAN = auto()
    SPREAD = auto()


@dataclass(frozen=True)
class Meaning:
    """What a value holds: `source`, its mean or its spread, to the power `degree`. A variance has degree 2."""

    what: Is
    source: Hashable
    degree: float = 1
    centred: bool = False
    axes: tuple[int, ...] = ()
    parameters: tuple[Array, ...] = ()
    is_length: bool = False
    """Whether the spread sums squares instead of averaging them. Dividing by it makes unit vectors."""


class Steps:
    """One graph's steps, in running order."""

    def __init__(self, steps: Sequence[Step], shape_of: Callable[[Hashable], Shape | None]) -> None:
        self.all, self.shape_of = steps, shape_of
        self.producers = {step.output: step for step in steps}
        self.readers: dict[Hashable, list[Step]] = defaultdict(list)
        for step in steps:
            for value in dict.fromkeys(step.inputs) if step.does is not Does.SHAPE_ONLY else ():
                self.readers[value].append(step)
        self._meanings: dict[Hashable, Meaning] = {}
        self.spreads = {step: spread for step in steps if (spread := self._read(step))}
        """The steps that finish a written-out norm, each with the spread that it divides by."""
        self.normalised: dict[Hashable, Step] = {}
        """The values that a norm's γ or β would be applied to, each with the step that normalised it."""
        for step in steps:
            if step in self.spreads or step.does is Does.NORM:
                self.normalised[step.output] = step
            elif (
                step.does in _KEEP_NORMALISED
                and len(step.inputs) == 1
                and step.inputs[0] in self.normalised
            ):
                self.normalised[step.output] = self.normalised[step.inputs[0]]

    def only_reader(self, value: Hashable) -> Step | None:
        readers = self.readers.get(value, ())
        return readers[0] if len(readers) == 1 else None

    def rank(self, value: Hashable) -> int | None:
        shape = self.shape_of(value)
        return None if shape is None else len(shape)

    def meaning(self, value: Hashable) -> Meaning:
        return self._meanings.get(value) or Meaning(Is.DATA, value)

    def _read(self, step: Step) -> Meaning | None:
        """Record what the step's output means. If the step finishes a norm, return the spread that it divides by."""
        operands, found = [self.meaning(value) for value in step.inputs], None
        if step.does is Does.STANDARDISE:
            return Meaning(Is.SPREAD, operands[0].source, centred=True, axes=step.axes)
        if len(operands) == 1:
            found = _unary(step, operands[0])
        elif len(operands) == 2:
            first, second = operands
            if step.does is Does.DIVIDE:
                second = replace(second, degree=-second.degree)
            if first.source != second.source:
                return None
            data, other = sorted((first, second), key=lambda meaning: meaning.what.value)
            scales = step.does in (Does.MULTIPLY, Does.DIVIDE)
            if scales and (data.what, data.degree, other.what, other.degree) == (
                Is.DATA,
                1,
                Is.SPREAD,
                -1,
            ):
                centred = data.centred or self._takes_offset(step, other)
                return replace(
                    other, centred=centred, parameters=(*data.parameters, *other.parameters)
                )
            found = (
                _product(data, other)
                if scales
                else _sum(data, other)
                if step.does is Does.ADD
                else None
            )
        if found is not None:
            self._meanings[step.output] = found
        return None

    def _takes_offset(self, step: Step, spread: Meaning) -> bool:
        after = self.only_reader(step.output)
        return (
            spread.centred
            and after is not None
            and after.does is Does.ADD
            and len(after.inputs) == 2
        )


def _unary(step: Step, operand: Meaning) -> Meaning | None:
    does, is_statistic = step.does, operand.what is not Is.DATA
    if does is Does.COPY or (
        is_statistic and does in (Does.RESHAPE, Does.FLOOR, Does.ADD, Does.DIVIDE)
    ):
        return operand
    if does is Does.POWER:
        return replace(operand, degree=operand.degree * step.exponent)
    if does is Does.MULTIPLY and operand.what is Is.SPREAD:  # γ, or Bessel's correction
        return replace(operand, parameters=(*operand.parameters, *step.vectors()))
    if (
        does is Does.MULTIPLY and operand.centred and operand.degree == 1
    ):  # γ * (x - mean) / deviation
        return replace(operand, parameters=(*operand.parameters, *step.vectors()))
    if not is_statistic and does is Does.MEAN and operand.degree in (1, 2):
        return replace(operand, what=Is.MEAN if operand.degree == 1 else Is.SPREAD, axes=step.axes)
    if not is_statistic and (does, operand.degree) in ((Does.SUM, 2), (Does.LENGTH, 1)):
        return replace(operand, what=Is.SPREAD, axes=step.axes, is_length=True)
    if not is_statistic and does is Does.VARIANCE and operand.degree == 1:
        return replace(operand, what=Is.SPREAD, degree=step.exponent, centred=True, axes=step.axes)
    return None


def _product(first: Meaning, second: Meaning) -> Meaning | None:
    if (first.what, first.centred) == (second.what, second.centred):
        return replace(first, degree=first.degree + second.degree)
    return None


def _sum(first: Meaning, second: Meaning) -> Meaning | None:
    kinds = first.what, first.degree, second.what, second.degree
    if kinds == (Is.DATA, 1, Is.MEAN, 1):
        return replace(first, centred=True)
    return (
        replace(second, centred=True) if kinds == (Is.MEAN, 2, Is.SPREAD, 2) else None
    )  # E[x²] - E[x]²
