"""List the scripts and notebooks to lint in a folder.

Virtual environments, hidden folders and whatever git ignores are skipped. A `LintError` holds a
path that could not be used, and a message for the user.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from bnfold.lint.findings import LintError
from bnfold.lint.source import MAX_CODE_MB, read_bytes

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class Patterns:
    """Patterns in the syntax of .gitignore, relative to `folder`."""

    def __init__(self, folder: str, lines: list[str]) -> None:
        self._prefix = os.path.join(folder, "")
        self._spec = None
        self.invalid: list[str] = []  # As in git, these match nothing.
        if not lines:
            return
        from pathspec import GitIgnoreSpec  # Imported late, since it slows the linter's start.

        self._spec = GitIgnoreSpec([])
        for line in lines:
            # For git, `a/**` is what lies in `a`. For pathspec it is `a` itself as well.
            pattern = re.sub(r"/\*\*$", "/**/*", line)
            try:
                self._spec += GitIgnoreSpec.from_lines([pattern])
            except (ValueError, re.error):
                self.invalid.append(line)

    def ignores(self, path: str, is_folder: bool) -> bool | None:
        """True if the path is ignored, False if a `!` pattern brings it back, else None."""
        if self._spec is None:
            return None
        relative = path.removeprefix(self._prefix)
        if is_folder:
            relative += "/"
        return self._spec.check_file(relative).include


def is_code_file(name: str) -> bool:
    return name.lower().endswith((".py", ".ipynb"))


def files_in(
    top: str, excludes: Callable[[str, bool], bool], errors: list[LintError]
) -> Iterator[str]:
    """Yield the code files under an absolute folder. Links to folders are not followed.

    `excludes(path, is_folder)` leaves out more. Folders that cannot be listed go into `errors`.
    """
    pending = [(top, _ignore_files_above(top))]
    while pending:
        folder, ignore_files = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            problem = f"cannot be listed: {error.strerror}; check its permissions"
            errors.append(LintError(folder, problem))
            continue
        ignore_files = ignore_files + _read_ignore_file(folder, ".gitignore")
        for entry in filter(_may_hold_user_code, entries):
            is_folder = entry.is_dir(follow_symlinks=False)
            if _is_ignored(ignore_files, entry.path, is_folder) or excludes(entry.path, is_folder):
                continue
            if is_folder:
                pending.append((entry.path, ignore_files))
            elif os.path.isfile(entry.path):
                yield entry.path


def ancestors(folder: str) -> Iterator[str]:
    """The folder itself, then each one above it."""
    yield folder
    while os.path.dirname(folder) != folder:
        folder = os.path.dirname(folder)
        yield folder


def _may_hold_user_code(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False):
        # macOS keeps the metadata of `train.py` in a binary file named `._train.py`.
        return is_code_file(entry.name) and not entry.name.startswith("._")
    if entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS:
        return False
    return not any(os.path.exists(os.path.join(entry, name)) for name in _ENVIRONMENT_MARKERS)


def _is_ignored(ignore_files: list[Patterns], path: str, is_folder: bool) -> bool:
    """The nearest file with a matching pattern decides."""
    for patterns in reversed(ignore_files):
        verdict = patterns.ignores(path, is_folder)
        if verdict is not None:
            return verdict
    return False


def _ignore_files_above(top: str) -> list[Patterns]:
    """The ignore files between the repository's root and `top`, outermost first."""
    found: list[Patterns] = []
    for folder in ancestors(top):
        if folder != top:
            found = _read_ignore_file(folder, ".gitignore") + found
        if os.path.exists(os.path.join(folder, ".git")):
            in_force = _read_ignore_file(folder, ".git/info/exclude") + found
            # Whoever names an ignored folder wants it checked.
            return [patterns for patterns in in_force if not patterns.ignores(top, True)]
    return []


def _read_ignore_file(folder: str, name: str) -> list[Patterns]:
    """A list with that file's patterns, or an empty list if there is no such file."""
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        return []
    text = read_bytes(path, MAX_CODE_MB).decode("utf-8-sig", "surrogateescape")
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return [Patterns(folder, lines)]
