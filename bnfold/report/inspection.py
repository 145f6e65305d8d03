"""An inspection for a terminal."""

from collections import Counter, defaultdict

from rich.console import Console
from rich.text import Text

from bnfold.report.text import detail, plain, print_findings, say
from bnfold.report.types import Inspection, NormLayer, some

_USUAL_AXES = {
    "BatchNorm": "all but channels",
    "InstanceNorm": "spatial",
    "GroupNorm": "all but batch",
}


def axes_text(layer: NormLayer) -> str:
    known = (
        ",".join(map(str, layer.axes))
        if layer.axes is not None
        else _USUAL_AXES.get(layer.kind, "unknown")
    )
    return f"{known} in {layer.groups} groups" if layer.groups else known


def census(inspection: Inspection) -> str:
    kinds = Counter(layer.kind for layer in inspection.layers)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no normalisation layer"


def tally(inspection: Inspection) -> str:
    warnings = len(inspection.warnings)
    return f"{warnings} warning(s), {len(inspection.findings) - warnings} note(s)"


def print_inspection(console: Console, model: str, inspection: Inspection, verbose: bool) -> None:
    if inspection.layers:
        _print_layers(console, inspection.layers)
        _print_reasons(console, inspection.layers, verbose)
    print_findings(console, inspection.findings, verbose)
    for note in inspection.notes:
        say(console, "Note", "cyan", note)
    colour = "yellow" if inspection.warnings else "green"
    say(console, "Inspected", colour, f"{model}: {census(inspection)}; {tally(inspection)}")


def print_warnings(console: Console, model: str, inspection: Inspection, verbose: bool) -> None:
    if inspection.warnings:
        say(console, "Inspected", "yellow", f"{model}: {len(inspection.warnings)} warning(s)")
        print_findings(console, inspection.warnings, verbose)


def _print_layers(console: Console, layers: tuple[NormLayer, ...]) -> None:
    """The name comes last and is never wrapped, so that it can be searched for."""
    rows = [("kind", "axes", "statistics", "trainable", "stored", "fold would", "layer")]
    rows += [
        (
            each.kind,
            axes_text(each),
            each.statistics,
            str(each.trainable),
            str(each.stored),
            each.action,
            each.name,
        )
        for each in layers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = Text()
    for *facts, name in rows:
        cells = (
            f"{fact:{side}{width}}"
            for fact, side, width in zip(facts, "<<<>><", widths, strict=False)
        )
        lines.append(f"{'  '.join(cells)}  {plain(name)}\n", None if lines else "bold")
    console.print(lines, soft_wrap=True)


def _print_reasons(console: Console, layers: tuple[NormLayer, ...], verbose: bool) -> None:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.action, layer.reason].append(layer)
    for (action, reason), group in groups.items():
        label = f"{action} ({reason})" if reason else action
        say(
            console,
            label,
            "green" if action == "fold" else "yellow",
            some([layer.name for layer in group]),
        )
        for layer in group if verbose else group[:1]:
            detail(console, f"{layer.name}: {layer.detail}")
