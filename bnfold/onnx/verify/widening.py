"""Make a copy of a model that rounds less where folds happen, as a better reference."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from bnfold.onnx.model.names import Names
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS
from bnfold.onnx.run.runtime import Feed
from bnfold.onnx.run.samples import typed_scope

# The widest type in which ONNX Runtime's CPU provider runs each operator that a fold can cross.
_DOUBLE = {
    "Add",
    "BatchNormalization",
    "Concat",
    "Div",
    "Flatten",
    "Gemm",
    "Identity",
    "MatMul",
    "Mul",
    "Neg",
}
_DOUBLE |= {
    "Pad",
    "ReduceMean",
    "Relu",
    "Reshape",
    "Slice",
    "Squeeze",
    "Sub",
    "Sum",
    "Transpose",
    "Unsqueeze",
}
_SINGLE = ("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_WIDEST = dict.fromkeys(_DOUBLE, TensorProto.DOUBLE) | dict.fromkeys(_SINGLE, TensorProto.FLOAT)
_NARROW = PRECISIONS.keys() - {TensorProto.DOUBLE}


def nudged(feed: Feed) -> Feed:
    """Change the last bit of each float32 input, so that convolutions, which cannot be widened, round differently.

    Whole numbers stay: they may be a mask, which the model multiplies by -1e9.
    """
    return {
        name: np.where(x == np.round(x), x, np.nextafter(x, np.float32(0)))
        if x.dtype == np.float32
        else x
        for name, x in feed.items()
    }


def widened(model: Model) -> Model:
    """A copy that computes in wider types. Tensors keep name and type; widened nodes pass on unrounded results."""
    model.spill()
    copy = Model(model.copy(), model.path, model.data_files)
    root = typed_scope(copy)
    names, nodes = Names(root), list[NodeProto]()
    unrounded: dict[str, str] = {}

    def add(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [names.fresh("wide")], **attributes))  # type: ignore[arg-type]
        return str(nodes[-1].output[0])

    def read(name: str, dtype: int) -> str:
        if name in unrounded:
            return add("Cast", unrounded[name], to=dtype)
        own = root.type_of(name).dtype if name else dtype
        return (
            add("Cast", name, to=dtype) if own != dtype and own in PRECISIONS else name
        )  # a Cast copies a weight

    def is_widenable(node: OnnxNode) -> bool:
        known = all(root.type_of(name).dtype for name in node.reads())
        return known and len(node.outputs) == 1 and root.type_of(node.outputs[0]).dtype in _NARROW

    for node in root.nodes:
        proto = NodeProto()
        proto.CopyFrom(node.proto)
        if node.kind not in _WIDEST or not is_widenable(node):
            nodes.append(proto)
            continue
        is_conv = node.kind in ("Conv", "ConvTranspose")
        rank = len(root.type_of(node.input(1)).shape or ()) if is_conv and node.input(2) else 0
        proto.input[:] = [
            read(name, _WIDEST[node.kind]) for name in (node.inputs[:2] if rank else node.inputs)
        ]
        proto.output[0] = result = names.fresh("wide")
        nodes.append(proto)
        if rank:  # a convolution has no float64 kernel, but its bias can be added in float64
            shape = add(
                "Constant",
                value=helper.make_tensor(
                    "", TensorProto.INT64, [rank - 1], [-1] + [1] * (rank - 2)
                ),
            )
            bias = add("Reshape", read(node.inputs[2], TensorProto.DOUBLE), shape)
            result = add("Add", add("Cast", result, to=TensorProto.DOUBLE), bias)
        unrounded[node.outputs[0]] = result
        nodes.append(
            helper.make_node("Cast", [result], node.outputs, to=root.type_of(node.outputs[0]).dtype)
        )
    del copy.proto.graph.node[:]
    copy.proto.graph.node.extend(nodes)
    return copy
