"""Choose the test inputs on which one changed part of two ONNX models is compared.

Verification cuts out each `Region` in which the models differ, such as Conv + BatchNorm in the
first and the folded Conv in the second, and runs both *pieces* on the same inputs. A region starts
at inner tensors, whose sizes must fit each other. An *example* is an array for each of them, by
name. Examples come from the first of these sources that works:

1. Shape inference, where it gives every size. It can be wrong, and a fold relies on it too. So it
   is believed only if the whole models ran and agreed.
2. A run of all that comes before the region in the first model.
3. Guesses, where that cannot run: after a custom operator, or on a Loop's own variables.

Noise then replaces the examples' floats. Most regions are affine, and two affine maps that agree on
random inputs are equal. One trial has small noise, so that the biases decide the result. Another
has large noise, so that the weights do, and so that it gets past a ReLU that is usually dead. A
region with a Sigmoid or the like gets noise of ordinary size in place of the small. One that starts
at the model's inputs, and may be the whole model, first gets the inputs that the whole model ran
on. A region's `non_data_names`, such as sizes, keep their values.

A `Submodel` runs a piece, and a *feed* is the arrays for one run. `trace_back` cuts out the piece
that computes some tensors. The keys of `PRECISIONS` are the float types.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim
from bnfold.core.precision import FLOAT32
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import input_symbol
from bnfold.onnx.model.tensors import PRECISIONS, numpy_type
from bnfold.onnx.run.feeds import MAX_INPUT_ELEMENTS, FeedMaker
from bnfold.onnx.run.inputs import Input
from bnfold.onnx.run.runtime import CannotRun, Feed, Outputs
from bnfold.onnx.verify.graph import Piece, Tensor, trace_back
from bnfold.onnx.verify.regions import Region
from bnfold.onnx.verify.submodel import Runner, Submodel
from bnfold.onnx.verify.whole import OnnxRun
from bnfold.options import RunOptions

_SMALL = 1 / 16  # the standard deviations of the noise
_LARGE = 1024.0
_NO_NOISE = None  # the example keeps its own values
_NOISE_ELEMENTS = 1 << 18
_MAX_GUESSES = 300
_MAX_UPSTREAM_GUESSES = 40
_MAX_CHANNEL_COUNTS = 8
_VALUES_PER_CHANNEL = 4
_VALUES_PER_HALF_CHANNEL = 32  # in float16, rounding is not far below the tolerance
_NONLINEAR_REPEATS = 256  # for a scalar input; n values get 256 / sqrt(n) runs
_MAX_REPEATED_NODES = 1 << 10  # these two bound the work of all the repeats together
_MAX_REPEATED_WEIGHTS = 1 << 24


class Trial(NamedTuple):
    """Inputs for a region, by name, and what the first model's piece gives for them."""

    feeds: list[Feed]
    """One feed, or several of the same size if one would test too few values."""
    expected: Outputs
    is_large_noise: bool


class RegionInputs:
    """`runner` runs pieces of the first model, and `whole` is the run of both whole models."""

    def __init__(
        self, runner: Runner, regions: list[Region], whole: OnnxRun, options: RunOptions
    ) -> None:
        self._runner = runner
        self._model_feeds = whole.feeds or [{}]
        outputs_agree = not any(each.problem for each in whole.outputs)
        self._trusts_shapes = whole.run_count > 0 and outputs_agree
        self._options = options
        self._rng = np.random.default_rng(options.seed)
        self._noise_pool = self._rng.standard_normal(_NOISE_ELEMENTS, np.float32)
        # One run for each graph or subgraph gives the inputs of all its regions, if any needs them.
        self._upstream: dict[Scope, list[Outputs]] = {}
        self._region_inputs: dict[Scope, list[Tensor]] = defaultdict(list)
        for region in regions:
            self._region_inputs[region.first.outputs[0].scope] += region.inputs

    def trials(self, region: Region, first: Submodel) -> Iterator[Trial]:
        """Run the region's piece of the first model. Raises `CannotRun` if no example fits it."""
        deviations = self._deviations(region)
        errors = []
        for examples in self._examples(region, first, needs_values=deviations == [_NO_NOISE]):
            has_run = False
            for example in (*examples, *_with_scales_inverted(region, examples[0])):
                try:
                    # Later examples are there for their sizes, so one trial is enough for them.
                    for deviation in deviations[:1] if has_run else deviations:
                        yield self._trial(region, first, example, deviation)
                        has_run = True
                except CannotRun as error:
                    errors.append(error)
            if has_run:
                return
        raise errors[0]

    def _deviations(self, region: Region) -> list[float | None]:
        """The standard deviation of the noise in each trial."""
        is_linear = region.is_piecewise_linear
        if self._options.rtol is not None or self._options.atol is not None:
            # The user chose that tolerance for values of ordinary size.
            return [1.0] if is_linear else [_NO_NOISE]
        if all(map(self._is_model_input, region.inputs)):
            return [_NO_NOISE, _SMALL, _LARGE] if is_linear else [_NO_NOISE, _LARGE]
        return [_SMALL, _LARGE] if is_linear else [1.0, _LARGE]

    def _is_model_input(self, tensor: Tensor) -> bool:
        return tensor.scope.parent is None and tensor.name in self._model_feeds[0]

    def _examples(
        self, region: Region, first: Submodel, needs_values: bool
    ) -> Iterator[list[Feed]]:
        """The examples from each source in turn. Those of one source differ in size or in data."""
        may_infer = self._trusts_shapes and not needs_values
        if may_infer or all(map(self._is_model_input, region.inputs)):
            inferred = [self._from_shapes(region, feed) for feed in self._model_feeds]
            complete = [example for example in inferred if example is not None]
            if len(complete) == len(inferred):
                yield complete
        scope = region.first.outputs[0].scope
        if scope not in self._upstream:
            self._upstream[scope] = self._run_upstream(self._region_inputs[scope])
        if self._upstream[scope]:
            names = [tensor.name for tensor in region.inputs]
            yield [{name: found[name] for name in names} for found in self._upstream[scope]]
        guessed = self._guess_and_run(region.inputs, region.first, first, _MAX_GUESSES)
        yield [feed for feed, _ in guessed]

    def _from_shapes(self, region: Region, model_feed: Feed) -> Feed | None:
        """An example with the inferred shapes, if those follow from the whole model's inputs."""
        sizes: dict[Dim, int] = {}  # inference has a symbol for each dynamic axis of an input
        for name, array in model_feed.items():
            sizes |= {input_symbol(name, axis): size for axis, size in enumerate(array.shape)}
        example = {}
        for tensor in region.inputs:
            if self._is_model_input(tensor):
                example[tensor.name] = model_feed[tensor.name]
                continue
            is_data = tensor.dtype in PRECISIONS and tensor.name not in region.non_data_names
            if not is_data or not tensor.shape:  # no shape means a scalar, or an unknown rank
                return None
            shape = [sizes.get(dim, dim) for dim in tensor.shape]
            known = [size for size in shape if isinstance(size, int)]
            if known != shape or math.prod(known) > MAX_INPUT_ELEMENTS:
                return None
            example[tensor.name] = np.broadcast_to(np.float32(1), known)  # noise will replace it
        return example

    def _run_upstream(self, wanted: list[Tensor]) -> list[Outputs]:
        """Compute these tensors in the first model, once for each feed. Empty if that cannot run.

        If a custom operator is in the way, the second try starts from guesses at its results.
        """
        pieces = [trace_back(dict.fromkeys(wanted))]
        if any(tensor.has_custom_operator for tensor in pieces[0].computed):
            pieces.append(trace_back(pieces[0].outputs, lambda each: each.has_custom_operator))
        for piece in pieces:
            with suppress(CannotRun):
                submodel = Submodel(self._runner, piece)
                runs = self._guess_and_run(piece.inputs, piece, submodel, _MAX_UPSTREAM_GUESSES)
                return [outputs for _, outputs in runs]
        return []

    def _guess_and_run(
        self, tensors: list[Tensor], piece: Piece, submodel: Submodel, limit: int
    ) -> Iterator[tuple[Feed, Outputs]]:
        """Find values for these tensors that a piece runs on, and give them with its outputs.

        The model's own inputs are as in the whole run. For the others, a `FeedMaker` guesses the
        unknown sizes, up to `limit` times. Their integers are 0 or 1, which fit most tables.
        """
        inputs = []
        for tensor in tensors:
            item = Input(tensor.name, dtype=np.dtype(np.float32), shape=tensor.shape, value_count=2)
            if self._is_model_input(tensor):
                item.batches = [feed[tensor.name] for feed in self._model_feeds]
                item.given_shape = item.batches[0].shape
            elif tensor.dtype and tensor.dtype not in PRECISIONS:
                item.dtype = numpy_type(tensor.dtype)
            inputs.append(item)
        maker = FeedMaker(inputs, self._options.seed)
        channel_counts = list(dict.fromkeys(_channel_counts(piece)))[:_MAX_CHANNEL_COUNTS]
        guesses = maker.guesses(first_size=32, channel_counts=channel_counts)
        return maker.find_runs(islice(guesses, limit), submodel.run)

    def _trial(
        self, region: Region, first: Submodel, example: Feed, deviation: float | None
    ) -> Trial:
        if deviation is None:  # _NO_NOISE
            return Trial([example], first.run(example), is_large_noise=False)
        feeds = [self._with_noise(region, example, deviation)]
        expected = first.run(feeds[0])
        repeats = _repeats(region, feeds[0], expected, deviation)
        if repeats > 1:
            feeds += [self._with_noise(region, example, deviation) for _ in range(repeats - 1)]
            expected = first.run_all(feeds)
        return Trial(feeds, expected, is_large_noise=deviation == _LARGE)

    def _with_noise(self, region: Region, example: Feed, deviation: float) -> Feed:
        """The example with noise for its data.

        A region without a layer (Conv, Gemm or MatMul) may be another tool's rewrite of some logic,
        so its booleans vary too. Such a rewrite may also rely on a Relu before it, as when a zero
        Pad is merged into a MaxPool. So there the noise for a Relu's result is not negative.
        """
        feed = dict(example)
        for tensor in region.inputs:
            array = example[tensor.name]
            if tensor.name in region.non_data_names:
                continue
            if array.dtype.kind == "f":
                # An empty axis gets size 2: no fault shows in, say, a detector's empty list.
                array = self._noise([size or 2 for size in array.shape], deviation)
            if array.dtype == bool and not region.has_layer:
                array = self._noise(array.shape, deviation=1) > 0
            elif tensor.operator == "Relu" and not region.has_layer:
                array = np.abs(array)
            feed[tensor.name] = np.asarray(array)
        return feed

    def _noise(self, shape: Sequence[int], deviation: float) -> Array:
        """Normal noise. Drawing it would take longer than the runs, so it repeats a pool."""
        start = self._rng.integers(_NOISE_ELEMENTS // 2)
        numbers = self._noise_pool[start : start + math.prod(shape)]
        return np.resize(numbers * np.float32(deviation), shape)


def _channel_counts(piece: Piece) -> Iterator[int]:
    """The numbers of channels that the piece's weights suggest, the earliest weight's first."""
    for tensor in piece.computed:
        for weight in tensor.reads:
            if tensor.node and weight.is_constant:
                sizes = [size for size in weight.shape or () if isinstance(size, int)]
                if tensor.operator == "Conv" and len(sizes) > 2:  # (out, in / group, *kernel)
                    sizes = [sizes[1] * tensor.node.get("group", 1)]
                yield from (size for size in sizes if size > 1)


def _with_scales_inverted(region: Region, example: Feed) -> list[Feed]:
    """A Resize rounds differently when it shrinks. So if its scales are fed, try 1 / scales too."""
    resizes = [node for node in region.first.nodes if node.kind == "Resize"]
    inverted = {}
    for name in (name for node in resizes for name in node.inputs[1:]):
        scales = example.get(name)
        if scales is not None and scales.dtype.kind == "f" and scales.all():
            inverted[name] = 1 / scales
    return [example | inverted] if inverted else []


def _repeats(region: Region, feed: Feed, outputs: Outputs, deviation: float) -> int:
    """How often to run on such noise. Small tensors need many runs, and large layers get few."""
    repeats = 1
    if not region.is_piecewise_linear:
        # Few values may show a change: those near a threshold, or those that do not saturate.
        values = max((array.size for array in feed.values()), default=0)
        repeats = int(_NONLINEAR_REPEATS / math.sqrt(values)) if values else 1
        repeats = min(repeats, _MAX_REPEATED_NODES // (len(region.first.computed) + 1))
    if deviation == _LARGE:  # give each channel enough values that they are not all small by chance
        is_half = region.precision.eps > FLOAT32.eps
        wanted = _VALUES_PER_HALF_CHANNEL if is_half else _VALUES_PER_CHANNEL
        for array in outputs.values():
            if array.dtype.kind == "f" and array.size:
                channels = max(array.shape[1:2] + array.shape[-1:], default=1)  # axis 1 or -1
                repeats = max(repeats, math.ceil(wanted * channels / array.size))
    shapes = (tensor.shape or () for tensor in region.first.constants)
    weights = sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)
    return min(repeats, _MAX_REPEATED_WEIGHTS // (weights + 1))
