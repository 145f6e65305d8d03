"""Say what a fold may change in a `torch.export` program, and how the report names its parts.

The code that builds the planner's graph asks `ExportedLimits` about each recorded operator
(`Call`). A refusal comes as the `Reason` to report. Nearly all is allowed, since each fx node can
get tensors of its own: a shared layer, which blocks a fold in a module, is no obstacle here.

The planner asks `can_merge` before it makes a `Merge`, which puts its `added` nodes in the place of
the linear operators that it has `replaced`. An old node's `source` lists its calls.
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
        """A norm, a layer or a module's only operator has the module's name, others the node's.

        No label has an `owner`, which would force several nodes to get the same edit.
        """
        call = calls[0]
        if call.fx_node is None:  # the trace added this call, to mark a write through a view
            return NodeLabel(name=call.name, kind=call.name, owner=None)
        path, module_class = nodes.module_of(call.fx_node)
        is_layer = layers.layer_operands(call) or call.name in one_sided.LAYERS
        is_whole_module = call.frame.items == calls  # the module's forward ran nothing else
        if path and (is_norm or is_layer or is_whole_module):
            return NodeLabel(name=path, kind=module_class, owner=None)
        return NodeLabel(name=call.fx_node.name, kind=call.name, owner=None)

    def is_kept(self, call: Call) -> bool:
        """Whether the `keep` option names the call, its module, or a module with its weights."""
        if not self.options.keep or call.fx_node is None:
            return False
        return nodes.is_kept(call.fx_node, self.options, *map(nodes.holder_path, call.constants))

    def refusal(self, call: Call) -> Reason | None:
        """Never. Only a module has code that the examples did not run."""
        return None

    def layer_access(self, call: Call, operands: layers.Operands) -> BiasSlot | Reason:
        """Any layer can be edited and get a bias, unless its weight is tied to an embedding."""
        readers = (other for slot in operands.weight.slots for other in slot.dependent_calls)
        if any(other.name == "embedding" for other in readers):
            return Reason.SHARED  # a copy would double the table
        return BiasSlot.FREE

    def affine_access(self, calls: list[Call], op: Affine) -> Rewritable | Reason:
        """Why a norm or arithmetic cannot be removed, or else which of its numbers can change."""
        if calls[0].is_in_place:  # other readers of its input would miss the write
            return Reason.INLINE
        if op.operators is not None:  # it is Mul, Add and the like, which are written anew
            return op.rewritable
        # A norm operator takes new numbers only if γ, β and the statistics are all stored tensors.
        stores_all = all(slot_of(calls[0].named[part]) for part in affines.NORM_PARTS)
        return Rewritable.SCALE_AND_SHIFT if stores_all else Rewritable.NOTHING


def can_merge(merge: Merge) -> bool:
    """Return True if the merge can be written into the graph, or else raise `NotMerged`."""
    for node in merge.added:
        if isinstance(node.op, Reshape):  # it repeats an old reshape, with other channels
            name = node.source.original.source[0].name
            if name not in _MOVABLE_RESHAPES:
                raise NotMerged(f"they would have to pass a {name}")
    check_merge(merge, read_last=merge.inputs)  # on padding and in-place writes, as for a module
    _check_views(calls_of(merge.replaced + merge.kept_for_other_readers))
    # The tensors between the old operators go, so nothing may need their sizes. `shape_sources`
    # has readers such as zeros_like. Those such as sym_size are only in the fx graph. A
    # METADATA_CHECK is only export's assertion beside a cast, and can go with its tensor.
    size_readers = [reader.source[0].name for reader in merge.shape_sources]
    for call in calls_of(merge.replaced[:-1]):
        size_readers += nodes.SIZE_READERS.intersection(map(nodes.name_of, call.fx_node.users))
    if any(name != nodes.METADATA_CHECK for name in size_readers):
        raise NotMerged("other operators read the size of a tensor between them")
    return True


def _check_views(calls: list[Call]) -> None:
    """Raise `NotMerged` if one tensor of the trace stands for several fx nodes.

    The trace takes `x[:2]` and `x[-2:]` for one tensor if the example's x has length 2.
    """
    origins: dict[Value, set[fx.Node]] = defaultdict(set)
    for call in calls:
        origins[call.outputs[0]].add(_behind_copies(call.fx_node))
        for value in call.inputs:
            origins[value].update(map(_behind_copies, nodes.nodes_read([call], value)))
    if any(len(found) > 1 for found in origins.values()):
        raise NotMerged("they read views that may differ at another size")


def _behind_copies(node: fx.Node) -> fx.Node:
    """The node that computed this one's values, looking back past copies, casts and dropouts."""
    while nodes.name_of(node) in COPIES | DROPOUTS:
        node = node.all_input_nodes[0]
    if node.target is getitem and nodes.name_of(node.all_input_nodes[0]) in affines.NORMS:
        return node.all_input_nodes[0]  # a decomposed norm returns several tensors
    return node
