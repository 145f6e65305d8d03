"""The `bnfold watch` command."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bnfold.lint.cli import add_report_options
from bnfold.lint.config import Configs
from bnfold.lint.findings import Finding, LintError
from bnfold.lint.output import FORMATS, Report, printable
from bnfold.watch import program
from bnfold.watch.findings import findings_of
from bnfold.watch.record import read_records
from bnfold.watch.sources import Sources

_CANNOT_DO = 2


def main(argv: Sequence[str]) -> int:
    """Returns the program's status if it fails, else 1 for findings, or 2 if it could not be watched."""
    try:
        options, arguments = _parse(list(argv))
    except SystemExit as stop:
        return _CANNOT_DO if stop.code else 0
    configs, is_module = Configs(options.select, options.ignore), arguments[0] == "-m"
    target = arguments[is_module]
    try:
        # Refuse bad settings and a bad output file now, and not after hours of training.
        configs.codes(os.path.abspath("__main__.py" if is_module else target))
        _check_output(options.output_file, target)
    except LintError as error:
        _complain([error])
        return _CANNOT_DO
    with tempfile.TemporaryDirectory(prefix="bnfold-watch-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        status = program.run(arguments, folder)
        records = read_records(folder)
        faults = {record.fault for record in records if record.fault}
        faults |= {path.read_text("utf-8") for path in folder.glob("cannot-start")}
        advice = "check that torch is a version that bnfold supports, and if so please report this"
        errors = [
            LintError(target, f"could not be watched to its end ({fault}); {advice}")
            for fault in sorted(faults)
        ]
        sources = Sources(folder, target.partition(".")[0] if is_module else None)
        findings = findings_of(records, status == 0, sources, configs, errors)
    _report(findings, errors, options)
    if status < 0:
        return program.die_of(-status)
    return status or (_CANNOT_DO if errors else int(bool(findings)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bnfold watch",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS...]\n       %(prog)s [OPTIONS] -m MODULE [ARGS...]",
        description="Run a Python program unchanged, then report where its PyTorch models ran in the wrong mode.",
        epilog="Exit status: the program's if it fails, else 0 clean, 1 findings, 2 it could not be watched.",
        allow_abbrev=False,
    )
    add_report_options(parser)
    parser.add_argument(
        "--output-file", metavar="FILE", help="write the report here (default: standard error)"
    )
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's options, and the arguments for `python`. All that follows the program is the program's."""
    parser, start = _parser(), 0
    while (
        start < len(argv)
        and argv[start].startswith("-")
        and argv[start] != "--"
        and argv[start][:2] != "-m"
    ):
        takes_value = argv[start].startswith("--") and "=" not in argv[start]
        start += 2 if takes_value else 1
    options, arguments = parser.parse_args(argv[:start]), argv[start:]
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    if arguments and arguments[0].startswith("-m") and arguments[0] != "-m":
        arguments[:1] = ["-m", arguments[0][2:]]
    if arguments in ([], ["-m"]):
        parser.error("name the program to run, as in: bnfold watch train.py --epochs 1")
    if arguments[0] != "-m" and not os.path.exists(arguments[0]):
        parser.error(
            printable(
                f"there is no file '{arguments[0]}'. Give a script, or -m MODULE, without 'python'"
            )
        )
    return options, arguments


def _check_output(path: str | None, script: str) -> None:
    if path is None:
        return
    if path.lower().endswith((".py", ".ipynb")) or os.path.realpath(path) == os.path.realpath(
        script
    ):
        raise LintError(
            path, "is source code, which the report would replace; give --output-file another name"
        )
    if os.path.isdir(path) or not os.access(
        path if os.path.exists(path) else os.path.dirname(path) or ".", os.W_OK
    ):
        raise LintError(
            path, "cannot be written; give --output-file a file in a folder that exists"
        )


def _report(findings: list[Finding], errors: list[LintError], options: argparse.Namespace) -> None:
    report = FORMATS[options.output_format](Report("watch", findings, errors))
    if options.output_file is not None:
        try:
            Path(options.output_file).write_text(report, "utf-8", "backslashreplace")
        except OSError as error:
            errors.append(
                LintError(
                    options.output_file, f"cannot be written: {error.strerror}; the report follows"
                )
            )
        else:
            report = ""
    _complain(errors)
    if report:
        _tell(f"\n{report}")  # a progress bar may have left its line open


def _complain(errors: list[LintError]) -> None:
    for error in errors:
        _tell(printable(f"error: {error.path}: {error.message}") + "\n")


def _tell(text: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)
