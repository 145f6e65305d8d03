"""Make one self-contained web page for a fold or an inspection. It holds no script.

The layout is in `page.html.jinja`, which calls `charts` for its images.
"""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

import jinja2

from bnfold.report import charts, wording
from bnfold.report.headlines import Headline, Tone
from bnfold.report.terminal import plain
from bnfold.report.types import Count, Finding, NormLayer, Report, counted
from bnfold.report.weights import WeightRange


def render(
    command: str,
    model: str,
    headlines: Iterable[Headline],
    findings: Sequence[Finding],
    norms: Sequence[NormLayer],
    ranges: Sequence[WeightRange],
    report: Report | None = None,
) -> str:
    """Return the page's HTML.

    Args:
        command: "fold" or "inspect".
        model: The model's file name.
        headlines: The first lines that the terminal shows. The most serious one colours their box.
        findings: What is wrong with the model's norms.
        norms: Each norm, and what a fold does with it.
        ranges: The range of each changed layer's weights, before and after the fold.
        report: The fold's report, if one was made.
    """
    headlines = list(headlines)
    tone = min((line.tone for line in headlines), key=get_args(Tone).index)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bnfold.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, wording=wording, counted=counted)
    return environment.get_template("page.html.jinja").render(
        command=command,
        model=model,
        headlines=headlines,
        tone=tone,
        counts=wording.counts_of(report) if report else _counts_if_folded(norms),
        findings=wording.grouped_findings(findings),
        layers=norms,
        ranges=ranges,
        report=report,
    )


def _counts_if_folded(norms: Sequence[NormLayer]) -> dict[str, Count]:
    actions = [norm.action for norm in norms if norm.kind == "BatchNorm"]
    if any(norm.action in ("unknown", "refuse") for norm in norms):
        return {}
    left = len(actions) - actions.count("fold")
    return {"BatchNorms, if folded": Count(before=len(actions), after=left)}


def _visible(value: Any) -> Any:
    """Spell out control characters. HTML escaping keeps them, and they can reorder or hide text."""
    if type(value) is str and not value.isprintable():
        return plain(value)
    return value
