"""Write new numbers into the ONNX nodes that absorbed a fold.

Folds are planned on a graph of `Node`s. Each such node is left with an edited op: a `Layer`, which
computes its new weight and bias on request, or an `Affine`, `scale * x + shift`. Its `source` lists
the ONNX nodes behind it. They get new constants, since other nodes may share the old ones. The
`GraphEditor` collects the edits; its `constant` and `array` store a tensor and return its name.

No new name ends in `_scale` or `_zero_point`. ONNX Runtime's quantizers make such names, and do not
check whether they are taken.
"""

import numpy as np
from onnx import NodeProto, helper

from bnfold.core.graph import Node
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Rewritable, batch_norm_parameters
from bnfold.onnx.apply import quantized
from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.lift.affines import DEFAULT_EPSILON
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS, PER_CHANNEL
from bnfold.onnx.model.dequantized import dequantized
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import numpy_type, onnx_type


def bias_constant(editor: GraphEditor, name: str, layer: Layer, flat: bool) -> str:
    """Store a layer's bias, as a vector if `flat`. Returns its name, or "" if there is none."""
    if not layer.has_bias:
        return ""
    shape: tuple[int, ...] = (layer.out_channels,)
    if not flat:
        shape += (1,) * (-layer.out_axis - 1)
    if not flat and layer.bias is not None:
        shape = np.broadcast_shapes(shape, layer.bias.shape)
    return editor.constant(name, onnx_type(layer.precision), shape, layer.new_bias)


def _set_bias(
    editor: GraphEditor, reader: OnnxNode, position: int, layer: Layer, new_name: str = ""
) -> None:
    """Store the layer's bias as this input of `reader`. `new_name` names it if there was none."""
    old = reader.input(position)
    stored = dequantized(editor.model_editor.constants, editor.scope, old)
    if layer.has_bias and stored:
        name, rounding = quantized.new_bias(editor, reader, layer, stored)
        editor.model_editor.bias_roundings[reader.name] = rounding
    else:
        stem = f"{old}_folded" if old else new_name
        name = bias_constant(editor, stem, layer, flat=reader.kind.startswith("Conv"))
    editor.set_input(reader, position, name)


def edit_layer(editor: GraphEditor, node: Node, layer: Layer) -> None:
    """Give a layer the weight and bias that the plan holds for it."""
    main: OnnxNode = node.source[0]
    if layer.form is Form.RECURRENT:
        _edit_recurrent(editor, main, layer)
        return
    # The weight is the input that is not the activation. It comes first in `W @ x` and in a Gather.
    side = 1 if main.inputs[0] == node.inputs[0].name else 0
    weight = main.inputs[side]
    # ONNX Runtime's quantizer fails on a Conv with a bias unless its weight is an initializer. So a
    # weight that a node computes is stored anew if the Conv gains a bias, even if it is unchanged.
    gains_bias = main.kind == "Conv" and layer.has_bias and not main.input(2)
    stored = dequantized(editor.model_editor.constants, editor.scope, weight)
    if stored:
        editor.set_input(main, side, quantized.new_weight(editor, main, layer, stored) or weight)
    elif layer.weight_changes or (gains_bias and weight in editor.scope.producers):
        dtype = onnx_type(layer.precision)
        new = editor.constant(f"{weight}_folded", dtype, layer.weight_shape, layer.new_weight)
        editor.set_input(main, side, new)
    if layer.form is Form.EMBEDDING:
        return
    if main.kind != "MatMul":
        _set_bias(editor, main, 2, layer, f"{weight}_bias")
        if main.get("beta", 1.0) != 1.0:  # the new bias of a Gemm includes beta
            editor.set_attributes(main, beta=None)
    elif len(node.source) > 1:  # the MatMul has an Add for its bias
        add: OnnxNode = node.source[-1]
        product = node.source[-2].outputs[0]
        _set_bias(editor, add, 1 - add.inputs.index(product), layer)
    elif layer.has_bias:  # the MatMul needs a new Add
        product = editor.unique_name(f"{main.outputs[0]}_product")
        main.proto.output[0] = product
        bias = bias_constant(editor, f"{weight}_bias", layer, flat=False)
        name = editor.unique_name(f"{node.name}_bias")
        editor.insert_after(main, editor.new_node("Add", [product, bias], main.outputs[0], name))


def _edit_recurrent(editor: GraphEditor, node: OnnxNode, layer: Layer) -> None:
    """Write W, and the first half of B. Its second half is the bias of the state, which stays."""
    dtype = onnx_type(layer.precision)
    directions = 2 if node.get("direction") == "bidirectional" else 1
    rows = layer.out_channels // directions
    if layer.weight_changes:
        shape = directions, rows, layer.in_channels
        weight = editor.constant(f"{node.inputs[1]}_folded", dtype, shape, layer.new_weight)
        editor.set_input(node, 1, weight)
    new = layer.new_bias(np.float64)
    if new is not None:
        old = editor.model_editor.constants.optional(editor.scope, node.input(3))
        of_state = np.zeros((directions, rows)) if old is None else old[:, rows:].astype(np.float64)
        bias = np.concatenate([new.reshape(directions, rows), of_state], 1)
        editor.set_input(node, 3, editor.array(f"{node.inputs[1]}_bias", dtype, bias))


def edit_affine(editor: GraphEditor, node: Node, op: Affine) -> None:
    """Write new numbers into a norm, or into a run of arithmetic that stays."""
    first: OnnxNode = node.source[0]
    if first.kind in NORM_OPERATORS:
        set_norm_parameters(editor, first, op)
        return
    if first.kind != "BatchNormalization":
        # It is a run of Mul, Add, Sub and Div. If only its shift was rewritable, it stays an Add.
        editor.replace(
            node.source,
            multiply_add(editor, node, op, scaled=op.rewritable is Rewritable.SCALE_AND_SHIFT),
        )
        return
    own_type = onnx_type(node.outputs[0].precision)
    dtypes = [editor.scope.type_of(name).dtype or own_type for name in first.inputs[1:]]
    epsilon = first.get("epsilon", DEFAULT_EPSILON)
    arrays = batch_norm_parameters(op, epsilon, lambda array: array.astype(numpy_type(dtypes[2])))
    for position, (dtype, array) in enumerate(zip(dtypes, arrays, strict=True), 1):
        stored = editor.array(f"{first.inputs[position]}_folded", dtype, array)
        editor.set_input(first, position, stored)


def set_norm_parameters(editor: GraphEditor, node: OnnxNode, op: Affine | None) -> None:
    """Write the γ and β of a LayerNorm or the like. With None, they become 1 and 0."""
    old = editor.model_editor.constants.value(editor.scope, node.inputs[1])
    dtype = helper.np_dtype_to_tensor_dtype(old.dtype)
    scale = np.resize(op.scale if op else 1, old.shape)
    editor.set_input(node, 1, editor.array(f"{node.inputs[1]}_folded", dtype, scale))
    if op is None and node.kind not in PER_CHANNEL:  # only InstanceNorm and GroupNorm need a β
        editor.set_input(node, 2, "")
        return
    shift = np.resize(op.shift if op else 0, old.shape)
    editor.set_input(node, 2, editor.array(f"{node.inputs[1]}_shift", dtype, shift))


def multiply_add(
    editor: GraphEditor, node: Node, op: Affine, scaled: bool = True
) -> list[NodeProto]:
    """An affine as a Mul and an Add, or as an Add alone."""
    source = node.inputs[0].name
    result = node.outputs[0].name
    dtype = onnx_type(node.outputs[0].precision)
    nodes = []
    if scaled:
        operands = [source, editor.array(f"{result}_factor", dtype, op.scale)]
        source = editor.unique_name(f"{result}_scaled")
        nodes.append(editor.new_node("Mul", operands, source, node.source[0].proto.name))
    operands = [source, editor.array(f"{result}_shift", dtype, op.shift)]
    return [
        *nodes,
        editor.new_node("Add", operands, result, editor.unique_name(f"{node.name}_shift")),
    ]
