import os
import threading
import time

_lock = threading.Lock()
_last = 0


def new() -> str:
    """A version 7 UUID, in hex. Those of one process ascend, so ties run in the order enqueued."""
    global _last
    with _lock:
        # Milliseconds, and below them twelve bits that count within one.
        _last = tick = max(_last + 1, (time.time_ns() << 12) // 1_000_000)
    digits = tick.to_bytes(8).hex()
    return f"{digits[1:13]}7{digits[13:]}8{os.urandom(8).hex()[1:]}"  # 8 is the variant.


def _after_fork() -> None:
    """Another thread may have held the lock, and does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
