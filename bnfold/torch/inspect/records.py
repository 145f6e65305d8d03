"""Read a norm operator into a record."""

from typing import Any

from bnfold.core.arrays import Array
from bnfold.core.steps import Step
from bnfold.inspection.norms import Norm, Stored, axes_from, batch_axes
from bnfold.torch.lift import weighted
from bnfold.torch.lift.steps import NORMS
from bnfold.torch.model.operators import uses_batch_statistics
from bnfold.torch.trace.calls import Constant, Trace, rank


def _numbers(operand: Any) -> Array | None:
    return weighted.numbers(operand) if isinstance(operand, Constant) else None


def read_operator(trace: Trace, means: dict[str, Stored], step: Step) -> Norm | None:
    """Describes the step if it is a norm operator. `means` collects running statistics, by their mean's name."""
    if (call := step.source) is None or call.name not in NORMS:
        return None
    kind, named, source = NORMS[call.name], call.named, call.inputs[0]
    first_axis = {"InstanceNorm": 2, "GroupNorm": 1}.get(kind) or -len(
        named.get("normalized_shape", ())
    )
    axes = (
        batch_axes(rank(source.shape))
        if kind == "BatchNorm"
        else axes_from(first_axis, rank(source.shape))
    )
    has_statistics = named.get("running_var") is not None
    frozen = has_statistics and not uses_batch_statistics(call.name, named)
    norm = Norm(step.name, kind, call.name, axes, frozen, source=source)
    norm.groups = named.get("num_groups", named.get("group"))
    norm.parameters = [
        array for part in ("weight", "bias") if (array := _numbers(named.get(part))) is not None
    ]
    held = {
        slot
        for part in ("weight", "bias")
        if isinstance(named.get(part), Constant)
        for slot in named[part].slots
    }
    norm.trainable = sum(slot.tensor.numel() for slot in held if not slot.is_placeholder)
    maker = trace.facts[source].maker
    is_one_sample = (source.shape or ())[:1] == (1,) and rank(source.shape) > 2
    if (
        kind == "BatchNorm"
        and not has_statistics
        and is_one_sample
        and maker
        and maker.name == "view"
    ):
        # Decomposed, an InstanceNorm is a BatchNorm over one sample that holds the channels of all.
        norm.kind, norm.axes, norm.source = (
            "InstanceNorm",
            axes_from(2, rank(source.shape)),
            maker.inputs[0],
        )
    mean, variance = (_numbers(named.get(part)) for part in ("running_mean", "running_var"))
    if mean is not None and variance is not None:
        norm.stored_numbers = mean.size + variance.size
        norm.stored = Stored(
            mean, variance, weighted.epsilon_of(call), named.get("momentum"), set_in_pytorch=True
        )
        if slot := named["running_mean"].slot:
            counter = trace.slots.get(
                slot.name.removesuffix("running_mean") + "num_batches_tracked"
            )
            norm.stored.batches = int(counter.tensor) if counter else None
            norm.stored = means.setdefault(slot.name, norm.stored)
    return norm
