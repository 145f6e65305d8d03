"""Path patterns in the syntax of .gitignore."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


class Patterns:
    """The patterns of one file, which are relative to its folder."""

    def __init__(self, folder: str, lines: Iterable[str]) -> None:
        self._prefix = os.path.join(folder, "")
        self._patterns = [
            _Pattern(line.rstrip()) for line in lines if line.strip() and not line.startswith("#")
        ]

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """True if the last matching pattern ignores the path, False if it brings it back, None if none matches."""
        parts = path.removeprefix(self._prefix).split(os.sep)
        for pattern in reversed(self._patterns):
            if pattern.matches(parts, is_folder):
                return not pattern.negated
        return None

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether the path, or a folder that it lies in, is ignored."""
        while self._patterns and path.startswith(self._prefix) and path != self._prefix:
            if self.verdict(path, is_folder):
                return True
            path, is_folder = os.path.dirname(path), True
        return False


class _Pattern:
    def __init__(self, line: str) -> None:
        self.negated = line.startswith("!")
        line = line.removeprefix("!").removeprefix("./")
        self._folders_only = line.endswith("/")
        self._anchored = "/" in line.rstrip("/")
        line = re.sub(
            r"\\(.)", lambda escape: f"[{escape[1]}]" if escape[1] in "*?[" else escape[1], line
        )
        self._parts = line.replace("[^", "[!").strip("/").split("/")
        if self._parts[-1] == "**":
            self._parts.append("*")  # `a/**` is what lies in `a`, not `a` itself.

    def matches(self, parts: list[str], is_folder: bool) -> bool:
        if self._folders_only and not is_folder:
            return False
        if not self._anchored:
            return fnmatchcase(parts[-1], self._parts[-1])
        reached = {0}
        for pattern in self._parts:
            if pattern == "**":
                reached = set(range(min(reached), len(parts) + 1))
            else:
                reached = {
                    index + 1
                    for index in reached
                    if index < len(parts) and fnmatchcase(parts[index], pattern)
                }
            if not reached:
                return False
        return len(parts) in reached
