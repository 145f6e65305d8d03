"""Split a LayerNorm or the like into its normalising part, which stays, and its γ and β.

    layer_norm(x, γ, β)    →    normalise(x), and then the `Affine` γ * x + β

With the `norm_affine` option, the planner then folds that affine into the weights of the next
layers. In its graph, each node's `source` lists the recorded operators (`Call`s) behind it. An
affine with the role `NORM_AFFINE` may be folded, and a `PASSIVE` one stays.

A fold leaves the norm's code as it is, and fills its parameters and buffers (`Slot`s) with the
numbers at which they do nothing. Those are found by trial, since a hand-written norm may scale by
`1 + weight`. `limits` holds the trace, names nodes, and knows what the `keep` option protects.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, along, compact
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.ops import Affine, Normalize, Opaque, Rewritable, Role
from bnfold.torch.lift import affines
from bnfold.torch.lift.graph import Limits
from bnfold.torch.lift.steps import is_norm_operator, read_steps
from bnfold.torch.trace.calls import Call, Slot, rank, slot_of, slots_of

Fills = dict[Slot, float]
"""The one number that each of these slots is to hold throughout."""

_PER_CHANNEL = ("group_norm", "instance_norm")
_MAX_SLOTS = 3  # each one doubles the number of trials


def count_norms(limits: Limits) -> int:
    """Count the norms, other than BatchNorms, that take their statistics from the input."""
    steps = read_steps(limits.trace)
    # A step is one operator. `normalised` has the last step of each norm, and `spreads` has what a
    # hand-written norm divides by. Dividing by the L2 length, as F.normalize does, is not counted.
    to_unit_length = {step for step, spread in steps.spreads.items() if spread.is_length}
    norms = set(steps.normalised.values()) - to_unit_length
    # The calls of one module have the same owner, and count once.
    return len({limits.identify([step.source], is_norm=True).owner or step for step in norms})


def split_norms(graph: Graph, limits: Limits) -> dict[Node, Fills]:
    """Give each norm's γ and β a node. Returns what to store in them once that node is folded."""
    # The norms that share their γ and β must all fold, or none.
    by_slots: dict[frozenset[Slot], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        call = node.source[0]
        if isinstance(node.op, Affine) and node.op.role is Role.NORM_AFFINE:
            # It follows a hand-written norm, and stays unless its fills are found.
            node.op = replace(node.op, role=Role.PASSIVE)
            by_slots[slots_of(node.source)].append(node)
        elif _is_plain_norm(call) and not limits.is_kept(call):
            by_slots[slots_of(node.source)].append(node)
            if isinstance(node.op, Opaque) and _is_per_instance(call):
                spatial_axes = tuple(range(2 - rank(call.inputs[0].shape), 0))
                node.op = Normalize(spatial_axes)  # the planner may now drop a bias before it

    found: dict[Node, Fills] = {}
    for slots, nodes in by_slots.items():
        fills = _find_fills(slots, nodes)
        if fills:
            found |= {_split(graph, limits, node): fills for node in nodes}
    graph.refresh()
    return found


def _is_plain_norm(call: Call) -> bool:
    """Whether it is a call such as `layer_norm`, made from Python, whose γ and β can be read.

    They must be the same on every run, and computed no less precisely than the input. The call must
    have one result, of its input's type.
    """
    if not is_norm_operator(call) or call.is_outside_python or call.inputs != [call.named["input"]]:
        return False
    source = call.inputs[0]
    has_one_result = [result.dtype for result in call.outputs] == [source.dtype]
    return source.shape is not None and has_one_result and call.has_reproducible_constants


def _is_per_instance(call: Call) -> bool:
    """Whether the norm subtracts each channel's own mean, which cancels a bias before it."""
    shape = call.inputs[0].shape or ()
    has_group_per_channel = len(shape) > 2 and call.named.get("num_groups") == shape[1]
    return call.name == "instance_norm" or has_group_per_channel


def _find_fills(slots: frozenset[Slot], nodes: list[Node]) -> Fills | None:
    """Ones and zeros for the slots at which the nodes do nothing. None if they cannot fold."""

    def do_nothing(fills: Fills) -> bool:
        pairs = (_scale_and_shift(node.source, fills) for node in nodes)
        return all((scale == 1).all() and not shift.any() for scale, shift in pairs)

    calls = [call for node in nodes for call in node.source]
    are_used_only_here = all(slot.serves_only(calls) for slot in slots)
    if len(slots) > _MAX_SLOTS or not are_used_only_here:
        return None
    numbers = [part for node in nodes for part in _scale_and_shift(node.source, {})]
    is_identity_already = do_nothing({})
    if is_identity_already or not all(np.isfinite(part).all() for part in numbers):
        return None
    ordered = sorted(slots, key=lambda slot: slot.name)
    trials = (
        dict(zip(ordered, row, strict=True)) for row in product((1.0, 0.0), repeat=len(slots))
    )
    return next(filter(do_nothing, trials), None)


def _scale_and_shift(calls: list[Call], fills: Fills) -> tuple[Array, Array]:
    """The γ and β of a norm operator or a run of arithmetic, as if the slots held these fills."""
    if is_norm_operator(calls[0]):
        return _part(calls[0], "weight", ONE, fills), _part(calls[0], "bias", ZERO, fills)
    scale = ONE
    shift = ZERO
    for call in calls:
        # A fill can make a step divide by zero. NaN then fails that trial.
        factor, offset = affines.read_arithmetic(call, fills) or (np.array(np.nan), ZERO)
        scale = scale * factor
        shift = shift * factor + offset
    return compact(scale), compact(shift)


def _part(norm: Call, name: str, default: Array, fills: Fills) -> Array:
    """The operator's weight or bias, shaped to broadcast to its input."""
    if norm.named.get(name) is None:
        return default
    numbers = norm.named[name].numbers(fills)
    return compact(along(numbers, _channel_axis(norm)) if norm.name in _PER_CHANNEL else numbers)


def _channel_axis(norm: Call) -> int:
    return 1 - rank(norm.inputs[0].shape) if norm.name in _PER_CHANNEL else -1


def _split(graph: Graph, limits: Limits, node: Node) -> Node:
    """Put the γ and β of a node into one of their own, and return that."""
    calls = node.source
    slots = slots_of(calls)
    # `Rewritable.NOTHING` keeps other folds from storing their numbers in this γ and β.
    op = Affine(*_scale_and_shift(calls, {}), Role.NORM_AFFINE, Rewritable.NOTHING)
    normalised = node.inputs[0]
    result = node.outputs[0]
    new = []
    if is_norm_operator(calls[0]):  # its node stays for the normalising part, with a new result
        normalised = Value(result.name, result.shape, result.precision)
        new.append(replace(node, outputs=[normalised]))
        weight, bias = (slot_of(calls[0].named.get(part)) for part in ("weight", "bias"))
        if weight and bias and weight.tensor.dim() == 1:  # then it can absorb a BatchNorm too
            channels = _channel_axis(calls[0]), len(weight.tensor)
            op = replace(op, rewritable=Rewritable.SCALE_AND_SHIFT, channels=channels)
    name = min(slot.name for slot in slots).rpartition(".")[0]  # the module that holds them
    kind = limits.identify(calls, is_norm=True).kind
    # Nodes with the same owner get the same edit.
    new.append(Node(name or kind, kind, op, [normalised], [result], source=calls, owner=slots))
    graph.replace([node], new)
    return new[-1]
