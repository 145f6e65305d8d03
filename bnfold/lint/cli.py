"""The `bnfold lint` command: parse the arguments, list the files, check them and print.

`Configs` gives each file its settings from pyproject.toml. A `Finding` is one reported mistake, and
a `LintError` is a file or setting that could not be used. `printable` escapes control characters.
"""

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
from bnfold.lint.discovery import files_in, is_code_file
from bnfold.lint.findings import Finding, LintError, ParseError
from bnfold.lint.output import FORMATS, Report, printable

# The analysis recurses through nested code, and through the calls that it follows.
_RECURSION_LIMIT = 6000
# Syntax trees are millions of long-lived objects, and the collector would keep walking them.
COLLECTOR_THRESHOLD = 1_000_000


def main(argv: Sequence[str] | None = None) -> int:
    """Check files and folders, and print the findings.

    Args:
        argv: The arguments after `bnfold lint`, such as `["--strict", "src"]`. The default is
            `sys.argv[1:]`.

    Returns:
        0 if the code is clean, 1 if there are findings, 2 if something could not be checked.
    """
    if argv is None:
        argv = sys.argv[1:]
    try:
        options = _parser().parse_args([_protect_file_name(argument) for argument in argv])
    except SystemExit as stop:
        return 2 if stop.code else 0

    errors: list[LintError] = []
    configs = Configs(options.select, options.ignore, options.strict)
    try:
        findings = _lint(options.paths or ["."], configs, errors)
    except LintError as bad_settings:
        findings = []
        errors = [bad_settings]

    for error in errors:
        error.path = _display_path(error.path, options.paths)
        print(printable(f"{error.level}: {error.path}: {error.message}"), file=sys.stderr)
    for finding in findings:
        finding.path = _display_path(finding.path, options.paths)
    report = Report("lint", findings, errors)
    was_written = _write(FORMATS[options.output_format](report))
    if report.failed or not was_written:
        return 2
    return 1 if findings else 0


def _protect_file_name(argument: str) -> str:
    """Turn a file named `-x.py` into `./-x.py`. pre-commit puts no `--` before file names."""
    if argument.startswith("-") and is_code_file(argument) and os.path.isfile(argument):
        return os.path.join(os.curdir, argument)
    return argument


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bnfold lint",
        description="Find train/eval mistakes in PyTorch code, such as a forgotten model.eval(), "
        "without running it.",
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
    """Add the options that `bnfold watch` shares."""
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


def _lint(arguments: list[str], configs: Configs, errors: list[LintError]) -> list[Finding]:
    named = [os.path.abspath(argument) for argument in arguments]
    files: list[str] = []
    for path in named:
        if os.path.isdir(path):
            files += files_in(path, configs.excludes, errors)
        elif not configs.excludes(path, False):
            files.append(path)
    with _analysis_settings():
        findings = check_files(files, configs, errors)
    # A file that does not parse fails the run only if the user named it. Many folders hold a
    # Python 2 script or a half-written notebook cell.
    for error in errors:
        if isinstance(error, ParseError) and error.path not in named:
            error.level = "warning"
    return findings


@contextmanager
def _analysis_settings() -> Iterator[None]:
    """Set Python up for deep recursion and many objects, and restore it afterwards."""
    limit = sys.getrecursionlimit()
    thresholds = gc.get_threshold()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    gc.set_threshold(COLLECTOR_THRESHOLD, 10, 10)
    try:
        # The parser warns about the user's escape sequences and literals.
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)
        gc.set_threshold(*thresholds)


def _display_path(path: str, arguments: list[str]) -> str:
    """The path to print: relative, unless the user gave it as absolute."""
    for argument in arguments:
        if os.path.isabs(argument) and path.startswith(os.path.normpath(argument)):
            return path
    return os.path.relpath(path)


def _write(report: str) -> bool:
    """Print the report. Return whether that worked, or nobody wanted it, as with `| head`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(report, end="", flush=True)
    except OSError as error:
        # Python flushes again as it exits, and would complain about the same stream.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            message = f"error: cannot write the report: {error.strerror}; send it somewhere else"
            print(message, file=sys.stderr)
            return False
    return True
