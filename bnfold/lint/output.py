"""Write a report as text, JSON, GitHub annotations or SARIF.

A `Finding` is one reported mistake, and a `LintError` is a file or setting that could not be used.
Paths and names come from the user's files, so each format escapes them. Modules that only one
format needs are imported late, so that `bnfold lint` starts quickly as a pre-commit hook.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from bnfold.lint.findings import RULES, Finding, LintError

# CI runners obey these anywhere in a line: ##[...], Azure's ##vso[...] and ##teamcity[...].
_CI_COMMAND = r"##(?=\w*\[)"
# Control characters, line separators, marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


class Report:
    """What a run of `bnfold lint` or `bnfold watch` found."""

    def __init__(self, command: str, findings: list[Finding], errors: list[LintError]) -> None:
        self.command = command
        self.findings = findings
        self.errors = errors

    @property
    def failed(self) -> bool:
        """Whether something could not be checked. Findings and warnings do not count."""
        return any(error.level == "error" for error in self.errors)


def printable(text: str) -> str:
    """Spell out whatever a terminal or a CI runner would obey rather than show."""
    return _spell_out_controls(text).replace("::", ":\\x3a")  # GitHub's commands start with "::".


def _spell_out_controls(text: str) -> str:
    text = re.sub(_UNSAFE, lambda match: match[0].encode("unicode_escape").decode(), text)
    return re.sub(_CI_COMMAND, r"#\\x23", text)


def _text(report: Report) -> str:
    lines = []
    for finding in report.findings:
        place = f"{finding.line}:{finding.column}"
        if finding.cell is not None:
            place = f"cell {finding.cell}:{place}"
        lines.append(printable(f"{finding.path}:{place}: {finding.code} {finding.message}") + "\n")
    return "".join(lines)


def _json(report: Report) -> str:
    errors = [
        {"path": error.path, "message": error.message, "level": error.level}
        for error in report.errors
    ]
    document = {
        "schema_version": 1,
        "command": report.command,
        "findings": [vars(finding) for finding in report.findings],
        "errors": errors,
    }
    return _dump(document)


def _github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        properties = f",title={finding.code}"
        # GitHub counts the lines of a notebook's JSON, so a cell's line would be the wrong place.
        if finding.cell is None:
            properties = f",line={finding.line},col={finding.column}{properties}"
        lines.append(_annotation("error", finding.path, properties, _message_with_cell(finding)))
    for error in report.errors:
        lines.append(_annotation(error.level, error.path, "", error.message))
    return "".join(lines)


def _annotation(level: str, path: str, properties: str, message: str) -> str:
    """A workflow command. GitHub decodes the percent escapes, so it sees the file's real name."""
    file = _spell_out_controls(path).replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
    message = printable(message).replace("%", "%25")
    return f"::{level} file={file}{properties}::{message}\n"


def _sarif(report: Report) -> str:
    rules = [{"id": code, "shortDescription": {"text": title}} for code, title in RULES.items()]
    results = []
    for finding in report.findings:
        region = None
        if finding.cell is None:
            region = {"startLine": finding.line, "startColumn": finding.column}
        entry = _sarif_entry("error", finding.path, _message_with_cell(finding), region)
        results.append({"ruleId": finding.code, **entry})
    notes = [_sarif_entry(error.level, error.path, error.message, None) for error in report.errors]
    invocation = {"executionSuccessful": not report.failed, "toolExecutionNotifications": notes}
    run = {
        "tool": {"driver": {"name": "bnfold", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [invocation],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return _dump({"$schema": schema, "version": "2.1.0", "runs": [run]})


def _sarif_entry(
    level: str, path: str, message: str, region: dict[str, int] | None
) -> dict[str, object]:
    from pathlib import Path
    from urllib.parse import quote

    uri = quote(os.fsencode(path.replace(os.sep, "/")))
    if os.path.isabs(path):
        uri = Path(path).as_uri()
    location: dict[str, object] = {"artifactLocation": {"uri": uri}}
    if region:
        location["region"] = region
    # In a SARIF message, brackets make links and braces make placeholders.
    escapes = str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})
    text = printable(message).translate(escapes)
    return {
        "level": level,
        "message": {"text": text},
        "locations": [{"physicalLocation": location}],
    }


def _message_with_cell(finding: Finding) -> str:
    if finding.cell is None:
        return finding.message
    return f"cell {finding.cell}, line {finding.line}: {finding.message}"


def _dump(document: object) -> str:
    import json

    return re.sub(_CI_COMMAND, r"#\\u0023", json.dumps(document, indent=2)) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": _text,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}
