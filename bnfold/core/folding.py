"""Work out how to remove one affine `y = a * x + c`, such as a BatchNorm, from the core's graph.

Its scale and its shift are each moved ("folded") into the weights of other nodes, either backward
into those that compute x, or forward into those that read y. That makes four routes:

    scale     shift
    backward  backward   x becomes a * x + c
    forward   forward    y becomes x
    forward   backward   x becomes x + c / a, and y becomes that
    backward  forward    x becomes a * x, and y becomes that

One `Flood`, a search from value to value, finds the nodes that must absorb the scale, and another
those for the shift. `flood.absorbed` lists them, each with the value whose change it takes;
`flood.crossed` lists the nodes passed on the way, and `flood.changes.of` has each value's change.
A node absorbs a change of its output by making it, and a change of its input by undoing it.

The result is a `Proposal`, which the planner may accept. Where a route cannot work, or would lose
too many digits in floating point (`numerics.py`), `Blocked` says why.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from bnfold.core import numerics
from bnfold.core.arrays import ONE, ZERO, compact, same
from bnfold.core.flood import Flood
from bnfold.core.graph import Node, Value
from bnfold.core.layer import BiasSlot, Layer
from bnfold.core.ops import Affine, Rewritable, Role, ShapeOnly, Sum
from bnfold.core.precision import coarsest
from bnfold.core.reasons import Blocked, Reason
from bnfold.core.rules import Changes, Option

# A node becomes a dead end once a few long floods have crossed it. Otherwise each BatchNorm on a
# residual stream would flood all of it, and the time would grow with the square of the depth.
_LONG_FLOOD = 100
_LONG_FLOODS_PER_NODE = 4

Sites = Mapping[Node, Affine]
"""The affine to remove. A PyTorch module has a node for each call, and their ranks may differ."""
Edits = dict[Node, Layer | Affine]
"""The new op of each node that absorbs something."""


class Route(NamedTuple):
    """Which way an affine's scale and its shift each go."""

    scale_forward: bool
    shift_forward: bool
    method: str
    """Its name in reports."""


BACKWARD = Route(scale_forward=False, shift_forward=False, method="backward")
FORWARD = Route(scale_forward=True, shift_forward=True, method="forward")
SCALE_FORWARD = Route(scale_forward=True, shift_forward=False, method="split")
SHIFT_FORWARD = Route(scale_forward=False, shift_forward=True, method="split")


class Proposal(NamedTuple):
    """A fold that passed every check. Nothing has been changed yet."""

    edits: Edits
    changed: list[Value]
    """The values that will hold other numbers."""
    crossed: list[Node]
    """The nodes that those pass through. Verification compares their results too."""
    undoes: bool
    """Whether a change is made in one place and undone in another. That costs some precision, so
    the planner tries such folds after the others.
    """


class Folder:
    """Works out the folds of one graph."""

    def __init__(self) -> None:
        # In both, the bool is true for a scale. Shifts are counted apart: a scale must reach every
        # operand of a sum, but a shift only one, so a shift may pass where scales have given up.
        self._long_floods: Counter[tuple[Node, bool]] = Counter()
        self._dead_ends: dict[bool, dict[Node, Blocked]] = {True: {}, False: {}}

    def propose(self, sites: Sites, route: Route) -> Proposal:
        """Work out the edits that remove an affine by one route, or raise `Blocked`."""
        node, op = next(iter(sites.items()))
        own_precision = node.inputs[0].precision
        if route == SCALE_FORWARD:  # its shift is divided by the scale before the flood starts
            numerics.check_division(node, op, own_precision)
        # A forward scale is `inverse`: the values after the affine become old / a.
        scale = self._flood(Changes(is_scale=True, inverse=route.scale_forward), sites, route)
        shift = self._flood(Changes(is_scale=False), sites, route)

        # Check that the changed values keep their digits, in the coarsest type that any has.
        changed = scale.changed_values() + shift.changed_values()
        precisions = [own_precision, *(value.precision for value in changed)]
        precision = coarsest(*precisions)
        divides = route == SCALE_FORWARD or _is_divided_out(scale)
        if divides:
            numerics.check_division(node, op, precision)
        subtracts = not route.shift_forward and _is_subtracted_again(shift)
        if subtracts:
            numerics.check_subtraction(node, op, precision)
        narrowest = min(precisions, key=lambda each: each.largest)
        if narrowest.largest < own_precision.largest:  # it crosses a cast, as to float16
            # A forward change leaves x in the values after the affine, and a backward one puts y
            # in those before it.
            for holds_input in {route.scale_forward, route.shift_forward}:
                numerics.check_narrowing(node, op, narrowest, holds_input)

        # `_seeds` assumes this order: a backward scale before the shift, a forward scale after it.
        edits: Edits = {}
        for flood in (shift, scale) if route.scale_forward else (scale, shift):
            _record(flood, edits)
        if route == FORWARD:
            _hand_on_statistics(sites, edits)

        # Check that the edits can be made, that they gain something, and that their numbers fit.
        _check_shared(edits)
        _check_gain(op, edits)
        if route.shift_forward:  # subtracting a large mean after a layer's sum loses digits
            numerics.check_centring(node, op, precision, edits.values())
        readers = [reader for reader, value in shift.absorbed if value.producer is not reader]
        if len(readers) < len(shift.absorbed):  # a producer adds the shift, and these take it out
            for reader in readers:  # large weights need a large bias for that, which loses digits
                numerics.check_undoing(node, op, precision, reader.op, edits[reader])
        for absorber, new in edits.items():
            numerics.check_mul_add_form(absorber)  # (x - mean) / std loses digits as Mul and Add
            numerics.check_range(absorber, new, op)
        crossed = scale.crossed | shift.crossed
        computing = [each for each in crossed if not isinstance(each.op, ShapeOnly)]
        return Proposal(edits, changed, computing, undoes=divides or subtracts)

    def propose_scale(self, node: Node, op: Affine, route: Route) -> Proposal:
        """Send only the scale of some Mul and Add operators away. `x + c` or `x + c / a` stays.

        This is the last resort, for when the shift can go nowhere.
        """
        assert op.operators
        precision = node.inputs[0].precision
        if route.scale_forward:
            numerics.check_division(node, op, precision)
            shift = op.shift / op.scale
        else:
            numerics.check_mul_add_form(node)
            shift = op.shift
        proposal = self.propose({node: replace(op, shift=ZERO, operators=op.operators - 1)}, route)
        # The scale must need no undoing, must reach some value, and must not cross a cast.
        if proposal.undoes or {value.precision for value in proposal.changed} != {precision}:
            raise node.blocked(Reason.NO_GAIN)
        proposal.edits[node] = replace(
            op, scale=ONE, shift=shift, rewritable=Rewritable.SHIFT, operators=1
        )
        numerics.check_range(node, proposal.edits[node], op)
        return proposal

    def _flood(self, changes: Changes, sites: Sites, route: Route) -> Flood:
        flood = Flood(changes, sites, self._dead_ends[changes.is_scale])
        try:
            flood.run(_seeds(sites, route, changes))
        except Blocked as blocked:
            # A dead end repeats this blocker to later norms, unless it is due to this one's γ:
            # a ReLU that stops a negative scale may still let a positive one through.
            is_general = blocked.reason is not Reason.NEGATIVE_SCALE
            self._count_if_long(flood, len(sites), blocked if is_general else None)
            raise
        self._count_if_long(flood, len(sites), None)
        return flood

    def _count_if_long(self, flood: Flood, calls: int, blocker: Blocked | None) -> None:
        """Count the flood against the nodes that made it long: where many paths meet or part."""
        if len(flood.crossed) + len(flood.absorbed) <= _LONG_FLOOD * calls:
            return
        forks = (value for value in flood.changed_values() if len(value.readers) > _LONG_FLOOD)
        nodes = {value.producer for value in forks if value.producer}
        if len(flood.crossed) > _LONG_FLOOD * calls:
            nodes.update(node for node in flood.crossed if len(node.inputs) > 1)
        is_scale = flood.changes.is_scale
        for node in nodes:
            self._long_floods[node, is_scale] += 1
            if self._long_floods[node, is_scale] >= _LONG_FLOODS_PER_NODE:
                self._dead_ends[is_scale][node] = blocker or node.blocked(Reason.TOO_LARGE)


def _seeds(sites: Sites, route: Route, changes: Changes) -> Option:
    """Where a flood starts: the change on one side of each site, and none on the other side."""
    seeds: Option = []
    forward = route.scale_forward if changes.is_scale else route.shift_forward
    for site, op in sites.items():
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


def _is_divided_out(scale: Flood) -> bool:
    """Whether some node must divide by the scale, which is unsafe for a scale near zero."""
    inverse = scale.changes.inverse
    if inverse and _constant_adds(scale):
        return True
    # A producer divides to make an inverse scale, and a reader divides to undo an ordinary one.
    return any((value.producer is node) == inverse for node, value in scale.absorbed)


def _is_subtracted_again(shift: Flood) -> bool:
    """Whether another reader, or a sum, subtracts a backward shift. That can cancel digits."""
    sums = (node for node in shift.crossed if isinstance(node.op, Sum))
    cancels = any(shift.changes.of[node.outputs[0]] is shift.changes.neutral for node in sums)
    return cancels or any(value.producer is not node for node, value in shift.absorbed)


def _constant_adds(scale: Flood) -> list[Node]:
    """Each `x + c` that a scale passed through. Only its `c` can be rewritten, and it is scaled."""
    affines = ((node, node.op) for node in scale.crossed if isinstance(node.op, Affine))
    return [node for node, op in affines if op.rewritable is Rewritable.SHIFT]


def _record(flood: Flood, edits: Edits) -> None:
    """Add the flood's changes to `edits`, on top of those that are there."""
    changes = flood.changes
    for node, value in flood.absorbed:
        op = edits.get(node, node.op)
        assert isinstance(op, Layer | Affine)
        change = changes.of[value]
        is_output = value.producer is node
        if not changes.is_scale:
            edits[node] = op.followed_by(ONE, change) if is_output else op.preceded_by(ONE, -change)
            continue
        if is_output == changes.inverse:  # it makes an inverse scale, or undoes an ordinary one
            change = 1 / change
        edits[node] = op.followed_by(change, ZERO) if is_output else op.preceded_by(change, ZERO)
    for node in _constant_adds(flood):
        op = edits.get(node, node.op)
        assert isinstance(op, Affine)
        change = changes.of[node.outputs[0]]
        edits[node] = replace(op, shift=op.shift / change if changes.inverse else op.shift * change)


def _hand_on_statistics(sites: Sites, edits: Edits) -> None:
    """After a BatchNorm folds forward into another, give the second the statistics of the first.

    It now reads the first one's input. Its own statistics, divided by a tiny scale, would overstate
    that input.
    """
    for site, gone in sites.items():
        for reader in site.outputs[0].readers:
            op = edits.get(reader)
            if gone.statistics and isinstance(op, Affine) and op.channels == gone.channels:
                edits[reader] = replace(op, statistics=gone.statistics)


def _check_shared(edits: Edits) -> None:
    """Refuse edits that differ between calls of one module, since the calls share their weights."""
    for node, op in edits.items():
        for other in node.calls:
            if other not in edits or (other is not node and not _is_same_edit(op, edits[other])):
                raise node.blocked(Reason.SHARED)


def _is_same_edit(first: Layer | Affine, second: Layer | Affine) -> bool:
    vectors = [op.edit if isinstance(op, Layer) else (op.scale, op.shift) for op in (first, second)]
    return all(same(a.ravel(), b.ravel()) for a, b in zip(*vectors, strict=True))


def _check_gain(op: Affine, edits: Edits) -> None:
    """Refuse to fold Mul, Add, Sub and Div nodes unless the model ends up with fewer operators."""
    # `operators` counts those nodes. A norm operator (None) or a LayerNorm's γ and β is exempt.
    if op.operators is None or op.role is Role.NORM_AFFINE:
        return
    added = 0
    for node, new in edits.items():
        old = node.op
        if isinstance(old, Layer) and isinstance(new, Layer):
            gains_bias = new.has_bias and not old.has_bias
            if gains_bias and old.bias_slot is BiasSlot.NEEDS_ADD:  # as a MatMul does
                added += 1
        # New numbers in a LayerNorm's γ and β, or in arithmetic that is never removed (`PASSIVE`)
        # such as a GELU's, could hide that pattern from a runtime that fuses it.
        edits_other_norm = isinstance(old, Affine) and old.role in (Role.NORM_AFFINE, Role.PASSIVE)
        if added >= op.operators or (edits_other_norm and op.role is not Role.BATCH_NORM):
            raise node.blocked(Reason.NO_GAIN)
