"""Detects that an isolated job has closed, replaced or redirected stdin, stdout or stderr.

Its process is then retired: log handlers keep the old objects, so restoring them would not help.
"""

import fcntl
import os
import sys


def state() -> list[object]:
    return [*map(_of_stream, (sys.stdin, sys.stdout, sys.stderr)), *map(_of_descriptor, range(3))]


def _of_stream(stream: object) -> object:
    try:
        return stream, [getattr(stream, each, None) for each in ("closed", "encoding", "errors")]
    except Exception:  # The stream's buffer has been detached.
        return None


def _of_descriptor(number: int) -> object:
    try:
        found = os.fstat(number)
        # The mode counts too: a job may reopen the same file read-only, and break later output.
        return found.st_dev, found.st_ino, fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        return None
