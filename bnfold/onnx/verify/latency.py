"""Time one ONNX model against another."""

import math
from functools import partial
from itertools import chain

from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.run.feeds import Feeds, Trial
from bnfold.onnx.run.runtime import CannotRun
from bnfold.onnx.run.samples import (
    INPUT_HINT,
    first_that_runs,
    interface_difference,
    open_session,
    typed_scope,
)
from bnfold.options import RunOptions
from bnfold.report.types import Timing
from bnfold.verification import timing

_MAX_TIMED_ELEMENTS = 1 << 20
_ONE_THREAD_BYTES = 1 << 27
_SIDE_BY_SIDE_BYTES = 1 << 30


def time_models(first: Model, second: Model, options: RunOptions) -> list[Timing]:
    root = typed_scope(first)
    if problem := interface_difference(root, Scope(second.proto.graph)):
        raise InputError(f"{problem}. Give two models with the same inputs and outputs")
    try:
        feeds = Feeds(root, options)
        return [_time(first, second, feeds, options, optimised) for optimised in (True, False)]
    except CannotRun as error:
        raise InputError(str(error)) from None


def _time(
    first: Model, second: Model, feeds: Feeds, options: RunOptions, optimised: bool
) -> Timing:
    # Two thread pools on a busy machine settle unevenly, which reads as a firm change where there is none.
    # So small models get one thread, and only those that would take too long get all.
    threads = 1 if _size(first) <= _ONE_THREAD_BYTES else 0
    setting = f"ONNX Runtime, optimiser {'on' if optimised else 'off'}, {'one thread' if threads else 'all threads'}"
    session = open_session(first, options, optimised, threads=threads)
    # One sample of a usual size, as a model is served.
    usual = (Trial(batch=1, size=size, last=size) for size in (224, 64))
    guesses = chain(
        (t for t in usual if all(math.prod(s) <= _MAX_TIMED_ELEMENTS for s in feeds.shapes(t))),
        feeds.first_guesses(),
    )
    try:
        _, feed, _ = first_that_runs(feeds, guesses, session.call)
    except CannotRun as error:
        raise CannotRun(f"found no inputs that the model runs on: {error}. {INPUT_HINT}") from None
    if _size(first) <= _SIDE_BY_SIDE_BYTES:
        runs = (
            partial(session.call, feed),
            partial(open_session(second, options, optimised, threads=threads).call, feed),
        )
        return timing.time_pair(*runs, setting, timing.BUDGET_SECONDS / 2)
    before = timing.time_alone(partial(session.call, feed))
    del session
    after = timing.time_alone(partial(open_session(second, options, optimised).call, feed))
    return timing.summarise_runs(before, after, f"{setting}, one model at a time")


def _size(model: Model) -> int:
    return sum(
        tensors.byte_size(tensor.data_type, tensor.dims)
        for tensor in tensors.all_tensors(model.proto)
    )
