"""Find inputs that a model runs on, and record what it computes from them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import infer_types, tensor_type
from bnfold.onnx.run.feeds import Feeds, Trial
from bnfold.onnx.run.runtime import CannotRun, Feed, Session
from bnfold.options import RunOptions

INPUT_HINT = (
    "Give the sizes with --input-shape NAME:1,3,224,224 or real data with --inputs data.npz"
)
T = TypeVar("T")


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
        raise CannotRun(f"ONNX Runtime cannot load the model: {error}") from None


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
