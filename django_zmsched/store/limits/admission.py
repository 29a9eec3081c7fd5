"""Makes jobs that a limit holds back claimable, as far as the limit allows.

Jobs that share a limit key, such as one tenant's, are let through while that key's `LimitKey` row
is locked. How much of the limit is in use is counted from the jobs' own rows, so there is no
counter that could drift. On PostgreSQL, the statement that completes a job may also let the next
one through; see `engines.postgres.results`.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from ...common.logs import logger
from ...declare.limits import LimitSpec
from ...models import AdmissionRequest, Job, LimitKey
from .. import db, engines, faults, lines, requests, wakeups
from ..bookmarks import indexes, looks
from ..jobs import damage
from . import rates

#: How many of a limit's keys (groups of jobs, such as tenants) are checked in one pass.
KEYS = 500
#: How many jobs of one limit are let through in one pass, shared evenly among its keys.
_JOBS = 5000
_IDLE = timedelta(hours=1)

#: Maps the name of each job in the code to its limit, or to None.
Limits = Mapping[str, LimitSpec | None]


class Checked(NamedTuple):
    """How many of a limit's keys a pass has checked, and how many jobs it has let through."""

    keys: int
    jobs: int = 0


def by_name(limit_of: Limits) -> dict[str, LimitSpec]:
    return {limit.name: limit for limit in limit_of.values() if limit}


def shape(limit: LimitSpec, limit_of: Limits) -> str:
    """Hash the limit's `key` option and the names of the jobs that use the limit."""
    # `redeploys` compares this with the stored hash, to notice that a deploy has changed either.
    members = sorted(name for name, own in limit_of.items() if own == limit)
    return "".join(hashlib.sha256(repr(p).encode()).hexdigest()[:8] for p in (limit.key, members))


def describe(limit: LimitSpec) -> str:
    running = "ordered" if limit.ordered else limit.running and f"running={limit.running}"
    rate = limit.rate and "rate={}/{}s".format(*limit.rate)
    return " ".join(part for part in (running, rate) if part)


def admit(
    now: datetime, limit_of: Limits, resting: Collection[str] = (), atomic: Collection[str] = ()
) -> dict[str, Checked]:
    """Make waiting jobs claimable, as far as their limits allow.

    It checks the limit keys that have a due `AdmissionRequest`, except under the limits named in
    `resting`. `atomic` has the names of the atomic jobs. Returns what it has done, by each
    limit's name.
    """
    known = by_name(limit_of)
    return {
        name: _admit_or_repair(keys, known[name], shape(known[name], limit_of), atomic, now)
        for name, keys in _requested(now, known.keys() - set(resting)).items()
    }


def _requested(now: datetime, names: Collection[str]) -> dict[str, list[str]]:
    due = db.rows(AdmissionRequest).filter(at__lte=now).values_list("limit_name", "limit_key")
    marks = looks.last_look(indexes.FOR_HOUSEKEEPING)
    asked = [] if marks else list(due.order_by("at")[:KEYS])
    if marks or len(asked) == KEYS:
        # There may be more requests. Read each limit's requests separately, so that a limit with
        # very many cannot crowd out the others.
        every = names if marks else db.distinct(db.rows(AdmissionRequest), "limit_name")
        asked = [
            request
            for name in every
            if name in names
            for request in due.filter(_requests_of(name)).order_by("at", "pk")[: 4 * KEYS]
        ]
    keys: dict[str, list[str]] = defaultdict(list)
    for name, key in dict.fromkeys(asked):
        if name in names and len(keys[name]) < KEYS:
            keys[name].append(key)
    return keys


def _requests_of(name: str) -> Q:
    return Q(looks.past_the_dead(indexes.REQUESTS, [name]), limit_name=name)


def _admit_or_repair(
    keys: list[str], limit: LimitSpec, shape: str, atomic: Collection[str], now: datetime
) -> Checked:
    present = set(db.rows(LimitKey).filter(pk__in=keys).values_list("pk", flat=True))
    fresh = {"policy": describe(limit), "shape": shape, "idle_at": now + _IDLE}
    missing = [LimitKey(key=key, **fresh) for key in sorted(set(keys) - present)]
    db.retried(db.rows(LimitKey).bulk_create)(missing, ignore_conflicts=True)
    parts: list[Checked] = []

    def check(some: Sequence[str]) -> None:
        parts.append(_admit(some, limit, atomic, now))

    for key, error in faults.isolate(keys, check):
        if not faults.is_bad_row(error):
            raise error
        with looks.forgotten_on_error():
            _repair(key, limit, atomic, error, now)
        parts.append(Checked(1))
    return Checked(sum(each.keys for each in parts), sum(each.jobs for each in parts))


@db.transactional
def _repair(
    key: str, limit: LimitSpec, atomic: Collection[str], error: Exception, now: datetime
) -> None:
    """Recover from an error in letting one limit key's jobs through.

    If a job's row is damaged, mark that job dead. If none is and the error recurs, reset the key's
    `LimitKey` row.
    """
    held = db.rows(Job).filter(limit_key=key, state="pending", stage="held")

    def rehearse(ids: Sequence[UUID]) -> None:
        with db.rehearsal():
            engines.PORTABLE.make_ready(ids)

    line = lines.lock_first(key, limit.ordered, db.BATCH)
    damaged = faults.isolate(line, rehearse)
    ends = [
        damage.set_aside(held, id, "admitted by its limit", why, partial(rehearse, [id]))
        for id, why in damaged
    ]
    if not damaged:
        if not faults.isolate([key], partial(_admit, limit=limit, atomic=atomic, asked_by=now)):
            return  # Nothing is damaged: a second try has worked.
        logger.error("A key of limit %s is reset: %s", limit.name, faults.summary(error))
        # The lost start times may have used up the rate, so assume that they did.
        starts = [now.timestamp()] * limit.rate.starts if limit.rate else []
        db.rows(LimitKey).filter(pk=key).update(admitted=[], starts=starts, idle_at=now + _IDLE)
    if "dead" not in ends:
        # No damaged job was marked dead, so the error may recur. Wait a second before checking this
        # key again.
        _consume_requests([key], limit, now)
        _look_again({key: 1}, limit, now)


@db.retried
@looks.forgotten_on_error()
@db.write()
def _admit(
    keys: Sequence[str], limit: LimitSpec, atomic: Collection[str], asked_by: datetime
) -> Checked:
    """Let waiting jobs through under those of these limit keys that it can lock."""
    rows = {row.key: row for row in db.lock_available(db.rows(LimitKey).filter(pk__in=keys))}
    if not rows:
        return Checked(0)
    # Delete the requests before reading the jobs. If a job changes too late for us to see it, the
    # request made with that change then survives, and the key is checked again.
    _consume_requests(rows, limit, asked_by)
    active, now = _active(rows, atomic), db.now()
    most, running = min(db.BATCH, _JOBS // len(rows)), 1 if limit.ordered else limit.running
    wanted = {key: min(most, running - len(active[key])) if running else most for key in rows}
    windows = {
        key: rates.Window(row, limit.rate, active[key], now.timestamp())
        for key, row in rows.items()
        if limit.rate
    }
    wanted |= {key: min(wanted[key], window.room) for key, window in windows.items()}
    rooms = {key: room for key, room in wanted.items() if room > 0}
    admitted = engines.current().admit(rooms, ordered=limit.ordered) if rooms else {}
    if any(admitted.values()):
        wakeups.announce(only_ready=True)

    # A job that ends requests a new check of its limit key. So request one here only if this pass
    # may have left out jobs that the limit allows, or if a rate will allow more as time passes.
    again = {}
    for key in rows:
        count, window = len(admitted.get(key, ())), windows.get(key)
        if count == most or count < wanted[key]:
            again[key] = 0.1
        elif window and count >= window.room:
            again[key] = window.seconds_until_room()
    holding = engines.current().holding(again, ordered=limit.ordered)
    _look_again({key: again[key] for key in holding}, limit, now)
    # A key that has more jobs in use than a lowered limit allows keeps its old policy for now. A
    # job that ends then comes back here, instead of passing its room on.
    within = {key: row for key, row in rows.items() if not running or len(active[key]) <= running}
    _remember(rows if limit.rate else within, limit, windows, admitted, now)
    return Checked(len(rows), sum(map(len, admitted.values())))


def _consume_requests(keys: Collection[str], limit: LimitSpec, asked_by: datetime) -> None:
    own = db.rows(AdmissionRequest).filter(limit_key__in=keys)
    if looks.are_in_use():
        own = _bookmarked_requests(keys, limit).filter(at__lte=asked_by)
    # Delete by id. On MySQL, a DELETE by `limit_key` would wait for any transaction that has
    # inserted a request for that key and not yet committed.
    ids = list(own.values_list("pk", flat=True))
    for some in db.slices(ids):
        db.rows(AdmissionRequest).filter(pk__in=some).delete()


def _bookmarked_requests(keys: Collection[str], limit: LimitSpec) -> QuerySet[AdmissionRequest]:
    """Find the requests of these keys by their times, since the index by key has no bookmarks."""
    every = db.rows(AdmissionRequest).filter(_requests_of(limit.name))
    return every.alias(key=db.unindexed("limit_key")).filter(key__in=keys)


def _active(keys: Collection[str], atomic: Collection[str]) -> Mapping[str, rates.Active]:
    # On SQLite an atomic job needs the only write lock to run, and we are holding it. So any atomic
    # job that has been claimed is treated as not yet started.
    unstarted = atomic if db.vendor().has_one_writer else ()
    active: dict[str, dict[str, datetime | None]] = defaultdict(dict)
    for key, id, name, started_at in engines.current().in_use(keys):
        active[key][id.hex] = None if name in unstarted else started_at
    return active


def _remember(
    rows: Mapping[str, LimitKey],
    limit: LimitSpec,
    windows: Mapping[str, rates.Window],
    admitted: Mapping[str, list[str]],
    now: datetime,
) -> None:
    policy, idle_at = describe(limit), now + _IDLE
    if limit.rate:
        idle_at += timedelta(seconds=limit.rate.seconds)
    changed = [
        row
        for row in rows.values()
        if limit.rate or row.policy != policy or row.admitted or row.idle_at < now + _IDLE / 2
    ]
    if limit.ordered and (keys := [row.key for row in changed if row.policy != policy]):
        # The limit may have just become ordered. A waiting workflow could then block its own
        # children under the same key, so check for deadlocks.
        waiting = db.rows(Job).filter(limit_key__in=keys, state="pending", waits_for__isnull=False)
        requests.deadlock_check(waiting.values_list("pk", flat=True), now)
    for row in changed:
        row.policy, row.idle_at = policy, idle_at
        row.admitted = [*row.admitted, *admitted.get(row.key, ())] if limit.rate else []
    db.update_each(changed, ["policy", "admitted", "idle_at"])
    db.update_each([rows[key] for key, each in windows.items() if each.rewrites_starts], ["starts"])


def _look_again(seconds: Mapping[str, float], limit: LimitSpec, now: datetime) -> None:
    times = {key: now + timedelta(seconds=wait) for key, wait in seconds.items()}
    if times and looks.are_in_use():
        # Requests for later were not deleted then, so add none for a key that has one in time.
        later = _bookmarked_requests(times, limit).filter(at__gt=now).values_list("limit_key", "at")
        in_time = {key for key, at in later if at <= times[key] + timedelta(milliseconds=1)}
        times = {key: at for key, at in times.items() if key not in in_time}
    requests.admission_at(times)
