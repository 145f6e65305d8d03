"""Find inputs of the right sizes for a region.

The values are mostly replaced by noise. But the sizes must be ones that occur in the model, and fit
each other, and so must indices and a Resize's scales. There are three sources, cheapest first:

1. Shape inference, where it gives every size.
2. A run of all that comes before the region in the first model.
3. Guesses, where that cannot run either: after a custom operator, or on a Loop's own variables.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import input_symbol
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.feeds import MAX_INPUT_ELEMENTS, USUAL_SIZES
from bnfold.onnx.run.runtime import CannotRun, Feed
from bnfold.onnx.verify.cutouts import Cutout, Runner, Values
from bnfold.onnx.verify.graph import Kind, Tensor
from bnfold.onnx.verify.regions import Piece, Region, trace_back

_MAX_GUESSES = 300
_MAX_UPSTREAM_GUESSES = 30
_LARGEST_GUESS = 1 << 22
_RANKS = (4, 3, 2, 5)
_NOISE_ELEMENTS = 262_139  # a prime, so that no tensor's rows repeat with it


class Noise:
    """Standard normal numbers. Drawing them would take longer than the runs, so a pool repeats."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._pool = self.rng.standard_normal(_NOISE_ELEMENTS, np.float32)

    def draw(self, shape: Sequence[int], scale: float = 1.0) -> Array:
        size = math.prod(shape)
        length = min(size, _NOISE_ELEMENTS)
        start = self.rng.integers(_NOISE_ELEMENTS - length + 1)
        numbers = self._pool[start : start + length] * np.float32(scale)
        if size > length:
            numbers = np.resize(np.roll(numbers, self.rng.integers(length)), size)
        return numbers.reshape(shape)


class _ShapeGuess(NamedTuple):
    batch: int
    channels: int
    size: int
    rank: int
    channels_last: bool

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """The tensor's shape, with this guess for whatever is not known."""
        shape = tensor.shape
        if shape is None:
            shape = (None,) * self.rank
        sizes = [self.size] * len(shape)
        if len(shape) == 1:
            sizes = [self.channels]
        elif len(shape) > 1:
            sizes[0] = self.batch
            sizes[-1 if self.channels_last else 1] = self.channels
        for axis, known in enumerate(shape):
            if isinstance(known, int):
                sizes[axis] = known
        return tuple(sizes)


class Examples:
    def __init__(
        self, runner: Runner, regions: Sequence[Region], samples: Sequence[Feed], noise: Noise
    ) -> None:
        """`runner` runs the first model. `samples` are inputs for that whole model, if any."""
        self._runner = runner
        self._samples = samples or [{}]
        self._noise = noise
        self._wanted: dict[Scope, list[Tensor]] = {}
        for region in regions:
            self._wanted.setdefault(region.scope, []).extend(region.inputs)
        self._computed: dict[Scope, list[Values]] = {}

    def candidates(self, region: Region, real_values: bool) -> Iterator[list[Values]]:
        """Lists of examples, the best list first. Those of one list differ in size or in data.

        With `real_values`, made-up values are the last resort.
        """
        if not real_values or all(map(self.is_model_input, region.inputs)):
            inferred = [self._inferred(region, sample) for sample in self._samples]
            complete = [values for values in inferred if values is not None]
            if len(complete) == len(inferred):
                yield complete
        if region.scope not in self._computed:
            self._computed[region.scope] = self._run_upstream(self._wanted[region.scope])
        names = [tensor.name for tensor in region.inputs]
        computed = self._computed[region.scope]
        if computed and all(name in computed[0] for name in names):
            yield [{name: values[name] for name in names} for values in computed]
        yield from islice(self._guesses(region.inputs, region.first), _MAX_GUESSES)

    def is_model_input(self, tensor: Tensor) -> bool:
        return tensor.scope.parent is None and tensor.name in self._samples[0]

    def _inferred(self, region: Region, sample: Feed) -> Values | None:
        """An example with the inferred shapes, if those follow from the sample's."""
        sizes: dict[Dim, int] = {}
        for name, array in sample.items():
            sizes |= {input_symbol(name, axis): size for axis, size in enumerate(array.shape)}
        values = {}
        for tensor in region.inputs:
            if self.is_model_input(tensor):
                values[tensor.name] = sample[tensor.name]
                continue
            if tensor.name in region.arguments or tensor.dtype not in PRECISIONS:
                return None
            shape = [sizes.get(dim, dim) for dim in tensor.shape or [None]]
            known = [size for size in shape if isinstance(size, int)]
            if known != shape or math.prod(known) > MAX_INPUT_ELEMENTS:
                return None
            values[tensor.name] = np.broadcast_to(np.float32(1), known)  # noise will replace it
        return values

    def _run_upstream(self, wanted: Iterable[Tensor]) -> list[Values]:
        """The first model's values of these tensors, for each sample on which that much runs."""
        in_first_model = self._runner.graph.tensors
        outputs = [tensor for tensor in dict.fromkeys(wanted) if tensor.scope in in_first_model]
        whole = trace_back(outputs, is_input=lambda _: False)
        after_custom_operators = trace_back(outputs, _comes_from_custom_operator)
        found = self._run_piece(whole)
        if not found and after_custom_operators != whole:
            found = self._run_piece(after_custom_operators)
        return found

    def _run_piece(self, piece: Piece) -> list[Values]:
        names = [tensor.name for tensor in piece.outputs]
        unknown = [tensor for tensor in piece.inputs if not self.is_model_input(tensor)]
        found: list[Values] = []
        with suppress(CannotRun):
            cutout = Cutout(self._runner, piece)
            for guesses in islice(self._guesses(unknown, piece), _MAX_UPSTREAM_GUESSES):
                feeds = [{**sample, **guesses[0]} for sample in self._samples]
                feeds += [{**self._samples[0], **guess} for guess in guesses[1:]]
                for feed in feeds:
                    with suppress(CannotRun):
                        found.append(dict(zip(names, cutout.run(feed), strict=True)))
                if found:
                    break
        return found

    def _guesses(self, inputs: Sequence[Tensor], piece: Piece) -> Iterator[list[Values]]:
        """Pairs of examples, with an even and an odd size, that fill in what is not known."""
        channel_counts = list(dict.fromkeys(_channel_counts(piece)))
        seen: set[tuple[tuple[int, ...], ...]] = set()
        for size in (32, *USUAL_SIZES, *range(1, 32)):
            for batch, channels, rank, channels_last in product(
                (2, size), [*channel_counts, size], _RANKS, (False, True)
            ):
                guess = _ShapeGuess(batch, channels, size, rank, channels_last)
                even = tuple(map(guess.shape_of, inputs))
                is_large = any(math.prod(shape) > _LARGEST_GUESS for shape in even)
                if even in seen or (seen and is_large):
                    continue
                seen.add(even)
                odd = tuple(map(guess._replace(size=size + 1).shape_of, inputs))
                yield [self._made_up(inputs, shapes) for shapes in dict.fromkeys([even, odd])]

    def _made_up(self, inputs: Sequence[Tensor], shapes: Iterable[tuple[int, ...]]) -> Values:
        values = {}
        for tensor, shape in zip(inputs, shapes, strict=True):
            if math.prod(shape) > MAX_INPUT_ELEMENTS:
                raise CannotRun(f"'{tensor.name}' would have over {MAX_INPUT_ELEMENTS:,} elements")
            if tensor.dtype and tensor.dtype not in PRECISIONS:
                bits = self._noise.rng.integers(2, size=shape)
                values[tensor.name] = np.asarray(bits).astype(numpy_type(tensor.dtype))
            else:
                values[tensor.name] = self._noise.draw(shape)
        return values


def _comes_from_custom_operator(tensor: Tensor) -> bool:
    return tensor.node is not None and "::" in tensor.node.kind


def _channel_counts(piece: Piece) -> Iterator[int]:
    """The numbers of channels that the piece's weights suggest, the earliest weight's first."""
    for tensor in piece.computed:
        assert tensor.node is not None
        for weight in tensor.reads:
            if weight.kind is Kind.CONSTANT:
                sizes = [size for size in weight.shape or () if isinstance(size, int)]
                if tensor.node.kind == "Conv" and len(sizes) > 2:
                    sizes = [sizes[1] * tensor.node.get("group", 1)]
                yield from (size for size in sizes if size > 1)
