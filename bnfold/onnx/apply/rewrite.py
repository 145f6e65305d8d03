"""Write the planned BatchNorm folds and layer merges into one ONNX graph.

    x → Conv → t → BatchNormalization → y    becomes    x → Conv → y

The plan speaks of the core's graph, where each node's `source` lists the ONNX nodes behind it and
each value has its tensor's name. Its `edited` nodes get new weights, its `merges` new nodes, and
its `removed` nodes go. Its `recomputed` values are the results of all nodes that a fold edits,
removes or passes through, and of merges. Its `changed` values hold other numbers than before.

A tensor that keeps its name must keep its value, since verification pairs tensors by name. So
changed values get new names. A *pinned* value, such as an output, keeps both its value and name.
"""

from collections import defaultdict

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.ops import Affine
from bnfold.core.plan import MERGED, Plan
from bnfold.onnx.apply import emit
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.apply.merges import write_merge
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS


def apply(editor: GraphEditor, graph: Graph, plan: Plan) -> None:
    """Make the plan's edits. They reach the protobuf when the model's editor finishes."""
    # The new numbers rest on the constants of every old node that is touched. If the model lists
    # those as inputs too, a caller must no longer be able to feed other values for them.
    producers = (value.producer for value in plan.recomputed)
    recomputed = [node for node in producers if node and node.kind != MERGED]  # not a merge's own
    merged = [
        node for merge in plan.merges for node in merge.replaced + merge.kept_for_other_readers
    ]
    touched = [*plan.removed, *plan.edited, *merged, *recomputed]
    editor.model_editor.forbid_overrides(
        editor.scope, [member for node in touched for member in node.source]
    )
    for node in plan.edited:
        if isinstance(node.op, Layer):
            emit.edit_layer(editor, node, node.op)
        else:
            assert isinstance(node.op, Affine)
            emit.edit_affine(editor, node, node.op)
    for node in recomputed:
        # The tensors inside a node may hold other numbers now, as a MatMul's before its bias does.
        for inner in node.source[:-1]:
            editor.rename({inner.outputs[0]: editor.unique_name(f"{inner.outputs[0]}_folded")})
    for merge in plan.merges:
        write_merge(editor, merge)
    editor.rename(_remove(editor, graph, plan))


def _remove(editor: GraphEditor, graph: Graph, plan: Plan) -> dict[str, str]:
    """Take out the removed nodes, and return the new names of tensors.

    The values on both sides of a removed node become one tensor. That keeps the name of a value
    which is unchanged, if there is one. Every changed value gets a new name.
    """
    first: dict[Value, Value] = {}  # from a removed node's result to its chain's input
    joined: dict[Value, list[Node]] = defaultdict(list)  # each chain of removed nodes, by input
    for node in sorted(plan.removed, key=lambda node: node.order):
        if node.source[0].kind in NORM_OPERATORS:  # as a LayerNorm: only its γ and β go
            emit.set_norm_parameters(editor, node.source[0], None)
            continue
        first[node.outputs[0]] = first.get(node.inputs[0], node.inputs[0])
        joined[first[node.outputs[0]]].append(node)
    renames: dict[str, str] = {}
    for value in (value for node in graph.nodes for value in node.outputs):
        if value in plan.changed and value not in first and value not in joined:
            renames[value.name] = editor.unique_name(f"{value.name}_folded")
    for start, nodes in joined.items():
        members = [start, *(node.outputs[0] for node in nodes)]
        named = [value for value in members if value.pinned or value.producer is None]
        unchanged = [value for value in reversed(members) if value not in plan.changed]
        if named:  # inputs, outputs and the like must keep their names
            name = named[0].name
        elif unchanged:
            name = unchanged[0].name
        else:
            name = editor.unique_name(f"{start.name}_folded")
        for value in members:
            if value.name != name and value not in named:
                renames[value.name] = name
        for node in nodes:
            result = node.outputs[0]
            new = []
            if result in named[1:]:  # both ends have names that must stay
                old_name = node.source[0].proto.name
                new.append(editor.new_node("Identity", [name], result.name, old_name))
            editor.replace(node.source, new)
    return renames
