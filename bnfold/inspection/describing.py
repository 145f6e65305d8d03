"""Describe each norm that the core recognises: its kind, its axes, and its γ and β."""

from collections.abc import Callable, Hashable, Sequence

from bnfold.core.arrays import Array, varying_axes
from bnfold.core.graph import Shape
from bnfold.core.steps import Does, Is, Step, Steps
from bnfold.inspection.norms import Norm, axes_from
from bnfold.report.types import NormKind

WRITTEN_OUT = "written out"


def find_norms(steps: Steps, read_operator: Callable[[Step], Norm | None]) -> list[Norm]:
    """The written-out norms, and the norm operators, which the adapter reads. In running order."""
    norms = []
    for step in steps.all:
        spread = steps.spreads.get(step)
        is_written_out = spread is not None and not spread.is_length
        norm = _written_out(steps, step) if is_written_out else read_operator(step)
        if norm is None:
            continue
        if not norm.frozen and not norm.is_training:
            _add_following_steps(steps, norm, step.output)
            _settle_by_gamma(norm, steps.rank(norm.source))
        norm.redundant_bias = _redundant_bias(steps, norm)
        norms.append(norm)
    return norms


def _add_following_steps(steps: Steps, norm: Norm, value: Hashable) -> None:
    """Add to a norm what follows its result: the reshape that makes it a GroupNorm, γ and β."""
    while after := steps.only_reader(value):
        if after.does is Does.RESHAPE:
            if not norm.is_flattened and not _make_group_norm(steps, norm, after):
                return
        elif after.does is not Does.COPY:
            added = _parameters(steps, after, value)
            # γ must be the first parameter, and β the first or the second.
            most_before = 0 if after.does is Does.MULTIPLY else 1
            if not added or len(norm.parameters) > most_before:
                return
            norm.parameters = [*norm.parameters, *added]
            norm.aliases = [*norm.aliases, after.name]
            norm.trainable += sum(array.size for array in added)
        value = after.output


def _parameters(steps: Steps, step: Step, value: Hashable) -> Sequence[Array]:
    """The γ or β that a step applies to `value`."""
    if step.does in (Does.MULTIPLY, Does.ADD) and len(step.inputs) == 1:
        return step.vectors()
    if step.does is not Does.ADD or len(step.inputs) != 2:
        return ()
    # Keras writes x * scale + (β - mean * scale).
    other = step.inputs[1] if step.inputs[0] == value else step.inputs[0]
    offset = steps.producers.get(other)
    if offset is None or len(offset.inputs) != 1:
        return ()
    product = steps.producers.get(offset.inputs[0])
    if product and any(steps.meaning(each).what is Is.MEAN for each in product.inputs):
        return offset.vectors()
    return ()


def _written_out(steps: Steps, step: Step) -> Norm:
    spread = steps.spreads[step]
    rank = steps.rank(spread.source) or steps.rank(step.output)
    axes = tuple(sorted(axis % rank if rank else axis for axis in spread.axes))
    kind = _kind(axes, rank, spread.centred)
    norm = Norm(step.name, kind, WRITTEN_OUT, axes, frozen=False, source=spread.source)
    norm.parameters = spread.parameters
    norm.trainable = sum(array.size for array in spread.parameters)
    return norm


def _kind(axes: tuple[int, ...], rank: int | None, centred: bool) -> NormKind:
    if not centred:
        return "RMSNorm"
    if 0 in axes and len(axes) != rank:
        return "BatchNorm"
    spatial = [tuple(range(2, rank)), tuple(range(1, rank - 1))] if rank and rank > 3 else []
    return "InstanceNorm" if axes in spatial else "LayerNorm"


def _settle_by_gamma(norm: Norm, rank: int | None) -> None:
    """Tell a LayerNorm from an InstanceNorm: a LayerNorm's γ varies along the averaged axes."""
    if norm.spelling != WRITTEN_OUT or norm.kind not in ("LayerNorm", "InstanceNorm"):
        return
    if not rank or not norm.axes or not norm.parameters:
        return
    varying = {axis % rank for axis in varying_axes(norm.parameters[0])}
    if varying:
        norm.kind = "InstanceNorm" if varying.isdisjoint(norm.axes) else "LayerNorm"


def _make_group_norm(steps: Steps, norm: Norm, ungrouping: Step) -> bool:
    """Make it a GroupNorm if a reshape before it groups channels, and `ungrouping` undoes that."""
    grouping = steps.producers.get(norm.source)
    if grouping is None or grouping.does is not Does.RESHAPE:
        return False
    # PyTorch's exporters give the inner InstanceNormalization a unit scale and no shift.
    neutral = zip(norm.parameters, (1, 0), strict=False)
    is_bare = all((array == value).all() for array, value in neutral)
    if norm.kind not in ("InstanceNorm", "LayerNorm") or not is_bare:
        return False
    outer = steps.shape_of(grouping.inputs[0])
    inner = steps.shape_of(norm.source)
    rank = len(outer) if outer else steps.rank(ungrouping.output)
    if steps.rank(ungrouping.output) not in (rank, None):
        return False
    if inner and norm.axes:
        axis = _group_axis(norm.axes, inner, outer)
        if axis is None:
            return False
        groups = inner[axis]
        norm.groups = groups if isinstance(groups, int) else None
    elif norm.kind != "InstanceNorm":
        return False
    if not norm.groups and norm.parameters:
        norm.groups = norm.parameters[0].size
    norm.kind = "GroupNorm"
    norm.spelling = WRITTEN_OUT
    norm.axes = axes_from(1, rank)
    norm.parameters = ()
    norm.trainable = 0
    norm.source = grouping.inputs[0]
    return True


def _group_axis(averaged: Sequence[int], inner: Shape, outer: Shape | None) -> int | None:
    """The axis of `inner` that counts groups: besides the batch, the only one not averaged."""
    kept = [axis for axis in range(len(inner)) if axis not in averaged]
    if len(kept) != 2 or kept[0] != 0 or kept[1] == len(inner) - 1:
        return None
    axis = kept[1]
    if outer and len(outer) > 1:
        groups = inner[axis]
        channels = outer[1] if axis == 1 else outer[-1]
        if isinstance(groups, int) and isinstance(channels, int) and channels % groups:
            return None
    return axis


def _redundant_bias(steps: Steps, norm: Norm) -> str | None:
    """The layer before the norm, if the norm cancels its bias by subtracting a channel's mean."""
    layer = steps.producers.get(norm.source)
    if layer is None or layer.does is not Does.BIASED_LAYER or not steps.only_reader(norm.source):
        return None
    if norm.kind not in ("BatchNorm", "InstanceNorm") or (norm.frozen and norm.stored is None):
        return None
    rank = steps.rank(norm.source)
    if not rank or norm.axes is None or layer.axes[0] % rank in norm.axes:
        return None
    return layer.name
