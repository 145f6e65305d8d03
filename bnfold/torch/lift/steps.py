"""Describe each call of a trace as a `Step`: a mean, a power, a product and so on.

The core finds hand-written norms and activations in such steps, for ONNX and PyTorch alike.
BatchNorm folding leaves those patterns whole, and `bnfold inspect` lists the norms.

A `Call` is a recorded aten operator, whose `inputs` are its activations and whose `constants` come
from weights alone. A step says what the call `does`, along which `axes`, and to which `exponent`.
"""

from collections.abc import Hashable

from bnfold.core.graph import Shape
from bnfold.core.steps import Does, Step, Steps
from bnfold.report.types import NormKind
from bnfold.torch.lift import affines, layers, table
from bnfold.torch.model.operators import COPIES
from bnfold.torch.trace.calls import Activation, Call, Constant, Trace, rank

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_EXPONENTS |= {"var": 2.0, "var_mean": 2.0}  # as powers of the deviation, so `std` has 1
_NAMES = {
    Does.ADD: ("add", "sub", "rsub"),
    Does.MULTIPLY: ("mul",),
    Does.DIVIDE: ("div", "true_divide"),
    Does.MATRIX_PRODUCT: ("matmul", "bmm", "einsum"),
    Does.POWER: ("sqrt", "rsqrt", "reciprocal", "square"),
    # FLOOR is a lower bound, and has nothing to do with rounding down.
    Does.FLOOR: ("clamp", "clamp_min", "clip", "maximum", "relu", "relu6", "hardtanh"),
    Does.ROUND: ("round",),
    Does.MEAN: ("mean",),
    Does.SUM: ("sum",),
    Does.LENGTH: ("norm", "linalg_norm", "linalg_vector_norm"),
    Does.VARIANCE: ("var", "var_mean", "std", "std_mean"),
    Does.COPY: (*COPIES, "expand", "expand_as"),
    Does.RESHAPE: table.RESHAPES,
    Does.SHAPE_ONLY: table.SHAPE_ONLY,
}
_DOES = {name: does for does, names in _NAMES.items() for name in names}
# The kind of each norm operator. `affines.NORMS` names those that can use running statistics.
# It includes instance_norm, whose kind the last entry corrects.
NORMS: dict[str, NormKind] = {
    **dict.fromkeys(affines.NORMS, "BatchNorm"),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), "LayerNorm"),
    **dict.fromkeys(("group_norm", "native_group_norm"), "GroupNorm"),
    **dict.fromkeys(("rms_norm", "_fused_rms_norm"), "RMSNorm"),
    "instance_norm": "InstanceNorm",
}


def is_norm_operator(call: Call) -> bool:
    """Whether it is a Layer, Instance, Group or RMS norm that uses its input's own statistics.

    An InstanceNorm with running statistics does not count, since it folds as a BatchNorm does.
    """
    is_other_norm = call.name in NORMS and NORMS[call.name] != "BatchNorm"
    return is_other_norm and call.named.get("running_var") is None


def read_steps(trace: Trace) -> Steps:
    """The steps of all calls on activations, in order. Each has its call as `source`."""
    steps = []
    for call in (call for call in trace.calls if call.outputs and call.inputs):
        step = _step(call)
        steps.append(step)
        if call.name in ("var_mean", "std_mean"):  # the second result gets a step of its own
            mean = call.outputs[1]
            steps.append(Step(step.name, Does.MEAN, step.inputs, mean, axes=step.axes, source=call))
    # `pinned` marks a tensor that must not change, such as an output. A last step reads them all,
    # so that none of them seems to be used only inside a norm.
    read_outside = [value for value in trace.activations if value.pinned]
    steps.append(Step("outputs", Does.OTHER, inputs=read_outside, output=object()))
    return Steps(steps, _shape_of)


def _shape_of(value: Hashable) -> Shape | None:
    return value.shape if isinstance(value, Activation) else None


def _step(call: Call) -> Step:
    step = Step(call.name, _DOES.get(call.name, Does.OTHER), call.inputs, call.outputs[0])
    step.source = call
    step.constants = lambda: [constant.numbers() for constant in call.constants]
    step.exponent = _EXPONENTS.get(call.name, 1)
    x_is_first = bool(call.args) and call.args[0] is call.inputs[0]
    operands = layers.layer_operands(call)
    if is_norm_operator(call):
        step.does = Does.NORM
    elif step.does in (Does.COPY, Does.RESHAPE):
        step.inputs = call.inputs[:1]
        if not x_is_first:  # as in weight.type_as(x)
            step.does = Does.SHAPE_ONLY
    elif step.does is Does.DIVIDE and not x_is_first:  # it is `constant / x`
        step.does = Does.POWER
        step.exponent = -1
    elif call.name == "pow" and isinstance(call.named["exponent"], int | float):
        step.does = Does.POWER
        step.exponent = call.named["exponent"]
    elif step.does in (Does.MEAN, Does.SUM, Does.LENGTH, Does.VARIANCE):
        step.axes = table.axes_of(call, call.named.get("dim"))
    elif operands and _is_bias(operands.bias):
        step.does = Does.BIASED_LAYER  # `inspect` reports a bias that the next norm cancels
        step.axes = (1 - rank(operands.weight.shape),)  # the channels, counted from the end
    return step


def _is_bias(operand: object) -> bool:
    """Whether it is a real bias, and not the zeros that the traced copy has for a missing one.

    A constant's `slots` are the parameters and buffers that it comes from.
    """
    return isinstance(operand, Constant) and not any(slot.is_dummy_bias for slot in operand.slots)
