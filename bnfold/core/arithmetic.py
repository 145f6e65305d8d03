"""Join steps of constant arithmetic into runs, and decide what each run is.

    Sub(mean) → Div(deviation) → Mul(γ) → Add(β)    becomes one `Affine` of four operators

The ONNX and PyTorch adapters translate each Mul, Add, Sub or Div by a constant to a node of the
core's graph, here called a *step*. Its op is an `Affine`, `scale * x + shift`. Each run gets a
`Role`, which tells the planner how hard to try to fold it into the layers around it:

- BATCH_NORM, a BatchNorm that is written out: every way is tried, and the user hears if it stays.
- SCALE_AND_SHIFT, any other `a * x + c`: the same ways are tried, but it may stay unreported.
- CONSTANT, a scale or a shift alone: it folds only if no other node must undo the change.
- NORM_AFFINE, the γ and β of a LayerNorm or the like: it folds on request, and only forward.
- PASSIVE: it is never removed. Each step starts so, and stays so if a runtime would fuse it.

The core's graph hides what a nonlinear operator is, so a step's neighbours are looked up in
`Steps`. Despite its name, that index holds every operator of the model, with what it `Does`.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bnfold.core.arrays import ONE, ZERO, varying_axes
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import IDENTITY, Affine, Permute, Reshape, Rewritable, Role
from bnfold.core.steps import Does, Steps

_GATE_FACTORS = (1 / 2, 1 / 6)
"""What GELU and hard-swish multiply by, after their gate."""
_HARD_SIGMOID_SHIFT = 3
"""A hard-sigmoid is `clip(x + 3, 0, 6) / 6`. A clip counts as `Does.FLOOR`, a lower bound."""


class Run(NamedTuple):
    steps: list[Node]
    node: Node
    """One node for all the steps. The adapter puts it in the graph if it can rewrite them."""


def is_step(node: Node) -> bool:
    """Whether the node is a single Mul, Add, Sub or Div that has been given no other role."""
    return isinstance(node.op, Affine) and node.op.operators == 1 and node.op.role is Role.PASSIVE


def find_runs(
    graph: Graph,
    around: Steps,
    key: Callable[[Value], Hashable],
    may_join: Callable[[Node, Node], bool],
) -> list[Run]:
    """Join the graph's steps into runs.

    Args:
        graph: The core's graph of the model. It is not changed.
        around: The index of the same model's operators.
        key: Gives a value's name in `around`.
        may_join: Whether the adapter lets two neighbouring steps be in one run.
    """
    policy = _Policy(around, key)
    runs = []
    taken = set[Node]()
    for node in graph.nodes:
        if is_step(node) and node not in taken and not policy.is_fused(node):
            steps = policy.run_from(node, may_join)
            taken.update(steps)
            runs.append(Run(steps, policy.node_for(steps)))
    return runs


def _affine(node: Node) -> Affine:
    assert isinstance(node.op, Affine)
    return node.op


def _axes(op: Affine) -> set[int]:
    return {*varying_axes(op.scale), *varying_axes(op.shift)}


def _only_moves(node: Node) -> bool:
    return node.op is IDENTITY or isinstance(node.op, Permute | Reshape)


def _only_reader(node: Node) -> Node | None:
    """The one node that reads the result. None if that must not change, as for a model's output."""
    value = node.outputs[0]
    return value.readers[0] if len(value.readers) == 1 and not value.pinned else None


def _has_statistics(node: Node | None) -> bool:
    """Whether the node is a BatchNorm operator, which stores a running mean and variance."""
    return node is not None and isinstance(node.op, Affine) and node.op.statistics is not None


def _maker(value: Value) -> Node | None:
    """The node that computed a value, looking back past identities, transposes and reshapes."""
    while value.producer is not None and _only_moves(value.producer):
        value = value.producer.inputs[0]
    return value.producer


def _user(node: Node) -> Node | None:
    """The only node that uses a result, looking ahead past identities, transposes and reshapes."""
    reader = _only_reader(node)
    while reader is not None and _only_moves(reader):
        reader = _only_reader(reader)
    return reader


class _Policy:
    """Judges steps and runs by the operators around them."""

    def __init__(self, around: Steps, key: Callable[[Value], Hashable]) -> None:
        self._around = around
        self._key = key

    def _does(self, node: Node | None, does: Does, operands: int) -> bool:
        """Whether the node is this kind of operator, with `operands` non-constant inputs."""
        if node is None or not node.outputs:
            return False
        step = self._around.producers.get(self._key(node.outputs[0]))
        return step is not None and step.does is does and len(step.inputs) == operands

    def _follows_norm(self, node: Node) -> bool:
        """Whether the node reads the result of a LayerNorm or the like, as its γ or β would."""
        return self._key(node.inputs[0]) in self._around.normalised

    def is_fused(self, node: Node) -> bool:
        """Whether a scalar step is part of a GELU, attention or norm, which runtimes fuse."""
        op = _affine(node)
        if _axes(op):  # its constant varies along some axis, so it is no scalar
            return False
        if op.shift.any():
            return bool(op.shift == _HARD_SIGMOID_SHIFT) and self._does(
                _user(node), Does.FLOOR, operands=1
            )
        follows_gate = self._does(_maker(node.inputs[0]), Does.MULTIPLY, operands=2)
        ends_activation = follows_gate and np.isclose(op.scale, _GATE_FACTORS, rtol=1e-2).any()
        scales_attention = self._does(_user(node), Does.MATRIX_PRODUCT, operands=2)
        return bool(ends_activation or scales_attention or self._follows_norm(node))

    def run_from(self, first: Node, may_join: Callable[[Node, Node], bool]) -> list[Node]:
        """The longest run from `first`: steps along one axis, each the only reader of the last."""
        steps = [first]
        axes = _axes(_affine(first))
        length = 1  # leaves out any identities at the end
        node = _only_reader(first)
        while node and may_join(steps[-1], node):
            if node.op is not IDENTITY:
                if not is_step(node) or self.is_fused(node):
                    break
                own = _axes(_affine(node))
                axes = axes | own
                # A scalar after a norm's γ and β is no part of them.
                if len(axes) > 1 or (not own and self._follows_norm(first)):
                    break
                length = len(steps) + 1
            steps.append(node)
            node = _only_reader(node)
        return steps[:length]

    def node_for(self, steps: list[Node]) -> Node:
        """One node that computes the whole run."""
        arithmetic = [node for node in steps if node.op is not IDENTITY]
        joined = Affine(ONE, ZERO, Role.PASSIVE, operators=len(arithmetic))
        for op in map(_affine, arithmetic):
            joined = joined.followed_by(op.scale, op.shift)
        # A run that absorbs a fold is rewritten as a Mul and an Add, so by default it can take a
        # scale and a shift (`Rewritable.SCALE_AND_SHIFT`). So that no operator is added, a lone Add
        # may absorb only a shift, and any other lone step nothing.
        if len(arithmetic) == 1:
            only_shifts = (joined.scale == 1).all()
            joined = replace(
                joined, rewritable=Rewritable.SHIFT if only_shifts else Rewritable.NOTHING
            )
        joined = replace(joined, role=self._role(arithmetic, joined))
        kind = "+".join(node.kind for node in arithmetic)
        source = [operator for node in steps for operator in node.source]  # the model's operators
        first = steps[0]
        return Node(first.name, kind, joined, first.inputs, steps[-1].outputs, source=source)

    def _role(self, steps: list[Node], op: Affine) -> Role:
        first = steps[0]
        # For each step: was its constant computed with a square root, as γ / sqrt(variance + ε) is?
        # None means that it may have been, before an exporter stored the result.
        from_statistics = [_affine(node).from_statistics for node in steps]
        maker = _maker(first.inputs[0])
        before = maker.op if maker else None
        scales_and_shifts = bool((np.abs(op.scale) != 1).any() and op.shift.any())
        # Caffe writes one BatchNorm as the operator, and then a Mul and an Add.
        completes_norm = _has_statistics(maker)
        # The second test holds for any run of several steps, even if its shift happens to be zero.
        is_whole = scales_and_shifts or op.rewritable is Rewritable.SCALE_AND_SHIFT
        if any(from_statistics) and is_whole and not completes_norm:
            return Role.BATCH_NORM
        if self._follows_norm(first):
            return Role.NORM_AFFINE if len(_axes(op)) == 1 else Role.PASSIVE
        if not scales_and_shifts or completes_norm:
            return Role.CONSTANT
        may_hide_statistics = None in from_statistics and _axes(op)
        if not may_hide_statistics:
            return Role.SCALE_AND_SHIFT
        # An exporter may have precomputed a BatchNorm's numbers. But this is no BatchNorm if a
        # quantizer rounds the result, or if a real one reads it, as in PyTorch's QAT modules.
        user = _user(steps[-1])
        if self._does(user, Does.ROUND, operands=1) or _has_statistics(user):
            return Role.SCALE_AND_SHIFT
        # It counts as a BatchNorm if it follows a layer, or ends with a shift inside the model.
        # The scaling of a model's input, and a normalising flow's `(x - m) * s`, do neither.
        follows_layer = isinstance(before, Layer) and before.form is not Form.RECURRENT
        ends_with_shift = maker is not None and _affine(steps[-1]).shift.any()
        if follows_layer or ends_with_shift:
            return Role.BATCH_NORM
        return Role.SCALE_AND_SHIFT
