"""Makes jobs done: many at a time for the writer, or one inside its handler's transaction."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import Q, QuerySet

from ...declare.results import NEVER_RETURNED, PENDING
from ...models import Job, Replica
from .. import db, faults, vendors, wakeups
from ..records import ClaimKey, Success
from ..vendors import postgres_results
from ..vendors.base import set_done
from . import changes, claims, endings, sweeps

_UPDATE = f"UPDATE {Job._meta.db_table} SET"
_GIVEN = {"result": "%s", "progress": "%s", "dedupe_seconds": "%s"}


def complete(successes: Sequence[Success]) -> list[Success]:
    """Returns those to try again later, because somebody has locked their rows."""
    if db.vendor().has_own_job_statements:
        by_order = defaultdict(list)
        for each in successes:
            by_order[bool(each.limit and each.limit.ordered)].append(each)
        missed = [each for kind in by_order.items() for each in _complete_at_once(*kind)]
    else:
        missed = _complete_by_groups(successes)
    if any(each.claim.awaited_at for each in successes):
        wakeups.announce()
    endings.announce(_ended(successes, missed))
    # A job that is done already was written by an earlier call, whose answer never arrived.
    standing = claims.standing([each.claim.key for each in missed], finished_at=None)
    return [each for each in missed if each.claim.key in standing]


def _ended(successes: Sequence[Success], missed: Sequence[Success]) -> Iterator[endings.Ending]:
    left = {each.claim.key for each in missed}
    for claim in (each.claim for each in successes):
        if claim.key not in left:
            yield claim.id, claim.name, "done", ""


def most_at_a_time() -> int:
    return 5000 if db.vendor().has_own_job_statements else db.BATCH


@db.retried
def _complete_at_once(ordered: bool, successes: Sequence[Success]) -> list[Success]:
    def write(some: Sequence[Success], *, ordered: bool) -> tuple[list[Success], bool]:
        with db.savepoint_if_needed():
            now = db.injected_now()
            return postgres_results.complete(db.connection(), some, now, ordered=ordered)

    try:
        missed, requested = write(successes, ordered=ordered)
    except Exception as error:
        if faults.is_outage(error) or not any(each.limit for each in successes):
            raise
        # The bad row may be of a job that was to get the room. An admission will find out.
        missed, requested = write([replace(each, limit=None) for each in successes], ordered=False)
    if requested or any(each.limit for each in successes):
        wakeups.announce(only_ready=not requested)
    return missed


@db.transactional
def _complete_by_groups(successes: Sequence[Success]) -> list[Success]:
    rows = db.lock_available(db.rows(Job).filter(pk__in=[each.claim.id for each in successes]))
    held = {
        (str(id), token, claim_id)
        for id, token, claim_id, state in rows.values_list("id", "token", "claim_id", "state")
        if state == "running"
    }
    alike, missed = defaultdict(list), []
    for each in successes:
        if each.claim.key in held:
            alike[each.written].append(each.claim.id.replace("-", ""))
        else:
            missed.append(each)
    done, now = set_done(attempts="attempts + 1", now="%s", **_GIVEN), db.now()
    for given, ids in alike.items():
        places = ", ".join(["%s"] * len(ids))
        db.execute(
            f"{_UPDATE} {done} WHERE id IN ({places})", [db.stored_instant(now), *given, *ids]
        )
    changes.request_admission((each.claim.limit_key for each in successes), now)
    return missed


def mark_done(
    success: Success,
    lease: float,
    detail_json: str | None = None,
    *,
    again: bool = False,
    last: bool = False,
) -> bool:
    """The completion marker, in the handler's transaction. False if the claim is gone.

    Only `again`, when the caller knows that its own marker stands, does it match a finished job.
    `last` says that nothing but the commit follows.
    """
    claim, connection, now = success.claim, db.connection(), db.injected_now()
    vendor = vendors.of(connection)
    if now is None and not vendor.has_own_job_statements:
        now = db.now()  # In SQL it would be in UTC, and the column may be in another zone.
    done = set_done(attempts="%s", now="%s" if now else vendor.now, **_GIVEN)
    instant = [db.stored_instant(now)] if now else []
    params = [claim.attempts + 1, *instant, *success.written]
    if detail_json:
        done, params = f"{done}, detail_json = %s", [*params, detail_json]
    if success.result_json == PENDING:  # Housekeeping sees to it, should the handler never return.
        told_at = (now or db.now()) + timedelta(seconds=lease)
        done, params = f"{done}, awaited_at = %s", [*params, db.stored_instant(told_at)]
    if claim.awaited_at:
        wakeups.announce()
    marker = f"{_UPDATE} {done} WHERE {claims.FENCE}{'' if again else ' AND finished_at IS NULL'}"
    params += claims.fence_params(claim)
    if claim.checkpoints:
        marker, params = f"{marker} AND checkpoints = %s", [*params, claim.checkpoints]
    if claim.limit_key:
        changes.request_admission([claim.limit_key], now or db.now())
    # The row stays locked until the commit, so a cancel, a move or the reaper comes either before
    # the marker, which then matches nothing, or after the effect.
    if last and vendor.has_own_job_statements and postgres_results.can_mark(connection):
        marked = postgres_results.mark(connection, marker, params, lease)
    else:
        marked = bool(vendor.update_and_limit_idling(connection, marker, params, lease))
    if marked and not again:
        endings.announce([(claim.id, claim.name, "done", "")])
    return marked


def pending() -> QuerySet[Job]:
    """Return the jobs that are marked done, and whose handlers have yet to return."""
    unreported = changes.jobs().filter(awaited_at__isnull=False, finished_at__isnull=False)
    return unreported.filter(result_json=PENDING)


def give_up_pending(now: datetime, replica: str, held: Callable[[], Collection[ClaimKey]]) -> int:
    """Record that no result will come where its replica has died, or is ours and has lost it."""
    overdue = pending().filter(awaited_at__lte=now)
    ours = overdue.filter(replica=replica).only("token", "claim_id")
    strays = {claims.key_of(job) for job in ours}.difference(held())
    orphaned = ~Q(replica__in=db.rows(Replica).values("name"))

    def give_up(job: Job, now: datetime) -> None:
        job.result_json = NEVER_RETURNED

    lost = overdue.filter(orphaned | Q(pk__in=[id for id, *_ in strays][: db.BATCH]))
    return sweeps.sweep(lost, "left without a result", give_up)
