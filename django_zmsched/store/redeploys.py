"""Sees to it that changing or removing a limit strands none of the jobs that it held."""

from datetime import datetime, timedelta

from django.db.models import Q

from .. import limits
from ..models import Job, LimitKey, Nudge
from . import changes, db, gates


def review(limit_of: gates.Limits) -> int:
    """Returns how many jobs were taken from under a key. Their next claim files them anew."""
    now, known = db.now(), gates.by_name(limit_of)
    shapes = {name: gates.shape(limit, limit_of) for name, limit in known.items()}
    current = Q(pk__in=[])
    for name, limit in known.items():
        as_coded = Q(policy=gates.describe(limit), shape=shapes[name])
        current |= (Q(key=name) | Q(key__startswith=f"{name}:")) & as_coded
    unknown = db.rows(Nudge).exclude(limit_name__in=known).values_list("limit_key", flat=True)
    stale = dict.fromkeys(unknown.distinct(), "")
    stale |= dict(db.rows(LimitKey).exclude(current).values_list("key", "shape"))
    changes.nudge((key for key in stale if limits.name_of(key) in known), now)

    released = 0
    for key, was in stale.items():
        name = limits.name_of(key)
        same_keys = name in known and was[:8] == shapes[name][:8]
        leaving = [job for job, own in limit_of.items() if not same_keys or own != known[name]]
        waiting = changes.jobs().filter(limit_key=key, state="pending", stage__in=["held", "later"])
        released += (count := changes.sweep(waiting.filter(name__in=leaving), _unlimit))
        if name in known and count < db.BATCH:
            db.rows(LimitKey).filter(pk=key).update(shape=shapes[name])
        elif name not in known and not waiting.exists():
            db.rows(Nudge).filter(limit_key=key, at__lte=now - timedelta(hours=1)).delete()
    return released


def _unlimit(job: Job, now: datetime) -> None:
    job.limit_key, job.stage = None, "ready" if job.stage == "held" else job.stage
