"""The "keeper": a small process that starts an isolated job's process and kills what is left.

Neither the job's process (the child) nor the replica can do that reliably: a handler can block all
threads, and a replica can be killed. This runs as a script, and imports neither Django nor us.

Its standard input is a socket to the replica. What arrives there goes on to the child's standard
input. When the socket closes, the keeper kills everything and sends the child's exit status.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

#: Seconds for which the child may cancel its queries before it gets SIGKILL. A query that is not
#: cancelled would keep running in the database after the child has died.
LAST_CALL = 0.3
_PR_SET_CHILD_SUBREAPER = 36


def children_of(pid: int) -> list[int]:
    """Return the pids of a process's children, or none if the system does not list them."""
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as listed:
                found += map(int, listed.read().split())
    return found


def _adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that even a daemon is found and killed."""
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wake_on_signals() -> int:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # Do not die of SIGTERM and the like, which systemd may send to every process of the service.
    # The replica decides when we end.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return woken


def _reap(child: int) -> int | None:
    """Return the child's exit status if it has ended. Adopted processes are reaped too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _orders(replica: int, readable: list[int]) -> bytes | None:
    # Check for the replica's death by pid, since a fork of it may keep the socket open.
    if os.getppid() != replica:
        return b""
    try:
        return os.read(0, 1024) if 0 in readable else None
    except ConnectionError:
        return b""


def _watch(replica: int, child: int, to_child: int, woken: int) -> int:
    deadline = None
    while (status := _reap(child)) is None:
        if deadline and time.monotonic() > deadline:
            return -signal.SIGKILL
        readable = select.select([woken] if deadline else [woken, 0], [], [], LAST_CALL / 3)[0]
        if woken in readable:
            os.read(woken, 1024)
        if orders := None if deadline else _orders(replica, readable):
            with suppress(OSError):
                os.write(to_child, orders)
        elif orders is not None:
            os.close(to_child)
            deadline = time.monotonic() + LAST_CALL
    return status


def _kill_all(child: int) -> None:
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    # When we kill a process, we adopt its children, so repeat until none is left. Processes that we
    # lack the permission to kill are skipped.
    while killed := [pid for pid in children_of(os.getpid()) if _kill(pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def main(replica: str, *command: str) -> None:
    woken = _wake_on_signals()
    _adopt_orphans()
    stdin, to_child = os.pipe()
    redirect = [(os.POSIX_SPAWN_DUP2, stdin, 0)]
    child = os.posix_spawn(command[0], command, os.environ, file_actions=redirect, setpgroup=0)
    try:
        status = _watch(int(replica), child, to_child, woken)
    finally:
        _kill_all(child)
    with suppress(OSError):
        os.write(0, str(status).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
