"""Reads and writes a job's steps. A write raises `LeaseLost` if the worker has lost the job."""

from django.db.models import QuerySet

from ...exceptions import LeaseLost
from ...models import Step
from .. import db, encrypting, engines
from ..records import Call, Checkpoint, Claim, Record, StepWrite
from . import sizes


def read(claim: Claim, room: int) -> list[Record]:
    """Return the job's checkpoints, or raise `TooLarge` if their results exceed `room` bytes."""
    columns = ("id", "name", "use", "kind", "branch", "turn", "finished_at")
    every = [*columns, *Checkpoint._fields[:-1]]
    rows = sizes.load(Step, claim.id, every, ["result_json"], room, only="job_id")
    records = []
    for id, name, use, kind, branch, turn, finished_at, *rest in rows:
        point = Checkpoint._make([*rest, finished_at is not None])
        kind = "step" if kind == "begun" else kind
        records.append(Record(name, use, kind, branch, (turn or 0, id), point))
    return records


def of(job_id: object, call: Call) -> QuerySet[Step]:
    return db.rows(Step).filter(job_id=str(job_id), name=call.name, use=call.use)


def save(write: StepWrite) -> Checkpoint:
    """Store a checkpoint and return it.

    An atomic step's checkpoint commits with the step's writes. Any other gets its own transaction.
    """
    stored = encrypting.checkpoint(write)
    if (point := engines.current().save_step(write._replace(point=stored))) is None:
        raise LeaseLost(f"the claim on job {write.claim.id} is gone")
    return write.point if point is stored else point
