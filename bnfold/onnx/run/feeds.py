"""Find inputs that a model, or a part of one, runs on: guess the unknown sizes, and try.

A *feed* is the arrays for one run, by name. Verification and timing both get theirs here. An
`Input` describes one of those tensors: its declared `shape`, the user's `given_shape` and `batches`
of real data if there are any, and hints about its values. A `Guess` fills in the rest. For the
shape ["n", 3, "h", "w"] the guesses are (2, 3, 64, 64), (1, 3, 64, 64), (2, 3, 32, 32) and so on,
until one runs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.tensors import is_external
from bnfold.onnx.run.inputs import Input
from bnfold.onnx.run.runtime import CannotRun, Feed, Outputs
from bnfold.verification.difference import first_nan

INPUT_HINT = (
    "Give the sizes with --input-shape NAME:1,3,224,224 or real data with --inputs data.npz"
)
MAX_INPUT_ELEMENTS = 1 << 28
_MAX_GUESSED_ELEMENTS = 1 << 23
_LARGEST_SHAPE_ARGUMENT = 64  # elements; inference may need the values of smaller initializers
_USUAL_SIZES = (64, 32, 48, 224, 128, 96, 256, 16, 8, 28, 320, 384, 512, 640, 299)


class Guess(NamedTuple):
    """Values for whatever is not known about the inputs."""

    batch: int = 2
    size: int = 64
    last_size: int = 64
    """The size of the last axis. A width is often free where the height is not."""
    fill: int = 1
    """The value for integers of unknown meaning, such as masks and lengths."""
    channels: int | None = None
    """The size of `channel_axis`, where a layer's weight suggests one."""
    rank: int = 4
    """For an input that does not declare one."""
    channel_axis: int = 1
    positive: bool = False
    """Whether floats must be positive."""

    def shape(self, rank: int) -> list[int]:
        """The guessed size of each axis: (batch, size, ..., size, last_size)."""
        sizes = [self.batch, *[self.size] * (rank - 2), self.last_size][:rank]
        if self.channels and rank:
            sizes[self.channel_axis % rank] = self.channels
        return sizes


class FeedMaker:
    """Makes feeds for these inputs."""

    def __init__(self, inputs: Sequence[Input], seed: int) -> None:
        self._inputs = inputs
        self._seed = seed
        self.failed_batches: dict[int, str] = {}
        """The error of each later batch of real data that did not run, by its number from 1."""

    def guesses(self, first_size: int = 64, channel_counts: Sequence[int] = ()) -> Iterator[Guess]:
        """Yield guesses that each give another feed, the likeliest first.

        A guess that makes an input larger than `_MAX_GUESSED_ELEMENTS` is skipped. The first is
        exempt, so that a model whose declared shapes are that large is still tried.
        """
        sizes = dict.fromkeys([first_size, *_USUAL_SIZES, *range(1, 64)])
        # An integer input has a `value_count` if it is known to hold indices or pixels.
        has_fill = any(item.dtype.kind in "iu" and not item.value_count for item in self._inputs)
        fills = (1, 0) if has_fill else (1,)
        ranks = (4, 3, 2, 5) if any(item.shape is None for item in self._inputs) else (4,)
        axes = (1, -1, 0) if channel_counts else (1,)
        batches = (2, 1)
        choices = product(sizes, fills, batches, (*channel_counts, None), ranks, axes)
        seen: set[object] = set()
        for size, fill, batch, channels, rank, axis in choices:
            guess = Guess(batch=batch, size=size, last_size=size, fill=fill, rank=rank)
            guess = guess._replace(channels=channels, channel_axis=axis)
            shapes = tuple(self.shapes(guess).values())
            is_large = any(math.prod(shape) > _MAX_GUESSED_ELEMENTS for shape in shapes)
            is_first = not seen
            if is_first or not (is_large or (shapes, fill) in seen):
                seen.add((shapes, fill))
                yield guess

    def accepted_by_inference(self, guesses: Iterator[Guess], model: Model) -> Iterator[Guess]:
        """The first guess, and the others that shape inference accepts for this whole model.

        ONNX Runtime can take long to refuse a size, or crash on it.
        """
        yield next(guesses)
        light = _without_weights(model.proto)
        is_trusted = _has_consistent_shapes(light)  # if it rejects even free sizes, it is no guide
        for guess in guesses:
            shapes = self.shapes(guess)
            for value in light.graph.input:
                dims = value.type.tensor_type.shape.dim
                for dim, size in zip(dims, shapes.get(value.name, ()), strict=False):
                    dim.dim_value = size
            if not is_trusted or _has_consistent_shapes(light):
                yield guess

    def shapes(self, guess: Guess) -> dict[str, tuple[int, ...]]:
        """The shape of each input. Axes with one name get one size."""
        named_sizes: dict[Dim, int] = {}
        for item in self._inputs:
            named_sizes.update(zip(item.shape or (), item.given_shape or (), strict=False))

        def size_of(dim: Dim, guessed: int) -> int:
            if dim is None:
                return guessed
            total = 0
            for term in map(str.strip, str(dim).split("+")):  # exporters write "past_length + 1"
                total += int(term) if term.isdecimal() else named_sizes.setdefault(term, guessed)
            return total

        shapes = {}
        for item in self._inputs:
            dims = item.shape if item.given_shape is None else item.given_shape
            if dims is None:
                dims = (None,) * guess.rank
            shapes[item.name] = tuple(map(size_of, dims, guess.shape(len(dims))))
        return shapes

    def _make(self, guess: Guess, number: int = 0) -> Feed:
        """The feed for one run. Another `number` gives other values, or the user's next batch."""
        rng = np.random.default_rng([self._seed, number])
        shapes = self.shapes(guess)
        feed = {}
        for item in self._inputs:
            if item.batches:
                feed[item.name] = item.batches[number % len(item.batches)]
            else:
                values = _made_up_values(item, shapes[item.name], guess, rng)
                feed[item.name] = np.asarray(values, item.dtype)
        return feed

    def find_runs(
        self, guesses: Iterable[Guess], run: Callable[[Feed], Outputs]
    ) -> Iterator[tuple[Feed, Outputs]]:
        """Try guesses until `run` accepts one, and yield feeds with their outputs.

        After that first feed come the later batches of real data, and then a feed of other sizes
        if some are free. A later batch that does not run is recorded in `failed_batches`.

        Raises:
            CannotRun: The first guess's error, if none runs.
        """
        errors = []  # their messages only, since a traceback holds on to the feed
        for guess in guesses:
            feed = self._make(guess)
            try:
                outputs = run(feed)
                break
            except CannotRun as error:
                errors.append(str(error))
        else:
            raise CannotRun(errors[0])
        has_made_up_values = not all(item.batches for item in self._inputs)
        if has_made_up_values and first_nan(outputs):
            guess = guess._replace(positive=True)  # the model may take a logarithm or a root
            feed = self._make(guess)
            outputs = run(feed)
        yield feed, outputs
        batch_count = max((len(item.batches) for item in self._inputs), default=0)
        for number in range(1, batch_count):
            try:
                feed = self._make(guess, number)
                yield feed, run(feed)
            except CannotRun as error:
                self.failed_batches[number + 1] = str(error)
        for other in self._other_sizes(guess):
            with suppress(CannotRun):  # an axis may not be as free as it is declared
                feed = self._make(other, number=1)
                outputs = run(feed)
                if not first_nan(outputs):  # too small a size can give the mean of an empty tensor
                    yield feed, outputs
                    return

    def _other_sizes(self, guess: Guess) -> Iterator[Guess]:
        """Guesses that differ from this one in more than the batch, the most different first."""
        # Padding and strides treat odd sizes in another way than even ones.
        odd = (guess.size + 1) | 1
        if guess.size >= 64:
            odd = (guess.size // 2) | 1
        wider = guess.last_size + min(guess.last_size, 32)
        doubled = 2 * guess.size, 2 * guess.last_size
        seen = [self.shapes(guess)]
        for size, last_size in (odd, odd + 2), (odd, odd), (guess.size, wider), doubled:
            other = guess._replace(size=size, last_size=last_size)
            if self.shapes(other) not in seen:
                seen.append(self.shapes(other))
                yield other._replace(batch=1)


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that takes its large initializers as inputs, and declares no inner shapes."""
    light = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import)
    light.graph.node.extend(model.graph.node)
    stored = {tensor.name for tensor in model.graph.initializer}
    light.graph.input.extend(value for value in model.graph.input if value.name not in stored)
    for tensor in model.graph.initializer:
        if is_external(tensor) or math.prod(tensor.dims) > _LARGEST_SHAPE_ARGUMENT:
            declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(declared)
        else:
            light.graph.initializer.append(tensor)
    return light


def _has_consistent_shapes(model: onnx.ModelProto) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except Exception:  # only onnx's code runs here, and it raises errors of many types
        return False
    return True


def _made_up_values(
    item: Input, shape: tuple[int, ...], guess: Guess, rng: np.random.Generator
) -> Array:
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise CannotRun(f"its input '{item.name}' would have over {MAX_INPUT_ELEMENTS:,} elements")
    if item.dtype.kind == "O":
        raise CannotRun(f"bnfold cannot make up strings for its input '{item.name}'")
    if item.dtype.kind == "b" or item.is_mask:
        if math.prod(shape) == 1:  # a single flag is on, and a mask is mostly on
            return np.ones(shape)
        return rng.random(shape) < 0.8
    if item.dtype.kind in "iu":
        limit = np.iinfo(item.dtype).max + 1
        if item.value_count or item.dtype.itemsize == 1:  # an index, or a byte such as a pixel
            return rng.integers(min(item.value_count or limit, limit), size=shape)
        return np.full(shape, guess.fill)
    if guess.positive:
        return rng.uniform(0.05, 1, shape)

    # If the model starts with `(x - mean) / deviation`, invert that, so that its first layer sees
    # standard normal noise. Stop at constants that do not broadcast to the input's shape.
    values = rng.standard_normal(shape, np.float32)
    with suppress(ValueError), np.errstate(over="ignore"):
        for mean, deviation in reversed(item.normalisation):
            values = np.broadcast_to(mean + deviation * values, shape)
    largest = 6e4 if item.dtype == np.float16 else 1e30
    return np.asarray(np.clip(values, -largest, largest))
