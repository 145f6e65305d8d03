"""Read the nodes of an exported graph."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from bnfold.core.graph import Value
from bnfold.options import FoldOptions
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OpOverload, tree_leaves
from bnfold.torch.model.tensors import paths_around
from bnfold.torch.trace.calls import Call, Constant


def operators(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Every operator node, including those in subgraphs."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if isinstance(node.target, OpOverload))


def name_of(node: fx.Node) -> str:
    return schema_of(node.target).name


def arguments(node: fx.Node) -> dict[str, Any]:
    return by_name(node.target, node.args, node.kwargs)


def nodes_read(calls: list[Call], value: Value) -> Iterator[fx.Node]:
    """The source's nodes from which these calls read the value."""
    for call in calls:
        given = tree_leaves((call.source.args, dict(call.source.kwargs)))
        pairs = zip(tree_leaves((call.args, call.kwargs)), given, strict=True)
        yield from (node for item, node in pairs if item is value)


def holder(constant: Constant) -> str:
    """The module that holds the largest tensor behind a constant."""
    name = min(constant.slots, key=lambda slot: (-slot.tensor.numel(), slot.name)).name
    return (
        name.partition(".parametrizations.")[0]
        if ".parametrizations." in name
        else name.rpartition(".")[0]
    )


def module_of(node: fx.Node) -> tuple[str, str]:
    """The path and the class of the module whose forward made the node."""
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
    return str(path), str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def is_kept(node: fx.Node, options: FoldOptions, *paths: str) -> bool:
    """Whether a `keep` pattern names the node, its module, one of `paths`, or a parent module."""
    around = (outer for path in (module_of(node)[0], *paths) for outer in paths_around(path))
    return options.keeps(node.name, *filter(None, around))
