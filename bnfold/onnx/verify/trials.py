"""Choose the values that a region is run on, and run the first model's piece on them.

Most regions are affine, and two affine maps that agree on random inputs are equal. The noise is
quiet once, so that the biases decide the result, and loud once, so that the weights do. Loud noise
also passes a ReLU that is dead on ordinary values.

Any other region gets noise of ordinary size in place of the quiet one. A region that starts at the
model's inputs, and may be the whole model, gets the inputs of the whole run.

A region without a layer may differ only on a few values, as when a threshold has moved. It is cheap
to run, so it gets many.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32
from bnfold.onnx.run.runtime import CannotRun
from bnfold.onnx.verify.cutouts import Change, Cutout, Values
from bnfold.onnx.verify.examples import Examples, Noise
from bnfold.onnx.verify.regions import Region

_QUIET = 1 / 16
_LOUD = 1024.0
_VALUES_PER_CHANNEL = 4
_VALUES_PER_HALF_CHANNEL = 32  # there, rounding is not far below the tolerance
_MAX_REPEATED_WEIGHTS = 1 << 24
_VALUES_WITHOUT_A_LAYER = 256


@dataclass
class Trial:
    feeds: list[Values]
    """Several of one size, where one gives each channel too few values."""
    expected: list[Array]
    """The first model's outputs."""
    is_loud: bool


def run_all(cutout: Cutout, feeds: Sequence[Values], change: Change | None = None) -> list[Array]:
    """Each output for all these feeds, joined along its first axis."""
    results = [cutout.run(feed, change) for feed in feeds]
    if len(results) == 1:
        return results[0]
    joined = []
    for arrays in zip(*results, strict=True):
        if len({array.shape for array in arrays}) == 1:
            joined.append(np.concatenate([np.atleast_2d(array) for array in arrays]))
        else:
            joined.append(np.concatenate([array.ravel() for array in arrays]))
    return joined


class Trials:
    def __init__(self, examples: Examples, noise: Noise, ordinary_only: bool) -> None:
        """`ordinary_only` is for a tolerance that the user gave, with ordinary values in mind."""
        self._examples = examples
        self._noise = noise
        self._ordinary_only = ordinary_only

    def of(self, region: Region, first: Cutout) -> Iterator[Trial]:
        """The trials at the best sizes that `first` runs on. Raises `CannotRun` if none does."""
        scales = self._scales(region)
        errors = []
        for examples in self._examples.candidates(region, real_values=scales == [None]):
            has_run = False
            for example in _with_shrinking(region, examples):
                for scale in scales[:1] if has_run else scales:
                    try:
                        trial = self._trial(region, first, example, scale)
                    except CannotRun as error:
                        errors.append(error)
                        break
                    has_run = True
                    yield trial
            if has_run:
                return
        raise errors[0]

    def _scales(self, region: Region) -> list[float | None]:
        """The deviations of the noise. None stands for the example's own values.

        All are tried on the first example, and the first on the others, which differ in size.
        """
        is_linear = region.is_piecewise_linear
        if self._ordinary_only:
            return [1.0] if is_linear else [None]
        if all(map(self._examples.is_model_input, region.inputs)):
            return [None, _QUIET, _LOUD] if is_linear else [None, _LOUD]
        return [_QUIET, _LOUD] if is_linear else [1.0, _LOUD]

    def _trial(self, region: Region, first: Cutout, example: Values, scale: float | None) -> Trial:
        if scale is None:
            return Trial([example], first.run(example), is_loud=False)
        feeds = [self._with_noise(region, example, scale)]
        expected = first.run(feeds[0])
        repeats = _repeats(region, expected) if scale == _LOUD else 1
        if not region.has_layer and not region.is_piecewise_linear:
            values = max((array.size for array in feeds[0].values()), default=0)
            repeats = max(repeats, _VALUES_WITHOUT_A_LAYER // values if values else 1)
        feeds += [self._with_noise(region, example, scale) for _ in range(repeats - 1)]
        if len(feeds) > 1:
            expected = run_all(first, feeds)
        return Trial(feeds, expected, is_loud=scale == _LOUD)

    def _with_noise(self, region: Region, example: Values, scale: float) -> Values:
        feed = dict(example)
        for name, array in example.items():
            if array.dtype.kind == "f" and name not in region.arguments:
                # An empty tensor, such as the boxes that a detector finds in noise, shows nothing.
                shape = [size or 2 for size in array.shape]
                feed[name] = self._noise.draw(shape, scale)
        if region.has_layer:
            return feed
        for tensor in region.inputs:
            array = feed[tensor.name]
            if tensor.name in region.arguments:
                continue
            if array.dtype == bool:
                feed[tensor.name] = np.asarray(self._noise.draw(array.shape) > 0)
            elif tensor.node and tensor.node.kind == "Relu":
                # Optimisers rely on its sign, as when they move a zero Pad into a MaxPool.
                feed[tensor.name] = np.asarray(np.abs(array))
        return feed


def _with_shrinking(region: Region, examples: Sequence[Values]) -> list[Values]:
    """The examples, and one with a Resize's scales inverted: it rounds otherwise as it shrinks."""
    resizes = [node for node in region.first.nodes if node.kind == "Resize"]
    inverted = {}
    for name in (name for node in resizes for name in node.inputs[1:]):
        scales = examples[0].get(name)
        if scales is not None and scales.dtype.kind == "f" and scales.all():
            inverted[name] = 1 / scales
    if inverted:
        return [*examples, {**examples[0], **inverted}]
    return list(examples)


def _repeats(region: Region, outputs: Sequence[Array]) -> int:
    """How often to run, so that no channel is small by chance. Large layers run less often."""
    wanted = _VALUES_PER_CHANNEL
    if region.precision.eps > FLOAT32.eps:
        wanted = _VALUES_PER_HALF_CHANNEL
    fewest = wanted
    for array in outputs:
        if array.dtype.kind == "f" and array.size:
            channels = max(array.shape[1:2] + array.shape[-1:], default=1)
            fewest = min(fewest, array.size // channels)
    if fewest == wanted:
        return 1
    shapes = (tensor.shape or () for tensor in region.first.constants)
    weights = sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)
    return min(math.ceil(wanted / fewest), _MAX_REPEATED_WEIGHTS // (weights + 1))
