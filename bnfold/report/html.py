"""One self-contained page for a fold or an inspection. It holds no script and loads nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from bnfold.report import charts
from bnfold.report.inspection import axes_text, census, tally
from bnfold.report.text import counts_of, grouped_findings, plain
from bnfold.report.types import Count, Finding, Inspection, Report
from bnfold.report.weights import WeightRange


class _Verdict(NamedTuple):
    tone: str
    title: str
    detail: str


def inspection_page(model: str, inspection: Inspection, ranges: Sequence[WeightRange]) -> str:
    tone, title = ("warn", "Needs attention") if inspection.warnings else ("good", "No warnings")
    verdict = _Verdict(tone, title, f"{census(inspection)}; {tally(inspection)}")
    actions = [layer.action for layer in inspection.layers if layer.kind == "BatchNorm"]
    left = Count(before=len(actions), after=len(actions) - actions.count("fold"))
    counts = {} if "unknown" in actions or "refuse" in actions else {"BatchNorm, if folded": left}
    fields = {
        "command": "inspect",
        "model": model,
        "verdict": verdict,
        "counts": counts,
        "ranges": ranges,
    }
    return _render(inspection, inspection.findings, None, notes=inspection.notes, **fields)


def fold_page(
    model: str,
    inspection: Inspection,
    ranges: Sequence[WeightRange],
    report: Report | None,
    refusals: Sequence[Finding],
    written: str | None,
) -> str:
    """`report` is None where the model was refused. `refusals` say why it was, or why nothing was written."""
    counts, notes = {}, list(inspection.notes)
    if report:
        counts = counts_of(report)
        notes = [
            *(report.verification.notes if report.verification is not None else ()),
            *report.notes,
        ]
    verdict = _fold_verdict(report, refusals)
    outcome = f"Written to {written}." if written else "No model was written."
    verdict = verdict._replace(detail=f"{verdict.detail}. {outcome}")
    findings = list(dict.fromkeys([*refusals, *inspection.findings]))
    fields = {
        "command": "fold",
        "model": model,
        "verdict": verdict,
        "counts": counts,
        "notes": notes,
    }
    return _render(inspection, findings, report, ranges=ranges if report else (), **fields)


def _fold_verdict(report: Report | None, refusals: Sequence[Finding]) -> _Verdict:
    if report is None:
        return _Verdict("bad", "Refused", f"{len(refusals)} layer(s) are in training mode")
    check = report.verification
    if check is not None and check.verdict == "failed":
        return _Verdict("bad", "Verification failed", check.message)
    if check is not None and check.verdict == "could-not-check":
        return _Verdict("warn", "Could not verify", check.message)
    if refusals:
        return _Verdict(
            "bad", "BatchNorm remains", f"{len(refusals)} layer(s) stay, and --strict allows none"
        )
    if check is not None:
        return _Verdict("good", "Verification passed", check.message)
    if report.folded or report.merged or report.rewritten:
        return _Verdict("warn", "Not verified", "The folded model was not compared with its source")
    stays = f"{report.batch_norms.after} BatchNorm(s) stay"
    return _Verdict(
        "plain",
        "Nothing was folded",
        stays if report.batch_norms.after else "The model has no BatchNorm",
    )


def _render(
    inspection: Inspection, findings: Sequence[Finding], report: Report | None, **fields: object
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bnfold.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, axes_text=axes_text)
    return environment.get_template("page.html.jinja").render(
        fields,
        layers=inspection.layers,
        findings=grouped_findings(findings),
        report=report,
        tensors=report.verification.tensors if report and report.verification is not None else (),
    )


def _visible(value: Any) -> Any:
    """Spell out control characters. HTML escaping keeps them, and they can reorder or hide text."""
    return plain(value).plain if type(value) is str and not value.isprintable() else value
