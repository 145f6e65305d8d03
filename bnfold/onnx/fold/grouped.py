"""Merge Split → equal Convs → Concat, as in MixNet, into one grouped Conv.

OpenVINO makes this merge itself, but only for Convs with no bias. Folding a BatchNorm into them
gives them one, which would slow the model down there. So bnfold makes the merge after its folds,
but only if they changed one of those Convs.

A `Workspace` is the model being edited. A `Context` gives the constants of one of its graphs, whose
`Scope` says which node reads which name. An `OnnxNode` wraps a `NodeProto`.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from bnfold.core.arrays import Array
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.report.types import MergedLayer


class _Groups(NamedTuple):
    """A Split, a Conv on each of its parts, and the Concat of their results."""

    split: OnnxNode
    convs: list[OnnxNode]
    concat: OnnxNode

    @property
    def nodes(self) -> list[OnnxNode]:
        return [self.split, *self.convs, self.concat]


def join_groups(work: Workspace, original_names: Container[str]) -> list[MergedLayer]:
    """Make every such merge. `original_names` holds the model's tensor names before any fold."""
    found = []
    for context, node in work.nodes():
        groups = _match(context.scope, node)
        if groups and _can_join(context, groups, original_names):
            found.append((context, groups))
    if found:
        with work.editing() as editor:
            for context, groups in found:
                _write(editor.graphs[context.scope], context, groups)
    return [
        MergedLayer(name=groups.convs[0].name, replaced=tuple(node.name for node in groups.nodes))
        for _, groups in found
    ]


def _write(editor: GraphEditor, context: Context, found: _Groups) -> None:
    """Replace the nodes with one Conv."""
    first = found.convs[0]
    count = len(found.convs)
    dtype = context.scope.type_of(first.inputs[1]).dtype
    channels, *other_sizes = context.constant(first.inputs[1]).shape

    def joined(position: int, shape: list[int]) -> str:
        """Store the Convs' weights (input 1) or biases (input 2) as one new tensor."""
        names = [conv.input(position) for conv in found.convs]

        def compute(numpy_type: Any) -> Array:
            no_bias = np.zeros(channels, numpy_type)
            return np.concatenate([context.constant(name) if name else no_bias for name in names])

        return editor.constant(f"{next(filter(None, names))}_grouped", dtype, shape, compute)

    inputs = [found.split.inputs[0], joined(1, [count * channels, *other_sizes])]
    if any(conv.input(2) for conv in found.convs):
        inputs.append(joined(2, [count * channels]))
    # The old constants must stop being inputs of the model, if the exporter listed them there.
    editor.model_editor.forbid_overrides(editor.scope, found.nodes)
    groups = count * first.get("group", 1)
    result = found.concat.outputs[0]
    grouped = editor.new_node("Conv", inputs, result, first.proto.name, group=groups)
    grouped.attribute.extend(each for each in first.attributes.values() if each.name != "group")
    editor.replace(found.nodes, [grouped])


def _match(scope: Scope, split: OnnxNode) -> _Groups | None:
    if split.kind != "Split" or len(split.outputs) < 2:
        return None
    convs = []
    for part in split.outputs:
        conv = scope.only_reader(part)
        if conv is None or conv.kind != "Conv" or conv.input(0) != part:
            return None
        convs.append(conv)
    results = [conv.outputs[0] for conv in convs]
    concat = scope.only_reader(results[0])
    if concat is None or concat.kind != "Concat" or concat.inputs != results:
        return None
    return _Groups(split, convs, concat) if all(map(scope.only_reader, results)) else None


def _can_join(context: Context, found: _Groups, original_names: Container[str]) -> bool:
    for node in found.nodes:
        # Leave a node that --keep names, that is split over devices, or that stands between two
        # quantizers, where a runtime would round the new Conv's weight.
        is_sharded = bool(node.proto.device_configurations)
        if context.is_kept(node) or is_sharded or node in context.between_quantizers:
            return False
    weights = [name for conv in found.convs for name in conv.inputs[1:] if name]
    was_folded = any(name not in original_names for name in weights)  # a fold added such a tensor
    split_sizes = filter(None, found.split.inputs[1:])
    if not was_folded or not all(map(context.is_constant, (*weights, *split_sizes))):
        return False
    shapes = {context.constant(conv.inputs[1]).shape for conv in found.convs}
    rank = len(next(iter(shapes)))
    channel_axes = (1, 1 - rank)  # counted from either end
    return (
        len(shapes) == 1
        and found.split.get("axis", 0) in channel_axes
        and found.concat.get("axis", 1) in channel_axes
        and all(conv.attributes == found.convs[0].attributes for conv in found.convs)
    )
