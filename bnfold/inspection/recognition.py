"""List the norms of a graph for `bnfold inspect`, however each of them is spelled.

The graph comes as `Steps`: its operators in running order, each with a framework-neutral word for
what it `does`. A step's `inputs` are only its activations, and its `vectors()` are its constants of
more than one number. `steps.spreads` holds the steps that divide a tensor by its own deviation, or
*spread*. Such a division, or a norm operator, is only the middle of a norm, and this module adds
what stands around it:

    reshape -> InstanceNorm -> reshape back -> * γ -> + β       is one GroupNorm
    (x − mean) / deviation -> * γ -> + β                        is one LayerNorm
"""

from collections.abc import Callable, Hashable, Sequence

from bnfold.core.arrays import Array, varying_axes
from bnfold.core.graph import Shape
from bnfold.core.steps import Does, Is, Step, Steps
from bnfold.inspection.norms import WRITTEN_OUT, Norm, averaged_axes


def find_norms(steps: Steps, read_operator: Callable[[Step], Norm | None]) -> list[Norm]:
    """All norms in running order. `read_operator` describes a step that is a norm operator."""
    norms = []
    for step in steps.all:
        norm = _written_out(steps, step) or read_operator(step)
        if norm is None:
            continue
        # A BatchNorm with stored statistics is complete as one operator. It is `frozen` if it
        # normalises with them, and `is_training` if it updates them.
        if not norm.frozen and not norm.is_training:
            _add_following_steps(steps, norm, step.output)
            _tell_kind_by_gamma(norm, steps.rank(norm.input))
        norm.redundant_bias = _redundant_bias(steps, norm)
        norms.append(norm)
    return norms


def _written_out(steps: Steps, step: Step) -> Norm | None:
    """The norm whose division this step is, if any. L2 normalisation does not count."""
    spread = steps.spreads.get(step)
    if spread is None or spread.is_length:  # a length is a sum of squares, and not their mean
        return None
    norm_input = spread.source
    rank = steps.rank(norm_input) or steps.rank(step.output)
    axes = tuple(sorted(axis % rank if rank else axis for axis in spread.axes))
    norm = Norm(name=step.name, kind="LayerNorm", axes=axes, input=norm_input)
    if not spread.centred:  # no mean is subtracted
        norm.kind = "RMSNorm"
    elif 0 in axes and len(axes) != rank:  # the batch axis is averaged, and some other is not
        norm.kind = "BatchNorm"
    elif rank and rank > 3 and axes in (tuple(range(2, rank)), tuple(range(1, rank - 1))):
        norm.kind = "InstanceNorm"  # the spatial axes, with the channels first or last
    _add_parameters(norm, spread.parameters)
    return norm


def _add_parameters(norm: Norm, arrays: Sequence[Array]) -> None:
    norm.parameters += arrays
    norm.trainable += sum(array.size for array in arrays)


def _add_following_steps(steps: Steps, norm: Norm, value: Hashable) -> None:
    """Add to a norm what follows its result: the reshape that makes it a GroupNorm, γ and β."""
    while after := steps.only_reader(value):
        if after.does is Does.RESHAPE:
            # A reshape is part of the norm only if it undoes one before it: a GroupNorm's grouping,
            # or the flattening by which tf2onnx writes a LayerNorm as a BatchNormalization.
            if not norm.is_flattened and not _make_group_norm(steps, norm, after):
                return
        elif after.does is not Does.COPY:
            added = _gamma_or_beta(steps, after, value)
            # γ must be the first parameter, and β the first or the second.
            most_before = 0 if after.does is Does.MULTIPLY else 1
            if not added or len(norm.parameters) > most_before:
                return
            _add_parameters(norm, added)
            norm.aliases.append(after.name)  # a fold's report may use this name for the norm
        value = after.output


def _gamma_or_beta(steps: Steps, step: Step, value: Hashable) -> Sequence[Array]:
    """The constant vectors that a step multiplies `value` by, or adds to it."""
    if step.does in (Does.MULTIPLY, Does.ADD) and len(step.inputs) == 1:
        return step.vectors()
    if step.does is not Does.ADD or len(step.inputs) != 2:
        return ()
    # Keras writes x * scale + (β - mean * scale). `offset` is the subtraction, which holds β.
    other = step.inputs[1] if step.inputs[0] == value else step.inputs[0]
    offset = steps.producers.get(other)
    if offset is None or len(offset.inputs) != 1:
        return ()
    product = steps.producers.get(offset.inputs[0])
    if product and any(steps.meaning(each).what is Is.MEAN for each in product.inputs):
        return offset.vectors()
    return ()


def _tell_kind_by_gamma(norm: Norm, rank: int | None) -> None:
    """Tell a LayerNorm from an InstanceNorm: a LayerNorm's γ varies along the averaged axes."""
    is_in_doubt = norm.spelling == WRITTEN_OUT and norm.kind in ("LayerNorm", "InstanceNorm")
    if is_in_doubt and rank and norm.axes and norm.parameters:
        varying = {axis % rank for axis in varying_axes(norm.parameters[0])}
        if varying:
            norm.kind = "InstanceNorm" if varying.isdisjoint(norm.axes) else "LayerNorm"


def _make_group_norm(steps: Steps, norm: Norm, ungrouping: Step) -> bool:
    """Make it a GroupNorm if a reshape before it groups channels, and `ungrouping` undoes that."""
    grouping = steps.producers.get(norm.input)
    if grouping is None or grouping.does is not Does.RESHAPE:
        return False
    # PyTorch's exporters give the inner InstanceNormalization a unit scale and no shift.
    neutral = zip(norm.parameters, (1, 0), strict=False)
    is_bare = all((array == value).all() for array, value in neutral)
    if norm.kind not in ("InstanceNorm", "LayerNorm") or not is_bare:
        return False
    outer = steps.shape_of(grouping.inputs[0])  # such as (N, C, H, W)
    inner = steps.shape_of(norm.input)  # such as (N, groups, C / groups * H * W)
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
        return False  # without shapes, only an InstanceNorm between reshapes is evidence enough
    if not norm.groups and norm.parameters:
        norm.groups = norm.parameters[0].size  # the unit scale has one entry for each group
    norm.kind = "GroupNorm"
    norm.spelling = WRITTEN_OUT
    norm.axes = averaged_axes(norm.kind, rank)
    norm.parameters = []
    norm.trainable = 0
    norm.input = grouping.inputs[0]
    return True


def _group_axis(averaged: Sequence[int], inner: Shape, outer: Shape | None) -> int | None:
    """The axis of `inner` that counts groups: besides the batch, the only one not averaged."""
    kept = [axis for axis in range(len(inner)) if axis not in averaged]
    # It cannot be the last axis, since a group's channels lie along an axis after it.
    if len(kept) != 2 or kept[0] != 0 or kept[1] == len(inner) - 1:
        return None
    axis = kept[1]
    if outer and len(outer) > 1:
        groups = inner[axis]
        channels = outer[1] if axis == 1 else outer[-1]  # the channels are first or last
        if isinstance(groups, int) and isinstance(channels, int) and channels % groups:
            return None
    return axis


def _redundant_bias(steps: Steps, norm: Norm) -> str | None:
    """The layer before the norm, if the norm cancels its bias by subtracting a channel's mean."""
    layer = steps.producers.get(norm.input)
    if layer is None or layer.does is not Does.BIASED_LAYER or not steps.only_reader(norm.input):
        return None
    if norm.kind not in ("BatchNorm", "InstanceNorm"):
        return None
    if norm.frozen and not norm.statistics:
        return None  # it does not measure a mean, and none that it stores can be read
    rank = steps.rank(norm.input)
    if not rank or norm.axes is None:
        return None
    bias_axis = layer.axes[0] % rank
    if bias_axis in norm.axes:
        return None  # a bias that varies along an averaged axis is not cancelled by the mean
    return layer.name
