"""The most frequent SQL statements on jobs, written so that they work on every database.

`PostgresEngine` overrides most of these methods, and must behave as their docstrings say.
`tests/store/test_engines.py` runs the same tests on every engine.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import Any
from uuid import UUID

from django.db.models import Case, Exists, F, Min, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Length

from ...models import InboxItem, Job, LimitKey, LimitUser, PausedQueue, Step
from ...models.jobs import CLAIMABLE
from ...models.schema import Stamp
from .. import db, lines, requests
from ..lines import Line
from ..records import (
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
from ..transitions import Transition
from . import sql

#: The new `key_scope` of a job that is claimed or ended. It is NULL for a job with a coalesce or
#: debounce key, so that the next enqueue with that key makes a new job.
_SCOPE_IF_DEDUPED = Case(When(coalesce_key=None, debounce_key=None, then="key_scope"))
_CLAIMABLE = Case(When(fair_key=None, then=Value("ready")), default=Value("turn"))
#: Maps each `InboxItem` column to the column of a finished child job that is copied into it.
_DELIVERED = {"value_json": "result_json"} | {
    each: each for each in ("state", "error_type", "error_text")
}


class Engine:
    """Sends the SQL statements on jobs.

    No method waits for a job that another transaction has locked, except `lock_coalescing`. If a
    method cannot read or write one of its rows, it raises and changes nothing.
    """

    #: Whether an enqueue must look for a job with its coalesce key before it tries to insert.
    looks_before_coalescing = False
    #: How many jobs `complete` takes at a time. None stands for `db.BATCH`.
    most_completed: int | None = None

    def insert(self, rows: list[Row]) -> set[str]:
        """Insert jobs, except those whose dedupe or coalesce key is taken. Returns the new ids."""
        # Either all the rows have such a key, or none has.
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
        """Insert a job with no dedupe or coalesce key, due now. Returns the row as stored."""
        self.insert([row := row | dict.fromkeys(sql.INSTANTS, db.now())])
        return row

    def lock_coalescing(self, holders: QuerySet[Job]) -> Job | None:
        """Lock and return the job that `holders` finds by its coalesce key, or None if none.

        The lock keeps the job from starting before our transaction commits.
        """
        return next(iter(holders.select_for_update()), None)

    def due_lines(self, now: datetime, most: int) -> list[Line]:
        """Return the (queue, priority) pairs that have `later` jobs whose time has come.

        At most `most` pairs are examined.
        """
        every = (
            (queue, priority)
            for queue in db.distinct(lines.later(), "queue")
            for priority in db.distinct(lines.later().filter(queue=queue), "priority")
        )
        return [line for line in islice(every, most) if lines.come_due(now, line).exists()]

    def promote(self, now: datetime, most: int, line: Line | None) -> int:
        """Move jobs whose time has come from the stage `later` to `ready`.

        A job that has a limit goes to `held` instead. Returns the number of jobs moved.
        """
        return self.promote_among(lines.come_due(now, line), now, most)

    @db.transactional
    def promote_among(self, jobs: QuerySet[Job], now: datetime, most: int) -> int:
        first = db.lock_available(jobs).values_list("pk", "limit_key")[: min(most, db.BATCH)]
        limit_keys = dict(first)
        stage = Case(When(limit_key=None, then=_CLAIMABLE), default=Value("held"))
        db.rows(Job).filter(pk__in=limit_keys).update(stage=stage, stamp=Stamp())
        requests.admission(limit_keys.values(), now)
        return len(limit_keys)

    def admit(self, wanted: Mapping[str, int], *, ordered: bool) -> Mapping[str, list[str]]:
        """Make ready some of the jobs that limits hold back: up to `wanted[key]` per limit key.

        Returns the hex ids of those jobs, by limit key. It must be called in a transaction. In an
        ordered line, it leaves a job that needs room under other keys too.
        """
        own = Q(limit_keys_json=None) if ordered else Q()
        held = {key: lines.lock_held(key, ordered) for key in lines.holding(wanted, ordered)}
        found = {
            key: list(line.filter(own).values_list("pk", flat=True)[: wanted[key]])
            for key, line in held.items()
        }
        for some in db.slices([id for ids in found.values() for id in ids]):
            self.make_ready(some)
        return {key: [id.hex for id in ids] for key, ids in found.items() if ids}

    def in_use(self, keys: Collection[str]) -> Iterable[InUse]:
        """Return the claimable, running and published jobs of these lines, as of one snapshot."""
        # A UNION counts once a job that is being claimed. An OR would do that too, but would scan
        # all the jobs that the limit holds back.
        columns = ("limit_key", "id", "name", "started_at", "limit_keys_json")
        own = db.rows(Job).filter(limit_key__in=keys).values_list(*columns)
        claimed = [own.filter(state=state) for state in ("running", "published")]
        return own.filter(state="pending", stage__in=CLAIMABLE).union(*claimed, all=True)

    def users(self, keys: Collection[str]) -> Iterable[tuple[int, str, str]]:
        """Return the id, the limit key and the line of each `LimitUser` of these keys."""
        return db.rows(LimitUser).filter(limit_key__in=keys).values_list("pk", "limit_key", "line")

    def lock_heads(self, wanted: Mapping[str, int], *, ordered: bool) -> list[Head]:
        """Lock and return the next jobs that these lines hold: up to `wanted[line]` of each."""
        held = {key: lines.lock_held(key, ordered) for key in lines.holding(wanted, ordered)}
        return [head for key, line in held.items() for head in lines.heads(line, wanted[key])]

    def blocked(self, wanted: Mapping[str, int]) -> list[Head]:
        """Return the first jobs that these limit keys block: up to `wanted[key]` of each."""
        any_job = Exists(lines.blocked(OuterRef("pk")))
        keys = db.rows(LimitKey).filter(any_job, pk__in=wanted).values_list("pk", flat=True)
        return [head for key in keys for head in lines.heads(lines.blocked(key), wanted[key])]

    def holding(self, keys: Collection[str], *, ordered: bool) -> list[str]:
        """Return the limit keys whose next job waits only for the limit. Call it after `in_use`."""
        return lines.holding(keys, ordered)

    def make_ready(self, locked: Sequence[UUID | str]) -> None:
        db.rows(Job).filter(pk__in=locked).update(stage=_CLAIMABLE, stamp=Stamp())

    def ready_names(self, queue: str | None = None) -> dict[str, Names]:
        """Return the names that have ready jobs, for one queue or all. Paused queues have none."""
        if not (queues := [queue] if queue else sorted({*chain(*lines.claimable("queue"))})):
            return {}
        paused = db.rows(PausedQueue).filter(name=queue) if queue else db.rows(PausedQueue)
        names = {
            each: Names(*lines.claimable("name", each))
            for each in sorted(set(queues).difference(paused.values_list("name", flat=True)))
        }
        return {each: found for each, found in names.items() if any(found)}

    def top_level(self, queue: str, names: Sequence[str], below: int) -> int | None:
        """Return the highest priority under `below` at which jobs with a fair key are claimable."""
        lower = lines.in_turn().filter(queue=queue, priority__lt=below).order_by("-priority")
        tops = (lower.filter(name=name).values_list("priority", flat=True)[:1] for name in names)
        return max(chain(*tops), default=None)

    def fair_keys(
        self, level: Level, names: Sequence[str], after: str, most: int
    ) -> list[tuple[str, str]]:
        """Return (fair key, name) for the next `most` keys that have claimable jobs of each name.

        The keys are those that sort after `after`, and then the others from the least.
        """
        found = []
        for name in names:
            lane = lines.in_turn().filter(**level._asdict(), name=name)
            ring = chain(
                db.distinct(lane, "fair_key", after),
                db.distinct(lane.filter(fair_key__lte=after), "fair_key") if after else (),
            )
            found += [(key, name) for key in islice(ring, most)]
        return found

    def first_in_turn(
        self, level: Level, lanes: Sequence[tuple[str, str]], each: int, *, free: bool
    ) -> list[Entrant]:
        """Return the first `each` claimable jobs of every (fair key, name). See `first_ready`."""
        line = lines.in_turn().filter(**level._asdict()).order_by("next_attempt_at", "id")
        first = (db.lock_available(line) if free else line).values_list(
            "next_attempt_at", "id", lines.SIZE
        )
        with db.write() if free else nullcontext():
            return [
                (key, at, str(id), size)
                for key, name in lanes
                for at, id, size in first.filter(fair_key=key, name=name)[:each]
            ]

    def first_ready(
        self, queue: str, names: Sequence[str], most: int, *, free: bool = False
    ) -> list[Place]:
        """Return a queue's first `most` ready jobs of these names, in order.

        With `free`, it leaves out those that are locked, and to find that out locks the others.
        """
        line = lines.ready().filter(queue=queue).order_by(*lines.IN_LINE)
        places = (db.lock_available(line) if free else line).values_list(
            -F("priority"), "next_attempt_at", "id", lines.SIZE, *Place._fields[4:]
        )
        with db.write() if free else nullcontext():
            lanes = [list(places.filter(name=name)[:most]) for name in names]
        first = islice(heapq.merge(*lanes), most)
        return [Place(rank, at, str(id), *rest) for rank, at, id, *rest in first]

    def count_due(self, queue: str, now: datetime, most: int) -> int:
        """Count a queue's jobs that are ready or whose time has come, up to `most`."""
        parts = lines.ready(), lines.in_turn(), lines.come_due(now).order_by()
        return min(sum(due.filter(queue=queue)[:most].count() for due in parts), most)

    def count_published(self, queue: str | None = None) -> int:
        published = db.rows(Job).filter(state="published")
        return (published.filter(queue=queue) if queue else published).count()

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        """Yield (queue, name, due time) for the oldest ready job of each queue and job name.

        It may yield rows for later jobs too, so the caller must take the earliest time.
        """
        yield from self.oldest_in_turn()
        for queue in db.distinct(lines.ready(), "queue"):
            for name in db.distinct(lines.ready().filter(queue=queue), "name"):
                lane = lines.ready().filter(queue=queue, name=name).order_by(*lines.IN_LINE)
                heads = lane.values_list("priority", "next_attempt_at")
                head = heads.first()
                while head:
                    yield queue, name, head[1]
                    head = heads.filter(priority__lt=head[0]).first()

    def oldest_in_turn(self) -> Iterable[tuple[str, str, datetime]]:
        """Return the part of `oldest_ready` for jobs with a fair key. No index has them by time."""
        return lines.in_turn().values_list("queue", "name").annotate(Min("next_attempt_at"))

    @db.transactional
    def claim(self, holder: Holder, queue: str, names: Sequence[str], most: int) -> list[Claim]:
        """Claim up to `most` of a queue's ready jobs that have one of these names.

        They are taken by priority and then by due time. No more are taken once their payloads add
        up to `BATCH_BYTES`.
        """
        most = min(most, db.BATCH)
        line = db.lock_available(lines.ready().filter(queue=queue)).order_by(*lines.IN_LINE)
        places = line.values_list(-F("priority"), "next_attempt_at", "id", lines.SIZE)

        def lane(name: str) -> Iterator[Any]:
            """Yield the ready jobs of one name in order, locking only a few until more are read."""
            share = min(most, 2 * most // len(names) + 2)
            yield from (first := list(places.filter(name=name)[:share]))
            if len(seen := set(first)) == share:
                yield from (each for each in places.filter(name=name)[:most] if each not in seen)

        first = islice(heapq.merge(*map(lane, names)), most)
        return self.claim_locked(holder, db.up_to_bytes(each[2:] for each in first))

    @db.transactional
    def claim_chosen(self, holder: Holder, ids: Sequence[str]) -> list[Claim]:
        """Claim those of these jobs that are still ready, and return them in order."""
        free = [
            place
            for some in db.slices(ids)
            for *place, state, stage in db.lock_available(
                db.rows(Job).filter(pk__in=some)
            ).values_list(-F("priority"), "next_attempt_at", "id", "state", "stage")
            if state == "pending" and stage in CLAIMABLE
        ]
        chosen = db.slices([id for *_, id in sorted(free)])
        return [claim for some in chosen for claim in self.claim_locked(holder, some)]

    def claim_locked(self, holder: Holder, ids: Sequence[UUID]) -> list[Claim]:
        chosen = db.rows(Job).filter(pk__in=ids)
        chosen.update(
            state="running",
            token=F("token") + 1,
            claim_id=holder.claim_id,
            replica=holder.replica,
            started_at=db.now() if holder.to_run else None,
            key_scope=_SCOPE_IF_DEDUPED,
            stamp=Stamp(),
        )
        claimed = {id: Claim(str(id), *rest) for id, *rest in chosen.values_list(*Claim._fields)}
        return [claimed[id] for id in ids]

    def claim_arrivals(self, holder: Holder, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
        """Claim a few jobs from any queue, on databases where one statement can do that quickly.

        Returns the claims, and whether no claimable job is left. This default claims nothing.
        """
        return [], False

    @db.transactional
    def complete(self, done: Sequence[Transition]) -> list[Transition]:
        """Make jobs done, so that they no longer count against their limits.

        It skips a job if its row is locked, if this worker has lost it, or if the row's count of
        checkpoints differs from the handler's. Returns the items of `done` that it skipped.
        """
        rows = db.lock_available(db.rows(Job).filter(pk__in=[each.claim.id for each in done]))
        columns = ("id", "token", "claim_id", "checkpoints", "state")
        held = {(str(id), *rest) for id, *rest in rows.values_list(*columns)}
        alike, left = defaultdict(list), []
        for each in done:
            if (*each.claim.key, each.claim.checkpoints, "running") in held:
                alike[each.kept_seconds, sql.done_params(each)].append(
                    each.claim.id.replace("-", "")
                )
            else:
                left.append(each)
        update, now = f"UPDATE {sql.JOB} SET {sql.set_done('attempts + 1')}", db.now()
        if stamp := db.vendor().stamp:
            update += f", stamp = {stamp}"
        for (seconds, params), ids in alike.items():
            values = [db.stored_instant(now), *params]
            if has_keep := seconds is not None:
                values.append(db.stored_instant(now + timedelta(seconds=seconds)))
            rest = f"{', kept_until = %s' * has_keep} WHERE id IN"
            db.execute(f"{update}{rest} ({', '.join(['%s'] * len(ids))})", [*values, *ids])
        requests.admission((each.claim.limit_key for each in done), now)
        return left

    def mark_done(self, done: Transition, lease: float, *, again: bool, last: bool) -> bool:
        """Make the job done inside its handler's transaction.

        Returns False if this worker has lost the job, or if the job is already done and `again` is
        False.
        """
        # Pass the time as a parameter. The database's own function for it returns UTC, but the
        # column may store times in another zone.
        return sql.send_fenced(*sql.marker(done, db.now(), lease, again=again), lease)

    def save_step(self, write: StepWrite) -> Checkpoint | None:
        """Store a workflow's checkpoint and return it, or None if this worker has lost the job."""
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
        """Mark damaged jobs as dead.

        It touches as few columns as it can, since any column may be the damaged one.
        """
        db.rows(Job).filter(pk__in=locked).update(
            state="dead",
            reason="damaged",
            token=F("token") + 1,
            finished_at=db.now(),
            key_scope=_SCOPE_IF_DEDUPED,
            error_type=error_type,
            error_text=why,
            error=why,
            stamp=Stamp(),
        )

    def deliver(self, now: datetime) -> int:
        """Copy finished jobs' outcomes to the `InboxItem` rows that wait for them.

        For each waiting parent or batch, one of those rows gets a `notice_at`, which tells
        housekeeping to check that parent or batch. Returns the number of finished jobs handled. No
        more are taken once their results add up to `BATCH_BYTES`.
        """
        return self.deliver_among(lines.ended_and_awaited(now), now)

    @db.transactional
    def deliver_among(self, ended: QuerySet[Job], now: datetime) -> int:
        sizes = db.lock_available(ended).values_list("pk", Length("result_json"))[: db.BATCH]
        ids = db.up_to_bytes(sizes)
        links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
        one_of_each = [pk for _, pk in links.values_list("job_id").annotate(Min("pk"))]
        child = db.rows(Job).filter(pk=OuterRef("child_id"))
        links.update(**{to: Subquery(child.values(its)) for to, its in _DELIVERED.items()})
        for some in db.slices(one_of_each):
            db.rows(InboxItem).filter(pk__in=some).update(notice_at=now, stamp=Stamp())
        return db.rows(Job).filter(pk__in=ids).update(awaited_at=None)
