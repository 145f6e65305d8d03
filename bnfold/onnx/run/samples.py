"""Find inputs that a model runs on, and record what it computes from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from bnfold.core.arrays import Array
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import infer_types, tensor_type
from bnfold.onnx.run.feeds import Feeds, Trial
from bnfold.onnx.run.runtime import CannotRun, Feed, Session, seeded
from bnfold.options import RunOptions

SAMPLES = 3
LOAD_HINT = (
    "Try another --provider, or fold with --no-verify and check the result in your own runtime"
)
INPUT_HINT = (
    "Give the sizes with --input-shape NAME:1,3,224,224 or real data with --inputs data.npz"
)
T = TypeVar("T")
Sample = tuple[Feed, dict[str, Array]]


def typed_scope(model: Model) -> Scope:
    root = Scope(model.proto.graph)
    infer_types(model, root)
    return root


def interface_difference(first: Scope, second: Scope) -> str | None:
    inputs = [
        {
            value.name: tensor_type(value.type).dtype
            for value in root.graph.input
            if value.name not in root.initializers
        }
        for root in (first, second)
    ]
    for what, mine, theirs in ("inputs", *inputs), ("outputs", first.outputs, second.outputs):
        if set(mine) != set(theirs):
            return f"the models have different {what}: {list(mine)} and {list(theirs)}"
    if first.outputs != second.outputs:
        return (
            f"the models give their outputs in another order: {first.outputs} and {second.outputs}"
        )
    outputs = [
        {name: root.type_of(name).dtype for name in root.outputs} for root in (first, second)
    ]
    for what, (before, after) in ("input", inputs), ("output", outputs):
        for name, dtype in before.items():
            if after[name] != dtype and (
                what == "input" or (dtype and after[name])
            ):  # an output's may be unknown
                return f"the {what} '{name}' has another type in each model"
    return None


def reference_samples(
    model: Model, root: Scope, names: Sequence[str], options: RunOptions
) -> list[Sample]:
    """Inputs that the model accepts, each with the named tensors. Raises `CannotRun`, with the flag that helps."""
    random = seeded(model, root)
    session = open_session(random or model, options, expose=names)
    try:
        samples = list(_samples(Feeds(root, options, Constants(model, root)), session))
    except CannotRun as error:
        raise CannotRun(f"found no inputs that the model runs on: {error}. {INPUT_HINT}") from None
    if random:  # the guesses that failed drew random numbers too
        session = open_session(random, options, expose=names)
        samples = [(feed, session.tensors(feed)) for feed, _ in samples]
    return samples


def open_session(
    model: Model,
    options: RunOptions,
    optimised: bool = False,
    expose: Sequence[str] = (),
    threads: int = 0,
) -> Session:
    try:
        return Session(model, options.provider, optimised, expose, threads)
    except CannotRun as error:
        raise CannotRun(f"ONNX Runtime cannot load the model: {error}. {LOAD_HINT}") from None


def first_that_runs(
    feeds: Feeds, trials: Iterator[Trial], run: Callable[[Feed], T]
) -> tuple[Trial, Feed, T]:
    errors = []
    for trial in trials:
        feed = feeds.make(trial, 0)
        try:
            return trial, feed, run(feed)
        except CannotRun as error:
            errors.append(error)
    raise errors[0]


def _samples(feeds: Feeds, session: Session) -> Iterator[Sample]:
    trial, feed, result = first_that_runs(feeds, feeds.first_guesses(), session.tensors)
    if feeds.given_batches:
        yield feed, result
        for sample in range(1, min(SAMPLES, feeds.given_batches)):
            yield (feed := feeds.make(trial, sample)), session.tensors(feed)
        return
    if _has_nan(result):
        trial = trial._replace(positive=True)  # a logarithm or a root of the input, most likely
        result = session.tensors(feed := feeds.make(trial, 0))
    yield feed, result
    made = 1
    for other in (*feeds.variations(trial), *[trial] * (SAMPLES - 1)):
        if made == SAMPLES:
            return
        try:
            result = session.tensors(feed := feeds.make(other, made))
        except CannotRun:
            continue  # that axis is not as free as it is declared
        if other == trial or not _has_nan(
            result
        ):  # a size that is too small can leave a mean of nothing
            yield feed, result
            made += 1


def _has_nan(tensors: Mapping[str, Array]) -> bool:
    return any(
        array.dtype.kind == "f" and np.isnan(array.max(initial=0)) for array in tensors.values()
    )
