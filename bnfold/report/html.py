"""Make one self-contained web page for a fold or an inspection. It holds no script."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from bnfold.report import charts, wording
from bnfold.report.terminal import plain
from bnfold.report.types import Count, Finding, Inspection, Report, counted
from bnfold.report.weights import WeightRange


class _Verdict(NamedTuple):
    """The box at the top of the page. `tone` is a class of the page's style sheet."""

    tone: str
    title: str
    lines: list[str]


def inspection_page(model: str, inspection: Inspection, ranges: Sequence[WeightRange]) -> str:
    """The page for `bnfold inspect`."""
    norms = wording.norm_counts(inspection)
    lines = [f"The model has {norms}. Found {wording.finding_counts(inspection)}."]
    if inspection.warnings:
        verdict = _Verdict("warn", "Needs attention", lines)
    else:
        verdict = _Verdict("good", "No warnings", lines)

    counts = {}
    actions = [layer.action for layer in inspection.layers if layer.kind == "BatchNorm"]
    if "unknown" not in actions and "refuse" not in actions:
        left = len(actions) - actions.count("fold")
        counts["BatchNorms, if folded"] = Count(before=len(actions), after=left)
    return _render(
        command="inspect",
        model=model,
        verdict=verdict,
        notes=inspection.notes,
        counts=counts,
        findings=wording.grouped_findings(inspection.findings),
        layers=inspection.layers,
        report=None,
        ranges=ranges,
    )


def fold_page(
    model: str,
    inspection: Inspection,
    ranges: Sequence[WeightRange],
    report: Report | None,
    refusals: Sequence[Finding],
    written: str | None,
) -> str:
    """The page for `bnfold fold`.

    Args:
        model: The source's name.
        inspection: What `inspect` says about the source.
        ranges: The weight ranges of the layers that the fold changes.
        report: The fold's report, or None if training mode stopped the fold.
        refusals: The layers in training mode, or the BatchNorms that --strict does not allow.
        written: The output's name, if it was written.
    """
    if report is None:
        layers = counted(len(refusals), "layer is", "layers are")
        verdict = _Verdict("bad", "Refused", [f"{layers} in training mode."])
        notes = list(inspection.notes)
        counts = {}
        ranges = ()
    else:
        verdict = _fold_verdict(report, refusals)
        notes = _fold_notes(report)
        counts = wording.counts_of(report)
    verdict.lines.append(f"Written to {written}." if written else "No model was written.")
    findings = list(dict.fromkeys([*refusals, *inspection.findings]))
    return _render(
        command="fold",
        model=model,
        verdict=verdict,
        notes=notes,
        counts=counts,
        findings=wording.grouped_findings(findings),
        layers=inspection.layers,
        report=report,
        ranges=ranges,
    )


def _fold_verdict(report: Report, refusals: Sequence[Finding]) -> _Verdict:
    check = report.verification
    if report.changed:
        lines = [wording.sentence(wording.changes(report))]
    else:
        lines = [wording.sentence(wording.why_unchanged(report))]
    if check is not None:
        lines.append(wording.sentence(check.message))
    for timing in report.timings:
        lines.append(wording.sentence(f"{wording.speed(timing)} in {timing.setting}"))

    if check is not None and check.verdict == "failed":
        return _Verdict("bad", "Verification failed", lines)
    if check is not None and check.verdict == "could-not-check":
        return _Verdict("warn", "Could not verify", lines)
    if refusals:
        left = counted(len(refusals), "BatchNorm stays", "BatchNorms stay")
        return _Verdict("bad", "BatchNorm remains", [*lines, f"{left}, and --strict allows none."])
    if not report.changed:
        return _Verdict("plain", "Unchanged", [*lines, wording.next_step(report)])
    if check is None:
        return _Verdict("warn", "Not verified", lines)
    return _Verdict("good", "Verification passed", lines)


def _fold_notes(report: Report) -> list[str]:
    notes: list[str] = []
    if report.verification is not None:
        notes += report.verification.notes
    if report.removed_inputs:
        notes.append(wording.REMOVED_INPUTS)
    return [*notes, *report.notes]


def _render(**fields: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bnfold.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html.jinja")
    return template.render(fields, charts=charts, wording=wording, counted=counted)


def _visible(value: Any) -> Any:
    """Spell out control characters. HTML escaping keeps them, and they can reorder or hide text."""
    if type(value) is str and not value.isprintable():
        return plain(value)
    return value
