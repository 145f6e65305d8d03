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

# Limit how many long floods may cross a node. Otherwise each BatchNorm on a residual stream floods all of it.
_LONG_FLOOD = 100
_LONG_FLOODS_PER_NODE = 4
_OF_OTHER_NORMS = (Role.NORM_AFFINE, Role.PASSIVE)


class Route(NamedTuple):
    scale_forward: bool
    shift_forward: bool

    @property
    def method(self) -> str:
        return (
            "split"
            if self.scale_forward != self.shift_forward
            else "forward"
            if self.scale_forward
            else "backward"
        )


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
    def __init__(self, calls: Mapping[Hashable, list[Node]]) -> None:
        self._calls = calls
        # Counted separately for scales and shifts: only a scale has to flood a whole residual stream.
        self._long_floods: Counter[tuple[Node, bool]] = Counter()
        self._dead_ends: dict[bool, dict[Node, Blocked]] = {True: {}, False: {}}

    def propose(self, sites: list[Node], route: Route) -> Proposal:
        """Work out the edits that remove an affine by one route, or raise `Blocked`. `sites` are all its calls."""
        node = sites[0]
        op = sites[0].op
        assert isinstance(op, Affine)
        if route == SCALE_FORWARD:
            numerics.check_division(node, op, node.inputs[0].precision)
        scale = self._flood(
            Changes(True, route.scale_forward), sites, _seeds(sites, route, is_scale=True)
        )
        shift = self._flood(Changes(False), sites, _seeds(sites, route, is_scale=False))

        changed = [*scale.changed_values(), *shift.changed_values()]
        precision = coarsest(node.inputs[0].precision, *(value.precision for value in changed))
        divides = edits.divides(scale) or route == SCALE_FORWARD
        compensates = not route.shift_forward and _is_taken_out_again(shift)
        if divides:
            numerics.check_division(node, op, precision)
        if compensates:
            numerics.check_compensation(node, op, precision)
        narrowest = min(
            (value.precision for value in changed),
            key=lambda found: found.largest,
            default=precision,
        )
        if narrowest.largest < node.inputs[0].precision.largest:
            for holds_input in set(route):
                numerics.check_narrowing(node, op, narrowest, holds_input)

        found: edits.Edits = {}
        # Record in the order that `_seeds` assumes: a backward scale before the shift, a forward scale after it.
        for flood in (shift, scale) if route.scale_forward else (scale, shift):
            edits.record(flood, found)
        if route == FORWARD:
            edits.hand_on_statistics(sites, found)
        edits.check_shared(found, self._calls)
        _check_gain(op, found)
        if route.shift_forward:
            numerics.check_centring(node, op, precision, found.values())
        for absorber, new in found.items():
            numerics.check_respelling(absorber)
            numerics.check_range(absorber, new, op)
        crossed = [n for n in scale.crossed | shift.crossed if not isinstance(n.op, ShapeOnly)]
        return Proposal(found, changed, crossed, divides or compensates)

    def propose_scale(self, node: Node, forward: bool) -> Proposal:
        """Send only the scale away. The node stays, as `x + c` or `x + c / a`. Raises `Blocked`."""
        op = node.op
        precision = node.inputs[0].precision
        assert isinstance(op, Affine) and op.operators
        if forward:
            numerics.check_division(node, op, precision)
        else:
            numerics.check_respelling(node)
        route = FORWARD if forward else BACKWARD
        scale = self._flood(Changes(True, forward), [node], _seeds([node], route, is_scale=True))
        changed = list(scale.changed_values())
        if (
            edits.divides(scale)
            or not changed
            or any(value.precision is not precision for value in changed)
        ):
            raise node.blocked(Reason.NO_GAIN)
        found: edits.Edits = {}
        edits.record(scale, found)
        edits.check_shared(found, self._calls)
        _check_gain(replace(op, operators=op.operators - 1), found)
        for absorber, new in found.items():
            numerics.check_respelling(absorber)
            numerics.check_range(absorber, new, op)
        shift = op.shift / op.scale if forward else op.shift
        found[node] = replace(op, scale=ONE, shift=shift, holds=Holds.SHIFT, operators=1)
        numerics.check_range(node, found[node])
        return Proposal(
            found,
            changed,
            [n for n in scale.crossed if not isinstance(n.op, ShapeOnly)],
            divides=False,
        )

    def _flood(self, changes: Changes, sites: list[Node], seeds: Option) -> Flood:
        flood = Flood(changes, sites, self._dead_ends[changes.is_scale])
        blocker = None
        try:
            flood.run(seeds)
        except Blocked as blocked:
            blocker = blocked
            raise
        finally:
            if len(flood.crossed) + len(flood.absorbed) > _LONG_FLOOD * len(sites):
                self._charge(flood, blocker, len(sites))
        return flood

    def _charge(self, flood: Flood, blocker: Blocked | None, calls: int) -> None:
        is_scale = flood.changes.is_scale
        if (
            blocker and blocker.reason is Reason.NEGATIVE_SCALE
        ):  # not remembered: another γ may be positive
            blocker = None
        # Only the nodes that make a flood long are closed: those where many paths meet or part.
        is_long = len(flood.crossed) > _LONG_FLOOD * calls
        joins = [node for node in flood.crossed if is_long and len(node.inputs) > 1]
        forks = [
            value.producer
            for value in flood.changed_values()
            if value.producer and len(value.readers) > _LONG_FLOOD
        ]
        for node in {*joins, *forks}:
            self._long_floods[node, is_scale] += 1
            if self._long_floods[node, is_scale] >= _LONG_FLOODS_PER_NODE:
                self._dead_ends[is_scale][node] = blocker or node.blocked(Reason.TOO_LARGE)


def _seeds(sites: list[Node], route: Route, is_scale: bool) -> Option:
    """Where a flood starts: the change on one side of each site, and no change allowed on the other side."""
    seeds: Option = []
    forward = route.scale_forward if is_scale else route.shift_forward
    for site in sites:
        op = site.op
        assert isinstance(op, Affine)
        shift = -op.shift if forward else op.shift
        change = op.scale if is_scale else shift / op.scale if route == SCALE_FORWARD else shift
        moved, fixed = (
            (site.outputs[0], site.inputs[0]) if forward else (site.inputs[0], site.outputs[0])
        )
        seeds += [(moved, compact(change)), (fixed, Changes(is_scale).neutral)]
    return seeds


def _is_taken_out_again(shift: Flood) -> bool:
    """Whether a backward shift is subtracted again, by another reader or in a sum. That can cancel digits."""
    sums = (node for node in shift.crossed if isinstance(node.op, Sum))
    cancels = any(shift.changes.of[node.outputs[0]] is shift.changes.neutral for node in sums)
    return cancels or any(value.producer is not node for node, value in shift.absorbed)


def _check_gain(op: Affine, found: edits.Edits) -> None:
    """Refuse to fold plain arithmetic unless the model ends up with fewer operators."""
    if op.operators is None or op.role is Role.NORM_AFFINE:
        return
    added = 0
    for node, new in found.items():
        old = node.op
        if isinstance(old, Layer) and isinstance(new, Layer):
            added += old.bias_slot is BiasSlot.OPERATOR and new.has_bias and not old.has_bias
        elif (
            isinstance(old, Affine)
            and op.role is not Role.BATCH_NORM
            and old.role in _OF_OTHER_NORMS
        ):
            added = (
                op.operators
            )  # new numbers there could hide the norm from a runtime that fuses it
        if added >= op.operators:
            raise node.blocked(Reason.NO_GAIN)
