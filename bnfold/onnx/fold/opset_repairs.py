"""Repair what onnx's version converter gets wrong, in the graph that it returns.

- Opset 10's nearest Resize rounds a position up where it shrinks an axis, and down where it
  enlarges one. Later opsets have one rounding for all axes, and the converter always picks "floor".
- Clip's bounds and Pad's value become float32 inputs, whatever the type of the data.
- A GroupNormalization's scale for each group is not spread rightly over its channels.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from bnfold.errors import InputError
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.names import Names
from bnfold.onnx.model.scope import OnnxNode, Scope, arrange

_NEW_DATA_INPUTS = {"Clip": (1, 2), "Pad": (2,)}


def check_convertible(root: Scope, own: int, wanted: int) -> None:
    """Raise `InputError` for a node that would be converted wrongly, and has no repair."""
    for node in (node for scope in root.walk() for node in scope.nodes):
        if node.kind == "GroupNormalization" and own < 21 <= wanted:
            raise InputError(
                f"onnx converts the GroupNormalization '{node.name}' wrongly to opset {wanted}. "
                "Give --opset 20 or less"
            )


def repair_opset_10(
    scope: Scope, converted: GraphProto, constants: Constants, names: Names
) -> None:
    """Repair one graph that had opset 10 or less. Its old nodes are named after their places."""
    order = []
    for node in list(converted.node):
        added: list[NodeProto] = []
        old = scope.nodes[int(node.name)] if node.name.isdecimal() else None
        if old and old.kind == "Resize" and old.get("mode", "nearest") == "nearest":
            added = _round_as_before(scope, old, node, constants, names)
        elif old and old.kind in _NEW_DATA_INPUTS:
            added = _cast_new_inputs(scope, old, node, names)
        for new in added:
            converted.node.append(new)
            order.append(converted.node[-1])
        order.append(node)
    arrange(converted.node, order)


def _round_as_before(
    scope: Scope, old: OnnxNode, resize: NodeProto, constants: Constants, names: Names
) -> list[NodeProto]:
    """Returns the nodes to put before `resize`."""
    scales = constants.optional(scope, old.input(1))
    if scales is not None and (scales >= 1).all():
        return []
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
    arrange(resize.attribute, others)
    resize.attribute.append(helper.make_attribute("nearest_mode", "ceil"))


def _cast_new_inputs(scope: Scope, old: OnnxNode, node: NodeProto, names: Names) -> list[NodeProto]:
    """Returns the Casts to put before `node`."""
    dtype = scope.type_of(old.input(0)).dtype
    if dtype in (TensorProto.UNDEFINED, TensorProto.FLOAT):
        return []
    casts = []
    for position, name in enumerate(node.input):
        if name and position in _NEW_DATA_INPUTS[old.kind]:
            node.input[position] = names.fresh(f"{name}_cast")
            casts.append(helper.make_node("Cast", [name], [node.input[position]], to=dtype))
    return casts
