"""What can be changed in an exported graph, and what its parts are called.

Each node can get tensors of its own. So a shared layer, which blocks a fold in a module, is no
obstacle here. The exceptions are embedding tables, which are not copied, and recurrent layers.
"""

from torch import fx
from torch.export import ExportedProgram

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot
from bnfold.core.ops import Affine, Holds, Opaque
from bnfold.core.plan import Merge
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.options import FoldOptions
from bnfold.torch.exported.merges import check_merge
from bnfold.torch.exported.nodes import (
    arguments,
    holder,
    is_kept,
    module_of,
    name_of,
    operators,
)
from bnfold.torch.lift import one_sided, weighted
from bnfold.torch.lift.graph import Identity
from bnfold.torch.lift.norm_affine import Fills, split_norms
from bnfold.torch.lift.weighted import Operands
from bnfold.torch.trace.calls import Call, Constant, Trace

_DECOMPOSED_NORMS = ("native_layer_norm", "native_group_norm")


class ExportedLimits:
    def __init__(self, exported: ExportedProgram, trace: Trace, options: FoldOptions) -> None:
        self.exported = exported
        self.trace = trace
        self.options = options

    def identify(self, calls: list[Call], is_norm: bool) -> Identity:
        call = calls[0]
        if call.source is None:  # a write through a view
            return Identity(call.name, call.name, None)
        path, kind = module_of(call.source)
        is_layer = weighted.layer_operands(call) or call.name in one_sided.LAYERS
        if path and (is_norm or call.frame.items == calls or is_layer):
            return Identity(path, kind, None)
        return Identity(call.source.name, call.name, None)

    def is_kept(self, call: Call) -> bool:
        if not self.options.keep or call.source is None:
            return False
        return is_kept(call.source, self.options, *map(holder, call.constants))

    def refusal(self, call: Call) -> Reason | None:
        return None

    def layer_access(self, call: Call, operands: Operands) -> BiasSlot | Reason:
        if any(
            other.name == "embedding" for slot in operands.weight.slots for other in slot.reaches
        ):
            return Reason.SHARED  # a copy would double the table
        return BiasSlot.FREE

    def folds_arithmetic(self, calls: list[Call]) -> bool:
        return True

    def affine_access(self, calls: list[Call], op: Affine) -> Holds | Reason:
        if calls[0].writes:
            return Reason.INLINE
        if op.operators is not None:
            return op.holds
        parts = [calls[0].named.get(part) for part in weighted.NORM_PARTS]
        return (
            Holds.BOTH
            if all(isinstance(part, Constant) and part.slot for part in parts)
            else Holds.NOTHING
        )

    def can_merge(self, merge: Merge) -> bool:
        check_merge(merge, self.trace)
        return True

    def split_norms(self, graph: Graph) -> dict[Node, Fills]:
        if any(
            name_of(node) in _DECOMPOSED_NORMS for node in operators(self.exported.graph_module)
        ):
            raise InputError(
                "norm_affine cannot read decomposed norms. Fold before run_decompositions()"
            )
        return split_norms(graph, self)

    def add_unseen_norms(self, graph: Graph) -> int:
        """Add a node for each BatchNorm in a subgraph, for the report. Returns their number."""
        inner = [
            node
            for node in operators(self.exported.graph_module)
            if node.graph is not self.exported.graph
        ]
        norms = [node for node in inner if _is_batch_norm(node)]
        for node in norms:
            path, kind = module_of(node)
            name = path or node.name
            graph.add(
                Node(
                    name,
                    kind or name_of(node),
                    Opaque(Reason.CAPTURED, True),
                    [],
                    [Value(name)],
                    [],
                )
            )
        return len(norms)


def _is_batch_norm(node: fx.Node) -> bool:
    name = name_of(node)
    return name in weighted.NORMS and (
        name != "instance_norm" or arguments(node)["running_var"] is not None
    )
