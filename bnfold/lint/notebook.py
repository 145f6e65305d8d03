"""Read the Python cells of a Jupyter notebook for the linter. Other languages are left out.

`as_python` turns a cell's magics and shell lines into plain Python. `LintError` and its subclass
`ParseError` hold the path and a message for the user.
"""

from __future__ import annotations

import json
import re
from typing import Any

from bnfold.lint.findings import LintError, ParseError
from bnfold.lint.ipython import as_python

_PYTHON = re.compile(r"i?python|pyspark", re.IGNORECASE)
_OTHER_KERNELS = re.compile(r"ir|bash|julia-[\d.]+")  # "ir" is the kernel of R.


def python_cells(path: str, data: bytes, limit_mb: int) -> list[tuple[int, list[str]]]:
    """The number of each Python cell, counted from 1 among all cells, and its lines."""
    if not data.strip():
        return []  # Editors create a new notebook as an empty file.
    cells = _code_cells(path, data)
    if sum(len(text) for _, text in cells) > limit_mb * 1_000_000:
        problem = f"holds more code than the limit of {limit_mb} MB; split it or exclude it"
        raise LintError(path, problem)
    return [(number, as_python(text)) for number, text in cells]


def _code_cells(path: str, data: bytes) -> list[tuple[int, str]]:
    try:
        notebook = json.loads(data)
    except (ValueError, RecursionError) as error:
        problem = f"is not valid notebook JSON ({error}); save it again from Jupyter"
        raise ParseError(path, problem) from None
    cells = []
    try:
        if not _is_python_notebook(notebook.get("metadata") or {}):
            return []
        for number, cell in enumerate(notebook["cells"], 1):
            if _is_python_cell(cell):
                # JSON can spell half a surrogate pair or a null, which the parser refuses.
                text = "".join(cell["source"]).encode(errors="replace").decode()
                cells.append((number, text.replace("\0", "?")))
    except (AttributeError, KeyError, TypeError):
        problem = "is not a notebook of format 4; save it again from Jupyter"
        raise ParseError(path, problem) from None
    return cells


def _is_python_notebook(metadata: dict[str, Any]) -> bool:
    kernel = metadata.get("kernelspec") or {}
    info = metadata.get("language_info") or {}
    language = kernel.get("language") or info.get("name")
    if language:
        return _PYTHON.match(language) is not None
    # An unknown kernel counts as Python, since each environment names its own.
    return _OTHER_KERNELS.fullmatch(kernel.get("name") or "") is None


def _is_python_cell(cell: dict[str, Any]) -> bool:
    """VS Code lets each cell have a language of its own."""
    metadata = cell.get("metadata") or {}
    language = (metadata.get("vscode") or {}).get("languageId") or "python"
    return cell["cell_type"] == "code" and _PYTHON.match(language) is not None
