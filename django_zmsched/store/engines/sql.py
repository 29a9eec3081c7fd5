from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from ...declare.results import PENDING
from ...models import Job
from ...models.schema import TRANSACTION_ID
from .. import db
from ..records import Claim
from ..transitions import Transition

JOB = Job._meta.db_table
#: The columns that have the same value in every new job, with those values.
FRESH: dict[str, str | int] = {
    "state": "pending",
    "reason": "",
    "token": 0,
    "attempts": 0,
    "crashes": 0,
    "error_type": "",
    "error": "",
}
#: The columns that are all set to the current time when a new job is due immediately.
INSTANTS = ("enqueued_at", "due_at", "next_attempt_at")
#: Matches a job only while this worker's claim on it is valid. `fence_params` gives the parameters.
FENCE = "id = %s AND token = %s AND claim_id = %s"
#: Adds one to a job's count of checkpoints, unless this worker has lost the job. `advance_params`
#: gives the parameters.
ADVANCE = f"""UPDATE {JOB} SET checkpoints = %s, attempts = %s, setbacks = NULL
    WHERE {FENCE} AND coalesce(checkpoints, 0) = %s"""


def fence_params(claim: Claim) -> list[Any]:
    return [claim.id.replace("-", ""), claim.token, claim.claim_id]


def advance_params(claim: Claim) -> list[Any]:
    written = claim.checkpoints or 0
    return [written + 1, 0, *fence_params(claim), written]


def set_done(
    attempts: str,
    now: str = "%s",
    result: str = "%s",
    progress: str = "%s",
    detail: str = "%s",
    dedupe_seconds: str = "%s",
) -> str:
    """Return the SET clause that makes a job done, given an SQL expression for each value."""
    return (
        f"state = 'done', attempts = {attempts}, finished_at = {now}, result_json = {result}, "
        f"progress_json = coalesce({progress}, progress_json), "
        f"detail_json = coalesce({detail}, detail_json), dedupe_seconds = {dedupe_seconds}, "
        "error_type = '', error = ''"
    )


def done_params(done: Transition) -> tuple[str | None, str | None, str | None, int]:
    """Return the result, progress, detail and dedupe seconds, as `set_done` orders them."""
    return done.result_json, done.progress_json, done.detail_json, done.dedupe_seconds


def tell_bookmarks(now: str) -> str:
    """Return further assignments for a job that is made done on PostgreSQL.

    If a parent awaits the job, it is stamped, and goes to the end of the index of such jobs.
    """
    awaited = "CASE WHEN awaited_at IS NOT NULL THEN"
    return f"awaited_at = {awaited} {now} END, stamp = {awaited} {TRANSACTION_ID} END"


def marker(
    done: Transition, now: datetime | None, lease: float, *, again: bool
) -> tuple[str, list[Any]]:
    """Return the UPDATE and parameters that make a job done in its handler's transaction."""
    # If `now` is None, which only PostgreSQL allows, the statement reads the server's clock.
    claim, stamp, at = done.claim, db.vendor().stamp, "%s" if now else db.vendor().now
    instant = [db.stored_instant(now)] if now else []
    changes, params = set_done("%s", at), [claim.attempts + 1, *instant, *done_params(done)]

    def set_later(column: str, seconds: float) -> str:
        params.append(db.stored_instant(now + timedelta(seconds=seconds)) if now else seconds)
        return f", {column} = %s" if now else f", {column} = {at} + %s::float8 * interval '1 s'"

    if (seconds := done.kept_seconds) is not None:
        changes += set_later("kept_until", seconds)
    # The handler called `mark_done()`, and its result is stored only when it returns. It may die
    # first, so have housekeeping look at the job again in `lease` seconds.
    if done.result_json == PENDING:
        changes += set_later("awaited_at", lease) + f", stamp = {stamp or 'NULL'}"
    elif stamp:
        changes, params = f"{changes}, {tell_bookmarks(f'{at}::timestamptz')}", params + instant
    where = FENCE if again else f"{FENCE} AND finished_at IS NULL"
    params += fence_params(claim)
    if claim.checkpoints:
        where, params = f"{where} AND checkpoints = %s", [*params, claim.checkpoints]
    return f"UPDATE {JOB} SET {changes} WHERE {where}", params


def send_fenced(update: str, params: Sequence[Any], lease: float) -> bool:
    """Run an UPDATE of a claimed job, and return whether it matched. The row then stays locked."""
    return bool(db.vendor().update_and_limit_idling(db.connection(), update, params, lease))
