"""The first lines of every result: what changed, whether it is verified, its speed, the files.

    Changed:   folded 5 of 6 BatchNorms; made 1 merge of linear layers
    Verified:  all 4 changed regions agree in every channel; ...
    Speed:     1.18x faster in ONNX Runtime, optimiser on, one thread
    Wrote:     folded.onnx

Each function takes one of the public result types and returns such lines as data. The terminal
and the web page both show them, so the two cannot disagree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bnfold.report.types import Finding, Inspection, Report, Timing, Verification, counted
from bnfold.report.wording import NOUNS, listed

Tone = Literal["bad", "warn", "good", "note", "plain"]
"""How a line is coloured. The most serious comes first."""


class Headline(NamedTuple):
    """One line. An empty label continues the line above."""

    label: str
    tone: Tone
    text: str


def of_fold(
    report: Report | None, refusals: Sequence[Finding], written: Sequence[str], has_output: bool
) -> Iterator[Headline]:
    """The result of `bnfold fold`.

    Args:
        report: The fold's report, or None if training mode stopped the fold.
        refusals: The layers in training mode, or the BatchNorms that --strict does not allow.
        written: The files that were written.
        has_output: Whether the user named a file for the folded model.
    """
    wrote = Headline("Wrote", "plain", "nothing")
    if written:
        wrote = Headline("Wrote", "good", listed(written))
    if report is None:
        layers = counted(len(refusals), "layer is", "layers are")
        yield Headline("Refused", "bad", f"{layers} in training mode")
        yield wrote
        return

    if not report.changed:
        yield Headline("Unchanged", "warn", _why_unchanged(report))
    else:
        yield Headline("Changed", "good", _changes(report))
        if report.verification is None:
            yield Headline("Unchecked", "warn", "--no-verify skips verification and timing")
        else:
            yield from of_verification(report.verification)
        yield from of_timings(report.timings)
    if refusals:
        left = counted(len(refusals), "BatchNorm stays", "BatchNorms stay")
        yield Headline("Refused", "bad", f"{left}, and --strict allows none")
    yield wrote

    failed = report.verification is not None and not report.verification
    if refusals:
        for remedy in dict.fromkeys(refusal.remedy for refusal in refusals):
            yield Headline("Next", "note", remedy)
    elif not report.changed:
        yield Headline("Next", "note", _next_step_if_unchanged(report))
    elif not has_output and not failed:
        yield Headline("Next", "note", "Give -o OUT to save the result.")
    for warning in report.warnings:
        yield Headline("Warning", "warn", warning)


def of_verification(verification: Verification) -> Iterator[Headline]:
    """The result of `bnfold verify`."""
    if verification.verdict == "passed":
        yield Headline("Verified", "good", verification.message)
    elif verification.verdict == "failed":
        yield Headline("FAILED", "bad", verification.message)
    else:
        yield Headline("Unchecked", "warn", verification.message)
    for note in verification.notes:
        yield Headline("", "plain", note)


def of_timings(timings: Sequence[Timing]) -> Iterator[Headline]:
    """The result of `bnfold bench`: a line for each setting of the runtime."""
    label = "Speed"
    for timing in timings:
        if timing.verdict == "faster":
            yield Headline(label, "good", f"{timing.speedup:.2f}x faster in {timing.setting}")
        elif timing.verdict == "slower":
            yield Headline(label, "warn", f"slower ({timing.speedup:.2f}x) in {timing.setting}")
        else:
            yield Headline(label, "plain", f"{timing.verdict} in {timing.setting}")
        label = ""


def of_findings(model: str, inspection: Inspection) -> Iterator[Headline]:
    """The norms of a model and how many findings they have. `inspect --quiet` shows only these."""
    kinds = Counter(layer.kind for layer in inspection.layers)
    norms = listed([counted(count, kind) for kind, count in kinds.items()])
    tone: Tone = "good"
    found = ["no warning"]
    if inspection.warnings:
        tone = "warn"
        found = [counted(len(inspection.warnings), "warning")]
    notes = len(inspection.findings) - len(inspection.warnings)
    if notes:
        found.append(counted(notes, "note"))
    yield Headline("Inspected", tone, f"{model}, with {norms or 'no normalisation layer'}")
    yield Headline("Found", tone, listed(found))


def of_inspection(
    model: str, inspection: Inspection, page: Path | None = None
) -> Iterator[Headline]:
    """The result of `bnfold inspect`. `page` is the web page, if one was written."""
    yield from of_findings(model, inspection)
    actions = Counter(layer.action for layer in inspection.layers)
    if "unknown" in actions:
        advice = "unknown without an example input. Give --input-shape or --inputs"
        yield Headline("Fold", "plain", advice)
    elif actions:
        phrases = [f"{action} {count:,}" for action, count in actions.items()]
        yield Headline("Fold", "plain", f"would {listed(phrases)}")
    if page:
        yield Headline("Wrote", "good", str(page))
    for note in inspection.notes:
        yield Headline("Note", "note", note)


def _changes(report: Report) -> str:
    """Everything that a fold changed, as in "folded 5 of 6 BatchNorms; made 1 merge"."""
    counts = Counter(layer.category for layer in report.folded)
    folded = []
    for category, nouns in NOUNS.items():
        count = counts[category]
        if category == "batch-norm" and 0 < count < report.batch_norms.before:
            folded.append(f"{count:,} of {counted(report.batch_norms.before, *nouns)}")
        elif count:
            folded.append(counted(count, *nouns))

    phrases = []
    if folded:
        phrases.append(f"folded {listed(folded)}")
    if report.merged:
        phrases.append(f"made {counted(len(report.merged), 'merge')} of linear layers")
    if report.rewritten:
        phrases.append(f"rewrote {counted(len(report.rewritten), 'BatchNorm')} as other operators")
    phrases += report.other_changes
    if report.removed_inputs:
        inputs = counted(len(report.removed_inputs), "weight input")
        phrases.append(f"made {inputs} constant")
    return "; ".join(phrases) or "only what the notes say"


def _why_unchanged(report: Report) -> str:
    count = report.batch_norms.after
    if count == 0:
        return "the model has no BatchNorm, and nothing else was folded or merged"
    if count == 1:
        return "its only BatchNorm stays, and nothing else was folded or merged"
    return f"its {count:,} BatchNorms stay, and nothing else was folded or merged"


def _next_step_if_unchanged(report: Report) -> str:
    if any(layer.rewritable for layer in report.kept):
        return "Use it as it is, or give --leftover if the target cannot run a BatchNorm."
    if report.batch_norms.after:
        return "Use it as it is, or follow the advice for each reason below."
    if any("--" in note for note in report.notes):
        return "Use it as it is, or try an option that the notes below name."
    return "Use it as it is. Exporters often fold BatchNorm themselves."
