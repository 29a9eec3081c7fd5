"""Gives jobs to a replica, and takes its word on them. Each write matches the claim's token."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import NamedTuple, TypeVar

from django.db.models import Case, F, When
from django.db.models.functions import Coalesce, Length

from ..context import Claim
from ..models import Job, PausedQueue
from . import changes, db, lifecycle, postgres

T = TypeVar("T")


class Success(NamedTuple):
    id: str
    token: int
    result_json: str | None
    dedupe_seconds: int


def tuned() -> bool:
    link = db.connection()
    return link.vendor == "postgresql" and db.is_loop(link)


def lanes() -> dict[str, list[str]]:
    """The names that have ready jobs, by queue. It costs a seek for each, whatever the backlog."""
    found: dict[str, list[str]] = defaultdict(list)
    if tuned():
        for queue, name in postgres.lanes():
            found[queue].append(name)
        return found
    ready = db.rows(Job).filter(state="pending", stage="ready")
    if queues := list(db.distinct(ready, "queue")):
        paused = set(db.rows(PausedQueue).values_list("name", flat=True))
        for queue in queues:
            if queue not in paused:
                found[queue] = list(db.distinct(ready.filter(queue=queue), "name"))
    return found


def claim(
    replica: str, queue: str, names: Sequence[str], most: int, *, to_run: bool = True
) -> list[Claim]:
    """The first jobs of a queue, by priority and then time. A relay's claim is not `to_run`."""
    if tuned():
        return postgres.claim(replica, queue, names, most, to_run)
    return _claim(replica, queue, names, min(most, db.BATCH), to_run)


def claim_unasked(replica: str, queue: str, names: Sequence[str]) -> list[Claim]:
    """A queue's first job without `lanes`, where that is quicker. It heeds a pause itself."""
    return postgres.claim(replica, queue, names, 1, True) if tuned() else []


@db.transactional
def _claim(replica: str, queue: str, names: Sequence[str], most: int, to_run: bool) -> list[Claim]:
    ready = db.unlocked(db.rows(Job).filter(state="pending", stage="ready", queue=queue))
    size = Length("payload_json") + Coalesce(Length("metadata_json"), 0)
    line = ready.order_by("-priority", "next_attempt_at", "id").values_list(
        -F("priority"), "next_attempt_at", "id", size
    )
    ids, room = [], db.BATCH_BYTES
    for *_, id, taken in islice(heapq.merge(*(line.filter(name=n)[:most] for n in names)), most):
        ids.append(id)
        if (room := room - taken) <= 0:
            break
    chosen = db.rows(Job).filter(pk__in=ids)
    chosen.update(
        state="running",
        token=F("token") + 1,
        replica=replica,
        started_at=db.now() if to_run else None,
        # From here on, an enqueue with the same coalesce key makes another job.
        key_scope=Case(When(coalesce_key=None, then="key_scope")),
    )
    claimed = {id: Claim(str(id), *rest) for id, *rest in chosen.values_list(*Claim._fields)}
    return [claimed[id] for id in ids]


def complete(successes: Sequence[Success]) -> int:
    """Finish plain successes. Returns how many it wrote; `settle` can tell what kept the others."""
    return postgres.complete(successes) if tuned() else _complete(successes)


@db.transactional
def _complete(successes: Sequence[Success]) -> int:
    rows = db.unlocked(db.rows(Job).filter(pk__in=[each.id for each in successes]))
    owned = {
        (str(id), token)
        for id, token, state in rows.values_list("id", "token", "state")
        if state == "running"
    }
    alike = defaultdict(list)
    for each in successes:
        if (each.id, each.token) in owned:
            alike[each.result_json, each.dedupe_seconds].append(each.id)
    now = db.now()
    for (result_json, dedupe_seconds), ids in alike.items():
        db.rows(Job).filter(pk__in=ids).update(
            state="done",
            attempts=F("attempts") + 1,
            finished_at=now,
            result_json=result_json,
            dedupe_seconds=dedupe_seconds,
            error_type="",
            error="",
        )
    return sum(map(len, alike.values()))


def mark_done(held: Claim, success: Success, progress_json: str | None, lease: float) -> bool:
    """The completion marker, in the handler's transaction. False if the claim is gone."""
    link, now = db.connection(), db.injected_now()
    on_postgres = link.vendor == "postgresql"
    if now is None and not on_postgres:
        now = db.now()
    # The row stays locked until the commit, so a cancel, a move or the reaper comes either before
    # the marker, which then matches nothing, or after the effect. Marking twice does no harm.
    marked = db.execute(
        f"UPDATE {Job._meta.db_table} SET state = 'done', attempts = %s, result_json = %s, "
        "progress_json = %s, dedupe_seconds = %s, error_type = '', error = '', "
        f"finished_at = {'%s' if now else db.NOW[link.vendor]} WHERE id = %s AND token = %s"
        + (f" RETURNING {db.idle_limit_sql(lease)}" if on_postgres else ""),
        [
            held.attempts + 1,
            success.result_json,
            progress_json,
            success.dedupe_seconds,
            *([link.ops.adapt_datetimefield_value(now)] if now else []),
            held.id.replace("-", ""),
            held.token,
        ],
    )
    if not on_postgres:
        db.limit_idling(lease)
    if marked and held.limit_key:
        changes.nudge([held.limit_key], now or db.now())
    return bool(marked)


@db.transactional
def settle(
    entries: Mapping[tuple[str, int], T], change: Callable[[Job, T, datetime], object]
) -> set[tuple[str, int]]:
    """Change jobs by (id, token) whose claim stands. Returns those to try again later."""
    jobs = changes.jobs().filter(pk__in=[id for id, _ in entries])
    # One uncommitted cancel must not stall the rest of the batch.
    locked, now = list(db.unlocked(jobs)), db.now()
    owned = [job for job in locked if (str(job.id), job.token) in entries]
    for job in owned:
        change(job, entries[str(job.id), job.token], now)
    changes.save(owned, now)
    skipped = {id for id, _ in entries} - {str(job.id) for job in locked}
    standing = db.rows(Job).filter(pk__in=skipped).values_list("id", "token")
    return entries.keys() & {(str(id), token) for id, token in standing}


def return_unstarted(held: Iterable[tuple[str, int]]) -> None:
    def change(job: Job, _: None, now: datetime) -> None:
        if job.state == "running":
            lifecycle.hand_back(job, now, started=False)

    settle(dict.fromkeys(held), change)


def note_running_alone(held: tuple[str, int]) -> bool:
    """Written before the job starts, since only a crash that it had to itself counts against it."""
    noted = []

    def change(job: Job, _: None, now: datetime) -> None:
        lifecycle.note(job, now, "running-alone")
        noted.append(job)

    settle({held: None}, change)
    return bool(noted)


def revoked(held: Collection[Claim]) -> dict[tuple[str, int], str]:
    """Which of these claims were taken away, each with the reason for its signal."""
    jobs = db.rows(Job).only("token", "history_json").in_bulk([each.id for each in held])
    by_id = {str(id): job for id, job in jobs.items()}
    return {
        (each.id, each.token): (
            "lease-lost" if not job or lifecycle.noted(job, "lost", each.token) else "cancelled"
        )
        for each in held
        if not (job := by_id.get(each.id)) or job.token != each.token
    }


def held_by(replica: str) -> set[tuple[str, int]]:
    running = db.rows(Job).filter(state="running", replica=replica)
    return {(str(id), token) for id, token in running.values_list("id", "token")}
