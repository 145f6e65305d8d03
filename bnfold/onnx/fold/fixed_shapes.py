"""Point to --simplify where much of a graph is arithmetic on shapes that never change."""

from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context

_LARGE_SHARE = 0.2
_FEWEST_NODES = 10


def fixed_shape_notes(work: Workspace) -> list[str]:
    """A note for the report, if that arithmetic is a large part of the model."""
    root = work.root
    shapes = [root.type_of(name).shape for name in root.inputs]
    all_fixed = all(
        shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes
    )
    count = sum(_count_shape_arithmetic(context, all_fixed) for context in work.contexts)
    total = sum(node.kind != "Constant" for _, node in work.nodes())
    if count < max(_FEWEST_NODES, _LARGE_SHARE * total):
        return []
    return [
        f"{count:,} of the {total:,} nodes only compute with fixed shapes. "
        "--simplify removes them, which can make the model faster."
    ]


def _count_shape_arithmetic(context: Context, all_fixed: bool) -> int:
    """With `all_fixed` inputs every shape counts, also one that inference could not work out."""
    count = 0
    sizes: set[str] = set()
    for node in context.scope.nodes:
        variables = [name for name in node.reads() if not context.is_constant(name)]
        reads_sizes = not sizes.isdisjoint(node.inputs) and sizes.issuperset(variables)
        if node.outputs and (node.kind == "Shape" or reads_sizes):
            sizes.update(node.outputs)
            count += all_fixed or context.is_constant(node.outputs[0])
    return count
