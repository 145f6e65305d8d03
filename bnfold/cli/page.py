"""`--report`: check the path before any work is done, and write the page afterwards."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.cli.models import Opened
from bnfold.errors import InputError, needs_extra
from bnfold.files import check_unused, check_writable, replacing
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.types import Finding, Report

if TYPE_CHECKING:
    from bnfold.inspection.inspected import Inspected


class Page:
    def __init__(self, path: Path, model: str, *other_files: Path | None) -> None:
        from bnfold import pipeline

        check_unused(path, (Path(model), *pipeline.files_read(model), *other_files), "the report")
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(
                f"the report is a web page, and {path} is not named as one. End its name in .html"
            )
        check_writable(path)
        with needs_extra("report", "--report"):
            from bnfold.report import html
        self._path, self._model, self._html = path, os.path.basename(model), html

    def write_inspection(self, inspected: "Inspected") -> None:
        self._write(
            self._html.inspection_page(self._model, inspected.inspection(), inspected.ranges)
        )

    def inspect(self, opened: Opened, options: FoldOptions) -> None:
        """Look at a model that is about to be folded."""
        from bnfold import pipeline

        self._inspected = pipeline.inspect_model(opened.model, options, RunOptions(), opened.calls)

    def write_fold(
        self, report: Report | None, refusals: Sequence[Finding], written: Path | None
    ) -> None:
        inspected, output = self._inspected, written.name if written else None
        self._write(
            self._html.fold_page(
                self._model, inspected.inspection(), inspected.ranges, report, refusals, output
            )
        )

    def _write(self, page: str) -> None:
        with replacing(self._path) as scratch:
            scratch.write_text(page, encoding="utf-8")
