"""Run two whole models on the same inputs, and measure how far apart their outputs are."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, Precision, coarsest
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.shapes import infer_types
from bnfold.onnx.model.tensors import PRECISIONS
from bnfold.onnx.run.feeds import INPUT_HINT, Feeds, Guess
from bnfold.onnx.run.runtime import CannotRun, Feed, Session, seeded
from bnfold.onnx.verify.graph import Graph, Kind
from bnfold.options import RunOptions
from bnfold.verification.difference import Difference, compare
from bnfold.verification.verdict import Compared, WholeRun

_GIVEN_BATCHES = 3
_FAINT = 1e-3
_USUAL_QUANTIZED_DRIFT = 0.25

Outputs = dict[str, Array]


@dataclass
class Whole:
    samples: list[Feed] = field(default_factory=list)
    """Inputs for the first model. It runs on them, if it runs at all."""
    run: WholeRun = field(default_factory=WholeRun)
    notes: list[str] = field(default_factory=list)
    second_fails: CannotRun | None = None
    """Set if the first model runs and the second does not."""
    overflows: list[Compared] = field(default_factory=list)
    """The outputs that are NaN or infinite only in the second model."""


def run_whole(
    graphs: tuple[Graph, Graph], models: tuple[Model, Model], options: RunOptions
) -> Whole:
    """Run the models, one at a time. A model that cannot be run only gets a note."""
    root = graphs[0].root
    # A quantized model is run as it is served, since the optimiser picks the integer kernels.
    is_quantized = any(node.kind == "QuantizeLinear" for node in root.nodes)

    def load(model: Model, optimised: bool = is_quantized) -> Session:
        return Session(seeded(model), options.provider, optimised, expose=root.outputs)

    try:
        feeds = Feeds(root, options, infer_types(graphs[0].model, root))
    except CannotRun as error:
        return Whole(notes=[_not_run(error)])
    try:
        session = load(models[0])
    except CannotRun as error:
        return Whole(_untried_samples(feeds), notes=[_not_run(error)])
    try:
        limit = None if is_quantized else _GIVEN_BATCHES
        samples, expected = map(list, zip(*_samples(feeds, session, limit), strict=True))
    except CannotRun as error:
        return Whole(_untried_samples(feeds), notes=[f"{_not_run(error)} {INPUT_HINT}."])
    if seeded(models[0]) is not models[0]:  # the guesses that failed drew random numbers too
        expected = list(map(load(models[0]).tensors, samples))
    del session

    whole = Whole(samples[:_GIVEN_BATCHES])
    try:
        actual = list(map(load(models[1]).tensors, samples))
    except CannotRun as error:
        whole.second_fails = error
        return whole
    if all(map(_has_nan, expected)):
        whole.notes.append(
            "The original gives NaN on the inputs tried. Give real data with --inputs."
        )
    outputs = _compare(expected, actual, _precision(graphs), options)
    for output in outputs:
        if _is_finite(expected, output.name) and not _is_finite(actual, output.name):
            whole.overflows.append(output)
    own_drift = None
    if any(output.difference.problem for output in outputs):
        with suppress(CannotRun):
            nudged = map(_nudged, samples)
            again = list(map(load(models[0], optimised=not is_quantized).tensors, nudged))
            own_drift = largest_error(_compare(expected, again, FLOAT32, options))
    whole.run = WholeRun(outputs, len(samples), own_drift, must_agree=options.rtol is not None)
    whole.notes += _faint_notes(outputs, expected)
    if is_quantized:
        whole.notes += _quantized_notes(outputs, expected, actual, options)
    return whole


def largest_error(outputs: Sequence[Compared]) -> float | None:
    errors = (output.difference.error for output in outputs)
    return max((error for error in errors if error is not None), default=None)


def _not_run(error: CannotRun) -> str:
    return f"The whole model was not run: {error}."


def _samples(feeds: Feeds, session: Session, limit: int | None) -> Iterator[tuple[Feed, Outputs]]:
    """The user's batches, or else one made-up input and, if one runs, a second of another size."""
    guess, feed, outputs = feeds.first_that_runs(feeds.first_guesses(), session.tensors)
    if _has_nan(outputs) and not feeds.given_batches:
        guess = guess._replace(positive=True)  # a logarithm or a root of the input, most likely
        feed = feeds.make(guess, 0)
        outputs = session.tensors(feed)
    yield feed, outputs
    for number in islice(range(feeds.given_batches), 1, limit):
        feed = feeds.make(guess, number)
        yield feed, session.tensors(feed)
    for other in feeds.variations(guess):
        feed = feeds.make(other, 1)
        try:
            outputs = session.tensors(feed)
        except CannotRun:
            continue  # that axis is not as free as it is declared
        if not _has_nan(outputs):  # a size that is too small can leave a mean of nothing
            yield feed, outputs
            return


def _untried_samples(feeds: Feeds) -> list[Feed]:
    """Inputs of likely sizes, for the parts that do run of a model that does not."""
    try:
        guesses = [Guess(), *islice(feeds.variations(Guess()), 1)]
        return [feeds.make(guess, number) for number, guess in enumerate(guesses)]
    except CannotRun:
        return []


def _has_nan(outputs: Outputs) -> bool:
    floats = (array for array in outputs.values() if array.dtype.kind == "f")
    return any(np.isnan(array).any() for array in floats)


def _is_finite(results: Sequence[Outputs], name: str) -> bool:
    arrays = (outputs[name] for outputs in results)
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays)


def _precision(graphs: Sequence[Graph]) -> Precision:
    """The coarsest type that either model computes in."""
    tensors = (tensor for graph in graphs for tensor in graph.all_tensors())
    types = {tensor.dtype for tensor in tensors if tensor.kind is Kind.DATA}
    found = [PRECISIONS[dtype] for dtype in types if dtype in PRECISIONS]
    return coarsest(*found) if found else FLOAT32


def _compare(
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    precision: Precision,
    options: RunOptions,
) -> list[Compared]:
    """Each output's worst difference. What is NaN or infinite in the original is left out."""
    rtol = precision.rtol if options.rtol is None else options.rtol
    found = []
    for name in expected[0]:
        differences = []
        for before, after in zip(expected, actual, strict=True):
            reference = before[name]
            result = after[name]
            if reference.dtype.kind == "f" and reference.shape == result.shape:
                result = np.where(np.isfinite(reference), result, reference)
            differences.append(compare(reference, result, rtol, options.atol or 0.0))
        found.append(Compared(name, max(differences, key=_severity), is_output=True))
    return found


def _severity(difference: Difference) -> tuple[bool, bool, float]:
    return difference.problem is not None, difference.error is None, difference.error or 0.0


def _nudged(feed: Feed) -> Feed:
    """Move each float by its last bit. Whole numbers stay, since they may be a mask or a count."""
    moved = dict(feed)
    for name, array in feed.items():
        if array.dtype.kind == "f":
            nearest = np.nextafter(array, np.zeros_like(array))
            moved[name] = np.where(array == np.round(array), array, nearest)
    return moved


def _faint_notes(outputs: Sequence[Compared], expected: Sequence[Outputs]) -> Iterator[str]:
    """Explain a large relative error in an output that is nearly zero, as a mask on noise is."""
    for output in outputs:
        arrays = [batch[output.name] for batch in expected]
        if output.difference.problem and arrays[0].dtype.kind == "f":
            largest = max(float(np.abs(array).max(initial=0)) for array in arrays)
            if largest < _FAINT:
                yield f"The output '{output.name}' is at most {largest:.1e} on these inputs."


def _quantized_notes(
    outputs: Sequence[Compared],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    options: RunOptions,
) -> Iterator[str]:
    if (largest_error(outputs) or 0) > _USUAL_QUANTIZED_DRIFT:
        yield "Warning: rounding seldom moves outputs that far. Check the accuracy in your runtime."
    scores = [name for name, array in expected[0].items() if _may_be_scores(array)]
    if not scores or any(output.difference.error is None for output in outputs):
        return
    if options.inputs is None:
        yield "Give --inputs to see how often the top class agrees."
        return
    before = np.concatenate([batch[scores[0]].argmax(1).ravel() for batch in expected])
    after = np.concatenate([batch[scores[0]].argmax(1).ravel() for batch in actual])
    yield f"The top class agrees on {int((before == after).sum()):,} of {before.size:,} samples."


def _may_be_scores(array: Array) -> bool:
    if array.dtype.kind != "f" or array.ndim < 2:
        return False
    return bool(array.shape[1] > 1 and array.size == array.shape[0] * array.shape[1])
