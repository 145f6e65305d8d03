"""Read a trace as the steps that norms and activations are written in."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from bnfold.core.arrays import Array
from bnfold.core.graph import Shape, Value
from bnfold.core.steps import Does, Step, Steps
from bnfold.report.types import NormKind
from bnfold.torch.lift import table, weighted
from bnfold.torch.model.operators import COPIES
from bnfold.torch.trace.calls import Call, Constant, Trace, rank

_PLAIN = {
    **dict.fromkeys(("add", "sub", "rsub"), Does.ADD),
    **dict.fromkeys((*COPIES, "expand", "expand_as"), Does.COPY),
    **dict.fromkeys(table.RESHAPES, Does.RESHAPE),
    **dict.fromkeys(
        ("clamp", "clamp_min", "clip", "maximum", "relu", "relu6", "hardtanh"), Does.FLOOR
    ),
    **dict.fromkeys(table.SHAPE_ONLY, Does.SHAPE_ONLY),
    **dict.fromkeys(("div", "true_divide"), Does.DIVIDE),
    **dict.fromkeys(("matmul", "bmm", "einsum"), Does.MATRIX_PRODUCT),
    "mul": Does.MULTIPLY,
    "round": Does.ROUND,
}
_REDUCTIONS = {"mean": Does.MEAN, "sum": Does.SUM}
_REDUCTIONS |= dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), Does.LENGTH)
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_SPREADS = {"var": 2.0, "var_mean": 2.0, "std": 1.0, "std_mean": 1.0}
NORMS: dict[str, NormKind] = {
    **dict.fromkeys(weighted.NORMS, "BatchNorm"),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), "LayerNorm"),
    **dict.fromkeys(("group_norm", "native_group_norm"), "GroupNorm"),
    **dict.fromkeys(("rms_norm", "_fused_rms_norm"), "RMSNorm"),
    "instance_norm": "InstanceNorm",
}


def is_norm_operator(call: Call) -> bool:
    """A Layer, Instance, Group or RMS norm with no running statistics."""
    return (
        NORMS.get(call.name, "BatchNorm") != "BatchNorm" and call.named.get("running_var") is None
    )


def read_steps(trace: Trace) -> Steps:
    steps = []
    for call in (call for call in trace.calls if call.outputs and call.inputs):
        step = _step(call)
        steps.append(step)
        if call.name in ("var_mean", "std_mean"):
            mean = call.outputs[1]
            steps.append(Step(step.name, Does.MEAN, step.inputs, mean, axes=step.axes, source=call))
    pinned = [value for value in trace.facts if value.pinned]
    steps.append(Step("outputs", Does.OTHER, pinned, object()))
    return Steps(steps, _shape_of)


def _shape_of(value: Hashable) -> Shape | None:
    return value.shape if isinstance(value, Value) else None


def _step(call: Call) -> Step:
    step = Step(
        call.name,
        _PLAIN.get(call.name, Does.OTHER),
        call.inputs,
        call.outputs[0],
        partial(_constants, call),
    )
    step.source = call
    leads = bool(call.args) and call.args[0] is call.inputs[0]
    operands = weighted.layer_operands(call)
    if is_norm_operator(call):
        step.does = Does.NORM
    elif step.does in (Does.COPY, Does.RESHAPE):
        step.inputs = call.inputs[:1]
        if not leads:
            step.does = Does.SHAPE_ONLY
    elif step.does is Does.DIVIDE and not leads:
        step.does = Does.POWER
        step.exponent = -1
    elif call.name in _EXPONENTS:
        step.does = Does.POWER
        step.exponent = _EXPONENTS[call.name]
    elif call.name == "pow" and isinstance(call.named["exponent"], int | float):
        step.does = Does.POWER
        step.exponent = call.named["exponent"]
    elif call.name in _REDUCTIONS or call.name in _SPREADS:
        dims = call.named.get("dim")
        step.axes = (
            (dims,) if isinstance(dims, int) else tuple(dims or range(rank(call.inputs[0].shape)))
        )
        step.does = _REDUCTIONS.get(call.name, Does.VARIANCE)
        step.exponent = _SPREADS.get(call.name, 1)
    elif operands and _is_bias(operands.bias):
        step.does = Does.BIASED_LAYER
        step.axes = (1 - len(operands.weight.shape),)
    return step


def _is_bias(operand: Any) -> bool:
    return isinstance(operand, Constant) and not any(slot.is_placeholder for slot in operand.slots)


def _constants(call: Call) -> list[Array]:
    return [weighted.numbers(constant) for constant in call.constants]
