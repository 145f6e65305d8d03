"""What verification needs for a quantized model: the rounding of int32 biases, and how far whole outputs move."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.run.feeds import Feeds
from bnfold.onnx.run.runtime import CannotRun, Feed, Session
from bnfold.onnx.run.samples import SAMPLES, first_that_runs
from bnfold.options import RunOptions

_USUAL_DRIFT = 0.25
# The operators that a shift crosses. None magnifies a difference. The first kind keeps each value in its channel.
_IN_PLACE = {"Add", "Cast", "CastLike", "Clip", "Dropout", "Identity", "Mean", "Relu", "Sub", "Sum"}
_IN_PLACE |= {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_MOVING = {
    "Concat",
    "Flatten",
    "ReduceMean",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_MOVING |= {
    "DepthToSpace",
    "Gather",
    "Pad",
    "ReduceMax",
    "ReduceMin",
    "Resize",
    "SpaceToDepth",
    "Upsample",
}


def bias_roundings(first: Scope, second: Scope, model: Model) -> dict[str, Array]:
    """How far each tensor of the second model can be off because a new int32 bias is rounded: half of its step."""
    nodes = [
        node
        for node in second.nodes
        if node.kind == "DequantizeLinear"
        and second.type_of(node.input(0)).dtype == TensorProto.INT32
        and node.outputs[0] not in first.producers
    ]
    if not nodes:
        return {}
    constants = Constants(model, second)
    found = {
        node.outputs[0]: np.abs(constants.value(second, node.inputs[1]).astype(np.float64)) / 2
        for node in nodes
        if constants.is_fixed(second, node.outputs[0])
    }
    for node in second.nodes:
        given = [found[name] for name in node.inputs if name in found]
        if node.kind in ("Conv", "ConvTranspose", "Gemm") and node.input(2) in found:
            kernel = (second.type_of(node.inputs[1]).shape or ())[2:]
            found[node.outputs[0]] = found[node.inputs[2]].reshape(-1, *[1] * len(kernel))
        elif given and node.kind in _IN_PLACE:
            found[node.outputs[0]] = np.asarray(sum(given))
        elif given and node.kind in _MOVING:
            found |= dict.fromkeys(node.outputs, np.array(max(part.max() for part in given)))
    return found


def without_rounding(
    actual: Mapping[str, Array], expected: Mapping[str, Array], roundings: Mapping[str, Array]
) -> dict[str, Array]:
    """`actual`, with each value moved toward `expected` by as much as a bias's rounding explains."""
    moved = dict(actual)
    for name in roundings.keys() & actual.keys():
        array, most = actual[name], roundings[name]
        if array.dtype.kind == "f" and array.shape == expected[name].shape:
            with np.errstate(invalid="ignore"):
                moved[name] = (
                    array - np.nan_to_num(np.clip(array - expected[name], -most, most))
                ).astype(array.dtype)
    return moved


def drift_notes(models: tuple[Model, Model], root: Scope, options: RunOptions) -> list[str]:
    """Say how far the whole outputs move, as the models are served: the optimiser picks the integer kernels."""
    gaps, sizes = dict.fromkeys(root.outputs, 0.0), dict.fromkeys(root.outputs, 0.0)
    same_class = rows = 0
    with suppress(CannotRun), np.errstate(invalid="ignore"):
        sessions = [
            Session(model, options.provider, optimised=True, expose=root.outputs)
            for model in models
        ]
        for feed in _feeds(Feeds(root, options, Constants(models[0], root)), sessions[0]):
            expected, actual = (session.tensors(feed) for session in sessions)
            floats = [
                n
                for n in root.outputs
                if expected[n].dtype.kind == "f" and expected[n].shape == actual[n].shape
            ]
            for name in floats:
                is_finite = np.isfinite(before := expected[name].astype(np.float64))
                gaps[name] = np.maximum(
                    gaps[name], np.abs(before - actual[name]).max(initial=0, where=is_finite)
                )
                sizes[name] = max(sizes[name], np.abs(before).max(initial=0, where=is_finite))
            if scores := next((name for name in floats if _may_be_scores(expected[name])), None):
                same_class += int((expected[scores].argmax(1) == actual[scores].argmax(1)).sum())
                rows += len(expected[scores])
    if not (moves := {name: gaps[name] / size for name, size in sizes.items() if size}):
        return []
    name = max(moves, key=moves.__getitem__)
    note = f"Run whole, with ONNX Runtime's optimiser on, {_movement(name, moves[name])}"
    if options.inputs is not None and rows:
        return [f"{note} The top class agrees on {same_class:,} of {rows:,} sample(s)."]
    return [f"{note} Give --inputs to see how often the top class agrees." if rows else note]


def _movement(output: str, share: float) -> str:
    if share == 0:
        return "no output moves on these inputs."
    moved = f"the output '{output}' moves by up to {100 * share:.3g}% of its largest value."
    if share <= _USUAL_DRIFT:
        return f"{moved} A last bit can tip an activation quantizer, and integer kernels round in their own way."
    return (
        f"{moved} Warning: rounding seldom explains that much. Check the accuracy in your runtime."
    )


def _may_be_scores(array: Array) -> bool:
    return array.ndim > 1 and array.shape[1] > 1 and array.size == array.shape[0] * array.shape[1]


def _feeds(feeds: Feeds, session: Session) -> Iterator[Feed]:
    trial, _, _ = first_that_runs(feeds, feeds.first_guesses(), session.call)
    return (feeds.make(trial, sample) for sample in range(feeds.given_batches or SAMPLES))
