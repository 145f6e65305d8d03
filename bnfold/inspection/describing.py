"""Describe each norm that the core recognises: its kind, its axes, and its γ and β."""

from collections.abc import Callable, Hashable, Sequence

from bnfold.core.arrays import Array, varying_axes
from bnfold.core.steps import Does, Is, Meaning, Step, Steps
from bnfold.inspection.norms import Norm, axes_from
from bnfold.report.types import NormKind

WRITTEN_OUT = "written out"


def find_norms(steps: Steps, read_operator: Callable[[Step], Norm | None]) -> list[Norm]:
    """Both the norm operators, which the adapter reads, and the written-out norms, in running order."""
    norms = []
    for step in steps.all:
        spread = steps.spreads.get(step)
        norm = (
            _written_out(steps, step, spread)
            if spread and not spread.is_length
            else read_operator(step)
        )
        if norm is not None:
            if not norm.frozen and not norm.is_training:
                _complete(steps, norm, step)
            norm.redundant_bias = _redundant_bias(steps, norm)
            norms.append(norm)
    return norms


def _complete(steps: Steps, norm: Norm, step: Step) -> None:
    """Add to a norm what follows it: the reshape that makes it a GroupNorm, and its γ and β."""
    value = step.output
    while (after := steps.only_reader(value)) is not None:
        if after.does is Does.RESHAPE:
            if not norm.is_flattened and not _ungroup(steps, norm, after):
                break
        elif after.does is not Does.COPY:
            added = _parameters(steps, after, value)
            room = 0 if after.does is Does.MULTIPLY else 1
            if not added or len(norm.parameters) > room:
                break
            norm.parameters, norm.aliases = [*norm.parameters, *added], [*norm.aliases, after.name]
            norm.trainable += sum(array.size for array in added)
        value = after.output
    if (
        norm.spelling == WRITTEN_OUT
        and norm.kind in ("LayerNorm", "InstanceNorm")
        and norm.parameters
    ):
        _settle_by_gamma(norm, steps.rank(norm.source))


def _parameters(steps: Steps, step: Step, value: Hashable) -> Sequence[Array]:
    if step.does is Does.ADD and len(step.inputs) == 2:
        # Keras writes x * scale + (β - mean * scale).
        offset = steps.producers.get(step.inputs[step.inputs[0] == value])
        scaled = (
            steps.producers.get(offset.inputs[0]) if offset and len(offset.inputs) == 1 else None
        )
        is_offset = scaled is not None and any(
            steps.meaning(each).what is Is.MEAN for each in scaled.inputs
        )
        return offset.vectors() if offset and is_offset else ()
    return (
        step.vectors() if step.does in (Does.MULTIPLY, Does.ADD) and len(step.inputs) == 1 else ()
    )


def _written_out(steps: Steps, step: Step, spread: Meaning) -> Norm:
    rank = steps.rank(spread.source) or steps.rank(step.output)
    axes = tuple(sorted(axis % rank if rank else axis for axis in spread.axes))
    norm = Norm(
        step.name,
        _kind(axes, rank, spread.centred),
        WRITTEN_OUT,
        axes,
        frozen=False,
        source=spread.source,
    )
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
    if (
        rank
        and norm.axes
        and (varying := {axis % rank for axis in varying_axes(norm.parameters[0])})
    ):
        norm.kind = "InstanceNorm" if varying.isdisjoint(norm.axes) else "LayerNorm"


def _ungroup(steps: Steps, norm: Norm, back: Step) -> bool:
    """Make it a GroupNorm if it runs between a reshape that makes groups of channels and one that undoes it."""
    grouping = steps.producers.get(norm.source)
    if (
        norm.kind not in ("InstanceNorm", "LayerNorm")
        or grouping is None
        or grouping.does is not Does.RESHAPE
    ):
        return False
    outer, inner = steps.shape_of(grouping.inputs[0]), steps.shape_of(norm.source)
    rank = len(outer) if outer else steps.rank(back.output)
    # PyTorch's exporters give the inner InstanceNormalization a unit scale and no shift.
    is_bare = all(
        (array == value).all() for array, value in zip(norm.parameters, (1, 0), strict=False)
    )
    if not is_bare or steps.rank(back.output) not in (rank, None):
        return False
    if inner and norm.axes:
        kept = [axis for axis in range(len(inner)) if axis not in norm.axes]
        if len(kept) != 2 or kept[0] != 0 or kept[1] == len(inner) - 1:
            return False
        groups, channels = (
            inner[kept[1]],
            outer[1 if kept[1] == 1 else -1] if outer and len(outer) > 1 else None,
        )
        if isinstance(groups, int) and isinstance(channels, int) and channels % groups:
            return False
        norm.groups = groups if isinstance(groups, int) else None
    elif norm.kind != "InstanceNorm":
        return False
    norm.groups = norm.groups or (norm.parameters[0].size if norm.parameters else None)
    norm.kind, norm.spelling, norm.axes = "GroupNorm", WRITTEN_OUT, axes_from(1, rank)
    norm.parameters, norm.trainable, norm.source = (), 0, grouping.inputs[0]
    return True


def _redundant_bias(steps: Steps, norm: Norm) -> str | None:
    """The layer before the norm, if the norm cancels its bias by subtracting each channel's mean."""
    layer, rank = steps.producers.get(norm.source), steps.rank(norm.source)
    if (
        norm.kind not in ("BatchNorm", "InstanceNorm")
        or layer is None
        or layer.does is not Does.BIASED_LAYER
    ):
        return None
    if not rank or norm.axes is None or (norm.frozen and norm.stored is None):
        return None
    axis = layer.axes[0] % rank
    is_private = steps.only_reader(norm.source) is not None
    return layer.name if is_private and axis not in norm.axes else None
