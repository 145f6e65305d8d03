"""`--report`: check the path before any work is done, and write the web page afterwards."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold import pipeline
from bnfold.cli.models import Opened
from bnfold.errors import InputError, needs_extra
from bnfold.files import check_unused, check_writable, replacing
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.types import Finding, Report

if TYPE_CHECKING:
    from bnfold.inspection.inspected import Inspected


class Page:
    """The web page that a run will write. Raises `InputError` at once if it could not.

    Args:
        path: Where to write it.
        model: The MODEL argument.
        other_files: The other files that the run reads or writes, which it must not replace.
    """

    def __init__(self, path: Path, model: str, *other_files: Path | None) -> None:
        check_unused(path, (Path(model), *pipeline.files_read(model), *other_files), "the report")
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(
                f"the report is a web page, and {path} is not named as one. End its name in .html"
            )
        check_writable(path)
        with needs_extra("report", "--report"):
            from bnfold.report import html
        self._html = html
        self._path = path
        self._title = os.path.basename(model)

    def write_inspection(self, inspected: "Inspected") -> None:
        """Write the page of an inspection."""
        inspection = inspected.inspection()
        self._write(self._html.inspection_page(self._title, inspection, inspected.ranges))

    def inspect(self, opened: Opened, options: FoldOptions) -> None:
        """Inspect a model that is about to be folded. Call it before `write_fold`."""
        self._source = pipeline.inspect_model(opened.model, options, RunOptions(), opened.calls)

    def write_fold(
        self, report: Report | None, refusals: Sequence[Finding], written: Path | None
    ) -> None:
        """Write the page of a fold. The arguments are those of `html.fold_page`."""
        inspection = self._source.inspection()
        ranges = self._source.ranges
        name = written.name if written else None
        self._write(self._html.fold_page(self._title, inspection, ranges, report, refusals, name))

    def _write(self, page: str) -> None:
        with replacing(self._path) as scratch:
            scratch.write_text(page, encoding="utf-8")
