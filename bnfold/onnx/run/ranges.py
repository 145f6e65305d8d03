"""Guess the range of a model's inputs from its first nodes, so that made-up inputs are realistic."""

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, along
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.onnx.model.tensors import PRECISIONS

_NEW_LAYOUT = {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
KEEP_VALUES = {"Cast", "Identity", *_NEW_LAYOUT}
_MASKING = 1e4


def normalisation_of(root: Scope, constants: Constants, name: str) -> tuple[Array, Array]:
    """The mean and deviation that an input should have, judging by how the model normalises it."""
    centre, spread, is_moved = ZERO, ONE, False
    while (node := root.only_reader(name)) is not None and node.inputs[0] == name and node.outputs:
        is_moved |= node.kind in _NEW_LAYOUT
        if node.kind not in KEEP_VALUES:
            with np.errstate(all="ignore"):
                step = _undone(root, constants, node)
                if step is None or not all(np.isfinite(part).all() and part.size for part in step):
                    break
                offset, factor = (np.median(part) if is_moved else part for part in step)
                try:
                    centre, spread = centre + spread * offset, spread * factor
                except ValueError:  # the runtime will say what is wrong with these shapes
                    break
            if node.kind == "BatchNormalization":
                break
        name = node.outputs[0]
    return centre, np.abs(spread)


def _undone(root: Scope, constants: Constants, node: OnnxNode) -> tuple[Array, Array] | None:
    """The (offset, factor) that undo a normalising node: `input = offset + factor * output`."""
    is_norm = node.kind == "BatchNormalization" and len(node.inputs) == 5
    if not is_norm and not (node.kind in ("Add", "Sub", "Mul", "Div") and len(node.inputs) == 2):
        return None
    names = node.inputs[3:] if is_norm else node.inputs[1:]
    if not all(
        name and constants.has(root, name) and root.type_of(name).dtype in PRECISIONS
        for name in names
    ):
        return None
    first, *rest = (constants.value(root, name).astype(np.float64) for name in names)
    if is_norm:
        axis = min(1 - len(root.type_of(node.inputs[0]).shape or ()), -1)
        return along(first, axis), along(np.sqrt(rest[0] + 1e-5), axis)
    return {
        "Add": (-first, ONE),
        "Sub": (first, ONE),
        "Mul": (ZERO, 1 / first),
        "Div": (ZERO, first),
    }[node.kind]


def is_mask(root: Scope, constants: Constants, name: str) -> bool:
    """Whether the model computes `(1 - input) * -1e9` or the like. Noise in that input would drown all else."""

    def sizes(node: OnnxNode) -> list[float]:
        single = (
            each
            for each in node.inputs
            if constants.has(root, each) and root.type_of(each).shape in ((), (1,))
        )
        return [abs(float(constants.value(root, each).item())) for each in single]

    pending = [(name, False)]
    while pending:
        name, is_inverted = pending.pop()
        for node in root.readers.get(name, ()):
            if node.kind == "Mul" and is_inverted and max(sizes(node), default=0) >= _MASKING:
                return True
            if node.kind in (*KEEP_VALUES, "Expand") and node.inputs[0] == name:
                pending += [(output, is_inverted) for output in node.outputs]
            elif node.kind == "Sub" and sizes(node) == [1]:
                pending += [(output, True) for output in node.outputs]
    return False


def is_image(root: Scope, name: str) -> bool:
    """For an integer input: whether it holds samples that become floats, and not indices, lengths or a mask."""
    rank = len(root.type_of(name).shape or ())
    while (
        (node := root.only_reader(name)) is not None
        and node.kind in _NEW_LAYOUT
        and node.inputs[0] == name
    ):
        name = node.outputs[0]
    return rank > 2 and node is not None and node.kind == "Cast" and node.get("to") in PRECISIONS
