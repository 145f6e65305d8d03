"""Write files so that they appear whole or not at all, together, and never in place of an input."""

import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import count
from pathlib import Path
from types import FrameType

from bnfold.errors import InputError

TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pkl")
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
SCRATCH_PREFIX = ".bnfold-"


class Transaction:
    """The files that one job writes. `transaction` makes one."""

    def __init__(self) -> None:
        self.worth_keeping: Callable[[Path, Path], bool] = lambda _path, _successor: False
        """Decides whether a file that is about to be replaced is kept as a backup."""
        self.kept: dict[Path, Path] = {}
        self.data_files: list[Path] = []
        """The external data files that were written beside a model."""
        self._scratch: list[Path] = []
        self._moves: list[tuple[Path, Path, Path | None]] = []
        self._judged: set[Path] = set()

    def unused_name(self, beside: Path, suffix: str = ".partial") -> Path:
        """A hidden scratch name in the same folder. Its file is removed when the transaction ends."""
        self._scratch.append(beside.with_name(f"{SCRATCH_PREFIX}{secrets.token_hex(6)}{suffix}"))
        return self._scratch[-1]

    def stage(self, like: Path) -> Path:
        """Create an empty scratch file beside `like`. It is private if `like` exists, since that may be private."""
        staged = self.unused_name(like)
        staged.touch(0o600 if like.exists() else 0o666, exist_ok=False)
        return staged

    def move(self, staged: Path, path: Path) -> None:
        """Put a scratch file in the place of `path`, whose permissions it takes."""
        self.keep_if_worth_it(path, staged)
        copy_permissions(path, staged)
        earlier = self._second_name(path) if os.path.lexists(path) else None
        self._moves.append((staged, path, earlier))
        os.replace(staged, path)

    def keep_if_worth_it(self, path: Path, successor: Path) -> None:
        is_first = path not in self._judged
        self._judged.add(path)
        if (
            is_first
            and path.is_file()
            and not path.is_symlink()
            and self.worth_keeping(path, successor)
        ):
            self.kept[path] = next(
                name for name in numbered(path, "bak") if not os.path.lexists(name)
            )
            self.move(self._second_name(path), self.kept[path])

    def _second_name(self, path: Path) -> Path:
        name = self.unused_name(path)
        try:
            os.link(path, name, follow_symlinks=False)
        except (OSError, NotImplementedError):  # the file system has no hard links
            shutil.copy2(path, name, follow_symlinks=False)
        return name

    def close(self, undo: bool) -> None:
        # Undo the moves last first, so that the files are consistent after every step.
        # If an undo fails, the scratch files stay, since they hold the earlier contents.
        for staged, path, earlier in reversed(self._moves if undo else ()):
            if not os.path.lexists(staged):
                os.replace(earlier, path) if earlier else path.unlink()
        for name in self._scratch:
            with suppress(OSError):
                name.unlink()


_current: ContextVar[Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def transaction() -> Iterator[Transaction]:
    """An error or a stop signal in the block puts every file back as it was. An inner block joins the outer one."""
    if outer := _current.get():
        yield outer
        return
    files, failed = Transaction(), True
    with _Stops() as stops:
        try:
            _current.set(files)
            yield files
            failed = False
        finally:
            stops.must_wait = True
            _current.set(None)
            files.close(undo=failed)


class _Stops:
    """Holds back a stop signal until the block has cleaned up, and then delivers it."""

    def __enter__(self) -> "_Stops":
        self.must_wait = False
        self._waiting: list[int] = []
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {
            n: handler
            for n in numbers
            if (handler := signal.getsignal(n)) not in (signal.SIG_IGN, None)
        }
        for number in self._handlers:
            signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if callable(handler) and not self.must_wait:
            handler(number, frame)
            return
        self._waiting.append(number)
        if not self.must_wait:
            self.must_wait = True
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
    """Copy the mode, and the owner and group where allowed. Does nothing if `source` does not exist."""
    if not source.exists():
        return
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(target, owner, group)
    os.chmod(target, stat.S_IMODE(status.st_mode))


def numbered(path: Path, suffix: str) -> Iterator[Path]:
    """PATH.suffix, PATH.1.suffix and so on. The names are UTF-8, so that a model can hold them."""
    name = path.name.encode(errors="ignore").decode()
    return (
        path.with_name(f"{name}{f'.{number}' if number else ''}.{suffix}") for number in count()
    )


def utf8_name(path: Path) -> str:
    """A UTF-8 name for a path, for libraries that need one. On Linux, /proc can stand in for the folder's name."""
    if _is_utf8(str(path)):
        return str(path)
    with suppress(OSError):
        status = path.parent.stat()
        folder = f"/proc/{os.getpid()}/fd/{_held_open(path.parent, status.st_dev, status.st_ino)}"
        if _is_utf8(path.name) and os.path.samefile(folder, path.parent):
            return f"{folder}/{path.name}"
    raise InputError(f"the path {path} is not UTF-8, as its file format needs. Rename it")


def _is_utf8(name: str) -> bool:
    return name.encode(errors="ignore").decode() == name


@cache
def _held_open(folder: Path, *_identity: int) -> int:
    return os.open(folder, os.O_RDONLY)


def is_same_file(first: Path, second: Path) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def check_unused(path: Path, used: Iterable[Path | None], what: str = "the output") -> None:
    if any(other and is_same_file(path, other) for other in used):
        raise InputError(
            f"{what} would overwrite {path}, which this run uses. Give {what} another name"
        )


def check_writable(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(
            f"cannot write {path}: it is a folder or a device. Give the name of a file"
        )
    if not os.path.isdir(path.parent):
        raise InputError(
            f"cannot write {path}: the folder {path.parent} does not exist. Create it first"
        )
