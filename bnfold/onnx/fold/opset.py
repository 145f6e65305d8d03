"""Raise a model's opset with onnx's version converter.

The converter drops what it does not know, such as functions and metadata, and copies every weight.
So it gets a skeleton in which each node is named after its place, and only what it did to the nodes
is copied back into the model.
"""

from collections.abc import Mapping

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, helper, version_converter

from bnfold.errors import InputError, first_line
from bnfold.onnx.fold.opset_repairs import check_convertible, repair_opset_10
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.model.scope import OnnxNode, Scope, arrange, bodies_of, subgraphs
from bnfold.onnx.model.shapes import skeleton

_ONNX_DOMAINS = ("", "ai.onnx")
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def needs_conversion(own: int, wanted: int) -> bool:
    """Raises `InputError` for an opset out of reach. `own` is 0 if no operator is ONNX's own."""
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


def convert(work: Workspace, opset: int) -> None:
    """Convert the workspace's model in place. Raises `InputError` if that cannot be done."""
    check_convertible(work.root, work.model.opset, opset)
    _NodeCopier(work).copy_graph(work.root, _converted(work, opset), {})
    if work.inlining:
        work.inlining.drop_unfit_for(opset)
    _set_versions(work.model.proto, work.root, opset)
    work.refresh()


def _set_versions(proto: onnx.ModelProto, root: Scope, opset: int) -> None:
    of_functions = (entry for function in proto.functions for entry in function.opset_import)
    for entry in (*proto.opset_import, *of_functions):
        if entry.domain in _ONNX_DOMAINS:
            entry.version = opset
    needed = min(row[1] for row in helper.VERSION_TABLE if row[2] >= opset)
    if proto.ir_version < 4 <= needed:
        # IR 3 must list every weight as an input. In later versions, that lets callers feed it.
        fixed = root.initializers.keys() - root.overridable
        inputs = proto.graph.input
        arrange(inputs, [value for value in inputs if value.name not in fixed])
    proto.ir_version = max(proto.ir_version, needed)


def _converted(work: Workspace, opset: int) -> GraphProto:
    light = skeleton(work.model, work.root)
    light.graph.output.extend(onnx.ValueInfoProto(name=name) for name in work.root.outputs)
    for entry in light.opset_import:
        if entry.domain in _ONNX_DOMAINS:
            entry.domain = ""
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
    """Name each node after its place, to know it again. The converter's own nodes have no name."""
    for place, node in enumerate(graph.node):
        node.name = str(place)
        if node.domain in _ONNX_DOMAINS:
            node.domain = ""
        for body in bodies_of(node):
            _number_nodes(body)


def _number_successors(scope: Scope, converted: GraphProto) -> dict[str, str]:
    """Number the nodes that replace retired operators. Returns their outputs' old names."""
    numbers = {node.name for node in converted.node}
    retired = [
        place
        for place, node in enumerate(scope.nodes)
        if node.kind in _SUCCESSORS and str(place) not in numbers
    ]
    successors = [
        node for node in converted.node if not node.name and node.op_type in _SUCCESSORS.values()
    ]
    old_names = {}
    for place, node in zip(retired, successors, strict=False):
        node.name = str(place)
        old_names[node.output[0]] = scope.nodes[place].outputs[0]
    return old_names


class _NodeCopier:
    """Makes the model's nodes those of the converted skeleton, and keeps all else about them."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._names = work.editor().names

    def copy_graph(self, scope: Scope, converted: GraphProto, outer: Mapping[str, str]) -> None:
        """`outer` renames the new tensors of the enclosing graphs."""
        old_names = _number_successors(scope, converted)
        if self._work.model.opset <= 10:
            repair_opset_10(scope, converted, self._work.constants, self._names)
        defined = [tensor.name for tensor in converted.initializer]
        defined += [name for node in converted.node for name in node.output if name]
        # The converter's names are unique only within one graph.
        new_names = {
            name: old_names.get(name) or self._names.fresh(name)
            for name in defined
            if name not in scope.producers and name not in scope.given
        }
        for tensor in converted.initializer:
            if tensor.name in new_names:
                tensor.name = new_names[tensor.name]
                scope.graph.initializer.append(tensor)
        renames = {**outer, **new_names}
        order = []
        for node in converted.node:
            for names in (node.input, node.output):
                names[:] = [renames.get(name, name) for name in names]
            if node.name.isdecimal():
                old = scope.nodes[int(node.name)]
                self._copy_node(old, node, renames)
                order.append(old.proto)
            else:
                scope.graph.node.append(node)
                order.append(scope.graph.node[-1])
        arrange(scope.graph.node, order)

    def _copy_node(self, old: OnnxNode, new: NodeProto, renames: Mapping[str, str]) -> None:
        proto = old.proto
        attributes = {attribute.name: attribute for attribute in new.attribute}
        holders = [attribute.name for attribute in proto.attribute if subgraphs(attribute)]
        bodies = [body for name in holders for body in subgraphs(attributes[name])]
        for scope, body in zip(old.bodies, bodies, strict=True):
            self.copy_graph(scope, body, renames)
        proto.op_type = new.op_type
        proto.input[:] = new.input
        proto.output[:] = new.output
        if old.kind == "Constant" or "::" in old.kind:
            return  # the skeleton lacks a Constant's data, and custom operators are not converted
        same = {
            name
            for name, attribute in old.attributes.items()
            if name in attributes and _is_same(attribute, attributes[name])
        }
        arrange(proto.attribute, [each for each in proto.attribute if each.name in same])
        proto.attribute.extend(each for each in new.attribute if each.name not in same)


def _is_same(old: AttributeProto, new: AttributeProto) -> bool:
    """Subgraphs count as the same, since they are copied node by node."""
    if subgraphs(old):
        return True
    return bool(helper.get_attribute_value(old) == helper.get_attribute_value(new))
