"""Split a LayerNorm or the like into its normalising part, which stays, and its γ and β.

Those can fold. The module's code is left as it is, and its γ and β get the numbers at which they do
nothing: usually ones and zeros, but zeros for a scale that is written as `1 + weight`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from bnfold.core.arrays import ONE, ZERO, Array, along, compact
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.ops import Affine, Holds, Normalize, Opaque, Role
from bnfold.torch.lift import weighted
from bnfold.torch.lift.graph import Limits
from bnfold.torch.lift.steps import is_norm_operator, read_steps
from bnfold.torch.trace.calls import Call, Constant, Slot, Trace, rank, slot_of, slots_of

Fills = dict[Slot, float]

_PER_CHANNEL = ("group_norm", "instance_norm")
_MAX_SLOTS = 3


@dataclass
class _Site:
    node: Node
    """The norm operator, or the run of arithmetic after a hand-written norm."""
    read: Callable[[Fills], tuple[Array, Array]]
    """Gives the site's scale and shift, as if the given slots held the given numbers."""

    def is_identity(self, fills: Fills) -> bool:
        scale, shift = self.read(fills)
        return bool((scale == 1).all() and not shift.any())


def count_norms(limits: Limits) -> int:
    """Counts the norms, other than BatchNorms, that take their statistics from the input."""
    steps = read_steps(limits.trace)
    norms = (
        s
        for s in steps.normalised.values()
        if s not in steps.spreads or not steps.spreads[s].is_length
    )
    return len({limits.identify([step.source], is_norm=True).owner or step for step in norms})


def split_norms(graph: Graph, limits: Limits) -> dict[Node, Fills]:
    """Give each norm's γ and β a node. Returns what to store in them once that node is folded."""
    by_slots: dict[frozenset[Slot], list[_Site]] = defaultdict(list)
    for site in _sites(graph, limits):
        by_slots[slots_of(site.node.source)].append(site)
    found: dict[Node, Fills] = {}
    for slots, sites in by_slots.items():
        calls = [call for site in sites for call in site.node.source]
        if not 0 < len(slots) <= _MAX_SLOTS or not all(slot.serves_only(calls) for slot in slots):
            continue
        is_finite = all(np.isfinite(part).all() for site in sites for part in site.read({}))
        if not is_finite or all(site.is_identity({}) for site in sites):
            continue
        ordered = sorted(slots, key=lambda slot: slot.name)
        choices = (
            dict(zip(ordered, numbers, strict=True))
            for numbers in product((1.0, 0.0), repeat=len(slots))
        )
        for fills in choices:
            if all(site.is_identity(fills) for site in sites):
                found |= {_split(graph, limits, site): fills for site in sites}
                break
    for node in graph.nodes:
        if not node.source or not isinstance(node.op, Opaque):
            continue
        axes = _cancelling_axes(node.source[0])
        if axes and not limits.is_kept(node.source[0]):
            node.op = Normalize(axes)
    graph.refresh()
    return found


def _sites(graph: Graph, limits: Limits) -> Iterator[_Site]:
    for node in graph.nodes:
        call = node.source[0]
        if isinstance(node.op, Affine) and node.op.role is Role.NORM_AFFINE:
            # It is passive until numbers are found at which it does nothing.
            node.op = replace(node.op, role=Role.PASSIVE)
            yield _Site(node, partial(read_chain, node.source))
        elif is_norm_operator(call) and _is_plain(call, limits.trace) and not limits.is_kept(call):
            yield _Site(node, partial(_read_operator, call))


def _is_plain(call: Call, trace: Trace) -> bool:
    """Whether the norm has exact constants, and one dense input and output of the same type."""
    if call.is_hidden or call.inputs != [call.named["input"]] or call.inputs[0].shape is None:
        return False
    if not weighted.has_exact_constants(call):
        return False
    return (
        len(call.outputs) == 1
        and trace.facts[call.inputs[0]].dtype == trace.facts[call.outputs[0]].dtype
    )


def _read_operator(call: Call, fills: Fills) -> tuple[Array, Array]:
    def part(name: str, default: Array) -> Array:
        constant = call.named.get(name)
        if not isinstance(constant, Constant):
            return default
        numbers = weighted.numbers(constant, fills)
        return compact(
            along(numbers, _channel_axis(call)) if call.name in _PER_CHANNEL else numbers
        )

    return part("weight", ONE), part("bias", ZERO)


def _channel_axis(call: Call) -> int:
    return 1 - rank(call.inputs[0].shape) if call.name in _PER_CHANNEL else -1


def read_chain(calls: list[Call], fills: Fills) -> tuple[Array, Array]:
    scale = ONE
    shift = ZERO
    for call in calls:
        factor, offset = weighted.read_arithmetic(call, fills) or (np.array(np.nan), ZERO)
        scale = scale * factor
        shift = shift * factor + offset
    return compact(scale), compact(shift)


def _split(graph: Graph, limits: Limits, site: _Site) -> Node:
    first = site.node
    calls = list(site.node.source)
    result = site.node.outputs[0]
    call = calls[0]
    slots = slots_of(calls)
    op = Affine(*site.read({}), Role.NORM_AFFINE, Holds.NOTHING)
    new = []
    source = first.inputs[0]
    if is_norm_operator(call):
        source = Value(result.name, result.shape, result.precision)
        new.append(replace(first, outputs=[source]))
        weight, bias = (slot_of(call.named.get(part)) for part in ("weight", "bias"))
        if weight and bias and weight.tensor.dim() == 1:
            op = replace(op, holds=Holds.BOTH, channels=(_channel_axis(call), len(weight.tensor)))
    name = min(slot.name for slot in slots).rpartition(".")[0]
    kind = limits.identify(calls, is_norm=True).kind
    new.append(Node(name or kind, kind, op, [source], [result], calls, slots))
    graph.replace([first], new)
    return new[-1]


def _cancelling_axes(call: Call) -> tuple[int, ...] | None:
    """The axes over which an InstanceNorm subtracts its mean. None for any other call."""
    if not is_norm_operator(call) or call.is_hidden or call.inputs != [call.named["input"]]:
        return None
    shape = call.inputs[0].shape or ()
    is_instance = call.name == "instance_norm" or (
        len(shape) > 2 and call.named.get("num_groups") == shape[1]
    )
    return tuple(range(2 - len(shape), 0)) if is_instance and call.is_fixed("num_groups") else None
