"""Write files so that they appear whole or not at all, together, and never in place of an input.

Every output of bnfold goes through here: models, their external data and the HTML report.

    with transaction():                    # optional: both files are written, or neither
        with replacing(model_path) as staged:
            staged.write_bytes(model)
        with replacing(report_path) as staged:
            staged.write_text(report)

Each file is first written under a hidden scratch name, and then renamed. A `Transaction` keeps a
second name for whatever it replaces, so that it can put everything back if a later step fails.
"""

import filecmp
import os
import secrets
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from bnfold.errors import InputError

TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pkl")
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
SCRATCH_PREFIX = ".bnfold-"


class _Move(NamedTuple):
    staged: Path
    path: Path
    replaced: Path | None
    """A second name of the file that stood at `path`."""


class Transaction:
    """The files that one job writes. `transaction` makes one."""

    def __init__(self) -> None:
        self.protected: set[Path] = set()
        """The paths whose present file is kept as a backup, unless the new one has its bytes."""
        self.backups: dict[Path, Path] = {}
        """Each protected path that was replaced, with its backup."""
        self.data_files: list[Path] = []
        """The external data files that were written beside a model."""
        self._scratch: list[Path] = []
        self._moves: list[_Move] = []
        self._locks = ExitStack()

    def unused_name(self, beside: Path, suffix: str = ".partial") -> Path:
        """A hidden scratch name in the same folder. Its file is removed at the end."""
        self._scratch.append(beside.with_name(f"{SCRATCH_PREFIX}{secrets.token_hex(6)}{suffix}"))
        return self._scratch[-1]

    def stage(self, like: Path) -> Path:
        """Create an empty scratch file beside `like`, and keep it private if `like` exists."""
        staged = self.unused_name(like)
        staged.touch(0o600 if like.exists() else 0o666, exist_ok=False)
        return staged

    def lock_folder(self, path: Path) -> None:
        """Wait for other runs that write a model and its data beside `path`, and keep them out.

        Two files cannot be renamed at once, so two such runs must take turns.
        """
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # some network file systems have no locks
                folder = os.open(path.parent, os.O_RDONLY)
                self._locks.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)

    def move(self, staged: Path, path: Path) -> None:
        """Put a scratch file in the place of `path`, whose permissions it takes."""
        if path in self.protected and not has_same_bytes(path, staged):
            self.back_up(path)
        copy_permissions(path, staged)
        replaced = self._second_name(path) if os.path.lexists(path) else None
        self._moves.append(_Move(staged, path, replaced))
        os.replace(staged, path)

    def back_up(self, path: Path) -> None:
        """If `path` is protected, give its file a free name such as PATH.bak."""
        if path in self.protected and path.is_file() and not path.is_symlink():
            backup = next(name for name in numbered(path, "bak") if not os.path.lexists(name))
            self.move(self._second_name(path), backup)
            self.backups[path] = backup
        self.protected.discard(path)

    def close(self, undo: bool) -> None:
        """Remove the scratch files, after putting every file back if `undo` is set."""
        with self._locks:
            if undo:
                self._undo()  # if this fails, the scratch files stay: they hold the old contents
            for name in self._scratch:
                with suppress(OSError):
                    name.unlink()

    def _undo(self) -> None:
        # The last move goes first, so that the files are consistent after every step.
        for staged, path, replaced in reversed(self._moves):
            if os.path.lexists(staged):
                continue  # this move never happened
            if replaced:
                os.replace(replaced, path)
            else:
                path.unlink()

    def _second_name(self, path: Path) -> Path:
        name = self.unused_name(path)
        try:
            os.link(path, name, follow_symlinks=False)
        except (OSError, NotImplementedError):  # the file system has no hard links
            shutil.copy2(path, name, follow_symlinks=False)
        return name


_current: ContextVar[Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def transaction() -> Iterator[Transaction]:
    """An error or a stop signal in the block puts every file back. Inner blocks join outer ones."""
    outer = _current.get()
    if outer:
        yield outer
        return
    files = Transaction()
    failed = True
    with _DelayedSignals() as signals:
        try:
            _current.set(files)
            yield files
            failed = False
        finally:
            signals.is_cleaning_up = True
            _current.set(None)
            files.close(undo=failed)


class _DelayedSignals:
    """Lets a block clean up before a stop signal ends the process.

    The first signal raises an exception. Any that comes during the clean-up waits for its end.
    """

    def __enter__(self) -> "_DelayedSignals":
        self.is_cleaning_up = False
        self._waiting: list[int] = []
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.getsignal(number)
                    signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if self.is_cleaning_up:
            self._waiting.append(number)
        elif callable(handler):
            handler(number, frame)
        else:  # the default action would end the process at once, so raise it again on exit
            self._waiting.append(number)
            self.is_cleaning_up = True
            raise SystemExit(128 + number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self._waiting:
            signal.raise_signal(number)


@contextmanager
def writing(path: Path) -> Iterator[Transaction]:
    """A transaction that turns an OSError into "cannot write `path`"."""
    check_writable(path)
    try:
        with transaction() as files:
            yield files
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}. Choose another output path"
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the yielded path. It takes the place of `path` only if the block ends well."""
    with writing(path) as files:
        staged = files.stage(path)
        yield staged
        files.move(staged, path)


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the mode, and the owner and group where allowed, if `source` exists."""
    if not source.exists():
        return
    status = source.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
        with suppress(OSError):
            os.chown(target, status.st_uid, -1)
    os.chmod(target, stat.S_IMODE(status.st_mode))


def numbered(path: Path, suffix: str) -> Iterator[Path]:
    """PATH.suffix, PATH.1.suffix and so on. The names are UTF-8, so that a model can hold them."""
    name = path.name.encode(errors="ignore").decode()
    yield path.with_name(f"{name}.{suffix}")
    for number in count(1):
        yield path.with_name(f"{name}.{number}.{suffix}")


def utf8_name(path: Path) -> str:
    """The path as text, for the libraries that take only UTF-8. Raises `InputError` otherwise."""
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        raise InputError(
            f"the path {path} is not UTF-8, as its file format needs. Rename it"
        ) from None


def has_same_bytes(first: Path, second: Path) -> bool:
    """Whether both are files, with the same contents."""
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths name one file, by any link, or would once it exists."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def check_unused(path: Path, used: Iterable[Path | None], what: str = "the output") -> None:
    """Raise `InputError` if `path` is one of the files that the run uses."""
    if any(other and is_same_file(path, other) for other in used):
        raise InputError(
            f"{what} would overwrite {path}, which this run uses. Give {what} another name"
        )


def check_writable(path: Path) -> None:
    """Raise `InputError` if no plain file can stand at `path`."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(
            f"cannot write {path}: it is a folder or a device. Give the name of a file"
        )
    if not os.path.isdir(path.parent):
        raise InputError(
            f"cannot write {path}: the folder {path.parent} does not exist. Create it first"
        )
