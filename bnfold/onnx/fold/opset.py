"""Raise a model's opset with onnx's version converter. `--opset` does this before the fold.

The converter drops what it does not know, such as functions and metadata, and copies every weight.
So it gets a graph in which each node stands alone, with typed inputs of its own. The nodes that it
makes of one node then take that node's place in the model:

    y = Squeeze(x, axes=[0])    →    axes = Constant([0]);  y = Squeeze(x, axes)

The converter has three known faults. This module repairs the first two, and refuses a model that
would meet the third:

- Opset 10's nearest Resize rounds a position up where it shrinks an axis, and down where it
  enlarges one. Later opsets have one rounding for all axes, and the converter always picks "floor".
- Clip's bounds and Pad's value become float32 inputs, whatever the type of the data.
- It converts a GroupNormalization (scaled by channel from opset 21 on) and opset 8's Scan wrongly.

A `Workspace` is the model being edited. A `Context` gives the types and constants of one of its
graphs, and an `OnnxNode` wraps a `NodeProto`. `keep_in_order` sorts a protobuf list in place, and
drops the members that it is not given.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from bnfold.errors import InputError, first_line
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import Names, OnnxNode, keep_in_order

_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
_NEW_DATA_INPUTS = {"Clip": (1, 2), "Pad": (2,)}  # these were attributes before opset 11


def raise_opset(work: Workspace, opset: int) -> None:
    """Convert the model in place. Raises `InputError` if that cannot be done."""
    _check_convertible(work, opset)
    converted = _convert_separately(work, opset)
    for context in work.contexts:
        order = []
        for node in context.scope.nodes:
            if node in converted:
                order += _take_over(context, node, converted[node], work.names)
            else:
                order.append(node.proto)
        keep_in_order(context.scope.graph.node, order)
    # The model's local functions were inlined, to be restored later. Their definitions were not
    # converted, so those that the new opset could break must stay inlined.
    if work.inlining:
        work.inlining.drop_unfit_for(opset)
    _set_versions(work, opset)
    work.refresh()


def _check_convertible(work: Workspace, opset: int) -> None:
    own = work.model.opset
    newest = onnx.defs.onnx_opset_version()
    if opset > newest:
        raise InputError(
            f"onnx {onnx.__version__} knows no opset {opset}. Give --opset {newest} or less"
        )
    if opset < own:
        raise InputError(
            f"the model has opset {own}, and --opset cannot lower that to {opset}. Leave it out"
        )
    for _, node in work.nodes():
        changed_in = {"GroupNormalization": 21, "Scan": 9}.get(node.kind, 0)
        if own < changed_in <= opset:
            raise InputError(
                f"onnx converts the {node.kind} '{node.name}' wrongly to opset {opset}. "
                f"Give --opset {changed_in - 1} or less"
            )


def _convert_separately(work: Workspace, opset: int) -> dict[OnnxNode, list[NodeProto]]:
    """For each node, those that do its work in the new opset, with the model's tensor names."""
    graph = onnx.GraphProto()
    real_names = {"": ""}  # from the converter's names to the model's
    results = []
    for place, (context, node) in enumerate(work.nodes()):
        if node.is_custom or node.kind == "Constant" or node.bodies or not any(node.outputs):
            continue  # these need no conversion; the nodes inside a subgraph get their own turn
        # A prefix on its tensors' names cuts the copy off from all others. Empty names stay empty.
        alone = node.standalone()
        alone.input[:] = [name and f"{place}/{name}" for name in node.inputs]
        alone.output[:] = [name and f"{place}/{name}" for name in node.outputs]
        graph.node.append(alone)
        for name in dict.fromkeys(filter(None, node.inputs)):
            real_names[f"{place}/{name}"] = name
            dtype, shape = context.scope.type_of(name)
            graph.input.append(helper.make_tensor_value_info(f"{place}/{name}", dtype, shape))
        for name in filter(None, node.outputs):
            graph.output.add(name=f"{place}/{name}")
            results.append((node, name))
    graph = _run_converter(graph, work.model.opset, opset)

    # Each new node belongs to the old one whose results it leads to. So walk back from those.
    owners = {}  # from a tensor of the converted graph to its old node
    for output, (node, name) in zip(graph.output, results, strict=True):
        owners[output.name] = node
        real_names[output.name] = name
    stored = [
        helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer
    ]
    converted: dict[OnnxNode, list[NodeProto]] = defaultdict(list)
    for new in reversed([*stored, *graph.node]):
        owner = next(owners[name] for name in new.output if name and name in owners)
        owners.update(dict.fromkeys(new.input, owner))
        converted[owner].insert(0, new)
        for name in new.input:
            if name not in real_names:
                real_names[name] = work.names.fresh(name)
        new.input[:] = [real_names[name] for name in new.input]
        new.output[:] = [real_names.get(name, "") for name in new.output]
    return converted


def _run_converter(graph: onnx.GraphProto, own: int, opset: int) -> onnx.GraphProto:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", own)])
    try:
        return version_converter.convert_version(model, opset).graph
    except Exception as error:  # its C++ core raises several types, which share no base class
        cause = first_line(error).rpartition("failed: ")[2].rstrip(". ")
        raise InputError(
            f"onnx cannot convert the model from opset {own} to {opset}: {cause}. "
            f"Export it with opset {opset}, or run without --opset"
        ) from None


def _take_over(
    context: Context, old: OnnxNode, new: list[NodeProto], names: Names
) -> list[NodeProto]:
    """Put the converted nodes in the graph, and return them in running order.

    The main one, which has the old operator or its successor, is written into the old node, so
    that its name and metadata stay.
    """
    main = next(node for node in new if node.op_type in (old.kind, _SUCCESSORS.get(old.kind)))
    if context.opset <= 10:  # repair the converter's faults, just before the main node at the end
        if old.kind == "Resize" and old.get("mode", "nearest") == "nearest":
            new[-1:-1] = _round_as_before(context, old, main, names)
        elif old.kind in _NEW_DATA_INPUTS:
            new[-1:-1] = _cast_new_inputs(context, old, main, names)
    proto = old.proto
    proto.op_type = main.op_type
    proto.input[:] = main.input
    proto.output[:] = main.output
    if _attribute_values(main) != _attribute_values(proto):
        del proto.attribute[:]
        proto.attribute.extend(main.attribute)
    graph = context.scope.graph
    added = []
    for node in new:
        if node is not main:
            graph.node.append(node)
        added.append(proto if node is main else graph.node[-1])
    return added


def _attribute_values(node: NodeProto) -> dict[str, object]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _round_as_before(
    context: Context, old: OnnxNode, resize: NodeProto, names: Names
) -> list[NodeProto]:
    """Make a nearest Resize pick the pixels that it did. Returns the nodes to put before it."""
    scales = context.optional(old.input(1))  # None unless they are constant
    if scales is not None and (scales >= 1).all():
        return []  # "floor" is right
    if scales is not None and (scales <= 1).all():
        _round_up(resize)
        return []
    # Each axis may go either way. So one Resize shrinks, and then this one enlarges.
    data, roi, factors = resize.input[:3]
    one, at_most_one, at_least_one, shrunk = (
        names.fresh(f"{resize.output[0]}_{part}") for part in ("one", "down", "up", "shrunk")
    )
    shrink = helper.make_node("Resize", [data, roi, at_most_one], [shrunk])
    shrink.attribute.extend(resize.attribute)
    _round_up(shrink)
    resize.input[:] = [shrunk, roi, at_least_one]
    return [
        helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.ones(1, "f4"))),
        helper.make_node("Min", [factors, one], [at_most_one]),
        helper.make_node("Max", [factors, one], [at_least_one]),
        shrink,
    ]


def _round_up(resize: NodeProto) -> None:
    others = [attribute for attribute in resize.attribute if attribute.name != "nearest_mode"]
    keep_in_order(resize.attribute, others)
    resize.attribute.append(helper.make_attribute("nearest_mode", "ceil"))


def _cast_new_inputs(
    context: Context, old: OnnxNode, node: NodeProto, names: Names
) -> list[NodeProto]:
    """Give a Clip's or Pad's new inputs the data's type. Returns the Casts to put before it."""
    dtype = context.scope.type_of(old.input(0)).dtype
    if dtype in (TensorProto.UNDEFINED, TensorProto.FLOAT):
        return []
    casts = []
    for position, name in enumerate(node.input):
        if name and position in _NEW_DATA_INPUTS[old.kind]:
            node.input[position] = names.fresh(f"{name}_cast")
            casts.append(helper.make_node("Cast", [name], [node.input[position]], to=dtype))
    return casts


def _set_versions(work: Workspace, opset: int) -> None:
    proto = work.model.proto
    of_functions = (entry for function in proto.functions for entry in function.opset_import)
    for entry in (*proto.opset_import, *of_functions):
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    # The rows of onnx's table start with a release, its IR version and its opset.
    needed = min(row[1] for row in helper.VERSION_TABLE if row[2] >= opset)
    if proto.ir_version < 4 <= needed:
        # IR 3 must list every weight as an input. In later versions, that lets callers feed it.
        fixed = work.root.initializers.keys() - work.root.overridable
        inputs = proto.graph.input
        keep_in_order(inputs, [value for value in inputs if value.name not in fixed])
    proto.ir_version = max(proto.ir_version, needed)
