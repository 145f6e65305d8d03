"""Lint a list of files, and turn their mistakes into the findings that are printed.

A `Mistake` is what a rule reports, at a `Site` in a syntax tree. It becomes a `Finding`, with a
line and a finished message, unless the file's settings (`Configs`) or a comment switch it off.
`Review` runs the rules, each of which has a `code` such as BNF001. A mistake that lacks some
evidence is a `guess`, which only `--strict` reports.
"""

from __future__ import annotations

import os

from bnfold.lint.config import Configs
from bnfold.lint.findings import Finding, LintError
from bnfold.lint.review import Review
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source, too_deep
from bnfold.lint.suppression import is_suppressed


def check_files(paths: list[str], configs: Configs, errors: list[LintError]) -> list[Finding]:
    """Return the sorted findings in these files. Files that cannot be used go into `errors`."""
    codes_by_path = {path: configs.codes(path) for path in paths}
    wants_guesses = any(configs.is_strict(path) for path in paths)
    review = Review()
    findings: dict[object, Finding] = {}
    for path in codes_by_path:
        try:
            source = review.project.read(path)
            errors += source.errors
            mistakes = list(review.mistakes(source, wants_guesses))
        except LintError as error:
            errors.append(error)
            continue
        except RecursionError:
            errors.append(too_deep(path))
            continue
        for mistake in mistakes:
            finding = _finding(mistake, codes_by_path)
            if finding is None or (finding.guess and not configs.is_strict(finding.path)):
                continue
            # Several files may lead to one call in a helper. A certain finding beats a guess.
            earlier = findings.get(finding.key)
            if earlier is None or (earlier.guess and not finding.guess):
                findings[finding.key] = finding
    return sorted(findings.values(), key=lambda finding: finding.key)


def _finding(mistake: Mistake, codes_by_path: dict[str, frozenset[str]]) -> Finding | None:
    """The finding for a mistake, or None if it is switched off.

    A mistake in a file that is not being checked is reported at the checked call that leads to it.
    """
    # Its `event` is the use of a model that went wrong. A mistake in the syntax alone has none.
    callers = mistake.event.callers if mistake.event else []
    stack = [mistake.site, *reversed(callers)]  # The call stack, innermost first.
    site = next((site for site in stack if site.source.path in codes_by_path), None)
    if site is None or mistake.code not in codes_by_path[site.source.path]:
        return None
    if any(is_suppressed(place, mistake.code) for place in stack):
        return None
    text = mistake.text
    if site is not mistake.site:
        text = ["at ", mistake.site, ", ", *text]
    message = "".join(_spell(part, site.source) for part in text)
    cell, line = site.source.position(site.node.lineno)
    finding = Finding(site.source.path, cell, line, site.column, mistake.code, message)
    if mistake.guess:
        finding.guess = True
    return finding


def _spell(part: str | Site, reported_in: Source) -> str:
    """A piece of a message. A site becomes "line 4", or "nets.py:4" if it is in another file."""
    if isinstance(part, str):
        return part
    if part.source.path == reported_in.path:
        return part.source.describe(part.node.lineno)
    path = os.path.relpath(part.source.path, os.path.dirname(reported_in.path))
    if part.source.origins:  # It is a notebook, so the place has a cell as well.
        return f"{part.source.describe(part.node.lineno)} of {path}"
    return f"{path}:{part.node.lineno}"
