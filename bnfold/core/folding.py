"""Try to remove one affine `y = a * x + c`, by sending its scale and its shift each to one side.

scale     shift
backward  backward   x becomes a * x + c
forward   forward    y becomes x
forward   backward   x becomes x + c / a, and y becomes that
backward  forward    x becomes a * x, and y becomes that
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from bnfold.core import edits, numerics
from bnfold.core.arrays import ONE, compact
from bnfold.core.flood import Flood
from bnfold.core.graph import Node, Value
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.ops import Affine, Holds, Role, ShapeOnly, Sum
from bnfold.core.precision import coarsest
from bnfold.core.reasons import Blocked, Reason
from bnfold.core.rules import Changes, Option

# A node is closed once a few long floods have crossed it. Otherwise each BatchNorm on a residual
# stream would flood all of it, and the time would grow with the square of the depth.
_LONG_FLOOD = 100
_LONG_FLOODS_PER_NODE = 4
_OF_OTHER_NORMS = (Role.NORM_AFFINE, Role.PASSIVE)


class Route(NamedTuple):
    """Which way an affine's scale and its shift each go."""

    scale_forward: bool
    shift_forward: bool

    @property
    def method(self) -> str:
        """The route's name in reports."""
        if self.scale_forward != self.shift_forward:
            return "split"
        return "forward" if self.scale_forward else "backward"


BACKWARD = Route(False, False)
FORWARD = Route(True, True)
SCALE_FORWARD = Route(True, False)
SHIFT_FORWARD = Route(False, True)


@dataclass(slots=True)
class Proposal:
    """A fold that passed every check. Nothing has been changed yet."""

    edits: edits.Edits
    changed: list[Value]
    crossed: list[Node]
    divides: bool


class Folder:
    """Works out folds in one graph. `calls` lists the nodes of each module, by its owner."""

    def __init__(self, calls: Mapping[Hashable, list[Node]]) -> None:
        self._calls = calls
        # These are kept apart for scales and shifts, since only a scale floods a whole stream.
        self._long_floods: Counter[tuple[Node, bool]] = Counter()
        self._dead_ends: dict[bool, dict[Node, Blocked]] = {True: {}, False: {}}

    def propose(self, sites: list[Node], route: Route) -> Proposal:
        """Work out the edits that remove an affine by one route, or raise `Blocked`.

        `sites` are all the calls of the affine.
        """
        node = sites[0]
        op = node.op
        assert isinstance(op, Affine)
        if route == SCALE_FORWARD:  # its shift is divided by the scale before the flood starts
            numerics.check_division(node, op, node.inputs[0].precision)
        scale = self._flood(Changes(is_scale=True, inverse=route.scale_forward), sites, route)
        shift = self._flood(Changes(is_scale=False), sites, route)

        changed = [*scale.changed_values(), *shift.changed_values()]
        precisions = [node.inputs[0].precision, *(value.precision for value in changed)]
        precision = coarsest(*precisions)
        divides = edits.divides(scale) or route == SCALE_FORWARD
        if divides:
            numerics.check_division(node, op, precision)
        compensates = not route.shift_forward and _is_taken_out_again(shift)
        if compensates:
            numerics.check_compensation(node, op, precision)
        narrowest = min(precisions, key=lambda each: each.largest)
        if narrowest.largest < node.inputs[0].precision.largest:
            for holds_input in set(route):
                numerics.check_narrowing(node, op, narrowest, holds_input)

        # `_seeds` assumes this order: a backward scale before the shift, a forward scale after it.
        floods = (shift, scale) if route.scale_forward else (scale, shift)
        found: edits.Edits = {}
        for flood in floods:
            edits.record(flood, found)
        if route == FORWARD:
            edits.hand_on_statistics(sites, found)
        edits.check_shared(found, self._calls)
        _check_gain(op, found)
        if route.shift_forward:
            numerics.check_centring(node, op, precision, found.values())
        _check_new_numbers(op, found)
        return Proposal(found, changed, _crossed(scale, shift), divides or compensates)

    def propose_scale(self, node: Node, route: Route) -> Proposal:
        """Send only the scale away, or raise `Blocked`. `x + c` or `x + c / a` stays."""
        op = node.op
        assert isinstance(op, Affine) and op.operators
        precision = node.inputs[0].precision
        if route.scale_forward:
            numerics.check_division(node, op, precision)
            shift = op.shift / op.scale
        else:
            numerics.check_respelling(node)
            shift = op.shift
        scale = self._flood(Changes(is_scale=True, inverse=route.scale_forward), [node], route)
        changed = list(scale.changed_values())
        crosses_cast = any(value.precision is not precision for value in changed)
        if edits.divides(scale) or not changed or crosses_cast:
            raise node.blocked(Reason.NO_GAIN)
        found: edits.Edits = {}
        edits.record(scale, found)
        edits.check_shared(found, self._calls)
        _check_gain(replace(op, operators=op.operators - 1), found)
        _check_new_numbers(op, found)
        found[node] = replace(op, scale=ONE, shift=shift, holds=Holds.SHIFT, operators=1)
        numerics.check_range(node, found[node])
        return Proposal(found, changed, _crossed(scale), divides=False)

    def _flood(self, changes: Changes, sites: list[Node], route: Route) -> Flood:
        flood = Flood(changes, sites, self._dead_ends[changes.is_scale])
        try:
            flood.run(_seeds(sites, route, changes))
        except Blocked as blocked:
            self._count_if_long(flood, len(sites), blocked)
            raise
        self._count_if_long(flood, len(sites), None)
        return flood

    def _count_if_long(self, flood: Flood, calls: int, blocker: Blocked | None) -> None:
        """Count the flood against the nodes that made it long: where many paths meet or part."""
        nodes: set[Node] = set()
        if len(flood.crossed) > _LONG_FLOOD * calls:
            nodes.update(node for node in flood.crossed if len(node.inputs) > 1)
        if len(flood.crossed) + len(flood.absorbed) > _LONG_FLOOD * calls:
            forks = (value for value in flood.changed_values() if len(value.readers) > _LONG_FLOOD)
            nodes.update(value.producer for value in forks if value.producer)
        if blocker and blocker.reason is Reason.NEGATIVE_SCALE:
            blocker = None  # this is no reason for the next norm, whose γ may be positive
        is_scale = flood.changes.is_scale
        for node in nodes:
            self._long_floods[node, is_scale] += 1
            if self._long_floods[node, is_scale] >= _LONG_FLOODS_PER_NODE:
                self._dead_ends[is_scale][node] = blocker or node.blocked(Reason.TOO_LARGE)


def _seeds(sites: list[Node], route: Route, changes: Changes) -> Option:
    """Where a flood starts: the change on one side of each site, and none on the other side."""
    seeds: Option = []
    forward = route.scale_forward if changes.is_scale else route.shift_forward
    for site in sites:
        op = site.op
        assert isinstance(op, Affine)
        if changes.is_scale:
            change = op.scale
        elif forward:
            change = -op.shift
        elif route == SCALE_FORWARD:
            change = op.shift / op.scale
        else:
            change = op.shift
        if forward:
            seeds += [(site.outputs[0], compact(change)), (site.inputs[0], changes.neutral)]
        else:
            seeds += [(site.inputs[0], compact(change)), (site.outputs[0], changes.neutral)]
    return seeds


def _crossed(*floods: Flood) -> list[Node]:
    nodes = dict.fromkeys(node for flood in floods for node in flood.crossed)
    return [node for node in nodes if not isinstance(node.op, ShapeOnly)]


def _is_taken_out_again(shift: Flood) -> bool:
    """Whether another reader, or a sum, subtracts a backward shift. That can cancel digits."""
    sums = (node for node in shift.crossed if isinstance(node.op, Sum))
    cancels = any(shift.changes.of[node.outputs[0]] is shift.changes.neutral for node in sums)
    return cancels or any(value.producer is not node for node, value in shift.absorbed)


def _check_new_numbers(op: Affine, found: edits.Edits) -> None:
    for absorber, new in found.items():
        numerics.check_respelling(absorber)
        numerics.check_range(absorber, new, op)


def _check_gain(op: Affine, found: edits.Edits) -> None:
    """Refuse to fold plain arithmetic unless the model ends up with fewer operators."""
    if op.operators is None or op.role is Role.NORM_AFFINE:
        return
    added = 0
    for node, new in found.items():
        old = node.op
        if isinstance(old, Layer) and isinstance(new, Layer):
            added += old.bias_slot is BiasSlot.OPERATOR and new.has_bias and not old.has_bias
        # New numbers in another norm could hide it from a runtime that fuses it.
        edits_other_norm = isinstance(old, Affine) and old.role in _OF_OTHER_NORMS
        if added >= op.operators or (edits_other_norm and op.role is not Role.BATCH_NORM):
            raise node.blocked(Reason.NO_GAIN)
