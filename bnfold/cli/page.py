"""`--report`: check the web page's path before any work is done, and write it afterwards."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold import pipeline
from bnfold.errors import InputError, needs_extra
from bnfold.files import check_unused, check_writable, replacing
from bnfold.report.headlines import Headline
from bnfold.report.types import Finding, Report

if TYPE_CHECKING:
    from bnfold.inspection.inspected import Inspected


class Page:
    """The web page that a run will write. Raises `InputError` at once if it could not.

    Args:
        command: "fold" or "inspect".
        path: Where to write the page.
        model: The MODEL argument.
        other_files: The other files that the run reads or writes, which it must not replace.
    """

    def __init__(self, command: str, path: Path, model: str, *other_files: Path | None) -> None:
        check_unused(path, (Path(model), *pipeline.files_read(model), *other_files), "the report")
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(
                f"the report is a web page, and {path} is not named as one. End its name in .html"
            )
        check_writable(path)
        with needs_extra("report", "--report"):
            from bnfold.report import html
        self._render = html.render
        self._command = command
        self._path = path
        self._title = os.path.basename(model)

    def write(
        self,
        headlines: Iterable[Headline],
        source: "Inspected",
        report: Report | None = None,
        refusals: Sequence[Finding] = (),
    ) -> None:
        """Write the page, whole or not at all.

        Args:
            headlines: The first lines of the result, as the terminal shows them.
            source: The norms of the unfolded model, and the ranges of the weights around them.
            report: The fold's report, if a fold was made.
            refusals: The layers that stopped the fold, or that --strict does not allow.
        """
        inspection = source.inspection()
        findings = list(dict.fromkeys([*refusals, *inspection.findings]))
        was_refused = refusals and report is None
        ranges = () if was_refused else source.ranges
        text = self._render(
            self._command, self._title, headlines, findings, inspection.layers, ranges, report
        )
        with replacing(self._path) as scratch:
            scratch.write_text(text, encoding="utf-8")
