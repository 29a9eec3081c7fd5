"""Lets held jobs through their limits.

A limited job is claimable only after it has been admitted, under the row lock of its limit's key.
The room in use is counted from the jobs themselves, so no counter can drift.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import QuerySet

from ...common.logs import logger
from ...declare import limits
from ...declare.limits import LimitSpec
from ...models import AdmissionRequest, Job, LimitKey
from .. import db, faults, wakeups
from ..jobs import damage
from ..jobs.lifecycle import START_WITHIN

_KEYS_AT_A_TIME = 100
_IDLE = timedelta(hours=1)

#: By job id, its state and when it was claimed to run.
Active = dict[str, tuple[str, datetime | None]]
#: By the name of each job in the code, its limit if it has one.
Limits = Mapping[str, LimitSpec | None]


def by_name(limit_of: Limits) -> dict[str, LimitSpec]:
    return {limit.name: limit for limit in limit_of.values() if limit}


def shape(limit: LimitSpec, limit_of: Limits) -> str:
    """Digests of the two things that decide which jobs have which key: its format, and the jobs."""
    members = sorted(name for name, own in limit_of.items() if own == limit)
    return "".join(hashlib.sha256(repr(p).encode()).hexdigest()[:8] for p in (limit.key, members))


def describe(limit: LimitSpec) -> str:
    parts = [
        "ordered" if limit.ordered else limit.running and f"running={limit.running}",
        limit.rate and "rate={}/{}s".format(*limit.rate),
    ]
    return " ".join(part for part in parts if part)


def admit(now: datetime, limit_of: Limits) -> int:
    """Check the keys for which admission was requested. Returns how many were checked."""
    known = by_name(limit_of)
    due = db.rows(AdmissionRequest).filter(at__lte=now, limit_name__in=known).order_by("at")
    requested = dict.fromkeys(due.values_list("limit_key", flat=True)[:5000])
    if not (keys := sorted(list(requested)[:_KEYS_AT_A_TIME])):
        return 0
    present = set(db.rows(LimitKey).filter(pk__in=keys).values_list("pk", flat=True))
    missing = [
        LimitKey(key=key, shape=shape(known[limits.name_of(key)], limit_of), idle_at=now + _IDLE)
        for key in keys
        if key not in present
    ]
    db.retried(db.rows(LimitKey).bulk_create)(missing, ignore_conflicts=True)
    checked = 0

    def check(some: Sequence[str]) -> None:
        nonlocal checked
        checked += _admit(some, known)

    for key, error in faults.isolate(keys, check):
        if not faults.is_bad_row(error):
            raise error
        _repair(key, known[limits.name_of(key)], error, now)
        checked += 1
    return checked


@db.transactional
def _repair(key: str, limit: LimitSpec, error: Exception, now: datetime) -> None:
    """Either a job that is next in line is damaged, or else the key's memory of its rate is."""
    held = db.rows(Job).filter(limit_key=key, state="pending", stage="held")

    def rehearse(ids: Sequence[UUID]) -> None:
        with db.write():
            db.rows(Job).filter(pk__in=ids).update(stage="ready")
            db.connection().set_rollback(True)

    line = _lock_next_in_line(key, limit.ordered, db.BATCH)
    damaged = faults.isolate(line, rehearse)
    repaired = [damage.set_aside(held, id, "admitted by its limit", why) for id, why in damaged]
    if not damaged:
        logger.error("A key of limit %s is reset: %s", limit.name, faults.summary(error))
        # What it has forgotten may have used up the rate, so the window starts full.
        starts = [now.timestamp()] * limit.rate.starts if limit.rate else []
        db.rows(LimitKey).filter(pk=key).update(admitted=[], starts=starts, idle_at=now + _IDLE)
    if not any(repaired):  # Not at once, since it may well fail again.
        _consume_requests([key])
        _look_again(key, now + timedelta(seconds=1))


@db.transactional
def _admit(keys: Sequence[str], known: Mapping[str, LimitSpec]) -> int:
    rows = list(db.lock_available(db.rows(LimitKey).filter(pk__in=keys)))
    keys = [row.key for row in rows]
    # Requests first: whatever change made one of these is then visible to the reads below.
    _consume_requests(keys)
    active: dict[str, Active] = defaultdict(dict)
    # One snapshot, in which a job that is being claimed shows once. An OR would read the held too.
    columns = ("limit_key", "id", "state", "started_at")
    own = db.rows(Job).filter(limit_key__in=keys).values_list(*columns)
    claimed = [own.filter(state=state) for state in ("running", "published")]
    using_room = own.filter(state="pending", stage="ready").union(*claimed, all=True)
    for key, id, state, started_at in using_room:
        active[key][id.hex] = (state, started_at)
    now = db.now()
    for row in rows:
        _admit_under(row, known[limits.name_of(row.key)], active[row.key], now)
    db.update_each(rows, ["policy", "admitted", "starts", "idle_at"])
    return len(rows)


def _consume_requests(keys: list[str]) -> None:
    # By id, since on MySQL a range would wait for a caller's uncommitted insert.
    ids = list(db.rows(AdmissionRequest).filter(limit_key__in=keys).values_list("pk", flat=True))
    for start in range(0, len(ids), db.BATCH):
        db.rows(AdmissionRequest).filter(pk__in=ids[start : start + db.BATCH]).delete()


def _admit_under(row: LimitKey, limit: LimitSpec, active: Active, now: datetime) -> None:
    row.policy, row.idle_at = describe(limit), now + _IDLE
    running = 1 if limit.ordered else limit.running
    room = min(db.BATCH, running - len(active)) if running else db.BATCH
    rate_room = db.BATCH
    if limit.rate:
        starts, window = limit.rate
        _count_starts(row, active, now.timestamp(), window)
        rate_room = starts - len(row.starts) - len(row.admitted)
        row.idle_at += timedelta(seconds=window)

    held = db.rows(Job).filter(limit_key=row.key, state="pending", stage="held")
    wanted = max(0, min(room, rate_room))
    ids = _lock_next_in_line(row.key, limit.ordered, wanted) if wanted else []
    if ids:
        db.rows(Job).filter(pk__in=ids).update(stage="ready")
        wakeups.announce()
    row.admitted = [*row.admitted, *(pk.hex for pk in ids)] if limit.rate else []

    # A job that leaves makes its own request. Only time, or a lock that we met, needs one here.
    if len(ids) == db.BATCH or (
        len(ids) < wanted and _next_in_line(row.key, limit.ordered).exists()
    ):
        _look_again(row.key, now + timedelta(seconds=0.1))
    elif limit.rate and len(ids) >= rate_room and held.exists():
        oldest = min([*row.starts, now.timestamp()])
        _look_again(row.key, now + timedelta(seconds=oldest + window - now.timestamp()))


def _next_in_line(key: str, ordered: bool) -> QuerySet[Job]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:
        # The first in order may be waiting to retry, and then nobody passes it.
        first = list(pending.order_by("due_at", "id").values_list("pk", flat=True)[:1])
        return db.rows(Job).filter(pk__in=first, state="pending", stage="held")
    return pending.filter(stage="held").order_by("-priority", "next_attempt_at", "id")


def _lock_next_in_line(key: str, ordered: bool, most: int) -> list[UUID]:
    """Unless the limit is ordered, a job that a caller has locked is passed over."""
    return list(db.lock_available(_next_in_line(key, ordered)).values_list("pk", flat=True)[:most])


def _count_starts(row: LimitKey, active: Active, now: float, window: int) -> None:
    """A job takes room in the window from being let through until a window after its start."""
    undecided = []
    for id in row.admitted:
        claimed_at = active[id][1] if id in active else None
        if id not in active:
            row.starts.append(now)
        elif claimed_at and claimed_at.timestamp() + START_WITHIN <= now:
            row.starts.append(claimed_at.timestamp() + START_WITHIN)
        else:
            undecided.append(id)
    row.admitted = undecided
    row.starts = [start for start in row.starts if start + window > now]


def _look_again(key: str, at: datetime) -> None:
    db.rows(AdmissionRequest).create(limit_key=key, limit_name=limits.name_of(key), at=at)
