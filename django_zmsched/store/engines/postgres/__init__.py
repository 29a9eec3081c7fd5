"""Quicker PostgreSQL versions of the statements on jobs. Most take one round trip."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from .... import compat
from ....declare.results import PENDING
from ....models import Job
from ... import db, faults, wakeups
from ...bookmarks import indexes, looks
from ...lines import Line
from ...records import (
    Checkpoint,
    Claim,
    Entrant,
    Head,
    Holder,
    InUse,
    Level,
    Names,
    Place,
    Row,
    StepWrite,
    Wanted,
)
from ...transitions import Transition
from ...vendors import postgres_calls
from ...vendors.postgres_calls import array, fetch, texts
from .. import sql
from ..portable import Engine
from . import claims, inserts, results, stages, turns, workflows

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
        spans = self._spans_of_limits(wanted, ordered=ordered)
        statement = stages.admit(ordered=ordered, by_spans=bool(spans))
        params = {**spans, "wanted": json.dumps(wanted, ensure_ascii=False)}
        admitted = defaultdict(list)
        for key, id in fetch(db.connection(), statement, params):
            admitted[key].append(id)
        return admitted

    def _spans_of_limits(self, keys: Collection[str], *, ordered: bool) -> Mapping[str, str]:
        """Return the parameters that narrow a statement on these limit keys to its bookmarks."""
        return {}

    def in_use(self, keys: Collection[str]) -> Iterable[InUse]:
        return fetch(db.connection(), stages.JOBS_IN_USE, {"keys": texts(keys)})

    def users(self, keys: Collection[str]) -> Iterable[tuple[int, str, str]]:
        return fetch(db.connection(), stages.USERS, {"keys": texts(keys)})

    def lock_heads(self, wanted: Mapping[str, int], *, ordered: bool) -> list[Head]:
        spans = self._spans_of_limits(wanted, ordered=ordered)
        return _heads(stages.lock_heads(ordered=ordered, by_spans=bool(spans)), wanted, spans)

    def blocked(self, wanted: Mapping[str, int]) -> list[Head]:
        spans = self._spans_of_blocked(wanted)
        return _heads(stages.blocked(by_spans=bool(spans)), wanted, spans)

    def _spans_of_blocked(self, keys: Collection[str]) -> Mapping[str, str]:
        return {}

    def make_ready(self, locked: Sequence[UUID | str]) -> None:
        fetch(db.connection(), stages.MAKE_READY, {"ids": array(locked)})

    def ready_names(self, queue: str | None = None) -> dict[str, Names]:
        statement = claims.READY_NAMES_IN_QUEUE if queue else claims.READY_NAMES
        found: dict[str, Names] = defaultdict(lambda: Names([], []))
        for its_queue, name, is_fair in fetch(
            db.connection(), statement, {"queue": queue}, often=True
        ):
            found[its_queue][is_fair].append(name)
        return dict(found)

    def top_level(self, queue: str, names: Sequence[str], below: int) -> int | None:
        params = {"queue": queue, "names": texts(names), "below": below}
        top: int | None = fetch(db.connection(), turns.TOP_LEVEL, params, often=True)[0][0]
        return top

    def fair_keys(
        self, level: Level, names: Sequence[str], after: str, most: int
    ) -> list[tuple[str, str]]:
        params = {**level._asdict(), "names": texts(names), "after": after, "most": most}
        return fetch(db.connection(), turns.FAIR_KEYS, params, often=True)

    def first_in_turn(
        self, level: Level, lanes: Sequence[tuple[str, str]], each: int, *, free: bool
    ) -> list[Entrant]:
        keys, names = map(texts, zip(*lanes, strict=True))
        params = {**level._asdict(), "keys": keys, "names": names, "each": each}
        return fetch(db.connection(), turns.FIRST_IN_TURN[free], params, often=True)

    def first_ready(
        self, queue: str, names: Sequence[str], most: int, *, free: bool = False
    ) -> list[Place]:
        params = {"queue": queue, "names": texts(names), "most": most}
        rows = fetch(db.connection(), claims.FIRST_READY[free], params, often=True)
        return [*map(Place._make, sorted(rows)[:most])]

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        return iter([*fetch(db.connection(), claims.OLDEST_READY, {}), *self.oldest_in_turn()])

    def claim(self, holder: Holder, queue: str, names: Sequence[str], most: int) -> list[Claim]:
        return self._claim(holder, *claims.from_queue(db.connection(), queue, names, most))

    def claim_chosen(self, holder: Holder, ids: Sequence[str]) -> list[Claim]:
        return self._claim(holder, claims.CHOSEN, {"ids": array(ids), "most": len(ids)})

    def claim_arrivals(self, holder: Holder, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
        most = min(most, claims.FEW)
        claimed = self._claim(holder, *claims.from_any_queue(wanted, most))
        return claimed, len(claimed) < most and not claims.may_be_cut_short(claimed)

    def _claim(self, holder: Holder, statement: str, lanes: Mapping[str, Any]) -> list[Claim]:
        params = {**lanes, **holder._asdict(), "now": db.injected_now()}
        params["most_bytes"] = db.BATCH_BYTES
        with db.savepoint_if_needed():
            rows = fetch(db.connection(), statement, params, often=True)
        # This is `Claim._make` without its check in Python, which would run for every job.
        return list(map(partial(tuple.__new__, Claim), rows))

    def complete(self, done: Sequence[Transition]) -> list[Transition]:
        if not any(each.claim.limit_key for each in done):
            return _complete(done, {}, ordered=False)
        by_order = defaultdict(list)
        for each in done:
            limit = results.limit_to_pass_on(each)
            by_order[bool(limit and limit.ordered)].append(each)
        left = []
        for ordered, some in by_order.items():
            keys = {each.claim.limit_key for each in some if each.claim.limit_key}
            spans = self._spans_of_limits(keys, ordered=ordered)
            left += _complete(some, spans, ordered=ordered)
        return left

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
        marks = looks.last_look(indexes.FOR_HOUSEKEEPING)
        params["since"] = (marks.earliest(indexes.AWAITED) or now) if marks else "-infinity"
        # Lock the jobs in a separate statement first. DELIVER then gets a new snapshot, which
        # includes any `InboxItem` rows added by a transaction that had one of these jobs locked.
        with db.write():
            if ids := db.up_to_bytes(fetch(db.connection(), workflows.LOCK_ENDED, params)):
                fetch(db.connection(), workflows.DELIVER, {"now": now, "ids": array(ids)})
        return len(ids)


def _heads(statement: str, wanted: Mapping[str, int], spans: Mapping[str, str]) -> list[Head]:
    params = {**spans, "wanted": json.dumps(wanted, ensure_ascii=False)}
    return [*map(Head._make, fetch(db.connection(), statement, params))]


@db.retried
def _complete(
    done: Sequence[Transition], spans: Mapping[str, str], *, ordered: bool
) -> list[Transition]:
    def send(*, passes_on: bool) -> tuple[list[Transition], bool]:
        with db.savepoint_if_needed():
            if passes_on:
                return results.complete(done, spans, ordered=ordered, passes_on=True)
            return results.complete(done, {}, ordered=False, passes_on=False)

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
