"""The supervisor: keeps N replicas running as child processes, each started afresh, not forked."""

import os
import subprocess
import threading
import time
from contextlib import suppress

from ... import conf
from ...common import pipes, threads
from ...common.logs import logger
from ..meter import Meter
from ..monitoring.status import FINISHING, Status
from ..service import LAST_WRITES, LINGER
from .init import HURRY, STOP
from .stop_requests import StopRequests

#: This environment variable names the pipe on which a child reports its status.
REPORT_TO = "ZMSCHED_REPORT_TO"
#: A child's exit status when it has ended in order to be replaced.
RECYCLED = 75
_START_UP = 120
_LONGEST_BACKOFF = 30


class Supervised:
    def __init__(self, command: list[str]) -> None:
        self.status = Status(unready=["it is starting"])
        self.started = self._looked_at = time.monotonic()
        self._silence, self._has_reported = 0.0, False
        reports, childs_end = os.pipe()
        name, sharing = pipes.share(childs_end)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, REPORT_TO: name},
            start_new_session=True,  # Ctrl-C then reaches the child only once, through us.
            **sharing,
        )
        os.close(childs_end)
        self.pid = self.process.pid
        self._reader = threads.run_once("reports", self._read_reports, reports)

    def send(self, request: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.write(request)

    def _read_reports(self, pipe: int) -> None:
        for status in Status.received(pipe):
            self.status, self._silence, self._has_reported = status, 0, True
        os.close(pipe)

    def silent(self) -> bool:
        """Whether the child has stopped reporting, as when a handler's C code holds the GIL."""
        before, self._looked_at = self._looked_at, time.monotonic()
        # A long time between two looks means that we were frozen, which is not the child's fault.
        self._silence += min(self._looked_at - before, 0.5)
        limit = max(conf.settings().lease, 2) + conf.settings().grace
        return self._silence > (limit if self._has_reported else _START_UP)

    def close(self) -> None:
        """Take the last report of a child that has ended."""
        assert self.process.stdin is not None
        self.process.stdin.close()
        self._reader.join(1)  # A process that a handler has forked may keep the pipe open.


class Supervisor:
    def __init__(
        self,
        command: list[str],
        size: int,
        requests: StopRequests,
        *,
        burst: bool,
        kill_after: float,
    ) -> None:
        """`size` is the number of child processes to keep running.

        `kill_after` is the seconds that an aborted isolated job gets to stop before it is killed.
        """
        self._kill_after = kill_after
        self._command, self._size, self._requests, self._burst = command, size, requests, burst
        self._children: list[Supervised] = []
        #: The metrics of children that have exited, kept so that the total counters never decrease.
        self._departed = Meter()
        #: Held while a child's metrics move to `_departed`, so /metrics counts them exactly once.
        self._departing = threading.Lock()
        self._failures = 0
        self._not_before = 0.0

    def run(self) -> None:
        try:
            while not self._requests.stop and (self._size or self._children):
                self._check_children()
                self._start_children()
                self._requests.wait(0.1)
        finally:
            self._stop()

    def _start_children(self) -> None:
        # A child that is stopping to be replaced takes no work, so start its replacement now.
        working = sum(not child.status.retiring for child in self._children)
        if time.monotonic() >= self._not_before:
            for _ in range(min(self._size - working, 2 * self._size - len(self._children))):
                self._children.append(Supervised(self._command))

    def _check_children(self) -> None:
        for child in list(self._children):
            if (exit_code := child.process.poll()) is not None:
                child.close()
                with self._departing:
                    self._children.remove(child)
                    self._departed.absorb(child.status.meter)
                self._note_exit(child, exit_code)
            elif child.silent():
                logger.error("Process %d has stopped responding; killing it", child.pid)
                child.process.kill()

    def _note_exit(self, child: Supervised, code: int) -> None:
        if code == 0 and self._burst:
            self._size -= 1
        elif code not in (0, RECYCLED) and not self._requests.stop:
            brief = time.monotonic() - child.started < _LONGEST_BACKOFF
            self._failures = self._failures + 1 if brief else 1
            pause = min(0.125 * 2 ** min(self._failures, 10), _LONGEST_BACKOFF)
            self._not_before = time.monotonic() + pause
            how = f"signal {-code}" if code < 0 else f"status {code}"
            logger.error("Process %d died with %s; restarting in %g s", child.pid, how, pause)

    def _patience(self) -> float:
        """Return the seconds that a child may take to stop before we kill it.

        A child that is finishing a job that must not be rerun is given longer.
        """
        return conf.settings().grace + self._kill_after + LINGER + LAST_WRITES + 1

    def _stop(self) -> None:
        deadline = time.monotonic() + self._patience()
        while self._children:
            finishing = any(FINISHING in child.status.unready for child in self._children)
            if finishing and not self._requests.hurry:
                deadline = time.monotonic() + self._patience()
            for child in self._children:
                child.send(HURRY if self._requests.hurry else STOP)
                if time.monotonic() > deadline:
                    child.process.kill()
            self._requests.wait(0.05)
            self._check_children()

    def status(self) -> Status:
        """Merge the children's statuses into one.

        A health probe fails only if it fails for every child, because a failed probe gets the whole
        supervisor restarted, with its healthy children.
        """
        with self._departing:
            children = [child.status for child in list(self._children)]
            meter, departed = Meter(), self._departed.snapshot()
        for snapshot in [departed, *(each.meter for each in children)]:
            meter.absorb(snapshot)
        stalls = [one for each in children for one in each.stalls]
        unready = [one for each in children for one in each.unready] or ["no process is running"]
        return Status(
            stalls if all(each.stalls for each in children) else [],
            unready if self._requests.stop or all(each.unready for each in children) else [],
            meter=meter.snapshot(),
        )
