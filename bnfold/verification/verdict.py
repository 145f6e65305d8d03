"""Reach a verdict from the checks of the changed regions, and from one run of the whole models.

The regions decide. The whole run gives the figure that users expect, but some models magnify a last
bit until they differ from themselves. So where every region agrees, drift is only reported.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bnfold.report.types import TensorError, Verdict, Verification
from bnfold.verification.difference import Difference


@dataclass(frozen=True)
class Compared:
    """A tensor that both models computed.

    Attributes:
        name: The tensor's name.
        difference: How far apart the models are in it.
        region: The name of the changed region or block that ends in it. None for the whole run.
        is_output: Whether the model returns it.
    """

    name: str
    difference: Difference
    region: str | None = None
    is_output: bool = False


@dataclass(frozen=True)
class WholeRun:
    """The result of running both models from their inputs to their outputs.

    Attributes:
        outputs: Each output, with its worst difference. Empty if the models did not run.
        samples: How many inputs they ran on.
        own_drift: How far rounding moves the original's outputs, as a share of their largest value.
            It need only be measured if an output is over its tolerance.
        must_agree: Whether an output over its tolerance fails the verification. Set it where
            the regions do not cover every change, or the user gave the tolerance.
    """

    outputs: Sequence[Compared] = ()
    samples: int = 0
    own_drift: float | None = None
    must_agree: bool = False


def conclude(
    regions: Sequence[Compared],
    whole: WholeRun,
    unchecked: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Verification:
    """Build the verdict and its message.

    Args:
        regions: The tensors in which the changed regions end, in the order they are computed.
        whole: The run of the whole models.
        unchecked: Why some change could not be checked, with the fix. Any of these gives the
            verdict "could-not-check", unless something failed.
        notes: Sentences for the report.
    """
    compared = [*regions, *whole.outputs]
    deciding = compared if whole.must_agree else regions
    failed = [tensor for tensor in deciding if tensor.difference.problem]
    agreed = [tensor for tensor in compared if not tensor.difference.problem]
    drifted = [tensor for tensor in whole.outputs if tensor.difference.problem]

    # An output that ends a region too is listed once: by the whole run, unless the region failed.
    listed = {tensor.name: tensor for tensor in compared}
    listed.update((tensor.name, tensor) for tensor in reversed(failed))

    verdict: Verdict
    worst = None
    if failed:
        verdict = "failed"
        message = _failure_message(failed[0])
        worst = _record(failed[0])
    elif unchecked:
        verdict = "could-not-check"
        message = unchecked[0]
    else:
        verdict = "passed"
        message = _success_message(regions, whole)
        if agreed:
            worst = _record(max(agreed, key=_error))
        if drifted:
            notes = [*notes, _drift_note(max(drifted, key=_error), whole.own_drift)]
    return Verification(
        verdict=verdict,
        message=message,
        worst=worst,
        samples=whole.samples,
        tensors=tuple(map(_record, listed.values())),
        notes=tuple(notes),
    )


def _error(tensor: Compared) -> float:
    if tensor.difference.error is None:
        return float("inf")
    return tensor.difference.error


def _record(tensor: Compared) -> TensorError:
    return TensorError(
        name=tensor.name,
        error=tensor.difference.error,
        tolerance=tensor.difference.tolerance,
        is_output=tensor.is_output,
        fold=tensor.region,
    )


def _failure_message(tensor: Compared) -> str:
    kind = "output" if tensor.is_output else "tensor"
    message = f"{kind} '{tensor.name}' {tensor.difference.problem}"
    if tensor.region is None:
        return message
    return f"the change at '{tensor.region}' is at fault: {message}"


def _success_message(regions: Sequence[Compared], whole: WholeRun) -> str:
    parts = []
    count = len({tensor.region for tensor in regions})
    if count == 1:
        parts.append("the changed region agrees in every channel")
    elif count == 2:
        parts.append("both changed regions agree in every channel")
    elif count:
        parts.append(f"all {count:,} changed regions agree in every channel")
    elif not whole.must_agree:
        parts.append("the models have the same operators and weights")

    if whole.outputs:
        error = max(map(_error, whole.outputs))
        if error == 0:
            parts.append("the outputs are equal")
        elif error < float("inf"):
            parts.append(f"the outputs differ by at most {error:.1e} of their largest value")
    elif regions:
        parts.append(f"the worst error is {max(map(_error, regions)):.1e}")
    return "; ".join(parts)


def _drift_note(output: Compared, own_drift: float | None) -> str:
    drift = output.difference.problem
    if output.difference.error is not None:
        drift = f"drifts by {output.difference.error:.1e}"
    note = f"Run as a whole, the output '{output.name}' {drift}."
    if own_drift is not None:
        note += f" Rounding alone moves the original's own outputs by {own_drift:.1e}."
    return note
