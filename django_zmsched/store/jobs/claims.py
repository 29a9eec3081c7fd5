"""Gives jobs to a replica. Each of its later writes to them must match the claim's key."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any
from uuid import UUID

from django.db.models import Case, F, Q, QuerySet, When
from django.db.models.functions import Coalesce, Length

from ...models import Job, PausedQueue
from .. import db, faults
from ..records import Claim, ClaimKey, new_claim_id
from ..vendors import postgres_claims
from ..vendors.postgres_sql import fetch
from . import changes, damage, lifecycle, sweeps

#: The condition of a write in raw SQL. `fence_params` gives its parameters.
FENCE = "id = %s AND token = %s AND claim_id = %s"
#: When a claim has met a bad row, it goes on one job at a time, for at most this many.
_MOST_SINGLY = 100


class Blocked(Exception):
    """Nothing was claimed, because these jobs can neither be claimed nor set aside."""

    def __init__(self, ids: Collection[UUID], error: Exception) -> None:
        super().__init__(f"job {min(ids)} cannot be claimed: {faults.summary(error)}")
        self.ids = set(ids)


def fence_params(claim: Claim) -> list[Any]:
    return [claim.id.replace("-", ""), claim.token, claim.claim_id]


def key_of(job: Job) -> ClaimKey:
    return str(job.id), job.token, job.claim_id or 0


def matching(key: ClaimKey) -> QuerySet[Job]:
    """The job, as long as it is running under this claim."""
    return db.rows(Job).filter(pk=key[0], token=key[1], claim_id=key[2], state="running")


def ready_names() -> dict[str, list[str]]:
    """The names that have ready jobs, by queue. It costs a seek for each, whatever the backlog."""
    found: dict[str, list[str]] = defaultdict(list)
    if db.vendor().has_own_job_statements:
        for queue, name in fetch(db.connection(), postgres_claims.READY_NAMES, {}, often=True):
            found[queue].append(name)
    elif queues := list(db.distinct(_ready(), "queue")):
        paused = set(db.rows(PausedQueue).values_list("name", flat=True))
        for queue in queues:
            if queue not in paused:
                found[queue] = list(db.distinct(_ready().filter(queue=queue), "name"))
    return found


def _ready() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="ready")


def claim(
    replica: str, queue: str, names: Sequence[str], most: int, *, to_run: bool = True
) -> list[Claim]:
    """The first jobs of a queue, by priority and then time. A relay's claim is not `to_run`."""
    claimed: list[Claim] | None = None
    if db.vendor().has_own_job_statements:
        statement = postgres_claims.from_queue(db.connection(), queue, names, most)
        claimed = _claim_by(statement, replica, to_run)
    else:
        with faults.suppress_unless_outage():
            claimed = _claim_first(replica, queue, names, min(most, db.BATCH), to_run)
    if claimed is None:
        return _claim_singly(replica, queue, names, min(most, _MOST_SINGLY), to_run)
    return claimed


def claim_arrivals(
    replica: str,
    only: Collection[str] | None,
    but: Collection[str],
    names: Collection[str],
    most: int,
) -> tuple[list[Claim], bool]:
    """A few jobs of any queue, without first asking which have work. And whether that was all."""
    if not db.vendor().has_own_job_statements:
        return [], False
    most = min(most, postgres_claims.FEW)
    claimed = _claim_by(postgres_claims.from_any_queue(only, but, names, most), replica, True)
    if claimed is None:
        return [], False
    # A character takes up to four bytes.
    size = 4 * sum(len(each.payload_json) + len(each.metadata_json or "") for each in claimed)
    return claimed, len(claimed) < most and size < db.BATCH_BYTES


def _claim_by(
    statement: postgres_claims.Statement, replica: str, to_run: bool
) -> list[Claim] | None:
    """None if it has met a bad row."""
    (sql, lanes), claim_id = statement, new_claim_id()
    params = {"replica": replica, "claim_id": claim_id, "to_run": to_run, "now": db.injected_now()}
    with faults.suppress_unless_outage(), db.savepoint_if_needed():
        params |= {**lanes, "most_bytes": db.BATCH_BYTES}
        rows = fetch(db.connection(), sql, params, often=True)
        return list(map(Claim._make, rows))
    # The statement may have committed, and only its answer have been unreadable.
    _hand_back(Q(replica=replica, claim_id=claim_id))
    return None


@db.transactional
def _claim_first(
    replica: str, queue: str, names: Sequence[str], most: int, to_run: bool
) -> list[Claim]:
    ready = db.lock_available(_ready().filter(queue=queue))
    size = Length("payload_json") + Coalesce(Length("metadata_json"), 0)
    line = ready.order_by("-priority", "next_attempt_at", "id").values_list(
        -F("priority"), "next_attempt_at", "id", size
    )

    def lane(name: str) -> Iterator[Any]:
        """Twice an even share at first. Only a name that has more than that is read again."""
        first = list(line.filter(name=name)[: (share := min(most, 2 * most // len(names) + 2))])
        yield from first
        if len(seen := set(first)) == share:
            yield from (each for each in line.filter(name=name)[:most] if each not in seen)

    ids, room = [], db.BATCH_BYTES
    for *_, id, taken in islice(heapq.merge(*map(lane, names)), most):
        ids.append(id)
        if (room := room - taken) <= 0:
            break
    return _take(replica, ids, to_run)


def _take(replica: str, locked: Sequence[UUID], to_run: bool) -> list[Claim]:
    chosen = db.rows(Job).filter(pk__in=locked)
    chosen.update(
        state="running",
        token=F("token") + 1,
        claim_id=new_claim_id(),
        replica=replica,
        started_at=db.now() if to_run else None,
        # From here on, an enqueue with the same coalesce key makes another job.
        key_scope=Case(When(coalesce_key=None, then="key_scope")),
    )
    claimed = {id: Claim(str(id), *rest) for id, *rest in chosen.values_list(*Claim._fields)}
    return [claimed[id] for id in locked]


def _claim_singly(
    replica: str, queue: str, names: Sequence[str], most: int, to_run: bool
) -> list[Claim]:
    ready = _ready().filter(queue=queue, name__in=names)
    ready = ready.exclude(queue__in=db.rows(PausedQueue).values("name"))
    line = ready.order_by("-priority", "next_attempt_at", "id").values_list("pk", flat=True)
    claimed: list[Claim] = []
    stuck: dict[UUID, Exception] = {}

    def take(id: UUID) -> None:
        with db.write():
            free = db.lock_available(ready.filter(pk=id)).values_list("next_attempt_at")
            taken = _take(replica, [id], to_run) if free else []
        claimed.extend(taken)

    for id in line[: most + _MOST_SINGLY]:
        try:
            take(id)
        except Exception as error:
            if faults.is_outage(error):
                raise
            if damage.set_aside(ready, id, "claimed", error, partial(take, id)) == "stuck":
                stuck[id] = error
        if len(claimed) == most:
            break
    if stuck and not claimed:
        raise Blocked(stuck, stuck[min(stuck)])
    return claimed


@db.retried
def record_start(claim: Claim, *, rerun: bool = True) -> bool:
    """End the job's expiry, as its handler is about to be called. False if the claim is gone.

    After a crash nothing else could tell this job from one that was only claimed ahead.
    """
    sql = f"UPDATE {Job._meta.db_table} SET expires_at = NULL, crashes = %s WHERE {FENCE}"
    crashes = claim.crashes if rerun else lifecycle.MAY_HAVE_RUN
    with db.savepoint_if_needed():
        return bool(db.execute(sql, [crashes, *fence_params(claim)]))


def record_running_alone(claim: Claim) -> bool:
    """False if the claim is gone, or somebody has locked the row."""
    job = matching(claim.key).defer("payload_json")
    return bool(sweeps.sweep(job, "started alone", lifecycle.run_alone)) and job.exists()


@db.transactional
def change(keys: Collection[ClaimKey], how: Callable[[Job, datetime], object]) -> set[ClaimKey]:
    """Change the jobs whose claim stands. Returns the claims whose rows somebody has locked."""
    # One uncommitted cancel must not stall the rest of the batch.
    locked, now = changes.lock_available({id for id, *_ in keys}), db.now()
    held = [job for job in locked if key_of(job) in keys]
    for job in held:
        how(job, now)
    changes.save(held, now)
    seen = {str(job.id) for job in locked}
    return standing([key for key in keys if key[0] not in seen])


def standing(keys: Collection[ClaimKey], **also: object) -> set[ClaimKey]:
    """Those of these claims that have not been taken away, as far as is committed."""
    found = db.rows(Job).filter(**also).only("token", "claim_id").in_bulk([id for id, *_ in keys])
    current = set(map(key_of, found.values()))
    return {key for key in keys if key in current}


def held_by(replica: str) -> set[ClaimKey]:
    running = db.rows(Job).filter(state="running", replica=replica)
    keys = running.values_list("id", "token", "claim_id")
    return {(str(id), token, claim_id or 0) for id, token, claim_id in keys}


def revoked(keys: Collection[ClaimKey]) -> dict[ClaimKey, str]:
    """Which of these claims were taken away, each with the reason for its handler's signal."""
    columns = ("token", "claim_id", "revoked_claim_id", "state")
    found = db.rows(Job).only(*columns).in_bulk([id for id, *_ in keys])
    jobs, reasons = {str(id): job for id, job in found.items()}, {}
    for key in keys:
        if (job := jobs.get(key[0])) is None or key_of(job) != key:
            on_request = job and (job.revoked_claim_id == key[2] or job.state == "cancelled")
            reasons[key] = "cancelled" if on_request else "lease-lost"
    return reasons


def return_strays(replica: str, known: Iterable[ClaimKey]) -> int:
    """Hand back what the table says that this replica holds, and the replica knows nothing of.

    The answer to the claim never arrived, or the database has forgotten the job's result.
    """
    strays = [id for id, *_ in held_by(replica).difference(known)][: db.BATCH]
    return _hand_back(Q(replica=replica, pk__in=strays)) if strays else 0


def _hand_back(which: Q) -> int:
    running, total = changes.jobs().filter(which, state="running"), 0
    while count := sweeps.sweep(running, "handed back", lifecycle.hand_back):
        total += count
    return total
