"""Run the user's program in a real `python` of its own, and stand in for it towards whoever sends signals."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")

# Ctrl-C and job schedulers signal every process, and the program must not get such a signal twice. This bystander
# blocks signals, and passes on those that missed it. If the command is killed outright, it kills the program.
_BYSTANDER = """
import os, signal, sys, time
program = int(input())
for line in sys.stdin:
    time.sleep(0.05)
    if int(line) in signal.sigpending():
        signal.sigwait([int(line)])
    else:
        os.kill(program, int(line))
os.kill(program, signal.SIGKILL)
"""


def run(arguments: Sequence[str], folder: Path) -> int:
    """Runs `python ARGUMENTS`, whose processes leave their records in `folder`. A signal gives a negative status."""
    paths = [
        str(Path(__file__).with_name("startup")),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    added = {
        "PYTHONPATH": os.pathsep.join(paths),
        "BNFOLD_WATCH_FOLDER": str(folder),
        "BNFOLD_WATCH_PREFIX": sys.prefix,
    }
    program = subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | added, close_fds=False
    )
    with _relaying(program.pid, arguments):
        return program.wait()


@contextmanager
def _relaying(program: int, arguments: Sequence[str]) -> Iterator[None]:
    if (
        sys.platform == "win32"
    ):  # the console gives Ctrl-C to both processes, and there are no other signals
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield
        return
    numbers = [getattr(signal, name) for name in _RELAYED]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    # It is given the program's arguments so that a `pkill -f` which matches the program matches it too.
    command = [sys.executable, "-I", "-S", "-c", _BYSTANDER, *arguments]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, bufsize=0
    ) as bystander:

        def tell(number: int, _: object = None) -> None:
            assert bystander.stdin is not None
            with suppress(BrokenPipeError):
                bystander.stdin.write(b"%d\n" % number)

        tell(program)
        handlers = {number: signal.signal(number, tell) for number in numbers}
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            yield
        finally:
            bystander.kill()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def die_of(number: int) -> int:
    """Ends as the program did, so that a shell or a parent process sees the same signal."""
    import resource

    resource.setrlimit(
        resource.RLIMIT_CORE, (0, 0)
    )  # a core dump of this process would replace the program's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
