"""Run two whole ONNX models on the same inputs, and measure how far apart their outputs are.

The verdict rests mainly on other checks, which run each changed part alone. This run gives them
realistic inputs, and gives the report its figure. It fails a model only for what rounding cannot
explain (a new NaN or shape), or by a tolerance that the user gave. Any other difference is *drift*,
and is only reported.

A *feed* is the inputs for one run. A `FeedMaker` takes them from the user's data or makes them up,
and guesses dynamic sizes until the model runs. A `Graph` holds a model's tensors, each with its
type and whether it `depends_on` the input data. The keys of `PRECISIONS` are the float types. A
`Difference` is the error of one output, with a `problem` if that is over the tolerance.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from bnfold.core.precision import FLOAT32, Precision, coarsest
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.tensors import PRECISIONS
from bnfold.onnx.run.feeds import INPUT_HINT, FeedMaker
from bnfold.onnx.run.inputs import describe_inputs
from bnfold.onnx.run.runtime import CannotRun, Feed, Outputs, Session, with_fixed_seeds
from bnfold.onnx.verify.graph import DependsOn, Graph
from bnfold.options import RunOptions
from bnfold.verification.difference import (
    Difference,
    compare,
    first_nan,
    largest_error,
    worst_by_name,
)
from bnfold.verification.verdict import WholeRun

_MAX_FEEDS = 3
_NEARLY_ZERO = 1e-3
_USUAL_QUANTIZED_DRIFT = 0.25


@dataclass
class OnnxRun(WholeRun):
    """The outputs' differences and the notes, and what the rest of verification needs.

    It inherits `must_agree`, which makes an output over its tolerance fail, and `own_drift`, how
    far rounding alone moves the first model's outputs.
    """

    feeds: list[Feed] = field(default_factory=list)
    """Inputs for the first model. It runs on them, if it runs at all."""
    second_error: CannotRun | None = None
    """Set if the first model runs and the second does not."""


def run_whole(graphs: Sequence[Graph], models: Sequence[Model], options: RunOptions) -> OnnxRun:
    """Run the models, one at a time. If the first cannot be run, there is only a note."""
    root = graphs[0].root
    # A quantized model is run as it is served, since the optimiser picks the integer kernels.
    is_quantized = any(node.kind == "QuantizeLinear" for node in root.nodes)

    def load(model: Model, optimised: bool = is_quantized) -> Session:
        return Session(with_fixed_seeds(model), options.provider, optimised, expose=root.outputs)

    maker = None
    hint = ""
    try:
        inputs = describe_inputs(root, options, graphs[0].constants)
        maker = FeedMaker(inputs, options.seed)
        session = load(models[0])
        hint = f" {INPUT_HINT}."  # the model loads, so other inputs may cure any later error
        guesses = maker.accepted_by_inference(maker.guesses(), graphs[0].model)
        # A quantized model runs on all the user's data, to count how often its top class agrees.
        limit = None if is_quantized else _MAX_FEEDS
        runs = list(islice(maker.find_runs(guesses, session.run), limit))
    except CannotRun as error:
        note = f"The whole model was not run: {error}.{hint}"
        return OnnxRun(feeds=_untried_feeds(maker) if maker else [], notes=(note,))
    del session  # free its memory before the next one loads
    notes = tuple(_left_out_note(maker.failed_batches))
    feeds = [feed for feed, _ in runs]
    expected = [outputs for _, outputs in runs]
    is_random = with_fixed_seeds(models[0]) is not models[0]  # only a random model is copied
    if is_random:  # failed guesses drew numbers too, so start again as the second model will
        expected = list(map(load(models[0]).run, feeds))

    try:
        actual = list(map(load(models[1]).run, feeds))
    except CannotRun as error:
        return OnnxRun(feeds=feeds[:_MAX_FEEDS], second_error=error, notes=notes)
    rtol = _precision(graphs).rtol if options.rtol is None else options.rtol
    whole = OnnxRun(
        run_count=len(feeds), must_agree=options.rtol is not None, feeds=feeds[:_MAX_FEEDS]
    )
    whole.outputs = _compare(expected, actual, rtol, options.atol or 0.0)
    if any(output.problem for output in whole.outputs):
        # For comparison, measure how far rounding alone moves the first model's outputs. Run it
        # again on nudged inputs, with the optimiser on if it was off, and off if it was on.
        with suppress(CannotRun):
            again = map(load(models[0], optimised=not is_quantized).run, map(_nudged, feeds))
            whole.own_drift = largest_error(_compare(expected, list(again), rtol))
    whole.notes = (*notes, *_notes(whole.outputs, expected))
    if is_quantized:
        whole.notes += tuple(_quantized_notes(whole.outputs, expected, actual, options))

    # New NaNs and infinities fail. Only this run sees float16 overflow: the others use float32.
    broken = _not_finite(actual) - _not_finite(expected)
    # So does another shape, unless rounding can change it, as it can a detector's count of boxes.
    if not _decides_on_floats(graphs[0]):
        for before, after in zip(expected, actual, strict=True):
            broken.update(name for name in before if before[name].shape != after[name].shape)
    if broken:
        whole.outputs = [output for output in whole.outputs if output.name in broken]
        whole.must_agree = True
    return whole


def _untried_feeds(maker: FeedMaker) -> list[Feed]:
    """Inputs of the most likely sizes, for the parts that do run of a model that does not."""
    try:
        runs = maker.find_runs(maker.guesses(), run=lambda _: {})  # this accepts any feed
        return [feed for feed, _ in islice(runs, _MAX_FEEDS)]
    except CannotRun:
        return []


def _decides_on_floats(graph: Graph) -> bool:
    """Whether some node turns float data into integers or booleans, as a comparison does."""
    data = {tensor for tensor in graph.tensors.values() if tensor.depends_on is DependsOn.DATA}
    floats = {tensor for tensor in data if tensor.dtype in PRECISIONS}
    return any(floats.intersection(tensor.reads) for tensor in data - floats)


def _precision(graphs: Sequence[Graph]) -> Precision:
    """The coarsest type that either model computes in."""
    tensors = (tensor for graph in graphs for tensor in graph.tensors.values())
    types = {tensor.dtype for tensor in tensors if tensor.depends_on is DependsOn.DATA}
    found = [PRECISIONS[dtype] for dtype in types if dtype in PRECISIONS]
    return coarsest(*found) if found else FLOAT32


def _compare(
    expected: Sequence[Outputs], actual: Sequence[Outputs], rtol: float, atol: float = 0.0
) -> list[Difference]:
    """Each output's worst difference. What is NaN or infinite in the original is left out."""
    differences = []
    for before, after in zip(expected, actual, strict=True):
        for name, reference in before.items():
            result = after[name]
            if reference.dtype.kind == "f" and reference.shape == result.shape:
                result = np.where(np.isfinite(reference), result, reference)
            differences.append(compare(name, reference, result, rtol, atol))
    return worst_by_name(differences)


def _not_finite(runs: Sequence[Outputs]) -> set[str]:
    """The names of the outputs that hold a NaN or an infinity in some run."""
    arrays = ((name, array) for outputs in runs for name, array in outputs.items())
    floats = ((name, array) for name, array in arrays if array.dtype.kind == "f")
    return {name for name, array in floats if not np.isfinite(array).all()}


def _nudged(feed: Feed) -> Feed:
    """Move each float by its last bit. Whole numbers stay, since they may be a mask or a count."""
    moved = dict(feed)
    for name, array in feed.items():
        if array.dtype.kind == "f":
            nearest = np.nextafter(array, np.zeros_like(array))
            moved[name] = np.where(array == np.round(array), array, nearest)
    return moved


def _left_out_note(failed_batches: dict[int, str]) -> Iterator[str]:
    """Tell the user of the batches of their data that were not compared, with the first error."""
    if not failed_batches:
        return
    number, error = min(failed_batches.items())
    left_out = f"Batch {number:,} of the inputs was left out"
    if len(failed_batches) > 1:
        left_out = f"{len(failed_batches):,} batches of the inputs were left out"
    yield f"{left_out}, since the original does not run on such data: {error}."


def _notes(outputs: Sequence[Difference], expected: Sequence[Outputs]) -> Iterator[str]:
    if all(map(first_nan, expected)):
        yield "The original gives NaN on the inputs tried. Give real data with --inputs."
    # Explain a large relative error in an output that is nearly zero, such as a segmentation mask.
    for output in outputs:
        arrays = [batch[output.name] for batch in expected]
        if output.problem and arrays[0].dtype.kind == "f":
            largest = max(float(np.abs(array).max(initial=0)) for array in arrays)
            if largest < _NEARLY_ZERO:
                yield (
                    f"The output '{output.name}' is almost zero on these inputs (its largest value "
                    f"is {largest:.1e}), which inflates that share. --inputs takes other data."
                )


def _quantized_notes(
    outputs: Sequence[Difference],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    options: RunOptions,
) -> Iterator[str]:
    if (largest_error(outputs) or 0) > _USUAL_QUANTIZED_DRIFT:
        yield "Warning: rounding seldom moves outputs that far. Check the accuracy in your runtime."
    # Class scores are floats of the shape (batch, classes), perhaps with more axes of size 1.
    floats = ((name, array) for name, array in expected[0].items() if array.dtype.kind == "f")
    scores = [name for name, each in floats if each.ndim > 1 and 1 < each.shape[1] == each[:1].size]
    if not scores or any(output.error is None for output in outputs):  # a NaN, or another shape
        return
    if options.inputs is None:
        yield "Give --inputs to see how often the top class agrees."
        return
    before = np.concatenate([batch[scores[0]].argmax(1).ravel() for batch in expected])
    after = np.concatenate([batch[scores[0]].argmax(1).ravel() for batch in actual])
    yield f"The top class agrees on {int((before == after).sum()):,} of {before.size:,} samples."
