"""The user's other files: found on disk and parsed, never run."""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from itertools import islice

from bnfold.lint.discovery import ancestors, files_in
from bnfold.lint.findings import LintError
from bnfold.lint.flow.relevance import words_in
from bnfold.lint.source import MAX_CODE_MB, Source, read_bytes, read_source

MAX_FILES_SEARCHED = 2000
_MAX_FOLDERS_UP = 4
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
_SAVES_A_MODEL = re.compile(r"torch\.save\(\s*(?![^,\n]*state_dict)")
_PATH_CHANGE = re.compile(r"sys\.path\.(?:append|insert)(.*)")
_LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "numpy",
    "lightning",
}


class Project:
    def __init__(self) -> None:
        # Syntax trees are large, so only the recent ones stay.
        self.read = lru_cache(maxsize=256)(read_source)
        self.locate = lru_cache(maxsize=None)(self._locate)
        self._roots = lru_cache(maxsize=None)(_import_roots)
        self._texts = lru_cache(maxsize=2)(_texts_under)
        self._words_if_importing = lru_cache(maxsize=MAX_FILES_SEARCHED)(_words_if_importing)

    def try_read(self, path: str) -> Source | None:
        try:
            return self.read(path)
        except LintError:
            return None  # It is reported if it is itself one of the files to check.

    def _locate(self, folder: str, level: int, module: str) -> str | None:
        """The file, or the folder without `__init__.py`, that an import in `folder` names."""
        if level:
            roots = list(islice(ancestors(folder), level - 1, level))
        elif module.partition(".")[0] in _LIBRARIES:
            return None
        else:
            roots = self._roots(folder)
        stems = [os.path.join(root, *module.split(".")) for root in roots]
        files = (
            path for stem in stems for path in (os.path.join(stem, "__init__.py"), stem + ".py")
        )
        return next(filter(os.path.isfile, files), None) or next(filter(os.path.isdir, stems), None)

    def locate_import(self, importer: Source, level: int, module: str) -> str | None:
        """Like `locate`, and also in the folders that the importer's text adds to `sys.path`."""
        folder = os.path.dirname(importer.path)
        path = self.locate(folder, level, module)
        if (
            path
            or level
            or module.partition(".")[0] in _LIBRARIES
            or not importer.mentions(r"sys\.path\.")
        ):
            return path
        added = [
            re.findall(r"""["']/?([^"']+)["']""", line)
            for line in _PATH_CHANGE.findall(importer.text)
        ]
        folders = [
            os.path.normpath(os.path.join(root, *parts))
            for parts in added
            for root in self._roots(folder)
        ]
        inside = [
            other for other in folders if other.startswith(os.path.join(_project_root(folder), ""))
        ]
        return next(filter(None, (self.locate(other, 1, module) for other in inside)), None)

    def texts_around(self, path: str) -> dict[str, str]:
        """The path and text of each script in the project that holds `path`."""
        return self._texts(_project_root(os.path.dirname(path)))

    def importers(self, home: str, name: str) -> dict[str, str]:
        """The path and text of the other scripts that seem to use `name` from the file `home`, nearest first."""
        folder, file = os.path.split(home)
        homes = "|".join(
            re.escape(part) for part in (os.path.splitext(file)[0], os.path.basename(folder))
        )
        texts = (
            (path, text)
            for path, text in self.texts_around(home).items()
            if path != home and name in text
        )
        found = [
            (path, text) for path, text in texts if name in self._words_if_importing(text, homes)
        ]
        return dict(sorted(found, key=lambda pair: -len(os.path.commonpath([home, pair[0]]))))

    def savers(self, loader: str) -> list[str]:
        """The scripts that seem to pickle a whole model, in the folder of `loader` or else near it."""
        folder = os.path.dirname(loader)
        texts = self.texts_around(loader).items()
        paths = [
            path for path, text in texts if "torch.save(" in text and _SAVES_A_MODEL.search(text)
        ]
        near = [
            path for path in paths if path.startswith(os.path.join(os.path.dirname(folder), ""))
        ]
        return [path for path in paths if os.path.dirname(path) == folder] or near


def _words_if_importing(text: str, modules: str) -> frozenset[str]:
    """The words of a script, or none if it has no import that matches the pattern `modules`."""
    imports = re.search(rf"(?m)^[ \t]*(?:from|import)\b.*\b(?:{modules})\b", text)
    return words_in(text) if imports else frozenset()


def _is_root(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _ROOT_MARKS)


def _import_roots(folder: str) -> list[str]:
    """Scripts are started from their own folder or from one above it, and often add those to `sys.path`."""
    roots = []
    for root in islice(ancestors(folder), _MAX_FOLDERS_UP + 1):
        roots.append(root)
        if _is_root(root):
            return [*roots, os.path.join(root, "src"), os.path.join(root, "lib")]
    return roots


def _project_root(folder: str) -> str:
    top = folder
    for above in islice(ancestors(folder), _MAX_FOLDERS_UP + 1):
        if _is_root(above):
            return above
        if os.path.isfile(os.path.join(above, "__init__.py")):
            parent = os.path.dirname(above)
            top = above if os.path.basename(parent) == "site-packages" else parent
    return top


def _texts_under(root: str) -> dict[str, str]:
    texts = {}
    for path in islice(
        files_in(root, lambda path, is_folder: path.endswith(".ipynb"), []), MAX_FILES_SEARCHED
    ):
        try:
            texts[path] = read_bytes(path, MAX_CODE_MB).decode(errors="replace")
        except LintError:
            continue
    return texts
