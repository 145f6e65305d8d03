"""Print the details that follow the first lines of a result: tables, reasons, findings and notes.

Layers that share a reason are printed together:

    Kept 2 BatchNorms (zero-padding): block1.norm, block2.norm
      For the first, backward: Relu 'relu' is not linear; forward: ...
      Pad by reflection or put the BatchNorm after the layer when you next train.

With `verbose`, every layer and tensor gets a line of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bnfold.report import wording
from bnfold.report.headlines import Tone
from bnfold.report.types import (
    NAMES_SHOWN,
    Finding,
    KeptLayer,
    NormLayer,
    Report,
    TensorError,
    Timing,
    counted,
    some,
)

if TYPE_CHECKING:  # it imports rich, which would slow --help
    from bnfold.report.terminal import Terminal

_NORMS_SHOWN = 10  # more would push the result off the screen


def print_report(terminal: Terminal, report: Report, verbose: bool) -> None:
    """Print a fold's counts and timings, then what stays and why, and last its notes."""
    if report.changed:
        rows = [("", "before", "after")]
        for label, count in wording.counts_of(report).items():
            rows.append((label, f"{count.before:,}", f"{count.after:,}"))
        terminal.table(rows, "<>>")
        if report.merged and report.layers.after > report.layers.before:
            terminal.detail("A merge can split a layer, so that less data is copied or computed.")
    print_timings(terminal, report.timings)
    if verbose:
        _print_changes(terminal, report)
    _print_kept(terminal, "Kept", report.kept, verbose)
    _print_kept(terminal, "Rewrote", report.rewritten, verbose)
    if verbose and report.verification is not None:
        print_errors(terminal, report.verification.tensors)

    if report.notes or report.removed_inputs:
        terminal.print()
    if report.removed_inputs:
        terminal.say("Note", "note", wording.REMOVED_INPUTS)
        if verbose:
            terminal.detail(", ".join(report.removed_inputs))
    for note in report.notes:
        terminal.say("Note", "note", note)


def print_timings(terminal: Terminal, timings: Sequence[Timing]) -> None:
    """Print the latency of both models under each setting of the runtime."""
    if not timings:
        return
    rows = [("Milliseconds", "before", "after", "ratio", "95% interval")]
    for timing in timings:
        low, high = timing.interval
        before = _milliseconds(timing.before_ms)
        after = _milliseconds(timing.after_ms)
        ratio = f"{timing.speedup:.2f}x"
        rows.append((timing.setting, before, after, ratio, f"{low:.2f} to {high:.2f}"))
    terminal.table(rows, "<>>>>")
    if any(timing.verdict == "no measurable change" for timing in timings):
        terminal.detail("Two loads of one model can differ by a few percent too.")
    for reason in dict.fromkeys(timing.reason for timing in timings if timing.reason):
        terminal.say("Inconclusive", "warn", f"{reason}.")


def print_errors(terminal: Terminal, tensors: Sequence[TensorError]) -> None:
    """Print how much each tensor that a verification compared differs between the models."""
    if not tensors:
        return
    rows = [("error", "tolerance", "tensor")]
    for tensor in tensors:
        error = "-" if tensor.error is None else f"{tensor.error:.1e}"
        rows.append((error, f"{tensor.tolerance:.1e}", tensor.name))
    terminal.table(rows, ">><")


def print_findings(terminal: Terminal, findings: Sequence[Finding], verbose: bool) -> None:
    """Print each group of findings: its code, its layers, and its remedy once."""
    for (severity, code, remedy), group in wording.grouped_findings(findings).items():
        tone: Tone = "warn" if severity == "warning" else "note"
        shown = group if verbose else group[:NAMES_SHOWN]
        lines = [f"{finding.layer}: {finding.message}" for finding in shown]
        if len(shown) < len(group):
            lines.append(f"and {len(group) - len(shown):,} more; -v lists each")
        terminal.section(f"{severity} {code}", tone, counted(len(group), "layer"), [*lines, remedy])


def print_norms(terminal: Terminal, norms: Sequence[NormLayer], verbose: bool) -> None:
    """Print what a fold would do with an inspected model's norms, and then a table of them."""
    if not norms:
        return
    groups = defaultdict(list)
    for norm in norms:
        groups[norm.action, norm.reason].append(norm)
    for (action, reason), group in groups.items():
        label = f"Would {action} {counted(len(group), 'layer')}"
        if reason:
            _print_group(terminal, f"{label} ({reason})", "warn", group, verbose)
        elif verbose and action == "fold":
            _print_group(terminal, label, "good", group, verbose)

    shown = norms if verbose else norms[:_NORMS_SHOWN]
    rows = [("kind", "axes", "statistics", "trainable", "stored", "fate", "layer")]
    for norm in shown:
        axes = wording.axes_text(norm)
        counts = f"{norm.trainable:,}", f"{norm.stored:,}"
        rows.append((norm.kind, axes, norm.statistics, *counts, norm.action, norm.name))
    terminal.table(rows, "<<<>><<")
    if len(shown) < len(norms):
        terminal.print(f"and {len(norms) - len(shown):,} more; -v lists each")


def _milliseconds(number: float) -> str:
    """Three digits, but never an exponent for a slow model."""
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def _print_changes(terminal: Terminal, report: Report) -> None:
    folds = []
    for layer in report.folded:
        into = ", ".join(layer.into) or "nothing (it was the identity)"
        folds.append(f"{layer.name}: {layer.method} into {into}")
    if folds:
        terminal.section("Folded", "good", counted(len(folds), "layer"), folds)
    merges = [f"{merge.name}: replaces {', '.join(merge.replaced)}" for merge in report.merged]
    if merges:
        terminal.section("Merged", "good", counted(len(merges), "place"), merges)


def _print_kept(terminal: Terminal, verb: str, layers: Sequence[KeptLayer], verbose: bool) -> None:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.category, layer.reason, layer.hint].append(layer)
    for (category, reason, hint), group in groups.items():
        label = f"{verb} {counted(len(group), *wording.NOUNS[category])} ({reason})"
        _print_group(terminal, label, "warn", group, verbose)
        terminal.detail(hint)


def _print_group(
    terminal: Terminal,
    label: str,
    tone: Tone,
    layers: Sequence[KeptLayer | NormLayer],
    verbose: bool,
) -> None:
    """Print layers that share a reason: each with its detail, or a few names and one detail."""
    if verbose:
        terminal.section(label, tone, "", [f"{layer.name}: {layer.detail}" for layer in layers])
        return
    detail = layers[0].detail.removesuffix(".")
    if any(layer.detail != layers[0].detail for layer in layers):
        detail = f"for the first, {detail}"
    names = some([layer.name for layer in layers])
    terminal.section(label, tone, names, [f"{detail[:1].upper()}{detail[1:]}."])
