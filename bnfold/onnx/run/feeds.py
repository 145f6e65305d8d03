"""Make inputs for a whole model: sizes for its dynamic axes, and values that it accepts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.errors import InputError
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.run.inputs import Input, describe_inputs
from bnfold.onnx.run.runtime import CannotRun, Feed
from bnfold.options import RunOptions
from bnfold.verification.data import read_arrays

INPUT_HINT = (
    "Give the sizes with --input-shape NAME:1,3,224,224 or real data with --inputs data.npz"
)
MAX_INPUT_ELEMENTS = 1 << 28
USUAL_SIZES = (64, 32, 48, 224, 128, 96, 256, 16, 8, 28, 320, 384, 512, 640, 299)
_MAX_GUESSED_ELEMENTS = 1 << 23

Result = TypeVar("Result")


class Guess(NamedTuple):
    """One guess at what the model accepts."""

    batch: int = 2
    size: int = USUAL_SIZES[0]
    last: int = USUAL_SIZES[0]
    """The size of a dynamic last axis. A width is often free where the height is not."""
    fill: int = 1
    """The value for integer inputs of unknown meaning, such as masks and lengths."""
    positive: bool = False
    """Whether floats must be positive."""


class Feeds:
    """Makes inputs for a model, from the user's data and shapes and from guesses.

    Args:
        root: The model's main graph, with its types inferred.
        options: The user's data, shapes and seed.
        constants: With these, made-up floats suit the model's own input normalisation.

    Raises:
        InputError: If the user's data or shapes do not fit the model.
        CannotRun: If an input is no tensor.
    """

    def __init__(
        self, root: Scope, options: RunOptions, constants: Constants | None = None
    ) -> None:
        self._seed = options.seed
        self._inputs = {item.name: item for item in describe_inputs(root, constants)}
        self._named_sizes: dict[str, int] = {}
        self._fix_shapes(options.input_shapes)
        self._batches: list[Feed] = [{}]
        if options.inputs is not None:
            data = read_arrays(options.inputs, list(self._inputs))
            data = {name: _converted(array, self._inputs[name]) for name, array in data.items()}
            self._batches = list(batches(root, data))
            self._fix_shapes({name: array.shape for name, array in self._batches[0].items()})
        self._made_up = [
            self._inputs[name] for name in self._inputs if name not in self._batches[0]
        ]

    @property
    def given_batches(self) -> int:
        """How many batches the user's data makes. Zero if some input is made up."""
        return 0 if self._made_up else len(self._batches)

    def _fix_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        names = list(self._inputs)
        for name, shape in shapes.items():
            if not name and len(names) == 1:
                name = names[0]
            if name not in names:
                raise InputError(
                    f"the shape {list(shape)} names no input of the model. "
                    f"Give NAME:SHAPE, with one of {names}"
                )
            self._fix_shape(self._inputs[name], tuple(shape))

    def _fix_shape(self, item: Input, shape: tuple[int, ...]) -> None:
        declared = item.shape
        if declared is None:
            declared = (None,) * len(shape)
        pairs = list(zip(declared, shape, strict=False))
        has_other_size = any(isinstance(dim, int) and dim != size for dim, size in pairs)
        if len(declared) != len(shape) or has_other_size:
            wanted = ["?" if dim is None else dim for dim in declared]
            raise InputError(
                f"the input '{item.name}' takes the shape {wanted}, not {list(shape)}. "
                "Give one that fits"
            )
        self._named_sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
        item.shape = shape

    def first_guesses(self) -> Iterator[Guess]:
        """Guesses to find one that runs, the most likely first. Each gives other inputs."""
        sizes = dict.fromkeys([*USUAL_SIZES, *range(1, 64)])
        has_integers = any(item.dtype.kind in "iu" for item in self._made_up)
        fills = (1, 0) if has_integers else (1,)
        seen: set[object] = set()
        for size, fill, batch in product(sizes, fills, (2, 1)):
            guess = Guess(batch, size, size, fill)
            shapes = self.shapes(guess)
            is_large = any(math.prod(shape) > _MAX_GUESSED_ELEMENTS for shape in shapes)
            if (shapes, fill) in seen or (seen and is_large):
                continue
            seen.add((shapes, fill))
            yield guess

    def variations(self, guess: Guess) -> Iterator[Guess]:
        """Guesses with other sizes than one that worked, the most different first.

        Another batch size alone does not count.
        """
        # Padding and strides treat odd sizes in another way than even ones.
        odd = (guess.size + 1) | 1
        if guess.size >= 64:
            odd = (guess.size // 2) | 1
        wider = guess.last + min(guess.last, 32)
        sizes = [(odd, odd + 2), (odd, odd), (guess.size, wider), (2 * guess.size, 2 * guess.last)]
        seen = {self.shapes(guess)}
        for size, last in sizes:
            other = guess._replace(size=size, last=last)
            if self.shapes(other) not in seen:
                seen.add(self.shapes(other))
                yield other._replace(batch=1)

    def shapes(self, guess: Guess) -> tuple[tuple[int, ...], ...]:
        """The shape of each input. Axes with one name get one size."""
        named_sizes = dict(self._named_sizes)

        def size_of(dim: Dim, guessed: int) -> int:
            if dim is None:
                return guessed
            if isinstance(dim, int):
                return dim
            total = 0
            for term in map(str.strip, dim.split("+")):  # exporters write "past_length + 1"
                total += int(term) if term.isdecimal() else named_sizes.setdefault(term, guessed)
            return total

        found = []
        for item in self._inputs.values():
            if item.shape is None:
                raise CannotRun(f"the model does not state the rank of its input '{item.name}'")
            guessed = [guess.batch, *[guess.size] * (len(item.shape) - 2), guess.last]
            found.append(tuple(map(size_of, item.shape, guessed)))
        return tuple(found)

    def make(self, guess: Guess, number: int) -> Feed:
        """The inputs for one run. Another `number` gives other values, or the user's next batch."""
        rng = np.random.default_rng([self._seed, number])
        feed = dict(self._batches[number % len(self._batches)])
        for item, shape in zip(self._inputs.values(), self.shapes(guess), strict=True):
            if item.name in feed:
                continue
            if math.prod(shape) > MAX_INPUT_ELEMENTS:
                raise CannotRun(
                    f"its input '{item.name}' would have over {MAX_INPUT_ELEMENTS:,} elements"
                )
            feed[item.name] = np.asarray(_values(item, shape, guess, rng), item.dtype)
        return feed

    def first_that_runs(
        self, guesses: Iterable[Guess], run: Callable[[Feed], Result]
    ) -> tuple[Guess, Feed, Result]:
        """The first guess on which `run` succeeds, with its inputs and the result.

        Raises:
            CannotRun: The error of the first guess, if none runs.
        """
        errors = []
        for guess in guesses:
            feed = self.make(guess, 0)
            try:
                return guess, feed, run(feed)
            except CannotRun as error:
                errors.append(error)
        raise errors[0]


def batches(root: Scope, data: Feed, elements: int | None = None) -> Iterator[Feed]:
    """Cut data into batches of the size that the model demands, or of about that many `elements`.

    Data whose arrays differ in length is not cut.
    """
    lengths = {len(array) if array.ndim else 0 for array in data.values()}
    length = min(lengths)
    first_axes = {(root.type_of(name).shape or (None,))[0] for name in data}
    demanded = {size for size in first_axes if isinstance(size, int)}
    if len(lengths) > 1 or len(demanded) > 1 or length < max(demanded, default=1):
        yield data
        return
    if demanded:
        size = max(1, *demanded)
        length -= length % size
    elif elements:
        total = sum(array.size for array in data.values())
        size = max(1, elements * length // max(1, total))
    else:
        size = length
    for start in range(0, length, size):
        yield {name: array[start : start + size] for name, array in data.items()}


def _values(item: Input, shape: tuple[int, ...], guess: Guess, rng: np.random.Generator) -> Array:
    if item.dtype.kind == "O":
        raise CannotRun(f"bnfold cannot make up strings for its input '{item.name}'")
    if item.dtype.kind == "b" or item.is_mask:
        if math.prod(shape) == 1:
            return np.ones(shape)
        return rng.random(shape) < 0.8
    if item.dtype.kind in "iu":
        limit = np.iinfo(item.dtype).max + 1
        if item.choices or item.dtype.itemsize == 1:
            return rng.integers(min(item.choices or limit, limit), size=shape)
        return np.full(shape, guess.fill)
    if guess.positive:
        return rng.uniform(0.05, 1, shape)
    return _with_statistics(item, rng.standard_normal(shape, np.float32))


def _with_statistics(item: Input, noise: Array) -> Array:
    """Standard normal noise, moved to the mean and deviation that the model expects."""
    try:
        mean = np.broadcast_to(item.mean, noise.shape)
        deviation = np.broadcast_to(item.deviation, noise.shape)
    except ValueError:  # the normalisation enlarges the input
        return noise
    largest = 6e4 if item.dtype == np.float16 else 1e30
    return np.asarray(np.clip(mean + deviation * noise, -largest, largest))


def _converted(array: Array, item: Input) -> Array:
    """The user's data in the input's type. Only floats may be rounded."""
    if item.dtype.kind == "O":
        return array.astype(object)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(item.dtype)
        if item.dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise InputError(
        f"the data for '{item.name}' does not fit its type, {item.dtype}. Save it in that type"
    )
