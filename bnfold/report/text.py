"""Print a fold, a verification or a timing: first the result, then the details.

Changed:   folded 5 of 6 BatchNorms; made 1 merge of linear layers
Verified:  all 4 changed regions agree in every channel; ...
Speed:     1.18x faster in ONNX Runtime, optimiser on, one thread
Wrote:     folded.onnx
"""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console

from bnfold.report import wording
from bnfold.report.terminal import detail, headline, print_findings, say, table
from bnfold.report.types import Finding, KeptLayer, Report, Timing, Verification, counted, some

_VERDICTS = {
    "passed": ("Verified", "green"),
    "failed": ("FAILED", "red"),
    "could-not-check": ("Unchecked", "yellow"),
}


def print_fold(
    console: Console,
    report: Report | None,
    refusals: Sequence[Finding],
    written: Sequence[str],
    saves_model: bool,
    verbose: bool,
) -> None:
    """Print what `bnfold fold` did.

    Args:
        console: Where to print.
        report: The fold's report, or None if training mode stopped the fold.
        refusals: The layers in training mode, or the BatchNorms that --strict does not allow.
        written: The files that were written.
        saves_model: Whether the user named an output for the model.
        verbose: Whether to list every layer and tensor.
    """
    if report is None:
        layers = counted(len(refusals), "layer is", "layers are")
        headline(console, "Refused", "red", f"{layers} in training mode")
        _print_written(console, written)
        print_findings(console, refusals, verbose)
        return

    _print_result(console, report)
    if refusals:
        left = counted(len(refusals), "BatchNorm stays", "BatchNorms stay")
        headline(console, "Refused", "red", f"{left}, and --strict allows none")
    _print_written(console, written)
    failed = report.verification is not None and not report.verification
    if refusals:
        for remedy in dict.fromkeys(refusal.remedy for refusal in refusals):
            headline(console, "Next", "cyan", remedy)
    elif not report.changed:
        headline(console, "Next", "cyan", wording.next_step(report))
    elif not saves_model and not failed:
        headline(console, "Next", "cyan", "Give -o OUT to save the result.")
    for warning in report.warnings:
        headline(console, "Warning", "yellow", warning)
    _print_details(console, report, verbose)


def print_verification(console: Console, verification: Verification, verbose: bool) -> None:
    """Print what `bnfold verify` found."""
    _print_verdict(console, verification)
    if verbose:
        _print_errors(console, verification)


def print_timings(console: Console, timings: Sequence[Timing]) -> None:
    """Print what `bnfold bench` measured."""
    _print_speed(console, timings)
    _print_times(console, timings)


def _print_result(console: Console, report: Report) -> None:
    if not report.changed:
        headline(console, "Unchanged", "yellow", wording.why_unchanged(report))
        return
    headline(console, "Changed", "green", wording.changes(report))
    if report.verification is None:
        headline(console, "Unchecked", "yellow", "--no-verify skips verification and timing")
    else:
        _print_verdict(console, report.verification)
    _print_speed(console, report.timings)


def _print_written(console: Console, written: Sequence[str]) -> None:
    if written:
        headline(console, "Wrote", "green", wording.listed(written))
    else:
        headline(console, "Wrote", "", "nothing")


def _print_verdict(console: Console, verification: Verification) -> None:
    label, colour = _VERDICTS[verification.verdict]
    headline(console, label, colour, verification.message)
    for note in verification.notes:
        headline(console, "", "", note)


def _print_speed(console: Console, timings: Sequence[Timing]) -> None:
    for index, timing in enumerate(timings):
        label = "Speed" if index == 0 else ""
        colour = {"faster": "green", "slower": "red"}.get(timing.verdict, "")
        headline(console, label, colour, f"{wording.speed(timing)} in {timing.setting}")


def _print_details(console: Console, report: Report, verbose: bool) -> None:
    if report.changed:
        rows = [("", "before", "after")]
        for label, count in wording.counts_of(report).items():
            rows.append((label, f"{count.before:,}", f"{count.after:,}"))
        table(console, rows, "<>>")
    _print_times(console, report.timings)
    if verbose:
        _print_changes(console, report)
    _print_kept(console, "Kept", report.kept, verbose)
    _print_kept(console, "Rewrote", report.rewritten, verbose)
    if verbose and report.verification is not None:
        _print_errors(console, report.verification)

    if report.notes or report.removed_inputs:
        console.print()
    if report.removed_inputs:
        say(console, "Note", "cyan", wording.REMOVED_INPUTS)
        if verbose:
            detail(console, ", ".join(report.removed_inputs))
    for note in report.notes:
        say(console, "Note", "cyan", note)


def _print_times(console: Console, timings: Sequence[Timing]) -> None:
    if not timings:
        return
    rows = [("Milliseconds", "before", "after", "ratio", "95% interval")]
    for timing in timings:
        low, high = timing.interval
        before = _milliseconds(timing.before_ms)
        after = _milliseconds(timing.after_ms)
        ratio = f"{timing.speedup:.2f}x"
        rows.append((timing.setting, before, after, ratio, f"{low:.2f} to {high:.2f}"))
    table(console, rows, "<>>>>")
    for reason in dict.fromkeys(timing.reason for timing in timings if timing.reason):
        say(console, "Inconclusive", "yellow", f"{reason}.")


def _milliseconds(number: float) -> str:
    """Three digits, but never an exponent for a slow model."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def _print_changes(console: Console, report: Report) -> None:
    if report.folded:
        console.print()
        say(console, "Folded", "green", counted(len(report.folded), "layer"))
    for layer in report.folded:
        into = ", ".join(layer.into) or "nothing (it was the identity)"
        detail(console, f"{layer.name}: {layer.method} into {into}")
    if report.merged:
        console.print()
        say(console, "Merged", "green", counted(len(report.merged), "place"))
    for merge in report.merged:
        detail(console, f"{merge.name}: replaces {', '.join(merge.replaced)}")


def _print_kept(console: Console, verb: str, layers: Sequence[KeptLayer], verbose: bool) -> None:
    """Print the layers that share a reason together, each name once."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.category, layer.reason, layer.hint].append(layer)
    for (category, reason, hint), group in groups.items():
        label = f"{verb} {counted(len(group), *wording.NOUNS[category])} ({reason})"
        console.print()
        if verbose:
            say(console, label, "yellow", "")
            for layer in group:
                detail(console, f"{layer.name}: {layer.detail}")
        else:
            say(console, label, "yellow", some([layer.name for layer in group]))
            detail(console, wording.first_detail([layer.detail for layer in group]))
        detail(console, hint)


def _print_errors(console: Console, verification: Verification) -> None:
    if not verification.tensors:
        return
    rows = [("error", "tolerance", "tensor")]
    for tensor in verification.tensors:
        error = "-" if tensor.error is None else f"{tensor.error:.1e}"
        rows.append((error, f"{tensor.tolerance:.1e}", tensor.name))
    table(console, rows, ">><")
