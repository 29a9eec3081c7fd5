"""Stores the results of jobs in batches, retrying through any outage, and updates the metrics."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...common.health import Problem, Severity, Streak
from ...common.logs import log_job, logger
from ...store import faults
from ...store import transitions as to
from ...store.jobs import applying
from ...store.records import Claim, ClaimKey
from ...store.transitions import DONE, Transition
from ..meter import Meter

_MOST_AT_A_TIME = 5000
#: Writes are at least this many seconds apart, since a statement for every few jobs would cost more
#: than the jobs do.
SPACING = 0.02
#: No more jobs are claimed while `_MOST_UNWRITTEN` results wait to be stored, or while the database
#: refuses to store `_MOST_REFUSED` of them.
_MOST_UNWRITTEN, _MOST_REFUSED = 20_000, 100
#: The metrics' label for each way in which an attempt can end. Other ways are not counted.
_LABELS: dict[type, str] = {
    to.Done: "done",
    to.Marked: "done",
    to.Retried: "retry",
    to.Split: "retry",
    to.Dead: "dead",
    to.Snoozed: "snoozed",
    to.Suspended: "waiting",
    to.Expired: "expired",
    to.Rejected: "rejected",
    to.SetBack: "handed-back",
}


def _cause(transition: Transition, fate: to.Fate) -> str:
    """Name what an attempt has failed of: the type of its error, or a reason such as `crashed`."""
    if failure := fate.cause if isinstance(fate, to.Split) else transition.failure:
        return failure.kind
    # A job that is found to have no attempts left has had each of them counted already.
    return fate.reason if isinstance(fate, to.Dead) and fate.reason != "attempts-exhausted" else ""


class Writer:
    def __init__(self, meter: Meter, lease: float) -> None:
        self._meter, self._lease = meter, lease
        #: Results to store. Any thread may append to the list, but only `poll` removes from it.
        self._unwritten: list[Transition] = []
        self.wake = threading.Event()
        #: Setting this has the results stored at once, without waiting for more.
        self.hurry = threading.Event()
        self._began_at = -math.inf
        #: These events are set after each write. Whoever waits for stored results adds one.
        self.listeners: set[threading.Event] = set()
        self._streak = Streak(lease)
        self._refused: set[ClaimKey] = set()
        #: The jobs whose timeout has been counted as a failure, and whose handlers have not ended.
        self._timed_out: set[ClaimKey] = set()
        #: Whether the database has refused a result that it had not refused before, and has stored
        #: no result since then.
        self._blocked = False
        #: Keeps a shutdown, which writes from another thread, from overlapping the writer's thread.
        self._turn = threading.Lock()

    def submit(self, transition: Transition) -> None:
        self._unwritten.append(transition)
        if not self.wake.is_set():
            self.wake.set()

    def submit_all(self, transitions: Sequence[Transition]) -> None:
        self._unwritten.extend(transitions)
        self.wake.set()

    def unwritten(self) -> set[ClaimKey]:
        return {each.claim.key for each in self._unwritten[:]}

    def count_of(self, fate: to.Fate) -> int:
        """Count the transitions with this fate that are not yet stored."""
        return sum(each.fate is fate for each in self._unwritten[:])

    @property
    def idle(self) -> bool:
        """Whether every result is stored, apart from those that the database refuses to write."""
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
            receipt = applying.apply(batch, self._lease)
            again = receipt.locked | receipt.refused.keys()
            written = [each for each in batch if each.claim.key not in again] if again else batch
            more = len(self._unwritten) > len(batch)
            self._note_refusals(receipt, any_written=bool(written))
            try:
                self._count(written, receipt)
            finally:
                if again:
                    self._unwritten.extend([each for each in batch if each.claim.key in again])
                del self._unwritten[: len(batch)]
        for listener in tuple(self.listeners):
            listener.set()
        if more and len(batch) == _MOST_AT_A_TIME:
            return 0
        return 0.05 if receipt.locked else 1 if receipt.refused else 60

    def flush(self) -> None:
        while self.poll() == 0:
            pass

    def _note_refusals(self, receipt: applying.Receipt, *, any_written: bool) -> None:
        """Record which results the database refused to store.

        It counts as a health problem only while no other result gets stored either.
        """
        newly_refused = bool(receipt.refused.keys() - self._refused)
        only_refusals = bool(receipt.refused) and not any_written
        self._blocked = (self._blocked or newly_refused) and only_refusals
        self._refused = set(receipt.refused)
        if self._blocked:
            self._streak.failed(faults.summary(next(iter(receipt.refused.values()))))
        else:
            self._streak.ended()

    def problems(self) -> Iterator[Problem]:
        if why := self._streak.lasting():
            yield Problem(Severity.STALLED, f"no result can be stored ({why})")

    def _count(self, written: Iterable[Transition], receipt: applying.Receipt) -> None:
        alike: dict[tuple[str, str], list[Transition]] = defaultdict(list)
        for each in written:
            done = each.fate is DONE and not receipt.instead
            alike[each.spec.name, "done" if done else self._note(each, receipt)].append(each)
        for (name, label), some in alike.items():
            if label:
                self._meter.count("jobs", name, label, by=len(some))
                self._time(name, some, done=label == "done")

    def count_timeout(self, claim: Claim, name: str, error: BaseException) -> None:
        """Count a failed attempt at once, since a handler that hangs may never report it."""
        self._timed_out.add(claim.key)
        self._meter.count_failure(name, type(error).__qualname__, claim.id)

    def _note(self, transition: Transition, receipt: applying.Receipt) -> str:
        """Count the attempt if it has failed, and return the label to count its outcome under."""
        claim, label = transition.claim, self._label(transition, receipt)
        fate = receipt.instead.get(claim.key, transition.fate)
        if isinstance(fate, to.Overdue):
            return label
        if claim.key in self._timed_out:
            self._timed_out.remove(claim.key)
        elif label in ("retry", "dead") and (cause := _cause(transition, fate)):
            self._meter.count_failure(transition.spec.name, cause, claim.id)
        return label

    def _label(self, transition: Transition, receipt: applying.Receipt) -> str:
        """Return the metrics' label for an outcome, or "" for one that they do not count."""
        claim, fate, failure = transition.claim, transition.fate, transition.failure
        if instead := receipt.instead.get(claim.key):
            return _LABELS[type(instead)]
        if transition.lost_claim and claim.key not in receipt.not_lost:
            return "revoked"
        # The handler was told that it had lost its job, but the worker still owned it: the handler
        # had changed the row itself, and that change was rolled back. So the failure is a real one,
        # and is logged.
        if transition.lost_claim and failure:
            log_job(logging.ERROR, claim, f"failed: {failure.traceback.strip()}")
        return _LABELS.get(type(fate), "")

    def _time(self, name: str, transitions: list[Transition], *, done: bool) -> None:
        runs, due_lags, send_lags = [], [], []
        logs_each = done and logger.isEnabledFor(logging.DEBUG)
        for each in transitions:
            claim, took = each.claim, each.seconds
            if took is None or not claim.started_at:
                continue
            runs.append(took)
            if logs_each:
                log_job(logging.DEBUG, claim, f"is done in {took:.3f} s")
            # Lag is meant to show time spent in the queue. So it is not measured for a resumed
            # workflow, which waited on purpose. `due_lags` also leaves out retries, whose backoff
            # is deliberate too.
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
