"""The `bnfold` command: a thin layer over `api`."""

import sys
from collections.abc import Sequence

from bnfold.cli.streams import guarded


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["lint"]:  # it needs only the standard library, and must start fast
        from bnfold import lint

        with guarded(annotates=True):
            return lint.main(arguments[1:])
    if arguments[:1] == ["watch"]:  # the program's arguments and signals must bypass click
        from bnfold.watching import cli as watch

        return watch.main(arguments[1:])
    from bnfold.cli.commands import run

    with guarded():
        return run(arguments)
