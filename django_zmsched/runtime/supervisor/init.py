"""Stands in for `runscheduler` as a container's process 1, which has to reap every orphan.

A replica cannot do that itself: it cannot tell an orphan from a handler's subprocess, and would
take the exit status that the handler waits for. So it becomes this small script, which imports
neither Django nor us, and which starts the command again as its only child.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

#: This environment variable names the descriptor from which the child reads our stop requests.
STOP_PIPE = "ZMSCHED_STOP_PIPE"
STOP, HURRY = b"s", b"h"


def become() -> NoReturn:
    """Replace the running program with this script."""
    # A blocked signal waits for the script. Process 1 would drop one that has no handler yet.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    sys.stdout.flush()
    script = [sys.executable, "-P", "-S", __file__]
    os.execve(sys.executable, [*script, sys.executable, *_arguments()], _environment())


def _arguments() -> list[str]:
    arguments = sys.orig_argv[1:]
    if sys.argv[0] in arguments and not os.path.exists(sys.argv[0]):
        # manage.py may have changed the directory, but Python has kept its full path.
        full_path = getattr(sys.modules["__main__"], "__file__", sys.argv[0])
        arguments[arguments.index(sys.argv[0])] = full_path
    return arguments


def _environment() -> dict[bytes, bytes]:
    """Return our environment, with each variable that we were started with put back.

    OpenTelemetry's launcher takes itself off PYTHONPATH, and would not instrument the child.
    """
    first: list[bytes] = []
    with suppress(OSError), open("/proc/self/environ", "rb") as listed:
        first = listed.read().split(b"\0")
    pairs = (each.partition(b"=") for each in first)
    return {**os.environb, **{name: value for name, equals, value in pairs if name and equals}}


def _run(command: list[str], requests: int) -> NoReturn:
    os.setsid()  # Ctrl-C then reaches the child only once, through us.
    os.set_inheritable(requests, True)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execve(command[0], command, {**os.environ, STOP_PIPE: str(requests)})


def main(command: list[str]) -> int:
    """Run the command, pass signals on to it, reap all that end, and return its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    requests, to_child = os.pipe()
    if not (child := os.fork()):
        _run(command, requests)
    request = STOP
    while True:
        number = signal.sigwait(signal.valid_signals())
        if number in (signal.SIGTERM, signal.SIGINT):
            # By a pipe, so that one SIGTERM to every process does not reach the child as two.
            os.write(to_child, request)
            request = HURRY
        elif number != signal.SIGCHLD:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
