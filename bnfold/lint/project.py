"""The files around those that are linted: find what an import names, and search their text.

Nothing is run or imported. A `Source` is a file's text and syntax tree. The searches supply
evidence that one file lacks, and so confirm or clear a suspected train/eval mistake: a helper's
callers may call `eval()` first, and a pickled model's layers show in the script that saved it.
"""

import os
import re
import sys
from functools import cache, lru_cache
from itertools import islice

from bnfold.lint.discovery import ancestors, files_in
from bnfold.lint.findings import LintError
from bnfold.lint.prefilter import identifiers_in, switches_modes
from bnfold.lint.source import MAX_CODE_MB, Source, read_bytes, read_source

_MAX_FILES_SEARCHED = 2000
_MAX_FOLDERS_UP = 4
_MIN_SHARE_OF_MODELS = 0.6  # The share that counts as "most models".
_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py")
_INSTALLED = {"torch", "torchvision", "timm", "transformers", "numpy", "lightning"}
_LIBRARIES = sys.stdlib_module_names | _INSTALLED
_SAVES_A_MODEL = r"torch\.save\(\s*(?![^,\n]*state_dict)"  # Not `net.state_dict()`.
_ANY_LAYER = r"nn\.(?:Conv|Linear|LSTM|GRU|Transformer|BatchNorm|Dropout)\w*\("
# BatchNorm, dropout, or an RNN with a dropout rate, but not in an import, a test or a comment.
_MODE_DEPENDENT_LAYER = (
    r"(?m)^(?![ \t]*(?:if|elif|import|from) )[^#\n]*(?:nn|F)\."
    r"(?:BatchNorm\dd|[dD]ropout(?:\dd)?|(?:LSTM|GRU)(?=\([^()]*dropout=(?!0\.?0?[,)])))\b"
)


class Project:
    """The files around the checked ones. Its caches last for one run of the linter."""

    def __init__(self) -> None:
        self.read = lru_cache(maxsize=256)(read_source)  # Syntax trees are large.
        self.locate = cache(self._locate)
        self.has_mode_dependent_models = cache(self._has_mode_dependent_models)
        self._import_roots = cache(_import_roots)
        self._texts_under = lru_cache(maxsize=2)(_texts_under)
        self._imports = lru_cache(maxsize=_MAX_FILES_SEARCHED)(_imports)

    def try_read(self, path: str) -> Source | None:
        try:
            return self.read(path)
        except LintError:
            return None  # It is reported if it is itself one of the files to check.

    def _locate(self, folder: str, level: int, module: str) -> str | None:
        """The file, or folder without `__init__.py`, for an import with `level` leading dots."""
        if level:
            roots = list(islice(ancestors(folder), level - 1, level))
        else:
            roots = self._import_roots(folder)
        stems = [os.path.join(root, *module.split(".")) for root in roots]
        for stem in stems:
            for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
                if os.path.isfile(path):
                    return path
        return next(filter(os.path.isdir, stems), None)

    def locate_import(self, importer: Source, level: int, module: str) -> str | None:
        """Like `locate`, and also in the project's folders that the importer adds to `sys.path`."""
        if not level and module.partition(".")[0] in _LIBRARIES:
            return None
        folder = os.path.dirname(importer.path)
        path = self.locate(folder, level, module)
        if path or level or not importer.mentions(r"sys\.path\."):
            return path
        top = _project_root(folder)
        for arguments in re.findall(r"sys\.path\.(?:append|insert)(.*)", importer.text):
            # Join the string literals, as in `os.path.join(HERE, "..", "models")`.
            strings = re.findall(r"""["']/?([^"']+)["']""", arguments)
            for root in self._import_roots(folder):
                added = os.path.normpath(os.path.join(root, *strings))
                # Level 1 looks in that very folder, as `from . import` does.
                if _is_inside(added, top) and self.locate(added, 1, module):
                    return self.locate(added, 1, module)
        return None

    def _texts_around(self, path: str) -> dict[str, str]:
        """The path and text of each script in the project that holds `path`."""
        return self._texts_under(_project_root(os.path.dirname(path)))

    def importers(self, home: str, name: str) -> dict[str, str]:
        """The path and text of the scripts that use `name` from the file `home`, nearest first."""
        found = [
            (path, text)
            for path, text in self._texts_around(home).items()
            if path != home and name in text
            if self._imports(text, home) and name in identifiers_in(text)
        ]
        return dict(sorted(found, key=lambda pair: -len(os.path.commonpath([home, pair[0]]))))

    def savers(self, loader: str) -> list[str]:
        """The scripts that pickle a whole model, in the folder of `loader` or else its parent's."""
        folder = os.path.dirname(loader)
        texts = self._texts_around(loader)
        paths = [path for path, text in texts.items() if re.search(_SAVES_A_MODEL, text)]
        beside = [path for path in paths if os.path.dirname(path) == folder]
        return beside or [path for path in paths if _is_inside(path, os.path.dirname(folder))]

    def method_only_runs_layers(self, user: str, method: str) -> bool:
        """Whether `net.method(x)`, in the file `user`, is a forward call whatever class `net` has.

        Each method of this name must be in a file with a `forward`, call a layer and set no mode.
        """
        start = f"def {method}(self"
        # This matches the `def` line, and captures the blank or deeper-indented lines after it.
        definition = re.compile(rf"(?m)^( +){re.escape(start)}.*((?:\n(?:\1[ )].*)?)*)")
        texts = [text for text in self._texts_around(user).values() if start in text]
        bodies = [match[2] for text in texts for match in definition.finditer(text)]
        if not bodies or not all("def forward" in text for text in texts):
            return False
        calls_layers = all(re.search(r"\bself(?:\.\w+)?\(", body) for body in bodies)
        return calls_layers and not any(map(switches_modes, bodies))

    def _has_mode_dependent_models(self, user: str) -> bool:
        """Whether most model files nearest to the file `user` have BatchNorm or dropout.

        If so, a model there whose own layers are not in view is taken to have them too.
        """
        models = {
            path: text
            for path, text in self._texts_around(user).items()
            if "def forward" in text and re.search(_ANY_LAYER, text)
        }
        for folder in ancestors(os.path.dirname(user)):
            nearest = [text for path, text in models.items() if _is_inside(path, folder)]
            if nearest:
                count = sum(bool(re.search(_MODE_DEPENDENT_LAYER, text)) for text in nearest)
                return count >= _MIN_SHARE_OF_MODELS * len(nearest)
        return False


def _imports(text: str, path: str) -> bool:
    """Whether a script has an import that names the file at `path`, or its folder."""
    folder, file = os.path.split(path)
    names = [re.escape(os.path.splitext(file)[0]), re.escape(os.path.basename(folder))]
    return bool(re.search(rf"(?m)^[ \t]*(?:from|import)\b.*\b(?:{'|'.join(names)})\b", text))


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def _is_root(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, marker)) for marker in _ROOT_MARKERS)


def _import_roots(folder: str) -> list[str]:
    """Where imports are looked up. A script is started from its own folder or one above it."""
    roots = []
    for root in islice(ancestors(folder), _MAX_FOLDERS_UP + 1):
        roots.append(root)
        if _is_root(root):
            return [*roots, os.path.join(root, "src"), os.path.join(root, "lib")]
    return roots


def _project_root(folder: str) -> str:
    """The repository's root, or else the folder that holds the outermost package."""
    top = folder
    for above in islice(ancestors(folder), _MAX_FOLDERS_UP + 1):
        if _is_root(above):
            return above
        if os.path.isfile(os.path.join(above, "__init__.py")):
            top = os.path.dirname(above)
            if os.path.basename(top) == "site-packages":  # Its neighbours are other projects.
                top = above
    return top


def _texts_under(root: str) -> dict[str, str]:
    texts = {}
    scripts = files_in(root, excludes=lambda path, is_folder: path.endswith(".ipynb"), errors=[])
    for path in islice(scripts, _MAX_FILES_SEARCHED):
        try:
            texts[path] = read_bytes(path, MAX_CODE_MB).decode(errors="replace")
        except LintError:
            continue
    return texts
