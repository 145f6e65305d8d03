"""Settings from `[tool.bnfold.lint]` in the nearest pyproject.toml that has that table."""

from __future__ import annotations

import os
from collections.abc import Iterable

from bnfold.lint.findings import RULES, LintError
from bnfold.lint.patterns import Patterns
from bnfold.lint.source import MAX_CODE_MB, read_bytes

_KEYS = ("select", "ignore", "exclude", "strict")


class Config:
    def __init__(
        self,
        select: frozenset[str],
        ignore: frozenset[str],
        exclude: Patterns,
        strict: bool = False,
    ) -> None:
        self.select = select
        self.ignore = ignore
        self.exclude = exclude
        self.strict = strict


class Configs:
    """Finds the settings for each folder. A command-line option replaces the setting of the same name."""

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
        config = self._for_folder(os.path.dirname(path))
        select = config.select if self._select is None else self._select
        return select - (config.ignore if self._ignore is None else self._ignore)

    def is_strict(self, path: str) -> bool:
        return (
            self._for_folder(os.path.dirname(path)).strict if self._strict is None else self._strict
        )

    def excludes(self, path: str, is_folder: bool) -> bool:
        return self._for_folder(os.path.dirname(path)).exclude.covers(path, is_folder)

    def _for_folder(self, folder: str) -> Config:
        if folder not in self._by_folder:
            config, parent = _read(folder), os.path.dirname(folder)
            if config is None and parent != folder:
                config = self._for_folder(parent)
            self._by_folder[folder] = config or Config(
                frozenset(RULES), frozenset(), Patterns(folder, [])
            )
        return self._by_folder[folder]


def parse_codes(names: Iterable[str]) -> frozenset[str]:
    codes = frozenset(name.strip().upper() for name in names) - {""}
    if unknown := sorted(codes - RULES.keys()):
        raise ValueError(f"unknown rule code {unknown[0]!r}; the codes are {', '.join(RULES)}")
    return codes


def _read(folder: str) -> Config | None:
    path = os.path.join(folder, "pyproject.toml")
    table = _table(path) if os.path.isfile(path) else None
    if table is None:
        return None
    settings: dict[str, list[str]] = {}
    strict = table.pop("strict", False)
    if not isinstance(strict, bool):
        raise LintError(
            path, "strict in [tool.bnfold.lint] must be true or false; write it without quotes"
        )
    for key, value in table.items():
        if key not in _KEYS:
            raise LintError(
                path, f"unknown key {key!r} in [tool.bnfold.lint]; the keys are {', '.join(_KEYS)}"
            )
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise LintError(
                path,
                f'{key} in [tool.bnfold.lint] must be a list of strings, as in {key} = ["..."]',
            )
        settings[key] = value
    try:
        select, ignore = (
            parse_codes(settings.get("select", RULES)),
            parse_codes(settings.get("ignore", [])),
        )
    except ValueError as error:
        raise LintError(path, str(error)) from None
    return Config(select, ignore, Patterns(folder, settings.get("exclude", [])), strict)


def _table(path: str) -> dict[str, object] | None:
    try:
        text = read_bytes(path, MAX_CODE_MB).decode("utf-8-sig")
        if "bnfold" not in text:
            return None  # Importing tomllib takes as long as checking a file.
        import tomllib

        table = tomllib.loads(text).get("tool", {}).get("bnfold", {}).get("lint")
        return None if table is None else dict(table.items())
    except UnicodeError:
        raise LintError(
            path, "is not UTF-8, the encoding that TOML requires; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise LintError(path, f"is not valid TOML: {error}; fix it there") from None
    except AttributeError:
        raise LintError(
            path, "tool.bnfold.lint must be a table; start it with the line [tool.bnfold.lint]"
        ) from None
