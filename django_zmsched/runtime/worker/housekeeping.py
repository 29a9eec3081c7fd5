"""A worker's background upkeep, such as making due jobs ready. It runs in a thread of its own."""

import math
import threading
import time
from collections.abc import Callable, Collection
from datetime import datetime
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import Q

from ... import clock, conf
from ...models import Job
from ...store import batches
from ...store.bookmarks import horizon
from ...store.jobs import applying, missing_keys, promotion, results, sweeps
from ...store.limits import admission, parking, redeploys
from ...store.limits.catalog import Catalog
from ...store.workflows import children, deadlocks, inbox
from ..loop import Duty
from .pipeline import Pipeline

#: The minimum seconds between housekeeping passes, however often the thread is woken.
SPACING = 0.01
#: A housekeeping task that found no work pauses for this many times as long as it took.
_REST = 5
#: When a limit has more keys than one pass can check, we stop checking it until the jobs that it
#: has let through are claimed, but for at most this many seconds.
_CROWDED_REST = 0.5
#: Each check of a rate rewrites its key's row, and under an old snapshot every later check reads
#: all those versions. So a limit that has only a rate then rests for this fraction of a poll, after
#: a check that has let fewer than `_MANY` jobs through.
_RATE_REST, _MANY = 0.25, 200
#: How many jobs that wait for an encryption key are woken at a time, at least.
_FEW_WOKEN = 100
_ADMITTING = "admitting limited jobs"


class _Task(NamedTuple):
    due_at: Callable[[sweeps.Agenda], datetime | None]
    #: Does the task at the given database time, and returns how many things it changed.
    do: Callable[[datetime], int]


class Housekeeping:
    """Runs the upkeep tasks that are due.

    Each task handles a limited number of rows in one pass, so that none holds up the others.
    """

    def __init__(self, pipeline: Pipeline, queues: Collection[str] | None = None) -> None:
        self._pipeline, self._jobs = pipeline, pipeline.jobs
        self._ours = Q(name__in=[*self._jobs]) & (Q() if queues is None else Q(queue__in=queues))
        self._catalog = Catalog({name: spec.limits for name, spec in self._jobs.items()})
        self._atomic = {name for name, spec in self._jobs.items() if spec.atomic}
        self.wake = threading.Event()
        #: The start time of the latest pass that left no work to do. `run_once` waits for this.
        self.idle_at = -math.inf
        #: Whether every task has been tried once. The worker claims no job before that.
        self.has_begun = False
        self._tasks = {
            "reviewing limits": _Task(self._review_at, self._review_limits),
            "expiring jobs": _Task(lambda agenda: agenda.expire, self._expire),
            "promoting due jobs": _Task(lambda agenda: agenda.promote, promotion.promote),
            "recalling lost messages": _Task(lambda agenda: agenda.recall, sweeps.recall),
            _ADMITTING: _Task(lambda agenda: agenda.admit, self._admit),
            "finding forgotten batches": _Task(self._next_page_at, self._notice_batches),
            "giving up results": _Task(lambda agenda: agenda.deliver, self._give_up_results),
            "telling parents": _Task(lambda agenda: agenda.deliver, children.deliver),
            "closing batches": _Task(lambda agenda: agenda.wake, batches.follow_notices),
            "waking jobs": _Task(lambda agenda: agenda.wake, inbox.wake),
            "waking encrypted jobs": _Task(self._next_keys_at, self._follow_keys),
            "looking for deadlocks": _Task(lambda agenda: agenda.wake, self._end_deadlocks),
        }
        self._due: dict[str, datetime] = {}
        self._resting_until = dict.fromkeys(self._tasks, -math.inf)
        #: Maps the name of each limit that had more keys than one pass can check to the time of
        #: that pass.
        self._crowded: dict[str, float] = {}
        self._rates = {
            name for name, each in self._catalog.by_name.items() if each.rate and not each.at_a_time
        }
        #: The monotonic time until which each of those limits rests.
        self._rates_rest: dict[str, float] = {}
        self._looked_at = self._next_review = self._next_page = -math.inf
        #: We look for jobs that wait for a key at this time, or once so many jobs have started.
        self._next_keys = -math.inf, math.inf
        self._page_below: UUID | None = None
        self._waits_for_rates = False

    def duties(self) -> list[Duty]:
        tasks = [Duty(name, partial(self._do_if_due, name)) for name in self._tasks]
        return [
            Duty("reading the agenda", self._read_agenda),
            *tasks,
            Duty("housekeeping", self._end_turn),
        ]

    def do_all(self) -> bool:
        """Run each due task once in the calling thread. Returns whether anything changed."""
        self._next_keys = -math.inf, math.inf
        self._read_agenda()
        changed = [self._tasks[name].do(now) for name, now in self._due.items()]
        return any(changed) or bool(self._crowded)

    def _read_agenda(self) -> float:
        began, agenda = time.monotonic(), sweeps.agenda()
        now = agenda.now
        times = {name: task.due_at(agenda) for name, task in self._tasks.items()}
        self._due = {name: now for name, at in times.items() if at and at <= now}
        self._looked_at = began
        if _ADMITTING not in self._due:
            self._crowded.clear()
        self._waits_for_rates = False
        # Any finished job may complete an open batch, or make room for one that waits for a key. So
        # have each stored result wake us.
        listeners = self._pipeline.writer.listeners
        is_waking = agenda.awaited_key and self._next_keys[1] < math.inf
        if agenda.open_batch or "closing batches" in self._due or is_waking:
            listeners.add(self.wake)
        else:
            listeners.discard(self.wake)
        waits = [(at - now).total_seconds() for at in times.values() if at and at > now]
        return min([conf.settings().poll_interval, *waits])

    def _do_if_due(self, name: str) -> float:
        began = time.monotonic()
        if name not in self._due:
            return math.inf
        if began < self._resting_until[name]:
            return self._resting_until[name] - began
        if self._tasks[name].do(self._due[name]):
            self._pipeline.wants_more.set()
            return 0
        del self._due[name]
        self._resting_until[name] = began + min(1, _REST * (time.monotonic() - began))
        return math.inf

    def _end_turn(self) -> float:
        if not (self._due or self._crowded or self._waits_for_rates):
            self.idle_at = self._looked_at
        if not self.has_begun:
            self.has_begun = True
            self._pipeline.wants_more.set()
        return SPACING if self._crowded else 5 * SPACING if self._waits_for_rates else math.inf

    def _review_at(self, agenda: sweeps.Agenda) -> datetime | None:
        return agenda.now if clock.elapsed() >= self._next_review else None

    def _review_limits(self, now: datetime) -> int:
        began, released = time.monotonic(), redeploys.review(self._catalog)
        parking.mend(now)
        pause = max(self._pipeline.lease, horizon.rest_after(began))
        self._next_review = clock.elapsed() + (0 if released else pause)
        # Always report a change, so that another pass follows at once and handles any jobs that the
        # review has unblocked.
        return 1

    def _next_page_at(self, agenda: sweeps.Agenda) -> datetime | None:
        may_be_open = agenda.open_batch or horizon.is_held()
        return agenda.now if may_be_open and clock.elapsed() >= self._next_page else None

    def _notice_batches(self, now: datetime) -> int:
        """Look through the next page of open batches for any that are not watching a member.

        If it finds some, the following page is due at once, and otherwise after `poll_interval`.
        """
        began = time.monotonic()
        found, self._page_below = batches.notice_unlinked(now, self._page_below)
        pause = max(conf.settings().poll_interval, horizon.rest_after(began))
        self._next_page = clock.elapsed() + (0 if found else pause)
        return found

    def _next_keys_at(self, agenda: sweeps.Agenda) -> datetime | None:
        at, started = self._next_keys
        is_due = clock.elapsed() >= at or self._pipeline.started() >= started
        return agenda.now if agenda.awaited_key and is_due else None

    def _follow_keys(self, now: datetime) -> int:
        """Wake the jobs that wait for a key of ours, and note the keys that we lack."""
        began, slots = time.monotonic(), sum(crew.size for crew in self._pipeline.crews)
        woken = missing_keys.wake(self._ours, max(_FEW_WOKEN, 2 * slots))
        self._pipeline.key_watch.note_lack(missing_keys.lacking(self._ours))
        # Wake more only as we run them. A replica without the key would put them all back again.
        pause = max(conf.settings().poll_interval, horizon.rest_after(began))
        self._next_keys = clock.elapsed() + pause, self._pipeline.started() + (woken or math.inf)
        return woken

    def _admit(self, now: datetime) -> int:
        """Make ready the jobs that their limits now allow.

        If a limit has more keys than one pass can check, it is skipped until the jobs that it let
        through have been claimed. Otherwise its jobs would crowd out all others.
        """
        since = max(self._pipeline.crews[0].intake.caught_up_at, time.monotonic() - _CROWDED_REST)
        self._crowded = {name: at for name, at in self._crowded.items() if at > since}
        began = time.monotonic()
        rates = {name for name, until in self._rates_rest.items() if began < until}
        checked = admission.admit(now, self._catalog, {*self._crowded, *rates}, self._atomic)
        self._waits_for_rates = bool(rates)
        for name, (keys, jobs) in checked.items():
            if keys == admission.KEYS:
                self._crowded[name] = time.monotonic()
            elif name in self._rates and jobs < _MANY and horizon.is_held():
                self._rates_rest[name] = began + _RATE_REST * conf.settings().poll_interval
        return sum(each.keys for each in checked.values())

    def _expire(self, now: datetime) -> int:
        def end(job: Job, now: datetime) -> None:
            applying.end_unsuccessfully(job, now, self._jobs[job.name], "cancelled", "expired")

        return sweeps.expire(now, list(self._jobs), end)

    def _give_up_results(self, now: datetime) -> int:
        return results.give_up_pending(now, self._pipeline.replica, self._pipeline.held)

    def _end_deadlocks(self, now: datetime) -> int:
        def end(job: Job, now: datetime, why: str) -> None:
            job.error_type, job.error_text, job.error = "Deadlock", why, f"Deadlock: {why}"
            applying.end_unsuccessfully(job, now, self._jobs[job.name], "dead", "deadlocked")

        return deadlocks.resolve(now, self._catalog, end)
