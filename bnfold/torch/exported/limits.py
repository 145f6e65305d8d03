"""What can be changed in an exported program, and what the report calls its parts.

Lifting asks `ExportedLimits` about each recorded `Call`, whose `source` is its fx node. Nearly all
is allowed, since each node can get tensors of its own: a shared layer, which blocks a fold in a
module, is no obstacle here. The planner asks `can_merge` before it replaces several linear
operators by new ones.
"""

from collections import defaultdict
from dataclasses import dataclass
from operator import getitem

from torch import fx

from bnfold.core.graph import Value
from bnfold.core.layer import BiasSlot
from bnfold.core.ops import Affine, Reshape, Rewritable
from bnfold.core.plan import Merge, NotMerged
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.apply.new_layers import calls_of, check_merge
from bnfold.torch.exported import nodes
from bnfold.torch.lift import affines, layers, one_sided
from bnfold.torch.lift.graph import NodeLabel
from bnfold.torch.model.operators import COPIES, DROPOUTS
from bnfold.torch.trace.calls import Call, Trace, slot_of

_MOVABLE_RESHAPES = (*nodes.RESHAPES_WITH_SIZES, "flatten", "unsqueeze")


@dataclass
class ExportedLimits:
    trace: Trace
    options: FoldOptions

    def identify(self, calls: list[Call], is_norm: bool) -> NodeLabel:
        """A norm, a layer or a module's only operator has the module's name, others the node's."""
        call = calls[0]
        if call.fx_node is None:  # a write through a view
            return NodeLabel(call.name, call.name, None)
        path, kind = nodes.module_of(call.fx_node)
        is_layer = layers.layer_operands(call) or call.name in one_sided.LAYERS
        if path and (is_norm or is_layer or call.frame.items == calls):
            return NodeLabel(path, kind, None)
        return NodeLabel(call.fx_node.name, call.name, None)

    def is_kept(self, call: Call) -> bool:
        if not self.options.keep or call.fx_node is None:
            return False
        return nodes.is_kept(call.fx_node, self.options, *map(nodes.holder, call.constants))

    def refusal(self, call: Call) -> Reason | None:
        return None

    def layer_access(self, call: Call, operands: layers.Operands) -> BiasSlot | Reason:
        readers = (other for slot in operands.weight.slots for other in slot.dependent_calls)
        if any(other.name == "embedding" for other in readers):
            return Reason.SHARED  # a copy would double the table
        return BiasSlot.FREE

    def affine_access(self, calls: list[Call], op: Affine) -> Rewritable | Reason:
        if calls[0].is_in_place:
            return Reason.INLINE
        if op.operators is not None:  # plain arithmetic is written anew
            return op.rewritable
        stores_all = all(slot_of(calls[0].named[part]) for part in affines.NORM_PARTS)
        return Rewritable.SCALE_AND_SHIFT if stores_all else Rewritable.NOTHING


def can_merge(merge: Merge) -> bool:
    """Return True if the merge can be written into the graph, or else raise `NotMerged`."""
    for node in merge.added:
        if isinstance(node.op, Reshape):
            name = node.source.original.source[0].name
            if name not in _MOVABLE_RESHAPES:
                raise NotMerged(f"they would have to pass a {name}")
    check_merge(merge, read_last=merge.inputs)
    _check_views(calls_of(merge.replaced + merge.kept_for_other_readers))
    size_readers = [reader.source[0].name for reader in merge.shape_sources]
    for call in calls_of(merge.replaced[:-1]):
        size_readers += nodes.SIZE_READERS.intersection(map(nodes.name_of, call.fx_node.users))
    if any(name != nodes.METADATA_CHECK for name in size_readers):
        raise NotMerged("other operators read the size of a tensor between them")
    return True


def _check_views(calls: list[Call]) -> None:
    """The trace takes `x[:2]` and `x[-2:]` for one tensor if the example's x has length 2."""
    origins: dict[Value, set[fx.Node]] = defaultdict(set)
    for call in calls:
        origins[call.outputs[0]].add(_behind_copies(call.fx_node))
        for value in call.inputs:
            origins[value].update(map(_behind_copies, nodes.nodes_read([call], value)))
    if any(len(found) > 1 for found in origins.values()):
        raise NotMerged("they read views that may differ at another size")


def _behind_copies(node: fx.Node) -> fx.Node:
    while nodes.name_of(node) in COPIES | DROPOUTS:
        node = node.all_input_nodes[0]
    if node.target is getitem and nodes.name_of(node.all_input_nodes[0]) in affines.NORMS:
        return node.all_input_nodes[0]  # a decomposed norm returns several tensors
    return node
