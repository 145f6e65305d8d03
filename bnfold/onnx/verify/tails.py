"""Find out whether two models compute an output in the same way, from tensors on which they agree."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from bnfold.core.arrays import Array
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope

_NEW_MEANING_IN_13 = {"Hardmax", "LogSoftmax", "Softmax"}


class Tails:
    def __init__(self, models: tuple[Model, Model], roots: tuple[Scope, Scope]) -> None:
        self._models, self._roots = models, roots

    def are_same(
        self,
        output: str,
        follows_input: Callable[[str], bool],
        agrees: Callable[[str], bool],
        expected: Mapping[str, Array],
        actual: Mapping[str, Array],
    ) -> bool:
        """Walk back from `output` in both. Each path must end in an input, equal weights or a tensor that agrees.

        A tensor that hardly follows the input ends a path only where the models part, and not behind a dead layer.
        """
        first, second = self._roots
        pending, seen = [(output, output)], {("", "")}
        while pending:
            names = mine, theirs = pending.pop()
            if names in seen:
                continue
            seen.add(names)
            if mine == theirs and (
                (mine in first.inputs and mine not in first.initializers) or follows_input(mine)
            ):
                continue
            node, twin = first.producers.get(mine), second.producers.get(theirs)
            if node is None or twin is None:
                return False
            reads = {
                pair: self._have_equal_weights(*pair)
                for pair in zip(node.reads(), twin.reads(), strict=False)
            }
            is_same = self._is_same_step(node, twin) and node.outputs.index(
                mine
            ) == twin.outputs.index(theirs)
            is_compared = mine == theirs and mine in expected
            if (
                is_compared
                and np.array_equal(expected[mine], actual[mine])
                and self._ignore_inputs(mine)
            ):
                continue
            if is_same and False not in reads.values():
                pending += [pair for pair, is_equal in reads.items() if not is_equal]
                continue
            given = (expected.get(each.input(0)) for each in (node, twin))
            if not (is_compared and agrees(mine)) or any(
                array is not None and not array.any() for array in given
            ):
                return False
        return True

    def _have_equal_weights(self, mine: str, theirs: str) -> bool | None:
        """None unless both are stored."""
        first, second = _stored(self._roots[0], mine), _stored(self._roots[1], theirs)
        if first is None or second is None:
            return None
        before, after = self._models[0].read(first), self._models[1].read(second)
        return before.dtype == after.dtype and np.array_equal(before, after)

    def _ignore_inputs(self, name: str) -> bool:
        """Whether both models compute this tensor from weights alone, or through a weight of zeros."""
        for model, root in zip(self._models, self._roots, strict=True):
            pending, seen = {name}, {""}
            while pending:
                seen.add(current := pending.pop())
                if (node := root.producers.get(current)) is None:
                    if current not in root.initializers:
                        return False
                    continue
                weight = (
                    _stored(root, node.input(1))
                    if node.kind in (*LAYERS, "BatchNormalization")
                    else None
                )
                is_zero = weight is not None and not model.read(weight).any()
                pending |= set(node.inputs[1:] if is_zero else node.reads()) - seen
        return True

    def _is_same_step(self, node: OnnxNode, twin: OnnxNode) -> bool:
        first, second = self._models
        if node.kind in _NEW_MEANING_IN_13 and (first.opset < 13) != (second.opset < 13):
            return False
        if "::" in node.kind and first.proto.functions != second.proto.functions:
            return False
        forms = [
            (n.kind, n.attributes, [*map(bool, n.inputs)], len(n.reads()), len(n.outputs))
            for n in (node, twin)
        ]
        return forms[0] == forms[1]


def _stored(root: Scope, name: str) -> onnx.TensorProto | None:
    node = root.producers.get(name)
    if node is not None and node.kind == "Constant" and "value" in node.attributes:
        return node.attributes["value"].t
    return root.initializers.get(name)
