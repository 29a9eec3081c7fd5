"""Quicker PostgreSQL versions of the statements on jobs. Most take one round trip."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import QuerySet

from .... import compat
from ....declare.results import PENDING
from ....models import Job
from ... import db, faults, wakeups
from ...lines import Line
from ...records import Checkpoint, Claim, Holder, Row, StepWrite, Wanted
from ...transitions import Transition
from ...vendors import postgres_calls
from ...vendors.postgres_calls import array, fetch
from .. import sql
from ..portable import Engine
from . import claims, inserts, results, stages, workflows

_MOST_DELIVERED = 5000


class PostgresEngine(Engine):
    #: On PostgreSQL an INSERT would block while another caller updates the job that has the same
    #: coalesce key. Looking for that job first avoids the wait.
    looks_before_coalescing = True
    most_completed = 5000

    def insert(self, rows: list[Row]) -> set[str]:
        return inserts.insert(db.connection(), rows) if len(rows) > 1 else super().insert(rows)

    def insert_due_now(self, row: Row) -> Row:
        if db.injected_now():
            return super().insert_due_now(row)
        return inserts.insert_due_now(db.connection(), row)

    def lock_coalescing(self, holders: QuerySet[Job]) -> Job | None:
        # FOR KEY SHARE keeps workers from claiming the job, yet does not block other enqueuers.
        query, params = compat.sql_of(holders)
        return next(iter(db.rows(Job).raw(f"{query} FOR KEY SHARE", params)), None)

    def due_lines(self, now: datetime, most: int) -> list[Line]:
        return fetch(db.connection(), stages.DUE_LINES, {"now": now, "most": most})

    def promote(self, now: datetime, most: int, line: Line | None) -> int:
        statement = stages.PROMOTE_IN_LINE if line else stages.PROMOTE_BY_TIME
        queue, priority = line or (None, None)
        params = {"now": now, "most": most, "queue": queue, "priority": priority}
        with db.savepoint_if_needed():
            [(count,)] = fetch(db.connection(), statement, params)
        return int(count)

    def admit(self, wanted: Mapping[str, int], *, ordered: bool) -> Mapping[str, list[str]]:
        params = {"wanted": json.dumps(wanted, ensure_ascii=False)}
        admitted = defaultdict(list)
        for key, id in fetch(db.connection(), stages.admit(ordered=ordered), params):
            admitted[key].append(id)
        return admitted

    def ready_names(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for queue, name in fetch(db.connection(), claims.READY_NAMES, {}, often=True):
            found[queue].append(name)
        return found

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        return iter(fetch(db.connection(), claims.OLDEST_READY, {}))

    def claim(self, holder: Holder, queue: str, names: Sequence[str], most: int) -> list[Claim]:
        return _claim(holder, *claims.from_queue(db.connection(), queue, names, most))

    def claim_arrivals(self, holder: Holder, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
        most = min(most, claims.FEW)
        claimed = _claim(holder, *claims.from_any_queue(wanted, most))
        # Claiming fewer than `most` jobs means that none is left, unless the claim stopped at its
        # limit in bytes. We know only the characters, so assume the worst: 4 bytes for each.
        size = 4 * sum(len(each.payload_json) + len(each.metadata_json or "") for each in claimed)
        return claimed, len(claimed) < most and size < db.BATCH_BYTES

    def complete(self, done: Sequence[Transition]) -> list[Transition]:
        if not any(each.claim.limit_key for each in done):
            return _complete(done, ordered=False)
        by_order = defaultdict(list)
        for each in done:
            limit = results.limit_to_pass_on(each)
            by_order[bool(limit and limit.ordered)].append(each)
        return [left for ordered, some in by_order.items() for left in _complete(some, ordered)]

    def mark_done(self, done: Transition, lease: float, *, again: bool, last: bool) -> bool:
        update, params = sql.marker(done, db.injected_now(), lease, again=again)
        if not (last and postgres_calls.can_send_last(connection := db.connection())):
            return sql.send_fenced(update, params, lease)
        limit = postgres_calls.idle_limit(lease)
        marker = f"WITH marked AS ({update} RETURNING id) SELECT {limit} FROM marked"
        return bool(postgres_calls.send_last(connection, marker, params))

    def save_step(self, write: StepWrite) -> Checkpoint | None:
        connection, call, point = db.connection(), write.call, write.point
        is_plain = write.is_new and call.kind == "step" and point.finished and not write.first
        # `add_step` must be the last statement of its transaction. That is so if the step is
        # atomic, or if no transaction is open. In any other case a caller's transaction, such as a
        # TestCase's, continues after it.
        is_last = write.atomic or not db.in_transaction()
        if not (is_plain and is_last and postgres_calls.can_send_last(connection)):
            return super().save_step(write)
        return point if workflows.add_step(connection, write) else None

    def deliver(self, now: datetime) -> int:
        params = {"now": now, "most": _MOST_DELIVERED, "pending": PENDING}
        # Lock the jobs in a separate statement first. DELIVER then gets a new snapshot, which
        # includes any `InboxItem` rows added by a transaction that had one of these jobs locked.
        with db.write():
            if ids := [id for (id,) in fetch(db.connection(), workflows.LOCK_ENDED, params)]:
                fetch(db.connection(), workflows.DELIVER, {"now": now, "ids": array(ids)})
        return len(ids)


def _claim(holder: Holder, statement: str, lanes: Mapping[str, Any]) -> list[Claim]:
    params = {**lanes, **holder._asdict(), "now": db.injected_now(), "most_bytes": db.BATCH_BYTES}
    with db.savepoint_if_needed():
        rows = fetch(db.connection(), statement, params, often=True)
    # This is `Claim._make` without its check in Python, which would run for every job.
    return list(map(partial(tuple.__new__, Claim), rows))


@db.retried
def _complete(done: Sequence[Transition], ordered: bool) -> list[Transition]:
    def send(*, passes_on: bool) -> tuple[list[Transition], bool]:
        with db.savepoint_if_needed():
            return results.complete(done, ordered=ordered and passes_on, passes_on=passes_on)

    is_limited = any(each.claim.limit_key for each in done)
    try:
        left, requested = send(passes_on=is_limited)
    except Exception as error:
        if faults.is_outage(error) or not is_limited:
            raise
        # The statement also makes waiting jobs ready, and one of those may be the bad row that made
        # it fail. Try again without that part.
        left, requested = send(passes_on=False)
    if is_limited:
        wakeups.announce(only_ready=not requested)
    return left
