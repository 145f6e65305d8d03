"""Read an ONNX graph as the steps that norms and activation functions are written in.

A `Step` says in neutral words what one node `Does`, such as a mean or a power. `core/steps.py` then
finds the norms that are written out in plain operators. `bnfold inspect` lists them, and folding
leaves their γ and β in place by default, since runtimes fuse those with the norm. Here an
*activation* is a tensor that is neither a constant nor computed from sizes alone.
"""

from functools import partial

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.steps import Does, Step, Steps
from bnfold.onnx.lift.context import Context, Unliftable
from bnfold.onnx.lift.modes import is_flattened_layer_norm
from bnfold.onnx.model.scope import OnnxNode
from bnfold.report.types import NormKind

_PLAIN = {
    **dict.fromkeys(("Add", "Sub"), Does.ADD),
    **dict.fromkeys(("Cast", "CastLike", "Expand", "Identity"), Does.COPY),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), Does.RESHAPE),
    **dict.fromkeys(("Clip", "Max", "Relu"), Does.FLOOR),
    **dict.fromkeys(("Round", "Floor"), Does.ROUND),
    "Mul": Does.MULTIPLY,
    "Div": Does.DIVIDE,
    "MatMul": Does.MATRIX_PRODUCT,
}
_REDUCTIONS = {
    "ReduceMean": Does.MEAN,
    "GlobalAveragePool": Does.MEAN,
    "ReduceSum": Does.SUM,
    "ReduceL2": Does.LENGTH,
}
_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
# The kind, and which inputs are γ and β. ONNX Runtime's optimiser writes the com.microsoft ones.
NORMS: dict[str, tuple[NormKind, tuple[int, ...]]] = {
    "BatchNormalization": ("BatchNorm", (1, 2)),
    "InstanceNormalization": ("InstanceNorm", (1, 2)),
    "GroupNormalization": ("GroupNorm", (1, 2)),
    "LayerNormalization": ("LayerNorm", (1, 2)),
    "RMSNormalization": ("RMSNorm", (1,)),
    "SimplifiedLayerNormalization": ("RMSNorm", (1,)),
    "com.microsoft::SkipLayerNormalization": ("LayerNorm", (2, 3)),
    "com.microsoft::SkipSimplifiedLayerNormalization": ("RMSNorm", (2,)),
    "com.microsoft::EmbedLayerNormalization": ("LayerNorm", (5, 6)),
    "com.microsoft::GroupNorm": ("GroupNorm", (1, 2)),
}


def read_steps(context: Context) -> Steps:
    """One step for each norm, and for each other node that reads an activation."""
    steps = []
    sizes = set[str]()  # the values that are computed from shapes and constants alone
    for node in context.scope.nodes:
        if not node.outputs or (context.is_constant(node.outputs[0]) and node.kind not in NORMS):
            continue
        inputs = [
            name for name in node.reads() if not context.is_constant(name) and name not in sizes
        ]
        if node.kind in ("Shape", "Size") or (not inputs and node.kind not in NORMS):
            sizes.update(node.outputs)  # such as the count in Bessel's correction
            continue
        with context.reading(node):
            steps.append(_step(context, node, inputs))
    # A last step reads the outputs, so that none of them looks like a value with no other reader.
    steps.append(Step("outputs", Does.OTHER, inputs=context.scope.outputs, output=object()))
    return Steps(steps, lambda value: context.shape(str(value)))


def _step(context: Context, node: OnnxNode, inputs: list[str]) -> Step:
    """The step for a node. `inputs` are those of its inputs that are activations."""
    kind = node.kind
    does = _PLAIN.get(kind, Does.OTHER)
    constants = partial(context.constant_inputs, node)
    step = Step(node.name, does, inputs, node.outputs[0], constants, source=node)
    has_data_first = node.input(0) in inputs
    # A `NORM` uses its input's statistics, so a BatchNormalization is one only where tf2onnx wrote
    # a LayerNorm with it.
    if kind in NORMS and (kind != "BatchNormalization" or is_flattened_layer_norm(context, node)):
        step.does = Does.NORM
    elif not has_data_first and kind not in ("Add", "Sub", "Mul", "Div", "Max"):
        # The other rules expect the activation first. A CastLike of a constant reads only its type.
        step.does = Does.SHAPE_ONLY if kind == "CastLike" else Does.OTHER
    elif does in (Does.COPY, Does.RESHAPE):  # any further input only gives a shape or a type
        step.inputs = inputs[:1]
    elif kind == "Div" and not has_data_first:  # c / x
        step.does = Does.POWER
        step.exponent = -1
    elif kind in _EXPONENTS or kind == "Pow":
        exponent = context.optional(node.inputs[1]) if kind == "Pow" else np.array(_EXPONENTS[kind])
        if exponent is not None and exponent.size == 1:
            step.does = Does.POWER
            step.exponent = float(exponent.item())
    elif kind == "MeanVarianceNormalization":
        step.does = Does.STANDARDISE
        step.axes = tuple(node.get("axes", (0, 2, 3)))
    elif kind in _REDUCTIONS:
        step.axes = _reduced_axes(context, node)
        step.does = _REDUCTIONS[kind] if step.axes else Does.OTHER
    elif kind in ("Conv", "ConvTranspose", "Gemm") and _is_bias(context.optional(node.input(2))):
        step.does = Does.BIASED_LAYER  # `inspect` reports the bias if a norm after it cancels it
        step.axes = (-1 if kind == "Gemm" else 1,)
    elif does is Does.ADD and len(inputs) == 1:  # it may be the bias of a MatMul
        product = context.scope.producers.get(inputs[0])
        is_layer = product and product.kind == "MatMul" and context.is_constant(product.input(1))
        if product and is_layer and any(bias.ndim == 1 and _is_bias(bias) for bias in constants()):
            step.name = product.name
            step.does = Does.BIASED_LAYER
            step.axes = (-1,)
    return step


def _reduced_axes(context: Context, node: OnnxNode) -> tuple[int, ...]:
    """The axes that a reduction runs over, or () if they are not known."""
    try:
        if node.kind == "GlobalAveragePool":
            return tuple(range(2, context.rank(node.inputs[0])))
        return tuple(context.integers(node, "axes", 1) or range(context.rank(node.inputs[0])))
    except Unliftable:
        return ()


def _is_bias(constant: Array | None) -> bool:
    """Whether it is a constant that is not all zeros, which exporters write for "no bias"."""
    return constant is not None and bool(constant.any())
