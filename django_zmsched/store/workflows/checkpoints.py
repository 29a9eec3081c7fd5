"""Reads and writes a job's steps. Each write is under the claim's fence, or raises `LeaseLost`."""

from collections.abc import Collection
from datetime import datetime, timedelta

from django.db.models import QuerySet

from ...exceptions import LeaseLost
from ...models import Job, Step
from .. import db
from ..jobs import claims
from ..records import Call, Checkpoint, Claim, ClaimKey, Record
from ..vendors import postgres_results, postgres_workflows

_ADVANCE = f"""UPDATE {Job._meta.db_table} SET checkpoints = %s, attempts = %s, setbacks = NULL
    WHERE {claims.FENCE} AND coalesce(checkpoints, 0) = %s"""


def advanced(claim: Claim) -> Claim:
    """As it is after one more write. Progress gives a job its attempts back."""
    return claim._replace(checkpoints=(claim.checkpoints or 0) + 1, attempts=0)


def _advance_params(claim: Claim) -> list[object]:
    written = claim.checkpoints or 0
    return [written + 1, 0, *claims.fence_params(claim), written]


def _lost(claim: Claim) -> LeaseLost:
    return LeaseLost(f"the claim on job {claim.id} is gone")


def fence(claim: Claim, lease: float) -> None:
    """In the transaction of a write. Until its end, nobody can take the job away."""
    params = _advance_params(claim)
    if not db.vendor().update_and_limit_idling(db.connection(), _ADVANCE, params, lease):
        raise _lost(claim)


def read(claim: Claim) -> list[Record]:
    columns = ("id", "name", "use", "kind", "branch", "turn", "finished_at")
    rows = db.rows(Step).filter(job_id=claim.id).values_list(*columns, *Checkpoint._fields[:-1])
    return [
        Record(
            name,
            use,
            "step" if kind == "begun" else kind,
            branch,
            (turn or 0, id),
            Checkpoint._make([*rest, finished_at is not None]),
        )
        for id, name, use, kind, branch, turn, finished_at, *rest in rows
    ]


def of(job_id: object, call: Call) -> QuerySet[Step]:
    return db.rows(Step).filter(job_id=str(job_id), name=call.name, use=call.use)


def save(
    claim: Claim, call: Call, point: Checkpoint, now: datetime, seconds: float = 0, *, is_new: bool
) -> None:
    """Write a call's row, after `fence`."""
    columns = {
        **call._asdict(),
        **{field: getattr(point, field) for field in Checkpoint._fields[:-1]},
        "turn": advanced(claim).checkpoints,
        "finished_at": now if point.finished else None,
    }
    if call.kind == "step" and not point.finished:
        columns["kind"] = "begun"
    if is_new:
        started_at = now - timedelta(seconds=seconds)
        db.rows(Step).create(job_id=claim.id, started_at=started_at, **columns)
    else:
        of(claim.id, call).update(**columns)


def save_step(
    claim: Claim,
    call: Call,
    point: Checkpoint,
    seconds: float,
    lease: float,
    *,
    atomic: bool,
    is_new: bool,
) -> None:
    """Commit a step by itself, or write it as the last statement of an `atomic` one."""
    connection = db.connection()
    # Any other open transaction is a caller's, such as a TestCase's, and not ours to commit.
    ours = db.vendor().has_own_job_statements and (atomic or not connection.in_atomic_block)
    if is_new and ours and postgres_results.can_mark(connection):
        params = [*_advance_params(claim), db.injected_now(), *call, seconds, *point[:3]]
        params.append(advanced(claim).checkpoints)
        then = postgres_workflows.ADD_STEP
        if not postgres_results.mark(connection, _ADVANCE, params, lease, then):
            raise _lost(claim)
        return
    with db.write(savepoint=not atomic):
        fence(claim, lease)
        save(claim, call, point, db.now(), seconds, is_new=is_new)


def out_of_step(ended: Collection[Claim]) -> set[ClaimKey]:
    """The claims whose runs know of more checkpoints than the database has, or of fewer."""
    jobs = db.rows(Job).only("checkpoints").in_bulk([claim.id for claim in ended])
    written = {str(id): job.checkpoints for id, job in jobs.items()}
    return {each.key for each in ended if written.get(each.id) != each.checkpoints}
