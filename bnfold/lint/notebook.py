"""Read the Python cells of a Jupyter notebook."""

from __future__ import annotations

import json
import re
from typing import Any

from bnfold.lint.findings import LintError
from bnfold.lint.ipython import as_python

_PYTHON = re.compile(r"i?python|pyspark", re.IGNORECASE)
_OTHER_KERNELS = re.compile(r"ir|bash|julia-[\d.]+")


def python_cells(path: str, data: bytes, limit_mb: int) -> list[tuple[int, list[str]]]:
    """The number and the lines of each code cell."""
    cells = _code_cells(path, data)
    if sum(len(text) for _, text in cells) > limit_mb * 1_000_000:
        raise LintError(
            path, f"holds more code than the limit of {limit_mb} MB; split it or exclude it"
        )
    return [(number, as_python(text)) for number, text in cells]


def _code_cells(path: str, data: bytes) -> list[tuple[int, str]]:
    try:
        notebook = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise LintError(
            path, f"is not valid notebook JSON ({error}); save it again from Jupyter"
        ) from None
    try:
        if not _PYTHON.match(_language(notebook.get("metadata") or {})):
            return []
        cells = enumerate(notebook["cells"], 1)
        texts = [
            (number, "".join(cell["source"])) for number, cell in cells if _is_python_cell(cell)
        ]
    except (AttributeError, KeyError, TypeError):
        raise LintError(path, "is not a notebook of format 4; save it again from Jupyter") from None
    # JSON can spell half a surrogate pair, which the parser refuses.
    return [(number, text.encode(errors="replace").decode()) for number, text in texts]


def _language(metadata: dict[str, Any]) -> Any:
    """The notebook's language. An unknown kernel counts as Python, since environments name their own kernels."""
    kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    by_name = _OTHER_KERNELS.fullmatch(kernel.get("name") or "")
    return kernel.get("language") or info.get("name") or (by_name[0] if by_name else "python")


def _is_python_cell(cell: dict[str, Any]) -> bool:
    """VS Code lets each cell have a language of its own."""
    language = ((cell.get("metadata") or {}).get("vscode") or {}).get("languageId") or "python"
    return cell["cell_type"] == "code" and _PYTHON.match(language) is not None
