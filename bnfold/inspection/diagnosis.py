"""The rules that judge a norm. docs/inspect.md has an entry for each code."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from bnfold.core.arrays import Array
from bnfold.inspection.norms import Norm, Stored
from bnfold.report.types import Finding, counted
from bnfold.report.weights import WeightRange

WARM = 0.01
"""Statistics count as warm once less than this share of their starting value remains."""
KERAS_MOMENTUM = 0.5
DEAD_SHARE = 0.9
"""The share of dead channels that earns a warning. A healthy ResNet-50 reaches a third."""
_DEAD_SCALE = 1e-6
_DEAD_VARIANCE = 1e-5
"""A channel is dead if its variance is under this share of ε."""
DRIFTED_SHARE = 0.5
DRIFT_DEVIATIONS = 1.0
DRIFT_FACTOR = 2.0
FEW_SAMPLES = 8
"""Fewer samples than this vary less, so their spread must be twice as narrow to count as drift."""
FEWEST_VALUES = 32
"""The fewest values for each channel to compare with. Fewer give mostly noise."""
WIDE_SPREAD = 8
WIDENED_BY = 2

_RECALIBRATE = "measure the statistics again in PyTorch, with bnfold.recalibrate(model, batches)"
_REMEDIES = {
    "no-running-statistics": "Train with track_running_stats=True, or use GroupNorm or LayerNorm.",
    "invalid-statistics": (
        f"Go back to a sound checkpoint. If only the mean or the variance is hit, {_RECALIBRATE}."
    ),
    "never-updated": f"Load the trained weights, buffers included, or {_RECALIBRATE}.",
    "not-warm": f"Train for longer, or {_RECALIBRATE}.",
    "keras-momentum": (
        "In PyTorch, momentum weighs the new batch: write 1 - momentum, "
        "then run bnfold.recalibrate."
    ),
    "dead-channels": (
        "Prune them. If most are dead, look for too high a learning rate or weight decay."
    ),
    "statistics-drift": (
        f"Check that the data is preprocessed as in training. If it is, {_RECALIBRATE}."
    ),
    "redundant-bias": (
        "Build the layer with bias=False when you next train. It learns the same function."
    ),
    "weight-range": "Quantize these weights per channel, or name the BatchNorm in --keep.",
}

_Problem = tuple[str, Literal["warning", "note"], str]


def diagnose(norm: Norm) -> list[Finding]:
    """What is wrong with a norm, or worth a note."""
    return [_finding(norm.name, *problem) for problem in _problems(norm)]


def diagnose_range(weights: WeightRange) -> list[Finding]:
    """A note if a fold spreads the weights of a layer's channels far apart."""
    before = weights.before.spread
    after = weights.after.spread
    if after < max(WIDE_SPREAD, WIDENED_BY * before):
        return []
    message = (
        f"after the fold its widest channel is {after:.3g} times its median one, "
        f"up from {before:.3g}, which costs the median channel "
        f"{math.log2(after / before):.1f} bits under per-tensor quantization"
    )
    return [_finding(weights.layer, "weight-range", "note", message)]


def _finding(layer: str, code: str, severity: Literal["warning", "note"], message: str) -> Finding:
    return Finding(
        code=code, severity=severity, layer=layer, message=message, remedy=_REMEDIES[code]
    )


def invalid_channels(norm: Norm) -> str | None:
    """What makes the layer's result NaN or infinite, whatever its input."""
    stored = norm.stored
    named = [("scale or shift", array) for array in norm.parameters]
    if stored:
        named += [("mean", stored.mean), ("variance", stored.variance)]
    problems = [(~np.isfinite(array), f"a NaN or infinite {part}") for part, array in named]
    if stored:
        problems.append((stored.variance < 0, "a negative variance"))
        divides_by_zero = (stored.variance == 0) & (stored.epsilon <= 0)
        problems.append((divides_by_zero, "a zero variance and no epsilon"))
    return "; ".join(f"{what} in {_channels(hit)}" for hit, what in problems if hit.any()) or None


def _channels(hit: Array) -> str:
    return f"{np.count_nonzero(hit)} of {hit.size} channels"


def _problems(norm: Norm) -> Iterator[_Problem]:
    if norm.kind == "BatchNorm" and not norm.frozen and not norm.stored_numbers:
        message = (
            "it normalises with each batch's statistics even in eval mode, "
            "so an answer depends on other samples"
        )
        yield "no-running-statistics", "warning", message
    problem = invalid_channels(norm)
    if problem:
        yield "invalid-statistics", "warning", f"it has {problem}"
    elif norm.stored is not None:
        yield from _judge_training(norm.stored)
        yield from _judge_channels(norm, norm.stored)
    if norm.redundant_bias is not None:
        message = f"it subtracts each channel's mean, so '{norm.redundant_bias}' needs no bias"
        yield "redundant-bias", "note", message


def _judge_training(stored: Stored) -> Iterator[_Problem]:
    """Whether the statistics were updated, for long enough, and at a sensible rate."""
    momentum = stored.momentum or 0
    batches = _batches_if_cold(stored)
    if not stored.mean.any() and (stored.variance == 1).all():
        message = "its statistics are still mean 0 and variance 1 in every channel"
        yield "never-updated", "warning", message
    elif batches:
        remaining = (1 - momentum) ** batches
        message = (
            f"its statistics are not yet warm: after {counted(batches, 'batch', 'batches')} at "
            f"momentum {momentum:.3g}, {remaining:.0%} of the starting value remains"
        )
        yield "not-warm", "warning", message
    if stored.set_in_pytorch and KERAS_MOMENTUM < momentum < 1:
        message = (
            f"its momentum of {momentum:.4g} looks like Keras's convention: "
            f"in PyTorch the last batch alone makes up {momentum:.1%} of the statistics"
        )
        yield "keras-momentum", "warning", message


def _judge_channels(norm: Norm, stored: Stored) -> Iterator[_Problem]:
    dead = _dead(norm, stored)
    if dead.any():
        severity: Literal["warning", "note"] = "warning" if dead.mean() >= DEAD_SHARE else "note"
        message = f"{_channels(dead)} give a constant: their input or their scale is all but zero"
        yield "dead-channels", severity, message
    drift = _drift(stored, ~dead)
    if drift:
        yield "statistics-drift", "warning", drift


def _batches_if_cold(stored: Stored) -> int | None:
    """The number of batches seen, if too few. After k, a variance is at least (1 - momentum)^k."""
    if stored.momentum is None or not 0 < stored.momentum < 1:
        return None
    decay = 1 - stored.momentum
    lowest = float(stored.variance.min())
    if stored.batches is not None:
        # A lower variance shows that the count began after the statistics did, as in fine-tuning.
        remaining = decay**stored.batches
        return stored.batches if remaining > WARM and lowest >= 0.99 * remaining else None
    # With no stored count, infer it from channels whose input never varied: they lie on that bound.
    on_bound = np.count_nonzero(stored.variance == lowest)
    if not WARM < lowest < 1 or on_bound < min(2, stored.variance.size):
        return None
    batches = round(math.log(lowest) / math.log(decay))
    return batches if math.isclose(decay**batches, lowest, rel_tol=2e-6) else None


def _dead(norm: Norm, stored: Stored) -> Array:
    """Channels whose output varies by next to nothing on the data that they were trained on."""
    has_gamma = bool(norm.parameters) and norm.parameters[0].size == stored.variance.size
    gamma = np.abs(norm.parameters[0].astype(np.float64)).ravel() if has_gamma else 1.0
    dead: Array = (gamma < _DEAD_SCALE) | (stored.variance <= _DEAD_VARIANCE * stored.epsilon)
    return dead


def _drift(stored: Stored, live: Array) -> str | None:
    """How far the user's data is from the stored statistics of the live channels, if far."""
    measured = stored.measured
    if measured.count < FEWEST_VALUES or not live.any() or not measured.is_finite:
        return None
    deviation = np.sqrt(stored.variance[live] + stored.epsilon)
    offset = np.abs(measured.mean[live] - stored.mean[live]) / deviation
    ratio = np.sqrt(measured.variance[live] + stored.epsilon) / deviation
    narrowest = 1 / DRIFT_FACTOR / (2 if measured.samples < FEW_SAMPLES else 1)
    far = (offset > DRIFT_DEVIATIONS) | (ratio > DRIFT_FACTOR) | (ratio < narrowest)
    if far.mean() < DRIFTED_SHARE:
        return None
    return (
        f"the data is far from its stored statistics in {_channels(far)}: in the median, "
        f"the mean is {np.median(offset):.2g} deviations off "
        f"and the deviation is {np.median(ratio):.2g} times the stored one"
    )
