"""Print an inspection: first the result, then the findings, the reasons and the layers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from bnfold.report import wording
from bnfold.report.terminal import detail, headline, print_findings, say, table
from bnfold.report.types import Inspection, NormLayer, counted, some

_ROWS_SHOWN = 10  # more would push the result off the screen


def print_inspection(
    console: Console, model: str, inspection: Inspection, written: Path | None, verbose: bool
) -> None:
    """Print all of an inspection. `written` is its web page, if there is one."""
    _print_result(console, model, inspection)
    if inspection.layers:
        headline(console, "Fold", "", _actions(inspection.layers))
    if written:
        headline(console, "Wrote", "green", written)
    for note in inspection.notes:
        headline(console, "Note", "cyan", note)
    print_findings(console, inspection.findings, verbose)
    _print_reasons(console, inspection.layers, verbose)
    if inspection.layers:
        _print_layers(console, inspection.layers, verbose)


def print_warnings(console: Console, model: str, inspection: Inspection, verbose: bool) -> None:
    """Print only the warnings, and nothing if there is none."""
    if inspection.warnings:
        _print_result(console, model, inspection)
        print_findings(console, inspection.warnings, verbose)


def _print_result(console: Console, model: str, inspection: Inspection) -> None:
    colour = "yellow" if inspection.warnings else "green"
    headline(console, "Inspected", colour, f"{model}, with {wording.norm_counts(inspection)}")
    headline(console, "Found", colour, wording.finding_counts(inspection))


def _actions(layers: Sequence[NormLayer]) -> str:
    """What a fold would do, as in "would fold 5 and keep 1"."""
    counts = Counter(layer.action for layer in layers)
    if counts["unknown"]:
        return "unknown without an example input. Give --input-shape or --inputs"
    return f"would {wording.listed([f'{action} {count:,}' for action, count in counts.items()])}"


def _print_reasons(console: Console, layers: Sequence[NormLayer], verbose: bool) -> None:
    groups = defaultdict(list)
    for layer in layers:
        if layer.reason or (verbose and layer.action == "fold"):
            groups[layer.action, layer.reason].append(layer)
    for (action, reason), group in groups.items():
        label = f"Would {action} {counted(len(group), 'layer')}"
        colour = "green"
        if reason:
            label += f" ({reason})"
            colour = "yellow"
        console.print()
        if verbose:
            say(console, label, colour, "")
            for layer in group:
                detail(console, f"{layer.name}: {layer.detail}")
        else:
            say(console, label, colour, some([layer.name for layer in group]))
            detail(console, wording.first_detail([layer.detail for layer in group]))


def _print_layers(console: Console, layers: Sequence[NormLayer], verbose: bool) -> None:
    shown = layers if verbose else layers[:_ROWS_SHOWN]
    rows = [("kind", "axes", "statistics", "trainable", "stored", "fate", "layer")]
    for layer in shown:
        axes = wording.axes_text(layer)
        counts = f"{layer.trainable:,}", f"{layer.stored:,}"
        rows.append((layer.kind, axes, layer.statistics, *counts, layer.action, layer.name))
    table(console, rows, "<<<>><<")
    if len(shown) < len(layers):
        console.print(f"and {len(layers) - len(shown):,} more; -v lists each")
