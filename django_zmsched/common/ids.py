import os
import threading
import time

_lock = threading.Lock()
_last = 0


def new() -> str:
    """Return a UUIDv7 in hex. Ids ascend within a process, so jobs due together keep order."""
    global _last
    with _lock:
        # `tick` is the time in milliseconds, plus 12 low bits that order ids within a millisecond.
        _last = tick = max(_last + 1, (time.time_ns() << 12) // 1_000_000)
    digits = tick.to_bytes(8).hex()
    # The 7 is the UUID's version, and the 8 its variant.
    return f"{digits[1:13]}7{digits[13:]}8{os.urandom(8).hex()[1:]}"


def _after_fork() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
