"""Make inputs for a model: sizes for its dynamic axes, and values that its operators accept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from bnfold.core.arrays import ONE, ZERO, Array
from bnfold.core.graph import Dim, Shape
from bnfold.errors import InputError
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import LAYERS, Scope
from bnfold.onnx.model.shapes import input_symbol, tensor_type
from bnfold.onnx.model.tensors import numpy_type
from bnfold.onnx.run.ranges import KEEP_VALUES, is_image, is_mask, normalisation_of
from bnfold.onnx.run.runtime import CannotRun, Feed
from bnfold.options import RunOptions
from bnfold.verification.data import read_arrays

MAX_INPUT_ELEMENTS = 1 << 28
_MAX_GUESSED_ELEMENTS = 1 << 23
_PIXEL_VALUES = 256
USUAL_SIZES = (64, 32, 48, 224, 128, 96, 256, 16, 8, 28, 320, 384, 512, 640, 299)


class Trial(NamedTuple):
    """One guess at what the model accepts."""

    batch: int = 2
    size: int = USUAL_SIZES[0]
    last: int = USUAL_SIZES[0]
    """The size of a dynamic last axis: a width or a length is often free where the height is not."""
    fill: int = 1
    """The value for integer inputs of unknown meaning, such as masks and lengths."""
    positive: bool = False


@dataclass
class _Input:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    table_size: int | None
    """For indices and pixels: how many values they choose from."""
    centre: Array = field(default_factory=lambda: ZERO)
    spread: Array = field(default_factory=lambda: ONE)
    is_mask: bool = False


class Feeds:
    def __init__(
        self, root: Scope, options: RunOptions, constants: Constants | None = None
    ) -> None:
        """`root` needs its types. With `constants`, made-up floats suit the model's own normalisation."""
        declared = [value for value in root.graph.input if value.name not in root.initializers]
        names = [value.name for value in declared]
        self._seed = options.seed
        self._symbols: dict[str, int] = {}
        self._given = {} if options.inputs is None else read_arrays(options.inputs, names)
        demanded = _sizes_that_weights_demand(root)
        self._inputs = [_describe(root, value, demanded) for value in declared]
        for item in self._inputs:
            if constants is not None and item.name not in self._given:
                item.centre, item.spread = normalisation_of(root, constants, item.name)
                item.is_mask = item.dtype.kind == "f" and is_mask(root, constants, item.name)
        by_name = {item.name: item for item in self._inputs}
        for name, shape in options.input_shapes.items():
            if name not in by_name and (name or len(names) != 1):
                raise InputError(
                    f"the shape {list(shape)} names no input of the model. Give NAME:SHAPE, with one of {names}"
                )
            self._fix(by_name[name or names[0]], tuple(shape))
        self._given = {
            name: _converted(array, by_name[name]) for name, array in self._given.items()
        }
        self._batches = list(batches(root, self._given)) if self._given else [{}]
        for name, array in self._batches[0].items():
            self._fix(by_name[name], array.shape)

    @property
    def given_batches(self) -> int:
        """How many batches the user's data makes. Zero if some input is made up."""
        return len(self._batches) if len(self._given) == len(self._inputs) else 0

    def _fix(self, item: _Input, shape: tuple[int, ...]) -> None:
        declared = (None,) * len(shape) if item.shape is None else item.shape
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(
            isinstance(dim, int) and dim != size for dim, size in pairs
        ):
            wanted = ["?" if dim is None else dim for dim in declared]
            raise InputError(
                f"the input '{item.name}' takes the shape {wanted}, not {list(shape)}. Give one that fits"
            )
        self._symbols |= {dim: size for dim, size in pairs if isinstance(dim, str)}
        item.shape = shape

    def first_guesses(self) -> Iterator[Trial]:
        """Trials to find one that runs, most likely first. Each differs from the earlier ones."""
        sizes = [*USUAL_SIZES, *(size for size in range(1, 64) if size not in USUAL_SIZES)]
        fills = (
            (1, 0)
            if any(i.dtype.kind in "iu" and i.name not in self._given for i in self._inputs)
            else (1,)
        )
        seen: set[object] = set()
        for trial in (
            Trial(batch, size, size, fill) for size in sizes for fill in fills for batch in (2, 1)
        ):
            shapes = self.shapes(trial)
            if (shapes, trial.fill) not in seen and (
                not seen or max(map(math.prod, shapes)) <= _MAX_GUESSED_ELEMENTS
            ):
                seen.add((shapes, trial.fill))
                yield trial

    def variations(self, trial: Trial) -> Iterator[Trial]:
        """Trials with other sizes than one that worked, the most different first.

        Another batch size alone does not count.
        """
        # Padding and strides treat odd sizes in another way than even ones.
        odd = trial.size // 2 + 1 if trial.size >= 64 else trial.size + 1
        odd |= 1
        wider = trial.last + min(trial.last, 32)
        seen = {self.shapes(trial)}
        for size, last in (
            (odd, odd + 2),
            (odd, odd),
            (trial.size, wider),
            (2 * trial.size, 2 * trial.last),
        ):
            other = trial._replace(size=size, last=last)
            if self.shapes(other) not in seen:
                seen.add(self.shapes(other))
                yield other._replace(batch=1)

    def shapes(self, trial: Trial) -> tuple[tuple[int, ...], ...]:
        symbols = dict(self._symbols)

        def resolve(dim: Dim, guess: int) -> int:
            if isinstance(dim, str):  # exporters write such names as "past_length + 1"
                terms = map(str.strip, dim.split("+"))
                return sum(
                    int(term) if term.isdecimal() else symbols.setdefault(term, guess)
                    for term in terms
                )
            return guess if dim is None else dim

        found = []
        for item in self._inputs:
            if item.shape is None:
                raise CannotRun(f"the model does not state the rank of its input '{item.name}'")
            guesses = [trial.batch, *[trial.size] * (len(item.shape) - 2), trial.last]
            found.append(tuple(map(resolve, item.shape, guesses)))
        return tuple(found)

    def make(self, trial: Trial, sample: int) -> Feed:
        rng = np.random.default_rng([self._seed, sample])
        feed = dict(self._batches[sample % len(self._batches)])
        for item, shape in zip(self._inputs, self.shapes(trial), strict=True):
            if item.name not in feed:
                if math.prod(shape) > MAX_INPUT_ELEMENTS:
                    raise CannotRun(
                        f"its input '{item.name}' would have over {MAX_INPUT_ELEMENTS:,} elements"
                    )
                feed[item.name] = np.asarray(_values(item, shape, trial, sample, rng), item.dtype)
        return feed


def batches(root: Scope, data: Feed, elements: int | None = None) -> Iterator[Feed]:
    """Cut the data into batches of the size that the model demands, or else of about that many `elements`."""
    lengths = {len(array) if array.ndim else 0 for array in data.values()}
    declared = {(root.type_of(name).shape or (None,))[0] for name in data}
    fixed = {size for size in declared if isinstance(size, int)}
    length = lengths.pop()
    if lengths or not length or len(fixed) > 1 or any(not 0 < size <= length for size in fixed):
        yield data
        return
    total = max(1, sum(array.size for array in data.values()))
    size = min(fixed, default=max(1, (elements or total) * length // total))
    for start in range(0, length - size + 1 if fixed else length, size):
        yield {name: array[start : start + size] for name, array in data.items()}


def _values(
    item: _Input, shape: tuple[int, ...], trial: Trial, sample: int, rng: np.random.Generator
) -> Array:
    if (
        item.dtype.kind == "b" or item.is_mask
    ):  # a lone flag alternates, so that both branches of an If run
        return np.full(shape, sample % 2 == 0) if math.prod(shape) == 1 else rng.random(shape) < 0.8
    if item.dtype.kind == "O":
        raise CannotRun(f"bnfold cannot make up strings for its input '{item.name}'")
    if item.dtype.kind not in "iu":
        return (
            rng.uniform(0.05, 1, shape)
            if trial.positive
            else _unnormalised(item, rng.standard_normal(shape, "f"))
        )
    limit = np.iinfo(item.dtype).max + 1
    if item.table_size or item.dtype.itemsize == 1:
        return rng.integers(min(item.table_size or limit, limit), size=shape)
    return np.full(shape, trial.fill)


def _unnormalised(item: _Input, noise: Array) -> Array:
    try:
        centre, spread = (np.broadcast_to(part, noise.shape) for part in (item.centre, item.spread))
    except ValueError:
        return noise
    largest = 6e4 if item.dtype == np.float16 else 1e30
    return np.asarray(np.clip(centre + spread * noise, -largest, largest))


def _converted(array: Array, item: _Input) -> Array:
    if item.dtype.kind == "O":
        return array.astype(object)
    with np.errstate(all="ignore"):
        converted = array.astype(item.dtype) if array.dtype.kind in "biuf" else None
    if converted is None or (item.dtype.kind in "biu" and not np.array_equal(converted, array)):
        raise InputError(
            f"the data for '{item.name}' does not fit its type, {item.dtype}. Save it in that type"
        )
    return converted


def _describe(root: Scope, value: onnx.ValueInfoProto, demanded: dict[Dim, int]) -> _Input:
    dtype, shape = tensor_type(value.type)
    if not dtype:
        raise CannotRun(f"its input '{value.name}' is not a plain tensor")
    if shape is None:
        shape = root.type_of(value.name).shape
    else:
        # Paddle names every dynamic axis "?", whatever its size.
        named = (None if dim in ("?", "-1", "None") else dim for dim in shape)
        shape = tuple(
            demanded.get(input_symbol(value.name, axis), dim) for axis, dim in enumerate(named)
        )
    table_size = _PIXEL_VALUES if is_image(root, value.name) else _table_size(root, value.name)
    return _Input(value.name, numpy_type(dtype), shape, table_size)


def _sizes_that_weights_demand(root: Scope) -> dict[Dim, int]:
    """The sizes that weights force on dynamic axes. Exporters often mark a channel axis as dynamic."""
    demanded: dict[Dim, int] = {}
    for node in root.nodes:
        if node.kind not in (*LAYERS, "BatchNormalization"):
            continue
        data, weight = (root.type_of(node.input(position)).shape for position in (0, 1))
        if not data or not weight or len(data) < 2 or (node.kind == "Conv" and len(weight) < 2):
            continue
        if node.kind == "Conv":
            dim, size = data[1], weight[1] * node.get("group", 1)
        elif node.kind == "Gemm":
            dim, size = (
                data[-2 if node.get("transA") else -1],
                weight[-1 if node.get("transB") else 0],
            )
        else:
            dim, size = (
                (data[-1], weight[-2:][0]) if node.kind == "MatMul" else (data[1], weight[0])
            )
        if isinstance(dim, str) and isinstance(size, int):
            demanded[dim] = size
    return demanded


def _table_size(root: Scope, name: str) -> int | None:
    sizes, stack = [], [name]
    while stack:
        current = stack.pop()
        for node in root.readers.get(current, ()):
            if node.kind in KEEP_VALUES and node.inputs[0] == current:
                stack += node.outputs
            elif node.kind == "Gather" and node.input(1) == current:
                table, axis = root.type_of(node.inputs[0]).shape or (), node.get("axis", 0)
                sizes += [size for size in table[axis:][:1] if isinstance(size, int)]
    return min(sizes, default=None)
