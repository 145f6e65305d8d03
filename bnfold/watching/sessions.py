"""The two ways to start the watcher: around a block of code, and for a whole process.

A `Watcher` hooks into PyTorch to find train/eval mistakes as the program runs, and now and then
publishes a `Snapshot` of its findings. For a block, a `Reporter` prints them at once, by the rule
settings in pyproject.toml (`Configs`). A process under `bnfold watch` saves them for the command.

After an exception (`has_failed`), the watcher draws no conclusion from what never happened, such as
a backward pass that was still to come.
"""

import atexit
import multiprocessing.util
import os
import sys
import time
from pathlib import Path

from bnfold.errors import InputError
from bnfold.lint.config import Configs
from bnfold.lint.findings import LintError
from bnfold.watching.reporting import ModeFinding, Reporter, Snapshot
from bnfold.watching.watcher import Watcher


class Watch:
    """The context manager that `bnfold.watch()` returns."""

    def __init__(self) -> None:
        self._reporter = Reporter(Configs(select=None, ignore=None))
        self._is_open = False

    @property
    def findings(self) -> tuple[ModeFinding, ...]:
        """All findings after the block. Inside it, those that are already certain."""
        return tuple(self._reporter.findings)

    @property
    def summary(self) -> str:
        """One line that says what was watched, and what could not be."""
        return self._reporter.summary

    def __enter__(self) -> "Watch":
        if self._is_open:
            raise InputError("this block is already open; call bnfold.watch() for each inner block")
        configs = Configs(select=None, ignore=None)
        try:
            configs.codes(os.path.abspath("__main__.py"))  # refuse bad settings before the block
        except LintError as error:
            raise InputError(str(error)) from None
        self._reporter = Reporter(configs)
        self._process = os.getpid()
        self._watcher = Watcher(self._publish, is_with_block=True)
        self._is_open = True
        return self

    def _publish(self, snapshot: Snapshot) -> None:
        if os.getpid() == self._process:  # and not a forked worker of a data loader
            self._reporter.update([snapshot], has_ended=False)

    def __exit__(self, error_type: object, *_: object) -> None:
        self._is_open = False
        self._watcher.stop(has_failed=error_type not in (None, SystemExit))
        self._reporter.update([self._watcher.snapshot], has_ended=True)
        self._reporter.write_last_lines()


def watch_process(folder: str) -> None:
    """Watch this process and its forks until they end, with a snapshot of each in `folder`."""
    paths: dict[int, Path] = {}  # by process id, since a fork inherits this function's state

    def publish(snapshot: Snapshot) -> None:
        process = os.getpid()
        if process not in paths:
            paths[process] = Path(folder, f"{time.time_ns()}-{process}.json")
        snapshot.save(paths[process])

    def stop() -> None:
        # Python sets `sys.last_value` when an exception ends the program.
        watcher.stop(has_failed=hasattr(sys, "last_value"))

    def stop_with_worker(_: object) -> None:  # a worker of multiprocessing skips atexit
        multiprocessing.util.Finalize(None, stop, exitpriority=0)

    watcher = Watcher(publish, is_with_block=False)
    atexit.register(stop)
    multiprocessing.util.register_after_fork(watcher, stop_with_worker)
