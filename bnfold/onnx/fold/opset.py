"""Raise a model's opset with onnx's version converter.

The converter drops what it does not know, such as functions and metadata, and copies every weight. So it gets a
skeleton, and only what it did to the nodes is carried back into the model.
"""

from collections.abc import Mapping

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, helper, version_converter

from bnfold.errors import InputError, first_line
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.model.names import Names
from bnfold.onnx.model.scope import OnnxNode, Scope, arrange, bodies_of, subgraphs
from bnfold.onnx.model.shapes import skeleton
from bnfold.onnx.model.tensors import PRECISIONS

_DOMAINS = ("", "ai.onnx")
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def needs_conversion(own: int, wanted: int) -> bool:
    """`own` is 0 for a model that has none of ONNX's own operators."""
    if wanted == own:
        return False
    newest = onnx.defs.onnx_opset_version()
    if wanted > newest:
        raise InputError(
            f"onnx {onnx.__version__} knows no opset {wanted}. Give --opset {newest} or less"
        )
    if wanted < own:
        raise InputError(
            f"the model has opset {own}, and --opset cannot lower that to {wanted}. Leave it out"
        )
    return own > 0


def convert(work: Workspace, opset: int) -> dict[str, str]:
    """Convert the workspace's model. Returns the main graph's tensors whose nodes were respelled, with those nodes."""
    proto, root = work.model.proto, work.root
    graft = _Graft(work.editor().names)
    graft.carry(root, _converted(work, opset), {})
    edges = {
        name: node.name
        for node in root.nodes
        for name in node.outputs
        if node in graft.changed
        and root.type_of(name).dtype in PRECISIONS
        and not work.constants.has(root, name)
    }
    if (
        work.inlining
    ):  # a call is put back only if its nodes are unchanged, so its function suits the new opset
        work.inlining.drop_uncalled()
    for entry in (
        *proto.opset_import,
        *(entry for function in proto.functions for entry in function.opset_import),
    ):
        if entry.domain in _DOMAINS:
            entry.version = opset
    needed = min(row[1] for row in helper.VERSION_TABLE if row[2] >= opset)
    if (
        proto.ir_version < 4 <= needed
    ):  # IR 3 must list every weight as an input. Later, that lets callers feed it
        fixed = root.initializers.keys() - root.overridable
        arrange(
            proto.graph.input, [value for value in proto.graph.input if value.name not in fixed]
        )
    proto.ir_version = max(proto.ir_version, needed)
    work.refresh()
    return edges


def _converted(work: Workspace, opset: int) -> GraphProto:
    light = skeleton(work.model, work.root)
    light.graph.output.extend(onnx.ValueInfoProto(name=name) for name in work.root.outputs)
    for entry in light.opset_import:
        entry.domain = "" if entry.domain in _DOMAINS else entry.domain
    _number_nodes(light.graph)
    try:
        return version_converter.convert_version(light, opset).graph
    except Exception as error:  # its C++ core raises several types, which share no base class
        cause = first_line(error).rpartition("failed: ")[2].rstrip(". ")
        raise InputError(
            f"onnx cannot convert the model from opset {work.model.opset} to {opset}: {cause}. "
            f"Export it with opset {opset}, or run without --opset"
        ) from None


def _number_nodes(graph: GraphProto) -> None:
    """Name each node after its place, to know it again. The nodes that the converter adds have no name."""
    for place, node in enumerate(graph.node):
        node.name, node.domain = str(place), "" if node.domain in _DOMAINS else node.domain
        for body in bodies_of(node):
            _number_nodes(body)


def _recognise_successors(scope: Scope, converted: GraphProto) -> dict[str, str]:
    """Number the nodes that replace retired operators, which lose all their names. Returns their outputs' old names."""
    numbers, restored = {node.name for node in converted.node}, {}
    gone = (
        place
        for place, node in enumerate(scope.nodes)
        if node.kind in _SUCCESSORS and str(place) not in numbers
    )
    successors = [
        node for node in converted.node if not node.name and node.op_type in _SUCCESSORS.values()
    ]
    for place, node in zip(gone, successors, strict=False):
        node.name, restored[node.output[0]] = str(place), scope.nodes[place].outputs[0]
    return restored


class _Graft:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.changed: set[OnnxNode] = set()

    def carry(self, scope: Scope, converted: GraphProto, outer: Mapping[str, str]) -> None:
        """Make a graph's nodes those of `converted`. `outer` renames the new tensors of the enclosing graphs."""
        restored = _recognise_successors(scope, converted)
        made = [
            *(t.name for t in converted.initializer),
            *(name for node in converted.node for name in node.output),
        ]
        new = [
            name
            for name in made
            if name and name not in scope.producers and name not in scope.given
        ]
        # The converter's names are unique only within one graph.
        renames = {**outer, **{name: restored.get(name) or self._names.fresh(name) for name in new}}
        for tensor in (tensor for tensor in converted.initializer if tensor.name in new):
            scope.graph.initializer.append(tensor)
            scope.graph.initializer[-1].name = renames[tensor.name]
        order = []
        for node in converted.node:
            for names in (node.input, node.output):
                names[:] = [renames.get(name, name) for name in names]
            if node.name.isdecimal():
                old = scope.nodes[int(node.name)]
                self._update(old, node, renames)
                order.append(old.proto)
            else:
                scope.graph.node.append(node)
                order.append(scope.graph.node[-1])
        arrange(scope.graph.node, order)

    def _update(self, old: OnnxNode, new: NodeProto, renames: Mapping[str, str]) -> None:
        proto, given = old.proto, {attribute.name: attribute for attribute in new.attribute}
        bodies = (
            body
            for attribute in proto.attribute
            if subgraphs(attribute)
            for body in subgraphs(given[attribute.name])
        )
        for scope, body in zip(old.bodies, bodies, strict=True):
            self.carry(scope, body, renames)
        if (proto.op_type, old.inputs, old.outputs) != (new.op_type, new.input[:], new.output[:]):
            proto.op_type, proto.input[:], proto.output[:] = new.op_type, new.input, new.output
            self.changed.add(old)
        if old.kind == "Constant" or "::" in old.kind:
            return
        same = {
            name: own
            for name, own in old.attributes.items()
            if name in given and _is_same(own, given[name])
        }
        if not len(same) == len(given) == len(old.attributes):
            arrange(
                proto.attribute,
                [attribute for attribute in proto.attribute if attribute.name in same],
            )
            proto.attribute.extend(
                attribute for name, attribute in given.items() if name not in same
            )
            self.changed.add(old)


def _is_same(old: AttributeProto, new: AttributeProto) -> bool:
    return bool(
        subgraphs(old) or helper.get_attribute_value(old) == helper.get_attribute_value(new)
    )
