"""Merge Split → equal Convs → Concat, as in MixNet, into one grouped Conv.

OpenVINO makes this merge itself, but only for Convs with no bias. A fold gives them one, and would slow the model.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import OnnxNode


class Groups(NamedTuple):
    split: OnnxNode
    convs: list[OnnxNode]
    concat: OnnxNode

    @property
    def nodes(self) -> list[OnnxNode]:
        return [self.split, *self.convs, self.concat]


def find_groups(context: Context, given: Container[str]) -> Iterator[Groups]:
    """Only where a fold wrote a weight or a bias. `given` has the names that the model came with."""
    scope = context.scope
    for split in (node for node in scope.nodes if node.kind == "Split" and len(node.outputs) > 1):
        convs = [
            node
            for node in map(scope.only_reader, split.outputs)
            if node is not None and node.kind == "Conv"
        ]
        if [conv.input(0) for conv in convs] != split.outputs:
            continue
        readers = {scope.only_reader(conv.outputs[0]) for conv in convs}
        concat = readers.pop()
        if (
            readers
            or concat is None
            or concat.kind != "Concat"
            or concat.inputs != [c.outputs[0] for c in convs]
        ):
            continue
        found, weights = (
            Groups(split, convs, concat),
            [name for conv in convs for name in conv.inputs[1:] if name],
        )
        is_free = not any(
            context.is_kept(node)
            or node.proto.device_configurations
            or node in context.between_quantizers
            for node in found.nodes
        )
        is_stored = all(map(context.is_constant, [*weights, *filter(None, split.inputs[1:])]))
        if (
            is_free
            and is_stored
            and any(name not in given for name in weights)
            and _are_alike(context, found)
        ):
            yield found


def write_grouped(editor: GraphEditor, context: Context, found: Groups) -> None:
    first, count = found.convs[0], len(found.convs)
    dtype, (channels, *rest) = (
        context.scope.type_of(first.inputs[1]).dtype,
        context.constant(first.inputs[1]).shape,
    )

    def joined(position: int, shape: list[int]) -> str:
        names = [conv.input(position) for conv in found.convs]
        return editor.constant(
            f"{next(filter(None, names))}_grouped",
            dtype,
            shape,
            lambda dtype: np.concatenate(
                [context.constant(n) if n else np.zeros(channels, dtype) for n in names]
            ),
        )

    inputs = [found.split.inputs[0], joined(1, [count * channels, *rest])]
    inputs += [joined(2, [count * channels])] if any(conv.input(2) for conv in found.convs) else []
    editor.owner.rely_on(editor.scope, found.nodes)
    groups = count * first.get("group", 1)
    grouped = editor.new_node(
        "Conv", inputs, found.concat.outputs[0], first.proto.name, group=groups
    )
    grouped.attribute.extend(
        attribute for name, attribute in first.attributes.items() if name != "group"
    )
    editor.replace(found.nodes, [grouped])


def _are_alike(context: Context, found: Groups) -> bool:
    first = found.convs[0]
    shapes = {context.constant(conv.inputs[1]).shape for conv in found.convs}
    channel_axes = (1, 1 - len(next(iter(shapes))))
    along_channels = (
        found.split.get("axis", 0) in channel_axes and found.concat.get("axis", 1) in channel_axes
    )
    return (
        along_channels
        and len(shapes) == 1
        and all(conv.attributes == first.attributes for conv in found.convs)
    )
