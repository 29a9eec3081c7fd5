"""The engine's interface, written so that it works on every database.

`tests/store/test_engines.py` holds both engines to these docstrings.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Any
from uuid import UUID

from django.db.models import Case, F, Min, OuterRef, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce, Length

from ...models import InboxItem, Job, PausedQueue, Step
from .. import db, lines, requests
from ..lines import Line
from ..records import Checkpoint, Claim, Holder, Row, StepWrite, Wanted
from ..transitions import Transition
from . import sql

#: A claimed or ended job gives up its coalesce key, so the next enqueue makes another job.
_SCOPE_UNLESS_COALESCING = Case(When(coalesce_key=None, then="key_scope"))
#: For each column of the inbox, the column of an ended child that is copied to it.
_DELIVERED = {"value_json": "result_json"} | {
    each: each for each in ("state", "error_type", "error_text")
}


class Engine:
    """Sends the statements on jobs. Only `lock_coalescing` waits for another's lock on a job.

    A method that meets a bad row raises, and has changed nothing.
    """

    #: Whether an enqueue has to look for its coalesce key before it tries to insert.
    looks_before_coalescing = False
    #: How many jobs `complete` takes at a time. None stands for `db.BATCH`.
    most_completed: int | None = None

    # Accepting jobs.

    def insert(self, rows: list[Row]) -> set[str]:
        """Insert the rows whose key is free, and return their ids. All rows have keys, or none."""
        vendor, keyed = db.vendor(), "key_scope" in rows[0]
        columns = sorted(set().union(*rows))
        adapt = db.connection().ops.adapt_datetimefield_value
        values = [
            [adapt(row.get(each)) if each.endswith("_at") else row.get(each) for each in columns]
            + [*sql.FRESH.values()]
            for row in rows
        ]
        # bulk_create(ignore_conflicts=True) would hide other errors on SQLite and MySQL.
        statement = (
            f"INSERT INTO {sql.JOB} ({', '.join([*columns, *sql.FRESH])}) "
            f"VALUES ({', '.join(['%s'] * len(values[0]))}) {vendor.skip_taken_keys * keyed}"
        )
        with db.connection().cursor() as cursor:
            if len(rows) == 1:
                cursor.execute(statement, values[0])
            else:
                cursor.executemany(statement, values)
            all_new = not keyed or (vendor.counts_new_rows and cursor.rowcount == len(rows))
        offered = [row["id"] for row in rows]
        if all_new:
            return set(offered)
        return {
            stored.hex
            for some in db.slices(offered)
            for stored in db.rows(Job).filter(pk__in=some).values_list("pk", flat=True)
        }

    def insert_due_now(self, row: Row) -> Row:
        """Insert a row that has no key, dated by the database's clock. Returns it as stored."""
        self.insert([row := row | dict.fromkeys(sql.INSTANTS, db.now())])
        return row

    def lock_coalescing(self, holders: QuerySet[Job]) -> Job | None:
        """Return the job that holds a coalesce key. It cannot start before the caller commits."""
        return next(iter(holders.select_for_update()), None)

    # Moving waiting jobs on.

    def due_lines(self, now: datetime, most: int) -> list[Line]:
        """Return the queues and priorities that have jobs to promote. It looks at `most` pairs."""
        every = (
            (queue, priority)
            for queue in db.distinct(lines.later(), "queue")
            for priority in db.distinct(lines.later().filter(queue=queue), "priority")
        )
        return [line for line in islice(every, most) if lines.come_due(now, line).exists()]

    def promote(self, now: datetime, most: int, line: Line | None) -> int:
        """Make the earliest due jobs ready, or held if they have a limit. Returns how many."""
        return self.promote_among(lines.come_due(now, line), now, most)

    @db.transactional
    def promote_among(self, jobs: QuerySet[Job], now: datetime, most: int) -> int:
        first = db.lock_available(jobs).values_list("pk", "limit_key")[: min(most, db.BATCH)]
        limit_keys = dict(first)
        stage = Case(When(limit_key=None, then=Value("ready")), default=Value("held"))
        db.rows(Job).filter(pk__in=limit_keys).update(stage=stage)
        requests.admission(limit_keys.values(), now)
        return len(limit_keys)

    def admit(self, wanted: Mapping[str, int], *, ordered: bool) -> Mapping[str, list[str]]:
        """Make up to `wanted[key]` held jobs of each key ready. Returns their hex ids, by key.

        It needs a transaction.
        """
        keys = lines.holding(wanted, ordered)
        found = {key: lines.lock_first(key, ordered, wanted[key]) for key in keys}
        for some in db.slices([id for ids in found.values() for id in ids]):
            self.make_ready(some)
        return {key: [id.hex for id in ids] for key, ids in found.items() if ids}

    def make_ready(self, locked: Sequence[UUID]) -> None:
        db.rows(Job).filter(pk__in=locked).update(stage="ready")

    # Claiming.

    def ready_names(self) -> dict[str, list[str]]:
        """Return the names that have ready jobs, by queue, without the queues that are paused."""
        if not (queues := list(db.distinct(lines.ready(), "queue"))):
            return {}
        paused = set(db.rows(PausedQueue).values_list("name", flat=True))
        return {
            queue: list(db.distinct(lines.ready().filter(queue=queue), "name"))
            for queue in queues
            if queue not in paused
        }

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        """Yield queues, names and due times. For each name in a queue, one is its oldest job's."""
        for queue in db.distinct(lines.ready(), "queue"):
            for name in db.distinct(lines.ready().filter(queue=queue), "name"):
                lane = lines.ready().filter(queue=queue, name=name).order_by(*lines.IN_LINE)
                heads = lane.values_list("priority", "next_attempt_at")
                head = heads.first()
                while head:
                    yield queue, name, head[1]
                    head = heads.filter(priority__lt=head[0]).first()

    @db.transactional
    def claim(self, holder: Holder, queue: str, names: Sequence[str], most: int) -> list[Claim]:
        """Claim a queue's first ready jobs of these names, by priority and then by time.

        It stops at the job that takes their payloads past `BATCH_BYTES`.
        """
        most = min(most, db.BATCH)
        size = Length("payload_json") + Coalesce(Length("metadata_json"), 0)
        line = db.lock_available(lines.ready().filter(queue=queue)).order_by(*lines.IN_LINE)
        places = line.values_list(-F("priority"), "next_attempt_at", "id", size)

        def lane(name: str) -> Iterator[Any]:
            """Yield one name's jobs in order. It reads twice an even share, and more on demand."""
            share = min(most, 2 * most // len(names) + 2)
            yield from (first := list(places.filter(name=name)[:share]))
            if len(seen := set(first)) == share:
                yield from (each for each in places.filter(name=name)[:most] if each not in seen)

        ids, room = [], db.BATCH_BYTES
        for *_, id, taken in islice(heapq.merge(*map(lane, names)), most):
            ids.append(id)
            if (room := room - taken) <= 0:
                break
        return self.claim_locked(holder, ids)

    def claim_locked(self, holder: Holder, ids: Sequence[UUID]) -> list[Claim]:
        chosen = db.rows(Job).filter(pk__in=ids)
        chosen.update(
            state="running",
            token=F("token") + 1,
            claim_id=holder.claim_id,
            replica=holder.replica,
            started_at=db.now() if holder.to_run else None,
            key_scope=_SCOPE_UNLESS_COALESCING,
        )
        claimed = {id: Claim(str(id), *rest) for id, *rest in chosen.values_list(*Claim._fields)}
        return [claimed[id] for id in ids]

    def claim_arrivals(self, holder: Holder, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
        """Claim a few jobs from any queue, if that is quicker than asking which queues have work.

        Also returns whether it has certainly left no job that it could take.
        """
        return [], False

    # Writing under a claim.

    @db.transactional
    def complete(self, done: Sequence[Transition]) -> list[Transition]:
        """Make jobs done, and free their room under limits. Returns those that it did not write.

        It leaves a job that is locked, no longer running under that claim, or at another
        checkpoint than its handler was.
        """
        rows = db.lock_available(db.rows(Job).filter(pk__in=[each.claim.id for each in done]))
        columns = ("id", "token", "claim_id", "checkpoints", "state")
        held = {(str(id), *rest) for id, *rest in rows.values_list(*columns)}
        alike, left = defaultdict(list), []
        for each in done:
            if (*each.claim.key, each.claim.checkpoints, "running") in held:
                alike[sql.done_params(each)].append(each.claim.id.replace("-", ""))
            else:
                left.append(each)
        update, now = f"UPDATE {sql.JOB} SET {sql.set_done('attempts + 1')}", db.now()
        for params, ids in alike.items():
            places = ", ".join(["%s"] * len(ids))
            db.execute(f"{update} WHERE id IN ({places})", [db.stored_instant(now), *params, *ids])
        requests.admission((each.claim.limit_key for each in done), now)
        return left

    def mark_done(self, done: Transition, lease: float, *, again: bool) -> bool:
        """Make the job done inside its handler's transaction. False if the claim is gone.

        It matches a job that is done already only if `again` is set.
        """
        # The time is read first: in SQL it would be in UTC, and the column may be in another zone.
        return sql.send_fenced(*sql.marker(done, db.now(), lease, again=again), lease)

    def save_step(self, write: StepWrite) -> Checkpoint | None:
        """Store a checkpoint under its claim's fence, and return it. None if the claim is gone."""
        claim, call = write.claim, write.call
        with db.write(savepoint=not write.atomic):
            if not sql.send_fenced(sql.ADVANCE, sql.advance_params(claim), write.lease):
                return None
            point = (write.first and write.first(claim)) or write.point
            now = write.now or db.now()
            columns = {
                **call._asdict(),
                **{field: getattr(point, field) for field in Checkpoint._fields[:-1]},
                "turn": claim.advanced().checkpoints,
                "finished_at": now if point.finished else None,
            }
            if call.kind == "step" and not point.finished:
                columns["kind"] = "begun"
            if write.is_new:
                started_at = now - timedelta(seconds=write.seconds)
                db.rows(Step).create(job_id=claim.id, started_at=started_at, **columns)
            else:
                step = db.rows(Step).filter(job_id=claim.id, name=call.name, use=call.use)
                step.update(**columns)
        return point

    def mark_damaged(self, locked: Sequence[UUID], error_type: str, why: str) -> None:
        """End jobs as dead. It touches as few columns as will do, since any may be the damage."""
        db.rows(Job).filter(pk__in=locked).update(
            state="dead",
            reason="damaged",
            token=F("token") + 1,
            finished_at=db.now(),
            key_scope=_SCOPE_UNLESS_COALESCING,
            error_type=error_type,
            error_text=why,
            error=why,
        )

    # Waiting for other jobs.

    def deliver(self, now: datetime) -> int:
        """Copy some awaited jobs' ends to the inboxes that wait for them. Returns how many.

        Each inbox gets one notice.
        """
        return self.deliver_among(lines.ended_and_awaited(now), now)

    @db.transactional
    def deliver_among(self, ended: QuerySet[Job], now: datetime) -> int:
        ids = list(db.lock_available(ended).values_list("pk", flat=True)[: db.BATCH])
        links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
        one_of_each = [pk for _, pk in links.values_list("job_id").annotate(Min("pk"))]
        child = db.rows(Job).filter(pk=OuterRef("child_id"))
        links.update(**{to: Subquery(child.values(its)) for to, its in _DELIVERED.items()})
        for some in db.slices(one_of_each):
            db.rows(InboxItem).filter(pk__in=some).update(notice_at=now)
        return db.rows(Job).filter(pk__in=ids).update(awaited_at=None)
