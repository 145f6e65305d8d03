"""The four output formats. Paths and names come from the user, so each format escapes them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from bnfold.lint.findings import RULES, Finding, LintError

_COMMAND = re.compile(
    r"##(?=\w*\[)"
)  # GitHub's ##[...], Azure's ##vso[...], TeamCity's ##teamcity[...]


class Report:
    def __init__(self, command: str, findings: list[Finding], errors: list[LintError]) -> None:
        self.command = command
        self.findings = findings
        self.errors = errors


def printable(text: str) -> str:
    """Spell out control characters, and the marks that CI runners read as commands anywhere in a line."""
    if not text.isprintable():
        text = "".join(
            char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
        )
    return _COMMAND.sub(r"#\\x23", text.replace("::", ":\\x3a"))


def _text(report: Report) -> str:
    lines = []
    for finding in report.findings:
        cell = "" if finding.cell is None else f"cell {finding.cell}:"
        place = f"{finding.path}:{cell}{finding.line}:{finding.column}"
        lines.append(printable(f"{place}: {finding.code} {finding.message}") + "\n")
    return "".join(lines)


def _json(report: Report) -> str:
    return _dump(
        {
            "schema_version": 1,
            "command": report.command,
            "findings": [vars(finding) for finding in report.findings],
            "errors": [{"path": error.path, "message": error.message} for error in report.errors],
        }
    )


def _github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        # GitHub counts the lines of a notebook's JSON, so a cell's line would point at the wrong place.
        place = f",line={finding.line},col={finding.column}" if finding.cell is None else ""
        lines.append(
            _annotation(finding.path, f"{place},title={finding.code}", _with_cell(finding))
        )
    return "".join(lines + [_annotation(error.path, "", error.message) for error in report.errors])


def _annotation(path: str, properties: str, message: str) -> str:
    def escaped(text: str) -> str:
        return printable(text).replace("%", "%25")

    file = escaped(path).replace(":", "%3A").replace(",", "%2C")
    return f"::error file={file}{properties}::{escaped(message)}\n"


def _sarif(report: Report) -> str:
    rules = [{"id": code, "shortDescription": {"text": title}} for code, title in RULES.items()]
    notifications = [_sarif_entry(error.path, error.message, None) for error in report.errors]
    run = {
        "tool": {"driver": {"name": "bnfold", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {"executionSuccessful": not report.errors, "toolExecutionNotifications": notifications}
        ],
        "results": [_sarif_result(finding) for finding in report.findings],
    }
    return _dump(
        {
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [run],
        }
    )


def _sarif_result(finding: Finding) -> dict[str, object]:
    region = (
        {"startLine": finding.line, "startColumn": finding.column} if finding.cell is None else None
    )
    return {"ruleId": finding.code, **_sarif_entry(finding.path, _with_cell(finding), region)}


def _sarif_entry(path: str, message: str, region: dict[str, int] | None) -> dict[str, object]:
    from pathlib import Path
    from urllib.parse import quote

    uri = (
        Path(path).as_uri()
        if os.path.isabs(path)
        else quote(os.fsencode(path.replace(os.sep, "/")))
    )
    location = {"artifactLocation": {"uri": uri}, **({"region": region} if region else {})}
    # In a SARIF message, brackets make links and braces make placeholders.
    text = printable(message).translate(
        str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})
    )
    return {
        "level": "error",
        "message": {"text": text},
        "locations": [{"physicalLocation": location}],
    }


def _with_cell(finding: Finding) -> str:
    return (
        finding.message
        if finding.cell is None
        else f"cell {finding.cell}, line {finding.line}: {finding.message}"
    )


def _dump(document: dict[str, object]) -> str:
    import json

    return _COMMAND.sub(r"#\\u0023", json.dumps(document, indent=2)) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": _text,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}
