"""Results for a terminal. Whatever comes from a model goes through `plain`, so that it stays text."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bnfold.report.types import (
    NAMES_SHOWN,
    Count,
    Finding,
    KeptLayer,
    Report,
    Timing,
    Verification,
    some,
)

_VERDICTS = {
    "passed": ("Verification passed", "green"),
    "failed": ("Verification FAILED", "red"),
    "could-not-check": ("Could not verify", "yellow"),
}


def plain(text: object, style: str = "") -> Text:
    """Text that is safe to print: never read as markup, and with control characters spelled out."""
    shown = (
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c
        for c in str(text)
    )
    return Text("".join(shown), style)


def say(console: Console, label: str, style: str, text: object) -> None:
    """One unwrapped line, so that it can be searched for and copied."""
    console.print(Text.assemble((label, f"bold {style}"), ": ", plain(text)), soft_wrap=True)


def detail(console: Console, text: object, indent: int = 2, style: str = "") -> None:
    for line in plain(text, style).wrap(console, max(console.width - indent, 1)):
        line.rstrip()  # rich's own indent fills each line with spaces
        console.print(Text(" " * indent) + line)


def table(label: str, *numbers: str) -> Table:
    made = Table(box=None, pad_edge=False)
    for index, header in enumerate((label, *numbers)):
        made.add_column(header, justify="right" if index else "left", overflow="fold")
    return made


def counts_of(report: Report) -> dict[str, Count]:
    counts = {
        "BatchNorm": report.batch_norms,
        "Conv and Linear": report.layers,
        "Operators": report.operators,
    }
    if report.multiplications:
        counts["Multiplications"] = report.multiplications
    return counts


def print_report(console: Console, report: Report, verbose: bool = False) -> None:
    counts = table("", "before", "after")
    for label, count in counts_of(report).items():
        counts.add_row(label, f"{count.before:,}", f"{count.after:,}")
    console.print(counts, "")
    _print_changes(console, report, verbose)
    _print_kept(console, "Kept", report.kept, verbose)
    _print_kept(console, "Rewritten, not folded", report.rewritten, verbose)
    if report.verification is not None:
        print_verification(console, report.verification, verbose)
    print_timings(console, report.timings)
    for note in report.notes:
        say(console, "Note", "cyan", note)
    for warning in report.warnings:
        say(console, "Warning", "yellow", warning)


def _print_changes(console: Console, report: Report, verbose: bool) -> None:
    labels = {
        "batch-norm": "BatchNorm",
        "norm-affine": "norm scale and shift",
        "constant": "constant",
    }
    tally = {
        label: sum(fold.category == category for fold in report.folded)
        for category, label in labels.items()
    }
    say(
        console,
        "Folded",
        "green",
        ", ".join(f"{n} {label}" for label, n in tally.items() if n) or "nothing",
    )
    for fold in report.folded if verbose else ():
        detail(
            console,
            f"{fold.name}: {fold.method} into {', '.join(fold.into) or 'nothing (it was the identity)'}",
        )
    if report.merged:
        places = "1 place" if len(report.merged) == 1 else f"{len(report.merged)} places"
        say(
            console,
            "Merged",
            "green",
            f"linear layers in {places}",
        )
    for merge in report.merged if verbose else ():
        detail(console, f"{merge.name}: replaces {', '.join(merge.replaced)}")
    if names := report.removed_inputs:
        say(
            console,
            "Initializers that are no longer inputs",
            "cyan",
            some(names, None if verbose else NAMES_SHOWN),
        )


def _print_kept(console: Console, label: str, layers: Sequence[KeptLayer], verbose: bool) -> None:
    by_reason = defaultdict(list)
    for layer in layers:
        by_reason[layer.reason].append(layer)
    for reason, group in by_reason.items():
        say(console, f"{label} ({reason})", "yellow", some([layer.name for layer in group]))
        for layer in group if verbose else group[:1]:
            detail(console, f"{layer.name}: {layer.detail}")
        detail(console, group[0].hint, style="dim")


def print_verification(console: Console, verification: Verification, verbose: bool = False) -> None:
    say(console, *_VERDICTS[verification.verdict], verification.message)
    for note in verification.notes:
        detail(console, note, style="dim")
    if verbose and verification.tensors:
        errors = table("tensor", "error", "tolerance")
        for tensor in verification.tensors:
            errors.add_row(
                plain(tensor.name),
                "-" if tensor.error is None else f"{tensor.error:.1e}",
                f"{tensor.tolerance:.1e}",
            )
        console.print(Padding(errors, (0, 0, 0, 2), expand=False))


def print_timings(console: Console, timings: Sequence[Timing]) -> None:
    for timing in timings:
        low, high = timing.interval
        change = f"{timing.before_ms:.3g} -> {timing.after_ms:.3g} ms, {timing.speedup:.2f}x [{low:.2f}, {high:.2f}]"
        say(console, timing.setting, "", f"{change}, {timing.verdict}")
        if timing.reason:
            detail(console, f"No verdict, since {timing.reason}.", style="dim")


def grouped_findings(findings: Sequence[Finding]) -> dict[tuple[str, str, str], list[Finding]]:
    """Group findings by severity, code and remedy."""
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.code, finding.remedy].append(finding)
    return groups


def print_findings(console: Console, findings: Sequence[Finding], verbose: bool = True) -> None:
    """Grouped by code, with each remedy once."""
    for (severity, code, remedy), group in grouped_findings(findings).items():
        colour = "yellow" if severity == "warning" else "cyan"
        shown = group if verbose else group[:NAMES_SHOWN]
        for finding in shown:
            say(console, f"{severity} {code}", colour, f"{finding.layer}: {finding.message}")
        if len(shown) < len(group):
            detail(console, f"and {len(group) - len(shown)} more; -v lists each")
        detail(console, remedy, style="dim")
