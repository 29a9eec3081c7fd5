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
    head = (tick >> 12) << 16 | 0x7000 | tick & 0xFFF
    return (head << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2).to_bytes(16).hex()


def _after_fork() -> None:
    """Another thread may have held the lock, and does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
