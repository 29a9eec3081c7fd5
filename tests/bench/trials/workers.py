import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from tests.bench.ledger import ledger
from tests.bench.systems.base import System


class Workers:
    """A system's worker command, running in so many copies while the block lasts."""

    def __init__(
        self,
        system: System,
        copies: int = 1,
        *,
        options: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._system = system
        command = [*system.worker, *options]
        self.processes = [
            psutil.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, **(env or {})})
            for _ in range(copies)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        alive = [process for process in self.processes if process.poll() is None]
        children = [child for process in alive for child in process.children(recursive=True)]
        for process in alive:
            process.terminate()
        psutil.wait_procs(alive, timeout=2)
        for process in [*alive, *children]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def wait_until(self, condition: Callable[[], object], what: str, patience: float = 120) -> None:
        deadline = time.monotonic() + patience
        while not condition():
            for process in self.processes:
                if process.poll() is not None:
                    raise RuntimeError(f"A worker exited with {process.returncode} before {what}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{patience} s passed before {what}.")
            time.sleep(0.005)

    def finish(self, jobs: range, patience: float = 120) -> float:
        """Wait until the jobs have run and their results are stored, and return that moment."""
        # The system is asked only once the last job has started, so the asking cannot slow it.
        self.wait_until(lambda: ledger.started(jobs), "every job had started", patience)
        self.wait_until(
            lambda: not self._system.count("running"), "every result was stored", patience
        )
        finished = time.monotonic()
        ledger.check(jobs)
        return finished

    def rate(self, jobs: range) -> float:
        """Wait for the jobs, and return how many ran in a second from the first start."""
        finished = self.finish(jobs)
        return len(jobs) / (finished - min(ledger.starts[jobs.start : jobs.stop]))

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.processes[0].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def megabytes(self) -> float:
        """Of the first worker and its descendants. A page that they share counts once."""
        total, first = 0, self.processes[0]
        for process in [first, *first.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 1e6

    def wait_until_registered(self) -> None:
        from django_zmsched.models import Replica

        self.wait_until(
            lambda: Replica.objects.count() >= len(self.processes), "every replica had started"
        )


def expect(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise RuntimeError(f"Expected {expected} {what}, and found {found}.")
