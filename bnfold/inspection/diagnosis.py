"""Judge one norm's stored numbers, for the findings of `bnfold inspect`.

A `Norm` holds a layer's `parameters` (γ, then β) and its running `statistics`, or None if it has
none. `statistics.measured` is the mean and variance of its input on the user's data, with a `count`
of zero if no data was given. A norm is `frozen` if it normalises with its running statistics, and
`stored` counts the numbers in its buffers. Each finding has a code, and the remedy for that code.
"""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from bnfold.core.arrays import Array
from bnfold.inspection.norms import Norm, RunningStatistics
from bnfold.report.types import Finding, counted
from bnfold.report.weights import WeightRange

_WARM = 0.01  # statistics are warm once less than this share of their starting value remains
_DEAD_GAMMA = 1e-6
_DEAD_VARIANCE = 1e-5  # as a share of ε
_DEAD_SHARE = 0.9  # with fewer dead channels it is only a note. A healthy ResNet-50 has a third
_FEW_SAMPLES = 8  # fewer samples than this are expected to vary less than the training set
FEWEST_VALUES = 32  # measured statistics from fewer values for each channel are mostly noise

_RECALIBRATE = "measure the statistics again in PyTorch, with bnfold.recalibrate(model, batches)"
REMEDIES = {
    "no-running-statistics": "Train with track_running_stats=True, or use GroupNorm or LayerNorm.",
    "invalid-statistics": "Go back to a sound checkpoint. "
    f"If only the mean or the variance is hit, {_RECALIBRATE}.",
    "never-updated": f"Load the trained weights, buffers included, or {_RECALIBRATE}.",
    "not-warm": f"Train for longer, or {_RECALIBRATE}.",
    "keras-momentum": "In PyTorch, momentum weighs the new batch: write 1 - momentum, "
    "then run bnfold.recalibrate.",
    "dead-channels": "Prune them. "
    "If most are dead, look for too high a learning rate or weight decay.",
    "statistics-drift": "Check that the data is preprocessed as in training. "
    f"If it is, {_RECALIBRATE}.",
    "redundant-bias": "Build the layer with bias=False when you next train. "
    "It learns the same function.",
    "weight-range": "Quantize these weights per channel, or name the BatchNorm in --keep.",
}


def _finding(layer: str, code: str, message: str, is_note: bool = False) -> Finding:
    severity: Literal["warning", "note"] = "note" if is_note else "warning"
    remedy = REMEDIES[code]
    return Finding(code=code, severity=severity, layer=layer, message=message, remedy=remedy)


def diagnose(norm: Norm) -> Iterator[Finding]:
    """What is wrong with a norm, or worth a note."""
    if norm.kind == "BatchNorm" and not norm.frozen and not norm.stored:
        message = (
            "it normalises with each batch's statistics even in eval mode, "
            "so an answer depends on other samples"
        )
        yield _finding(norm.name, "no-running-statistics", message)
    problem = invalid_channels(norm)
    if problem:
        yield _finding(norm.name, "invalid-statistics", problem)
    elif norm.statistics:
        yield from _judge_training(norm.name, norm.statistics)
        yield from _judge_channels(norm, norm.statistics)
    if norm.redundant_bias is not None:
        message = f"it subtracts each channel's mean, so '{norm.redundant_bias}' needs no bias"
        yield _finding(norm.name, "redundant-bias", message, is_note=True)


def diagnose_range(weights: WeightRange) -> Iterator[Finding]:
    """A note if a fold spreads the weights of a layer's channels far apart."""
    # A spread is the widest channel's largest weight, over that of the median channel.
    before = weights.before.spread
    after = weights.after.spread
    if after >= max(8, 2 * before):
        message = (
            f"after the fold its widest channel is {after:.3g} times its median one, "
            f"up from {before:.3g}, which costs the median channel "
            f"{math.log2(after / before):.1f} bits under per-tensor quantization"
        )
        yield _finding(weights.layer, "weight-range", message, is_note=True)


def invalid_channels(norm: Norm) -> str | None:
    """Say what makes the layer's result NaN or infinite whatever its input, if anything does."""
    problems = [(~np.isfinite(x), "a NaN or infinite scale or shift") for x in norm.parameters]
    stored = norm.statistics
    if stored:
        problems += [
            (~np.isfinite(stored.mean), "a NaN or infinite mean"),
            (~np.isfinite(stored.variance), "a NaN or infinite variance"),
            (stored.variance < 0, "a negative variance"),
            ((stored.variance == 0) & (stored.epsilon <= 0), "a zero variance and no epsilon"),
        ]
    found = [f"{what} in {_channels(hit)}" for hit, what in problems if hit.any()]
    return f"it has {'; '.join(found)}" if found else None


def _channels(hit: Array) -> str:
    return f"{np.count_nonzero(hit)} of {hit.size} channels"


def _judge_training(name: str, stored: RunningStatistics) -> Iterator[Finding]:
    """Whether the statistics were updated, for long enough, and at a sensible rate."""
    momentum = stored.momentum or 0  # the weight of each new batch. None skips the momentum checks
    batches = _batches_if_too_few(stored, decay=1 - momentum)
    if not stored.mean.any() and (stored.variance == 1).all():
        message = "its statistics are still mean 0 and variance 1 in every channel"
        yield _finding(name, "never-updated", message)
    elif batches:
        remaining = (1 - momentum) ** batches
        message = (
            f"its statistics are not yet warm: after {counted(batches, 'batch', 'batches')} at "
            f"momentum {momentum:.3g}, {remaining:.0%} of the starting value remains"
        )
        yield _finding(name, "not-warm", message)
    # Keras's usual 0.9 or 0.99 weighs the old value, while PyTorch's momentum weighs the new batch.
    if stored.set_in_pytorch and 0.5 < momentum < 1:
        message = (
            f"its momentum of {momentum:.4g} looks like Keras's convention: "
            f"in PyTorch the last batch alone makes up {momentum:.1%} of the statistics"
        )
        yield _finding(name, "keras-momentum", message)


def _batches_if_too_few(stored: RunningStatistics, decay: float) -> int | None:
    """The number of batches that updated the statistics, if they were too few, or else None.

    A running variance starts at 1, and each batch keeps the share `decay` of it. So after k batches
    decay^k of the starting value remains, and no variance can be lower than that.
    """
    if not 0 < decay < 1:
        return None
    lowest = float(stored.variance.min())
    if stored.batches is not None:  # PyTorch's num_batches_tracked
        # A lower variance shows that the count began after the statistics did, as in fine-tuning.
        remaining = decay**stored.batches
        return stored.batches if remaining > _WARM and lowest >= 0.99 * remaining else None
    # With no stored count, infer it from channels whose input never varied, as their variance is
    # exactly decay^k. To rule out chance, two channels must agree and k must be a whole number.
    on_bound = np.count_nonzero(stored.variance == lowest)
    if not _WARM < lowest < 1 or on_bound < min(2, stored.variance.size):
        return None
    batches = round(math.log(lowest) / math.log(decay))
    return batches if math.isclose(decay**batches, lowest, rel_tol=2e-6) else None


def _judge_channels(norm: Norm, stored: RunningStatistics) -> Iterator[Finding]:
    """Find the dead channels, whose output hardly varies, and compare the others with the data."""
    dead = stored.variance <= _DEAD_VARIANCE * stored.epsilon
    if norm.parameters and norm.parameters[0].size == dead.size:
        dead |= np.abs(norm.parameters[0].astype(np.float64)).ravel() < _DEAD_GAMMA
    if dead.any():
        message = f"{_channels(dead)} give a constant: their input or their scale is all but zero"
        yield _finding(norm.name, "dead-channels", message, is_note=dead.mean() < _DEAD_SHARE)

    measured = stored.measured
    if measured.count < FEWEST_VALUES or dead.all() or not measured.is_finite:
        return
    live = ~dead
    deviation = np.sqrt(stored.variance[live] + stored.epsilon)
    offset = np.abs(measured.mean[live] - stored.mean[live]) / deviation
    ratio = np.sqrt(measured.variance[live] + stored.epsilon) / deviation
    narrowest = 1 / 4 if measured.samples < _FEW_SAMPLES else 1 / 2
    far = (offset > 1) | (ratio > 2) | (ratio < narrowest)
    if far.mean() >= 0.5:
        message = (
            f"the data is far from its stored statistics in {_channels(far)}: in the median, "
            f"the mean is {np.median(offset):.2g} deviations off "
            f"and the deviation is {np.median(ratio):.2g} times the stored one"
        )
        yield _finding(norm.name, "statistics-drift", message)
