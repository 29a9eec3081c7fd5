"""Keeps results until they are stored, through any outage."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from ...common import values
from ...common.logs import logger
from ...common.progress import Progress
from ...execution import writing
from ...execution.conclusion import Result
from ...execution.decision import DONE
from ...execution.observers import log_job
from ...store import faults
from ...store.records import ClaimKey
from ..meter import Meter

_MOST_AT_A_TIME = 5000
#: Seconds from one write to the next, at the least. A statement for every few jobs would cost more
#: than the jobs do.
SPACING = 0.02
#: With this many results unwritten, or refused, no more jobs are claimed.
_MOST_UNWRITTEN, _MOST_REFUSED = 20_000, 100
_COUNTED = {
    *("done", "retry", "dead", "snoozed", "waiting"),
    *("expired", "rejected", "handed-back", "revoked"),
}


class Writer:
    def __init__(self, meter: Meter, lease: float) -> None:
        self._meter, self._lease = meter, lease
        #: Any thread appends. Only a turn removes, and only what it has stored or appended again.
        self._unwritten: list[Result] = []
        self.wake = threading.Event()
        #: Set to have the next write made without the spacing.
        self.hurry = threading.Event()
        self._began_at = -math.inf
        #: These are set after each write. Whoever waits for results to be stored adds its own.
        self.listeners: set[threading.Event] = set()
        self.progress = Progress(lease)
        self._refused: set[ClaimKey] = set()
        #: Whether a result has been refused since the last one that was stored.
        self._blocked = False
        #: A shutdown writes from another thread, which must not overlap a turn of the loop.
        self._turn = threading.Lock()

    def submit(self, result: Result) -> None:
        self._unwritten.append(result)
        if not self.wake.is_set():
            self.wake.set()

    def unwritten(self) -> set[ClaimKey]:
        return {result.claim.key for result in self._unwritten[:]}

    @property
    def idle(self) -> bool:
        """Whether it has written all that can be written."""
        return len(self._unwritten) <= len(self._refused)

    @property
    def behind(self) -> bool:
        return len(self._unwritten) >= _MOST_UNWRITTEN or len(self._refused) >= _MOST_REFUSED

    def poll_spaced(self) -> float:
        if 0 < len(self._unwritten) < _MOST_AT_A_TIME:
            self.hurry.wait(self._began_at + SPACING - time.monotonic())
            self._began_at = time.monotonic()
        self.hurry.clear()
        return self.poll()

    def poll(self) -> float:
        with self._turn:
            batch = self._unwritten[:_MOST_AT_A_TIME]
            if not batch:
                return 60
            receipt = writing.write(batch, self._lease)
            again = receipt.locked | receipt.refused.keys()
            written = [each for each in batch if each.claim.key not in again] if again else batch
            more = len(self._unwritten) > len(batch)
            self._note_refusals(receipt, any_written=bool(written))
            try:
                self._count(written, receipt)
            finally:
                self._unwritten.extend(
                    [each for each in batch if again and each.claim.key in again]
                )
                del self._unwritten[: len(batch)]
        for listener in tuple(self.listeners):
            listener.set()
        if more and len(batch) == _MOST_AT_A_TIME:
            return 0
        return 0.05 if receipt.locked else 1 if receipt.refused else 60

    def flush(self) -> None:
        while self.poll() == 0:
            pass

    def _note_refusals(self, receipt: writing.Receipt, *, any_written: bool) -> None:
        """Rows that refuse every write are no stall, as long as later results are stored."""
        newly_refused = bool(receipt.refused.keys() - self._refused)
        self._blocked = (
            (self._blocked or newly_refused) and bool(receipt.refused) and not any_written
        )
        self._refused = set(receipt.refused)
        if self._blocked:
            self.progress.failed(faults.summary(next(iter(receipt.refused.values()))))
        else:
            self.progress.made()

    def _count(self, written: Iterable[Result], receipt: writing.Receipt) -> None:
        alike: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in written:
            done = result.decision is DONE and not receipt.set_aside
            alike[result.spec.name, "done" if done else self._note(result, receipt)].append(result)
        for (name, label), results in alike.items():
            if label in _COUNTED:
                self._meter.count("jobs", name, label, by=len(results))
                self._time(name, results, done=label == "done")

    def _note(self, result: Result, receipt: writing.Receipt) -> str:
        """Keep its error, if it has one. Returns what it counts as."""
        claim, step, failure = result.claim, result.decision.step, result.outcome.failure
        if failure and step not in ("unstarted", "rejected"):
            kind = values.ascii_only(failure.kind)[:200]
            self._meter.last_errors[result.spec.name] = kind, claim.id
        if claim.key in receipt.set_aside:
            return "dead"
        if failure and claim.key in receipt.changed_themselves:
            log_job(logging.ERROR, claim, f"failed: {failure.traceback.strip()}")
            return step
        return "revoked" if result.outcome.kind in ("revoked", "fenced-out") else step

    def _time(self, name: str, results: list[Result], *, done: bool) -> None:
        runs, due_lags, send_lags = [], [], []
        logs_each = done and logger.isEnabledFor(logging.DEBUG)
        for result in results:
            claim, took = result.claim, result.outcome.seconds
            if took is None or not claim.started_at:
                continue
            runs.append(took)
            if logs_each:
                log_job(logging.DEBUG, claim, f"is done in {took:.3f} s")
            # Neither a retry's backoff nor a workflow's wait is a sign that the queue is behind.
            if not claim.checkpoints:
                lag = (claim.started_at - claim.due_at).total_seconds()
                send_lags.append(lag + took)
                if not claim.attempts:
                    due_lags.append(lag)
        if runs:
            self._meter.observe("run", name, seconds=runs)
            self._meter.observe("due_lag", name, seconds=due_lags)
            if done:
                self._meter.observe("send_lag", name, seconds=send_lags)
