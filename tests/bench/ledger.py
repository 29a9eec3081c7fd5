"""Shared memory in which handlers note that they ran.

A note takes no system call, lock or query, so it costs every system the same next to nothing,
and the observer can watch without competing with what it measures.
"""

import mmap
import os
import time
from pathlib import Path

SLOTS = 1 << 20
SIZE = SLOTS * (1 + 8 + 4)


class Ledger:
    """For job number `n`: how often it started, when, and in which process."""

    def __init__(self, path: str) -> None:
        with Path(path).open("a+b") as file:
            file.truncate(SIZE)
            self._memory = mmap.mmap(file.fileno(), SIZE)
        view = memoryview(self._memory)
        self.path = path
        self.runs = view[:SLOTS]
        self.starts = view[SLOTS : 9 * SLOTS].cast("d")
        self.pids = view[9 * SLOTS :].cast("i")

    def note(self, n: int) -> None:
        self.starts[n] = time.monotonic()
        self.runs[n] += 1

    def started(self, jobs: range) -> bool:
        return self._memory.find(b"\0", jobs.start, jobs.stop) == -1

    def count(self, jobs: range) -> int:
        """Return how many of the jobs have started."""
        return len(jobs) - self._memory[jobs.start : jobs.stop].count(0)

    def forget(self) -> None:
        """Clear every note, so that the numbers can be used again. No job may be running."""
        self._memory[:] = bytes(SIZE)

    def check(self, jobs: range) -> None:
        wrong = len(jobs) - self._memory[jobs.start : jobs.stop].count(1)
        if wrong:
            raise RuntimeError(f"{wrong} of {len(jobs)} jobs did not run exactly once.")


ledger = Ledger(os.environ["BENCH_LEDGER"])
