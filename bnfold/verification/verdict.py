"""Turn the comparisons of two models into the `Verification` that the user sees.

ONNX and PyTorch models are both compared in two ways. Each *region*, a part of the model that was
changed, is compared on its own, and these decide the verdict. Then the whole models run, for the
end-to-end error that users expect to see. Some models magnify rounding errors until even an exact
change moves their outputs. So where every region agrees, such *drift* is only reported.

A `Difference` is one compared tensor. Its `error` is a share of the largest value, or None for a
NaN or another shape. It has a `problem` if it fails. `severity` sorts by that, and then by error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bnfold.report.types import TensorError, Verdict, Verification
from bnfold.verification.difference import Difference


@dataclass
class WholeRun:
    """The result of running both models from their inputs to their outputs.

    Attributes:
        outputs: The worst difference of each output. Empty if the models did not run.
        run_count: How many inputs they ran on.
        own_drift: How far rounding moves the original's outputs, as a share of their largest value.
        must_agree: Whether an output over its tolerance fails the verification, as when no region
            covers the change, or the user gave the tolerance.
        notes: Sentences for the report.
    """

    outputs: Sequence[Difference] = ()
    run_count: int = 0
    own_drift: float | None = None
    must_agree: bool = False
    notes: tuple[str, ...] = ()


def conclude(
    regions: Sequence[Difference], whole: WholeRun, why_unchecked: str | None = None
) -> Verification:
    """Build the verdict and its message.

    Args:
        regions: The tensors in which the regions end, in the order in which they are computed.
        whole: The run of the whole models.
        why_unchecked: Why some change could not be checked, with the fix.
    """
    compared = [*regions, *whole.outputs]
    deciding = compared if whole.must_agree else regions
    failed = [tensor for tensor in deciding if tensor.problem]

    verdict: Verdict
    worst = None
    notes = whole.notes
    if failed:
        verdict = "failed"
        worst = failed[0]
        message = f"{'output' if worst.is_output else 'tensor'} '{worst.name}' {worst.problem}"
        if worst.region is not None:
            message = f"the change at '{worst.region}' is at fault: {message}"
    elif why_unchecked:
        verdict = "could-not-check"
        message = why_unchecked
    else:
        verdict = "passed"
        message = _success_message(regions, whole)
        agreed = [tensor for tensor in compared if not tensor.problem]
        worst = max(agreed, key=Difference.severity, default=None)
        if any(tensor.problem for tensor in whole.outputs):
            notes += (_drift_note(whole),)

    # An output that ends a region too is listed once: by the whole run, unless the region failed.
    listed = {tensor.name: tensor for tensor in (*compared, *reversed(failed))}  # the last one wins
    return Verification(
        verdict=verdict,
        message=message,
        worst=_for_report(worst) if worst else None,
        samples=whole.run_count,
        tensors=tuple(map(_for_report, listed.values())),
        notes=notes,
    )


def _for_report(tensor: Difference) -> TensorError:
    return TensorError(
        name=tensor.name,
        error=tensor.error,
        tolerance=tensor.tolerance,
        is_output=tensor.is_output,
        fold=tensor.region,
    )


def _success_message(regions: Sequence[Difference], whole: WholeRun) -> str:
    parts = []
    count = len({tensor.region for tensor in regions})
    if count == 1:
        parts.append("the changed region agrees in every channel")
    elif count == 2:
        parts.append("both changed regions agree in every channel")
    elif count:
        parts.append(f"all {count:,} changed regions agree in every channel")
    elif not whole.must_agree:  # regions were looked for, and there are none
        parts.append("the models have the same operators and weights")

    errors = [tensor.error for tensor in whole.outputs or regions]
    if errors and None not in errors:
        error = max(each for each in errors if each is not None)
        if not whole.outputs:
            parts.append(f"the worst error is {error:.1e}")
        elif error:
            parts.append(f"the outputs differ by at most {error:.1e} of their largest value")
        else:
            parts.append("the outputs are equal")
    return "; ".join(parts)


def _drift_note(whole: WholeRun) -> str:
    output = max(whole.outputs, key=Difference.severity)
    drift = output.problem if output.error is None else f"drifts by {output.error:.1e}"
    note = f"Run as a whole, the output '{output.name}' {drift}."
    if whole.own_drift is not None:
        note += f" Rounding alone moves the original's own outputs by {whole.own_drift:.1e}."
    return note
