"""Batches that stay open from each stage of a rollout to each later one.

Release 1.1 finds a finished batch by a scan. It gives its own no link to a member, and drops the
notices of those that have one. So either release has to close what the other has left half done.
"""

from datetime import UTC, datetime

from django.db.models import F

from django_zmsched import batch
from django_zmsched.models import Job
from tests.chaos.load import persist
from tests.chaos.tasks import atomic, callback

from .rows import FAR

STAGES = ("old", "migrated", "mixed", "new", "mixed again", "old again")


def members():
    return Job.objects.filter(dedupe_key__startswith="span ")


def last_stage(key):
    return STAGES[int(key.split()[3])]


def begin(side, stage):
    """A batch has a member for each stage of its life."""
    first = STAGES.index(stage)
    for last in range(first + 1, len(STAGES)):
        keys = [f"span {side} {first} {last} {n}" for n in range(first, last + 1)]
        jobs = [atomic.using(dedupe_key=key, due_at=FAR).prepare() for key in keys]
        persist(lambda jobs=jobs: batch(jobs, then=callback.prepare()))


def advance():
    """Let one member of each run. The end of the one that it is linked to leaves a notice."""
    waiting = members().filter(due_at=FAR).order_by(F("awaited_at").asc(nulls_first=True))
    for key in persist(lambda: dict(waiting.values_list("batch_id", "dedupe_key"))).values():
        assert persist(lambda key=key: atomic.move(key, due_at=datetime.now(UTC)))
