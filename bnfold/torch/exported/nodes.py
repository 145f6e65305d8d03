"""Read the fx nodes of an exported program: their operators, arguments and modules.

These helpers serve the code that traces a `torch.export` program and folds its BatchNorms. Tracing
records a `Call` for each operator node. It has the node's arguments, with a `Value` for each
activation, and a `Constant` for each tensor that comes from parameters and buffers (its `slots`).
"""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from bnfold.core.graph import Value
from bnfold.options import FoldOptions
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OpOverload, tree_leaves
from bnfold.torch.model.tensors import paths_around
from bnfold.torch.trace.calls import Call, Constant

METADATA_CHECK = "_assert_tensor_metadata"
"""torch.export puts this beside each cast. It may be deleted along with the tensor it checks."""
SIZE_READERS = frozenset({"sym_size", "sym_numel", "sym_stride", "sym_storage_offset"})
RESHAPES_WITH_SIZES = ("view", "reshape", "_unsafe_view")


def operators(exported: ExportedProgram) -> list[fx.Node]:
    """Every operator node, including those in subgraphs."""
    parts = (part for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule))
    nodes = (node for part in parts for node in part.graph.nodes)
    return [node for node in nodes if isinstance(node.target, OpOverload)]


def name_of(node: fx.Node) -> str:
    """`add` for both aten.add.Tensor and aten.add_.Scalar."""
    return schema_of(node.target).name


def arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument by its name, in the order of the operator's schema."""
    return by_name(node.target, node.args, node.kwargs)


def nodes_read(calls: list[Call], value: Value) -> Iterator[fx.Node]:
    """The fx nodes from which these calls now read the value. An edit may have replaced one."""
    for call in calls:
        given = tree_leaves((call.fx_node.args, dict(call.fx_node.kwargs)))
        pairs = zip(tree_leaves((call.args, dict(call.kwargs))), given, strict=True)
        yield from (node for item, node in pairs if item is value)


def holder_path(constant: Constant) -> str:
    """The path of the module that holds the largest of the stored tensors behind a constant."""
    largest = min(constant.slots, key=lambda slot: (-slot.tensor.numel(), slot.name))
    # A parametrized layer keeps its tensors in a submodule, and the layer itself is wanted.
    return largest.owner.partition(".parametrizations.")[0]


def module_of(node: fx.Node) -> tuple[str, str]:
    """The path and the class of the module whose forward made the node."""
    # The stack ends with the innermost module. It gives a class as such, or by its dotted name.
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
    return str(path), str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def is_kept(node: fx.Node, options: FoldOptions, *paths: str) -> bool:
    """Whether the user's `keep` option protects the node from change.

    A pattern may name the node, its module, one of `paths`, or a module around those.
    """
    around = (outer for path in (module_of(node)[0], *paths) for outer in paths_around(path))
    return options.keeps(node.name, *filter(None, around))
