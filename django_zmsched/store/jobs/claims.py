"""Claims jobs for a replica, which makes it their owner while they run.

Each later write by the replica requires the job's `token` and `claim_id` to be unchanged, so a
replica that has lost a job cannot write to it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from functools import partial
from uuid import UUID

from django.db.models import Q, QuerySet

from ...models import Job, PausedQueue
from .. import db, engines, faults, lines
from ..engines import sql
from ..records import Claim, ClaimKey, Holder, Names, Place, Wanted, new_claim_id
from . import changes, damage, lifecycle, sweeps

#: When a claim fails because of a damaged row, we claim jobs one at a time instead, to find that
#: row. This is the most jobs that are then claimed.
_MOST_SINGLY = 100


class Blocked(Exception):
    """Nothing was claimed, because these jobs' rows can be neither claimed nor marked dead."""

    def __init__(self, ids: Collection[UUID], error: Exception) -> None:
        super().__init__(f"job {min(ids)} cannot be claimed: {faults.summary(error)}")
        self.ids = set(ids)


def key_of(job: Job) -> ClaimKey:
    return str(job.id), job.token, job.claim_id or 0


def matching(key: ClaimKey) -> QuerySet[Job]:
    """Match the job for as long as it is running under this claim."""
    return db.rows(Job).filter(db.still("running"), pk=key[0], token=key[1], claim_id=key[2])


def ready_names(queue: str | None = None) -> dict[str, Names]:
    """Return the names that have ready jobs, by queue. It costs one index lookup for each name."""
    return engines.current().ready_names(queue)


def claim(
    replica: str, queue: str, names: Sequence[str], most: int, *, to_run: bool = True
) -> list[Claim]:
    """Claim a queue's first jobs of these names, by priority and then by time."""
    # `to_run` is False if the jobs are to be sent to a Celery broker, and not run here.
    holder = Holder(replica, new_claim_id(), to_run)
    with faults.suppress_unless_outage():
        return engines.current().claim(holder, queue, names, most)
    _undo(holder)
    return _claim_singly(holder, lines.ready().filter(queue=queue, name__in=names), most)


def first_ready(queue: str, names: Sequence[str], most: int, *, free: bool) -> list[Place] | None:
    """List a queue's first jobs of these names, or with `free` the first that are not locked.

    Returns None if one of them cannot be read.
    """
    with faults.suppress_unless_outage(), db.savepoint_if_needed():
        return engines.current().first_ready(queue, names, most, free=free)
    return None


def claim_chosen(replica: str, ids: Sequence[str], *, to_run: bool = True) -> list[Claim] | None:
    """Claim those of the jobs that are still ready. Returns None if a bad row prevents that."""
    holder = Holder(replica, new_claim_id(), to_run)
    with faults.suppress_unless_outage():
        return engines.current().claim_chosen(holder, ids)
    _undo(holder)
    return None


def claim_arrivals(replica: str, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
    """Claim a few jobs from any queue. Returns the claims, and whether no claimable job is left."""
    holder = Holder(replica, new_claim_id())
    with faults.suppress_unless_outage():
        return engines.current().claim_arrivals(holder, wanted, most)
    _undo(holder)
    return [], False


def _undo(holder: Holder) -> None:
    """Release any jobs that a failed claim took: it may have committed before the error came."""
    _hand_back(Q(replica=holder.replica, claim_id=holder.claim_id))


def claim_singly(replica: str, which: Q, most: int, *, to_run: bool) -> list[Claim]:
    """Claim jobs that have a fair key one at a time, to set aside the one that is damaged."""
    return _claim_singly(
        Holder(replica, new_claim_id(), to_run), lines.in_turn().filter(which), most
    )


def _claim_singly(holder: Holder, ready: QuerySet[Job], most: int) -> list[Claim]:
    most = min(most, _MOST_SINGLY)
    ready = ready.exclude(queue__in=db.rows(PausedQueue).values("name"))
    line = ready.order_by(*lines.IN_LINE).values_list("pk", flat=True)
    claimed: list[Claim] = []
    stuck: dict[UUID, Exception] = {}

    def take(id: UUID) -> None:
        with db.write():
            free = db.lock_available(ready.filter(pk=id)).values_list("next_attempt_at")
            taken = engines.PORTABLE.claim_locked(holder, [id]) if free else []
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
    """Record that the job's handler is about to run. Returns False if this worker has lost it.

    It clears the job's expiry and, if `rerun` is False, marks it as not to be run again. After a
    crash, nothing else shows whether the job had started or was only claimed.
    """
    update = f"UPDATE {sql.JOB} SET expires_at = NULL, crashes = %s WHERE {sql.FENCE}"
    crashes = claim.crashes if rerun else lifecycle.MAY_HAVE_RUN
    with db.savepoint_if_needed():
        return bool(db.execute(update, [crashes, *sql.fence_params(claim)]))


@db.transactional
def record_starts(held: Sequence[Claim]) -> bool:
    """Clear the expiry of items that were claimed together. False if this worker has lost any."""
    for some in db.slices(sorted(each.id for each in held)):
        own = db.rows(Job).filter(pk__in=some, claim_id=held[0].claim_id, finished_at=None)
        if own.update(expires_at=None) < len(some):
            db.connection().set_rollback(True)
            return False
    return True


def record_running_alone(claim: Claim) -> bool:
    """Record that the job has its process to itself.

    Returns False if this worker has lost the job, or if another transaction has locked its row.
    """
    job = matching(claim.key).defer("payload_json")
    return bool(sweeps.sweep(job, "started alone", lifecycle.run_alone)) and job.exists()


@db.transactional
def change(keys: Collection[ClaimKey], how: Callable[[Job, datetime], object]) -> set[ClaimKey]:
    """Call `how` on each job that is still held under one of these claims, and save the job.

    Returns the claims that were skipped because another transaction had locked the job's row.
    """
    # Skip locked rows, so that one uncommitted cancel does not stall all the other jobs.
    locked = list(db.lock_available(changes.jobs().filter(pk__in={id for id, *_ in keys})))
    now = db.now()
    held = [job for job in locked if key_of(job) in keys]
    for job in held:
        how(job, now)
    changes.save(held, now)
    seen = {str(job.id) for job in locked}
    unseen = [key for key in keys if key[0] not in seen]
    return set(unseen).difference(revoked(unseen))


def held_by(replica: str) -> set[ClaimKey]:
    running = db.rows(Job).filter(state="running", replica=replica)
    keys = running.values_list("id", "token", "claim_id")
    return {(str(id), token, claim_id or 0) for id, token, claim_id in keys}


def revoked(keys: Collection[ClaimKey]) -> dict[ClaimKey, str]:
    """Return the claims that were taken away, each with the reason to give its handler."""
    columns = ("token", "claim_id", "revoked_claim_id", "state")
    found = db.rows(Job).only(*columns).in_bulk([id for id, *_ in keys])
    jobs, reasons = {str(id): job for id, job in found.items()}, {}
    for key in keys:
        if (job := jobs.get(key[0])) is None or key_of(job) != key:
            on_request = job and (job.revoked_claim_id == key[2] or job.state == "cancelled")
            reasons[key] = "cancelled" if on_request else "lease-lost"
    return reasons


def return_strays(replica: str, known: Iterable[ClaimKey]) -> int:
    """Requeue the jobs that the database shows as running on `replica`, but are not in `known`.

    Such jobs are left if the reply to a claim never arrived, or if a failover lost a job's result.
    """
    strays = [id for id, *_ in held_by(replica).difference(known)][: db.BATCH]
    return _hand_back(Q(replica=replica, pk__in=strays)) if strays else 0


def _hand_back(which: Q) -> int:
    running, total = changes.jobs().filter(which, state="running"), 0
    while count := sweeps.sweep(running, "handed back", lifecycle.hand_back):
        total += count
    return total
