"""Pipes between our own processes, which also work on Windows and under gevent."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from typing import Any


def share(descriptor: int) -> tuple[str, dict[str, Any]]:
    """Return a name by which a child can `take` a descriptor, and the options for its `Popen`."""
    if sys.platform == "win32":
        import msvcrt

        os.set_handle_inheritable(handle := msvcrt.get_osfhandle(descriptor), True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return str(handle), {"startupinfo": inherited}
    return str(descriptor), {"pass_fds": [descriptor]}


def take(variable: str) -> int | None:
    """Return the descriptor that our parent has named in an environment variable, if it has.

    Neither is passed on, or a `runscheduler` that a handler starts would take our parent for its.
    """
    if (name := os.environ.pop(variable, None)) is None:
        return None
    descriptor = int(name)
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, 0)
    os.set_inheritable(descriptor, False)
    return descriptor


def chunks(descriptor: int) -> Iterator[bytes]:
    """Yield what arrives on a pipe, until every writer has closed it."""
    while True:
        if sys.platform != "win32":
            select.select([descriptor], [], [])  # Under gevent, a read would block every thread.
        if not (chunk := os.read(descriptor, 2**16)):
            return
        yield chunk
