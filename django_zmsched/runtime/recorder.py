"""Keeps a worker's claims until their verdicts are written, through any outage."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..store import claims, db
from . import observers, verdicts
from .attempt import DONE, Attempt, Verdict
from .heartbeat import Heartbeat

_MOST = 5000
#: Seconds from one write to the next, at the least.
_GATHER = 0.008
#: Results longer than this are written singly, so that a statement stays small.
_LARGE = 2000


class Recorder:
    def __init__(self, heartbeat: Callable[[], Heartbeat], on_written: Callable[[], object]):
        self.held: set[Attempt] = set()
        self.wake = threading.Event()
        self._heartbeat, self._on_written = heartbeat, on_written
        self._unwritten: deque[Attempt] = deque()
        self._writing = threading.Lock()
        self._polled_at = 0.0

    def submit(self, attempt: Attempt, verdict: Verdict | None = None) -> None:
        if verdict:
            attempt.verdict = verdict
        self._unwritten.append(attempt)
        if not self.wake.is_set():
            self.wake.set()

    def poll(self) -> float:
        with self._writing:
            batch = [self._unwritten.popleft() for _ in range(min(len(self._unwritten), _MOST))]
            if not batch:
                return 60
            # Noted first: a timed-out attempt may get its verdict while the timeout is written.
            final = [attempt for attempt in batch if attempt.verdict]
            try:
                locked = self._write(batch)
            except BaseException:
                # Every write matches a token, so repeating one that did commit changes nothing.
                self._unwritten.extendleft(reversed(batch))
                raise
            written = self.held.intersection(final) - locked
            self._measure(written)
            self.held -= written
            more = bool(self._unwritten)
            self._unwritten.extend(locked)
        self._on_written()
        return 0 if more else 0.05 if locked else 60

    def poll_gently(self) -> float:
        """For the loop. A statement for every few jobs would cost more than the jobs do."""
        time.sleep(max(0, self._polled_at + _GATHER - time.monotonic()))
        self._polled_at = time.monotonic()
        return self.poll()

    def flush(self) -> None:
        while self.poll() == 0:
            pass

    def _write(self, batch: list[Attempt]) -> set[Attempt]:
        """Returns the attempts whose rows somebody else has locked."""
        plain, others = [], []
        for attempt in batch:
            if attempt.verdict is not DONE:
                others.append(attempt)
            elif attempt.committed:
                if not attempt.atomic and (attempt.result_json or attempt.progress):
                    others.append(attempt)
            elif (
                attempt.progress
                or attempt.claim.limit_key
                or len(attempt.result_json or "") > _LARGE
            ):
                others.append(attempt)
            else:
                plain.append(attempt)
        step = _MOST if claims.tuned() else db.BATCH
        for start in range(0, len(plain), step):
            chunk = plain[start : start + step]
            done = claims.complete([attempt.success() for attempt in chunk])
            if done < len(chunk):
                others += chunk
        locked = set()
        apply = partial(verdicts.apply, lease=self._heartbeat().lease)
        for start in range(0, len(others), db.BATCH):
            entries = {attempt.key: attempt for attempt in others[start : start + db.BATCH]}
            locked |= {entries[key] for key in claims.settle(entries, apply)}
        return locked

    def _measure(self, written: Iterable[Attempt]) -> None:
        alike: dict[tuple[str, str], list[Attempt]] = defaultdict(list)
        for attempt in written:
            assert attempt.verdict is not None
            alike[attempt.name, attempt.verdict.kind].append(attempt)
        meter = self._heartbeat().meter
        for (name, kind), attempts in alike.items():
            if kind not in ("unstarted", "deferred", "refile", "published", "unpublished"):
                meter.count(
                    "jobs", name, "expired" if kind == "cancelled" else kind, by=len(attempts)
                )
            timed = [
                ((a.claim.started_at - a.claim.due_at).total_seconds(), a.ended - a.began, a)
                for a in attempts
                if a.claim.started_at and a.began and a.ended
            ]
            if not timed:
                continue
            meter.observe("run", name, seconds=[took for _, took, _ in timed])
            # Of first attempts, since a retry's backoff is no sign that the queue is behind.
            meter.observe("due_lag", name, seconds=[t[0] for t in timed if not t[2].claim.attempts])
            if kind == "done":
                meter.observe("send_lag", name, seconds=[lag + took for lag, took, _ in timed])
                if observers.logger.isEnabledFor(logging.DEBUG):
                    for _, took, attempt in timed:
                        observers.log(logging.DEBUG, attempt.context(), f"is done in {took:.3f} s")

    def running(self) -> list[Attempt]:
        return [each for each in list(self.held) if each.began and each.ended is None]

    def load(self) -> tuple[int, dict[str, Any]]:
        running = self.running()
        return len(running), {each.claim.id: [*each.progress] for each in running if each.progress}

    def notice_revoked(self) -> float:
        running = [each for each in self.running() if not each.signal.aborted]
        if running:
            revoked = claims.revoked([each.claim for each in running])
            for attempt in running:
                if attempt.key in revoked and attempt.ended is None:
                    attempt.signal._abort(revoked[attempt.key])
        return math.inf

    def return_strays(self) -> None:
        """A claim whose answer never arrived is ours in the table alone, and would stay so."""
        known = {attempt.key for attempt in list(self.held)}
        if strays := claims.held_by(self._heartbeat().name) - known:
            claims.return_unstarted(list(strays)[: db.BATCH])

    def abandon(self) -> None:
        """At shutdown, give up the claims of handlers that are still running."""
        for attempt in self.running():
            if attempt.verdict is None:
                self.submit(attempt, attempt.abandon())
        self.flush()
        if self._unwritten:  # So that the shutdown tries again, for as long as it may.
            raise TimeoutError("a finished job's row is locked")
