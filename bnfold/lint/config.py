"""The linter's settings, from `[tool.bnfold.lint]` in the nearest pyproject.toml with that table.

`RULES` maps each rule's code to its title. `Patterns` matches paths as .gitignore does. A bad
setting raises `LintError`, which holds the path of the pyproject.toml and a message for the user.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from bnfold.lint.discovery import Patterns
from bnfold.lint.findings import RULES, LintError
from bnfold.lint.source import MAX_CODE_MB, read_bytes

_KEYS = ("select", "ignore", "exclude", "strict")


class Config:
    """The settings of one table. `folder` holds its pyproject.toml."""

    def __init__(self, folder: str, table: dict[str, object]) -> None:
        for key in table:
            if key not in _KEYS:
                keys = ", ".join(_KEYS)
                raise ValueError(f"unknown key {key!r} in [tool.bnfold.lint]; the keys are {keys}")
        self.select = parse_codes(_strings(table, "select", list(RULES)))
        self.ignore = parse_codes(_strings(table, "ignore", []))
        self.exclude = Patterns(folder, _strings(table, "exclude", []))
        if self.exclude.invalid:
            pattern = self.exclude.invalid[0]
            raise ValueError(f"cannot exclude {pattern!r}; write it as in .gitignore, with slashes")
        self.strict = table.get("strict", False)
        if not isinstance(self.strict, bool):
            raise ValueError(
                "strict in [tool.bnfold.lint] must be true or false; write it without quotes"
            )


class Configs:
    """Finds the settings for each file. The arguments are command-line options.

    Each replaces the setting of its name, unless it is None.
    """

    def __init__(
        self,
        select: frozenset[str] | None,
        ignore: frozenset[str] | None,
        strict: bool | None = None,
    ) -> None:
        self._select = select
        self._ignore = ignore
        self._strict = strict
        self._by_folder: dict[str, Config] = {}

    def codes(self, path: str) -> frozenset[str]:
        """The rules that are switched on for a file."""
        config = self._for_folder(os.path.dirname(path))
        select = config.select if self._select is None else self._select
        ignore = config.ignore if self._ignore is None else self._ignore
        return select - ignore

    def is_strict(self, path: str) -> bool:
        """Whether to report the findings that are only guesses too."""
        if self._strict is not None:
            return self._strict
        return bool(self._for_folder(os.path.dirname(path)).strict)

    def excludes(self, path: str, is_folder: bool) -> bool:
        return bool(self._for_folder(os.path.dirname(path)).exclude.ignores(path, is_folder))

    def _for_folder(self, folder: str) -> Config:
        if folder not in self._by_folder:
            config = _read_config(folder)
            parent = os.path.dirname(folder)
            if config is None and parent != folder:
                config = self._for_folder(parent)
            self._by_folder[folder] = config or Config(folder, {})
        return self._by_folder[folder]


def parse_codes(names: Iterable[str]) -> frozenset[str]:
    """Normalize rule codes. Raises ValueError for one that does not exist."""
    codes = frozenset(name.strip().upper() for name in names) - {""}
    unknown = codes - RULES.keys()
    if unknown:
        raise ValueError(f"unknown rule code {min(unknown)!r}; the codes are {', '.join(RULES)}")
    return codes


def _strings(table: dict[str, object], key: str, default: list[str]) -> list[str]:
    value = table.get(key, default)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(
            f'{key} in [tool.bnfold.lint] must be a list of strings, as in {key} = ["..."]'
        )
    return value


def _read_config(folder: str) -> Config | None:
    path = os.path.join(folder, "pyproject.toml")
    if not os.path.isfile(path):
        return None
    table = _read_table(path)
    if table is None:
        return None
    try:
        return Config(folder, table)
    except ValueError as error:
        raise LintError(path, str(error)) from None


def _read_table(path: str) -> dict[str, object] | None:
    try:
        text = read_bytes(path, MAX_CODE_MB).decode("utf-8-sig")
        if "bnfold" not in text:
            return None  # This spares importing tomllib, which takes as long as checking a file.
        import tomllib

        table = tomllib.loads(text).get("tool", {}).get("bnfold", {}).get("lint")
        return None if table is None else dict(table.items())  # Only a table has `items`.
    except UnicodeError:
        problem = "is not UTF-8, the encoding that TOML requires; save it as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {error}; fix it there"
    except AttributeError:
        problem = "tool.bnfold.lint must be a table; start it with the line [tool.bnfold.lint]"
    raise LintError(path, problem)
