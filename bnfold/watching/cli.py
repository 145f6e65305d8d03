"""The `bnfold watch` command.

It runs a user's Python program, and reports where its models run in the wrong train or eval mode.
The program runs in a process of its own. Each of its processes keeps a snapshot of its findings in
a temporary folder, where the command reads them, so a crash or a kill loses no report. A `Reporter`
joins them and prints what is new. The options, settings and errors are those of the linter.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bnfold.lint.cli import add_report_options
from bnfold.lint.config import Configs
from bnfold.lint.findings import LintError
from bnfold.lint.output import printable
from bnfold.watching import program
from bnfold.watching.reporting import Reporter, Snapshot, replace_file, write_to_stderr

_ERROR_STATUS = 2


def main(argv: Sequence[str]) -> int:
    """Return the program's status if it fails, else 1 for findings, 2 for an error, or 0."""
    try:
        options, arguments = _parse(list(argv))
    except SystemExit as stop:
        return _ERROR_STATUS if stop.code else 0
    configs = Configs(options.select, options.ignore)
    script = "__main__.py" if arguments[0] == "-m" else arguments[0]
    try:
        # Refuse bad settings and a bad output file now, and not after hours of training.
        configs.codes(os.path.abspath(script))
        output = _OutputFile(options.output_file, script) if options.output_file else None
    except LintError as error:
        write_to_stderr(printable(f"error: {error}") + "\n")
        return _ERROR_STATUS

    # With an output file, the chosen format goes there, and the terminal gets plain text.
    reporter = Reporter(configs, "text" if output else options.output_format)
    with tempfile.TemporaryDirectory(prefix="bnfold-watch-", ignore_cleanup_errors=True) as folder:

        def update(has_ended: bool = False) -> None:
            snapshots = [Snapshot.load(path) for path in sorted(Path(folder).glob("*.json"))]
            reporter.update(snapshots, has_ended)
            if output:
                output.write(reporter, options.output_format, has_ended)

        status = program.run(arguments, folder, update)
        update(has_ended=True)
    if not output and options.output_format in ("json", "sarif"):
        write_to_stderr(reporter.report(options.output_format))
    reporter.write_last_lines()
    if status < 0:  # a signal killed the program
        return program.die_of(-status)
    if status == 0 and reporter.errors:
        return _ERROR_STATUS
    return status or int(bool(reporter.findings))


class _OutputFile:
    """A file is rewritten whenever the report changes. A stream gets the report at the end."""

    def __init__(self, name: str, script: str) -> None:
        self._name = name
        self._path = Path(name).resolve()
        self._text: str | None = None
        # /dev/stdout may be redirected to a log file, and the program's output there must stay.
        self._descriptor = _standard_stream_at(name)
        is_device = os.path.exists(name) and not os.path.isfile(name)
        self._is_stream = is_device or self._descriptor is not None
        if name.lower().endswith((".py", ".ipynb")) or self._path == Path(script).resolve():
            raise LintError(name, "is source code; give --output-file another name")
        if os.path.isdir(name) or not (self._is_stream or os.access(self._path.parent, os.W_OK)):
            advice = "give --output-file a file in a writable folder"
            raise LintError(name, f"cannot be written; {advice}")

    def write(self, reporter: Reporter, format_name: str, has_ended: bool) -> None:
        text = reporter.report(format_name)
        try:
            if self._is_stream and has_ended:
                target = os.dup(self._descriptor) if self._descriptor else self._name
                with open(target, "wb") as stream:
                    stream.write(text.encode("utf-8", "backslashreplace"))
            elif not self._is_stream and (has_ended or text != self._text):
                replace_file(self._path, text)
                self._text = text
        except OSError as error:
            if has_ended:
                reporter.errors[self._name] = f"cannot be written: {error.strerror}"


def _standard_stream_at(name: str) -> int | None:
    """1 or 2, if standard output or standard error goes to this file."""
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samefile(name, descriptor):
                return descriptor
    return None


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Split the command line into our options and the arguments for `python`."""
    parser = argparse.ArgumentParser(
        prog="bnfold watch",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS...]\n       %(prog)s [OPTIONS] -m MODULE [ARGS...]",
        description="Run a Python program, and report where its models run in the wrong mode.",
        epilog="Exit status: the program's if it fails, else 0 clean, 1 findings, 2 an error.",
        allow_abbrev=False,
    )
    add_report_options(parser)
    parser.add_argument("--output-file", metavar="FILE", help="also keep the report in this file")

    # Our options end at the script or at -m. Each long option takes one value.
    end = 0
    while end < len(argv) and argv[end].startswith("-"):
        if argv[end] == "--" or argv[end].startswith("-m"):
            break
        end += 2 if argv[end].startswith("--") and "=" not in argv[end] else 1
    options = parser.parse_args(argv[:end])
    arguments = argv[end:]
    if arguments[:1] == ["--"]:
        del arguments[0]
    if arguments in ([], ["-m"]):
        parser.error("name the program to run, as in: bnfold watch train.py --epochs 1")

    program = arguments[0]
    if program.startswith("-m"):
        if program != "-m":  # as in -mpytest
            arguments[:1] = ["-m", program[2:]]
    elif program.lower().endswith(".ipynb"):
        parser.error("a notebook cannot be run here; put `with bnfold.watch():` in its cells")
    elif not os.path.exists(program):
        advice = "give a script, or -m MODULE, without 'python'"
        parser.error(printable(f"there is no file '{program}'; {advice}"))
    return options, arguments
