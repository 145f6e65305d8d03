"""Describe one traced norm operator, such as aten.batch_norm or aten.layer_norm, as a `Norm`."""

from bnfold.core.steps import Step
from bnfold.inspection.norms import Norm, Stored, axes_from, batch_axes
from bnfold.torch.lift import weighted
from bnfold.torch.lift.steps import NORMS
from bnfold.torch.model.operators import uses_batch_statistics
from bnfold.torch.trace.calls import Call, Constant, Trace, rank


def read_operator(trace: Trace, statistics: dict[str, Stored], step: Step) -> Norm | None:
    """Describe the step, or return None if it is no norm operator.

    `statistics` collects the running statistics, by the path of their mean. The calls of one
    module share an entry.
    """
    call = step.source
    if call is None or call.name not in NORMS:
        return None
    kind = NORMS[call.name]
    named = call.named
    source = call.inputs[0]
    has_statistics = named.get("running_var") is not None
    frozen = has_statistics and not uses_batch_statistics(call.name, named)
    norm = Norm(step.name, kind, call.name, _axes(kind, call), frozen, source=source)
    norm.groups = named.get("num_groups", named.get("group"))

    affine = _constants(call, "weight", "bias")
    norm.parameters = [weighted.numbers(constant) for constant in affine]
    slots = {slot for constant in affine for slot in constant.slots}
    norm.trainable = sum(slot.tensor.numel() for slot in slots if not slot.is_placeholder)

    # Decomposed, an InstanceNorm is a BatchNorm on a view with all channels in one sample.
    maker = trace.facts[source].maker
    is_one_sample = rank(source.shape) > 2 and source.shape[0] == 1
    is_per_sample = kind == "BatchNorm" and not has_statistics and is_one_sample
    if is_per_sample and maker is not None and maker.name == "view":
        norm.kind = "InstanceNorm"
        norm.axes = _axes(norm.kind, call)
        norm.source = maker.inputs[0]

    running = _constants(call, "running_mean", "running_var")
    if len(running) == 2:
        mean, variance = map(weighted.numbers, running)
        epsilon = weighted.epsilon_of(call)
        norm.stored = Stored(mean, variance, epsilon, named.get("momentum"), set_in_pytorch=True)
        norm.stored_numbers = mean.size + variance.size
        slot = running[0].slot
        if slot is not None:
            counter = trace.slots.get(
                slot.name.removesuffix("running_mean") + "num_batches_tracked"
            )
            norm.stored.batches = int(counter.tensor) if counter else None
            norm.stored = statistics.setdefault(slot.name, norm.stored)
    return norm


def _constants(call: Call, *names: str) -> list[Constant]:
    return [call.named[name] for name in names if isinstance(call.named.get(name), Constant)]


def _axes(kind: str, call: Call) -> tuple[int, ...] | None:
    """The axes that the operator averages over."""
    input_rank = rank(call.inputs[0].shape)
    if kind == "BatchNorm":
        return batch_axes(input_rank)
    if kind == "InstanceNorm":
        return axes_from(2, input_rank)
    if kind == "GroupNorm":
        return axes_from(1, input_rank)
    return axes_from(-len(call.named.get("normalized_shape", ())), input_rank)
