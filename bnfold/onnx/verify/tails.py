"""Find out whether two models compute an output in the same way, from tensors on which they agree."""

from collections.abc import Callable

import numpy as np
import onnx

from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope

_NEW_MEANING_IN_13 = {"Hardmax", "LogSoftmax", "Softmax"}


class Tails:
    def __init__(self, models: tuple[Model, Model], roots: tuple[Scope, Scope]) -> None:
        self._models, self._roots = models, roots

    def are_same(self, output: str, can_stand_in: Callable[[str], bool]) -> bool:
        """Walk back from `output` in both. Each path must end in an input, equal weights or a stand-in."""
        first, second = self._roots
        pending, seen = [(output, output)], {("", "")}
        while pending:
            names = mine, theirs = pending.pop()
            if names in seen:
                continue
            seen.add(names)
            weights = _stored(first, mine), _stored(second, theirs)
            if weights[0] is not None and weights[1] is not None:
                before, after = self._models[0].read(weights[0]), self._models[1].read(weights[1])
                if before.dtype != after.dtype or not np.array_equal(before, after):
                    return False
            elif mine != theirs or not (mine in first.inputs or can_stand_in(mine)):
                node, twin = first.producers.get(mine), second.producers.get(theirs)
                if node is None or twin is None or not self._is_same_step(node, twin):
                    return False
                if node.outputs.index(mine) != twin.outputs.index(theirs):
                    return False
                pending += zip(node.reads(), twin.reads(), strict=True)
        return True

    def _is_same_step(self, node: OnnxNode, twin: OnnxNode) -> bool:
        first, second = self._models
        if node.kind in _NEW_MEANING_IN_13 and (first.opset < 13) != (second.opset < 13):
            return False
        if "::" in node.kind and first.proto.functions != second.proto.functions:
            return False
        forms = [(n.kind, n.attributes, [*map(bool, n.inputs)], len(n.reads()), len(n.outputs)) for n in (node, twin)]
        return forms[0] == forms[1]


def _stored(root: Scope, name: str) -> onnx.TensorProto | None:
    node = root.producers.get(name)
    if node is not None and node.kind == "Constant" and "value" in node.attributes:
        return node.attributes["value"].t
    return root.initializers.get(name)
