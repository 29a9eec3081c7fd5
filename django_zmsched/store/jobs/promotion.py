"""Brings due jobs into the claim's index. Future ones stay out, so that they cost nothing."""

from collections import defaultdict
from datetime import datetime
from itertools import islice

from django.db.models import Case, QuerySet, Value, When

from ...models import Job
from .. import db, faults, wakeups
from ..vendors import postgres_stages
from ..vendors.postgres_sql import fetch
from . import changes, damage

#: A queue and a priority.
Line = tuple[str, int]

#: Jobs in a turn: the earliest of all, and then, if more are due, the first of every queue.
BY_TIME, BY_QUEUE = 500, 2000
_LEAST_SHARE, _MOST_LINES = 100, 2000


def promote(now: datetime) -> int:
    """However many come due at once, they delay no other queue, and no higher priority."""
    promoted = _promote(now, BY_TIME)
    if promoted == BY_TIME:
        due = _priorities_due(now)
        for queue, priorities in due.items():
            room = share = max(BY_QUEUE // len(due), _LEAST_SHARE)
            for priority in sorted(priorities, reverse=True):
                if not (room := room - _promote(now, room, (queue, priority))):
                    break
            promoted += share - room
    if promoted:
        wakeups.announce(only_ready=True)
    return promoted


def _later() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="later")


def _priorities_due(now: datetime) -> dict[str, list[int]]:
    if db.vendor().has_own_job_statements:
        params = {"now": now, "most": _MOST_LINES}
        lines = fetch(db.connection(), postgres_stages.DUE_LINES, params)
    else:
        every = (
            (queue, priority)
            for queue in db.distinct(_later(), "queue")
            for priority in db.distinct(_later().filter(queue=queue), "priority")
        )
        lines = [line for line in islice(every, _MOST_LINES) if _due(now, line).exists()]
    due = defaultdict(list)
    for queue, priority in lines:
        due[queue].append(priority)
    return due


def _due(now: datetime, line: Line | None) -> QuerySet[Job]:
    due = _later().filter(next_attempt_at__lte=now)
    if line is None:
        return due.order_by("next_attempt_at")
    return due.filter(queue=line[0], priority=line[1]).order_by("next_attempt_at", "id")


def _promote(now: datetime, most: int, line: Line | None = None) -> int:
    if db.vendor().has_own_job_statements:
        # If it meets a bad row, the way below finds out which.
        with faults.suppress_unless_outage(), db.savepoint_if_needed():
            return postgres_stages.promote(db.connection(), now, most, line)
    most = min(most, db.BATCH)

    @db.transactional
    def promote_all(jobs: QuerySet[Job]) -> int:
        limit_keys = dict(db.lock_available(jobs).values_list("pk", "limit_key")[:most])
        stage = Case(When(limit_key=None, then=Value("ready")), default=Value("held"))
        db.rows(Job).filter(pk__in=limit_keys).update(stage=stage)
        changes.request_admission(limit_keys.values(), now)
        return len(limit_keys)

    return damage.contain(_due(now, line), "made ready", promote_all, most)
