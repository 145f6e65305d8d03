"""Translate ("lift") a trace of aten operators to the neutral graph that the planner folds.

Each recorded `Call` becomes one `Node`, whose `op` says what the call means to a fold:

    conv2d, linear, lstm ...     `Layer`, which can absorb a scale and a shift
    batch_norm, x * constant     `Affine`, which is `scale * x + shift`
    relu, permute, cat ...       what `table.py` says
    all else                     `Opaque`, which no fold crosses, with the reason to report

Then each run of constant arithmetic, such as a frozen BatchNorm, is joined into one `Affine`.
Modules and exported programs differ in what can be rewritten, so each supplies its own `Limits`.

A call's `inputs` are its `Activation`s, and its `constants` are the tensors that come from
parameters and buffers (`slots`) alone. Its `frame` is the module call that ran it. A tensor that is
*pinned* must keep its value, whatever the ops around it allow. An affine's `Role` says whether the
planner tries to remove it: a `PASSIVE` one stays. Its `rewritable` says which of its numbers can
change, so that it can absorb another fold.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, Protocol

from bnfold.core import ops
from bnfold.core.arithmetic import find_runs
from bnfold.core.arrays import varying_axes
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.ops import Affine, Op, Opaque, Rewritable, Role
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.torch.lift import affines, edges, fixed_axes, layers, one_sided, quantized, table
from bnfold.torch.lift.steps import read_steps
from bnfold.torch.model.operators import uses_batch_statistics
from bnfold.torch.model.tensors import precision_of
from bnfold.torch.trace.calls import Activation, Call, Constant, Trace


class NodeLabel(NamedTuple):
    """What the report calls a node. Nodes with the same `owner` must all get the same edit."""

    name: str
    kind: str
    owner: Hashable | None


class Limits(Protocol):
    """What can be changed in the kind of model that was traced."""

    trace: Trace

    def identify(self, calls: list[Call], is_norm: bool) -> NodeLabel:
        """Name the node that stands for these calls."""

    def is_kept(self, call: Call) -> bool:
        """Whether the `keep` option protects the call."""

    def refusal(self, call: Call) -> Reason | None:
        """Why the call's stored tensors cannot be relied on, if so."""

    def layer_access(self, call: Call, operands: layers.Operands) -> BiasSlot | Reason:
        """Why the layer cannot be edited, or else whether it can get a bias."""

    def affine_access(self, calls: list[Call], op: Affine) -> Rewritable | Reason:
        """Why these calls cannot be removed, or else which of their numbers can be rewritten."""


def lift(limits: Limits) -> Graph:
    """Build the graph. Each node's `source` is the list of calls that it stands for."""
    return _Lifter(limits).run()


class _Lifter:
    def __init__(self, limits: Limits) -> None:
        self.trace = trace = limits.trace
        self.limits = limits
        self.graph = Graph(trace.has_exact_sizes)
        fixed_axes.mark_fixed_axes(trace)  # find the sizes that do not depend on the example
        self.quantized = quantized.quantized_calls(trace)
        # The op and operands of each call that sums messages, as in a graph neural network.
        self.edges = edges.read_edges(trace)
        # The scale and shift of each call such as `x * constant`, and None for any other.
        ordinary = filter(_is_ordinary, trace.calls)
        self.arithmetic = {call: affines.read_arithmetic(call) for call in ordinary}

    def run(self) -> Graph:
        # Pin unused results first: whether a module can be rewritten depends on the pins in it.
        # Splits are exempt, since models often leave a part unused: `a, _ = x.chunk(2, 1)`.
        for call in self.trace.calls:
            if call.outputs and not _is_split(call) and _is_unused(call.outputs[0]):
                call.outputs[0].pinned = Reason.ESCAPES  # code that is not traced may read it
        for call in self.trace.calls:
            self.graph.add(self._named(self._node(call)))
        self._join_arithmetic()
        quantized.blame_quantization(self.graph)  # next to a quantizer, report that as the reason
        return self.graph

    def _node(self, call: Call) -> Node:
        op = self._read(call)
        inputs: list[Value] = list(call.inputs)
        outputs: list[Value] = list(call.outputs)
        if not isinstance(op, Layer | Opaque | ops.ShapeOnly):  # a fold can pass through it
            if call in self.edges:
                inputs = list(self.edges[call].operands)
            else:
                inputs = _operands(call, op)
            # A fold must hold for inputs of other sizes than the example's too.
            op = fixed_axes.without_example_sizes(call, op, inputs)
            if not isinstance(op, ops.Split):
                del outputs[1:]  # such as a pool's indices, which nothing reads
        return Node(name="", kind="", op=op, inputs=inputs, outputs=outputs, source=[call])

    def _named(self, node: Node) -> Node:
        op = node.op
        is_norm = isinstance(op, Affine) and op.role is not Role.PASSIVE
        is_norm |= isinstance(op, Opaque) and op.is_batch_norm
        node.name, node.kind, node.owner = self.limits.identify(node.source, is_norm)
        if node.source[0].name in one_sided.LAYERS:
            # An embedding's or RNN's weight is overwritten, so all of its calls get the same edit.
            weights, _ = one_sided.edited_slots(node.source[0])
            node.owner = weights[0] if weights else None
        for value in node.outputs:
            value.name = node.name
        return node

    def _read(self, call: Call) -> Op:
        """The call's op. The order of the checks decides which reason a user is given."""
        is_kept = self.limits.is_kept(call)
        # A frozen BatchNorm, `x * (γ * var.rsqrt()) + shift`, is recognised by the square root.
        is_scaled_by_root = any(constant.has_square_root for constant in call.constants)
        refusal = self.limits.refusal(call)
        if call.name in table.SHAPE_ONLY and not call.is_outside_python:
            return ops.ShapeOnly()
        if call in self.quantized:
            return Opaque(Reason.QUANTIZED)
        if refusal and not is_kept:
            is_frozen_norm = is_scaled_by_root and call.name == "mul"
            has_statistics = call.named.get("running_var") is not None
            return Opaque(refusal, is_batch_norm=is_frozen_norm or has_statistics)
        if call.name in affines.NORMS:
            return self._norm(call)
        numbers = self.arithmetic.get(call)
        if numbers and not call.dynamic_arguments:  # none is computed from a dynamic size
            # This is one step of a run. `_joined` decides on the whole run, and applies `keep`.
            step = Affine(*numbers, Role.PASSIVE, Rewritable.NOTHING, operators=1)
            return replace(step, from_statistics=is_scaled_by_root)
        if is_kept:
            return Opaque(Reason.KEPT)
        if call.is_outside_python:  # it runs in TorchScript or C++
            return Opaque(Reason.INLINE)
        if call.name in one_sided.LAYERS and call.inputs:
            return one_sided.read(call, self.trace)
        if call in self.edges:
            return self.edges[call].op
        op = self._ordinary(call) if _is_ordinary(call) else None
        return op or Opaque(Reason.NONLINEAR if table.is_nonlinear(call) else Reason.NO_RULE)

    def _ordinary(self, call: Call) -> Op | None:
        """Read a layer, or an operator in the table. None if there is no rule for the call."""
        operands = layers.layer_operands(call)
        if operands:
            if call.dynamic_arguments:  # as a padding that is computed from a dynamic size
                return Opaque(Reason.UNKNOWN_SHAPE)
            # Any further activation would be a weight or a bias.
            if call.inputs != [operands.input] or not call.has_reproducible_constants:
                return Opaque(Reason.DYNAMIC_WEIGHTS)
            access = self.limits.layer_access(call, operands)
            if isinstance(access, Reason):
                return Opaque(access)
            return layers.read_layer(call, operands, access)
        if call.name in affines.ARITHMETIC and not call.has_reproducible_constants:
            return Opaque(Reason.DYNAMIC_WEIGHTS)
        if call.name in ("mul", "div") and self.arithmetic.get(call):
            # `_read` left it because the factor comes from a dynamic size. Only a scale can pass.
            return ops.Pass(stops_shift=Reason.DYNAMIC_WEIGHTS)
        if call.name not in table.RULES:
            return None
        op = table.RULES[call.name](call)
        if isinstance(op, ops.Sum | ops.Concat | Opaque):
            return op
        # Any other op describes only the first operand. A second activation is allowed if it gives
        # just a shape or an index, as in `x.view_as(y)` and `x[:, order]`.
        has_one = len(call.inputs) == 1 or call.name.endswith("_as") or call.name in table.PICKS
        return op if has_one and call.args[0] is call.inputs[0] else None

    def _norm(self, call: Call) -> Op:
        """Read a batch_norm or instance_norm. With running statistics, both are BatchNorms."""
        has_statistics = call.named.get("running_var") is not None
        is_batch_norm = has_statistics or call.name != "instance_norm"
        if self.limits.is_kept(call):
            return Opaque(Reason.KEPT, is_batch_norm)
        if not has_statistics or uses_batch_statistics(call.name, call.named):
            return Opaque(Reason.BATCH_STATISTICS, is_batch_norm)
        if not _is_ordinary(call):
            return Opaque(Reason.INLINE, is_batch_norm)
        if call.inputs != [call.named["input"]] or not call.has_reproducible_constants:
            return Opaque(Reason.DYNAMIC_WEIGHTS, is_batch_norm)
        try:
            return self._removable([call], affines.read_norm(call))
        except ops.BadStatistics as problem:
            name = self.limits.identify([call], is_norm=True).name
            raise InputError(
                f"BatchNorm '{name}' {problem}. Repair or retrain it, or protect it with keep"
            ) from None

    def _removable(self, calls: list[Call], op: Affine) -> Op:
        """The affine with what can be rewritten in it, or an `Opaque` if its calls must stay."""
        access = self.limits.affine_access(calls, op)
        if isinstance(access, Reason):
            return Opaque(access, is_batch_norm=True)
        return replace(op, rewritable=access)

    def _join_arithmetic(self) -> None:
        """Join each run of constant arithmetic into one node, where the limits allow it."""
        # `find_runs` looks at the neighbours, to tell a BatchNorm from, say, a LayerNorm's γ and β.
        runs = find_runs(self.graph, read_steps(self.trace), lambda value: value, _may_join)
        owners = [self.limits.identify(run.node.source, is_norm=True).owner for run in runs]
        counts = Counter(owners)
        for (steps, node), owner in zip(runs, owners, strict=True):
            module_calls = self.trace.frames.get(node.source[0].frame.path, ())
            # A module has one forward, so a run can go only if each call of the module has it.
            is_in_every_call = owner is None or counts[owner] == len(module_calls)
            op = self._joined(node, is_in_every_call)
            if op:
                self.graph.replace(steps, [self._named(replace(node, op=op))])
        self.graph.refresh()

    def _joined(self, run: Node, is_in_every_call: bool) -> Op | None:
        """The op for a whole run. With None its calls stay separate, and are never removed."""
        op = run.op
        assert isinstance(op, Affine)
        is_batch_norm = op.role is Role.BATCH_NORM
        if any(map(self.limits.is_kept, run.source)):
            return Opaque(Reason.KEPT, is_batch_norm)
        if op.role in (Role.NORM_AFFINE, Role.PASSIVE):  # a LayerNorm's γ and β operators stay too
            return replace(op, rewritable=Rewritable.NOTHING)
        both = op.scale + op.shift
        axes = varying_axes(both)
        channels = (axes[0], both.size) if axes else None  # the axis, and its size
        found = self._removable(run.source, replace(op, channels=channels))
        if isinstance(found, Affine) and not is_in_every_call:
            found = Opaque(Reason.SHARED, is_batch_norm=True)
        if isinstance(found, Opaque) and not is_batch_norm:
            return None  # only a BatchNorm is reported when it stays
        return found


def _may_join(first: Node, second: Node) -> bool:
    """A run stays in one module call. It stops at a copy, which an in-place write may rely on."""
    return first.source[0].frame is second.source[0].frame and second.op is not ops.IDENTITY


def _is_split(call: Call) -> bool:
    return "split" in call.name or "chunk" in call.name


def _is_unused(value: Activation) -> bool:
    return not value.pinned and not value.users


def _is_ordinary(call: Call) -> bool:
    """Whether the call takes and gives dense floats of one type, with no other used output."""
    if call.is_outside_python or not call.inputs or not call.outputs or "out" in call.named:
        return False
    result, *others = call.outputs
    inputs = call.inputs[:1] if call.name in table.PICKS else call.inputs  # leave out an index
    if any(value.shape is None or value.dtype != result.dtype for value in (*inputs, result)):
        return False
    has_one_result = _is_split(call) or all(map(_is_unused, others))
    return has_one_result and precision_of(result.dtype) is not None


def _operands(call: Call, op: Op) -> list[Value]:
    """The values that an op without weights applies to, in its own order."""
    if isinstance(op, ops.Sum):
        return [_as_value(call.named["self"]), _as_value(call.named["other"])]
    if isinstance(op, ops.Concat):
        return [_as_value(part) for part in call.named["tensors"]]
    return [call.inputs[0]]


def _as_value(operand: object) -> Value:
    """An operand as a value of the graph. A constant is pinned, so that no fold changes it."""
    if isinstance(operand, Activation):
        return operand
    if not isinstance(operand, Constant):  # it comes from a dynamic size
        return Value("a Python number", shape=(), pinned=Reason.INLINE)
    # No rule rescales a whole stored tensor, such as a position embedding.
    reason = Reason.NO_RULE if operand.is_same_on_every_call else Reason.DYNAMIC_WEIGHTS
    return Value(min(slot.name for slot in operand.slots), operand.shape, pinned=reason)
