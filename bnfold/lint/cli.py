"""The `bnfold lint` command."""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bnfold.lint.checker import check_files
from bnfold.lint.config import Configs, parse_codes
from bnfold.lint.discovery import files_in
from bnfold.lint.findings import Finding, LintError
from bnfold.lint.output import FORMATS, Report, printable

# The analysis recurses through nested code, and through the calls that it follows.
_RECURSION_LIMIT = 6000
# Syntax trees are millions of long-lived objects, and the collector would keep walking them.
COLLECTOR_THRESHOLD = 1_000_000


def main(argv: Sequence[str] | None = None) -> int:
    """Check files and folders. Return 0 if they are clean, 1 for findings, 2 if something could not be checked."""
    try:
        options = _parser().parse_args(argv)
    except SystemExit as stop:
        return 2 if stop.code else 0
    errors: list[LintError] = []
    configs = Configs(options.select, options.ignore, options.strict)
    try:
        findings = _lint(options.paths or ["."], configs, errors)
    except LintError as error:
        findings, errors = [], [error]
    for failure in errors:
        failure.path = _shown(failure.path, options.paths)
        print(printable(f"error: {failure.path}: {failure.message}"), file=sys.stderr)
    for finding in findings:
        finding.path = _shown(finding.path, options.paths)
    written = _write(FORMATS[options.output_format](Report("lint", findings, errors)))
    return 2 if errors or not written else int(bool(findings))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bnfold lint",
        description="Find train/eval mistakes in PyTorch code, such as a forgotten model.eval(), without running it.",
        epilog="Exit status: 0 clean, 1 findings, 2 something could not be checked.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="scripts, notebooks or folders (default: .)"
    )
    add_report_options(parser)
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        help="also report what rests on a guess (default: no)",
    )
    return parser


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """The options that `bnfold watch` shares."""
    parser.add_argument("--output-format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument(
        "--select", type=_codes, metavar="CODES", help="report only these, as in BNF001,BNF003"
    )
    parser.add_argument("--ignore", type=_codes, metavar="CODES", help="do not report these")


def _codes(text: str) -> frozenset[str]:
    try:
        return parse_codes(text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _lint(paths: list[str], configs: Configs, errors: list[LintError]) -> list[Finding]:
    files: list[str] = []
    for path in map(os.path.abspath, paths):
        if os.path.isdir(path):
            files += files_in(path, configs.excludes, errors)
        elif not configs.excludes(path, False):
            files.append(path)
    with _room_for_user_code():
        strict = frozenset(filter(configs.is_strict, files))
        return check_files({path: configs.codes(path) for path in files}, errors, strict)


@contextmanager
def _room_for_user_code() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    thresholds = gc.get_threshold()
    gc.set_threshold(COLLECTOR_THRESHOLD, 10, 10)
    try:
        # The parser warns about the user's escape sequences and literals.
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)
        gc.set_threshold(*thresholds)


def _shown(path: str, arguments: list[str]) -> str:
    """The path to print: relative, unless the user gave it as absolute."""
    if any(
        os.path.isabs(argument) and path.startswith(os.path.normpath(argument))
        for argument in arguments
    ):
        return path
    return os.path.relpath(path)


def _write(report: str) -> bool:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(report, end="", flush=True)
    except OSError as error:
        # Python flushes again as it exits, and would complain about the same stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(
                f"error: cannot write the report: {error.strerror}; send it somewhere else",
                file=sys.stderr,
            )
            return False
    return True
