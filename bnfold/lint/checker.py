"""Run the rules on files, and turn their mistakes into findings."""

from __future__ import annotations

import os

from bnfold.lint.findings import Finding, LintError
from bnfold.lint.review import Review
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source, too_deep


def check_files(
    codes_by_path: dict[str, frozenset[str]],
    errors: list[LintError],
    strict: frozenset[str] = frozenset(),
) -> list[Finding]:
    """`strict` has the paths in which a guess is reported too."""
    review = Review()
    findings: dict[object, Finding] = {}
    for path in codes_by_path:
        try:
            source = review.project.read(path)
            errors += source.errors
            for mistake in review.mistakes(source, bool(strict)):
                finding = _finding(mistake, codes_by_path)
                if finding is None or (finding.guess and finding.path not in strict):
                    continue
                if findings.setdefault(finding.key, finding).guess and not finding.guess:
                    findings[finding.key] = finding
        except LintError as error:
            errors.append(error)
        except RecursionError:
            errors.append(too_deep(path))
    return sorted(findings.values(), key=lambda finding: finding.key)


def _finding(mistake: Mistake, codes_by_path: dict[str, frozenset[str]]) -> Finding | None:
    """Turn a mistake into a finding. One in an unchecked file is reported at the checked call that leads to it."""
    from bnfold.lint.suppression import is_suppressed

    sites = [mistake.site, *reversed(mistake.callers)]
    site = next((site for site in sites if site.source.path in codes_by_path), None)
    if site is None or mistake.code not in codes_by_path[site.source.path]:
        return None
    if any(is_suppressed(place, mistake.code) for place in sites):
        return None
    text = mistake.text if site is mistake.site else ["at ", mistake.site, ", ", *mistake.text]
    message = "".join(
        part if isinstance(part, str) else _describe(part, site.source) for part in text
    )
    cell, line = site.source.position(site.node.lineno)
    finding = Finding(site.source.path, cell, line, site.column, mistake.code, message)
    if mistake.guess:
        finding.guess = True
    return finding


def _describe(site: Site, reported_in: Source) -> str:
    place = site.source.describe(site.node.lineno)
    if site.source.path == reported_in.path:
        return place
    return f"{place} of {os.path.relpath(site.source.path, os.path.dirname(reported_in.path))}"
