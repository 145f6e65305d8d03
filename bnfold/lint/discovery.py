"""List the scripts and notebooks in a folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from bnfold.lint.findings import LintError
from bnfold.lint.patterns import Patterns
from bnfold.lint.source import MAX_CODE_MB, read_bytes

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def files_in(
    top: str, excludes: Callable[[str, bool], bool], errors: list[LintError]
) -> Iterator[str]:
    """Walk an absolute folder. Links to folders are not followed, so the walk ends."""
    pending = [(top, _ignore_files_above(top))]
    while pending:
        folder, ignores = pending.pop()
        try:
            ignores = ignores + _ignore_file(folder, ".gitignore")
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            errors.append(
                LintError(folder, f"cannot be listed: {error.strerror}; check its permissions")
            )
            continue
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            wanted = (
                _holds_user_code(entry.path)
                if is_folder
                else entry.name.lower().endswith((".py", ".ipynb"))
            )
            if (
                not wanted
                or _ignored(ignores, entry.path, is_folder)
                or excludes(entry.path, is_folder)
            ):
                continue
            if is_folder:
                pending.append((entry.path, ignores))
            elif os.path.isfile(entry.path):
                yield entry.path


def ancestors(folder: str) -> Iterator[str]:
    """The folder itself, then each one above it."""
    yield folder
    while (parent := os.path.dirname(folder)) != folder:
        yield parent
        folder = parent


def _holds_user_code(folder: str) -> bool:
    name = os.path.basename(folder)
    if name.startswith(".") or name in _SKIPPED_FOLDERS:
        return False
    return not any(os.path.exists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)


def _ignored(ignores: list[Patterns], path: str, is_folder: bool) -> bool:
    verdicts = (patterns.verdict(path, is_folder) for patterns in reversed(ignores))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _ignore_files_above(top: str) -> list[Patterns]:
    found: list[Patterns] = []
    for folder in ancestors(top):
        if folder != top:
            found = _ignore_file(folder, ".gitignore") + found
        if os.path.exists(os.path.join(folder, ".git")):
            return _ignore_file(folder, ".git/info/exclude") + found
    return []


def _ignore_file(folder: str, name: str) -> list[Patterns]:
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        return []
    return [
        Patterns(
            folder,
            read_bytes(path, MAX_CODE_MB).decode("utf-8-sig", "surrogateescape").splitlines(),
        )
    ]
