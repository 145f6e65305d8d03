"""The `bnfold` command: a thin layer over `api` and `pipeline`.

Slow libraries are imported inside the functions that need them, so that `--help` and the
pre-commit hook start at once.
"""

import sys
from collections.abc import Sequence

from bnfold.cli.streams import guarded


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or those of the process. Returns its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["lint"]:  # it has its own parser, which loads faster than click
        from bnfold import lint

        with guarded(annotates=True):
            return lint.main(arguments[1:])
    if arguments[:1] == ["watch"]:  # the program's arguments and signals must bypass click
        from bnfold.watching import cli as watch

        return watch.main(arguments[1:])
    from bnfold.cli.commands import run

    with guarded():
        return run(arguments)
