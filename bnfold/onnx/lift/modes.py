"""Whether an ONNX BatchNormalization or Dropout runs in training mode, in each opset's spelling.

`bnfold fold` refuses a model with such a node, and `bnfold inspect` reports it as a `Finding`. The
`Context` tells the opset, and which tensors are constant. `context.optional` gives a constant's
value, or None for an input that is left out or is not constant.
"""

from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import OnnxNode
from bnfold.report.types import Finding

_REMEDY = (
    "Call model.eval() and export again, without training=TrainingMode.TRAINING. "
    "Folding with --force-eval converts this file instead; "
    "naming the node in --keep says that it is deliberate."
)
_EFFECTS = {
    "BatchNormalization": (
        "it normalises with each batch's statistics, so an answer depends on the other samples"
    ),
    "Dropout": "it zeroes values at random, so two runs differ",
}


def in_training_mode(context: Context, node: OnnxNode) -> bool:
    """Whether a node is in training mode. A norm of a constant is not: it standardises a weight."""
    if not has_training_flag(context, node):
        return False
    return node.kind == "Dropout" or not context.is_constant(node.input(0))


def has_training_flag(context: Context, node: OnnxNode) -> bool:
    """Whether the node says that it trains. Up to opset 13, a BatchNorm's extra outputs say so."""
    if node.kind not in _EFFECTS:
        return False
    if context.opset < 7:
        return not node.get("is_test", 0)
    if node.kind == "BatchNormalization":
        if context.opset >= 14:
            return bool(node.get("training_mode", 0))
        return any(node.outputs[1:])
    flag = context.optional(node.input(2))  # a Dropout's inputs are data, ratio and training_mode
    return flag is not None and bool(flag.any()) and not is_inactive_dropout(context, node)


def uses_own_statistics(context: Context, node: OnnxNode) -> bool:
    """Whether a BatchNormalization's mean is computed from its input, so that it cannot fold."""
    name = node.input(3)  # follow the mean back, through the first input of each node
    producers = context.scope.producers
    while name != node.input(0) and name in producers and not context.is_constant(name):
        name = producers[name].input(0)
    return bool(name) and name == node.input(0)


def is_flattened_layer_norm(context: Context, node: OnnxNode) -> bool:
    """Whether a BatchNormalization is Keras's LayerNorm, as tf2onnx writes it.

    Its input is reshaped to [1, positions, features, 1]. Each position is then a channel of its
    own, so no statistic mixes samples.
    """
    if node.kind != "BatchNormalization" or not uses_own_statistics(context, node):
        return False
    source = context.scope.producers.get(node.inputs[0])
    shape = context.shape(node.inputs[0]) or ()
    is_flat = len(shape) == 4 and shape[0] == shape[3] == 1
    return is_flat and source is not None and source.kind == "Reshape"


def is_inactive_dropout(context: Context, node: OnnxNode) -> bool:
    """Whether a Dropout certainly does nothing. False if an input decides that at run time."""
    ratio, flag = (context.optional(node.input(position)) for position in (1, 2))
    if not node.input(2):  # `training_mode` is false by default
        return True
    return any(value is not None and not value.any() for value in (ratio, flag))


def training_finding(node: OnnxNode) -> Finding:
    message = f"{node.kind} is in training mode: {_EFFECTS[node.kind]}"
    return Finding(code="training-mode", layer=node.name, message=message, remedy=_REMEDY)
