"""Run the program of `bnfold watch` in a `python` of its own, and pass signals on to it.

The command reports the train/eval mistakes that a program makes as it runs. The folder `startup`
goes first on PYTHONPATH, so its `sitecustomize` starts a watcher in the program, and in the Python
processes that the program starts.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.3
_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")

# A signal that is sent to the command alone must reach the program. But Ctrl-C and job schedulers
# signal every process, and the program must not get a signal twice. A third process, the relay,
# tells the two apart. It has those signals blocked, and reads from its input the program's id and
# then each signal that the command got. If that signal is pending for the relay too, everyone got
# it. Otherwise the relay passes it on. If its input ends, the command was killed outright, and the
# relay kills the program.
_RELAY = """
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


def run(arguments: Sequence[str], folder: str, poll: Callable[[], None]) -> int:
    """Run `python ARGUMENTS`, calling `poll` meanwhile. A signal gives a negative status.

    The watcher in each of the program's processes saves its findings so far in `folder`.
    """
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "BNFOLD_WATCH_FOLDER": folder,
        "BNFOLD_WATCH_PREFIX": sys.prefix,  # a Python of another environment is not watched
    }
    # The program inherits every open file, as it would from the shell.
    program = subprocess.Popen([sys.executable, *arguments], env=environment, close_fds=False)
    with _relaying_signals(program.pid, arguments):
        while True:
            with suppress(subprocess.TimeoutExpired):
                return program.wait(_POLL_SECONDS)
            poll()


@contextmanager
def _relaying_signals(program: int, arguments: Sequence[str]) -> Iterator[None]:
    if sys.platform == "win32":
        # The console gives Ctrl-C to both processes, and there are no other signals.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield
        return
    numbers = [getattr(signal, name) for name in _RELAYED]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # the relay inherits this block
    # With the program's arguments, a `pkill -f` that matches the program matches the relay too.
    command = [sys.executable, "-I", "-S", "-c", _RELAY, *arguments]
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as relay:

        def send(number: int, _frame: object = None) -> None:
            assert relay.stdin is not None
            with suppress(BrokenPipeError):
                relay.stdin.write(b"%d\n" % number)

        send(program)
        handlers = {number: signal.signal(number, send) for number in numbers}
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            yield
        finally:
            relay.kill()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def die_of(number: int) -> int:
    """End as the program did, so that a shell or a parent process sees the same signal."""
    import resource

    # A core dump of this process would replace the program's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
