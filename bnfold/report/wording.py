"""Phrases and groupings of a result's details, which the terminal and the web page both use."""

from collections import defaultdict
from collections.abc import Sequence

from bnfold.report.types import Category, Count, Finding, NormLayer, Report, counted

# The singular and plural for each `category` of a folded or kept layer.
NOUNS: dict[Category, tuple[str, str]] = {
    "batch-norm": ("BatchNorm", "BatchNorms"),
    "norm-affine": ("norm scale and shift", "norm scales and shifts"),
    "constant": ("constant operation", "constant operations"),
}
REMOVED_INPUTS = (
    "Weights were also listed as inputs, which stops a runtime from optimising them. They are "
    "constants now, so a caller cannot override them. --keep-initializer-inputs leaves them."
)
# What each kind of norm averages over, for when the rank of its input is not known.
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
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.code, finding.remedy].append(finding)
    return groups
