"""Time one ONNX model against another in ONNX Runtime, with its optimiser on and off.

A `FeedMaker` makes up a *feed*, the inputs for one run, from a `Guess` at the dynamic sizes. It
tries guesses until one runs. `timing.time_pair` lets two calls take turns. Large models do not fit
in memory side by side, so they are timed one after the other.
"""

import math
from functools import partial
from itertools import chain

from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import infer_types
from bnfold.onnx.run.feeds import INPUT_HINT, FeedMaker, Guess
from bnfold.onnx.run.inputs import describe_inputs
from bnfold.onnx.run.runtime import CannotRun, Feed, Session, providers_for
from bnfold.onnx.verify.checks import interface_difference
from bnfold.options import RunOptions
from bnfold.report.types import Timing
from bnfold.verification import timing

_MAX_TIMED_ELEMENTS = 1 << 20
_SIDE_BY_SIDE_BYTES = 1 << 30


def time_models(first: Model, second: Model, options: RunOptions) -> list[Timing]:
    """Measure how much faster `second` runs. Raises `InputError` if either cannot be run."""
    root = Scope(first.proto.graph)
    constants = infer_types(first, root)  # also records the tensors' types in `root`
    problem = interface_difference(root, Scope(second.proto.graph))
    if problem:
        raise InputError(f"{problem}. Give two models with the same inputs and outputs")
    try:
        maker = FeedMaker(describe_inputs(root, options, constants), options.seed)
        return [_time(first, second, maker, options, optimised) for optimised in (True, False)]
    except CannotRun as error:
        raise InputError(f"ONNX Runtime cannot run the model: {error}") from None


def _time(
    first: Model, second: Model, maker: FeedMaker, options: RunOptions, optimised: bool
) -> Timing:
    provider = providers_for(options.provider)[0]
    is_on_cpu = provider == "CPUExecutionProvider"
    # On one thread CPU time is measured, which other programs do not disturb.
    on_one_thread = options.threads == 1 and is_on_cpu
    threads = timing.threads_label(options.threads)
    setting = f"ONNX Runtime, optimiser {'on' if optimised else 'off'}, {threads}"
    if not is_on_cpu:
        setting += f", {provider}"
    load = partial(Session, provider=options.provider, optimised=optimised, threads=options.threads)

    session = load(first)
    feed = _serving_inputs(first, session, maker)
    if _weight_bytes(first) <= _SIDE_BY_SIDE_BYTES:
        run_first = partial(session.run_raw, feed)
        run_second = partial(load(second).run_raw, feed)
        return timing.time_pair(run_first, run_second, setting, on_one_thread)
    before = timing.time_alone(partial(session.run_raw, feed), on_one_thread)
    del session  # free its memory before the second model loads
    after = timing.time_alone(partial(load(second).run_raw, feed), on_one_thread)
    return timing.summarise_runs(before, after, f"{setting}, one model at a time")


def _serving_inputs(model: Model, session: Session, maker: FeedMaker) -> Feed:
    """Inputs that the model runs on. A batch of one at a usual size comes first, as in serving."""
    usual = [Guess(batch=1, size=size, last_size=size) for size in (224, 64)]
    small_enough = (
        guess
        for guess in usual
        if all(math.prod(shape) <= _MAX_TIMED_ELEMENTS for shape in maker.shapes(guess).values())
    )
    guesses = maker.accepted_by_inference(chain(small_enough, maker.guesses()), model)
    try:
        feed, _ = next(maker.find_runs(guesses, session.run))
    except CannotRun as error:
        raise CannotRun(f"{error}. {INPUT_HINT}") from None
    return feed


def _weight_bytes(model: Model) -> int:
    return sum(
        tensors.byte_size(tensor.data_type, tensor.dims)
        for tensor in tensors.all_tensors(model.proto)
    )
