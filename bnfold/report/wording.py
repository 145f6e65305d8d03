"""The phrases that sum up a result. The terminal and the web page both use them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from bnfold.report.types import Count, Finding, Inspection, NormLayer, Report, Timing, counted

# The singular and plural for each `category` of a folded or kept layer.
NOUNS = {
    "batch-norm": ("BatchNorm", "BatchNorms"),
    "norm-affine": ("norm scale and shift", "norm scales and shifts"),
    "constant": ("constant operation", "constant operations"),
}
REMOVED_INPUTS = (
    "Weights were also listed as inputs, which stops a runtime from optimising them. They are "
    "constants now, so a caller cannot override them. --keep-initializer-inputs leaves them."
)
_USUAL_AXES = {
    "BatchNorm": "all but channels",
    "InstanceNorm": "spatial",
    "GroupNorm": "all but batch",
}


def listed(phrases: Sequence[str]) -> str:
    """Join phrases as in "a, b and c"."""
    if len(phrases) < 2:
        return "".join(phrases)
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def sentence(phrase: str) -> str:
    """A phrase with a capital letter and a full stop."""
    return f"{phrase[:1].upper()}{phrase[1:].removesuffix('.')}."


def first_detail(details: Sequence[str]) -> str:
    """One sentence for a group of layers: their detail if they share it, or else the first's."""
    if len(set(details)) == 1:
        return sentence(details[0])
    return sentence(f"for the first, {details[0]}")


def changes(report: Report) -> str:
    """Everything that a fold changed, as in "folded 5 of 6 BatchNorms; made 1 merge"."""
    phrases = []
    if report.folded:
        phrases.append(f"folded {_folded(report)}")
    if report.merged:
        phrases.append(f"made {counted(len(report.merged), 'merge')} of linear layers")
    if report.rewritten:
        phrases.append(f"rewrote {counted(len(report.rewritten), 'BatchNorm')} as other operators")
    phrases += report.other_changes
    if report.removed_inputs:
        phrases.append(f"took {counted(len(report.removed_inputs), 'weight')} out of the inputs")
    return "; ".join(phrases) or "only what the notes say"


def _folded(report: Report) -> str:
    counts = Counter(layer.category for layer in report.folded)
    phrases = []
    if counts["batch-norm"]:
        phrase = counted(report.batch_norms.before, "BatchNorm")
        if counts["batch-norm"] < report.batch_norms.before:
            phrase = f"{counts['batch-norm']:,} of {phrase}"
        phrases.append(phrase)
    for category in "norm-affine", "constant":
        if counts[category]:
            phrases.append(counted(counts[category], *NOUNS[category]))
    return listed(phrases)


def why_unchanged(report: Report) -> str:
    """The verdict on a model that a fold left as it was."""
    count = report.batch_norms.after
    if count == 0:
        return "the model has no BatchNorm, and nothing else was folded or merged"
    if count == 1:
        return "its only BatchNorm stays, and nothing else was folded or merged"
    return f"its {count:,} BatchNorms stay, and nothing else was folded or merged"


def next_step(report: Report) -> str:
    """What to do with a model that a fold left as it was."""
    if any(layer.rewritable for layer in report.kept):
        return "Use it as it is, or give --leftover if the target cannot run a BatchNorm."
    if report.batch_norms.after:
        return "Use it as it is, or follow the advice for each reason below."
    if any("--" in note for note in report.notes):
        return "Use it as it is, or try an option that the notes below name."
    return "Use it as it is. Exporters often fold BatchNorm themselves."


def speed(timing: Timing) -> str:
    """A timing's verdict, as in "1.23x faster"."""
    if timing.verdict == "faster":
        return f"{timing.speedup:.2f}x faster"
    if timing.verdict == "slower":
        return f"slower ({timing.speedup:.2f}x)"
    return timing.verdict


def counts_of(report: Report) -> dict[str, Count]:
    """The report's counts before and after, by their labels."""
    counts = {
        "BatchNorms": report.batch_norms,
        "Conv and Linear": report.layers,
        "Operators": report.operators,
    }
    if report.multiplications:
        counts["Multiplications"] = report.multiplications
    return counts


def norm_counts(inspection: Inspection) -> str:
    """The norms of a model, as in "32 BatchNorms and 5 LayerNorms"."""
    kinds = Counter(layer.kind for layer in inspection.layers)
    phrases = [counted(count, kind) for kind, count in kinds.items()]
    return listed(phrases) or "no normalisation layer"


def finding_counts(inspection: Inspection) -> str:
    """An inspection's findings, as in "no warning and 2 notes"."""
    warnings = len(inspection.warnings)
    notes = len(inspection.findings) - warnings
    phrases = [counted(warnings, "warning") if warnings else "no warning"]
    if notes:
        phrases.append(counted(notes, "note"))
    return listed(phrases)


def axes_text(layer: NormLayer) -> str:
    """The axes that a norm averages over."""
    if layer.axes is None:
        axes = _USUAL_AXES.get(layer.kind, "unknown")
    else:
        axes = ",".join(map(str, layer.axes))
    if layer.groups:
        return f"{axes} in {counted(layer.groups, 'group')}"
    return axes


def grouped_findings(findings: Sequence[Finding]) -> dict[tuple[str, str, str], list[Finding]]:
    """Group findings by their severity, code and remedy."""
    groups = defaultdict(list)
    for finding in findings:
        key: tuple[str, str, str] = finding.severity, finding.code, finding.remedy
        groups[key].append(finding)
    return groups
