"""Run the rules on files, and turn their mistakes into findings."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

from bnfold.lint.findings import Finding, LintError
from bnfold.lint.flow.interpreter import trace_file
from bnfold.lint.flow.project import Project
from bnfold.lint.flow.relevance import may_use_pytorch, switches_modes, touches_models
from bnfold.lint.rules import dropout, export, inference, switching, training
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.source import Site, Source, too_deep

_TRACE_RULES = (switching.check, inference.check, training.check, export.check)
_MAX_CALLER_FILES = 5


def check_files(codes_by_path: dict[str, frozenset[str]], errors: list[LintError]) -> list[Finding]:
    project = Project()
    findings: dict[object, Finding] = {}
    for path in codes_by_path:
        try:
            source = project.read(path)
            errors += source.errors
            for mistake in _mistakes(source, project):
                if finding := _finding(mistake, codes_by_path):
                    findings.setdefault(finding.key, finding)
        except LintError as error:
            errors.append(error)
        except RecursionError:
            errors.append(too_deep(path))
    return sorted(findings.values(), key=lambda finding: finding.key)


def _mistakes(source: Source, project: Project) -> Iterator[Mistake]:
    if not may_use_pytorch(source.text):
        return
    yield from dropout.check(source)
    if not touches_models(source.text):
        return
    # Many mistakes share their callers, so each of those is read once.
    sets_a_mode, seen_from = cache(switches_modes), cache(partial(_certain_mistakes, project))
    for mistake in _follow_models(source, project):
        callers = project.importers(source, mistake.unless_callers_of) if mistake.unless_callers_of else {}
        if any(map(sets_a_mode, callers.values())):
            # A helper that is handed a model is at fault only if some caller hands it one in train mode.
            views = (seen_from(path).get(_place(mistake.site)) for path in islice(callers, _MAX_CALLER_FILES))
            yield from islice(filter(None, views), 1)
        else:
            yield mistake


def _follow_models(source: Source, project: Project) -> list[Mistake]:
    trace = trace_file(source, project)
    return [mistake for rule in _TRACE_RULES for mistake in rule(trace)]


def _certain_mistakes(project: Project, path: str) -> dict[tuple[str, int, int], Mistake]:
    """A file's mistakes by place, leaving out those that depend on who calls the code."""
    source = project.try_read(path)
    mistakes = _follow_models(source, project) if source else []
    return {_place(mistake.site): mistake for mistake in reversed(mistakes) if not mistake.unless_callers_of}


def _place(site: Site) -> tuple[str, int, int]:
    return site.source.path, site.node.lineno, site.node.col_offset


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
    message = "".join(part if isinstance(part, str) else _describe(part, site.source) for part in text)
    cell, line = site.source.position(site.node.lineno)
    return Finding(site.source.path, cell, line, site.column, mistake.code, message)


def _describe(site: Site, reported_in: Source) -> str:
    place = site.source.describe(site.node.lineno)
    if site.source.path == reported_in.path:
        return place
    return f"{place} of {os.path.relpath(site.source.path, os.path.dirname(reported_in.path))}"
